//! This process's membership of a job: its endpoint, its control plane, and what it knows of the others.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tpu_dist_collectives::{WorldRank, name_ranks};
use tpu_dist_control_plane as control;
use tpu_dist_fabric::{Endpoint, Join, Owner, Stall, Store};

use super::communicator::Communicator;
use super::monitor;
use crate::call::digest;
use crate::device::DeviceState;
use crate::diagnostics::credentials;
use crate::diagnostics::explain::{self, Blocked};
use crate::diagnostics::recorder::{self, Recorder};
use crate::diagnostics::writer::Writer;
use crate::policy::health::{Departure, Health, Scope};
use crate::settings::Transfers;
use crate::{Error, Failure, Group, Result, Settings};

/// How long a rank that leaves waits for its last messages to be heard.
const FAREWELL: Duration = Duration::from_secs(2);

/// What a rank adds to its peer info.
#[derive(Serialize, Deserialize)]
struct Extra {
    control: SocketAddr,
    /// The settings that decide routes, in words.
    settings: String,
    /// How many collectives the process has launched, in earlier worlds.
    launched: u64,
    /// Whether it left one of them without knowing that the others had launched as many.
    in_doubt: bool,
}

/// A device's queue outlives a world, so a launch that found no partners would pair with the next world's.
static LEFT_IN_DOUBT: AtomicBool = AtomicBool::new(false);
/// How many modules with collectives this process has launched, in all its worlds.
pub(crate) static LAUNCHED: AtomicU64 = AtomicU64::new(0);

/// Fails if a device still holds a launch of an earlier world that another never made.
fn check_in_step(extras: &[Extra]) -> Result<()> {
    let most = extras.iter().map(|extra| extra.launched).max();
    let ahead: Vec<WorldRank> = (0..)
        .zip(extras)
        .filter(|(_, extra)| Some(extra.launched) == most)
        .map(|(rank, _)| WorldRank(rank))
        .collect();
    if ahead.len() == extras.len() || !extras.iter().any(|extra| extra.in_doubt) {
        return Ok(());
    }
    Err(Error::Backend(format!(
        "the devices are out of step: in the last process group, {} launched a collective that the others \
         did not. It cannot be taken back, so restart the job",
        name_ranks(ahead)
    )))
}

pub(crate) struct WorldCore {
    pub rank: WorldRank,
    pub size: u32,
    pub settings: Settings,
    pub endpoint: Endpoint,
    pub recorder: Recorder,
    pub device: DeviceState,
    /// The call that the user's thread has been waiting in for a while.
    pub blocked: Mutex<Option<Blocked>>,
    /// The other end of each message that a thread has been waiting for a while, unless any rank will do.
    pub awaited: Mutex<Vec<Option<WorldRank>>>,
    pub health: Mutex<Health>,
    pub writer: Writer,
    /// `TPU_DIST_STUCK_EXIT`.
    pub stuck_exit: Option<Duration>,
    pub transfers: Transfers,
    pub owner: Owner,
    pub closed: AtomicBool,
    /// Spares every call a look at `health` while no rank has vanished.
    any_vanished: AtomicBool,
    control: OnceLock<control::ControlPlane>,
    /// For `tpu-dist status`.
    credentials: Mutex<Option<std::fs::File>>,
    communicators: Mutex<HashMap<u128, Weak<Communicator>>>,
}

/// Lets the control plane's thread answer for this rank, even while the rank is busy. It may be called before
/// the world has the control plane's handle.
struct Observer(Weak<WorldCore>);

impl control::Observer for Observer {
    fn answer(&self, question: &[u8]) -> Vec<u8> {
        self.0.upgrade().and_then(|world| explain::answer(&world, question)).unwrap_or_default()
    }

    fn notice(&self, _: WorldRank, payload: &[u8]) {
        if let (Some(world), Ok((scope, failure))) = (self.0.upgrade(), postcard::from_bytes(payload)) {
            world.apply(&scope, &failure);
        }
    }

