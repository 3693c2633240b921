//! The vocabulary of collectives.

mod rank;

pub use rank::{DeviceId, GroupRank, WorldRank, name_ranks};
