//! What a coordinator goes by.

use std::time::Duration;

/// The most hosts in a job.
pub const MAX_HOSTS: u32 = 65_536;

#[derive(Debug, Clone)]
pub struct Rules {
    pub min_hosts: u32,
    pub max_hosts: u32,
    /// Hosts join and leave the job in groups of this many.
    pub slice_hosts: u32,
    pub max_restarts: u32,
    pub max_lost_workers: u32,
    /// A worker that exits with one of these ends the job.
    pub final_codes: Vec<i32>,
    /// After so long with no progress the job shows its stacks, and after so long it fails.
    pub hang_warning: Duration,
    pub hang_timeout: Option<Duration>,
    pub join_timeout: Duration,
    /// How long to wait for more hosts once there are enough.
    pub last_call: Duration,
    /// Another host can take over from this coordinator.
    pub movable: bool,
    /// The expected hosts by node rank, for messages.
    pub names: Vec<String>,
}
