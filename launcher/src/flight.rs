//! What tpurun takes from its workers' flight records: whom a failed rank blames, and excerpts for the report.
//!
//! A record is JSON lines: a header, and then the rank's calls, newest first.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::{Map, Value};
use tpu_dist_supervision::Stacks;

use crate::helper;
use crate::output::{say, temporary_folder};
use crate::plan::AttemptPaths;
use crate::rendezvous::{Assignment, Blame, Excerpt, Failure};
use crate::text::io_error;

/// The most that is read of a record, and that a host sends. JSON may double it on its way.
const MAX_HOST_BYTES: usize = 1536 << 10;
/// The calls in all excerpts of a job, which the coordinator holds at once: 25 for each of 8,192 ranks.
const MAX_JOB_BYTES: usize = 64 << 20;
const MAX_BLAMED_RANKS: usize = 1024;
const MAX_BLAME_CHARS: usize = 400;
const STACKS_FILE: &str = "stacks.txt";
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);

/// The beginning of one rank's record.
pub struct Record {
    rank: u32,
    header: Map<String, Value>,
    /// Whole lines, each behind a line break.
    calls: String,
}

fn file_name(rank: u32) -> String {
    format!("rank-{rank}.json")
}

impl Record {
    /// `rank`'s record of this attempt. In a shared folder another job may have set it aside, or left its own.
    pub fn read(paths: &AttemptPaths, rank: u32) -> Option<Self> {
        let folder = paths.flight.as_ref()?;
        let is_ours = |record: &Self| {
            let attempt = record.header.get("attempt").and_then(Value::as_str);
            !folder.is_shared || attempt.is_some_and(|attempt| attempt.starts_with(&paths.id))
        };
        let latest = Self::from_file(&folder.path.join(file_name(rank)), rank)?;
        if is_ours(&latest) {
            return Some(latest);
        }
        let prefix = format!("rank-{rank}.{}", paths.id);
        let files = std::fs::read_dir(&folder.path).ok()?.flatten();
        let set_aside =
            files.filter(|file| file.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
        let records = set_aside.filter_map(|file| Self::from_file(&file.path(), rank)).filter(is_ours);
        records.max_by_key(|record| record.header.get("saved_us").and_then(Value::as_u64))
    }

    fn from_file(path: &Path, rank: u32) -> Option<Self> {
        let mut bytes = Vec::new();
        let file = File::open(Some(path).filter(|path| path.is_file())?).ok()?;
        file.take(MAX_HOST_BYTES as u64).read_to_end(&mut bytes).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let (header, calls) = text.split_at(text.find('\n').unwrap_or(text.len()));
        let is_call = |line: &&str| line.ends_with('}') && !line.contains(|c| c < ' ');
        let calls = calls.lines().skip(1).take_while(is_call).flat_map(|line| ["\n", line]).collect();
        Some(Self { rank, header: serde_json::from_str(header).ok()?, calls })
    }

    /// Whom this record blames for `failure`. A record holds its rank's first error, which the program may have
    /// survived. So it counts only if the worker ended with the same words.
    pub fn blame(&self, failure: &Failure) -> Option<Blame> {
        let header = Some(&self.header).filter(|_| self.rank == failure.rank)?;
        let ranks = header.get("at_fault")?.as_array()?.iter().take(MAX_BLAMED_RANKS);
        let ranks: Vec<u32> = ranks.filter_map(|rank| rank.as_u64()?.try_into().ok()).collect();
        let error = header.get("failure")?.as_str()?.lines().next()?;
        let error: String = error.chars().take(MAX_BLAME_CHARS).collect();
        let is_fatal = failure.message.contains(&error) || failure.trace.contains(&error);
        (is_fatal && !ranks.is_empty()).then_some(Blame { ranks, error })
    }
}

/// Each record's newest calls, in this host's share of the limits. A group's members are listed only once.
pub fn excerpts(records: Vec<Record>, at: &Assignment) -> Vec<Excerpt> {
    let share = (MAX_JOB_BYTES / at.world_size as usize).min(MAX_HOST_BYTES / 2 / records.len().max(1));
    let (mut listed, mut room) = (HashSet::new(), MAX_HOST_BYTES);
    let cut = |Record { rank, mut header, calls }| {
        if let Some(Value::Object(groups)) = header.get_mut("groups") {
            groups.retain(|id, _| listed.insert(id.clone()));
        }
        let last_break = || calls.as_bytes()[..=share].iter().rposition(|&byte| byte == b'\n');
        let end = if calls.len() <= share { calls.len() } else { last_break().unwrap_or(0) };
        header.insert("excerpt".into(), true.into());
        let text = Value::Object(header).to_string() + &calls[..end];
        room = room.checked_sub(text.len())?;
        Some(Excerpt { rank, text })
    };
    records.into_iter().filter_map(cut).collect()
}

/// Whether any of `ranks` has left a record of this attempt.
pub fn exist(paths: &AttemptPaths, mut ranks: Range<u32>) -> bool {
    match &paths.flight {
        // A group that was shrunk keeps its records in a subfolder.
        Some(folder) if !folder.is_shared => has_file(&folder.path),
        _ => ranks.any(|rank| Record::read(paths, rank).is_some()),
    }
}

fn has_file(folder: &Path) -> bool {
    let mut entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.any(|entry| {
        entry.file_name() != STACKS_FILE
            && entry.file_type().is_ok_and(|kind| !kind.is_dir() || has_file(&entry.path()))
    })
}

/// Where the host with `first_rank` keeps its ranks' stacks: beside their records.
pub fn stacks_path(paths: &AttemptPaths, first_rank: u32) -> Option<PathBuf> {
    let folder = paths.flight.as_ref()?;
    Some(match folder.is_shared {
        true => folder.path.join(format!("stacks-{first_rank}.{}.txt", paths.id)),
        false => folder.path.join(STACKS_FILE),
    })
}

/// Adds them whole to that file. `when` reads on from "stacks".
pub fn save_stacks(paths: &AttemptPaths, first_rank: u32, when: &str, stacks: &Stacks) {
    let Some(path) = stacks_path(paths, first_rank).filter(|_| !stacks.is_empty()) else { return };
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let mut text = format!("stacks {when}, at Unix time {now}\n");
    for (ranks, stack) in stacks.groups() {
        let ranks: Vec<_> = ranks.iter().map(u32::to_string).collect();
        text += &format!("\nrank {}:\n{}\n", ranks.join(", "), stack.trim_end());
    }
    let append = || -> io::Result<()> {
        path.parent().map(std::fs::create_dir_all).transpose()?;
        writeln!(File::options().create(true).append(true).open(&path)?, "{text}")
    };
    if let Err(error) = append() {
        say(format!("cannot write the stacks to {}: {}", path.display(), io_error(&error)));
    }
}

/// `tpu-dist report` of this host's records. No worker may be running, as their supervisor reaps every child.
pub fn report(python: &Path, paths: &AttemptPaths) -> Option<String> {
    let folder = paths.flight.as_ref()?;
    run_report(python, &folder.path, folder.is_shared.then_some(&paths.id))
}

/// The same, of the excerpts of all hosts.
pub fn report_excerpts(python: &Path, excerpts: Vec<Excerpt>) -> Option<String> {
    let folder = temporary_folder("tpurun_report_").ok()?;
    for Excerpt { rank, text } in excerpts {
        std::fs::write(folder.path().join(file_name(rank)), text).ok()?;
    }
    run_report(python, folder.path(), None)
}

fn run_report(python: &Path, folder: &Path, attempt: Option<&str>) -> Option<String> {
    let mut command = Command::new(python);
    command.args(["-m", "tpu_dist", "report"]).arg(folder);
    command.args(attempt.map(|attempt| format!("--attempt={attempt}")));
    helper::output(&mut command, REPORT_TIMEOUT).ok()
}
