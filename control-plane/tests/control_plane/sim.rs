//! Nodes on a simulated clock and network. Each link keeps its order; nothing else does.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tpu_dist_collectives::WorldRank;
use tpu_dist_control_plane::proto::{Completion, Event, Node, Transmit, Tree};
use tpu_dist_control_plane::{Failure, Offer, Proposal, Verdict};

pub const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(10);

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (z ^ (z >> 31)) % bound
    }
}

enum Input {
    Timer,
    Bytes(u32, Bytes),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Process {
    Running,
    Stopped,
    /// It said goodbye and exited.
    Left,
    /// What it had sent and was still in flight is lost.
    Killed,
    /// The same, and its host does not answer for it either.
    Vanished,
}

pub struct Rank {
    pub node: Node,
    pub process: Process,
    pub events: Vec<Event>,
    pub completions: Vec<Completion>,
    /// Everything delivered to it, heartbeats included.
    pub received: Vec<Bytes>,
    timer: Option<Instant>,
    unread: Vec<Input>,
}

pub struct Sim {
    pub tree: Arc<Tree>,
    pub ranks: Vec<Rank>,
    pub now: Instant,
    /// Each message takes up to this long.
    pub max_delay: Duration,
    pub random: Random,
    hosts: Vec<u32>,
    queue: BTreeMap<(Instant, u64), (u32, Input)>,
    serial: u64,
    last_arrival: HashMap<(u32, u32), Instant>,
}

impl Sim {
    pub fn new(hosts: &[u32], seed: u64) -> Self {
        let (tree, now) = (Arc::new(Tree::new(hosts)), Instant::now());
        let rank = |rank| {
            let mut node = Node::new(tree.clone(), rank, HEARTBEAT_TIMEOUT, now).unwrap();
            tree.neighbours(rank).for_each(|neighbour| node.handle_linked(neighbour, now));
            Rank {
                node,
                process: Process::Running,
                events: vec![],
                completions: vec![],
                received: vec![],
                timer: None,
                unread: vec![],
            }
        };
        let mut sim = Self {
            ranks: (0..tree.world()).map(WorldRank).map(rank).collect(),
            tree,
            now,
            max_delay: Duration::from_micros(200),
            random: Random(seed),
            hosts: hosts.to_vec(),
            queue: BTreeMap::new(),
            serial: 0,
            last_arrival: HashMap::new(),
        };
        (0..sim.tree.world()).for_each(|rank| sim.on(rank, |_, _| {}));
        sim
    }

    /// Calls a node, and carries out what it decides.
    pub fn on(&mut self, rank: u32, call: impl FnOnce(&mut Node, Instant)) {
        let Rank { node, events, completions, .. } = &mut self.ranks[rank as usize];
        call(node, self.now);
        while let Some(event) = node.poll_event() {
            match event {
                Event::Question { id, .. } => node.handle_answer(id, vec![rank as u8 % 2], self.now),
                event => events.push(event),
            }
        }
        completions.extend(std::iter::from_fn(|| node.poll_completion()));
        while let Some(Transmit { to, bytes }) = self.ranks[rank as usize].node.poll_transmit() {
            let delay = Duration::from_nanos(self.random.below(self.max_delay.as_nanos() as u64));
            let last = self.last_arrival.entry((rank, to.0)).or_insert(self.now);
            *last = (self.now + delay).max(*last);
            let at = *last;
            self.schedule(at, to.0, Input::Bytes(rank, bytes));
        }
        let Rank { node, timer, .. } = &mut self.ranks[rank as usize];
        if let Some(at) = node.poll_timeout().filter(|&at| timer.is_none_or(|timer| at < timer)) {
            *timer = Some(at);
            self.schedule(at.max(self.now), rank, Input::Timer);
        }
    }

    pub fn post(&mut self, rank: u32, offer: Offer) {
        self.on(rank, |node, now| node.handle_posts(&[offer], now));
    }

    pub fn propose(&mut self, rank: u32, offer: Offer, proposal: Proposal) {
        self.on(rank, |node, now| node.handle_propose(0, &offer, proposal, now));
    }

    pub fn set(&mut self, rank: u32, process: Process) {
        if process == Process::Left {
            self.on(rank, |node, _| drop(node.handle_close()));
        }
        self.ranks[rank as usize].process = process;
        for input in std::mem::take(&mut self.ranks[rank as usize].unread) {
            self.deliver(rank, input);
        }
    }

    pub fn run(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(next) = self.queue.first_entry().filter(|next| next.key().0 <= end) {
            let ((at, _), (rank, input)) = next.remove_entry();
            self.now = at;
            self.deliver(rank, input);
        }
        self.now = end;
    }

    /// Takes the rank's oldest unread verdict.
    pub fn verdict(&mut self, rank: u32) -> Option<Result<Verdict, Failure>> {
        let events = &mut self.ranks[rank as usize].events;
        match events.remove(events.iter().position(|event| matches!(event, Event::Verdict { .. }))?) {
            Event::Verdict { result, .. } => Some(result),
            _ => None,
        }
    }

    pub fn failure(&self, rank: u32) -> Option<&Failure> {
        self.ranks[rank as usize].events.iter().find_map(|event| match event {
            Event::Failed(failure) => Some(failure),
            _ => None,
        })
    }

    fn schedule(&mut self, at: Instant, rank: u32, input: Input) {
        self.serial += 1;
        self.queue.insert((at, self.serial), (rank, input));
    }

    fn deliver(&mut self, rank: u32, input: Input) {
        let me = rank as usize;
        match (self.ranks[me].process, input) {
            (Process::Stopped, input) => self.ranks[me].unread.push(input),
            (Process::Running, Input::Bytes(from, bytes))
                if !matches!(self.ranks[from as usize].process, Process::Killed | Process::Vanished) =>
            {
                let (front, back) = bytes.split_at(self.random.below(bytes.len() as u64) as usize);
                self.on(rank, |node, now| {
                    [front, back].map(|part| node.handle_bytes(WorldRank(from), part, now))[0]
                });
                self.ranks[me].received.push(bytes);
            }
            (Process::Running, Input::Timer) if self.ranks[me].timer.is_some_and(|at| at <= self.now) => {
                self.ranks[me].timer = None;
                let exists = |other: &WorldRank| match self.ranks[other.index()].process {
                    Process::Vanished => (*other, None),
                    process => (*other, Some(matches!(process, Process::Running | Process::Stopped))),
                };
                let node = &self.ranks[me].node;
                let is_local = |other: &&WorldRank| self.hosts[other.index()] == self.hosts[me];
                let alive: HashMap<_, _> = node.neighbours().iter().filter(is_local).map(exists).collect();
                let probes: Vec<_> = node.suspects().iter().map(exists).collect();
                self.on(rank, |node, now| {
                    probes.into_iter().for_each(|(suspect, is_open)| node.handle_probe(suspect, is_open));
                    node.handle_timeout(now, |neighbour| *alive.get(&neighbour)?)
                });
            }
            _ => {}
        }
    }
}
