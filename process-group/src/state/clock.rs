//! The clock of flight records.

use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

/// Since the Unix epoch. The system's clock is read once, so that setting it disturbs no measurement.
pub(crate) fn now_us() -> u64 {
    static START: LazyLock<(u64, Instant)> = LazyLock::new(|| {
        (SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_micros() as u64), Instant::now())
    });
    START.0 + START.1.elapsed().as_micros() as u64
}
