//! This process's counters.

use std::sync::atomic::{AtomicU64, Ordering};

use tpu_dist_fabric::Traffic;

#[derive(Clone, Copy)]
pub(crate) enum Counter {
    DeviceCalls,
    HostCalls,
    ModulesCompiled,
    GraphsFused,
    GraphsSplit,
    VotesWon,
    VotesLost,
    LocalVerdicts,
    RingCalls,
    TransferredBytes,
    StagedBytes,
}

const NAMES: [&str; 11] = [
    "device_calls",
    "host_calls",
    "modules_compiled",
    "graphs_fused",
    "graphs_split",
    "votes_won",
    "votes_lost",
    "local_verdicts",
    "ring_calls",
    "transferred_bytes",
    "staged_bytes",
];
static COUNTS: [AtomicU64; NAMES.len()] = [const { AtomicU64::new(0) }; NAMES.len()];

impl Counter {
    pub fn add(self, count: u64) {
        COUNTS[self as usize].fetch_add(count, Ordering::Relaxed);
    }
}

/// Where a rank's time has gone. Times that overlap count once.
#[derive(Clone, Copy)]
pub(crate) enum Timer {
    Host,
    Device,
    Messages,
    Staging,
}

const TIMER_NAMES: [&str; 4] = ["host_seconds", "device_seconds", "message_seconds", "staging_seconds"];
static MICROSECONDS: [AtomicU64; TIMER_NAMES.len()] = [const { AtomicU64::new(0) }; TIMER_NAMES.len()];

impl Timer {
    pub fn add(self, microseconds: u64) {
        MICROSECONDS[self as usize].fetch_add(microseconds, Ordering::Relaxed);
    }
}

/// Every time, by name and in seconds, since the process started.
pub fn times() -> Vec<(&'static str, f64)> {
    TIMER_NAMES
        .into_iter()
        .zip(MICROSECONDS.iter().map(|time| time.load(Ordering::Relaxed) as f64 / 1e6))
        .collect()
}

/// Counts bytes of device buffers that have been copied to or from host memory.
pub fn count_staged(bytes: u64) {
    Counter::StagedBytes.add(bytes);
}

/// Every counter, by name, since the process started.
pub fn stats() -> Vec<(&'static str, u64)> {
    let traffic = Traffic::now();
    let counts = NAMES.into_iter().zip(COUNTS.iter().map(|count| count.load(Ordering::Relaxed)));
    counts.chain([("tcp_bytes", traffic.tcp_bytes), ("dcn_bytes", traffic.dcn_bytes)]).collect()
}
