//! Local votes: the board under racing threads, what its ballots notice, and real endpoints that share one.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use tpu_dist_collectives::WorldRank;
use tpu_dist_control_plane::proto::{Ballots, Board, RoundEnd};
use tpu_dist_control_plane::{
    ControlPlane, GroupCall, Offer, Partition, Proposal, SharedMemory, Verdict, partition_digest,
};

use crate::job::{WAIT, bind, config};
use crate::offers::{group_call, offer, ranks};

const WORLD: u32 = 4;
const VOTE: Proposal = Proposal::Vote { grace: Some(WAIT) };

fn words() -> Arc<[AtomicU64]> {
    (0..Board::words(WORLD).unwrap()).map(|_| AtomicU64::new(0)).collect()
}

fn joined(words: &[AtomicU64]) -> Vec<Board<'_>> {
    (0..WORLD as usize).map(|rank| Board::new(words, rank)).inspect(|board| board.join()).collect()
}

fn pair_call(rank: u32) -> GroupCall {
    group_call([rank & !1, rank | 1], 0)
}

fn pairs() -> Partition {
    vec![ranks([0, 1]).into(), ranks([2, 3]).into()]
}

#[test]
fn racing_ranks_see_every_round_end_alike() {
    let (words, barrier) = (words(), &Barrier::new(WORLD as usize));
    let run = |rank: u32, board: Board| {
        let (mut ballots, own) = (Ballots::new(WorldRank(rank), WORLD), offer(1, [group_call(0..WORLD, 0)]));
        let vote = |launch: u64| {
            // Between these, a rank may run ahead of one that is still in an earlier round.
            if launch.is_multiple_of(4) {
                barrier.wait();
            }
            let ballot = ballots.ballot(launch, launch, &own, VOTE).unwrap();
            // In the first rounds no rank gives up.
            let looks = if launch < 4 { u64::MAX } else { (launch / 4 * (3 + u64::from(rank))) % 7 };
            let end = board.arrive(launch, ballot).map_or(RoundEnd::Closed, |arrival| {
                let look = |_| {
                    thread::yield_now();
                    board.poll(arrival)
                };
                (0..looks).find_map(look).unwrap_or_else(|| board.withdraw(arrival))
            });
            match end {
                RoundEnd::Agreed => assert!(board.agreed() > launch),
                RoundEnd::Closed => assert!(board.agreed() <= launch),
            }
            ballots.handle_post(launch, &own);
            end
        };
        (0..2000).map(vote).collect::<Vec<_>>()
    };
    let ends: Vec<_> = thread::scope(|scope| {
        let spawn = |(rank, board)| scope.spawn(move || run(rank, board));
        let threads: Vec<_> = (0..).zip(joined(&words)).map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert!(ends.iter().all(|each| *each == ends[0]));
    assert!(ends[0].contains(&RoundEnd::Agreed) && ends[0].contains(&RoundEnd::Closed));
}

/// The pairs launch once by rank 0's verdict, post, and vote. `change` is made to the offers of `ranks` for `launch`.
fn is_agreed(ranks: &[u32], launch: u64, change: fn(&mut Offer)) -> bool {
    let words = words();
    let arrive = |(rank, board): (u32, Board)| {
        let (mut ballots, call) = (Ballots::new(WorldRank(rank), WORLD), pair_call(rank));
        let [first, post, vote] = [0, 1, 2].map(|number| {
            let assumed = (number == 1).then(|| partition_digest(&pairs()));
            let mut own = offer(1, [GroupCall { call: number, assumed, ..call.clone() }]);
            if number == launch && ranks.contains(&rank) {
                change(&mut own);
            }
            own
        });
        ballots.handle_launch(0, &first, &[pairs()]);
        ballots.handle_post(1, &post);
        board.arrive(2, ballots.ballot(2, 1, &vote, VOTE)?)
    };
    let arrivals: Vec<_> = (0..).zip(joined(&words)).map(arrive).collect();
    arrivals.into_iter().flatten().any(|arrival| Board::new(&words, 0).withdraw(arrival) == RoundEnd::Agreed)
}

#[test]
fn a_round_is_agreed_only_if_its_offers_and_the_posts_before_it_all_agree() {
    let of_a_group: [fn(&mut Offer); 3] = [
        |own| own.group_calls[0].call += 1,
        |own| own.group_calls[0].digest[31] ^= 1,
        |own| own.group_calls[0].group = "other".into(),
    ];
    let of_the_world: [fn(&mut Offer); 4] = [
        |own| own.module[31] ^= 1,
        |own| own.group_calls[0].assumed = Some([7; 32]),
        |own| own.group_calls[0].members = ranks(0..WORLD).into(),
        |own| own.group_calls.push(own.group_calls[0].clone()),
    ];
    for launch in [1, 2] {
        assert!(is_agreed(&[1], launch, |own| own.site = "elsewhere.py:1".into()));
        for change in of_a_group {
            assert!(is_agreed(&[2, 3], launch, change));
            assert!([&[0][..], &[3], &[0, 2], &[1, 2]].iter().all(|ranks| !is_agreed(ranks, launch, change)));
        }
        for change in of_the_world {
            assert!([&[0][..], &[2, 3], &[1, 2]].iter().all(|ranks| !is_agreed(ranks, launch, change)));
        }
        assert!(!is_agreed(&[0, 1, 2, 3], launch, of_the_world[1]));
    }
}

#[test]
fn no_rank_waits_while_another_lacks_the_memory() {
    let (words, own) = (words(), offer(1, [group_call(0..WORLD, 0)]));
    let board = Board::new(&words, 0);
    board.join();
    let arrival = board.arrive(0, Ballots::new(WorldRank(0), WORLD).ballot(0, 0, &own, VOTE).unwrap());
    assert_eq!(board.poll(arrival.unwrap()), Some(RoundEnd::Closed));
}

/// It waits for as long as a test may, so that a busy machine closes no round.
struct Patient(Arc<[AtomicU64]>);

impl SharedMemory for Patient {
    fn words(&self) -> &[AtomicU64] {
        &self.0
    }

    fn wait(&self, is_over: &dyn Fn() -> bool, _: Duration) {
        let start = Instant::now();
        while !is_over() {
            assert!(start.elapsed() < WAIT, "nobody ends the round");
            thread::sleep(Duration::from_micros(50));
        }
    }

    fn wake(&self) {}
}

#[test]
fn a_local_verdict_confirms_the_posts_before_it_and_outlasts_the_ranks_that_leave() {
    for leaving in [0, 1] {
        let ((listeners, peers), words) = (bind(&[0; WORLD as usize]), words());
        let run = |rank: u32, listener| {
            let memory: Box<dyn SharedMemory> = Box::new(Patient(words.clone()));
            let plane =
                ControlPlane::start_sharing(listener, config(rank, &peers), Arc::new(()), Some(memory));
            let (plane, world, pair) = (plane.unwrap(), group_call(0..WORLD, 0), pair_call(rank));
            let vote = |module, call| offer(module, [GroupCall { call, ..pair.clone() }]);
            let ask = |own: Offer| {
                assert_eq!(plane.vote_locally(&own, VOTE), None);
                plane.propose(own, VOTE).wait(WAIT).unwrap().unwrap()
            };
            let launch = Verdict::Launch { partitions: vec![pairs()] };
            for call in (0..300).step_by(3) {
                // Only rank 0 can name the siblings, and tell those that differ what to do.
                match call {
                    0 => assert_eq!(ask(vote(1, call)), launch),
                    _ => assert!(matches!(ask(vote(rank as u8 / 2, call)), Verdict::Host { .. })),
                }
                if call > 0 {
                    assert_eq!(ask(vote(1, call + 1)), launch);
                }
                plane.post(offer(2, [GroupCall { call, ..world.clone() }])).unwrap();
                assert_eq!(plane.vote_locally(&vote(1, call + 2), VOTE), Some(launch.clone()));
                assert_eq!((plane.launches(), plane.confirmed()), (call + 3, call + 3));
            }
            if rank / 2 != leaving {
                assert!(matches!(ask(vote(1, 300)), Verdict::Host { .. }));
                assert_eq!(plane.failure(), None);
            }
        };
        thread::scope(|scope| {
            (0..).zip(listeners).for_each(|(rank, listener)| _ = scope.spawn(move || run(rank, listener)));
        });
    }
}
