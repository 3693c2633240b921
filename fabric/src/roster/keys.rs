//! The keys that start-up uses in the store, and what they hold.
//!
//! | Key under the prefix | Writer | Value |
//! |---|---|---|
//! | `epoch` | Rank 0 | The newest [`Attempt`] |
//! | `ID/info/RANK` | That rank | Its [`Entry`] |
//! | `ID/present` | Every rank, after its entry | Their numbers as little-endian `u32`s, if the store can append |
//! | `ID/news/N` | Rank 0 | [`News`], numbered from 0 |
//! | `ID/roster/N` | Rank 0 | A part of the [`SignedRoster`] |
//! | `ID/replaced` | The next attempt's rank 0 | Nothing |
//!
//! `ID` names an attempt, and its keys are written once, but for `present`, which nobody waits for. So every wait is
//! for a key to exist.
//!
//! Entries and the roster are signed, and their signatures cover the attempt. The other keys only tell a rank when to
//! look, and whom to name in a timeout.

use std::net::SocketAddr;
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use super::signing::{PairKey, Signature, SignedRoster};
use super::wait::Wait;
use super::{PeerInfo, Store};
use crate::Error;

/// Changes whenever ranks of two builds could not work together.
const PROTOCOL: u32 = 4;
/// The largest roster, packed or not: that of about a million ranks.
pub(super) const MAX_ROSTER_BYTES: usize = 256 << 20;
/// Half of the largest value that a TCPStore takes.
const PART_BYTES: usize = tpu_dist_store::MAX_VALUE_BYTES / 2;

/// One try of the job's ranks to meet.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Attempt {
    /// Rank 0's, which is new in each attempt.
    pub public_key: [u8; 32],
    /// The number of ranks, according to rank 0.
    pub size: u32,
}

impl Attempt {
    /// A name for `what` that is new in each attempt.
    pub fn name(&self, what: &str) -> String {
        blake3::keyed_hash(&self.public_key, what.as_bytes()).to_hex()[..24].to_owned()
    }
}

/// What a rank writes.
#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub info: PeerInfo,
    /// The port at which a leader takes the roster from its parent.
    pub relay_port: Option<u16>,
    pub public_key: [u8; 32],
    signature: Signature,
}

impl Entry {
    pub fn new(
        info: &PeerInfo,
        relay_port: Option<u16>,
        public_key: [u8; 32],
        key: &PairKey,
    ) -> Result<Self, Error> {
        let signature = key.sign(&(info, relay_port, public_key))?;
        Ok(Self { info: info.clone(), relay_port, public_key, signature })
    }

    pub fn is_signed_by(&self, key: &PairKey) -> bool {
        key.has_signed(&(&self.info, self.relay_port, self.public_key), &self.signature)
    }
}

/// What rank 0 tells the leaders.
#[derive(Serialize, Deserialize)]
pub(super) enum News {
    /// These ranks have come too, but some are still missing.
    Arrived(Vec<Range<u32>>),
    /// All have come.
    Ready(Summary),
    /// A new attempt has begun.
    Replaced,
}

/// What a leader must know to get the roster.
#[derive(Serialize, Deserialize)]
pub(super) struct Summary {
    pub bytes: usize,
    pub digest: [u8; 32],
    /// Leaders of a lower rank read the store. The others are sent the roster by their parents.
    pub first_relayed: u32,
}

impl Summary {
    pub fn describes(&self, roster: &SignedRoster) -> bool {
        blake3::hash(&roster.0) == self.digest
    }
}

/// A [`Head`], and then every rank's peer info, compressed.
pub(super) struct Roster(pub Vec<u8>);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Head {
    /// The leaders' ranks and addresses, in rank order.
    pub leaders: Vec<(u32, SocketAddr)>,
    /// The ranks whose entries were not genuine. If there are any, the job does not start.
    pub refused: Vec<WorldRank>,
}

fn unreadable(what: &str) -> Error {
    Error::System(format!(
        "cannot read {what}: it was altered, or not all ranks run the same version of tpu-dist"
    ))
}

impl Roster {
    pub fn new(head: &Head, infos: &[PeerInfo]) -> Result<Self, Error> {
        let failed = || Error::system("cannot encode the roster");
        let infos = postcard::to_stdvec(infos).map_err(failed())?;
        let mut bytes = postcard::to_stdvec(head).map_err(failed())?;
        bytes.extend(lz4_flex::block::compress_prepend_size(&infos));
        if infos.len().max(bytes.len()) > MAX_ROSTER_BYTES {
            return Err(Error::Usage(format!("the roster is over {MAX_ROSTER_BYTES} bytes")));
        }
        Ok(Self(bytes))
    }

    pub fn head(&self) -> Result<Head, Error> {
        postcard::from_bytes(&self.0).map_err(|_| unreadable("the roster"))
    }

