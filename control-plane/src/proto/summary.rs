//! Proposals of groups that are in step, in a form whose size does not depend on how many groups there are.
//!
//! The member at position `p` of a group adds `hash(call, p) - hash(call, p + 1)` to a checksum, and the last wraps
//! round. Only the next member can cancel that, by showing the same call. So once every rank has offered, the checksum
//! is zero just if all groups are whole and agree within themselves. A second sum, of one hash for each group, says
//! which partition they form.
//!
//! A summary can only confirm a launch. For anything else rank 0 asks for the offers themselves.

use serde::{Deserialize, Serialize};

use super::members::Members;
use super::merged::{Claim, MergedOffer, Mode};
use crate::Digest;

/// The first proposals of some ranks for one launch.
#[derive(Debug, Serialize, Deserialize)]
pub struct Summary {
    /// How many ranks. To name them would take more room the less evenly they come.
    pub count: u32,
    /// The least of their modes.
    pub mode: Mode,
    /// `None` once they are known to differ.
    pub sums: Option<Sums>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Sums {
    pub module: Digest,
    pub checksum: u128,
    /// One for each group call index.
    pub partitions: Vec<PartitionSum>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PartitionSum {
    /// The [`fingerprint`] of the groups whose first members have offered.
    pub groups: u128,
    pub assumed: Option<Digest>,
}

fn hash(value: &impl Serialize) -> u128 {
    let bytes = postcard::to_extend(value, Vec::new()).expect("every sequence in a call has a length");
    u128::from_le_bytes(blake3::hash(&bytes).as_bytes().as_chunks().0[0])
}

/// Identifies a set of groups, and adds up over its parts.
pub fn fingerprint<'a>(groups: impl IntoIterator<Item = &'a Members>) -> u128 {
    groups.into_iter().map(hash).fold(0, u128::wrapping_add)
}

fn checksum(index: usize, claim: &Claim) -> u128 {
    let (call, size) = (hash(&(index, &claim.call, claim.digest)), claim.call.members.len());
    let share = |position: u32| hash(&(call, position)).wrapping_sub(hash(&(call, (position + 1) % size)));
    claim.present.iter().map(share).fold(0, u128::wrapping_add)
}

impl Summary {
    /// Of one rank's offer, which has one claim for each group call.
    pub fn of(offer: &MergedOffer) -> Self {
        let shares = offer.claims().enumerate().map(|(index, claim)| checksum(index, claim));
        let partition = |claim: &Claim| PartitionSum {
            groups: fingerprint(claim.present.contains(0).then_some(&claim.call.members)),
            assumed: claim.assumed,
        };
        let sums = Sums {
            module: offer.terms.module,
            checksum: shares.fold(0, u128::wrapping_add),
            partitions: offer.claims().map(partition).collect(),
        };
        Self { count: 1, mode: offer.terms.mode, sums: Some(sums) }
    }

    pub fn fits(&self, world: u32) -> bool {
        (1..=world).contains(&self.count)
    }

    pub fn merge(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.mode = self.mode.min(other.mode);
        self.sums = self.sums.take().zip(other.sums).and_then(|(sums, other)| sums.plus(other));
    }
}

impl Sums {
    fn plus(mut self, other: Self) -> Option<Self> {
        if self.module != other.module || self.partitions.len() != other.partitions.len() {
            return None;
        }
        self.checksum = self.checksum.wrapping_add(other.checksum);
        for (sum, other) in self.partitions.iter_mut().zip(other.partitions) {
            if sum.assumed.zip(other.assumed).is_some_and(|(a, b)| a != b) {
                return None;
            }
            sum.assumed = sum.assumed.or(other.assumed);
            sum.groups = sum.groups.wrapping_add(other.groups);
        }
        Some(self)
    }
}
