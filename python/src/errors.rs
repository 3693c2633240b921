//! Turns the process group's errors into Python's, and back.

use std::cell::Cell;

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use tpu_dist_process_group::Error;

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
        Error::Mismatch(_) => "CollectiveMismatchError",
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
