//! What members and the coordinator say to each other.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use tpu_dist_supervision::Stacks;

use super::clock::Time;
use super::news::{News, Stragglers};
use super::outcome::Outcome;

/// For how long SIGUSR1 is kept for ranks that have missed it, and explains a worker's death of it.
pub const WARNING_LASTS: Duration = Duration::from_secs(600);
/// The code of a worker that SIGUSR1 has killed.
pub const DIED_OF_WARNING: i32 = 128 + Signal::SIGUSR1 as i32;
/// Python's exit code after an exception that nothing caught.
pub const UNCAUGHT: i32 = 1;

/// Identifies a connection to the coordinator. Later ones have larger numbers.
pub type Conn = u64;

/// Where a host belongs in the job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Position {
    /// Anywhere. Lower hints come first.
    Free { hint: Option<u32> },
    /// At `index` in the slice with this number and name. Without TPUs, each host is a slice.
    Fixed { slice: (u32, String), index: u32 },
}

/// What a host knows about itself before it connects.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Hello {
    /// Random, and the same for as long as this tpurun lives.
    pub id: u64,
    pub name: String,
    /// What all hosts must agree on, by the name that a message gives it.
    pub terms: BTreeMap<String, String>,
    /// The user or the platform has named the job, so this host may wait as a spare.
    pub has_job_id: bool,
    /// Those from which its workers may call the store.
    pub addresses: Vec<IpAddr>,
    pub position: Position,
    pub workers: u32,
    pub role: String,
    pub keep_alive_timeout: Duration,
    pub grace: Duration,
    pub master_name: Option<String>,
    pub platform_name: Option<String>,
}

/// How to reach a host.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Contact {
    pub addr: IpAddr,
    pub store_port: u16,
    /// The address at which this host reached the coordinator's.
    pub via: IpAddr,
}

/// From a member to the coordinator.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Report {
    /// Sent first, and only while no worker runs. `job` is the one that this host has been part of.
    Join {
        hello: Box<Hello>,
        contact: Contact,
        job: Option<u64>,
        sent: Time,
    },
    Ping {
        sent: Time,
    },
    /// The first host's store is empty and ready for the attempt.
    StoreReady,
    /// A worker has failed, and the others are being stopped.
    Failing(Failure),
    /// A worker has failed, and the others go on unless the coordinator stops them.
    Lost(Failure),
    /// This host was told to stop, and will not run again.
    Leaving(Departure),
    /// This host has relayed SIGUSR1.
    Warned,
    /// Sent when it changes. An attempt begins as `Moving`.
    Stall(Stall),
    /// The answer to `Dump`.
    Stacks(Stacks),
    Stragglers(Stragglers),
    /// The workers' flight records, for a report on the whole job. `Ended` follows.
    Records(Vec<Excerpt>),
    /// Every worker is gone. Each `Start` gets exactly one.
    Ended {
        succeeded: bool,
        failures: Vec<Failure>,
        outcome: Box<Outcome>,
    },
}

/// Why a host goes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Departure {
    /// "was stopped by SIGTERM".
    pub why: String,
    /// Its exit code.
    pub code: i32,
    /// Its workers have their grace period.
    pub is_announced: bool,
    /// They call `should_stop`.
    pub takes_notice: bool,
}

/// How long none of a host's ranks has made progress.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stall {
    #[default]
    Moving,
    /// For the time after which the job shows its stacks.
    Stalled,
    /// For `--hang-timeout`.
    TimedOut,
    /// All of them are stopped, as by SIGSTOP.
    Suspended,
}

/// From the coordinator to a member.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Order {
    Pong {
        sent: Time,
        job: Option<u64>,
        waiting: Option<Arc<str>>,
    },
    Start(Box<Assignment>),
    Stop {
        reason: Arc<str>,
        after_failure: bool,
    },
    Note(Arc<str>),
    /// Have the ranks write flight records, and answer with their stacks.
    Dump,
    News(Arc<News>),
    /// The job is over, or for a host that is leaving, its part in it.
    Finish(Arc<Verdict>),
}

