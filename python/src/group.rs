//! A group's calls on host memory. Every wait lets go of the GIL, and no call needs it to finish.

use pyo3::prelude::*;
use pyo3::types::PyList;
use tpu_dist_process_group::{self as pg, Message};

use crate::errors::{invalid, raise};
use crate::site;
use crate::tensors::{self, Request, Sides, group_rank, seconds, tensor_type};

#[pyclass(frozen)]
pub struct Group(pub pg::Group);

#[pymethods]
impl Group {
    /// False, with nothing done, if a tensor has to be copied first.
    fn run(&self, py: Python, request: Request, sides: Sides) -> PyResult<bool> {
        let Some(memory) = tensors::memory(&sides, false)? else { return Ok(false) };
        let call = tensors::call(&request, &sides)?;
        py.detach(|| self.0.run(call, memory)).map(|()| true).map_err(raise)
    }

    /// `None`, with nothing done, if a tensor has to be copied first.
    fn start(&self, py: Python, request: Request, sides: Sides) -> PyResult<Option<Work>> {
        let Some(memory) = tensors::memory(&sides, true)? else { return Ok(None) };
        let call = tensors::call(&request, &sides)?;
        py.detach(|| self.0.start(call, memory)).map(|work| Some(Work(work))).map_err(raise)
    }

    fn message(
        &self,
        py: Python,
        sending: bool,
        tensor: Bound<PyAny>,
        peer: Option<i64>,
        tag: i64,
    ) -> PyResult<Work> {
        let sides = (PyList::new(py, [&tensor])?, PyList::new(py, [PyList::empty(py)])?);
        let memory = tensors::memory(&sides, true)?
            .ok_or_else(|| invalid("a message must be contiguous host memory"))?;
        let (peer, message) = (
            peer.map(group_rank),
            Message { ty: tensor_type(&tensor)?.0, tag, site: site::current(py), memory },
        );
        let post = || match peer.filter(|_| sending) {
            Some(to) => self.0.send(to, message),
            None => self.0.receive(peer, message),
        };
        py.detach(post).map(Work).map_err(raise)
    }

    fn calls(&self) -> u64 {
        self.0.calls()
    }

    fn check(&self) -> PyResult<()> {
        self.0.check().map_err(raise)
    }

    fn set_label(&self, label: &str) {
        self.0.set_label(label);
    }

    fn set_timeout(&self, timeout: f64) {
        self.0.set_timeout(seconds(timeout));
    }

    fn abort(&self, py: Python) {
        py.detach(|| self.0.abort());
    }

    fn close(&self, py: Python) {
        py.detach(|| self.0.close());
    }
}

#[pyclass(frozen)]
pub struct Work(pub pg::Work);

#[pymethods]
impl Work {
    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<()> {
        py.detach(|| self.0.wait(timeout.map(seconds))).map_err(raise)
    }

    fn is_done(&self) -> bool {
        self.0.is_done()
    }

    fn peer(&self) -> Option<u32> {
        self.0.peer().map(|peer| peer.0)
    }
}
