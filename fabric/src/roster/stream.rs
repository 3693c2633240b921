//! Sockets that carry start-up's bytes one way, and never block.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::PollFd;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrLike};

use super::wait::Wait;
use crate::Error;
use crate::transport::Transport;

pub(super) fn open(family: AddressFamily) -> nix::Result<OwnedFd> {
    socket::socket(family, SockType::Stream, SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC, None)
}

/// Starts to connect. If that fails later, so does the first use of the socket.
pub(super) fn connect(address: &impl SockaddrLike) -> io::Result<OwnedFd> {
    let socket = open(address.family().unwrap_or(AddressFamily::Unspec))?;
    match socket::connect(socket.as_raw_fd(), address) {
        Ok(()) | Err(Errno::EINPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}

/// The next `length` bytes, or `None` if the peer has gone or falls silent.
pub(super) fn receive(
    transport: &mut Transport,
    length: usize,
    wait: &mut Wait,
    meanwhile: &mut dyn FnMut(),
) -> Result<Option<Vec<u8>>, Error> {
    let (mut bytes, mut filled, mut heard) = (vec![0; length], 0, Instant::now());
    while filled < length {
        transport.flush();
        match transport.read(&mut bytes[filled..]) {
            Ok(count @ 1..) => (filled, heard) = (filled + count, Instant::now()),
            Ok(0) if heard.elapsed() < wait.peer_timeout => {
                meanwhile();
                wait.poll(&mut [PollFd::new(transport.fd().as_fd(), transport.events(false))])?;
            }
            _ => return Ok(None),
        }
    }
    Ok(Some(bytes))
}

/// Sends the same bytes to several peers, each at its own pace. A peer that has gone is forgotten.
#[derive(Default)]
pub(super) struct Broadcast {
    pub bytes: Vec<u8>,
    /// Each peer, and how many of the bytes it has been sent.
    peers: Vec<(Transport, usize)>,
}

impl Broadcast {
    pub fn add_peer(&mut self, peer: Transport) {
        self.peers.push((peer, 0));
    }

    /// Sends what the sockets take, and says whether that was anything.
    pub fn advance(&mut self) -> bool {
        let mut moved = false;
        self.peers.retain_mut(|(peer, sent)| {
            let written = peer.written();
            let outcome = peer.send(&self.bytes[*sent..]);
            moved |= peer.written() > written;
            outcome.map(|count| *sent += count).is_ok()
        });
        moved
    }

    /// Sends the rest of each broadcast, and gives up on the peers that take nothing for too long.
    pub fn finish(mut all: Vec<Self>, wait: &mut Wait) -> Result<(), Error> {
        let mut progressed = Instant::now();
        loop {
            for each in &mut all {
                if each.advance() {
                    progressed = Instant::now();
                }
                each.peers.retain(|(peer, sent)| *sent < each.bytes.len() || peer.unwritten() > 0);
            }
            let peers = all.iter().flat_map(|each| &each.peers);
            let mut sockets: Vec<_> =
                peers.map(|(peer, _)| PollFd::new(peer.fd().as_fd(), peer.events(true))).collect();
            if sockets.is_empty() || progressed.elapsed() > wait.peer_timeout {
                return Ok(());
            }
            wait.poll(&mut sockets)?;
        }
    }
}
