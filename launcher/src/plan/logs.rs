//! Where each stream of each worker goes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tpu_dist_settings::{Env, vars};

use crate::flags::Flags;

/// The values are the bits of torchrun's `--redirects` and `--tee`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Stdout = 1,
    Stderr = 2,
}

impl Stream {
    pub fn name(self) -> &'static str {
        if self == Self::Stdout { "stdout" } else { "stderr" }
    }
}

/// The files of one attempt on this host.
#[derive(Default)]
pub struct AttemptPaths {
    /// Tells its flight records from any others. It is the same on all hosts.
    pub id: String,
    /// The name of the abstract socket at which tpurun hears from the ranks.
    pub supervisor: String,
    /// Holds a folder for each local rank. There is none under `--log-dir /dev/null`.
    pub logs: Option<PathBuf>,
    pub flight: Option<FlightFolder>,
}

pub struct FlightFolder {
    /// Workers that use tpu_dist create it, and tpurun does once it has stacks to keep.
    pub path: PathBuf,
    /// It is the user's, so other attempts and jobs may write there too.
    pub is_shared: bool,
}

impl AttemptPaths {
    pub fn of_rank(&self, local_rank: u32, file: &str) -> Option<PathBuf> {
        self.logs.as_ref().map(|logs| logs.join(local_rank.to_string()).join(file))
    }
}

enum Selection {
    All(u8),
    ByRank(BTreeMap<u32, u8>),
}

impl Selection {
    fn parse(text: &str) -> Result<Self> {
        let bits = |text: &str| text.trim().parse().ok().filter(|&bits: &u8| bits <= 3);
        let pair = |pair: &str| {
            pair.split_once(':').and_then(|(rank, streams)| rank.trim().parse().ok().zip(bits(streams)))
        };
        let by_rank = || text.split(',').map(pair).collect::<Option<_>>().map(Self::ByRank);
        let selection = bits(text).map(Self::All).or_else(by_rank);
        selection
            .with_context(|| format!("{text:?} is not 0, 1, 2, 3 or a list by local rank such as 0:1,1:3"))
    }

    fn has(&self, local_rank: u32, stream: Stream) -> bool {
        let bits = match self {
            Self::All(bits) => Some(bits),
            Self::ByRank(ranks) => ranks.get(&local_rank),
        };
        bits.is_some_and(|bits| bits & stream as u8 != 0)
    }
}

pub struct Logs {
    pub dir: Option<PathBuf>,
    /// The user's own folder for flight records.
    pub flight_dir: Option<PathBuf>,
    redirects: Selection,
    tee: Selection,
    shown_ranks: Option<Vec<u32>>,
    template: Option<String>,
    stdout_filters: Vec<String>,
    stderr_filters: Vec<String>,
}

impl Logs {
    pub fn new(flags: &Flags, env: &Env) -> Result<Self> {
        let ranks = |list: &String| {
            let ranks = list.split(',').map(|rank| rank.trim().parse().ok()).collect::<Option<_>>();
            ranks.with_context(|| {
                format!("--local-ranks-filter: {list:?} is not a list of local ranks such as 0,1")
            })
        };
        let from_env = || env.text(vars::TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE).map(str::to_owned);
        Ok(Self {
            dir: flags.log_dir.clone().filter(|dir| !dir.is_empty()).map(PathBuf::from),
            flight_dir: env.path(vars::TPU_DIST_FLIGHT_DIR).map(PathBuf::from),
            redirects: Selection::parse(&flags.redirects).context("--redirects")?,
            tee: Selection::parse(&flags.tee).context("--tee")?,
            shown_ranks: flags.local_ranks_filter.as_ref().map(ranks).transpose()?,
            template: flags.log_line_prefix_template.clone().or_else(from_env),
            stdout_filters: filters(flags.duplicate_stdout_filters.as_deref()),
            stderr_filters: filters(flags.duplicate_stderr_filters.as_deref()),
        })
    }

    /// `--log-dir /dev/null` turns every file off.
    pub fn is_discarded(&self) -> bool {
        self.dir.as_ref().is_some_and(|dir| dir.as_os_str() == "/dev/null")
    }

    pub fn to_file(&self, local_rank: u32, stream: Stream) -> bool {
        !self.is_discarded() && (self.redirects.has(local_rank, stream) || self.tee.has(local_rank, stream))
    }

    pub fn to_console(&self, local_rank: u32, stream: Stream) -> bool {
        let shown = self.shown_ranks.as_ref().is_none_or(|ranks| ranks.contains(&local_rank));
        shown && (self.tee.has(local_rank, stream) || !self.to_file(local_rank, stream))
    }

    pub fn label_template(&self, local_rank: u32, stream: Stream) -> &str {
        let usual =
            if self.tee.has(local_rank, stream) { "[${role_name}${local_rank}]:" } else { "[rank${rank}]: " };
        self.template.as_deref().unwrap_or(usual)
    }

    pub fn filters(&self, stream: Stream) -> &[String] {
        match stream {
            _ if self.is_discarded() => &[],
            Stream::Stdout => &self.stdout_filters,
            Stream::Stderr => &self.stderr_filters,
        }
    }
}

/// A comma-separated list in which two commas stand for one.
fn filters(list: Option<&str>) -> Vec<String> {
    let list = list.unwrap_or_default().replace(",,", "\0");
    list.split(',').filter(|filter| !filter.is_empty()).map(|filter| filter.replace('\0', ",")).collect()
}
