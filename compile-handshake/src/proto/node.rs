//! One rank of the control plane: routes messages between its links, its own offers and, on rank 0, the ledger.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tpu_dist_collectives::WorldRank;

use super::bid::Mode;
use super::ledger::Ledger;
use super::links::{Finding, Links, Transmit};
use super::own::Own;
use super::relay::Relay;
use super::survey::{Query, Survey, Surveys};
use super::tree::Tree;
use super::wire::{Batch, Conflict, Departure, MAX_PAYLOAD_BYTES, Message, WireError};
use crate::{Failure, Offer, Seat, Stance, Verdict};

/// Something that a [`Node`] has to tell its rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The answer to a proposal or a decline.
    Verdict {
        /// The token that came with the request.
        token: u64,
        /// The answer.
        result: Result<Verdict, Failure>,
    },
    /// This rank's first failure.
    Failed(Failure),
    /// Another rank is gone.
    Gone {
        /// The rank.
        rank: WorldRank,
        /// Whether it said goodbye.
        clean: bool,
    },
    /// The link to this neighbour is no longer used.
    Unlinked(WorldRank),
    /// Another rank's announcement.
    Notice {
        /// The sender.
        from: WorldRank,
        /// What it announced.
        payload: Vec<u8>,
    },
    /// A survey asks this rank. Reply with [`Node::handle_answer`].
    Question {
        /// The asker and its token.
        id: (WorldRank, u64),
        /// What it asks.
        question: Vec<u8>,
    },
    /// A survey that this rank started is over.
    Surveyed {
        /// The token that came with the request.
        token: u64,
        /// The result.
        survey: Survey,
    },
    /// [`Node::silent`] has changed.
    SilenceChanged,
}

/// One rank's state machine.
///
/// After any `handle_*` call, drain [`poll_transmit`](Self::poll_transmit) and
/// [`poll_event`](Self::poll_event), then call [`handle_timeout`](Self::handle_timeout) once the time from
/// [`poll_timeout`](Self::poll_timeout) has come. `now` never goes back. Tokens are the caller's own numbers.
pub struct Node {
    rank: WorldRank,
    tree: Arc<Tree>,
    links: Links,
    own: Own,
    relay: Relay,
    /// On rank 0, until a mismatch.
    ledger: Option<Ledger>,
    surveys: Surveys,
    /// Departures passed to the parent that have not come back down yet.
    reported: Vec<(WorldRank, Option<u64>)>,
    /// When each silent rank was reported, and for how long it had been quiet by then.
    silent: BTreeMap<WorldRank, (Instant, Duration)>,
}

impl Node {
    /// A node whose links are not up yet, or `None` if `rank` is not in the tree.
    pub fn new(tree: Arc<Tree>, rank: WorldRank, heartbeat_timeout: Duration, now: Instant) -> Option<Self> {
        (rank.0 < tree.world()).then(|| Self {
            rank,
            links: Links::new(&tree, rank, heartbeat_timeout, now),
            own: Own::new(rank, tree.world()),
            relay: Relay::new(tree.subtree(rank).len()),
            ledger: (rank.0 == 0).then(|| Ledger::new(tree.world())),
            surveys: Surveys::default(),
            reported: Vec::new(),
            silent: BTreeMap::new(),
            tree,
        })
    }

    /// How many launch numbers this rank has taken.
    pub fn launches(&self) -> u64 {
        self.own.launches
    }

    /// How many launches this rank knows to agree on every rank.
    pub fn confirmed(&self) -> u64 {
        self.own.confirmed
    }

    /// The first launch that cannot happen because a rank is gone, and the failure for posting it.
    pub fn limit(&self) -> Option<(u64, Failure)> {
        self.own.end.map(|end| (end.limit, end.failure(end.limit)))
    }

    /// How many open launches and host calls the root remembers; 0 on other ranks.
    pub fn backlog(&self) -> usize {
        self.ledger.as_ref().map_or(0, Ledger::len)
    }

    /// Ranks whose heartbeats have stopped, and for how long.
    pub fn silent(&self, now: Instant) -> Vec<(WorldRank, Duration)> {
        self.silent.iter().map(|(&rank, &(at, quiet))| (rank, quiet.saturating_add(now - at))).collect()
    }

