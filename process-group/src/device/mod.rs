//! The device route: a skinny module for each collective, launched in one order across the world.
//!
//! A launch involves every rank, so each is entered in the control plane's ledger. A rank waits for the
//! ledger's verdict before it first runs a signature, and whenever the route is in question. Otherwise the
//! verdict follows in the background.

mod executor;
mod graph;
mod ledger;
mod packing;
mod pjrt;
mod routing;
mod watchdog;

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

pub use executor::{Executor, Operands};
pub use graph::Graph;
pub(crate) use ledger::DeviceState;
pub use packing::{Packing, Slot};
use parking_lot::Mutex;
pub use pjrt::PjrtExecutor;
use routing::Choice;
pub use routing::Promise;
pub(crate) use routing::Routing;
use tpu_dist_collectives::{
    Collective, DType, GroupRank, Module, Operand, ReplicaGroups, TensorType, WorldRank,
};
use tpu_dist_compile_handshake::{Digest, Offer, Partition, Seat, Stance, Verdict};
use tpu_dist_fabric::Channel;
pub(crate) use watchdog::Launched;

use crate::call::{Checked, digest};
use crate::flight::Route;
use crate::group::Started;
use crate::lane::{Lane, on_fabric};
use crate::stats::Counter;
use crate::wait::Waiter;
use crate::world::WorldCore;
use crate::{Call, Error, Group, Handshake, Kind, Result, Work, World};

/// How a call on device buffers went.
pub enum Outcome<B> {
    /// It was launched. There is a result for each slot of the packing.
    Device {
        /// How the results are laid out.
        packing: Packing,
        /// The module's results.
        results: Vec<B>,
        /// The launch.
        work: Work,
    },
    /// It runs on the memory that [`Operands::stage`] gave.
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

/// A digest in the control plane's width.
fn widen(digest: u128) -> Digest {
    let mut wide = Digest::default();
    wide[..16].copy_from_slice(&digest.to_le_bytes());
    wide
}

type OperandKey = (Operand, [u8; 8]);

struct Compiled<P> {
    program: P,
    operand: Option<Operand>,
}

/// Runs a world's collectives on device buffers. A world has one at most.
pub struct DeviceRoute<E: Executor> {
    world: Arc<WorldCore>,
    executor: Arc<E>,
    /// Where each rank's device stands in the device assignment.
    positions: OnceLock<Vec<u32>>,
    /// Spans the world. It is used only just after a verdict, when every rank is at the same launch.
    channel: Mutex<Channel>,
    /// By the digest of the collective and of the partition.
    programs: Mutex<HashMap<u128, Arc<Compiled<E::Program>>>>,
    /// The last few operands, by their bytes.
    operands: Mutex<HashMap<OperandKey, Arc<E::Buffer>>>,
}

/// How many operands are kept on the device. A factor that changes each step would otherwise pile up.
const KEPT_OPERANDS: usize = 1024;

impl<E: Executor> DeviceRoute<E> {
    /// It does not touch the device, or wait for other ranks.
    pub fn new(world: &World, executor: E) -> Result<Self> {
        let channel = world
            .0
            .endpoint
            .channel("device route", &world.ranks())
            .map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(Self {
            world: world.0.clone(),
            executor: Arc::new(executor),
            positions: OnceLock::new(),
            channel: Mutex::new(channel),
            programs: Mutex::default(),
            operands: Mutex::default(),
        })
    }

    /// The executor.
    pub fn executor(&self) -> &E {
        &self.executor
    }

