//! What happens to a job, as every host's event log has it.

use serde::{Deserialize, Serialize};
use tpu_dist_supervision::Straggler;

use super::outcome::Fates;

/// The names of the variants and their fields are part of the event log's format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum News {
    /// An attempt has failed. The rest is about its root cause.
    Failure {
        reason: String,
        code: i32,
        rank: Option<u32>,
        host: Option<String>,
        message: Option<String>,
    },
    /// No rank has made progress for so long.
    Hang {
        seconds: f64,
        is_fatal: bool,
        stacks: String,
    },
    Stragglers(Stragglers),
    /// A stop was announced.
    Preemption {
        reason: String,
    },
    /// The workers have ended after it.
    Stopped {
        step: Option<u64>,
        #[serde(flatten)]
        fates: Fates,
    },
    /// The workers will start again. `restarts` have then been spent.
    Restart {
        restarts: u32,
        is_spent: bool,
        delay_seconds: f64,
    },
}

/// The ranks that are steadily late, and the same in a sentence.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Stragglers {
    pub ranks: Vec<Straggler>,
    pub text: String,
}
