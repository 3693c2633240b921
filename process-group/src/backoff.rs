//! The pace of a wait that polls.

use std::time::{Duration, Instant};

use tpu_dist_fabric::TICK;

/// Sleeps between two polls, for longer as the wait goes on.
pub(crate) fn pause(start: Instant) {
    std::thread::sleep((start.elapsed() / 8).min(TICK));
}

/// How long to wait for a rank's answer, when it has been asked again and again since `start`. A slow one needs longer.
pub(crate) fn answer_time(start: Instant) -> Duration {
    (start.elapsed() / 3).max(Duration::from_millis(100))
}
