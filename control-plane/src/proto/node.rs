//! One rank of the control plane: routes messages between its links, its own offers and, on rank 0, the ledger.

mod repair;
mod requests;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
pub use requests::Completion;
use tpu_dist_collectives::WorldRank;

use super::ballot::Agreement;
use super::election::{Candidate, Elections};
use super::gather::Gathers;
use super::ledger::Ledger;
use super::links::{Links, Transmit};
use super::membership::Membership;
use super::notices::Notices;
use super::own::Own;
use super::ranges::Ranges;
use super::relay::Relay;
use super::survey::{Survey, Surveys};
use super::tree::Tree;
use super::wire::{Batch, Conflict, Departure, Message, WireError};
use crate::{Failure, GroupCall, Offer, Proposal, Verdict};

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
    /// A rank is gone. It is this one if the others have given it up.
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
    membership: Membership,
    /// The start of each message whose end has not arrived.
    partial: BTreeMap<WorldRank, Vec<u8>>,
    notices: Notices,
    surveys: Surveys,
    elections: Elections,
    gathers: Gathers,
    completions: VecDeque<Completion>,
    /// Departures passed to the parent that have not come back down yet.
    reported: Vec<(WorldRank, Option<u64>)>,
    /// When each silent rank was reported, and for how long it had been quiet by then.
    silent: BTreeMap<WorldRank, (Instant, Duration)>,
    /// The ranks that this one waits for, outside the ledger.
    awaited: Ranges,
    /// A poll has named one of them, and is yet to be answered.
    polled: bool,
    /// The root has been told of the wait, so it must be told of its end.
    blocked: bool,
}

