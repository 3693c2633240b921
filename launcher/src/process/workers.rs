//! The workers of one attempt, from their start until the last of their descendants is gone.

mod stopping;
mod watching;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior, sleep_until, timeout};
use tpu_dist_settings::vars;
use tpu_dist_supervision::Stacks;

use super::failure::examine;
use super::progress::Progress;
use super::ranks::Ranks;
use super::spawn::spawn;
use super::tree::{self, Exit, Tree};
use super::worker::{Fate, Worker};
use crate::flight::{self, Record};
use crate::output::{Pump, say_lost};
use crate::plan::{AttemptPaths, Plan};
use crate::rendezvous::{
    Assignment, DIED_OF_WARNING, Excerpt, Failure, Fates, Outcome, Raised, Stall, Stragglers, TICK,
    WARNING_LASTS,
};
use crate::text::seconds;

/// After a failure, ranks that use tpu_dist get this long to notice it and write their flight records. What
/// the workers leave behind gets as long to end by itself.
const LINGER: Duration = Duration::from_secs(1);
/// For the last messages of a worker that has failed. A child that it forked may keep its connection open.
const LAST_MESSAGES: Duration = Duration::from_millis(100);
/// How long ranks have to answer with their stacks.
const STACK_TIMEOUT: Duration = Duration::from_millis(2500);
/// For the last output to reach a slow disk.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);
/// A disk that takes longer over the flight records is left alone.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// A shell's code for a command that could not be run.
const CANNOT_RUN: i32 = 126;

pub enum Request {
    /// Pass the signal to each rank, and carry on.
    Relay(Signal),
    /// Pass SIGUSR1 to the ranks that call `should_stop`, which have missed it.
    Warn,
    /// Send the signal to the ranks and then to the rest, and kill what is left after the grace period.
    Stop(Signal),
    StopAfterFailure,
    /// The same, with little time before the signal.
    Abandon,
    Kill,
    /// Have the ranks write flight records, answer with `Stacks`, and carry on.
    Dump,
}

pub enum WorkerEvent {
    FirstFailure(Failure),
    /// Under `--max-lost-workers`, a worker has failed and the others go on until they are told to stop.
    Lost(Failure),
    Stacks(Stacks),
    Stragglers(Stragglers),
    /// In a job of several hosts, just before `Ended`.
    Records(Vec<Excerpt>),
    Ended {
        succeeded: bool,
        failures: Vec<Failure>,
        outcome: Outcome,
    },
}

/// How the workers are getting on.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub stall: Stall,
    /// The time since their last progress, and the time that they have trained if they have begun.
    pub idle: Duration,
    pub trained: Option<Duration>,
    /// A rank has called `should_stop`.
    pub takes_notice: bool,
}

/// The agent's handle on a running attempt.
pub struct Workers {
    pub requests: mpsc::UnboundedSender<Request>,
    pub events: mpsc::UnboundedReceiver<WorkerEvent>,
    pub activity: watch::Receiver<Activity>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Running,
    Lingering,
    /// The signal waits for the ranks' stacks.
    Dumping(Signal),
    /// `is_swept` once every descendant has had the signal.
    Grace {
        signal: Signal,
        until: Instant,
        is_swept: bool,
    },
    Killing {
        since: Instant,
    },
}

struct Attempt {
    plan: Arc<Plan>,
    at: Assignment,
    paths: Arc<AttemptPaths>,
    workers: Vec<Worker>,
    ranks: Ranks,
    events: mpsc::UnboundedSender<WorkerEvent>,
    stage: Stage,
    /// When the stage has its next step, unless it is `Running`.
    deadline: Instant,
    /// When workers were first signalled. What they do from then on is no failure of theirs.
    signalled: Option<SystemTime>,
    /// The process groups that have had the signal.
    swept: HashSet<Pid>,
    /// When SIGUSR1 was last relayed.
    warned: Option<Instant>,
    /// Something other than success ended the attempt, and whether that was a fault.
    cut_short: bool,
    has_failed: bool,
    unstarted: Option<Failure>,

    progress: Progress,
    activity: watch::Sender<Activity>,
    /// When `progress` was last advanced, and when the checks that are made once a second last were.
    clock: Instant,
    slow_tick: Instant,
    is_suspended: bool,
    /// Until when the ranks may answer a `Dump`.
    survey: Option<Instant>,
    /// Not passed on yet.
    stragglers: Option<Stragglers>,
}

