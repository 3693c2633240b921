//! Many hosts on a simulated clock and network. Whatever happens to them, two attempts never overlap.

mod long_runs;
mod scenarios;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use tpu_dist_supervision::Stacks;

use super::*;

const KEEP_ALIVE_TIMEOUT: Time = Time::from_secs(15);
const GRACE: Time = Time::from_secs(30);
/// How long a lease in the simulated etcd outlives its holder's last sign of life.
const LEASE: Time = Time::from_secs(15);

fn secs(seconds: u64) -> Time {
    Time::from_secs(seconds)
}

const ANYWHERE: Position = Position::Free { hint: None };

fn position(slice: u32, index: u32) -> Position {
    Position::Fixed { slice: (slice, String::new()), index }
}

/// SplitMix64, so that a seed gives the same run everywhere.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e3779b97f4a7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58476d1ce4e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d049bb133111eb);
        (mixed ^ mixed >> 31) % bound
    }
}

enum Event {
    Tick,
    Boot(usize),
    Dial(usize),
    /// `None` is the connection closing.
    ToCoordinator(usize, Conn, Option<Report>),
    ToMember(usize, Conn, Option<Order>),
    /// The workers of this host and attempt are gone, and whether they had succeeded.
    WorkersGone(usize, u32, bool),
    Fault(usize, Fault),
}

#[derive(Debug, Clone, Copy)]
enum Fault {
    WorkerFails,
    /// With this code, and whether `should_stop` had turned true.
    WorkerExits(i32, bool),
    /// The machine vanishes, workers and all, and tells nobody.
    PowerOff,
    Terminate,
    /// The host gets SIGUSR1.
    Warn,
    /// Its workers are in this state until their attempt ends.
    Stall(Stall),
    CutOff(Time),
}

struct Host {
    hello: Hello,
    member: Option<Member>,
    conn: Option<Conn>,
    cut_until: Time,
    running: Option<Assignment>,
    stopping: bool,
    history: Vec<Assignment>,
    /// When it started each attempt, when its last workers ended, and when it exited.
    starts: Vec<Time>,
    idle_since: Time,
    exited: Time,
    said: Vec<String>,
    news: Vec<News>,
    verdict: Option<Verdict>,
}

struct Leader {
    host: usize,
    coordinator: Coordinator,
    conns: BTreeMap<Conn, usize>,
    lease_ends: Time,
}

struct World {
    rules: Rules,
    hosts: Vec<Host>,
    leader: Option<Leader>,
    /// With `rules.movable`: when the key in etcd is free again, and the ledger beside it.
    vacant_at: Time,
    ledger: Option<Ledger>,
    /// How long workers need to succeed.
    work: Time,
    takes_notice: bool,
    now: Time,
    events: BTreeMap<(Time, u64), Event>,
    counter: u64,
    random: Random,
    /// The attempt that runs, and on how many hosts.
    live: Option<([u8; 32], usize)>,
    gone: usize,
    bytes: usize,
}

impl World {
    fn new(seed: u64, min_hosts: u32, max_hosts: u32) -> Self {
        let rules = Rules {
            min_hosts,
            max_hosts,
            slice_hosts: 1,
            max_restarts: 3,
            max_lost_workers: 0,
            final_codes: Vec::new(),
            hang_warning: secs(600),
            hang_timeout: None,
            join_timeout: secs(120),
            last_call: secs(5),
            movable: false,
            names: Vec::new(),
        };
        Self {
            rules,
            hosts: Vec::new(),
            leader: None,
            vacant_at: Time::ZERO,
            ledger: None,
            work: secs(100),
            takes_notice: false,
            now: Time::ZERO,
            events: BTreeMap::from([((Time::ZERO, 0), Event::Tick)]),
            counter: 0,
            random: Random(seed),
            live: None,
            gone: 0,
            bytes: 0,
        }
    }

    fn of(min_hosts: u32, max_hosts: u32, present: u32) -> Self {
        let mut world = Self::new(1, min_hosts, max_hosts);
        (0..present).for_each(|_| _ = world.add(Time::ZERO, ANYWHERE));
        world
    }

    fn fault(&mut self, at: u64, host: usize, fault: Fault) {
        self.schedule(secs(at), Event::Fault(host, fault));
    }

