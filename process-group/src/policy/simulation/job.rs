//! Runs a program. Threads, devices, the host route and the network are models; every decision is the real one.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tpu_dist_collectives::WorldRank;
use tpu_dist_control_plane::proto::{Arrival, Ballot, Event, Node, ROUND_WAIT, RoundEnd, Tree};
use tpu_dist_control_plane::{Digest, GroupCall, Offer, Proposal, Verdict, partition_digest};
use tpu_dist_fabric::TICK;

use super::boards::Voter;
use super::programs::{Form, GRACE, GroupId, Op, Program};
use super::rings::{Device, Rings};
use crate::call::digest;
use crate::policy::routes::{
    Action, Decision, GraphRoutes, Retry, Routes, Rules, Signature, decide_entry, widen,
};
use crate::settings::Subgroups;

/// As in the control plane's driver.
const POST_DELAY: Duration = Duration::from_millis(15);
/// No program sleeps nearly this long.
const HANG: Duration = Duration::from_secs(600);

/// What ranks meet in on the host: a staged call of a group, or a call with a number of its own.
type Meeting = (GroupId, u64, bool);

/// A call or a graph on its way to a verdict.
#[derive(Clone)]
struct Asking {
    op: Op,
    groups: Vec<GroupId>,
    decision: Decision,
    offer: Offer,
}

/// A thread in a round of the board.
#[derive(Clone)]
struct Voting {
    asking: Box<Asking>,
    proposal: Proposal,
    ballot: Ballot,
    arrival: Arrival,
    /// It has no core until then, so the others may be far ahead when it looks again.
    wakes: Instant,
    gives_up: Instant,
}

#[derive(Clone)]
enum Wait {
    Time(Instant),
    Order(Box<Asking>, Instant),
    Round(Voting),
    Verdict(Box<Asking>),
    /// With the launch order, for the rings that hold posts up.
    Posting(Box<Asking>),
    /// For the device to finish this many launches, and then for the rest.
    Device(usize, Option<Box<Wait>>),
    Arrive(Meeting, bool),
    Meeting(Meeting, bool),
    /// For the rings of a group to end, and then for the rest.
    Rings(GroupId, Option<Box<Wait>>),
    Sending(usize),
    Message(usize, usize),
}

#[derive(Default)]
struct Thread {
    ops: VecDeque<Op>,
    wait: Option<Wait>,
    /// Since when it has been blocked where the arbiter can be told, and whether it has been.
    blocked: Option<(Instant, bool)>,
    verdict: Option<Verdict>,
}

struct Rank {
    node: Node,
    timer: Option<Instant>,
    threads: [Thread; 2],
    routes: HashMap<GroupId, (Routes, u64)>,
    graphs: HashMap<u128, GraphRoutes>,
    entered: Vec<GroupId>,
    has_order: bool,
    posts: Vec<Offer>,
    /// If the job has one host.
    voter: Option<Voter>,
    /// The module and the partitions of each launch.
    launched: Vec<u128>,
    unmet: u64,
    step: usize,
}

impl Rank {
    fn confirmed(&self) -> u64 {
        self.voter.as_ref().map_or(0, |voter| voter.agreed).max(self.node.confirmed())
    }

    fn launches(&self) -> u64 {
        let agreed = self.voter.as_ref().map_or(0, |voter| voter.agreed);
        self.node.launches().max(agreed) + self.posts.len() as u64
    }
}

enum Input {
    Bytes(usize, Vec<u8>),
    Timer,
    Flush,
    Wake,
}

pub struct Job {
    pub program: Program,
    /// For each call that a rank has staged after a vote, the step that it was in.
    pub hosted_steps: Vec<usize>,
    /// The same for each proposal that has gone to rank 0, and for each that the board has settled.
    pub arbitrated_steps: Vec<usize>,
    pub local_steps: Vec<usize>,
    pub rings: Rings,
    /// How often a graph has run fused with its constants lifted, and as a half.
    pub fused_retries: [usize; 2],
    ranks: Vec<Rank>,
    now: Instant,
    inputs: BTreeMap<(Instant, u64), (usize, Input)>,
    serial: u64,
    longest_delay_us: u64,
    last_arrival: HashMap<(usize, usize), Instant>,
    arrivals: HashMap<Meeting, usize>,
    sent: HashSet<usize>,
    /// Whether each call of each group was launched, as its first member found.
    on_device: HashMap<(GroupId, u64), bool>,
}

