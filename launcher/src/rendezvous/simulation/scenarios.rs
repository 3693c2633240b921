//! Stories with one right ending, and random ones that must only keep the rules.

use std::collections::HashMap;

use super::*;

#[test]
fn restarts_are_counted_once_for_the_whole_job() {
    let mut world = World::of(2, 2, 2);
    world.rules.max_restarts = 1;
    world.fault(10, 0, Fault::WorkerFails);
    world.fault(60, 1, Fault::WorkerFails);
    world.run();
    for host in 0..2 {
        assert_eq!(world.attempts(host), [(2, 0), (2, 1)]);
        assert_eq!((world.verdict(host).code, world.verdict(host).failures[0].rank), (7, 4));
    }
    assert_ne!(world.hosts[0].history[0].nonce, world.hosts[0].history[1].nonce);
}

#[test]
fn failures_on_two_hosts_at_once_cost_one_restart() {
    let mut world = World::of(3, 3, 3);
    (1..3).for_each(|host| world.fault(10, host, Fault::WorkerFails));
    world.run();
    assert_eq!((world.attempts(0), world.verdict(0).code), (vec![(3, 0), (3, 1)], 0));
}

#[test]
fn a_job_shrinks_and_grows_by_whole_slices_in_physical_order() {
    let mut world = World::new(1, 2, 4);
    (world.rules.slice_hosts, world.work) = (2, secs(300));
    for (slice, index) in [(1, 1), (0, 1), (1, 0), (0, 0)] {
        world.add(Time::ZERO, position(slice, index));
    }
    world.fault(20, 3, Fault::PowerOff);
    world.add(secs(150), position(0, 0));
    world.run();
    let ranks = |host: usize| world.hosts[host].history.iter().map(|at| at.first_rank).collect::<Vec<_>>();
    assert_eq!(world.attempts(0), [(4, 0), (2, 1), (4, 1)]);
    assert_eq!([ranks(0), ranks(1), ranks(2), ranks(4)], [&[12, 4, 12][..], &[4, 4], &[8, 0, 8], &[0]]);
    assert!(world.hosts[1].said.iter().any(|line| line.contains("a place in the job")));
    assert_eq!(world.verdict(1).code, 0);
}

#[test]
fn a_host_that_is_cut_off_stops_and_comes_back() {
    let mut world = World::of(1, 3, 3);
    world.fault(10, 2, Fault::CutOff(secs(90)));
    world.run();
    assert_eq!(world.attempts(0), [(3, 0), (2, 1), (3, 1)]);
    assert!(world.hosts[2].said[0].contains("lost the coordinator"));
    assert!(world.hosts[0].said.iter().any(|line| line.contains("waiting for host2")));
}

#[test]
fn a_job_outlives_as_many_hosts_as_it_may_lose_workers() {
    for fault in [Fault::PowerOff, Fault::Terminate, Fault::CutOff(secs(40))] {
        for (limit, attempts, reason) in [(4, 1, "the job succeeded without ranks 8, 9, 10, 11"), (3, 2, "")]
        {
            let mut world = World::new(1, 2, 3);
            (0..3).for_each(|host| _ = world.add(Time::ZERO, position(host, 0)));
            world.rules.max_lost_workers = limit;
            world.fault(10, 2, fault);
            world.run();
            assert_eq!((world.attempts(1).len(), &*world.verdict(1).reason), (attempts, reason), "{fault:?}");
            assert_eq!(world.verdict(1).code, 0);
        }
    }
}

#[test]
fn a_successor_keeps_the_count_and_a_latecomer_gets_the_verdict() {
    let mut world = World::of(1, 3, 3);
    (world.rules.movable, world.work) = (true, secs(50));
    world.fault(10, 1, Fault::WorkerFails);
    world.fault(50, 0, Fault::CutOff(secs(140)));
    world.run();
    assert_eq!(world.attempts(1), [(3, 0), (3, 1), (2, 2)]);
    assert_eq!((world.attempts(0).len(), world.verdict(0).code), (2, 0));
}

#[test]
fn a_wait_names_the_absent_and_ends() {
    let mut world = World::new(1, 4, 4);
    world.rules.names = ["a", "b", "c", "d"].map(String::from).into();
    world.add(Time::ZERO, position(0, 0));
    world.add(Time::ZERO, position(2, 0));
    world.run();
    let absent = "waiting for node rank 1 (b), node rank 3 (d)";
    assert_eq!(world.hosts[1].said[0], absent);
    assert_eq!(world.verdict(1).reason, format!("gave up after 120 s (join_timeout) of {absent}"));
}

