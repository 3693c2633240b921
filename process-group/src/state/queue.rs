//! A communicator's calls on the fabric, which run one at a time and in order. Its thread never needs the caller's
//! attention.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, ThreadId};

use parking_lot::{Condvar, Mutex};
use tpu_dist_fabric::Channel;

/// A job gets the channel, unless the group was destroyed first.
pub(crate) type Job = Box<dyn FnOnce(Option<&mut Channel>) + Send>;

struct State {
    /// Away while a job runs, and gone once the queue is joined.
    channel: Option<Channel>,
    busy: bool,
    /// The caller that is running its own job.
    claimant: Option<ThreadId>,
    jobs: VecDeque<Job>,
    has_worker: bool,
}

pub(crate) struct CallQueue {
    state: Mutex<State>,
    changed: Condvar,
    closing: AtomicBool,
    /// How many jobs the thread has been given, and how many of them it has finished.
    queued: AtomicU64,
    finished: AtomicU64,
}

impl CallQueue {
    pub fn new(channel: Channel) -> Self {
        let state = State {
            channel: Some(channel),
            busy: false,
            claimant: None,
            jobs: VecDeque::new(),
            has_worker: false,
        };
        Self {
            state: Mutex::new(state),
            changed: Condvar::new(),
            closing: AtomicBool::new(false),
            queued: AtomicU64::new(0),
            finished: AtomicU64::new(0),
        }
    }

    pub fn queued(&self) -> u64 {
        self.queued.load(Ordering::Relaxed)
    }

    pub fn finished(&self) -> u64 {
        self.finished.load(Ordering::Acquire)
    }

    /// Whether there are jobs that this thread can wait for. A signal handler cannot, inside its thread's job.
    pub fn is_pending(&self) -> bool {
        self.finished() < self.queued() && self.state.lock().claimant != Some(thread::current().id())
    }

    /// Takes the channel if no job is running or waiting.
    pub fn claim(&self) -> Option<Channel> {
        let mut state = self.state.lock();
        let channel = if state.jobs.is_empty() { state.channel.take() } else { None };
        if channel.is_some() {
            (state.busy, state.claimant) = (true, Some(thread::current().id()));
        }
        channel
    }

    pub fn release(&self, channel: Option<Channel>) {
        let mut state = self.state.lock();
        state.channel = channel.filter(|_| !(self.is_closing() && state.jobs.is_empty()));
        (state.busy, state.claimant) = (false, None);
        if !state.jobs.is_empty() || self.is_closing() {
            self.changed.notify_all();
        }
    }

    /// Gives `job` to the queue's thread, which it starts if need be.
    pub fn push(self: &Arc<Self>, job: Job) -> std::io::Result<()> {
        let mut state = self.state.lock();
        if !state.has_worker {
            let queue = self.clone();
            thread::Builder::new().name("tpu-dist-group".into()).spawn(move || queue.work())?;
            state.has_worker = true;
        }
        state.jobs.push_back(job);
        self.queued.fetch_add(1, Ordering::Relaxed);
        self.changed.notify_all();
        Ok(())
    }

    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            self.changed
                .wait_while(&mut state, |state| state.busy || state.jobs.is_empty() && !self.is_closing());
            let Some(job) = state.jobs.pop_front() else { break };
            let mut channel = state.channel.take();
            state.busy = true;
            drop(state);
            job(channel.as_mut());
            self.finished.fetch_add(1, Ordering::Release);
            self.release(channel);
            state = self.state.lock();
        }
        state.has_worker = false;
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
        self.changed.wait_while(&mut state, |state| state.busy || !state.jobs.is_empty());
        state.channel = None;
    }
}
