//! A file of workers' output.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::console::say_lost;
use crate::text::io_error;

pub struct LogFile {
    file: File,
    path: PathBuf,
    has_failed: bool,
}

impl LogFile {
    pub fn open(path: PathBuf) -> Result<Self> {
        let file = File::options().create(true).append(true).open(&path);
        Ok(Self {
            file: file.with_context(|| format!("cannot open {}", path.display()))?,
            path,
            has_failed: false,
        })
    }

    /// Only the first failure is said. A full disk may get room again, so later bytes are still tried.
    pub fn write(&mut self, bytes: &[u8]) {
        if let Err(error) = self.file.write_all(bytes)
            && !std::mem::replace(&mut self.has_failed, true)
        {
            say_lost(format!("cannot write to {}: {}", self.path.display(), io_error(&error)));
        }
    }
}
