//! Ranks with another secret, and a store that is listened to or tampered with.

use super::keys::{Key, News, Summary};
use super::*;

const SECRET: Option<&str> = Some("the job's secret");

/// Shows each value to a function before it is written.
struct Tampered<'a, F>(MemoryStore, &'a F);

impl<F: Fn(&str, &mut Vec<u8>)> Store for Tampered<'_, F> {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        let mut value = value.to_vec();
        self.1(key, &mut value);
        self.0.set(key, &value)
    }

    fn try_get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.0.try_get(key)
    }
}

/// Each rank's key, or its error. Hosts have two ranks.
fn meet_with(
    store: &MemoryStore,
    secrets: &[Option<&str>],
    tamper: impl Fn(&str, &mut Vec<u8>) + Sync,
) -> Vec<Result<[u8; 32], String>> {
    let size = secrets.len() as u32;
    on_threads(0..size, |rank| {
        let join =
            Join { secret: secrets[rank as usize].map(Into::into), ..Join::new(WorldRank(rank), size) };
        let met = meet(&mut Tampered(store.clone(), &tamper), &join, &info(rank, size, 2), &mut patient);
        met.map(|(_, key)| key).map_err(|error| error.to_string())
    })
}

#[track_caller]
fn assert_says(outcome: &Result<[u8; 32], String>, words: &str) {
    assert!(outcome.as_ref().is_err_and(|error| error.contains(words)), "{outcome:?} lacks {words:?}");
}

#[test]
fn a_rank_with_another_secret_or_none_is_refused_and_every_rank_says_so() {
    for (ours, theirs) in [(SECRET, Some("another")), (SECRET, None), (None, SECRET)] {
        // Enough hosts for the roster to be relayed. Ranks 4 and 5 share one, and either may lead it.
        let mut secrets = [ours; 40];
        secrets[4] = theirs;
        for (rank, outcome) in meet_with(&MemoryStore::default(), &secrets, |_, _| {}).iter().enumerate() {
            assert_says(outcome, "the same TPU_DIST_JOB_SECRET");
            assert_says(outcome, if rank == 4 { "not signed for this rank" } else { "entry for rank 4:" });
        }
    }
}

#[test]
fn a_store_may_hold_an_attempt_with_an_earlier_secret() {
    let store = MemoryStore::default();
    let keys = [Some("first"), Some("second"), Some("second")].map(|secret| {
        let keys = meet_with(&store, &[secret; 4], |_, _| {});
        assert!(keys.iter().all(|key| key.is_ok() && *key == keys[0]), "{keys:?}");
        keys[0].clone()
    });
    assert!(keys[0] != keys[1] && keys[1] != keys[2]);
}

#[test]
fn an_entry_whose_address_was_altered_is_refused() {
    for secret in [SECRET, None] {
        let outcomes = meet_with(&MemoryStore::default(), &[secret; 4], |key, value| {
            if key.ends_with("/info/2") {
                let (version, mut entry): (u32, Entry) = postcard::from_bytes(value).unwrap();
                entry.info.tcp.set_port(!entry.info.tcp.port());
                *value = postcard::to_stdvec(&(version, entry)).unwrap();
            }
        });
        for (rank, outcome) in outcomes.iter().enumerate() {
            assert_says(
                outcome,
                if rank == 2 { "forged or altered" } else { "entry for rank 2: it is forged" },
            );
        }
    }
}

#[test]
fn an_altered_roster_is_refused_even_with_a_digest_to_match() {
    // Its signature, a rank's sealed key, and the peer infos.
    for (secret, place, mends_digest) in
        [(SECRET, 0, true), (SECRET, 40, true), (SECRET, 200, true), (None, 200, true), (None, 200, false)]
    {
        let digest = parking_lot::Mutex::new([0; 32]);
        let outcomes = meet_with(&MemoryStore::default(), &[secret; 4], |key, value| {
            if key.contains("/roster/") {
                value[place] ^= 1;
                *digest.lock() = blake3::hash(value).into();
            } else if let Ok((version, News::Ready(summary))) = postcard::from_bytes::<(u32, News)>(value)
                && key.contains("/news/")
                && mends_digest
            {
                let summary = Summary { digest: *digest.lock(), ..summary };
                *value = postcard::to_stdvec(&(version, News::Ready(summary))).unwrap();
            }
        });
        outcomes[1..].iter().for_each(|outcome| assert_says(outcome, "altered"));
    }
}

/// Someone who has heard everything can compute all that a rank could from the store alone. So let it try: it
/// opens the roster as rank 1, with the secret too, and lacks only that rank's private key.
#[test]
fn the_stores_values_do_not_give_the_key_away() {
    for secret in [SECRET, None] {
        let (mut store, heard) = (MemoryStore::default(), parking_lot::Mutex::new(Vec::new()));
        let outcomes = meet_with(&store, &[secret; 2], |_, value| heard.lock().extend_from_slice(value));
        let (key, heard) = (outcomes[1].clone().unwrap(), heard.into_inner());
        let is_key = |bytes: &[u8]| bytes == key || blake3::derive_key("tpu-dist job key", bytes) == key;
        assert!(!heard.windows(16).chain(heard.windows(32)).any(is_key));

        let mut keys = Keys { store: &mut store, prefix: "tpu_dist" };
        let attempt = keys.last_attempt().unwrap().unwrap();
        let summary = (0..)
            .find_map(|number| match keys.get(Key::News(&attempt, number)).unwrap().unwrap() {
                News::Ready(summary) => Some(summary),
                _ => None,
            })
            .unwrap();
        let pair =
            Identity::new(secret.map(str::as_bytes)).unwrap().pair_key(&attempt, 1, attempt.public_key);
        assert!(keys.read_roster(&attempt, &summary).unwrap().open(&attempt, 1, &pair).is_err());
    }
}
