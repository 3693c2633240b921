//! The folders of a run, laid out as torchrun's: `<log dir>/<run id>_<random>/attempt_<n>/<local rank>/`.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::console::say;
use crate::plan::{AttemptPaths, FlightFolder, Plan, Stream};
use crate::text::io_error;

pub struct Folders {
    /// Only this user can enter it. A job that asks for no files can do without.
    run: Option<PathBuf>,
    /// The user asked for files, so they stay.
    wanted: bool,
}

/// A new folder in `base` that only this user can enter.
fn private_folder(base: &Path, prefix: &str) -> io::Result<TempDir> {
    let base = std::path::absolute(base)?;
    fs::create_dir_all(&base)?;
    tempfile::Builder::new().prefix(prefix).permissions(Permissions::from_mode(0o700)).tempdir_in(&base)
}

/// The same in `TMPDIR`, or else, as Python and so torchrun would have it, in `/tmp`.
pub fn temporary_folder(prefix: &str) -> io::Result<TempDir> {
    private_folder(&std::env::temp_dir(), prefix)
        .or_else(|error| private_folder(Path::new("/tmp"), prefix).or(Err(error)))
}

impl Folders {
    pub fn create(plan: &Plan) -> Result<Self> {
        let logs = &plan.logs;
        let chosen = logs.dir.as_ref().filter(|_| !logs.is_discarded());
        let has_files = |stream| {
            !logs.filters(stream).is_empty()
                || (0..plan.devices.workers).any(|rank| logs.to_file(rank, stream))
        };
        let wanted = chosen.is_some() || has_files(Stream::Stdout) || has_files(Stream::Stderr);
        let made = match chosen {
            Some(base) => {
                private_folder(base, &format!("{}_", plan.meeting.identity.run_id.replace('/', "_")))
            }
            None => temporary_folder("tpurun_"),
        };
        let base = chosen.cloned().unwrap_or_else(std::env::temp_dir);
        let run = match made {
            Err(error) if !wanted => {
                say(format!(
                    "cannot make a folder in {} ({}), so workers get none for error files and flight records",
                    base.display(),
                    io_error(&error)
                ));
                None
            }
            made => {
                Some(made.with_context(|| format!("cannot make a log folder in {}", base.display()))?.keep())
            }
        };
        if let Some(run) = run.as_ref().filter(|_| wanted) {
            say(format!("logs are in {}", run.display()));
        }
        Ok(Self { run, wanted })
    }

    /// This run's folder under `--log-dir`.
    pub fn in_log_dir(&self, plan: &Plan) -> Option<&Path> {
        self.run.as_deref().filter(|_| plan.logs.dir.is_some() && !plan.logs.is_discarded())
    }

    /// `id` tells the attempt's flight records from any others.
    pub fn attempt(&self, plan: &Plan, number: u32, id: String) -> AttemptPaths {
        let own = |name| self.run.as_ref().map(|run| run.join(format!("{name}_{number}")));
        let flight = match &plan.logs.flight_dir {
            Some(path) => Some(FlightFolder { path: path.clone(), is_shared: true }),
            None => own("flight").map(|path| FlightFolder { path, is_shared: false }),
        };
        let supervisor = format!("tpurun-{}", uuid::Uuid::new_v4().simple());
        AttemptPaths { id, supervisor, logs: own("attempt").filter(|_| !plan.logs.is_discarded()), flight }
    }

    /// Removes everything but flight records and the files that were asked for.
    pub fn tidy(&self) {
        let Some(run) = &self.run else { return };
        for entry in fs::read_dir(run).into_iter().flatten().flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(b"flight_") {
                remove_if_empty(&entry.path());
            } else if !self.wanted {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        if !self.wanted {
            let _ = fs::remove_dir(run);
        }
    }
}

/// Removes a folder that holds nothing but empty folders.
fn remove_if_empty(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let _ = fs::remove_dir(entry.path());
    }
    let _ = fs::remove_dir(folder);
}
