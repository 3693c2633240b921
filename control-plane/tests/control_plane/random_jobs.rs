//! Random jobs on a network with random delays: mixed proposals and caches, drifting siblings, and one fault.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tpu_dist_control_plane::{Failure, GroupCall, Offer, Proposal, Verdict};

use crate::offers::{group_call, offer, ranks};
use crate::sim::{HEARTBEAT_TIMEOUT, Process, Random, Sim};

const DIVERTED: u8 = 255;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    Kill,
    Leave,
    Divert,
}

#[derive(Clone)]
enum Action {
    Post(Offer),
    Propose(Offer, Proposal),
    Decline(GroupCall),
    /// With the collective to run if the graph is split.
    Graph(Offer, Offer),
}

/// Each rank's program. It starts and ends with a barrier, and is free of mismatches.
fn programs(world: u32, steps: u64, random: &mut Random) -> Vec<VecDeque<Action>> {
    let barrier = |call| Action::Propose(offer(0, [group_call(0..world, call)]), Proposal::Firm);
    let mut programs = vec![VecDeque::from([barrier(0)]); world as usize];
    for step in 1..=steps {
        let collective = offer(step as u8, [group_call(0..world, 10 * step)]);
        let (kind, uniform, strided) = (random.below(3), random.below(2) == 0, random.below(2) == 0);
        let group_of = |rank| if strided { rank % 2 } else { rank / (world / 2) };
        let variants = [(); 2].map(|()| if uniform { 0 } else { random.below(3) });
        for (rank, program) in (0..).zip(&mut programs) {
            let members: Vec<u32> = (0..world).filter(|&other| group_of(other) == group_of(rank)).collect();
            let variant = variants[group_of(rank) as usize];
            let odd = !uniform && random.below(4) == 0;
            match kind {
                0 if random.below(2) == 0 => program.push_back(Action::Post(collective.clone())),
                0 => program.push_back(Action::Propose(collective.clone(), Proposal::Firm)),
                // A warm cache may hold the graph already split, and a recompile gives another graph.
                1 if odd && random.below(2) == 0 => program.push_back(Action::Post(collective.clone())),
                1 => {
                    let graph =
                        offer(100 + 2 * step as u8 + u8::from(odd), [group_call(members, 10 * step + 9)]);
                    program.push_back(Action::Graph(graph, collective.clone()));
                }
                // A sibling may make another call, or one call more.
                _ => program.extend((0..=variant / 2).map(|extra| {
                    let place = group_call(members.clone(), 10 * step + 1 + extra);
                    let call = offer(50 + variant as u8, [place.clone()]);
                    let grace = Some(Duration::from_millis(random.below(30)));
                    match random.below(3) {
                        0 if odd => Action::Decline(place),
                        1 if rank != members[0] => Action::Propose(call, Proposal::Firm),
                        2 => Action::Propose(call, Proposal::Vote { grace: None }),
                        _ => Action::Propose(call, Proposal::Vote { grace }),
                    }
                })),
            }
        }
    }
    programs.iter_mut().for_each(|program| program.push_back(barrier(1)));
    programs
}

struct Job {
    sim: Sim,
    programs: Vec<VecDeque<Action>>,
    waiting: Vec<Option<Action>>,
    /// The module of each launch that each rank has taken.
    launched: Vec<Vec<u8>>,
    /// Whether a call went to the device, by the first verdict that any rank got for it.
    routes: HashMap<(Vec<u32>, u64), bool>,
}

impl Job {
    /// Lets a rank take its verdict or its next action. A rank that is done leaves.
    fn step(&mut self, rank: u32) {
        let me = rank as usize;
        if let Some(action) = self.waiting[me].take() {
            match self.sim.verdict(rank) {
                None => self.waiting[me] = Some(action),
                Some(Err(_)) => self.programs[me].clear(),
                Some(Ok(verdict)) => self.record(me, action, verdict),
            }
            return;
        }
        match self.programs[me].pop_front() {
            None => self.sim.set(rank, Process::Left),
            Some(Action::Post(offer)) => {
                self.launched[me].push(offer.module[0]);
                self.sim.post(rank, offer);
            }
            Some(action) => {
                match action.clone() {
                    Action::Propose(offer, proposal) => self.sim.propose(rank, offer, proposal),
                    Action::Decline(group_call) => {
                        self.sim.on(rank, |node, now| node.handle_decline(0, &group_call, now))
                    }
                    Action::Graph(offer, _) | Action::Post(offer) => {
                        self.sim.propose(rank, offer, Proposal::Graph)
                    }
                }
                self.waiting[me] = Some(action);
            }
        }
    }

