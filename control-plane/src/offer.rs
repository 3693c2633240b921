//! What a rank offers for a launch, and what it can be told.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tpu_dist_collectives::{WorldRank, name_ranks};

use crate::proto::members::{self, Members};

/// A 256-bit hash.
pub type Digest = [u8; 32];

/// Sibling groups that tile the world, each in group order, sorted by their smallest member.
pub type Partition = Vec<Arc<[WorldRank]>>;

/// The digest that [`GroupCall::assumed`] is compared with.
pub fn partition_digest(partition: &Partition) -> Digest {
    members::digest(&partition.iter().map(|group| Members::new(group)).collect::<Vec<_>>())
}

/// A rank's place in one group for one call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupCall {
    /// The group's name, the same on all members. Siblings may share it: a group is its name and members.
    pub group: Arc<str>,
    /// The members in group order, the offering rank among them. Reusing one `Arc` saves coding it again.
    pub members: Arc<[WorldRank]>,
    /// The call's number within the group.
    pub call: u64,
    /// What the members must share beyond the module, such as the root of a broadcast.
    pub digest: Digest,
    /// The [`partition_digest`] that the rank has already built its module for.
    pub assumed: Option<Digest>,
}

/// What a rank can do if the others offer something else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proposal {
    /// Nothing: disagreement is a [`Failure::Mismatch`].
    Firm,
    /// Take the host route. The offer has exactly one group call.
    Vote {
        /// How long after the group's first offer of this call to stop waiting for its siblings.
        grace: Option<Duration>,
    },
    /// Split the graph and offer its collectives one by one.
    Graph,
    /// A vote for a call that the siblings are promised to make. Other votes give way to it.
    Promised {
        /// As in [`Proposal::Vote`].
        grace: Option<Duration>,
    },
    /// A graph that the siblings may not run at all. It is split on the evidence that a vote gives way to.
    Entry {
        /// As in [`Proposal::Vote`].
        grace: Option<Duration>,
    },
}

impl Proposal {
    /// After how long it gets a verdict even if other ranks stay away.
    pub fn grace(self) -> Option<Duration> {
        match self {
            Self::Vote { grace } | Self::Promised { grace } | Self::Entry { grace } => grace,
            Self::Firm | Self::Graph => None,
        }
    }
}

/// What a rank means to launch next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The fingerprint of the module, which must be equal on every rank.
    pub module: Digest,
    /// One for a collective; for a graph, one for each group it uses, in the same order on every rank.
    pub group_calls: Vec<GroupCall>,
    /// The call in words, for messages. Never compared; cut at 64 KiB.
    pub label: Arc<str>,
    /// The source line, for messages. Never compared; cut at 64 KiB.
    pub site: Arc<str>,
}

/// Ranks that offered the same module and group calls.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Side {
    /// The ranks, in ascending order.
    pub ranks: Vec<WorldRank>,
    /// Their offer, with the label and site of the first of them. The module is all zeros on a side that
    /// took the host route.
    pub offer: Offer,
}

/// The answer to a proposal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Every rank agrees. The proposal has taken the next launch number.
    Launch {
        /// For each group call, its group and all siblings.
        partitions: Vec<Partition>,
    },
    /// Every member of the group takes the host route for this call.
    Host {
        /// Why, as a clause for a warning.
        reason: String,
    },
    /// The ranks hold different graphs.
    Split {
        /// Who offered what, sorted by first rank.
        sides: Vec<Side>,
    },
}

/// Why launches cannot go on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// Ranks are committed to different things. Every rank is told.
    Mismatch {
        /// The launch from which results are undefined.
        launch: u64,
        /// Who offered what, sorted by first rank. Ranks that had not offered are on no side.
        sides: Vec<Side>,
    },
    /// This rank is committed to a launch that needs a rank that is gone.
    Gone {
        /// The rank that is gone.
        rank: WorldRank,
        /// The launch that cannot happen.
        launch: u64,
        /// Whether that rank said goodbye.
        clean: bool,
    },
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mismatch { launch, sides } => {
                write!(f, "launch #{launch} does not match")?;
                sides.iter().try_for_each(|Side { ranks, offer }| {
                    write!(f, "\n  {}  {}  {}", name_ranks(ranks.iter().copied()), offer.label, offer.site)
                })
            }
            Self::Gone { rank, launch, clean } => {
                write!(f, "launch #{launch} needs rank {rank}, which {}", fate(*clean))
            }
        }
    }
}

impl std::error::Error for Failure {}

/// What became of a rank that is gone, as a predicate.
pub(crate) fn fate(clean: bool) -> &'static str {
    if clean { "has left the job" } else { "was lost" }
}
