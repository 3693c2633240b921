//! The tree after it has lost ranks and hosts, on the simulated network.

use tpu_dist_collectives::WorldRank;
use tpu_dist_control_plane::proto::{Completion, Event};

use crate::faults::{SECOND, gone, survey};
use crate::ledger::SOON;
use crate::offers::ranks;
use crate::sim::{HEARTBEAT_TIMEOUT, Process, Random, Sim};

/// Enough hosts for leaders under leaders.
const HOSTS: u32 = 70;
const WORLD: u32 = 3 * HOSTS;

fn pod(seed: u64) -> Sim {
    Sim::new(&(0..WORLD).map(|rank| rank / 3).collect::<Vec<_>>(), seed)
}

fn running(sim: &Sim) -> Vec<u32> {
    (0..WORLD).filter(|&rank| sim.ranks[rank as usize].process == Process::Running).collect()
}

/// An announcement reaches each of `left` once, all answer a survey, and one wins an election.
fn assert_is_one_tree(sim: &mut Sim, left: &[u32]) {
    sim.ranks.iter_mut().for_each(|rank| rank.events.clear());
    let (&last, rest) = left.split_last().unwrap();
    let all = ranks(0..sim.tree.world());
    sim.on(last, |node, now| node.handle_announce_once(u128::MAX, &all, vec![5], now));
    let among = ranks(left.iter().copied());
    left.iter().for_each(|&rank| sim.on(rank, |node, now| node.handle_elect(3, 9, &among, SECOND, now)));
    sim.run(SOON);
    let notice = [Event::Notice { from: WorldRank(last), payload: vec![5] }];
    rest.iter().for_each(|&rank| assert_eq!(sim.ranks[rank as usize].events, notice, "rank {rank}"));

    let results: Vec<_> = sim.ranks.iter_mut().flat_map(|rank| rank.completions.drain(..)).collect();
    let winners = results.iter().filter(|&result| *result == Completion::Elected(3, true)).count();
    assert_eq!((results.len(), winners), (left.len(), 1));

    let answers = survey(sim, last, left).answers;
    assert_eq!(answers.iter().map(|(ranks, _)| ranks.len()).sum::<usize>(), left.len());
}

#[test]
fn a_dead_host_is_all_its_ranks_and_the_hosts_below_it_carry_on() {
    // Rank 0's, an inner leader's and a leaf.
    for host in [0, 1, HOSTS - 1] {
        let (mut sim, lost) = (pod(0), 3 * host..3 * host + 3);
        lost.clone().for_each(|rank| sim.set(rank, Process::Vanished));
        sim.run(HEARTBEAT_TIMEOUT + SECOND);
        let left = running(&sim);
        for &rank in &left {
            assert_eq!(gone(&sim, rank), Vec::from_iter(lost.clone().map(|rank| (rank, false))));
            let loss = sim.ranks[rank as usize].node.loss(WorldRank(lost.end - 1)).unwrap();
            assert_eq!((loss.ranks, loss.is_paused), (ranks(lost.clone()), false));
        }
        assert_is_one_tree(&mut sim, &left);
    }
}

#[test]
fn a_paused_host_is_called_that_and_learns_that_it_was_given_up() {
    for host in [0, 1] {
        let (mut sim, paused) = (pod(0), 3 * host..3 * host + 3);
        paused.clone().for_each(|rank| sim.set(rank, Process::Stopped));
        sim.run(HEARTBEAT_TIMEOUT + SECOND);
        let left = running(&sim);
        paused.clone().for_each(|rank| sim.set(rank, Process::Running));
        sim.run(3 * HEARTBEAT_TIMEOUT);
        for rank in 0..WORLD {
            assert_eq!(gone(&sim, rank), Vec::from_iter(paused.clone().map(|rank| (rank, false))), "{rank}");
            let loss = sim.ranks[rank as usize].node.loss(WorldRank(paused.start)).unwrap();
            assert_eq!((loss.ranks, loss.is_paused), (ranks(paused.clone()), true));
        }
        assert_is_one_tree(&mut sim, &left);
    }
}

#[test]
fn a_host_that_resumes_in_time_loses_nothing() {
    let mut sim = pod(0);
    for (process, time) in
        [(Process::Stopped, HEARTBEAT_TIMEOUT - SECOND), (Process::Running, HEARTBEAT_TIMEOUT)]
    {
        (3..6).for_each(|rank| sim.set(rank, process));
        sim.run(time);
    }
    assert!((0..WORLD).all(|rank| gone(&sim, rank).is_empty()));
    assert_is_one_tree(&mut sim, &Vec::from_iter(0..WORLD));
}

#[test]
fn after_any_run_of_exits_the_rest_agree_on_who_has_gone() {
    for seed in 0..25 {
        let (mut sim, mut random) = (pod(seed), Random(seed));
        for _ in 0..6 {
            // Most are near the top of the tree.
            let bound = [6, 12, WORLD.into()][random.below(3) as usize];
            let rank = random.below(bound) as u32;
            if running(&sim).contains(&rank) {
                sim.set(rank, [Process::Left, Process::Killed][random.below(2) as usize]);
            }
            sim.run([SOON / 100, SOON, SECOND][random.below(3) as usize]);
        }
        sim.run(HEARTBEAT_TIMEOUT);
        let left = running(&sim);
        let expected: Vec<_> = (0..WORLD).filter(|rank| !left.contains(rank)).collect();
        for &rank in &left {
            let mut heard: Vec<_> = gone(&sim, rank).into_iter().map(|(rank, _)| rank).collect();
            heard.sort_unstable();
            assert_eq!(heard, expected, "seed {seed}, rank {rank}");
        }
        assert_is_one_tree(&mut sim, &left);
    }
}
