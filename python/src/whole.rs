//! The usual call on the device, whose tensors are a module's parameters and results just as they are.
//! `tpu_dist._operands` lays out all others.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;
use tpu_dist_process_group::{Call, Packing, Tensors};

use crate::tensors::Sides;

/// Whether it is a real tensor that fills its storage, and that autograd has no say in.
fn is_whole(side: &Bound<PyAny>) -> PyResult<bool> {
    let py = side.py();
    let says = |method| side.call_method0(method)?.is_truthy();
    Ok(!side.is_instance_of::<PyList>()
        && says(intern!(py, "is_contiguous"))?
        && !says(intern!(py, "is_complex"))?
        && !says(intern!(py, "is_inference"))?
        && !side.getattr(intern!(py, "requires_grad"))?.is_truthy()?
        && side
            .call_method0(intern!(py, "untyped_storage"))?
            .call_method0(intern!(py, "nbytes"))?
            .eq(side.getattr(intern!(py, "nbytes"))?)?)
}

/// The inputs of a call whose tensors are all whole, with their shapes.
pub struct Whole(Vec<(Py<PyAny>, Vec<usize>)>);

impl Whole {
    pub fn of(call: &Call, (inputs, outputs): &Sides) -> PyResult<Option<Self>> {
        let mut found = Vec::with_capacity(call.items.len());
        for (item, (input, output)) in call.items.iter().zip(inputs.iter().zip(outputs)) {
            match &item.input {
                Tensors::One(shape) if is_whole(&input)? && (output.is(&input) || is_whole(&output)?) => {
                    found.push((input.unbind(), shape.clone()));
                }
                _ => return Ok(None),
            }
        }
        Ok(Some(Self(found)))
    }

    /// The parameters, unless the module wants them padded or in another shape.
    pub fn parameters(self, packing: &Packing) -> Option<Vec<Py<PyAny>>> {
        let fits = packing.slots.len() == self.0.len()
            && packing
                .slots
                .iter()
                .zip(&self.0)
                .all(|(slot, (_, shape))| slot.width.is_none() && slot.ty.shape == *shape);
        fits.then(|| self.0.into_iter().map(|(input, _)| input).collect())
    }
}

/// Copies each result into its output, unseen by autograd.
pub fn write(outputs: &Bound<PyList>, results: &[Py<PyAny>]) -> PyResult<()> {
    let py = outputs.py();
    for (output, result) in outputs.iter().zip(results) {
        let (shape, mut result) = (output.getattr(intern!(py, "shape"))?, result.bind(py).clone());
        if !result.getattr(intern!(py, "shape"))?.eq(&shape)? {
            result = result.call_method1(intern!(py, "reshape"), (shape,))?;
        }
        output.getattr(intern!(py, "data"))?.call_method1(intern!(py, "copy_"), (result,))?;
    }
    Ok(())
}