impl Job {
    pub fn run(mut program: Program) -> Self {
        let (tree, now) = (Arc::new(Tree::new(&program.hosts)), Instant::now());
        let mut voters = Voter::all(tree.world()).filter(|_| program.has_board);
        let rank = |(rank, ops)| {
            let mut node = Node::new(tree.clone(), WorldRank(rank), HANG, now).unwrap();
            tree.neighbours(WorldRank(rank)).for_each(|neighbour| node.handle_linked(neighbour, now));
            Rank {
                node,
                timer: None,
                threads: [Thread { ops, ..Thread::default() }, Thread::default()],
                routes: HashMap::new(),
                graphs: HashMap::new(),
                entered: Vec::new(),
                has_order: true,
                posts: Vec::new(),
                voter: voters.next(),
                launched: Vec::new(),
                unmet: 0,
                step: 0,
            }
        };
        let mut job = Self {
            ranks: (0..).zip(std::mem::take(&mut program.ops)).map(rank).collect(),
            longest_delay_us: program.random.choice([100, 100, 3000]).unwrap(),
            rings: Rings::default(),
            fused_retries: [0; 2],
            program,
            hosted_steps: Vec::new(),
            arbitrated_steps: Vec::new(),
            local_steps: Vec::new(),
            now,
            inputs: BTreeMap::new(),
            serial: 0,
            last_arrival: HashMap::new(),
            arrivals: HashMap::new(),
            sent: HashSet::new(),
            on_device: HashMap::new(),
        };
        (0..job.ranks.len()).for_each(|rank| job.on_node(rank, |_, _| {}));
        job.run_threads();
        while !job.is_over() {
            job.require(job.now - now < HANG, "it hangs");
            job.handle_next_input();
        }
        job.require(
            job.ranks.iter().all(|rank| rank.launched == job.ranks[0].launched),
            "the launches differ",
        );
        // A rank that declines does not wait for rank 0 to hear of it.
        let delivered = job.now + Duration::from_millis(100);
        while job.inputs.first_key_value().is_some_and(|(&(at, _), _)| at < delivered) {
            job.handle_next_input();
        }
        job.require(job.ranks[0].node.backlog() == 0, "the ledger has kept something");
        job
    }

    pub fn launches(&self) -> usize {
        self.ranks.iter().map(|rank| rank.launched.len()).min().unwrap()
    }

    fn require(&self, holds: bool, fault: &str) {
        assert!(
            holds,
            "seed {}: {fault}\n{:?} {}",
            self.program.seed, self.program.handshake, self.program.story
        );
    }

    fn is_over(&self) -> bool {
        self.rings.is_empty()
            && self.ranks.iter().all(|rank| {
                let is_idle =
                    rank.threads.iter().all(|thread| thread.ops.is_empty() && thread.wait.is_none());
                is_idle && rank.posts.is_empty() && rank.node.confirmed() == rank.launches()
            })
    }

    fn schedule(&mut self, at: Instant, rank: usize, input: Input) {
        self.serial += 1;
        self.inputs.insert((at, self.serial), (rank, input));
    }

    fn handle_next_input(&mut self) {
        let ((at, _), (rank, input)) = self.inputs.pop_first().unwrap();
        self.now = at;
        let is_wake = matches!(input, Input::Wake);
        match input {
            Input::Bytes(from, bytes) => {
                self.read_board(rank);
                self.on_node(rank, |node, now| node.handle_bytes(WorldRank(from as u32), &bytes, now))
            }
            Input::Timer if self.ranks[rank].timer.take_if(|timer| *timer <= at).is_some() => {
                self.read_board(rank);
                self.on_node(rank, |node, now| node.handle_timeout(now, |_| Some(true)));
            }
            Input::Flush => self.flush(rank),
            Input::Timer | Input::Wake => {}
        }
        if is_wake
            || !self.rings.is_empty()
            || self.ranks.iter().flat_map(|rank| &rank.threads).any(|thread| thread.verdict.is_some())
        {
            self.run_threads();
        }
    }

