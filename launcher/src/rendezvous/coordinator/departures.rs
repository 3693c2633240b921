//! Hosts and ranks that are told to stop. A host that has notice stays until the workers of all hosts have ended.

use std::sync::Arc;

use super::{Cause, Coordinator, Duty, Phase};
use crate::rendezvous::clock::Time;
use crate::rendezvous::message::{Conn, DIED_OF_WARNING, Departure, Failure, Order, Verdict};
use crate::rendezvous::news::News;
use crate::rendezvous::outcome::Outcome;

impl Coordinator {
    pub(super) fn note_departure(&mut self, conn: Conn, departure: Departure) {
        let Some(host) = self.hosts.get_mut(&conn) else { return };
        host.leaving = true;
        let (reason, is_own) = (format!("{} {}", host.label(), departure.why), host.hello.id == self.own.id);
        let had_ranks = !host.ranks.is_empty();
        let (ends_job, is_needed) = (is_own && !self.rules.movable, self.is_needed(conn));
        let is_in_attempt = matches!(self.phase, Phase::Running { .. } | Phase::Stopping(_));
        let was_needed = had_ranks && matches!(self.phase, Phase::Stopping(_));

        if departure.is_announced && is_in_attempt && (is_needed || was_needed || is_own) {
            if self.notice.is_none() {
                self.announce(News::Preemption { reason: reason.clone() });
            }
            // Ranks that take notice stop together, on every host.
            if departure.takes_notice || !self.do_without_host(conn, &reason) {
                self.interrupt(&reason, Cause::Notice);
                self.notice.get_or_insert(Verdict { code: departure.code, ..Verdict::error(reason) });
            }
        } else if ends_job {
            let code = if departure.is_announced && self.ledger.attempts > 0 { departure.code } else { 1 };
            self.finish(Verdict { code, reason, ..self.diagnose() });
        } else if is_needed && !self.do_without_host(conn, &reason) {
            self.lose(reason);
        } else if self.hosts[&conn].duty != Duty::Busy {
            self.send(conn, Order::Finish(Arc::default()));
        }
    }

    /// A host has relayed SIGUSR1, with which Slurm warns of the end.
    pub(super) fn note_warning(&mut self, now: Time) {
        if matches!(self.phase, Phase::Running { .. } | Phase::Stopping(_)) {
            self.warned = Some(now);
        }
    }

    /// How the other workers are stopped. After a notice they may be saving, whatever has happened to this one.
    pub(super) fn cause_of(&self, failure: &Failure) -> Cause {
        if failure.is_after_notice || self.died_of_warning(failure) { Cause::Notice } else { Cause::Failure }
    }

    /// Whether a notice is all that ended the workers: one died of the warning, or they stopped on notice and none went wrong.
    pub(super) fn is_due_to_notice(&self, failures: &[Failure], outcome: &Outcome) -> bool {
        let Some(root) = failures.first() else { return false };
        let is_orderly = failures.iter().all(Failure::is_orderly) && outcome.fates.raised.is_empty();
        self.died_of_warning(root) || (root.is_after_notice && is_orderly)
    }

    fn died_of_warning(&self, failure: &Failure) -> bool {
        self.warned.is_some() && failure.code == DIED_OF_WARNING
    }

    /// Lets the hosts go that only wait to hear how the attempt ended.
    pub(super) fn see_off(&mut self, verdict: &Verdict) {
        let verdict = Arc::new(verdict.clone());
        let leaving = self.hosts.iter().filter(|(_, host)| host.leaving);
        for conn in leaving.map(|(&conn, _)| conn).collect::<Vec<_>>() {
            self.send(conn, Order::Finish(verdict.clone()));
        }
    }

    pub(super) fn is_own_going(&self) -> bool {
        self.own_left || self.conns_by_id.get(&self.own.id).is_some_and(|conn| self.hosts[conn].leaving)
    }
}
