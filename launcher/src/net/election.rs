//! Settles which host coordinates. Built in, that is the host of the endpoint; with etcd, the holder of a lease.

mod built_in;
mod contact;
#[cfg(feature = "etcd")]
mod etcd;
mod leader;

use super::error::ConnectError;
use super::listener::Listener;
use crate::plan::{Backend, Meeting};

pub use contact::advertise;
pub use leader::Leader;

/// `turn` counts the tries so far, by which etcd's endpoints take turns.
#[cfg_attr(not(feature = "etcd"), expect(unused_variables))]
pub async fn elect(meeting: &Meeting, listener: &Listener, turn: usize) -> Result<Leader, ConnectError> {
    match &meeting.backend {
        Backend::BuiltIn { endpoint, is_host } => {
            built_in::elect(meeting, endpoint, *is_host, listener).await
        }
        #[cfg(feature = "etcd")]
        Backend::Etcd(access) => etcd::elect(meeting, access, listener, turn).await,
        #[cfg(not(feature = "etcd"))]
        Backend::Etcd(_) => Err(ConnectError::Fatal(
            "this tpurun was built without etcd, as `make demo` builds it: run `make setup`".into(),
        )),
    }
}
