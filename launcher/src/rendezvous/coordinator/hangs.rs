//! A job hangs when every host that still runs workers says that they have stalled.

use std::time::Duration;

use super::{Cause, Coordinator, Duty, Phase, Survey};
use crate::rendezvous::clock::Time;
use crate::rendezvous::message::{Conn, Order, Stall};
use crate::rendezvous::news::News;
use crate::rendezvous::stacks;
use crate::text::seconds;
use tpu_dist_supervision::Stacks;

/// The stacks are then shown without those of hosts that have not answered.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(15);

impl Coordinator {
    pub(super) fn note_stall(&mut self, conn: Conn, stall: Stall) {
        let Some(host) = self.hosts.get_mut(&conn) else { return };
        host.stall = stall;
        if stall == Stall::Moving && matches!(self.survey, Survey::Shown) {
            self.survey = Survey::None;
        }
    }

    pub(super) fn note_stacks(&mut self, conn: Conn, of_host: &Stacks) {
        if let Survey::Asked { awaited, stacks, .. } = &mut self.survey
            && awaited.remove(&conn)
        {
            stacks::gather(stacks, of_host);
        }
    }

    pub(super) fn watch_progress(&mut self, now: Time) {
        if !matches!(&self.phase, Phase::Running { held, .. } if held.is_empty()) {
            return self.survey = Survey::None;
        }
        let busy = || self.hosts.iter().filter(|(_, host)| host.duty == Duty::Busy);
        // A host whose workers are suspended holds the others up, which is a hang unless they are suspended too.
        let least = busy().map(|(_, host)| host.stall).filter(|&stall| stall != Stall::Suspended).min();
        match (least, &mut self.survey) {
            (Some(Stall::TimedOut), _) => {
                let limit = seconds(self.rules.hang_timeout.unwrap_or_default());
                self.interrupt(
                    &format!("no rank has made progress for {limit} (--hang-timeout)"),
                    Cause::Hang,
                );
            }
            (_, Survey::Asked { awaited, stacks, since })
                if awaited.is_empty() || now >= *since + SURVEY_TIMEOUT =>
            {
                let silent = awaited.iter().filter_map(|conn| self.hosts.get(conn));
                for host in silent {
                    stacks.add(host.ranks.clone(), "no answer from the host".to_owned());
                }
                let (seconds, stacks) = (self.rules.hang_warning.as_secs_f64(), stacks.to_string());
                self.survey = if least == Some(Stall::Moving) { Survey::None } else { Survey::Shown };
                self.announce(News::Hang { seconds, is_fatal: false, stacks });
            }
            (Some(Stall::Stalled), Survey::None) => {
                let awaited = busy().map(|(&conn, _)| conn).collect();
                self.survey = Survey::Asked { awaited, stacks: Stacks::default(), since: now };
                self.broadcast(&Order::Dump);
            }
            _ => {}
        }
    }
}