#[test]
fn a_disagreement_ends_a_job_only_before_it_starts() {
    for (arrival, code) in [(1, 1), (20, 0)] {
        let mut world = World::of(1, 3, 1);
        world.add(secs(arrival), ANYWHERE).terms.insert("version".into(), "2".into());
        world.run();
        assert!(world.verdict(1).reason.contains("disagree on the version"));
        assert_eq!(world.verdict(0).code, code);
    }
}

#[test]
fn random_faults_never_overlap_attempts_or_split_ranks() {
    let (mut restarted, mut succeeded) = (0, 0);
    for seed in 0..400 {
        println!("seed {seed}");
        let mut random = Random(seed);
        let per_slice = 1 + random.below(2) as u32;
        let most = per_slice * (2 + random.below(2) as u32);
        let mut world = World::new(seed, per_slice * (1 + random.below(2) as u32), most);
        (world.rules.slice_hosts, world.rules.movable) = (per_slice, seed % 2 == 0);
        world.rules.max_lost_workers = if seed % 5 == 0 { 4 } else { 0 };
        world.takes_notice = seed % 7 < 3;
        for host in 0..most + random.below(3) as u32 {
            let place =
                if seed % 3 == 0 { position(host % most / per_slice, host % per_slice) } else { ANYWHERE };
            world.add(secs(if host < most { random.below(8) } else { 20 + random.below(60) }), place);
        }
        for _ in 0..1 + random.below(7) {
            let cut = Fault::CutOff(secs(1 + random.below(100)));
            let (stall, fails) = (Fault::Stall(Stall::TimedOut), Fault::WorkerFails);
            let faults = [fails, Fault::PowerOff, Fault::Terminate, cut, cut, Fault::Warn, stall];
            let fault = faults[random.below(faults.len() as u64) as usize];
            let at = Time::from_millis(random.below(150_000));
            world.schedule(at, Event::Fault(random.below(world.hosts.len() as u64) as usize, fault));
        }
        world.run();

        let mut attempts = HashMap::<_, Vec<_>>::new();
        world
            .hosts
            .iter()
            .flat_map(|host| &host.history)
            .for_each(|at| attempts.entry(at.nonce).or_default().push(at));
        for parts in attempts.values_mut() {
            parts.sort_by_key(|at| at.first_rank);
            let shared = |at: &Assignment| (at.world_size, at.restarts, at.master_addr.clone());
            assert!(parts.is_sorted_by(|a, b| a.first_rank + 4 <= b.first_rank && shared(a) == shared(b)));
        }
        for host in &world.hosts {
            assert!(host.history.is_sorted_by(|a, b| a.attempt < b.attempt && a.restarts <= b.restarts));
        }
        restarted += usize::from(attempts.len() > 1);
        succeeded +=
            usize::from(world.hosts.iter().flat_map(|host| &host.verdict).any(|verdict| verdict.code == 0));
    }
    assert!(
        restarted > 200 && succeeded > 200,
        "the faults are too mild or too harsh: {restarted}, {succeeded}"
    );
}

/// A job of 16-host slices that meets, loses a worker, meets again and finishes.
fn large_job(hosts: u32) -> World {
    let mut world = World::new(1, hosts, hosts);
    (world.rules.slice_hosts, world.work) = (16, secs(5));
    for host in 0..hosts {
        let at = Time::from_millis(if host == 0 { 0 } else { world.random.below(1000) });
        world.add(at, position(host / 16, host % 16));
    }
    world.fault(3, 5, Fault::WorkerFails);
    world.run();
    assert!(
        world.hosts.iter().all(|host| host.history.len() == 2 && host.verdict == Some(Verdict::default()))
    );
    world
}

#[test]
fn each_of_2048_hosts_costs_what_each_of_64_does() {
    let (small, large) = (large_job(64), large_job(2048));
    assert!((0..2048).all(|host| large.hosts[host].history[1].first_rank == 4 * host as u32));
    // Numbers and names are a digit or two longer.
    assert!(
        large.bytes / 2048 < small.bytes / 64 * 11 / 10,
        "{} and {}",
        small.bytes / 64,
        large.bytes / 2048
    );
}

#[test]
#[ignore = "a measurement, which benches/launcher.py runs"]
fn scaling() {
    for hosts in [128, 512, 2048] {
        let timed = |_| {
            let start = std::time::Instant::now();
            let bytes = large_job(hosts).bytes;
            (start.elapsed(), bytes)
        };
        let (time, bytes) = (0..3).map(timed).min().unwrap();
        println!("scaling {hosts} {} {bytes}", time.as_secs_f64());
    }
}
