//! The event loop of one host: it joins the member, the network, the workers and the signals.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior};
use tpu_dist_settings::vars;

use crate::conclusion::{self, Traces};
use crate::journal::Journal;
use crate::net::{Link, LinkEvent, Network, own_addresses};
use crate::output::{self, Folders, say, without_shown_tables};
use crate::plan::{Backend, Plan};
use crate::process::guardian::{Lifeline, RELAYED};
use crate::process::{self, Request, WorkerEvent, Workers};
use crate::rendezvous::{Action, Assignment, Departure, Limits, Member, News, Stop, TICK, Verdict};
use crate::text::{count, seconds};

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
    if let Some(filter) = plan.env.get(vars::TPU_DIST_LOG)? {
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| output::Log).init();
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let code = runtime.block_on(supervise(Arc::new(plan), lifeline));
    // A lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    code
}

async fn supervise(plan: Arc<Plan>, lifeline: Lifeline) -> Result<i32> {
    let mut signals = listen(&plan.stop_signals, lifeline)?;
    let mut journal = Journal::new(&plan)?;
    let folders = Folders::create(&plan)?;
    if let Some(folder) = folders.in_log_dir(&plan) {
        journal.keep_log_in(folder)?;
    }
    let mut agent = Agent::new(plan.clone(), &folders, journal).inspect_err(|_| folders.tidy())?;
    let verdict = agent.run(&mut signals).await.unwrap_or_else(|error| Verdict::error(format!("{error:#}")));
    let Agent { attempts, interrupted, network, journal, .. } = agent;
    network.stop_listening();
    journal.note_end(&verdict);
    journal.close().await;
    conclusion::announce(&plan, &verdict, &attempts);
    folders.tidy();

    let stopped_by = deliver_output(interrupted.is_some(), &mut signals).await;
    if verdict.code != 0 || !output::has_lost_output() {
        return Ok(verdict.code);
    }
    say("the job succeeded, but some of its output is lost");
    deliver_output(stopped_by.is_some() || interrupted.is_some(), &mut signals).await;
    Ok(stopped_by.map_or(1, |signal| 128 + signal as i32))
}

/// Waits for the readers of stdout and stderr, and gives the signal that cut the wait short, if one did.
async fn deliver_output(is_stopped: bool, signals: &mut mpsc::UnboundedReceiver<Signal>) -> Option<Signal> {
    let (is_stopped, mut stopped_by) = (Arc::new(AtomicBool::new(is_stopped)), None);
    let shared = is_stopped.clone();
    let mut flushing = tokio::task::spawn_blocking(move || output::flush(&shared));
    loop {
        tokio::select! {
            _ = &mut flushing => return stopped_by,
            Some(signal) = signals.recv() => if !RELAYED.contains(&signal) {
                stopped_by.get_or_insert(signal);
                is_stopped.store(true, Ordering::Relaxed);
            },
        }
    }
}

struct Agent<'a> {
    plan: Arc<Plan>,
    folders: &'a Folders,
    start: Instant,
    member: Member,
    network: Network,
    link: Option<Link>,
    workers: Option<Workers>,
    journal: Journal,
    attempts: Vec<Traces>,
    interrupted: Option<Instant>,
}

