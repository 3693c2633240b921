//! A rank's offers as one number, such that all ranks' numbers add up to zero just if every launch so far agrees.
//!
//! Each member of a group has a weight, and the weights of a group add up to zero. A member adds its weight times a
//! hash of its call, so the terms cancel only if all members show the same call. The same is done over the world, with
//! the module and the partitions that the rank expects. If all expect the same partitions, each has its own group in
//! them, and every group is whole, then those are the real partitions.
//!
//! The sum runs on from launch to launch, posts included. So an agreement confirms all earlier launches, as a
//! verdict of rank 0's does.

use std::collections::HashMap;
use std::sync::Arc;

use tpu_dist_collectives::WorldRank;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use super::board::ROUND_WAIT;
use super::merged::Mode;
use crate::{Digest, GroupCall, Offer, Partition, Proposal, Verdict, partition_digest};

/// Past this many groups a rank starts again, and needs one verdict of rank 0's for each.
const MAX_GROUPS: usize = 1024;

/// What a rank brings to a round of the [`Board`](super::Board).
#[derive(Clone, Copy, Debug)]
pub struct Ballot {
    /// Equal on ranks that may agree.
    pub(super) terms: u64,
    pub(super) share: u128,
}

/// A launch that the ranks have agreed on among themselves, as [`Node::handle_agreement`](super::Node) needs it.
#[derive(Clone, Copy, Debug)]
pub struct Agreement {
    pub(super) launch: u64,
    pub(super) mode: Mode,
    pub(super) module: Digest,
    pub(super) spans_world: bool,
    /// Since the last agreement the rank has posted a call on the world, of which rank 0 may never hear.
    pub(super) follows_world_post: bool,
}

struct Group {
    /// Holding the list keeps its address from being reused.
    _members: Arc<[WorldRank]>,
    weight: u128,
    /// Its partition at the last verdict, with the digest.
    expected: Option<(Partition, Digest)>,
}

/// Makes one rank's ballots. It must be told of each of the rank's launches.
pub struct Ballots {
    rank: WorldRank,
    world: u32,
    weight: u128,
    /// By the address of the member list.
    groups: HashMap<usize, Group>,
    sum: u128,
    /// So many launches must be confirmed by rank 0, since the sum does not vouch for the last of them.
    unchecked: u64,
    has_world_post: bool,
    bytes: Vec<u8>,
}

/// The weights of all `size` positions add up to zero, and no others do.
fn weight(group: &[u8], position: usize, size: usize) -> u128 {
    let at = |position: usize| xxh3_128_with_seed(group, (position % size) as u64);
    at(position).wrapping_sub(at(position + 1))
}

impl Ballots {
    /// For a rank that has launched nothing.
    pub fn new(rank: WorldRank, world: u32) -> Self {
        Self {
            rank,
            world,
            weight: weight(b"world", rank.index(), world as usize),
            groups: HashMap::new(),
            sum: 0,
            unchecked: 0,
            has_world_post: false,
            bytes: Vec::new(),
        }
    }

    /// The ballot for a proposal, unless only rank 0 can answer it.
    pub fn ballot(
        &mut self,
        launch: u64,
        confirmed: u64,
        offer: &Offer,
        proposal: Proposal,
    ) -> Option<Ballot> {
        let is_malformed = Mode::from(proposal).is_vote() && offer.group_calls.len() != 1;
        let is_hurried = proposal.grace().is_some_and(|grace| grace < ROUND_WAIT);
        if is_malformed || is_hurried || confirmed < self.unchecked {
            return None;
        }
        let (ballot, is_sound) = self.with(launch, offer);
        is_sound.then_some(ballot)
    }

