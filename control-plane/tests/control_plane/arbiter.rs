//! Who gives way, and on what evidence: four ranks, in pairs, with a grace that none of these waits for.

use std::time::Duration;

use tpu_dist_control_plane::{Proposal, Verdict};

use crate::feed::HOSTS;
use crate::ledger::{SOON, VOTE, is_host, row};
use crate::offers::{group_call, offer, ranks};
use crate::sim::Sim;

const A_WHILE: Duration = Duration::from_millis(300);

fn propose(sim: &mut Sim, members: [u32; 2], module: u8, call: u64, proposal: Proposal) {
    for rank in members {
        sim.on(rank, |node, now| node.handle_propose(0, &offer(module, [row(rank, call)]), proposal, now));
    }
}

fn is_launch(sim: &mut Sim, rank: u32) -> bool {
    matches!(sim.verdict(rank), Some(Ok(Verdict::Launch { .. })))
}

#[test]
fn a_vote_gives_way_only_to_a_rank_that_waits_for_it() {
    let mut sim = Sim::new(&HOSTS, 0);
    propose(&mut sim, [0, 1], 1, 0, VOTE);
    sim.on(2, |node, now| node.handle_waiting(&ranks([3]), now));
    sim.run(10 * A_WHILE);
    assert_eq!(sim.verdict(0), None);
    sim.on(3, |node, now| node.handle_waiting(&ranks([1]), now));
    sim.run(A_WHILE);
    assert!(is_host(sim.verdict(0)) && is_host(sim.verdict(1)));

    // The next vote is not held up at all, and the one after the wait's end is waited for again.
    propose(&mut sim, [0, 1], 1, 1, VOTE);
    sim.run(SOON);
    assert!(is_host(sim.verdict(0)) && is_host(sim.verdict(1)));
    sim.on(3, |node, now| node.handle_waiting(&[], now));
    sim.run(SOON);
    propose(&mut sim, [0, 1], 1, 2, VOTE);
    sim.run(A_WHILE);
    propose(&mut sim, [2, 3], 1, 0, VOTE);
    sim.run(SOON);
    assert!((0..4).all(|rank| is_launch(&mut sim, rank)));
}

#[test]
fn a_sibling_that_stays_away_costs_one_grace() {
    let (mut sim, vote) = (Sim::new(&HOSTS, 0), Proposal::Vote { grace: Some(A_WHILE) });
    for (call, wait) in [(0, A_WHILE + SOON), (1, SOON), (2, SOON)] {
        propose(&mut sim, [0, 1], 1, call, vote);
        sim.run(wait);
        assert!(is_host(sim.verdict(0)) && is_host(sim.verdict(1)));
    }
    propose(&mut sim, [2, 3], 1, 0, vote);
    sim.run(SOON);
    propose(&mut sim, [0, 1], 1, 3, vote);
    sim.run(SOON);
    assert!((0..4).all(|rank| is_launch(&mut sim, rank)));
}

#[test]
fn only_the_side_that_holds_the_other_up_gives_way() {
    let across = |sim: &mut Sim, rank: u32| {
        sim.propose(rank, offer(2, [group_call([rank % 2, rank % 2 + 2], 0)]), VOTE)
    };
    let promised = |sim: &mut Sim, rank: u32| {
        let proposal = Proposal::Promised { grace: None };
        sim.on(rank, |node, now| node.handle_propose(0, &offer(2, [row(rank, 1)]), proposal, now));
    };
    for later in [across, promised] {
        let mut sim = Sim::new(&HOSTS, 0);
        (2..4).for_each(|rank| later(&mut sim, rank));
        propose(&mut sim, [0, 1], 1, 0, VOTE);
        sim.run(A_WHILE);
        assert!(is_host(sim.verdict(0)) && is_host(sim.verdict(1)));
        (0..2).for_each(|rank| later(&mut sim, rank));
        sim.run(SOON);
        assert!((0..4).all(|rank| is_launch(&mut sim, rank)));
    }
}

#[test]
fn an_entry_gives_way_to_a_vote_at_once() {
    let mut sim = Sim::new(&HOSTS, 0);
    propose(&mut sim, [0, 1], 9, 0, Proposal::Entry { grace: None });
    sim.propose(2, offer(1, [row(2, 0)]), VOTE);
    sim.run(SOON);
    assert!((0..2).all(|rank| matches!(sim.verdict(rank), Some(Ok(Verdict::Split { .. })))));
    assert_eq!(sim.verdict(2), None);
}
