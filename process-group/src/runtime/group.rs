//! A group of ranks, as its user sees it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tpu_dist_collectives::{GroupRank, WorldRank};
use tpu_dist_fabric::TICK;

use crate::backoff::{answer_time, pause};
use crate::call::{Call, Checked, Item, Kind, count};
use crate::error::{Error, Failure, Result};
use crate::policy::health::{Cause, Departure};
use crate::runtime::barrier::{Earlier, flush_messages};
use crate::runtime::dispatch::submit;
use crate::runtime::host::Memory;
use crate::runtime::monitor;
use crate::runtime::pending::Messages;
use crate::runtime::prepared::Prepared;
use crate::runtime::wait::{AFTER_EXIT, Waiter};
use crate::runtime::work::Work;
use crate::state::communicator::Communicator;
use crate::state::identity::Shared;
use crate::state::loss::describe_loss;
use crate::state::recorder::Route;
use crate::state::started::Started;
use crate::state::world::WorldCore;

/// A rank that leaves says what it waits for after half its timeout, or this. Shorter waits are ordinary: another
/// rank may be saving a checkpoint.
const FINISH_NOTICE: Duration = Duration::from_secs(300);

/// Some ranks of a world, in an order. Its collectives are matched by their order, so every member makes the
/// same ones. Those on host memory and those on the device are ordered apart. Dropping it destroys it.
pub struct Group {
    pub(crate) world: Arc<WorldCore>,
    pub(crate) host: Arc<Communicator>,
    pub(crate) device: Arc<Communicator>,
    pub(crate) messages: Mutex<Messages>,
}

impl Group {
    pub(crate) fn new(
        world: &Arc<WorldCore>,
        name: &str,
        label: &str,
        members: &[WorldRank],
    ) -> Result<Self> {
        let channel = |kind: &str| {
            let opened = world.endpoint.channel(&format!("{kind} {name}"), members);
            opened.map_err(|error| Error::Invalid(error.to_string()))
        };
        let (host, device, members) = (channel("host")?, channel("device")?, Arc::<[_]>::from(members));
        let shared = Arc::new(Shared::new([host.key(), device.key()], label));
        shared.set_timeout(world.settings.timeout);
        let [host, device] = [host, device].map(|channel| {
            Arc::new(Communicator::new(channel, (world.rank, world.size), members.clone(), shared.clone()))
        });
        world.register(&host);
        world.register(&device);
        Ok(Self { world: world.clone(), host, device, messages: Mutex::default() })
    }

    pub(crate) fn communicators(&self) -> [&Arc<Communicator>; 2] {
        [&self.host, &self.device]
    }

    /// This process's position in the group.
    pub fn rank(&self) -> GroupRank {
        self.host.me
    }

    /// The members, in order.
    pub fn members(&self) -> &[WorldRank] {
        &self.host.identity.members
    }

    /// How many collectives this rank has started on the group.
    pub fn calls(&self) -> u64 {
        self.communicators().iter().map(|each| each.calls.load(Ordering::Relaxed)).sum()
    }

    /// Fails with the group's first failure, if it has one.
    pub fn check(&self) -> Result<()> {
        self.host.check()
    }

    /// The group's first failure, if it has one: the error of its calls, with ranks and call as fields.
    pub fn failure(&self) -> Option<&Failure> {
        self.host.failure()
    }

    /// Whether the group has failed, or a member has gone without a goodbye so that its next call will.
    pub fn is_broken(&self) -> bool {
        self.check().is_err() || self.world.vanished(|rank| self.members().contains(&rank)).is_some()
    }

    /// Changes what messages call the group.
    pub fn set_label(&self, label: &str) {
        label.clone_into(&mut self.host.identity.shared.label.lock());
    }

    /// Sets how long later calls wait for the other members.
    pub fn set_timeout(&self, timeout: Duration) {
        self.host.identity.shared.set_timeout(timeout);
    }

    /// Adds `by` to the timeout of later calls, until one of them has finished. A send does not count, since it may
    /// finish before its receiver has come.
    pub fn extend_timeout(&self, by: Duration) {
        self.host.identity.shared.extensions.add(by);
    }

