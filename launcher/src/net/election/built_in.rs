//! The election with no server to install: the first tpurun to listen at the endpoint coordinates.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use tokio::time::timeout;

use super::contact::advertise;
use super::leader::Leader;
use crate::endpoint::{Endpoint, is_local, needs_interface};
use crate::net::error::ConnectError;
use crate::net::listener::Listener;
use crate::plan::Meeting;
use crate::text::io_error;

pub async fn elect(
    meeting: &Meeting,
    endpoint: &Endpoint,
    is_host: Option<bool>,
    listener: &Listener,
) -> Result<Leader, ConnectError> {
    let addrs = async { timeout(meeting.conf.heartbeat_timeout, endpoint.resolve()).await? }.await;
    // A machine may give its own name link-local addresses too.
    let is_usable = |addr: &&SocketAddr| is_local(**addr) && !needs_interface(addr.ip());
    let local: Vec<_> = addrs.iter().flatten().filter(is_usable).map(SocketAddr::ip).collect();
    let named_here = || nix::unistd::gethostname().is_ok_and(|name| *name == *endpoint.host);
    // Once the listener is open on another port, this host has settled for being a member.
    if listener.port().is_none() && is_host.unwrap_or_else(|| !local.is_empty() || named_here()) {
        match listen(meeting, &local, endpoint.port, listener) {
            Ok(()) => return lead(meeting, &local, listener).await,
            // Another tpurun on this machine was first.
            Err(error) if error.kind() == ErrorKind::AddrInUse && is_host.is_none() => {}
            Err(error) => {
                let advice = match error.kind() {
                    ErrorKind::AddrInUse => {
                        ". Another job, or another host with node rank 0, has it: choose another port"
                    }
                    _ => "",
                };
                return Err(ConnectError::Fatal(format!(
                    "cannot listen on {endpoint}: {}{advice}",
                    io_error(&error)
                )));
            }
        }
    }
    let addrs = addrs.map_err(|error| {
        ConnectError::Transient(format!("the coordinator at {endpoint} ({})", io_error(&error)))
    })?;
    let advice = match endpoint.host.parse::<IpAddr>().is_ok() || endpoint.is_loopback() {
        true => "",
        false => ". If it runs, but has another address for that name, it needs this one as --local-addr",
    };
    Ok(Leader::Other { name: endpoint.to_string(), addrs, advice })
}

/// `local` has the endpoint's addresses that are this host's.
fn listen(meeting: &Meeting, local: &[IpAddr], port: u16, listener: &Listener) -> io::Result<()> {
    // As under torchrun, the first of several hosts may call itself localhost, or by a name that only the others can
    // resolve. It then learns its address from them.
    if meeting.size.max > 1 && (local.is_empty() || local.iter().any(IpAddr::is_loopback)) {
        listener.bind_everywhere(port)?;
    }
    local.iter().try_for_each(|&addr| listener.bind_with_loopback(addr, port).map(drop))
}

async fn lead(meeting: &Meeting, local: &[IpAddr], listener: &Listener) -> Result<Leader, ConnectError> {
    let loopback = Ipv4Addr::LOCALHOST.into();
    let source = local.first().copied().unwrap_or(loopback);
    let mut contact = advertise(meeting, listener, source, loopback).await.map_err(|error| match error {
        ConnectError::Transient(what) => {
            ConnectError::Fatal(format!("this host coordinates, and needs {what}"))
        }
        fatal => fatal,
    })?;
    if meeting.size.max == 1 {
        contact.addr = source;
    }
    Ok(Leader::ThisHost { contact, inherited: None, lease: None })
}
