//! Whether a host that asks may join.

use std::sync::Arc;

use super::{Coordinator, Duty, Host, Output, Phase};
use crate::rendezvous::clock::Time;
use crate::rendezvous::message::{Conn, Contact, Hello, Order, Position, Stall, Verdict};
use crate::rendezvous::roster;
use crate::text::count;

impl Coordinator {
    pub(super) fn admit(
        &mut self,
        conn: Conn,
        hello: Hello,
        contact: Contact,
        job: Option<u64>,
        now: Time,
    ) -> bool {
        // A host joins only with no workers, so whatever it ran before is gone.
        self.remove(conn, "joined twice");
        if let Some(&earlier) = self.conns_by_id.get(&hello.id) {
            self.remove(earlier, "lost its connection");
        }
        self.fences.remove(&hello.id);

        if let Some(verdict) = self.resume(job).or_else(|| self.objection(&hello, &contact, job)) {
            self.send(conn, Order::Finish(verdict));
        } else if !self.is_over() {
            if let (Position::Fixed { slice, index }, 0) = (&hello.position, self.ledger.attempts) {
                self.claims.insert((slice.clone(), *index), conn);
            }
            self.conns_by_id.insert(hello.id, conn);
            self.hosts.insert(
                conn,
                Host {
                    hello,
                    contact,
                    joined: now,
                    heard: now,
                    duty: Duty::Idle,
                    leaving: false,
                    ranks: 0..0,
                    stall: Stall::Moving,
                },
            );
            return true;
        }
        self.outputs.push_back(Output::Close(conn));
        false
    }

    /// With no id, a host that finds the job full is far more likely a second job than a spare. It may also be a
    /// replacement, so it stays until every host of the attempt has shown that it outlived its coming.
    pub(super) fn dismiss_spares(&mut self) {
        let Phase::Running { held, size } = &self.phase else { return };
        if !held.is_empty() || *size < self.rules.max_hosts as usize || self.hosts.len() <= *size {
            return;
        }
        let (extra, placed): (Vec<_>, Vec<_>) =
            self.hosts.iter().partition(|(_, host)| host.ranks.is_empty());
        let Some(all_heard) = placed.iter().map(|(_, host)| host.heard).min() else { return };
        let spares = extra.into_iter().filter(|(_, host)| !host.hello.has_job_id && host.joined < all_heard);
        let spares: Vec<_> =
            spares.filter(|(_, host)| host.hello.id != self.own.id).map(|(&conn, _)| conn).collect();
        for conn in spares {
            let verdict = Verdict::error(format!(
                "a job already runs here on all of its {}. For another job, give it an --rdzv-id or a port of its \
                 own; for spare hosts, give all hosts the same --rdzv-id",
                count(self.rules.max_hosts, "host")
            ));
            self.send(conn, Order::Finish(Arc::new(verdict)));
            self.remove(conn, "was one host too many");
        }
    }

    /// Takes up the predecessor's job when one of its hosts comes. Gives the verdict if that job is over.
    fn resume(&mut self, job: Option<u64>) -> Option<Arc<Verdict>> {
        let inherited = self.inherited.as_ref().filter(|ledger| Some(ledger.job) == job)?;
        if let Some(verdict) = &inherited.verdict {
            return Some(Arc::new(verdict.clone()));
        }
        self.ledger = self.inherited.take()?;
        self.announced = true;
        self.restarts = self.ledger.restarts + u32::from(!self.ledger.is_settled);
        let (restarts, limit) = (self.restarts, self.rules.max_restarts);
        if restarts > limit {
            self.finish(Verdict::error(format!(
                "the job lost its coordinator, and has used its {}",
                count(limit, "restart")
            )));
        }
        None
    }

    fn objection(&mut self, hello: &Hello, contact: &Contact, job: Option<u64>) -> Option<Arc<Verdict>> {
        if job.is_some_and(|job| job != self.ledger.job) {
            return Some(Arc::new(Verdict::error(
                "the job that this host was part of is gone, and a new one has taken its place",
            )));
        }
        if let Phase::Over(verdict) = &self.phase {
            // A newcomer belongs to the next job, unless this one never started.
            return verdict.clone().filter(|_| job.is_some() || self.ledger.attempts == 0);
        }
        let verdict = Verdict::error(self.disagreement(hello, contact)?);
        // Before the first start there is no telling who is right, so everyone hears of it.
        if self.ledger.attempts == 0 {
            self.finish(verdict.clone());
        }
        Some(Arc::new(verdict))
    }

    fn disagreement(&self, hello: &Hello, contact: &Contact) -> Option<String> {
        let name = roster::label(hello, contact);
        // The version sorts last, and explains any other difference.
        if let Some((term, ours)) =
            self.own.terms.iter().rfind(|(term, ours)| hello.terms.get(*term) != Some(ours))
        {
            let theirs = hello.terms.get(term).map_or("none", String::as_str);
            let own = self
                .conns_by_id
                .get(&self.own.id)
                .map_or(self.own.name.clone(), |conn| self.hosts[conn].label());
            return Some(format!(
                "hosts disagree on the {term}: {own} has {ours}, but {name} has {theirs}. Make it the same on every host"
            ));
        }
        // Later, a second claim is a replacement, which waits until the first host is lost.
        let (Position::Fixed { slice, index }, 0) = (&hello.position, self.ledger.attempts) else {
            return None;
        };
        let rival =
            self.hosts.get(self.claims.get(&(slice.clone(), *index))?).filter(|rival| !rival.leaving)?;
        let position = match slice {
            (number, name) if name.is_empty() => format!(
                "node rank {}",
                u64::from(*number) * u64::from(self.rules.slice_hosts) + u64::from(*index)
            ),
            (_, name) => format!("worker {index} of slice {name}"),
        };
        Some(format!(
            "{} and {name} both claim to be {position}: give each host its own --node-rank or TPU_WORKER_ID",
            rival.label()
        ))
    }
}