    /// Promises that from here on the group's siblings make the same calls on the device as it does, which saves
    /// their votes. Every rank makes this promise at the same point.
    pub fn promise_lockstep(&self) -> Result<()> {
        self.world.turn(&self.device)?.routes.lockstep = true;
        Ok(())
    }

    /// Says that this group is what is left of a larger one, so that its device buffers always go through the host.
    /// Every member says so before its first call. The ranks that it has `excluded` explain no later fault.
    /// The group may have failed already, after a second loss. Its next call says so.
    pub fn mark_shrunk(&self, excluded: &[WorldRank]) {
        if !excluded.is_empty() {
            self.world.health.lock().handle_shrink(excluded);
        }
        self.host.identity.shared.is_shrunk.store(true, Ordering::Relaxed);
    }

    /// The members that have died or left the job.
    ///
    /// A call can fail on a closed connection before the ranks have agreed that its other end is lost. So this waits
    /// until each rank that such a failure names has gone or has answered, for about the heartbeat timeout at most.
    pub fn lost_members(&self) -> Result<Vec<GroupRank>> {
        let (world, start) = (&self.world, Instant::now());
        let has_gone = |rank: &WorldRank| world.health.lock().has_gone(*rank);
        let first = world.health.lock().first_failure().cloned();
        let losses =
            self.failure().into_iter().chain(&first).filter(|each| matches!(each.error, Error::PeerLost(_)));
        let mut suspects: Vec<_> = losses.flat_map(|failure| failure.ranks.clone()).collect();
        suspects.sort();
        suspects.dedup();
        while start.elapsed() < world.settings.heartbeat_timeout + AFTER_EXIT {
            suspects.retain(|rank| !has_gone(rank));
            if suspects.is_empty() || world.all_answer(&suspects, answer_time(start)) {
                break;
            }
            if world.settings.frontend.interrupted() {
                return Err(Error::Interrupted);
            }
            std::thread::sleep(TICK);
        }
        Ok((0..)
            .zip(self.members())
            .filter(|(_, rank)| has_gone(rank))
            .map(|(place, _)| GroupRank(place))
            .collect())
    }

    /// Checks a collective on host memory.
    pub fn prepare(&self, call: Call) -> Result<Prepared> {
        Prepared::new(&self.host, call, false)
    }

    /// Checks a collective for [`DeviceRoute::plan`](crate::DeviceRoute::plan).
    pub fn prepare_on_device(&self, call: Call) -> Result<Prepared> {
        let has_tensors = call.kind != Kind::Barrier;
        Prepared::new(&self.device, call, has_tensors)
    }

    /// [`Self::start`] for a call that has been checked. With `wait` it is [`Self::run`], and the work has ended.
    pub fn issue(&self, prepared: &Prepared, memory: Memory, wait: bool) -> Result<Work> {
        let work = self.submit(prepared.on(&self.host)?, memory, wait)?;
        if wait { work.wait(None).map(|()| Work::done()) } else { Ok(work) }
    }

    fn submit(&self, checked: Arc<Checked>, memory: Memory, wait: bool) -> Result<Work> {
        if !memory.suits(&checked) {
            return Err(Error::Invalid("the memory does not have an address for each tensor".into()));
        }
        let turn = self.world.turn(&self.host)?;
        let started = Started::collective(&self.world, &self.host, &checked, Route::Host)?;
        if checked.call.kind != Kind::Barrier {
            self.host.identity.shared.on_device.store(false, Ordering::Relaxed);
            return submit(started, checked, memory, None, wait, turn);
        }
        flush_messages(&self.messages, &started)?;
        let earlier = Earlier::new(&self.host, &started);
        Ok(submit(started, checked, memory, None, wait, turn)?.covering(earlier))
    }

    /// Runs a collective on host memory, after those before it. However it ends, it is done with the memory.
    pub fn run(&self, call: Call, memory: Memory) -> Result<()> {
        self.issue(&self.prepare(call)?, memory, true).map(drop)
    }

    /// Starts a collective on host memory. A thread of the group runs it, after those before it.
    pub fn start(&self, call: Call, memory: Memory) -> Result<Work> {
        self.issue(&self.prepare(call)?, memory, false)
    }

