//! Finds out which ranks of this host have exited, by looking at the other children of its launcher.
//!
//! A rank that never starts the runtime tells nobody that it has gone, and may not even have imported torch.

use std::fs;
use std::ops::Range;

use procfs_core::FromRead;
use procfs_core::process::Stat;
use tpu_dist_collectives::WorldRank;
use tpu_dist_settings::{Env, vars};

/// The value of a variable as a process was started with it. The outer `None` means that it cannot be told.
fn started_with(pid: u32, name: &str) -> Option<Option<String>> {
    let bytes = fs::read(format!("/proc/{pid}/environ")).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let variables: Vec<_> = text.split('\0').filter_map(|entry| entry.split_once('=')).collect();
    // A process that sets its title overwrites its environment.
    let value = variables.iter().find(|(found, _)| *found == name).map(|(_, value)| (*value).to_owned());
    variables.iter().any(|(found, _)| *found == "PATH").then_some(value)
}

/// The parent of a process that still runs.
fn parent(pid: u32) -> Option<u32> {
    let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
    (!matches!(stat.state, 'Z' | 'X')).then_some(stat.ppid as u32)
}

pub(crate) struct Siblings {
    launcher: u32,
    /// The ranks that the launcher started.
    ranks: Range<u32>,
}

impl Siblings {
    /// `None` unless a launcher such as tpurun started this rank, perhaps through a wrapper, and all of its host's.
    pub fn find(rank: WorldRank) -> Option<Self> {
        let env = Env::of_process();
        let count = env.get(vars::LOCAL_WORLD_SIZE).ok()??.max(1);
        let (run, own) = (env.given(vars::TORCHELASTIC_RUN_ID.name).to_str()?, rank.to_string());
        let is_this_rank = |pid| {
            started_with(pid, vars::TORCHELASTIC_RUN_ID.name).flatten().as_deref() == Some(run)
                && started_with(pid, vars::RANK.name).flatten().as_ref() == Some(&own)
        };
        let ancestors = std::iter::successors(Some(std::process::id()), |&pid| parent(pid));
        let worker = ancestors.take_while(|&pid| is_this_rank(pid)).last()?;
        let launcher = parent(worker)?;
        // A parent whose variables cannot be read may be one more wrapper.
        started_with(launcher, vars::RANK.name)?;
        let first = rank.0 - rank.0 % count;
        Some(Self { launcher, ranks: first..first + count })
    }

    /// Those of `ranks` that surely have no process.
    pub fn gone(&self, ranks: &[WorldRank]) -> Vec<WorldRank> {
        let Some(alive) = self.alive() else { return Vec::new() };
        ranks
            .iter()
            .copied()
            .filter(|rank| self.ranks.contains(&rank.0) && !alive.contains(&rank.0))
            .collect()
    }

    fn alive(&self) -> Option<Vec<u32>> {
        let pids = fs::read_dir("/proc")
            .ok()?
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut alive = Vec::new();
        for pid in pids.filter(|&pid| parent(pid) == Some(self.launcher)) {
            alive.extend(started_with(pid, vars::RANK.name)?.and_then(|rank| rank.parse::<u32>().ok()));
        }
        Some(alive)
    }
}
