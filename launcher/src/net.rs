//! The rendezvous's two drivers, and the sockets under them.
//!
//! A driver only settles which host coordinates. Built in, that is the host of the endpoint; with etcd,
//! the holder of a lease. Members then talk to it directly, through its [`listener`].

mod built_in;
mod channel;
#[cfg_attr(not(feature = "etcd"), path = "net/without_etcd.rs")]
mod etcd;
mod event_loop;
mod link;
mod listener;

pub use etcd::EtcdAccess;
pub use link::{Link, LinkEvent, Network};
