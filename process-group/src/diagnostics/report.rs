//! Merges the ranks' flight records into a diagnosis. It holds one line of one record at a time.

mod compare;
mod record;
mod trace;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use serde_json::{Value, json};
use tpu_dist_collectives::{WorldRank, name_ranks};

use self::compare::{Comparison, Finding, Stamp};
use self::trace::Trace;
use crate::diagnostics::stragglers;
use crate::diagnostics::table::{each, printable, table};
use crate::error::{Error, Result};
use crate::policy::pace::Paces;
use crate::state::recorder::{CAPACITY, Line, clipped};

/// The version of the report as JSON, and of the trace.
const FORMAT: u32 = 1;
/// A rank that came so much later than all others to a call has paused.
const PAUSE_US: u64 = 1_000_000;
/// What stands for the attempt of records that name none.
const UNNAMED: &str = "unnamed";
/// How many damaged files, and how many other attempts, are named.
const MAX_NAMED_FILES: usize = 16;
/// The longest text in a row of a table.
const MAX_ROW_BYTES: usize = 16 << 10;

/// The rows of a table. A text that many ranks share is kept once.
#[derive(Default)]
struct Rows(BTreeMap<String, Vec<WorldRank>>);

impl Rows {
    fn add(&mut self, rank: WorldRank, text: &str) {
        self.0.entry(clipped(&text, MAX_ROW_BYTES)).or_default().push(rank);
    }

    fn json(&self) -> Value {
        self.0
            .iter()
            .map(|(text, ranks)| json!({"ranks": BTreeSet::from_iter(ranks), "text": text}))
            .collect()
    }

    fn table(&self) -> String {
        let indented: Vec<_> =
            self.0.iter().map(|(text, ranks)| (ranks, text.replace('\n', "\n    "))).collect();
        table(indented.iter().flat_map(|(ranks, text)| each(ranks, text)))
    }
}

/// The records of one attempt of one job.
#[derive(Default)]
struct Attempt {
    names: BTreeMap<WorldRank, String>,
    world_size: u32,
    saved_us: u64,
}

/// A folder of records, and what has been learnt of them.
struct Records<'a> {
    folder: &'a Path,
    names: BTreeMap<WorldRank, String>,
    world_size: u32,
    /// The other attempts that have records in the folder, newest first.
    others: Vec<String>,
    /// What is wrong with a file, by its name.
    damage: BTreeMap<String, String>,
    /// The ranks whose calls are all missing from their files.
    cut_off: Vec<WorldRank>,
    failures: Rows,
    last_calls: Rows,
    paces: Paces,
}

impl<'a> Records<'a> {
    /// Finds out whose record each file is, and keeps those of `attempt`, or else of the one that saved last.
    fn list(folder: &'a Path, attempt: Option<&str>) -> Result<Self> {
        let entries = std::fs::read_dir(folder)
            .map_err(|error| Error::Invalid(format!("cannot read {}: {error}", folder.display())))?;
        let files = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let files: BTreeSet<_> =
            files.filter(|name| name.starts_with("rank-") && name.ends_with(".json")).collect();
        let (mut attempts, mut damage) = (BTreeMap::<String, Attempt>::new(), BTreeMap::new());
        for name in files {
            match record::open(&folder.join(&name)) {
                Ok((header, _)) => {
                    let attempt = attempts.entry(header.attempt.unwrap_or(UNNAMED.into())).or_default();
                    attempt.world_size = attempt.world_size.max(header.world_size);
                    attempt.saved_us = attempt.saved_us.max(header.saved_us);
                    attempt.names.insert(header.rank, name);
                }
                Err(reason) => _ = damage.insert(name, reason),
            }
        }
        let mut attempts = Vec::from_iter(attempts);
        attempts.sort_by_key(|(_, attempt)| Reverse(attempt.saved_us));
        let chosen =
            attempts.iter().position(|(name, _)| attempt.is_none_or(|wanted| name.starts_with(wanted)));
        let Attempt { names, world_size, .. } = chosen.map(|at| attempts.remove(at).1).unwrap_or_default();
        let others = attempts.into_iter().map(|(name, _)| name).collect();
        let (failures, last_calls, paces) = Default::default();
        Ok(Self {
            folder,
            names,
            world_size,
            others,
            damage,
            cut_off: Vec::new(),
            failures,
            last_calls,
            paces,
        })
    }

