//! How the ranks of a job find each other through a key-value store.
//!
//! A store may outlive an attempt and still hold its keys. So rank 0 publishes a fresh epoch and accepts only
//! cards that quote it, and every other rank accepts only a roster that holds its own fresh card.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use crate::process::Process;
use crate::{Error, Stall, TICK, Watch, random};

/// Changes whenever ranks of two builds could not work together.
const PROTOCOL: u32 = 1;
/// The largest value that is read from the store: a roster of some 200,000 ranks.
const MAX_VALUE_BYTES: usize = 64 << 20;

/// A key-value store that every rank can reach.
pub trait Store {
    /// Writes a value.
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()>;
    /// Reads a value, without waiting for it to appear.
    fn try_get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>>;
}

impl Store for tpu_dist_store::Client {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        Self::set(self, key, value)
    }

    fn try_get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Self::try_get(self, key)
    }
}

/// A store for ranks that are threads of one process. Clones share it.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<HashMap<String, Vec<u8>>>>);

impl Store for MemoryStore {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.lock().insert(key.to_owned(), value.to_owned());
        Ok(())
    }

    fn try_get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().get(key).cloned())
    }
}

/// Who is joining which job.
#[derive(Clone)]
pub struct Join {
    /// This process's rank.
    pub rank: WorldRank,
    /// The number of ranks.
    pub size: u32,
    /// Keeps this endpoint's keys apart from others in the same store.
    pub prefix: String,
    /// Where this rank listens, and where other hosts reach it.
    pub address: IpAddr,
    /// This rank's slice. Ranks of different slices never share memory.
    pub slice: u32,
    /// The job's secret. Without one, rank 0 makes one, which is then as private as the store.
    pub secret: Option<Vec<u8>>,
    /// Anything else that the other ranks should know of this one.
    pub extra: Vec<u8>,
}

impl Join {
    /// A rank of a job on this machine alone.
    pub fn new(rank: WorldRank, size: u32) -> Self {
        let address = Ipv4Addr::LOCALHOST.into();
        Self { rank, size, prefix: "tpu_dist".into(), address, slice: 0, secret: None, extra: Vec::new() }
    }

    /// Takes the address, slice and secret from the launcher's variables. `store_host` is where the store is,
    /// if not at `MASTER_ADDR`. A job on one host listens on loopback only.
    pub fn with_environment(mut self, store_host: Option<&str>) -> Result<Self, Error> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        self.secret = variable("TPU_DIST_JOB_SECRET").map(String::into_bytes);
        self.slice = variable("MEGASCALE_SLICE_ID").and_then(|slice| slice.parse().ok()).unwrap_or(0);
        let one_host =
            variable("LOCAL_WORLD_SIZE").is_some_and(|local| Some(local) == variable("WORLD_SIZE"));
        if let Some(address) = variable("TPU_DIST_ADDR") {
            self.address = address.parse().map_err(Error::system(&format!("TPU_DIST_ADDR={address}")))?;
        } else if let Some(host) =
            store_host.map(str::to_owned).or(variable("MASTER_ADDR")).filter(|_| !one_host)
        {
            let hint = format!("cannot find this host's address toward {host}; set TPU_DIST_ADDR");
            self.address = address_toward(&host).map_err(Error::system(&hint))?;
        }
        Ok(self)
    }
}

/// The local address of the route to `host`. Connecting a UDP socket sends nothing.
fn address_toward(host: &str) -> io::Result<IpAddr> {
    let route = |target: SocketAddr| {
        let socket = UdpSocket::bind(if target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket.connect(target)?;
        Ok(socket.local_addr()?.ip())
    };
    let mut targets: Vec<SocketAddr> = (host.trim_matches(['[', ']']), 9).to_socket_addrs()?.collect();
    targets.sort_by_key(SocketAddr::is_ipv6);
    targets.into_iter().map(route).reduce(Result::or).unwrap_or(Err(io::ErrorKind::NotFound.into()))
}

/// What a rank publishes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Card {
    /// Random, and the name of the rank's abstract Unix socket.
    pub name: u128,
    pub process: Process,
    pub slice: u32,
    pub tcp: SocketAddr,
    pub extra: Vec<u8>,
    pub size: u32,
    pub has_secret: bool,
}