    /// Calls a node, and carries out what it decides. Each link keeps its order.
    fn on_node(&mut self, rank: usize, call: impl FnOnce(&mut Node, Instant)) {
        call(&mut self.ranks[rank].node, self.now);
        while let Some(event) = self.ranks[rank].node.poll_event() {
            match event {
                Event::Verdict { token, result: Ok(verdict) } => {
                    self.ranks[rank].threads[token as usize].verdict = Some(verdict)
                }
                other => self.require(false, &format!("rank {rank} hears {other:?}")),
            }
        }
        while let Some(transmit) = self.ranks[rank].node.poll_transmit() {
            let arrival = self.now + Duration::from_micros(self.program.random.u64(1..self.longest_delay_us));
            let last = self.last_arrival.entry((rank, transmit.to.index())).or_insert(arrival);
            *last = arrival.max(*last);
            let at = *last;
            self.schedule(at, transmit.to.index(), Input::Bytes(rank, transmit.bytes.into()));
        }
        let Rank { node, timer, .. } = &mut self.ranks[rank];
        if let Some(at) = node.poll_timeout().filter(|&at| timer.is_none_or(|timer| at < timer)) {
            *timer = Some(at);
            self.schedule(at.max(self.now), rank, Input::Timer);
        }
    }

    fn flush(&mut self, rank: usize) {
        let Rank { posts, voter, .. } = &mut self.ranks[rank];
        let agreements = voter.as_mut().map(|voter| std::mem::take(&mut voter.agreements));
        let posts = std::mem::take(posts);
        self.on_node(rank, |node, now| {
            agreements.iter().flatten().for_each(|agreement| node.handle_agreement(agreement, now));
            node.handle_posts(&posts, now);
        });
    }

    fn read_board(&mut self, rank: usize) {
        let agreed = self.ranks[rank].voter.as_ref().map_or(0, |voter| voter.board().agreed());
        if agreed > self.ranks[rank].node.confirmed() {
            self.flush(rank);
            self.on_node(rank, |node, now| node.handle_board(agreed, now));
        }
    }

