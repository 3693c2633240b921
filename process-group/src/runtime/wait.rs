//! What a rank does while it waits: keeps deadlines, notices faults, and looks for deadlocks.

use std::cell::Cell;
use std::fmt::Display;
use std::time::{Duration, Instant};

use tpu_dist_collectives::WorldRank;
use tpu_dist_fabric::{Stall, TICK};

use crate::backoff::answer_time;
use crate::diagnostics::explain;
use crate::diagnostics::timeouts;
use crate::error::{Error, Failure, Result};
use crate::policy::health::Departure;
use crate::state::communicator::Communicator;
use crate::state::idle::Idle;
use crate::state::loss::{frozen_members, gone_member, lost};
use crate::state::started::Started;
use crate::state::world::WorldCore;

/// A rank may finish its part of a call and exit while others still work on theirs. So a rank that has gone
/// is a fault only once a wait has stalled for this long.
pub(crate) const AFTER_EXIT: Duration = Duration::from_secs(1);
/// How long a rank whose peer hung up waits to hear the first cause.
pub(crate) const HEARSAY: Duration = Duration::from_millis(500);

/// How long the control plane may take to find that the processes of another host have all ended.
const HOST_LOSS: Duration = Duration::from_secs(4);

/// Says when to question the other ranks: soon after a wait starts, then less and less often.
struct Probes {
    start: Instant,
    next: Duration,
}

impl Probes {
    fn new() -> Self {
        Self { start: Instant::now(), next: Duration::from_millis(500) }
    }

    fn due(&mut self) -> bool {
        let due = self.start.elapsed() > self.next;
        if due {
            self.next = self.start.elapsed() + self.next.min(Duration::from_secs(10));
        }
        due
    }
}

thread_local! {
    /// Whether this thread has asked for the device. The waits of others hold up no vote.
    pub(crate) static USES_DEVICE: Cell<bool> = const { Cell::new(false) };
}

/// While it lives, the arbiter knows that this rank can make no offer before one of some others acts.
pub(crate) struct Awaiting<'a>(&'a WorldCore);

impl<'a> Awaiting<'a> {
    pub fn new(world: &'a WorldCore, ranks: &[WorldRank]) -> Option<Self> {
        (USES_DEVICE.get() || world.launches() == 0).then(|| {
            world.control().set_waiting(ranks);
            Self(world)
        })
    }
}

impl Drop for Awaiting<'_> {
    fn drop(&mut self) {
        self.0.control().set_waiting(&[]);
    }
}

/// The user's thread, waiting for a collective that needs every member.
pub(crate) struct Waiter<'a> {
    started: &'a Started,
    probes: Option<Probes>,
    published: bool,
    /// A wait for a verdict is known to the arbiter already.
    is_in_ledger: bool,
    awaiting: Option<Awaiting<'a>>,
    _idle: Idle,
}

impl<'a> Waiter<'a> {
    pub fn new(started: &'a Started) -> Self {
        Self {
            started,
            probes: None,
            published: false,
            is_in_ledger: false,
            awaiting: None,
            _idle: Idle::begin(),
        }
    }

    pub fn for_verdict(started: &'a Started) -> Self {
        let mut waiter = Self::new(started);
        waiter.is_in_ledger = true;
        waiter
    }

    /// Fails if the group has, or if the user has interrupted the wait.
    pub fn check(&mut self) -> Result<()> {
        self.started.group.check()?;
        if self.started.world.settings.frontend.interrupted() { Err(Error::Interrupted) } else { Ok(()) }
    }

    /// The same, after a tick with no progress.
    pub fn tick(&mut self) -> Result<()> {
        let (group, world) = (&self.started.group, &self.started.world);
        self.check()?;
        if self.probes.is_none() && !self.is_in_ledger {
            self.awaiting = Awaiting::new(world, &group.identity.members);
        }
        if self.probes.get_or_insert_with(Probes::new).due() && world.settings.frontend.is_only_thread() {
            self.published = true;
            let blocked = explain::blocked_in(self.started);
            *world.blocked.lock() = Some(blocked.clone());
            explain::find_deadlock(self.started, blocked);
        }
        group.check()
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.published {
            *self.started.world.blocked.lock() = None;
        }
    }
}

