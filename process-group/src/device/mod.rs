//! The device route: a skinny module for each collective, launched in one order across the world.
//!
//! A launch involves every rank, so each is entered in the control plane's ledger. A rank waits for the
//! ledger's verdict before it first runs a signature, and whenever the route is in question. Otherwise the
//! verdict follows in the background.

pub mod cache;
pub mod dump;
pub mod early;
pub mod executor;
pub mod fit;
pub mod graph;
pub mod hint;
pub mod messages;
pub mod peer_queues;
pub mod pjrt;
pub mod plan;
pub mod ring;
pub mod ring_staging;
pub mod ring_steps;
pub mod route;
pub mod timing;
pub mod transfers;
