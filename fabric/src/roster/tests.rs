//! Start-up with ranks as threads, on made-up hosts, through real sockets and a store that counts.

mod budget;
mod counted;
mod faults;
mod strangers;

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use self::counted::{Cost, CountingStore, Table};
use super::keys::{Attempt, Entry};
use super::*;
use crate::Stall;

/// Only a failing test waits this long.
const DEADLINE: Duration = Duration::from_secs(120);

fn patient(stall: &Stall) -> bool {
    stall.waited < DEADLINE
}

/// A peer info as large and as varied as a real rank's, on hosts of `per_host` ranks.
fn info(rank: u32, size: u32, per_host: u32) -> PeerInfo {
    let host = blake3::hash(&(rank / per_host).to_le_bytes()).to_hex();
    let random: [u8; 20] = crate::random().unwrap();
    let mut process = Process::current().unwrap();
    process.machine = format!("{}/4026531840/4026531836/1000", &host[..36]);
    process.pid = 40_000 + rank;
    PeerInfo {
        name: u128::from_le_bytes(random[..16].try_into().unwrap()),
        process,
        slice: 0,
        tcp: (Ipv4Addr::LOCALHOST, u16::from_le_bytes([random[16], random[17]])).into(),
        extra: [&host.as_bytes()[..5], &random[18..], b"TPU_DIST_HANDSHAKE=Compile TPU_DIST_SUBGROUPS=Auto"]
            .concat(),
        size,
        encryption: Encryption::default(),
    }
}

fn join(
    store: &mut dyn Store,
    rank: u32,
    info: &PeerInfo,
    peer_timeout: Duration,
    watch: Watch,
) -> Result<Roster, Error> {
    let (mut keys, mut wait) = (Keys { store, prefix: "tpu_dist" }, Wait::new(watch, peer_timeout));
    exchange(&mut keys, WorldRank(rank), info, None, &mut wait).map(|(roster, _)| roster)
}

/// What `rank` would write, for a test that plays its part.
fn entry(rank: u32, info: &PeerInfo, attempt: &Attempt, relay_port: Option<u16>) -> Entry {
    Member::new(WorldRank(rank), info, &Identity::new(None).unwrap(), attempt).entry(relay_port).unwrap()
}

/// Runs `body` for each of `ranks` at once.
fn on_threads<T: Send>(ranks: impl IntoIterator<Item = u32>, body: impl Fn(u32) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let (body, builder) = (&body, || std::thread::Builder::new().stack_size(256 << 10));
        let spawn = |rank| builder().spawn_scoped(scope, move || body(rank)).unwrap();
        let threads: Vec<_> = ranks.into_iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
