//! This process's membership of a job: its endpoint, its control plane, and what it knows of the others.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tpu_dist_collectives::{WorldRank, name_ranks};
use tpu_dist_compile_handshake as control;
use tpu_dist_fabric::{Endpoint, Join, Owner, Stall, Store};

use crate::device::DeviceState;
use crate::diagnose::{self, Blocked};
use crate::flight::{self, Recorder};
use crate::group::GroupCore;
use crate::stats::Counter;
use crate::{Error, Group, Result, Settings};

/// How long a rank that leaves waits for its last messages to be heard.
const FAREWELL: Duration = Duration::from_secs(2);

/// What one rank tells all the others.
#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The group with this key has failed.
    Group(u128, Error),
    /// The device route has failed, in a call on these groups.
    Device(Vec<u128>, Error),
}

/// What a rank adds to its card.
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
    /// The ranks that have gone, and whether each said goodbye.
    pub gone: Mutex<BTreeMap<WorldRank, bool>>,
    pub owner: Owner,
    pub closed: AtomicBool,
    control: OnceLock<control::Handshake>,
    groups: Mutex<HashMap<u128, Weak<GroupCore>>>,
    /// Why groups failed, including those that this rank has yet to make.
    failures: Mutex<HashMap<u128, Error>>,
    first_failure: OnceLock<Error>,
}

/// Lets the control plane's thread answer for this rank, even while the rank is busy.
struct Observer(Weak<WorldCore>);

impl control::Observer for Observer {
    fn answer(&self, question: &[u8]) -> Vec<u8> {
        self.0.upgrade().and_then(|world| diagnose::answer(&world, question)).unwrap_or_default()
    }

    fn notice(&self, _: WorldRank, payload: &[u8]) {
        if let (Some(world), Ok(notice)) = (self.0.upgrade(), postcard::from_bytes(payload)) {
            world.apply(&notice);
        }
    }

