//! The ledger's rules, one scenario each, on four ranks and two hosts.

use std::time::Duration;

use tpu_dist_control_plane::{
    Failure, GroupCall, Offer, Partition, Proposal, Side, Verdict, partition_digest,
};

use crate::feed::HOSTS;
use crate::offers::{group_call, offer, ranks};
use crate::sim::Sim;

pub const SOON: Duration = Duration::from_millis(10);
pub const VOTE: Proposal = Proposal::Vote { grace: None };
const GRACE: Duration = Duration::from_millis(50);

/// The group call of `rank` in its pair, [0, 1] or [2, 3].
pub fn row(rank: u32, call: u64) -> GroupCall {
    group_call([rank & 2, rank | 1], call)
}

/// The group call of `rank` in [2, 0] or [1, 3].
pub fn column(rank: u32) -> GroupCall {
    group_call([[2, 0], [1, 3]][rank as usize % 2], 0)
}

pub fn partition(groups: [[u32; 2]; 2]) -> Partition {
    groups.map(|group| ranks(group).into()).into()
}

pub fn is_host(verdict: Option<Result<Verdict, Failure>>) -> bool {
    matches!(verdict, Some(Ok(Verdict::Host { .. })))
}

/// The launch and the ranks of each side, which every rank must have been told alike.
fn mismatch(sim: &Sim) -> (u64, Vec<Vec<u32>>) {
    assert!((1..4).all(|rank| sim.failure(rank) == sim.failure(0)));
    let Some(Failure::Mismatch { launch, sides }) = sim.failure(0) else { panic!("{:?}", sim.failure(0)) };
    (*launch, sides.iter().map(|side| side.ranks.iter().map(|rank| rank.0).collect()).collect())
}

#[test]
fn a_graph_on_a_mesh_gets_both_partitions_whatever_the_proposals_and_labels() {
    let mut sim = Sim::new(&HOSTS, 0);
    let partitions = vec![partition([[0, 1], [2, 3]]), partition([[2, 0], [1, 3]])];
    let assumed = Some(partition_digest(&partitions[1]));
    sim.post(0, offer(1, [row(0, 0), GroupCall { assumed, ..column(0) }]));
    for (rank, proposal) in [(1, Proposal::Graph), (2, Proposal::Firm), (3, Proposal::Graph)] {
        let label = format!("seen from {rank}").into();
        sim.propose(rank, Offer { label, ..offer(1, [row(rank, 0), column(rank)]) }, proposal);
    }
    sim.run(SOON);
    for rank in 1..4 {
        assert_eq!(sim.verdict(rank), Some(Ok(Verdict::Launch { partitions: partitions.clone() })));
    }
    assert!(sim.ranks.iter().all(|rank| (rank.node.launches(), rank.node.confirmed()) == (1, 1)));
}

#[test]
fn any_difference_is_a_mismatch_that_names_the_odd_rank() {
    let odd_offers = [
        offer(2, [row(3, 0)]),
        offer(1, []),
        offer(1, [row(3, 1)]),
        offer(1, [group_call([3, 2], 0)]),
        offer(1, [group_call([3], 0)]),
        offer(1, [column(3)]),
        offer(1, [GroupCall { group: "other".into(), ..row(3, 0) }]),
        offer(1, [GroupCall { digest: [1; 32], ..row(3, 0) }]),
        offer(1, [GroupCall { assumed: Some(partition_digest(&partition([[1, 0], [2, 3]]))), ..row(3, 0) }]),
    ];
    for odd in odd_offers {
        // Once with every rank, and once with rank 1 never offering.
        for (others, wait) in [(vec![0, 1, 2], SOON), (vec![0, 2], Duration::from_secs(1))] {
            let mut sim = Sim::new(&HOSTS, 0);
            others.iter().for_each(|&rank| sim.post(rank, offer(1, [row(rank, 0)])));
            sim.propose(3, odd.clone(), Proposal::Firm);
            sim.run(wait);
            assert_eq!(
                mismatch(&sim),
                (0, vec![others[..others.len() - 1].to_vec(), vec![2], vec![3]]),
                "{odd:?}"
            );
            let Some(Err(Failure::Mismatch { sides, .. })) = sim.verdict(3) else { panic!("{odd:?}") };
            assert_eq!(sides[2], Side { ranks: ranks([3]), offer: odd.clone() });
        }
    }
}

