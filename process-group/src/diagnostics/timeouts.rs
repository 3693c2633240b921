//! Finds the ranks that a collective has waited for in vain.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tpu_dist_collectives::{WorldRank, name_ranks};

use crate::backoff::pause;
use crate::call::digest;
use crate::diagnostics::survey::{Question, Status, patient_statuses};
use crate::diagnostics::table::{SILENT, each, table};
use crate::error::{Error, Failure};
use crate::state::started::Started;

/// How long the rank that has won an election is the only one to diagnose a timeout, and how many such ranks may
/// fail before each makes its own diagnosis. Each next term is twice as long, since slow ranks take time to ask.
const DIAGNOSIS_TERM: Duration = Duration::from_millis(1500);
const DIAGNOSIS_TRIES: u32 = 4;

fn survey(
    started: &Started,
    ranks: &[WorldRank],
    waited: Duration,
) -> (Vec<(Vec<WorldRank>, Status)>, Vec<WorldRank>) {
    let question = Question::Call { group: started.group.identity.key, number: started.number };
    patient_statuses(&started.world, &started.group, ranks, &question, waited)
}

/// Rows for the ranks that `is_late` picks out, and for those that do not answer.
fn late(
    answers: &[(Vec<WorldRank>, Status)],
    silent: &[WorldRank],
    is_late: impl Fn(&Status) -> bool,
) -> Vec<(WorldRank, String)> {
    let late = answers
        .iter()
        .filter(|(_, status)| is_late(status))
        .flat_map(|(ranks, status)| each(ranks, &status.last));
    late.chain(each(silent, SILENT)).collect()
}

/// Runs `diagnose` on one of the ranks that time out together. The others get its finding once it has failed their
/// group, or the device route if the wait was for the whole world.
fn diagnose_once(
    started: &Started,
    needs_world: bool,
    diagnose: impl FnOnce(&[WorldRank]) -> Failure,
) -> Failure {
    let (group, world) = (&started.group, &started.world);
    let (topic, needed) = match needs_world {
        true => (digest("timeout"), world.ranks()),
        false => (digest(("timeout", group.identity.key, started.number)), group.identity.members.to_vec()),
    };
    for term in (0..DIAGNOSIS_TRIES).map(|tries| DIAGNOSIS_TERM * (1 << tries)) {
        if world.control().elect(topic, &needed, term, term) {
            break;
        }
        let start = Instant::now();
        while start.elapsed() < term {
            if let Some(found) = world.device.failure().filter(|_| needs_world).or(group.failure()) {
                return found.clone();
            }
            pause(start);
        }
    }
    diagnose(&needed)
}

/// Names the ranks that have not given their number to the world's gather of this `round`.
pub(crate) fn gather_timeout(started: &Started, round: u64) -> Failure {
    diagnose_once(started, true, |needed| {
        let (answers, silent) = survey(started, needed, started.timeout);
        let rows = late(&answers, &silent, |status| status.gathers < round);
        let ranks: Vec<_> = rows.iter().map(|(rank, _)| *rank).collect();
        let (timeout, names) = (started.timeout, name_ranks(ranks.iter().copied()));
        let text =
            format!("{started} timed out (the timeout is {timeout:?}): {names} never arrived{}", table(rows));
        Failure::new(Error::Timeout(text), ranks)
    })
}

/// Names the ranks that a call waited for in vain. A device `launch` needs the whole world, not just the group.
pub(crate) fn timeout(
    started: &Started,
    waited: Duration,
    missing: &[WorldRank],
    launch: Option<u64>,
) -> Failure {
    diagnose_once(started, launch.is_some(), |needed| {
        describe_timeout(started, waited, needed, missing, launch)
    })
}

fn describe_timeout(
    started: &Started,
    waited: Duration,
    needed: &[WorldRank],
    missing: &[WorldRank],
    launch: Option<u64>,
) -> Failure {
    let world = &started.world;
    let (answers, silent) = survey(started, needed, waited);
    let is_late = |status: &Status| launch.map_or(!status.arrived, |launch| status.launches <= launch);
    let mut rows = late(&answers, &silent, is_late);
    // A rank that reads a result stays away from its next call for as long as its device is stalled.
    let made_by_all = answers.iter().map(|(_, status)| status.launches).min();
    let waits_for_device = |status: &Status| status.is_stalled && status.running < made_by_all;
    let is_late_for_device = !rows.is_empty()
        && silent.is_empty()
        && answers.iter().all(|(_, status)| !is_late(status) || waits_for_device(status));
    // The fabric's own view covers what the control plane cannot reach.
    let accounted: BTreeSet<WorldRank> =
        answers.iter().flat_map(|(ranks, _)| ranks).chain(&silent).copied().collect();
    let unaccounted: Vec<WorldRank> =
        missing.iter().copied().filter(|rank| !accounted.contains(rank)).collect();
    rows.extend(each(
        if rows.is_empty() && unaccounted.is_empty() { missing } else { &unaccounted },
        "has sent nothing",
    ));
    let site = world
        .recorder
        .find(started.group.identity.key, started.number)
        .map(|line| format!(" at {}", line.site))
        .unwrap_or_default();
    // Beside a rank that is frozen, the others that are late are most likely waiting for it.
    let culprits: Vec<_> =
        if silent.is_empty() { rows.iter().map(|(rank, _)| *rank).collect() } else { silent };
    let advice = match launch.is_some()
        && rows.iter().all(|(rank, _)| !started.group.identity.members.contains(rank))
    {
        true => {
            "\nThe call is promised to be in lockstep with sibling groups, by spmd_safe, lockstep=True or TPU_DIST_SUBGROUPS=lockstep. \
             If they run at different times, as a pipeline's stages do, take the promise back."
        }
        false => "",
    };
    let oldest = answers.iter().filter_map(|(_, status)| status.running).min();
    let behind = answers.iter().filter(|(_, status)| status.running == oldest).flat_map(|(ranks, _)| ranks);
    let at_fault = if (rows.is_empty() || is_late_for_device) && oldest.is_some() {
        behind.clone().copied().collect()
    } else {
        culprits.clone()
    };
    let unheard: Vec<_> = needed.iter().copied().filter(|rank| !accounted.contains(rank)).collect();
    let text = match rows.is_empty() {
        true if !unheard.is_empty() => format!(
            "{started}{site} timed out (the timeout is {waited:?}), and the machine is too busy to learn how far {} got",
            name_ranks(unheard)
        ),
        true if launch.is_some() && oldest.is_some() => format!(
            "{started}{site} timed out (the timeout is {waited:?}): every rank has launched it, but {} has not \
             finished on the device of {}",
            if oldest < launch { "an earlier collective" } else { "it" },
            name_ranks(behind.copied())
        ),
        true => {
            format!("{started}{site} timed out (the timeout is {waited:?}), though every rank has started it")
        }
        false if is_late_for_device => format!(
            "{started}{site} timed out (the timeout is {waited:?}): an earlier collective has not finished on the \
             device of {}{}",
            name_ranks(behind.copied()),
            table(rows)
        ),
        false => format!(
            "{started}{site} timed out (the timeout is {waited:?}): {} never arrived{}{advice}",
            name_ranks(culprits.iter().copied()),
            table(rows)
        ),
    };
    Failure::new(Error::Timeout(text), at_fault)
}
