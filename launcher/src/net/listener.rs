//! The one port that a tpurun listens on, from its start to its end. It serves the workers' store and,
//! while this host coordinates, the other tpuruns.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tpu_dist_store::Server;

use super::channel::MAGIC;
use super::event_loop::EventLoop;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(60);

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
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(direct(stream, store.clone(), event_loop.clone()))),
                // Out of descriptors, most likely. The backlog holds the caller meanwhile.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    });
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

async fn direct(
    stream: TcpStream,
    store: Server,
    event_loop: watch::Receiver<Option<EventLoop>>,
) -> io::Result<()> {
    let mut first = [0];
    tokio::time::timeout(FIRST_BYTE_TIMEOUT, stream.peek(&mut first)).await??;
    if first[0] != MAGIC[0] {
        store.serve_client(stream).await;
    } else if let Some(event_loop) = &*event_loop.borrow() {
        stream.set_nodelay(true)?;
        let peer = stream.peer_addr()?.ip().to_canonical();
        event_loop.receive(Box::new(stream), peer);
    }
    Ok(())
}
