//! Merges the ranks' flight records into a diagnosis.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io::Read;
use std::path::Path;

use tpu_dist_collectives::{WorldRank, name_ranks};

use crate::diagnose::table;
use crate::flight::{FORMAT, Header, Line};
use crate::{Error, Result};

/// The most that is read of one file. A full ring is about 1 MiB.
const MAX_FILE_BYTES: u64 = 64 << 20;
/// The largest world that a record may claim.
const MAX_RANKS: u32 = 1 << 20;

struct Record {
    header: Header,
    /// Newest first.
    lines: Vec<Line>,
}

fn read(path: &Path) -> std::result::Result<Record, String> {
    #[derive(serde::Deserialize)]
    struct Version {
        format: u32,
    }
    if !path.is_file() {
        return Err("is not a file".into());
    }
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot be read: {error}"))?;
    let mut lines = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes).split(|&byte| byte == b'\n');
    let first = lines.next().unwrap_or_default();
    match (serde_json::from_slice(first), serde_json::from_slice::<Header>(first)) {
        (Ok(Version { format }), _) if format != FORMAT => {
            Err(format!("has format {format}, and this version reads format {FORMAT}"))
        }
        (_, Ok(header)) if header.rank.0 < header.world_size && header.world_size <= MAX_RANKS => {
            Ok(Record { header, lines: lines.map_while(|line| serde_json::from_slice(line).ok()).collect() })
        }
        _ => Err("is not a flight record, or is cut short in its first line".into()),
    }
}

/// One group's calls, by number and then by rank.
type Calls<'a> = BTreeMap<u64, BTreeMap<WorldRank, &'a Line>>;

fn by_group(records: &BTreeMap<WorldRank, Record>) -> BTreeMap<&str, Calls<'_>> {
    let mut groups: BTreeMap<&str, Calls> = BTreeMap::new();
    for (&rank, line) in
        records.iter().flat_map(|(rank, record)| record.lines.iter().map(move |line| (rank, line)))
    {
        if let Some(number) = line.number {
            groups.entry(&line.group_id).or_default().entry(number).or_default().insert(rank, line);
        }
    }
    groups
}

/// The first call of a group that differs between ranks, or that some rank never made.
fn divergence(records: &BTreeMap<WorldRank, Record>, id: &str, calls: &Calls) -> Option<String> {
    let members = records.values().find_map(|record| record.header.groups.get(id))?;
    // A rank's last number, if its record shows it: one that holds no call of the group may have lost them all.
    let last = |rank: &WorldRank| {
        let record = records.get(rank)?;
        let found = record.lines.iter().filter(|line| line.group_id == id).find_map(|line| line.number);
        found.or((record.lines.len() == record.header.calls && record.lines.len() < crate::flight::CAPACITY)
            .then_some(0))
    };
    let lasts: Vec<(WorldRank, u64)> = members.iter().filter_map(|rank| Some((*rank, last(rank)?))).collect();
    calls.iter().find_map(|(&number, lines)| {
        let first = lines.values().next()?;
        let absent: Vec<WorldRank> =
            lasts.iter().filter(|(_, last)| *last < number).map(|(rank, _)| *rank).collect();
        if lines.values().any(|line| line.digest != first.digest) {
            let rows = table(lines.iter().map(|(&rank, line)| (rank, line.brief())));
            return Some(format!("The ranks diverged at call #{number} on {}:{rows}", first.group));
        }
        (!absent.is_empty()).then(|| format!("{} never made {}", name_ranks(absent), first.full()))
    })
}

/// The rank that the others waited for longest, by how much later than the next-to-last it started each call.
fn slowest(groups: &BTreeMap<&str, Calls>) -> Option<String> {
    let mut lateness: BTreeMap<WorldRank, (u64, usize)> = BTreeMap::new();
    let shared: Vec<_> = groups.values().flat_map(BTreeMap::values).filter(|lines| lines.len() > 1).collect();
    for lines in &shared {
        let mut starts: Vec<(u64, WorldRank)> =
            lines.iter().map(|(&rank, line)| (line.started_us, rank)).collect();
        starts.sort_unstable();
        if let [.., (before, _), (last, rank)] = starts[..] {
            let (delay, count) = lateness.entry(rank).or_default();
            (*delay, *count) = (delay.saturating_add(last - before), *count + 1);
        }
    }
    let (rank, (delay, count)) = lateness.into_iter().max_by_key(|&(_, (delay, _))| delay)?;
    let (total, seconds) = (shared.len(), delay as f64 / 1e6);
    Some(format!(
        "Slowest: rank {rank} came last to {count} of {total} calls and held the others up for {seconds:.3} s, by each host's own clock."
    ))
}

/// Says who diverged, where, and who was slowest, from the `rank-N.json` files in `folder`.
pub fn report(folder: &Path) -> Result<String> {
    let entries = std::fs::read_dir(folder)
        .map_err(|error| Error::Invalid(format!("cannot read {}: {error}", folder.display())))?;
    let mut names: Vec<String> =
        entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    names.retain(|name| name.starts_with("rank-") && name.ends_with(".json"));
    names.sort();
    let (mut records, mut notes) = (BTreeMap::new(), Vec::new());
    for name in names {
        match read(&folder.join(&name)) {
            Ok(record) => {
                let (found, promised) = (record.lines.len(), record.header.calls);
                notes.extend(
                    (found < promised).then(|| {
                        format!("{name} is cut short: it has the last {found} of {promised} calls.")
                    }),
                );
                records.insert(record.header.rank, record);
            }
            Err(reason) => notes.push(format!("{name} {reason}.")),
        }
    }
    let Some(size) = records.values().map(|record| record.header.world_size).max() else {
        return Err(Error::Invalid(
            format!("there is no flight record in {}. {}", folder.display(), notes.join(" "))
                .trim_end()
                .into(),
        ));
    };

    let mut text = format!("Flight records of {} of {size} ranks", records.len());
    let absent: Vec<WorldRank> =
        (0..size).map(WorldRank).filter(|rank| !records.contains_key(rank)).collect();
    notes.extend(
        (!absent.is_empty())
            .then(|| format!("No record from {}: killed, stopped, or on another host.", name_ranks(absent))),
    );
    let failures = records
        .iter()
        .filter_map(|(&rank, record)| Some((rank, record.header.failure.as_ref()?.replace('\n', "\n    "))));
    notes
        .extend(Some(table(failures)).filter(|rows| !rows.is_empty()).map(|rows| format!("Failures:{rows}")));
    let groups = by_group(&records);
    let findings: Vec<String> =
        groups.iter().filter_map(|(id, calls)| divergence(&records, id, calls)).collect();
    notes.extend(
        findings.is_empty().then(|| "The recorded calls agree.".to_owned()).into_iter().chain(findings),
    );
    let last = |line: &Line| {
        format!("{}{}", line.full(), if line.ended_us.is_none() { "  (unfinished)" } else { "" })
    };
    notes.push(format!(
        "Last calls:{}",
        table(records.iter().map(|(&rank, record)| (rank, record.lines.first().map_or("none".into(), last))))
    ));
    notes.extend(slowest(&groups));
    notes.iter().for_each(|note| _ = write!(text, "\n{note}"));
    // Group names and paths are the user's text, and must not steer a terminal.
    Ok(text
        .chars()
        .map(|c| if c.is_control() && c != '\n' { char::REPLACEMENT_CHARACTER } else { c })
        .collect())
}
