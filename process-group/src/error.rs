//! What can go wrong, by what the user should do about it.

use serde::{Deserialize, Serialize};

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
