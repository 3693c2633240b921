//! How the workers of an attempt ended.

use serde::{Deserialize, Serialize};
use tpu_dist_supervision::Stacks;

use crate::text::name_ranks;

/// What one host, or all of them together, saw of an attempt, apart from its failures.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub fates: Fates,
    /// Of the ranks that tpurun ended.
    pub stacks: Stacks,
    /// The step at which `should_stop` turned true.
    pub stopped_at: Option<u64>,
    /// Some rank has made a `tpu_dist` group, and some rank a call.
    pub has_joined: bool,
    pub has_called: bool,
    /// Some worker has connected to the store.
    pub has_used_store: bool,
}

impl Outcome {
    pub fn merge(&mut self, other: Self) {
        self.fates.killed.extend(other.fates.killed);
        self.fates.signalled.extend(other.fates.signalled);
        self.fates.failed.extend(other.fates.failed);
        self.fates.add_raised(other.fates.raised);
        super::stacks::gather(&mut self.stacks, &other.stacks);
        self.stopped_at = self.stopped_at.max(other.stopped_at);
        self.has_joined |= other.has_joined;
        self.has_called |= other.has_called;
        self.has_used_store |= other.has_used_store;
    }

    /// Whether every rank finished by itself, as the end of a sentence.
    pub fn describe(&self) -> String {
        let step = self.stopped_at.map(|step| format!(" (the job stopped on notice at step {step})"));
        self.fates.describe() + &step.unwrap_or_default()
    }
}

/// The ranks that did not finish by themselves.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Fates {
    /// By tpurun's SIGKILL.
    pub killed: Vec<u32>,
    /// They died of the signal that asked them to stop.
    pub signalled: Vec<u32>,
    pub failed: Vec<u32>,
    /// Their host never said.
    pub lost: Vec<u32>,
    /// Of the lowest few ranks that failed after they were told to stop.
    #[serde(default)]
    pub raised: Vec<Raised>,
}

/// The exception that ended a rank.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Raised {
    pub rank: u32,
    /// `OSError: [Errno 28] No space left on device`.
    pub message: String,
}

impl Fates {
    const MAX_RAISED: usize = 8;

    pub fn add_raised(&mut self, raised: impl IntoIterator<Item = Raised>) {
        self.raised.extend(raised);
        self.raised.sort_by_key(|raised| raised.rank);
        self.raised.truncate(Self::MAX_RAISED);
    }

    pub fn describe(&self) -> String {
        let kinds = [
            (&self.killed, "was killed", "were killed"),
            (&self.signalled, "was killed by the signal", "were killed by the signal"),
            (&self.failed, "failed", "failed"),
            (&self.lost, "was lost with its host", "were lost with their host"),
        ];
        let clauses = kinds.into_iter().filter(|(ranks, ..)| !ranks.is_empty()).map(|(ranks, one, many)| {
            let mut ranks = ranks.clone();
            ranks.sort_unstable();
            let verb = if ranks.len() == 1 { one } else { many };
            format!("{} {verb}", name_ranks(ranks.into_iter()))
        });
        match clauses.collect::<Vec<_>>().join(", and ") {
            none if none.is_empty() => "every rank finished by itself".to_owned(),
            some => match self.raised.first() {
                Some(Raised { rank, message }) => format!("{some}; rank {rank} raised {message}"),
                None => some,
            },
        }
    }
}
