//! Finds and words the mismatches and deadlocks that a waiting call can be in.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::time::Duration;

use tpu_dist_collectives::WorldRank;

use crate::call::digest;
use crate::diagnostics::survey::{PATIENT, Question, Status, ask, statuses};
use crate::diagnostics::table::{each, odd_ranks, table};
use crate::error::{Error, Failure};
use crate::policy::health::Scope;
use crate::state::recorder::SITE_GAP;
use crate::state::started::Started;
use crate::state::world::Blocked;

/// How long a routine probe waits for answers. It must not hold up a call that is merely slow.
const BRIEF: Duration = Duration::from_millis(100);
/// How long the rank that has won an election is the only one to probe a call.
const PROBE_TERM: Duration = Duration::from_millis(250);
/// The longest cycle of waits that is found.
const FEW: usize = 16;

/// What other ranks are told of a wait in `started`.
pub(crate) fn blocked_in(started: &Started) -> Blocked {
    let (group, number) = (started.group.identity.key, started.number);
    let site = started.world.recorder.find(group, number).map(|line| line.site).unwrap_or_default();
    Blocked {
        group,
        group_key: started.group.identity.shared.key,
        number,
        members: started.group.identity.members.to_vec(),
        text: format!("{started}  {site}"),
    }
}

pub(crate) fn mismatch(what: &dyn Display, calls: impl IntoIterator<Item = (WorldRank, String)>) -> Failure {
    let calls: Vec<_> = calls.into_iter().collect();
    let mut sides: BTreeMap<&str, Vec<WorldRank>> = BTreeMap::new();
    for (rank, text) in &calls {
        // Equal calls may come from different lines.
        sides.entry(text.rsplit_once(SITE_GAP).map_or(text, |(call, _)| call)).or_default().push(*rank);
    }
    let ranks = odd_ranks(sides.into_values().collect());
    Failure::new(Error::Mismatch(format!("{what} does not match{}", table(calls))), ranks)
}

/// Whether this rank is the one among the members in this call that probes it for `what`.
fn is_prober(started: &Started, what: &str) -> bool {
    let identity = &started.group.identity;
    started.world.control().elect(
        digest((what, identity.key, started.number)),
        &identity.members,
        PROBE_TERM,
        BRIEF,
    )
}

/// Whether a member made another call with this number.
pub(crate) fn find_mismatch(started: &Started) -> Option<Failure> {
    let identity = &started.group.identity;
    let own = started.world.recorder.find(identity.key, started.number)?;
    let differs =
        |(_, status): &(_, Status)| status.call.as_ref().is_some_and(|(digest, _)| *digest != own.digest);
    let is_found =
        is_prober(started, "mismatch") && statuses(started, &identity.members, BRIEF).0.iter().any(differs);
    is_found.then(|| {
        let (all, _) = statuses(started, &identity.members, PATIENT);
        let rows = all.iter().flat_map(|(ranks, status)| {
            each(ranks, status.call.as_ref().map_or("has not made it yet", |(_, text)| text))
        });
        mismatch(started, rows)
    })
}

/// Whether a member has yet to make this call, so that no member can have finished it.
pub(crate) fn lacks_a_member(started: &Started) -> bool {
    is_prober(started, "absence")
        && statuses(started, &started.group.identity.members, BRIEF)
            .0
            .iter()
            .any(|(_, status)| !status.arrived)
}

/// The mismatch of a group in which some members wait in a call on host memory, and others in one on the device.
fn on_both_devices(started: &Started, calls: [&Blocked; 2]) -> Failure {
    let members = &started.group.identity.members;
    let mut rows: BTreeMap<_, _> = each(members, "has not made it yet").collect();
    for &Blocked { group, number, .. } in calls {
        let (answers, _) = ask::<Status>(&started.world, members, &Question::Call { group, number }, PATIENT);
        for (ranks, status) in &answers {
            rows.extend(status.call.iter().flat_map(|(_, text)| each(ranks, text)));
        }
    }
    // Each side has a number of its own. Whichever finds the fault, it is named alike.
    mismatch(&Started { number: calls[0].number.max(calls[1].number), ..started.clone() }, rows)
}

/// Follows the ranks that have not arrived to the calls that they wait in. If that leads back to this call,
/// the ranks called their groups in different orders, and all those groups fail.
pub(crate) fn find_deadlock(started: &Started, own: Blocked) {
    let world = &started.world;
    if !is_prober(started, "deadlock") {
        return;
    }
    let (here, mut path) = ((own.group, own.number), vec![(world.rank, own)]);
    while path.len() <= FEW {
        let (_, Blocked { group, number, members, .. }) = &path[path.len() - 1];
        // That call is about to fail. Survivors that have heard of different losses wait in different groups.
        if world.departure(|gone| members.contains(&gone.rank)).is_some() {
            return;
        }
        let question = Question::Call { group: *group, number: *number };
        let (answers, _) = ask::<Status>(world, members, &question, BRIEF);
        let stuck: Vec<_> = answers
            .into_iter()
            .filter(|(_, status)| !status.arrived)
            .filter_map(|(ranks, status)| Some((ranks, status.blocked?)))
            .collect();
        if let Some((ranks, blocked)) =
            stuck.iter().find(|(_, blocked)| (blocked.group, blocked.number) == here)
        {
            path[0] = (ranks[0], blocked.clone());
            let failure = started.locate(match &path[..] {
                [(_, ours), (_, theirs)] if ours.group_key == theirs.group_key => {
                    on_both_devices(started, [ours, theirs])
                }
                _ => {
                    let rows = table(
                        path.iter().map(|(rank, blocked)| (*rank, format!("waits in {}", blocked.text))),
                    );
                    let text = format!(
                        "the ranks called their groups in different orders, and wait for each other{rows}"
                    );
                    Failure::new(Error::Mismatch(text), path.iter().map(|(rank, _)| *rank))
                }
            });
            let groups = path.iter().map(|(_, blocked)| blocked.group_key).collect();
            let members: BTreeSet<_> = path.iter().flat_map(|(_, blocked)| blocked.members.clone()).collect();
            return world.publish(Scope { groups, members: Some(members.into_iter().collect()) }, failure);
        }
        match stuck.into_iter().find(|(ranks, _)| path.iter().all(|(seen, _)| *seen != ranks[0])) {
            Some((ranks, blocked)) => path.push((ranks[0], blocked)),
            None => return,
        }
    }
}
