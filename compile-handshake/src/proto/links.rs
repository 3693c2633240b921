//! A rank's links to its neighbours: what goes out on them, and whether the other end still lives.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tpu_dist_collectives::WorldRank;

use super::ranges::Ranges;
use super::tree::Tree;
use super::wire::Message;

const TICK: Duration = Duration::from_millis(100);
const HEARTBEAT: Duration = Duration::from_millis(500);
const SILENT_AFTER: Duration = Duration::from_secs(2);
/// A process may say goodbye and exit at once, so it is lost only when found dead on this many ticks. Its
/// last packets are read between them.
const DEAD_TICKS: u8 = 3;

/// Bytes for a neighbour. Each link must deliver them whole and in order.
#[derive(Clone, Debug)]
pub struct Transmit {
    /// The neighbour.
    pub to: WorldRank,
    /// One message.
    pub bytes: Bytes,
}

pub struct Link {
    pub rank: WorldRank,
    /// The ranks that lie this way, the neighbour included.
    pub reach: Ranges,
    pub open: bool,
    pub silent: bool,
    /// The start of a message whose end has not arrived.
    pub partial: Vec<u8>,
    /// `None` until the link is up.
    pub heard: Option<Instant>,
    dead_ticks: u8,
}

pub enum Finding {
    Lost,
    Silent(Duration),
}

pub struct Links {
    /// By rank, which puts the parent first.
    links: Vec<Link>,
    pub parent: Option<WorldRank>,
    heartbeat_timeout: Duration,
    last_tick: Instant,
    last_heartbeat: Instant,
    out: VecDeque<Transmit>,
}

impl Links {
    pub fn new(tree: &Tree, rank: WorldRank, heartbeat_timeout: Duration, now: Instant) -> Self {
        let parent = tree.parent(rank);
        let link = |neighbour| {
            let reach = if Some(neighbour) == parent {
                Ranges::below(tree.world()).minus(tree.subtree(rank))
            } else {
                tree.subtree(neighbour).clone()
            };
            Link {
                rank: neighbour,
                reach,
                open: true,
                silent: false,
                partial: vec![],
                heard: None,
                dead_ticks: 0,
            }
        };
        let links = tree.neighbours(rank).map(link).collect();
        // Below a few ticks, a healthy neighbour could not be heard in time.
        let heartbeat_timeout = heartbeat_timeout.max(3 * TICK);
        Self { links, parent, heartbeat_timeout, last_tick: now, last_heartbeat: now, out: VecDeque::new() }
    }

    pub fn all(&self) -> &[Link] {
        &self.links
    }

    /// The link to `rank`, if there is one and it is open.
    pub fn get(&mut self, rank: WorldRank) -> Option<&mut Link> {
        let index = self.links.binary_search_by_key(&rank, |link| link.rank).ok()?;
        Some(&mut self.links[index]).filter(|link| link.open)
    }

    pub fn send(&mut self, to: WorldRank, bytes: Bytes) {
        if self.get(to).is_some() {
            self.out.push_back(Transmit { to, bytes });
        }
    }

    /// Sends `message` on the open links that `wanted` picks.
    pub fn spread(&mut self, message: &Message, wanted: impl Fn(&Link) -> bool) {
        let mut frame = None;
        for link in self.links.iter().filter(|link| link.open && wanted(link)) {
            let bytes = frame.get_or_insert_with(|| message.encode()).clone();
            self.out.push_back(Transmit { to: link.rank, bytes });
        }
    }

    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.out.pop_front()
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.links.iter().any(|link| link.open).then_some(self.last_tick + TICK)
    }

    /// Sends heartbeats and checks the neighbours, if a tick is due.
    pub fn handle_timeout(
        &mut self,
        now: Instant,
        alive: impl Fn(WorldRank) -> Option<bool>,
    ) -> Vec<(WorldRank, Finding)> {
        let Some(overslept) = now.checked_duration_since(self.last_tick + TICK) else { return Vec::new() };
        self.last_tick = now;
        if now - self.last_heartbeat >= HEARTBEAT.min(self.heartbeat_timeout / 4) {
            self.last_heartbeat = now;
            self.spread(&Message::Heartbeat, |link| link.heard.is_some());
        }
        let mut findings = Vec::new();
        for link in self.links.iter_mut().filter(|link| link.open) {
            // While this process was stopped it heard nobody, and that is not the neighbour's silence.
            if overslept > TICK {
                link.heard = link.heard.map(|heard| now.min(heard + overslept));
            }
            let quiet = link.heard.map_or(Duration::ZERO, |heard| now - heard);
            let alive = alive(link.rank);
            link.dead_ticks = if alive == Some(false) { link.dead_ticks + 1 } else { 0 };
            if link.dead_ticks >= DEAD_TICKS || (alive.is_none() && quiet > self.heartbeat_timeout) {
                findings.push((link.rank, Finding::Lost));
            } else if quiet > SILENT_AFTER && !link.silent {
                link.silent = true;
                findings.push((link.rank, Finding::Silent(quiet)));
            }
        }
        findings
    }
}
