//! Partitions by number. Rank 0 spells one out the first time that a launch has it, and later only names it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use super::members::{self, Members};
use super::summary::{self, PartitionSum};
use crate::{Digest, Partition};

#[derive(Debug, Serialize, Deserialize)]
pub struct Named {
    id: u8,
    /// If `id` stands for these from now on.
    groups: Option<Vec<Members>>,
}

impl Named {
    pub fn fits(&self, world: u32) -> bool {
        self.groups.as_ref().is_none_or(|groups| {
            groups.iter().all(|group| group.fits(world))
                && groups.iter().map(|group| u64::from(group.len())).sum::<u64>() == u64::from(world)
        })
    }
}

/// Rank 0's side. Once every id is taken, the oldest is used again.
#[derive(Default)]
pub struct Registry {
    /// By [`summary::fingerprint`].
    known: BTreeMap<u128, Registered>,
    next: u8,
}

pub struct Registered {
    id: u8,
    digest: Digest,
    /// Whether its one group is the world.
    pub is_whole: bool,
}

impl Registered {
    pub fn name(&self) -> Named {
        Named { id: self.id, groups: None }
    }
}

impl Registry {
    pub fn name(&mut self, groups: Vec<Members>) -> Named {
        let fingerprint = summary::fingerprint(&groups);
        if let Some(known) = self.known.get(&fingerprint) {
            return known.name();
        }
        let id = self.next;
        self.next = id.wrapping_add(1);
        self.known.retain(|_, other| other.id != id);
        let registered = Registered { id, digest: members::digest(&groups), is_whole: groups.len() == 1 };
        self.known.insert(fingerprint, registered);
        Named { id, groups: Some(groups) }
    }

    /// The partition that a whole world's `sum` stands for, if it has an id and is the one that ranks have assumed.
    pub fn find(&self, sum: &PartitionSum) -> Option<&Registered> {
        self.known.get(&sum.groups).filter(|known| sum.assumed.is_none_or(|assumed| assumed == known.digest))
    }
}

enum Entry {
    Coded(Vec<Members>),
    Expanded(Partition),
}

/// Every rank's side. It sees each confirmation in order, whether or not the rank waits for it.
#[derive(Default)]
pub struct Partitions(BTreeMap<u8, Entry>);

impl Partitions {
    pub fn learn(&mut self, named: &Named) {
        if let Some(groups) = &named.groups {
            self.0.insert(named.id, Entry::Coded(groups.clone()));
        }
    }

    /// The same lists every time, so that a caller can know a partition by their addresses.
    pub fn get(&mut self, named: &Named, expand: impl Fn(&Members) -> Arc<[WorldRank]>) -> Option<Partition> {
        let entry = self.0.get_mut(&named.id)?;
        match entry {
            Entry::Expanded(partition) => Some(partition.clone()),
            Entry::Coded(groups) => {
                let partition: Partition = groups.iter().map(expand).collect();
                *entry = Entry::Expanded(partition.clone());
                Some(partition)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_is_spelt_out_once_and_an_id_that_is_used_again_means_the_new_one() {
        let (mut registry, mut partitions) = (Registry::default(), Partitions::default());
        let mut spelt_out = 0;
        for first in (0..300).chain(100..300).chain(0..3) {
            let group: Arc<[WorldRank]> = [first, 999].map(WorldRank).into();
            let named = registry.name(vec![Members::new(&group)]);
            spelt_out += usize::from(named.groups.is_some());
            partitions.learn(&named);
            assert_eq!(partitions.get(&named, Members::expand), Some(vec![group]));
        }
        assert_eq!(spelt_out, 303);
    }
}
