//! What tpurun says once the job has ended.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tpu_dist_settings::vars;

use crate::flight;
use crate::output::{say, without_shown_tables};
use crate::plan::{AttemptPaths, Plan};
use crate::rendezvous::{Verdict, describe, write_error_file};
use crate::text::list;

/// Where one attempt on this host may have left files.
pub struct Traces {
    pub number: u32,
    pub paths: Arc<AttemptPaths>,
    pub ranks: Range<u32>,
}

impl Traces {
    pub fn stacks(&self) -> Option<PathBuf> {
        flight::stacks_path(&self.paths, self.ranks.start)
    }

    fn flight_records(&self) -> Option<&Path> {
        let folder = self.paths.flight.as_ref()?;
        flight::exist(&self.paths, self.ranks.clone()).then_some(&folder.path)
    }
}

pub fn announce(plan: &Plan, verdict: &Verdict, attempts: &[Traces]) {
    let last = attempts.last();
    for earlier in &attempts[..attempts.len().saturating_sub(1)] {
        if let Some(folder) = earlier.flight_records() {
            let is_shared = plan.logs.flight_dir.is_some();
            let choice =
                if is_shared { format!(", for --attempt {}", earlier.paths.id) } else { String::new() };
            say(format!(
                "the flight records of attempt {} are in {}{choice}",
                earlier.number,
                folder.display()
            ));
        }
    }
    let stacks: Vec<_> = attempts.iter().filter_map(Traces::stacks).filter(|path| path.is_file()).collect();
    if !stacks.is_empty() {
        say(format!("whole stacks are in {}", list(stacks.iter().rev().map(|path| path.display()))));
    }
    if verdict.code != 0 {
        announce_failure(plan, verdict, last.is_some());
    } else if !verdict.reason.is_empty() {
        say(describe(verdict));
    }

    let records = last.and_then(Traces::flight_records);
    let of_this_host = || {
        let failed = last.filter(|_| verdict.code != 0 && records.is_some())?;
        flight::report(plan.program.python.as_ref()?, &failed.paths)
    };
    let report = verdict.report.clone().or_else(of_this_host).unwrap_or_default();
    let indented: String = without_shown_tables(&report).lines().map(|line| format!("\n  {line}")).collect();
    if let Some(folder) = records {
        say(format!("flight records are in {}{indented}", folder.display()));
    } else if !report.is_empty() {
        say(format!("flight records are on other hosts{indented}"));
    }
}

fn announce_failure(plan: &Plan, verdict: &Verdict, has_run: bool) {
    let outcome = match (has_run, verdict.failures.is_empty() && !verdict.is_hang) {
        (false, _) => "",
        (true, true) => "the job stopped: ",
        (true, false) => "the job failed: ",
    };
    say(without_shown_tables(&format!("{outcome}{}", describe(verdict))));
    if let Some(path) = plan.env.path(vars::TORCHELASTIC_ERROR_FILE)
        && let Err(error) = write_error_file(path, verdict)
    {
        say(format!("cannot write the error file {}: {error}", path.display()));
    }
}