    fn gone(&self, rank: WorldRank, clean: bool) {
        tracing::info!(%rank, clean, "a rank has gone");
        let Some(world) = self.0.upgrade() else { return };
        let is_first_fault = world.health.lock().handle_departure(Departure { rank, clean }, Instant::now());
        world.any_vanished.fetch_or(!clean, Ordering::Release);
        // A launcher is about to stop this rank too, perhaps before its next call fails.
        if is_first_fault && world.settings.flight_dir.is_some() {
            Writer::request(&world, format!("rank {rank} exited or was killed"));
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

impl WorldCore {
    pub fn control(&self) -> &control::ControlPlane {
        self.control.get().expect("a world is handed out only once its control plane runs")
    }

    /// How many launch numbers this rank has taken.
    pub fn launches(&self) -> u64 {
        self.control.get().map_or(0, control::ControlPlane::launches)
    }

    /// As [`control::ControlPlane::loss`].
    pub fn loss(&self, rank: WorldRank) -> Option<control::Loss> {
        self.control.get()?.loss(rank)
    }

    pub fn communicators(&self) -> Vec<Arc<Communicator>> {
        self.communicators.lock().values().filter_map(Weak::upgrade).collect()
    }

    pub fn ranks(&self) -> Vec<WorldRank> {
        (0..self.size).map(WorldRank).collect()
    }

    pub fn find_group(&self, key: u128) -> Option<Arc<Communicator>> {
        self.communicators.lock().get(&key)?.upgrade()
    }

    /// As [`Health::departure`].
    pub fn departure(&self, test: impl Fn(Departure) -> bool) -> Option<Departure> {
        self.health.lock().departure(test)
    }

    /// The first of the ranks that pass `test` to have gone without a goodbye.
    pub fn vanished(&self, test: impl Fn(WorldRank) -> bool) -> Option<Departure> {
        if self.any_vanished.load(Ordering::Acquire) {
            self.departure(|gone| !gone.clean && test(gone.rank))
        } else {
            None
        }
    }

    /// Acts on a failure, and says whether it was news.
    pub fn apply(self: &Arc<Self>, scope: &Scope, failure: &Failure) -> bool {
        self.health.lock().handle_failure(scope, failure, Instant::now());
        let mut is_news = scope.members.is_none() && self.device.fail(failure);
        for &key in &scope.groups {
            is_news |= self.find_group(key).is_some_and(|group| group.refuse(failure.clone()));
        }
        if is_news && self.health.lock().handle_own_failure(failure) {
            tracing::error!("{failure}");
            Writer::request(self, failure.to_string());
        }
        is_news
    }

    /// Acts on a failure that this rank found, and tells the others.
    pub fn publish(self: &Arc<Self>, scope: Scope, failure: Failure) {
        if self.apply(&scope, &failure) {
            self.send(&scope, &failure);
            explain::await_delivery(self);
            self.writer.wait();
        }
    }

    /// Tells the others of a failure that this rank has dealt with.
    pub fn announce(&self, scope: Scope, failure: Failure) {
        self.health.lock().handle_failure(&scope, &failure, Instant::now());
        self.send(&scope, &failure);
    }

    fn send(&self, scope: &Scope, failure: &Failure) {
        let Ok(payload) = postcard::to_stdvec(&(scope, failure)) else { return };
        // Many ranks may find the same failure, and a group or the device route fails only once.
        let known =
            || scope.groups.iter().find_map(|&key| Some(self.find_group(key)?.identity.members.clone()));
        if scope.members.is_none() {
            self.control().announce_once(digest("the device route"), &self.ranks(), payload.clone());
        }
        if let Some(members) = scope.members.clone().or_else(known) {
            self.control().announce_once(digest(&scope.groups), &members, payload);
        }
    }

    /// Lets their queued calls run, unless they stall, and then has them refuse calls.
    pub fn close_communicators(&self, closing: &[Arc<Communicator>]) {
        closing.iter().for_each(|each| each.queue.close());
        closing.iter().for_each(|each| each.queue.join());
        for each in closing {
            each.refuse(Error::Backend(format!("{} was destroyed", each.identity)));
            self.communicators.lock().remove(&each.identity.key);
        }
    }

    pub fn save(&self, folder: Option<&Path>, failure: Option<String>) -> Result<PathBuf> {
        let job = || u64::from_le_bytes(self.endpoint.secret("tpu-dist flight folder").as_chunks().0[0]);
        let folder = folder.or(self.settings.flight_dir.as_deref());
        let folder = folder.map_or_else(
            || std::env::temp_dir().join(format!("tpu-dist-flight-{:016x}", job())),
            Path::to_owned,
        );
        let at_fault = self.health.lock().first_failure().map(|first| first.ranks.clone());
        let saved = self.recorder.save(&folder, self.rank, self.size, failure, at_fault.unwrap_or_default());
        saved.map_err(|error| {
            Error::Backend(format!("cannot write a flight record in {}: {error}", folder.display()))
        })
    }

    fn close(self: &Arc<Self>) {
        if !self.owner.is_current() {
            return;
        }
        // The others would wait in vain for a launch that has failed here.
        monitor::poll(self);
        if self.closed.swap(true, Ordering::Relaxed) {
            return;
        }
        self.credentials.lock().take();
        self.close_communicators(&self.communicators());
        // A transfer that has begun cannot be taken back, and its sender needs this rank's mailbox to go on.
        let (start, may_come) =
            (Instant::now(), |&rank: &WorldRank| self.departure(|gone| gone.rank == rank).is_none());
        while start.elapsed() < FAREWELL && self.endpoint.parcel_senders().iter().any(may_come) {
            super::wait::pause(start);
        }
        self.endpoint.linger();
        if let Some(control) = self.control.get() {
            // So that a mismatch in the last launches is still reported.
            let _ = control.wait_confirmed(control.launches(), FAREWELL / 2);
            let broke = matches!(self.check_device(), Err(Error::Backend(_)));
            if control.launches() > if broke { 0 } else { control.confirmed() } {
                LEFT_IN_DOUBT.store(true, Ordering::Relaxed);
            }
            control.close(FAREWELL);
        }
        self.endpoint.close();
        self.writer.wait();
    }
}

/// This process's place in a job. Dropping it leaves the job, and its groups then refuse calls.
pub struct World(pub(crate) Arc<WorldCore>);

impl World {
    /// Whether the job could use a core's transfers between devices.
    #[doc(hidden)]
    pub fn uses_transfers(&self) -> bool {
        self.0.size > 1 && self.0.transfers != Transfers::Host
    }

    /// A name that is the same on every rank, and different in each attempt of the job: for keys in its store.
    #[doc(hidden)]
    pub fn attempt(&self) -> String {
        blake3::Hash::from(self.0.endpoint.secret("tpu-dist attempt name")).to_hex()[..32].to_owned()
    }

    /// Waits until every rank has joined. `join.extra` is overwritten.
    pub fn join(store: &mut dyn Store, join: Join, settings: Settings) -> Result<Self> {
        Self::try_join(store, join, settings).map_err(|failure| failure.error)
    }

    /// [`Self::join`], with the ranks that are missing as a field of the error.
    pub fn try_join(
        store: &mut dyn Store,
        mut join: Join,
        settings: Settings,
    ) -> std::result::Result<Self, Failure> {
        let (stuck_exit, transfers) = (crate::settings::stuck_exit()?, Transfers::from_environment()?);
        let failed = |error: &dyn std::fmt::Display| Error::Backend(format!("cannot join the job: {error}"));
        let (rank, size, start) = (join.rank, join.size, Instant::now());
        let listener = control::Listener::bind(join.address)
            .map_err(|error| failed(&format!("{}: {error}", join.address)))?;
        let choices = format!(
            "TPU_DIST_HANDSHAKE={:?} TPU_DIST_SUBGROUPS={:?} TPU_DIST_TRANSFERS={transfers:?}",
            settings.handshake, settings.subgroups
        );
        let own = Extra {
            control: listener.addr(),
            settings: choices.clone(),
            launched: LAUNCHED.load(Ordering::Relaxed),
            in_doubt: LEFT_IN_DOUBT.load(Ordering::Relaxed),
        };
        join.extra = postcard::to_stdvec(&own).map_err(|error| failed(&error))?;

        let (mut stopped, mut is_stopped) = (Failure::from(Error::Interrupted), false);
        let mut watch = |stall: &Stall| {
            if start.elapsed() > settings.timeout {
                let missing = if stall.missing.is_empty() { &[WorldRank(0)] } else { stall.missing };
                stopped = Failure::new(
                    Error::Timeout(format!(
                        "{} did not join the job within {:?}",
                        name_ranks(missing.iter().copied()),
                        settings.timeout
                    )),
                    missing.iter().copied(),
                );
            }
            is_stopped = stopped.error != Error::Interrupted || settings.frontend.interrupted();
            !is_stopped
        };
        let endpoint = Endpoint::join(store, join, &mut watch).map_err(|error| match error {
            tpu_dist_fabric::Error::Usage(doubt) if matches!(stopped.error, Error::Timeout(_)) => {
                Failure::new(Error::Timeout(format!("{stopped}; {doubt}")), stopped.ranks)
            }
            _ if is_stopped => stopped,
            other => failed(&other).into(),
        })?;
        let read = |rank: WorldRank| match postcard::from_bytes::<Extra>(endpoint.extra(rank))
            .map_err(|error| failed(&error))?
        {
            extra if extra.settings == choices => Ok(extra),
            extra => Err(Error::Invalid(format!(
                "rank {rank} has {}, but this rank has {choices}",
                extra.settings
            ))),
        };
        let extras = (0..size).map(WorldRank).map(read).collect::<Result<Vec<_>>>()?;
        check_in_step(&extras)?;
        let peer = |(rank, extra): (u32, &Extra)| control::Peer {
            addr: extra.control,
            host: endpoint.host(WorldRank(rank)),
        };
        let config = control::Config {
            rank,
            peers: (0..).zip(&extras).map(peer).collect(),
            secret: endpoint.secret("tpu-dist control plane"),
            heartbeat_timeout: settings.heartbeat_timeout,
            // Every rank has just been seen, so this need not be as long as the group's timeout.
            connect_timeout: Duration::from_secs(60),
        };
        // tpurun takes the folder as a sign that failing ranks will have something to say.
        settings.flight_dir.as_deref().map(recorder::make_folder);

        let world = Self(Arc::new(WorldCore {
            rank,
            size,
            settings,
            endpoint,
            recorder: Recorder::default(),
            device: DeviceState::default(),
            blocked: Mutex::default(),
            awaited: Mutex::default(),
            health: Mutex::default(),
            writer: Writer::default(),
            stuck_exit,
            transfers,
            any_vanished: AtomicBool::new(false),
            owner: Owner::current(),
            closed: AtomicBool::new(false),
            control: OnceLock::new(),
            credentials: Mutex::new(credentials::share(&config)),
            communicators: Mutex::default(),
        }));
        let control =
            control::ControlPlane::start(listener, config, Arc::new(Observer(Arc::downgrade(&world.0))));
        let _ = world.0.control.set(control.map_err(|error| failed(&error))?);
        tracing::info!(%rank, size, "joined the job in {:?}", start.elapsed());
        Ok(world)
    }

    /// Joins the job that `tpurun` or `torchrun` started this process in.
    pub fn from_environment() -> Result<Self> {
        fn read<T: std::str::FromStr>(name: &str) -> Result<T> {
            let value = std::env::var(name).ok().and_then(|value| value.parse().ok());
            value.ok_or_else(|| {
                Error::Invalid(format!("{name} is missing or malformed; start the program with tpurun"))
            })
        }
        let settings = Settings::from_environment()?;
        let join = Join::new(WorldRank(read("RANK")?), read("WORLD_SIZE")?).with_environment(None);
        let store = tpu_dist_store::Client::connect(
            &read::<String>("MASTER_ADDR")?,
            read("MASTER_PORT")?,
            settings.timeout,
        );
        let mut store =
            store.map_err(|error| Error::Backend(format!("cannot reach the job's store: {error}")))?;
        Self::join(&mut store, join.map_err(|error| Error::Invalid(error.to_string()))?, settings)
    }

    /// This process's rank.
    pub fn rank(&self) -> WorldRank {
        self.0.rank
    }

    /// Every rank of the job, in order.
    pub fn ranks(&self) -> Vec<WorldRank> {
        self.0.ranks()
    }

    /// Makes this rank's end of a group, without waiting. Every member gives the same `name` and `members`;
    /// `label` is what messages call the group.
    pub fn group(&self, name: &str, label: &str, members: &[WorldRank]) -> Result<Group> {
        let group = Group::new(&self.0, name, label, members)?;
        for each in group.communicators() {
            self.0.communicators.lock().insert(each.identity.key, Arc::downgrade(each));
            let failure = self.0.health.lock().failure_of(each.identity.key).cloned();
            if let Some(failure) = failure {
                each.refuse(failure);
            }
        }
        Ok(group)
    }

    /// Writes this rank's flight record in `folder`, or else in the usual place, and gives its path.
    /// `failure` says what went wrong outside the process group, if anything did.
    pub fn save_flight_record(&self, folder: Option<&Path>, failure: Option<String>) -> Result<PathBuf> {
        let first = self.0.health.lock().first_failure().map(Failure::to_string);
        self.0.save(folder, first.or(failure))
    }

    /// Whether this rank launched a collective that then turned out not to match the others'.
    pub fn has_undefined_results(&self) -> bool {
        let mismatched = matches!(self.0.check_device(), Err(Error::Mismatch(_)));
        mismatched && !self.0.device_is_retired()
    }

    /// Leaves the job. Calls that are under way get a moment to finish.
    pub fn close(&self) {
        self.0.close();
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.close();
    }
}
