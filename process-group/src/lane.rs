//! Runs a group's host calls one at a time, in order: on the caller's thread if it would only wait, and
//! otherwise on a thread of the group, which never needs the caller's attention.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread::{self, ThreadId};

use parking_lot::{Condvar, Mutex};
use tpu_dist_fabric::{Channel, Session, TICK};

use crate::call::Checked;
use crate::flight::Route;
use crate::group::{GroupCore, Started};
use crate::splits::{self, Splits};
use crate::stats::Counter;
use crate::wait::{Waiter, Watcher};
use crate::work::Outcome;
use crate::{Error, Memory, Result, Work, host};

/// A job gets the channel, unless the group was destroyed first.
type Job = Box<dyn FnOnce(Option<&mut Channel>) + Send>;

struct State {
    /// Away while a job runs, and gone once the lane is joined.
    channel: Option<Channel>,
    busy: bool,
    /// The caller that is running its own job.
    claimant: Option<ThreadId>,
    queue: VecDeque<Job>,
    has_worker: bool,
}

pub(crate) struct Lane {
    state: Mutex<State>,
    changed: Condvar,
    closing: AtomicBool,
}

/// Runs `body` as one call on the fabric, with all the checks and deadlines.
pub(crate) fn on_fabric<T>(
    started: &Started,
    (digest, describe): (u128, &dyn Fn() -> String),
    channel: Option<&mut Channel>,
    waiter: Option<&mut Waiter>,
    body: impl FnOnce(&mut Session) -> std::result::Result<T, tpu_dist_fabric::Error>,
) -> Result<T> {
    started.group.check()?;
    let channel =
        channel.ok_or_else(|| Error::Backend(format!("{} was destroyed", started.group.identity)))?;
    let mut watcher = Watcher::new(started, waiter);
    let call = tpu_dist_fabric::Call { digest, describe, watch: &mut |stall| watcher.watch(stall) };
    let outcome = channel.begin(call).and_then(|mut session| body(&mut session));
    outcome.map_err(|error| watcher.conclude(error))
}

fn collective<T>(
    started: &Started,
    checked: &Checked,
    channel: Option<&mut Channel>,
    waiter: Option<&mut Waiter>,
    body: impl FnOnce(&mut Session) -> std::result::Result<T, tpu_dist_fabric::Error>,
) -> Result<T> {
    // The number is part of it, so that a member that took an earlier call to the device cannot pair with it.
    let digest = checked.digest ^ u128::from(started.number) << 1;
    let describe = || format!("{:.900}  {}", checked.to_string(), checked.call.site);
    on_fabric(started, (digest, &describe), channel, waiter, body)
}

impl Lane {
    pub fn new(channel: Channel) -> Self {
        let state = State {
            channel: Some(channel),
            busy: false,
            claimant: None,
            queue: VecDeque::new(),
            has_worker: false,
        };
        Self { state: Mutex::new(state), changed: Condvar::new(), closing: AtomicBool::new(false) }
    }

    /// Takes the channel if no job is running or waiting.
    fn claim(&self) -> Option<Channel> {
        let mut state = self.state.lock();
        let channel = if state.queue.is_empty() { state.channel.take() } else { None };
        if channel.is_some() {
            (state.busy, state.claimant) = (true, Some(thread::current().id()));
        }
        channel
    }

    fn release(&self, channel: Option<Channel>) {
        let mut state = self.state.lock();
        state.channel = channel.filter(|_| !(self.is_closing() && state.queue.is_empty()));
        (state.busy, state.claimant) = (false, None);
        if !state.queue.is_empty() || self.is_closing() {
            self.changed.notify_all();
        }
    }

    fn enqueue(group: &Arc<GroupCore>, job: Job) -> Result<()> {
        let mut state = group.lane.state.lock();
        if !state.has_worker {
            let shared = group.clone();
            let spawned =
                thread::Builder::new().name("tpu-dist-group".into()).spawn(move || shared.lane.work());
            if let Err(error) = spawned {
                drop(state);
                return Err(group.fail(Error::Backend(format!("cannot start a thread: {error}"))));
            }
            state.has_worker = true;
        }
        state.queue.push_back(job);
        group.lane.changed.notify_all();
        Ok(())
    }

    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            self.changed
                .wait_while(&mut state, |state| state.busy || state.queue.is_empty() && !self.is_closing());
            let Some(job) = state.queue.pop_front() else { break };
            let mut channel = state.channel.take();
            state.busy = true;
            drop(state);
            job(channel.as_mut());
            self.release(channel);
            state = self.state.lock();
        }
        state.has_worker = false;
    }

    /// Runs a call, or queues it. `turn` is given up as soon as the call has its place.
    pub fn submit(
        started: Started,
        checked: Arc<Checked>,
        memory: Memory,
        wait: bool,
        turn: impl Sized,
    ) -> Result<Work> {
        Counter::HostCalls.add(1);
        let group = started.group.clone();
        let run = move |started: &Started, channel: Option<&mut Channel>, waiter: Option<&mut Waiter>| {
            let seat = (started.group.me.index(), started.group.size());
            collective(started, &checked, channel, waiter, |session| {
                host::run(session, &checked, seat, &memory)
            })?;
            started.group.world.recorder.end(started.mark, Route::Host);
            Ok(())
        };
        if let Some(mut channel) = wait.then(|| group.lane.claim()).flatten() {
            drop(turn);
            let outcome = run(&started, Some(&mut channel), Some(&mut Waiter::new(&started)));
            group.lane.release(Some(channel));
            return outcome.map(|()| Work::done());
        }
        let outcome = Arc::new(Outcome::new());
        let work = Work::queued(started.clone(), outcome.clone());
        Self::enqueue(&group, Box::new(move |channel| outcome.set(run(&started, channel, None))))?;
        Ok(work)
    }

    /// Swaps the sizes of a ragged call, ahead of its launch on the device.
    pub fn exchange_splits(started: &Started, checked: &Arc<Checked>) -> Result<Splits> {
        let (group, mut waiter) = (&started.group, Waiter::new(started));
        let (own, checked, size) = (started.clone(), checked.clone(), group.size());
        let run = move |channel: Option<&mut Channel>, waiter: Option<&mut Waiter>| {
            collective(&own, &checked, channel, waiter, |session| splits::exchange(session, &checked, size))
        };
        if let Some(mut channel) = group.lane.claim() {
            let splits = run(Some(&mut channel), Some(&mut waiter));
            group.lane.release(Some(channel));
            return splits;
        }
        let (sender, receiver) = mpsc::channel();
        Self::enqueue(group, Box::new(move |channel| _ = sender.send(run(channel, None))))?;
        // The job has the deadline.
        loop {
            match receiver.recv_timeout(TICK) {
                Ok(splits) => return splits,
                Err(_) => waiter.tick().map_err(|error| group.fail(error))?,
            }
        }
    }

    pub fn is_closing(&self) -> bool {
        self.closing.load(Ordering::Relaxed)
    }

    /// From now on, a job that stalls fails.
    pub fn close(&self) {
        let _state = self.state.lock();
        self.closing.store(true, Ordering::Relaxed);
        self.changed.notify_all();
    }

    /// After `close`: waits for the jobs, each of which either moves or fails, and frees the channel.
    pub fn join(&self) {
        let mut state = self.state.lock();
        // A signal handler runs inside its thread's job, which cannot end before the handler does.
        if state.claimant == Some(thread::current().id()) {
            return;
        }
        self.changed.wait_while(&mut state, |state| state.busy || !state.queue.is_empty());
        state.channel = None;
    }
}
