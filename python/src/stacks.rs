//! Takes the stacks of Python's threads, even while one of them is stuck with the GIL.
//!
//! Only `faulthandler` can do that, and only from a signal. So a thread of ours raises one at itself, which disturbs no
//! other. It holds the GIL meanwhile if it can, since frames that change while they are read could crash the process.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::FromRawFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tpu_dist_fabric::Owner;
use tpu_dist_process_group::{self as pg, Program};

use crate::notice;

/// A thread that keeps the GIL for this long is inside native code, and no frame changes.
const GIL_WAIT: Duration = Duration::from_secs(1);
/// `faulthandler` writes at most 100 threads of 100 frames.
const MAX_DUMP_BYTES: u64 = 16 << 20;

struct Dumps {
    owner: Owner,
    file: File,
    /// How the frames of this package's own files begin.
    own_frames: String,
}

static DUMPS: Mutex<Option<Arc<Mutex<Dumps>>>> = Mutex::new(None);

/// Far from those that libraries take, which count up from the lowest or down from the highest.
fn signal() -> i32 {
    libc::SIGRTMIN() + 17
}

struct Interpreter;

impl Program for Interpreter {
    fn stack(&self) -> String {
        let dumps = DUMPS.lock().clone();
        let taken = dumps.ok_or(io::ErrorKind::NotFound.into()).and_then(|dumps| dumps.lock().take());
        taken.unwrap_or_else(|error| format!("no stack: {error}"))
    }

    fn handle_job_failure(&self) {
        notice::stop_listening();
    }
}

/// Runs `body` while no thread runs Python.
fn while_python_rests<T>(body: impl FnOnce() -> T) -> io::Result<T> {
    let ((holding, is_held), (_done, is_done)) = (mpsc::channel(), mpsc::channel::<()>());
    let hold = move || Python::try_attach(|_| holding.send(()).map(|()| is_done.recv()));
    std::thread::Builder::new().name("tpu-dist-gil".into()).spawn(hold)?;
    let _ = is_held.recv_timeout(GIL_WAIT);
    Ok(body())
}

impl Dumps {
    fn take(&mut self) -> io::Result<String> {
        self.file.set_len(0)?;
        self.file.rewind()?;
        // SAFETY: all zeros is a valid action, and the signal is raised only while it has a handler.
        while_python_rests(|| unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal(), std::ptr::null(), &mut action);
            if action.sa_sigaction != libc::SIG_DFL {
                libc::raise(signal());
            }
        })?;
        let mut dump = String::new();
        self.file.rewind()?;
        (&self.file).take(MAX_DUMP_BYTES).read_to_string(&mut dump)?;
        Ok(self.tidy(&dump))
    }

    /// Leaves out what differs between ranks that are at the same lines: the threads' numbers and order, and our own
    /// helpers. The dump has the main thread last, and the innermost frames first.
    fn tidy(&self, dump: &str) -> String {
        let frames = |thread: &str| -> Vec<_> {
            thread.lines().rev().filter(|line| line.starts_with("  File ")).map(str::to_owned).collect()
        };
        let mut threads: Vec<_> = dump.split("\n\n").map(frames).collect();
        let Some(main) = threads.pop().filter(|main| !main.is_empty()) else {
            return "no Python code is running".into();
        };
        let is_helper =
            |frame: &String| frame.starts_with(&self.own_frames) || frame.contains("/threading.py\"");
        threads.retain(|frames| !frames.iter().all(is_helper));
        threads.sort();
        threads.dedup();
        let others = threads.iter().map(|frames| format!("\nAnother thread:\n{}", frames.join("\n")));
        format!("Main thread (most recent call last):\n{}{}", main.join("\n"), others.collect::<String>())
    }
}

/// Lets tpurun and `tpu-dist status` ask for this process's stacks. `package` is the folder of `tpu_dist`.
#[pyfunction]
pub fn supervise(py: Python, package: &str) -> PyResult<()> {
    if DUMPS
        .lock()
        .as_ref()
        .is_none_or(|dumps| dumps.try_lock().is_some_and(|dumps| !dumps.owner.is_current()))
    {
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(c"tpu-dist-stacks".as_ptr(), libc::MFD_CLOEXEC) };
        if fd >= 0 {
            // SAFETY: the descriptor is new, and nothing else owns it.
            let file = unsafe { File::from_raw_fd(fd) };
            py.import("faulthandler")?.call_method1("register", (signal(), fd))?;
            let dumps = Dumps { owner: Owner::current(), file, own_frames: format!("  File \"{package}/") };
            *DUMPS.lock() = Some(Arc::new(Mutex::new(dumps)));
        }
    }
    pg::supervise(&Interpreter);
    Ok(())
}