    /// Runs a collective on device buffers, by whichever route all members agree on.
    pub fn run(
        &self,
        group: &Group,
        call: Call,
        promise: Promise,
        operands: &mut dyn Operands<E::Buffer>,
    ) -> Result<Outcome<E::Buffer>> {
        let group = &group.0;
        let is_barrier = call.kind == Kind::Barrier;
        let checked = Arc::new(Checked::new(call, group.me, group.size(), !is_barrier)?);
        let mut routing = group.turn()?;
        let started = group.start_collective(&checked, Route::Undecided);
        if group.size() == 1 && self.world.size > 1 && !is_barrier {
            Counter::HostCalls.add(1);
            self.world.recorder.end(started.mark, Route::Host);
            return Ok(Outcome::Alone);
        }
        // A barrier follows the calls before it.
        let reason = match is_barrier && !routing.on_device {
            true => None,
            false => match self.try_device(&started, &checked, &mut routing, promise, operands)? {
                Ok(outcome) => return Ok(outcome),
                Err(reason) => reason,
            },
        };
        routing.on_device = false;
        if let Some(reason) = reason.filter(|_| !is_barrier && !std::mem::replace(&mut routing.warned, true))
        {
            let group = &group.identity;
            self.world
                .settings
                .frontend
                .warn(&format!("tpu tensors on {group} go through host memory, which is slower: {reason}"));
        }
        let memory = operands.stage().map_err(|error| group.fail(error))?;
        if !memory.suits(&checked) {
            return Err(group
                .fail(Error::Backend("the staged memory does not have an address for each tensor".into())));
        }
        Lane::submit(started, checked, memory, operands.will_wait(), routing).map(Outcome::Host)
    }

    /// The inner error is the host route, with the reason if the user should hear it.
    fn try_device(
        &self,
        started: &Started,
        checked: &Arc<Checked>,
        routing: &mut Routing,
        promise: Promise,
        operands: &mut dyn Operands<E::Buffer>,
    ) -> Result<std::result::Result<Outcome<E::Buffer>, Option<String>>> {
        let (world, group) = (&self.world, &started.group);
        let stance = match routing.choose(world, group.size(), promise) {
            Choice::Host(reason) => return Ok(Err(reason)),
            Choice::Offer(stance) => stance,
        };
        world.check_device().map_err(|error| group.fail(error))?;
        let splits =
            checked.call.kind.is_ragged().then(|| Lane::exchange_splits(started, checked)).transpose()?;
        let mut packing = Packing::new(checked, group.size(), splits);
        // Siblings know only their own splits, so they settle on one bucket after the verdict.
        let negotiates = splits.is_some() && group.size() < world.size as usize;
        if packing.is_empty() && !negotiates {
            return Ok(Err(None));
        }
        let module = if negotiates {
            digest((packing.op, checked.call.items[0].dtype))
        } else {
            digest(packing.collective())
        };
        let known = routing.signatures.get(&(checked.digest, module)).cloned();
        let label = known.as_ref().map_or_else(|| format!("{:.900}", checked.to_string()).into(), Arc::clone);
        let firm = stance == Stance::Firm;
        let offer = Offer {
            module: widen(module),
            seats: vec![seat(
                started,
                checked.digest,
                routing.partition().filter(|_| firm).map(|(_, digest)| *digest),
            )],
            label: label.clone(),
            site: checked.call.site.clone(),
        };

        let order = world.take_order(started, stance)?;
        let verdict = match order {
            None => world.decline(started, offer)?,
            Some(_)
                if firm
                    && known.is_some()
                    && !negotiates
                    && world.settings.handshake != Handshake::Dispatch =>
            {
                world.post(started, offer)?;
                Verdict::Launch { partitions: Vec::new() }
            }
            Some(_) => world.propose(started, offer, stance)?,
        };
        match verdict {
            Verdict::Launch { mut partitions } => routing.won(partitions.pop(), !firm),
            Verdict::Host { reason } => {
                routing.lost();
                return Ok(Err(Some(reason)));
            }
            Verdict::Split { .. } => {
                return Err(
                    world.fail_device(started, Error::Backend("a collective got a graph's verdict".into()))
                );
            }
        }
        routing.signatures.entry((checked.digest, module)).or_insert(label);

        // From here on the other ranks count on this launch, so a failure is everyone's.
        let mut launch = || {
            if negotiates {
                packing = Packing::for_bids(
                    checked,
                    group.size(),
                    &self.gather(started, packing.bid(group.size()))?,
                );
            }
            let (partition, partition_digest) = routing.partition().expect("a verdict has named it");
            let key = digest((packing.collective(), partition_digest));
            let compiled = self.compiled(key, || {
                self.lower(&packing.collective(), &self.replica_groups(started, partition)?)
            })?;
            let inputs = operands.pack(&packing)?;
            let operand =
                compiled.operand.map(|operand| self.operand(operand, group.me, &checked.call)).transpose()?;
            self.executor.run(&compiled.program, &inputs.iter().chain(operand.as_deref()).collect::<Vec<_>>())
        };
        let results = launch().map_err(|error| world.fail_device(started, error))?;
        let launched = self.note_launch(started, 1)?;
        drop(order);

        let work =
            match results.first().filter(|_| checked.call.kind == Kind::Barrier || !operands.will_wait()) {
                Some(result) => {
                    launched.until_ready(self.executor.watch(result), checked.call.kind == Kind::Barrier)
                }
                None => launched,
            };
        Ok(Ok(Outcome::Device { packing, results, work: Work::launched(work) }))
    }

