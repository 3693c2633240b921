//! The event loop of one host: it joins the member, the network, the workers and the signals.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior};
use tpu_dist_settings::vars;

use crate::net::{Link, LinkEvent, Network};
use crate::output::{self, Folders, say, without_shown_tables};
use crate::plan::{AttemptPaths, Backend, Plan};
use crate::process::guardian::{Lifeline, RELAYED};
use crate::process::{self, Request, WorkerEvent, Workers};
use crate::rendezvous::{Action, Assignment, Limits, Member, Stop, TICK, Verdict};
use crate::text::count;
use crate::{flight, summary};

/// torchrun's default `read_timeout`.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// Once the guardian is dead, the agent has this long to take its leave.
const LAST_RITES: Duration = Duration::from_secs(3);
/// A second Ctrl-C sooner than this is the first one again, delivered by another way.
const SECOND_PRESS: Duration = Duration::from_millis(300);

/// Runs the job, and gives the exit code.
pub fn run(plan: Plan, lifeline: Lifeline) -> Result<i32> {
    output::open()?;
    process::raise_file_limit();
    if let Some(filter) = plan.env.text(vars::TPU_DIST_LOG) {
        // Reporting that stderr is closed, on stderr, would panic.
        let log = tracing_subscriber::fmt().log_internal_errors(false);
        log.with_env_filter(filter).with_writer(std::io::stderr).init();
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let plan = Arc::new(plan);
    let folders = Folders::create(&plan)?;
    if folders.wanted {
        say(format!("logs are in {}", folders.run.display()));
    }
    let (verdict, last) = runtime
        .block_on(async { Agent::new(plan.clone(), &folders)?.run(lifeline).await })
        .unwrap_or_else(|error| (Verdict::error(format!("{error:#}")), None));
    // A lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    conclude(&plan, &folders, &verdict, last);
    output::flush();
    Ok(verdict.code)
}

/// An attempt's files, and when it began.
type Traces = (Arc<AttemptPaths>, SystemTime);

struct Agent<'a> {
    plan: Arc<Plan>,
    folders: &'a Folders,
    start: Instant,
    member: Member,
    network: Network,
    link: Option<Link>,
    workers: Option<Workers>,
    last: Option<Traces>,
    interrupted: Option<Instant>,
}

impl<'a> Agent<'a> {
    fn new(plan: Arc<Plan>, folders: &'a Folders) -> Result<Self> {
        let (hello, conf) = (plan.hello()?, &plan.meeting.conf);
        // With etcd, another host may take a lost coordinator's place, which is worth a longer wait.
        let usual = if matches!(plan.meeting.backend, Backend::Etcd(_)) {
            conf.join_timeout
        } else {
            conf.join_timeout.min(RECONNECT_TIMEOUT)
        };
        let limits = Limits {
            ping_interval: conf.keep_alive_interval,
            connect_timeout: conf.read_timeout.unwrap_or(conf.join_timeout),
            reconnect_timeout: conf.read_timeout.unwrap_or(usual),
        };
        Ok(Self {
            member: Member::new(hello.clone(), limits, Duration::ZERO),
            network: Network::new(plan.meeting.clone(), hello, plan.rules(), plan.program.python.clone()),
            start: Instant::now(),
            link: None,
            workers: None,
            last: None,
            interrupted: None,
            plan,
            folders,
        })
    }

    async fn run(mut self, lifeline: Lifeline) -> Result<(Verdict, Option<Traces>)> {
        let mut signals = listen(&self.plan.stop_signals, lifeline)?;
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let verdict = loop {
            if let Some(verdict) = self.act()? {
                break verdict;
            }
            tokio::select! {
                biased;
                Some(signal) = signals.recv() => self.handle_signal(signal),
                Some(event) = async { self.workers.as_mut()?.events.recv().await } => self.handle_workers(event),
                Some(event) = async { self.link.as_mut()?.events.recv().await } => self.handle_link(event),
                _ = ticks.tick() => self.member.handle_tick(self.start.elapsed()),
            }
        };
        let _ =
            tokio::time::timeout(self.plan.meeting.conf.close_timeout, self.network.close(self.link)).await;
        Ok((verdict, self.last))
    }

    /// Does what the member asks, up to its request to exit.
    fn act(&mut self) -> Result<Option<Verdict>> {
        while let Some(action) = self.member.poll_action() {
            match action {
                Action::Connect => self.link = Some(self.network.connect()),
                Action::Disconnect => self.link = None,
                Action::Send(report) => {
                    tracing::debug!(?report);
                    if self.link.as_ref().is_some_and(|link| {
                        link.reports
                            .try_send(report)
                            .is_err_and(|error| matches!(error, mpsc::error::TrySendError::Full(_)))
                    }) {
                        self.member.handle_disconnect("it has stopped reading", self.start.elapsed());
                    }
                }
                Action::Start(assignment) => self.start_workers(*assignment)?,
                Action::Stop(Stop::AfterFailure) => self.request(Request::StopAfterFailure),
                Action::Stop(Stop::Now) => self.request(Request::Stop(Signal::SIGTERM)),
                Action::Say(text) => say(without_shown_tables(&text)),
                Action::Exit(verdict) => return Ok(Some(verdict)),
            }
        }
        Ok(None)
    }

