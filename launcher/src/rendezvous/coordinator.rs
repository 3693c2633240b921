//! The one place where a job's hosts are counted and its attempts are started, stopped and judged.

mod admission;
mod departures;
mod diagnosis;
mod hangs;
mod judgement;
mod losses;
mod suspects;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tpu_dist_supervision::Stacks;

use self::diagnosis::Setback;
use super::clock::Time;
use super::message::{
    Assignment, Conn, Contact, Excerpt, Hello, Ledger, Order, Report, Stall, Verdict, WARNING_LASTS,
};
use super::news::News;
use super::outcome::Outcome;
use super::restarts::Policy;
use super::roster::{self, Attempt, Candidate};
use super::rules::Rules;
use super::summary;
use crate::text::{count, list, seconds};

/// Added to a silent host's keep-alive timeout and grace, for its ticks, its lingering and its SIGKILL to land.
const FENCE_MARGIN: Duration = Duration::from_secs(2);
/// After this long, a job ends without its report.
const EXPLAIN_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug)]
pub enum Output {
    Send(Conn, Order),
    /// Close the connection, after what was sent on it.
    Close(Conn),
    /// Put this where a successor will find it, then call `handle_saved`.
    Save(Ledger),
    /// Make a report on these flight records, then call `handle_explained`. No worker is running.
    Explain(Vec<Excerpt>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Duty {
    Idle,
    /// It has been sent `Start` and has not answered `Ended`.
    Busy,
    /// Its workers have all succeeded in this attempt.
    Done,
}

struct Host {
    hello: Hello,
    contact: Contact,
    joined: Time,
    heard: Time,
    duty: Duty,
    leaving: bool,
    /// Its ranks in this attempt.
    ranks: Range<u32>,
    stall: Stall,
}

impl Host {
    fn label(&self) -> String {
        roster::label(&self.hello, &self.contact)
    }

    fn fence(&self) -> Duration {
        self.hello.keep_alive_timeout + self.hello.grace + FENCE_MARGIN
    }
}

/// Why an attempt is stopped. Only the first two cost a restart.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Failure,
    Hang,
    Notice,
    Growth,
}

/// The asking for stacks, once in each stall.
enum Survey {
    None,
    Asked { awaited: BTreeSet<Conn>, stacks: Stacks, since: Time },
    Shown,
}

enum Phase {
    Gathering {
        since: Time,
    },
    /// `held` has not been sent yet: the ledger is saved first, and then the first host clears its store.
    Running {
        held: VecDeque<(Conn, Assignment)>,
        size: usize,
    },
    Stopping(Cause),
    /// The job has failed, and its verdict waits for the report.
    Explaining {
        verdict: Box<Verdict>,
        since: Time,
    },
    Over(Option<Arc<Verdict>>),
}

/// Feed it with the `handle_*` methods, `handle_tick` every [`super::TICK`], and drain `poll_output` after
/// each. Once `is_over`, close every connection.
pub struct Coordinator {
    rules: Rules,
    own: Hello,
    seed: [u8; 32],
    phase: Phase,
    hosts: BTreeMap<Conn, Host>,
    conns_by_id: HashMap<u64, Conn>,
    /// Who asked for each fixed position before the first start.
    claims: HashMap<((u32, String), u32), Conn>,
    busy: usize,
    /// Lost hosts that may still run workers: when they will surely have stopped, and their names.
    fences: HashMap<u64, (Time, Arc<str>)>,
    /// The job as of its last start, and the restarts spent up to now.
    ledger: Ledger,
    restarts: u32,
    /// The ledger is saved, so hosts may be told the job's id.
    announced: bool,
    /// While the ledger is being saved: since when, and why the last try failed.
    unsaved: Option<(Time, String)>,
    /// A predecessor's ledger, until one of its hosts comes or a new job starts.
    inherited: Option<Ledger>,
    /// Since when a start, or a larger attempt, has been possible.
    possible_since: Option<Time>,
    /// What went wrong in this attempt, and its workers' flight records.
    setback: Setback,
    excerpts: Vec<Excerpt>,
    outcome: Outcome,
    /// The first announced stop in this attempt, and when a host last relayed SIGUSR1.
    notice: Option<Verdict>,
    warned: Option<Time>,
    survey: Survey,
    /// When this attempt started, and the earliest that the next may.
    started: Time,
    not_before: Time,
    policy: Policy,
    /// How often each host was the first cause of a failure, by its id.
    strikes: HashMap<u64, u32>,
    /// The ranks of this attempt, and those that it goes on without.
    world_size: u32,
    lost_ranks: BTreeSet<u32>,
    some_done: bool,
    /// The host that runs this coordinator has gone.
    own_left: bool,
    waiting: Option<Arc<str>>,
    outputs: VecDeque<Output>,
}

impl Coordinator {
    /// `own` is the host that runs it, and `seed` is random.
    pub fn new(rules: Rules, own: Hello, inherited: Option<Ledger>, seed: [u8; 32], now: Time) -> Self {
        let earlier: Arc<str> = "a host of the last attempt".into();
        let fences = inherited
            .iter()
            .flat_map(|ledger| ledger.running.iter().map(|&id| (id, (now + ledger.fence, earlier.clone()))));
        let job = blake3::keyed_hash(&seed, b"job")
            .as_bytes()
            .iter()
            .fold(0, |id, &byte| id << 8 | u64::from(byte));
        Self {
            fences: fences.collect(),
            phase: Phase::Gathering { since: now },
            hosts: BTreeMap::new(),
            conns_by_id: HashMap::new(),
            claims: HashMap::new(),
            busy: 0,
            ledger: Ledger { job, ..Ledger::default() },
            restarts: 0,
            announced: false,
            unsaved: None,
            possible_since: None,
            setback: Setback::default(),
            excerpts: Vec::new(),
            outcome: Outcome::default(),
            notice: None,
            warned: None,
            survey: Survey::None,
            started: now,
            not_before: now,
            policy: Policy::new(rules.final_codes.clone()),
            strikes: HashMap::new(),
            world_size: 0,
            lost_ranks: BTreeSet::new(),
            some_done: false,
            own_left: false,
            waiting: None,
            outputs: VecDeque::new(),
            rules,
            own,
            seed,
            inherited,
        }
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Over(_))
    }

