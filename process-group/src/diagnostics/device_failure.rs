//! Fails the device route, and words why.

use std::io::Write;
use std::sync::Arc;

use tpu_dist_control_plane::{self as control, Offer, Side};

use crate::diagnostics::table::{odd_ranks, table};
use crate::error::{Error, Failure, Result};
use crate::policy::health::{Departure, Scope};
use crate::policy::routes::is_graph;
use crate::state::loss::lost;
use crate::state::started::Started;
use crate::state::world::WorldCore;

impl WorldCore {
    /// Fails this call's group if the device route has failed.
    pub fn require_device(&self, started: &Started) -> Result<()> {
        self.device.failure().map_or(Ok(()), |failure| Err(started.fail(failure.clone())))
    }

    /// Fails the device route and this call's group on every rank, and gives the first failure.
    pub fn fail_device(self: &Arc<Self>, started: &Started, failure: impl Into<Failure>) -> Error {
        let failure = failure.into();
        let (error, rank) = (failure.error.clone(), self.rank);
        let known = [self.device.failure(), started.group.failure()]
            .into_iter()
            .flatten()
            .find(|known| known.error == error);
        let shared = match (&error, known) {
            (_, Some(known)) => known.clone(),
            (Error::Interrupted, _) => {
                Failure::new(Error::PeerLost(format!("rank {rank} was interrupted in {started}")), [rank])
            }
            (Error::Backend(reason) | Error::Invalid(reason), _) => {
                Failure::new(Error::Backend(format!("{started} failed on rank {rank}: {reason}")), [rank])
            }
            _ => failure,
        };
        let shared = self.device.failure().cloned().unwrap_or_else(|| started.locate(shared));
        self.publish(Scope { members: None, ..started.group.scope() }, shared);
        if error == Error::Interrupted { error } else { self.check_device().err().unwrap_or(error) }
    }

    /// Every rank hears of the ledger's failure from the control plane, so none announces it.
    pub fn ledger_failed(self: &Arc<Self>, failure: &control::Failure) -> Failure {
        let (groups, cause) = match failure {
            control::Failure::Mismatch { launch, sides } => {
                let group_calls = sides.iter().flat_map(|side| &side.offer.group_calls);
                let groups: Vec<u128> =
                    group_calls.flat_map(|group_call| u128::from_str_radix(&group_call.group, 16)).collect();
                // An offer that was left behind by a failed group is no fault of the others.
                let earlier = |&key: &u128| {
                    let own = self.find_group(key).and_then(|group| group.failure().cloned());
                    own.or_else(|| self.health.lock().failure_of(key).cloned())
                };
                match self.device.failure().cloned().or_else(|| groups.iter().find_map(earlier)) {
                    Some(cause) => (Vec::new(), cause),
                    None => (groups, self.describe_mismatch(*launch, sides)),
                }
            }
            &control::Failure::Gone { rank, launch, clean } => {
                let (departure, call) =
                    (Departure { rank, clean }, self.device.launches.deadlines().find(launch).cloned());
                match call.map(|launch| Started::of_launch(self, &launch)) {
                    Some(started) => {
                        (started.group.scope().groups, started.locate(lost(self, &started, departure)))
                    }
                    None => (
                        Vec::new(),
                        lost(self, &"a collective on the device, which needs every rank,", departure),
                    ),
                }
            }
        };
        let is_news = self.apply(&Scope { groups, members: None }, &cause);
        // The program may make no further call that could raise this.
        if is_news
            && matches!(failure, control::Failure::Mismatch { launch, .. } if *launch < self.launches())
        {
            let _ = writeln!(std::io::stderr(), "tpu_dist: {cause}");
        }
        self.device.failure().cloned().unwrap_or(cause)
    }

    fn describe_mismatch(&self, launch: u64, sides: &[Side]) -> Failure {
        let place = |offer: &Offer| {
            let group_call = offer.group_calls.first()?;
            let known = u128::from_str_radix(&group_call.group, 16).ok().and_then(|key| self.find_group(key));
            let unknown = || {
                format!(
                    "the group of {}",
                    tpu_dist_collectives::name_ranks(group_call.members.iter().copied())
                )
            };
            Some(format!(
                "#{} on {}",
                group_call.call,
                known.map_or_else(unknown, |group| group.identity.to_string())
            ))
        };
        let own = sides
            .iter()
            .find(|side| side.ranks.contains(&self.rank))
            .or(sides.first())
            .map(|side| &side.offer);
        let own_place = own.and_then(place);
        let row = |side: &Side| match place(&side.offer)
            .filter(|_| sides.iter().any(|other| place(&other.offer) != own_place))
        {
            Some(place) => format!("{} as {place}  {}", side.offer.label, side.offer.site),
            None => format!("{}  {}", side.offer.label, side.offer.site),
        };
        let rows = table(sides.iter().flat_map(|side| side.ranks.iter().map(|&rank| (rank, row(side)))));
        let name = own.and_then(|offer| offer.label.split(' ').next()).unwrap_or("a call");
        let place = own_place.clone().unwrap_or_default();
        let mut text = format!("{name} {place} does not match{rows}");
        if self.launches() > launch {
            text += &format!(
                "\nThis rank had already launched it, so results on the device are undefined from call {place} on."
            );
        }
        if sides.iter().any(|side| is_graph(&side.offer)) {
            text += "\nIf ranks may compile different graphs, or recompile alone, set TPU_DIST_HANDSHAKE=dispatch.";
        }
        let group_call = own.and_then(|offer| offer.group_calls.first());
        let group = group_call
            .and_then(|group_call| self.find_group(u128::from_str_radix(&group_call.group, 16).ok()?));
        Failure {
            group: group.map(|group| group.identity.shared.label.lock().clone()),
            call: Some(name.into()),
            sequence_number: group_call.map(|group_call| group_call.call),
            ..Failure::new(
                Error::Mismatch(text),
                odd_ranks(sides.iter().map(|side| side.ranks.clone()).collect()),
            )
        }
    }

    pub(crate) fn ledger_error(self: &Arc<Self>, started: &Started, failure: &control::Failure) -> Error {
        if let &control::Failure::Gone { rank, clean, .. } = failure {
            let cause = lost(self, started, Departure { rank, clean });
            started.fail(cause.clone());
            self.fail_device(started, cause);
        }
        started.fail(self.ledger_failed(failure))
    }
}
