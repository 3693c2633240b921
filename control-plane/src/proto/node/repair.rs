//! Ranks that fall silent or go, and the tree that is left without them.

use std::time::{Duration, Instant};

use bytes::Bytes;
use tpu_dist_collectives::WorldRank;

use super::{Event, Node};
use crate::proto::links::{Finding, Suspicion};
use crate::proto::membership::{Exit, Fate, Loss};
use crate::proto::ranges::Ranges;
use crate::proto::wire::Message;

impl Node {
    /// The ranks that this one has a link to, in the tree as it is now.
    pub fn neighbours(&self) -> Vec<WorldRank> {
        self.links.all().iter().map(|link| link.rank).collect()
    }

    /// How `rank` was lost, if it was.
    pub fn loss(&self, rank: WorldRank) -> Option<Loss> {
        self.membership.loss_of(rank)
    }

    /// Silent ranks on other machines. A transport that can ask a host whether a rank's port is open does so from
    /// time to time, and gives the answer to [`Self::handle_probe`].
    pub fn suspects(&self) -> Vec<WorldRank> {
        let suspicions = self.links.all().iter().filter_map(|link| link.suspicion.as_ref());
        suspicions.flat_map(|suspicion| suspicion.unheard.ranks()).collect()
    }

    /// What the host of `rank` says of its port, or `None` if the host does not answer.
    pub fn handle_probe(&mut self, rank: WorldRank, is_open: Option<bool>) {
        for (neighbour, suspicion) in self.links.suspicions() {
            if neighbour == rank {
                suspicion.exists = is_open == Some(true);
            }
            if is_open == Some(false) && suspicion.unheard.contains(rank.0) {
                suspicion.ended.add(&Ranges::one(rank.0));
            }
        }
    }

    /// What to attach to the closing of a link to `rank`, which may be there still and not know that it is given up.
    pub(crate) fn last_words_for(&self, rank: WorldRank) -> Bytes {
        self.membership
            .exit_of(rank)
            .map(|exit| Message::Departed(vec![exit.clone()]).encode())
            .unwrap_or_default()
    }

    /// The ranks that have gone, and whether each said goodbye.
    pub(crate) fn gone(&self) -> Vec<(WorldRank, bool)> {
        let each =
            |exit: &Exit| exit.ranks.ranks().into_iter().zip(std::iter::repeat(exit.fate == Fate::Left));
        self.membership.exits.iter().flat_map(each).collect()
    }

    pub(super) fn is_evicted(&self) -> bool {
        self.membership.gone.contains(self.rank.0)
    }

    pub(super) fn note_finding(&mut self, rank: WorldRank, finding: Finding, now: Instant) {
        match finding {
            Finding::Lost => self.lose(rank, now),
            Finding::Silent(quiet) => self.note_silence(rank, rank, Some(quiet), now),
            Finding::Suspect => {
                let unheard =
                    self.tree.host_of(rank).minus(&self.membership.gone).minus(&Ranges::one(self.rank.0));
                for other in unheard.ranks().into_iter().filter(|&other| other != rank) {
                    self.links.send_directly(other, Message::Ping.encode());
                }
                if let Some(link) = self.links.get(rank) {
                    link.suspicion = Some(Suspicion { unheard, ..Suspicion::default() });
                }
            }
        }
    }

    pub(super) fn note_heard(&mut self, from: WorldRank, now: Instant) {
        for (_, suspicion) in self.links.suspicions() {
            suspicion.unheard = suspicion.unheard.minus(&Ranges::one(from.0));
        }
        let Some(link) = self.links.get(from) else { return };
        (link.heard, link.has_spoken, link.suspicion) = (Some(now), true, None);
        if std::mem::take(&mut link.silent) {
            self.note_silence(from, from, None, now);
        }
    }

