//! Decides how a call asks for the device.
//!
//! A module spans every device, so a launch that is made without waiting needs a reason to count on all ranks:
//! the group spans the world, the user has promised lockstep, or the ranks have agreed on the graph that they
//! are in. Any other call is a vote, and the control plane's arbiter alone decides it. Nothing here remembers a
//! lost vote.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tpu_dist_control_plane::{Digest, Offer, Partition, Proposal, Side, Verdict, partition_digest};

use crate::call::digest;
use crate::settings::{Handshake, Subgroups};

/// Why a healthy group takes the host route after another group's failure.
pub const RETIRED: &str = "the device route has failed; destroy the default group and make it again";
/// Siblings that are expected, but that have never been met, get this many graces: they may be compiling.
const FIRST_MEETING: u32 = 5;
/// Past this many signatures a group starts again, and waits for each one's verdict once more.
const MAX_SIGNATURES: usize = 4096;

/// What the caller knows of the other ranks' order of calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Promise {
    /// Nothing more than usual: sibling groups may be doing something else.
    #[default]
    None,
    /// Less than usual: the call comes from one of several threads, so ranks may order it differently.
    Unordered,
    /// The user promises that sibling groups make the same call, as in an `spmd_safe` region.
    Lockstep,
}

/// What holds for all the groups of a call or a graph.
#[derive(Clone, Copy)]
pub struct Rules {
    pub world_size: usize,
    pub handshake: Handshake,
    pub subgroups: Subgroups,
    pub grace: Duration,
    /// The call's. Waiting for siblings takes half of it at most, which leaves time for the host route.
    pub timeout: Duration,
    /// One of them is what is left of a larger group.
    pub is_shrunk: bool,
    /// The device route has failed, with no launch of this rank in doubt.
    pub retired: bool,
    /// How many promised calls, of any group, have found no siblings since the ranks were last seen in step. It
    /// keeps a promised call from pairing with one on another axis.
    pub unmet: u64,
}

impl Rules {
    fn grace(&self) -> Option<Duration> {
        Some(self.grace.min(self.timeout / 2))
    }

    fn first_meeting(&self) -> Option<Duration> {
        (self.subgroups != Subgroups::Lockstep).then(|| (self.grace * FIRST_MEETING).min(self.timeout / 2))
    }
}

/// A group and its siblings.
#[derive(Clone)]
pub struct Siblings {
    pub partition: Partition,
    pub digest: Digest,
}

impl Siblings {
    pub fn new(partition: Partition) -> Self {
        Self { digest: partition_digest(&partition), partition }
    }
}

/// Why a group cannot use the device at all.
#[derive(Debug, PartialEq, Eq)]
pub enum Obstacle {
    Chosen,
    /// With the reason, for a warning.
    Forced(String),
    /// The same, where the members' own devices can still exchange buffers.
    NoModule(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Launch at once, and have it checked in the background.
    Post,
    /// Wait for the verdict.
    Propose(Proposal),
}

/// How to ask for a launch.
#[derive(Clone, Copy, Debug)]
pub struct Decision {
    pub action: Action,
    /// What the offer shows. It tells promised calls from others, which therefore never pair.
    pub module: Digest,
    pub reason: &'static str,
    is_promised: bool,
    /// Its launch shows that all ranks are at the same point of their programs.
    is_in_step: bool,
}

impl Decision {
    /// [`Rules::unmet`] after this offer's verdict.
    pub fn unmet_after(&self, unmet: u64, verdict: &Verdict) -> u64 {
        match verdict {
            Verdict::Launch { .. } if self.is_in_step => 0,
            Verdict::Host { .. } => unmet + u64::from(self.is_promised),
            _ => unmet,
        }
    }

    /// After how long the call gives way even if nothing is heard.
    pub fn grace(&self) -> Option<Duration> {
        if let Action::Propose(proposal) = self.action { proposal.grace() } else { None }
    }

