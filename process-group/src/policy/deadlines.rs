//! The deadline of each launch, from the call until the ledger has confirmed it and the device has finished it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Added to a launch's timeout while the core cannot be asked: the launch may have finished long ago.
const UNOBSERVED_GRACE: Duration = Duration::from_secs(300);
/// After this long, a launch that has not finished is worth looking into.
const SLOW_AFTER: Duration = Duration::from_secs(1);

/// One launch. `call` is whatever its maker needs to word a fault.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch<C> {
    /// Its place in the ledger.
    pub number: u64,
    pub at: Instant,
    pub timeout: Duration,
    pub call: C,
}

/// What is wrong with a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    /// Some rank has not made it within its timeout.
    Unconfirmed,
    /// The device has been at it for longer than its timeout.
    Overdue,
    /// It is still in time, but will not finish if a rank has vanished or frozen.
    Slow,
    /// The device route has failed, this launch cannot finish, and no exception can reach a thread that waits for it.
    Stuck,
}

/// What the rest of the rank knows.
#[derive(Clone, Copy)]
pub struct Facts {
    /// How many launches the ledger has confirmed.
    pub confirmed: u64,
    /// Whether it can confirm more.
    pub can_confirm: bool,
    pub route_failed: bool,
    /// A rank has gone without a goodbye, so even a confirmed launch may lack a device.
    pub rank_vanished: bool,
    /// How long a launch that cannot finish is given after the failure. With `None` it is never stuck.
    pub stuck_after: Option<Duration>,
}

/// `E` is what the device is asked with, and is dropped as soon as the launch has finished.
pub struct Deadlines<C, E> {
    /// Oldest first, and always the last one.
    unconfirmed: VecDeque<Launch<C>>,
    /// Oldest first, which is the order in which they finish.
    unfinished: VecDeque<(Launch<C>, E)>,
    last_finish: Option<Instant>,
    /// When the device last said that it had not finished.
    last_asked: Option<Instant>,
    last_confirmation: Option<(u64, Instant)>,
    /// No result from this launch on can be trusted.
    first_failed: Option<u64>,
    failed_at: Option<Instant>,
}

impl<C, E> Default for Deadlines<C, E> {
    fn default() -> Self {
        Self {
            unconfirmed: VecDeque::new(),
            unfinished: VecDeque::new(),
            last_finish: None,
            last_asked: None,
            last_confirmation: None,
            first_failed: None,
            failed_at: None,
        }
    }
}

impl<C: Clone, E> Deadlines<C, E> {
    /// Adds the newest launch, and says whether it is the first.
    pub fn handle_launch(&mut self, launch: Launch<C>, event: E) -> bool {
        self.unconfirmed.push_back(launch.clone());
        self.unfinished.push_back((launch, event));
        self.unconfirmed.len() == 1
    }

    /// The launch that the device is at, as far as is known.
    pub fn running(&self) -> Option<&(Launch<C>, E)> {
        self.unfinished.front()
    }

    /// The last of the launches that have yet to finish.
    pub fn newest(&self) -> Option<&Launch<C>> {
        self.unfinished.back().map(|(launch, _)| launch)
    }

    /// When the device came to its launch, and for how long it has been seen at it.
    fn time_at(&self, launch: &Launch<C>) -> (Instant, Duration) {
        let since = launch.at.max(self.last_finish.unwrap_or(launch.at));
        (since, self.last_asked.unwrap_or(since).saturating_duration_since(since))
    }

    /// Whether the device has been seen at one launch for half of its timeout.
    pub fn is_stalled(&self) -> bool {
        self.running().is_some_and(|(launch, _)| self.time_at(launch).1 > launch.timeout / 2)
    }

    /// That launch, or the next one after it, unless both are confirmed.
    pub fn find(&self, launch: u64) -> Option<&Launch<C>> {
        self.unconfirmed.iter().find(|entry| entry.number >= launch)
    }

    /// Another thread may have said so first.
    pub fn handle_finished(&mut self, launch: u64, now: Instant) {
        if self.running().is_some_and(|(oldest, _)| oldest.number == launch) {
            self.unfinished.pop_front();
            self.last_finish = Some(now);
        }
    }

    pub fn handle_unfinished(&mut self, asked: Instant) {
        self.last_asked = Some(asked);
    }

    pub fn handle_failed(&mut self, launch: u64, now: Instant) {
        self.first_failed = self.first_failed.into_iter().chain([launch]).min();
        self.handle_finished(launch, now);
    }

    /// After a launch has failed on some device, the next one there pairs with it on the others.
    pub fn distrust_unfinished(&mut self) {
        let oldest = self.running().map(|(oldest, _)| oldest.number);
        self.first_failed = self.first_failed.into_iter().chain(oldest).min();
    }

