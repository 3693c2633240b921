//! How long a host's workers have gone without progress, and how long they have trained. It is told the time.

use std::time::Duration;

use crate::plan::HangLimits;
use crate::rendezvous::Stall;

/// The clock is advanced many times a second. A longer step means that tpurun itself was suspended.
const LONGEST_STEP: Duration = Duration::from_secs(1);

pub struct Progress {
    limits: HangLimits,
    /// Since any sign of life.
    idle: Duration,
    /// Since a rank's progress, once there has been a call.
    gap: Option<Duration>,
    trained: Duration,
    is_suspended: bool,
}

impl Progress {
    pub fn new(limits: HangLimits) -> Self {
        Self { limits, idle: Duration::ZERO, gap: None, trained: Duration::ZERO, is_suspended: false }
    }

    /// `step` has passed. `is_suspended` says that every worker is stopped.
    pub fn advance(&mut self, step: Duration, is_suspended: bool) {
        self.is_suspended = is_suspended;
        if !is_suspended {
            let step = step.min(LONGEST_STEP);
            self.idle += step;
            self.gap = self.gap.map(|gap| gap + step);
        }
    }

    /// Something shows that the workers do not hang, though they may not be training.
    pub fn note_life(&mut self) {
        self.idle = Duration::ZERO;
    }

    /// A rank that has begun its calls has made progress.
    pub fn note_training(&mut self) {
        self.note_life();
        let gap = self.gap.replace(Duration::ZERO);
        self.trained += gap.filter(|&gap| gap < self.limits.warning).unwrap_or_default();
    }

    pub fn idle(&self) -> Duration {
        self.idle
    }

    /// From the first call to the last progress, less stalls. `None` before the first call.
    pub fn trained(&self) -> Option<Duration> {
        self.gap.map(|_| self.trained)
    }

    pub fn stall(&self) -> Stall {
        if self.is_suspended {
            Stall::Suspended
        } else if self.limits.timeout.is_some_and(|timeout| self.idle >= timeout) {
            Stall::TimedOut
        } else if self.idle >= self.limits.warning {
            Stall::Stalled
        } else {
            Stall::Moving
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn progress() -> Progress {
        Progress::new(HangLimits { warning: 600 * SECOND, timeout: Some(900 * SECOND) })
    }

    fn wait(progress: &mut Progress, seconds: u32, is_suspended: bool) -> Stall {
        (0..seconds).for_each(|_| progress.advance(SECOND, is_suspended));
        progress.stall()
    }

    #[test]
    fn a_stall_is_counted_from_the_last_sign_of_life() {
        let mut progress = progress();
        assert_eq!(wait(&mut progress, 599, false), Stall::Moving);
        progress.note_life();
        let stalls = [599, 1, 299, 1].map(|seconds| wait(&mut progress, seconds, false));
        assert_eq!(stalls, [Stall::Moving, Stall::Stalled, Stall::Stalled, Stall::TimedOut]);
    }

    #[test]
    fn a_suspension_of_tpurun_or_of_the_workers_is_no_stall() {
        let mut progress = progress();
        progress.advance(86_400 * SECOND, false);
        assert_eq!(wait(&mut progress, 86_400, true), Stall::Suspended);
        assert_eq!(wait(&mut progress, 500, false), Stall::Moving);
    }

    #[test]
    fn training_leaves_out_the_start_stalls_and_the_end() {
        let mut progress = progress();
        assert_eq!(progress.trained(), None);
        for seconds in [100, 5, 700, 7] {
            wait(&mut progress, seconds, false);
            progress.note_training();
        }
        wait(&mut progress, 50, false);
        assert_eq!(progress.trained(), Some(12 * SECOND));
    }
}
