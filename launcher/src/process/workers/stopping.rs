//! From the request to stop to SIGKILL: flight records and stacks, the signal, and the grace period.

use std::time::{Duration, SystemTime};

use nix::sys::signal::Signal;
use tokio::time::Instant;
use tpu_dist_supervision::ToRank;

use super::{Attempt, LINGER, STACK_TIMEOUT, Stage};
use crate::output::say;
use crate::process::tree::{self, KILL_TIMEOUT, Tree};
use crate::process::worker::Worker;
use crate::text::{list, seconds};

const KILL_AGAIN: Duration = Duration::from_millis(50);
/// Ranks that have made no progress for this long are asked for their stacks before a signal can end them.
const SHORT_STALL: Duration = Duration::from_secs(3);

impl Attempt {
    /// The stage's deadline has come. Says whether to go on waiting for the processes.
    pub(super) fn end_stage(&mut self) -> bool {
        match self.stage {
            Stage::Running => {}
            Stage::Lingering if self.has_failed => self.dump(ToRank::DumpAfterFault, Signal::SIGTERM),
            Stage::Lingering => self.signal(Signal::SIGTERM),
            Stage::Dumping(signal) => self.signal(signal),
            Stage::Grace { until, .. } if self.deadline < until => {
                self.ranks.ask(ToRank::Dump);
                self.deadline = until;
            }
            Stage::Grace { .. } => {
                let grace = seconds(self.plan.grace);
                say(format!("the grace period of {grace} is over: killing {}", self.name_survivors()));
                self.kill();
            }
            Stage::Killing { since } if since.elapsed() > KILL_TIMEOUT => {
                let survivors = list(tree::survivors());
                say(format!("SIGKILL has not ended process {survivors}, which may still hold a device"));
                return false;
            }
            Stage::Killing { .. } => self.kill(),
        }
        true
    }

    /// The steps that need not wait for the stage's deadline.
    pub(super) fn continue_stopping(&mut self) {
        match self.stage {
            Stage::Dumping(signal) if self.ranks.have_all_answered() => self.signal(signal),
            Stage::Grace { signal, until, is_swept: false } => {
                let mut are_all_swept = true;
                for worker in &mut self.workers {
                    are_all_swept &= worker.sweep(&mut self.swept);
                }
                if are_all_swept {
                    Tree::read().signal_groups(signal, |_| true, &mut self.swept);
                    self.stage = Stage::Grace { signal, until, is_swept: true };
                }
            }
            _ => {}
        }
    }

    pub(super) fn stop_after_failure(&mut self) {
        if self.stage != Stage::Running {
            return;
        }
        if self.has_notice() {
            return self.stop_on_notice(Signal::SIGTERM);
        }
        self.has_failed = true;
        if self.paths.flight.as_ref().is_some_and(|folder| folder.path.is_dir()) {
            (self.stage, self.deadline) = (Stage::Lingering, Instant::now() + LINGER);
        } else {
            self.dump(ToRank::DumpAfterFault, Signal::SIGTERM);
        }
    }

    /// The grace period begins within `LINGER`, which is all that the coordinator allows for.
    pub(super) fn abandon(&mut self) {
        if matches!(self.stage, Stage::Running | Stage::Lingering) {
            self.has_failed = true;
            self.dump(ToRank::DumpAfterFault, Signal::SIGTERM);
        }
        if matches!(self.stage, Stage::Dumping(_)) {
            self.deadline = self.deadline.min(Instant::now() + LINGER);
        }
    }

    pub(super) fn stop_on_notice(&mut self, signal: Signal) {
        let has_stalled = self.ranks.has_joined && self.progress.idle() >= SHORT_STALL;
        match self.stage {
            Stage::Lingering if self.has_failed => self.dump(ToRank::DumpAfterFault, signal),
            Stage::Running if has_stalled && !self.ranks.takes_notice() => self.dump(ToRank::Dump, signal),
            Stage::Running | Stage::Lingering => self.signal(signal),
            Stage::Dumping(_) | Stage::Grace { .. } | Stage::Killing { .. } => {}
        }
    }

    fn dump(&mut self, order: ToRank, signal: Signal) {
        self.ranks.ask(order);
        (self.stage, self.deadline) = (Stage::Dumping(signal), Instant::now() + STACK_TIMEOUT);
    }

    /// Begins the grace period. Shortly before its end, the ranks that are left are asked for their stacks.
    fn signal(&mut self, signal: Signal) {
        let until = Instant::now() + self.plan.grace;
        self.stage = Stage::Grace { signal, until, is_swept: false };
        self.deadline = until - STACK_TIMEOUT.min(self.plan.grace / 2);
        self.signalled.get_or_insert_with(SystemTime::now);
        let tree = Tree::read();
        // A stopped process would otherwise sleep through its grace period.
        tree.signal_groups(Signal::SIGCONT, |_| true, &mut Default::default());
        for worker in &mut self.workers {
            worker.stop(&tree, &self.ranks.of_worker(worker.local_rank), signal, self.plan.grace);
        }
    }

    pub(super) fn kill(&mut self) {
        if !matches!(self.stage, Stage::Killing { .. }) {
            self.stage = Stage::Killing { since: Instant::now() };
            self.workers.iter_mut().for_each(Worker::note_kill);
        }
        self.deadline = Instant::now() + KILL_AGAIN;
        self.signalled.get_or_insert_with(SystemTime::now);
        tree::kill_groups(self.alive().map(|worker| worker.pid));
    }

    fn name_survivors(&self) -> String {
        let running = self.workers.iter().filter(|worker| worker.is_running());
        match list(running.map(|worker| format!("rank {}", self.at.first_rank + worker.local_rank))) {
            ranks if ranks.is_empty() => {
                format!("what the workers left behind (process {})", list(tree::survivors()))
            }
            ranks => ranks,
        }
    }
}
