//! Time, as the state machines are told it.

/// Time since some fixed moment on this host. Hosts never compare theirs.
pub type Time = std::time::Duration;

/// How often a driver calls `handle_tick`.
pub const TICK: Time = Time::from_millis(100);
