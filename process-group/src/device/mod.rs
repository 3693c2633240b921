//! The device route: a skinny module for each collective, launched in one order across the world.
//!
//! A launch involves every rank, so each is entered in the control plane's ledger. A rank waits for the
//! ledger's verdict before it first runs a signature, and whenever the route is in question. Otherwise the
//! verdict follows in the background.

mod cache;
mod completion;
mod executor;
mod failure;
mod fit;
mod graph;
mod hint;
mod launches;
mod ledger;
mod peer_queues;
mod pjrt;
mod plan;
mod ring;
mod transfers;

use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Instant;

use cache::Cache;
pub(crate) use completion::{Fence, Launched};
pub use executor::{Executor, Operands, Transfers};
pub use graph::{Entered, Graph};
pub(crate) use launches::Event;
pub(crate) use ledger::DeviceState;
use parking_lot::Mutex;
pub use peer_queues::end_transfers;
pub use pjrt::PjrtExecutor;
pub use plan::Plan;
use tpu_dist_collectives::{Module, ReplicaGroups, WorldRank};
use tpu_dist_control_plane::{Digest, Gather, GroupCall, Partition};
use transfers::Courier;

use crate::diagnostics::recorder::Route;
use crate::diagnostics::stats::Counter;
use crate::policy::routes::widen;
use crate::runtime::communicator::{Communicator, Started};
use crate::runtime::monitor;
use crate::runtime::world::WorldCore;
use crate::{Call, Error, Group, Packing, Promise, Result, Work, World};

/// How a call on device buffers went.
pub enum Outcome<B> {
    /// It was launched, or has run as a ring of transfers. There is a result for each slot of the packing.
    Device {
        /// How the results are laid out.
        packing: Packing,
        /// The module's results.
        results: Vec<B>,
        /// The launch.
        work: Work,
    },
    /// It runs on the memory that [`Operands::stage`] gave, or as a ring whose results go to [`Operands::destination`].
    Host(Work),
    /// The group has no other member: each output is its input, times the factor if the reduction has one.
    Alone,
}

/// Writes a module under `folder`, as `rank-N/NAME-DIGEST.mlir`.
pub fn dump_module(folder: &Path, rank: WorldRank, name: &str, text: &str) {
    let folder = folder.join(format!("rank-{rank}"));
    let path = folder.join(format!("{name}-{:.16}.mlir", blake3::hash(text.as_bytes()).to_hex().as_str()));
    if let Err(error) = std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(&path, text)) {
        tracing::warn!("cannot write {}: {error}", path.display());
    }
}

impl WorldCore {
    fn dump(&self, name: &str, module: &Module) {
        if let Some(folder) = &self.settings.dump {
            dump_module(folder, self.rank, name, &module.text);
        }
    }
}

/// The bit beside a rank's position that says that its core has transfers.
const HAS_TRANSFERS: u64 = 1 << 32;

/// Runs a world's collectives on device buffers. A world has one at most.
pub struct DeviceRoute<E: Executor> {
    world: Arc<WorldCore>,
    executor: Arc<E>,
    /// Where each rank's device stands in the device assignment.
    positions: OnceLock<Vec<u32>>,
    cache: Arc<Cache<E>>,
    courier: Arc<Courier<E>>,
    drains: Arc<Mutex<Option<Drain>>>,
}

/// When a call of [`Executor::drain`] began, and its thread.
type Drain = (Instant, thread::JoinHandle<()>);

impl<E: Executor> DeviceRoute<E> {
    /// It does not touch the device, or wait for other ranks.
    pub fn new(world: &World, executor: E) -> Result<Self> {
        let executor = Arc::new(executor);
        let cache = Arc::new(Cache::new(executor.clone()));
        Ok(Self {
            world: world.0.clone(),
            executor,
            positions: OnceLock::new(),
            courier: Arc::new(Courier::new(cache.clone())),
            cache,
            drains: Arc::default(),
        })
    }

    /// Every rank's [`Executor::position`], once the ranks have exchanged them.
    pub fn known_positions(&self) -> Option<&[u32]> {
        self.positions.get().map(Vec::as_slice)
    }

    /// The executor.
    pub fn executor(&self) -> &E {
        &self.executor
    }

