//! Which losses an attempt outlives, under `--max-lost-workers`.

use std::ops::Range;

use super::{Coordinator, Duty, Phase};
use crate::rendezvous::message::{Conn, Failure, Order, Verdict};
use crate::rendezvous::news::News;
use crate::rendezvous::summary;
use crate::text::{count, name_ranks};

impl Coordinator {
    pub(super) fn lose_worker(&mut self, failure: Failure) {
        let reason = summary::headline(&failure);
        // The others cannot make up for a rank that fails in its save.
        if failure.is_after_notice || !self.do_without(failure.rank..failure.rank.saturating_add(1), &reason)
        {
            self.interrupt(&reason, self.cause_of(&failure));
        }
        self.setback.record([failure]);
    }

    /// Whether the attempt goes on without this host. It cannot without the coordinator, or rank 0's store.
    pub(super) fn do_without_host(&mut self, conn: Conn, reason: &str) -> bool {
        let Some(host) = self.hosts.get(&conn) else { return false };
        let is_spare = host.duty == Duty::Busy && host.hello.id != self.own.id && host.ranks.start > 0;
        is_spare && self.do_without(host.ranks.clone(), reason)
    }

    /// Writes `ranks` off and tells every host, unless that is over the limit or leaves nobody.
    fn do_without(&mut self, ranks: Range<u32>, reason: &str) -> bool {
        let limit = self.rules.max_lost_workers.min(self.world_size.saturating_sub(1)) as usize;
        let lost = self.lost_ranks.len() + ranks.len() - self.lost_ranks.range(ranks.clone()).count();
        if lost > limit || !matches!(self.phase, Phase::Running { .. }) {
            return false;
        }
        self.lost_ranks.extend(ranks.clone());
        let note = format!(
            "{reason}; the job goes on without {} ({lost} of {} that it may lose)",
            name_ranks(ranks),
            count(limit, "worker")
        );
        self.broadcast(&Order::Note(note.into()));
        true
    }

    /// The verdict once every worker that is left has succeeded.
    pub(super) fn success(&mut self) -> Verdict {
        if let Some(step) = self.outcome.stopped_at {
            let fates = self.outcome.fates.clone();
            let reason = format!("the job stopped on notice at step {step}");
            self.announce(News::Preemption { reason: "the ranks had notice".to_owned() });
            let ending = fates.describe();
            self.announce(News::Stopped { step: Some(step), fates });
            return Verdict { reason, ending, ..Verdict::default() };
        }
        if self.lost_ranks.is_empty() {
            return Verdict::default();
        }
        let reason = format!("the job succeeded without {}", name_ranks(self.lost_ranks.iter().copied()));
        Verdict { reason, ..Verdict::default() }
    }

    /// The end of a failure's reason.
    pub(super) fn describe_earlier_losses(&self) -> String {
        if self.lost_ranks.is_empty() {
            return String::new();
        }
        format!(
            ", and the job could lose no more after {} (--max-lost-workers {})",
            name_ranks(self.lost_ranks.iter().copied()),
            self.rules.max_lost_workers
        )
    }
}
