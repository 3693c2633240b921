//! What the control plane's thread does for this rank: it answers questions, and acts on news.

use std::sync::Weak;
use std::sync::atomic::Ordering;

use tpu_dist_collectives::WorldRank;
use tpu_dist_control_plane as control;

use crate::diagnostics::stacks;
use crate::diagnostics::status::Position;
use crate::diagnostics::survey::{Question, Status};
use crate::policy::health::Departure;
use crate::state::world::{News, WorldCore};

/// Lets the control plane's thread answer for this rank, even while the rank is busy. It may be called before
/// the world has the control plane's handle.
pub(crate) struct Observer(pub Weak<WorldCore>);

impl control::Observer for Observer {
    fn answer(&self, question: &[u8]) -> Vec<u8> {
        self.0.upgrade().and_then(|world| answer(&world, question)).unwrap_or_default()
    }

    fn notice(&self, _: WorldRank, payload: &[u8]) {
        match (self.0.upgrade(), postcard::from_bytes(payload)) {
            (Some(world), Ok(News::Failure(scope, failure))) => _ = world.apply(&scope, &failure),
            (Some(world), Ok(News::StopAt(call))) => world.stopping.stop.lock().handle_decision(call),
            _ => {}
        }
    }

    fn gone(&self, rank: WorldRank, clean: bool) {
        tracing::info!(%rank, clean, "a rank has gone");
        let Some(world) = self.0.upgrade() else { return };
        let is_first_fault = world.handle_departure(Departure { rank, clean });
        // A launcher is about to stop this rank too, perhaps before its next call fails.
        if is_first_fault && world.settings.flight_dir.is_some() {
            world.save_later(Some(format!("rank {rank} exited or was killed")));
        }
    }

    fn failed(&self, failure: &control::Failure) {
        if let Some(world) = self.0.upgrade() {
            world.ledger_failed(failure);
        }
    }

    fn alive(&self, rank: WorldRank) -> Option<bool> {
        self.0.upgrade()?.endpoint.is_alive(rank)
    }
}

fn answer(world: &WorldCore, question: &[u8]) -> Option<Vec<u8>> {
    match postcard::from_bytes(question).ok()? {
        Question::Call { group, number } => {
            // In this order, a rank that is seen blocked and absent was both at once.
            let blocked = world.blocked.lock().clone();
            let call = world.recorder.find(group, number).map(|line| (line.digest.clone(), line.brief()));
            let is_stalled = world.device.launches.deadlines().is_stalled();
            postcard::to_stdvec(&Status {
                arrived: call.is_some()
                    || world
                        .find_group(group)
                        .is_some_and(|group| group.calls.load(Ordering::Acquire) >= number),
                launches: world.device.offered.load(Ordering::Relaxed),
                gathers: world.device.gathers.load(Ordering::Relaxed),
                running: world.device.launches.running(),
                is_stalled,
                call,
                last: world
                    .recorder
                    .last()
                    .map_or("has made no call".into(), |line| format!("last called {}", line.full())),
                blocked,
                awaits: world.awaited.lock().iter().flatten().copied().collect(),
            })
        }
        Question::Position => postcard::to_stdvec(&Position::of(world)),
        Question::Pace => postcard::to_stdvec(&world.recorder.pace()),
        Question::Stack { request } => postcard::to_stdvec(&stacks::poll(request)),
        Question::Stop => postcard::to_stdvec(&world.stopping.stop.lock().hold()),
        Question::GraphHashes { fingerprint, from } => {
            postcard::to_stdvec(&world.device.listings.hashes(&fingerprint, from)?)
        }
        Question::GraphLine { fingerprint, index } => {
            postcard::to_stdvec(&world.device.listings.line(&fingerprint, index)?)
        }
    }
    .ok()
}
