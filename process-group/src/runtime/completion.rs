//! Waits for work on the device.

use std::time::{Duration, Instant};

use crate::backoff::pause;
use crate::error::{Error, Result};
use crate::runtime::monitor;
use crate::runtime::wait::AFTER_EXIT;
use crate::state::idle::Idle;
use crate::state::launches::Event;
use crate::state::started::Started;

/// How long a barrier waits for a launch of another group that some rank has yet to make.
const UNCONFIRMED_GRACE: Duration = Duration::from_secs(1);

/// A collective on the device.
pub(crate) struct Launched {
    pub started: Started,
    pub launch: u64,
    pub event: Event,
    /// Whether a wait with no timeout also lasts until it has run.
    pub blocks: bool,
}

impl Launched {
    /// Fails if the launch is known not to give its results.
    fn check(&self) -> Result<()> {
        if self.started.world.control().confirmed() <= self.launch {
            return self.started.group.check();
        }
        self.check_device()
    }

    fn check_device(&self) -> Result<()> {
        let world = &self.started.world;
        world.check_device().or_else(|failure| {
            monitor::poll(world);
            if world.device.launches.deadlines().has_succeeded(self.launch) { Ok(()) } else { Err(failure) }
        })
    }

    fn has_finished(&self) -> Result<bool> {
        (self.event)().map_err(|error| {
            // An earlier launch may have failed first.
            monitor::poll(&self.started.world);
            monitor::fail_launch(&self.started, self.launch, error)
        })
    }

    pub fn is_done(&self) -> bool {
        self.check().is_err() || self.has_finished().unwrap_or(true)
    }

    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let (started, world) = (&self.started, &self.started.world);
        let Some(timeout) = timeout.or(self.blocks.then_some(started.timeout)) else { return self.check() };
        let start = Instant::now();
        world.await_launch(started, self.launch, timeout, false, || {
            if world.poll_confirmed(started, self.launch + 1)?.is_none() {
                return Ok(None);
            }
            let finished = self.has_finished()?;
            if !finished {
                pause(start);
            }
            Ok(finished.then_some(()))
        })?;
        monitor::poll(world);
        self.check_device()
    }
}

/// All that a rank had given its device when it called a barrier on the host.
#[derive(Clone)]
pub(crate) struct Fence {
    started: Started,
    event: Event,
    launches: u64,
    made: Instant,
}

impl Fence {
    pub fn new(started: &Started, event: Event) -> Self {
        let launches = started.world.control().launches();
        Self { started: started.clone(), event, launches, made: Instant::now() }
    }

    /// A launch that is still unconfirmed is another group's, whose members may make it only after the barrier.
    fn is_passed(&self, since: Instant) -> bool {
        let world = &self.started.world;
        let confirmed = world.control().confirmed();
        // Whoever reads the result of a failed computation gets its error.
        let is_idle = (self.event)().unwrap_or(true);
        // The event stands for one stream, and does not say whether a launch has failed.
        monitor::poll(world);
        match world.device.launches.running().filter(|&running| running < self.launches) {
            None => is_idle,
            Some(running) => running >= confirmed && since.elapsed() > UNCONFIRMED_GRACE,
        }
    }

    pub fn is_done(&self) -> bool {
        self.started.world.check_device().is_err() || self.is_passed(self.made)
    }

    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let (started, group, world) = (&self.started, &self.started.group, &self.started.world);
        let (timeout, start) = (timeout.unwrap_or(started.timeout), Instant::now());
        let _idle = Idle::begin();
        while !self.is_passed(start) && world.check_device().is_ok() {
            group.check()?;
            if world.settings.frontend.interrupted() {
                return Err(started.fail(Error::Interrupted));
            }
            if group.queue.is_closing() && start.elapsed() > AFTER_EXIT {
                // Destroying a group must not wait for the device.
                return Ok(());
            }
            if start.elapsed() > timeout {
                return Err(started.fail(Error::Timeout(format!(
                    "{started} timed out (the timeout is {timeout:?}): the device of rank {} has not finished \
                     the work before it",
                    world.rank
                ))));
            }
            pause(start);
        }
        world.require_device(started)
    }
}
