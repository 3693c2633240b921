//! Picks one of the ranks that want to do the same thing, such as to diagnose a stall.
//!
//! A candidacy climbs to the lowest rank that has all possible candidates below it. Each rank on the way passes
//! on only the first that it sees, so a link carries one message each way however many ranks stand.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use super::after;
use super::links::Links;
use super::ranges::Ranges;
use super::wire::Message;

#[derive(Debug, Serialize, Deserialize)]
pub struct Candidacy {
    pub topic: u128,
    /// The ranks that may stand.
    pub among: Ranges,
    /// For how long later candidates lose.
    pub term: Duration,
}

#[derive(Clone, Copy)]
pub enum Candidate {
    /// This rank, with its caller's token.
    Own(u64),
    /// A rank that lies the way of this neighbour.
    Below(WorldRank),
}

struct Term {
    until: Instant,
    /// Who is yet to hear the result.
    waiting: Option<Candidate>,
}

#[derive(Default)]
pub struct Elections {
    terms: BTreeMap<u128, Term>,
    /// How many terms there were after the last sweep.
    swept: usize,
}

impl Elections {
    /// Gives this rank's own result, with its token, if there is one now.
    pub fn handle_candidacy(
        &mut self,
        candidate: Candidate,
        candidacy: Candidacy,
        links: &mut Links,
        now: Instant,
    ) -> Option<(u64, bool)> {
        if self.terms.len() > 2 * self.swept {
            self.terms.retain(|_, term| term.until > now);
            self.swept = self.terms.len();
        }
        let topic = candidacy.topic;
        if self.terms.get(&topic).is_some_and(|term| term.until > now) {
            return tell(candidate, topic, false, links);
        }
        let upward = links.upward().filter(|link| !link.silent && link.reach.overlaps(&candidacy.among));
        let upward = upward.map(|link| link.rank);
        self.terms
            .insert(topic, Term { until: after(now, candidacy.term), waiting: upward.and(Some(candidate)) });
        match upward {
            Some(upward) => {
                links.send(upward, Message::Candidacy(candidacy).encode());
                None
            }
            None => tell(candidate, topic, true, links),
        }
    }

    pub fn handle_result(&mut self, topic: u128, won: bool, links: &mut Links) -> Option<(u64, bool)> {
        tell(self.terms.get_mut(&topic)?.waiting.take()?, topic, won, links)
    }
}

fn tell(candidate: Candidate, topic: u128, won: bool, links: &mut Links) -> Option<(u64, bool)> {
    match candidate {
        Candidate::Own(token) => Some((token, won)),
        Candidate::Below(neighbour) => {
            links.send(neighbour, Message::Elected { topic, won }.encode());
            None
        }
    }
}
