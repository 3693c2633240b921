//! Passes the roster down a tree of leaders over TLS. The store is the tree's root.
//!
//! The roster holds no secret, and a leader takes only bytes that have the digest given in the store. So these
//! connections are anonymous: the ranks do not have the job's key yet.

use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::SockaddrStorage;
use tpu_dist_collectives::WorldRank;

use super::keys::{Head, MAX_ROSTER_BYTES, Summary};
use super::signing::SignedRoster;
use super::stream::{self, Broadcast};
use super::wait::Wait;
use crate::transport::Transport;
use crate::{Error, TICK};

/// How many leaders read the roster from the store, and to how many more each leader passes it.
pub(super) const FAN_OUT: usize = 16;

fn anonymous() -> Result<tpu_dist_tls::Configs, Error> {
    tpu_dist_tls::anonymous().map_err(|error| Error::System(error.to_string()))
}

/// The roster from this leader's parent, or `None` if it does not come in time.
pub(super) fn receive(
    listener: &TcpListener,
    summary: &Summary,
    wait: &mut Wait,
    meanwhile: &mut dyn FnMut(),
) -> Result<Option<SignedRoster>, Error> {
    let (start, config) = (Instant::now(), Arc::new(anonymous()?.server));
    while start.elapsed() < wait.peer_timeout {
        meanwhile();
        match listener.accept() {
            Ok((parent, _)) => {
                let length = summary.bytes.min(MAX_ROSTER_BYTES);
                let mut parent = Transport::server(WorldRank(0), parent.into(), &config)?;
                let roster = stream::receive(&mut parent, length, wait, meanwhile)?.map(SignedRoster);
                if roster.as_ref().is_some_and(|roster| summary.describes(roster)) {
                    return Ok(roster);
                }
            }
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                wait.poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)])?;
            }
            // Out of descriptors, most likely. The listener stays readable, so do not spin on it.
            Err(_) => std::thread::sleep(TICK),
        }
        wait.check()?;
    }
    Ok(None)
}

/// Starts to send the roster to the children of leader `own`. One that cannot be reached will read the store.
pub(super) fn pass_on(roster: &SignedRoster, head: &Head, own: WorldRank) -> Result<Broadcast, Error> {
    let (leaders, mut broadcast) = (&head.leaders, Broadcast::default());
    let Some(index) = leaders.iter().position(|&(rank, _)| rank == own.0) else { return Ok(broadcast) };
    let children = leaders.get((index + 1) * FAN_OUT..).unwrap_or_default();
    if children.is_empty() {
        return Ok(broadcast);
    }
    let config = Arc::new(anonymous()?.client);
    for &(rank, address) in children.iter().take(FAN_OUT) {
        match stream::connect(&SockaddrStorage::from(address)) {
            Ok(socket) => broadcast.add_peer(Transport::client(WorldRank(rank), socket, &config)?),
            Err(error) => tracing::debug!(%error, rank, "cannot pass the roster on"),
        }
    }
    broadcast.bytes.clone_from(&roster.0);
    Ok(broadcast)
}