    fn record(&mut self, me: usize, action: Action, verdict: Verdict) {
        let (group_call, module) = match &action {
            Action::Decline(group_call) => (group_call, 0),
            Action::Post(offer) | Action::Propose(offer, _) | Action::Graph(offer, _) => {
                (&offer.group_calls[0], offer.module[0])
            }
        };
        // A graph has one verdict for the whole world, and a collective one for its group.
        let is_graph = matches!(action, Action::Graph(..));
        let members = group_call.members.iter().map(|rank| rank.0).filter(|_| !is_graph).collect();
        let device = matches!(verdict, Verdict::Launch { .. });
        assert_eq!(
            *self.routes.entry((members, group_call.call)).or_insert(device),
            device,
            "opposite verdicts"
        );
        match (verdict, &action) {
            (Verdict::Launch { partitions }, _) => {
                let mut covered = partitions[0].concat();
                covered.sort();
                assert_eq!(covered, ranks(0..self.sim.tree.world()));
                assert!(partitions[0].contains(&group_call.members));
                self.launched[me].push(module);
            }
            (Verdict::Split { .. }, Action::Graph(_, collective)) => {
                self.programs[me].push_front(Action::Post(collective.clone()));
            }
            (verdict, _) => assert!(matches!(verdict, Verdict::Host { .. }) && !is_graph),
        }
    }
}

fn run(hosts: &[u32], seed: u64, steps: u64, fault: Fault, delay_us: u64) {
    let (world, mut sim) = (hosts.len() as u32, Sim::new(hosts, seed));
    sim.max_delay = Duration::from_micros(delay_us);
    let mut programs = programs(world, steps, &mut sim.random);
    let (victim, fault_turn) = (sim.random.below(world.into()) as u32, sim.random.below(12 * steps));
    if fault == Fault::Divert {
        *programs[victim as usize].back_mut().unwrap() = Action::Propose(offer(DIVERTED, []), Proposal::Firm);
    }
    let (waiting, launched) = (vec![None; hosts.len()], vec![vec![]; hosts.len()]);
    let mut job = Job { sim, programs, waiting, launched, routes: HashMap::new() };

    let deadline = job.sim.now + 3 * HEARTBEAT_TIMEOUT;
    for turn in 0.. {
        let running: Vec<_> =
            (0..world).filter(|&rank| job.sim.ranks[rank as usize].process == Process::Running).collect();
        if running.is_empty() {
            break;
        }
        assert!(job.sim.now < deadline, "ranks {running:?} are stuck");
        for rank in running {
            match fault {
                Fault::Kill if (rank, turn) == (victim, fault_turn) => job.sim.set(rank, Process::Killed),
                Fault::Leave if (rank, turn) == (victim, fault_turn) => job.sim.set(rank, Process::Left),
                _ if job.sim.random.below(3) > 0 => job.step(rank),
                _ => {}
            }
        }
        job.sim.run(Duration::from_millis(if turn < 1000 { 1 } else { 50 }));
    }

    let confirmed = job.sim.ranks.iter().map(|rank| rank.node.confirmed()).max().unwrap() as usize;
    for launch in 0..confirmed {
        assert!(job.launched.iter().filter_map(|modules| modules.get(launch)).is_sorted_by(|a, b| a == b));
    }
    for rank in 0..world {
        match (fault, job.sim.failure(rank)) {
            (Fault::None, None) => {
                assert_eq!(job.launched[rank as usize].len(), confirmed);
                assert_eq!(job.sim.ranks[0].node.backlog(), 0);
            }
            (Fault::Kill | Fault::Leave, None) => {}
            (Fault::Kill | Fault::Leave, Some(Failure::Gone { rank, clean, .. })) => {
                assert_eq!(*clean, job.sim.ranks[rank.index()].process == Process::Left);
            }
            // A firm member relies on a fellow member's vote to follow it to the host. If a death keeps that
            // vote away while the siblings move on, the firm offers that remain do differ.
            (Fault::Kill, Some(Failure::Mismatch { sides, .. })) => {
                let offered = |rank| sides.iter().any(|side| side.ranks.contains(rank));
                let mut groups = sides.iter().map(|side| &side.offer.group_calls[0].members);
                assert!(groups.any(|members| members.len() < hosts.len() && !members.iter().all(offered)));
            }
            (Fault::Divert, Some(Failure::Mismatch { sides, .. })) => {
                assert!(
                    sides
                        .iter()
                        .any(|side| side.ranks == ranks([victim]) && side.offer.module[0] == DIVERTED)
                );
            }
            (_, failure) => panic!("rank {rank} ended with {failure:?}"),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn verdicts_never_conflict_and_every_round_ends(
        hosts in (1..=4usize).prop_flat_map(|pairs| proptest::collection::vec(0..3u32, 2 * pairs)),
        seed: u64,
        steps in 1..12u64,
        fault in proptest::sample::select(&[Fault::None, Fault::Kill, Fault::Leave, Fault::Divert][..]),
        delay_us in 1..8000u64,
    ) {
        run(&hosts, seed, steps, fault, delay_us);
    }
}
