//! A group of ranks: numbers and records its calls, and remembers its first failure.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tpu_dist_collectives::{GroupRank, WorldRank, name_ranks};
use tpu_dist_fabric::TICK;

use crate::call::{Checked, count};
use crate::device::Routing;
use crate::flight::{Mark, Route, What};
use crate::lane::Lane;
use crate::world::{Notice, WorldCore};
use crate::{Call, Error, Kind, Memory, Result, Work};

/// Longer timeouts count as this, which keeps every deadline in range.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);

pub(crate) struct Identity {
    /// The same on every member, and on no other group.
    pub key: u128,
    /// The key in words, for the control plane.
    pub name: Arc<str>,
    pub members: Arc<[WorldRank]>,
    label: Mutex<String>,
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "group {:?} ({})", self.label.lock(), name_ranks(self.members.iter().copied()))
    }
}

pub(crate) struct GroupCore {
    pub world: Arc<WorldCore>,
    pub identity: Arc<Identity>,
    pub me: GroupRank,
    pub lane: Lane,
    /// How many collectives this rank has started.
    pub calls: AtomicU64,
    /// Held from numbering a call until it is launched or queued, so that both orders agree.
    routing: Mutex<Routing>,
    failure: OnceLock<Error>,
    timeout_ms: AtomicU64,
}

/// A collective that has its number.
#[derive(Clone)]
pub(crate) struct Started {
    pub group: Arc<GroupCore>,
    pub number: u64,
    /// What it is, such as `all_reduce`.
    pub name: &'static str,
    pub mark: Mark,
    pub timeout: Duration,
}

impl fmt::Display for Started {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} #{} on {}", self.name, self.number, self.group.identity)
    }
}

impl GroupCore {
    pub fn size(&self) -> usize {
        self.identity.members.len()
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms.load(Ordering::Relaxed))
    }

    /// Fails if the group cannot be used.
    pub fn check(&self) -> Result<()> {
        if !self.world.owner.is_current() {
            return Err(Error::Backend("a forked child cannot use its parent's process group".into()));
        }
        self.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Makes this rank refuse calls from now on, and says whether it did not already.
    pub fn refuse(&self, error: Error) -> bool {
        let first = self.failure.set(error).is_ok();
        self.world.endpoint.cancel_receives(self.identity.key);
        first
    }

    /// Fails the group on every member, and gives its first failure.
    pub fn fail(&self, error: Error) -> Error {
        let shared = match &error {
            Error::Interrupted => Error::PeerLost(format!(
                "rank {} was interrupted in a call on {}",
                self.world.rank, self.identity
            )),
            other => other.clone(),
        };
        self.world.publish(Notice::Group(self.identity.key, shared));
        if error == Error::Interrupted { error } else { self.check().err().unwrap_or(error) }
    }

    /// Waits for this thread's turn to make a call.
    pub fn turn(&self) -> Result<MutexGuard<'_, Routing>> {
        self.check()?;
        if let Some(routing) = self.routing.try_lock() {
            return Ok(routing);
        }
        let start = Instant::now();
        loop {
            if let Some(routing) = self.routing.try_lock_for(TICK) {
                return self.check().map(|()| routing);
            }
            self.check()?;
            if self.world.settings.frontend.interrupted() {
                return Err(Error::Interrupted);
            }
            if start.elapsed() > self.timeout() {
                return Err(self.fail(Error::Timeout(format!(
                    "another thread has been in a call on {} for {:?}",
                    self.identity,
                    self.timeout()
                ))));
            }
        }
    }

    /// Numbers and records a call. The caller has the turn.
    pub fn start(
        self: &Arc<Self>,
        name: &'static str,
        what: What,
        timeout: Option<Duration>,
        route: Route,
    ) -> Started {
        let number = self.calls.load(Ordering::Relaxed) + 1;
        // A rank that is asked about this call finds it in the record, or has not counted it yet.
        let mark = self.world.recorder.start(&self.identity, Some(number), what, route);
        self.calls.store(number, Ordering::Release);
        Started {
            group: self.clone(),
            number,
            name,
            mark,
            timeout: timeout.map_or(self.timeout(), |timeout| timeout.min(FOREVER)),
        }
    }

    pub fn start_collective(self: &Arc<Self>, checked: &Arc<Checked>, route: Route) -> Started {
        let started = self.start(
            checked.call.kind.name(),
            What::Collective(checked.clone()),
            checked.call.timeout,
            route,
        );
        tracing::debug!("{started}: {checked} at {}", checked.call.site);
        started
    }

    pub fn close(&self) {
        self.lane.close();
        self.lane.join();
        self.refuse(Error::Backend(format!("{} was destroyed", self.identity)));
    }
}