    /// Whether `launch` and all before it have been seen to finish well.
    pub fn has_succeeded(&self, launch: u64) -> bool {
        let oldest = self.running().map(|(oldest, _)| oldest.number);
        self.first_failed.into_iter().chain(oldest).all(|first| first > launch)
    }

    pub fn forget_unconfirmed(&mut self) {
        self.unconfirmed.clear();
    }

    /// The time of a launch counts from its call, or from the end of the one before it: a deep queue is no fault.
    pub fn check(&mut self, facts: Facts, now: Instant) -> Option<(Alarm, Launch<C>)> {
        if self.last_confirmation.is_none_or(|(count, _)| count < facts.confirmed) {
            self.last_confirmation = Some((facts.confirmed, now));
        }
        while self.unconfirmed.len() > 1 && self.unconfirmed[0].number < facts.confirmed {
            self.unconfirmed.pop_front();
        }
        let failed_for = facts.route_failed.then(|| now - *self.failed_at.get_or_insert(now));
        if let (Some(launch), Some((_, confirmed_at))) = (self.unconfirmed.front(), self.last_confirmation)
            && facts.can_confirm
            && !facts.route_failed
            && launch.number >= facts.confirmed
            && now - launch.at.max(confirmed_at) > launch.timeout
        {
            return Some((Alarm::Unconfirmed, launch.clone()));
        }
        let (launch, _) = self.running()?;
        let (since, observed) = self.time_at(launch);
        let waited = now - since;
        let is_overdue = observed > launch.timeout || waited > launch.timeout + UNOBSERVED_GRACE;
        let alarm = match failed_for {
            Some(failed_for) => {
                // Any other launch is honest work that was queued before the fault.
                let is_doomed = is_overdue
                    || facts.rank_vanished
                    || launch.number >= facts.confirmed.min(self.first_failed.unwrap_or(u64::MAX));
                (is_doomed && waited.min(failed_for) > facts.stuck_after?).then_some(Alarm::Stuck)?
            }
            None if is_overdue => Alarm::Overdue,
            None => (observed > SLOW_AFTER).then_some(Alarm::Slow)?,
        };
        Some((alarm, launch.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEALTHY: Facts = Facts {
        confirmed: 2,
        can_confirm: true,
        route_failed: false,
        rank_vanished: false,
        stuck_after: Some(Duration::from_secs(5)),
    };
    const FAILED: Facts = Facts { route_failed: true, ..HEALTHY };

    /// The second at which two launches with a timeout of 60 s first raise an alarm that is more than `Slow`.
    fn first_alarm(facts: Facts, finishes_at: u64, can_ask: bool) -> Option<(u64, Alarm, u64)> {
        let (start, mut deadlines) = (Instant::now(), Deadlines::default());
        for number in 0..2 {
            deadlines
                .handle_launch(Launch { number, at: start, timeout: Duration::from_secs(60), call: () }, ());
        }
        (0..1000).find_map(|second| {
            let now = start + Duration::from_secs(second);
            if second == finishes_at {
                deadlines.handle_finished(0, now);
            }
            if can_ask {
                deadlines.handle_unfinished(now);
            }
            let (alarm, launch) = deadlines.check(facts, now).filter(|(alarm, _)| *alarm != Alarm::Slow)?;
            Some((second, alarm, launch.number))
        })
    }

    #[test]
    fn each_alarm_comes_when_it_is_due_and_no_sooner() {
        use Alarm::{Overdue, Stuck, Unconfirmed};
        let never = u64::MAX;
        for (what, facts, finishes_at, can_ask, expected) in [
            ("a hang", HEALTHY, never, true, Some((61, Overdue, 0))),
            ("a deep queue", HEALTHY, 50, true, Some((111, Overdue, 1))),
            ("a core that cannot be asked", HEALTHY, never, false, Some((361, Overdue, 0))),
            ("a missing rank", Facts { confirmed: 1, ..HEALTHY }, 50, true, Some((61, Unconfirmed, 1))),
            (
                "no root",
                Facts { confirmed: 0, can_confirm: false, ..HEALTHY },
                never,
                true,
                Some((61, Overdue, 0)),
            ),
            (
                "honest work, then no partner",
                Facts { confirmed: 1, ..FAILED },
                40,
                true,
                Some((46, Stuck, 1)),
            ),
            ("a hang after a fault", FAILED, never, true, Some((61, Stuck, 0))),
            ("a killed rank", Facts { rank_vanished: true, ..FAILED }, never, true, Some((6, Stuck, 0))),
            ("no exit", Facts { confirmed: 0, stuck_after: None, ..FAILED }, never, true, None),
        ] {
            assert_eq!(first_alarm(facts, finishes_at, can_ask), expected, "{what}");
        }
    }
}