    pub fn is_vote(&self) -> bool {
        matches!(self.action, Action::Propose(Proposal::Vote { .. } | Proposal::Promised { .. }))
    }
}

/// A digest in the control plane's width.
pub fn widen(digest: u128) -> Digest {
    let mut wide = Digest::default();
    wide[..16].copy_from_slice(&digest.to_le_bytes());
    wide
}

/// What a collective must have in common with an earlier one, to be launched without waiting.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Signature {
    /// Equal on the group's members.
    pub call: u128,
    /// Equal on its siblings too.
    pub module: u128,
}

/// One group's part in the choice. Its members make the same calls, so they all hold the same.
pub struct Routes {
    size: usize,
    /// The user has promised that every call of the group is in lockstep.
    pub lockstep: bool,

    /// Known from the start for a group that spans the world, and otherwise from its first promised launch.
    siblings: Option<Siblings>,
    /// Those of the last verdict.
    last_named: Option<Siblings>,
    /// How many promised calls found no siblings. Only the same number pairs, or some would go unmatched later.
    unmet: u64,
    /// While the ranks are in a graph that they have agreed on.
    entered: Option<Siblings>,
    /// The description of each signature that has been launched.
    launched: HashMap<Signature, Arc<str>>,
}

impl Routes {
    pub fn new(members: &Arc<[tpu_dist_collectives::WorldRank]>, world_size: usize) -> Self {
        let siblings = (members.len() == world_size).then(|| Siblings::new(vec![members.clone()]));
        Self {
            size: members.len(),
            lockstep: false,

            siblings,
            last_named: None,
            unmet: 0,
            entered: None,
            launched: HashMap::new(),
        }
    }

    pub fn spans_world(&self, rules: &Rules) -> bool {
        self.size == rules.world_size
    }

    /// The siblings that a posted launch is built for.
    pub fn siblings(&self) -> Option<&Siblings> {
        self.entered.as_ref().or(self.siblings.as_ref())
    }

    pub fn label(&self, signature: Signature) -> Option<&Arc<str>> {
        self.launched.get(&signature)
    }

    pub fn obstacle(&self, rules: &Rules) -> Option<Obstacle> {
        let (size, world_size) = (self.size, rules.world_size);
        if rules.is_shrunk {
            Some(Obstacle::Forced("a collective on a TPU needs every device of the job, and ranks have been left out by shrink_group".into()))
        } else if size < world_size && rules.subgroups == Subgroups::Host {
            Some(Obstacle::Chosen)
        } else if !world_size.is_multiple_of(size) {
            Some(Obstacle::NoModule(format!(
                "a TPU needs equal groups that cover all devices, and {size} does not divide {world_size}"
            )))
        } else if rules.retired {
            // Members hear of it at different times, so they must meet as a ring's do.
            Some(Obstacle::NoModule(RETIRED.into()))
        } else {
            None
        }
    }

    /// Whether the user has promised lockstep for this call.
    pub fn is_promised(&self, rules: &Rules, promise: Promise) -> bool {
        promise == Promise::Lockstep || self.lockstep || rules.subgroups == Subgroups::Lockstep
    }

    /// `is_fixed`: the module needs nothing from the other ranks but their consent.
    pub fn decide(&self, rules: &Rules, promise: Promise, signature: Signature, is_fixed: bool) -> Decision {
        let is_known =
            is_fixed && rules.handshake != Handshake::Dispatch && self.launched.contains_key(&signature);
        let firm = if is_known { Action::Post } else { Action::Propose(Proposal::Firm) };
        let vote = Action::Propose(Proposal::Vote { grace: rules.grace() });
        let is_promised = self.is_promised(rules, promise);
        let tagged = |tag: &str, unmet: [u64; 2]| digest((signature.module, tag, unmet));
        let (action, module, reason) = if self.spans_world(rules) {
            match promise == Promise::Unordered && !is_promised {
                true => (vote, signature.module, "threads may order it differently"),
                false => (firm, signature.module, "the group spans the world"),
            }
        } else if self.entered.is_some() {
            (firm, tagged("entered", [0; 2]), "the ranks have agreed on the graph")
        } else if !is_promised {
            (vote, signature.module, "the siblings may be doing something else")
        } else if self.siblings.is_some() {
            (firm, tagged("promised", [0; 2]), "the user has promised lockstep")
        } else {
            let meeting = Action::Propose(Proposal::Promised { grace: rules.first_meeting() });
            (meeting, tagged("unmet", [self.unmet, rules.unmet]), "the promised siblings have yet to be met")
        };
        let is_promised = is_promised && self.entered.is_none();
        let is_in_step = is_promised || self.spans_world(rules) && action != vote;
        Decision { action, module: widen(module), reason, is_promised, is_in_step }
    }

