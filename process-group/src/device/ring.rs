//! The ring route: a collective as transfers between its members' devices, with the arithmetic on each device.
//!
//! It needs no other rank, so it serves the groups that cannot launch a module across the world. But a device runs its
//! launches in order. A ring's arithmetic must not queue behind a module whose other ranks wait for the ring, so the
//! members start only once none has such a launch, and post none until the ring has ended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tpu_dist_collectives::{GroupRank, Module, Op, Operand, ReplicaGroups, Ring, RingStep, TensorType};
use tpu_dist_fabric::{Channel, Envelope, Session};

use super::Executor;
use super::transfers::{Courier, unwrap};
use crate::call::{Checked, digest};
use crate::diagnostics::recorder::Route;
use crate::diagnostics::stats::Counter;
use crate::runtime::communicator::Started;
use crate::runtime::host;
use crate::runtime::messages::Pending;
use crate::runtime::queue::{self, on_fabric};
use crate::runtime::wait::{Waiter, pause};
use crate::{Call, Error, Item, Kind, Memory, Packing, Result, Tensors};

/// How long the members wait for their launches to be confirmed, before they go through host memory after all.
const CLEARANCE: Duration = Duration::from_secs(2);

/// One call of this rank, with its inputs packed.
pub(super) struct RingCall<E: Executor> {
    pub courier: Arc<Courier<E>>,
    pub checked: Arc<Checked>,
    pub packing: Packing,
    pub inputs: Vec<E::Buffer>,
    /// Where each member's device stands in the device assignment.
    pub positions: Vec<u32>,
    /// Its caller is in a region, and waits for it there.
    pub in_region: bool,
}

/// A buffer that several steps may use.
struct Block<B> {
    ty: TensorType,
    buffer: Arc<B>,
}

impl<B> Clone for Block<B> {
    fn clone(&self) -> Self {
        Self { ty: self.ty.clone(), buffer: self.buffer.clone() }
    }
}

/// What every step of a call needs.
struct Steps<'a, E: Executor> {
    courier: &'a Arc<Courier<E>>,
    started: &'a Started,
    checked: &'a Checked,
    positions: &'a [u32],
}

impl<E: Executor> RingCall<E> {
    /// Gives a result for each slot, as the call's module would. It runs as a job of the group's queue.
    pub fn run(
        self,
        started: &Started,
        mut channel: Option<&mut Channel>,
        mut waiter: Option<&mut Waiter>,
    ) -> Result<Vec<E::Buffer>> {
        let Self { courier, checked, packing, inputs, positions, in_region } = self;
        let steps = Steps { courier: &courier, started, checked: &checked, positions: &positions };
        let (world, failed) = (&started.group.world, |error| steps.failed(error));
        let is_one_module = courier.core()?.compiles_for_subgroups();
        let call_digest = digest((checked.digest, started.number, "ring"));
        let describe = || queue::describe(&checked);
        let mut on_host =
            |body: &mut dyn FnMut(&mut Session) -> std::result::Result<(), tpu_dist_fabric::Error>| {
                on_fabric(
                    started,
                    (call_digest, &describe),
                    channel.as_deref_mut(),
                    waiter.as_deref_mut(),
                    body,
                )
            };

        let mut clearance = None;
        on_host(&mut |session| {
            session.merge([0], |first, _| first)?;
            let start = Instant::now();
            loop {
                let is_retired = world.device.failure().is_some();
                // Two modules could be launched in different orders, so those run one at a time.
                let own = world.clear_for_ring(is_one_module, in_region).filter(|_| !is_retired);
                let news = [own.is_none(), is_retired || start.elapsed() > CLEARANCE].map(u64::from);
                match session.merge(news, |first, second| [first[0] | second[0], first[1] | second[1]])? {
                    [0, _] => clearance = own,
                    [_, 0] => {
                        drop(own);
                        pause(start);
                        continue;
                    }
                    _ => {}
                }
                return Ok(());
            }
        })?;

        let (results, route) = match clearance {
            Some(_) if is_one_module => {
                (steps.launch_alone(&packing, &inputs).map_err(failed)?, Route::Device)
            }
            Some(_) => {
                let ring = |(slot, input): (&crate::Slot, E::Buffer)| {
                    let ring = Ring { op: packing.op, input: slot.ty.clone(), size: positions.len() };
                    steps.run(&ring, Block { ty: slot.ty.clone(), buffer: Arc::new(input) })
                };
                (
                    packing.slots.iter().zip(inputs).map(ring).collect::<Result<_>>().map_err(failed)?,
                    Route::Device,
                )
            }
            None => {
                let (staged, mut memory) = steps.stage(&packing, &inputs).map_err(failed)?;
                let addresses =
                    memory.iter_mut().flatten().map(|bytes| bytes.as_mut_ptr().expose_provenance());
                // SAFETY: each vector has its tensor's size, and outlives the call.
                let lent = unsafe { Memory::new(addresses.collect(), Box::new(())) };
                let place = (started.group.me.index(), positions.len());
                on_host(&mut |session| host::run(session, &staged, place, &lent))?;
                let upload = |(item, [_, bytes]): (&Item, &[Vec<u8>; 2])| {
                    Counter::StagedBytes.add(bytes.len() as u64);
                    courier.cache.executor.upload(&TensorType::new(item.dtype, item.output.first()), bytes)
                };
                (
                    staged
                        .call
                        .items
                        .iter()
                        .zip(&memory)
                        .map(upload)
                        .collect::<Result<_>>()
                        .map_err(failed)?,
                    Route::Host,
                )
            }
        };
        (if route == Route::Host { Counter::HostCalls } else { Counter::RingCalls }).add(1);
        world.recorder.end(started.mark, route);
        Ok(results)
    }
}

