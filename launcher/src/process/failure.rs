//! Whether a worker failed by itself, when, and with which words.

use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::Value;

use crate::output::Tail;
use crate::text::{read_bounded, tail};

const MAX_ERROR_FILE_BYTES: usize = 1 << 20;
const MAX_TRACE_BYTES: usize = 16 << 10;
const MAX_MESSAGE_CHARS: usize = 1000;
/// A traceback printed longer than this before the end was of an exception that the program survived.
const TRACEBACK_AGE: Duration = Duration::from_secs(10);

pub struct Evidence {
    pub at: SystemTime,
    pub message: String,
    pub trace: String,
}

/// A process can take seconds to exit after its exception, and its peers may fail and exit sooner. So a
/// failure dates from its error file or its traceback where there is one.
pub fn examine(by_itself: bool, ended: SystemTime, error_file: Option<&Path>, stderr: &Tail) -> Evidence {
    let evidence = error_file.and_then(recorded).unwrap_or_else(|| {
        let recent = stderr
            .traceback_time()
            .filter(|&at| ended.duration_since(at).unwrap_or_default() < TRACEBACK_AGE);
        let trace = stderr.text(recent.is_some());
        let exception =
            trace.lines().skip(1).find(|line| recent.is_some() && !line.is_empty() && !line.starts_with(' '));
        // A worker that was stopped may have logged an exception and carried on.
        let fatal = by_itself || stderr.uncaught;
        let at = recent.filter(|_| fatal).unwrap_or(ended);
        Evidence { at, message: exception.unwrap_or_default().to_owned(), trace }
    });
    let message = evidence.message.chars().take(MAX_MESSAGE_CHARS).collect();
    let trace = tail(&evidence.trace, MAX_TRACE_BYTES).to_owned();
    // A file server's clock may be ahead of ours.
    Evidence { at: evidence.at.min(ended), message, trace }
}

/// What torch's `@record` wrote, if it can be read.
fn recorded(path: &Path) -> Option<Evidence> {
    let written = std::fs::metadata(path).ok().filter(|file| file.is_file())?.modified().ok()?;
    let record: Value = serde_json::from_slice(&read_bounded(path, MAX_ERROR_FILE_BYTES).ok()?).ok()?;
    let (message, extra) = match &record["message"] {
        Value::String(message) => (message.as_str(), &record),
        nested => (nested["message"].as_str()?, &nested["extraInfo"]),
    };
    let stamp = extra["timestamp"].as_u64().or_else(|| extra["timestamp"].as_str()?.parse().ok());
    let stated = stamp.and_then(|seconds| UNIX_EPOCH.checked_add(Duration::from_secs(seconds)));
    // The file's own time is finer than its whole seconds, as long as the two agree.
    let earlier =
        |stated: &SystemTime| written.duration_since(*stated).is_ok_and(|gap| gap > Duration::from_secs(2));
    Some(Evidence {
        at: stated.filter(earlier).unwrap_or(written),
        message: message.to_owned(),
        trace: extra["py_callstack"].as_str().unwrap_or_default().to_owned(),
    })
}
