//! One host's side of the rendezvous.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tpu_dist_supervision::Stacks;

use super::clock::Time;
use super::message::{
    Assignment, Contact, Departure, Excerpt, Failure, Hello, Order, Report, Stall, Verdict,
};
use super::news::{News, Stragglers};
use super::outcome::Outcome;
use super::stacks;
use super::warning::Warning;
use crate::text::seconds;

/// An idle host pings this often, because the answer says whom the job waits for.
const IDLE_PING: Duration = Duration::from_secs(1);
/// A wait is first mentioned after this long, again no sooner, and at least every `REMINDER`.
const QUIET: Duration = Duration::from_secs(2);
const REMINDER: Duration = Duration::from_secs(30);
/// A host with notice waits for the other hosts' workers until this long after its grace period.
const SUMMARY_MARGIN: Duration = Duration::from_secs(5);
/// The coordinator hears of SIGUSR1 no more often than this.
const WARNING_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub ping_interval: Duration,
    /// How long the coordinator may be out of reach at first, and after it has been reached.
    pub connect_timeout: Duration,
    pub reconnect_timeout: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stop {
    /// Give workers a moment to notice the failure and write their flight records.
    AfterFailure,
    /// Nothing has failed, so the workers may save their work together.
    Notice,
    /// The job may soon go on without this host, so there is little time before the grace period.
    Abandon,
}

#[derive(Debug)]
pub enum Action {
    /// Keep trying, and report through `handle_connected` and `handle_trouble`.
    Connect,
    Disconnect,
    Send(Report),
    /// Clear the store and start the workers, before any later action.
    Start(Box<Assignment>),
    Stop(Stop),
    /// Send SIGUSR1 to the ranks that call `should_stop`.
    Warn,
    /// Answer with `handle_stacks`.
    Dump,
    Say(String),
    Record(Arc<News>),
    Exit(Verdict),
}

enum Link {
    /// Not connecting yet, because workers are still stopping.
    Broken,
    Connecting,
    /// `answered` is when the last ping that got an answer was sent. Only a `remote` link can be cut.
    Up {
        answered: Time,
        pinged: Time,
        remote: Option<String>,
    },
}

/// Feed it with the `handle_*` methods, `handle_tick` every [`super::TICK`], and drain `poll_action` after each.
pub struct Member {
    hello: Hello,
    limits: Limits,
    link: Link,
    /// Since when no coordinator has answered, and what is in the way.
    unreached: Option<(Time, String)>,
    reached_before: bool,
    job: Option<u64>,
    /// Workers exist, and whether they have been told to stop.
    busy: bool,
    stopping: bool,
    last_chance: bool,
    has_run: bool,
    /// What this host knows of the attempt's end, in case the coordinator never says.
    setback: Verdict,
    /// Exit with this once the workers are gone.
    ending: Option<Verdict>,
    /// A host with notice keeps its store and its coordinator until it hears that all workers have ended, or until then.
    stays_until: Option<Time>,
    has_notice: bool,
    stall: Stall,
    /// The last SIGUSR1, and when the coordinator last heard of one.
    warning: Warning,
    warned: Option<Time>,
    idle_since: Time,
    said: Option<(Time, String)>,
    actions: VecDeque<Action>,
}

