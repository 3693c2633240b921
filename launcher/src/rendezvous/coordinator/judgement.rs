//! What follows once an attempt's workers have stopped: another attempt, or the end.

use std::time::Duration;

use super::{Cause, Coordinator, Duty, Phase};
use crate::rendezvous::clock::Time;
use crate::rendezvous::message::{Order, Verdict};
use crate::rendezvous::news::News;
use crate::rendezvous::outcome::Outcome;
use crate::rendezvous::{roster, stacks, summary};
use crate::text::{count, seconds};

impl Coordinator {
    /// Every worker that can be reached has stopped.
    pub(super) fn judge(&mut self, cause: Cause, now: Time) {
        let (mut verdict, culprits) = (self.diagnose(), self.culprits());
        let (outcome, notice) = (std::mem::take(&mut self.outcome), self.notice.take());
        let (excerpts, setback) = (std::mem::take(&mut self.excerpts), std::mem::take(&mut self.setback));
        let was_finishing = std::mem::take(&mut self.some_done) && outcome.stopped_at.is_none();
        let cause = match (&notice, cause) {
            (Some(_), Cause::Growth) => Cause::Notice,
            // A scheduler may signal every process, and a worker may die of that before its tpurun hears.
            (Some(notice), Cause::Failure) if notice.code == verdict.code => Cause::Notice,
            (_, Cause::Failure) | (None, Cause::Notice) => {
                let is_announced =
                    setback.losses.is_empty() && self.is_due_to_notice(&verdict.failures, &outcome);
                if is_announced { Cause::Notice } else { Cause::Failure }
            }
            _ => cause,
        };
        if matches!(cause, Cause::Notice | Cause::Growth) {
            self.policy.note_no_failure(now.saturating_sub(self.started));
        }
        verdict.stacks = stacks::brief(&outcome.stacks);

        let next = match cause {
            Cause::Growth => Ok(None),
            Cause::Notice => self.after_notice(&mut verdict, notice, &outcome, was_finishing),
            Cause::Failure | Cause::Hang => {
                if cause == Cause::Hang {
                    let (reason, stacks) = (setback.reason, outcome.stacks.to_string());
                    verdict = Verdict { is_hang: true, stacks, ..Verdict::error(reason) };
                }
                if verdict.failures.first().is_some_and(|root| root.is_after_notice) {
                    verdict.ending = outcome.describe();
                }
                let gives_way = self.strike(culprits);
                self.after_failure(&mut verdict, &outcome, was_finishing, gives_way, now)
            }
        };
        let delay = match next {
            Ok(delay) => delay,
            Err(why) => {
                verdict.reason += &why;
                // A host that is being stopped has no time to wait for a report.
                let is_hurried = cause == Cause::Notice || self.is_own_going();
                return self.fail(verdict, if is_hurried { Vec::new() } else { excerpts }, now);
            }
        };
        self.see_off(&verdict);
        let (is_spent, delay) = (delay.is_some(), delay.unwrap_or_default());
        self.announce(News::Restart {
            restarts: self.restarts,
            is_spent,
            delay_seconds: delay.as_secs_f64(),
        });
        self.hosts.values_mut().for_each(|host| host.duty = Duty::Idle);
        (self.phase, self.not_before) = (Phase::Gathering { since: now }, now + delay);
        self.advance(now);
    }

    /// The error is the end of the verdict's reason.
    fn after_notice(
        &mut self,
        verdict: &mut Verdict,
        notice: Option<Verdict>,
        outcome: &Outcome,
        was_finishing: bool,
    ) -> Result<Option<Duration>, String> {
        let (mut objection, every_host_stays) = (None, notice.is_none());
        match notice {
            Some(notice) => *verdict = Verdict { stacks: std::mem::take(&mut verdict.stacks), ..notice },
            None => {
                verdict.reason +=
                    if self.warned.is_some() { " after the warning SIGUSR1" } else { " after a notice" };
                self.announce(News::Preemption { reason: verdict.reason.clone() });
                objection = self.policy.listed_code(verdict);
            }
        }
        verdict.ending = outcome.describe();
        self.announce(News::Stopped { step: outcome.stopped_at, fates: outcome.fates.clone() });

        let is_stranded = self.is_own_going() && !self.rules.movable;
        if let Some(why) = objection {
            return Err(format!(", and the job is not restarted: {why}"));
        } else if was_finishing && (is_stranded || !self.has_enough_hosts()) {
            verdict.code = 1;
            return Err(" while the job was finishing".to_owned());
        } else if is_stranded || (every_host_stays && self.rules.max_restarts == 0) {
            return Err(String::new());
        } else if !self.has_enough_hosts() && self.rules.max_restarts == 0 {
            return Err(
                ", which leaves too few hosts (with --max-restarts, the job waits for more)".to_owned()
            );
        }
        self.tell_those_who_stay(format!("going on with no restart spent: {}", summary::describe(verdict)));
        Ok(None)
    }

    /// Spends a restart, and gives the time to wait before it. The error is the end of the verdict's reason.
    fn after_failure(
        &mut self,
        verdict: &mut Verdict,
        outcome: &Outcome,
        was_finishing: bool,
        gives_way: bool,
        now: Time,
    ) -> Result<Option<Duration>, String> {
        let stalled = self.rules.hang_timeout.filter(|_| verdict.is_hang).unwrap_or_default();
        if verdict.is_hang {
            let stacks = verdict.stacks.clone();
            self.announce(News::Hang { seconds: stalled.as_secs_f64(), is_fatal: true, stacks });
        } else {
            verdict.reason += &self.describe_earlier_losses();
        }
        let root = verdict.failures.first();
        self.announce(News::Failure {
            reason: verdict.reason.clone(),
            code: verdict.code,
            rank: root.map(|root| root.rank),
            host: root.map(|root| root.host.clone()),
            message: root.map(|root| root.message.clone()),
        });

        let (limit, ran) = (self.rules.max_restarts, now.saturating_sub(self.started + stalled));
        if limit == 0 || (self.is_own_going() && !self.rules.movable) {
            return Err(String::new());
        } else if self.restarts >= limit {
            return Err(format!(", and the job has used its {}", count(limit, "restart")));
        } else if let Some(why) = self.policy.objection(verdict, outcome, ran, gives_way) {
            return Err(format!(", and the job is not restarted: {why}"));
        } else if was_finishing && !self.has_enough_hosts() {
            return Err(" while the job was finishing".to_owned());
        }
        self.restarts += 1;
        self.tell_those_who_stay(format!(
            "restart {} of {limit}: {}",
            self.restarts,
            summary::describe(verdict)
        ));
        let delay = self.policy.next_delay(ran);
        if !delay.is_zero() {
            self.tell_those_who_stay(format!("backing off for {} before the restart", seconds(delay)));
        }
        Ok(Some(delay))
    }

    fn has_enough_hosts(&self) -> bool {
        roster::select(self.candidates(), &self.rules).len() >= self.rules.min_hosts as usize
    }

    fn tell_those_who_stay(&mut self, text: String) {
        let note = Order::Note(text.into());
        for conn in self.candidates().map(|host| host.conn).collect::<Vec<_>>() {
            self.send(conn, note.clone());
        }
    }
}
