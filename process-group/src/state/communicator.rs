//! One order of a group's calls. A group has two, for host memory and for the device, so that a thread which
//! uses one need not keep in step with a thread which uses the other.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tpu_dist_collectives::{GroupRank, WorldRank};
use tpu_dist_fabric::{Channel, Owner};

use crate::call::packing::Packing;
use crate::error::{Error, Failure, Result};
use crate::policy::health::Scope;
use crate::policy::routes::Routes;
use crate::state::identity::{Identity, Shared};
use crate::state::queue::CallQueue;

/// What a call holds from getting its number until it is launched or queued, so that both orders agree.
pub(crate) struct Turn {
    pub routes: Routes,
    pub warned: bool,
    /// The all-to-alls that every member has made with equal parts and no split sizes, by their `even_key`.
    pub even: HashMap<u64, Packing>,
}

pub(crate) struct Communicator {
    owner: Owner,
    pub identity: Arc<Identity>,
    pub me: GroupRank,
    pub queue: Arc<CallQueue>,
    /// How many collectives this rank has started.
    pub calls: AtomicU64,
    /// The ledger's count of launches, after this communicator's last.
    pub launched: AtomicU64,
    pub turn: Mutex<Turn>,
}

impl Communicator {
    /// The channel has checked that this rank is among `members`.
    pub fn new(
        channel: Channel,
        (own, world_size): (WorldRank, u32),
        members: Arc<[WorldRank]>,
        shared: Arc<Shared>,
    ) -> Self {
        let (key, me) = (channel.key(), members.iter().take_while(|&&rank| rank != own).count());
        let routes = Routes::new(&members, world_size as usize);
        Self {
            owner: Owner::current(),
            identity: Arc::new(Identity { key, name: format!("{key:032x}").into(), members, shared }),
            me: GroupRank(me as u32),
            queue: Arc::new(CallQueue::new(channel)),
            calls: AtomicU64::new(0),
            launched: AtomicU64::new(0),
            turn: Mutex::new(Turn { routes, warned: false, even: HashMap::new() }),
        }
    }

    pub fn size(&self) -> usize {
        self.identity.members.len()
    }

    pub fn timeout(&self) -> Duration {
        self.identity.shared.timeout()
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.identity.shared.failure.get()
    }

    /// Fails if the group cannot be used.
    pub fn check(&self) -> Result<()> {
        if !self.owner.is_current() {
            return Err(Error::Backend("a forked child cannot use its parent's process group".into()));
        }
        self.failure().map_or(Ok(()), |failure| Err(failure.error.clone()))
    }

    pub fn is_shrunk(&self) -> bool {
        self.identity.shared.is_shrunk.load(Ordering::Relaxed)
    }

    pub fn scope(&self) -> Scope {
        Scope {
            groups: vec![self.identity.shared.key, self.identity.shared.device_key],
            members: Some(self.identity.members.clone()),
        }
    }
}
