//! Times a launch on the device: when the device came to it, and when it finished.
//!
//! A collective ends at about the same time on every device, so the time between those two is what this rank's device
//! spent on it or waiting for the others. The work inside a fused graph cannot be told from its collectives.

use std::sync::{Arc, OnceLock};

use crate::device::executor::{Executor, Moment};
use crate::error::Result;
use crate::policy::sampling::Sample;
use crate::state::clock::now_us;
use crate::state::started::Started;
use crate::state::world::WorldCore;

/// Dropping it, as a call does that takes another route, times nothing.
pub(crate) struct Timing {
    sample: Sample,
    shown_as: Option<&'static str>,
    called_us: u64,
    ready_us: Arc<OnceLock<u64>>,
}

impl Timing {
    /// Begins to time the call that is about to ask for the device, if it is one of those that are timed. One that a
    /// profiler shows always is.
    pub fn begin(
        world: &WorldCore,
        digest: u128,
        shown_as: Option<&'static str>,
        executor: &impl Executor,
    ) -> Result<Option<Self>> {
        let called_us = now_us();
        let sample = world.device.sampler.lock().handle_call(digest as u64, shown_as.is_some(), called_us);
        let Some(sample) = sample.filter(|_| world.device.failure().is_none()) else { return Ok(None) };
        let ready_us = Arc::new(OnceLock::new());
        let noted = ready_us.clone();
        executor.notify(Moment::BeforeLaunch, shown_as, Box::new(move || _ = noted.set(now_us())))?;
        Ok(Some(Self { sample, shown_as, called_us, ready_us }))
    }

    /// Call it once the call is launched.
    pub fn end(self, started: &Started, executor: &impl Executor) -> Result<()> {
        let (world, mark, shown_as) = (Arc::downgrade(&started.world), started.mark, self.shown_as);
        let finished = move || {
            let (finished_us, Some(world)) = (now_us(), world.upgrade()) else { return };
            let ready_us = self.ready_us.get().copied().unwrap_or(self.called_us);
            world.recorder.time(mark, [self.called_us, ready_us, finished_us], self.sample.weight);
            world.device.sampler.lock().handle_wait(self.sample, finished_us.saturating_sub(ready_us));
        };
        executor.notify(Moment::AfterLaunch, shown_as, Box::new(finished))
    }
}
