//! Ranks that leave, die or stop, on the simulated network.

use std::time::Duration;

use tpu_dist_collectives::WorldRank;
use tpu_dist_control_plane::proto::{Event, MAX_PAYLOAD_BYTES};
use tpu_dist_control_plane::{Failure, Proposal, Survey};

use crate::feed::HOSTS;
use crate::ledger::{SOON, VOTE, is_host, row};
use crate::offers::{offer, ranks};
use crate::sim::{HEARTBEAT_TIMEOUT, Process, Sim};

pub const SECOND: Duration = Duration::from_secs(1);

pub fn gone(sim: &Sim, rank: u32) -> Vec<(u32, bool)> {
    let gone = |event: &Event| match event {
        Event::Gone { rank, clean } => Some((rank.0, *clean)),
        _ => None,
    };
    sim.ranks[rank as usize].events.iter().filter_map(gone).collect()
}

fn others(rank: u32) -> impl Iterator<Item = u32> {
    (0..4).filter(move |&other| other != rank)
}

pub fn survey(sim: &mut Sim, from: u32, asked: &[u32]) -> Survey {
    sim.on(from, |node, now| node.handle_survey(7, &ranks(asked.to_vec()), vec![], SECOND, now));
    sim.run(SECOND);
    let events = std::mem::take(&mut sim.ranks[from as usize].events);
    let result = |event| if let Event::Surveyed { token: 7, survey } = event { Some(survey) } else { None };
    events.into_iter().find_map(result).unwrap()
}

#[test]
fn whichever_rank_is_killed_all_others_learn_it_within_the_bound() {
    for (hosts, bound) in [([0; 4], SECOND / 2), (HOSTS, 3 * SECOND)] {
        for victim in 0..4 {
            let mut sim = Sim::new(&hosts, 0);
            others(victim).for_each(|rank| sim.post(rank, offer(1, [])));
            sim.set(victim, Process::Killed);
            sim.run(bound);
            for rank in others(victim) {
                assert_eq!(gone(&sim, rank), [(victim, false)]);
                assert_eq!(
                    sim.failure(rank),
                    Some(&Failure::Gone { rank: WorldRank(victim), launch: 0, clean: false })
                );
            }
        }
    }
}

#[test]
fn whichever_rank_leaves_votes_go_to_the_host_and_only_firm_offers_fail() {
    for leaver in 0..4 {
        for proposal in [Proposal::Firm, Proposal::Graph] {
            let mut sim = Sim::new(&HOSTS, 0);
            (0..4).for_each(|rank| sim.post(rank, offer(1, [])));
            others(leaver).for_each(|rank| sim.propose(rank, offer(2, [row(rank, 0)]), VOTE));
            sim.run(SOON);
            sim.set(leaver, Process::Left);
            sim.run(2 * HEARTBEAT_TIMEOUT);
            for rank in others(leaver) {
                assert!(is_host(sim.verdict(rank)));
                assert_eq!((gone(&sim, rank), sim.failure(rank)), (vec![(leaver, true)], None));
                sim.propose(rank, offer(3, []), proposal);
                sim.run(SOON);
                let failure = Failure::Gone { rank: WorldRank(leaver), launch: 1, clean: true };
                assert_eq!(sim.verdict(rank), Some(Err(failure)));
                sim.propose(rank, offer(2, [row(rank, 1)]), VOTE);
                sim.run(SOON);
                assert!(is_host(sim.verdict(rank)));
            }
        }
    }
}

#[test]
fn launches_posted_before_a_goodbye_are_still_confirmed() {
    let mut sim = Sim::new(&HOSTS, 0);
    sim.post(3, offer(1, []));
    sim.set(3, Process::Left);
    sim.run(SECOND);
    (0..3).for_each(|rank| sim.post(rank, offer(1, [])));
    sim.run(SOON);
    assert!((0..3).all(|rank| sim.ranks[rank as usize].node.confirmed() == 1 && sim.failure(rank).is_none()));
}

