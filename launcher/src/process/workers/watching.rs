//! Follows the ranks' progress, and collects their stacks when the job has stalled.

use std::time::Duration;

use tokio::time::Instant;
use tpu_dist_supervision::{Stacks, ToRank};

use super::{Activity, Attempt, STACK_TIMEOUT, Stage, WorkerEvent};
use crate::flight;
use crate::output::Pump;
use crate::process::ranks::Heard;
use crate::process::tree::Process;
use crate::process::worker::Worker;
use crate::rendezvous::gather_stacks;

/// How often news of stragglers is passed on, and idle workers are checked for being suspended.
const SLOW_TICK: Duration = Duration::from_secs(1);
/// Stands for the stack of a rank that gave none.
const NO_ANSWER: &str = "no answer";

impl Attempt {
    pub(super) fn note(&mut self, heard: Heard) {
        self.advance_clock();
        match heard {
            Heard::Nothing => {}
            Heard::Life => self.progress.note_life(),
            Heard::Training => self.progress.note_training(),
            Heard::Stragglers(stragglers) => self.stragglers = Some(stragglers),
        }
        self.publish();
    }

    pub(super) fn tick(&mut self) {
        self.advance_clock();
        let lively = self.workers.iter().filter(|worker| self.shows_life(worker)).count();
        // What the workers have left behind has the grace period.
        if lively > 0 || self.alive().next().is_none() {
            self.progress.note_life();
        }
        if self.slow_tick.elapsed() >= SLOW_TICK {
            self.slow_tick = Instant::now();
            self.is_suspended = self.progress.idle() >= SLOW_TICK / 2 && self.are_all_suspended();
            self.pass_on_stragglers();
        }
        if self.survey.is_some_and(|until| self.ranks.have_all_answered() || Instant::now() >= until) {
            self.survey = None;
            let stacks = self.take_stacks(|worker| worker.ended.is_none());
            let (paths, first_rank, whole) = (self.paths.clone(), self.at.first_rank, stacks.clone());
            tokio::task::spawn_blocking(move || {
                flight::save_stacks(&paths, first_rank, "in a stall", &whole)
            });
            let _ = self.events.send(WorkerEvent::Stacks(stacks));
        }
        self.publish();
    }

    pub(super) fn begin_survey(&mut self) {
        if self.stage == Stage::Running {
            self.ranks.ask(ToRank::Dump);
            self.survey = Some(Instant::now() + STACK_TIMEOUT);
        }
    }

    pub(super) fn pass_on_stragglers(&mut self) {
        if let Some(stragglers) = self.stragglers.take() {
            let _ = self.events.send(WorkerEvent::Stragglers(stragglers));
        }
    }

    /// The answers of the workers that are `wanted`.
    pub(super) fn take_stacks(&mut self, wanted: impl Fn(&Worker) -> bool) -> Stacks {
        let (mut answers, mut stacks, mut bounded) =
            (std::mem::take(&mut self.ranks.stacks), Stacks::default(), Stacks::default());
        for worker in self.workers.iter().filter(|worker| wanted(worker)) {
            let text = answers.remove(&worker.local_rank).unwrap_or_else(|| NO_ANSWER.to_owned());
            stacks.add([self.at.first_rank + worker.local_rank], text);
        }
        gather_stacks(&mut bounded, &stacks);
        bounded
    }

    fn advance_clock(&mut self) {
        let now = Instant::now();
        self.progress.advance(now - std::mem::replace(&mut self.clock, now), self.is_suspended);
    }

    pub(super) fn publish(&self) {
        self.activity.send_replace(Activity {
            stall: self.progress.stall(),
            idle: self.progress.idle(),
            trained: self.progress.trained(),
            takes_notice: self.ranks.takes_notice(),
        });
    }

    /// Output shows it while the rank is in no group. A worker that waits for a reader does not hang either.
    fn shows_life(&self, worker: &Worker) -> bool {
        let has_written = worker.pumps.iter().filter(|pump| pump.take_has_read()).count() > 0;
        let is_in_group =
            || self.ranks.of_worker(worker.local_rank).iter().any(|rank| rank.pulse.is_in_group);
        worker.pumps.iter().any(Pump::is_held_up) || (has_written && !is_in_group())
    }

    fn are_all_suspended(&self) -> bool {
        let is_stopped = |pid| Process::read(pid).is_some_and(|process| process.is_stopped);
        let is_suspended = |worker: &Worker| match &self.ranks.of_worker(worker.local_rank)[..] {
            [] => is_stopped(worker.pid),
            ranks => ranks.iter().all(|rank| is_stopped(rank.pid)),
        };
        self.alive().next().is_some() && self.alive().all(is_suspended)
    }
}