    fn note_launch(&self, started: &Started, collectives: u64) -> Result<Launched> {
        Counter::DeviceCalls.add(collectives);
        self.world.recorder.end(started.mark, Route::Device);
        let executor = &self.executor;
        watchdog::watch(started, || {
            let executor = executor.clone();
            Arc::new(move || executor.drain())
        })
    }

    /// Every rank's `value`.
    fn gather(&self, started: &Started, value: u64) -> Result<Vec<u64>> {
        let (mut channel, mut waiter) = (self.channel.lock(), Waiter::new(started));
        let all = on_fabric(started, (1, &String::new), Some(&mut channel), Some(&mut waiter), |session| {
            session.gather_bytes(value.to_le_bytes().into())
        })?;
        Ok(all.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes)).collect())
    }

    /// The first use comes just after the world's first verdict, on every rank.
    fn replica_groups(&self, started: &Started, partition: &Partition) -> Result<ReplicaGroups> {
        let positions = match self.positions.get() {
            Some(positions) => positions,
            None => {
                let all = self.gather(started, self.executor.position()?.into())?;
                self.positions.get_or_init(|| all.into_iter().map(|position| position as u32).collect())
            }
        };
        let groups =
            partition.iter().map(|members| members.iter().map(|rank| positions[rank.index()]).collect());
        ReplicaGroups::new(groups.collect())
            .map_err(|error| Error::Backend(format!("each rank must drive one device of its own: {error}")))
    }

    fn lower(&self, collective: &Collective, groups: &ReplicaGroups) -> Result<Module> {
        let module = collective.lower(groups)?;
        self.world
            .settings
            .dump
            .as_ref()
            .inspect(|folder| dump_module(folder, self.world.rank, collective.op.name(), &module.text));
        Ok(module)
    }

    fn compiled(
        &self,
        key: u128,
        lower: impl FnOnce() -> Result<Module>,
    ) -> Result<Arc<Compiled<E::Program>>> {
        if let Some(compiled) = self.programs.lock().get(&key) {
            return Ok(compiled.clone());
        }
        let module = lower()?;
        let compiled =
            Arc::new(Compiled { program: self.executor.compile(&module)?, operand: module.operand });
        Counter::ModulesCompiled.add(1);
        self.programs.lock().insert(key, compiled.clone());
        Ok(compiled)
    }

    fn operand(&self, operand: Operand, me: GroupRank, call: &Call) -> Result<Arc<E::Buffer>> {
        let pair = |low: u32, high: u32| (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
        let (ty, bytes) = match operand {
            Operand::Seat => (TensorType::new(DType::I32, [2]), pair(me.0, call.kind.root().unwrap_or(me).0)),
            Operand::Factor(DType::F64) => (TensorType::new(DType::F64, []), call.factor.to_le_bytes()),
            Operand::Factor(dtype) => (TensorType::new(dtype, []), pair((call.factor as f32).to_bits(), 0)),
        };
        let mut operands = self.operands.lock();
        if let Some(buffer) = operands.get(&(operand, bytes)) {
            return Ok(buffer.clone());
        }
        if operands.len() >= KEPT_OPERANDS {
            operands.clear();
        }
        let buffer = Arc::new(self.executor.upload(&ty, &bytes[..ty.count() * ty.dtype.size()])?);
        Ok(operands.entry((operand, bytes)).or_insert(buffer).clone())
    }
}

fn seat(started: &Started, digest: u128, assumed: Option<Digest>) -> Seat {
    let identity = &started.group.identity;
    Seat {
        group: identity.name.clone(),
        members: identity.members.clone(),
        call: started.number,
        digest: widen(digest),
        assumed,
    }
}
