//! Who runs, with which ranks, and when: two state machines with no sockets and no clock.
//!
//! Every host runs a [`Member`], and one also runs the [`Coordinator`]. Each member talks only to the
//! coordinator, in messages of bounded size, so a meeting costs the same per host however many come.
//!
//! Two attempts never overlap. A member runs workers only while one of its pings from the last
//! `keep_alive_timeout` has been answered. The coordinator starts an attempt only when every host of the one before
//! has said that its workers are gone, or has been silent for its `keep_alive_timeout` and its grace period.

mod clock;
mod coordinator;
mod member;
mod message;
mod news;
mod outcome;
mod restarts;
mod roster;
mod rules;
#[cfg(test)]
mod simulation;
mod stacks;
mod summary;
mod warning;

pub use clock::{TICK, Time};
pub use coordinator::{Coordinator, Output};
pub use member::{Action, Limits, Member, Stop};
pub use message::{
    Assignment, Blame, Conn, Contact, DIED_OF_WARNING, Departure, Excerpt, Failure, Hello, Ledger, Order,
    Position, Report, Stall, Verdict, WARNING_LASTS,
};
pub use news::{News, Stragglers};
pub use outcome::{Fates, Outcome, Raised};
pub use rules::{MAX_HOSTS, Rules};
pub use stacks::gather as gather_stacks;
pub use summary::{describe, write_error_file};
