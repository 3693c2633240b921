//! The one port that a tpurun listens on, from its start to its end. It serves the workers' store and,
//! while this host coordinates, the other tpuruns.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tpu_dist_store::Server;

use super::channel::MAGIC;
use super::event_loop::EventLoop;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;

/// Listens on `only`, or on every IPv4 and IPv6 address, and gives the port.
pub fn open(
    only: Option<IpAddr>,
    port: u16,
    store: Server,
    event_loop: watch::Receiver<Option<EventLoop>>,
) -> io::Result<u16> {
    let listener = match only {
        Some(addr) => listen(addr, port)?,
        None => listen(Ipv6Addr::UNSPECIFIED.into(), port)
            .or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into(), port))?,
    };
    let port = listener.local_addr()?.port();
    tokio::spawn(store.serve(listener, move |stream, first| divert(stream, first, &event_loop)));
    Ok(port)
}

fn listen(addr: IpAddr, port: u16) -> io::Result<TcpListener> {
    let socket = if addr.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    if addr.is_ipv6() {
        setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
    }
    // The last job's connections may still be in TIME_WAIT on this port.
    socket.set_reuseaddr(true)?;
    socket.bind(SocketAddr::new(addr, port))?;
    socket.listen(BACKLOG)
}

/// Hands another tpurun's connection to the coordinator, or drops it if there is none here. Any other is given back.
fn divert(
    stream: TcpStream,
    first: u8,
    event_loop: &watch::Receiver<Option<EventLoop>>,
) -> Option<TcpStream> {
    if first != MAGIC[0] {
        return Some(stream);
    }
    if let (Some(event_loop), Ok(peer)) =
        (&*event_loop.borrow(), stream.set_nodelay(true).and(stream.peer_addr()))
    {
        event_loop.receive(Box::new(stream), peer.ip().to_canonical());
    }
    None
}