/// Some ranks of a world, in an order. Its collectives are matched by their order, so every member makes the
/// same ones. Dropping it destroys it.
pub struct Group(pub(crate) Arc<GroupCore>);

impl Group {
    pub(crate) fn new(
        world: &Arc<WorldCore>,
        name: &str,
        label: &str,
        members: &[WorldRank],
    ) -> Result<Self> {
        let channel =
            world.endpoint.channel(name, members).map_err(|error| Error::Invalid(error.to_string()))?;
        let me = members.iter().position(|&rank| rank == world.rank).expect("the channel checks this");
        let key = channel.key();
        let group = Self(Arc::new(GroupCore {
            world: world.clone(),
            identity: Arc::new(Identity {
                key,
                name: format!("{key:032x}").into(),
                members: members.into(),
                label: Mutex::new(label.into()),
            }),
            me: GroupRank(me as u32),
            lane: Lane::new(channel),
            calls: AtomicU64::new(0),
            routing: Mutex::new(Routing::new(world, members)),
            failure: OnceLock::new(),
            timeout_ms: AtomicU64::new(0),
        }));
        group.set_timeout(world.settings.timeout);
        Ok(group)
    }

    /// This process's position in the group.
    pub fn rank(&self) -> GroupRank {
        self.0.me
    }

    /// The members, in order.
    pub fn members(&self) -> &[WorldRank] {
        &self.0.identity.members
    }

    /// How many collectives this rank has started on the group.
    pub fn calls(&self) -> u64 {
        self.0.calls.load(Ordering::Relaxed)
    }

    /// Fails with the group's first failure, if it has one.
    pub fn check(&self) -> Result<()> {
        self.0.check()
    }

    /// Changes what messages call the group.
    pub fn set_label(&self, label: &str) {
        label.clone_into(&mut self.0.identity.label.lock());
    }

    /// Sets how long later calls wait for the other members.
    pub fn set_timeout(&self, timeout: Duration) {
        self.0.timeout_ms.store(timeout.min(FOREVER).as_millis() as u64, Ordering::Relaxed);
    }

    fn issue(&self, call: Call, memory: Memory, wait: bool) -> Result<Work> {
        let checked = Arc::new(Checked::new(call, self.0.me, self.0.size(), false)?);
        if !memory.suits(&checked) {
            return Err(Error::Invalid("the memory does not have an address for each tensor".into()));
        }
        let mut routing = self.0.turn()?;
        routing.on_device &= checked.call.kind == Kind::Barrier;
        let started = self.0.start_collective(&checked, Route::Host);
        Lane::submit(started, checked, memory, wait, routing)
    }

    /// Runs a collective on host memory, after those before it.
    pub fn run(&self, call: Call, memory: Memory) -> Result<()> {
        self.issue(call, memory, true)?.wait(None)
    }

    /// Starts a collective on host memory. A thread of the group runs it, after those before it.
    pub fn start(&self, call: Call, memory: Memory) -> Result<Work> {
        self.issue(call, memory, false)
    }

    /// Runs a collective whose one input, in `bytes`, is also its output.
    pub fn run_in_place(&self, call: Call, bytes: &mut [u8]) -> Result<()> {
        let fits = |item: &crate::Item| {
            item.input == item.output
                && item.input.len() == 1
                && count(item.input.first()) * item.dtype.size() == bytes.len()
        };
        if !matches!(&call.items[..], [item] if fits(item)) {
            return Err(Error::Invalid(format!("{} bytes are not the call's one tensor", bytes.len())));
        }
        // The call works on a copy, since an interrupted wait may leave it running.
        let copy = Arc::new(Mutex::new(bytes.to_vec()));
        let address = copy.lock().as_mut_ptr().expose_provenance();
        // SAFETY: the copy has the tensor's size, lives as long as its owner, and is read only after the call.
        self.run(call, unsafe { Memory::new(vec![address; 2], Box::new(copy.clone())) })?;
        bytes.copy_from_slice(&copy.lock());
        Ok(())
    }

    /// Ends the calls that are under way, here and on the other members, and refuses later ones.
    pub fn abort(&self) {
        let (core, identity) = (&self.0, &self.0.identity);
        if core.check().is_ok() {
            core.refuse(Error::Backend(format!("{identity} was aborted")));
            core.world.announce(&Notice::Group(
                identity.key,
                Error::PeerLost(format!("rank {} aborted {identity}", core.world.rank)),
            ));
        }
        self.close();
    }

    /// Destroys the group. Queued calls still run, unless they stall.
    pub fn close(&self) {
        if self.0.world.owner.is_current() {
            self.0.close();
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.close();
    }
}