    pub fn handle_report(&mut self, conn: Conn, report: Report, now: Time) {
        if let Report::Join { hello, contact, job, sent } = report {
            if self.admit(conn, *hello, contact, job, now) {
                self.pong(conn, sent);
                self.advance(now);
            }
            return;
        }
        let Some(host) = self.hosts.get_mut(&conn) else { return };
        host.heard = now;
        match report {
            Report::Join { .. } => {}
            Report::Ping { sent } => return self.pong(conn, sent),
            Report::StoreReady => self.release(usize::MAX),
            Report::Failing(failure) => {
                self.interrupt(&summary::headline(&failure), self.cause_of(&failure));
                self.setback.record([failure]);
            }
            Report::Lost(failure) => self.lose_worker(failure),
            Report::Leaving(departure) => self.note_departure(conn, departure),
            Report::Warned => self.note_warning(now),
            Report::Stall(stall) => self.note_stall(conn, stall),
            Report::Stacks(stacks) => self.note_stacks(conn, &stacks),
            Report::Stragglers(stragglers) => self.announce(News::Stragglers(stragglers)),
            Report::Ended { succeeded, failures, outcome } if host.duty == Duty::Busy => {
                let is_written_off =
                    host.leaving && host.ranks.clone().all(|rank| self.lost_ranks.contains(&rank));
                let done = succeeded && matches!(self.phase, Phase::Running { .. });
                host.duty = if done { Duty::Done } else { Duty::Idle };
                let reason = format!("the workers on {} stopped", host.label());
                self.busy -= 1;
                self.some_done |= done;
                self.setback.record(failures);
                if is_written_off {
                    let ending = format!("on this host, {}", outcome.describe());
                    self.send(conn, Order::Finish(Arc::new(Verdict { ending, ..Verdict::default() })));
                }
                self.outcome.merge(*outcome);
                if !done && !is_written_off {
                    self.interrupt(&reason, Cause::Failure);
                }
            }
            Report::Records(excerpts) if host.duty == Duty::Busy => self.excerpts.extend(excerpts),
            Report::Records(_) | Report::Ended { .. } => {}
        }
        self.advance(now);
    }

