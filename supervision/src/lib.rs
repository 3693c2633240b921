//! What a rank and the `tpurun` of its host tell each other, and how ranks' stacks are shown.
//!
//! tpurun listens at the abstract Unix socket that `TPU_DIST_SUPERVISOR` names. A process connects as it imports
//! torch, and both ends check that the other belongs to the same user. Each message is one line of JSON: a
//! [`FromRank`] one way, and a [`ToRank`] the other.
//!
//! ```
//! use tpu_dist_supervision::{FromRank, decode, encode};
//!
//! let hello = FromRank::Hello { local_rank: 3 };
//! assert_eq!(decode::<FromRank>(&encode(&hello)).unwrap(), hello);
//! ```

mod message;
mod stacks;

pub use message::{FromRank, MAX_LINE_BYTES, PULSE_PERIOD, Pulse, Straggler, ToRank, decode, encode};
pub use stacks::{MAX_STACK_BYTES, Stacks};
