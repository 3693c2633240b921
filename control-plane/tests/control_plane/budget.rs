//! What each step costs a leaf and the busiest rank, counted on a 3-D mesh with 8 ranks to a host.
//!
//! `--nocapture` prints the counts. A rank has one thread and two sockets here, whatever its number of links.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tpu_dist_collectives::WorldRank;
use tpu_dist_control_plane::proto::{Completion, Event, MAX_PEERS};
use tpu_dist_control_plane::{Gather, GroupCall, Verdict};

use crate::ledger::VOTE;
use crate::offers::{offer, ranks};
use crate::sim::Sim;

/// The sizes of the axes, innermost first.
const MESHES: [[u32; 3]; 3] = [[8, 4, 2], [8, 8, 16], [8, 16, 64]];
/// Long enough for any step, and too short for a heartbeat in all of them together.
const STEP: Duration = Duration::from_millis(30);

/// What a rank has received.
#[derive(Clone, Copy, Debug)]
struct Cost {
    messages: usize,
    bytes: usize,
}

struct Pod {
    sim: Sim,
    world: u32,
    /// The sibling groups along one axis, and each rank's among them.
    groups: Vec<Arc<[WorldRank]>>,
    group_of: Vec<usize>,
}

impl Pod {
    fn new(mesh: [u32; 3], axis: usize) -> Self {
        let (world, stride, size) = (mesh.iter().product(), mesh[..axis].iter().product::<u32>(), mesh[axis]);
        let firsts = (0..world).filter(|rank| rank / stride % size == 0);
        let groups: Vec<Arc<[_]>> =
            firsts.map(|first| ranks((0..size).map(|i| first + i * stride)).into()).collect();
        let group_of =
            (0..world).map(|rank| (rank / (stride * size) * stride + rank % stride) as usize).collect();
        Self { sim: Sim::new(&Vec::from_iter((0..world).map(|rank| rank / 8)), 0), world, groups, group_of }
    }

    fn group_call(&self, rank: u32, call: u64) -> GroupCall {
        let index = self.group_of[rank as usize];
        let (group, members) = (format!("{index:032x}").into(), self.groups[index].clone());
        GroupCall { group, members, call, digest: [1; 32], assumed: None }
    }

    fn claims_at_the_root(&self) -> usize {
        let way_up = |rank| std::iter::successors(Some(WorldRank(rank)), |&rank| self.sim.tree.parent(rank));
        let subtree = |rank| way_up(rank).filter(|rank| rank.0 > 0).last();
        (1..self.world)
            .map(|rank| (subtree(rank), self.group_of[rank as usize]))
            .collect::<BTreeSet<_>>()
            .len()
    }

    fn step(&mut self, step: impl Fn(&mut Self, u32)) {
        (0..self.world).for_each(|rank| step(self, rank));
        self.sim.run(STEP);
    }

    /// The cost since the last time, to the last rank and to the busiest.
    fn cost(&mut self, what: &str) -> [Cost; 2] {
        let costs = self.sim.ranks.iter_mut().map(|rank| {
            let received = std::mem::take(&mut rank.received);
            Cost { messages: received.len(), bytes: received.iter().map(|message| message.len()).sum() }
        });
        let costs: Vec<_> = costs.collect();
        let most = |of: fn(&Cost) -> usize| costs.iter().map(of).max().unwrap();
        let both = [
            costs[costs.len() - 1],
            Cost { messages: most(|cost| cost.messages), bytes: most(|cost| cost.bytes) },
        ];
        println!("{} ranks in groups of {}, {what}: {both:?}", self.world, self.groups[0].len());
        both
    }

    /// The ranks come at random, in `waves` that are too far apart for a node to merge.
    fn vote(&mut self, call: u64, waves: u64) {
        let turns: Vec<u64> = (0..self.world).map(|_| self.sim.random.below(waves)).collect();
        for wave in 0..waves {
            for rank in (0..self.world).filter(|&rank| turns[rank as usize] == wave) {
                self.sim.propose(rank, offer(1, [self.group_call(rank, call)]), VOTE);
            }
            self.sim.run(STEP / 6);
        }
        self.sim.run(STEP);
        for rank in 0..self.world {
            let Some(Ok(Verdict::Launch { partitions })) = self.sim.verdict(rank) else {
                panic!("rank {rank}")
            };
            assert!(rank % 61 > 0 || partitions == [self.groups.clone()]);
        }
    }

    /// As a stalled call does: each rank stands, the winner asks those that it waited for, and tells them the cause.
    fn time_out(&mut self, waited_for: impl Fn(&Self, u32) -> (u128, Arc<[WorldRank]>)) -> usize {
        self.step(|pod, rank| {
            let (topic, among) = waited_for(pod, rank);
            pod.sim.on(rank, |node, now| node.handle_elect(0, topic, &among, 10 * STEP, now));
        });
        let mut results = self.sim.ranks.iter_mut().map(|rank| rank.completions.pop().unwrap());
        let winners: Vec<_> =
            (0..self.world).filter(|_| results.next() == Some(Completion::Elected(0, true))).collect();
        for &winner in &winners {
            let (topic, among) = waited_for(self, winner);
            self.sim.on(winner, |node, now| {
                node.handle_survey(0, &among, vec![0; 32], STEP, now);
                node.handle_announce_once(topic, &among, vec![winner as u8; 200], now);
            });
        }
        self.sim.run(STEP);
        for rank in 0..self.world {
            let among = waited_for(self, rank).1;
            let is_the_cause = |event: &Event| match event {
                Event::Notice { from, .. } => among.binary_search(from).is_ok(),
                Event::Surveyed { survey, .. } => survey.silent.is_empty() && survey.unreachable.is_empty(),
                _ => false,
            };
            assert!(
                self.sim.ranks[rank as usize].events.drain(..).any(|event| is_the_cause(&event)),
                "rank {rank}"
            );
        }
        winners.len()
    }
}