#[test]
fn a_mismatch_waits_for_a_straggler_but_a_slow_rank_is_no_fault() {
    let mut sim = Sim::new(&HOSTS, 0);
    (0..3).for_each(|rank| sim.post(rank, offer(1, [row(rank, 0)])));
    sim.run(Duration::from_secs(60));
    (0..3).for_each(|rank| sim.post(rank, offer(2 + rank as u8 % 2, [])));
    sim.run(Duration::from_millis(800));
    assert_eq!(sim.failure(0), None);
    sim.post(3, offer(1, [row(3, 0)]));
    sim.post(3, offer(2, []));
    sim.run(SOON);
    assert_eq!(mismatch(&sim), (1, vec![vec![0, 2, 3], vec![1]]));
    assert_eq!(
        sim.failure(2).unwrap().to_string(),
        "launch #1 does not match\n  ranks 0,2,3  module 2  train.py:88\n  rank 1  module 3  train.py:88"
    );
}

#[test]
fn a_lone_graph_splits_and_offers_again_for_the_same_launch() {
    let mut sim = Sim::new(&HOSTS, 0);
    (0..3).for_each(|rank| sim.propose(rank, offer(1, [row(rank, 0)]), VOTE));
    sim.propose(3, offer(9, []), Proposal::Graph);
    sim.run(SOON);
    assert!(matches!(sim.verdict(3), Some(Ok(Verdict::Split { sides })) if sides.len() == 3));
    assert_eq!(sim.verdict(0), None);
    sim.propose(3, offer(1, [row(3, 0)]), VOTE);
    sim.run(SOON);
    assert!((0..4).all(|rank| matches!(sim.verdict(rank), Some(Ok(Verdict::Launch { .. })))));
}

#[test]
fn unequal_groups_take_the_host_route_firm_members_included() {
    let mut sim = Sim::new(&HOSTS, 0);
    for (rank, proposal) in [(0, VOTE), (1, Proposal::Firm), (2, VOTE)] {
        sim.propose(rank, offer(1, [group_call(0..3, 0)]), proposal);
    }
    sim.propose(3, offer(1, [group_call([3], 0)]), VOTE);
    sim.run(SOON);
    assert!((0..4).all(|rank| is_host(sim.verdict(rank))));
    assert_eq!((sim.ranks[0].node.backlog(), sim.ranks[0].node.launches()), (0, 0));
}

/// Rank 2 has been sent to the host route for call 0 by its grace, and rank 3 has not offered yet.
fn after_a_grace() -> Sim {
    let mut sim = Sim::new(&HOSTS, 0);
    sim.propose(2, offer(1, [row(2, 0)]), Proposal::Vote { grace: Some(GRACE) });
    sim.run(GRACE);
    assert_eq!(sim.verdict(2), None);
    sim.run(SOON);
    let reason = "ranks 0,1,3 did not make a matching call within 50ms".to_owned();
    assert_eq!(sim.verdict(2), Some(Ok(Verdict::Host { reason })));
    sim
}

#[test]
fn a_late_member_follows_its_group_to_the_host() {
    for proposal in [VOTE, Proposal::Firm] {
        let mut sim = after_a_grace();
        assert_eq!(sim.ranks[0].node.backlog(), 1);
        sim.propose(3, offer(1, [row(3, 0)]), proposal);
        sim.run(SOON);
        assert!(is_host(sim.verdict(3)));
        assert_eq!(sim.ranks[0].node.backlog(), 0);
    }
}

#[test]
fn posting_a_call_that_went_to_the_host_is_a_mismatch() {
    let mut sim = after_a_grace();
    sim.post(3, offer(1, [row(3, 0)]));
    sim.run(SOON);
    assert_eq!(mismatch(&sim), (0, vec![vec![2], vec![3]]));
}

#[test]
fn a_graph_splits_if_its_group_already_waits_on_the_host() {
    let mut sim = after_a_grace();
    sim.propose(3, offer(9, [column(3), row(3, 0)]), Proposal::Graph);
    sim.run(SOON);
    assert!(matches!(sim.verdict(3), Some(Ok(Verdict::Split { .. }))));
    sim.propose(3, offer(1, [row(3, 0)]), VOTE);
    sim.run(SOON);
    assert!(is_host(sim.verdict(3)));
}

#[test]
fn the_grace_runs_from_the_first_offer_of_the_group() {
    let mut sim = Sim::new(&HOSTS, 0);
    sim.propose(2, offer(1, [row(2, 0)]), Proposal::Firm);
    sim.run(GRACE);
    sim.propose(3, offer(1, [row(3, 0)]), Proposal::Vote { grace: Some(GRACE) });
    sim.run(SOON);
    assert!(is_host(sim.verdict(2)) && is_host(sim.verdict(3)));
}

