//! What names a communicator, and what it shares with the other of its group.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tpu_dist_collectives::{WorldRank, name_ranks};

use crate::error::Failure;
use crate::state::extensions::{Extension, Extensions};

/// Longer timeouts count as this, which keeps every deadline in range.
pub(crate) const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);

/// What a group's two communicators share.
pub(crate) struct Shared {
    /// The key of the one for host memory, under which failures and messages travel.
    pub key: u128,
    pub device_key: u128,
    /// Whether this rank launched its last call with tensors, so that it would have a barrier launched too.
    pub on_device: AtomicBool,
    /// As [`Rules::is_shrunk`](crate::policy::routes::Rules::is_shrunk).
    pub is_shrunk: AtomicBool,
    pub label: Mutex<String>,
    pub failure: OnceLock<Failure>,
    pub extensions: Extensions,
    timeout_ms: AtomicU64,
}

impl Shared {
    pub fn new([key, device_key]: [u128; 2], label: &str) -> Self {
        Self {
            key,
            device_key,
            on_device: AtomicBool::new(false),
            is_shrunk: AtomicBool::new(false),
            label: Mutex::new(label.into()),
            failure: OnceLock::new(),
            extensions: Extensions::default(),
            timeout_ms: AtomicU64::new(0),
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout_with(self.extensions.now())
    }

    pub fn timeout_with(&self, extension: Extension) -> Duration {
        Duration::from_millis(self.timeout_ms.load(Ordering::Relaxed)) + extension.length()
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.timeout_ms.store(timeout.min(FOREVER).as_millis() as u64, Ordering::Relaxed);
    }
}

pub(crate) struct Identity {
    /// The same on every member, and on no other communicator.
    pub key: u128,
    /// The key in words, for the control plane.
    pub name: Arc<str>,
    pub members: Arc<[WorldRank]>,
    pub shared: Arc<Shared>,
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "group {:?} ({})", self.shared.label.lock(), name_ranks(self.members.iter().copied()))
    }
}