impl Workers {
    pub fn start(plan: Arc<Plan>, at: Assignment, paths: Arc<AttemptPaths>) -> Result<Self> {
        let ((requests, inbox), (outbox, events)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let (exits, (publisher, activity)) =
            (unix::signal(SignalKind::child())?, watch::channel(Activity::default()));
        let attempt = Attempt {
            ranks: Ranks::listen(&paths.supervisor, plan.devices.workers)
                .context("cannot listen for ranks")?,
            progress: Progress::new(plan.hang),
            plan,
            at,
            paths,
            workers: Vec::new(),
            events: outbox,
            stage: Stage::Running,
            deadline: Instant::now(),
            signalled: None,
            swept: HashSet::new(),
            warned: None,
            cut_short: false,
            has_failed: false,
            unstarted: None,
            activity: publisher,
            clock: Instant::now(),
            slow_tick: Instant::now(),
            is_suspended: false,
            survey: None,
            stragglers: None,
        };
        tokio::spawn(attempt.run(inbox, exits));
        Ok(Self { requests, events, activity })
    }
}

impl Attempt {
    async fn run(mut self, mut requests: mpsc::UnboundedReceiver<Request>, mut exits: unix::Signal) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.start_all().await;
        while self.reap().await {
            self.continue_stopping();
            tokio::select! {
                _ = exits.recv() => {}
                Some(request) = requests.recv() => self.handle(request),
                heard = self.ranks.hear() => self.note(heard),
                _ = ticks.tick() => self.tick(),
                () = sleep_until(self.deadline), if self.stage != Stage::Running => if !self.end_stage() {
                    break;
                },
            }
        }
        self.publish();
        self.hear_last_words().await;
        self.drain().await;
        if self.plan.env.is_set(vars::TORCH_TPU_DEVICES_PER_HOST) {
            // torch-tpu names its host-local store after the workers' parent, and never clears it.
            let _ = std::fs::remove_file(format!("/dev/shm/torch_tpu_pg_store_{}", Pid::this()));
        }
        let failures = self.workers.iter().filter_map(|worker| self.failure(worker));
        let mut failures: Vec<_> = failures.chain(self.unstarted.clone()).collect();
        let outcome = self.outcome(&failures);
        let records = self.file_stacks_and_read_records(outcome.stacks.clone()).await;
        for failure in &mut failures {
            failure.blame = records.iter().find_map(|record| record.blame(failure));
        }
        if self.at.hosts > 1 && !records.is_empty() {
            let _ = self.events.send(WorkerEvent::Records(flight::excerpts(records, &self.at)));
        }
        let _ = self.events.send(WorkerEvent::Ended { succeeded: !self.cut_short, failures, outcome });
    }

    async fn hear_while(&mut self, is_awaited: fn(&Ranks) -> bool, limit: Duration) {
        let until_heard = async {
            while is_awaited(&self.ranks) {
                let heard = self.ranks.hear().await;
                self.note(heard);
            }
        };
        let _ = timeout(limit, until_heard).await;
    }

    async fn hear_last_words(&mut self) {
        self.hear_while(Ranks::is_anyone_connected, LINGER).await;
        self.pass_on_stragglers();
    }

    /// What an exit means depends on whether `Stopping` came before it.
    async fn hear_the_dead(&mut self) {
        self.hear_while(Ranks::has_unheard_dead, LAST_MESSAGES).await;
    }

    fn outcome(&mut self, failures: &[Failure]) -> Outcome {
        let mut fates = Fates::default();
        for worker in &self.workers {
            let ranks = match worker.fate() {
                Fate::Finished => continue,
                Fate::Failed => &mut fates.failed,
                Fate::Signalled => &mut fates.signalled,
                Fate::Killed => &mut fates.killed,
            };
            ranks.push(self.at.first_rank + worker.local_rank);
            if failures.iter().all(|failure| failure.local_rank != worker.local_rank) {
                fates.add_raised(self.raised(worker));
            }
        }
        // After a fault, a rank that ended in good order was still somewhere when it was told to.
        let (answered, has_failed): (Vec<_>, _) =
            (self.ranks.stacks.keys().copied().collect(), self.has_failed);
        let was_stopped = |worker: &Worker| {
            failures.iter().all(|failure| failure.local_rank != worker.local_rank)
                && (worker.fate() != Fate::Finished || (has_failed && answered.contains(&worker.local_rank)))
        };
        let has_stacks = self.cut_short && (!answered.is_empty() || (has_failed && self.ranks.has_joined));
        let stacks = self.take_stacks(|worker| has_stacks && was_stopped(worker));
        let Ranks { has_joined, has_called, stopped_at, .. } = self.ranks;
        Outcome { fates, stacks, stopped_at, has_joined, has_called, has_used_store: false }
    }

