//! Hands untrusted bytes to nodes in every role. Shared with the fuzz target.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tpu_dist_collectives::WorldRank;
use tpu_dist_control_plane::proto::{Event, Node, Tree};
use tpu_dist_control_plane::{GroupCall, Offer, Proposal};

/// Rank 0 is the parent of 1 and 2, and 2 is the parent of 3.
pub const HOSTS: [u32; 4] = [0, 0, 1, 1];

/// Gives `chunks` to the root from a child, and to an inner node from each side, each with a vote open.
/// Returns how many of the three dropped the sender.
pub fn feed(chunks: &[Vec<u8>]) -> usize {
    let tree = Arc::new(Tree::new(&HOSTS));
    let members = (0..4).map(WorldRank).collect();
    let group_call = GroupCall { group: "g".into(), members, call: 0, digest: [0; 32], assumed: None };
    let offer = Offer { module: [0; 32], group_calls: vec![group_call], label: "".into(), site: "".into() };
    let mut dropped = 0;
    for (rank, from) in [(0, 2), (2, 0), (2, 3)].map(|(rank, from)| (WorldRank(rank), WorldRank(from))) {
        let mut now = Instant::now();
        let mut node = Node::new(tree.clone(), rank, Duration::from_secs(60), now).unwrap();
        node.handle_linked(from, now);
        node.handle_propose(0, &offer, Proposal::Vote { grace: Some(Duration::from_secs(1)) }, now);
        for chunk in chunks {
            node.handle_bytes(from, chunk, now);
            now += Duration::from_millis(300);
            node.handle_timeout(now, |_| Some(true));
        }
        node.silent(now);
        node.handle_close();
        dropped +=
            std::iter::from_fn(|| node.poll_event()).filter(|event| *event == Event::Unlinked(from)).count();
    }
    dropped
}