    /// The round of the last ballot, which was for this proposal, is agreed.
    pub fn handle_agreed(
        &mut self,
        launch: u64,
        offer: &Offer,
        proposal: Proposal,
        ballot: Ballot,
    ) -> (Verdict, Agreement) {
        self.sum = ballot.share;
        let expected = |call: &GroupCall| self.groups[&call.members.as_ptr().addr()].expected.as_ref();
        let partitions = offer.group_calls.iter().filter_map(expected).map(|(groups, _)| groups.clone());
        let verdict = Verdict::Launch { partitions: partitions.collect() };
        let agreement = Agreement {
            launch,
            mode: proposal.into(),
            module: offer.module,
            spans_world: self.spans_world(offer),
            follows_world_post: std::mem::take(&mut self.has_world_post),
        };
        (verdict, agreement)
    }

    /// The rank has posted `offer`.
    pub fn handle_post(&mut self, launch: u64, offer: &Offer) {
        let (ballot, is_sound) = self.with(launch, offer);
        self.sum = ballot.share;
        self.has_world_post |= self.spans_world(offer);
        if !is_sound {
            self.unchecked = launch + 1;
        }
    }

    /// Rank 0 has confirmed the rank's proposal of `offer`.
    pub fn handle_launch(&mut self, launch: u64, offer: &Offer, partitions: &[Partition]) {
        self.make_room();
        for (call, partition) in offer.group_calls.iter().zip(partitions) {
            let expected = &mut self.group(&call.members).expected;
            if expected.as_ref().is_none_or(|(known, _)| known != partition) {
                *expected = Some((partition.clone(), partition_digest(partition)));
            }
        }
        // Other ranks may have posted theirs.
        self.sum = self.with(launch, offer).0.share;
        self.has_world_post = false;
    }

    fn spans_world(&self, offer: &Offer) -> bool {
        offer.group_calls.iter().any(|call| call.members.len() == self.world as usize)
    }

    fn make_room(&mut self) {
        if self.groups.len() >= MAX_GROUPS {
            self.groups.clear();
        }
    }

    /// The sum with `offer` added, and whether the rank's groups are known to lie in the partitions that it names.
    fn with(&mut self, launch: u64, offer: &Offer) -> (Ballot, bool) {
        if offer.group_calls.iter().any(|call| !self.groups.contains_key(&call.members.as_ptr().addr())) {
            self.make_room();
        }
        let mut bytes = std::mem::take(&mut self.bytes);
        let (mut share, mut is_sound) = (self.sum, true);
        bytes.clear();
        bytes.extend_from_slice(&launch.to_le_bytes());
        bytes.extend_from_slice(&offer.module);
        for call in &offer.group_calls {
            let group = self.group(&call.members);
            let expected = group.expected.as_ref().map(|&(_, digest)| digest);
            is_sound &= expected.is_some() && call.assumed.is_none_or(|assumed| Some(assumed) == expected);
            bytes.extend_from_slice(&call.assumed.or(expected).unwrap_or_default());

            // What is common to the world comes first, and ties the call to its launch and its index.
            let common = bytes.len();
            bytes.extend_from_slice(&call.call.to_le_bytes());
            bytes.extend_from_slice(&call.digest);
            bytes.extend_from_slice(call.group.as_bytes());
            share = share.wrapping_add(group.weight.wrapping_mul(xxh3_128(&bytes)));
            bytes.truncate(common);
        }
        let terms = xxh3_128(&bytes);
        self.bytes = bytes;
        (Ballot { terms: terms as u64, share: share.wrapping_add(self.weight.wrapping_mul(terms)) }, is_sound)
    }

    fn group(&mut self, members: &Arc<[WorldRank]>) -> &mut Group {
        self.groups.entry(members.as_ptr().addr()).or_insert_with(|| {
            let list: Vec<u8> = members.iter().flat_map(|rank| rank.0.to_le_bytes()).collect();
            let position = members.iter().position(|&rank| rank == self.rank);
            // Every rank must find itself in such a list for the sum to be zero, so it is the world.
            let alone =
                position.filter(|_| members.len() == self.world as usize).map(|_| vec![members.clone()]);
            Group {
                _members: members.clone(),
                weight: position.map_or(0, |position| weight(&list, position, members.len())),
                expected: alone.map(|partition| {
                    let digest = partition_digest(&partition);
                    (partition, digest)
                }),
            }
        })
    }
}
