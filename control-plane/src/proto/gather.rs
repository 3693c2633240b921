//! One number from every rank, merged on the way up the tree and passed down again.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use super::ranges::Ranges;

/// What the ranks want to learn of each other's numbers. All ask for the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gather {
    /// Each rank's.
    All,
    /// The largest alone.
    Largest,
}

/// The numbers of some ranks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    count: u32,
    largest: u64,
    /// By the number minus the rank, so that numbers which rise with the rank are one range.
    offsets: BTreeMap<i64, Ranges>,
}

impl Tally {
    pub fn of(rank: WorldRank, value: u64, gather: Gather) -> Self {
        let offset = (value.wrapping_sub(rank.0.into()) as i64, Ranges::one(rank.0));
        Self {
            count: 1,
            largest: value,
            offsets: (gather == Gather::All).then_some(offset).into_iter().collect(),
        }
    }

    pub fn fits(&self, world: u32) -> bool {
        self.count <= world && self.offsets.values().all(|ranks| ranks.fits(world))
    }

    /// By rank, or the largest alone.
    pub fn values(&self, world: u32) -> Vec<u64> {
        if self.offsets.is_empty() {
            return vec![self.largest];
        }
        let mut values = vec![0; world as usize];
        for (&offset, ranks) in &self.offsets {
            ranks.iter().for_each(|rank| values[rank as usize] = (offset as u64).wrapping_add(rank.into()));
        }
        values
    }
}

/// Ranks gather in the same order, so a gather is known by its count.
#[derive(Default)]
pub struct Gathers {
    started: u64,
    /// The caller's token for each gather that this rank waits in.
    pub tokens: BTreeMap<u64, u64>,
    open: BTreeMap<u64, Tally>,
}

impl Gathers {
    pub fn start(&mut self, token: u64) -> u64 {
        self.started += 1;
        self.tokens.insert(self.started, token);
        self.started
    }

    /// Gives the sum of the tallies once it covers `size` ranks.
    pub fn add(&mut self, round: u64, tally: Tally, size: u32) -> Option<Tally> {
        let sum = self.open.entry(round).or_default();
        (sum.count, sum.largest) = (sum.count.saturating_add(tally.count), sum.largest.max(tally.largest));
        for (offset, ranks) in tally.offsets {
            sum.offsets.entry(offset).or_default().add(&ranks);
        }
        if sum.count == size { self.open.remove(&round) } else { None }
    }
}
