//! A call that may still be running, and the list of those that have ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;
use tpu_dist_process_group as pg;

use crate::errors::raise_in;
use crate::handlers::one_call;
use crate::tensors::seconds;

#[pyclass(frozen)]
pub struct Work {
    group: Arc<pg::Group>,
    /// A group of one has none.
    inner: Option<pg::Work>,
    /// The `Operands` whose outputs are to be written once the call has ended.
    #[pyo3(get)]
    staged: Option<Py<PyAny>>,
    /// The outputs may be used at once.
    #[pyo3(get)]
    pub on_device: bool,
    /// How many threads are in `wait`. Such a thread goes on to write the results itself.
    waiters: Arc<AtomicUsize>,
}

impl Work {
    pub fn new(
        group: &Arc<pg::Group>,
        inner: Option<pg::Work>,
        staged: Option<Py<PyAny>>,
        on_device: bool,
    ) -> Self {
        Self { group: group.clone(), inner, staged, on_device, waiters: Arc::default() }
    }
}

#[pymethods]
impl Work {
    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<()> {
        let Some(inner) = &self.inner else { return Ok(()) };
        one_call(py, || {
            self.waiters.fetch_add(1, Ordering::SeqCst);
            let outcome = py.detach(|| inner.wait(timeout.map(seconds)));
            self.waiters.fetch_sub(1, Ordering::SeqCst);
            outcome.map_err(|error| raise_in(&self.group, error))
        })
    }

    fn is_done(&self, py: Python) -> bool {
        self.inner.as_ref().is_none_or(|inner| py.detach(|| inner.is_done()))
    }

    fn peer(&self) -> Option<u32> {
        self.inner.as_ref()?.peer().map(|peer| peer.0)
    }
}

/// The tokens of calls that have ended, in the order in which they did.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Ended(Arc<(Mutex<Vec<u64>>, Condvar)>);

#[pymethods]
impl Ended {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// With `wakes`, the end of `work` also ends a `wait`, unless some thread is waiting for `work` itself.
    fn watch(&self, work: &Work, token: u64, wakes: bool) {
        let (ended, waiters) = (self.0.clone(), work.waiters.clone());
        let note = move || {
            ended.0.lock().push(token);
            if wakes && waiters.load(Ordering::SeqCst) == 0 {
                ended.1.notify_all();
            }
        };
        match &work.inner {
            Some(inner) => inner.notify(note),
            None => note(),
        }
    }

    fn take(&self) -> Vec<u64> {
        std::mem::take(&mut self.0.0.lock())
    }

    /// For a thread that has nothing else to do.
    fn wait(&self, py: Python) {
        py.detach(|| self.0.1.wait_while(&mut self.0.0.lock(), |tokens| tokens.is_empty()));
    }
}