    pub fn infos(&self) -> Result<Vec<PeerInfo>, Error> {
        let unpack = || {
            let (_, packed) = postcard::take_from_bytes::<Head>(&self.0).ok()?;
            let (size, block) = lz4_flex::block::uncompressed_size(packed).ok()?;
            let size = Some(size).filter(|&size| size <= MAX_ROSTER_BYTES)?;
            postcard::from_bytes(&lz4_flex::block::decompress(block, size).ok()?).ok()
        };
        unpack().ok_or_else(|| unreadable("the roster"))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Key<'a> {
    Epoch,
    PeerInfo(&'a Attempt, u32),
    Present(&'a Attempt),
    News(&'a Attempt, u32),
    Roster(&'a Attempt, usize),
    Replaced(&'a Attempt),
}

/// The store, with this job's prefix.
pub(super) struct Keys<'a> {
    pub store: &'a mut dyn Store,
    pub prefix: &'a str,
}

fn decode<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T, Error> {
    match postcard::from_bytes(&bytes[..bytes.len().min(tpu_dist_store::MAX_VALUE_BYTES)]) {
        Ok((PROTOCOL, value)) => Ok(value),
        _ => Err(unreadable(&format!("{key} in the store"))),
    }
}

impl Keys<'_> {
    pub fn spell(&self, key: Key) -> String {
        let (attempt, rest) = match key {
            Key::Epoch => return format!("{}/epoch", self.prefix),
            Key::PeerInfo(attempt, rank) => (attempt, format!("info/{rank}")),
            Key::Present(attempt) => (attempt, "present".to_owned()),
            Key::News(attempt, number) => (attempt, format!("news/{number}")),
            Key::Roster(attempt, part) => (attempt, format!("roster/{part}")),
            Key::Replaced(attempt) => (attempt, "replaced".to_owned()),
        };
        format!("{}/{}/{rest}", self.prefix, attempt.name("keys"))
    }

    fn write(&mut self, key: Key, bytes: &[u8]) -> Result<(), Error> {
        self.store.set(&self.spell(key), bytes).map_err(Error::system("cannot write to the store"))
    }

    fn read(&mut self, key: Key) -> Result<Option<Vec<u8>>, Error> {
        self.store.try_get(&self.spell(key)).map_err(Error::system("cannot read the store"))
    }

    pub fn set(&mut self, key: Key, value: &impl Serialize) -> Result<(), Error> {
        let bytes = postcard::to_stdvec(&(PROTOCOL, value))
            .map_err(Error::system("cannot encode a value for the store"))?;
        self.write(key, &bytes)
    }

    pub fn has(&mut self, key: Key) -> Result<bool, Error> {
        Ok(self.read(key)?.is_some())
    }

    pub fn get<T: DeserializeOwned>(&mut self, key: Key) -> Result<Option<T>, Error> {
        self.read(key)?.map(|bytes| decode(&self.spell(key), &bytes)).transpose()
    }

    /// Adds `rank` to the list of those that have come, and says whether the store keeps one.
    pub fn sign_in(&mut self, attempt: &Attempt, rank: u32) -> Result<bool, Error> {
        let key = self.spell(Key::Present(attempt));
        self.store.append(&key, &rank.to_le_bytes()).map_err(Error::system("cannot write to the store"))
    }

    /// The ranks that have signed in.
    pub fn present(&mut self, attempt: &Attempt) -> Result<Vec<u32>, Error> {
        let bytes = self.read(Key::Present(attempt))?.unwrap_or_default();
        Ok(bytes.as_chunks().0.iter().map(|&rank| u32::from_le_bytes(rank)).collect())
    }

    /// The attempt that came before this one, unless it was of another version.
    pub fn last_attempt(&mut self) -> Result<Option<Attempt>, Error> {
        Ok(self.read(Key::Epoch)?.and_then(|bytes| decode("", &bytes).ok()))
    }

    /// The values of all of `keys`, if they exist within one step of `wait`.
    pub fn await_step<T: DeserializeOwned>(
        &mut self,
        keys: &[Key],
        wait: &Wait,
    ) -> Result<Option<Vec<T>>, Error> {
        let failed = || Error::system("cannot read the store");
        let keys: Vec<String> = keys.iter().map(|&key| self.spell(key)).collect();
        if !self.store.wait(&keys, wait.step()).map_err(failed())? {
            return Ok(None);
        }
        let values = self.store.multi_get(&keys).map_err(failed())?;
        if values.len() != keys.len() {
            return Err(Error::System(format!("the store gave {} of {} values", values.len(), keys.len())));
        }
        keys.iter().zip(values).map(|(key, bytes)| decode(key, &bytes)).collect::<Result<_, _>>().map(Some)
    }

    pub fn await_value<T: DeserializeOwned>(&mut self, key: Key, wait: &mut Wait) -> Result<T, Error> {
        loop {
            match self.await_step(&[key], wait)?.and_then(|mut values| values.pop()) {
                Some(value) => return Ok(value),
                None => wait.check()?,
            }
        }
    }

    pub fn write_roster(&mut self, attempt: &Attempt, roster: &SignedRoster) -> Result<(), Error> {
        let mut parts = roster.0.chunks(PART_BYTES).enumerate();
        parts.try_for_each(|(part, bytes)| self.write(Key::Roster(attempt, part), bytes))
    }

    pub fn read_roster(&mut self, attempt: &Attempt, summary: &Summary) -> Result<SignedRoster, Error> {
        let mut roster = SignedRoster(Vec::new());
        for part in 0..summary.bytes.min(MAX_ROSTER_BYTES).div_ceil(PART_BYTES) {
            roster.0.extend(self.read(Key::Roster(attempt, part))?.unwrap_or_default());
        }
        if summary.describes(&roster) {
            Ok(roster)
        } else {
            Err(Error::System("the roster in the store was altered".into()))
        }
    }
}
