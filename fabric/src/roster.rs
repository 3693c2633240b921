//! How the ranks of a job find each other through a key-value store.
//!
//! Each rank writes its peer info, and rank 0 makes the *roster* of them all (`gather`). On each host one rank, the
//! *leader*, waits for it in the store and hands it to the others, its *leaves* (`host`). Only a few leaders read
//! the roster from the store, and the rest get it down a tree (`relay`). So the store's work grows with the number
//! of ranks, and not with its square.
//!
//! A store may outlive an attempt and still hold its keys. So rank 0 publishes a fresh epoch, which names all
//! other keys (`keys`), and a rank that finds its peer info already there waits for the next epoch (`early`).
//!
//! Anyone may be listening to the store, or writing to it. So entries and the roster are signed (`signing`).

mod early;
mod election;
mod gather;
mod host;
mod keys;
mod relay;
mod signing;
mod store;
mod stream;
#[cfg(test)]
mod tests;
mod wait;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tpu_dist_collectives::{WorldRank, name_ranks};
use tpu_dist_settings::{Env, vars};

use self::host::Member;
use self::keys::{Keys, Roster};
use self::signing::{Identity, JobKey};
pub use self::store::{MemoryStore, Store};
use self::wait::Wait;
use crate::process::Process;
use crate::{Encryption, Error, Watch};

/// How long a rank waits for a silent leader, leaf or parent. The store can stand in for any of them.
const PEER_TIMEOUT: Duration = Duration::from_secs(10);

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
    /// The job's secret. Without one, whoever can write to the store can take a rank's place.
    pub secret: Option<Vec<u8>>,
    /// Which of this rank's connections are encrypted.
    pub encryption: Encryption,
    /// Anything else that the other ranks should know of this one.
    pub extra: Vec<u8>,
}

impl Join {
    /// A rank of a job on this machine alone.
    pub fn new(rank: WorldRank, size: u32) -> Self {
        let address = Ipv4Addr::LOCALHOST.into();
        Self {
            rank,
            size,
            prefix: "tpu_dist".into(),
            address,
            slice: 0,
            secret: None,
            encryption: Encryption::default(),
            extra: Vec::new(),
        }
    }

    /// Takes the address, slice, secret and encryption from the launcher's variables. `store_host` is where the store is,
    /// if not at `MASTER_ADDR`. A job on one host listens on loopback only.
    pub fn with_environment(self, store_host: Option<&str>) -> Result<Self, Error> {
        let env = Env::of_process();
        let local = env.get(vars::LOCAL_WORLD_SIZE)?;
        let one_host = local.is_some() && local == env.get(vars::WORLD_SIZE)?;
        self.placed(&env, store_host.or(env.text(vars::MASTER_ADDR)).filter(|_| !one_host))
    }

    /// The same for ranks of several jobs, whose secret the caller sets. No two jobs share a slice.
    pub fn beyond_the_job(self, toward: Option<&str>) -> Result<Self, Error> {
        let env = Env::of_process();
        let own = self.placed(&env, toward.or(env.text(vars::MASTER_ADDR)))?;
        let slice = format!("{:?} {}", env.text(vars::TPU_DIST_ATTEMPT_ID), own.slice);
        let [a, b, c, d, ..] = *blake3::hash(slice.as_bytes()).as_bytes();
        Ok(Self { slice: u32::from_le_bytes([a, b, c, d]), secret: None, ..own })
    }

    fn placed(mut self, env: &Env, toward: Option<&str>) -> Result<Self, Error> {
        self.secret = env.get(vars::TPU_DIST_JOB_SECRET)?.map(String::into_bytes);
        self.encryption =
            if env.value(vars::TPU_DIST_ENCRYPT)? { Encryption::BetweenMachines } else { Encryption::Off };
        self.slice = env.get(vars::MEGASCALE_SLICE_ID)?.unwrap_or(0);
        if let Some(address) = env.get(vars::TPU_DIST_ADDR)? {
            self.address = address;
        } else if let Some(host) = toward {
            let hint = format!("cannot find this host's address toward {host}; set TPU_DIST_ADDR");
            self.address = address_toward(host).map_err(Error::system(&hint))?;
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
pub(crate) struct PeerInfo {
    /// Random, and the name of the rank's abstract Unix socket.
    pub name: u128,
    pub process: Process,
    pub slice: u32,
    pub tcp: SocketAddr,
    pub extra: Vec<u8>,
    pub size: u32,
    pub encryption: Encryption,
}

/// Whether two ranks are on different hosts, and one of them listens on loopback only.
fn cannot_reach(one: &PeerInfo, other: &PeerInfo) -> bool {
    one.process.network != other.process.network
        && (one.tcp.ip().is_loopback() || other.tcp.ip().is_loopback())
}

/// Waits for every rank, and gives the roster and the key of the attempt in which they met.
fn exchange(
    keys: &mut Keys,
    rank: WorldRank,
    own: &PeerInfo,
    secret: Option<&[u8]>,
    wait: &mut Wait,
) -> Result<(Roster, JobKey), Error> {
    let identity = &Identity::new(secret)?;
    if rank.0 == 0 {
        return gather::gather(keys, own, identity, wait);
    }
    loop {
        let attempt = early::await_attempt(keys, rank, own, wait)?;
        if let Some(met) = Member::new(rank, own, identity, &attempt).take_part(keys, wait)? {
            return Ok(met);
        }
        wait.check()?;
    }
}

/// Waits for every rank, and gives their peer infos and the key of this attempt.
pub(crate) fn meet(
    store: &mut dyn Store,
    join: &Join,
    own: &PeerInfo,
    watch: Watch,
) -> Result<(Vec<PeerInfo>, [u8; 32]), Error> {
    let (mut keys, mut wait) = (Keys { store, prefix: &join.prefix }, Wait::new(watch, PEER_TIMEOUT));
    let (roster, key) = exchange(&mut keys, join.rank, own, join.secret.as_deref(), &mut wait)?;
    let refused = roster.head()?.refused;
    if !refused.is_empty() {
        return Err(Error::System(format!(
            "rank 0 has refused the store's entry for {}: it is forged or altered, or comes from a process that \
             does not have the same TPU_DIST_JOB_SECRET",
            name_ranks(refused)
        )));
    }
    let infos = roster.infos()?;
    for (rank, info) in infos.iter().enumerate() {
        let fault = if info.size != own.size {
            format!("expects {} ranks, and this one {}", info.size, own.size)
        } else if cannot_reach(info, own) {
            "is on another host, but one of the two has only a loopback address; set TPU_DIST_ADDR on each host".to_owned()
        } else {
            continue;
        };
        return Err(Error::System(format!("rank {rank} {fault}")));
    }
    if infos.len() != own.size as usize || infos[join.rank.index()] != *own {
        return Err(Error::System(format!("another process has joined as rank {}", join.rank)));
    }
    Ok((infos, key.expand()))
}
