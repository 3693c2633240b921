//! The folders of a run, laid out as torchrun's: `<log dir>/<run id>_<random>/attempt_<n>/<local rank>/`.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tpu_dist_settings::vars;

use super::Sinks;
use crate::plan::{AttemptPaths, Plan, Stream};
use crate::text::substitute;

pub struct Folders {
    /// Only this user can enter it.
    pub run: PathBuf,
    /// The user asked for files, so they stay.
    pub wanted: bool,
}

impl Folders {
    pub fn create(plan: &Plan) -> Result<Self> {
        let logs = &plan.logs;
        let chosen = logs.dir.as_ref().filter(|_| !logs.is_discarded());
        let base = std::path::absolute(chosen.cloned().unwrap_or_else(std::env::temp_dir))?;
        let name = plan.meeting.run_id.replace('/', "_");
        let prefix = if chosen.is_some() { format!("{name}_") } else { "tpurun_".to_owned() };
        let create = || {
            fs::create_dir_all(&base)?;
            tempfile::Builder::new()
                .prefix(&prefix)
                .permissions(Permissions::from_mode(0o700))
                .tempdir_in(&base)
        };
        let run = create().with_context(|| format!("cannot make a log folder in {}", base.display()))?.keep();
        let has_files = |stream| {
            !logs.filters(stream).is_empty()
                || (0..plan.devices.workers).any(|rank| logs.to_file(rank, stream))
        };
        Ok(Self { run, wanted: chosen.is_some() || has_files(Stream::Stdout) || has_files(Stream::Stderr) })
    }

    pub fn attempt(&self, plan: &Plan, number: u32) -> AttemptPaths {
        AttemptPaths {
            logs: (!plan.logs.is_discarded()).then(|| self.run.join(format!("attempt_{number}"))),
            flight: plan
                .env
                .text(vars::TPU_DIST_FLIGHT_DIR)
                .map_or_else(|| self.run.join(format!("flight_{number}")), PathBuf::from),
        }
    }

    /// Removes flight records that are ours to remove.
    pub fn discard_flight(&self, paths: &AttemptPaths) {
        if paths.flight.starts_with(&self.run) {
            let _ = fs::remove_dir_all(&paths.flight);
        }
    }

    /// Removes everything, unless it was asked for or holds `kept`.
    pub fn tidy(&self, kept: Option<&Path>) {
        if !self.wanted && !kept.is_some_and(|kept| kept.starts_with(&self.run)) {
            let _ = fs::remove_dir_all(&self.run);
        }
    }
}

impl Sinks {
    /// Makes the worker's folder and opens the files of one of its streams.
    pub fn open(
        plan: &Plan,
        paths: &AttemptPaths,
        rank: u32,
        local_rank: u32,
        stream: Stream,
    ) -> Result<Self> {
        let append = |path: PathBuf| {
            File::options()
                .create(true)
                .append(true)
                .open(&path)
                .with_context(|| format!("cannot open {}", path.display()))
        };
        if let Some(folder) = paths.of_rank(local_rank, "") {
            fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        }
        let (logs, name) = (&plan.logs, stream.name());
        let file =
            paths.of_rank(local_rank, &format!("{name}.log")).filter(|_| logs.to_file(local_rank, stream));
        let console = logs.to_console(local_rank, stream);
        let filtered = paths.logs.as_ref().filter(|_| console && !logs.filters(stream).is_empty());
        let filtered =
            filtered.map(|folder| append(folder.join(format!("filtered_{name}.log")))).transpose()?;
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
            file: file.map(append).transpose()?,
            filtered: filtered.map(|file| (file, logs.filters(stream).to_vec())),
        })
    }
}
