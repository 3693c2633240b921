//! Takes a usual call straight to [`Group`](crate::group::Group), past torch's dispatcher and `_backend.py`.
//!
//! It only sees that nothing in between would have had work to do. If something might, it declines before the call
//! has a number, and the caller takes the general path. The two paths meet again in `Group::make`.

mod entrances;
mod plans;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use plans::{Plan, Plans, Signature};
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use tpu_dist_process_group as pg;

use crate::device::{Device, Promise};
use crate::group::Target;
use crate::handlers::one_call;
use crate::operands::{Operands, Shapes};
use crate::site;
use crate::tensors::{self, Places, Request, Sides};

type Object = Py<PyAny>;

/// What `tpu_dist._fast_path` has looked up in torch and in the rest of the package.
#[derive(FromPyObject)]
struct Names {
    tensor_types: Vec<Object>,
    make_guard: Object,
    count_dispatch_modes: Object,
    includes_other_keys: Object,
    registers_work: Object,
    profiler: Object,
    main_thread: libc::pthread_t,
    is_in_backward: Object,
    state: Object,
    unfinished_steps: Py<PyDict>,
    backlog: Py<PyDict>,
    unlabelled: Py<PyList>,
    modules: Py<PyDict>,
    launch: Object,
    hold: Object,
}

#[pyclass(frozen)]
pub struct FastPath {
    names: Names,
    calls: AtomicU64,
}

/// A call, as an entrance has read it.
struct Arguments<'py> {
    backend: Bound<'py, PyAny>,
    request: Request,
    sides: Sides<'py>,
    wait: bool,
    /// It has come through torch's dispatcher.
    is_dispatched: bool,
}

fn says(py: Python, function: &Object) -> PyResult<bool> {
    function.bind(py).call0()?.is_truthy()
}

fn has(object: &Bound<PyAny>, name: &Bound<PyString>) -> PyResult<bool> {
    object.getattr(name)?.is_truthy()
}

/// Makes an error a reason to decline. The general path will raise its own, in torch's words or in ours.
fn or_decline<T>(py: Python, outcome: PyResult<Option<T>>) -> PyResult<Option<T>> {
    outcome.or_else(|error| if error.is_instance_of::<PyException>(py) { Ok(None) } else { Err(error) })
}

impl FastPath {
    /// Whether nothing waits to be ordered, fused, traced or profiled.
    fn is_clear(&self, call: &Arguments) -> PyResult<bool> {
        let (py, names) = (call.backend.py(), &self.names);
        let state = names.state.bind(py);
        // SAFETY: it has no preconditions. Python's identifier of a thread is this one.
        let is_main = unsafe { libc::pthread_self() } == names.main_thread;
        Ok(names.unfinished_steps.bind(py).is_empty()
            && names.backlog.bind(py).is_empty()
            && names.unlabelled.bind(py).is_empty()
            && (is_main || says(py, &names.is_in_backward)?)
            && !has(state, intern!(py, "depth"))?
            && state.getattr(intern!(py, "tracing"))?.is_none()
            && call.backend.getattr(intern!(py, "coalesced"))?.is_none()
            && !has(names.profiler.bind(py), intern!(py, "_is_profiler_enabled"))?
            && (call.is_dispatched
                || !says(py, &names.count_dispatch_modes)?
                    && (call.wait || !says(py, &names.registers_work)?)))
    }

    /// The thread's promise, if `Backend.device_route` would have nothing to refuse or to note.
    fn promise(&self, backend: &Bound<PyAny>, device: &Device) -> PyResult<Option<Promise>> {
        let py = backend.py();
        if has(&backend.getattr(intern!(py, "world"))?, intern!(py, "threads_use_the_device"))?
            || self.names.modules.bind(py).contains(intern!(py, "torch_tpu._internal.dynamism"))?
            || device.0.executor().is_tracing(py)?
        {
            return Ok(None);
        }
        let is_promised = has(self.names.state.bind(py), intern!(py, "lockstep"))?;
        Ok(Some(Promise(if is_promised { pg::Promise::Lockstep } else { pg::Promise::None }, false)))
    }

