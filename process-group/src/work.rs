//! A call that may still be running.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tpu_dist_collectives::GroupRank;
use tpu_dist_fabric::TICK;

use crate::device::Launched;
use crate::group::Started;
use crate::messages::Pending;
use crate::wait::Waiter;
use crate::{Result, diagnose};

/// Where the thread that runs a call leaves its result.
pub(crate) struct Outcome<T> {
    result: Mutex<Option<T>>,
    arrived: Condvar,
}

impl<T: Clone> Outcome<T> {
    pub fn new() -> Self {
        Self { result: Mutex::new(None), arrived: Condvar::new() }
    }

    pub fn set(&self, result: T) {
        *self.result.lock() = Some(result);
        self.arrived.notify_all();
    }

    pub fn get(&self, wait: Duration) -> Option<T> {
        let mut result = self.result.lock();
        self.arrived.wait_while_for(&mut result, |result| result.is_none(), wait);
        result.clone()
    }
}

enum State {
    Done,
    Queued(Started, Arc<Outcome<Result<()>>>),
    Message(Pending),
    Launched(Launched),
}

/// A handle on a call. Dropping it does not cancel the call.
pub struct Work(State);

impl Work {
    pub(crate) fn done() -> Self {
        Self(State::Done)
    }

    pub(crate) fn queued(started: Started, outcome: Arc<Outcome<Result<()>>>) -> Self {
        Self(State::Queued(started, outcome))
    }

    pub(crate) fn message(pending: Pending) -> Self {
        Self(State::Message(pending))
    }

    pub(crate) fn launched(launched: Launched) -> Self {
        Self(State::Launched(launched))
    }

    /// Whether the call has ended, well or badly.
    pub fn is_done(&self) -> bool {
        match &self.0 {
            State::Done => true,
            State::Queued(_, outcome) => outcome.get(Duration::ZERO).is_some(),
            State::Message(pending) => pending.is_done(),
            State::Launched(launched) => launched.is_done(),
        }
    }

    /// Waits until the results can be used. On the device that is at once, since later launches queue behind
    /// the call; with a `timeout`, it waits there too until the call has run. Running out of time fails the group.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let (started, outcome) = match &self.0 {
            State::Done => return Ok(()),
            State::Queued(started, outcome) => (started, outcome),
            State::Message(pending) => return pending.wait(timeout),
            State::Launched(launched) => return launched.wait(timeout),
        };
        let (start, mut waiter) = (Instant::now(), Waiter::new(started));
        // Without a timeout here, the call's own applies.
        loop {
            if let Some(result) = outcome.get(TICK.min(timeout.unwrap_or(TICK))) {
                return result;
            }
            let fault = match timeout.filter(|&timeout| start.elapsed() >= timeout) {
                Some(timeout) => Err(started.group.fail(diagnose::timeout(started, timeout, &[], None))),
                None => waiter.tick(),
            };
            if let Err(error) = fault {
                // Let the call notice the failure, so that it no longer touches the tensors.
                outcome.get(2 * TICK);
                return Err(error);
            }
        }
    }

    /// The other rank of a send or a receive that has finished.
    pub fn peer(&self) -> Option<GroupRank> {
        if let State::Message(pending) = &self.0 { pending.peer() } else { None }
    }
}
