//! Follows a wait for a message to the ranks that wait for nobody.
//!
//! When one stage of a pipeline stalls, the first to time out may be several stages away from it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use tpu_dist_collectives::WorldRank;

use crate::diagnostics::survey::{LONGEST_SURVEY, Question, Status, patient_statuses};
use crate::diagnostics::table::{SILENT, each, table};
use crate::state::communicator::Communicator;
use crate::state::world::WorldCore;

/// While it lives, other ranks can learn that this one waits for a message to or from a peer.
pub(crate) struct Awaited<'a>(&'a WorldCore, Option<WorldRank>);

impl<'a> Awaited<'a> {
    pub fn new(world: &'a WorldCore, peer: Option<WorldRank>) -> Self {
        world.awaited.lock().push(peer);
        Self(world, peer)
    }
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        let mut awaited = self.0.awaited.lock();
        if let Some(index) = awaited.iter().position(|&peer| peer == self.1) {
            awaited.swap_remove(index);
        }
    }
}

/// The ranks at the ends of the chains of waits that begin at `peers`, and a row for each rank on the way.
/// There are none if the chains close in a cycle.
pub(crate) fn follow(
    world: &WorldCore,
    own: &Communicator,
    peers: &[WorldRank],
    timeout: Duration,
) -> (Vec<WorldRank>, String) {
    let statuses = |ranks: &[WorldRank], group, number| {
        patient_statuses(world, own, ranks, &Question::Call { group, number }, timeout)
    };
    let (mut idle, mut frozen, mut rows) = (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
    let (mut next, mut calls, start) = (peers.to_vec(), BTreeSet::new(), Instant::now());
    let mut seen: BTreeSet<_> = peers.iter().copied().chain([world.rank]).collect();
    while !next.is_empty() && start.elapsed() < LONGEST_SURVEY {
        let (answers, silent) = statuses(&next, 0, 0);
        frozen.extend(silent);
        next.clear();
        for (ranks, Status { last, blocked, awaits, .. }) in answers {
            rows.extend(each(&ranks, &last));
            match blocked {
                Some(call) if calls.insert((call.group, call.number)) => {
                    let (members, silent) = statuses(&call.members, call.group, call.number);
                    frozen.extend(silent);
                    next.extend(
                        members
                            .into_iter()
                            .filter(|(_, status)| !status.arrived)
                            .flat_map(|(ranks, _)| ranks),
                    );
                }
                None if awaits.is_empty() => idle.extend(ranks),
                _ => next.extend(awaits),
            }
        }
        next.retain(|&rank| seen.insert(rank));
    }
    rows.extend(frozen.iter().map(|&rank| (rank, SILENT.into())));
    let culprits = if frozen.is_empty() { idle } else { frozen };
    (culprits.into_iter().collect(), table(rows))
}
