//! The address at which other hosts reach this one.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};

use crate::endpoint::Endpoint;
use crate::net::error::ConnectError;
use crate::net::listener::Listener;
use crate::plan::Meeting;
use crate::rendezvous::Contact;
use crate::text::io_error;

/// Listens at the address that the user chose, or else at `source`, this host's address on the way to `via`.
pub async fn advertise(
    meeting: &Meeting,
    listener: &Listener,
    source: IpAddr,
    via: IpAddr,
) -> Result<Contact, ConnectError> {
    let addr = match meeting.local_addr.clone().map(|host| Endpoint { host, port: 0 }) {
        Some(chosen) if meeting.size.max > 1 || chosen.is_loopback() => {
            let found = chosen.resolve().await.ok().and_then(|addrs| addrs.first().map(SocketAddr::ip));
            found
                .ok_or_else(|| ConnectError::Transient(format!("--local-addr {} to resolve", chosen.host)))?
        }
        _ => source,
    };
    // A host's own name often means loopback to it, where no other host would find it.
    let addr = if addr.is_loopback() && !source.is_loopback() { source } else { addr };
    let bound = match listener.bind_with_loopback(addr, 0) {
        // A gateway has that address, and passes its connections on.
        Err(error) if error.kind() == ErrorKind::AddrNotAvailable => listener.bind_with_loopback(source, 0),
        bound => bound,
    };
    let store_port = bound
        .map_err(|error| ConnectError::Fatal(format!("cannot listen on {addr}: {}", io_error(&error))))?;
    Ok(Contact { addr, store_port, via })
}
