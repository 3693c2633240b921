//! Arbitrary, damaged and oversized bytes never panic a node.

use std::sync::LazyLock;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::Index;
use tpu_dist_control_plane::proto::{MAX_MESSAGE_BYTES, PROTOCOL_VERSION};
use tpu_dist_control_plane::{Gather, Proposal};

use crate::feed::{HOSTS, feed};
use crate::ledger::{SOON, VOTE, row};
use crate::offers::{offer, ranks};
use crate::sim::{Process, Sim};

/// The messages of a job in which most things happen.
static TRAFFIC: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let mut sim = Sim::new(&HOSTS, 0);
    for (proposal, differ) in [(VOTE, 1), (Proposal::Graph, 1), (VOTE, 0), (VOTE, 0), (Proposal::Firm, 1)] {
        (0..4).for_each(|rank| sim.propose(rank, offer(differ * rank as u8, [row(rank, 0)]), proposal));
        sim.run(SOON);
    }
    sim.on(3, |node, now| node.handle_survey(0, &ranks(0..4), vec![1], SOON, now));
    sim.on(3, |node, now| node.handle_announce_once(0, &ranks(0..4), vec![1], now));
    sim.on(3, |node, now| node.handle_elect(0, 1, &ranks(0..4), SOON, now));
    (0..4).for_each(|rank| sim.on(rank, |node, _| node.handle_gather(0, (rank % 3).into(), Gather::All)));
    for process in [Process::Stopped, Process::Left] {
        sim.run(SOON);
        sim.set(3, process);
        sim.run(Duration::from_secs(3));
    }
    let mut traffic: Vec<_> =
        sim.ranks.iter().flat_map(|rank| &rank.received).map(|bytes| bytes.to_vec()).collect();
    traffic.sort();
    traffic.dedup();
    traffic
});

#[test]
fn a_sender_is_dropped_for_an_oversized_message_or_another_version() {
    let header = |len: usize| vec![(len as u32).to_le_bytes().to_vec()];
    assert_eq!(feed(&header(MAX_MESSAGE_BYTES)), 0);
    assert_eq!(feed(&header(MAX_MESSAGE_BYTES + 1)), 3);
    assert_eq!(feed(&[vec![2, 0, 0, 0, PROTOCOL_VERSION, 0]]), 0);
    assert_eq!(feed(&[vec![2, 0, 0, 0, PROTOCOL_VERSION + 1, 0]]), 3);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn arbitrary_bytes_do_not_panic(kind in 0..22u8, body: Vec<u8>) {
        feed(&[[&(body.len() as u32 + 2).to_le_bytes()[..], &[PROTOCOL_VERSION, kind], &body].concat()]);
        feed(&[body]);
    }

    #[test]
    fn damaged_traffic_does_not_panic(
        picks in proptest::collection::vec((any::<Index>(), any::<Option<Index>>(), prop_oneof![0..6u8, any::<u8>()]), 1..6),
    ) {
        let damage = |(message, place, value): (Index, Option<Index>, u8)| {
            let mut message = message.get(&TRAFFIC).clone();
            if let Some(place) = place {
                *place.get_mut(&mut message[5..]) = value;
            }
            message
        };
        feed(&picks.into_iter().map(damage).collect::<Vec<_>>());
    }
}
