//! Short-lived children that answer a question.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

/// The rest of a longer answer is dropped.
const MAX_OUTPUT_BYTES: u64 = 256 << 10;

/// The stdout of a command that succeeds within `timeout`. Nothing else may reap children meanwhile.
pub fn output(command: &mut Command, timeout: Duration) -> Result<String> {
    // A file, unlike a pipe, needs no reader while we wait, and this one needs no folder.
    let mut answer = File::from(memfd_create(c"answer", MFdFlags::MFD_CLOEXEC)?);
    let mut child = command
        .stdin(Stdio::null())
        .stdout(answer.try_clone()?)
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()?;
    let deadline = Instant::now() + timeout;
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(2)),
            None => {
                killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL)?;
                child.wait()?;
                bail!("it gave no answer within {}", crate::text::seconds(timeout));
            }
        }
    };
    ensure!(status.success(), "it ended with {status}");
    let mut bytes = Vec::new();
    answer.rewind()?;
    answer.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
