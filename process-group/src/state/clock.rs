//! The clock of flight records.

use std::time::SystemTime;

/// Since the Unix epoch.
pub(crate) fn now_us() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_micros() as u64)
}
