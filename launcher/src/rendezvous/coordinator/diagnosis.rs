//! Finds the one cause of an attempt's failures, on whichever hosts they were.
//!
//! The earliest failure is often a victim's: a rank that stalls does not fail at all, and clocks differ between
//! hosts. So the search starts there, and follows the ranks that each failed collective blames.

use std::collections::{BTreeMap, BTreeSet};

use crate::rendezvous::message::{Failure, Verdict};
use crate::rendezvous::summary;
use crate::text::{list, name_ranks};

/// What is known of one attempt's end.
#[derive(Default)]
pub(super) struct Setback {
    /// Why it was stopped.
    pub reason: String,
    /// The hosts that it lost and could not do without.
    pub losses: Vec<String>,
    failures: BTreeMap<u32, Failure>,
}

impl Setback {
    /// A later word on a rank replaces the earlier one.
    pub fn record(&mut self, failures: impl IntoIterator<Item = Failure>) {
        self.failures.extend(failures.into_iter().map(|failure| (failure.rank, failure)));
    }

    /// The failure that the earliest one leads back to. One that the job had `outlived` counts only if it is blamed.
    fn root(&self, outlived: &BTreeSet<u32>) -> Option<&Failure> {
        let earliest =
            self.failures.values().min_by_key(|failure| (outlived.contains(&failure.rank), failure.at))?;
        let (mut current, mut seen) = (earliest, BTreeSet::new());
        while seen.insert(current.rank) {
            let blamed = current.blame.iter().flat_map(|blame| &blame.ranks);
            let failed = blamed.clone().filter_map(|rank| self.failures.get(rank));
            match failed.min_by_key(|failure| (failure.blame.is_some(), failure.at)) {
                Some(next) if blamed.clone().all(|&rank| rank != current.rank) => current = next,
                _ => return Some(current),
            }
        }
        // They blame each other.
        Some(earliest)
    }

    /// The ranks that caused it, unless a lost host did.
    pub fn ranks_at_fault(&self, outlived: &BTreeSet<u32>) -> Vec<u32> {
        let Some(root) = self.root(outlived).filter(|_| self.losses.is_empty()) else { return Vec::new() };
        root.blame.as_ref().map_or(vec![root.rank], |blame| blame.ranks.clone())
    }

    /// `host_of` names a rank's host.
    pub fn diagnose<'a>(
        &self,
        outlived: &BTreeSet<u32>,
        host_of: impl Fn(u32) -> Option<&'a str>,
    ) -> Verdict {
        let root = self.root(outlived);
        let mut verdict = Verdict::error(&self.reason);
        let rest =
            self.failures.values().filter(|failure| root.is_some_and(|root| root.rank != failure.rank));
        let (victims, others): (Vec<_>, Vec<_>) = rest.partition(|failure| failure.blame.is_some());
        verdict.record(others.into_iter().filter(|failure| !outlived.contains(&failure.rank)).cloned());
        verdict.failures.splice(0..0, root.cloned());
        verdict.consequences = victims.len();
        match root {
            // Workers fail because a host was lost, far more often than the other way round.
            _ if !self.losses.is_empty() => verdict.reason = list(&self.losses),
            Some(root) => (verdict.code, verdict.reason) = (root.code, describe(root, host_of)),
            None => {}
        }
        verdict
    }
}

fn describe<'a>(root: &Failure, host_of: impl Fn(u32) -> Option<&'a str>) -> String {
    let Some(blame) = &root.blame else { return summary::headline(root) };
    let hosts: BTreeSet<_> = blame.ranks.iter().filter_map(|&rank| host_of(rank)).collect();
    let place = if hosts.is_empty() { String::new() } else { format!(" on {}", list(hosts)) };
    let verb = if blame.ranks.len() == 1 { "is" } else { "are" };
    format!("{}{place} {verb} at fault: {}", name_ranks(blame.ranks.iter().copied()), blame.error)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::rendezvous::Blame;

    const OUTLIVED: u32 = 9000;

    /// Ranks in the order of their failures, each with those that it blames.
    fn diagnose(failures: &[(u32, &[u32])]) -> Verdict {
        let mut setback = Setback::default();
        setback.record((0..).zip(failures).map(|(at, &(rank, blamed))| Failure {
            rank,
            local_rank: 0,
            host: "here".into(),
            pid: None,
            how: "failed".into(),
            code: 10 + rank as i32,
            at: Duration::from_secs(at),
            message: String::new(),
            trace: String::new(),
            is_after_notice: false,
            blame:
                (!blamed.is_empty()).then(|| Blame { ranks: blamed.into(), error: format!("says {rank}") }),
        }));
        setback.diagnose(&[OUTLIVED].into(), |_| Some("there"))
    }

    #[test]
    fn blame_is_followed_to_its_end() {
        let check = |failures, reason: &str, code, consequences| {
            let verdict = diagnose(failures);
            assert_eq!((&*verdict.reason, verdict.code, verdict.consequences), (reason, code, consequences));
        };
        check(&[(1, &[]), (0, &[])], "rank 1 on here failed", 11, 0);
        check(&[(0, &[1]), (1, &[2]), (3, &[]), (2, &[])], "rank 2 on here failed", 12, 2);
        check(&[(0, &[1]), (1, &[3])], "rank 3 on there is at fault: says 1", 11, 1);
        check(&[(0, &[0, 1]), (1, &[0, 1])], "ranks 0, 1 on there are at fault: says 0", 10, 1);
        check(&[(2, &[1]), (1, &[0]), (0, &[1])], "rank 1 on there is at fault: says 2", 12, 2);
        check(&[(OUTLIVED, &[]), (1, &[])], "rank 1 on here failed", 11, 0);
        check(&[(OUTLIVED, &[]), (1, &[OUTLIVED])], "rank 9000 on here failed", 9010, 1);
    }

    #[test]
    fn the_cause_is_found_behind_thousands_of_victims() {
        let victims = (0..8191).map(|rank| (rank, &[8191][..]));
        let verdict = diagnose(&victims.chain([(8191, &[][..])]).collect::<Vec<_>>());
        assert_eq!((verdict.failures.len(), verdict.failures[0].rank, verdict.consequences), (1, 8191, 8191));
    }
}
