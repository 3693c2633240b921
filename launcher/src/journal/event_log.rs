//! `events.jsonl`, behind a queue and a thread of its own, so that no disk holds up the job.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;
use serde_json::Value;
use tokio::sync::oneshot;

use crate::output::say;
use crate::text::io_error;

const FORMAT: u32 = 1;
const MAX_QUEUED_EVENTS: usize = 256;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct EventLog {
    path: PathBuf,
    lines: SyncSender<String>,
    done: oneshot::Receiver<()>,
}

#[derive(Serialize)]
struct Line {
    format: u32,
    /// Seconds since the Unix epoch.
    time: f64,
    attempt: Option<u32>,
    #[serde(flatten)]
    event: Value,
}

impl EventLog {
    pub fn open(path: PathBuf) -> io::Result<Self> {
        let ((lines, queue), (finished, done)) =
            (sync_channel::<String>(MAX_QUEUED_EVENTS), oneshot::channel());
        let target = path.clone();
        std::thread::Builder::new().name("event-log".into()).spawn(move || {
            for line in queue {
                if let Err(error) = append(&target, &line) {
                    complain(&target, &io_error(&error));
                }
            }
            let _ = finished.send(());
        })?;
        Ok(Self { path, lines, done })
    }

    pub fn write(&self, attempt: Option<u32>, event: Value) {
        let time = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let line = serde_json::to_string(&Line { format: FORMAT, time, attempt, event }).unwrap_or_default();
        if self.lines.try_send(line + "\n").is_err() {
            complain(&self.path, "the disk has stalled");
        }
    }

    pub async fn close(self) {
        drop(self.lines);
        if tokio::time::timeout(CLOSE_TIMEOUT, self.done).await.is_err() {
            complain(&self.path, "the disk has stalled");
        }
    }
}

/// A line that does not fit is taken back, so that later ones can be read once the disk has room again.
fn append(path: &Path, line: &str) -> io::Result<()> {
    let mut file = File::options().create(true).append(true).open(path)?;
    let length = file.metadata()?.len();
    file.write_all(line.as_bytes()).inspect_err(|_| _ = file.set_len(length))
}

fn complain(path: &Path, why: &str) {
    static FIRST: Once = Once::new();
    FIRST.call_once(|| say(format!("events are missing from {}: {why}", path.display())));
}
