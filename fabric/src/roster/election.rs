//! Chooses one rank of a host: the first to bind an abstract Unix socket, which the kernel frees when it goes.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{AddressFamily, Backlog, UnixAddr, bind, connect, getsockopt, listen, sockopt};

use super::wait::Wait;
use super::{PeerInfo, stream};
use crate::Error;

pub(super) enum Role {
    /// Without a socket, it leads only itself.
    Leader(Option<UnixListener>),
    /// With its connection to the leader.
    Leaf(OwnedFd),
}

/// The abstract name that the leader holds.
pub(super) fn name(topic: &str, own: &PeerInfo) -> String {
    let hash = blake3::hash(format!("{topic} {} {}", own.slice, own.process.machine).as_bytes());
    format!("tpu-dist-leader-{}", &hash.to_hex()[..32])
}

/// Among the ranks of `own`'s host that give the same `topic`.
pub(super) fn elect(topic: &str, own: &PeerInfo, wait: &mut Wait) -> Result<Role, Error> {
    // A failed bind or connect leaves a Unix socket as it was, so one serves every try.
    let (Ok(socket), Ok(address)) =
        (stream::open(AddressFamily::Unix), UnixAddr::new_abstract(name(topic, own).as_bytes()))
    else {
        return Ok(Role::Leader(None));
    };
    let start = Instant::now();
    loop {
        match bind(socket.as_raw_fd(), &address).and_then(|()| listen(&socket, Backlog::MAXALLOWABLE)) {
            Ok(()) => return Ok(Role::Leader(Some(socket.into()))),
            Err(Errno::EADDRINUSE) => {}
            Err(_) => return Ok(Role::Leader(None)),
        }
        match connect(socket.as_raw_fd(), &address) {
            Ok(()) if is_same_user(&socket) => return Ok(Role::Leaf(socket)),
            // The leader is about to listen, has just gone, or has a full queue.
            Err(Errno::ECONNREFUSED | Errno::EAGAIN) if start.elapsed() < wait.peer_timeout => {
                std::thread::sleep(Duration::from_millis(1));
                wait.check()?;
            }
            _ => return Ok(Role::Leader(None)),
        }
    }
}

/// An abstract socket has no permissions, so each end checks the other's user.
pub(super) fn is_same_user(socket: &OwnedFd) -> bool {
    getsockopt(socket, sockopt::PeerCredentials)
        .is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw())
}

/// Whether the other end has gone, as opposed to being silent.
pub(super) fn has_closed(socket: &OwnedFd) -> bool {
    // With no event asked for, only a hang-up or an error is reported.
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}
