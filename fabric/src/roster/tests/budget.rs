//! What start-up costs as a job grows. `--nocapture` prints the counts.

use std::os::fd::AsRawFd;

use nix::sys::socket::{self, AddressFamily, Backlog, UnixAddr};

use super::election::Role;
use super::keys::Key;
use super::*;

const PER_HOST: u32 = 8;

/// Gives the calling thread a table of descriptors of its own, as a process has, so that `ulimit -n` is for each.
fn own_descriptors() {
    // SAFETY: only this thread loses descriptors, and it uses none that another opened.
    let result = unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
    assert_eq!(result, 0, "close_range needs Linux 5.9: {}", io::Error::last_os_error());
}

/// Each rank's cost. All get the same roster, and the last rank checks every peer info in it.
fn start(size: u32) -> Vec<Cost> {
    let table = Table::default();
    let infos: Vec<PeerInfo> = (0..size).map(|rank| info(rank, size, PER_HOST)).collect();
    let outcomes = on_threads(0..size, |rank| {
        own_descriptors();
        let mut store = CountingStore::new(&table);
        let mut watch = patient;
        let mut wait = Wait::new(&mut watch, DEADLINE);
        // Two cores cannot wake thousands of ranks at every tick, and how long each waits is not the subject.
        (store.shortest_wait, wait.tick) = (DEADLINE, DEADLINE);
        if rank > 0 {
            CountingStore::new(&table).wait(&["tpu_dist/epoch".into()], DEADLINE).unwrap();
        }
        let mut keys = Keys { store: &mut store, prefix: "tpu_dist" };
        let (roster, _) =
            exchange(&mut keys, WorldRank(rank), &infos[rank as usize], None, &mut wait).unwrap();
        assert!(rank < size - 1 || roster.infos().unwrap() == infos);
        (store.cost(), (roster.0.len(), roster.0[roster.0.len() - 64..].to_vec()))
    });
    assert!(outcomes.iter().all(|(_, roster)| *roster == outcomes[0].1));
    outcomes.into_iter().map(|(cost, _)| cost).collect()
}

fn most(costs: &[Cost]) -> Cost {
    let most = |of: fn(&Cost) -> usize| costs.iter().map(of).max().unwrap();
    Cost {
        requests: most(|cost| cost.requests),
        bytes: most(|cost| cost.bytes),
        sockets: most(|cost| cost.sockets),
        threads: most(|cost| cost.threads),
    }
}

#[test]
fn start_up_keeps_its_budget_at_64_1024_and_8192_ranks() {
    for size in [64, 1024, 8192] {
        let (mut costs, ranks) = (start(size), size as usize);
        let requests: usize = costs.iter().map(|cost| cost.requests).sum();
        let bytes: usize = costs.iter().map(|cost| cost.bytes).sum();
        // All but rank 0 and one rank of each host are leaves.
        costs.sort_by_key(|cost| cost.requests);
        let (leaves, others) = costs.split_at(ranks - 1 - ranks / PER_HOST as usize);
        let (leaf, busiest) = (most(leaves), most(others));
        println!("{size} ranks: {requests} requests, {bytes} bytes\n  leaf {leaf:?}\n  busiest {busiest:?}");

        assert!(leaf.requests <= 4 && leaf.bytes <= 512 && leaf.sockets == 1);
        assert!(busiest.requests <= 8 + ranks / 128 && busiest.bytes <= 512 * ranks);
        assert!(busiest.sockets <= 2 + PER_HOST as usize + relay::FAN_OUT);
        assert_eq!(leaf.threads + busiest.threads, 0);
        // 16 MiB at 8,192 ranks.
        assert!(requests <= 5 * ranks && bytes <= 2048 * ranks);
    }
}

/// Half of the ranks come before rank 0, and the last two once it has called the roll and said who is missing.
#[test]
fn start_up_keeps_its_budget_when_8192_ranks_come_early_and_late() {
    let (size, table) = (8192, Table::default());
    let order = (1..size / 2).chain([0]).chain(size / 2..size);
    let mut costs = on_threads(order, |rank| {
        own_descriptors();
        let (mut store, mut watch) = (CountingStore::new(&table), patient);
        let mut wait = Wait::new(&mut watch, DEADLINE);
        if rank > 0 {
            (store.shortest_wait, wait.tick) = (DEADLINE, DEADLINE);
        }
        while rank >= size - 2 && table.written("/news/") == 0 {
            assert!(wait.waited() < DEADLINE);
            std::thread::sleep(crate::TICK);
        }
        let mut keys = Keys { store: &mut store, prefix: "tpu_dist" };
        exchange(&mut keys, WorldRank(rank), &info(rank, size, PER_HOST), None, &mut wait).map(drop).unwrap();
        store.cost()
    });
    let bytes: usize = costs.iter().map(|cost| cost.bytes).sum();
    costs.sort_by_key(|cost| cost.requests);
    let (typical, busiest) = (costs[costs.len() / 2], most(&costs));
    println!("{size} ranks, early and late: {bytes} bytes\n  typical {typical:?}\n  busiest {busiest:?}");
    assert!(typical.requests <= 8 && busiest.sockets <= 64 && busiest.threads == 0 && bytes < 100_000_000);
}

