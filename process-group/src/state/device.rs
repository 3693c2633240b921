//! What the threads of a rank share of its device.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use tpu_dist_collectives::ReplicaGroups;
use tpu_dist_compile_handshake::Listings;

use crate::error::{Error, Failure};
use crate::policy::sampling::Sampler;
use crate::state::launches::Launches;
use crate::state::wiring::Wiring;

#[derive(Default)]
pub(crate) struct DeviceState {
    /// Once set, the ranks' launches are out of step for good.
    failure: OnceLock<Failure>,
    /// How many launches this rank has made or is offering.
    pub offered: AtomicU64,
    /// How many gathers over the world this rank has given its number to.
    pub gathers: AtomicU64,
    /// As [`Rules::unmet`].
    pub unmet: AtomicU64,
    pub listings: Listings,
    pub launches: Launches,
    pub sampler: Mutex<Sampler>,
    /// Held from an offer to its launch.
    pub order: Mutex<()>,
    /// Whether every rank's core has transfers.
    pub has_transfers: AtomicBool,
    /// Set as the ranks exchange their positions.
    pub wiring: OnceLock<Wiring>,
    /// Read by each ring that runs, and written to post a launch.
    pub rings: RwLock<()>,
    /// How many threads are deferring work in a region, which another thread's launch would cut.
    pub regions: AtomicU64,
}

/// While it lives, this rank posts no launch.
pub(crate) struct Clearance<'a> {
    _shared: Option<RwLockReadGuard<'a, ()>>,
    _alone: Option<RwLockWriteGuard<'a, ()>>,
}

impl DeviceState {
    /// It does not wait. A ring that must be `alone` also keeps other rings out.
    pub fn hold_posts(&self, alone: bool) -> Option<Clearance<'_>> {
        Some(match alone {
            true => Clearance { _shared: None, _alone: Some(self.rings.try_write()?) },
            false => Clearance { _shared: Some(self.rings.try_read()?), _alone: None },
        })
    }

    /// As [`Wiring::apply`].
    pub fn with_forms(&self, groups: ReplicaGroups, by_rank: bool) -> ReplicaGroups {
        match self.wiring.get() {
            Some(wiring) => wiring.apply(groups, by_rank),
            None => groups,
        }
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.failure.get()
    }

    /// Says whether it is the first failure.
    pub fn fail(&self, failure: &Failure) -> bool {
        if let Error::Backend(_) = failure.error {
            self.launches.deadlines().distrust_unfinished();
        }
        self.failure.set(failure.clone()).is_ok()
    }
}
