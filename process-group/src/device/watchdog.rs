//! Keeps the deadlines of launches that nobody waits for, and ends a process whose device is stuck.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tpu_dist_collectives::name_ranks;
use tpu_dist_fabric::TICK;

use crate::group::Started;
use crate::wait::{frozen, lost};
use crate::world::{Notice, WorldCore};
use crate::{Error, Result, diagnose};

/// How long the device has to finish its queue after a fault, before it counts as stuck.
const STUCK_AFTER: Duration = Duration::from_secs(5);
/// The exit code of a rank whose device is stuck: `EX_SOFTWARE`.
const STUCK_EXIT_CODE: i32 = 70;

type Drain = Arc<dyn Fn() + Send + Sync>;

struct Entry {
    launch: u64,
    at: Instant,
    started: Started,
}

/// The launches that the ledger has yet to confirm, oldest first, and always the last one.
#[derive(Default)]
pub(crate) struct Launches(Mutex<VecDeque<Entry>>);

impl Launches {
    /// The call that made `launch`, or the next one after it.
    pub fn find(&self, launch: u64) -> Option<Started> {
        self.0.lock().iter().find(|entry| entry.launch >= launch).map(|entry| entry.started.clone())
    }
}

/// Starts watching the launch that `started` has just made.
pub(crate) fn watch(started: &Started, drain: impl FnOnce() -> Drain) -> Result<Launched> {
    let world = &started.group.world;
    let launch = world.control().launches() - 1;
    let mut entries = world.device.launches.0.lock();
    entries.push_back(Entry { launch, at: Instant::now(), started: started.clone() });
    if entries.len() == 1 {
        drop(entries);
        let (shared, drain) = (world.clone(), drain());
        let spawned =
            std::thread::Builder::new().name("tpu-dist-watch".into()).spawn(move || patrol(&shared, &drain));
        spawned.map_err(|error| {
            world.fail_device(started, Error::Backend(format!("cannot start a thread: {error}")))
        })?;
    }
    Ok(Launched { started: started.clone(), launch, ready: None, blocks: false })
}

/// Whether the device finishes its queue within `wait`.
fn drains(drain: &Drain, wait: Duration) -> bool {
    let (drain, (done, finished)) = (drain.clone(), mpsc::channel());
    let spawned = std::thread::Builder::new().name("tpu-dist-drain".into()).spawn(move || {
        drain();
        done.send(())
    });
    spawned.is_err() || finished.recv_timeout(wait) != Err(mpsc::RecvTimeoutError::Timeout)
}

/// What may have stopped a launch that the ledger has confirmed: a rank that vanished or froze before it ran.
fn suspicion(world: &WorldCore, last: &Started) -> Option<Error> {
    let vanished =
        world.gone.lock().iter().find(|(_, clean)| !**clean).map(|(&rank, _)| lost(last, rank, false));
    vanished.or_else(|| {
        let frozen = frozen(last);
        (!frozen.is_empty()).then(|| {
            Error::Timeout(format!(
                "{last} timed out after {:?}: {} does not answer",
                last.timeout,
                name_ranks(frozen)
            ))
        })
    })
}

fn patrol(world: &WorldCore, drain: &Drain) {
    // The launch after which the device was last seen idle.
    let mut cleared = None;
    let mut closed_at = None;
    loop {
        std::thread::sleep(2 * TICK);
        let confirmed = world.control().confirmed();
        let mut entries = world.device.launches.0.lock();
        while entries.len() > 1 && entries[0].launch < confirmed {
            entries.pop_front();
        }
        let overdue = entries
            .iter()
            .find(|entry| entry.launch >= confirmed && entry.at.elapsed() > entry.started.timeout);
        let overdue = overdue.map(|entry| (entry.started.clone(), entry.launch));
        let Some((last, launch)) = entries.back().map(|entry| (entry.started.clone(), entry.launch)) else {
            return;
        };
        drop(entries);

        let closed = world.closed.load(Ordering::Relaxed);
        let orphaned = || world.gone.lock().values().any(|&clean| clean);
        if let Some((started, launch)) =
            overdue.filter(|_| !closed && world.check_device().is_ok() && !orphaned())
        {
            world.fail_device(&started, diagnose::timeout(&started, started.timeout, &[], Some(launch)));
        }
        // A rank that leaves with launches unconfirmed would wait for them in the core's shutdown, unwatched.
        let abandoned = (closed && launch >= confirmed)
            .then(|| Error::Timeout(format!("{last} never finished, and its group is destroyed")));
        let waited = closed_at.is_some_and(|at: Instant| at.elapsed() > last.timeout);
        let fault = world
            .check_device()
            .err()
            .or_else(|| suspicion(world, &last))
            .or(abandoned.clone().filter(|_| waited));
        if let Some(fault) = fault.filter(|_| cleared != Some(launch)) {
            if !drains(drain, STUCK_AFTER) {
                world.publish(Notice::Device(vec![last.group.identity.key], fault.clone()));
                exit_stuck(world, &fault);
            }
            cleared = Some(launch);
        }
        if closed
            && (abandoned.is_none()
                || cleared == Some(launch)
                || closed_at.is_none() && drains(drain, STUCK_AFTER))
        {
            // The entries hold the world alive.
            return world.device.launches.0.lock().clear();
        }
        closed_at = closed_at.or(closed.then(Instant::now));
    }
}

/// No exception can reach a thread inside the device's runtime, and the runtime's own shutdown would hang too.
fn exit_stuck(world: &WorldCore, fault: &Error) -> ! {
    let kind = match fault {
        Error::Mismatch(_) => "CollectiveMismatchError",
        Error::Timeout(_) => "CollectiveTimeoutError",
        Error::PeerLost(_) => "PeerLostError",
        _ => "DistBackendError",
    };
    let text = format!(
        "tpu_dist: {kind}: {fault}\nThe device of rank {} is stuck in a collective, so this rank exits.\n",
        world.rank
    );
    let _ = std::io::stderr().write_all(text.as_bytes());
    // SAFETY: it ends the process, and runs none of its code.
    unsafe { libc::_exit(STUCK_EXIT_CODE) }
}

/// A collective on the device.
pub(crate) struct Launched {
    started: Started,
    launch: u64,
    ready: Option<Box<dyn Fn() -> Result<bool> + Send + Sync>>,
    /// Whether a wait with no timeout also lasts until it has run.
    blocks: bool,
}

impl Launched {
    pub fn until_ready(self, ready: Box<dyn Fn() -> Result<bool> + Send + Sync>, blocks: bool) -> Self {
        Self { ready: Some(ready), blocks, ..self }
    }

    fn is_ready(&self) -> Result<bool> {
        self.ready.as_ref().map_or(Ok(true), |ready| ready())
    }

    pub fn is_done(&self) -> bool {
        self.started.group.check().is_err() || self.is_ready().unwrap_or(true)
    }

    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let (started, world) = (&self.started, &self.started.group.world);
        let Some(timeout) = timeout.or(self.blocks.then_some(started.timeout)) else {
            return if world.control().confirmed() > self.launch { Ok(()) } else { started.group.check() };
        };
        let start = Instant::now();
        world.await_launch(started, self.launch, timeout, false, || {
            if world.poll_confirmed(started, self.launch + 1)?.is_none() {
                return Ok(None);
            }
            let ready = self
                .is_ready()
                .map_err(|error| world.fail_device(started, suspicion(world, started).unwrap_or(error)))?;
            if !ready {
                std::thread::sleep((start.elapsed() / 8).min(TICK));
            }
            Ok(ready.then_some(()))
        })
    }
}
