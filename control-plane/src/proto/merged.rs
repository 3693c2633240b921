//! Offers in the form in which they merge.
//!
//! A merged offer keeps each group call index apart. On a 2-D mesh no two ranks have the same pair of group calls, yet their
//! merged offer has only one claim for each row and one for each column.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use super::members::Members;
use super::ranges::Ranges;
use crate::{Digest, GroupCall, Offer, Proposal, Side};

/// A proposal, with offers that nobody waits on told apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Mode {
    Vote(Option<Duration>),
    Promised(Option<Duration>),
    Entry(Option<Duration>),
    Firm,
    Posted,
    Graph,
}

impl From<Proposal> for Mode {
    fn from(proposal: Proposal) -> Self {
        match proposal {
            Proposal::Firm => Self::Firm,
            Proposal::Vote { grace } => Self::Vote(grace),
            Proposal::Graph => Self::Graph,
            Proposal::Promised { grace } => Self::Promised(grace),
            Proposal::Entry { grace } => Self::Entry(grace),
        }
    }
}

impl Mode {
    pub fn is_vote(self) -> bool {
        matches!(self, Self::Vote(_) | Self::Promised(_))
    }

    pub fn is_entry(self) -> bool {
        matches!(self, Self::Entry(_))
    }

    pub fn is_graph(self) -> bool {
        matches!(self, Self::Entry(_) | Self::Graph)
    }

    /// Whether it can leave the ledger before every rank has made an offer.
    pub fn yields(self) -> bool {
        self.is_vote() || self.is_entry()
    }

    pub fn grace(self) -> Option<Duration> {
        match self {
            Self::Vote(grace) | Self::Promised(grace) | Self::Entry(grace) => grace,
            Self::Firm | Self::Posted | Self::Graph => None,
        }
    }
}

/// One call of one group: the thing that gets a route.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Call {
    pub members: Members,
    pub group: Arc<str>,
    pub number: u64,
}

/// A group call, and which of its members show it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub call: Call,
    pub digest: Digest,
    pub assumed: Option<Digest>,
    /// Positions in the group, which stay one range where strided ranks would not.
    pub present: Ranges,
}

impl Claim {
    pub fn order(&self, other: &Self) -> Ordering {
        (&self.call, &self.digest, &self.assumed).cmp(&(&other.call, &other.digest, &other.assumed))
    }

    pub fn ranks(&self) -> Ranges {
        self.call.members.ranks_at(&self.present)
    }

    pub fn fits(&self, world: u32) -> bool {
        self.call.members.fits(world)
            && !self.present.is_empty()
            && self.present.fits(self.call.members.len())
    }

    /// Adds this claim to a list kept in `order`.
    pub fn merge_into(self, claims: &mut Vec<Self>) {
        match claims.binary_search_by(|claim| claim.order(&self)) {
            Ok(index) => claims[index].present.add(&self.present),
            Err(index) => claims.insert(index, self),
        }
    }

    fn group_call(&self) -> GroupCall {
        let Call { members, group, number } = &self.call;
        GroupCall {
            group: group.clone(),
            members: members.expand(),
            call: *number,
            digest: self.digest,
            assumed: self.assumed,
        }
    }
}

/// What offers must have in common to travel as one merged offer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Terms {
    pub mode: Mode,
    /// How many earlier offers of these ranks for the same launch have left the ledger.
    pub attempt: u64,
    pub module: Digest,
    pub label: Arc<str>,
    pub site: Arc<str>,
}

/// The offers of some ranks for one launch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MergedOffer {
    pub terms: Terms,
    pub ranks: Ranges,
    /// For each group call index, claims in `Claim::order`. Each rank is in exactly one of them.
    pub group_calls: Vec<Vec<Claim>>,
}