#[test]
fn a_vote_that_the_lost_root_may_have_decided_fails_and_a_later_one_gets_the_host() {
    let mut sim = Sim::new(&[0; 4], 0);
    sim.propose(2, offer(1, [row(2, 0)]), VOTE);
    sim.set(0, Process::Killed);
    sim.run(SECOND);
    assert_eq!(sim.verdict(2), Some(Err(Failure::Gone { rank: WorldRank(0), launch: 0, clean: false })));
    sim.propose(3, offer(1, [row(3, 0)]), VOTE);
    assert!(is_host(sim.verdict(3)));
}

#[test]
fn a_stopped_rank_is_named_and_carries_on() {
    for sleeper in 0..4 {
        let mut sim = Sim::new(&[0; 4], 0);
        sim.set(sleeper, Process::Stopped);
        sim.run(6 * HEARTBEAT_TIMEOUT);
        for rank in others(sleeper) {
            assert_eq!(sim.ranks[rank as usize].node.silent(sim.now)[0].0, WorldRank(sleeper));
            assert!(sim.ranks[rank as usize].node.silent(sim.now)[0].1 > 59 * SECOND);
        }
        sim.set(sleeper, Process::Running);
        (0..4).for_each(|rank| sim.post(rank, offer(1, [])));
        sim.run(SECOND);
        assert!(
            sim.ranks.iter().all(|rank| rank.node.confirmed() == 1 && rank.node.silent(sim.now).is_empty())
        );
        assert!((0..4).all(|rank| gone(&sim, rank).is_empty()));
    }
}

#[test]
fn a_job_that_was_suspended_as_a_whole_loses_nobody() {
    let mut sim = Sim::new(&[0, 1, 2, 3], 0);
    for process in [Process::Stopped, Process::Running] {
        (0..4).for_each(|rank| sim.set(rank, process));
        sim.run(6 * HEARTBEAT_TIMEOUT);
    }
    assert!(sim.ranks.iter().all(|rank| rank.events.is_empty()));
}

#[test]
fn a_survey_merges_answers_and_blames_the_right_rank() {
    let mut sim = Sim::new(&HOSTS, 0);
    let answers = vec![(ranks([0, 2]), vec![0]), (ranks([1, 3]), vec![1])];
    assert_eq!(survey(&mut sim, 3, &[0, 1, 2, 3, 99]), Survey { answers, ..Survey::default() });

    sim.set(3, Process::Stopped);
    let answers = vec![(ranks([2]), vec![0])];
    assert_eq!(survey(&mut sim, 1, &[2, 3]), Survey { answers, silent: ranks([3]), unreachable: vec![] });

    sim.set(2, Process::Stopped);
    assert_eq!(
        survey(&mut sim, 1, &[3]),
        Survey { answers: vec![], silent: ranks([2]), unreachable: ranks([3]) }
    );

    sim.set(2, Process::Left);
    sim.set(3, Process::Running);
    sim.run(SOON);
    let answers = vec![(ranks([3]), vec![1])];
    assert_eq!(survey(&mut sim, 1, &[2, 3]), Survey { answers, silent: ranks([2]), unreachable: vec![] });
}

#[test]
fn an_announcement_reaches_every_other_rank_once_unless_it_is_oversized() {
    let mut sim = Sim::new(&HOSTS, 0);
    sim.on(3, |node, now| node.handle_announce_once(0, &ranks(0..4), vec![0; MAX_PAYLOAD_BYTES + 1], now));
    sim.on(3, |node, now| node.handle_announce_once(1, &ranks(0..4), vec![5], now));
    sim.run(SOON);
    let notice = [Event::Notice { from: WorldRank(3), payload: vec![5] }];
    assert!(sim.ranks[..3].iter().all(|rank| rank.events == notice));
    assert_eq!(sim.ranks[3].events, []);
}
