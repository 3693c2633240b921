//! A call that may still be running.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tpu_dist_collectives::GroupRank;
use tpu_dist_fabric::TICK;

use crate::diagnostics::timeouts;
use crate::error::Result;
use crate::runtime::barrier::Earlier;
use crate::runtime::completion::{Fence, Launched};
use crate::runtime::pending::Pending;
use crate::runtime::result_cell::ResultCell;
use crate::runtime::wait::Waiter;
use crate::state::started::Started;

pub(crate) type OnWait = Box<dyn Fn(&Pending) + Send + Sync>;

enum State {
    Done,
    Queued(Started, Arc<ResultCell<Result<()>>>),
    /// With what to do as a wait for it begins.
    Message(Pending, Option<OnWait>),
    Launched(Launched),
    /// A barrier on the host, which also waits for the device.
    Fenced(Box<Work>, Fence),
    /// Any barrier, with what else it covers.
    Barrier(Box<Work>, Earlier),
}

/// A handle on a call. Dropping it does not cancel the call.
pub struct Work(State);

impl Work {
    pub(crate) fn done() -> Self {
        Self(State::Done)
    }

    pub(crate) fn queued(started: Started, outcome: Arc<ResultCell<Result<()>>>) -> Self {
        Self(State::Queued(started, outcome))
    }

    pub(crate) fn message(pending: Pending) -> Self {
        Self(State::Message(pending, None))
    }

    /// For a message that has yet to end when it is waited for.
    pub(crate) fn on_wait(mut self, action: OnWait) -> Self {
        if let State::Message(_, on_wait) = &mut self.0 {
            *on_wait = Some(action);
        }
        self
    }

    pub(crate) fn launched(launched: Launched) -> Self {
        Self(State::Launched(launched))
    }

    pub(crate) fn fenced(self, fence: Fence) -> Self {
        Self(State::Fenced(Box::new(self), fence))
    }

    pub(crate) fn covering(self, earlier: Earlier) -> Self {
        Self(State::Barrier(Box::new(self), earlier))
    }

    /// Runs `callback` once the call no longer uses host memory, and before any wait for it ends. It may run at
    /// once or on any thread, and must neither block nor use this handle.
    pub fn notify(&self, callback: impl FnOnce() + Send + 'static) {
        match &self.0 {
            State::Done | State::Launched(_) => callback(),
            State::Queued(_, outcome) => outcome.notify(Box::new(callback)),
            State::Message(pending, _) => pending.receipt.notify(Box::new(callback)),
            State::Fenced(work, _) | State::Barrier(work, _) => work.notify(callback),
        }
    }

    /// Whether the call has ended, well or badly.
    pub fn is_done(&self) -> bool {
        match &self.0 {
            State::Done => true,
            State::Queued(_, outcome) => outcome.get(Duration::ZERO).is_some(),
            State::Message(pending, _) => pending.is_done(),
            State::Launched(launched) => launched.is_done(),
            State::Fenced(work, fence) => work.is_done() && (work.wait(None).is_err() || fence.is_done()),
            State::Barrier(work, earlier) => work.is_done() && earlier.is_done(),
        }
    }

    /// Waits until the results can be used. On the device that is at once, since later launches queue behind
    /// the call; with a `timeout`, it waits there too until the call has run. Running out of time fails the group.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let (started, outcome) = match &self.0 {
            State::Done => return Ok(()),
            State::Queued(started, outcome) => (started, outcome),
            State::Message(pending, on_wait) => {
                if let Some(action) = on_wait.as_ref().filter(|_| !pending.is_done()) {
                    action(pending);
                }
                return pending.wait(timeout);
            }
            State::Launched(launched) => return launched.wait(timeout),
            State::Fenced(work, fence) => return work.wait(timeout).and_then(|()| fence.wait(timeout)),
            State::Barrier(work, earlier) => return work.wait(timeout).and_then(|()| earlier.wait(timeout)),
        };
        let (start, mut waiter) = (Instant::now(), Waiter::new(started));
        // Without a timeout here, the call's own applies.
        loop {
            if let Some(result) = outcome.get(TICK.min(timeout.unwrap_or(TICK))) {
                return result;
            }
            let fault = match timeout.filter(|&timeout| start.elapsed() >= timeout) {
                Some(timeout) => Err(started.fail(timeouts::timeout(started, timeout, &[], None))),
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
        if let State::Message(pending, _) = &self.0 { pending.peer() } else { None }
    }
}