    fn run_threads(&mut self) {
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for (rank, thread) in (0..self.ranks.len()).flat_map(|rank| [(rank, 0), (rank, 1)]) {
                while self.advance(rank, thread) {
                    moved = true;
                }
            }
            moved |= self.advance_rings();
        }
    }

    fn advance_rings(&mut self) -> bool {
        if self.rings.is_empty() {
            return false;
        }
        let device = |rank: &Rank| Device {
            launches: rank.launches(),
            confirmed: rank.confirmed(),
            queued: rank.launched.len(),
        };
        let devices: Vec<_> = self.ranks.iter().map(device).collect();
        let (moved, wakes) = self.rings.advance(&mut self.program, &devices, self.now);
        wakes.into_iter().for_each(|at| self.schedule(at, 0, Input::Wake));
        moved
    }

    /// Takes one step of a thread, if it can.
    fn advance(&mut self, rank: usize, index: usize) -> bool {
        let [first, second] = &mut self.ranks[rank].threads;
        let is_joining =
            matches!(first.ops.front(), Some(Op::Join)) && (second.wait.is_some() || !second.ops.is_empty());
        let thread = if index == 0 { first } else { second };
        let next = match thread.wait.take() {
            Some(wait) => self.resume(rank, index, wait),
            None if index == 0 && is_joining => return false,
            None => match thread.ops.pop_front() {
                Some(op) => Ok(self.begin(rank, index, op)),
                None => return false,
            },
        };
        let moved = next.is_ok();
        self.ranks[rank].threads[index].wait = next.unwrap_or_else(Some);
        moved
    }

    fn rules(&self, rank: usize) -> Rules {
        let (world_size, handshake) = (self.ranks.len(), self.program.handshake);
        Rules {
            world_size,
            handshake,
            subgroups: Subgroups::Vote,
            grace: GRACE,
            timeout: HANG,
            is_shrunk: false,
            retired: false,
            unmet: self.ranks[rank].unmet,
        }
    }

    /// The group's routes on this rank, and how many calls it has numbered.
    fn group(&mut self, rank: usize, group: GroupId) -> &mut (Routes, u64) {
        let ((members, is_lockstep), size) = (&self.program.groups[group], self.ranks.len());
        self.ranks[rank].routes.entry(group).or_insert_with(|| {
            let mut routes = Routes::new(members, size);
            routes.lockstep = *is_lockstep;
            (routes, 0)
        })
    }

    fn after_device(&self, rank: usize, then: Wait) -> Option<Wait> {
        Some(Wait::Device(self.ranks[rank].launched.len(), Some(Box::new(then))))
    }

    fn begin(&mut self, rank: usize, index: usize, op: Op) -> Option<Wait> {
        match op {
            Op::Call(..) | Op::Graph(..) => return self.ask(rank, index, op),
            Op::HostCall(group, number, is_ours) => {
                return Some(Wait::Arrive((group, number as u64, false), is_ours));
            }
            Op::Send(number) => return self.after_device(rank, Wait::Sending(number)),
            Op::Receive(from, number) => return Some(Wait::Message(from, number)),
            Op::Read => return Some(Wait::Device(self.ranks[rank].launched.len(), None)),
            Op::Pause(time) => {
                self.schedule(self.now + time, rank, Input::Wake);
                return Some(Wait::Time(self.now + time));
            }
            Op::LeaveGraph => {
                for group in std::mem::take(&mut self.ranks[rank].entered) {
                    self.group(rank, group).0.set_entered(None);
                }
            }
            Op::Spawn(ops) => self.ranks[rank].threads[1].ops = ops.into(),
            Op::Join => {}
            Op::Step(step) => self.ranks[rank].step = step,
        }
        None
    }

    fn ask(&mut self, rank: usize, index: usize, op: Op) -> Option<Wait> {
        let (rules, groups) = (self.rules(rank), groups_of(&op));
        groups.iter().for_each(|&group| _ = self.group(rank, group));
        let Rank { routes: own, graphs, .. } = &mut self.ranks[rank];
        let routes: Vec<&Routes> = groups.iter().map(|group| &own[group].0).collect();
        let (decision, assumed) = match op {
            Op::Call(_, module, promise) => (
                routes[0]
                    .obstacle(&rules)
                    .is_none()
                    .then(|| routes[0].decide(&rules, promise, signature(module), true)),
                routes[0].siblings().map(|siblings| vec![siblings.digest]),
            ),
            Op::Graph(ref calls, Some(ref form), promise) => {
                let graph = graphs.entry(digest((calls, form))).or_default();
                graph.is_fickle = form.is_lifted || form.is_half;
                (graph.decide(&rules, promise, fingerprint(&op), &routes), graph.fused.clone())
            }
            Op::Graph(_, _, promise) => (decide_entry(&rules, promise, fingerprint(&op), &routes), None),
            _ => unreachable!(),
        };
        let Some(decision) = decision else { return self.refused(rank, index, &op) };
        let group_call = |(place, &group): (usize, &GroupId)| GroupCall {
            group: group.to_string().into(),
            members: self.program.groups[group].0.clone(),
            call: own[&group].1 + 1,
            digest: if let Op::Call(_, module, _) = op {
                widen(signature(module).call)
            } else {
                Digest::default()
            },
            assumed: (decision.action == Action::Post).then(|| assumed.as_ref().unwrap()[place]),
        };
        let group_calls = groups.iter().enumerate().map(group_call).collect();
        let offer = Offer { module: decision.module, group_calls, label: "".into(), site: "".into() };
        let gives_up = self.now + decision.grace().unwrap_or(HANG);
        if !self.ranks[rank].has_order {
            self.schedule(gives_up, rank, Input::Wake);
        }
        Some(Wait::Order(Box::new(Asking { op, groups, decision, offer }), gives_up))
    }

    /// A call takes a ring or the host route. A graph is tried in another form, or makes its collectives one by one.
    fn refused(&mut self, rank: usize, index: usize, op: &Op) -> Option<Wait> {
        let (calls, form, promise) = match op {
            &Op::Call(group, ..) => return self.without_module(rank, group),
            Op::Graph(calls, form, promise) => (calls, form, *promise),
            _ => unreachable!(),
        };
        let spans_world =
            calls.iter().any(|&(group, _)| self.program.groups[group].0.len() == self.ranks.len());
        let retry = |form: &Form| {
            self.ranks[rank].graphs[&digest((calls, form))].retry(
                form.is_lifted,
                calls.len() > 1,
                spans_world,
            )
        };
        let skinny = |&(group, module): &(GroupId, u8)| Op::Call(group, module, promise);
        let next: Vec<Op> = match form.as_ref().map(|form| (retry(form), form)) {
            Some((Retry::Lifted, form)) => {
                vec![Op::Graph(calls.clone(), Some(Form { is_lifted: true, ..form.clone() }), promise)]
            }
            Some((Retry::Halves, form)) => {
                let half = |part: Range<usize>| {
                    let form = Form { is_half: true, ..form.part(part.clone()) };
                    (!part.is_empty()).then(|| Op::Graph(calls[part].to_vec(), Some(form), promise))
                };
                let middle = calls.len() / 2;
                [half(0..middle), Some(skinny(&calls[middle])), half(middle + 1..calls.len())]
                    .into_iter()
                    .flatten()
                    .collect()
            }
            _ => calls.iter().map(skinny).chain([Op::LeaveGraph]).collect(),
        };
        next.into_iter().rev().for_each(|op| self.ranks[rank].threads[index].ops.push_front(op));
        None
    }

    /// A rank may wait for a ring at once, or go on. A staged call waits for its inputs, and for the group's rings.
    fn without_module(&mut self, rank: usize, group: GroupId) -> Option<Wait> {
        let number = self.number(rank, group, false);
        if self.program.has_rings && !(digest((group, number)) >> 1).is_multiple_of(4) {
            self.rings.start(rank, (group, number), self.ranks[rank].launched.len(), self.now);
            return self.program.random.bool().then_some(Wait::Rings(group, None));
        }
        let arrive = Wait::Arrive((group, number, true), true);
        self.after_device(rank, Wait::Rings(group, Some(Box::new(arrive))))
    }

    fn number(&mut self, rank: usize, group: GroupId, on_device: bool) -> u64 {
        let (_, calls) = self.group(rank, group);
        *calls += 1;
        let number = *calls;
        let first = *self.on_device.entry((group, number)).or_insert(on_device);
        self.require(first == on_device, "a group's members take different routes");
        number
    }

    /// What the thread waits for next; or as an error, the wait that goes on.
    fn resume(&mut self, rank: usize, index: usize, wait: Wait) -> Result<Option<Wait>, Wait> {
        match wait {
            Wait::Time(at) if at <= self.now => Ok(None),
            Wait::Order(asking, _) if self.ranks[rank].has_order => Ok(self.offer(rank, index, asking)),
            Wait::Order(asking, gives_up) if gives_up <= self.now => {
                self.ranks[rank].voter.iter().for_each(Voter::close_round);
                self.on_node(rank, |node, now| {
                    node.handle_decline(index as u64, &asking.offer.group_calls[0], now)
                });
                self.ranks[rank].threads[index].verdict = None;
                Ok(self.conclude(rank, index, *asking, Verdict::Host { reason: String::new() }))
            }
            Wait::Round(voting) if voting.wakes <= self.now => self.resume_voting(rank, index, voting),
            Wait::Verdict(asking) => match self.ranks[rank].threads[index].verdict.take() {
                Some(verdict) => {
                    if let (Some(voter), Verdict::Launch { partitions }) =
                        (&mut self.ranks[rank].voter, &verdict)
                    {
                        voter.handle_launch(&asking.offer, partitions);
                    }
                    self.ranks[rank].has_order = true;
                    Ok(self.conclude(rank, index, *asking, verdict))
                }
                None => Err(Wait::Verdict(asking)),
            },
            Wait::Device(count, then) if self.launches() >= count => Ok(then.map(|then| *then)),
            Wait::Arrive(meeting, is_ours) => {
                *self.arrivals.entry(meeting).or_default() += 1;
                Ok(Some(Wait::Meeting(meeting, is_ours)))
            }
            Wait::Meeting(meeting, is_ours) => {
                let members = self.program.groups[meeting.0].0.clone();
                let is_over = self.arrivals[&meeting] == members.len();
                self.block(rank, index, if is_ours { &members } else { &[] }, is_over)
                    .then_some(None)
                    .ok_or(wait)
            }
            Wait::Rings(group, ref then) => {
                let (members, is_over) = (self.program.groups[group].0.clone(), !self.rings.has(rank, group));
                if self.block(rank, index, &members, is_over) {
                    Ok(then.clone().map(|then| *then))
                } else {
                    Err(wait)
                }
            }
            Wait::Posting(asking) if !self.rings.holds_posts(rank) => {
                self.ranks[rank].has_order = true;
                Ok(self.offer(rank, index, asking))
            }
            Wait::Sending(number) => {
                self.sent.insert(number);
                Ok(None)
            }
            Wait::Message(from, number) => self
                .block(rank, index, &[WorldRank(from as u32)], self.sent.contains(&number))
                .then_some(None)
                .ok_or(wait),
            wait => Err(wait),
        }
    }

    /// Tells the control plane of a wait that has lasted a tick, and of its end. Gives `is_over` back.
    fn block(&mut self, rank: usize, index: usize, awaited: &[WorldRank], is_over: bool) -> bool {
        let blocked = &mut self.ranks[rank].threads[index].blocked;
        match *blocked {
            _ if is_over => {
                if blocked.take().is_some_and(|(_, told)| told) {
                    self.on_node(rank, |node, now| node.handle_waiting(&[], now));
                }
            }
            None => {
                *blocked = Some((self.now, false));
                self.schedule(self.now + TICK, rank, Input::Wake);
            }
            Some((since, false)) if self.now >= since + TICK => {
                *blocked = Some((since, true));
                self.flush(rank);
                self.on_node(rank, |node, now| node.handle_waiting(awaited, now));
            }
            Some(_) => {}
        }
        is_over
    }

    fn offer(&mut self, rank: usize, index: usize, asking: Box<Asking>) -> Option<Wait> {
        let Action::Propose(proposal) = asking.decision.action else {
            if self.rings.holds_posts(rank) {
                self.ranks[rank].has_order = false;
                return Some(Wait::Posting(asking));
            }
            self.ranks[rank].voter.iter_mut().for_each(|voter| voter.handle_post(&asking.offer));
            self.ranks[rank].posts.push(asking.offer.clone());
            self.schedule(self.now + POST_DELAY, rank, Input::Flush);
            return self.conclude(rank, index, *asking, Verdict::Launch { partitions: Vec::new() });
        };
        let (confirmed, own) = (self.ranks[rank].confirmed(), &mut self.ranks[rank]);
        own.has_order = false;
        let round = own.voter.as_mut().and_then(|voter| voter.arrive(confirmed, &asking.offer, proposal));
        let Some((ballot, arrival)) = round else { return self.propose(rank, index, asking, proposal) };
        let (wakes, gives_up) = (self.now + self.program.time_off_core(), self.now + ROUND_WAIT);
        self.schedule(wakes, rank, Input::Wake);
        self.schedule(gives_up, rank, Input::Wake);
        Some(Wait::Round(Voting { asking, proposal, ballot, arrival, wakes, gives_up }))
    }

    fn resume_voting(&mut self, rank: usize, index: usize, voting: Voting) -> Result<Option<Wait>, Wait> {
        let own = &mut self.ranks[rank];
        let voter = own.voter.as_mut().unwrap();
        let end = match voter.board().poll(voting.arrival) {
            Some(end) => end,
            None if voting.gives_up <= self.now => voter.board().withdraw(voting.arrival),
            None => return Err(Wait::Round(voting)),
        };
        let Voting { asking, proposal, ballot, .. } = voting;
        if end == RoundEnd::Closed {
            return Ok(self.propose(rank, index, asking, proposal));
        }
        let verdict = voter.handle_agreed(&asking.offer, proposal, ballot);
        own.posts.clear();
        own.has_order = true;
        self.local_steps.push(own.step);
        self.schedule(self.now + POST_DELAY, rank, Input::Flush);
        Ok(self.conclude(rank, index, *asking, verdict))
    }

    fn propose(
        &mut self,
        rank: usize,
        index: usize,
        asking: Box<Asking>,
        proposal: Proposal,
    ) -> Option<Wait> {
        self.ranks[rank].voter.iter().for_each(Voter::close_round);
        self.arbitrated_steps.push(self.ranks[rank].step);
        self.flush(rank);
        self.on_node(rank, |node, now| node.handle_propose(index as u64, &asking.offer, proposal, now));
        Some(Wait::Verdict(asking))
    }

    fn conclude(&mut self, rank: usize, index: usize, asking: Asking, verdict: Verdict) -> Option<Wait> {
        let Asking { op, groups, decision, .. } = asking;
        self.ranks[rank].unmet = decision.unmet_after(self.ranks[rank].unmet, &verdict);
        let built_for = match (&op, verdict) {
            (&Op::Call(group, module, _), Verdict::Launch { mut partitions }) => {
                let routes = &mut self.group(rank, group).0;
                vec![
                    routes
                        .handle_launch(&decision, (signature(module), &"".into()), partitions.pop())
                        .unwrap()
                        .digest,
                ]
            }
            (&Op::Call(group, ..), _) => {
                self.group(rank, group).0.handle_host(&decision);
                self.hosted_steps.push(self.ranks[rank].step);
                return self.refused(rank, index, &op);
            }
            (Op::Graph(calls, Some(form), _), Verdict::Launch { partitions }) => {
                self.fused_retries[0] += usize::from(form.is_lifted && form.constant != 0);
                self.fused_retries[1] += usize::from(form.is_half);
                let graph = self.ranks[rank].graphs.get_mut(&digest((calls, form))).unwrap();
                if !partitions.is_empty() {
                    graph.handle_launch(&partitions);
                    assert!(
                        graph.fused.iter().flatten().copied().eq(partitions.iter().map(partition_digest))
                    );
                }
                let built_for = graph.fused.clone().unwrap();
                for (&group, partition) in groups.iter().zip(partitions) {
                    self.group(rank, group).0.handle_graph_launch(&decision, partition);
                }
                built_for
            }
            (_, Verdict::Launch { partitions }) => {
                for (&group, partition) in groups.iter().zip(partitions) {
                    self.group(rank, group).0.set_entered(Some(partition));
                }
                self.ranks[rank].entered = groups;
                return self.refused(rank, index, &op);
            }
            (Op::Graph(calls, Some(form), _), Verdict::Split { sides }) => {
                let world_size = self.ranks.len();
                self.ranks[rank]
                    .graphs
                    .get_mut(&digest((calls, form)))
                    .unwrap()
                    .handle_split(&sides, world_size);
                return self.refused(rank, index, &op);
            }
            _ => return self.refused(rank, index, &op),
        };
        groups.iter().for_each(|&group| _ = self.number(rank, group, true));
        let (launch, place) = (digest((fingerprint(&op), built_for)), self.ranks[rank].launched.len());
        let is_alike =
            self.ranks.iter().all(|other| other.launched.get(place).is_none_or(|&theirs| theirs == launch));
        self.require(is_alike, "ranks launch different modules");
        self.ranks[rank].launched.push(launch);
        None
    }
}

fn signature(module: u8) -> Signature {
    Signature { call: digest(module), module: digest(module) }
}

/// The groups of a call or a graph, each once, in the order of their first use.
fn groups_of(op: &Op) -> Vec<GroupId> {
    match op {
        &Op::Call(group, ..) => vec![group],
        Op::Graph(calls, ..) => {
            let mut seen = HashSet::new();
            calls.iter().map(|&(group, _)| group).filter(|&group| seen.insert(group)).collect()
        }
        _ => unreachable!(),
    }
}

/// What a rank would launch, apart from its groups.
fn fingerprint(op: &Op) -> Digest {
    let groups = groups_of(op);
    widen(match op {
        &Op::Call(_, module, _) => digest(module),
        Op::Graph(calls, form, _) => {
            let place = |group| groups.iter().position(|&other| other == group);
            let compute = form.as_ref().map(|form| {
                (&form.differences, if form.is_lifted { form.constant.min(1) } else { 2 * form.constant })
            });
            digest((calls.iter().map(|&(group, module)| (place(group), module)).collect::<Vec<_>>(), compute))
        }
        _ => unreachable!(),
    })
}
