//! What the user reads when an attempt fails, and the error file that a scheduler reads.

use std::fmt::Write;
use std::path::Path;

use super::message::{Failure, Verdict};
use crate::text::count;

/// "rank 2 on host-b exited with code 1".
pub fn headline(failure: &Failure) -> String {
    format!("rank {} on {} {}", failure.rank, failure.host, failure.how)
}

/// The cause, and then where the other ranks were.
pub fn describe(verdict: &Verdict) -> String {
    let mut text = describe_cause(verdict);
    if !verdict.stacks.is_empty() {
        text += "\n  the ranks that tpurun stopped were here:";
        text.extend(verdict.stacks.lines().flat_map(|line| ["\n  ", line]));
    }
    text
}

/// The reason, then the first failure with its traceback, then a line for each that has a cause of its own.
fn describe_cause(verdict: &Verdict) -> String {
    let mut text = verdict.reason.clone();
    if !verdict.ending.is_empty() {
        let _ = write!(text, "; {}", verdict.ending);
    }
    let Some((first, later)) = verdict.failures.split_first() else { return text };
    let pid = first.pid.map(|pid| format!(", pid {pid}")).unwrap_or_default();
    let _ = write!(
        text,
        "\n  first failure: rank {} (local rank {}{pid}) on {} {}",
        first.rank, first.local_rank, first.host, first.how
    );
    let unsaid = if first.trace.contains(&first.message) { "" } else { &first.message };
    for line in first.trace.lines().chain(unsaid.lines()) {
        let _ = write!(text, "\n    {line}");
    }
    for failure in later {
        let delay = failure.at.saturating_sub(first.at).as_secs_f64();
        let message = failure.message.lines().next().map(|line| format!(": {line}")).unwrap_or_default();
        let _ = write!(text, "\n  {delay:.2} s later: {}{message}", headline(failure));
    }
    if verdict.consequences > 0 {
        let _ = write!(
            text,
            "\n  as a result, a collective failed on {}",
            count(verdict.consequences, "other worker")
        );
    }
    text
}

/// Writes the root cause in the form that torch's `@record` uses.
pub fn write_error_file(path: &Path, verdict: &Verdict) -> std::io::Result<()> {
    let first = verdict.failures.first();
    let at = first.map_or_else(|| std::time::UNIX_EPOCH.elapsed().unwrap_or_default(), |first| first.at);
    let record = serde_json::json!({"message": {
        "message": first.map(|first| &first.message).filter(|message| !message.is_empty()).unwrap_or(&verdict.reason),
        "extraInfo": {"py_callstack": first.map_or("", |first| &first.trace), "timestamp": at.as_secs().to_string()},
        "errorCode": verdict.code,
    }});
    std::fs::write(path, record.to_string())
}
