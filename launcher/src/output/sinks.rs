//! Where one stream of one worker goes.

use anyhow::{Context, Result};

use super::log_file::LogFile;
use crate::plan::{AttemptPaths, Plan, Stream};
use crate::text::substitute;

pub struct Sinks {
    pub stream: Stream,
    pub label: String,
    /// The label that torch itself puts on the lines of a traceback.
    pub torch_label: String,
    pub console: bool,
    /// Gets the bytes as they were written.
    pub file: Option<LogFile>,
    /// Gets the labelled lines that contain one of these.
    pub filtered: Option<(LogFile, Vec<String>)>,
}

impl Sinks {
    /// Makes the worker's folder and opens the stream's files.
    pub fn open(
        plan: &Plan,
        paths: &AttemptPaths,
        rank: u32,
        local_rank: u32,
        stream: Stream,
    ) -> Result<Self> {
        let (logs, name) = (&plan.logs, stream.name());
        let file =
            paths.of_rank(local_rank, &format!("{name}.log")).filter(|_| logs.to_file(local_rank, stream));
        if let Some(folder) = paths.of_rank(local_rank, "") {
            let made = std::fs::create_dir_all(&folder);
            // Otherwise it is only for an error file, which a full disk must not make a reason not to start.
            if file.is_some() {
                made.with_context(|| format!("cannot make {}", folder.display()))?;
            }
        }
        let console = logs.to_console(local_rank, stream);
        let filtered = paths.logs.as_ref().filter(|_| console && !logs.filters(stream).is_empty());
        let filtered = filtered.map(|folder| LogFile::open(folder.join(format!("filtered_{name}.log"))));
        let (rank, local) = (rank.to_string(), local_rank.to_string());
        let values = [
            ("rank", &*rank),
            ("local_rank", &local),
            ("role_name", &plan.role),
            ("hostname", &plan.hostname),
        ];
        Ok(Self {
            stream,
            label: substitute(logs.label_template(local_rank, stream), &values),
            torch_label: format!("[rank{rank}]: "),
            console,
            file: file.map(LogFile::open).transpose()?,
            filtered: filtered.transpose()?.map(|file| (file, logs.filters(stream).to_vec())),
        })
    }
}
