//! What a rank does while it waits: keeps deadlines, notices faults, and looks for deadlocks.

use std::time::{Duration, Instant};

use tpu_dist_collectives::WorldRank;
use tpu_dist_fabric::{Stall, TICK};

use crate::diagnose::{self, Blocked};
use crate::group::{GroupCore, Started};
use crate::{Error, Result};

/// A rank may finish its part of a call and exit while others still work on theirs. So a rank that has gone
/// is a fault only once a wait has stalled for this long.
pub(crate) const AFTER_EXIT: Duration = Duration::from_secs(1);
/// How long a rank whose peer hung up waits to hear the first cause.
const HEARSAY: Duration = Duration::from_millis(500);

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

/// The user's thread, waiting for a collective that needs every member.
pub(crate) struct Waiter<'a> {
    started: &'a Started,
    probes: Option<Probes>,
    published: bool,
}

impl<'a> Waiter<'a> {
    pub fn new(started: &'a Started) -> Self {
        Self { started, probes: None, published: false }
    }

    pub fn tick(&mut self) -> Result<()> {
        let world = &self.started.group.world;
        self.started.group.check()?;
        if world.settings.frontend.interrupted() {
            return Err(Error::Interrupted);
        }
        if self.probes.get_or_insert_with(Probes::new).due() && world.settings.frontend.is_only_thread() {
            self.published = true;
            let blocked = Blocked::new(self.started);
            *world.blocked.lock() = Some(blocked.clone());
            diagnose::find_deadlock(world, blocked);
        }
        self.started.group.check()
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.published {
            *self.started.group.world.blocked.lock() = None;
        }
    }
}

/// The error for a wait in `what` that needs a rank that has gone.
pub(crate) fn lost(what: &dyn std::fmt::Display, rank: WorldRank, clean: bool) -> Error {
    let how = if clean {
        "left the job or destroyed the group first"
    } else {
        "was killed, crashed, or can no longer be reached"
    };
    Error::PeerLost(format!("{what} cannot finish: rank {rank} {how}"))
}

/// A member that has gone: any that vanished, or else one of `missing` that said goodbye.
pub(crate) fn gone_member(group: &GroupCore, missing: &[WorldRank]) -> Option<(WorldRank, bool)> {
    let gone = group.world.gone.lock();
    let relevant = gone
        .iter()
        .filter(|&(rank, &clean)| if clean { missing } else { &group.identity.members[..] }.contains(rank));
    relevant.min_by_key(|&(_, &clean)| clean).map(|(&rank, &clean)| (rank, clean))
}

/// The ranks that have been silent for longer than a call's timeout.
pub(crate) fn frozen(started: &Started) -> Vec<WorldRank> {
    let silent = started.group.world.control().silent();
    silent.into_iter().filter(|&(_, silence)| silence > started.timeout).map(|(rank, _)| rank).collect()
}

/// Explains a connection that `rank` closed. It may have done so because of another rank's fault.
pub(crate) fn hung_up(group: &GroupCore, what: &dyn std::fmt::Display, rank: WorldRank) -> Error {
    let start = Instant::now();
    let vanished = || gone_member(group, &[]).map(|(rank, _)| rank);
    while start.elapsed() < HEARSAY && group.check().is_ok() && vanished().is_none() {
        std::thread::sleep(TICK / 5);
    }
    let said_goodbye = group.world.gone.lock().get(&rank) == Some(&true)
        || group.world.endpoint.is_alive(rank) == Some(true);
    vanished().map_or_else(|| lost(what, rank, said_goodbye), |rank| lost(what, rank, false))
}

/// Watches one call on the fabric.
pub(crate) struct Watcher<'a, 'b> {
    started: &'a Started,
    waiter: Option<&'a mut Waiter<'b>>,
    probes: Option<Probes>,
    stopped: Option<Error>,
}

impl<'a, 'b> Watcher<'a, 'b> {
    pub fn new(started: &'a Started, waiter: Option<&'a mut Waiter<'b>>) -> Self {
        Self { started, waiter, probes: None, stopped: None }
    }

    pub fn watch(&mut self, stall: &Stall) -> bool {
        self.stopped = self.check(stall).err();
        self.stopped.is_none()
    }

    fn check(&mut self, stall: &Stall) -> Result<()> {
        let (started, group) = (self.started, &self.started.group);
        group.check()?;
        self.waiter.as_mut().map_or(Ok(()), |waiter| waiter.tick())?;
        if stall.waited > AFTER_EXIT {
            if let Some((rank, clean)) = gone_member(group, stall.missing) {
                return Err(lost(started, rank, clean));
            }
            if group.lane.is_closing() {
                return Err(Error::PeerLost(format!(
                    "rank {} destroyed the group before {started} finished",
                    group.world.rank
                )));
            }
        }
        if stall.waited > started.timeout {
            return Err(diagnose::timeout(started, started.timeout, stall.missing, None));
        }
        // A member whose call went to the device never shows up here.
        if self.probes.get_or_insert_with(Probes::new).due() {
            return diagnose::find_mismatch(started, stall.missing).map_or(Ok(()), Err);
        }
        Ok(())
    }

    /// Fails the group for the reason behind the fabric's `error`.
    pub fn conclude(self, error: tpu_dist_fabric::Error) -> Error {
        use tpu_dist_fabric::Error::{Died, Left, Mismatch, Stopped};
        let (started, group) = (self.started, &self.started.group);
        let error = match error {
            Stopped => self.stopped.unwrap_or_else(|| Error::Backend(format!("{started} was stopped"))),
            Mismatch(calls) => diagnose::mismatch(started, group.identity.members.iter().copied().zip(calls)),
            Died(rank) | Left(rank) => hung_up(group, started, rank),
            other => Error::Backend(format!("{started} failed on rank {}: {other}", group.world.rank)),
        };
        // A rank may have timed out and exited while a frozen one, above it in the tree, held its notice up.
        let mut frozen = frozen(started);
        frozen.retain(|rank| group.identity.members.contains(rank));
        group.fail(match error {
            Error::PeerLost(_) if !frozen.is_empty() && group.check().is_ok() => {
                diagnose::timeout(started, started.timeout, &frozen, None)
            }
            error => error,
        })
    }
}
