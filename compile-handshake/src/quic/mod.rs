//! Drives a `Node` over QUIC, on a thread of its own.

mod driver;
mod link;
mod tls;

pub use driver::run;
