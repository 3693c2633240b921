//! Keeps the deadline of every launch until it has finished, and ends a process whose device is stuck.
//!
//! One thread asks the core what has finished, and another keeps the time: an answer may need Python's GIL.

use std::io::Write;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tpu_dist_collectives::name_ranks;
use tpu_dist_fabric::TICK;

use crate::diagnostics::timeouts;
use crate::error::{Error, Failure, Result};
use crate::policy::deadlines::{Alarm, Facts, Launch};
use crate::policy::health::Scope;
use crate::runtime::wait::HEARSAY;
use crate::state::launches::{Event, LaunchedCall};
use crate::state::loss::{frozen, lost};
use crate::state::started::Started;
use crate::state::world::{LAUNCHED, WorldCore};

const PERIOD: Duration = TICK.saturating_mul(2);
/// The exit code of a rank whose device is stuck: `EX_SOFTWARE`.
pub(crate) const STUCK_EXIT_CODE: i32 = 70;

/// Starts watching the launch that `started` has just made, and gives its number.
pub(crate) fn watch(started: &Started, event: Event) -> Result<u64> {
    let world = &started.world;
    let number = world.launches() - 1;
    LAUNCHED.fetch_add(1, Ordering::Relaxed);
    let call = LaunchedCall {
        group: started.group.clone(),
        number: started.number,
        name: started.name,
        extension: started.extension,
    };
    let launch = Launch { number, at: Instant::now(), timeout: started.timeout, call };
    if world.device.launches.deadlines().handle_launch(launch, event) {
        for (name, body) in
            [("tpu-dist-watch", keep_time as fn(&Arc<WorldCore>)), ("tpu-dist-events", follow)]
        {
            let shared = world.clone();
            std::thread::Builder::new().name(name.into()).spawn(move || body(&shared)).map_err(|error| {
                world.fail_device(started, Error::Backend(format!("cannot start a thread: {error}")))
            })?;
        }
    }
    Ok(number)
}

/// Notes what has finished, and fails the device route if a launch has failed.
pub(crate) fn poll(world: &Arc<WorldCore>) {
    while let Some((launch, error)) = world.device.launches.poll() {
        fail_launch(&Started::of_launch(world, &launch), launch.number, error);
    }
}

/// What is behind an error of the core. That may be a mismatch or a lost rank, of which the control plane is
/// about to tell.
pub(crate) fn first_cause(started: &Started, error: Error) -> Failure {
    let (world, start) = (&started.world, Instant::now());
    if error == Error::Interrupted {
        return error.into();
    }
    while start.elapsed() < HEARSAY && world.check_device().is_ok() && suspicion(started).is_none() {
        std::thread::sleep(TICK / 5);
    }
    suspicion(started).unwrap_or(error.into())
}

/// Fails the device route for a launch that the core says has failed, and gives the first cause.
pub(crate) fn fail_launch(started: &Started, launch: u64, error: Error) -> Error {
    let (world, cause) = (&started.world, first_cause(started, error));
    let is_news = world.check_device().is_ok();
    let error = world.fail_device(started, cause);
    world.device.launches.deadlines().handle_failed(launch, Instant::now());
    if is_news {
        // The program may make no further call that could raise this.
        let _ = writeln!(std::io::stderr(), "tpu_dist: {error}");
    }
    error
}

/// What may have stopped a launch that the ledger has confirmed: a rank that vanished or froze before it ran.
fn suspicion(started: &Started) -> Option<Failure> {
    let world = &started.world;
    if let Some(departure) = world.vanished(|_| true) {
        return Some(lost(world, started, departure));
    }
    let frozen = frozen(world, started.timeout);
    (!frozen.is_empty()).then(|| {
        let ranks = name_ranks(frozen.iter().copied());
        let text = format!("{started} timed out after {:?}: {ranks} does not answer", started.timeout);
        Failure::new(Error::Timeout(text), frozen)
    })
}

fn is_closed(world: &WorldCore) -> bool {
    world.closed.load(Ordering::Relaxed)
}