/// Every third rank is missing. The others are no threads here: they leave their keys just before rank 0 waits.
#[test]
fn a_roll_call_takes_as_many_requests_at_64_1024_and_8192_ranks() {
    for size in [64, 1024, 8192] {
        let (table, mut have_come) = (Table::default(), false);
        let (absent, present): (Vec<u32>, Vec<u32>) = (1..size).partition(|rank| rank % 3 == 1);
        let mut store = faults::Hooked(CountingStore::new(&table), |_: &str| {
            if !std::mem::replace(&mut have_come, true) {
                let mut keys = Keys { store: &mut CountingStore::new(&table), prefix: "tpu_dist" };
                let attempt = keys.last_attempt().unwrap().unwrap();
                let entry = entry(1, &info(1, size, PER_HOST), &attempt, None);
                for &rank in &present {
                    keys.set(Key::PeerInfo(&attempt, rank), &entry).unwrap();
                    keys.sign_in(&attempt, rank).unwrap();
                }
            }
        });
        let mut watch = |stall: &Stall| {
            assert!(patient(stall));
            !stall.missing.iter().map(|rank| rank.0).eq(absent.iter().copied())
        };
        let outcome = join(&mut store, 0, &info(0, size, PER_HOST), DEADLINE, &mut watch);
        assert!(matches!(outcome, Err(Error::Stopped)) && table.written("/news/") == 1);
        let cost = store.0.cost();
        println!("{size} ranks, until rank 0 names the missing: {cost:?}");
        // It may call the roll twice before its watch is due.
        assert!(cost.requests <= 20 && cost.bytes <= 48_000 + 12 * size as usize, "{cost:?}");
    }
}

/// The winner has bound the name, and only after a tick does it listen, or go.
#[test]
fn an_election_costs_one_socket_however_slow_the_winner() {
    for listens in [true, false] {
        let (table, own) = (Table::default(), info(1, 2, 2));
        let (store, topic) = (CountingStore::new(&table), own.name.to_string());
        let winner = stream::open(AddressFamily::Unix).unwrap();
        let address = UnixAddr::new_abstract(election::name(&topic, &own).as_bytes()).unwrap();
        socket::bind(winner.as_raw_fd(), &address).unwrap();
        let (before, mut winner) = (store.cost().sockets, Some(winner));
        let mut watch = |stall: &Stall| {
            match &winner {
                Some(winner) if listens => socket::listen(winner, Backlog::MAXCONN).unwrap(),
                _ => winner = None,
            }
            patient(stall)
        };
        match election::elect(&topic, &own, &mut Wait::new(&mut watch, DEADLINE)).unwrap() {
            Role::Leaf(_) => assert!(listens),
            Role::Leader(listener) => assert!(!listens && listener.is_some()),
        }
        assert_eq!(store.cost().sockets - before, 1);
    }
}

#[test]
fn waiting_for_a_late_rank_costs_no_request() {
    let (size, table, ticks) = (16, Table::default(), AtomicUsize::new(0));
    let start = std::time::Instant::now();
    let requests = on_threads(0..size - 1, |rank| {
        let mut watch = |stall: &Stall| {
            if rank == 0 && stall.missing == [WorldRank(size - 1)] {
                ticks.fetch_add(1, Ordering::Relaxed);
            }
            ticks.load(Ordering::Relaxed) < 10 && patient(stall)
        };
        // Coming before rank 0 costs requests of its own, which another test counts.
        if rank > 0 {
            CountingStore::new(&table).wait(&["tpu_dist/epoch".into()], DEADLINE).unwrap();
        }
        // Rank 0 finds all the others at its first roll call.
        let mut store = faults::Hooked(CountingStore::new(&table), |key: &str| {
            while rank == 0 && key.contains("/info/") && table.present() < size as usize - 1 {
                assert!(start.elapsed() < DEADLINE);
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        assert!(join(&mut store, rank, &info(rank, size, PER_HOST), DEADLINE, &mut watch).is_err());
        store.0.cost().requests
    });
    assert!(requests[0] <= 12 && requests[1..].iter().all(|&count| count <= 7), "{requests:?}");
}

#[test]
fn a_roster_may_be_larger_than_a_value_of_the_store() {
    let table = Table::default();
    let large = |rank: u32| {
        let mut extra = vec![0; 3 << 20];
        blake3::Hasher::new().update(&rank.to_le_bytes()).finalize_xof().fill(&mut extra);
        PeerInfo { extra, ..info(rank, 4, 4) }
    };
    let infos: Vec<PeerInfo> = (0..4).map(large).collect();
    on_threads(0..4, |rank| {
        let roster =
            join(&mut CountingStore::new(&table), rank, &infos[rank as usize], DEADLINE, &mut patient);
        assert!(roster.unwrap().infos().unwrap() == infos);
    });
}
