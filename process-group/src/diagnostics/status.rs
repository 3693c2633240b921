//! `tpu-dist status`: where the ranks of a running job are, and who is holding the rest up.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tpu_dist_collectives::{WorldRank, name_ranks};
use tpu_dist_control_plane::{Config, Inspection, inspect};
use tpu_dist_supervision::Stacks;

use crate::diagnostics::survey::Question;
use crate::diagnostics::table::{SILENT, each, printable, whole_table};
use crate::diagnostics::{credentials, stragglers};
use crate::error::{Error, Result};
use crate::state::clock::now_us;
use crate::state::world::WorldCore;

/// The version of the status as JSON.
const FORMAT: u32 = 1;
/// How long each rank has to answer.
const WAIT: Duration = Duration::from_secs(2);
/// In a healthy job some rank is always a little behind.
const HELD_UP_AFTER_S: u64 = 1;

/// A rank's answer.
#[derive(Serialize, Deserialize)]
pub(crate) struct Position {
    text: String,
    wait: Option<Wait>,
    /// How many collectives it has started, by the key of each communicator that has had any.
    calls: BTreeMap<u128, u64>,
    /// How many launches it has made or is offering.
    offered: u64,
}

/// The call that a rank is in.
#[derive(Serialize, Deserialize)]
struct Wait {
    seconds: u64,
    /// A message has none.
    collective: Option<Collective>,
    /// The other end of each message that it waits for, unless any rank will do.
    peers: Vec<Option<WorldRank>>,
    /// The launch that it needs of every rank.
    launch: Option<u64>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Collective {
    group: u128,
    number: u64,
    /// The steps from each member to the next, with how often each is repeated. A mesh's groups have two.
    members: Vec<(u32, u32)>,
}

impl Collective {
    fn new(group: u128, number: u64, members: &[WorldRank]) -> Self {
        let before = std::iter::once(0).chain(members.iter().map(|rank| rank.0));
        let steps: Vec<u32> =
            members.iter().zip(before).map(|(rank, before)| rank.0.wrapping_sub(before)).collect();
        Self {
            group,
            number,
            members: steps.chunk_by(u32::eq).map(|run| (run[0], run.len() as u32)).collect(),
        }
    }

    fn members(&self) -> impl Iterator<Item = WorldRank> {
        let steps = self.members.iter().flat_map(|&(step, count)| std::iter::repeat_n(step, count as usize));
        steps.scan(0u32, |rank, step| {
            *rank = rank.wrapping_add(step);
            Some(WorldRank(*rank))
        })
    }
}

impl Position {
    pub fn of(world: &WorldCore) -> Self {
        let healthy: BTreeMap<_, _> = (world.communicators().into_iter())
            .filter(|group| group.failure().is_none())
            .map(|group| (group.identity.key, group))
            .collect();
        let calls = healthy.iter().map(|(&key, group)| (key, group.calls.load(Ordering::Acquire)));
        let (offered, running) =
            (world.device.offered.load(Ordering::Relaxed), world.device.launches.running());
        let on_device = running.and_then(|launch| {
            let call = world.device.launches.deadlines().find(launch)?.call.clone();
            Some((call.group.identity.key, world.recorder.find(call.group.identity.key, call.number)?))
        });
        let open = on_device.or_else(|| world.recorder.oldest_open(|key| healthy.contains_key(&key)));
        // A message that is open holds nobody up until a thread waits for it.
        let peers = world.awaited.lock().clone();
        let open = open.filter(|(_, line)| line.number.is_some() || !peers.is_empty());
        let text = match (&open, world.recorder.last()) {
            (Some((_, line)), _) => format!("is in {}", line.full()),
            (None, Some(line)) => format!("is in no call; last called {}", line.full()),
            (None, None) => "has made no call".into(),
        };
        let wait = open.map(|(key, line)| Wait {
            seconds: now_us().saturating_sub(line.started_us) / 1_000_000,
            collective: (line.number.zip(healthy.get(&key)))
                .map(|(number, group)| Collective::new(key, number, &group.identity.members)),
            peers,
            launch: running.or(Some(world.launches()).filter(|&next| next < offered)),
        });
        Self { text, wait, calls: calls.filter(|&(_, count)| count > 0).collect(), offered }
    }