impl Member {
    pub fn new(hello: Hello, limits: Limits, now: Time) -> Self {
        Self {
            hello,
            limits,
            link: Link::Connecting,
            unreached: Some((now, "the coordinator".to_owned())),
            reached_before: false,
            job: None,
            busy: false,
            stopping: false,
            last_chance: false,
            has_run: false,
            setback: Verdict::default(),
            ending: None,
            stays_until: None,
            has_notice: false,
            stall: Stall::Moving,
            warning: Warning::default(),
            warned: None,
            idle_since: now,
            said: None,
            actions: [Action::Connect].into(),
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// `remote` is the coordinator's address, unless it runs in this process.
    pub fn handle_connected(&mut self, contact: Contact, remote: Option<String>, now: Time) {
        self.link = Link::Up { answered: now, pinged: now, remote };
        self.send(Report::Join { hello: Box::new(self.hello.clone()), contact, job: self.job, sent: now });
    }

    /// A try to connect has failed. `obstacle` reads on from "waiting for".
    pub fn handle_trouble(&mut self, obstacle: String) {
        if let Some((_, known)) = &mut self.unreached {
            *known = obstacle;
        }
    }

    /// Trying again would not help.
    pub fn handle_fatal(&mut self, reason: &str) {
        let before =
            if self.setback.reason.is_empty() { String::new() } else { format!("{}; ", self.setback.reason) };
        self.end(Verdict { failures: self.setback.failures.clone(), ..Verdict::error(before + reason) });
    }

    pub fn handle_disconnect(&mut self, why: &str, now: Time) {
        let Link::Up { remote, .. } = &self.link else { return };
        let at = remote.as_ref().map_or("on this host".to_owned(), |address| format!("at {address}"));
        self.link = Link::Broken;
        self.actions.push_back(Action::Disconnect);
        if self.ending.is_some() {
            self.stop(Stop::Abandon);
            return self.handle_hurry();
        }
        let reason = format!("lost the coordinator {at}: {why}");
        if self.last_chance {
            return self.handle_fatal(&reason);
        }
        if self.unreached.is_none() {
            self.say(if self.busy { format!("{reason}; stopping this host's workers") } else { reason });
        }
        self.unreached.get_or_insert((now, format!("the coordinator {at} ({why})")));
        self.stop(Stop::Abandon);
        self.settle();
    }

    pub fn handle_order(&mut self, order: Order, now: Time) {
        // An order that was held up for longer than our keep-alive timeout may be from a job that went on without us.
        self.check_lease(now);
        let Link::Up { answered, .. } = &mut self.link else { return };
        // Workers that failed in an announced stop did so because of it.
        if matches!(&order, Order::Finish(verdict) if !verdict.ending.is_empty()) {
            self.setback.failures.clear();
        }
        match order {
            Order::Pong { sent, job, waiting } => {
                *answered = sent.min(now);
                (self.job, self.unreached, self.reached_before) = (job.or(self.job), None, true);
                if let Some(waiting) = waiting.filter(|_| !self.busy) {
                    self.mention_wait(&waiting, now);
                }
            }
            Order::Start(assignment) if !self.busy && self.ending.is_none() => {
                (self.busy, self.has_run, self.stopping, self.said) = (true, true, false, None);
                (self.job, self.last_chance) = (Some(assignment.job), assignment.last_chance);
                (self.setback, self.stall, self.warned) = (Verdict::default(), Stall::Moving, None);
                self.warning.note_start();
                let first = assignment.group_rank == 0;
                self.actions.push_back(Action::Start(assignment));
                if first {
                    self.send(Report::StoreReady);
                }
            }
            Order::Start(_) if !self.busy => {
                self.send(Report::Ended { succeeded: false, failures: Vec::new(), outcome: Box::default() });
            }
            Order::Dump if self.busy => self.actions.push_back(Action::Dump),
            Order::Start(_) | Order::Dump => {}
            Order::News(news) => {
                if matches!(*news, News::Stopped { step: Some(_), .. }) {
                    self.warning.note_stop();
                }
                self.actions.push_back(Action::Record(news));
            }
            Order::Stop { reason, after_failure } => {
                if self.busy && !self.stopping {
                    self.say(format!("{reason}; stopping this host's workers"));
                }
                self.setback.reason = reason.to_string();
                self.last_chance &= after_failure;
                self.stop(if after_failure { Stop::AfterFailure } else { Stop::Notice });
            }
            Order::Note(note) => self.say(note.to_string()),
            Order::Finish(verdict) if self.stays_until.is_some() => {
                if let Some(own) = &mut self.ending {
                    if !verdict.ending.is_empty() {
                        self.setback.ending = verdict.ending.clone();
                    }
                    if !verdict.stacks.is_empty() {
                        self.setback.stacks = verdict.stacks.clone();
                    }
                    own.failures = verdict.failures.clone();
                }
                self.handle_hurry();
            }
            Order::Finish(verdict) if verdict.code == 0 && !self.has_run => {
                self.end(match self.hello.has_job_id {
                    true => Verdict { reason: "the job succeeded with no need of this host".into(), ..Verdict::default() },
                    false => Verdict::error(
                        "the job that this host found ended without it, so nothing ran here. If this is another job, \
                         give it an --rdzv-id or a port of its own",
                    ),
                });
            }
            Order::Finish(verdict) => {
                if self.busy && !self.stopping {
                    self.say(format!("{}; stopping this host's workers", verdict.reason));
                }
                self.end(Verdict::clone(&verdict));
            }
        }
    }

    /// The first worker to fail. The others are already being stopped.
    pub fn handle_failure(&mut self, failure: Failure) {
        self.stopping = true;
        self.send(Report::Failing(failure));
    }

    /// A worker has failed, and the job may be able to do without it.
    pub fn handle_lost_worker(&mut self, failure: Failure) {
        self.send(Report::Lost(failure));
    }

    /// Call it before `handle_ended`.
    pub fn handle_records(&mut self, excerpts: Vec<Excerpt>) {
        self.send(Report::Records(excerpts));
    }

    pub fn handle_ended(&mut self, succeeded: bool, failures: Vec<Failure>, outcome: Outcome, now: Time) {
        (self.busy, self.idle_since) = (false, now);
        if outcome.stopped_at.is_some() {
            self.warning.note_stop();
        }
        self.setback.record(failures);
        self.setback.stacks = stacks::brief(&outcome.stacks);
        if self.has_notice {
            self.setback.ending = format!("on this host, {}", outcome.describe());
        }
        let (failures, outcome) = (self.setback.failures.clone(), Box::new(outcome));
        self.send(Report::Ended { succeeded, failures, outcome });
        self.settle();
    }

    /// How long the workers have made no progress. Call it as often as you like.
    pub fn handle_stall(&mut self, stall: Stall) {
        if self.busy && std::mem::replace(&mut self.stall, stall) != stall {
            self.send(Report::Stall(stall));
        }
    }

    pub fn handle_stacks(&mut self, stacks: Stacks) {
        self.send(Report::Stacks(stacks));
    }

    pub fn handle_stragglers(&mut self, stragglers: Stragglers) {
        self.send(Report::Stragglers(stragglers));
    }

    /// The driver has had SIGUSR1, and relayed it to the workers if there are any. `takes_notice` if they call `should_stop`.
    pub fn handle_warning(&mut self, takes_notice: bool, now: Time) {
        self.warning = Warning::new(takes_notice, now);
        self.report_warning(now);
    }

    /// A rank calls `should_stop`. Call it as often as you like.
    pub fn handle_takes_notice(&mut self, now: Time) {
        if self.busy && !self.stopping && self.warning.deliver(now) {
            self.actions.push_back(Action::Warn);
            self.report_warning(now);
        }
    }

    fn report_warning(&mut self, now: Time) {
        if self.busy && self.warned.is_none_or(|warned| now >= warned + WARNING_PERIOD) {
            self.warned = Some(now);
            self.send(Report::Warned);
        }
    }

    /// This host must go. The driver stops the workers itself, with the signal that it got.
    pub fn handle_leave(&mut self, departure: Departure, now: Time) {
        if self.ending.is_some() {
            return;
        }
        let matters = match &self.link {
            Link::Up { remote, .. } => self.busy || remote.is_none(),
            Link::Broken | Link::Connecting => false,
        };
        (self.stopping, self.has_notice) = (true, departure.is_announced);
        self.stays_until = (self.has_notice && matters).then_some(now + self.hello.grace + SUMMARY_MARGIN);
        let verdict = Verdict::error(format!("this host {}", departure.why));
        self.ending = Some(Verdict { code: departure.code, ..verdict });
        self.send(Report::Leaving(departure));
        self.settle();
    }

    /// A host that is leaving waits only for its own workers from now on.
    pub fn handle_hurry(&mut self) {
        if self.stays_until.take().is_some() {
            self.settle();
        }
    }

    pub fn handle_tick(&mut self, now: Time) {
        self.check_lease(now);
        if self.stays_until.is_some_and(|until| now >= until) {
            self.handle_hurry();
        }
        let usual = self.limits.ping_interval.min(self.hello.keep_alive_timeout / 3);
        let interval = if self.busy { usual } else { usual.min(IDLE_PING) };
        if let Link::Up { pinged, .. } = &mut self.link
            && now >= *pinged + interval
        {
            *pinged = now;
            self.send(Report::Ping { sent: now });
        }
        if let Some((since, obstacle)) =
            self.unreached.clone().filter(|_| !self.busy && self.ending.is_none())
        {
            let limit =
                if self.reached_before { self.limits.reconnect_timeout } else { self.limits.connect_timeout };
            match now >= since.max(self.idle_since) + limit {
                true => {
                    self.handle_fatal(&format!("gave up after {} of waiting for {obstacle}", seconds(limit)))
                }
                false => self.mention_wait(&obstacle, now),
            }
        }
    }

    fn check_lease(&mut self, now: Time) {
        if matches!(self.link, Link::Up { answered, remote: Some(_), .. } if now >= answered + self.hello.keep_alive_timeout)
        {
            self.handle_disconnect(
                &format!("it has not answered for {}", seconds(self.hello.keep_alive_timeout)),
                now,
            );
        }
    }

    fn mention_wait(&mut self, whom: &str, now: Time) {
        let due = match &self.said {
            None => self.idle_since + QUIET,
            Some((at, said)) => (*at).max(self.idle_since) + if said == whom { REMINDER } else { QUIET },
        };
        if now >= due {
            self.said = Some((now, whom.to_owned()));
            self.say(format!("waiting for {whom}"));
        }
    }

    fn send(&mut self, report: Report) {
        if matches!(self.link, Link::Up { .. }) {
            self.actions.push_back(Action::Send(report));
        }
    }

    fn say(&mut self, text: String) {
        self.actions.push_back(Action::Say(text));
    }

    fn stop(&mut self, how: Stop) {
        if self.busy && (!std::mem::replace(&mut self.stopping, true) || how == Stop::Abandon) {
            self.actions.push_back(Action::Stop(how));
        }
    }

    fn end(&mut self, verdict: Verdict) {
        if self.ending.is_none() {
            self.ending = Some(verdict);
            self.stop(Stop::Abandon);
            self.settle();
        }
    }

    /// Does what had to wait until the workers were gone.
    fn settle(&mut self) {
        match (&self.ending, &self.link) {
            _ if self.busy || self.stays_until.is_some() => {}
            (Some(verdict), _) => {
                let mut verdict = verdict.clone();
                if verdict.code != 0 && verdict.failures.is_empty() {
                    verdict.failures = self.setback.failures.clone();
                }
                if verdict.code != 0 && verdict.stacks.is_empty() {
                    verdict.stacks = self.setback.stacks.clone();
                }
                if self.has_notice {
                    verdict.ending = self.setback.ending.clone();
                }
                self.actions.push_back(Action::Exit(verdict));
            }
            (None, Link::Broken) => {
                self.link = Link::Connecting;
                self.actions.push_back(Action::Connect);
            }
            (None, _) => {}
        }
    }
}
