//! A rank's own offers: their numbers, the proposal it waits on, and its first failure.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use tpu_dist_collectives::WorldRank;

use super::ledger::SUMMARY_WAIT;
use super::members::Members;
use super::merged::{Call, Claim, MergedOffer, Mode, Terms, clip, sides};
use super::node::Event;
use super::partitions::{Named, Partitions};
use super::ranges::Ranges;
use super::summary::Summary;
use super::wire::{Batch, Conflict, Departure, Outcome};
use crate::{Failure, GroupCall, Offer, Verdict};

const MAX_TEXT_BYTES: usize = 64 << 10;
const MAX_CODED_GROUPS: usize = 256;

/// A member list with its code. Holding the list keeps its address from being reused.
struct Coded {
    list: Arc<[WorldRank]>,
    members: Members,
    position: u32,
}

pub struct Own {
    rank: WorldRank,
    world: u32,
    pub launches: u64,
    pub confirmed: u64,
    attempt: u64,
    /// The proposal for launch `launches`, with the caller's token.
    pending: Option<(u64, MergedOffer)>,
    /// Only a summary of that proposal has been sent.
    is_summarized: bool,
    /// The launches to come for which the root takes no summary.
    spelt_out: BTreeSet<u64>,
    /// The groups whose last proposal was launched. Their next is likely to be too, so a summary of it is sent.
    in_step: BTreeSet<Members>,
    pub failure: Option<Failure>,
    /// A mismatch ends everything, whereas votes still get the host route after a rank is gone.
    halted: bool,
    /// The departure with the lowest limit.
    pub end: Option<Departure>,
    /// The departure that took the way to the root.
    pub cut: Option<Departure>,
    /// By the address of the list.
    coded: HashMap<usize, Coded>,
    partitions: Partitions,
    pub events: VecDeque<Event>,
}

