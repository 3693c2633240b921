//! A host that keeps being the first cause of failures gives way to a spare.

use std::collections::BTreeSet;

use super::Coordinator;
use crate::rendezvous::message::Conn;
use crate::rendezvous::roster::{self, Candidate};

const MAX_STRIKES: u32 = 2;

impl Coordinator {
    /// The ids of the hosts that caused this attempt's failure.
    pub(super) fn culprits(&self) -> BTreeSet<u64> {
        let ranks = self.setback.ranks_at_fault(&self.lost_ranks);
        let hosts = self.hosts.values().filter(|host| ranks.iter().any(|rank| host.ranks.contains(rank)));
        hosts.map(|host| host.hello.id).collect()
    }

    /// Says whether the culprit now gives way to a spare. An error that names ranks of several hosts does not say which is bad.
    pub(super) fn strike(&mut self, culprits: BTreeSet<u64>) -> bool {
        let (Some(&id), 1) = (culprits.first(), culprits.len()) else { return false };
        *self.strikes.entry(id).or_default() += 1;
        self.conns_by_id.get(&id).is_some_and(|conn| self.choose_hosts().1.contains(conn))
    }

    /// The hosts of the next attempt, and the suspects that it does without and is no smaller for it.
    pub(super) fn choose_hosts(&self) -> (Vec<Candidate<'_>>, Vec<Conn>) {
        let (mut chosen, mut benched) = (roster::select(self.candidates(), &self.rules), Vec::new());
        let suspects = self.strikes.iter().filter(|(_, strikes)| **strikes >= MAX_STRIKES);
        let mut suspects: Vec<_> =
            suspects.filter_map(|(id, strikes)| Some((*strikes, *self.conns_by_id.get(id)?))).collect();
        suspects.sort_unstable();
        for &(_, conn) in suspects.iter().rev() {
            let rest = self.candidates().filter(|host| host.conn != conn && !benched.contains(&host.conn));
            let without = roster::select(rest, &self.rules);
            if without.len() == chosen.len() {
                chosen = without;
                benched.push(conn);
            }
        }
        (chosen, benched)
    }
}
