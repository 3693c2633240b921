//! Enters launches in the control plane's ledger.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use tpu_dist_control_plane::{self as control, Gather, MAX_UNCONFIRMED, Offer, Proposal, Ticket, Verdict};
use tpu_dist_fabric::TICK;

use crate::diagnostics::timeouts;
use crate::error::{Failure, Result};
use crate::policy::clearance::RingFacts;
use crate::policy::routes::{Action, Decision, RETIRED};
use crate::runtime::wait::{AFTER_EXIT, HEARSAY, Waiter};
use crate::state::idle::Idle;
use crate::state::loss::lost;
use crate::state::started::Started;
use crate::state::stats::Counter;
use crate::state::world::WorldCore;

impl WorldCore {
    /// Calls `poll`, which waits a tick at most, until it has a value or the call's time is up.
    pub fn await_launch<T>(
        self: &Arc<Self>,
        started: &Started,
        launch: u64,
        timeout: Duration,
        needs_all: bool,
        mut poll: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let (start, mut waiter) = (Instant::now(), Waiter::for_verdict(started));
        loop {
            if let Some(value) = poll()? {
                return Ok(value);
            }
            let healthy =
                self.check_device().and_then(|()| if needs_all { waiter.tick() } else { waiter.check() });
            healthy.map_err(|error| self.fail_device(started, error))?;
            if start.elapsed() >= timeout {
                return Err(self.fail_device(started, timeouts::timeout(started, timeout, &[], Some(launch))));
            }
        }
    }

    /// Swaps numbers through the tree. It is used only where every rank is at the same launch.
    pub fn gather(
        self: &Arc<Self>,
        started: &Started,
        value: u64,
        gather: Gather,
    ) -> std::result::Result<Vec<u64>, Failure> {
        let round = self.device.gathers.fetch_add(1, Ordering::Relaxed) + 1;
        let (gathering, start) = (self.control().gather(value, gather), Instant::now());
        let mut waiter = Waiter::for_verdict(started);
        loop {
            if let Some(values) = gathering.wait(TICK) {
                return Ok(values);
            }
            self.check_device().and_then(|()| waiter.check())?;
            if let Some(departure) = self.departure(|_| true).filter(|_| start.elapsed() > AFTER_EXIT) {
                // It may have left with the result, which is then on its way here too.
                return gathering.wait(HEARSAY).ok_or_else(|| lost(self, started, departure));
            }
            if start.elapsed() > started.timeout {
                return Err(timeouts::gather_timeout(started, round));
            }
        }
    }

