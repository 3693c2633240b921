//! Random programs. Each is one list of operations for the whole job, of which a rank takes its own in order.
//! So it would end even if every call blocked, which is what NCCL asks of a program.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tpu_dist_collectives::WorldRank;

use crate::policy::routes::Promise;
use crate::settings::Handshake;

pub const GRACE: Duration = Duration::from_secs(2);
/// A loop's steps count from 1 after its disturbance.
pub const CHECKED_STEPS: Range<usize> = 6..9;

/// An index into [`Program::groups`].
pub type GroupId = usize;
const DEFAULT: GroupId = 0;

#[derive(Clone, Debug)]
pub enum Op {
    Call(GroupId, u8, Promise),
    /// A compiled graph: its collectives, the rest of it if they are fused, and the promise.
    Graph(Vec<(GroupId, u8)>, Option<Form>, Promise),
    LeaveGraph,
    /// A collective on CPU tensors, by a number of its own; or with `false`, one that another backend makes.
    HostCall(GroupId, usize, bool),
    Send(usize),
    Receive(usize, usize),
    /// Reads a result from the device.
    Read,
    Pause(Duration),
    /// Starts the rank's second thread.
    Spawn(Vec<Op>),
    Join,
    Step(usize),
}

/// What a fused graph holds beside its collectives.
#[derive(Clone, Debug, Default, Hash)]
pub struct Form {
    /// Tells apart the compiled functions and their halves, each of which remembers its own verdicts.
    pub name: Vec<usize>,
    /// A scalar of the rank's own, or zero.
    pub constant: u8,
    /// The collectives, by their index, before which this rank computes something of its own.
    pub differences: Vec<usize>,
    pub is_lifted: bool,
    pub is_half: bool,
}

impl Form {
    /// That of the graph which has only the collectives in `range`.
    pub fn part(&self, range: Range<usize>) -> Self {
        let kept = self.differences.iter().filter(|index| range.contains(index));
        Self {
            name: [&self.name[..], &[range.start, range.end]].concat(),
            differences: kept.map(|index| index - range.start).collect(),
            is_lifted: false,
            ..*self
        }
    }
}

/// A mesh axis: each rank's group on it.
#[derive(Clone)]
struct Axis {
    groups: Vec<GroupId>,
    is_lockstep: bool,
}

/// What all ranks do alike, by axis.
#[derive(Clone, Debug)]
enum Spmd {
    Call(usize, u8, Promise),
    Graph(Vec<(usize, u8)>, bool, Promise),
    /// A fused graph that differs: each rank's form of it, and the collective before which the rank breaks it in two.
    Differing(Vec<(usize, u8)>, Vec<(Form, usize)>, Promise),
}

pub struct Program {
    pub seed: u64,
    pub random: Rng,
    pub hosts: Vec<u32>,
    pub handshake: Handshake,
    /// The members of each, and whether it is promised lockstep.
    pub groups: Vec<(Arc<[WorldRank]>, bool)>,
    pub ops: Vec<VecDeque<Op>>,
    pub story: String,
    /// Whether some calls that no module takes are large enough for a ring.
    pub has_rings: bool,
    /// Whether the ranks share memory, in which they can vote.
    pub has_board: bool,
    /// No rank is ever more than a few milliseconds late.
    is_steady: bool,
    /// The first is the default group.
    axes: Vec<Axis>,
    numbers: usize,
}