    /// A barrier is always a vote: each rank chooses by its own last call whether to ask for the device.
    pub fn decide_barrier(rules: &Rules, signature: Signature) -> Decision {
        Decision {
            action: Action::Propose(Proposal::Vote { grace: rules.grace() }),
            module: widen(signature.module),
            reason: "the call before the barrier was launched",
            is_promised: false,
            is_in_step: false,
        }
    }

    /// The call is launched. Gives the siblings, which a verdict names and a post assumes.
    pub fn handle_launch(
        &mut self,
        decision: &Decision,
        (signature, label): (Signature, &Arc<str>),
        partition: Option<Partition>,
    ) -> Option<Siblings> {
        if !self.launched.contains_key(&signature) {
            if self.launched.len() >= MAX_SIGNATURES {
                self.launched.clear();
            }
            self.launched.insert(signature, label.clone());
        }
        let Some(partition) = partition else { return self.siblings().cloned() };
        // The control plane gives the same lists for as long as it knows a partition, and a digest reads every rank.
        let last = self
            .last_named
            .take()
            .filter(|last| last.partition.iter().map(Arc::as_ptr).eq(partition.iter().map(Arc::as_ptr)));
        let named = self.last_named.insert(last.unwrap_or_else(|| Siblings::new(partition))).clone();
        if decision.is_promised {
            self.siblings = Some(named.clone());
        }
        Some(named)
    }

    /// A graph with this group is launched.
    pub fn handle_graph_launch(&mut self, decision: &Decision, partition: Partition) {
        if decision.is_promised {
            self.siblings = Some(Siblings::new(partition));
        }
    }

    /// The arbiter has sent the call to the host.
    pub fn handle_host(&mut self, decision: &Decision) {
        self.unmet += u64::from(decision.is_promised);
    }

    /// Starts, or with `None` ends, a graph that the ranks have agreed on.
    pub fn set_entered(&mut self, partition: Option<Partition>) {
        self.entered = partition.map(Siblings::new);
    }
}

/// How to ask for a split graph's collectives all at once, unless it is better that each asks for itself.
pub fn decide_entry(rules: &Rules, promise: Promise, graph: Digest, groups: &[&Routes]) -> Option<Decision> {
    let votes = |group: &&Routes| !group.spans_world(rules) && !group.is_promised(rules, promise);
    let keeps_promises = groups.iter().all(|group| group.spans_world(rules) || votes(group));
    let is_possible = promise == Promise::None
        && keeps_promises
        && groups.iter().any(votes)
        && groups.iter().all(|group| group.obstacle(rules).is_none() && group.entered.is_none());
    is_possible.then(|| Decision {
        action: Action::Propose(Proposal::Entry { grace: rules.grace() }),
        module: widen(digest((graph, "split"))),
        reason: "one vote covers the graph's collectives",
        is_promised: false,
        is_in_step: false,
    })
}

/// What to try after a graph has been split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// The same graph, with its scalar constants as inputs.
    Lifted,
    /// The collective in the middle on its own, and each side of it as a graph.
    Halves,
    /// Every collective on its own.
    Skinny,
}

