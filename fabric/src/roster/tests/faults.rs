//! Ranks that do not come, leaders that fail, and stores that are old or simple.

use super::keys::Key;
use super::*;
use crate::transport::Transport;

/// Calls a function with the first key of each wait, before it waits.
pub struct Hooked<S, F>(pub S, pub F);

impl<S: Store, F: FnMut(&str)> Store for Hooked<S, F> {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.set(key, value)
    }

    fn try_get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.0.try_get(key)
    }

    fn append(&mut self, key: &str, tail: &[u8]) -> io::Result<bool> {
        self.0.append(key, tail)
    }

    fn wait(&mut self, keys: &[String], timeout: Duration) -> io::Result<bool> {
        self.1(&keys[0]);
        self.0.wait(keys, timeout)
    }

    fn multi_get(&mut self, keys: &[String]) -> io::Result<Vec<Vec<u8>>> {
        self.0.multi_get(keys)
    }
}

/// Has only the methods that a store must have.
struct Simple(MemoryStore);

impl Store for Simple {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.set(key, value)
    }

    fn try_get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.0.try_get(key)
    }
}

fn until(condition: impl Fn() -> bool) {
    let start = std::time::Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE);
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// All ranks but `absent` wait, until each of them names exactly those.
fn all_name(store: &MemoryStore, size: u32, absent: &[u32]) {
    all_name_through(|_| Box::new(store.clone()), size, absent);
}

fn all_name_through(store_of: impl Fn(u32) -> Box<dyn Store> + Sync, size: u32, absent: &[u32]) {
    let (agreed, present) = (AtomicUsize::new(0), size as usize - absent.len());
    on_threads((0..size).filter(|rank| !absent.contains(rank)), |rank| {
        let mut agrees = false;
        let mut watch = |stall: &Stall| {
            if !agrees && stall.missing.iter().map(|rank| rank.0).eq(absent.iter().copied()) {
                agrees = true;
                agreed.fetch_add(1, Ordering::Relaxed);
            }
            assert!(patient(stall), "rank {rank} names {:?}", stall.missing);
            agreed.load(Ordering::Relaxed) < present
        };
        let outcome = join(&mut *store_of(rank), rank, &info(rank, size, 4), DEADLINE, &mut watch);
        assert!(matches!(outcome, Err(Error::Stopped)));
    });
}

/// All ranks meet, and rank 0 comes only when each of the others has been waiting.
fn all_meet(store: &MemoryStore, size: u32) {
    let (waiting, infos) =
        (AtomicUsize::new(0), (0..size).map(|rank| info(rank, size, 4)).collect::<Vec<_>>());
    on_threads(0..size, |rank| {
        until(|| rank > 0 || waiting.load(Ordering::Relaxed) == size as usize - 1);
        let mut is_counted = false;
        let mut watch = |stall: &Stall| {
            waiting.fetch_add(usize::from(!std::mem::replace(&mut is_counted, true)), Ordering::Relaxed);
            patient(stall)
        };
        let roster = join(&mut Simple(store.clone()), rank, &infos[rank as usize], DEADLINE, &mut watch);
        assert_eq!(roster.unwrap().infos().unwrap(), infos);
    });
}

#[test]
fn every_rank_names_those_that_did_not_come() {
    all_name(&MemoryStore::default(), 12, &[0]);
    all_name(&MemoryStore::default(), 12, &[1, 4, 5, 6, 7, 10]);
    let all_but_a_few: Vec<u32> = (1..600).filter(|rank| rank % 290 > 2).collect();
    all_name(&MemoryStore::default(), 600, &all_but_a_few);
}

#[test]
fn ranks_that_cannot_sign_in_are_not_called_missing() {
    let all_but_a_few: Vec<u32> = (1..600).filter(|rank| rank % 290 > 2).collect();
    for (can_append, size, absent) in [(0, 600, &all_but_a_few[..]), (3, 20, &[1, 2, 4, 5, 6, 7, 17])] {
        let store = MemoryStore::default();
        let store_of = |rank| -> Box<dyn Store> {
            if rank < can_append { Box::new(store.clone()) } else { Box::new(Simple(store.clone())) }
        };
        all_name_through(store_of, size, absent);
    }
}

#[test]
fn early_ranks_are_not_misled_by_what_an_earlier_attempt_left() {
    let store = MemoryStore::default();
    all_name(&store, 8, &[2, 3, 5]);
    all_meet(&store, 8);
    all_name(&store, 8, &[0]);
    all_meet(&store, 12);
    all_meet(&store, 3);
}

#[test]
fn the_second_process_of_a_rank_is_named_and_names_the_missing() {
    for twice in [2, 0] {
        let (table, agreed) = (Table::default(), AtomicUsize::new(0));
        let errors = on_threads(0..4, |index| {
            until(|| index < 3 || agreed.load(Ordering::Relaxed) == 3);
            let (rank, mut agrees) = (if index == 3 { twice } else { index }, false);
            let mut watch = |stall: &Stall| {
                if !agrees && stall.missing == [WorldRank(3)] {
                    agrees = true;
                    agreed.fetch_add(1, Ordering::Relaxed);
                }
                assert!(patient(stall));
                agreed.load(Ordering::Relaxed) < 4
            };
            let outcome =
                join(&mut CountingStore::new(&table), rank, &info(index, 4, 1), DEADLINE, &mut watch);
            outcome.map(drop).unwrap_err().to_string()
        });
        let named = errors.iter().filter(|error| error.ends_with(&format!("has joined as rank {twice}")));
        assert_eq!(named.count(), 1, "{errors:?}");
    }
}

