//! A send or a receive that is under way, and the wait for it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tpu_dist_collectives::{GroupRank, WorldRank, name_ranks};
use tpu_dist_fabric::{Envelope, Receipt, TICK};

use crate::backoff::pause;
use crate::diagnostics::chain::{self, Awaited};
use crate::error::{Error, Failure, Result};
use crate::policy::health::Departure;
use crate::runtime::result_cell::ResultCell;
use crate::runtime::wait::{AFTER_EXIT, Awaiting, HEARSAY, check_descriptors, hung_up};
use crate::state::clock::now_us;
use crate::state::communicator::Communicator;
use crate::state::extensions::Extension;
use crate::state::idle::Idle;
use crate::state::loss::{frozen_members, lost};
use crate::state::started::Started;
use crate::state::world::WorldCore;

pub(crate) type Done = Box<dyn FnOnce(Receipt) + Send>;

#[derive(Clone)]
pub(crate) struct Pending {
    pub sending: bool,
    /// The collective that it is a step of.
    pub ring: Option<Started>,
    pub world: Arc<WorldCore>,
    pub group: Arc<Communicator>,
    pub peer: Option<WorldRank>,
    pub envelope: Envelope,
    pub extension: Extension,
    pub text: Arc<str>,
    pub receipt: Arc<ResultCell<Receipt>>,
}

/// A group's messages that may still be under way.
#[derive(Default)]
pub(crate) struct Messages {
    open: Vec<Pending>,
    /// The ranks that have been sent something since the last barrier.
    unflushed: BTreeSet<WorldRank>,
}

impl Messages {
    pub fn add(&mut self, pending: &Pending) {
        // Sweeping only before the list would grow keeps the cost of a message constant.
        if self.open.len() == self.open.capacity() {
            self.open.retain(|open| !open.has_ended());
            self.open.reserve(self.open.len());
        }
        self.open.push(pending.clone());
        self.unflushed.extend(pending.peer.filter(|_| pending.sending));
    }

    /// Waits for the sends, and for the receives as long as messages move.
    pub fn finish(self, world: &WorldCore, host: &Communicator) -> Result<()> {
        let (mut open, endpoint) = (self.open, &world.endpoint);
        open.retain(|open| !open.has_ended());
        open.iter().filter(|open| open.sending).try_for_each(|send| send.wait(None))?;
        let (start, mut progress) = (Instant::now(), Progress::new(world));
        while open.iter().any(|open| !open.has_ended() && open.gone().is_none())
            && progress.idle() < AFTER_EXIT
            || endpoint.is_receiving(host.identity.key)
        {
            if start.elapsed() > host.timeout() {
                break;
            }
            pause(start);
            host.check()?;
        }
        Ok(())
    }

    pub fn take_unflushed(&mut self) -> Vec<WorldRank> {
        std::mem::take(&mut self.unflushed).into_iter().collect()
    }
}

/// Tells a long transfer from a stalled one.
struct Progress<'a> {
    world: &'a WorldCore,
    count: u64,
    at: Instant,
}

impl<'a> Progress<'a> {
    fn new(world: &'a WorldCore) -> Self {
        Self { world, count: world.endpoint.mail_progress(), at: Instant::now() }
    }

    /// For how long no message has moved.
    fn idle(&mut self) -> Duration {
        if self.count != self.world.endpoint.mail_progress() {
            *self = Self::new(self.world);
        }
        self.at.elapsed()
    }
}

impl Pending {
    /// A transfer of the ring that `started` runs as, and what ends it.
    pub fn of_ring(started: &Started, sending: bool, peer: WorldRank, envelope: Envelope) -> (Self, Done) {
        let text =
            format!("transfer {} rank {peer} in {started}", if sending { "to" } else { "from" }).into();
        let (receipt, ring, group) =
            (Arc::new(ResultCell::new()), Some(started.clone()), started.group.clone());
        let pending = Self {
            extension: started.extension,
            sending,
            ring,
            world: started.world.clone(),
            group,
            peer: Some(peer),
            envelope,
            text,
            receipt: receipt.clone(),
        };
        (pending, Box::new(move |outcome| receipt.set(outcome)))
    }

    pub fn has_ended(&self) -> bool {
        self.receipt.get(Duration::ZERO).is_some()
    }

    fn fail(&self, failure: impl Into<Failure>) -> Error {
        let call = Some(if self.sending { "send" } else { "recv" }.into());
        match &self.ring {
            Some(started) => started.fail(failure),
            None => self.world.fail_group(&self.group, Failure { call, ..failure.into() }),
        }
    }

    pub fn is_done(&self) -> bool {
        self.has_ended() || self.group.check().is_err() || self.gone().is_some()
    }

    fn peers(&self) -> Vec<WorldRank> {
        let (members, own) = (&self.group.identity.members, self.world.rank);
        self.peer
            .map_or_else(|| members.iter().copied().filter(|&rank| rank != own).collect(), |peer| vec![peer])
    }

