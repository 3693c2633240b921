//! The offline compiler, for `tpu-dist check`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tpu_dist_check::{Setup, Verdict};
use tpu_dist_topology::MeshRequest;

use crate::mesh::{invalid, sizes, topology};

/// One module of our own set.
#[pyclass(frozen, module = "tpu_dist._native")]
struct Case(tpu_dist_check::Case);

#[pymethods]
impl Case {
    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    fn code(&self) -> PyResult<Vec<u8>> {
        self.0.text().map(String::into_bytes).map_err(invalid)
    }

    fn by_dtype(&self) -> Vec<Case> {
        self.0.by_dtype().into_iter().map(Case).collect()
    }
}

/// Every kind of module that the process group can launch on a mesh, or else on the world alone.
#[pyfunction]
fn suite(slice: &str, slices: &Bound<PyAny>, shape: Option<&Bound<PyAny>>) -> PyResult<Vec<Case>> {
    let topology = topology(slice, slices)?;
    let shape = shape.map(|shape| sizes("a mesh shape", shape)).transpose()?;
    let mesh = shape.map(|shape| topology.place(&MeshRequest::new(shape))).transpose().map_err(invalid)?;
    Ok(tpu_dist_check::suite(topology, mesh.as_ref()).map_err(invalid)?.into_iter().map(Case).collect())
}

/// libtpu, in a child process that `command` starts and that calls `serve_compiler`.
#[pyclass(module = "tpu_dist._native")]
struct Compiler(tpu_dist_check::Compiler);

#[pymethods]
impl Compiler {
    #[new]
    fn new(
        command: (PathBuf, Vec<OsString>),
        libtpu: PathBuf,
        slice: &str,
        slices: &Bound<PyAny>,
        flags: Vec<(String, String)>,
        seconds: f64,
    ) -> PyResult<Self> {
        let deadline = Duration::try_from_secs_f64(seconds).ok().filter(|deadline| !deadline.is_zero());
        let deadline =
            deadline.ok_or_else(|| PyValueError::new_err("a timeout is a positive number of seconds"))?;
        let ((program, arguments), topology) = (command, topology(slice, slices)?);
        Ok(Self(tpu_dist_check::Compiler::new(Setup {
            program,
            arguments,
            libtpu,
            topology,
            flags,
            deadline,
        })))
    }

    /// The verdict's name, and the overlap or the reason.
    fn compile(&mut self, py: Python, code: &[u8]) -> PyResult<(&'static str, String)> {
        let mut signal = Ok(());
        let mut go_on = || {
            signal =
                std::mem::replace(&mut signal, Ok(())).and_then(|()| Python::attach(|py| py.check_signals()));
            signal.is_ok()
        };
        let verdict = py.detach(|| self.0.compile(code, &mut go_on));
        signal?;
        Ok(match verdict.map_err(invalid)? {
            Verdict::Accepted(schedule) => ("ok", schedule.to_string()),
            Verdict::Refused(reason) => ("refused", reason),
            Verdict::Aborted(reason) => ("aborted", reason),
            Verdict::TimedOut => ("timeout", "libtpu was stopped at the deadline".to_owned()),
        })
    }
}

#[pyfunction]
fn serve_compiler() -> PyResult<()> {
    Ok(tpu_dist_check::serve()?)
}

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("MAX_MODULE_BYTES", tpu_dist_check::MAX_MODULE_BYTES)?;
    module.add_class::<Case>()?;
    module.add_class::<Compiler>()?;
    module.add_function(wrap_pyfunction!(suite, module)?)?;
    module.add_function(wrap_pyfunction!(serve_compiler, module)?)
}