impl MergedOffer {
    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.group_calls.iter().flatten()
    }

    pub fn has(&self, call: &Call) -> bool {
        self.group_calls.iter().any(|claims| claims.binary_search_by(|claim| claim.call.cmp(call)).is_ok())
    }

    pub fn fits(&self, world: u32) -> bool {
        !self.ranks.is_empty()
            && self.ranks.fits(world)
            && (!self.terms.mode.is_vote() || self.group_calls.len() == 1)
            && self.claims().all(|claim| claim.fits(world))
    }

    /// Adds this merged offer to the sorted merged offers of its launch.
    pub fn merge_into(self, offers: &mut Vec<Self>) {
        match offers.binary_search_by(|merged| {
            (&merged.terms, merged.group_calls.len()).cmp(&(&self.terms, self.group_calls.len()))
        }) {
            Ok(index) => {
                let merged = &mut offers[index];
                merged.ranks.add(&self.ranks);
                for (claims, more) in merged.group_calls.iter_mut().zip(self.group_calls) {
                    more.into_iter().for_each(|claim| claim.merge_into(claims));
                }
            }
            Err(index) => {
                // Most launches only ever have one merged offer, and tens of thousands of launches may be open.
                if offers.is_empty() {
                    offers.reserve_exact(1);
                }
                offers.insert(index, self);
            }
        }
    }

    pub fn remove(&mut self, ranks: &Ranges) {
        self.ranks = self.ranks.minus(ranks);
        for claims in &mut self.group_calls {
            claims.retain_mut(|claim| {
                claim.present = claim.present.minus(&claim.call.members.positions_of(ranks));
                !claim.present.is_empty()
            });
        }
    }
}

/// `text`, cut to at most `bytes` bytes.
pub fn clip(text: &Arc<str>, bytes: usize) -> Arc<str> {
    if text.len() <= bytes {
        return text.clone();
    }
    let end = (0..=bytes).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    text[..end].into()
}

/// Copies of `offers` to show to every rank, with text cut so that thousands of them fit in one message.
pub fn evidence(offers: &[MergedOffer]) -> Vec<MergedOffer> {
    let share = (2 << 20) / offers.len().max(1);
    let mut offers = offers.to_vec();
    for MergedOffer { terms, .. } in &mut offers {
        (terms.label, terms.site) = (clip(&terms.label, share), clip(&terms.site, share));
    }
    offers
}

/// Sorts the ranks of `offers` by what they offered.
pub fn sides(offers: &[MergedOffer]) -> Vec<Side> {
    // Equal claims of different merged offers get one number, and their members are expanded once.
    let mut numbers = BTreeMap::new();
    let mut group_calls = Vec::new();
    let mut by_rank: Vec<(u32, &Terms, Vec<usize>)> = Vec::new();
    for merged in offers {
        let mut held: BTreeMap<u32, Vec<usize>> =
            merged.ranks.iter().map(|rank| (rank, Vec::new())).collect();
        for claim in merged.claims() {
            let number = *numbers.entry((&claim.call, claim.digest, claim.assumed)).or_insert_with(|| {
                group_calls.push(claim.group_call());
                group_calls.len() - 1
            });
            for position in claim.present.iter() {
                let rank = group_calls[number].members[position as usize];
                held.entry(rank.0).and_modify(|held| held.push(number));
            }
        }
        by_rank.extend(held.into_iter().map(|(rank, held)| (rank, &merged.terms, held)));
    }
    by_rank.sort_by_key(|offer| offer.0);

    let mut indices = BTreeMap::new();
    let mut sides: Vec<Side> = Vec::new();
    for (rank, Terms { module, label, site, .. }, held) in by_rank {
        let index = *indices.entry((module, held)).or_insert_with_key(|(_, held)| {
            let group_calls = held.iter().map(|&number| group_calls[number].clone()).collect();
            let offer = Offer { module: *module, group_calls, label: label.clone(), site: site.clone() };
            sides.push(Side { ranks: Vec::new(), offer });
            sides.len() - 1
        });
        sides[index].ranks.push(WorldRank(rank));
    }
    sides
}