    fn start_workers(&mut self, at: Assignment) -> Result<()> {
        if self.plan.meeting.size.max > 1 {
            let ranks = match self.plan.devices.workers {
                1 => format!("rank {}", at.first_rank),
                workers => format!("ranks {}-{}", at.first_rank, at.first_rank + workers - 1),
            };
            say(format!("starting {ranks} of {}, on {}", at.world_size, count(at.hosts, "host")));
        }
        self.network.store.reset();
        output::forget_tables();
        let paths = Arc::new(self.folders.attempt(&self.plan, at.attempt));
        if let Some((earlier, _)) = self.last.replace((paths.clone(), SystemTime::now())) {
            self.folders.discard_flight(&earlier);
        }
        self.workers = Some(Workers::start(self.plan.clone(), at, paths)?);
        Ok(())
    }

    fn request(&self, request: Request) {
        if let Some(workers) = &self.workers {
            let _ = workers.requests.send(request);
        }
    }

    /// SIGKILL stands for the death of the guardian.
    fn handle_signal(&mut self, signal: Signal) {
        if RELAYED.contains(&signal) {
            return self.request(Request::Relay(signal));
        }
        let first = *self.interrupted.get_or_insert_with(Instant::now);
        let insists = signal == Signal::SIGINT && first.elapsed() > SECOND_PRESS;
        self.request(if signal == Signal::SIGKILL || insists {
            Request::Kill
        } else {
            Request::Stop(signal)
        });
        self.member.handle_leave(&format!("was stopped by {signal}"), 128 + signal as i32);
    }

    fn handle_workers(&mut self, event: WorkerEvent) {
        match event {
            WorkerEvent::FirstFailure(failure) => self.member.handle_failure(failure),
            WorkerEvent::Lost(failure) => self.member.handle_lost_worker(failure),
            WorkerEvent::Records(excerpts) => self.member.handle_records(excerpts),
            WorkerEvent::Ended { succeeded, failures } => {
                self.workers = None;
                self.member.handle_ended(succeeded, failures, self.start.elapsed());
            }
        }
    }

    fn handle_link(&mut self, event: LinkEvent) {
        let now = self.start.elapsed();
        match event {
            LinkEvent::Trouble(obstacle) => self.member.handle_trouble(obstacle),
            LinkEvent::Fatal(reason) => self.member.handle_fatal(&reason),
            LinkEvent::Up { contact, remote } => self.member.handle_connected(contact, remote, now),
            LinkEvent::Order(order) => self.member.handle_order(order, now),
            LinkEvent::Down(why) => self.member.handle_disconnect(&why, now),
        }
    }
}

fn listen(stop_signals: &[Signal], lifeline: Lifeline) -> Result<mpsc::UnboundedReceiver<Signal>> {
    let (sender, receiver) = mpsc::unbounded_channel();
    for signal in stop_signals.iter().copied().chain(RELAYED) {
        let (mut stream, sender) = (unix::signal(SignalKind::from_raw(signal as i32))?, sender.clone());
        tokio::spawn(async move { while stream.recv().await.is_some() && sender.send(signal).is_ok() {} });
    }
    SigSet::all().thread_unblock()?;
    std::thread::Builder::new().name("lifeline".into()).spawn(move || {
        lifeline.wait();
        let _ = sender.send(Signal::SIGKILL);
        // In case the event loop is stuck.
        std::thread::sleep(LAST_RITES);
        process::kill_all(&[]);
        std::process::exit(128 + Signal::SIGKILL as i32);
    })?;
    Ok(receiver)
}

/// Says how the job ended, and leaves only the files that are worth keeping.
fn conclude(plan: &Plan, folders: &Folders, verdict: &Verdict, last: Option<Traces>) {
    let mut records = None;
    if verdict.code != 0 {
        let outcome = if last.is_some() && verdict.failures.is_empty() {
            "the job stopped: "
        } else if last.is_some() {
            "the job failed: "
        } else {
            ""
        };
        say(without_shown_tables(&format!("{outcome}{}", summary::describe(verdict))));
        if let Some(path) = plan.env.text(vars::TORCHELASTIC_ERROR_FILE)
            && let Err(error) = summary::write_error_file(path.as_ref(), verdict)
        {
            say(format!("cannot write the error file {path}: {error}"));
        }
        records = last
            .as_ref()
            .filter(|traces| has_flight_records(traces))
            .map(|(paths, _)| paths.flight.as_path());
    } else if !verdict.reason.is_empty() {
        say(verdict.reason.clone());
    }
    let of_this_host = || flight::report(plan.program.python.as_ref()?, records?);
    let report = verdict.report.clone().or_else(of_this_host).unwrap_or_default();
    let indented: String = without_shown_tables(&report).lines().map(|line| format!("\n  {line}")).collect();
    if let Some(folder) = records {
        say(format!("flight records are in {}{indented}", folder.display()));
    } else if !report.is_empty() {
        say(format!("flight records are on other hosts{indented}"));
    }
    if let (None, Some((paths, _))) = (records, &last) {
        folders.discard_flight(paths);
    }
    folders.tidy(records);
}

fn has_flight_records((paths, started): &Traces) -> bool {
    let mut files = std::fs::read_dir(&paths.flight).into_iter().flatten().flatten();
    files.any(|file| flight::is_written_since(&file.path(), *started))
}
