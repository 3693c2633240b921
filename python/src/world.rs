//! Joins a job through a `torch.distributed.Store`.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tpu_dist_collectives::WorldRank;
use tpu_dist_fabric::{Join, Store};
use tpu_dist_process_group::{self as pg, Settings};

use crate::errors::{fail_at_exit, invalid, mismatches_raised, raise};
use crate::frontend::Interpreter;
use crate::group::Group;
use crate::tensors::seconds;

struct TorchStore(Py<PyAny>);

impl Store for TorchStore {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        Python::attach(|py| self.0.call_method1(py, "set", (key, PyBytes::new(py, value))).map(drop))
            .map_err(io::Error::other)
    }

    fn try_get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let read = |py: Python| {
            let present = self.0.call_method1(py, "check", (vec![key],))?.is_truthy(py)?;
            present.then(|| self.0.call_method1(py, "get", (key,))?.extract(py)).transpose()
        };
        Python::attach(read).map_err(io::Error::other::<PyErr>)
    }
}

#[pyclass(frozen)]
pub struct World {
    pub inner: pg::World,
    /// `off`, `compile` or `dispatch`.
    #[pyo3(get)]
    handshake: String,
    #[pyo3(get)]
    pub dump: Option<PathBuf>,
    earlier_mismatches: u64,
}

#[pymethods]
impl World {
    #[new]
    fn new(
        py: Python,
        store: Py<PyAny>,
        store_host: Option<&str>,
        rank: u32,
        size: u32,
        timeout: f64,
        frontend: Py<PyAny>,
    ) -> PyResult<Self> {
        let join = Join::new(WorldRank(rank), size).with_environment(store_host).map_err(invalid)?;
        let frontend = Arc::new(Interpreter(frontend));
        let settings =
            Settings { timeout: seconds(timeout), frontend, ..Settings::from_environment().map_err(raise)? };
        let (handshake, dump) = (format!("{:?}", settings.handshake).to_lowercase(), settings.dump.clone());
        let inner = py.detach(|| pg::World::join(&mut TorchStore(store), join, settings)).map_err(raise)?;
        Ok(Self { inner, handshake, dump, earlier_mismatches: mismatches_raised() })
    }

    fn group(&self, name: &str, members: Vec<u32>, timeout: f64) -> PyResult<Group> {
        let group = self
            .inner
            .group(name, name, &members.into_iter().map(WorldRank).collect::<Vec<_>>())
            .map_err(raise)?;
        group.set_timeout(seconds(timeout));
        Ok(Group(group))
    }

    fn dump_module(&self, name: &str, text: &str) {
        self.dump.as_ref().inspect(|folder| pg::dump_module(folder, self.inner.rank(), name, text));
    }

    fn save_flight_record(&self, folder: Option<PathBuf>, failure: Option<String>) -> PyResult<PathBuf> {
        self.inner.save_flight_record(folder.as_deref(), failure).map_err(raise)
    }

    fn close(&self, py: Python) {
        py.detach(|| self.inner.close());
        // A mismatch in the last calls has been printed, but no later call could raise it.
        if self.inner.has_undefined_results() && mismatches_raised() == self.earlier_mismatches {
            fail_at_exit();
        }
    }
}
