//! The workers of one attempt, from their start until the last of their descendants is gone.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use tpu_dist_settings::vars;

use super::failure::examine;
use super::spawn::spawn;
use super::tree::{self, Exit, KILL_TIMEOUT};
use crate::flight::{self, Record};
use crate::output::{Pump, say, say_lost};
use crate::plan::{AttemptPaths, Plan};
use crate::rendezvous::{Assignment, Excerpt, Failure};
use crate::text::{list, seconds};

/// After a failure, ranks that use tpu_dist get this long to notice it and write their flight records. What
/// the workers leave behind gets as long to end by itself.
const LINGER: Duration = Duration::from_secs(1);
const KILL_AGAIN: Duration = Duration::from_millis(50);
/// For the last output to reach a slow disk.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);
/// A disk that takes longer over the flight records is left alone.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// A shell's code for a command that could not be run.
const CANNOT_RUN: i32 = 126;

pub enum Request {
    /// Pass the signal to each worker, and carry on.
    Relay(Signal),
    /// Send the signal to everything, and kill what is left after the grace period.
    Stop(Signal),
    StopAfterFailure,
    Kill,
}

pub enum WorkerEvent {
    FirstFailure(Failure),
    /// Under `--max-lost-workers`, a worker has failed and the others go on until they are told to stop.
    Lost(Failure),
    /// In a job of several hosts, just before `Ended`.
    Records(Vec<Excerpt>),
    Ended {
        succeeded: bool,
        failures: Vec<Failure>,
    },
}

/// The agent's handle on a running attempt.
pub struct Workers {
    pub requests: mpsc::UnboundedSender<Request>,
    pub events: mpsc::UnboundedReceiver<WorkerEvent>,
}

struct Worker {
    local_rank: u32,
    pid: Pid,
    pumps: [Pump; 2],
    ended: Option<(Exit, SystemTime)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Running,
    Lingering,
    Grace,
    Killing { since: Instant },
}

struct Attempt {
    plan: Arc<Plan>,
    at: Assignment,
    paths: Arc<AttemptPaths>,
    workers: Vec<Worker>,
    events: mpsc::UnboundedSender<WorkerEvent>,
    stage: Stage,
    /// When the stage ends, unless it is `Running`.
    deadline: Instant,
    /// When workers were first signalled. What they do from then on is no failure of theirs.
    signalled: Option<SystemTime>,
    /// Something other than success ended the attempt.
    cut_short: bool,
    unstarted: Option<Failure>,
}