#[test]
fn a_vote_outlasts_its_grace_if_a_member_has_posted_the_call() {
    let mut sim = Sim::new(&HOSTS, 0);
    sim.post(2, offer(1, [row(2, 0)]));
    sim.propose(3, offer(1, [row(3, 0)]), Proposal::Vote { grace: Some(GRACE) });
    sim.run(10 * GRACE);
    (0..2).for_each(|rank| sim.post(rank, offer(1, [row(rank, 0)])));
    sim.run(SOON);
    assert!(matches!(sim.verdict(3), Some(Ok(Verdict::Launch { .. }))));
}

#[test]
fn a_firm_member_of_a_voting_group_is_no_mismatch_while_a_rank_is_late() {
    let mut sim = Sim::new(&HOSTS, 0);
    sim.post(0, offer(2, []));
    sim.propose(2, offer(1, [row(2, 0)]), VOTE);
    sim.propose(3, offer(1, [row(3, 0)]), Proposal::Firm);
    sim.run(Duration::from_secs(5));
    sim.post(1, offer(2, []));
    sim.run(SOON);
    assert!(is_host(sim.verdict(2)) && is_host(sim.verdict(3)));
}

#[test]
fn a_decline_frees_the_group_and_leaves_the_decliners_proposal_standing() {
    let mut sim = Sim::new(&HOSTS, 0);
    sim.propose(2, offer(1, [row(2, 0)]), VOTE);
    sim.propose(3, offer(2, []), Proposal::Firm);
    sim.on(3, |node, now| node.handle_decline(1, &row(3, 0), now));
    sim.run(SOON);
    assert!(is_host(sim.verdict(2)) && is_host(sim.verdict(3)));
    (0..3).for_each(|rank| sim.post(rank, offer(2, [])));
    sim.run(SOON);
    assert_eq!(sim.verdict(3), Some(Ok(Verdict::Launch { partitions: vec![] })));
}

#[test]
fn a_rank_may_post_thousands_of_launches_ahead() {
    let mut sim = Sim::new(&HOSTS, 0);
    let offers: Vec<_> = (0..3000).map(|call| offer(call as u8, [group_call(0..4, call)])).collect();
    for rank in [3, 0, 2, 1] {
        assert_eq!(sim.ranks[0].node.confirmed(), 0);
        sim.on(rank, |node, now| node.handle_posts(&offers, now));
        sim.run(Duration::from_secs(2));
    }
    assert!(sim.ranks.iter().all(|rank| rank.node.confirmed() == 3000 && rank.node.backlog() == 0));
}

#[test]
fn misuse_is_a_mismatch_on_every_rank() {
    let misuses: [fn(&mut Sim); 5] = [
        |sim| sim.propose(3, offer(1, [row(0, 0)]), Proposal::Firm),
        |sim| sim.propose(3, offer(1, [group_call([3, u32::MAX], 0)]), Proposal::Graph),
        |sim| sim.propose(3, offer(1, [group_call([], 0)]), VOTE),
        |sim| sim.propose(3, offer(1, []), VOTE),
        |sim| {
            sim.propose(3, offer(1, []), Proposal::Firm);
            sim.post(3, offer(1, []));
        },
    ];
    for misuse in misuses {
        let mut sim = Sim::new(&HOSTS, 0);
        misuse(&mut sim);
        sim.run(SOON);
        assert_eq!(mismatch(&sim), (0, vec![vec![3]]));
        assert!(matches!(sim.verdict(3), Some(Err(Failure::Mismatch { .. }))));
    }
}

#[test]
fn the_root_hears_one_small_message_from_each_child_however_many_ranks_agree() {
    for per_host in [2, 64] {
        let world = 8 * per_host;
        let mut sim = Sim::new(&(0..world).map(|rank| rank / per_host).collect::<Vec<_>>(), 0);
        for rank in 0..world {
            sim.propose(
                rank,
                offer(1, [group_call(0..world, 0), group_call((rank % 2..world).step_by(2), 0)]),
                Proposal::Graph,
            );
        }
        sim.run(SOON);
        assert!(sim.ranks.iter().all(|rank| rank.node.launches() == 1));
        assert_eq!(sim.ranks[0].received.len() as u32, per_host - 1 + 7);
        assert!(sim.ranks[0].received.iter().all(|message| message.len() < 256));
    }
}
