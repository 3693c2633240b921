//! Asks the other ranks what they are doing, and words what is wrong.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tpu_dist_collectives::{WorldRank, name_ranks};

use crate::Error;
use crate::flight::Line;
use crate::group::Started;
use crate::world::{Notice, WorldCore};

/// How long a live rank may take to answer when the answer decides an error's text.
const PATIENT: Duration = Duration::from_millis(500);
/// The same for a routine probe, which must not hold up a call that is merely slow.
const BRIEF: Duration = Duration::from_millis(100);
/// The most ranks that a routine probe asks, and the most rows in an error.
const FEW: usize = 16;

#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    /// Answered with a [`Status`].
    Call { group: u128, number: u64 },
    /// Answered with [`crate::Graph`]'s line hashes from `from` on.
    GraphHashes { fingerprint: [u8; 32], from: usize },
    /// Answered with one line.
    GraphLine { fingerprint: [u8; 32], index: usize },
}

/// The collective that a rank's only thread is waiting in.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Blocked {
    group: u128,
    number: u64,
    members: Vec<WorldRank>,
    text: String,
}

impl Blocked {
    pub fn new(started: &Started) -> Self {
        let (group, number) = (started.group.identity.key, started.number);
        let site = started.group.world.recorder.find(group, number).map(|line| line.site).unwrap_or_default();
        Self {
            group,
            number,
            members: started.group.identity.members.to_vec(),
            text: format!("{started}  {site}"),
        }
    }
}

/// A rank's answer about one call. It holds no times, so that equal answers merge on their way.
#[derive(Serialize, Deserialize)]
struct Status {
    arrived: bool,
    launches: u64,
    /// The digest and the text of its call with that number.
    call: Option<(String, String)>,
    last: String,
    blocked: Option<Blocked>,
}

impl Line {
    /// The call and its source line.
    pub fn brief(&self) -> String {
        format!("{:.900}  {}", self.call, self.site)
    }

    /// The same, with its number and group.
    pub fn full(&self) -> String {
        let number = self.number.map(|number| format!("#{number} ")).unwrap_or_default();
        format!("{number}{:.900} on {}  {}", self.call, self.group, self.site)
    }
}

pub(crate) fn answer(world: &WorldCore, question: &[u8]) -> Option<Vec<u8>> {
    match postcard::from_bytes(question).ok()? {
        Question::Call { group, number } => {
            // In this order, a rank that is seen blocked and absent was both at once.
            let blocked = world.blocked.lock().clone();
            let call = world.recorder.find(group, number).map(|line| (line.digest.clone(), line.brief()));
            postcard::to_stdvec(&Status {
                arrived: call.is_some()
                    || world
                        .find_group(group)
                        .is_some_and(|group| group.calls.load(Ordering::Acquire) >= number),
                launches: world.device.offered.load(Ordering::Relaxed),
                call,
                last: world
                    .recorder
                    .last()
                    .map_or("has made no call".into(), |line| format!("last called {}", line.full())),
                blocked,
            })
        }
        Question::GraphHashes { fingerprint, from } => {
            postcard::to_stdvec(&world.device.listings.hashes(&fingerprint, from)?)
        }
        Question::GraphLine { fingerprint, index } => {
            postcard::to_stdvec(&world.device.listings.line(&fingerprint, index)?)
        }
    }
    .ok()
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

fn statuses(
    started: &Started,
    ranks: &[WorldRank],
    wait: Duration,
) -> (Vec<(Vec<WorldRank>, Status)>, Vec<WorldRank>) {
    ask(
        &started.group.world,
        ranks,
        &Question::Call { group: started.group.identity.key, number: started.number },
        wait,
    )
}

/// Lines that start with the ranks that each text is about, aligned.
pub(crate) fn table(rows: impl IntoIterator<Item = (WorldRank, String)>) -> String {
    let mut by_text: BTreeMap<String, Vec<WorldRank>> = BTreeMap::new();
    rows.into_iter().for_each(|(rank, text)| by_text.entry(text).or_default().push(rank));
    let mut rows: Vec<_> = by_text
        .into_iter()
        .map(|(text, ranks)| (ranks.iter().min().copied(), name_ranks(ranks), text))
        .collect();
    rows.sort();
    let width = rows.iter().take(FEW).map(|(_, ranks, _)| ranks.len()).max().unwrap_or(0).min(40);
    let more = (rows.len() > FEW).then(|| format!("\n  and {} more", rows.len() - FEW));
    rows.iter()
        .take(FEW)
        .map(|(_, ranks, text)| format!("\n  {ranks:width$.400}  {text}"))
        .chain(more)
        .collect()
}

pub(crate) fn each<'a>(
    ranks: &'a [WorldRank],
    text: &'a str,
) -> impl Iterator<Item = (WorldRank, String)> + 'a {
    ranks.iter().map(move |&rank| (rank, text.to_owned()))
}