#[derive(Serialize, Deserialize)]
struct Roster {
    /// Salts the job's secret, or stands in for it.
    epoch: [u8; 32],
    cards: Vec<Card>,
}

struct Keys<'a> {
    store: &'a mut dyn Store,
    prefix: &'a str,
}

impl Keys<'_> {
    fn set(&mut self, key: &str, value: &impl Serialize) -> Result<(), Error> {
        let bytes = postcard::to_stdvec(&(PROTOCOL, value)).map_err(Error::system("cannot encode a card"))?;
        self.store
            .set(&format!("{}/{key}", self.prefix), &bytes)
            .map_err(Error::system("cannot write to the store"))
    }

    fn get<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, Error> {
        let key = format!("{}/{key}", self.prefix);
        let Some(bytes) = self.store.try_get(&key).map_err(Error::system("cannot read the store"))? else {
            return Ok(None);
        };
        match postcard::from_bytes(&bytes[..bytes.len().min(MAX_VALUE_BYTES)]) {
            Ok((PROTOCOL, value)) => Ok(Some(value)),
            _ => Err(Error::System(format!(
                "cannot read {key} in the store; do all ranks run the same version of tpu-dist?"
            ))),
        }
    }

    fn card(&mut self, rank: usize, epoch: Option<[u8; 32]>) -> Result<Option<Card>, Error> {
        let found = self.get::<([u8; 32], Card)>(&format!("card/{rank}"))?;
        Ok(found.filter(|(quoted, _)| Some(*quoted) == epoch).map(|(_, card)| card))
    }
}

/// Waits for every rank, and gives their cards and the key of this attempt.
pub(crate) fn meet(
    store: &mut dyn Store,
    join: &Join,
    own: &Card,
    watch: Watch,
) -> Result<(Vec<Card>, [u8; 32]), Error> {
    let mut keys = Keys { store, prefix: &join.prefix };
    let leads = join.rank.0 == 0;
    let mut cards: Vec<Option<Card>> = vec![None; join.size as usize];
    let mut epoch = None;
    if leads {
        keys.set("epoch", &random::<32>()?)?;
    }
    let start = Instant::now();
    let roster = loop {
        let published = keys.get("epoch")?;
        if let Some(fresh) = published.filter(|_| published != epoch) {
            epoch = published;
            keys.set(&format!("card/{}", join.rank), &(fresh, own))?;
        }
        // Rank 0 reads every card. The others do so only to name who is missing once the wait grows long.
        let stalled = start.elapsed() > TICK;
        let unread = cards.iter_mut().enumerate().filter(|(_, card)| card.is_none() && (leads || stalled));
        for (rank, card) in unread.take(if leads { usize::MAX } else { 16 }) {
            *card = keys.card(rank, epoch)?;
        }
        if let (true, Some(epoch), Some(cards)) = (leads, epoch, cards.iter().cloned().collect()) {
            let roster = Roster { epoch, cards };
            keys.set("roster", &roster)?;
            break roster;
        }
        match keys.get::<Roster>("roster")? {
            Some(roster) if roster.cards.contains(own) => break roster,
            _ => {}
        }
        let absent = |&rank: &u32| {
            cards[rank as usize].is_none() && rank != join.rank.0 && (epoch.is_some() || rank == 0)
        };
        let missing: Vec<WorldRank> = (0..join.size).filter(absent).map(WorldRank).collect();
        if stalled && !watch(&Stall { missing: &missing, waited: start.elapsed() }) {
            return Err(Error::Stopped);
        }
        std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_micros(200), 2 * TICK));
    };
    for (rank, card) in roster.cards.iter().enumerate() {
        let fault = if card.size != own.size {
            format!("expects {} ranks, and this one {}", card.size, own.size)
        } else if card.has_secret != own.has_secret {
            "and this one differ in whether TPU_DIST_JOB_SECRET is set".to_owned()
        } else if card.process.network != own.process.network
            && (card.tcp.ip().is_loopback() || own.tcp.ip().is_loopback())
        {
            "is on another host, but one of the two has only a loopback address; set TPU_DIST_ADDR on each host".to_owned()
        } else {
            continue;
        };
        return Err(Error::System(format!("rank {rank} {fault}")));
    }
    let key = blake3::keyed_hash(&roster.epoch, join.secret.as_deref().unwrap_or_default());
    Ok((roster.cards, key.into()))
}