    /// Gives a neighbour up, and with it the ranks of its host that have been as silent.
    pub(super) fn lose(&mut self, neighbour: WorldRank, now: Instant) {
        let Some(link) = self.links.get(neighbour) else { return };
        let Suspicion { unheard: mut ranks, exists, .. } = link.suspicion.take().unwrap_or_default();
        ranks.add(&Ranges::one(neighbour.0));
        let fate = match (exists, link.has_spoken) {
            (true, _) => Fate::Paused,
            (false, true) => Fate::Lost,
            (false, false) => self.membership.presumed_fate(),
        };
        self.note_exits(vec![Exit { ranks, fate }], None, now);
        self.part(neighbour, None, now);
    }

    /// A rank has said goodbye. `count` and `undecided` are as in [`Message::Goodbye`].
    pub(super) fn note_goodbye(&mut self, rank: WorldRank, count: u64, undecided: bool, now: Instant) {
        self.note_exits(vec![Exit { ranks: Ranges::one(rank.0), fate: Fate::Left }], Some(rank), now);
        self.part(rank, Some((count, undecided)), now);
    }

    /// Records and spreads, away from `via`, who has gone, and makes the links that replace theirs.
    pub(super) fn note_exits(&mut self, exits: Vec<Exit>, via: Option<WorldRank>, now: Instant) {
        let news: Vec<Exit> = exits.into_iter().filter_map(|exit| self.membership.record(exit)).collect();
        if news.is_empty() {
            return;
        }
        let (is_evicted, gone) = (self.is_evicted(), &self.membership.gone);
        self.links.spread(&Message::Departed(news.clone()), |link| {
            Some(link.rank) != via && (is_evicted || !gone.contains(link.rank.0))
        });
        for exit in &news {
            let clean = exit.fate == Fate::Left && !exit.ranks.contains(self.rank.0);
            self.own
                .events
                .extend(exit.ranks.iter().map(|rank| Event::Gone { rank: WorldRank(rank), clean }));
        }
        if is_evicted {
            return self.stand_down(now);
        }
        for Exit { ranks, fate } in &news {
            for rank in ranks.ranks() {
                match self.links.get(rank) {
                    // Its last offers and its goodbye may still be on their way.
                    Some(link) if *fate == Fate::Left && link.is_original => link.reach = Ranges::default(),
                    Some(_) => self.part(rank, None, now),
                    None => {}
                }
            }
        }
        self.repair(now);
    }

    /// A link between two ranks that live is never undone, whoever else goes. So the two ends of a new one agree as
    /// soon as each has the other's list of who has gone.
    fn repair(&mut self, now: Instant) {
        for neighbour in self.tree.place(self.rank, &self.membership.gone) {
            let rank = neighbour.rank;
            if self.links.add(neighbour, Some(now)) {
                self.links.send(rank, Message::Departed(self.membership.exits.clone()).encode());
                self.notices.replay(rank, &mut self.links);
                for (&silent, &(at, quiet)) in &self.silent {
                    if self.links.get(silent).is_some_and(|link| link.silent) {
                        let quiet = Some(quiet.saturating_add(now - at));
                        self.links.send(rank, Message::Silent { rank: silent, quiet }.encode());
                    }
                }
            }
        }
        // Word that a rank is back may have gone with the broken link. Those that still see silence say so again.
        for (rank, quiet) in self.silent(now) {
            if self.links.get(rank).is_some_and(|link| link.silent) {
                self.note_silence(rank, rank, Some(quiet), now);
            } else {
                self.forget_silence(rank);
            }
        }
    }

    /// The others have given this rank up. What it sees from here on is no news to them.
    fn stand_down(&mut self, now: Instant) {
        for rank in self.neighbours() {
            self.links.remove(rank);
            self.surveys.handle_gone(rank);
        }
        self.ledger = None;
        self.own.handle_cut(self.departure(self.rank, None), None);
        self.finish_surveys(now);
    }

    /// Records and spreads, away from the link `via`, that `rank` has fallen silent or is back.
    pub(super) fn note_silence(
        &mut self,
        via: WorldRank,
        rank: WorldRank,
        quiet: Option<Duration>,
        now: Instant,
    ) {
        if self.membership.gone.contains(rank.0) {
            return;
        }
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
}
