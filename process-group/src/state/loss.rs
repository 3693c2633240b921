//! Words what has become of a rank that has gone or fallen silent.

use std::fmt::Display;
use std::time::{Duration, Instant};

use tpu_dist_collectives::{WorldRank, name_ranks};
use tpu_dist_control_plane::Loss;

use crate::error::{Error, Failure};
use crate::policy::health::{Cause, Departure};
use crate::state::communicator::Communicator;
use crate::state::world::WorldCore;

/// The failure of a wait in `what` that needs a rank that has gone. It names the first cause.
pub(crate) fn lost(world: &WorldCore, what: &dyn Display, departure: Departure) -> Failure {
    let cause = world.health.lock().cause(departure, Instant::now());
    let (text, ranks) = match cause {
        Cause::Departure(Departure { rank, clean: true }) => {
            (format!("rank {rank} left the job or destroyed the group first"), vec![rank])
        }
        Cause::Departure(Departure { rank, clean: false }) => describe_loss(world, rank),
        Cause::Failure(first) => {
            (format!("a rank that it needs has left after this failure: {first}"), first.ranks)
        }
    };
    Failure::new(Error::PeerLost(format!("{what} cannot finish: {text}")), ranks)
}

/// What became of `rank`, and of the ranks that were lost with it.
pub(crate) fn describe_loss(world: &WorldCore, rank: WorldRank) -> (String, Vec<WorldRank>) {
    let own = world.loss(world.rank);
    let is_own = own.is_some();
    let (ranks, is_paused) = own
        .or_else(|| world.loss(rank))
        .map_or((vec![rank], false), |Loss { ranks, is_paused, .. }| (ranks, is_paused));
    let (names, (is, was)) =
        (name_ranks(ranks.iter().copied()), if ranks.len() == 1 { ("is", "was") } else { ("are", "were") });
    let silence =
        format!("after {:?} of silence (TPU_DIST_HEARTBEAT_TIMEOUT)", world.settings.heartbeat_timeout);
    let text = if is_own {
        format!("{names} {was} paused or cut off, and the other ranks have gone on alone {silence}")
    } else if is_paused {
        format!("{names} {is} paused, not dead, but can no longer be reached and {was} given up {silence}")
    } else if world.endpoint.is_alive(rank).is_none() {
        format!(
            "{names} {was} killed, crashed, or can no longer be reached. A host that does not answer at all is given up {silence}"
        )
    } else {
        format!("{names} {was} killed, crashed, or can no longer be reached")
    };
    (text, ranks)
}

/// A member that has gone: any that vanished, or else one of `missing` that said goodbye.
pub(crate) fn gone_member(
    world: &WorldCore,
    group: &Communicator,
    missing: &[WorldRank],
) -> Option<Departure> {
    world
        .departure(|gone| if gone.clean { missing } else { &group.identity.members[..] }.contains(&gone.rank))
}

/// The ranks that have been silent for longer than a call's `timeout`.
pub(crate) fn frozen(world: &WorldCore, timeout: Duration) -> Vec<WorldRank> {
    let silent = world.control().silent();
    silent.into_iter().filter(|&(_, silence)| silence > timeout).map(|(rank, _)| rank).collect()
}

pub(crate) fn frozen_members(world: &WorldCore, group: &Communicator, timeout: Duration) -> Vec<WorldRank> {
    frozen(world, timeout).into_iter().filter(|rank| group.identity.members.contains(rank)).collect()
}