impl Node {
    /// A node whose links are not up yet, or `None` if `rank` is not in the tree.
    pub fn new(tree: Arc<Tree>, rank: WorldRank, heartbeat_timeout: Duration, now: Instant) -> Option<Self> {
        (rank.0 < tree.world()).then(|| Self {
            rank,
            links: Links::new(tree.place(rank, &Ranges::default()), heartbeat_timeout, now),
            own: Own::new(rank, tree.world()),
            relay: Relay::new(tree.subtree(rank).len()),
            ledger: (rank.0 == 0).then(|| Ledger::new(tree.world())),
            membership: Membership::default(),
            partial: BTreeMap::new(),
            notices: Notices::default(),
            surveys: Surveys::default(),
            elections: Elections::default(),
            gathers: Gathers::default(),
            completions: VecDeque::new(),
            reported: Vec::new(),
            silent: BTreeMap::new(),
            awaited: Ranges::default(),
            polled: false,
            blocked: false,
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
    pub(crate) fn limit(&self) -> Option<(u64, Failure)> {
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
    pub(crate) fn is_needed(&self) -> bool {
        self.own.confirmed < self.own.launches
            && self.own.failure.is_none()
            && self.own.cut.is_none()
            && self.links.all().iter().any(|link| link.is_original && Some(link.rank) != self.links.parent)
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
        let offers = offers.iter().filter_map(|offer| self.own.post(offer).transpose()).collect();
        match offers {
            Ok(offers) => self.ascend(Batch::of(offers), now),
            Err(conflict) => self.halt(conflict, None),
        }
    }

    /// An offer for the next launch, answered by an [`Event::Verdict`].
    pub fn handle_propose(&mut self, token: u64, offer: &Offer, proposal: Proposal, now: Instant) {
        match self.own.propose(token, offer, proposal.into()) {
            Ok(batch) => self.ascend(batch, now),
            Err(conflict) => {
                self.halt(conflict, None);
                self.own.refuse(token);
            }
        }
    }

    /// The [`Board`](super::Board) shows that `count` launches agree. Another rank may act on that before this one's
    /// caller has seen it, so the board is read before each input from outside.
    pub fn handle_board(&mut self, count: u64, now: Instant) {
        if count > self.own.confirmed {
            self.relay.handle_confirmed(count);
            self.own.handle_confirmed(count, None);
            self.decide(now, |ledger| ledger.handle_confirmed(count));
        }
    }

    /// This rank has taken a launch number on the board. It stands for the posts before it too, which need not be given.
    pub fn handle_agreement(&mut self, agreement: &Agreement, now: Instant) {
        self.handle_board(agreement.launch + 1, now);
        self.own.handle_agreement(agreement.launch);
        if let Some(ledger) = &mut self.ledger {
            ledger.handle_agreement(agreement);
        }
    }

    /// As [`ControlPlane::set_waiting`](crate::ControlPlane::set_waiting).
    pub fn handle_waiting(&mut self, ranks: &[WorldRank], now: Instant) {
        let others = ranks.iter().filter(|&&rank| rank != self.rank && rank.0 < self.tree.world());
        self.awaited = others.map(|rank| rank.0).collect();
        if std::mem::take(&mut self.blocked) {
            self.ascend(Batch { resumed: Ranges::one(self.rank.0), ..Batch::default() }, now);
        }
    }

    /// Sends a call to the host route, answered by an [`Event::Verdict`].
    pub fn handle_decline(&mut self, token: u64, group_call: &GroupCall, now: Instant) {
        let declines = self.own.decline(token, group_call).into_iter().collect();
        self.ascend(Batch { declines, ..Batch::default() }, now);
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
    pub(crate) fn handle_unlinked(&mut self, neighbour: WorldRank, mut last_words: &[u8], now: Instant) {
        self.partial.remove(&neighbour);
        if !self.listens_to(neighbour) {
            return;
        }
        match Message::decode(&mut last_words, self.tree.world()) {
            Ok(Some(Message::Goodbye { count, undecided })) => {
                self.note_goodbye(neighbour, count, undecided, now)
            }
            Ok(Some(Message::Departed(exits))) => self.note_exits(exits, Some(neighbour), now),
            _ => {}
        }
        self.lose(neighbour, now);
    }

    /// The next bytes from another rank, cut anywhere. A neighbour that breaks the protocol is lost.
    pub fn handle_bytes(&mut self, from: WorldRank, bytes: &[u8], now: Instant) {
        if !self.listens_to(from) {
            // One that was only paused learns that the job has gone on without it.
            if !self.is_evicted() && self.loss(from).is_some() && !self.membership.told.contains(from.0) {
                self.membership.told.add(&Ranges::one(from.0));
                self.links.send_directly(from, self.last_words_for(from));
            }
            return;
        }
        self.note_heard(from, now);
        let mut buffer = self.partial.remove(&from).unwrap_or_default();
        buffer.extend_from_slice(bytes);
        let mut rest = &buffer[..];
        while self.listens_to(from) {
            let handled = match Message::decode(&mut rest, self.tree.world()) {
                Ok(Some(message)) => self.receive(from, message, now),
                Ok(None) if rest.is_empty() => break,
                Ok(None) => {
                    buffer.drain(..buffer.len() - rest.len());
                    self.partial.insert(from, buffer);
                    break;
                }
                Err(error) => Err(error),
            };
            if let Err(error) = handled {
                tracing::error!(%from, %error, "dropping a neighbour that broke the control protocol");
                self.lose(from, now);
                break;
            }
        }
        self.spell_out(now);
        self.answer_poll(now);
    }

    /// Lets time pass. `alive` is as in [`Observer::alive`](crate::Observer::alive).
    pub fn handle_timeout(&mut self, now: Instant, alive: impl Fn(WorldRank) -> Option<bool>) {
        for (rank, finding) in self.links.handle_timeout(now, alive) {
            self.note_finding(rank, finding, now);
        }
        self.flush_if_due(now);
        self.decide(now, |ledger| ledger.handle_timeout(now));
        self.answer_poll(now);
        self.finish_surveys(now);
    }

    fn listens_to(&mut self, rank: WorldRank) -> bool {
        let is_member =
            rank != self.rank && rank.0 < self.tree.world() && !self.membership.gone.contains(rank.0);
        self.links.get(rank).is_some() || is_member && !self.is_evicted()
    }

    fn receive(&mut self, from: WorldRank, message: Message, now: Instant) -> Result<(), WireError> {
        let is_original = self.links.get(from).map(|link| link.is_original);
        let from_parent = Some(from) == self.links.parent;
        let from_child = is_original == Some(true) && !from_parent;
        match message {
            Message::Heartbeat => {}
            Message::Ping => self.links.send_directly(from, Message::Heartbeat.encode()),
            Message::Departed(exits) => {
                self.note_exits(exits, Some(from), now);
                self.note_heard(from, now);
            }
            Message::Goodbye { count, undecided } => self.note_goodbye(from, count, undecided, now),
            _ if is_original.is_none() => return Err(WireError::Misdirected),
            Message::Query(query) => self.query(Some(from), query, now),
            Message::Echo(id, echo) => {
                self.surveys.handle_echo(from, id, echo);
                self.finish_surveys(now);
            }
            Message::Candidacy(candidacy) => self.stand(Candidate::Below(from), candidacy, now),
            Message::Elected { topic, won } => self.note_elected(topic, won),
            Message::Offers(batch) if from_child => self.ascend(batch, now),
            Message::Tally { round, tally } if from_child => self.tally(round, tally),
            Message::Left { rank, count } if from_child && self.tree.subtree(from).contains(rank.0) => {
                self.report(rank, count, now);
            }
            Message::Confirmed { .. }
            | Message::Gathered { .. }
            | Message::Reply { .. }
            | Message::SpellOut(_)
            | Message::Poll(_)
            | Message::Gone(_)
            | Message::Cut { .. }
                if from_parent =>
            {
                self.descend(message);
            }
            Message::Mismatch(conflict) => self.halt(conflict, Some(from)),
            Message::Notice(notice) => self.note_notice(from, notice, now),
            Message::Silent { rank, quiet } => self.note_silence(from, rank, quiet, now),
            _ => return Err(WireError::Misdirected),
        }
        Ok(())
    }

    /// Moves offers towards the ledger.
    fn ascend(&mut self, batch: Batch, now: Instant) {
        if batch.is_empty() || self.own.cut.is_some() {
            return;
        }
        if self.links.parent.is_some() {
            self.relay.handle_batch(batch, now);
            self.flush_if_due(now);
        } else {
            self.decide(now, |ledger| ledger.handle_batch(batch, now));
        }
    }

    fn spell_out(&mut self, now: Instant) {
        if let Some(batch) = self.own.spell_out() {
            self.ascend(batch, now);
        }
    }

    fn answer_poll(&mut self, now: Instant) {
        if std::mem::take(&mut self.polled) {
            self.blocked = true;
            self.ascend(Batch { blocked: Ranges::one(self.rank.0), ..Batch::default() }, now);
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
    fn decide(&mut self, now: Instant, step: impl FnOnce(&mut Ledger) -> Result<(), Conflict>) {
        let Some(ledger) = &mut self.ledger else { return };
        let result = step(ledger);
        ledger.poll_messages().into_iter().for_each(|message| self.descend(message));
        if let Err(conflict) = result {
            self.halt(conflict, None);
        }
        self.spell_out(now);
    }

    /// Passes a decision to the children that it concerns, and applies it to this rank.
    fn descend(&mut self, message: Message) {
        let parent = self.links.parent;
        self.links.spread(&message, |link| {
            link.is_original && Some(link.rank) != parent
                && !matches!(&message, Message::Reply { ranks, .. } if !ranks.overlaps(self.tree.subtree(link.rank)))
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
            Message::Gathered { round, tally } => self.note_gathered(round, &tally),
            Message::SpellOut(launch) => self.own.handle_spell_out(launch),
            Message::Poll(voters) => self.polled |= self.awaited.overlaps(&voters),
            Message::Gone(departure) => {
                self.reported.retain(|&(rank, _)| rank != departure.rank);
                self.own.handle_gone(departure);
            }
            Message::Cut { departure, unconfirmed } => {
                self.own.handle_cut(departure, unconfirmed);
            }
            _ => {}
        }
    }

    fn halt(&mut self, conflict: Conflict, from: Option<WorldRank>) {
        if self.own.handle_conflict(&conflict) {
            self.ledger = None;
            self.links
                .spread(&Message::Mismatch(conflict), |link| link.is_original && Some(link.rank) != from);
        }
    }

    /// Ends the link to a neighbour. `goodbye` holds the fields of its goodbye, unless it was lost.
    fn part(&mut self, neighbour: WorldRank, goodbye: Option<(u64, bool)>, now: Instant) {
        let Some(link) = self.links.remove(neighbour) else { return };
        self.links.discard(neighbour);
        self.partial.remove(&neighbour);
        self.own.events.push_back(Event::Unlinked(neighbour));
        self.surveys.handle_gone(neighbour);
        self.finish_surveys(now);
        if !link.is_original {
            return;
        }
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

    /// Passes word of a departure below this rank to the highest rank in reach, which says what launches it ends.
    fn report(&mut self, rank: WorldRank, count: Option<u64>, now: Instant) {
        if let Some(parent) = self.links.parent.filter(|&parent| self.links.get(parent).is_some()) {
            // Its last offers must get there first.
            self.flush();
            self.reported.push((rank, count));
            self.links.send(parent, Message::Left { rank, count }.encode());
        } else if self.ledger.is_some() {
            let tree = self.tree.clone();
            self.decide(now, |ledger| ledger.handle_departure(rank, count, tree.subtree(rank), now));
        } else {
            self.descend(Message::Gone(self.departure(rank, count)));
        }
    }

    /// Without the ledger, a lost rank is only known to have made the confirmed launches.
    fn departure(&self, rank: WorldRank, count: Option<u64>) -> Departure {
        Departure { rank, clean: count.is_some(), limit: count.unwrap_or(self.own.confirmed) }
    }
}