    /// The hosts and the restart count of each attempt that this host ran.
    fn attempts(&self, host: usize) -> Vec<(u32, u32)> {
        self.hosts[host].history.iter().map(|at| (at.hosts, at.restarts)).collect()
    }

    fn verdict(&self, host: usize) -> &Verdict {
        self.hosts[host].verdict.as_ref().unwrap()
    }

    fn add(&mut self, at: Time, position: Position) -> &mut Hello {
        let index = self.hosts.len();
        let hello = Hello {
            id: index as u64,
            name: format!("host{index}"),
            terms: [("version".to_owned(), "1".to_owned())].into(),
            has_job_id: true,
            addresses: Vec::new(),
            position,
            workers: 4,
            role: "default".to_owned(),
            keep_alive_timeout: KEEP_ALIVE_TIMEOUT,
            grace: GRACE,
            master_name: None,
            platform_name: None,
        };
        self.hosts.push(Host {
            hello,
            member: None,
            conn: None,
            cut_until: Time::ZERO,
            running: None,
            stopping: false,
            history: Vec::new(),
            starts: Vec::new(),
            idle_since: Time::ZERO,
            exited: Time::ZERO,
            said: Vec::new(),
            news: Vec::new(),
            verdict: None,
        });
        self.schedule(at, Event::Boot(index));
        &mut self.hosts[index].hello
    }

    fn schedule(&mut self, delay: Time, event: Event) {
        self.counter += 1;
        self.events.insert((self.now + delay, self.counter), event);
    }

    /// Each host has its own fixed delay, so that a connection keeps its order.
    fn post(&mut self, host: usize, event: Event) {
        self.schedule(Time::from_millis(1 + (host as u64 * 7) % 40), event);
    }

    /// Runs until every host has exited.
    fn run(&mut self) {
        while self.gone < self.hosts.len() {
            let ((at, _), event) = self.events.pop_first().unwrap();
            self.now = at;
            assert!(at < secs(3600), "the job never ends");
            self.handle(event);
            self.drain_leader();
        }
    }

    fn reachable(&self, host: usize) -> bool {
        let up = |host: usize| self.now >= self.hosts[host].cut_until;
        self.leader.as_ref().is_some_and(|leader| leader.host == host || (up(leader.host) && up(host)))
    }

    fn handle(&mut self, event: Event) {
        let now = self.now;
        match event {
            Event::Tick => {
                self.schedule(TICK, Event::Tick);
                self.tick_leader();
                (0..self.hosts.len())
                    .for_each(|host| self.with_member(host, |member| member.handle_tick(now)));
            }
            Event::Boot(host) => {
                let limits = Limits {
                    ping_interval: secs(5),
                    connect_timeout: secs(120),
                    reconnect_timeout: secs(120),
                };
                self.hosts[host].member = Some(Member::new(self.hosts[host].hello.clone(), limits, now));
                self.with_member(host, |_| {});
            }
            Event::Dial(host) => self.dial(host),
            Event::ToCoordinator(host, conn, report) => {
                let reachable = self.reachable(host);
                let Some(leader) = self.leader.as_mut().filter(|leader| leader.conns.contains_key(&conn))
                else {
                    return;
                };
                match report {
                    // TCP never skips a message, so one that is lost takes the rest of its connection along.
                    _ if !reachable => _ = leader.conns.remove(&conn),
                    Some(report) => leader.coordinator.handle_report(conn, report, now),
                    None => leader.coordinator.handle_disconnect(conn, now),
                }
            }
            Event::ToMember(host, conn, order) if self.hosts[host].conn == Some(conn) => match order {
                Some(order) => self.with_member(host, |member| member.handle_order(order, now)),
                None => self.with_member(host, |member| member.handle_disconnect("closed", now)),
            },
            Event::WorkersGone(host, attempt, succeeded)
                if self.hosts[host].running.as_ref().is_some_and(|at| at.attempt == attempt)
                    && succeeded != self.hosts[host].stopping =>
            {
                self.end_workers(host);
                self.with_member(host, |member| {
                    member.handle_ended(succeeded, Vec::new(), Outcome::default(), now)
                });
            }
            Event::Fault(host, fault) if self.hosts[host].member.is_some() => self.inflict(host, fault),
            Event::ToMember(..) | Event::WorkersGone(..) | Event::Fault(..) => {}
        }
    }

