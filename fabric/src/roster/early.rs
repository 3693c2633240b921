//! The wait of a rank that comes before its rank 0, and so finds no attempt in the store, or an earlier one.

use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags};
use serde::de::DeserializeOwned;
use tpu_dist_collectives::WorldRank;

use super::PeerInfo;
use super::election::{Role, elect, has_closed};
use super::keys::{Attempt, Entry, Key, Keys, News};
use super::wait::Wait;
use crate::{Error, TICK};

/// Waits for an attempt that has room for this rank.
pub(super) fn await_attempt(
    keys: &mut Keys,
    rank: WorldRank,
    own: &PeerInfo,
    wait: &mut Wait,
) -> Result<Attempt, Error> {
    loop {
        wait.missing.clear();
        wait.doubt = None;
        let attempt: Attempt = await_on_host(keys, Key::Epoch, own, wait)?;
        if rank.0 >= attempt.size {
            wait.doubt = Some(format!("the last rank 0 in the store expects {} ranks", attempt.size));
        } else if let Some(Entry { info, .. }) = keys.get(Key::PeerInfo(&attempt, rank.0))? {
            let has_died = info.process.machine == own.process.machine && !info.process.is_alive();
            if info.process != own.process && !has_died {
                let (pid, address) = (info.process.pid, info.tcp.ip());
                wait.doubt =
                    Some(format!("another process (pid {pid} at {address}) has joined as rank {rank}"));
                follow_news(keys, &attempt, rank, own, wait)?;
            }
        } else {
            return Ok(attempt);
        }
        await_on_host::<()>(keys, Key::Replaced(&attempt), own, wait)?;
        wait.check()?;
    }
}

/// The attempt may be this job's, with two processes of one rank. The second must name the missing ranks too.
fn follow_news(
    keys: &mut Keys,
    attempt: &Attempt,
    rank: WorldRank,
    own: &PeerInfo,
    wait: &mut Wait,
) -> Result<(), Error> {
    let mut number = 0;
    while let News::Arrived(ranks) = await_on_host(keys, Key::News(attempt, number), own, wait)? {
        wait.note_arrivals(&ranks, rank, own.size.min(attempt.size), number == 0);
        number += 1;
    }
    wait.missing.clear();
    Ok(())
}

/// Waits for a value. One rank of the host waits in the store, and wakes the others by closing its socket.
///
/// Before there is an attempt, nothing tells two jobs of one size apart, and the leader may be another job's. So
/// the others look for themselves now and then.
fn await_on_host<T: DeserializeOwned>(
    keys: &mut Keys,
    key: Key,
    own: &PeerInfo,
    wait: &mut Wait,
) -> Result<T, Error> {
    let topic = format!("{} of {} ranks", keys.spell(key), own.size);
    loop {
        if let Some(value) = keys.get(key)? {
            return Ok(value);
        }
        let leader = match elect(&topic, own, wait)? {
            Role::Leader(_socket) => return keys.await_value(key, wait),
            Role::Leaf(leader) => leader,
        };
        let mut looked = wait.waited();
        while !has_closed(&leader) {
            wait.poll(&mut [PollFd::new(leader.as_fd(), PollFlags::empty())])?;
            if wait.waited() - looked > (looked / 2).max(4 * TICK).min(wait.peer_timeout) {
                if let Some(value) = keys.get(key)? {
                    return Ok(value);
                }
                looked = wait.waited();
            }
        }
        wait.check()?;
    }
}
