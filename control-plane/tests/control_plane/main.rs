//! The control plane through its public interface: on a simulated network, and over QUIC on loopback.

mod arbiter;
mod board;
mod budget;
mod decoder;
mod faults;
mod feed;
mod job;
mod ledger;
mod offers;
mod processes;
mod quic;
mod random_jobs;
mod repair;
mod sim;
mod summaries;