pub(crate) fn mismatch(what: &dyn Display, calls: impl IntoIterator<Item = (WorldRank, String)>) -> Error {
    Error::Mismatch(format!("{what} does not match{}", table(calls)))
}

/// Whether one of `ranks` made another call with this number.
pub(crate) fn find_mismatch(started: &Started, ranks: &[WorldRank]) -> Option<Error> {
    let own = started.group.world.recorder.find(started.group.identity.key, started.number)?;
    let differs =
        |(_, status): &(_, Status)| status.call.as_ref().is_some_and(|(digest, _)| *digest != own.digest);
    statuses(started, &ranks[..ranks.len().min(FEW)], BRIEF).0.iter().any(differs).then(|| {
        let (all, _) = statuses(started, &started.group.identity.members, PATIENT);
        let rows = all.iter().flat_map(|(ranks, status)| {
            each(ranks, status.call.as_ref().map_or("has not made it yet", |(_, text)| text))
        });
        mismatch(started, rows)
    })
}

/// Follows the ranks that have not arrived to the calls that they wait in. If that leads back here, the ranks
/// called their groups in different orders, and all those groups fail.
pub(crate) fn find_deadlock(world: &WorldCore, own: Blocked) {
    let mut path = vec![(world.rank, own)];
    while path.len() <= FEW {
        let (_, Blocked { group, number, members, .. }) = &path[path.len() - 1];
        let question = Question::Call { group: *group, number: *number };
        // In a large group each rank asks its next few, so that every rank is asked by someone.
        let from = members.iter().position(|&rank| rank == world.rank).unwrap_or(0);
        let asked: Vec<WorldRank> =
            members.iter().cycle().skip(from).take(members.len().min(FEW)).copied().collect();
        let (answers, _) = ask::<Status>(world, &asked, &question, BRIEF);
        let stuck: Vec<_> = answers
            .into_iter()
            .filter(|(_, status)| !status.arrived)
            .filter_map(|(ranks, status)| Some((ranks, status.blocked?)))
            .collect();
        if stuck.iter().any(|(ranks, _)| ranks.contains(&world.rank)) {
            let rows =
                table(path.iter().map(|(rank, blocked)| (*rank, format!("waits in {}", blocked.text))));
            let error = Error::Mismatch(format!(
                "the ranks called their groups in different orders, and wait for each other{rows}"
            ));
            return path
                .iter()
                .for_each(|(_, blocked)| world.publish(Notice::Group(blocked.group, error.clone())));
        }
        match stuck.into_iter().find(|(ranks, _)| path.iter().all(|(seen, _)| *seen != ranks[0])) {
            Some((ranks, blocked)) => path.push((ranks[0], blocked)),
            None => return,
        }
    }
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
    late.chain(each(silent, "does not answer: stopped, frozen or cut off")).collect()
}

/// A process may exit as soon as it has an error, and take an unsent notice with it. Links keep their order, so
/// an answer to a later question shows that the notice has left.
pub(crate) fn await_delivery(world: &WorldCore) {
    let others: Vec<WorldRank> =
        (0..world.size).map(WorldRank).filter(|&rank| rank != world.rank).take(FEW).collect();
    ask::<Status>(world, &others, &Question::Call { group: 0, number: 0 }, BRIEF);
}

/// What `ranks` did last, as rows.
pub(crate) fn last_calls(world: &WorldCore, ranks: &[WorldRank]) -> String {
    let (answers, silent) = ask(world, ranks, &Question::Call { group: 0, number: 0 }, PATIENT);
    table(late(&answers, &silent, |_| true))
}

/// Names the ranks that a call waited for in vain. A device `launch` needs the whole world, not just the group.
pub(crate) fn timeout(
    started: &Started,
    waited: Duration,
    missing: &[WorldRank],
    launch: Option<u64>,
) -> Error {
    let world = &started.group.world;
    let needed = if launch.is_some() { world.ranks() } else { started.group.identity.members.to_vec() };
    let (answers, silent) = statuses(started, &needed, PATIENT);
    let mut rows =
        late(&answers, &silent, |status| launch.map_or(!status.arrived, |launch| status.launches <= launch));
    // The fabric's own view covers what the control plane cannot reach.
    let accounted: Vec<WorldRank> =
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
    let culprits = if silent.is_empty() { rows.iter().map(|(rank, _)| *rank).collect() } else { silent };
    let advice = match rows.iter().all(|(rank, _)| !started.group.identity.members.contains(rank)) {
        true => {
            "\nIf sibling groups run at different times, as a pipeline's stages do, set TPU_DIST_SUBGROUPS=host."
        }
        false => "",
    };
    Error::Timeout(match rows.is_empty() {
        true => {
            format!("{started}{site} timed out (the timeout is {waited:?}), though every rank has started it")
        }
        false => format!(
            "{started}{site} timed out (the timeout is {waited:?}): {} never arrived{}{advice}",
            name_ranks(culprits),
            table(rows)
        ),
    })
}
