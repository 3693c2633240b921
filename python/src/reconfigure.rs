//! Joins one world after another, from lists of handles.

use std::path::PathBuf;

use pyo3::prelude::*;
use tpu_dist_process_group as pg;

use crate::errors::{raise, raise_failure};
use crate::world::World;

#[pyclass(frozen)]
pub struct Candidate(pg::Candidate);

#[pyclass(frozen)]
pub struct Membership {
    inner: pg::Membership,
    #[pyo3(get)]
    rank: u32,
    #[pyo3(get)]
    size: u32,
}

#[pymethods]
impl Candidate {
    #[new]
    fn new(py: Python, toward: Option<&str>) -> PyResult<Self> {
        py.detach(|| pg::Candidate::new(toward)).map(Self).map_err(raise)
    }

    fn handle(&self) -> String {
        self.0.handle()
    }

    fn membership(&self, id: i64, handles: Vec<String>) -> PyResult<Membership> {
        let inner = self.0.membership(id, &handles).map_err(raise)?;
        Ok(Membership { rank: inner.rank().0, size: inner.size(), inner })
    }

    fn meet(
        &self,
        py: Python,
        members: &Membership,
        timeout: f64,
        frontend: Py<PyAny>,
        flight_subfolder: Option<PathBuf>,
    ) -> PyResult<World> {
        World::made_by(timeout, frontend, flight_subfolder, |settings| {
            py.detach(|| self.0.meet(&members.inner, settings)).map_err(raise_failure)
        })
    }
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Candidate>()?;
    module.add_class::<Membership>()
}