    /// The plan for a call that is new. What is checked here need not be checked again while its guard passes.
    fn first_plan(
        &self,
        call: &Arguments,
        plans: &Plans,
        tensors: &Bound<PyTuple>,
    ) -> PyResult<Option<Plan>> {
        let (py, backend) = (tensors.py(), &call.backend);
        for tensor in tensors {
            // Autograd notes a call on a tensor that it follows, and torch's functions view a complex one as reals.
            if has(&tensor, intern!(py, "requires_grad"))? || tensors::tensor_type(&tensor)?.1 {
                return Ok(None);
            }
        }
        let (described, places) = tensors::describe(&call.request, &call.sides)?;
        // A group may have another backend for one of the devices.
        let serves = if places.is_on_tpu() { intern!(py, "serves_tpu") } else { intern!(py, "serves_cpu") };
        if !call.is_dispatched && (!has(backend, serves)? || says(py, &self.names.includes_other_keys)?) {
            return Ok(None);
        }
        let (world, group) = (backend.getattr(intern!(py, "world"))?, &plans.group.get().0);
        let shapes = Shapes::of(&described, &places);
        let (prepared, device) = if places.is_on_tpu() && has(&world, intern!(py, "is_started"))? {
            (group.prepare_on_device(described), Some(world.getattr(intern!(py, "device"))?.extract()?))
        } else if places.memory(false)?.is_some() {
            (group.prepare(described), None)
        } else {
            return Ok(None);
        };
        let Ok(prepared) = prepared else { return Ok(None) };
        Ok(Some(Plan { guard: self.names.make_guard.call1(py, tensors)?, prepared, device, shapes }))
    }

    fn plan(&self, call: &Arguments, plans: &Plans) -> PyResult<Option<Arc<Plan>>> {
        let (py, (inputs, outputs), request) = (call.backend.py(), &call.sides, &call.request);
        let tensors = match inputs.is(outputs) {
            true => inputs.to_tuple(),
            false => PyTuple::new(py, inputs.iter().chain(outputs).collect::<Vec<_>>())?,
        };
        // A subclass may have its own idea of any operator.
        let is_plain = |tensor: Borrowed<PyAny>| {
            self.names.tensor_types.iter().any(|plain| plain.as_ptr() == tensor.get_type_ptr().cast())
        };
        if inputs.len() != outputs.len() || !tensors.iter_borrowed().all(is_plain) {
            return Ok(None);
        }
        if request.splits.as_ref().is_some_and(|(given, taken)| given.len() + taken.len() > 0) {
            // Split sizes seldom come twice, and would push the other plans out.
            return Ok(self.first_plan(call, plans, &tensors)?.map(Arc::new));
        }
        let signature = Signature {
            kind: request.kind,
            factor_bits: request.factor.to_bits(),
            timeout: request.timeout,
            site: site::current(py),
            is_dispatched: call.is_dispatched,
            storage_bytes: tensors
                .iter()
                .map(|each| tensors::storage_bytes(&each))
                .collect::<PyResult<_>>()?,
        };
        if let Some(plan) = plans.find(&signature, &tensors)? {
            return Ok(Some(plan));
        }
        let plan = self.first_plan(call, plans, &tensors)?.map(Arc::new);
        Ok(plan.inspect(|plan| plans.add(signature, plan.clone())))
    }

    /// Gives what torch's method returns, or `None` if it declines.
    fn make(&self, call: Arguments) -> PyResult<Option<Object>> {
        one_call(call.backend.py(), || self.try_to_make(call))
    }

    fn try_to_make(&self, call: Arguments) -> PyResult<Option<Object>> {
        let (py, backend) = (call.backend.py(), &call.backend);
        if !self.is_clear(&call)? {
            return Ok(None);
        }
        let Ok(plans) = backend.getattr(intern!(py, "plans"))?.cast_into::<Plans>() else { return Ok(None) };
        let Some(plan) = or_decline(py, self.plan(&call, plans.get()))? else { return Ok(None) };
        let target = match &plan.device {
            Some(device) => {
                let Some(promise) = self.promise(backend, device.get())? else { return Ok(None) };
                // Below autograd, the guard cannot tell an inference tensor from another.
                let mut shapes = plan.shapes.clone();
                for output in &call.sides.1 {
                    shapes = shapes.filter(|_| tensors::is_writable(&output).unwrap_or(false));
                }
                Target::Device(device.get(), promise, shapes)
            }
            None => Target::Host(Places::of_contiguous(&call.sides)?),
        };
        self.calls.fetch_add(1, Ordering::Relaxed);
        let operands = Operands::new(&call.sides, None, call.wait);
        let Some(work) = plans.get().group.get().make(py, &plan.prepared, target, operands)? else {
            return Ok(Some(py.None()));
        };
        let work = match work.on_device {
            true => {
                let orders = backend.getattr(intern!(py, "tpu_orders"))?;
                self.names.launch.bind(py).call1((work, call.sides.1, orders))?
            }
            false => {
                backend.call_method1(intern!(py, "work_of"), (call.request.kind.name(), work, call.sides))?
            }
        };
        if call.is_dispatched {
            Ok(Some(work.unbind()))
        } else {
            self.names.hold.call1(py, (work,)).map(Some)
        }
    }
}

#[pymethods]
impl FastPath {
    #[new]
    fn new(names: Names) -> Self {
        Self { names, calls: AtomicU64::new(0) }
    }

    /// How many calls it has taken.
    #[getter]
    fn calls(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<FastPath>()?;
    module.add_class::<Plans>()?;
    module.add_class::<entrances::Method>()?;
    module.add_class::<entrances::Function>()
}
