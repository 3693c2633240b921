//! Who runs, with which ranks, and when: two state machines with no sockets and no clock.
//!
//! Every host runs a [`Member`], and one also runs the [`Coordinator`]. Each member talks only to the
//! coordinator, in messages of bounded size, so a meeting costs the same per host however many come.
//!
//! Two attempts never overlap. A member runs workers only while one of its pings from the last
//! `keep_alive_timeout` has been answered. The coordinator starts an attempt only when every host of the one before
//! has said that its workers are gone, or has been silent for its `keep_alive_timeout` and its grace period.

mod coordinator;
mod member;
mod message;
mod roster;
#[cfg(test)]
mod simulation;

pub use coordinator::{Coordinator, Output, Rules};
pub use member::{Action, Limits, Member, Stop};
pub use message::{
    Assignment, Blame, Contact, Excerpt, Failure, Hello, Ledger, Order, Position, Report, Verdict,
};

/// Time since some fixed moment on this host. Hosts never compare theirs.
pub type Time = std::time::Duration;

/// Identifies a connection to the coordinator. Later ones have larger numbers.
pub type Conn = u64;

/// The most hosts in a job.
pub const MAX_HOSTS: u32 = 65_536;

/// How often a driver calls `handle_tick`.
pub const TICK: Time = Time::from_millis(100);