impl Own {
    pub fn new(rank: WorldRank, world: u32) -> Self {
        Self {
            rank,
            world,
            launches: 0,
            confirmed: 0,
            attempt: 0,
            pending: None,
            is_summarized: false,
            spelt_out: BTreeSet::new(),
            in_step: BTreeSet::new(),
            failure: None,
            halted: false,
            end: None,
            cut: None,
            coded: HashMap::new(),
            partitions: Partitions::default(),
            events: VecDeque::new(),
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.pending.is_some()
    }

    /// Takes the next launch number, and returns the merged offer to send for it, if any.
    pub fn post(&mut self, offer: &Offer) -> Result<Option<(u64, MergedOffer)>, Conflict> {
        let launch = self.launches;
        if let Some(end) = self.end.filter(|end| launch >= end.limit) {
            self.fail(end.failure(launch));
        }
        if self.failure.is_some() {
            return Ok(None);
        }
        let merged = self.merged(offer, Mode::Posted)?;
        self.take_number();
        Ok(self.cut.is_none().then_some((launch, merged)))
    }

    /// Returns what to send, which is nothing if the proposal is answered here. A conflict leaves it to the caller.
    pub fn propose(&mut self, token: u64, offer: &Offer, mode: Mode) -> Result<Batch, Conflict> {
        if self.halted || (self.failure.is_some() && !mode.yields()) {
            self.refuse(token);
            return Ok(Batch::default());
        }
        let merged = self.merged(offer, mode)?;
        self.pending = Some((token, merged.clone()));
        if let Some(cut) = self.cut {
            self.strand(cut, true);
            return Ok(Batch::default());
        }
        self.is_summarized = self.may_summarize(&merged);
        if self.is_summarized {
            return Ok(Batch { summaries: vec![(self.launches, Summary::of(&merged))], ..Batch::default() });
        }
        Ok(Batch::of(vec![(self.launches, merged)]))
    }

    /// Offers for the world alone merge into one claim as they are. A short grace must not be outlasted by a summary.
    fn may_summarize(&self, merged: &MergedOffer) -> bool {
        merged.terms.attempt == 0
            && !self.spelt_out.contains(&self.launches)
            && merged.terms.mode.grace().is_none_or(|grace| grace >= SUMMARY_WAIT)
            && merged.claims().any(|claim| claim.call.members.len() < self.world)
            && merged.claims().all(|claim| self.in_step.contains(&claim.call.members))
    }

    pub fn handle_spell_out(&mut self, launch: u64) {
        self.spelt_out.insert(launch);
        self.spelt_out = self.spelt_out.split_off(&self.launches);
    }

    /// The pending proposal, once, if its summary no longer counts.
    pub fn spell_out(&mut self) -> Option<Batch> {
        let is_due = self.is_summarized && self.spelt_out.contains(&self.launches);
        let (_, merged) = self.pending.as_ref().filter(|_| is_due)?;
        self.is_summarized = false;
        Some(Batch::of(vec![(self.launches, merged.clone())]))
    }

    /// Answers at once: no launch of this call can be confirmed without this rank's offer.
    pub fn decline(&mut self, token: u64, group_call: &GroupCall) -> Option<Claim> {
        if self.halted {
            self.refuse(token);
            return None;
        }
        let reason = format!("rank {} asked for the host route", self.rank);
        self.events.push_back(Event::Verdict { token, result: Ok(Verdict::Host { reason }) });
        self.claim(group_call)
    }

    /// Answers a request with this rank's failure.
    pub fn refuse(&mut self, token: u64) {
        self.events
            .extend(self.failure.clone().map(|failure| Event::Verdict { token, result: Err(failure) }));
    }

    pub fn handle_confirmed(&mut self, count: u64, named: Option<&[Named]>) {
        self.confirmed = self.confirmed.max(count);
        let Some(named) = named else { return };
        // Links keep their order, so a reply to an earlier attempt would have come before this.
        if self.pending.is_none() || count.checked_sub(1) != Some(self.launches) {
            return named.iter().for_each(|named| self.partitions.learn(named));
        }
        // Looking a group up only pays when it is the whole world.
        let expand = |members: &Members| {
            let mut own = self.coded.values().take_while(|_| members.len() == self.world);
            own.find(|coded| coded.members == *members)
                .map_or_else(|| members.expand(), |coded| coded.list.clone())
        };
        let partitions = named.iter().map(|named| {
            self.partitions.learn(named);
            self.partitions.get(named, expand)
        });
        if let Some(partitions) = partitions.collect() {
            self.resolve(Ok(Verdict::Launch { partitions }));
            self.take_number();
        }
    }

    pub fn handle_agreement(&mut self, launch: u64) {
        self.launches = launch;
        self.take_number();
        // A proposal that comes here next has failed on the board, and so would its summary.
        self.in_step.clear();
        if let Some(end) = self.end {
            self.handle_gone(end);
        }
    }

    pub fn handle_reply(&mut self, launch: u64, attempt: u64, outcome: &Outcome) {
        if self.pending.is_none() || (launch, attempt) != (self.launches, self.attempt) {
            return;
        }
        let result = match outcome {
            Outcome::Host(reason) => Ok(Verdict::Host { reason: reason.to_string() }),
            Outcome::Split(offers) => Ok(Verdict::Split { sides: sides(offers) }),
            Outcome::Gone(departure) => Err(self.fail(departure.failure(launch))),
        };
        self.resolve(result);
    }

    pub fn handle_gone(&mut self, departure: Departure) {
        departure.lower(&mut self.end);
        if self.launches > departure.limit {
            self.fail(departure.failure(departure.limit));
        }
    }

    /// The root is out of reach. It cannot have confirmed a launch from `unconfirmed` on.
    pub fn handle_cut(&mut self, departure: Departure, unconfirmed: Option<u64>) {
        let earlier = self.end.map(|end| end.limit);
        let undecided = unconfirmed.into_iter().chain(earlier).any(|limit| self.launches >= limit);
        self.handle_gone(departure);
        self.cut.get_or_insert(departure);
        self.strand(departure, undecided);
    }

    /// Returns whether this is the first mismatch.
    pub fn handle_conflict(&mut self, conflict: &Conflict) -> bool {
        if std::mem::replace(&mut self.halted, true) {
            return false;
        }
        let failure =
            self.fail(Failure::Mismatch { launch: conflict.launch, sides: sides(&conflict.offers) });
        self.resolve(Err(failure));
        true
    }

    /// Answers the pending proposal without the root. Unless its launch is known to be `undecided`, other
    /// members may have been told to launch, and then even a vote must not take the host route.
    fn strand(&mut self, cut: Departure, undecided: bool) {
        let Some((_, merged)) = &self.pending else { return };
        let result = match self.end.filter(|end| self.launches >= end.limit) {
            Some(end) if undecided && merged.terms.mode.is_vote() => {
                Ok(Verdict::Host { reason: end.reason().to_string() })
            }
            Some(_) if undecided && merged.terms.mode.is_entry() => Ok(Verdict::Split { sides: Vec::new() }),
            end => Err(self.fail(end.unwrap_or(cut).failure(self.launches))),
        };
        self.resolve(result);
    }

    fn resolve(&mut self, result: Result<Verdict, Failure>) {
        let Some((token, merged)) = self.pending.take() else { return };
        if self.in_step.len() >= MAX_CODED_GROUPS {
            self.in_step.clear();
        }
        for Claim { call, .. } in merged.group_calls.into_iter().flatten() {
            match result {
                Ok(Verdict::Launch { .. }) => self.in_step.insert(call.members),
                _ => self.in_step.remove(&call.members),
            };
        }
        self.attempt += 1;
        self.events.push_back(Event::Verdict { token, result });
    }

    fn take_number(&mut self) {
        (self.launches, self.attempt) = (self.launches + 1, 0);
    }

    /// Returns the first failure, which is this one if there was none.
    fn fail(&mut self, failure: Failure) -> Failure {
        if self.failure.is_none() {
            self.events.push_back(Event::Failed(failure.clone()));
        }
        self.failure.get_or_insert(failure).clone()
    }

    /// An offer that can never agree with anything, or that overtakes a proposal, is a conflict by itself.
    fn merged(&mut self, offer: &Offer, mode: Mode) -> Result<MergedOffer, Conflict> {
        let (label, site) = (clip(&offer.label, MAX_TEXT_BYTES), clip(&offer.site, MAX_TEXT_BYTES));
        let terms = Terms { mode, attempt: self.attempt, module: offer.module, label, site };
        let group_calls: Option<Vec<_>> =
            offer.group_calls.iter().map(|group_call| Some(vec![self.claim(group_call)?])).collect();
        let flaw = match &group_calls {
            None => Some("with a group that does not hold this rank or lies outside the world"),
            Some(group_calls) if mode.is_vote() && group_calls.len() != 1 => {
                Some("as a vote without exactly one group call")
            }
            Some(_) => self.pending.is_some().then_some("while an earlier proposal was unanswered"),
        };
        let mut merged = MergedOffer {
            terms,
            ranks: Ranges::one(self.rank.0),
            group_calls: group_calls.unwrap_or_default(),
        };
        let Some(flaw) = flaw else { return Ok(merged) };
        merged.terms.mode = Mode::Firm;
        merged.terms.label = format!("{} (offered {flaw})", merged.terms.label).into();
        Err(Conflict { launch: self.launches, offers: vec![merged] })
    }

    fn claim(&mut self, group_call: &GroupCall) -> Option<Claim> {
        let address = group_call.members.as_ptr().addr();
        if !self.coded.contains_key(&address) {
            let members =
                Some(Members::new(&group_call.members)).filter(|members| members.fits(self.world))?;
            let position = group_call.members.iter().position(|&rank| rank == self.rank)? as u32;
            if self.coded.len() == MAX_CODED_GROUPS {
                self.coded.clear();
            }
            self.coded.insert(address, Coded { list: group_call.members.clone(), members, position });
        }
        let Coded { members, position, .. } = &self.coded[&address];
        let call =
            Call { members: members.clone(), group: group_call.group.clone(), number: group_call.call };
        Some(Claim {
            call,
            digest: group_call.digest,
            assumed: group_call.assumed,
            present: Ranges::one(*position),
        })
    }
}
