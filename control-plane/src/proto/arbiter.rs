//! Decides who gives way while the offers for a launch do not agree. It is the only place where a call that
//! asked for the device is sent to the host.
//!
//! An offer gives way on evidence: another rank has offered something else, waits for this one elsewhere, or
//! has stayed away for a whole grace. Of two that differ, the one that holds the other up gives way, so that
//! ranks that have fallen behind catch up with the rest.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::merged::{Call, Claim, MergedOffer, Mode, Terms, clip};
use super::phase::Phase;
use super::ranges::Ranges;
use super::{after, agreement};
use crate::Digest;

/// The offers that stand for one launch.
#[derive(Default)]
pub struct Round {
    pub offers: Vec<MergedOffer>,
    pub offered: Ranges,
    /// When each call that may yet give way was first offered.
    pub since: BTreeMap<Call, Instant>,
}

impl Round {
    /// Brings the rest in line after ranks were taken out of `offers`.
    pub fn recount(&mut self) {
        self.offers.retain(|merged| !merged.ranks.is_empty());
        self.offered = Ranges::default();
        self.offers.iter().for_each(|merged| self.offered.add(&merged.ranks));
        self.since.retain(|call, _| self.offers.iter().any(|merged| merged.has(call)));
    }

    /// The ranks that wait for a verdict, and would give way to a rank that waits for them.
    pub fn voters(&self) -> Ranges {
        let mut voters = Ranges::default();
        self.offers
            .iter()
            .filter(|merged| merged.terms.mode.yields())
            .for_each(|merged| voters.add(&merged.ranks));
        voters
    }

    /// When the grace of each offer that has one ends, with the call that it is for.
    pub fn graces(&self) -> impl Iterator<Item = (&Terms, &Call, Instant)> {
        self.offers.iter().flat_map(|merged| {
            merged.claims().filter_map(|claim| {
                let (since, grace) = (self.since.get(&claim.call)?, merged.terms.mode.grace()?);
                Some((&merged.terms, &claim.call, after(*since, grace)))
            })
        })
    }

    fn has(&self, test: impl Fn(Mode) -> bool) -> bool {
        self.offers.iter().any(|merged| test(merged.terms.mode))
    }

    /// The calls that can still take the host route. One that a member has posted is on the device for good.
    fn votes(&self) -> Vec<Vote<'_>> {
        let mut votes = BTreeMap::new();
        for merged in self.offers.iter().filter(|merged| merged.terms.mode.is_vote()) {
            for claim in merged.claims() {
                let members = claim.call.members.ranks_at(&Ranges::below(claim.call.members.len()));
                votes.insert(
                    &claim.call,
                    Vote { claim, terms: &merged.terms, absent: members.clone(), members },
                );
            }
        }
        for merged in self.offers.iter().filter(|merged| !merged.terms.mode.is_graph()) {
            for claim in merged.claims() {
                if merged.terms.mode == Mode::Posted {
                    votes.remove(&claim.call);
                } else if let Some(vote) = votes.get_mut(&claim.call) {
                    vote.absent = vote.absent.minus(&claim.ranks());
                }
            }
        }
        votes.into_values().collect()
    }

    fn difference(&self) -> Arc<str> {
        let first = &self.offers[0];
        match self.offers.iter().find(|merged| merged.terms.module != first.terms.module) {
            Some(other) => {
                let [a, b] = [first, other]
                    .map(|merged| format!("{} on {}", clip(&merged.terms.label, 200), merged.ranks));
                format!("the ranks make different calls ({a}; {b})").into()
            }
            None => "the groups that make this call do not split the world into equal, matching parts".into(),
        }
    }
}

/// One call of one group that has asked for the device.
#[derive(Clone)]
pub struct Vote<'a> {
    pub claim: &'a Claim,
    pub terms: &'a Terms,
    pub members: Ranges,
    /// The members that have yet to make it. While there are any, the others lose nothing by waiting.
    absent: Ranges,
}

impl Vote<'_> {
    fn is_complete(&self) -> bool {
        self.absent.is_empty()
    }

    /// Whether this call cannot launch before `other` has, and `other` will not give way to it.
    fn is_outranked_by(&self, other: &MergedOffer) -> bool {
        let outranks = match other.terms.mode {
            Mode::Firm | Mode::Posted => true,
            Mode::Promised(_) => matches!(self.terms.mode, Mode::Vote(_)),
            Mode::Vote(_) | Mode::Entry(_) | Mode::Graph => false,
        };
        outranks && other.terms.module != self.terms.module
    }
}

/// Who leaves a round, and why.
pub enum Ruling<'a> {
    /// The graphs whose mode passes the test are split.
    Split(fn(Mode) -> bool, Arc<str>),
    /// These calls take the host route.
    Host(Vec<Vote<'a>>, Arc<str>),
}

/// What has happened, to make the arbiter look at a round.
#[derive(Clone, Copy)]
pub enum Occasion<'a> {
    /// More offers have come.
    Offers,
    /// The round has stood for a while.
    Time(Instant),
    /// These ranks wait, outside the ledger, for some of its voters.
    Blocked(&'a Ranges),
}

#[derive(Default)]
pub struct Arbiter {
    world: u32,
    /// Ranks that a vote gave up on, and that have not been heard from since. No vote waits for them again.
    away: Ranges,
    phase: Phase,
}

