//! Turns the process group's errors into Python's, and back.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use tpu_dist_fabric::Owner;
use tpu_dist_process_group::Error;

static MISMATCHES: AtomicU64 = AtomicU64::new(0);

/// How many mismatches this process has raised.
pub fn mismatches_raised() -> u64 {
    MISMATCHES.load(Ordering::Relaxed)
}

/// Makes the process end with code 1, once Python has shut down as usual.
pub fn fail_at_exit() {
    static OWNER: OnceLock<Owner> = OnceLock::new();
    extern "C" fn fail() {
        if OWNER.get().is_some_and(|owner| owner.is_current()) {
            // SAFETY: it ends the process, and runs none of its code.
            unsafe { libc::_exit(1) }
        }
    }
    if OWNER.set(Owner::current()).is_ok() {
        // SAFETY: Python never unloads an extension, so the handler stays valid.
        unsafe { libc::atexit(fail) };
    }
}

thread_local! {
    /// What a signal handler or a callback raised inside the call that this thread is making.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Carries a Python exception through Rust. [`raise`] then raises the very same one.
pub fn carry(py: Python, error: PyErr) -> Error {
    let is_exception = error.is_instance_of::<pyo3::exceptions::PyException>(py);
    let carried = if is_exception { Error::Backend(error.to_string()) } else { Error::Interrupted };
    RAISED.set(Some(error));
    carried
}

pub fn raise(error: Error) -> PyErr {
    let raised = RAISED.take();
    let class = match &error {
        Error::Mismatch(_) => {
            MISMATCHES.fetch_add(1, Ordering::Relaxed);
            "CollectiveMismatchError"
        }
        Error::Timeout(_) => "CollectiveTimeoutError",
        Error::PeerLost(_) => "PeerLostError",
        Error::Backend(_) => "DistBackendError",
        Error::Invalid(_) => "ArgumentError",
        Error::Interrupted => return raised.unwrap_or_else(|| PyKeyboardInterrupt::new_err(())),
    };
    Python::attach(|py| {
        let made =
            py.import("tpu_dist._errors").and_then(|errors| errors.call_method1(class, (error.to_string(),)));
        let error = made.map_or_else(|failure| failure, PyErr::from_value);
        raised.into_iter().for_each(|cause| error.set_cause(py, Some(cause)));
        error
    })
}

pub fn invalid(reason: impl ToString) -> PyErr {
    raise(Error::Invalid(reason.to_string()))
}
