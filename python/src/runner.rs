//! Launches one of torch-tpu's executables, without running any Python.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyList;

type Object = Py<PyAny>;

#[pyclass(frozen)]
pub struct Runner {
    run: Object,
    /// The default layout of each parameter.
    layouts: Vec<Object>,
    is_materialized: Object,
    layout_of: Object,
}

impl Runner {
    /// PJRT checks only an argument's size, so the module would take another layout for its own. Only a copy from
    /// the host has one, and asking about a tensor that is yet to be computed would wait for its launch.
    fn argument<'py>(&self, tensor: Bound<'py, PyAny>, default: &Object) -> PyResult<Bound<'py, PyAny>> {
        static FRESH_COPY: PyOnceLock<Object> = PyOnceLock::new();
        let py = tensor.py();
        if !self.is_materialized.bind(py).call1((&tensor,))?.is_truthy()? {
            return Ok(tensor);
        }
        let layout = self.layout_of.bind(py).call1((&tensor,))?;
        if layout.is_none() || layout.eq(default)? {
            return Ok(tensor);
        }
        FRESH_COPY.import(py, "tpu_dist._tensors", "fresh_copy")?.call1((tensor,))
    }
}

#[pymethods]
impl Runner {
    #[new]
    fn new(run: Object, layouts: Vec<Object>, is_materialized: Object, layout_of: Object) -> Self {
        Self { run, layouts, is_materialized, layout_of }
    }

    pub fn launch<'py>(&self, py: Python<'py>, inputs: Vec<Bound<'py, PyAny>>) -> PyResult<Vec<Object>> {
        let arguments = PyList::empty(py);
        for (tensor, default) in inputs.into_iter().zip(&self.layouts) {
            arguments.append(self.argument(tensor, default)?)?;
        }
        self.run.bind(py).call1((arguments,))?.extract()
    }
}