    /// Whether leaving now would keep ranks below this one from having this rank's launches confirmed.
    pub fn is_needed(&self) -> bool {
        self.own.confirmed < self.own.launches
            && self.own.failure.is_none()
            && self.own.cut.is_none()
            && self.links.all().iter().any(|link| link.open && Some(link.rank) != self.links.parent)
    }

    /// The next bytes to send.
    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.links.poll_transmit()
    }

    /// The next thing to tell the rank.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.own.events.pop_front()
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    pub fn poll_timeout(&self) -> Option<Instant> {
        let ledger = self.ledger.as_ref().and_then(Ledger::poll_timeout);
        [ledger, self.links.poll_timeout(), self.relay.poll_timeout(), self.surveys.poll_timeout()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Firm offers that nobody waits on, each taking the next launch number.
    pub fn handle_posts(&mut self, offers: &[Offer], now: Instant) {
        let bids = offers.iter().filter_map(|offer| self.own.post(offer).transpose()).collect();
        match bids {
            Ok(bids) => self.ascend(Batch { bids, declines: Vec::new() }, now),
            Err(conflict) => self.halt(conflict, None),
        }
    }

    /// An offer for the next launch, answered by an [`Event::Verdict`].
    pub fn handle_propose(&mut self, token: u64, offer: &Offer, stance: Stance, now: Instant) {
        let mode = match stance {
            Stance::Firm => Mode::Firm,
            Stance::Vote { grace } => Mode::Vote(grace),
            Stance::Graph => Mode::Graph,
        };
        match self.own.propose(token, offer, mode) {
            Ok(bid) => self.ascend(Batch { bids: bid.into_iter().collect(), declines: Vec::new() }, now),
            Err(conflict) => {
                self.halt(conflict, None);
                self.own.refuse(token);
            }
        }
    }

    /// Sends a call to the host route, answered by an [`Event::Verdict`].
    pub fn handle_decline(&mut self, token: u64, seat: &Seat, now: Instant) {
        let declines = self.own.decline(token, seat).into_iter().collect();
        self.ascend(Batch { bids: Vec::new(), declines }, now);
    }

    /// Sends `payload` to every other rank, unless it exceeds [`MAX_PAYLOAD_BYTES`].
    pub fn handle_announce(&mut self, payload: Vec<u8>) {
        if payload.len() > MAX_PAYLOAD_BYTES {
            return tracing::error!(bytes = payload.len(), "dropped an announcement over the size limit");
        }
        self.links.spread(&Message::Notice { from: self.rank, payload }, |_| true);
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
        let ranks = ranks.iter().map(|rank| rank.0).filter(|&rank| rank < self.tree.world()).collect();
        self.query(None, Query { id: (self.rank, token), ranks, question, wait }, now);
    }

    /// This rank's reply to an [`Event::Question`].
    pub fn handle_answer(&mut self, id: (WorldRank, u64), answer: Vec<u8>, now: Instant) {
        self.surveys.handle_answer(self.rank, id, answer);
        self.finish_surveys(now);
    }

    /// Says goodbye. Send what is left to transmit, then drop the node.
    ///
    /// Returns the goodbye once more, for a transport that can attach it to the closing of a link.
    pub fn handle_close(&mut self) -> Bytes {
        self.flush();
        // The root's own proposal cannot be confirmed behind its back.
        let undecided = self.own.is_waiting() && self.links.parent.is_some();
        let goodbye = Message::Goodbye { count: self.own.launches, undecided };
        self.links.spread(&goodbye, |_| true);
        goodbye.encode()
    }

    /// The link to a neighbour is up, and from now on its silence counts.
    pub fn handle_linked(&mut self, neighbour: WorldRank, now: Instant) {
        if let Some(link) = self.links.get(neighbour) {
            link.heard = Some(now);
        }
    }

    /// The link to a neighbour has ended. It is lost unless it said goodbye, before or in `last_words`.
    pub fn handle_unlinked(&mut self, neighbour: WorldRank, mut last_words: &[u8], now: Instant) {
        match Message::decode(&mut last_words, self.tree.world()) {
            Ok(Some(Message::Goodbye { count, undecided })) => {
                self.part(neighbour, Some((count, undecided)), now)
            }
            _ => self.part(neighbour, None, now),
        }
    }

    /// The next bytes from a neighbour, cut anywhere. A neighbour that breaks the protocol is lost.
    pub fn handle_bytes(&mut self, from: WorldRank, bytes: &[u8], now: Instant) {
        let Some(link) = self.links.get(from) else { return };
        link.heard = Some(now);
        let mut buffer = std::mem::take(&mut link.partial);
        if std::mem::take(&mut link.silent) {
            self.note_silence(from, from, None, now);
        }
        buffer.extend_from_slice(bytes);
        let mut rest = &buffer[..];
        while self.links.get(from).is_some() {
            let handled = match Message::decode(&mut rest, self.tree.world()) {
                Ok(Some(message)) => self.receive(from, message, now),
                Ok(None) => break,
                Err(error) => Err(error),
            };
            if let Err(error) = handled {
                tracing::error!(%from, %error, "dropping a neighbour that broke the control protocol");
                self.part(from, None, now);
            }
        }
        if let Some(link) = self.links.get(from).filter(|_| !rest.is_empty()) {
            buffer.drain(..buffer.len() - rest.len());
            link.partial = buffer;
        }
    }

    /// Lets time pass. `alive` is as in [`Observer::alive`](crate::Observer::alive).
    pub fn handle_timeout(&mut self, now: Instant, alive: impl Fn(WorldRank) -> Option<bool>) {
        for (rank, finding) in self.links.handle_timeout(now, alive) {
            match finding {
                Finding::Lost => self.part(rank, None, now),
                Finding::Silent(quiet) => self.note_silence(rank, rank, Some(quiet), now),
            }
        }
        self.flush_if_due(now);
        self.decide(|ledger| ledger.handle_timeout(now));
        self.finish_surveys(now);
    }

    fn receive(&mut self, from: WorldRank, message: Message, now: Instant) -> Result<(), WireError> {
        let from_parent = Some(from) == self.links.parent;
        match message {
            Message::Heartbeat => {}
            Message::Goodbye { count, undecided } => self.part(from, Some((count, undecided)), now),
            Message::Query(query) => self.query(Some(from), query, now),
            Message::Echo(id, echo) => {
                self.surveys.handle_echo(from, id, echo);
                self.finish_surveys(now);
            }
            Message::Offers(batch) if !from_parent => self.ascend(batch, now),
            Message::Left { rank, count } if !from_parent && self.tree.subtree(from).contains(rank.0) => {
                self.report(rank, count, now);
            }
            Message::Confirmed { .. } | Message::Reply { .. } | Message::Gone(_) | Message::Cut { .. }
                if from_parent =>
            {
                self.descend(message);
            }
            Message::Mismatch(conflict) => self.halt(conflict, Some(from)),
            Message::Notice { from: sender, ref payload } => {
                self.links.spread(&message, |link| link.rank != from);
                self.own.events.push_back(Event::Notice { from: sender, payload: payload.clone() });
            }
            Message::Silent { rank, quiet } => self.note_silence(from, rank, quiet, now),
            _ => return Err(WireError::Misdirected),
        }
        Ok(())
    }

    /// Moves offers towards the ledger.
    fn ascend(&mut self, batch: Batch, now: Instant) {
        if (batch.bids.is_empty() && batch.declines.is_empty()) || self.own.cut.is_some() {
            return;
        }
        if self.links.parent.is_some() {
            self.relay.handle_batch(batch, now);
            self.flush_if_due(now);
        } else {
            self.decide(|ledger| ledger.handle_batch(batch, now));
        }
    }

    fn flush_if_due(&mut self, now: Instant) {
        if self.relay.poll_timeout().is_some_and(|due| due <= now) {
            self.flush();
        }
    }

    fn flush(&mut self) {
        if let Some(parent) = self.links.parent {
            self.relay.flush().into_iter().for_each(|frame| self.links.send(parent, frame));
        }
    }

    /// Runs `step` on the ledger, if it is here, and sends out what it decides.
    fn decide(&mut self, step: impl FnOnce(&mut Ledger) -> Result<(), Conflict>) {
        let Some(ledger) = &mut self.ledger else { return };
        let result = step(ledger);
        ledger.poll_messages().into_iter().for_each(|message| self.descend(message));
        if let Err(conflict) = result {
            self.halt(conflict, None);
        }
    }

    /// Passes a decision to the children that it concerns, and applies it to this rank.
    fn descend(&mut self, message: Message) {
        let parent = self.links.parent;
        self.links.spread(&message, |link| {
            Some(link.rank) != parent
                && !matches!(&message, Message::Reply { ranks, .. } if !ranks.overlaps(&link.reach))
        });
        match message {
            Message::Confirmed { count, partitions } => {
                self.relay.handle_confirmed(count);
                self.own.handle_confirmed(count, partitions.as_deref());
            }
            Message::Reply { launch, attempt, ranks, outcome } => {
                self.relay.handle_reply(launch, &ranks);
                if ranks.contains(self.rank.0) {
                    self.own.handle_reply(launch, attempt, &outcome);
                }
            }
            Message::Gone(departure) => {
                self.reported.retain(|&(rank, _)| rank != departure.rank);
                self.forget_silence(departure.rank);
                self.own.handle_gone(departure);
            }
            Message::Cut { departure, unconfirmed } => {
                self.forget_silence(departure.rank);
                self.own.handle_cut(departure, unconfirmed);
            }
            _ => {}
        }
    }

    fn halt(&mut self, conflict: Conflict, from: Option<WorldRank>) {
        if self.own.handle_conflict(&conflict) {
            self.ledger = None;
            self.links.spread(&Message::Mismatch(conflict), |link| Some(link.rank) != from);
        }
    }

    /// Ends the link to a neighbour. `goodbye` holds the fields of its goodbye, unless it was lost.
    fn part(&mut self, neighbour: WorldRank, goodbye: Option<(u64, bool)>, now: Instant) {
        let Some(link) = self.links.get(neighbour) else { return };
        link.open = false;
        self.own.events.push_back(Event::Unlinked(neighbour));
        self.surveys.handle_gone(neighbour);
        self.finish_surveys(now);
        let count = goodbye.map(|(count, _)| count);
        if Some(neighbour) == self.links.parent {
            let unconfirmed = goodbye.map(|(count, undecided)| count.saturating_add(undecided.into()));
            self.descend(Message::Cut { departure: self.departure(neighbour, count), unconfirmed });
            for (rank, count) in std::mem::take(&mut self.reported) {
                self.report(rank, count, now);
            }
        } else {
            self.report(neighbour, count, now);
        }
    }

    /// Passes word of a departure below this rank to the highest rank in reach, which tells everyone.
    fn report(&mut self, rank: WorldRank, count: Option<u64>, now: Instant) {
        if let Some(parent) = self.links.parent.filter(|&parent| self.links.get(parent).is_some()) {
            // Its last offers must get there first.
            self.flush();
            self.reported.push((rank, count));
            self.links.send(parent, Message::Left { rank, count }.encode());
        } else if self.ledger.is_some() {
            let tree = self.tree.clone();
            self.decide(|ledger| ledger.handle_departure(rank, count, tree.subtree(rank), now));
        } else {
            self.descend(Message::Gone(self.departure(rank, count)));
        }
    }

    /// Without the ledger, a lost rank is only known to have made the confirmed launches.
    fn departure(&self, rank: WorldRank, count: Option<u64>) -> Departure {
        Departure { rank, clean: count.is_some(), limit: count.unwrap_or(self.own.confirmed) }
    }

    /// Records and spreads, away from the link `via`, that `rank` has fallen silent or is back.
    fn note_silence(&mut self, via: WorldRank, rank: WorldRank, quiet: Option<Duration>, now: Instant) {
        self.links.spread(&Message::Silent { rank, quiet }, |link| link.rank != via);
        match quiet {
            Some(quiet) => {
                self.silent.insert(rank, (now, quiet));
                self.own.events.push_back(Event::SilenceChanged);
            }
            None => self.forget_silence(rank),
        }
    }

    fn forget_silence(&mut self, rank: WorldRank) {
        if self.silent.remove(&rank).is_some() {
            self.own.events.push_back(Event::SilenceChanged);
        }
    }

    fn query(&mut self, from: Option<WorldRank>, query: Query, now: Instant) {
        let id = query.id;
        match self.surveys.handle_query(self.rank, from, query, &mut self.links, now) {
            Some(question) => self.own.events.push_back(Event::Question { id, question }),
            None => self.finish_surveys(now),
        }
    }

    fn finish_surveys(&mut self, now: Instant) {
        let done = self.surveys.finish(&mut self.links, now);
        self.own.events.extend(done.into_iter().map(|(token, survey)| Event::Surveyed { token, survey }));
    }
}
