//! Counts the time for which Python waits for the device.

use pyo3::prelude::*;
use tpu_dist_process_group as pg;

/// A context manager around one such wait.
#[pyclass]
#[derive(Default)]
pub struct Idle(Option<pg::Idle>);

#[pymethods]
impl Idle {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn __enter__(&mut self) {
        self.0 = Some(pg::Idle::begin());
    }

    fn __exit__(&mut self, _kind: Bound<PyAny>, _error: Bound<PyAny>, _trace: Bound<PyAny>) {
        self.0 = None;
    }
}
