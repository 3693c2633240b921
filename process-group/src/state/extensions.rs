//! Time that is added to a group's timeout for a while, as when this rank found a graph in a cache and the others
//! may have to compile it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// Running totals, in milliseconds. Extensions end in the order in which they were made.
#[derive(Default)]
pub(crate) struct Extensions {
    added: AtomicU64,
    ended: AtomicU64,
}

/// The extensions that were in force when a call began. The call keeps them.
#[derive(Clone, Copy)]
pub(crate) struct Extension {
    added: u64,
    ended: u64,
}

impl Extensions {
    pub fn add(&self, by: Duration) {
        // About 50 days, which keeps every deadline in range.
        self.added.fetch_add(by.as_millis().min(u32::MAX.into()) as u64, Ordering::Relaxed);
    }

    pub fn now(&self) -> Extension {
        Extension { ended: self.ended.load(Ordering::Relaxed), added: self.added.load(Ordering::Relaxed) }
    }

    /// The call that began with `extension` has finished.
    pub fn end(&self, extension: Extension) {
        if extension.added > extension.ended {
            self.ended.fetch_max(extension.added, Ordering::Relaxed);
        }
    }
}

impl Extension {
    pub fn length(self) -> Duration {
        Duration::from_millis(self.added.saturating_sub(self.ended))
    }
}
