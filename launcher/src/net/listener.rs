//! The one port that a tpurun listens on, from its start to its end. It serves the workers' store and, while this
//! host coordinates, the other tpuruns.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::handshake::MAGIC;
use super::server::Server;
use crate::endpoint::is_local;
use crate::output::Remarks;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(60);
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// Clones share one listener.
#[derive(Clone, Default)]
pub struct Listener(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    port: Option<u16>,
    sockets: BTreeMap<IpAddr, Socket>,
    /// The addresses that were asked for while it listened on all.
    wanted: BTreeSet<IpAddr>,
    store: tpu_dist_store::Server,
    /// The other hosts whose workers may use the store.
    store_clients: HashSet<IpAddr>,
    is_store_used: bool,
    server: Option<Server>,
    strangers: Remarks,
    dropped: Remarks,
}

/// Dropping it closes the socket at once, so that its port can be bound again.
struct Socket {
    _listening: Arc<TcpListener>,
    accepting: AbortHandle,
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}

impl Listener {
    /// The port, once it is open.
    pub fn port(&self) -> Option<u16> {
        self.0.lock().port
    }

    /// Listens at `addr` too, and gives the port. The first call settles that: it is `port`, or if 0, a free one.
    fn bind(&self, addr: IpAddr, port: u16) -> io::Result<u16> {
        let mut state = self.0.lock();
        let port = state.port.unwrap_or(port);
        if state.sockets.keys().any(IpAddr::is_unspecified) {
            state.wanted.insert(addr);
        } else if !state.sockets.contains_key(&addr) {
            let listening = Arc::new(listen(SocketAddr::new(addr, port))?);
            state.port = Some(listening.local_addr()?.port());
            let accepting = tokio::spawn(self.clone().accept(Arc::downgrade(&listening))).abort_handle();
            state.sockets.insert(addr, Socket { _listening: listening, accepting });
        }
        Ok(state.port.unwrap_or(port))
    }

    /// The same, and on loopback unless another job has the port there.
    pub fn bind_with_loopback(&self, addr: IpAddr, port: u16) -> io::Result<u16> {
        let port = self.bind(addr, port)?;
        if !addr.is_loopback() {
            let _ = self.bind(LOOPBACK, port);
        }
        Ok(port)
    }

    /// For a host that cannot tell at which of its addresses the others will call.
    pub fn bind_everywhere(&self, port: u16) -> io::Result<u16> {
        self.bind(Ipv6Addr::UNSPECIFIED.into(), port)
            .or_else(|_| self.bind(Ipv4Addr::UNSPECIFIED.into(), port))
    }

    /// An attempt begins, in which workers call this host at `addr`. A listener on every interface leaves those that
    /// no host has called, once one has come from outside or all have come.
    pub fn settle(&self, addr: IpAddr, have_all_come: bool) -> io::Result<()> {
        let mut state = self.0.lock();
        let mut addrs = state.server.as_ref().map(Server::called_at).unwrap_or_default();
        if have_all_come || addrs.iter().any(|addr| !addr.is_loopback()) {
            state.sockets.retain(|bound, _| !bound.is_unspecified());
        }
        addrs.extend(state.wanted.iter().chain([&addr]).filter(|&&addr| is_local(SocketAddr::new(addr, 9))));
        drop(state);
        addrs.into_iter().try_for_each(|addr| self.bind_with_loopback(addr, 0).map(drop))
    }

    pub fn close(&self) {
        self.0.lock().sockets.clear();
    }

    pub fn hand_launchers_to(&self, server: Server) {
        self.0.lock().server = Some(server);
    }

    /// Empties the store, which from now on serves this machine and `clients`.
    pub fn reset_store(&self, clients: &[IpAddr]) {
        let mut state = self.0.lock();
        state.store.reset();
        state.is_store_used = false;
        state.store_clients = clients.iter().copied().collect();
    }

    /// Whether a client has come since the store was emptied.
    pub fn is_store_used(&self) -> bool {
        self.0.lock().is_store_used
    }

    async fn accept(self, socket: Weak<TcpListener>) {
        let next = |context: &mut std::task::Context| match socket.upgrade() {
            Some(socket) => socket.poll_accept(context),
            None => Poll::Pending,
        };
        loop {
            match poll_fn(next).await {
                Ok((stream, peer)) => {
                    drop(tokio::spawn(self.clone().serve(stream, peer.ip().to_canonical())))
                }
                // Out of descriptors, most likely. The backlog holds the client meanwhile.
                Err(_) => sleep(Duration::from_millis(50)).await,
            }
        }
    }

    async fn serve(self, stream: TcpStream, peer: IpAddr) {
        let mut first = [0];
        let Ok(Ok(1)) = timeout(FIRST_BYTE_TIMEOUT, stream.peek(&mut first)).await else { return };
        let store = {
            let mut state = self.0.lock();
            if first[0] == MAGIC[0] {
                if let Some(server) = &state.server {
                    server.accept(stream);
                }
                return;
            }
            if !peer.is_loopback() && !state.store_clients.contains(&peer) {
                return state
                    .strangers
                    .say(format!("the store turned away {peer}, which is not a host of this job"));
            }
            state.is_store_used = true;
            state.store.clone()
        };
        if let Err(error) = store.serve(stream).await {
            self.0.lock().dropped.say(format!("the store dropped a client at {peer}: {error}"));
        }
    }
}

fn listen(addr: SocketAddr) -> io::Result<TcpListener> {
    let socket = if addr.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    if addr.is_ipv6() {
        setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
    }
    // The last job's connections may still be in TIME_WAIT on this port.
    socket.set_reuseaddr(true)?;
    socket.bind(addr)?;
    socket.listen(BACKLOG)
}