/// One host's part in one attempt.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Assignment {
    pub job: u64,
    /// Counts every start, whereas `restarts` leaves out those that only let hosts in.
    pub attempt: u32,
    pub restarts: u32,
    /// No restart is left.
    pub last_chance: bool,
    /// With the job's key, this gives the attempt's secret.
    pub nonce: [u8; 32],
    pub group_rank: u32,
    pub hosts: u32,
    pub first_rank: u32,
    pub world_size: u32,
    pub first_role_rank: u32,
    pub role_world_size: u32,
    pub master_addr: String,
    pub master_port: u16,
    pub addr: IpAddr,
    /// For the first host, whose store it is, the addresses of all.
    pub store_clients: Vec<IpAddr>,
    /// Hosts as torch-tpu takes them: the job's first, and those of this slice.
    pub first_host: String,
    pub slice_hosts: Arc<[String]>,
}

/// A worker that failed by itself, before it was told to stop.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub rank: u32,
    pub local_rank: u32,
    pub host: String,
    pub pid: Option<i32>,
    /// "exited with code 3".
    pub how: String,
    pub code: i32,
    /// Since the Unix epoch, by its host's clock.
    pub at: Duration,
    /// The exception, and the traceback or the end of stderr.
    pub message: String,
    pub trace: String,
    /// Set if a collective's error ended it.
    pub blame: Option<Blame>,
    /// `should_stop` had turned true on its host.
    #[serde(default)]
    pub is_after_notice: bool,
}

impl Failure {
    /// Whether a script would choose this end once it has saved. An exception or a crash is no such end.
    pub fn is_orderly(&self) -> bool {
        let is_crash = Signal::try_from(self.code.saturating_sub(128))
            .is_ok_and(|signal| ![Signal::SIGTERM, Signal::SIGUSR1].contains(&signal));
        self.code != UNCAUGHT && !is_crash && self.blame.is_none()
    }
}

/// The error of a collective, and the ranks that it names: missing, lost, or making another call.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Blame {
    pub ranks: Vec<u32>,
    pub error: String,
}

/// The beginning of a rank's flight record.
#[derive(Clone, Serialize, Deserialize)]
pub struct Excerpt {
    pub rank: u32,
    pub text: String,
}

impl std::fmt::Debug for Excerpt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes of rank {}", self.text.len(), self.rank)
    }
}

/// How a job ended.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub code: i32,
    /// Empty after a success that lost no worker and had no notice.
    pub reason: String,
    /// The root cause or else the earliest, and then the earliest few of the rest.
    pub failures: Vec<Failure>,
    /// How many more workers failed only because a collective did.
    #[serde(default)]
    pub consequences: usize,
    /// `tpu-dist report` on the flight records of all hosts, if there are several.
    pub report: Option<String>,
    /// After an announced stop, whether the ranks finished by themselves.
    #[serde(default)]
    pub ending: String,
    /// Where the ranks were that tpurun ended.
    #[serde(default)]
    pub stacks: String,
    #[serde(default)]
    pub is_hang: bool,
}

impl Verdict {
    const MAX_FAILURES: usize = 8;

    pub fn error(reason: impl Into<String>) -> Self {
        Self { code: 1, reason: reason.into(), ..Self::default() }
    }

    /// Adds failures, keeping the earliest. A later word on a rank replaces the earlier one.
    pub fn record(&mut self, failures: impl IntoIterator<Item = Failure>) {
        for failure in failures {
            self.failures.retain(|known| known.rank != failure.rank);
            self.failures.insert(self.failures.partition_point(|known| known.at <= failure.at), failure);
            self.failures.truncate(Self::MAX_FAILURES);
        }
    }
}

/// What a coordinator leaves for the one that may follow it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Ledger {
    pub job: u64,
    /// Attempts started, and the restarts spent before the last of them.
    pub attempts: u32,
    pub restarts: u32,
    /// The last attempt has been judged and `restarts` includes its cost, so a successor spends none.
    #[serde(default)]
    pub is_settled: bool,
    /// Hosts that may be running workers, and the longest that any of them could go on unheard.
    pub running: Vec<u64>,
    pub fence: Duration,
    pub verdict: Option<Verdict>,
}
