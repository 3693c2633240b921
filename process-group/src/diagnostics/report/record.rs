//! Reads one flight record, a line at a time.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Take};
use std::path::Path;

use serde::Deserialize;

use crate::state::recorder::{FORMAT, Header, MAX_FILE_BYTES};

/// The largest world that a record may claim.
const MAX_RANKS: u32 = 1 << 20;

/// The calls of a record, newest first.
pub(super) struct Lines {
    file: BufReader<Take<File>>,
    line: Vec<u8>,
}

/// The error reads on from the file's name.
pub(super) fn open(path: &Path) -> Result<(Header, Lines), String> {
    #[derive(Deserialize)]
    struct Version {
        format: u32,
    }
    if !path.is_file() {
        return Err("is not a file".into());
    }
    let unreadable = |error| format!("cannot be read: {error}");
    let mut file = BufReader::new(File::open(path).map_err(unreadable)?.take(MAX_FILE_BYTES));
    let mut line = Vec::new();
    file.read_until(b'\n', &mut line).map_err(unreadable)?;
    let first = line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&line);
    let is_sound = |header: &Header| {
        header.format == FORMAT && header.rank.0 < header.world_size && header.world_size <= MAX_RANKS
    };
    if let Some(header) = serde_json::from_slice(first).ok().filter(is_sound) {
        return Ok((header, Lines { file, line }));
    }
    Err(match serde_json::from_slice(first) {
        Ok(Version { format }) if format != FORMAT => {
            format!("has format {format}, and this version reads format {FORMAT}")
        }
        _ => "is not a flight record, or is cut short in its first line".into(),
    })
}

impl Lines {
    /// Moves to the next line, and says whether there is one.
    pub fn advance(&mut self) -> bool {
        self.line.clear();
        self.file.read_until(b'\n', &mut self.line).is_ok_and(|bytes| bytes > 0)
    }

    /// The current line, unless it is damaged.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Option<T> {
        serde_json::from_slice(&self.line).ok()
    }
}
