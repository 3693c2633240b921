//! What tells one job from another when hosts meet.

use std::ffi::OsString;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::text::read_bounded;

/// A larger script is known by its name alone.
const MAX_SCRIPT_BYTES: usize = 16 << 20;
const MAX_NAME_CHARS: usize = 100;

#[derive(Clone, Serialize, Deserialize)]
pub struct JobIdentity {
    pub run_id: String,
    /// It stands in for an id where there is none, and ranks are not static.
    pub program: Option<Fingerprint>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    name: String,
    hash: String,
}

impl Fingerprint {
    /// Of a script's name and text, or the name of a module or an executable, and of `arguments`. The folder is
    /// left out, since it often differs between hosts.
    pub fn new(program: &Path, is_script: bool, arguments: &[OsString]) -> Self {
        let name = program.file_name().unwrap_or_default();
        // Reading a pipe would take the script from the workers.
        let text = (is_script && program.is_file()).then(|| read_bounded(program, MAX_SCRIPT_BYTES).ok());
        let text = text.flatten().unwrap_or_default();
        let mut hasher = blake3::Hasher::new();
        let arguments = arguments.iter().map(|argument| argument.as_encoded_bytes());
        for part in [name.as_encoded_bytes(), &text].into_iter().chain(arguments) {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        let name = name.to_string_lossy().chars().take(MAX_NAME_CHARS).collect();
        Self { name, hash: hasher.finalize().to_hex()[..32].to_owned() }
    }
}

impl JobIdentity {
    /// The job's name in etcd.
    #[cfg(feature = "etcd")]
    pub fn key(&self) -> String {
        match &self.program {
            Some(program) => format!("{}-{}", self.run_id, program.hash),
            None => self.run_id.clone(),
        }
    }

    /// The error reads on from the other host's name.
    pub fn check(&self, theirs: &Self) -> Result<(), String> {
        if theirs.run_id != self.run_id {
            return Err(format!(
                "is in the job {:?}, not {:?}: check --rdzv-id, or give each job its own port",
                theirs.run_id, self.run_id
            ));
        }
        let programs = self.program.as_ref().zip(theirs.program.as_ref());
        let Some((ours, theirs)) = programs.filter(|(ours, theirs)| ours != theirs) else { return Ok(()) };
        let difference = match theirs.name == ours.name {
            true => format!("runs another program under the name {:?}", ours.name),
            false => format!("runs {:?}, not {:?}", theirs.name, ours.name),
        };
        Err(format!("{difference}: give each job its own port, or all hosts of one job the same --rdzv-id"))
    }
}