#[test]
fn an_early_rank_does_not_depend_on_another_jobs_leader() {
    let (stores, finished) = ([MemoryStore::default(), MemoryStore::default()], AtomicUsize::new(0));
    let ticks = [AtomicUsize::new(0), AtomicUsize::new(0)];
    // The first job's rank 0 never comes.
    on_threads(0..3, |index| {
        let (job, rank) = [(0, 1), (1, 1), (1, 0)][index as usize];
        until(|| index == 0 || ticks[index as usize - 1].load(Ordering::Relaxed) > 0);
        let mut watch = |stall: &Stall| {
            ticks[job].fetch_add(1, Ordering::Relaxed);
            patient(stall) && finished.load(Ordering::Relaxed) < 2
        };
        let outcome = join(&mut stores[job].clone(), rank, &info(rank, 2, 2), DEADLINE, &mut watch);
        assert_eq!(outcome.is_ok(), job == 1);
        finished.fetch_add(1, Ordering::Relaxed);
    });
}

/// Rank 1 leads ranks 2 and 3, and `fail` is its watch once they have come. Rank 4 comes after that.
fn leaves_outlive_their_leader(peer_timeout: Duration, fail: impl Fn(&dyn Fn() -> bool) -> bool + Sync) {
    let (table, failed, finished) = (Table::default(), AtomicUsize::new(0), AtomicUsize::new(0));
    on_threads(0..5, |rank| {
        until(|| rank < 2 || table.written("/info/") > 0);
        until(|| rank < 4 || failed.load(Ordering::Relaxed) > 0);
        let mut watch = |stall: &Stall| {
            if rank != 1 || table.written("/info/") < 3 {
                return patient(stall);
            }
            failed.fetch_add(1, Ordering::Relaxed);
            fail(&|| finished.load(Ordering::Relaxed) == 4)
        };
        let outcome =
            join(&mut CountingStore::new(&table), rank, &info(rank, 5, 4), peer_timeout, &mut watch);
        assert_eq!(outcome.is_ok(), rank != 1);
        finished.fetch_add(usize::from(rank != 1), Ordering::Relaxed);
    });
}

#[test]
fn leaves_do_without_a_leader_that_gives_up_or_freezes() {
    leaves_outlive_their_leader(2 * DEADLINE, |_| false);
    leaves_outlive_their_leader(Duration::from_millis(200), |others_have_met| {
        until(others_have_met);
        false
    });
}

#[test]
fn a_leader_whose_parent_sends_nonsense_or_nothing_reads_the_store() {
    // Rank 1 is the parent of ranks 17 to 19. It leaves its peer info, and goes.
    let (size, store) = (20, MemoryStore::default());
    let infos: Vec<PeerInfo> = (0..size).map(|rank| info(rank, size, 1)).collect();
    on_threads(0..size, |rank| {
        let (own, mut store) = (&infos[rank as usize], store.clone());
        if rank != 1 {
            let roster = join(&mut store, rank, own, Duration::from_millis(300), &mut patient);
            return assert_eq!(roster.unwrap().infos().unwrap(), infos);
        }
        let (mut keys, mut watch) = (Keys { store: &mut store, prefix: "tpu_dist" }, patient);
        let mut wait = Wait::new(&mut watch, DEADLINE);
        let attempt: Attempt = keys.await_value(Key::Epoch, &mut wait).unwrap();
        let child: Entry = keys.await_value(Key::PeerInfo(&attempt, 18), &mut wait).unwrap();
        let stream = std::net::TcpStream::connect((Ipv4Addr::LOCALHOST, child.relay_port.unwrap())).unwrap();
        let (config, mut nonsense) =
            (tpu_dist_tls::anonymous().unwrap().client, stream::Broadcast::default());
        nonsense.add_peer(Transport::client(WorldRank(18), stream.into(), &config.into()).unwrap());
        nonsense.bytes = vec![7; 8192];
        keys.set(Key::PeerInfo(&attempt, 1), &entry(1, own, &attempt, Some(1))).unwrap();
        stream::Broadcast::finish(vec![nonsense], &mut wait).unwrap();
    });
}

#[test]
fn ranks_that_cannot_work_together_all_say_why() {
    type Change = fn(&mut PeerInfo);
    let changes: [(Change, &str); 2] = [
        (|info| info.size += 1, "expects 2"),
        (|info| info.process.network.push('x'), "only a loopback address"),
    ];
    for (change, words) in changes {
        let store = MemoryStore::default();
        on_threads(0..20, |rank| {
            let mut own = info(rank, 20, 1);
            if rank == 19 {
                change(&mut own);
            }
            let error = meet(&mut store.clone(), &Join::new(WorldRank(rank), own.size), &own, &mut patient);
            assert!(error.unwrap_err().to_string().contains(words));
        });
    }
}

#[test]
fn another_version_in_the_store_is_named_and_rank_0_replaces_it() {
    let mut store = MemoryStore::default();
    store.set("tpu_dist/epoch", &[1; 33]).unwrap();
    let error = join(&mut store, 1, &info(1, 2, 1), DEADLINE, &mut patient).map(drop).unwrap_err();
    assert!(error.to_string().contains("the same version of tpu-dist"), "{error}");
    assert!(join(&mut store, 0, &info(0, 1, 1), DEADLINE, &mut patient).is_ok());
}
