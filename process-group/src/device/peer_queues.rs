//! The threads that wait inside the core for transfers: a few for each peer and direction.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tpu_dist_collectives::WorldRank;

use crate::backoff::pause;
use crate::error::{Error, Result};
use crate::runtime::monitor::STUCK_EXIT_CODE;
use crate::settings::stuck_exit;

/// How many transfers from one rank to another run at once. A receive holds a scarce resource of a TPU until its
/// send has run. Both ends have the same number, so the send of every receive that is under way finds a thread.
const WIDTH: usize = 4;
/// A thread with nothing to do for so long ends.
const IDLE: Duration = Duration::from_secs(30);

/// The process's transfers that are inside the core, whichever world they are of.
static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
static IS_OVER: AtomicBool = AtomicBool::new(false);

/// It gets an error if it cannot run, and must then leave the core alone.
type Task = Box<dyn FnOnce(Result<()>) + Send>;

#[derive(Default)]
struct State {
    tasks: VecDeque<Task>,
    threads: usize,
    idle: usize,
}

#[derive(Default)]
struct PeerQueue {
    state: Mutex<State>,
    has_work: Condvar,
}

impl PeerQueue {
    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            state.idle += 1;
            self.has_work.wait_while_for(&mut state, |state| state.tasks.is_empty(), IDLE);
            state.idle -= 1;
            let Some(task) = state.tasks.pop_front() else { break };
            UNDER_WAY.fetch_add(1, Ordering::SeqCst);
            let is_over = IS_OVER.load(Ordering::SeqCst);
            let may_run = if is_over { Err(Error::Backend("the process is ending".into())) } else { Ok(()) };
            MutexGuard::unlocked(&mut state, || task(may_run));
            UNDER_WAY.fetch_sub(1, Ordering::SeqCst);
        }
        state.threads -= 1;
    }
}

#[derive(Default)]
pub(crate) struct PeerQueues(Mutex<HashMap<WorldRank, Arc<PeerQueue>>>);

impl PeerQueues {
    pub fn run(&self, peer: WorldRank, task: Task) {
        let queue = self.0.lock().entry(peer).or_default().clone();
        let mut state = queue.state.lock();
        if state.idle <= state.tasks.len() && state.threads < WIDTH {
            let own = queue.clone();
            match std::thread::Builder::new().name("tpu-dist-transfer".into()).spawn(move || own.work()) {
                Ok(_) => state.threads += 1,
                Err(error) if state.threads == 0 => {
                    drop(state);
                    return task(Err(Error::Backend(format!("cannot start a thread: {error}"))));
                }
                Err(_) => {}
            }
        }
        state.tasks.push_back(task);
        queue.has_work.notify_one();
    }
}

type LastTask = Box<dyn FnOnce() + Send>;

static AT_END: Mutex<BTreeMap<u64, LastTask>> = Mutex::new(BTreeMap::new());

/// A transfer that [`end_transfers`] makes, unless it is cancelled.
pub(crate) struct AtEnd(u64);

impl AtEnd {
    pub fn new(task: LastTask) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let id = IDS.fetch_add(1, Ordering::Relaxed);
        AT_END.lock().insert(id, task);
        Self(id)
    }

    pub fn count() -> usize {
        AT_END.lock().len()
    }

    /// Says whether it was in time.
    pub fn cancel(&self) -> bool {
        let task = AT_END.lock().remove(&self.0);
        task.is_some()
    }
}

/// Starts the tasks that are left for the end, and says whether any transfer is under way.
fn is_busy() -> bool {
    // Read first: a task that is under way may yet leave one.
    let was_busy = UNDER_WAY.load(Ordering::SeqCst) > 0;
    let tasks = std::mem::take(&mut *AT_END.lock());
    let is_busy = was_busy || !tasks.is_empty();
    for task in tasks.into_values() {
        UNDER_WAY.fetch_add(1, Ordering::SeqCst);
        let counted = move || {
            task();
            UNDER_WAY.fetch_sub(1, Ordering::SeqCst);
        };
        // If it cannot start, it counts as stuck, which it is.
        let _ = std::thread::Builder::new().name("tpu-dist-transfer".into()).spawn(counted);
    }
    is_busy
}

/// For a process that is about to shut its core down: starts no more transfers, and waits for those under way.
///
/// A transfer whose peer has gone never ends on a TPU, and neither would the shutdown. So after `TPU_DIST_STUCK_EXIT`
/// this ends the process.
pub fn end_transfers() {
    IS_OVER.store(true, Ordering::SeqCst);
    let (start, limit) = (Instant::now(), stuck_exit().ok().flatten());
    while is_busy() {
        match limit {
            Some(limit) if start.elapsed() < limit => pause(start),
            Some(_) => {
                let text = "tpu_dist: the device is stuck in a transfer whose other end has gone or stalled, so this \
                            rank exits without shutting the TPU runtime down.\n";
                let _ = std::io::stderr().write_all(text.as_bytes());
                // SAFETY: it ends the process, and runs none of its code.
                unsafe { libc::_exit(STUCK_EXIT_CODE) }
            }
            None => return,
        }
    }
}