#[track_caller]
fn assert_within(cost: Cost, messages: usize, bytes: usize) {
    assert!(
        cost.messages <= messages && cost.bytes <= bytes,
        "{cost:?} exceeds {messages} messages or {bytes} B"
    );
}

#[test]
fn a_partition_is_sent_once_and_a_vote_then_costs_the_same_at_every_size() {
    for (mesh, axis) in MESHES.into_iter().flat_map(|mesh| [0, 1, 2].map(|axis| (mesh, axis))) {
        let mut pod = Pod::new(mesh, axis);
        let groups = pod.groups.len();
        pod.vote(1, 1);
        let [leaf, busiest] = pod.cost("first vote");
        assert_within(leaf, 1, 16 + 8 * groups);
        // Rank 0 hears of each group once from each subtree that has a member of it.
        assert_within(busiest, MAX_PEERS, 100 * (MAX_PEERS + pod.claims_at_the_root()));
        let links = pod.sim.ranks.iter().map(|rank| rank.node.neighbours().len()).max().unwrap();
        for (call, waves, what) in [(2, 1, "later vote"), (3, 4, "later vote, over 15 ms")] {
            pod.vote(call, waves);
            let [leaf, busiest] = pod.cost(what);
            assert_within(leaf, 1, 16);
            // What a leader holds may leave just before the rest of its wave comes from below.
            let messages = links * if waves > 1 { 2 * waves as usize } else { 1 };
            assert_within(busiest, messages, 100 * messages);
        }
    }
}

#[test]
fn a_call_or_a_stall_of_the_whole_world_takes_as_many_messages_at_every_size() {
    for mesh in MESHES {
        let mut pod = Pod::new([mesh.iter().product(), 1, 1], 0);
        assert!(pod.sim.ranks.iter().all(|rank| rank.node.neighbours().len() <= MAX_PEERS));
        let mut assert_flat = |what, rounds: usize, step: &dyn Fn(&mut Pod)| {
            step(&mut pod);
            let [leaf, busiest] = pod.cost(what);
            assert_within(leaf, rounds, 300);
            // Only a survey's answers need room for each rank, since every other rank here answers differently.
            let answers = if rounds > 1 { 4 * pod.world as usize } else { 0 };
            assert_within(busiest, rounds * MAX_PEERS, 100 * MAX_PEERS + answers);
        };
        assert_flat("positions", 1, &|pod| {
            pod.step(|pod, rank| pod.sim.on(rank, |node, _| node.handle_gather(0, rank.into(), Gather::All)));
            let all = Completion::Gathered(0, (0..pod.world.into()).collect());
            assert!(pod.sim.ranks.iter_mut().all(|rank| rank.completions.pop().unwrap() == all));
        });
        assert_flat("width of an all_to_all", 1, &|pod| {
            pod.step(|pod, rank| {
                pod.sim.on(rank, |node, _| node.handle_gather(0, (rank % 50).into(), Gather::Largest))
            });
            assert!(
                pod.sim
                    .ranks
                    .iter_mut()
                    .all(|rank| rank.completions.pop() == Some(Completion::Gathered(0, vec![49])))
            );
        });
        assert_flat("steady call", 1, &|pod| {
            pod.step(|pod, rank| pod.sim.post(rank, offer(1, [pod.group_call(rank, 1)])));
            assert!(pod.sim.ranks.iter().all(|rank| rank.node.confirmed() == 1));
        });
        assert_flat("timeout", 3, &|pod| assert_eq!(pod.time_out(|pod, _| (0, pod.groups[0].clone())), 1));
    }
}

#[test]
fn when_every_group_times_out_each_is_diagnosed_once_and_a_leaf_hears_of_few() {
    for (mesh, axis) in MESHES.into_iter().flat_map(|mesh| [0, 1, 2].map(|axis| (mesh, axis))) {
        let mut pod = Pod::new(mesh, axis);
        let own_group =
            |pod: &Pod, rank: u32| (pod.group_of[rank as usize] as u128, pod.group_call(rank, 0).members);
        assert_eq!(pod.time_out(own_group), pod.groups.len());
        let [leaf, busiest] = pod.cost("timeout of every group");
        assert_within(leaf, 20, 8192);
        // A group's election and survey cross rank 0 once for each subtree that has a member of it.
        let messages = 2 * pod.claims_at_the_root() + 8 * MAX_PEERS;
        assert_within(busiest, messages.min(3 * pod.world as usize), 160 * pod.world as usize);
    }
}
