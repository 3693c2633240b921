//! What a compiler and its child say to each other.

use std::io::{self, Read, Write};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Schedule;

/// The largest module that is compiled.
pub const MAX_MODULE_BYTES: usize = 256 << 20;
const MAX_FRAME_BYTES: usize = MAX_MODULE_BYTES + (1 << 20);

/// The first message. The answer is `Result<(), String>`. After that, each module gets a [`Verdict`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub libtpu: PathBuf,
    pub slice: String,
    pub slices: u32,
    pub flags: Vec<(String, String)>,
}

/// What became of a module.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    /// It compiled.
    Accepted(Schedule),
    /// libtpu returned this error.
    Refused(String),
    /// libtpu ended its process, with these last words.
    Aborted(String),
    /// libtpu was stopped at the deadline.
    TimedOut,
}

pub(crate) fn send(mut stream: impl Write, message: &(impl Serialize + ?Sized)) -> io::Result<()> {
    let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
    stream.write_all(&(bytes.len() as u32).to_le_bytes())?;
    stream.write_all(&bytes)
}

pub(crate) fn receive<T: DeserializeOwned>(mut stream: impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_FRAME_BYTES {
        return Err(io::Error::other("a message is too long"));
    }
    let mut bytes = vec![0; length];
    stream.read_exact(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}