impl Workers {
    pub fn start(plan: Arc<Plan>, at: Assignment, paths: Arc<AttemptPaths>) -> std::io::Result<Self> {
        let ((requests, inbox), (outbox, events)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let exits = unix::signal(SignalKind::child())?;
        let attempt = Attempt {
            plan,
            at,
            paths,
            workers: Vec::new(),
            events: outbox,
            stage: Stage::Running,
            deadline: Instant::now(),
            signalled: None,
            cut_short: false,
            unstarted: None,
        };
        tokio::spawn(attempt.run(inbox, exits));
        Ok(Self { requests, events })
    }
}

impl Attempt {
    async fn run(mut self, mut requests: mpsc::UnboundedReceiver<Request>, mut exits: unix::Signal) {
        self.start_all().await;
        while self.reap() {
            tokio::select! {
                _ = exits.recv() => {}
                Some(request) = requests.recv() => self.handle(request),
                () = sleep_until(self.deadline), if self.stage != Stage::Running => match self.stage {
                    Stage::Killing { since } if since.elapsed() > KILL_TIMEOUT => {
                        say(format!("SIGKILL has not ended process {}, which may still hold a device", list(tree::survivors())));
                        break;
                    }
                    Stage::Lingering => self.stop(Signal::SIGTERM),
                    Stage::Grace => {
                        say(format!("the grace period of {} is over: killing {}", seconds(self.plan.grace), self.stragglers()));
                        self.kill();
                    }
                    Stage::Killing { .. } | Stage::Running => self.kill(),
                },
            }
        }
        self.drain().await;
        if self.plan.env.is_set(vars::TORCH_TPU_DEVICES_PER_HOST) {
            // torch-tpu names its host-local store after the workers' parent, and never clears it.
            let _ = std::fs::remove_file(format!("/dev/shm/torch_tpu_pg_store_{}", Pid::this()));
        }
        let failures = self.workers.iter().filter_map(|worker| self.failure(worker));
        let mut failures: Vec<_> = failures.chain(self.unstarted.clone()).collect();
        let records = self.read_records().await;
        for failure in &mut failures {
            failure.blame = records.iter().find_map(|record| record.blame(failure));
        }
        if self.at.hosts > 1 && !records.is_empty() {
            let _ = self.events.send(WorkerEvent::Records(flight::excerpts(records, &self.at)));
        }
        let _ = self.events.send(WorkerEvent::Ended { succeeded: !self.cut_short, failures });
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

    async fn read_records(&self) -> Vec<Record> {
        let (paths, ranks) =
            (self.paths.clone(), self.at.first_rank..self.at.first_rank + self.plan.devices.workers);
        let read = move || ranks.filter_map(|rank| Record::read(&paths, rank)).collect();
        timeout(READ_TIMEOUT, tokio::task::spawn_blocking(read))
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default()
    }

    async fn start_all(&mut self) {
        for local_rank in 0..self.plan.devices.workers {
            match spawn(&self.plan, &self.at, &self.paths, local_rank) {
                Ok((pid, pumps)) => self.workers.push(Worker { local_rank, pid, pumps, ended: None }),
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
    fn reap(&mut self) -> bool {
        let (ended, any_left) = tree::reap();
        let mut failed = Vec::new();
        for (pid, exit) in ended {
            if let Some(worker) =
                self.workers.iter_mut().find(|worker| worker.pid == pid && worker.ended.is_none())
            {
                worker.ended = Some((exit, SystemTime::now()));
                failed.extend((exit != Exit::Code(0)).then_some(pid));
            }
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
        self.pumps().for_each(Pump::make_room);
        self.cut_short |= !matches!(request, Request::Relay(_)) && self.alive().next().is_some();
        match request {
            // Only to the workers: their children, such as data loaders, would die of it.
            Request::Relay(signal) => self.alive().for_each(|worker| _ = kill(worker.pid, signal)),
            Request::StopAfterFailure if self.stage == Stage::Running && self.expects_records() => {
                (self.stage, self.deadline) = (Stage::Lingering, Instant::now() + LINGER);
            }
            Request::StopAfterFailure if self.stage == Stage::Running => self.stop(Signal::SIGTERM),
            Request::StopAfterFailure => {}
            Request::Stop(signal) => self.stop(signal),
            Request::Kill => self.kill(),
        }
    }

    fn expects_records(&self) -> bool {
        self.paths.flight.as_ref().is_some_and(|folder| folder.path.is_dir())
    }

    fn stop(&mut self, signal: Signal) {
        if matches!(self.stage, Stage::Running | Stage::Lingering) {
            (self.stage, self.deadline) = (Stage::Grace, Instant::now() + self.plan.grace);
            self.signal(signal);
        }
    }

    fn kill(&mut self) {
        if !matches!(self.stage, Stage::Killing { .. }) {
            self.stage = Stage::Killing { since: Instant::now() };
        }
        self.deadline = Instant::now() + KILL_AGAIN;
        self.signal(Signal::SIGKILL);
    }

    fn signal(&mut self, signal: Signal) {
        self.signalled.get_or_insert_with(SystemTime::now);
        tree::signal_all(signal, self.alive().map(|worker| worker.pid));
    }

    fn stragglers(&self) -> String {
        match list(self.alive().map(|worker| format!("rank {}", self.at.first_rank + worker.local_rank))) {
            ranks if ranks.is_empty() => {
                format!("what the workers left behind (process {})", list(tree::survivors()))
            }
            ranks => ranks,
        }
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
            ..failure
        })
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
        }
    }
}