    /// Runs `start`, which starts the core's runtime, and exchanges the ranks' positions. Either
    /// every rank calls it, with a group that spans the world and before any collective, or none does. Transfers
    /// between devices need it.
    pub fn start(&self, group: &Group, start: impl FnOnce() -> Result<()>) -> Result<()> {
        let started = group.device.step("the start of the TPU runtime");
        let positions = monitor::guard_start(&started, start).and_then(|()| {
            let has_transfers = self.executor.transfers().is_some();
            if has_transfers {
                self.courier.open(&self.world);
            }
            self.exchange_positions(&started, has_transfers)
        });
        positions.map(drop).map_err(|error| self.world.fail_device(&started, error))
    }

    /// Runs a collective on device buffers, by whichever route all members agree on.
    pub fn run(
        &self,
        group: &Group,
        call: Call,
        promise: Promise,
        operands: &mut dyn Operands<E::Buffer>,
    ) -> Result<Outcome<E::Buffer>> {
        self.plan(group, call, promise, operands)?.carry_out(operands)
    }

    fn note_launch(
        &self,
        started: &Started,
        collectives: u64,
        result: Option<&E::Buffer>,
    ) -> Result<Launched> {
        Counter::DeviceCalls.add(collectives);
        self.world.recorder.end(started.mark, Route::Device);
        let event = self.executor.record_event().or_else(|| result.map(|result| self.executor.watch(result)));
        let event = event.map_or_else(|| self.drained(), Event::from);
        let launch = monitor::watch(started, event.clone())?;
        started.group.launched.store(launch + 1, Ordering::Relaxed);
        Ok(Launched { started: started.clone(), launch, event, blocks: false })
    }

    /// An event for a core that has none. It passes with a drain that began no earlier than its launch.
    fn drained(&self) -> Event {
        let (executor, drains, made) = (self.executor.clone(), self.drains.clone(), Instant::now());
        Arc::new(move || {
            let mut last = drains.lock();
            match &*last {
                Some((_, drain)) if !drain.is_finished() => return Ok(false),
                Some((began, _)) if *began >= made => return Ok(true),
                _ => {}
            }
            let (executor, began) = (executor.clone(), Instant::now());
            let drain = thread::Builder::new().name("tpu-dist-drain".into()).spawn(move || executor.drain());
            *last = Some((
                began,
                drain.map_err(|error| Error::Backend(format!("cannot start a thread: {error}")))?,
            ));
            Ok(false)
        })
    }

    fn gather(&self, started: &Started, value: u64, gather: Gather) -> Result<Vec<u64>> {
        self.world.gather(started, value, gather).map_err(|failure| self.world.fail_device(started, failure))
    }

    /// The first use comes at the start, or else just after the world's first verdict, on every rank.
    fn positions(&self, started: &Started) -> Result<&[u32]> {
        self.positions
            .get()
            .map_or_else(|| self.exchange_positions(started, false), |positions| Ok(positions))
    }

    fn exchange_positions(&self, started: &Started, has_transfers: bool) -> Result<&[u32]> {
        let own = u64::from(self.executor.position()?) | if has_transfers { HAS_TRANSFERS } else { 0 };
        let all = self.gather(started, own, Gather::All)?;
        self.world
            .device
            .has_transfers
            .store(all.iter().all(|each| each & HAS_TRANSFERS != 0), Ordering::Relaxed);
        Ok(self.positions.get_or_init(|| all.into_iter().map(|position| position as u32).collect()))
    }

    fn replica_groups(
        &self,
        started: &Started,
        partition: &Partition,
        by_rank: bool,
    ) -> Result<ReplicaGroups> {
        let positions = self.positions(started)?;
        let position = |rank: &WorldRank| if by_rank { rank.0 } else { positions[rank.index()] };
        let groups = partition.iter().map(|members| members.iter().map(position).collect());
        ReplicaGroups::new(groups.collect())
            .map_err(|error| Error::Backend(format!("each rank must drive one device of its own: {error}")))
    }
}

/// `digest` is zero for a graph.
fn group_call(group: &Communicator, call: u64, digest: u128, assumed: Option<Digest>) -> GroupCall {
    let identity = &group.identity;
    GroupCall {
        group: identity.name.clone(),
        members: identity.members.clone(),
        call,
        digest: widen(digest),
        assumed,
    }
}