impl Arbiter {
    pub fn new(world: u32) -> Self {
        Self { world, ..Self::default() }
    }

    /// These ranks have made an offer, or have stopped waiting.
    pub fn handle_back(&mut self, ranks: &Ranges) {
        if !self.away.is_empty() {
            self.away = self.away.minus(ranks);
        }
    }

    /// Whether a vote would give way at once, for lack of some rank.
    pub fn has_given_up(&self) -> bool {
        !self.away.is_empty()
    }

    /// `mode` is the least of the launch's offers, and `spans_world` says whether one of its groups is the world.
    pub fn handle_launch(&mut self, mode: Mode, module: Digest, spans_world: bool) {
        match mode {
            Mode::Vote(_) | Mode::Entry(_) => self.phase.handle_launch(Some(module)),
            // The calls inside a graph show no more than the entry into it did.
            Mode::Firm | Mode::Posted if !spans_world => {}
            _ => self.phase.handle_launch(None),
        }
    }

    pub fn handle_host(&mut self, vote: &Vote) {
        if let Mode::Promised(_) = vote.terms.mode {
            self.phase.handle_given_way(vote);
        }
    }

    /// Who gives way in a round that some rank has yet to make an offer for, if anyone does.
    pub fn review<'a>(&mut self, round: &'a Round, occasion: Occasion) -> Option<Ruling<'a>> {
        let missing = Ranges::below(self.world).minus(&round.offered);
        let away = self.away.intersection(&missing);
        let is_routine = matches!(occasion, Occasion::Offers);
        if is_routine && away.is_empty() && agreement::common_group_calls(&round.offers).is_some() {
            return None;
        }
        let votes = round.votes();
        if agreement::conflict(&round.offers, self.world) {
            // Graphs that differ only among themselves wait, so that every rank is told of all the sides.
            if round.has(Mode::is_entry) && round.has(|mode| !mode.is_graph()) {
                return Some(Ruling::Split(Mode::is_entry, round.difference()));
            }
            let mut leaving = holding_up(&votes, round);
            // The ranks that are on their way may yet show which side is behind.
            if leaving.is_empty() && !is_routine && votes.iter().any(Vote::is_complete) {
                leaving = self.phase.pick_leaving(votes.clone());
            }
            if !leaving.is_empty() {
                return Some(Ruling::Host(leaving, round.difference()));
            }
        }
        match occasion {
            Occasion::Blocked(ranks) if ranks.overlaps(&missing) => {
                let blocked = ranks.intersection(&missing);
                self.away.add(&blocked);
                return release(round, votes, format!("it holds up another call, on {blocked}"));
            }
            Occasion::Time(now) => {
                let due: BTreeMap<&Call, &Terms> = round
                    .graces()
                    .filter(|(.., end)| *end <= now)
                    .map(|(terms, call, _)| (call, terms))
                    .collect();
                if let Some(grace) = due.values().find_map(|terms| terms.mode.grace()) {
                    let reason = format!("{missing} did not make a matching call within {grace:?}").into();
                    let late =
                        votes.iter().filter(|vote| due.contains_key(&vote.claim.call)).cloned().collect();
                    let ruling = match due.values().any(|terms| terms.mode.is_entry()) {
                        true => Some(Ruling::Split(Mode::is_entry, reason)),
                        false => host(late, reason),
                    };
                    if ruling.is_some() {
                        self.away.add(&missing);
                        return ruling;
                    }
                }
            }
            _ => {}
        }
        if away.is_empty() {
            return None;
        }
        let complete = votes.into_iter().filter(Vote::is_complete).collect();
        release(round, complete, format!("nothing has come from {away} since the last call was given up"))
    }

    /// Who gives way in a round for which all ranks have made offers that differ. `None` is a mismatch.
    pub fn settle<'a>(&mut self, round: &'a Round) -> Option<Ruling<'a>> {
        if round.has(Mode::is_graph) {
            return Some(Ruling::Split(Mode::is_graph, round.difference()));
        }
        let votes = round.votes();
        let leaving = holding_up(&votes, round);
        host(if leaving.is_empty() { self.phase.pick_leaving(votes) } else { leaving }, round.difference())
    }
}

/// The calls that could run on the host now, and that some other offer is waiting for.
fn holding_up<'a>(votes: &[Vote<'a>], round: &Round) -> Vec<Vote<'a>> {
    let mut awaited = Ranges::default();
    votes.iter().for_each(|vote| awaited.add(&vote.absent));
    let holds_up = |vote: &&Vote| {
        vote.members.overlaps(&awaited) || round.offers.iter().any(|other| vote.is_outranked_by(other))
    };
    votes.iter().filter(|vote| vote.is_complete()).filter(holds_up).cloned().collect()
}

fn host(votes: Vec<Vote>, reason: Arc<str>) -> Option<Ruling> {
    (!votes.is_empty()).then_some(Ruling::Host(votes, reason))
}

/// Lets the round's entries into a graph go, or else `votes`.
fn release<'a>(round: &Round, votes: Vec<Vote<'a>>, reason: String) -> Option<Ruling<'a>> {
    if round.has(Mode::is_entry) {
        return Some(Ruling::Split(Mode::is_entry, reason.into()));
    }
    host(votes, reason.into())
}
