//! What has happened to the job on this host: kept as counts, written to the event log, and served as metrics.

mod event_log;
mod metrics;
mod tally;

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::json;

use self::event_log::EventLog;
use self::tally::Tally;
use crate::output::say;
use crate::plan::Plan;
use crate::process::Activity;
use crate::rendezvous::{Assignment, News, Stragglers, Verdict};
use crate::text::seconds;

/// tpurun speaks of a straggler by itself once that costs more than this share of the job's time.
const NOTABLE_COST: f64 = 0.1;
/// It does so for this many sets of ranks in an attempt.
const MAX_SAID: usize = 64;
/// The same stragglers go in the event log no more often than this, though their costs keep changing.
const LOG_PERIOD: Duration = Duration::from_secs(600);

pub struct Journal {
    tally: Arc<Mutex<Tally>>,
    log: Option<EventLog>,
    attempt: Option<u32>,
    said_stragglers: HashSet<BTreeSet<u32>>,
    logged_stragglers: Option<(Instant, BTreeSet<u32>)>,
}

impl Journal {
    /// Begins to serve the metrics, if they are asked for.
    pub fn new(plan: &Plan) -> Result<Self> {
        let tally = Arc::new(Mutex::new(Tally::new(&plan.meeting.identity.run_id)));
        if let Some(address) = plan.metrics {
            metrics::serve(address, tally.clone())?;
        }
        Ok(Self { tally, log: None, attempt: None, said_stragglers: HashSet::new(), logged_stragglers: None })
    }

    pub fn keep_log_in(&mut self, folder: &Path) -> Result<()> {
        self.log = Some(EventLog::open(folder.join("events.jsonl"))?);
        Ok(())
    }

    pub fn note_start(&mut self, at: &Assignment, workers: u32) {
        self.attempt = Some(at.attempt);
        self.said_stragglers.clear();
        self.logged_stragglers = None;
        self.tally.lock().note_start(at);
        self.write(json!({
            "event": "start",
            "restarts": at.restarts,
            "hosts": at.hosts,
            "world_size": at.world_size,
            "first_rank": at.first_rank,
            "workers": workers,
        }));
    }

    pub fn note_activity(&self, activity: Activity) {
        self.tally.lock().running = Some(activity);
    }

    pub fn note_workers_gone(&self) {
        self.tally.lock().note_workers_gone();
    }

    pub fn note(&mut self, news: &News) {
        self.tally.lock().note(news);
        let is_new = match news {
            News::Stragglers(stragglers) => self.note_stragglers(stragglers),
            _ => true,
        };
        if is_new {
            self.write(json!(news));
        }
    }

    /// Says the share of time spent training, unless no rank made a call or the run was a plain one that asked for no logs.
    pub fn note_end(&self, verdict: &Verdict) {
        let tally = self.tally.lock();
        let (trained, wall) = (tally.trained(), tally.start.elapsed());
        let share = tally.training_share();
        let is_eventful = tally.starts > 1 || tally.preemptions > 0;
        if let Some(trained) = trained.filter(|_| is_eventful || self.log.is_some()) {
            let (percent, trained, wall) = (share * 100.0, seconds(trained), seconds(wall));
            say(format!("training took {percent:.0}% of the time ({trained} of {wall})"));
        }
        self.write(json!({
            "event": "end",
            "code": verdict.code,
            "reason": verdict.reason,
            "seconds": wall.as_secs_f64(),
            "training_seconds": trained.unwrap_or(Duration::ZERO).as_secs_f64(),
            "training_share": share,
        }));
    }

    pub async fn close(self) {
        if let Some(log) = self.log {
            log.close().await;
        }
    }

    /// Speaks of costly ones, and says whether they are worth a line in the log.
    fn note_stragglers(&mut self, stragglers: &Stragglers) -> bool {
        let ranks_over = |least| {
            let late = stragglers.ranks.iter().filter(|rank| rank.cost > least);
            late.map(|rank| rank.rank).collect::<BTreeSet<_>>()
        };
        let (all, costly) = (ranks_over(0.0), ranks_over(NOTABLE_COST));
        let is_said = !costly.is_empty()
            && self.said_stragglers.len() < MAX_SAID
            && self.said_stragglers.insert(costly);
        if is_said {
            say(&stragglers.text);
        }
        let is_known = |(at, ranks): &(Instant, _)| *ranks == all && at.elapsed() < LOG_PERIOD;
        let is_new = is_said || !self.logged_stragglers.as_ref().is_some_and(is_known);
        if is_new {
            self.logged_stragglers = Some((Instant::now(), all));
        }
        is_new
    }

    fn write(&self, event: serde_json::Value) {
        if let Some(log) = &self.log {
            log.write(self.attempt, event);
        }
    }
}
