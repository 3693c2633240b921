//! Carries the rendezvous between hosts.
//!
//! An `election` settles which host coordinates. That host runs a `server`, and every host has a `link` to it: a
//! `connection` that has passed the `handshake`, and with no token the `admission` rules. Each host's `listener`
//! takes these connections, and those of the workers' store.

mod admission;
mod call_back;
mod connection;
mod election;
mod error;
mod handshake;
mod link;
mod listener;
mod server;

pub use admission::own_addresses;
pub use link::{Link, LinkEvent, Network};