/// Explains a connection that `rank` closed. It may have done so because of another rank's fault.
pub(crate) fn hung_up(
    world: &WorldCore,
    group: &Communicator,
    what: &dyn Display,
    rank: WorldRank,
) -> Failure {
    let start = Instant::now();
    let is_unexplained = || group.check().is_ok() && gone_member(world, group, &[]).is_none();
    while start.elapsed() < HEARSAY && is_unexplained() {
        std::thread::sleep(TICK / 5);
    }
    let has_left = || world.departure(|gone| gone.rank == rank && gone.clean).is_some();
    let mut is_alive = world.endpoint.is_alive(rank);
    // If its whole host has gone, no rank there is left to say so.
    while is_alive.is_none() && start.elapsed() < HOST_LOSS && is_unexplained() && !has_left() {
        is_alive = world.all_answer(&[rank], answer_time(start)).then_some(true);
        std::thread::sleep(TICK / 5);
    }
    let clean = has_left() || is_alive == Some(true);
    let mut failure = lost(world, what, gone_member(world, group, &[]).unwrap_or(Departure { rank, clean }));
    let is_remote = world.endpoint.host(rank) != world.endpoint.host(world.rank);
    if let Error::PeerLost(text) = &mut failure.error
        && clean
        && is_remote
        && !has_left()
        && failure.ranks == [rank]
    {
        *text += &format!(", or its connection to rank {} has broken", world.rank);
    }
    failure
}

/// Fails if other ranks cannot connect to this one.
pub(crate) fn check_descriptors(world: &WorldCore, what: &dyn Display) -> Result<()> {
    let checked = world.endpoint.check_descriptors();
    checked.map_err(|error| Error::Backend(format!("{what} failed on rank {}: {error}", world.rank)))
}

/// Watches one call on the fabric.
pub(crate) struct Watcher<'a, 'b> {
    started: &'a Started,
    waiter: Option<&'a mut Waiter<'b>>,
    probes: Option<Probes>,
    stopped: Option<Failure>,
}

impl<'a, 'b> Watcher<'a, 'b> {
    pub fn new(started: &'a Started, waiter: Option<&'a mut Waiter<'b>>) -> Self {
        Self { started, waiter, probes: None, stopped: None }
    }

    pub fn watch(&mut self, stall: &Stall) -> bool {
        self.stopped = self.check(stall).err();
        self.stopped.is_none()
    }

    fn check(&mut self, stall: &Stall) -> std::result::Result<(), Failure> {
        let (started, group) = (self.started, &self.started.group);
        group.check()?;
        self.waiter.as_mut().map_or(Ok(()), |waiter| waiter.tick())?;
        check_descriptors(&started.world, started)?;
        if stall.waited > AFTER_EXIT {
            if let Some(departure) = gone_member(&started.world, group, stall.missing) {
                return Err(lost(&started.world, started, departure));
            }
            if group.queue.is_closing() {
                let rank = started.world.rank;
                let text = format!("rank {rank} destroyed the group before {started} finished");
                return Err(Failure::new(Error::PeerLost(text), [rank]));
            }
        }
        if stall.waited > started.timeout {
            return Err(timeouts::timeout(started, started.timeout, stall.missing, None));
        }
        if !self.probes.get_or_insert_with(Probes::new).due() {
            return Ok(());
        }
        // The ranks that would wait for one that has left may be the very ones that are absent.
        if let Some(departure) = gone_member(&started.world, group, &group.identity.members)
            && explain::lacks_a_member(started)
        {
            return Err(lost(&started.world, started, departure));
        }
        // A member whose call went to the device never shows up here.
        explain::find_mismatch(started).map_or(Ok(()), Err)
    }

    /// Fails the group for the reason behind the fabric's `error`.
    pub fn conclude(self, error: tpu_dist_fabric::Error) -> Error {
        use tpu_dist_fabric::Error::{Died, Left, Mismatch, Stopped};
        let (started, group) = (self.started, &self.started.group);
        let failure = match error {
            Stopped => {
                self.stopped.unwrap_or_else(|| Error::Backend(format!("{started} was stopped")).into())
            }
            Mismatch(calls) => explain::mismatch(started, group.identity.members.iter().copied().zip(calls)),
            Died(rank) | Left(rank) => hung_up(&started.world, group, started, rank),
            other => {
                Error::Backend(format!("{started} failed on rank {}: {other}", started.world.rank)).into()
            }
        };
        // A rank may have timed out and exited while a frozen one, above it in the tree, held its notice up.
        let frozen = frozen_members(&started.world, group, started.timeout);
        started.fail(match failure.error {
            Error::PeerLost(_) if !frozen.is_empty() && group.check().is_ok() => {
                timeouts::timeout(started, started.timeout, &frozen, None)
            }
            _ => failure,
        })
    }
}
