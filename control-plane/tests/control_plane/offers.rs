//! Offers to test with. Shared with the benchmark.

use tpu_dist_collectives::WorldRank;
use tpu_dist_control_plane::{GroupCall, Offer};

pub fn ranks(ranks: impl IntoIterator<Item = u32>) -> Vec<WorldRank> {
    ranks.into_iter().map(WorldRank).collect()
}

pub fn group_call(members: impl IntoIterator<Item = u32>, call: u64) -> GroupCall {
    GroupCall { group: "group".into(), members: ranks(members).into(), call, digest: [0; 32], assumed: None }
}

pub fn offer(module: u8, group_calls: impl IntoIterator<Item = GroupCall>) -> Offer {
    let (label, site) = (format!("module {module}").into(), "train.py:88".into());
    Offer { module: [module; 32], group_calls: group_calls.into_iter().collect(), label, site }
}
