//! The rings of a simulated job. Each runs on its group's thread, and its clearance is the real decision.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use super::programs::{GroupId, Program};
use crate::policy::clearance::{Go, Readiness, RingFacts};

/// A group, and the number of its call.
type Call = (GroupId, u64);

/// One rank's device, as a ring finds it.
pub struct Device {
    pub launches: u64,
    pub confirmed: u64,
    /// The modules with collectives that it has been given. It runs each once every other device has it too.
    pub queued: usize,
}

#[derive(Clone, Copy)]
enum Phase {
    Arrive,
    Ask,
    /// This member has its next step to queue on the device.
    Compute,
    /// That step waits behind so many launches.
    Queued(usize),
    /// The call goes through the host, once its inputs are computed.
    Download,
    Done,
}

/// One member's part in a ring.
struct Member {
    number: u64,
    /// The launches that its inputs depend on.
    inputs: usize,
    phase: Phase,
    /// How many exchanges with the other members it has ended, and whether it is in the next.
    round: usize,
    is_in_round: bool,
    not_before: Instant,
    asked: Option<Instant>,
    steps_left: u8,
    holds_posts: bool,
}

#[derive(Default)]
pub struct Rings {
    /// Each rank's queue for each group. None is empty.
    queues: BTreeMap<(usize, GroupId), VecDeque<Member>>,
    /// For each exchange, how many members have come, and what they have said.
    rounds: HashMap<(Call, usize), (usize, Readiness)>,
    /// How often a member has decided each way.
    pub decisions: Vec<Go>,
}

impl Rings {
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    pub fn has(&self, rank: usize, group: GroupId) -> bool {
        self.queues.contains_key(&(rank, group))
    }

    pub fn holds_posts(&self, rank: usize) -> bool {
        self.queues.iter().any(|(&(own, _), queue)| own == rank && queue[0].holds_posts)
    }

    pub fn start(&mut self, rank: usize, (group, number): Call, inputs: usize, now: Instant) {
        let member = Member {
            number,
            inputs,
            phase: Phase::Arrive,
            round: 0,
            is_in_round: false,
            not_before: now,
            asked: None,
            steps_left: 2,
            holds_posts: false,
        };
        self.queues.entry((rank, group)).or_default().push_back(member);
    }

    /// Takes a step of each member that can. Says whether any did, and when they will want to go on.
    pub fn advance(
        &mut self,
        program: &mut Program,
        devices: &[Device],
        now: Instant,
    ) -> (bool, Vec<Instant>) {
        let finished = devices.iter().map(|device| device.queued).min().unwrap();
        let (mut moved, mut wakes) = (false, Vec::new());
        for (&(rank, group), queue) in &mut self.queues {
            let member = &mut queue[0];
            if now < member.not_before {
                continue;
            }
            let round = self.rounds.entry(((group, member.number), member.round)).or_default();
            if !member.is_in_round {
                if let Some(own) = member.contribution(&devices[rank], finished, now) {
                    (*round, member.is_in_round, moved) = ((round.0 + 1, round.1.and(own)), true, true);
                }
            } else if round.0 == program.groups[group].0.len() {
                self.decisions.extend(member.end_round(round.1));
                let waited = member.asked.map_or(Duration::ZERO, |asked| now - asked);
                let pause = if member.holds_posts { Duration::ZERO } else { waited / 8 };
                member.not_before = now + pause + Duration::from_micros(program.random.u64(1..3000));
                wakes.push(member.not_before);
                moved = true;
                if matches!(member.phase, Phase::Done) {
                    queue.pop_front();
                }
            }
        }
        self.queues.retain(|_, queue| !queue.is_empty());
        (moved, wakes)
    }
}

impl Member {
    /// What it says in the next exchange, once it can come to it.
    fn contribution(&mut self, device: &Device, finished: usize, now: Instant) -> Option<Readiness> {
        if matches!(self.phase, Phase::Compute) {
            self.phase = Phase::Queued(device.queued);
        }
        match self.phase {
            Phase::Ask => {
                self.holds_posts = true;
                let facts = RingFacts {
                    holds_posts: true,
                    launches: device.launches,
                    confirmed: device.confirmed,
                    is_deferring: false,
                    route_failed: false,
                };
                Some(Readiness::of(&facts, now - *self.asked.get_or_insert(now)))
            }
            Phase::Queued(launches) if finished < launches => None,
            Phase::Download if finished < self.inputs => None,
            _ => Some(Readiness::default()),
        }
    }

    fn end_round(&mut self, all: Readiness) -> Option<Go> {
        (self.round, self.is_in_round) = (self.round + 1, false);
        let decision = matches!(self.phase, Phase::Ask).then(|| all.decide());
        self.phase = match (self.phase, decision) {
            (Phase::Arrive, _) | (_, Some(Go::AskAgain)) => Phase::Ask,
            (_, Some(Go::Host)) => Phase::Download,
            (Phase::Ask | Phase::Queued(_), _) if self.steps_left > 0 => {
                self.steps_left -= 1;
                Phase::Compute
            }
            _ => Phase::Done,
        };
        self.holds_posts = matches!(self.phase, Phase::Compute);
        decision
    }
}