    fn gone(&self, rank: WorldRank, clean: bool) {
        tracing::info!(%rank, clean, "a rank has gone");
        let Some(world) = self.0.upgrade() else { return };
        world.gone.lock().insert(rank, clean);
        // A launcher is about to stop this rank too, perhaps before its next call fails.
        if !clean && world.settings.flight_dir.is_some() && world.first_failure.get().is_none() {
            let _ = world.save(None, Some(format!("rank {rank} exited or was killed")));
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
    pub fn control(&self) -> &control::Handshake {
        self.control.get().expect("a world is handed out only once its control plane runs")
    }

    pub fn ranks(&self) -> Vec<WorldRank> {
        (0..self.size).map(WorldRank).collect()
    }

    pub fn find_group(&self, key: u128) -> Option<Arc<GroupCore>> {
        self.groups.lock().get(&key)?.upgrade()
    }

    pub fn failure_of(&self, group: u128) -> Option<Error> {
        self.failures.lock().get(&group).cloned()
    }

    pub fn live_groups(&self) -> Vec<Arc<GroupCore>> {
        self.groups.lock().values().filter_map(Weak::upgrade).collect()
    }

    /// Acts on a notice, and says whether it was news.
    pub fn apply(&self, notice: &Notice) -> bool {
        let (keys, error, mut news) = match notice {
            Notice::Group(key, error) => (std::slice::from_ref(key), error, false),
            Notice::Device(keys, error) => (&keys[..], error, self.device.failure.set(error.clone()).is_ok()),
        };
        for &key in keys {
            self.failures.lock().entry(key).or_insert_with(|| error.clone());
            news |= self.find_group(key).is_some_and(|group| group.refuse(error.clone()));
        }
        if news && self.first_failure.set(error.clone()).is_ok() {
            tracing::error!("{error}");
            match self.save(None, Some(error.to_string())) {
                Ok(path) => tracing::warn!("wrote the flight record {}", path.display()),
                Err(error) => tracing::warn!("{error}"),
            }
        }
        news
    }

    /// Acts on a failure that this rank found, and tells the others.
    pub fn publish(&self, notice: Notice) {
        if self.apply(&notice) {
            self.announce(&notice);
            diagnose::await_delivery(self);
        }
    }

    pub fn announce(&self, notice: &Notice) {
        if let Notice::Group(key, error) = notice {
            self.failures.lock().entry(*key).or_insert_with(|| error.clone());
        }
        postcard::to_stdvec(notice).into_iter().for_each(|payload| self.control().announce(payload));
    }

    fn save(&self, folder: Option<&Path>, failure: Option<String>) -> Result<PathBuf> {
        let job = || u64::from_le_bytes(self.endpoint.secret("tpu-dist flight folder").as_chunks().0[0]);
        let folder = folder.or(self.settings.flight_dir.as_deref());
        let folder = folder.map_or_else(
            || std::env::temp_dir().join(format!("tpu-dist-flight-{:016x}", job())),
            Path::to_owned,
        );
        let saved = self.recorder.save(&folder, self.rank, self.size, failure);
        saved.map_err(|error| {
            Error::Backend(format!("cannot write a flight record in {}: {error}", folder.display()))
        })
    }

    fn close(&self) {
        if !self.owner.is_current() || self.closed.swap(true, Ordering::Relaxed) {
            return;
        }
        let groups = self.live_groups();
        groups.iter().for_each(|group| group.lane.close());
        groups.iter().for_each(|group| group.close());
        if let Some(control) = self.control.get() {
            // So that a mismatch in the last launches is still reported.
            let _ = control.wait_confirmed(control.launches(), FAREWELL / 2);
            let broke = matches!(self.device.failure.get(), Some(Error::Backend(_)));
            if control.launches() > if broke { 0 } else { control.confirmed() } {
                LEFT_IN_DOUBT.store(true, Ordering::Relaxed);
            }
            control.close(FAREWELL);
        }
        self.endpoint.close();
    }
}

/// This process's place in a job. Dropping it leaves the job, and its groups then refuse calls.
pub struct World(pub(crate) Arc<WorldCore>);

impl World {
    /// Waits until every rank has joined. `join.extra` is overwritten.
    pub fn join(store: &mut dyn Store, mut join: Join, settings: Settings) -> Result<Self> {
        let failed = |error: &dyn std::fmt::Display| Error::Backend(format!("cannot join the job: {error}"));
        let (rank, size, start) = (join.rank, join.size, Instant::now());
        let listener = control::Listener::bind(join.address)
            .map_err(|error| failed(&format!("{}: {error}", join.address)))?;
        let choices = format!(
            "TPU_DIST_HANDSHAKE={:?} TPU_DIST_SUBGROUPS={:?}",
            settings.handshake, settings.subgroups
        );
        let own = Extra {
            control: listener.addr(),
            settings: choices.clone(),
            launched: Counter::DeviceCalls.get(),
            in_doubt: LEFT_IN_DOUBT.load(Ordering::Relaxed),
        };
        join.extra = postcard::to_stdvec(&own).map_err(|error| failed(&error))?;

        let mut stopped = Error::Interrupted;
        let mut watch = |stall: &Stall| {
            if start.elapsed() > settings.timeout {
                let missing = if stall.missing.is_empty() { &[WorldRank(0)] } else { stall.missing };
                stopped = Error::Timeout(format!(
                    "{} did not join the job within {:?}",
                    name_ranks(missing.iter().copied()),
                    settings.timeout
                ));
            }
            stopped == Error::Interrupted && !settings.frontend.interrupted()
        };
        let endpoint = Endpoint::join(store, join, &mut watch).map_err(|error| match error {
            tpu_dist_fabric::Error::Stopped => stopped,
            other => failed(&other),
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
        settings.flight_dir.as_deref().map(flight::make_folder);

        let world = Self(Arc::new(WorldCore {
            rank,
            size,
            settings,
            endpoint,
            recorder: Recorder::default(),
            device: DeviceState::default(),
            blocked: Mutex::default(),
            gone: Mutex::default(),
            owner: Owner::current(),
            closed: AtomicBool::new(false),
            control: OnceLock::new(),
            groups: Mutex::default(),
            failures: Mutex::default(),
            first_failure: OnceLock::new(),
        }));
        let control =
            control::Handshake::start(listener, config, Arc::new(Observer(Arc::downgrade(&world.0))));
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
        let key = group.0.identity.key;
        let mut groups = self.0.groups.lock();
        groups.retain(|_, group| group.strong_count() > 0);
        groups.insert(key, Arc::downgrade(&group.0));
        drop(groups);
        self.0.failure_of(key).map(|error| group.0.refuse(error));
        Ok(group)
    }

    /// Writes this rank's flight record in `folder`, or else in the usual place, and gives its path.
    /// `failure` says what went wrong outside the process group, if anything did.
    pub fn save_flight_record(&self, folder: Option<&Path>, failure: Option<String>) -> Result<PathBuf> {
        self.0.save(folder, self.0.first_failure.get().map(Error::to_string).or(failure))
    }

    /// Whether this rank launched a collective that then turned out not to match the others'.
    pub fn has_undefined_results(&self) -> bool {
        let mismatched = matches!(self.0.device.failure.get(), Some(Error::Mismatch(_)));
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
