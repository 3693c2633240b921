//! Turns the signals that announce a preemption into a notice for `should_stop`.
//!
//! The handler is native, so it works from any thread, and at once while Python is inside the device's runtime. A
//! handler that the program has set with `signal.signal` still runs. A native one for SIGTERM does not, since those
//! of TPU runtimes end the process. A SIGUSR1 that is ignored or has a native handler, such as `faulthandler`'s, is left alone.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, Ordering::SeqCst};

use pyo3::prelude::*;
use tpu_dist_process_group as pg;

use crate::errors::raise_failure;
use crate::world::World;

/// SIGUSR1 is the warning that our recipe asks Slurm for.
const SIGNALS: [c_int; 2] = [libc::SIGTERM, libc::SIGUSR1];

/// The process that listens. A forked child does not.
static LISTENER: AtomicI32 = AtomicI32::new(0);
static HAS_JOB_FAILED: AtomicBool = AtomicBool::new(false);
/// For each signal, what it did before.
static EARLIER: [AtomicU8; 2] = [const { AtomicU8::new(0) }; 2];
const IGNORED: u8 = 0;
const ENDED_THE_PROCESS: u8 = 1;
const RAN_PYTHON: u8 = 2;

extern "C" fn handle(signal: c_int) {
    let earlier = EARLIER[usize::from(signal != SIGNALS[0])].load(SeqCst);
    // SAFETY: each of these may be called in a signal handler, and `errno` is this thread's. Python takes a
    // signal that it handles back from us before it shuts down.
    unsafe {
        let errno = *libc::__errno_location();
        if libc::getpid() == LISTENER.load(SeqCst) && !HAS_JOB_FAILED.load(SeqCst) {
            pg::take_notice();
        } else if earlier == ENDED_THE_PROCESS {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
        if earlier == RAN_PYTHON {
            pyo3::ffi::PyErr_SetInterruptEx(signal);
        }
        *libc::__errno_location() = errno;
    }
}

/// The next SIGTERM is tpurun's after a fault, and nobody will come to `should_stop` again.
pub fn stop_listening() {
    HAS_JOB_FAILED.store(true, SeqCst);
}

/// At every call, since a library may have set a native handler in between.
fn listen(py: Python) -> PyResult<()> {
    LISTENER.store(std::process::id().cast_signed(), SeqCst);
    let ours = handle as extern "C" fn(c_int) as usize;
    for (signal, earlier) in SIGNALS.into_iter().zip(&EARLIER) {
        // SAFETY: all zeros is a valid action, and `handle` is fit for a signal.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            if action.sa_sigaction != ours {
                let is_handled = py.import("signal")?.call_method1("getsignal", (signal,))?.is_callable();
                if signal == libc::SIGUSR1 && !is_handled && action.sa_sigaction != libc::SIG_DFL {
                    continue;
                }
                let was = match action.sa_sigaction {
                    libc::SIG_IGN => IGNORED,
                    _ if is_handled => RAN_PYTHON,
                    _ => ENDED_THE_PROCESS,
                };
                earlier.store(was, SeqCst);
                action =
                    libc::sigaction { sa_sigaction: ours, sa_flags: libc::SA_ONSTACK, ..std::mem::zeroed() };
                libc::sigaction(signal, &action, std::ptr::null_mut());
            }
        }
    }
    Ok(())
}

/// For a program that has just set a handler. Once there is a notice, it may be restoring the default so as to die.
#[pyfunction]
pub fn keep_listening(py: Python) -> PyResult<()> {
    let is_listener = LISTENER.load(SeqCst) == std::process::id().cast_signed();
    if is_listener && !pg::has_notice() { listen(py) } else { Ok(()) }
}

#[pyfunction]
pub fn should_stop(py: Python, world: Option<&World>, lost: u32) -> PyResult<bool> {
    listen(py)?;
    match world {
        Some(world) => py.detach(|| world.inner.should_stop(lost)).map_err(raise_failure),
        None => Ok(pg::should_stop_alone()),
    }
}
