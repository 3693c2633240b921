//! torch-tpu's transfers between devices, whose side of them is `tpu_dist._core.transfers`.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use pyo3::{ffi, intern};
use tpu_dist_collectives::{DType, Module, Op, Ring, RingStep, TensorType};
use tpu_dist_process_group::{self as pg, Result, Transfers};

use crate::device::{Description, describe};
use crate::errors::{invalid, python};

type Object = Py<PyAny>;

pub struct CoreTransfers(pub Object);

/// Keeps a thread's Python state between its calls, each of which would otherwise make and free one.
struct ThreadState(ffi::PyGILState_STATE);

impl Drop for ThreadState {
    fn drop(&mut self) {
        // SAFETY: it undoes this thread's `PyGILState_Ensure`, which was made with the GIL held, as now.
        Python::try_attach(|_| unsafe { ffi::PyGILState_Release(self.0) });
    }
}

/// [`python`], for the process group's transfer threads.
fn on_own_thread<T>(body: impl FnOnce(Python) -> PyResult<T>) -> Result<T> {
    thread_local! {
        // SAFETY: the first use is below, with the GIL held.
        static KEPT: ThreadState = ThreadState(unsafe { ffi::PyGILState_Ensure() });
    }
    python(|py| KEPT.with(|_| body(py)))
}

impl Transfers<Object, Object> for CoreTransfers {
    fn receive(&self, ty: &TensorType) -> Result<(Object, Vec<u8>)> {
        on_own_thread(|py| {
            self.0.call_method1(py, intern!(py, "receive"), (ty.dtype.torch_name(), &ty.shape))?.extract(py)
        })
    }

    fn wait(&self, buffer: &Object) -> Result<()> {
        on_own_thread(|py| self.0.call_method1(py, intern!(py, "wait"), (buffer,)).map(drop))
    }

    fn send(&self, buffer: &Object, descriptor: &[u8]) -> Result<()> {
        on_own_thread(|py| {
            self.0.call_method1(py, intern!(py, "send"), (buffer, PyBytes::new(py, descriptor))).map(drop)
        })
    }

    fn download(&self, buffer: &Object) -> Result<Vec<u8>> {
        python(|py| self.0.call_method1(py, "download", (buffer,))?.extract(py))
    }

    fn compile_for(&self, module: &Module, _: &[u32]) -> Result<Object> {
        python(|py| self.0.call_method1(py, "compile", describe(module)))
    }

    fn run_apart(&self, program: &Object, inputs: &[&Object]) -> Result<Vec<Object>> {
        python(|py| {
            program
                .call_method1(py, intern!(py, "launch"), (PyList::new(py, inputs.iter().copied())?,))?
                .extract(py)
        })
    }
}

/// A module that copies a tensor's bits into a new buffer.
#[pyfunction]
pub fn lower_copy(dtype: &str, shape: Vec<usize>) -> PyResult<Description> {
    let found = DType::ALL.iter().find(|each| each.torch_name() == dtype).ok_or_else(|| invalid(dtype))?;
    let alone = Ring { op: Op::AllGather, input: TensorType::new(*found, shape), size: 1, block_rows: None };
    Ok(describe(&alone.lower(RingStep::Join).map_err(invalid)?))
}

/// The core is about to shut down.
#[pyfunction]
pub fn end_transfers(py: Python) {
    py.detach(pg::end_transfers);
}
