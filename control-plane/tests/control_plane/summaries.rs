//! Groups whose last call was launched send only a summary of the next. That must change no verdict.

use std::time::Duration;

use tpu_dist_control_plane::{Failure, GroupCall, Proposal, Verdict, partition_digest};

use crate::feed::HOSTS;
use crate::ledger::{SOON, VOTE, column, is_host, partition, row};
use crate::offers::{group_call, offer, ranks};
use crate::sim::{Process, Sim};

type Verdicts = Vec<Option<Result<Verdict, Failure>>>;

fn verdicts(sim: &mut Sim, wait: Duration) -> Verdicts {
    sim.run(wait);
    (0..sim.tree.world()).map(|rank| sim.verdict(rank)).collect()
}

/// Four ranks after two launches: of their rows and columns if they are to be `in_step`, and else of the world.
fn after_two_launches(in_step: bool) -> Sim {
    let mut sim = Sim::new(&HOSTS, 0);
    for place in [|rank| row(rank, 0), column] {
        for rank in 0..4 {
            sim.propose(rank, offer(1, [if in_step { place(rank) } else { group_call(0..4, 0) }]), VOTE);
        }
        assert!(
            verdicts(&mut sim, SOON)
                .iter()
                .all(|verdict| matches!(verdict, Some(Ok(Verdict::Launch { .. }))))
        );
    }
    sim
}

#[test]
fn an_odd_offer_ends_as_it_does_without_summaries() {
    let assuming = |groups| GroupCall { assumed: Some(partition_digest(&partition(groups))), ..row(3, 1) };
    let odd_offers = [
        offer(1, [row(3, 1)]),
        offer(1, [assuming([[0, 1], [2, 3]])]),
        offer(1, [assuming([[2, 0], [1, 3]])]),
        offer(2, [row(3, 1)]),
        offer(1, [row(3, 2)]),
        offer(1, [column(3)]),
        offer(1, [row(3, 1), column(3)]),
        offer(1, [group_call([3, 2], 1)]),
        offer(1, [GroupCall { group: "other".into(), ..row(3, 1) }]),
        offer(1, [GroupCall { digest: [1; 32], ..row(3, 1) }]),
    ];
    let proposals = [VOTE, Proposal::Firm, Proposal::Graph, Proposal::Entry { grace: None }];
    for (index, odd) in odd_offers.iter().enumerate() {
        for (proposal, others) in proposals.into_iter().flat_map(|p| [(p, &[0, 1, 2][..]), (p, &[0, 2])]) {
            let [summarized, spelt_out] = [true, false].map(|in_step| {
                let mut sim = after_two_launches(in_step);
                others.iter().for_each(|&rank| sim.propose(rank, offer(1, [row(rank, 1)]), proposal));
                sim.propose(3, odd.clone(), proposal);
                verdicts(&mut sim, if others.len() == 3 { SOON } else { Duration::from_secs(1) })
            });
            assert_eq!(summarized, spelt_out, "{odd:?} as {proposal:?} beside {others:?}");
            let is_launched = matches!(summarized[3], Some(Ok(Verdict::Launch { .. })));
            assert_eq!(is_launched, index < 2 && others.len() == 3, "{odd:?} as {proposal:?}");
        }
    }
}

#[test]
fn a_summarized_vote_gives_way_on_the_same_evidence() {
    const GRACE: Duration = Duration::from_millis(200);
    type Evidence = fn(&mut Sim);
    let cases: [(Evidence, Duration); 5] = [
        (|sim| sim.on(1, |node, now| node.handle_decline(0, &row(1, 1), now)), SOON),
        (|sim| sim.set(3, Process::Left), SOON),
        (
            |sim| {
                sim.propose(1, offer(1, [row(1, 1)]), VOTE);
                (2..4).for_each(|rank| sim.post(rank, offer(2, [group_call(0..4, 0)])));
            },
            SOON,
        ),
        (|sim| sim.on(3, |node, now| node.handle_waiting(&ranks([0]), now)), 7 * SOON),
        (|_| {}, GRACE + 4 * SOON),
    ];
    for (index, (evidence, wait)) in cases.into_iter().enumerate() {
        let mut sim = after_two_launches(true);
        sim.propose(0, offer(1, [row(0, 1)]), Proposal::Vote { grace: Some(GRACE) });
        evidence(&mut sim);
        assert!(is_host(verdicts(&mut sim, wait).swap_remove(0)), "case {index}");
    }
}

#[test]
fn a_late_sibling_is_waited_for_and_nothing_is_left_behind() {
    for (late, delay) in (0..4).flat_map(|late| (20..32).map(move |delay| (late, delay))) {
        let mut sim = after_two_launches(true);
        for rank in (0..4).filter(|&rank| rank != late).chain([late]) {
            sim.run(Duration::from_millis(if rank == late { delay } else { 0 }));
            sim.propose(rank, offer(1, [row(rank, 1)]), VOTE);
        }
        let launch = Some(Ok(Verdict::Launch { partitions: vec![partition([[0, 1], [2, 3]])] }));
        assert_eq!(verdicts(&mut sim, SOON), vec![launch; 4], "rank {late} after {delay} ms");
        assert_eq!(sim.ranks[0].node.backlog(), 0);
    }
}

#[test]
fn known_groups_may_form_a_new_partition() {
    let mut sim = Sim::new(&[0, 0, 1, 1, 2, 2], 0);
    let known = [[[0, 1], [2, 3], [4, 5]], [[0, 3], [1, 5], [2, 4]], [[0, 2], [1, 4], [3, 5]]];
    for (call, groups) in (0..).zip(known.into_iter().chain([[[0, 1], [2, 4], [3, 5]]]).chain(known)) {
        for group in groups {
            let offer = offer(1, [group_call(group, call)]);
            group.into_iter().for_each(|rank| sim.propose(rank, offer.clone(), VOTE));
        }
        let partitions = vec![groups.map(|group| ranks(group).into()).into()];
        assert_eq!(verdicts(&mut sim, SOON), vec![Some(Ok(Verdict::Launch { partitions })); 6]);
    }
}