    /// The same, for a folder that must have some.
    fn find(folder: &'a Path, attempt: Option<&str>) -> Result<Self> {
        let records = Self::list(folder, attempt)?;
        if !records.names.is_empty() {
            return Ok(records);
        }
        let whose = attempt.map(|attempt| format!(" of attempt {attempt}")).unwrap_or_default();
        let found = Vec::from_iter(records.describe_others().into_iter().chain(records.describe_damage()));
        let text = format!("there is no flight record{whose} in {}. {}", folder.display(), found.join(" "));
        Err(Error::Invalid(printable(text.trim_end())))
    }

    fn compare(&mut self) -> Comparison {
        let mut comparison = Comparison::default();
        let mut unread: BTreeSet<_> = self.names.keys().copied().collect();
        while let Some(rank) = comparison.next_rank(&unread) {
            unread.remove(&rank);
            if let Err(reason) = self.read(rank, &mut comparison) {
                self.damage.insert(self.names[&rank].clone(), reason);
            }
        }
        comparison.finish();
        comparison
    }

    /// The error is a flaw of the file. What comes before it has been taken in.
    fn read(&mut self, rank: WorldRank, comparison: &mut Comparison) -> std::result::Result<(), String> {
        let (header, mut lines) = record::open(&self.folder.join(&self.names[&rank]))?;
        if let Some(failure) = header.failure {
            self.failures.add(rank, &failure);
        }
        self.paces.add(rank, &header.pace);
        for (id, members) in header.groups {
            comparison.add_group(id, members);
        }
        let (mut found, mut last) = (0, None);
        while lines.advance()
            && let Some(stamp) = lines.parse::<Stamp>()
        {
            if found == 0 {
                last = lines.parse::<Line>();
            }
            comparison.add_call(rank, &stamp);
            found += 1;
        }
        let describe = |line: Line| line.full() + if line.ended_us.is_none() { "  (unfinished)" } else { "" };
        self.last_calls.add(rank, &last.map_or("none".into(), describe));
        if found == header.calls && found < CAPACITY {
            comparison.add_whole(rank);
        } else if found == 0 {
            self.cut_off.push(rank);
        }
        if found < header.calls && !header.excerpt {
            return Err(format!("is cut short: it has the last {found} of {} calls", header.calls));
        }
        Ok(())
    }

    /// Words the findings, for which it reads their witnesses' records once more.
    fn describe(&self, findings: &[&Finding]) -> Vec<String> {
        let mut wanted: BTreeMap<WorldRank, Vec<usize>> = BTreeMap::new();
        for (index, finding) in findings.iter().enumerate() {
            finding.witnesses.iter().for_each(|&rank| wanted.entry(rank).or_default().push(index));
        }
        let mut evidence: Vec<(Option<Line>, Rows)> = findings.iter().map(|_| Default::default()).collect();
        for (rank, mut indices) in wanted {
            let Ok((_, mut lines)) = record::open(&self.folder.join(&self.names[&rank])) else { continue };
            while !indices.is_empty()
                && lines.advance()
                && let Some(stamp) = lines.parse::<Stamp>()
            {
                let is_it = |&index: &usize| {
                    Some(findings[index].number) == stamp.number && findings[index].group_id == stamp.group_id
                };
                if let Some(at) = indices.iter().position(is_it)
                    && let Some(line) = lines.parse::<Line>()
                {
                    let (first, rows) = &mut evidence[indices.swap_remove(at)];
                    rows.add(rank, &line.brief());
                    first.get_or_insert(line);
                }
            }
        }
        let word =
            |(Finding { number, absent, .. }, (first, rows)): (&Finding, (Option<Line>, Rows))| match first {
                Some(first) if absent.is_empty() => {
                    format!("The ranks diverged at call #{number} on {}:{}", first.group, rows.table())
                }
                Some(first) => format!("{} never made {}", name_ranks(absent.iter().copied()), first.full()),
                None => format!("The ranks diverged at a call #{number}, whose line is damaged."),
            };
        findings.iter().copied().zip(evidence).map(word).collect()
    }

    fn describe_others(&self) -> Option<String> {
        let named = self.others[..self.others.len().min(MAX_NAMED_FILES)].join(", ");
        (!named.is_empty()).then(|| {
            format!(
                "The records of other attempts or jobs are left out. --attempt takes, newest first: {named}."
            )
        })
    }

    fn describe_damage(&self) -> Vec<String> {
        let named =
            self.damage.iter().take(MAX_NAMED_FILES).map(|(name, reason)| format!("{name} {reason}."));
        let more = self.damage.len().saturating_sub(MAX_NAMED_FILES);
        named.chain((more > 0).then(|| format!("Further damaged files: {more}."))).collect()
    }
}

