//! Calls sent to the host route, remembered until every member of the group has been told.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::merged::{Call, Claim, MergedOffer, Mode, Terms, evidence};
use super::ranges::Ranges;
use super::wire::{Conflict, Message, Outcome};

struct Ruling {
    reason: Arc<str>,
    /// The claim that led to the ruling, and the terms it came with, unless it was a decline.
    claim: Claim,
    terms: Option<Terms>,
    /// Positions in the group.
    told: Ranges,
}

impl Ruling {
    /// The side that took the host route, to show beside an offer that cannot follow it.
    fn witness(&self) -> MergedOffer {
        let (label, site) = match &self.terms {
            Some(terms) => (format!("{} on the host route", terms.label).into(), terms.site.clone()),
            None => ("a call on the host route".into(), "".into()),
        };
        let mut claim = self.claim.clone();
        claim.present.add(&self.told);
        let terms = Terms { mode: Mode::Firm, attempt: 0, module: [0; 32], label, site };
        MergedOffer { terms, ranks: claim.ranks(), group_calls: vec![vec![claim]] }
    }
}

#[derive(Default)]
pub struct Hosted {
    rulings: BTreeMap<Call, Ruling>,
    /// Ranks that the root can no longer tell anything.
    absent: Ranges,
}

impl Hosted {
    pub fn len(&self) -> usize {
        self.rulings.len()
    }

    /// Sends a call to the host route. Returns whether that is news; if so, standing merged offers need screening.
    pub fn rule(&mut self, claim: &Claim, terms: Option<&Terms>, reason: impl FnOnce() -> Arc<str>) -> bool {
        if self.rulings.contains_key(&claim.call) {
            return false;
        }
        let told = claim.call.members.positions_of(&self.absent);
        let ruling = Ruling { reason: reason(), claim: claim.clone(), terms: terms.cloned(), told };
        self.rulings.insert(claim.call.clone(), ruling);
        true
    }

    /// Notes that the members at `positions` know the call's route.
    pub fn tell(&mut self, call: &Call, positions: &Ranges) {
        if let Some(ruling) = self.rulings.get_mut(call) {
            ruling.told.add(positions);
            if ruling.told.len() == call.members.len() {
                self.rulings.remove(call);
            }
        }
    }

    /// Stops waiting to tell `ranks`.
    pub fn excuse(&mut self, ranks: &Ranges) {
        self.absent.add(ranks);
        self.rulings.retain(|call, ruling| {
            ruling.told.add(&call.members.positions_of(ranks));
            ruling.told.len() < call.members.len()
        });
    }

    /// Answers the ranks of `merged` whose call is on the host route, and takes them out of it.
    pub fn screen(
        &mut self,
        launch: u64,
        merged: &mut MergedOffer,
        out: &mut Vec<Message>,
    ) -> Result<(), Conflict> {
        let mut by_reason: BTreeMap<Arc<str>, Ranges> = BTreeMap::new();
        let mut evicted = Ranges::default();
        let mut witnesses = Vec::new();
        for claim in merged.claims() {
            let Some(ruling) = self.rulings.get(&claim.call) else { continue };
            if merged.terms.mode.is_vote() || merged.terms.mode == Mode::Firm {
                by_reason.entry(ruling.reason.clone()).or_default().add(&claim.ranks());
                self.tell(&claim.call, &claim.present);
            } else if !claim.present.minus(&ruling.told).is_empty() {
                evicted.add(&claim.call.members.ranks_at(&claim.present.minus(&ruling.told)));
                witnesses.push(ruling.witness());
            }
        }
        let attempt = merged.terms.attempt;
        if !witnesses.is_empty() {
            witnesses.push(merged.clone());
            let offers = evidence(&witnesses);
            if merged.terms.mode == Mode::Posted {
                return Err(Conflict { launch, offers });
            }
            // The other members wait for these ranks on the host route, and will not offer until they come.
            out.push(Message::Reply {
                launch,
                attempt,
                ranks: evicted.clone(),
                outcome: Outcome::Split(offers),
            });
        }
        for (reason, ranks) in by_reason {
            evicted.add(&ranks);
            out.push(Message::Reply { launch, attempt, ranks, outcome: Outcome::Host(reason) });
        }
        if !evicted.is_empty() {
            merged.remove(&evicted);
        }
        Ok(())
    }
}
