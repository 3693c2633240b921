//! What the process group asks of the interpreter while it waits.

use pyo3::prelude::*;
use tpu_dist_process_group::Frontend;

use crate::errors::carry;
use crate::handlers::run_handlers;

/// Calls back into a Python object with `is_only_thread` and `warn`.
pub struct Interpreter(pub Py<PyAny>);

impl Frontend for Interpreter {
    fn interrupted(&self) -> bool {
        Python::try_attach(|py| run_handlers(py).map_err(|error| carry(py, error)).is_err()).unwrap_or(false)
    }

    fn is_only_thread(&self) -> bool {
        Python::try_attach(|py| {
            self.0.call_method0(py, "is_only_thread").and_then(|answer| answer.is_truthy(py)).unwrap_or(false)
        })
        .unwrap_or(false)
    }

    fn warn(&self, message: &str) {
        // A filter may turn the warning into an exception, which must not stop one rank in mid-collective.
        Python::try_attach(|py| {
            self.0.call_method1(py, "warn", (message,)).map_err(|error| error.write_unraisable(py, None))
        });
    }
}
