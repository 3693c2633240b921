//! The job's counts, and their text in Prometheus's format.

use std::fmt::Write;
use std::time::{Duration, Instant};

use tpu_dist_supervision::Straggler;

use crate::process::Activity;
use crate::rendezvous::{Assignment, News};

pub struct Tally {
    pub start: Instant,
    pub starts: u32,
    pub preemptions: u32,
    /// While workers run.
    pub running: Option<Activity>,
    run_id: String,
    world_size: u32,
    restarts: u32,
    failures: u32,
    hangs: u32,
    stragglers: Vec<Straggler>,
    /// In the attempts that have ended.
    trained_before: Option<Duration>,
}

impl Tally {
    pub fn new(run_id: &str) -> Self {
        Self {
            start: Instant::now(),
            starts: 0,
            preemptions: 0,
            running: None,
            run_id: run_id.to_owned(),
            world_size: 0,
            restarts: 0,
            failures: 0,
            hangs: 0,
            stragglers: Vec::new(),
            trained_before: None,
        }
    }

    pub fn note_start(&mut self, at: &Assignment) {
        self.starts += 1;
        (self.world_size, self.restarts, self.running) =
            (at.world_size, at.restarts, Some(Activity::default()));
        self.stragglers.clear();
    }

    pub fn note_workers_gone(&mut self) {
        (self.trained_before, self.running) = (self.trained(), None);
    }

    pub fn note(&mut self, news: &News) {
        match news {
            News::Failure { .. } => self.failures += 1,
            News::Hang { .. } => self.hangs += 1,
            News::Preemption { .. } => self.preemptions += 1,
            News::Stragglers(stragglers) => self.stragglers = stragglers.ranks.clone(),
            News::Restart { restarts, .. } => self.restarts = *restarts,
            News::Stopped { .. } => {}
        }
    }

    /// `None` if no rank of this host has made a call.
    pub fn trained(&self) -> Option<Duration> {
        let now = self.running.and_then(|activity| activity.trained);
        self.trained_before.into_iter().chain(now).reduce(|before, now| before + now)
    }

    pub fn training_share(&self) -> f64 {
        self.trained().map_or(0.0, |trained| trained.div_duration_f64(self.start.elapsed()))
    }

    pub fn metrics(&self) -> String {
        let idle = self.running.map(|activity| activity.idle).unwrap_or_default();
        let trained = self.trained().unwrap_or_default();
        let mut text = String::new();
        for (name, help, value) in [
            ("starts_total", "Attempts started on this host.", self.starts.into()),
            ("restarts_total", "Restarts that the job has spent.", self.restarts.into()),
            ("failures_total", "Attempts that failed.", self.failures.into()),
            ("hangs_total", "Warnings and failures for lack of progress.", self.hangs.into()),
            ("preemptions_total", "Announced stops.", self.preemptions.into()),
            ("running", "1 while this host runs workers.", u8::from(self.running.is_some()).into()),
            ("world_size", "Ranks in the latest attempt.", self.world_size.into()),
            ("seconds_total", "Time since tpurun started.", self.start.elapsed().as_secs_f64()),
            ("training_seconds_total", "Time spent training.", trained.as_secs_f64()),
            ("training_ratio", "The share of time spent training.", self.training_share()),
            ("idle_seconds", "Time since this host's ranks made progress.", idle.as_secs_f64()),
        ] {
            family(&mut text, name, help, [(String::new(), value)]);
        }
        family(&mut text, "info", "The job's name.", [(format!("{{run_id={}}}", quote(&self.run_id)), 1.0)]);
        let costs = self.stragglers.iter().map(|Straggler { rank, slow, cost }| {
            (format!("{{rank=\"{rank}\",slow={}}}", quote(slow)), *cost)
        });
        family(
            &mut text,
            "straggler_cost_ratio",
            "The share of the job's time that a late rank costs.",
            costs,
        );
        text
    }
}

/// Each sample is its labels and its value.
fn family(text: &mut String, name: &str, help: &str, samples: impl IntoIterator<Item = (String, f64)>) {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let _ = writeln!(text, "# HELP tpurun_{name} {help}\n# TYPE tpurun_{name} {kind}");
    for (labels, value) in samples {
        let _ = writeln!(text, "tpurun_{name}{labels} {value}");
    }
}

fn quote(label: &str) -> String {
    format!("\"{}\"", label.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}