    async fn drain(&mut self) {
        self.pumps().for_each(Pump::close);
        let closed = async {
            for pump in self.workers.iter_mut().flat_map(|worker| &mut worker.pumps) {
                pump.closed().await;
            }
        };
        if timeout(DRAIN_TIMEOUT, closed).await.is_err() {
            say_lost(format!(
                "the disk has not taken the workers' last output in {}",
                seconds(DRAIN_TIMEOUT)
            ));
        }
    }

    fn pumps(&self) -> impl Iterator<Item = &Pump> {
        self.workers.iter().flat_map(|worker| &worker.pumps)
    }

    async fn file_stacks_and_read_records(&self, stacks: Stacks) -> Vec<Record> {
        let (paths, ranks) =
            (self.paths.clone(), self.at.first_rank..self.at.first_rank + self.plan.devices.workers);
        let read = move || {
            flight::save_stacks(&paths, ranks.start, "as the workers were stopped", &stacks);
            ranks.filter_map(|rank| Record::read(&paths, rank)).collect()
        };
        timeout(READ_TIMEOUT, tokio::task::spawn_blocking(read))
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default()
    }

    async fn start_all(&mut self) {
        for local_rank in 0..self.plan.devices.workers {
            match spawn(&self.plan, &self.at, &self.paths, local_rank) {
                Ok((pid, pumps)) => self.workers.push(Worker::new(local_rank, pid, pumps)),
                Err(error) => {
                    let failure = self.new_failure(
                        local_rank,
                        format!("could not start: {error:#}"),
                        CANNOT_RUN,
                        SystemTime::now(),
                    );
                    self.unstarted = Some(failure.clone());
                    return self.fail(failure);
                }
            }
            // Heartbeats must go on while a large host starts its workers.
            tokio::task::yield_now().await;
        }
    }

    /// Notes who has ended, and says whether any descendant is left.
    async fn reap(&mut self) -> bool {
        let (ended, any_left) = tree::reap();
        let mut failed = Vec::new();
        for (pid, exit) in ended {
            if let Some(worker) =
                self.workers.iter_mut().find(|worker| worker.pid == pid && worker.ended.is_none())
            {
                worker.ended = Some((exit, SystemTime::now()));
                self.progress.note_life();
                failed.extend((exit != Exit::Code(0)).then_some(pid));
            }
        }
        if !failed.is_empty() {
            self.hear_the_dead().await;
        }
        for worker in self.workers.iter_mut().filter(|worker| failed.contains(&worker.pid)) {
            worker.is_after_notice = self.ranks.stopped_at.is_some();
        }
        if !self.cut_short {
            let workers = self.workers.iter().filter(|worker| failed.contains(&worker.pid));
            let mut failures: Vec<_> = workers.filter_map(|worker| self.failure(worker)).collect();
            failures.sort_by_key(|failure| failure.at);
            if self.plan.max_lost_workers > 0 {
                // Their children, such as data loaders, would keep their sockets and devices open.
                failed.into_iter().for_each(|group| _ = killpg(group, Signal::SIGTERM));
                failures.into_iter().for_each(|failure| _ = self.events.send(WorkerEvent::Lost(failure)));
            } else if let Some(first) = failures.into_iter().next() {
                self.fail(first);
            }
        }
        // What the workers leave behind, such as a `tee`, may pass their last output on. It then gets the same notice
        // and the same grace as they would.
        if any_left && self.alive().next().is_none() && self.stage == Stage::Running {
            self.pumps().for_each(Pump::make_room);
            (self.stage, self.deadline) = (Stage::Lingering, Instant::now() + LINGER);
        }
        any_left
    }

    fn alive(&self) -> impl Iterator<Item = &Worker> {
        self.workers.iter().filter(|worker| worker.ended.is_none())
    }

