//! What can go wrong, by what the user should do about it.

use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

/// Why a call failed. After any but `Invalid` and `Interrupted`, its group refuses calls with the same error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    /// The ranks made different calls.
    #[error("{0}")]
    Mismatch(String),
    /// A rank did not arrive in time.
    #[error("{0}")]
    Timeout(String),
    /// A rank that the call needs has gone.
    #[error("{0}")]
    PeerLost(String),
    /// The group was aborted or destroyed, or the machine or the core failed.
    #[error("{0}")]
    Backend(String),
    /// The arguments are wrong. Nothing was sent or written.
    #[error("{0}")]
    Invalid(String),
    /// The user interrupted the wait.
    #[error("the wait was interrupted")]
    Interrupted,
}

impl From<tpu_dist_settings::Error> for Error {
    fn from(error: tpu_dist_settings::Error) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// An [`Error`] that has stopped a group, with its facts as fields. See [`Group::failure`](crate::Group::failure).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{error}")]
pub struct Failure {
    /// What its calls fail with.
    pub error: Error,
    /// The ranks at fault, in order: those that are missing, lost or failing, or that differ from most others.
    pub ranks: Vec<WorldRank>,
    /// The label of the group in which it happened.
    pub group: Option<String>,
    /// The call in which it happened, such as `all_reduce`.
    pub call: Option<String>,
    /// That call's number among the group's collectives on the same kind of memory, from 1.
    pub sequence_number: Option<u64>,
}

impl Failure {
    pub(crate) fn new(error: Error, ranks: impl IntoIterator<Item = WorldRank>) -> Self {
        let ranks: std::collections::BTreeSet<_> = ranks.into_iter().collect();
        Self { error, ranks: ranks.into_iter().collect(), group: None, call: None, sequence_number: None }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(error, [])
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

impl From<tpu_dist_collectives::Error> for Error {
    fn from(error: tpu_dist_collectives::Error) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<tpu_dist_pjrt::Error> for Error {
    fn from(error: tpu_dist_pjrt::Error) -> Self {
        Self::Backend(error.to_string())
    }
}