    /// Runs a collective whose one input, in `bytes`, is also its output.
    pub fn run_in_place(&self, call: Call, bytes: &mut [u8]) -> Result<()> {
        let fits = |item: &Item| {
            item.input == item.output
                && item.input.len() == 1
                && count(item.input.first()) * item.dtype.size() == bytes.len()
        };
        if !matches!(&call.items[..], [item] if fits(item)) {
            return Err(Error::Invalid(format!("{} bytes are not the call's one tensor", bytes.len())));
        }
        let address = bytes.as_mut_ptr().expose_provenance();
        // SAFETY: `bytes` is the tensor, and `run` is done with it when it returns.
        self.run(call, unsafe { Memory::new(vec![address; 2], Box::new(())) })
    }

    /// Waits until the calls, launches and sends that this rank has started have ended, each within its timeout.
    /// A receive may never be matched, so those that are open get only a moment. It fails if the group has.
    pub fn finish(&self) -> Result<()> {
        self.check()?;
        let (started, start) =
            (Started::step(&self.world, &self.host, "the end of the calls"), Instant::now());
        let (world, mut waiter) = (&self.world, Waiter::new(&started));
        let progress = || {
            let finished: u64 = self.communicators().iter().map(|each| each.queue.finished()).sum();
            (finished, world.device.launches.running())
        };
        let (mut seen, mut seen_at, mut has_told) = (progress(), start, false);
        let is_launching = || {
            monitor::poll(world);
            let launched = self.device.launched.load(Ordering::Relaxed);
            world.check_device().is_ok() && world.device.launches.running().is_some_and(|at| at < launched)
        };
        while self.communicators().iter().any(|each| each.queue.is_pending()) || is_launching() {
            pause(start);
            waiter.check()?;
            if std::mem::replace(&mut seen, progress()) != seen {
                seen_at = Instant::now();
            }
            if seen_at.elapsed() > FINISH_NOTICE.min(started.timeout / 2)
                && !std::mem::replace(&mut has_told, true)
            {
                let (rank, group) = (world.rank, &self.host.identity);
                world.settings.frontend.warn(&format!(
                    "before it leaves {group}, rank {rank} waits for calls that it has started, up to their timeout"
                ));
            }
        }
        let messages = std::mem::take(&mut *self.messages.lock());
        messages.finish(world, &self.host)
    }

    /// Whether a call on device buffers could be launched as a module.
    pub fn may_launch(&self) -> Result<bool> {
        let rules = self.world.rules([&self.device], self.device.timeout());
        Ok(self.members().len() > 1 && self.world.turn(&self.device)?.routes.obstacle(&rules).is_none())
    }

    /// Fails the group on every member, for a fault in this rank's data.
    pub fn fail(&self, reason: String) {
        self.world.fail_group(&self.host, Error::Backend(reason));
    }

    /// Ends the calls that are under way, here and on the other members, and refuses later ones.
    pub fn abort(&self) {
        let (host, rank) = (&self.host, self.world.rank);
        if host.check().is_ok() {
            let aborted = |error, ranks| Failure {
                group: Some(host.identity.shared.label.lock().clone()),
                ..Failure::new(error, ranks)
            };
            self.world
                .refuse(host, aborted(Error::Backend(format!("{} was aborted", host.identity)), vec![rank]));
            let (mut text, mut ranks) = (format!("rank {rank} aborted {}", host.identity), vec![rank]);
            // The others may have yet to notice the loss that this rank is acting on.
            let cause = self.world.health.lock().cause(Departure { rank, clean: true }, Instant::now());
            if let Cause::Departure(Departure { rank: lost, clean: false }) = cause {
                let loss;
                (loss, ranks) = describe_loss(&self.world, lost);
                text += &format!(": {loss}");
            }
            self.world.announce(host.scope(), aborted(Error::PeerLost(text), ranks));
        }
        self.close();
    }

    /// Destroys the group. Queued calls still run, unless they stall; [`Self::finish`] waits for them.
    pub fn close(&self) {
        if self.world.owner.is_current() {
            self.world.close_communicators(&self.communicators().map(Arc::clone));
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.close();
    }
}