    fn fail(&mut self, failure: Failure) {
        let _ = self.events.send(WorkerEvent::FirstFailure(failure));
        self.cut_short = true;
        self.handle(Request::StopAfterFailure);
    }

    fn handle(&mut self, request: Request) {
        if !matches!(request, Request::Dump) {
            self.pumps().for_each(Pump::make_room);
        }
        if !matches!(request, Request::Relay(_) | Request::Warn | Request::Dump) {
            self.cut_short |= self.workers.iter().any(|worker| worker.ended.is_none());
            self.survey = None;
        }
        match request {
            Request::Relay(signal) => self.relay(signal),
            Request::Warn => self.warn(),
            Request::Dump => self.begin_survey(),
            Request::StopAfterFailure => self.stop_after_failure(),
            Request::Abandon => self.abandon(),
            Request::Stop(signal) => self.stop_on_notice(signal),
            Request::Kill => self.kill(),
        }
    }

    fn relay(&mut self, signal: Signal) {
        if signal == Signal::SIGUSR1 {
            self.warned = Some(Instant::now());
        }
        let tree = Tree::read();
        self.alive().for_each(|worker| worker.relay(&tree, &self.ranks.of_worker(worker.local_rank), signal));
    }

    /// One rank's notice reaches all. The others may not have their handlers yet.
    fn warn(&self) {
        let tree = Tree::read();
        for worker in self.alive().filter(|_| self.ranks.stopped_at.is_none()) {
            let ranks = self.ranks.of_worker(worker.local_rank);
            if ranks.iter().any(|rank| rank.pulse.takes_notice) {
                worker.relay(&tree, &ranks, Signal::SIGUSR1);
            }
        }
    }

    /// Whether the ranks may be saving their work, which the exit of one of them must not cut short.
    fn has_notice(&self) -> bool {
        let is_warned = self.warned.is_some_and(|warned| warned.elapsed() < WARNING_LASTS);
        let mut exits = self.workers.iter().filter_map(|worker| worker.ended);
        self.ranks.stopped_at.is_some()
            || (is_warned && exits.any(|(exit, _)| exit.code() == DIED_OF_WARNING))
    }

    fn failure(&self, worker: &Worker) -> Option<Failure> {
        let (exit, ended) = worker.ended.filter(|(exit, _)| *exit != Exit::Code(0))?;
        let error_file = self.paths.of_rank(worker.local_rank, "error.json");
        let stopped = self.signalled.is_some_and(|signalled| ended >= signalled);
        let by_itself = matches!(exit, Exit::Code(_)) && !stopped;
        let evidence = examine(by_itself, ended, error_file.as_deref(), &worker.pumps[1].tail.lock());
        if self.signalled.is_some_and(|signalled| evidence.at >= signalled) {
            return None;
        }
        let (how, code) = match exit {
            Exit::Signal(_) if stopped => ("raised an exception".to_owned(), 1),
            _ => (exit.to_string(), exit.code()),
        };
        let failure = self.new_failure(worker.local_rank, how, code, evidence.at);
        Some(Failure {
            pid: Some(worker.pid.as_raw()),
            message: evidence.message,
            trace: evidence.trace,
            is_after_notice: worker.is_after_notice && !stopped,
            ..failure
        })
    }

    /// The exception of a worker that failed after it was told to stop.
    fn raised(&self, worker: &Worker) -> Option<Raised> {
        let (_, ended) = worker.ended.filter(|_| worker.fate() == Fate::Failed)?;
        let error_file = self.paths.of_rank(worker.local_rank, "error.json");
        let evidence = examine(true, ended, error_file.as_deref(), &worker.pumps[1].tail.lock());
        let message = evidence.message.lines().next()?.to_owned();
        Some(Raised { rank: self.at.first_rank + worker.local_rank, message })
    }

    fn new_failure(&self, local_rank: u32, how: String, code: i32, at: SystemTime) -> Failure {
        Failure {
            rank: self.at.first_rank + local_rank,
            local_rank,
            host: self.plan.hostname.clone(),
            pid: None,
            how,
            code,
            at: at.duration_since(UNIX_EPOCH).unwrap_or_default(),
            message: String::new(),
            trace: String::new(),
            blame: None,
            is_after_notice: false,
        }
    }
}