impl Program {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let shape: &[usize] = random.choice([&[2, 2][..], &[2, 2], &[2, 3], &[2, 4], &[2, 2, 2]]).unwrap();
        let size: usize = shape.iter().product();
        let mut program = Self {
            seed,
            hosts: (0..size).map(|_| random.u32(0..3)).collect(),
            handshake: random.choice([Handshake::Off, Handshake::Compile, Handshake::Dispatch]).unwrap(),
            random,
            groups: Vec::new(),
            ops: vec![VecDeque::new(); size],
            story: format!("mesh {shape:?}"),
            has_rings: false,
            has_board: false,
            is_steady: false,
            axes: Vec::new(),
            numbers: 0,
        };
        let mut order: Vec<usize> = (0..size).collect();
        let world = program.axis(&order, 1, size, false);
        program.axes.push(world);
        // Two meshes, the second over the ranks in another order.
        for is_lockstep in [false, program.random.bool()] {
            let mut stride = 1;
            for &length in shape {
                let axis = program.axis(&order, stride, length, is_lockstep);
                program.axes.push(axis);
                stride *= length;
            }
            program.random.shuffle(&mut order);
        }
        program
    }

    /// The same program, with all its ranks on one host.
    pub fn on_one_host(mut self) -> Self {
        self.hosts.fill(0);
        self.has_board = true;
        self.story += "\non one host";
        self
    }

    /// For how long a thread that has begun to wait does not run.
    pub fn time_off_core(&mut self) -> Duration {
        let longest = if self.random.u8(0..30) == 0 && !self.is_steady { 60_000 } else { 300 };
        Duration::from_micros(self.random.u64(0..longest))
    }

    fn size(&self) -> usize {
        self.ops.len()
    }

    fn group(&mut self, members: &[usize], is_lockstep: bool) -> GroupId {
        self.groups.push((members.iter().map(|&rank| WorldRank(rank as u32)).collect(), is_lockstep));
        self.groups.len() - 1
    }

    fn axis(&mut self, order: &[usize], stride: usize, length: usize, is_lockstep: bool) -> Axis {
        let mut groups = vec![0; order.len()];
        for first in (0..order.len()).filter(|place| (place / stride).is_multiple_of(length)) {
            let members: Vec<usize> = (0..length).map(|index| order[first + index * stride]).collect();
            let group = self.group(&members, is_lockstep);
            members.iter().for_each(|&rank| groups[rank] = group);
        }
        Axis { groups, is_lockstep }
    }

    fn members(&self, group: GroupId) -> Vec<usize> {
        self.groups[group].0.iter().map(|rank| rank.index()).collect()
    }

    fn add_to_members(&mut self, group: GroupId, op: Op) {
        self.story += &format!("\n{:?}: {op:?}", self.members(group));
        self.members(group).into_iter().for_each(|rank| self.ops[rank].push_back(op.clone()));
    }

    fn random_spmd(&mut self, axes: &[usize]) -> Spmd {
        let random = &mut self.random;
        let promise = if random.u8(0..4) == 0 { Promise::Lockstep } else { Promise::None };
        let call = |random: &mut Rng| (*random.choice(axes).unwrap(), random.u8(0..3));
        if random.u8(0..3) > 0 {
            let (axis, module) = call(random);
            return Spmd::Call(axis, module, promise);
        }
        let is_fused = promise == Promise::Lockstep || self.handshake != Handshake::Off;
        Spmd::Graph((0..random.usize(1..4)).map(|_| call(random)).collect(), is_fused, promise)
    }

    fn differing_graph(&mut self, axes: &[usize]) -> Spmd {
        let (name, size, random) = (self.number(), self.size(), &mut self.random);
        let promise =
            if self.handshake == Handshake::Off || random.bool() { Promise::Lockstep } else { Promise::None };
        let count = random.usize(1..7);
        let call = |_| (if random.bool() { 0 } else { *random.choice(axes).unwrap() }, random.u8(0..3));
        let calls: Vec<_> = (0..count).map(call).collect();
        let [has_constants, has_differences, has_breaks] = [2, 2, 4].map(|odds| random.u8(0..odds) == 0);
        let (differs_at, breaks_at) = (random.usize(0..calls.len()), random.usize(0..calls.len()));
        let form = |rank: usize| {
            let constant = if has_constants { 1 + rank as u8 } else { 0 };
            let differences = Vec::from_iter((has_differences && random.bool()).then_some(differs_at));
            (
                Form { name: vec![name], constant, differences, ..Form::default() },
                if has_breaks && random.bool() { breaks_at } else { 0 },
            )
        };
        let forms = (0..size).map(form).collect();
        Spmd::Differing(calls, forms, promise)
    }

    fn add_spmd(&mut self, spmd: &Spmd) {
        for rank in 0..self.size() {
            let group = |axis: usize| self.axes[axis].groups[rank];
            let on_groups =
                |calls: &[(usize, u8)]| calls.iter().map(|&(axis, module)| (group(axis), module)).collect();
            let ops = match spmd {
                &Spmd::Call(axis, module, promise) => vec![Op::Call(group(axis), module, promise)],
                Spmd::Graph(calls, is_fused, promise) => {
                    vec![Op::Graph(on_groups(calls), is_fused.then(Form::default), *promise)]
                }
                Spmd::Differing(calls, forms, promise) => {
                    let (form, cut) = &forms[rank];
                    let parts = [0..*cut, *cut..calls.len()].into_iter().filter(|part| !part.is_empty());
                    parts
                        .map(|part| {
                            Op::Graph(on_groups(&calls[part.clone()]), Some(form.part(part)), *promise)
                        })
                        .collect()
                }
            };
            let longest = if self.random.u8(0..20) == 0 && !self.is_steady { 80_000 } else { 2_000 };
            self.ops[rank].push_back(Op::Pause(Duration::from_micros(self.random.u64(0..longest))));
            self.ops[rank].extend(ops);
        }
    }

    /// A group that nobody has promised for: one of a mesh, or any ranks.
    fn free_group(&mut self) -> GroupId {
        let free: Vec<_> =
            self.axes[1..].iter().filter(|axis| !axis.is_lockstep).flat_map(|axis| &axis.groups).collect();
        if self.random.u8(0..4) > 0 {
            return **self.random.choice(&free).unwrap();
        }
        let mut ranks: Vec<usize> = (0..self.size()).collect();
        self.random.shuffle(&mut ranks);
        let count = self.random.usize(2..ranks.len());
        self.group(&ranks[..count], false)
    }

    /// One group makes calls that its siblings do not.
    fn add_extra_calls(&mut self) {
        let group = self.free_group();
        let calls: Vec<_> = (0..self.random.usize(1..4)).map(|_| (group, self.random.u8(0..6))).collect();
        let eager = calls.iter().map(|&(group, module)| Op::Call(group, module, Promise::None));
        let (is_compiled, is_mixed) = (self.random.bool(), self.random.bool());
        self.story +=
            &format!("\n{:?}: {calls:?}, compiled: {is_compiled}, mixed: {is_mixed}", self.members(group));
        for rank in self.members(group) {
            if is_compiled && !(is_mixed && self.random.bool()) {
                self.ops[rank].push_back(Op::Graph(
                    calls.clone(),
                    (self.handshake != Handshake::Off).then(Form::default),
                    Promise::None,
                ));
            } else {
                self.ops[rank].extend(eager.clone());
            }
        }
    }

    fn add_pause(&mut self, longest: Duration) {
        let pause = Op::Pause(longest.mul_f64(self.random.f64().powi(2)));
        let (group, rank) = (self.free_group(), self.random.usize(0..self.size()));
        if self.random.bool() {
            return self.add_to_members(group, pause);
        }
        self.story += &format!("\n{rank}: {pause:?}");
        self.ops[rank].push_back(pause);
    }

    fn number(&mut self) -> usize {
        self.numbers += 1;
        self.numbers
    }

    /// A second thread makes calls on groups of its own, while the first goes on with the others.
    fn add_threads(&mut self) {
        let size = self.size();
        let order: Vec<usize> = (0..size).collect();
        let own = [(1, size), (1, 2), (size / 2, 2)]
            .map(|(stride, length)| self.axis(&order, stride, length, false));
        let calls = [3, 2].map(|axes| {
            let count = self.random.usize(1..5);
            (0..count).map(|_| (self.random.usize(0..axes), self.random.u8(0..3))).collect::<Vec<_>>()
        });
        self.story += &format!("\nthreads {calls:?}");
        for rank in 0..size {
            let mut ops = |calls: &[(usize, u8)], axes: &[Axis]| -> Vec<Op> {
                let mut call = |&(axis, module): &(usize, u8)| {
                    let group = axes[axis].groups[rank];
                    let promise = if group == DEFAULT { Promise::None } else { Promise::Unordered };
                    [
                        Op::Pause(Duration::from_micros(self.random.u64(0..30_000))),
                        Op::Call(group, module, promise),
                    ]
                };
                calls.iter().flat_map(&mut call).collect()
            };
            let (second, first) = (ops(&calls[0], &own), ops(&calls[1], &self.axes));
            self.ops[rank].extend([Op::Spawn(second)].into_iter().chain(first).chain([Op::Join]));
        }
    }

    fn add_disturbance(&mut self) {
        match self.random.u8(0..10) {
            0..4 => self.add_extra_calls(),
            4 => self.add_pause(6 * GRACE),
            5 => self.add_pause(GRACE / 4),
            6 => {
                let (from, number) = (self.random.usize(0..self.size()), self.number());
                let to = (from + self.random.usize(1..self.size())) % self.size();
                self.story += &format!("\n{from} sends to {to}");
                self.ops[from].push_back(Op::Send(number));
                self.ops[to].push_back(Op::Receive(from, number));
            }
            7 => {
                let group = if self.random.bool() { DEFAULT } else { self.free_group() };
                let call = Op::HostCall(group, self.number(), self.random.u8(0..3) > 0);
                self.add_to_members(group, call);
            }
            8 => self.add_threads(),
            _ => {
                let group = self.free_group();
                self.add_to_members(group, Op::Read);
            }
        }
    }

    /// Calls that come again and again, among all else that a program may do.
    pub fn anything(seed: u64) -> Self {
        let mut program = Self::new(seed);
        let axes: Vec<usize> = (0..program.axes.len()).collect();
        let mut usual: Vec<Spmd> = (0..4).map(|_| program.random_spmd(&axes)).collect();

        usual.extend(program.random.bool().then(|| program.differing_graph(&axes)));
        program.has_rings = program.random.bool();
        for _ in 0..program.random.usize(4..24) {
            if program.random.u8(0..5) < 2 {
                program.add_disturbance();
            } else {
                let spmd = program.random.choice(&usual).unwrap();
                program.story += &format!("\n{spmd:?}");
                program.add_spmd(spmd);
            }
        }
        program
    }

    /// The groups of `axis` make a call one after the other. Each but the first has a member that comes to it only
    /// after a message, which the group before sends once it has read its result. The other members come at once.
    fn add_relay(&mut self, axis: usize, module: u8) {
        let mut groups = self.axes[axis].groups.clone();
        groups.sort_unstable();
        groups.dedup();
        self.random.shuffle(&mut groups);
        let mut sender: Option<usize> = None;
        for group in groups {
            let members = self.members(group);
            if let Some(from) = sender {
                let (to, number) = (*self.random.choice(&members).unwrap(), self.number());
                self.story += &format!("\n{from} sends to {to}");
                self.ops[from].extend([Op::Read, Op::Send(number)]);
                self.ops[to].push_back(Op::Receive(from, number));
            }
            self.add_to_members(group, Op::Call(group, module, Promise::None));
            sender = self.random.choice(members);
        }
    }

    /// An SPMD loop with no late rank, in steps 0 to 11. In the middle of step 4 it may break out of its pattern, with
    /// a call that it has often made.
    pub fn steady_loop(seed: u64, breaks_out: bool) -> Self {
        let mut program = Self::new(seed);
        program.is_steady = true;
        let axes: Vec<usize> = (0..program.axes.len()).collect();
        let body: Vec<Spmd> = (0..program.random.usize(0..8)).map(|_| program.random_spmd(&axes)).collect();
        let (before, after) = body.split_at(program.random.usize(0..=body.len()));
        program.has_rings = program.random.bool();
        program.story += &format!("\n{before:?}\n{after:?}");
        for step in 0..12 {
            program.ops.iter_mut().for_each(|ops| ops.push_back(Op::Step(step)));
            before.iter().for_each(|spmd| program.add_spmd(spmd));
            if breaks_out && step == 4 {
                program.add_relay(1, 0);
            } else {
                program.add_spmd(&Spmd::Call(1, 0, Promise::None));
            }
            after.iter().for_each(|spmd| program.add_spmd(spmd));
            // As for a loss. With nothing to wait for, the first group would end its loop before the last has its message.
            if breaks_out && step == 6 {
                program.add_spmd(&Spmd::Call(0, 7, Promise::None));
                program.add_to_members(DEFAULT, Op::Read);
            }
        }
        program
    }

    /// An SPMD loop, disturbed once. One in four keeps to one axis, so that nothing holds its groups together.
    pub fn disturbed_loop(seed: u64) -> Self {
        let mut program = Self::new(seed);
        let is_loose = program.random.u8(0..4) == 0;
        let axes: Vec<usize> = if is_loose { vec![1] } else { (0..program.axes.len()).collect() };
        let mut body: Vec<Spmd> =
            (0..program.random.usize(1..6)).map(|_| program.random_spmd(&axes)).collect();
        // The step ends with a call on the world, or else with one along each axis of the first mesh.
        let last = if program.random.bool() { 0..1 } else { 1..program.axes.len().div_ceil(2) };
        body.extend(last.filter(|_| !is_loose).map(|axis| Spmd::Call(axis, 7, Promise::None)));
        program.story += &format!(" {:?} loose: {is_loose}\n{body:?}", program.handshake);
        let step = |program: &mut Self, number| {
            program.ops.iter_mut().for_each(|ops| ops.push_back(Op::Step(number)));
            body.iter().for_each(|spmd| program.add_spmd(spmd));
        };
        (0..program.random.usize(0..3)).for_each(|_| step(&mut program, 0));
        match (is_loose, program.random.bool()) {
            // Such groups would run all their steps while a sibling slept through a grace.
            (true, true) => program.add_pause(GRACE / 4),
            (true, false) => {
                let group = program.axes[1].groups[program.random.usize(0..program.ops.len())];
                for _ in 0..program.random.usize(1..4) {
                    let call = Op::Call(group, program.random.u8(0..6), Promise::None);
                    program.add_to_members(group, call);
                }
            }
            (false, _) => (0..program.random.usize(1..4)).for_each(|_| program.add_disturbance()),
        }
        // Groups that have come to run different steps together do not end together.
        (1..CHECKED_STEPS.end + if is_loose { 12 } else { 0 }).for_each(|number| step(&mut program, number));
        program
    }
}
