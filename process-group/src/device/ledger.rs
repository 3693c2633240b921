//! Enters launches in the control plane's ledger, and words its failures.

use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tpu_dist_compile_handshake::{Failure, MAX_UNCONFIRMED, Offer, Side, Stance, Ticket, Verdict};
use tpu_dist_fabric::TICK;

use super::graph::{GRAPH_LABEL, Listings};
use super::watchdog::Launches;
use crate::diagnose::{self, table};
use crate::group::Started;
use crate::wait::{Waiter, lost};
use crate::world::{Notice, WorldCore};
use crate::{Error, Result};

/// Why a healthy group takes the host route after another group's failure.
pub(crate) const RETIRED: &str = "the device route has failed; destroy the default group and make it again";

#[derive(Default)]
pub(crate) struct DeviceState {
    /// Once set, the ranks' launches are out of step for good.
    pub failure: OnceLock<Error>,
    /// How many launches this rank has made or is offering.
    pub offered: AtomicU64,
    pub listings: Listings,
    pub launches: Launches,
    /// Held from an offer to its launch.
    order: Mutex<()>,
}

impl WorldCore {
    pub fn check_device(&self) -> Result<()> {
        self.device.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Whether the device route has failed with none of this rank's launches in doubt, so that its tensors are
    /// sound and other groups can go on through the host.
    pub fn device_is_retired(&self) -> bool {
        self.device.failure.get().is_some() && self.control().launches() <= self.control().confirmed()
    }

    /// Fails the device route and this call's group on every rank, and gives the first failure.
    pub fn fail_device(&self, started: &Started, error: Error) -> Error {
        let shared = match &error {
            Error::Interrupted => Error::PeerLost(format!("rank {} was interrupted in {started}", self.rank)),
            Error::Backend(reason) | Error::Invalid(reason) => {
                Error::Backend(format!("{started} failed on rank {}: {reason}", self.rank))
            }
            other => other.clone(),
        };
        self.publish(Notice::Device(vec![started.group.identity.key], shared));
        if error == Error::Interrupted { error } else { self.check_device().err().unwrap_or(error) }
    }

    /// Every rank hears of the ledger's failure from the control plane, so none announces it.
    pub fn ledger_failed(&self, failure: &Failure) -> Error {
        let (groups, error) = match failure {
            Failure::Mismatch { launch, sides } => {
                let names = sides
                    .iter()
                    .flat_map(|side| &side.offer.seats)
                    .map(|seat| u128::from_str_radix(&seat.group, 16));
                let groups: Vec<u128> = names.flatten().collect();
                // An offer that was left behind by a failed group is no fault of the others.
                match self
                    .check_device()
                    .err()
                    .or_else(|| groups.iter().find_map(|&key| self.failure_of(key)))
                {
                    Some(cause) => (Vec::new(), cause),
                    None => (groups, self.describe_mismatch(*launch, sides)),
                }
            }
            &Failure::Gone { rank, launch, clean } => match self.device.launches.find(launch) {
                Some(started) => (vec![started.group.identity.key], lost(&started, rank, clean)),
                None => {
                    (Vec::new(), lost(&"a collective on the device, which needs every rank,", rank, clean))
                }
            },
        };
        let news = self.apply(&Notice::Device(groups, error.clone()));
        // The program may make no further call that could raise this.
        if news && matches!(failure, Failure::Mismatch { launch, .. } if *launch < self.control().launches())
        {
            let _ = writeln!(std::io::stderr(), "tpu_dist: {error}");
        }
        self.check_device().err().unwrap_or(error)
    }

    fn describe_mismatch(&self, launch: u64, sides: &[Side]) -> Error {
        let place = |offer: &Offer| {
            let seat = offer.seats.first()?;
            let known = u128::from_str_radix(&seat.group, 16).ok().and_then(|key| self.find_group(key));
            let unknown =
                || format!("the group of {}", tpu_dist_collectives::name_ranks(seat.members.iter().copied()));
            Some(format!(
                "#{} on {}",
                seat.call,
                known.map_or_else(unknown, |group| group.identity.to_string())
            ))
        };
        let own = sides
            .iter()
            .find(|side| side.ranks.contains(&self.rank))
            .or(sides.first())
            .map(|side| &side.offer);
        let own_place = own.and_then(place);
        let row = |side: &Side| match place(&side.offer)
            .filter(|_| sides.iter().any(|other| place(&other.offer) != own_place))
        {
            Some(place) => format!("{} as {place}  {}", side.offer.label, side.offer.site),
            None => format!("{}  {}", side.offer.label, side.offer.site),
        };
        let rows = table(sides.iter().flat_map(|side| side.ranks.iter().map(|&rank| (rank, row(side)))));
        let name = own.and_then(|offer| offer.label.split(' ').next()).unwrap_or("a call");
        let place = own_place.clone().unwrap_or_default();
        let mut text = format!("{name} {place} does not match{rows}");
        if self.control().launches() > launch {
            text += &format!(
                "\nThis rank had already launched it, so results on the device are undefined from call {place} on."
            );
        }
        if sides.iter().any(|side| side.offer.label.starts_with(GRAPH_LABEL)) {
            text += "\nIf ranks may compile different graphs, or recompile alone, set TPU_DIST_HANDSHAKE=dispatch.";
        }
        Error::Mismatch(text)
    }

    fn ledger_error(&self, started: &Started, failure: &Failure) -> Error {
        if let &Failure::Gone { rank, clean, .. } = failure {
            return started.group.fail(self.fail_device(started, lost(started, rank, clean)));
        }
        started.group.fail(self.ledger_failed(failure))
    }

    /// Calls `poll`, which waits a tick at most, until it has a value or the call's time is up.
    pub fn await_launch<T>(
        &self,
        started: &Started,
        launch: u64,
        timeout: Duration,
        needs_all: bool,
        mut poll: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let (start, mut waiter) = (Instant::now(), Waiter::new(started));
        loop {
            if let Some(value) = poll()? {
                return Ok(value);
            }
            let interrupted = || {
                if self.settings.frontend.interrupted() {
                    Err(Error::Interrupted)
                } else {
                    started.group.check()
                }
            };
            let healthy =
                self.check_device().and_then(|()| if needs_all { waiter.tick() } else { interrupted() });
            let on_time = || {
                if start.elapsed() < timeout {
                    Ok(())
                } else {
                    Err(diagnose::timeout(started, timeout, &[], Some(launch)))
                }
            };
            healthy.and_then(|()| on_time()).map_err(|error| self.fail_device(started, error))?;
        }
    }

    /// Waits for this thread's turn to launch. A vote gives up after its grace: the thread that has the turn
    /// may be waiting for a rank that is waiting for this call.
    pub fn take_order(&self, started: &Started, stance: Stance) -> Result<Option<MutexGuard<'_, ()>>> {
        if let Some(order) = self.device.order.try_lock() {
            return Ok(Some(order));
        }
        let start = Instant::now();
        let expired = || matches!(stance, Stance::Vote { grace: Some(grace) } if start.elapsed() > grace);
        let poll = || Ok(self.device.order.try_lock_for(TICK).map(Some).or(expired().then_some(None)));
        self.await_launch(started, self.control().launches(), started.timeout, false, poll)
    }