/// What the ranks have said of one graph with fused collectives.
#[derive(Default)]
pub struct GraphRoutes {
    /// Each group's partition at the last fused run.
    pub fused: Option<Vec<Digest>>,
    /// Every rank has offered a graph at once, and they were not the same.
    differs: bool,
    was_offered: bool,
    /// At the last split every rank had offered a graph, on whatever groups, and they were not the same.
    met_others: bool,
    /// The ranks may differ from run to run, so an agreement holds for one run only.
    pub is_fickle: bool,
}

impl GraphRoutes {
    /// `None` if the graph is split without asking.
    pub fn decide(
        &self,
        rules: &Rules,
        promise: Promise,
        graph: Digest,
        groups: &[&Routes],
    ) -> Option<Decision> {
        let every_run = rules.handshake == Handshake::Dispatch;
        if groups.iter().any(|group| group.obstacle(rules).is_some()) {
            return None;
        }
        let is_promised = groups.iter().all(|group| group.is_promised(rules, promise));
        let spans_world = groups.iter().any(|group| group.spans_world(rules));
        let is_firm = spans_world || is_promised && groups.iter().all(|group| group.siblings.is_some());
        let (action, reason) = if !is_firm {
            let grace = if self.was_offered { rules.grace() } else { rules.first_meeting() };
            (Action::Propose(Proposal::Entry { grace }), "the siblings may not run this graph")
        } else if self.differs && !every_run && !(self.is_fickle && self.fused.is_some()) {
            return None;
        } else if self.fused.is_some() && !every_run && !self.is_fickle {
            (Action::Post, "every rank has agreed on the graph, and must come to it")
        } else {
            (Action::Propose(Proposal::Graph), "every rank must come to the graph")
        };
        let unmet: Vec<_> = groups
            .iter()
            .map(|group| group.siblings.is_none().then_some([group.unmet, rules.unmet]))
            .collect();
        // A rank that would launch its graph unasked next time must not agree with one that may not hold it then.
        let graph = if self.is_fickle { widen(digest((graph, "fickle"))) } else { graph };
        let module =
            if is_promised && !spans_world { widen(digest((graph, "promised", unmet))) } else { graph };
        Some(Decision { action, module, reason, is_promised, is_in_step: is_promised || spans_world })
    }

    /// Another form is worth a try only if all ranks have come with a graph, and so all try it. `can_be_halved`: it has
    /// several collectives, and none inside a loop or a branch.
    pub fn retry(&self, is_lifted: bool, can_be_halved: bool, spans_world: bool) -> Retry {
        match (self.met_others, is_lifted) {
            (true, false) => Retry::Lifted,
            // Sibling groups may run other programs altogether, whose halves would wait for each other in vain.
            (true, true) if can_be_halved && spans_world => Retry::Halves,
            _ => Retry::Skinny,
        }
    }

    /// The ranks agree. Says whether the partitions differ from those of the last fused run.
    pub fn handle_launch(&mut self, partitions: &[Partition]) -> bool {
        self.was_offered = true;
        let digests = Some(partitions.iter().map(partition_digest).collect());
        std::mem::replace(&mut self.fused, digests) != self.fused
    }

    /// Graphs are known to differ only if every rank has offered one with a group that spans the world. Any other
    /// may be a sibling's own, and the next run may be fused.
    pub fn handle_split(&mut self, sides: &[Side], world_size: usize) {
        let spans_world =
            |offer: &Offer| offer.group_calls.iter().any(|group_call| group_call.members.len() == world_size);
        let counted = sides.iter().filter(|side| is_graph(&side.offer) && spans_world(&side.offer));
        self.was_offered = true;
        let graphs = sides.iter().filter(|side| is_graph(&side.offer));
        self.met_others = sides.len() > 1 && graphs.map(|side| side.ranks.len()).sum::<usize>() == world_size;
        self.differs |= counted.map(|side| side.ranks.len()).sum::<usize>() == world_size;
    }
}

/// A collective's members show a digest of the call, which is never zero.
pub fn is_graph(offer: &Offer) -> bool {
    offer.group_calls.iter().all(|group_call| group_call.digest == Digest::default())
}
