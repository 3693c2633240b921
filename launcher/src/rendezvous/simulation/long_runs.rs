//! Stories of notices, hangs and failures that keep coming.

use super::*;

impl World {
    fn hangs(&self, host: usize) -> Vec<(bool, &str)> {
        let hangs = self.hosts[host].news.iter().filter_map(|news| match news {
            News::Hang { is_fatal, stacks, .. } => Some((*is_fatal, stacks.as_str())),
            _ => None,
        });
        hangs.collect()
    }
}

#[test]
fn a_notice_spends_no_restart_even_if_it_is_the_coordinators() {
    for (seed, movable, noticed) in
        (0..20).flat_map(|seed| [(seed, false, 1), (seed, true, 0), (seed, true, 1)])
    {
        let mut world = World::of(2, 3, 3);
        (world.random, world.rules.movable, world.rules.max_restarts) = (Random(seed), movable, 0);
        world.fault(10, noticed, Fault::Terminate);
        world.run();
        assert_eq!((world.attempts(2), world.verdict(2).code), (vec![(3, 0), (2, 0)], 0));
        assert_eq!(
            (world.verdict(noticed).code, &*world.verdict(noticed).ending),
            (143, "every rank finished by itself")
        );
    }
}

#[test]
fn too_few_hosts_after_a_notice_wait_only_if_the_job_has_restarts() {
    for (seed, restarts, noticed, attempts, code) in
        (0..20).flat_map(|seed| [(seed, 0, 1, 1, 143), (seed, 1, 1, 2, 0), (seed, 1, 0, 1, 143)])
    {
        let mut world = World::of(3, 3, 3);
        (world.random, world.rules.max_restarts) = (Random(seed), restarts);
        world.fault(10, noticed, Fault::Terminate);
        world.add(secs(60), ANYWHERE);
        world.run();
        assert_eq!((world.attempts(2), world.verdict(2).code), (vec![(3, 0); attempts], code));
        assert!(attempts > 1 || world.hosts.iter().all(|host| host.idle_since < world.hosts[noticed].exited));
    }
}

#[test]
fn ranks_that_take_notice_all_stop_though_the_job_may_lose_workers() {
    let mut world = World::of(2, 3, 3);
    (world.rules.max_lost_workers, world.takes_notice) = (4, true);
    world.fault(10, 2, Fault::Terminate);
    world.run();
    assert_eq!((world.attempts(0), world.verdict(0)), (vec![(3, 0), (2, 0)], &Verdict::default()));
}

#[test]
fn a_failure_is_free_only_soon_after_a_warning() {
    for (fails_at, restarts) in [(20, 0), (700, 1)] {
        let mut world = World::of(2, 2, 2);
        world.work = secs(800);
        world.fault(10, 0, Fault::Warn);
        world.fault(fails_at, 1, Fault::WorkerFails);
        world.run();
        assert_eq!(world.attempts(0), [(2, 0), (2, restarts)]);
    }
}

#[test]
fn stacks_are_shown_once_for_each_stall_of_all_hosts() {
    let mut world = World::of(2, 2, 2);
    let (moving, stalled) = (Stall::Moving, Stall::Stalled);
    for (at, host, stall) in [
        (5, 0, stalled),
        (10, 0, moving),
        (15, 1, stalled),
        (20, 0, stalled),
        (60, 1, moving),
        (70, 1, stalled),
    ] {
        world.fault(at, host, Fault::Stall(stall));
    }
    world.run();
    assert_eq!(world.hangs(1), [(false, "  ranks 0-7:\n    in the loader"); 2]);
    assert_eq!((world.attempts(0).len(), world.verdict(0).code), (1, 0));
}

#[test]
fn a_hang_timeout_spends_a_restart_unless_the_whole_job_is_suspended() {
    for (other, attempts) in [(Stall::TimedOut, &[(2, 0), (2, 1)][..]), (Stall::Suspended, &[(2, 0)])] {
        let mut world = World::of(2, 2, 2);
        world.rules.hang_timeout = Some(secs(5));
        world.fault(10, 0, Fault::Stall(Stall::Suspended));
        world.fault(10, 1, Fault::Stall(other));
        world.run();
        assert_eq!((&world.attempts(0)[..], world.hangs(0).len()), (attempts, attempts.len() - 1));
    }
}

#[test]
fn restarts_back_off() {
    let mut world = World::of(1, 1, 1);
    world.rules.max_restarts = 8;
    (1..900).for_each(|at| world.fault(at, 0, Fault::WorkerFails));
    world.run();
    let Host { starts, .. } = &world.hosts[0];
    assert_eq!(starts.len(), 9);
    for (pair, delay) in starts.windows(2).zip([0, 1, 2, 4, 8, 16, 32, 60]) {
        assert!((secs(delay)..secs(delay + 2) + GRACE).contains(&(pair[1] - pair[0])), "{starts:?}");
    }
}

#[test]
fn a_host_that_is_the_cause_twice_gives_way_only_to_a_spare() {
    for (hosts, attempts) in [(3, 2), (2, 3)] {
        let mut world = World::new(1, 2, 2);
        world.add(Time::ZERO, position(0, 0));
        (1..hosts).for_each(|host| _ = world.add(secs(5 * (host - 1)), position(1, 0)));
        world.fault(10, 1, Fault::WorkerFails);
        world.fault(60, 1, Fault::WorkerFails);
        world.run();
        assert_eq!(
            (world.attempts(0).len(), world.attempts(1).len(), world.verdict(1).code),
            (3, attempts, 0)
        );
        assert_eq!(
            world.hosts[0].said.iter().any(|line| line.contains("host1 [10.0.0.2] gives way")),
            hosts == 3
        );
    }
}