    fn inflict(&mut self, host: usize, fault: Fault) {
        let now = self.now;
        match fault {
            Fault::WorkerFails => self.inflict(host, Fault::WorkerExits(7, false)),
            Fault::WorkerExits(code, is_after_notice) => {
                let Some(at) = self.hosts[host].running.as_ref().filter(|_| !self.hosts[host].stopping)
                else {
                    return;
                };
                let failure = Failure {
                    rank: at.first_rank,
                    local_rank: 0,
                    host: format!("host{host}"),
                    pid: None,
                    how: format!("exited with code {code}"),
                    code,
                    is_after_notice,
                    at: self.now,
                    message: String::new(),
                    trace: String::new(),
                    blame: None,
                };
                self.stop_workers(host);
                self.with_member(host, |member| member.handle_failure(failure));
            }
            Fault::Terminate => {
                self.stop_workers(host);
                let (why, takes_notice) = ("was stopped by SIGTERM".to_owned(), self.takes_notice);
                let departure = Departure { why, code: 143, is_announced: true, takes_notice };
                self.with_member(host, |member| member.handle_leave(departure, now));
            }
            Fault::Warn => self.with_member(host, |member| member.handle_warning(false, now)),
            Fault::Stall(stall) => self.with_member(host, |member| member.handle_stall(stall)),
            Fault::PowerOff => {
                self.end_workers(host);
                self.leader.take_if(|leader| leader.host == host);
                self.hosts[host].member = None;
                self.gone += 1;
            }
            Fault::CutOff(duration) => self.hosts[host].cut_until = self.now + duration,
        }
    }

    fn tick_leader(&mut self) {
        let Some(leader) = &mut self.leader else { return };
        if self.now >= self.hosts[leader.host].cut_until {
            (leader.lease_ends, self.vacant_at) = (self.now + LEASE, self.now + LEASE);
        }
        if self.rules.movable && self.now >= leader.lease_ends {
            return self.close_leader();
        }
        leader.coordinator.handle_tick(self.now);
    }

    fn close_leader(&mut self) {
        let conns = self.leader.as_ref().map(|leader| leader.conns.clone()).unwrap_or_default();
        conns.into_iter().for_each(|(conn, host)| self.deliver(host, conn, None));
        self.leader = None;
    }

    fn deliver(&mut self, host: usize, conn: Conn, order: Option<Order>) {
        if self.reachable(host) {
            self.post(host, Event::ToMember(host, conn, order));
        } else if let Some(leader) = &mut self.leader {
            leader.conns.remove(&conn);
        }
    }

    fn dial(&mut self, host: usize) {
        let now = self.now;
        if self.hosts[host].member.is_none() {
            return;
        }
        let elected = if self.rules.movable { now >= self.hosts[host].cut_until } else { host == 0 };
        if self.leader.is_none() && elected && now >= self.vacant_at {
            let seed = std::array::from_fn(|_| self.random.below(256) as u8);
            let (own, ledger) = (self.hosts[host].hello.clone(), self.ledger.clone());
            let coordinator = Coordinator::new(self.rules.clone(), own, ledger, seed, now);
            self.leader = Some(Leader { host, coordinator, conns: BTreeMap::new(), lease_ends: now + LEASE });
            self.vacant_at = now + LEASE;
        }
        let reachable = self.reachable(host);
        let Some(leader) = self.leader.as_mut().filter(|_| reachable) else {
            return self.schedule(Time::from_millis(500), Event::Dial(host));
        };
        self.counter += 1;
        leader.conns.insert(self.counter, host);
        self.hosts[host].conn = Some(self.counter);
        let address = |host: usize| Ipv4Addr::from(0x0a00_0001 + host as u32).into();
        let (contact, remote) = (
            Contact { addr: address(host), store_port: 1, via: address(leader.host) },
            (leader.host != host).then(|| format!("host{}", leader.host)),
        );
        self.with_member(host, |member| member.handle_connected(contact, remote, now));
    }

