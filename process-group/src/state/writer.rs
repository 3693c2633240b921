//! Writes flight records on a thread of its own, so that a stalled disk stops neither heartbeats nor deadlines.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::Result;

/// How long a rank that may be about to exit waits for its record.
const WRITE_WAIT: Duration = Duration::from_secs(2);

/// Writes one record, and gives its path.
type Save = Box<dyn FnOnce() -> Result<PathBuf> + Send>;

#[derive(Default)]
struct State {
    /// A newer one replaces it.
    next: Option<Save>,
    is_writing: bool,
}

#[derive(Default)]
pub(crate) struct Writer {
    state: Mutex<State>,
    idle: Condvar,
}

impl Writer {
    pub fn request(self: &Arc<Self>, save: Save) {
        let mut state = self.state.lock();
        state.next = Some(save);
        if !state.is_writing {
            let writer = self.clone();
            let spawned =
                std::thread::Builder::new().name("tpu-dist-record".into()).spawn(move || writer.write());
            state.is_writing =
                spawned.inspect_err(|error| tracing::warn!("no flight record: {error}")).is_ok();
        }
    }

    fn write(&self) {
        let mut state = self.state.lock();
        while let Some(save) = state.next.take() {
            match MutexGuard::unlocked(&mut state, save) {
                Ok(path) => tracing::warn!("wrote the flight record {}", path.display()),
                Err(error) => tracing::warn!("{error}"),
            }
        }
        state.is_writing = false;
        self.idle.notify_all();
    }

    pub fn wait(&self) {
        self.idle.wait_while_for(&mut self.state.lock(), |state| state.is_writing, WRITE_WAIT);
    }
}
