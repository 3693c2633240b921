//! What a rank asks of the others, apart from launches: announcements, surveys, elections and gathers.

use std::time::{Duration, Instant};

use tpu_dist_collectives::WorldRank;

use super::{Event, Node};
use crate::proto::election::{Candidacy, Candidate};
use crate::proto::gather::{Gather, Tally};
use crate::proto::notices::Notice;
use crate::proto::ranges::Ranges;
use crate::proto::survey::Query;
use crate::proto::wire::{MAX_PAYLOAD_BYTES, Message};

/// The end of an election or a gather, with the token that came with the request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Completion {
    /// Whether this rank has won.
    Elected(u64, bool),
    /// The numbers that were asked for.
    Gathered(u64, Vec<u64>),
}

impl Node {
    /// The next election or gather that has ended.
    pub fn poll_completion(&mut self) -> Option<Completion> {
        self.completions.pop_front()
    }

    /// As [`ControlPlane::announce_once`](crate::ControlPlane::announce_once).
    pub fn handle_announce_once(
        &mut self,
        topic: u128,
        audience: &[WorldRank],
        payload: Vec<u8>,
        now: Instant,
    ) {
        if payload.len() > MAX_PAYLOAD_BYTES {
            return tracing::error!(bytes = payload.len(), "dropped an announcement over the size limit");
        }
        let notice = Notice { from: self.rank, topic, audience: self.ranges(audience), payload };
        self.notices.pass_on(&notice, None, &mut self.links, now);
    }

    /// Starts a survey, answered by an [`Event::Surveyed`]. Ranks outside the world are left out.
    pub fn handle_survey(
        &mut self,
        token: u64,
        ranks: &[WorldRank],
        question: Vec<u8>,
        wait: Duration,
        now: Instant,
    ) {
        self.query(None, Query { id: (self.rank, token), ranks: self.ranges(ranks), question, wait }, now);
    }

    /// This rank's reply to an [`Event::Question`].
    pub fn handle_answer(&mut self, id: (WorldRank, u64), answer: Vec<u8>, now: Instant) {
        self.surveys.handle_answer(self.rank, id, answer);
        self.finish_surveys(now);
    }

    /// As [`ControlPlane::elect`](crate::ControlPlane::elect). A rank on the way that stops holds the answer up.
    pub fn handle_elect(
        &mut self,
        token: u64,
        topic: u128,
        among: &[WorldRank],
        term: Duration,
        now: Instant,
    ) {
        self.stand(Candidate::Own(token), Candidacy { topic, among: self.ranges(among), term }, now);
    }

    /// As [`ControlPlane::gather`](crate::ControlPlane::gather).
    pub fn handle_gather(&mut self, token: u64, value: u64, gather: Gather) {
        let round = self.gathers.start(token);
        self.tally(round, Tally::of(self.rank, value, gather));
    }

    fn ranges(&self, ranks: &[WorldRank]) -> Ranges {
        ranks.iter().map(|rank| rank.0).filter(|&rank| rank < self.tree.world()).collect()
    }

    pub(super) fn note_notice(&mut self, via: WorldRank, notice: Notice, now: Instant) {
        if self.notices.pass_on(&notice, Some(via), &mut self.links, now) {
            self.own.events.push_back(Event::Notice { from: notice.from, payload: notice.payload });
        }
    }

    pub(super) fn query(&mut self, from: Option<WorldRank>, query: Query, now: Instant) {
        let id = query.id;
        match self.surveys.handle_query(self.rank, from, query, &mut self.links, &self.membership.gone, now) {
            Some(question) => self.own.events.push_back(Event::Question { id, question }),
            None => self.finish_surveys(now),
        }
    }

    pub(super) fn finish_surveys(&mut self, now: Instant) {
        let done = self.surveys.finish(&mut self.links, now);
        self.own.events.extend(done.into_iter().map(|(token, survey)| Event::Surveyed { token, survey }));
    }

    pub(super) fn stand(&mut self, candidate: Candidate, candidacy: Candidacy, now: Instant) {
        let result = self.elections.handle_candidacy(candidate, candidacy, &mut self.links, now);
        self.completions.extend(result.map(|(token, won)| Completion::Elected(token, won)));
    }

    pub(super) fn note_elected(&mut self, topic: u128, won: bool) {
        let result = self.elections.handle_result(topic, won, &mut self.links);
        self.completions.extend(result.map(|(token, won)| Completion::Elected(token, won)));
    }

    pub(super) fn tally(&mut self, round: u64, tally: Tally) {
        let Some(tally) = self.gathers.add(round, tally, self.tree.subtree(self.rank).len()) else { return };
        match self.links.parent {
            Some(parent) => self.links.send(parent, Message::Tally { round, tally }.encode()),
            None => self.descend(Message::Gathered { round, tally }),
        }
    }

    pub(super) fn note_gathered(&mut self, round: u64, tally: &Tally) {
        if let Some(token) = self.gathers.tokens.remove(&round) {
            self.completions.push_back(Completion::Gathered(token, tally.values(self.tree.world())));
        }
    }
}
