//! The messages, and their form on the socket.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The longest line that either end reads. A longer one ends the connection.
pub const MAX_LINE_BYTES: usize = 1 << 20;
/// A rank sends at most one [`Pulse`] in this time, but for those that change a flag or tell of a first call.
pub const PULSE_PERIOD: Duration = Duration::from_millis(250);

/// A process's counts since it started. It is sent when it has changed, and as the process exits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pulse {
    /// It has made a `tpu_dist` process group, or is making one. So it is the rank itself, and no wrapper or helper.
    pub is_joined: bool,
    /// It has a `tpu_dist` process group now, so only calls show its progress.
    #[serde(default)]
    pub is_in_group: bool,
    /// It has called `should_stop`, and so outlives SIGTERM and SIGUSR1.
    pub takes_notice: bool,
    /// The collectives, messages and compiled graphs that it has begun.
    pub calls: u64,
    /// Its calls of `should_stop`.
    pub steps: u64,
    /// It grows with those two, and whenever a call ends or the device finishes a launch.
    pub progress: u64,
}

/// A rank that is steadily late.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Straggler {
    /// Its rank in the job.
    pub rank: u32,
    /// `host` or `device`.
    pub slow: String,
    /// The share of the job's time that the others spend waiting for it, from 0 to 1.
    pub cost: f64,
}

/// What a rank tells tpurun.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromRank {
    /// The first message. A wrapper or a helper of the rank may send one too.
    Hello {
        /// The place of its worker on this host, from 0.
        local_rank: u32,
    },
    /// How far it has come.
    Pulse(Pulse),
    /// `should_stop` has turned true.
    Stopping {
        /// The calls of `should_stop` so far, that one included.
        step: u64,
    },
    /// The answer to [`ToRank::Dump`], once the flight record is written.
    Stack {
        /// Its Python threads, in a form that is equal on ranks that are at the same lines.
        text: String,
    },
    /// From one rank of the job, whenever its verdict changes.
    Stragglers {
        /// The costliest first. It is empty once nobody is late any more.
        ranks: Vec<Straggler>,
        /// The same in a sentence for the user.
        text: String,
    },
}

/// What tpurun tells a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToRank {
    /// Write a flight record, if there is a process group, and answer with [`FromRank::Stack`] within about 2 s.
    Dump,
    /// The same, and the job has failed: the SIGTERM that follows is no notice, so `should_stop` must not absorb it.
    DumpAfterFault,
}

/// The line for a message, with its end.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}

/// The message in a line.
pub fn decode<T: DeserializeOwned>(line: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(line)
}
