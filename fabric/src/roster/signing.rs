//! How ranks know that the store's entries are their job's, and come by a key that the store never sees.
//!
//! Each rank makes an X25519 key, and only public keys go through the store. From its own, rank 0's and the job's
//! secret, a rank shares a [`PairKey`] with rank 0, and signs its entry with that. Rank 0 draws the [`JobKey`],
//! seals it for each rank whose entry is genuine, and signs the roster with it.
//!
//! So a listener learns no key, and cannot even test guesses of the secret. Someone who can write to the store can
//! take the place of a rank only if the job has no secret.

use serde::Serialize;
use x25519_dalek::{PublicKey, StaticSecret};

use super::keys::{Attempt, Roster};
use crate::{Error, random};

/// The size of a signature and of the job's key: 128 bits, the strength of X25519.
const BYTES: usize = 16;

pub(super) type Signature = [u8; BYTES];
/// A [`JobKey`] that only one rank can read.
pub(super) type SealedKey = [u8; BYTES];

fn mac(key: &[u8; 32], purpose: &str, bytes: &[u8]) -> [u8; BYTES] {
    let mut output = [0; BYTES];
    let mut hasher = blake3::Hasher::new_keyed(&blake3::derive_key(purpose, key));
    hasher.update(bytes).finalize_xof().fill(&mut output);
    output
}

/// Takes as long wherever they differ.
fn are_equal(one: &Signature, other: &Signature) -> bool {
    subtle::ConstantTimeEq::ct_eq(&one[..], other).into()
}

/// What a rank keeps to itself during start-up.
pub(super) struct Identity {
    private: StaticSecret,
    secret: [u8; 32],
}

impl Identity {
    pub fn new(secret: Option<&[u8]>) -> Result<Self, Error> {
        let secret = blake3::derive_key("tpu-dist job secret", secret.unwrap_or_default());
        Ok(Self { private: random::<32>()?.into(), secret })
    }

    pub fn public_key(&self) -> [u8; 32] {
        PublicKey::from(&self.private).to_bytes()
    }

    /// The key of rank 0 and `rank`. This is one of the two, and `other` is the other one's public key.
    pub fn pair_key(&self, attempt: &Attempt, rank: u32, other: [u8; 32]) -> PairKey {
        let mut hasher = blake3::Hasher::new_keyed(&self.secret);
        hasher.update(self.private.diffie_hellman(&other.into()).as_bytes()).update(&attempt.public_key);
        PairKey(hasher.update(&attempt.size.to_le_bytes()).update(&rank.to_le_bytes()).finalize().into())
    }
}

/// What rank 0 and one other rank share, in one attempt.
pub(super) struct PairKey([u8; 32]);

impl PairKey {
    pub fn sign(&self, entry: &impl Serialize) -> Result<Signature, Error> {
        let bytes = postcard::to_stdvec(entry).map_err(Error::system("cannot encode a rank's entry"))?;
        Ok(mac(&self.0, "tpu-dist entry signature", &bytes))
    }

    pub fn has_signed(&self, entry: &impl Serialize, signature: &Signature) -> bool {
        self.sign(entry).is_ok_and(|own| are_equal(&own, signature))
    }

    pub fn seal(&self, key: &JobKey) -> SealedKey {
        self.mask(key.0)
    }

    /// Its own inverse. A pair key masks one job key only, so the mask is a one-time pad.
    fn mask(&self, bytes: [u8; BYTES]) -> [u8; BYTES] {
        let mask = mac(&self.0, "tpu-dist job key mask", &[]);
        (u128::from_le_bytes(bytes) ^ u128::from_le_bytes(mask)).to_le_bytes()
    }
}

/// Random, and new for each attempt. All of the job's TLS keys come from it.
pub(super) struct JobKey([u8; BYTES]);

impl JobKey {
    pub fn new() -> Result<Self, Error> {
        random().map(Self)
    }

    pub fn expand(&self) -> [u8; 32] {
        blake3::derive_key("tpu-dist job key", &self.0)
    }

    fn sign(&self, bytes: &[u8]) -> Signature {
        mac(&self.expand(), "tpu-dist roster signature", bytes)
    }
}

/// The roster as it travels: a signature of the rest, the sealed keys of the ranks from 1 on, and the [`Roster`].
pub(super) struct SignedRoster(pub Vec<u8>);

impl SignedRoster {
    pub fn new(roster: &Roster, key: &JobKey, sealed: &[SealedKey]) -> Self {
        let rest = [sealed.as_flattened(), &roster.0].concat();
        Self([&key.sign(&rest)[..], &rest].concat())
    }

    /// Checks that rank 0 made it for `rank`, before any of it is parsed.
    pub fn open(&self, attempt: &Attempt, rank: u32, pair: &PairKey) -> Result<(Roster, JobKey), Error> {
        let check = || {
            let (head, roster) = self.0.split_at_checked(BYTES * attempt.size as usize)?;
            let (signature, sealed) = head.as_chunks().0.split_first()?;
            let key = JobKey(pair.mask(*sealed.get((rank as usize).checked_sub(1)?)?));
            are_equal(&key.sign(&self.0[BYTES..]), signature).then(|| (Roster(roster.to_vec()), key))
        };
        check().ok_or_else(|| {
            Error::System(format!(
                "the roster is not signed for this rank: rank 0 does not have the same TPU_DIST_JOB_SECRET, the \
                 store's entries were forged or altered, or another process has joined as rank {rank}"
            ))
        })
    }
}