    pub fn handle_saved(&mut self, attempts: u32) {
        if attempts == self.ledger.attempts {
            self.announced = true;
            // The same ledger may be saved again.
            if self.unsaved.take().is_some() {
                self.release(1);
            }
        }
    }

    /// A try to save the ledger has failed, and another follows.
    pub fn handle_not_saved(&mut self, why: String) {
        if let Some((_, known)) = &mut self.unsaved {
            *known = why;
        }
    }

    pub fn handle_explained(&mut self, report: Option<String>) {
        if let Phase::Explaining { verdict, .. } = &mut self.phase {
            let verdict = Verdict { report, ..std::mem::take(verdict) };
            self.finish(verdict);
        }
    }

    pub fn handle_disconnect(&mut self, conn: Conn, now: Time) {
        self.remove(conn, "closed its connection");
        self.advance(now);
    }

    pub fn handle_tick(&mut self, now: Time) {
        let silent = |host: &Host| {
            host.hello.id != self.own.id && now.saturating_sub(host.heard) > host.hello.keep_alive_timeout
        };
        let silent: Vec<_> = self
            .hosts
            .iter()
            .filter(|(_, host)| silent(host))
            .map(|(&conn, host)| (conn, host.hello.keep_alive_timeout))
            .collect();
        for (conn, keep_alive_timeout) in silent {
            self.remove(conn, &format!("has been silent for {}", seconds(keep_alive_timeout)));
        }
        if matches!(self.phase, Phase::Explaining { since, .. } if now >= since + EXPLAIN_TIMEOUT) {
            self.handle_explained(None);
        }
        if matches!(self.phase, Phase::Running { .. })
            && self.unsaved.as_ref().is_some_and(|(since, _)| now >= *since + self.rules.join_timeout)
        {
            self.give_up();
        }
        self.warned.take_if(|warned| now >= *warned + WARNING_LASTS);
        self.watch_progress(now);
        self.dismiss_spares();
        self.fences.retain(|_, (until, _)| *until > now);
        self.advance(now);
        self.review(now);
        self.waiting = self.describe_wait().map(Arc::from);
    }

    fn send(&mut self, conn: Conn, order: Order) {
        self.outputs.push_back(Output::Send(conn, order));
    }

    fn broadcast(&mut self, order: &Order) {
        self.outputs.extend(self.hosts.keys().map(|&conn| Output::Send(conn, order.clone())));
    }

    fn announce(&mut self, news: News) {
        self.broadcast(&Order::News(Arc::new(news)));
    }

    fn pong(&mut self, conn: Conn, sent: Time) {
        let job = self.announced.then_some(self.ledger.job);
        self.send(conn, Order::Pong { sent, job, waiting: self.waiting.clone() });
    }

