//! `should_stop`: a notice to one rank becomes one answer on all.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tpu_dist_collectives::{WorldRank, name_ranks};
use tpu_dist_fabric::TICK;
use tpu_dist_supervision::FromRank;

use crate::backoff::pause;
use crate::call::digest;
use crate::diagnostics::survey::{Question, ask};
use crate::error::{Error, Failure, Result};
use crate::policy::stop::{Standing, decide};
use crate::runtime::monitor;
use crate::runtime::world::World;
use crate::state::idle::Idle;
use crate::state::supervisor;
use crate::state::world::{News, WorldCore};

/// How long the ranks have to answer, and how long one rank may ask for all before another takes over.
const ASK_WAIT: Duration = Duration::from_secs(1);
/// The longest that a call waits for the device. Another rank may need something else of this one before it launches.
const LEAD_WAIT: Duration = Duration::from_secs(60);

static HAS_NOTICE: AtomicBool = AtomicBool::new(false);

/// Notes that this process is about to be preempted. A signal handler may call it.
pub fn take_notice() {
    HAS_NOTICE.store(true, Ordering::Relaxed);
}

/// Whether this process has had a notice, or has been told to stop.
pub fn has_notice() -> bool {
    HAS_NOTICE.load(Ordering::Relaxed)
}

/// [`World::should_stop`] for a process that is a job by itself.
pub fn should_stop_alone() -> bool {
    answered(has_notice())
}

fn answered(stops: bool) -> bool {
    static IS_TOLD: AtomicBool = AtomicBool::new(false);
    let step = supervisor::note_step();
    if stops && !IS_TOLD.swap(true, Ordering::Relaxed) {
        // For a later world.
        take_notice();
        supervisor::send(&FromRank::Stopping { step });
    }
    stops
}

/// Tries once to settle the call at which all stop, and gives the ranks that kept it from that.
fn settle(world: &WorldCore) -> Vec<WorldRank> {
    let (all, topic) = (world.ranks(), digest("the call to stop at"));
    // A preemption often reaches every rank at once.
    if !world.control().elect(topic, &all, ASK_WAIT, ASK_WAIT) {
        return Vec::new();
    }
    let (answers, _) = ask::<Standing>(world, &all, &Question::Stop, ASK_WAIT);
    let mut has_answered = vec![false; all.len()];
    answers.iter().flat_map(|(ranks, _)| ranks).for_each(|rank| has_answered[rank.index()] = true);
    let is_missing = |rank: &WorldRank| !has_answered[rank.index()] && !world.health.lock().has_gone(*rank);
    let missing: Vec<_> = all.iter().copied().filter(is_missing).collect();
    if missing.is_empty() {
        let call = decide(answers.into_iter().map(|(_, standing)| standing));
        world.control().announce_once(topic, &all, News::StopAt(call).encode());
        world.stopping.stop.lock().handle_decision(call);
    }
    missing
}

/// Settles it as soon as this rank has a notice or is held, so that the ranks stop at their very next call.
fn keep_watch(world: &WorldCore) {
    while !world.closed.load(Ordering::Relaxed) && !world.stopping.stop.lock().is_decided() {
        if has_notice() {
            world.stopping.stop.lock().hold();
        }
        if world.stopping.stop.lock().is_held() {
            let missing = settle(world);
            if !missing.is_empty() {
                *world.stopping.silent.lock() = missing;
            }
        }
        std::thread::park_timeout(2 * TICK);
    }
}

/// Waits while this host is far ahead of its device, as one is that reads no result.
fn bound_lead(world: &Arc<WorldCore>) -> Result<()> {
    // A region's launches are not made until it ends.
    if world.device.regions.load(Ordering::Relaxed) > 0 {
        return Ok(());
    }
    world.stopping.lead.lock().handle_step(world.launches());
    let is_too_long = || {
        let running = world.device.launches.running();
        world.stopping.lead.lock().is_too_long(running, Instant::now())
    };
    if !is_too_long() {
        return Ok(());
    }
    let (start, _idle) = (Instant::now(), Idle::begin());
    // The launches have their own deadlines, and the next call raises their errors.
    while start.elapsed() < LEAD_WAIT && world.check_device().is_ok() && !world.stopping.stop.lock().is_held()
    {
        monitor::poll(world);
        if !is_too_long() {
            break;
        }
        if world.settings.frontend.interrupted() {
            return Err(Error::Interrupted);
        }
        pause(start);
    }
    Ok(())
}

impl World {
    /// Every rank calls this once a step. After [`take_notice`] on any of them, it turns true on all at the same call.
    ///
    /// Until then it sends nothing, and waits only if this host is far ahead of its device. `lost` is how many ranks the job has gone on without.
    pub fn should_stop(&self, lost: u32) -> std::result::Result<bool, Failure> {
        let (world, watcher) = (&self.0, self.stop_watcher()?);
        bound_lead(world)?;
        let start = Instant::now();
        loop {
            let mut stop = world.stopping.stop.lock();
            if has_notice() {
                stop.hold();
            }
            if let Some(stops) = stop.handle_call(lost) {
                drop(stop);
                return Ok(answered(stops));
            }
            drop(stop);
            if world.settings.frontend.interrupted() {
                return Err(Error::Interrupted.into());
            }
            if start.elapsed() > world.settings.timeout || world.closed.load(Ordering::Relaxed) {
                let missing = world.stopping.silent.lock().clone();
                let who =
                    if missing.is_empty() { "a rank".into() } else { name_ranks(missing.iter().copied()) };
                let text = format!(
                    "should_stop timed out after {:?}: {who} does not answer",
                    world.settings.timeout
                );
                return Err(Failure::new(Error::Timeout(text), missing));
            }
            if start.elapsed() < TICK / 10 {
                watcher.unpark();
            }
            pause(start);
        }
    }

    fn stop_watcher(&self) -> Result<std::thread::Thread> {
        if !self.0.owner.is_current() {
            return Err(Error::Invalid(
                "should_stop: a forked child cannot use its parent's process group".into(),
            ));
        }
        let mut watcher = self.0.stopping.watcher.lock();
        if let Some(thread) = &*watcher {
            return Ok(thread.clone());
        }
        let world = Arc::clone(&self.0);
        let spawned =
            std::thread::Builder::new().name("tpu-dist-stop".into()).spawn(move || keep_watch(&world));
        let spawned = spawned.map_err(|error| Error::Backend(format!("cannot start a thread: {error}")))?;
        Ok(watcher.insert(spawned.thread().clone()).clone())
    }
}
