//! Sends and receives. They always take the host route, and are not numbered with the collectives.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tpu_dist_collectives::{GroupRank, TensorType, WorldRank, name_ranks};
use tpu_dist_fabric::{Envelope, Receipt, TICK};

use crate::flight::{Route, What};
use crate::group::GroupCore;
use crate::stats::Counter;
use crate::wait::{AFTER_EXIT, hung_up, lost};
use crate::work::Outcome;
use crate::{Error, Group, Memory, Result, Work, diagnose};

/// A tensor to send or to receive.
pub struct Message {
    /// Its type. The two sides must agree on the element type and the number of elements.
    pub ty: TensorType,
    /// A receive takes the first message with its tag.
    pub tag: i64,
    /// Where the user made the call.
    pub site: Arc<str>,
    /// One address.
    pub memory: Memory,
}

pub(crate) struct Pending {
    group: Arc<GroupCore>,
    peer: Option<WorldRank>,
    envelope: Envelope,
    text: String,
    receipt: Arc<Outcome<Receipt>>,
}

impl Group {
    /// Starts sending. It finishes once the data has left, which need not wait for the receive.
    pub fn send(&self, to: GroupRank, message: Message) -> Result<Work> {
        self.post(true, Some(to), message)
    }

    /// Starts receiving from a member, or from any.
    pub fn receive(&self, from: Option<GroupRank>, message: Message) -> Result<Work> {
        self.post(false, from, message)
    }

    fn post(
        &self,
        sending: bool,
        peer: Option<GroupRank>,
        Message { ty, tag, site, memory }: Message,
    ) -> Result<Work> {
        let (group, world) = (&self.0, &self.0.world);
        group.check()?;
        let (verb, toward) = if sending { ("send", "to") } else { ("recv", "from") };
        let outside = |peer: GroupRank| {
            Error::Invalid(format!(
                "{verb}: rank {} is outside the group of {} ranks",
                peer.0 as i32,
                group.size()
            ))
        };
        let peer = peer
            .map(|peer| self.members().get(peer.index()).copied().ok_or_else(|| outside(peer)))
            .transpose()?;
        let data =
            memory.first().ok_or_else(|| Error::Invalid(format!("{verb}: the memory has no address")))?;
        let call = format!(
            "{verb} {ty} {toward} {} with tag {tag}",
            peer.map_or("any rank".into(), |peer| name_ranks([peer]))
        );
        let text = format!("{call} on {} at {site}", group.identity);
        let envelope =
            Envelope { group: group.identity.key, tag, dtype: ty.dtype, len: ty.count() * ty.dtype.size() };
        let mark = world.recorder.start(
            &group.identity,
            None,
            What::Other { text: call.into(), site, digest: 0 },
            Route::Host,
        );
        Counter::HostCalls.add(1);

        let receipt = Arc::new(Outcome::new());
        let (slot, recorder) = (receipt.clone(), Arc::downgrade(world));
        let done = Box::new(move |receipt: Receipt| {
            drop(memory);
            recorder
                .upgrade()
                .filter(|_| receipt.is_ok())
                .inspect(|world| world.recorder.end(mark, Route::Host));
            slot.set(receipt);
        });
        // SAFETY: the promise of `Memory::new`, and `done` owns the memory.
        unsafe {
            match peer.filter(|_| sending) {
                Some(to) => world.endpoint.send(to, envelope, data, done),
                None => world.endpoint.receive(peer, envelope, data, done),
            }
        }
        Ok(Work::message(Pending { group: group.clone(), peer, envelope, text, receipt }))
    }
}

impl Pending {
    pub fn is_done(&self) -> bool {
        self.receipt.get(Duration::ZERO).is_some() || self.group.check().is_err() || self.gone().is_some()
    }

    fn peers(&self) -> Vec<WorldRank> {
        let (members, own) = (&self.group.identity.members, self.group.world.rank);
        self.peer
            .map_or_else(|| members.iter().copied().filter(|&rank| rank != own).collect(), |peer| vec![peer])
    }

    /// A peer that has gone, and whether it said goodbye. Any sender will do, so all must have left, or one
    /// vanished. What it had sent may still arrive, so a wait then goes on for a moment.
    fn gone(&self) -> Option<(WorldRank, bool)> {
        let (world, peers) = (&self.group.world, self.peers());
        let fate = |&rank: &WorldRank| {
            world.gone.lock().get(&rank).copied().or(world.endpoint.is_alive(rank).filter(|alive| !alive))
        };
        let vanished = peers.iter().find(|&rank| fate(rank) == Some(false)).map(|&rank| (rank, false));
        let all_left = || peers.iter().all(|rank| fate(rank).is_some());
        vanished.or_else(|| peers.first().filter(|_| all_left()).map(|&rank| (rank, true)))
    }

    pub fn peer(&self) -> Option<GroupRank> {
        let (peer, _) = self.receipt.get(Duration::ZERO)?.ok()?;
        self.group
            .identity
            .members
            .iter()
            .position(|&member| member == peer)
            .map(|position| GroupRank(position as u32))
    }

    fn conclude(&self, receipt: Receipt) -> Result<()> {
        use tpu_dist_fabric::Error::{Died, Left};
        let (group, text) = (&self.group, &self.text);
        Err(group.fail(match receipt {
            Ok((_, sent)) if sent == self.envelope => return Ok(()),
            Ok((peer, Envelope { dtype, len, .. })) => Error::Mismatch(format!(
                "rank {}'s {text} does not match: rank {peer} sent {} elements of {dtype}",
                group.world.rank,
                len / dtype.size()
            )),
            Err(Died(rank) | Left(rank)) => hung_up(group, text, rank),
            Err(other) => Error::Backend(format!("{text} failed: {other}")),
        }))
    }

    /// The time counts from the start of the wait, since a receive may be posted long before it is due.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let (group, world) = (&self.group, &self.group.world);
        let timeout = timeout.unwrap_or(group.timeout());
        let (start, mut progress) = (Instant::now(), (world.endpoint.mail_progress(), Instant::now()));
        loop {
            if let Some(receipt) = self.receipt.get(TICK.min(timeout)) {
                return self.conclude(receipt);
            }
            group.check()?;
            if world.settings.frontend.interrupted() {
                return Err(Error::Interrupted);
            }
            if progress.0 != world.endpoint.mail_progress() {
                progress = (world.endpoint.mail_progress(), Instant::now());
            }
            if let Some((rank, clean)) = self.gone().filter(|_| progress.1.elapsed() > AFTER_EXIT) {
                return Err(group.fail(lost(&self.text, rank, clean)));
            }
            if start.elapsed() >= timeout {
                let rows = diagnose::last_calls(world, &self.peers());
                return Err(group.fail(Error::Timeout(format!(
                    "rank {}'s {} timed out after {timeout:?}{rows}",
                    world.rank, self.text
                ))));
            }
        }
    }
}