    /// Waits for this thread's turn to launch. An offer that can give way does so after its `grace`: the thread
    /// that has the turn may be waiting for a rank that is waiting for this call.
    pub fn take_order(
        &self,
        started: &Started,
        grace: Option<Duration>,
    ) -> Result<Option<MutexGuard<'_, ()>>> {
        if let Some(order) = self.device.order.try_lock() {
            return Ok(Some(order));
        }
        let start = Instant::now();
        let expired = || grace.is_some_and(|grace| start.elapsed() > grace);
        let poll = || Ok(self.device.order.try_lock_for(TICK).map(Some).or(expired().then_some(None)));
        started.world.await_launch(started, self.launches(), outlasting(started, grace), false, poll)
    }

    /// A ring that is `in_region` has cut that region already.
    pub fn ring_facts(&self, holds_posts: bool, in_region: bool) -> RingFacts {
        RingFacts {
            holds_posts,
            launches: self.launches(),
            confirmed: self.control().confirmed(),
            is_deferring: self.device.regions.load(Ordering::Relaxed) > u64::from(in_region),
            route_failed: self.device.failure().is_some(),
        }
    }

    /// Makes the offer as decided. A post's verdict names no partition.
    pub fn offer(self: &Arc<Self>, started: &Started, offer: Offer, decision: &Decision) -> Result<Verdict> {
        let verdict = match decision.action {
            Action::Post => self.post(started, offer).map(|()| Verdict::Launch { partitions: Vec::new() }),
            Action::Propose(proposal) => self.propose(started, offer, proposal),
        };
        verdict.inspect(|verdict| self.count_unmet(decision, verdict))
    }

    fn count_unmet(&self, decision: &Decision, verdict: &Verdict) {
        let count = |unmet| Some(decision.unmet_after(unmet, verdict));
        let _ = self.device.unmet.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count);
    }

    /// Takes the next launch without waiting for the others.
    fn post(self: &Arc<Self>, started: &Started, offer: Offer) -> Result<()> {
        let control = self.control();
        // A ring that runs needs only its members, who are all in it, and has its own deadline.
        let mut no_ring = self.device.rings.try_write();
        while no_ring.is_none() {
            Waiter::new(started).check().map_err(|error| self.fail_device(started, error))?;
            no_ring = self.device.rings.try_write_for(TICK);
        }
        let launch = control.post(offer).map_err(|failure| self.ledger_error(started, &failure))?;
        drop(no_ring);
        self.device.offered.store(launch + 1, Ordering::Relaxed);
        // A rank that is this far ahead waits, so that the ledger stays bounded.
        match (launch + 1).checked_sub(MAX_UNCONFIRMED / 2).filter(|&due| control.confirmed() < due) {
            Some(due) => {
                self.await_launch(started, due, started.timeout, false, || self.poll_confirmed(started, due))
            }
            None => Ok(()),
        }
    }

    pub fn poll_confirmed(self: &Arc<Self>, started: &Started, count: u64) -> Result<Option<()>> {
        let start = Instant::now();
        let confirmed = self
            .control()
            .wait_confirmed(count, TICK)
            .map_err(|failure| self.ledger_error(started, &failure))?;
        // Once the root has left nothing more is confirmed. It left cleanly only after its own last launch.
        let orphaned = !confirmed && self.departure(|gone| gone.clean).is_some();
        if !confirmed && !orphaned {
            std::thread::sleep(TICK.saturating_sub(start.elapsed()));
        }
        Ok((confirmed || orphaned).then_some(()))
    }

    /// Offers the next launch, and waits for the verdict.
    fn propose(self: &Arc<Self>, started: &Started, offer: Offer, proposal: Proposal) -> Result<Verdict> {
        let launch = self.control().launches();
        self.device.offered.store(launch + 1, Ordering::Relaxed);
        let _idle = Idle::begin();
        if let Some(verdict) = self.control().vote_locally(&offer, proposal) {
            Counter::LocalVerdicts.add(1);
            return Ok(verdict);
        }
        let verdict = self.verdict(started, self.control().propose(offer, proposal), proposal);
        verdict.inspect(|_| self.device.offered.store(self.control().launches(), Ordering::Relaxed))
    }

    /// Sends a call to the host on every member, without taking part in the vote.
    pub fn decline(
        self: &Arc<Self>,
        started: &Started,
        mut offer: Offer,
        decision: &Decision,
    ) -> Result<Verdict> {
        let ticket = self.control().decline(offer.group_calls.remove(0));
        self.verdict(started, ticket, Proposal::Firm).inspect(|verdict| self.count_unmet(decision, verdict))
    }

    fn verdict(self: &Arc<Self>, started: &Started, ticket: Ticket, proposal: Proposal) -> Result<Verdict> {
        let poll = || {
            let answer = ticket.wait(TICK).transpose();
            if let Err(failure @ control::Failure::Mismatch { .. }) = &answer {
                self.ledger_failed(failure);
            }
            match answer {
                Ok(None) | Err(_) if self.device_is_retired() && started.group.check().is_ok() => {
                    Ok(Some(Verdict::Host { reason: RETIRED.into() }))
                }
                answer => answer.map_err(|failure| self.ledger_error(started, &failure)),
            }
        };
        let timeout = outlasting(started, proposal.grace());
        self.await_launch(started, self.launches(), timeout, proposal == Proposal::Firm, poll)
    }
}

/// An offer with a grace ends by itself, and the call's time then runs on the host route.
fn outlasting(started: &Started, grace: Option<Duration>) -> Duration {
    started.timeout.max(grace.map_or(Duration::ZERO, |grace| grace + Duration::from_secs(1)))
}
