//! A call's tensors, handed over for its route. The usual ones go as they are; `tpu_dist._operands` lays out the rest.

use std::sync::{Arc, OnceLock};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyList;
use tpu_dist_process_group::{self as pg, Call, Memory, Packing, Tensors};

use crate::errors::{invalid, python};
use crate::tensors::{Places, Sides};

type Object = Py<PyAny>;

#[pyfunction]
pub fn count_staged(bytes: u64) {
    pg::count_staged(bytes);
}

pub fn slots<'py>(py: Python<'py>, packing: &Packing) -> PyResult<Bound<'py, PyList>> {
    PyList::new(
        py,
        packing.slots.iter().map(|slot| (slot.item, &slot.ty.shape, slot.width, &slot.given, &slot.taken)),
    )
}

/// Gives a `tpu_dist._operands.Operands` the results that have come to the device for it.
pub fn deliver(object: Object) -> impl FnOnce(Vec<Object>) + Send {
    |results| _ = python(move |py| object.setattr(py, intern!(py, "delivered"), results))
}

/// Of a call whose every tensor can be a module's parameter or result.
pub struct Shapes {
    inputs: Vec<Vec<usize>>,
    /// Whether a module that takes those gives the outputs' shapes, once one has run.
    results_fit: OnceLock<bool>,
}

impl Shapes {
    pub fn of(call: &Call, places: &Places) -> Option<Arc<Self>> {
        let shape = |item: &pg::Item| match (&item.input, &item.output) {
            (Tensors::One(shape), Tensors::One(_)) => Some(shape.clone()),
            _ => None,
        };
        let inputs =
            call.items.iter().map(shape).collect::<Option<_>>().filter(|_| places.are_parameters())?;
        Some(Arc::new(Self { inputs, results_fit: OnceLock::new() }))
    }
}

pub struct Operands {
    sides: (Py<PyList>, Py<PyList>),
    /// A `tpu_dist._operands.Operands`, once one is needed.
    object: Option<Object>,
    pub shapes: Option<Arc<Shapes>>,
    /// The outputs need no writing.
    pub keeps_outputs: bool,
    pub will_wait: bool,
    pub in_region: bool,
}

impl Operands {
    /// A caller that wants to see the route gives its own `object`.
    pub fn new((inputs, outputs): &Sides, object: Option<Object>, will_wait: bool) -> Self {
        let sides = (inputs.clone().unbind(), outputs.clone().unbind());
        Self { sides, object, shapes: None, keeps_outputs: false, will_wait, in_region: false }
    }

    pub fn is_watched(&self) -> bool {
        self.object.is_some()
    }

    pub fn object<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        static CLASS: PyOnceLock<Object> = PyOnceLock::new();
        if let Some(object) = &self.object {
            return Ok(object.bind(py).clone());
        }
        let made =
            CLASS.import(py, "tpu_dist._operands", "Operands")?.call1((&self.sides.0, &self.sides.1))?;
        self.object = Some(made.clone().unbind());
        Ok(made)
    }

    /// Contiguous host memory in place of every tensor.
    pub fn staged(&mut self, py: Python) -> PyResult<Memory> {
        let sides: Sides = self.object(py)?.call_method1("stage", (!self.keeps_outputs,))?.extract()?;
        Places::of_staged(&sides)?.memory(true)?.ok_or_else(|| invalid("staging failed"))
    }

    /// Copies each result into its output, unseen by autograd.
    pub fn write(&mut self, py: Python, results: Vec<Object>) -> PyResult<()> {
        if self.keeps_outputs {
            return Ok(());
        }
        if let Some(object) = &self.object {
            return object.call_method1(py, intern!(py, "unpack"), (results,)).map(drop);
        }
        // `copy_` would come to the same kernel, through one of ours in Python.
        static COPY_FROM: PyOnceLock<Object> = PyOnceLock::new();
        let copy_from = COPY_FROM.import(py, "torch", "_copy_from")?;
        let known = self.shapes.as_ref().map(|shapes| &shapes.results_fit);
        let (is_known_to_fit, mut fits) = (known.and_then(OnceLock::get) == Some(&true), true);
        for (output, result) in self.sides.1.bind(py).iter().zip(results) {
            let mut result = result.into_bound(py);
            if !is_known_to_fit
                && let shape = output.getattr(intern!(py, "shape"))?
                && result.getattr(intern!(py, "shape"))?.ne(&shape)?
            {
                (result, fits) = (result.call_method1(intern!(py, "reshape"), (shape,))?, false);
            }
            copy_from.call1((result, output.getattr(intern!(py, "data"))?))?;
        }
        if let Some(known) = known {
            let _ = known.set(fits);
        }
        Ok(())
    }
}

impl pg::Operands<Object> for Operands {
    fn pack(&mut self, packing: &Packing) -> pg::Result<Vec<Object>> {
        let fits = self.shapes.as_deref().filter(|_| self.object.is_none()).is_some_and(
            |Shapes { inputs, .. }| {
                let is_plain =
                    |(slot, shape): (&pg::Slot, &Vec<usize>)| slot.width.is_none() && slot.ty.shape == *shape;
                packing.slots.len() == inputs.len() && packing.slots.iter().zip(inputs).all(is_plain)
            },
        );
        python(|py| match fits {
            true => Ok(self.sides.0.bind(py).iter().map(Bound::unbind).collect()),
            false => self.object(py)?.call_method1(intern!(py, "pack"), (slots(py, packing)?,))?.extract(),
        })
    }

    fn pack_for_ring(&mut self, packing: &Packing) -> pg::Result<Vec<Object>> {
        python(|py| {
            self.object(py)?
                .call_method1("pack_for_ring", (slots(py, packing)?, !self.keeps_outputs))?
                .extract()
        })
    }

    fn destination(&mut self) -> Option<Box<dyn FnOnce(Vec<Object>) + Send>> {
        Some(Box::new(deliver(Python::attach(|py| self.object(py).ok().map(Bound::unbind))?)))
    }

    fn stage(&mut self) -> pg::Result<Memory> {
        python(|py| self.staged(py))
    }

    fn is_profiled(&self) -> bool {
        self.is_watched()
    }

    fn will_wait(&self) -> bool {
        self.will_wait
    }

    fn is_in_rank_order(&self) -> bool {
        self.in_region
    }
}
