//! This rank's launches, shared between the threads that make them, ask about them and keep their time.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use crate::error::{Error, Result};
use crate::policy::deadlines::{Deadlines, Launch};
use crate::state::communicator::Communicator;
use crate::state::extensions::Extension;
use crate::state::supervisor;

/// A test, which does not wait, of whether some work on the device has finished. It fails if that work did.
pub(crate) type Event = Arc<dyn Fn() -> Result<bool> + Send + Sync>;

/// The call that made a launch.
#[derive(Clone)]
pub(crate) struct LaunchedCall {
    pub group: Arc<Communicator>,
    pub number: u64,
    pub name: &'static str,
    pub extension: Extension,
}

/// No event is asked under the lock, since a core may need a lock of its own to answer.
#[derive(Default)]
pub(crate) struct Launches(Mutex<Deadlines<LaunchedCall, Event>>);

impl Launches {
    pub fn deadlines(&self) -> MutexGuard<'_, Deadlines<LaunchedCall, Event>> {
        self.0.lock()
    }

    /// The number of the launch that the device was at, as of the last poll.
    pub fn running(&self) -> Option<u64> {
        self.deadlines().running().map(|(launch, _)| launch.number)
    }

    /// Forgets the launches that have finished well. It stops at one that has failed, and gives it.
    pub fn poll(&self) -> Option<(Launch<LaunchedCall>, Error)> {
        loop {
            let (launch, event) = self.deadlines().running().cloned()?;
            let asked = Instant::now();
            match event() {
                Ok(true) => {
                    launch.call.group.identity.shared.extensions.end(launch.call.extension);
                    self.deadlines().handle_finished(launch.number, Instant::now());
                    supervisor::note_end();
                }
                Ok(false) => {
                    self.deadlines().handle_unfinished(asked);
                    return None;
                }
                Err(error) => return Some((launch, error)),
            }
        }
    }
}
