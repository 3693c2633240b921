//! Times a launch on the device: when the device came to it, and when it finished.
//!
//! A collective ends at about the same time on every device, so the time between those two is what this rank's device
//! spent on it or waiting for the others. The work inside a fused graph cannot be told from its collectives.

use std::sync::{Arc, OnceLock};

use crate::device::executor::{Executor, Moment};
use crate::error::Result;
use crate::policy::sampling::Choice;
use crate::state::clock::now_us;
use crate::state::started::Started;
use crate::state::world::WorldCore;

/// Dropping it, as a call does that takes another route, counts nothing.
pub(crate) struct Timing {
    choice: Choice,
    shown_as: Option<&'static str>,
    called_us: u64,
    /// If the launch is timed.
    ready_us: Option<Arc<OnceLock<u64>>>,
}

impl Timing {
    /// For the call that is about to ask for the device. One that a profiler shows is always timed.
    pub fn begin(
        world: &WorldCore,
        digest: u128,
        shown_as: Option<&'static str>,
        executor: &impl Executor,
    ) -> Result<Self> {
        let called_us = now_us();
        let choice = world.device.sampler.lock().handle_call(digest as u64, shown_as.is_some(), called_us);
        let is_timed = matches!(choice, Choice::Time(_)) && world.device.failure().is_none();
        let ready_us = is_timed.then(Arc::<OnceLock<u64>>::default);
        if let Some(noted) = ready_us.clone() {
            executor.notify(Moment::BeforeLaunch, shown_as, Box::new(move || _ = noted.set(now_us())))?;
        }
        Ok(Self { choice, shown_as, called_us, ready_us })
    }

    /// Call it once the call is launched.
    pub fn end(self, started: &Started, executor: &impl Executor) -> Result<()> {
        let Self { choice, shown_as, called_us, ready_us } = self;
        match (choice, ready_us) {
            (Choice::Time(stratum), Some(ready_us)) => {
                let (world, mark) = (Arc::downgrade(&started.world), started.mark);
                let finished = move || {
                    let (finished_us, Some(world)) = (now_us(), world.upgrade()) else { return };
                    let ready_us = ready_us.get().copied().unwrap_or(called_us);
                    let times = world.recorder.note_timed(mark, [called_us, ready_us, finished_us]);
                    world.device.sampler.lock().handle_timed(stratum, times);
                };
                executor.notify(Moment::AfterLaunch, shown_as, Box::new(finished))?;
            }
            (Choice::Assume(times), _) => started.world.recorder.note_untimed(times, called_us),
            (Choice::Time(_), None) => {}
        }
        Ok(())
    }
}
