//! What a rank has heard of departures and failures, and which of them came first.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tpu_dist_collectives::WorldRank;

use crate::error::Failure;

/// A rank that goes within this time of an earlier fault is taken to have gone because of it.
const AFTERMATH: Duration = Duration::from_secs(60);
/// How many failures are remembered.
const MAX_FAILURES: usize = 1024;

/// A rank that has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Departure {
    pub rank: WorldRank,
    /// Whether it said goodbye.
    pub clean: bool,
}

/// Why a rank has gone.
#[derive(Debug, PartialEq, Eq)]
pub enum Cause {
    /// This departure, which may be the rank's own.
    Departure(Departure),
    /// One of its groups had failed.
    Failure(Failure),
}

/// Where a failure happened.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Scope {
    /// The keys of the groups that refuse calls from now on.
    pub groups: Vec<u128>,
    /// The ranks that get the error; or none, if the device route has failed and any rank may.
    pub members: Option<Arc<[WorldRank]>>,
}

#[derive(Default)]
pub struct Health {
    gone: BTreeMap<WorldRank, (bool, Instant)>,
    /// Oldest first.
    failures: VecDeque<(Scope, Failure, Instant)>,
    first_failure: Option<Failure>,
    /// The ranks that a group has gone on without. They explain no later fault.
    outlived: BTreeSet<WorldRank>,
}

impl Health {
    /// Says whether it is the first sign of a fault.
    pub fn handle_departure(&mut self, Departure { rank, clean }: Departure, now: Instant) -> bool {
        let is_loss = |rank, clean: bool| !clean && !self.outlived.contains(&rank);
        let is_first = is_loss(rank, clean)
            && self.first_failure.is_none()
            && !self.gone.iter().any(|(&rank, &(clean, _))| is_loss(rank, clean));
        self.gone.entry(rank).or_insert((clean, now));
        is_first
    }

    /// A group has gone on without `excluded`, so the next failure is a first one again.
    pub fn handle_shrink(&mut self, excluded: &[WorldRank]) {
        self.outlived.extend(excluded);
        self.first_failure = None;
    }

    fn is_outlived(&self, failure: &Failure) -> bool {
        failure.ranks.iter().any(|rank| self.outlived.contains(rank))
    }

    /// Any rank's failure, which may concern a group that this rank has yet to make.
    pub fn handle_failure(&mut self, scope: &Scope, failure: &Failure, now: Instant) {
        if self.failures.len() == MAX_FAILURES {
            self.failures.pop_front();
        }
        self.failures.push_back((scope.clone(), failure.clone(), now));
    }

    /// A failure that has stopped something on this rank. Says whether it is the first.
    pub fn handle_own_failure(&mut self, failure: &Failure) -> bool {
        let is_first = self.first_failure.is_none() && !self.is_outlived(failure);
        if is_first {
            self.first_failure = Some(failure.clone());
        }
        is_first
    }

    pub fn first_failure(&self) -> Option<&Failure> {
        self.first_failure.as_ref()
    }

    pub fn failure_of(&self, group: u128) -> Option<&Failure> {
        self.failures.iter().find(|(scope, ..)| scope.groups.contains(&group)).map(|(_, failure, _)| failure)
    }

    pub fn has_gone(&self, rank: WorldRank) -> bool {
        self.gone.contains_key(&rank)
    }

    /// The earliest departure that passes `test`, preferring those without a goodbye.
    pub fn departure(&self, test: impl Fn(Departure) -> bool) -> Option<Departure> {
        let all = self.gone.iter().map(|(&rank, &(clean, at))| (Departure { rank, clean }, at));
        let first = all.filter(|&(gone, _)| test(gone)).min_by_key(|&(gone, at)| (gone.clean, at));
        first.map(|(gone, _)| gone)
    }

    /// The first cause behind `departure`, which this rank may have noticed before it heard of it.
    pub fn cause(&self, departure: Departure, now: Instant) -> Cause {
        let went = self.gone.get(&departure.rank).map_or(now, |&(_, at)| at);
        let led_to_it = |at: Instant| at <= went && went - at < AFTERMATH;
        let reached_it =
            |scope: &Scope| scope.members.as_ref().is_none_or(|ranks| ranks.contains(&departure.rank));
        let is_cause = |Departure { rank, clean }| {
            !clean && !self.outlived.contains(&rank) && led_to_it(self.gone[&rank].1)
        };
        if let Some(first) = self.departure(is_cause) {
            return Cause::Departure(first);
        }
        // A rank that a failure has reached says goodbye. One that does not has a fault of its own.
        let earlier = self.failures.iter().find(|(scope, failure, at)| {
            departure.clean && led_to_it(*at) && reached_it(scope) && !self.is_outlived(failure)
        });
        earlier.map_or(Cause::Departure(departure), |(_, failure, _)| Cause::Failure(failure.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;

    #[test]
    fn a_departure_is_traced_to_the_fault_that_led_to_it() {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let gone = |rank, clean| Departure { rank: WorldRank(rank), clean };
        let timeout = Failure::from(Error::Timeout("rank 0 never arrived".into()));
        let scope = Scope { groups: vec![7], members: Some([0, 1, 2, 3].map(WorldRank).into()) };

        let mut health = Health::default();
        health.handle_failure(&scope, &timeout, at(0));
        let departures =
            [(1, true, 1), (9, true, 2), (2, true, 70), (8, false, 80), (5, false, 81), (6, true, 82)];
        for (rank, clean, second) in departures {
            health.handle_departure(gone(rank, clean), at(second));
        }
        for (what, departure, now, cause) in [
            ("a member of the failed group", gone(1, true), 500, Cause::Failure(timeout.clone())),
            ("a rank outside it", gone(9, true), 500, Cause::Departure(gone(9, true))),
            ("a member that left much later", gone(2, true), 500, Cause::Departure(gone(2, true))),
            ("a member that crashed", gone(3, false), 3, Cause::Departure(gone(3, false))),
            ("the second rank to vanish", gone(5, false), 500, Cause::Departure(gone(8, false))),
            ("one that left after it", gone(6, true), 500, Cause::Departure(gone(8, false))),
            ("one that is not yet heard of", gone(7, true), 90, Cause::Departure(gone(8, false))),
            ("the same, much later", gone(7, true), 500, Cause::Departure(gone(7, true))),
        ] {
            assert_eq!(health.cause(departure, at(now)), cause, "{what}");
        }
        assert_eq!((health.failure_of(7), health.failure_of(8)), (Some(&timeout), None));
    }
}