    fn candidates(&self) -> impl Iterator<Item = Candidate<'_>> {
        let staying = self.hosts.iter().filter(|(_, host)| !host.leaving);
        staying.map(|(&conn, Host { hello, contact, .. })| Candidate {
            conn,
            hello,
            contact,
            own: hello.id == self.own.id,
        })
    }

    /// Whether the attempt cannot succeed without this host.
    fn is_needed(&self, conn: Conn) -> bool {
        let is_held = matches!(&self.phase, Phase::Running { held, .. } if held.iter().any(|(other, _)| *other == conn));
        is_held || self.hosts.get(&conn).is_some_and(|host| host.duty == Duty::Busy)
    }

    fn remove(&mut self, conn: Conn, why: &str) {
        let Some(host) = self.hosts.get(&conn) else { return };
        let reason = format!("{} {why}", host.label());
        let needed = !host.leaving && self.is_needed(conn) && !self.do_without_host(conn, &reason);
        let Some(host) = self.hosts.remove(&conn) else { return };
        self.conns_by_id.remove(&host.hello.id);
        self.outputs.push_back(Output::Close(conn));
        if host.duty == Duty::Busy {
            self.busy -= 1;
            self.outcome.fates.lost.extend(host.ranks.clone());
            self.fences.insert(host.hello.id, (host.heard + host.fence(), host.label().into()));
        }
        if needed {
            self.lose(reason);
        }
        self.own_left |= host.hello.id == self.own.id;
    }

    fn lose(&mut self, reason: String) {
        self.interrupt(&reason, Cause::Failure);
        self.setback.losses.push(reason);
    }

    /// Ends the running attempt, if there is one.
    fn interrupt(&mut self, reason: &str, cause: Cause) {
        if matches!(self.phase, Phase::Running { .. }) {
            let after_failure = matches!(cause, Cause::Failure | Cause::Hang);
            self.phase = Phase::Stopping(cause);
            self.setback.reason = reason.to_owned();
            self.broadcast(&Order::Stop { reason: reason.into(), after_failure });
        }
    }

    fn release(&mut self, most: usize) {
        let Phase::Running { held, .. } = &mut self.phase else { return };
        for (conn, assignment) in held.drain(..most.min(held.len())) {
            if let Some(host) = self.hosts.get_mut(&conn) {
                (host.duty, host.stall) = (Duty::Busy, Stall::Moving);
                host.ranks = assignment.first_rank..assignment.first_rank + host.hello.workers;
                self.busy += 1;
                self.outputs.push_back(Output::Send(conn, Order::Start(Box::new(assignment))));
            }
        }
    }

    /// The steps that must not wait for a tick. Until one is due, this takes constant time.
    fn advance(&mut self, now: Time) {
        match &self.phase {
            Phase::Running { held, .. } if self.busy == 0 && held.is_empty() => {
                let verdict = self.success();
                self.finish(verdict);
            }
            Phase::Stopping(cause) if self.busy == 0 => self.judge(*cause, now),
            // It stays while workers stop, so that a successor need not wait for hosts that are going too.
            Phase::Gathering { .. } | Phase::Running { .. } if self.own_left => {
                if matches!(self.phase, Phase::Gathering { .. }) {
                    (self.ledger.restarts, self.ledger.is_settled) = (self.restarts, true);
                }
                self.phase = Phase::Over(None);
                self.save_outcome(None);
            }
            Phase::Gathering { .. }
                if self.hosts.len() >= self.rules.max_hosts as usize && self.fences.is_empty() =>
            {
                self.review(now);
            }
            _ => {}
        }
    }

    /// Looks over all hosts, to start, to grow or to give up.
    fn review(&mut self, now: Time) {
        let (floor, since) = match self.phase {
            Phase::Gathering { since } => (self.rules.min_hosts as usize, Some(since)),
            Phase::Running { size, .. } if !self.some_done && self.hosts.len() > size => (size + 1, None),
            _ => return self.possible_since = None,
        };
        let chosen = roster::select(self.candidates(), &self.rules).len();
        if chosen < floor {
            self.possible_since = None;
            if since.is_some_and(|since| now >= since + self.rules.join_timeout) {
                self.give_up();
            }
            return;
        }
        let last_call = *self.possible_since.get_or_insert(now) + self.rules.last_call;
        let complete = chosen == self.rules.max_hosts as usize || now >= last_call;
        let own_stays = self.conns_by_id.get(&self.own.id).is_some_and(|conn| !self.hosts[conn].leaving);
        if since.is_none() && complete {
            self.interrupt(&format!("the job grows to {chosen} hosts"), Cause::Growth);
        // A restart does not wait for more hosts: letting them in later costs no restart.
        } else if since.is_some()
            && (complete || self.ledger.attempts > 0)
            && self.fences.is_empty()
            && own_stays
            && now >= self.not_before
        {
            self.start(now);
        }
    }

    fn give_up(&mut self) {
        let (waited, awaited) = (seconds(self.rules.join_timeout), self.describe_wait().unwrap_or_default());
        self.finish(Verdict::error(format!(
            "gave up after {waited} (join_timeout) of waiting for {awaited}"
        )));
    }

    fn start(&mut self, now: Time) {
        (self.ledger.restarts, self.ledger.is_settled) = (self.restarts, false);
        let Ledger { job, attempts: number, restarts, .. } = self.ledger;
        let nonce = *blake3::keyed_hash(&self.seed, &number.to_le_bytes()).as_bytes();
        let (chosen, benched) = self.choose_hosts();
        let assignments = roster::assign(&chosen, &self.rules, &Attempt { job, number, restarts, nonce });
        let held: VecDeque<_> = chosen.iter().map(|host| host.conn).zip(assignments).collect();
        let hosts = || held.iter().map(|(conn, _)| &self.hosts[conn]);
        self.ledger.running = hosts().map(|host| host.hello.id).collect();
        self.ledger.fence = hosts().map(Host::fence).max().unwrap_or_default();
        self.ledger.attempts += 1;
        self.world_size = hosts().map(|host| host.hello.workers).sum();
        self.lost_ranks.clear();
        (self.started, self.warned, self.survey) = (now, None, Survey::None);
        for conn in benched {
            if !self.hosts[&conn].ranks.is_empty() {
                let host = self.hosts[&conn].label();
                let note = format!("{host} gives way to a spare, as it was the first cause more than once");
                self.broadcast(&Order::Note(note.into()));
            }
        }
        self.hosts.values_mut().for_each(|host| host.ranks = 0..0);
        self.outputs.push_back(Output::Save(self.ledger.clone()));
        self.unsaved = Some((now, "no answer".to_owned()));
        self.phase = Phase::Running { size: held.len(), held };
        (self.inherited, self.possible_since, self.waiting) = (None, None, None);
    }

    fn diagnose(&self) -> Verdict {
        let host_of = |rank| self.hosts.values().find(|host| host.ranks.contains(&rank));
        self.setback.diagnose(&self.lost_ranks, |rank| Some(&host_of(rank)?.hello.name))
    }

    /// Ends the job, once the report on its flight records is there.
    fn fail(&mut self, verdict: Verdict, excerpts: Vec<Excerpt>, now: Time) {
        if excerpts.is_empty() {
            return self.finish(verdict);
        }
        self.outputs.push_back(Output::Explain(excerpts));
        self.phase = Phase::Explaining { verdict: Box::new(verdict), since: now };
    }

    fn finish(&mut self, verdict: Verdict) {
        if !self.is_over() {
            self.save_outcome(Some(verdict.clone()));
            let verdict = Arc::new(verdict);
            self.broadcast(&Order::Finish(verdict.clone()));
            self.phase = Phase::Over(Some(verdict));
        }
    }

    /// Tells a successor which hosts it need not wait for, and hosts that come back how the job ended.
    fn save_outcome(&mut self, verdict: Option<Verdict>) {
        if self.ledger.attempts == 0 {
            return;
        }
        let is_busy = |id| self.conns_by_id.get(id).is_some_and(|conn| self.hosts[conn].duty == Duty::Busy);
        let running = self.ledger.running.iter().filter(|id| self.fences.contains_key(id) || is_busy(*id));
        let ledger = Ledger { running: running.copied().collect(), verdict, ..self.ledger.clone() };
        self.outputs.push_back(Output::Save(ledger));
    }

    fn describe_wait(&self) -> Option<String> {
        let busy = || list(self.hosts.values().filter(|host| host.duty == Duty::Busy).map(Host::label));
        Some(match &self.phase {
            Phase::Gathering { .. } if self.possible_since.is_none() => {
                let absent = roster::absent(self.candidates(), &self.rules);
                match self.rules.movable && !self.own.has_job_id {
                    true => format!(
                        "{absent}. With no --rdzv-id, only the same script and arguments make one job"
                    ),
                    false => absent,
                }
            }
            Phase::Gathering { .. } => match self.fences.values().max() {
                Some((_, name)) => format!("{name} to have stopped its workers, as it cannot be asked"),
                None if self.ledger.attempts > 0 => return None,
                None => {
                    format!("more hosts, for up to {} (last_call_timeout)", seconds(self.rules.last_call))
                }
            },
            Phase::Running { .. } if self.unsaved.is_some() => {
                format!("etcd to record the job's next attempt ({})", self.unsaved.as_ref()?.1)
            }
            Phase::Running { .. } if self.some_done => format!("the workers on {} to finish", busy()),
            Phase::Running { size, .. } if self.hosts.len() > *size => {
                format!("a place in the job, which runs on {}", count(size, "host"))
            }
            Phase::Stopping(_) => format!("the workers on {} to stop", busy()),
            Phase::Explaining { .. } => "the report on the flight records".to_owned(),
            Phase::Running { .. } | Phase::Over(_) => return None,
        })
    }
}
