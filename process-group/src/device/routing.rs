//! Decides how a group asks for the device. The members hold the same history, so they decide alike.

use std::collections::HashMap;
use std::sync::Arc;

use tpu_dist_collectives::WorldRank;
use tpu_dist_compile_handshake::{Digest, Partition, Stance, partition_digest};

use super::ledger::RETIRED;
use crate::Subgroups;
use crate::stats::Counter;
use crate::world::WorldCore;

/// What the caller knows of the other ranks' order of calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Promise {
    /// Nothing more than usual: sibling groups may be doing something else.
    #[default]
    None,
    /// Less than usual: the call comes from one of several threads, so ranks may order it differently.
    Unordered,
    /// Sibling groups make the same call, as in a compiled graph or an `spmd_safe` region.
    Lockstep,
}

/// A lockstep group still votes once, to meet its siblings, which may be compiling meanwhile.
const FIRST_MEETING: u32 = 5;
/// After the second miss in a row a group skips 4 votes, then 16, and so on up to 4 to this power.
const MAX_BACKOFF: u32 = 6;

pub(crate) enum Choice {
    Offer(Stance),
    /// With the reason, unless the user asked for it or has heard it.
    Host(Option<String>),
}

pub(crate) struct Routing {
    /// Whether the last call with tensors took the device route.
    pub on_device: bool,
    pub warned: bool,
    /// The description of each call and module that the world has agreed on before.
    pub signatures: HashMap<(u128, u128), Arc<str>>,
    /// How often a graph has looked for the group's siblings.
    pub meetings: u64,
    partition: Option<(Partition, Digest)>,
    misses: u32,
    skips: u64,
}

impl Routing {
    pub fn new(world: &WorldCore, members: &[WorldRank]) -> Self {
        let mut routing = Self {
            on_device: false,
            warned: false,
            signatures: HashMap::new(),
            meetings: 0,
            partition: None,
            misses: 0,
            skips: 0,
        };
        if members.len() == world.size as usize {
            routing.meet(vec![members.into()]);
        }
        routing
    }

    pub fn meet(&mut self, partition: Partition) {
        if self.partition.as_ref().is_none_or(|(known, _)| *known != partition) {
            let digest = partition_digest(&partition);
            self.partition = Some((partition, digest));
        }
    }

    /// The group and its siblings at the last launch.
    pub fn partition(&self) -> Option<&(Partition, Digest)> {
        self.partition.as_ref()
    }

    /// Why the group can never use the device, if it cannot.
    pub fn obstacle(world: &WorldCore, size: usize) -> Option<Choice> {
        let world_size = world.size as usize;
        if world.device_is_retired() {
            Some(Choice::Host(Some(RETIRED.into())))
        } else if size < world_size && world.settings.subgroups == Subgroups::Host {
            Some(Choice::Host(None))
        } else {
            let reason = || {
                format!(
                    "a TPU needs equal groups that cover all devices, and {size} does not divide {world_size}"
                )
            };
            (!world_size.is_multiple_of(size)).then(|| Choice::Host(Some(reason())))
        }
    }

    /// How a group that is promised lockstep looks for its siblings.
    pub fn first_vote(world: &WorldCore) -> Stance {
        let settings = &world.settings;
        Stance::Vote {
            grace: (settings.subgroups != Subgroups::Lockstep).then(|| settings.vote_grace * FIRST_MEETING),
        }
    }

    pub fn choose(&mut self, world: &WorldCore, size: usize, promise: Promise) -> Choice {
        if let Some(obstacle) = Self::obstacle(world, size) {
            return obstacle;
        }
        if self.skips > 0 {
            self.skips -= 1;
            return Choice::Host(None);
        }
        let (settings, whole) = (&world.settings, size == world.size as usize);
        let met = self.partition.is_some() && (whole || self.misses == 0);
        let lockstep = whole || promise == Promise::Lockstep || settings.subgroups == Subgroups::Lockstep;
        Choice::Offer(match promise {
            Promise::Unordered if settings.subgroups != Subgroups::Lockstep => {
                Stance::Vote { grace: Some(settings.vote_grace) }
            }
            _ if lockstep && met => Stance::Firm,
            _ if lockstep && self.misses == 0 => Self::first_vote(world),
            _ => Stance::Vote { grace: Some(settings.vote_grace) },
        })
    }

    /// A launch that was not waited for keeps the partition.
    pub fn won(&mut self, partition: Option<Partition>, voted: bool) {
        Counter::VotesWon.add(voted.into());
        (self.misses, self.on_device) = (0, true);
        partition.into_iter().for_each(|partition| self.meet(partition));
    }

    pub fn lost(&mut self) {
        Counter::VotesLost.add(1);
        self.skips = if self.misses == 0 { 0 } else { 4u64.pow(self.misses.min(MAX_BACKOFF)) };
        self.misses = self.misses.saturating_add(1);
    }
}