impl<'a> Agent<'a> {
    fn new(plan: Arc<Plan>, folders: &'a Folders, journal: Journal) -> Result<Self> {
        let (hello, conf) = (plan.hello(own_addresses())?, &plan.meeting.conf);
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
            network: Network::new(plan.meeting.clone(), hello, plan.rules(), plan.program.python.clone())?,
            start: Instant::now(),
            link: None,
            workers: None,
            attempts: Vec::new(),
            interrupted: None,
            plan,
            folders,
            journal,
        })
    }

    async fn run(&mut self, signals: &mut mpsc::UnboundedReceiver<Signal>) -> Result<Verdict> {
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
                _ = ticks.tick() => self.handle_tick(),
            }
        };
        let _ =
            tokio::time::timeout(self.plan.meeting.conf.close_timeout, self.network.close(self.link.take()))
                .await;
        Ok(verdict)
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
                Action::Stop(Stop::Notice) => self.request(Request::Stop(Signal::SIGTERM)),
                Action::Stop(Stop::Abandon) => self.request(Request::Abandon),
                Action::Warn => self.request(Request::Warn),
                Action::Dump => self.request(Request::Dump),
                Action::Record(news) => self.record(&news),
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
        self.network.begin(&at)?;
        output::forget_tables();
        let id = self.plan.meeting.key.derive("attempt id", &at.nonce).to_hex()[..16].to_owned();
        let paths = Arc::new(self.folders.attempt(&self.plan, at.attempt, id));
        let ranks = at.first_rank..at.first_rank + self.plan.devices.workers;
        self.attempts.push(Traces { number: at.attempt, paths: paths.clone(), ranks });
        self.journal.note_start(&at, self.plan.devices.workers);
        self.workers = Some(Workers::start(self.plan.clone(), at, paths)?);
        Ok(())
    }

    fn handle_tick(&mut self) {
        let now = self.start.elapsed();
        self.follow_activity();
        if self.takes_notice() {
            self.member.handle_takes_notice(now);
        }
        self.member.handle_tick(now);
    }

    fn takes_notice(&self) -> bool {
        self.workers.as_ref().is_some_and(|workers| workers.activity.borrow().takes_notice)
    }

    fn follow_activity(&mut self) {
        if let Some(workers) = &self.workers {
            let activity = *workers.activity.borrow();
            self.member.handle_stall(activity.stall);
            self.journal.note_activity(activity);
        }
    }

    fn record(&mut self, news: &News) {
        self.journal.note(news);
        if let News::Hang { seconds: idle, is_fatal: false, stacks } = news {
            let file = self.attempts.last().filter(|_| self.workers.is_some()).and_then(Traces::stacks);
            let folder = file.as_deref().and_then(|file| file.parent());
            let place = folder.map(|folder| {
                format!("\n  this host's stacks and flight records are in {}", folder.display())
            });
            let then = match self.plan.hang.timeout {
                Some(timeout) => format!("fails after {}", seconds(timeout)),
                None => "goes on, as it has no --hang-timeout".to_owned(),
            };
            let idle = seconds(Duration::try_from_secs_f64(*idle).unwrap_or_default());
            say(format!(
                "no rank has made progress for {idle}; the job {then}\n{stacks}{}",
                place.unwrap_or_default()
            ));
        }
    }

    fn request(&self, request: Request) {
        if let Some(workers) = &self.workers {
            let _ = workers.requests.send(request);
        }
    }

    /// SIGKILL stands for the death of the guardian.
    fn handle_signal(&mut self, signal: Signal) {
        let (now, takes_notice) = (self.start.elapsed(), self.takes_notice());
        if signal == Signal::SIGUSR1 {
            self.member.handle_warning(takes_notice, now);
        }
        if RELAYED.contains(&signal) {
            return self.request(Request::Relay(signal));
        }
        let first = *self.interrupted.get_or_insert_with(Instant::now);
        let insists = signal == Signal::SIGINT && first.elapsed() > SECOND_PRESS;
        let is_announced = signal != Signal::SIGKILL && !insists;
        self.request(if is_announced { Request::Stop(signal) } else { Request::Kill });
        let (why, code) = (format!("was stopped by {signal}"), 128 + signal as i32);
        self.member.handle_leave(Departure { why, code, is_announced, takes_notice }, now);
        if !is_announced {
            self.member.handle_hurry();
        }
    }

    fn handle_workers(&mut self, event: WorkerEvent) {
        match event {
            WorkerEvent::FirstFailure(failure) => self.member.handle_failure(failure),
            WorkerEvent::Lost(failure) => self.member.handle_lost_worker(failure),
            WorkerEvent::Records(excerpts) => self.member.handle_records(excerpts),
            WorkerEvent::Stacks(stacks) => self.member.handle_stacks(stacks),
            WorkerEvent::Stragglers(stragglers) => self.member.handle_stragglers(stragglers),
            WorkerEvent::Ended { succeeded, failures, mut outcome } => {
                self.follow_activity();
                self.journal.note_workers_gone();
                self.workers = None;
                outcome.has_used_store = self.network.is_store_used();
                self.member.handle_ended(succeeded, failures, outcome, self.start.elapsed());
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
    // With a handler, a write past the limit on file sizes is an error, and not the end of the job.
    drop(unix::signal(SignalKind::from_raw(Signal::SIGXFSZ as i32))?);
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