/// Sleeps, and says whether there can still be anything to watch. The device's queue outlives the world.
fn next_round(world: &WorldCore) -> bool {
    std::thread::sleep(PERIOD);
    !is_closed(world) || world.device.launches.running().is_some()
}

fn follow(world: &Arc<WorldCore>) {
    while next_round(world) {
        poll(world);
    }
}

fn timed_out(world: &WorldCore, started: &Started, launch: u64) -> Failure {
    if is_closed(world) {
        Error::Timeout(format!("{started} never finished, and its group is destroyed")).into()
    } else {
        timeouts::timeout(started, started.timeout, &[], Some(launch))
    }
}

fn keep_time(world: &Arc<WorldCore>) {
    while next_round(world) {
        let facts = Facts {
            confirmed: world.control().confirmed(),
            // Once the root has left nothing more is confirmed.
            can_confirm: !is_closed(world) && world.departure(|gone| gone.clean).is_none(),
            route_failed: world.device.failure().is_some(),
            rank_vanished: world.vanished(|_| true).is_some(),
            stuck_after: world.settings.stuck_exit,
        };
        let due = world.device.launches.deadlines().check(facts, Instant::now());
        let Some((alarm, launch)) = due else { continue };
        let (started, number) = (Started::of_launch(world, &launch), launch.number);
        tracing::debug!(?alarm, launch = number, "{started} has not finished");
        let fault = match (alarm, world.device.failure()) {
            (Alarm::Stuck, Some(failure)) => {
                world.publish(Scope { members: None, ..started.group.scope() }, failure.clone());
                exit_stuck(world, &failure.error, "is stuck in a collective");
            }
            (Alarm::Unconfirmed, _) => Some(timed_out(world, &started, number)),
            (Alarm::Overdue, _) => suspicion(&started).or_else(|| Some(timed_out(world, &started, number))),
            _ => suspicion(&started),
        };
        if let Some(fault) = fault {
            world.fail_device(&started, fault);
        }
    }
    // The launches hold their groups and their results.
    world.device.launches.deadlines().forget_unconfirmed();
}

/// Runs `start`, which waits inside the device's runtime for every rank, and ends the process if one has gone.
pub(crate) fn guard_start(started: &Started, start: impl FnOnce() -> Result<()>) -> Result<()> {
    let world = &started.world;
    let (returned, has_returned) = mpsc::channel::<()>();
    let guard = move || {
        let still_waits = |wait| has_returned.recv_timeout(wait) == Err(mpsc::RecvTimeoutError::Timeout);
        while still_waits(PERIOD) {
            let gone = world.departure(|_| true).map(|departure| lost(world, started, departure).error);
            if let Some(fault) = started.group.check().err().or(gone)
                && world.settings.stuck_exit.is_some_and(still_waits)
            {
                exit_stuck(world, &fault, "cannot start without every rank");
            }
        }
    };
    std::thread::scope(|scope| {
        let _returned = returned;
        let spawned = std::thread::Builder::new().name("tpu-dist-start".into()).spawn_scoped(scope, guard);
        spawned.map_err(|error| Error::Backend(format!("cannot start a thread: {error}")))?;
        start()
    })
}

/// No exception can reach a thread inside the device's runtime, and the runtime's own shutdown would hang too.
fn exit_stuck(world: &WorldCore, fault: &Error, state: &str) -> ! {
    let kind = match fault {
        Error::Mismatch(_) => "CollectiveMismatchError",
        Error::Timeout(_) => "CollectiveTimeoutError",
        Error::PeerLost(_) => "PeerLostError",
        _ => "DistBackendError",
    };
    let text = format!(
        "tpu_dist: {kind}: {fault}\nThe device of rank {} {state}, so this rank exits (TPU_DIST_STUCK_EXIT=off keeps it).\n",
        world.rank
    );
    let _ = std::io::stderr().write_all(text.as_bytes());
    world.writer.wait();
    // SAFETY: it ends the process, and runs none of its code.
    unsafe { libc::_exit(STUCK_EXIT_CODE) }
}
