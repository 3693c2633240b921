//! The questions that ranks put to each other.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use crate::backoff::pause;
use crate::state::communicator::Communicator;
use crate::state::loss::frozen;
use crate::state::started::Started;
use crate::state::world::{Blocked, WorldCore};

/// How long a live rank may take to answer when the answer decides an error's text.
pub(crate) const PATIENT: Duration = Duration::from_millis(500);

/// A rank that has sent no heartbeat for so long is frozen, however long the call's timeout.
const FROZEN_AFTER: Duration = Duration::from_secs(10);
/// How long slow ranks are asked again.
pub(crate) const LONGEST_SURVEY: Duration = Duration::from_secs(12);

#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    /// Answered with a [`Status`].
    Call { group: u128, number: u64 },
    /// Answered with [`crate::Graph`]'s line hashes from `from` on.
    GraphHashes { fingerprint: [u8; 32], from: usize },
    /// Answered with one line.
    GraphLine { fingerprint: [u8; 32], index: usize },
    /// Answered with a [`Position`](super::status::Position).
    Position,
    /// Answered with the rank's [histories](crate::policy::pace::History).
    Pace,
    /// Answered with the rank's stack, or with none until it is taken. The asker asks again with the same number.
    Stack { request: u64 },
    /// Holds the rank's `should_stop`, and is answered with its [`Standing`](crate::policy::stop::Standing).
    Stop,
}

/// A rank's answer about one call. It holds no times, so that equal answers merge on their way.
#[derive(Serialize, Deserialize)]
pub(crate) struct Status {
    pub arrived: bool,
    pub launches: u64,
    pub gathers: u64,
    /// The launch that its device is at, and whether it has been there for long.
    pub running: Option<u64>,
    pub is_stalled: bool,
    /// The digest and the text of its call with that number.
    pub call: Option<(String, String)>,
    pub last: String,
    pub blocked: Option<Blocked>,
    /// The other ends of the messages that it waits for.
    pub awaits: Vec<WorldRank>,
}

/// Each rank's answer, and the ranks that should have answered and did not.
pub(crate) fn ask<T: DeserializeOwned>(
    world: &WorldCore,
    ranks: &[WorldRank],
    question: &Question,
    wait: Duration,
) -> (Vec<(Vec<WorldRank>, T)>, Vec<WorldRank>) {
    let survey = world.control().survey(ranks, postcard::to_stdvec(question).unwrap_or_default(), wait);
    let answers = survey
        .answers
        .into_iter()
        .filter_map(|(ranks, bytes)| Some((ranks, postcard::from_bytes(&bytes).ok()?)));
    (answers.collect(), survey.silent)
}

pub(crate) fn statuses(
    started: &Started,
    ranks: &[WorldRank],
    wait: Duration,
) -> (Vec<(Vec<WorldRank>, Status)>, Vec<WorldRank>) {
    ask(
        &started.world,
        ranks,
        &Question::Call { group: started.group.identity.key, number: started.number },
        wait,
    )
}

/// The statuses of `ranks` after a call has waited for `timeout`, and the ranks that are frozen or gone.
///
/// On a busy machine a live rank can miss many surveys. So a rank is asked again until it answers, or has sent no
/// heartbeat for as long as the call has waited, or another rank's finding has made `group` fail.
pub(crate) fn patient_statuses(
    world: &WorldCore,
    group: &Communicator,
    ranks: &[WorldRank],
    question: &Question,
    timeout: Duration,
) -> (Vec<(Vec<WorldRank>, Status)>, Vec<WorldRank>) {
    let (start, mut answers, mut answered) = (Instant::now(), Vec::new(), BTreeSet::new());
    loop {
        let rest: Vec<_> = ranks.iter().copied().filter(|rank| !answered.contains(rank)).collect();
        let (new, silent) = ask::<Status>(world, &rest, question, PATIENT + start.elapsed() / 2);
        answered.extend(new.iter().flat_map(|(ranks, _)| ranks).copied());
        answers.extend(new);
        let frozen: BTreeSet<_> = frozen(world, timeout.min(FROZEN_AFTER)).into_iter().collect();
        let is_out = |rank: &WorldRank| frozen.contains(rank) || world.health.lock().has_gone(*rank);
        let (out, slow): (Vec<_>, Vec<_>) = silent.into_iter().partition(is_out);
        // Ranks that neither answer nor are silent lie behind a silent one, or this rank is too slow to hear them.
        let is_settled = slow.is_empty() && (answered.len() == ranks.len() || !out.is_empty());
        if is_settled || start.elapsed() > LONGEST_SURVEY || group.failure().is_some() {
            return (answers, out);
        }
        pause(start);
    }
}