    fn drain_leader(&mut self) {
        while let Some(leader) = &mut self.leader {
            match leader.coordinator.poll_output() {
                Some(Output::Send(conn, order)) => {
                    self.bytes += serde_json::to_vec(&order).unwrap().len();
                    if let Some(&host) = leader.conns.get(&conn) {
                        self.deliver(host, conn, Some(order));
                    }
                }
                Some(Output::Close(conn)) => {
                    if let Some(host) = leader.conns.remove(&conn) {
                        self.deliver(host, conn, None);
                    }
                }
                // Cut off from etcd, it cannot save. The real driver would retry; this one loses its lease.
                Some(Output::Save(_))
                    if self.rules.movable && self.now < self.hosts[leader.host].cut_until =>
                {
                    self.close_leader()
                }
                Some(Output::Save(ledger)) => {
                    leader.coordinator.handle_saved(ledger.attempts);
                    self.ledger = Some(ledger);
                }
                Some(Output::Explain(_)) => unreachable!("these workers write no flight records"),
                None if leader.coordinator.is_over() => {
                    self.close_leader();
                    self.vacant_at = if self.rules.movable { self.now } else { Time::MAX };
                }
                None => return,
            }
        }
    }

    fn with_member(&mut self, host: usize, input: impl FnOnce(&mut Member)) {
        self.hosts[host].member.as_mut().map(input);
        while let Some(action) = self.hosts[host].member.as_mut().and_then(Member::poll_action) {
            match action {
                Action::Connect => self.schedule(Time::from_millis(50), Event::Dial(host)),
                Action::Disconnect => self.hang_up(host),
                Action::Send(report) => {
                    self.bytes += serde_json::to_vec(&report).unwrap().len();
                    self.post(host, Event::ToCoordinator(host, self.hosts[host].conn.unwrap(), Some(report)));
                }
                Action::Start(at) => self.start_workers(host, *at),
                Action::Stop(_) => self.stop_workers(host),
                Action::Warn => unreachable!("these workers never say that they take notice"),
                Action::Dump => {
                    let first_rank = self.hosts[host].running.as_ref().unwrap().first_rank;
                    let mut stacks = Stacks::default();
                    stacks.add(first_rank..first_rank + 4, "in the loader".to_owned());
                    self.hosts[host].member.as_mut().unwrap().handle_stacks(stacks);
                }
                Action::Record(news) => self.hosts[host].news.push(News::clone(&news)),
                Action::Say(text) => self.hosts[host].said.push(text),
                Action::Exit(verdict) => {
                    assert!(self.hosts[host].running.is_none(), "host{host} exits and leaves its workers");
                    self.hang_up(host);
                    self.hosts[host].exited = self.now;
                    (self.hosts[host].member, self.hosts[host].verdict) = (None, Some(verdict));
                    self.gone += 1;
                }
            }
        }
    }

    fn hang_up(&mut self, host: usize) {
        if let Some(conn) = self.hosts[host].conn.take() {
            self.post(host, Event::ToCoordinator(host, conn, None));
        }
    }

    fn start_workers(&mut self, host: usize, at: Assignment) {
        let (nonce, hosts) = self.live.get_or_insert((at.nonce, 0));
        assert!(*nonce == at.nonce, "host{host} starts attempt {} while another still runs", at.attempt);
        *hosts += 1;
        assert!((self.rules.min_hosts..=self.rules.max_hosts).contains(&at.hosts));
        assert!(at.hosts.is_multiple_of(self.rules.slice_hosts) && at.restarts <= self.rules.max_restarts);
        self.schedule(self.work, Event::WorkersGone(host, at.attempt, true));
        let host = &mut self.hosts[host];
        host.history.push(at.clone());
        host.starts.push(self.now);
        (host.running, host.stopping) = (Some(at), false);
    }

    /// Half of the time, workers use their whole grace period.
    fn stop_workers(&mut self, host: usize) {
        let Some(attempt) = self.hosts[host].running.as_ref().map(|at| at.attempt) else { return };
        if !std::mem::replace(&mut self.hosts[host].stopping, true) {
            let delay =
                if self.random.below(2) == 0 { GRACE } else { Time::from_millis(self.random.below(2000)) };
            self.schedule(delay, Event::WorkersGone(host, attempt, false));
        }
    }

    fn end_workers(&mut self, host: usize) {
        if self.hosts[host].running.take().is_some() {
            self.hosts[host].idle_since = self.now;
            self.live = self.live.filter(|(_, hosts)| *hosts > 1).map(|(nonce, hosts)| (nonce, hosts - 1));
        }
    }
}