/// The rank that the others waited for longest. It is for a run too short to tell a straggler from a pause.
fn slowest(comparison: &Comparison) -> Option<String> {
    let (rank, lateness) = comparison.lateness.iter().max_by_key(|(_, lateness)| lateness.total_us)?;
    let (count, total, seconds) = (lateness.calls, comparison.shared_calls, lateness.total_us as f64 / 1e6);
    Some(format!(
        "Slowest: rank {rank} came last to {count} of {total} calls and held the others up for {seconds:.3} s, by each host's own clock."
    ))
}

/// The rank that came latest to any one call, and by how many seconds.
fn longest_pause(comparison: &Comparison, is_steady: impl Fn(WorldRank) -> bool) -> Option<(WorldRank, f64)> {
    let pauses = comparison.lateness.iter().map(|(&rank, lateness)| (lateness.longest_us, rank));
    let (pause_us, rank) =
        pauses.filter(|&(pause_us, rank)| pause_us >= PAUSE_US && !is_steady(rank)).max()?;
    Some((rank, pause_us as f64 / 1e6))
}

/// A diagnosis, for people and for programs.
pub struct Report {
    /// In sentences.
    pub text: String,
    /// The same as an object, whose `format` is its version.
    pub json: Value,
}

/// Says who diverged, where, and who was late, from the `rank-N.json` files in `folder`. It reads those of one
/// `attempt`, by default the one that saved last.
pub fn report(folder: &Path, attempt: Option<&str>) -> Result<Report> {
    let mut records = Records::find(folder, attempt)?;
    let comparison = records.compare();
    let absent = (0..records.world_size).map(WorldRank).filter(|rank| !records.names.contains_key(rank));
    let (absent, late) = (Vec::from_iter(absent), records.paces.stragglers());
    let pause = longest_pause(&comparison, |rank| late.iter().any(|straggler| straggler.rank == rank));
    let divergences = records.describe(&comparison.findings.values().collect::<Vec<_>>());
    let json = json!({
        "format": FORMAT,
        "world_size": records.world_size,
        "missing_ranks": absent,
        "damaged_files": records.damage,
        "other_attempts": records.others,
        "stragglers": late,
        "longest_pause": pause.map(|(rank, seconds)| json!({"rank": rank, "seconds": seconds})),
        "failures": records.failures.json(),
        "divergences": divergences,
        "last_calls": records.last_calls.json(),
    });

    let mut notes =
        vec![format!("Flight records of {} of {} ranks", records.names.len(), records.world_size)];
    notes.extend(records.describe_others());
    notes.extend(records.describe_damage());
    if !absent.is_empty() {
        notes.push(format!("No record from {}: killed, stopped, or on another host.", name_ranks(absent)));
    }
    // Before the faults, so that a rank that was only late is not the last one named.
    notes.extend(stragglers::verdict(&records.paces));
    notes.extend(match pause {
        _ if !records.paces.can_tell() => slowest(&comparison),
        Some((rank, seconds)) => Some(format!(
            "Longest pause: rank {rank} came {seconds:.1} s after the others to one call, by each host's own clock."
        )),
        None => None,
    });
    if !records.failures.0.is_empty() {
        notes.push(format!("Failures:{}", records.failures.table()));
    }
    if !records.cut_off.is_empty() {
        let ranks = name_ranks(records.cut_off.iter().copied());
        notes.push(format!("The calls of {ranks} are all cut off, and cannot be compared."));
    } else if comparison.findings.is_empty() {
        notes.push("The recorded calls agree.".into());
    }
    notes.extend(divergences);
    if comparison.omitted_findings > 0 {
        notes.push(format!("Further groups that diverged later: {}.", comparison.omitted_findings));
    }
    notes.push(format!("Last calls:{}", records.last_calls.table()));
    Ok(Report { text: printable(&notes.join("\n")), json })
}

/// Writes the calls of the same records to `path` as one timeline. It holds one rank's at a time.
pub fn write_trace(folder: &Path, attempt: Option<&str>, path: &Path) -> Result<()> {
    let records = Records::find(folder, attempt)?;
    let write = || {
        let mut trace = Trace::new(BufWriter::new(File::create(path)?), FORMAT)?;
        for (&rank, name) in &records.names {
            let Ok((header, mut lines)) = record::open(&folder.join(name)) else { continue };
            let calls = std::iter::from_fn(|| if lines.advance() { lines.parse::<Line>() } else { None });
            trace.add_rank(rank, calls.take(CAPACITY).collect(), header.saved_us)?;
        }
        trace.finish()
    };
    write().map_err(|error| Error::Invalid(format!("cannot write {}: {error}", path.display())))
}