    fn long_wait(&self) -> Option<&Wait> {
        self.wait.as_ref().filter(|wait| wait.seconds >= HELD_UP_AFTER_S)
    }
}

/// The jobs of a machine, for people and for programs.
pub struct Status {
    /// In sentences.
    pub text: String,
    /// The same as an object, whose `format` is its version.
    pub json: Value,
}

/// Describes each job that has a rank on this machine, or only the one that the process `pid` is a rank of.
pub fn status(pid: Option<u32>, with_stacks: bool) -> Result<Status> {
    let mut ranks =
        credentials::find().map_err(|error| Error::Backend(format!("cannot list processes: {error}")))?;
    ranks.retain(|(own, _)| pid.is_none_or(|pid| pid == *own));
    ranks.sort_by_key(|(pid, config)| (config.rank, *pid));
    let mut seen = BTreeSet::new();
    ranks.retain(|(_, config)| seen.insert(config.secret));
    if ranks.is_empty() {
        let what = pid.map_or("no process on this machine is".into(), |pid| format!("process {pid} is not"));
        return Err(Error::Invalid(format!(
            "{what} a rank that this user may read; run it on one of the job's hosts, as the job's user, after \
             init_process_group"
        )));
    }
    let (texts, jobs): (Vec<_>, Vec<_>) =
        ranks.iter().map(|(pid, config)| describe(*pid, config, with_stacks)).unzip();
    Ok(Status { text: printable(&texts.join("\n\n")), json: json!({"format": FORMAT, "jobs": jobs}) })
}

type Answers<T> = Vec<(Vec<WorldRank>, T)>;

fn ask<T: DeserializeOwned>(config: &Config, question: &Question) -> io::Result<(Answers<T>, Inspection)> {
    let mut found = inspect(config, &postcard::to_stdvec(question).unwrap_or_default(), WAIT)?;
    let answers = std::mem::take(&mut found.survey.answers).into_iter();
    Ok((
        answers.filter_map(|(ranks, bytes)| Some((ranks, postcard::from_bytes(&bytes).ok()?))).collect(),
        found,
    ))
}

fn stacks(config: &Config) -> Stacks {
    let (start, question, mut stacks) =
        (Instant::now(), Question::Stack { request: now_us() }, Stacks::default());
    while let Ok((answers, _)) = ask::<Option<String>>(config, &question) {
        if answers.iter().all(|(_, text)| text.is_some()) || start.elapsed() > 2 * WAIT {
            for (ranks, text) in answers {
                stacks.add(ranks.iter().map(|rank| rank.0), text.unwrap_or("gave no stack in time".into()));
            }
            break;
        }
        std::thread::sleep(WAIT / 20);
    }
    stacks
}

fn describe(pid: u32, config: &Config, with_stacks: bool) -> (String, Value) {
    let (size, rank) = (config.peers.len(), config.rank);
    let hosts = config.peers.iter().map(|peer| peer.host).collect::<BTreeSet<_>>().len();
    let count = |count: usize, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let title =
        format!("Job of {} on {} (rank {rank} is process {pid})", count(size, "rank"), count(hosts, "host"));
    let mut json = json!({"world_size": size, "hosts": hosts, "rank": rank, "pid": pid, "stragglers": []});
    let (answers, found) = match ask::<Position>(config, &Question::Position) {
        Ok(found) => found,
        Err(error) => {
            json["error"] = error.to_string().into();
            return (format!("{title}\nIt cannot be asked: {error}"), json);
        }
    };
    let fate = |clean| if clean { "has left the job" } else { "was lost" };
    let rows: BTreeMap<_, _> = (answers.iter().flat_map(|(ranks, position)| each(ranks, &position.text)))
        .chain(each(&found.survey.silent, SILENT))
        .chain(each(&found.survey.unreachable, "could not be asked in time"))
        .chain(found.gone.iter().map(|&(rank, clean)| (rank, fate(clean).into())))
        .collect();
    let (verdict, holders) = verdict(&answers, &found.survey.silent);
    let paces =
        stragglers::paces(ask(config, &Question::Pace).map(|(answers, _)| answers).unwrap_or_default());
    json["ranks"] = rows.iter().map(|(rank, state)| json!({"rank": rank, "state": state})).collect();
    json["longest_wait_seconds"] =
        json!(answers.iter().filter_map(|(_, at)| Some(at.wait.as_ref()?.seconds)).max());
    json["held_up_by"] = json!(holders);
    json["stragglers"] = json!(paces.stragglers());

    let mut lines = vec![title + &whole_table(rows)];
    lines.extend(stragglers::verdict(&paces));
    lines.push(verdict);
    if with_stacks {
        let stacks = stacks(config);
        lines.push(format!("Stacks:\n{stacks}"));
        json["stacks"] =
            stacks.groups().iter().map(|(ranks, text)| json!({"ranks": ranks, "text": text})).collect();
    }
    (lines.join("\n"), json)
}

/// It also gives the ranks that hold the rest up.
fn verdict(answers: &[(Vec<WorldRank>, Position)], silent: &[WorldRank]) -> (String, Vec<WorldRank>) {
    let positions: BTreeMap<WorldRank, &Position> = answers
        .iter()
        .flat_map(|(ranks, position)| ranks.iter().map(move |&rank| (rank, position)))
        .collect();
    let waits: Vec<&Wait> = answers.iter().filter_map(|(_, position)| position.long_wait()).collect();
    let Some(longest) = waits.iter().map(|wait| wait.seconds).max() else {
        return (format!("No rank has waited for {HELD_UP_AFTER_S} s or more."), Vec::new());
    };
    let mut late = BTreeSet::new();
    for call in waits.iter().filter_map(|wait| wait.collective.as_ref()).collect::<BTreeSet<_>>() {
        let is_behind =
            |position: &&Position| position.calls.get(&call.group).is_none_or(|&count| count < call.number);
        late.extend(call.members().filter(|rank| positions.get(rank).is_some_and(is_behind)));
    }
    let peers: BTreeSet<_> = waits.iter().flat_map(|wait| &wait.peers).collect();
    late.extend(peers.iter().copied().flatten().filter(|rank| positions.contains_key(rank)));
    let (launch, for_message) = (waits.iter().filter_map(|wait| wait.launch).min(), peers.contains(&None));
    let is_free = |rank: &WorldRank| positions[rank].long_wait().is_none();
    // A rank that is late because it waits elsewhere is not the cause. A launch, or a receive from any
    // source, may need any rank.
    let mut holders: Vec<_> = silent.iter().copied().chain(late.iter().copied().filter(is_free)).collect();
    if holders.is_empty() {
        let is_needed =
            |rank: &WorldRank| for_message || launch.is_some_and(|launch| positions[rank].offered <= launch);
        holders.extend(positions.keys().copied().filter(is_free).filter(is_needed));
    }
    let wait = format!("The longest wait is {longest} s.");
    let text = match (holders.is_empty(), late.is_empty()) {
        (false, _) => format!("{wait} The rest are held up by {}.", name_ranks(holders.iter().copied())),
        (true, false) => format!("{wait} The ranks that are late, {}, are in other calls.", name_ranks(late)),
        (true, true) => format!("{wait} No rank is missing from a collective."),
    };
    (text, holders)
}