    /// Takes the next launch without waiting for the others.
    pub fn post(&self, started: &Started, offer: Offer) -> Result<()> {
        let control = self.control();
        let launch = control.post(offer).map_err(|failure| self.ledger_error(started, &failure))?;
        self.device.offered.store(launch + 1, Ordering::Relaxed);
        // A rank that is this far ahead waits, so that the ledger stays bounded.
        match (launch + 1).checked_sub(MAX_UNCONFIRMED / 2).filter(|&due| control.confirmed() < due) {
            Some(due) => {
                self.await_launch(started, due, started.timeout, false, || self.poll_confirmed(started, due))
            }
            None => Ok(()),
        }
    }

    pub fn poll_confirmed(&self, started: &Started, count: u64) -> Result<Option<()>> {
        let start = Instant::now();
        let confirmed = self
            .control()
            .wait_confirmed(count, TICK)
            .map_err(|failure| self.ledger_error(started, &failure))?;
        // Once the root has left nothing more is confirmed. It left cleanly only after its own last launch.
        let orphaned = !confirmed && self.gone.lock().values().any(|&clean| clean);
        if !confirmed && !orphaned {
            std::thread::sleep(TICK.saturating_sub(start.elapsed()));
        }
        Ok((confirmed || orphaned).then_some(()))
    }

    /// Offers the next launch, and waits for the verdict.
    pub fn propose(&self, started: &Started, offer: Offer, stance: Stance) -> Result<Verdict> {
        let launch = self.control().launches();
        self.device.offered.store(launch + 1, Ordering::Relaxed);
        let verdict = self.verdict(started, self.control().propose(offer, stance), stance);
        verdict.inspect(|_| self.device.offered.store(self.control().launches(), Ordering::Relaxed))
    }

    /// Sends a call to the host on every member, without taking part in the vote.
    pub fn decline(&self, started: &Started, mut offer: Offer) -> Result<Verdict> {
        self.verdict(started, self.control().decline(offer.seats.remove(0)), Stance::Firm)
    }

    fn verdict(&self, started: &Started, ticket: Ticket, stance: Stance) -> Result<Verdict> {
        let grace = if let Stance::Vote { grace } = stance { grace } else { None };
        let poll = || {
            let answer = ticket.wait(TICK).transpose();
            if let Err(failure @ Failure::Mismatch { .. }) = &answer {
                self.ledger_failed(failure);
            }
            match answer {
                Ok(None) | Err(_) if self.device_is_retired() && started.group.check().is_ok() => {
                    Ok(Some(Verdict::Host { reason: RETIRED.into() }))
                }
                answer => answer.map_err(|failure| self.ledger_error(started, &failure)),
            }
        };
        // A vote ends by itself after its grace, and the call's time then runs on the host route.
        let timeout =
            started.timeout.max(grace.map_or(Duration::ZERO, |grace| grace + Duration::from_secs(1)));
        self.await_launch(started, self.control().launches(), timeout, stance == Stance::Firm, poll)
    }
}
