//! The three ways to number a process, kept apart so that they cannot be mixed up.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u32);

        impl $name {
            /// The number as an index into a list.
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number! {
    /// A process's position in the whole job.
    WorldRank
}
number! {
    /// A process's position in one group.
    GroupRank
}
number! {
    /// The id that the device runtime gives a device. It need not equal its process's rank.
    DeviceId
}

/// Names ranks for a message, in order and with runs folded: `rank 2`, `ranks 0,1,3`, `ranks 0-3,8`.
pub fn name_ranks(ranks: impl IntoIterator<Item = WorldRank>) -> String {
    let mut ranks: Vec<u32> = ranks.into_iter().map(|rank| rank.0).collect();
    ranks.sort_unstable();
    ranks.dedup();
    let runs: Vec<String> = ranks
        .chunk_by(|a, b| b - a == 1)
        .map(|run| match run {
            [first, _, .., last] => format!("{first}-{last}"),
            short => short.iter().map(u32::to_string).collect::<Vec<_>>().join(","),
        })
        .collect();
    match ranks.len() {
        0 => "no rank".to_owned(),
        1 => format!("rank {}", runs[0]),
        _ => format!("ranks {}", runs.join(",")),
    }
}
