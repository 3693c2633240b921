//! The control plane as a state machine, with no sockets and no clock.
//!
//! [`ControlPlane`](crate::ControlPlane) drives one [`Node`] over QUIC. Tests and benchmarks drive thousands over a
//! simulated network.

mod agreement;
mod arbiter;
mod ballot;
mod board;
mod election;
pub(crate) mod gather;
mod hosted;
mod ledger;
mod links;
pub(crate) mod members;
pub(crate) mod membership;
mod merged;
mod node;
mod notices;
mod own;
mod partitions;
mod phase;
mod ranges;
mod relay;
mod summary;
pub(crate) mod survey;
mod tree;
mod wire;

use std::time::{Duration, Instant};

pub use ballot::{Agreement, Ballot, Ballots};
pub use board::{Arrival, Board, ROUND_WAIT, RoundEnd};
pub use links::Transmit;
pub use node::{Completion, Event, Node};
pub use tree::{MAX_PEERS, Tree};
pub use wire::{MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES, PROTOCOL_VERSION};

/// `now + wait`, where a wait too long for the clock means a century.
pub(crate) fn after(now: Instant, wait: Duration) -> Instant {
    now + wait.min(Duration::from_secs(100 * 365 * 86_400))
}