    /// A peer that has gone, and whether it said goodbye. Any sender will do, so all must have left, or one
    /// vanished. What it had sent may still arrive, so a wait then goes on for a moment.
    fn gone(&self) -> Option<Departure> {
        let (world, peers) = (&self.world, self.peers());
        let fate = |&rank: &WorldRank| {
            let heard = world.departure(|gone| gone.rank == rank).map(|gone| gone.clean);
            heard.or_else(|| world.endpoint.is_alive(rank).filter(|alive| !alive))
        };
        let vanished = peers
            .iter()
            .find(|&rank| fate(rank) == Some(false))
            .map(|&rank| Departure { rank, clean: false });
        let all_left = || peers.iter().all(|rank| fate(rank).is_some());
        vanished.or_else(|| peers.first().filter(|_| all_left()).map(|&rank| Departure { rank, clean: true }))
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

    /// From this member to the other end of a message that has ended, by the shorter way round. So all members of a ring
    /// have the same, and the ends of a pipeline do not.
    fn distance(&self) -> i64 {
        let Some(peer) = self.peer.and(self.peer()) else { return 0 };
        let (ahead, size) = (i64::from(peer.0) - i64::from(self.group.me.0), self.group.size() as i64);
        if 2 * ahead.abs() > size { ahead - size * ahead.signum() } else { ahead }
    }

    fn conclude(&self, receipt: Receipt) -> Result<()> {
        use tpu_dist_fabric::Error::{Died, Left};
        let (group, text) = (&self.group, &self.text);
        Err(self.fail(match receipt {
            Ok((_, sent)) if sent == self.envelope => return Ok(()),
            Ok((peer, Envelope { dtype, len, .. })) => Failure::new(
                Error::Mismatch(format!(
                    "rank {}'s {text} does not match: rank {peer} sent {} elements of {dtype}",
                    self.world.rank,
                    len / dtype.size()
                )),
                [peer],
            ),
            Err(Died(rank) | Left(rank)) => self.or_frozen(hung_up(&self.world, group, text, rank)),
            Err(other) => {
                // A core does not say why a transfer broke off.
                let start = Instant::now();
                while start.elapsed() < HEARSAY && group.check().is_ok() && self.gone().is_none() {
                    pause(start);
                }
                match self.gone() {
                    Some(departure) => lost(&self.world, text, departure),
                    None => {
                        Error::Backend(format!("{text} failed on rank {}: {other}", self.world.rank)).into()
                    }
                }
            }
        }))
    }

    fn timed_out(&self, timeout: Duration, peers: &[WorldRank]) -> Failure {
        let world = &self.world;
        let (culprits, rows) = chain::follow(world, &self.group, peers, timeout);
        let text = format!("rank {}'s {} timed out after {timeout:?}", world.rank, self.text);
        if culprits.is_empty() {
            return Failure::new(Error::Timeout(format!("{text}{rows}")), peers.iter().copied());
        }
        let (names, hold) =
            (name_ranks(culprits.iter().copied()), if culprits.len() == 1 { "holds" } else { "hold" });
        Failure::new(Error::Timeout(format!("{text}: {names} {hold} it up{rows}")), culprits)
    }

    /// The peer may have timed out and exited while a frozen member, above it in the tree, held its notice up.
    fn or_frozen(&self, loss: Failure) -> Failure {
        match frozen_members(&self.world, &self.group, self.group.timeout()) {
            frozen if frozen.is_empty() || self.group.check().is_err() => loss,
            frozen => self.timed_out(self.group.timeout(), &frozen),
        }
    }

    /// The time counts from the start of the wait, since a receive may be posted long before it is due.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let (group, world) = (&self.group, &self.world);
        let timeout = timeout
            .or(self.ring.as_ref().map(|started| started.timeout))
            .unwrap_or(group.identity.shared.timeout_with(self.extension));
        let (start, mut progress, mut blocked) = (Instant::now(), Progress::new(world), None);
        let (start_us, _idle) = (now_us(), Idle::begin());
        loop {
            if let Some(receipt) = self.receipt.get(TICK.min(timeout)) {
                if !self.sending && self.ring.is_none() {
                    group.identity.shared.extensions.end(self.extension);
                }
                if self.ring.is_none() {
                    world.recorder.note_message_wait(start_us, self.distance());
                }
                return self.conclude(receipt);
            }
            group.check()?;
            if world.settings.frontend.interrupted() {
                return Err(Error::Interrupted);
            }
            blocked.get_or_insert_with(|| {
                let for_mail = match self.peer.filter(|_| self.sending) {
                    Some(to) => world.endpoint.wait_to_send(to),
                    None => world.endpoint.wait_to_receive(self.peer),
                };
                // Every member is in a ring, so its waits hold up no vote.
                let awaiting = self.ring.is_none().then(|| Awaiting::new(world, &self.peers()));
                (for_mail, awaiting, Awaited::new(world, self.peer))
            });
            check_descriptors(world, &self.text).map_err(|error| self.fail(error))?;
            let is_idle = progress.idle() > AFTER_EXIT;
            if let Some(departure) = self.gone().filter(|_| is_idle) {
                return Err(self.fail(self.or_frozen(lost(world, &self.text, departure))));
            }
            if self.ring.is_some() && is_idle && group.queue.is_closing() {
                let text =
                    format!("rank {} destroyed the group before its {} finished", world.rank, self.text);
                return Err(self.fail(Failure::new(Error::PeerLost(text), [world.rank])));
            }
            if start.elapsed() >= timeout {
                return Err(self.fail(self.timed_out(timeout, &self.peers())));
            }
        }
    }
}