impl<E: Executor> Steps<'_, E> {
    fn failed(&self, error: Error) -> Error {
        let (started, rank) = (self.started, self.started.group.world.rank);
        match error {
            Error::Backend(reason) | Error::Invalid(reason) if started.group.check().is_ok() => {
                started.fail(Error::Backend(format!("{started} failed on rank {rank}: {reason}")))
            }
            other => started.fail(other),
        }
    }

    fn me(&self) -> usize {
        self.started.group.me.index()
    }

    /// The member that is `steps` before this one in the ring.
    fn before(&self, steps: usize) -> usize {
        (self.me() + self.positions.len() - steps % self.positions.len()) % self.positions.len()
    }

    fn next(&self) -> usize {
        (self.me() + 1) % self.positions.len()
    }

    fn run(&self, ring: &Ring, input: Block<E::Buffer>) -> Result<E::Buffer> {
        let result = match ring.op {
            // Only a module's own result is sure to be a buffer of its type, and no view of another.
            Op::AllGather => {
                self.join(ring, self.all_gather(self.cut(ring, RingStep::Take, &input, 0, None)?)?)?
            }
            Op::ReduceScatter(_) => self.reduce_scatter(ring, input)?,
            Op::AllReduce(_) => self.join(ring, self.all_gather(self.reduce_scatter(ring, input)?)?)?,
            Op::Scatter => self.scatter(ring, input)?,
            Op::Broadcast => self.join(ring, self.all_gather(self.scatter(ring, input)?)?)?,
            Op::AllToAll | Op::Barrier => self.join(ring, self.all_to_all(ring, input)?)?,
        };
        Ok(Arc::into_inner(result.buffer).expect("a result has not been sent"))
    }

    fn reduce_scatter(&self, ring: &Ring, input: Block<E::Buffer>) -> Result<Block<E::Buffer>> {
        let mut partial = self.cut(ring, RingStep::Take, &input, self.before(1), None)?;
        for step in 2..=ring.size {
            let received = self.swap(self.next(), partial, self.before(1))?;
            let kind = if step == ring.size { RingStep::Finish } else { RingStep::Fold };
            partial = self.cut(ring, kind, &input, self.before(step), Some(&received))?;
        }
        Ok(partial)
    }

    /// Every member's block, in the members' order.
    fn all_gather(&self, own: Block<E::Buffer>) -> Result<Vec<Block<E::Buffer>>> {
        let mut blocks = vec![own];
        while blocks.len() < self.positions.len() {
            blocks.push(self.swap(self.next(), blocks[blocks.len() - 1].clone(), self.before(1))?);
        }
        Ok(self.in_members_order(blocks))
    }

    /// `blocks` begin with this member's, and go backward around the ring.
    fn in_members_order(&self, mut blocks: Vec<Block<E::Buffer>>) -> Vec<Block<E::Buffer>> {
        blocks.reverse();
        blocks.rotate_right(self.next());
        blocks
    }

    fn scatter(&self, ring: &Ring, input: Block<E::Buffer>) -> Result<Block<E::Buffer>> {
        let root = self.checked.call.kind.root().map_or(0, GroupRank::index);
        if self.me() != root {
            return self.receive(root, ring.block())();
        }
        let take = |member| self.cut(ring, RingStep::Take, &input, member, None);
        let others = (0..ring.size).filter(|&member| member != root);
        let sends = others.map(|member| Ok(self.send(member, take(member)?))).collect::<Result<Vec<_>>>()?;
        sends.iter().try_for_each(|send| send.wait(None))?;
        take(root)
    }

    fn all_to_all(&self, ring: &Ring, input: Block<E::Buffer>) -> Result<Vec<Block<E::Buffer>>> {
        let take = |member| self.cut(ring, RingStep::Take, &input, member, None);
        let mut blocks = vec![take(self.me())?];
        for step in 1..ring.size {
            let to = self.before(ring.size - step);
            blocks.push(self.swap(to, take(to)?, self.before(step))?);
        }
        Ok(self.in_members_order(blocks))
    }

    /// Sends a block, and gets one of the same type.
    fn swap(&self, to: usize, block: Block<E::Buffer>, from: usize) -> Result<Block<E::Buffer>> {
        let receive = self.receive(from, block.ty.clone());
        let send = self.send(to, block);
        let received = receive()?;
        send.wait(None).map(|()| received)
    }

    fn envelope(&self, ty: &TensorType) -> Envelope {
        let (group, tag) = (self.started.group.identity.key, self.started.number as i64);
        Envelope { group, tag, dtype: ty.dtype, len: ty.count() * ty.dtype.size() }
    }

    fn send(&self, to: usize, block: Block<E::Buffer>) -> Pending {
        let (group, envelope) = (&self.started.group, self.envelope(&block.ty));
        let to = group.identity.members[to];
        let (pending, done) = Pending::of_ring(self.started, true, to, envelope);
        self.courier.send(&group.world, (to, envelope), (&block.ty, block.buffer), done);
        pending
    }

    /// Posts a receive, and gives the wait for it.
    fn receive(&self, from: usize, ty: TensorType) -> impl FnOnce() -> Result<Block<E::Buffer>> {
        let (group, envelope, place) = (&self.started.group, self.envelope(&ty), Arc::new(Mutex::new(None)));
        let (from, own) = (group.identity.members[from], place.clone());
        let (pending, done) = Pending::of_ring(self.started, false, from, envelope);
        let take = Box::new(move |parcel| unwrap(parcel).map(|buffer| *own.lock() = Some(Arc::new(buffer))));
        // SAFETY: only parcels are sent under this key.
        unsafe { group.world.endpoint.start_receive_or_parcel(Some(from), envelope, None, take, done) };
        move || {
            pending.wait(None)?;
            Ok(Block { ty, buffer: place.lock().take().expect("the receive has ended well") })
        }
    }

    fn cut(
        &self,
        ring: &Ring,
        step: RingStep,
        input: &Block<E::Buffer>,
        index: usize,
        partial: Option<&Block<E::Buffer>>,
    ) -> Result<Block<E::Buffer>> {
        let index =
            self.courier.cache.operand(Operand::RankAndRoot, GroupRank(index as u32), &self.checked.call)?;
        let inputs = [&*input.buffer, &*index].into_iter().chain(partial.map(|block| &*block.buffer));
        self.compute(ring, step, inputs.collect())
    }

    fn join(&self, ring: &Ring, blocks: Vec<Block<E::Buffer>>) -> Result<Block<E::Buffer>> {
        self.compute(ring, RingStep::Join, blocks.iter().map(|block| &*block.buffer).collect())
    }

    fn compute(&self, ring: &Ring, step: RingStep, inputs: Vec<&E::Buffer>) -> Result<Block<E::Buffer>> {
        let own = &self.positions[self.me()..=self.me()];
        let (mut results, mut types) =
            self.launch(digest((ring, step)), own, || Ok(ring.lower(step)?), inputs)?;
        Ok(Block { ty: types.remove(0), buffer: Arc::new(results.remove(0)) })
    }

    /// Runs a module on the devices at `positions` alone.
    fn launch(
        &self,
        key: u128,
        positions: &[u32],
        lower: impl FnOnce() -> Result<Module>,
        inputs: Vec<&E::Buffer>,
    ) -> Result<(Vec<E::Buffer>, Vec<TensorType>)> {
        let (cache, core, world) = (&self.courier.cache, self.courier.core()?, &self.started.group.world);
        let lower = || lower().inspect(|module| world.dump("ring", module));
        let compiled = cache.compiled(key, lower, |module| core.compile_for(module, positions))?;
        let operand =
            compiled.operand.map(|each| cache.operand(each, self.started.group.me, &self.checked.call));
        let operand = operand.transpose()?;
        let inputs: Vec<_> = inputs.into_iter().chain(operand.as_deref()).collect();
        Ok((core.run_apart(&compiled.program, &inputs)?, compiled.outputs.clone()))
    }

    /// For a core that compiles for a subgroup: the whole call as one module.
    fn launch_alone(&self, packing: &Packing, inputs: &[E::Buffer]) -> Result<Vec<E::Buffer>> {
        let (started, world) = (self.started, &self.started.group.world);
        let members = ReplicaGroups::new(vec![(0..self.positions.len() as u32).collect()])?;
        let (key, lower) =
            (digest((packing.digest(), self.positions)), || Ok(packing.collective().lower(&members)?));
        let (results, _) = self.launch(key, self.positions, lower, inputs.iter().collect())?;
        let (has_finished, start) = (self.courier.cache.executor.watch(&results[0]), Instant::now());
        while !has_finished()? {
            Waiter::new(started).check().and_then(|()| started.check_members())?;
            if start.elapsed() > started.timeout {
                let text = format!(
                    "{started} timed out after {:?} on the device of rank {}",
                    started.timeout, world.rank
                );
                return Err(world.fail_device(started, Error::Timeout(text)));
            }
            pause(start);
        }
        Ok(results)
    }

    /// The packed call for the host route, and each slot's input and output in host memory.
    fn stage(&self, packing: &Packing, inputs: &[E::Buffer]) -> Result<(Checked, Vec<[Vec<u8>; 2]>)> {
        let (call, size) = (&self.checked.call, self.positions.len());
        let members = ReplicaGroups::new(vec![(0..size as u32).collect()])?;
        let outputs = packing.collective().lower(&members)?.outputs;
        let kind = match call.kind {
            Kind::Reduce(op, _) => Kind::AllReduce(op),
            Kind::Gather(_) => Kind::AllGather,
            kind => kind,
        };
        let item = |(slot, output): (&crate::Slot, &TensorType)| Item {
            dtype: output.dtype,
            input: Tensors::One(slot.ty.shape.clone()),
            output: Tensors::One(output.shape.clone()),
        };
        let call =
            Call { kind, items: packing.slots.iter().zip(&outputs).map(item).collect(), ..call.clone() };
        let memory = |(input, ty): (&E::Buffer, &TensorType)| {
            Ok([self.courier.download(input)?, vec![0; ty.count() * ty.dtype.size()]])
        };
        let memory = inputs.iter().zip(&outputs).map(memory).collect::<Result<_>>()?;
        Ok((Checked::new(call, self.started.group.me, size, true)?, memory))
    }
}
