//! Handles, and what follows from a list of them.

use std::collections::HashSet;
use std::fmt;
use std::net::SocketAddr;

use tpu_dist_collectives::WorldRank;
use tpu_dist_settings::vars;

use crate::error::{Error, Failure, Result};

/// It ends in the version of the format.
const PREFIX: &str = "tpu_dist/1/";
const MAX_HANDLE_BYTES: usize = 128;
const MAX_MEMBERS: usize = 1 << 16;
/// Where the host says why it has given up.
pub(super) const FAILURE_KEY: &str = "failure";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Handle {
    /// Random. It tells a process from a later one at the same port, and is part of each meeting's secret.
    name: u128,
    address: SocketAddr,
}

impl Handle {
    pub fn new(address: SocketAddr) -> std::io::Result<Self> {
        let mut name = [0; 16];
        getrandom::fill(&mut name).map_err(|error| std::io::Error::other(error.to_string()))?;
        Ok(Self { name: u128::from_le_bytes(name), address })
    }

    fn parse(text: &str) -> Option<Self> {
        let fields = text.strip_prefix(PREFIX).filter(|_| text.len() <= MAX_HANDLE_BYTES)?;
        let (name, address) = fields.split_once('/')?;
        Some(Self { name: u128::from_str_radix(name, 16).ok()?, address: address.parse().ok()? })
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{PREFIX}{:032x}/{}", self.name, self.address)
    }
}

/// What all who were given the same id and the same list agree on.
pub(super) struct Meeting {
    id: i64,
    digest: [u8; 32],
    pub size: u32,
    /// Where rank 0 listens.
    pub place: SocketAddr,
}

impl Meeting {
    /// Also gives the rank of `own`.
    pub fn read(id: i64, texts: &[String], own: &Handle) -> Result<(Self, WorldRank)> {
        let invalid = |reason: String| Error::Invalid(format!("reconfigure: {reason}"));
        if !(1..=MAX_MEMBERS).contains(&texts.len()) {
            return Err(invalid(format!("it takes 1 to {MAX_MEMBERS} handles, not {}", texts.len())));
        }
        let (mut handles, mut seen) = (Vec::new(), HashSet::new());
        let mut hasher = blake3::Hasher::new_derive_key("tpu-dist meeting");
        hasher.update(&id.to_le_bytes());
        for (rank, text) in texts.iter().enumerate() {
            let handle = Handle::parse(text).ok_or_else(|| {
                let start: String = text.chars().take(MAX_HANDLE_BYTES).collect();
                invalid(format!("handle {rank}, {start:?}, is not from this version of tpu_dist"))
            })?;
            if !seen.insert(handle) {
                return Err(invalid(format!("handle {rank} is on the list twice; handles must be unique")));
            }
            hasher.update(format!("{handle}\n").as_bytes());
            handles.push(handle);
        }
        let rank = handles.iter().position(|handle| handle == own);
        let rank = rank.ok_or_else(|| invalid("this group's own handle is not on the list".into()))?;
        let (digest, size, place) = (hasher.finalize().into(), handles.len() as u32, handles[0].address);
        Ok((Self { id, digest, size, place }, WorldRank(rank as u32)))
    }

    /// What the host shows every caller. It gives away nothing of [`Self::secret`].
    pub fn greeting(&self) -> [u8; 32] {
        blake3::derive_key("tpu-dist meeting greeting", &self.digest)
    }

    /// It takes the place of a job's secret. Only those who know every handle, and `shared`, can make it.
    pub fn secret(&self, shared: Option<&str>) -> Vec<u8> {
        [&self.digest, shared.unwrap_or_default().as_bytes()].concat()
    }

    /// Says that `failure` is this meeting's.
    pub fn blame(&self, mut failure: Failure) -> Failure {
        if let Error::Timeout(text) | Error::PeerLost(text) | Error::Backend(text) | Error::Invalid(text) =
            &mut failure.error
        {
            // The roster knows the secret by a job's name for it.
            let reason = text.replace(vars::TPU_DIST_JOB_SECRET.name, vars::TPU_DIST_RECONFIGURE_SECRET.name);
            *text = format!("reconfigure with uuid {} and {} handles failed: {reason}", self.id, self.size);
        }
        failure.call = Some("reconfigure".into());
        failure
    }
}
