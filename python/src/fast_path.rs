//! Takes a usual call from one of torch's methods straight to [`Group`], past the dispatcher and `_backend.py`.
//!
//! It only reads the arguments, and sees that nothing in between would have had work to do. If something might, it
//! declines before the call has a number, and the caller takes the general path.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use tpu_dist_collectives::ReduceOp;
use tpu_dist_process_group::{self as pg, Kind};

use crate::device::{Device, Promise};
use crate::group::Group;
use crate::operands::Operands;
use crate::tensors::{self, Request, Sides, group_rank};

type Object = Py<PyAny>;

/// The collectives whose methods come here. `ProcessGroup` and `Backend` give theirs the same arguments.
#[pyclass(frozen, from_py_object)]
#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    AllReduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
}

/// What `tpu_dist._fast_path` has looked up in torch and in the rest of the package.
#[derive(FromPyObject)]
struct Names {
    tensor_types: Vec<Object>,
    reduce_ops: Vec<Option<String>>,
    no_timeout: Object,
    included_keys: Object,
    usual_keys: u64,
    profiler: Object,
    registers_work: Object,
    thread_id: Object,
    is_in_backward: Object,
    state: Object,
    unfinished_steps: Py<PyDict>,
    backlog: Py<PyDict>,
    unlabelled: Py<PyList>,
    modules: Py<PyDict>,
    main_thread: u64,
}

#[pyclass(frozen)]
pub struct FastPath {
    names: Names,
    /// By the value of torch's `RedOpType`.
    reduce_ops: Vec<Option<ReduceOp>>,
    calls: AtomicU64,
}

/// A call's arguments, with its sides as [`tensors::describe`] takes them.
struct Arguments<'py> {
    request: Request,
    sides: Sides<'py>,
    wait: bool,
}

fn says(py: Python, function: &Object) -> PyResult<bool> {
    function.bind(py).call0()?.is_truthy()
}

fn has(object: &Bound<PyAny>, name: &Bound<pyo3::types::PyString>) -> PyResult<bool> {
    object.getattr(name)?.is_truthy()
}

impl FastPath {
    /// Whether torch would hand the call to the backend untouched. Every dispatch mode, transform and tracer
    /// includes a dispatch key for its thread.
    fn is_dispatcher_idle(&self, py: Python, wait: bool) -> PyResult<bool> {
        let keys = self.names.included_keys.bind(py).call0()?.call_method0(intern!(py, "raw_repr"))?;
        Ok(keys.extract::<u64>()? & !self.names.usual_keys == 0
            && (wait || !says(py, &self.names.registers_work)?))
    }

    /// Whether the backend would have nothing to order, fuse, trace or profile.
    fn is_backend_idle(&self, backend: &Bound<PyAny>) -> PyResult<bool> {
        let (py, names) = (backend.py(), &self.names);
        let state = names.state.bind(py);
        Ok(names.unfinished_steps.bind(py).is_empty()
            && names.backlog.bind(py).is_empty()
            && names.unlabelled.bind(py).is_empty()
            && !has(state, intern!(py, "depth"))?
            && state.getattr(intern!(py, "tracing"))?.is_none()
            && backend.getattr(intern!(py, "coalesced"))?.is_none()
            && !has(names.profiler.bind(py), intern!(py, "_is_profiler_enabled"))?
            && (names.thread_id.bind(py).call0()?.extract::<u64>()? == names.main_thread
                || says(py, &names.is_in_backward)?))
    }

    /// The device route, if `Backend.device_route` would have nothing to refuse or to note.
    fn device_route<'py>(
        &self,
        backend: &Bound<'py, PyAny>,
    ) -> PyResult<Option<(Bound<'py, Device>, Promise)>> {
        let py = backend.py();
        let world = backend.getattr(intern!(py, "world"))?;
        if !has(&world, intern!(py, "is_started"))?
            || has(&world, intern!(py, "threads_use_the_device"))?
            || self.names.modules.bind(py).contains(intern!(py, "torch_tpu._internal.dynamism"))?
        {
            return Ok(None);
        }
        let device = world.getattr(intern!(py, "device"))?.cast_into::<Device>()?;
        let promise = match has(self.names.state.bind(py), intern!(py, "lockstep"))? {
            true => pg::Promise::Lockstep,
            false => pg::Promise::None,
        };
        Ok((!device.get().0.executor().is_tracing(py)?).then_some((device, Promise(promise, false))))
    }

    /// A subclass may have its own idea of any operator, and autograd notes a call on a tensor that it follows.
    fn is_plain(&self, tensor: &Bound<PyAny>) -> PyResult<bool> {
        let class = tensor.get_type();
        Ok(self.names.tensor_types.iter().any(|plain| class.is(plain))
            && !has(tensor, intern!(tensor.py(), "requires_grad"))?)
    }

    /// One side of a call, from a tensor or from a list with one for each item.
    fn side<'py>(&self, given: Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyList>>> {
        let py = given.py();
        // A copy, since the caller may change its list while the call is under way.
        let list = match given.cast::<PyList>() {
            Ok(list) => list.get_slice(0, list.len()),
            Err(_) => PyList::new(py, [given])?,
        };
        for tensor in list.iter() {
            if !self.is_plain(&tensor)? {
                return Ok(None);
            }
        }
        Ok((!list.is_empty()).then_some(list))
    }

    fn reduce_op(&self, options: &Bound<PyAny>) -> PyResult<Option<(ReduceOp, f64)>> {
        let py = options.py();
        let given = options.getattr(intern!(py, "reduceOp"))?;
        // Its hash is the value of its type, which costs several times as much to ask for.
        let Some(&Some(op)) = self.reduce_ops.get(given.hash()? as usize) else { return Ok(None) };
        if op != ReduceOp::PremulSum {
            return Ok(Some((op, 1.0)));
        }
        let factor = py.import("tpu_dist._compat")?.call_method1("premul_factor", (given,))?;
        Ok(Some((op, factor.extract()?)))
    }

    fn read<'py>(&self, method: Method, args: &Bound<'py, PyTuple>) -> PyResult<Option<Arguments<'py>>> {
        let py = args.py();
        let count = match method {
            Method::AllReduce | Method::Broadcast => 2,
            Method::AllGather | Method::ReduceScatter => 3,
            Method::AllToAll => 5,
        };
        if args.len() != count {
            return Ok(None);
        }
        let options = args.get_item(count - 1)?;
        let Some(outputs) = self.side(args.get_item(0)?)? else { return Ok(None) };
        let inputs = if count == 2 { Some(outputs.clone()) } else { self.side(args.get_item(1)?)? };
        let Some(inputs) = inputs else { return Ok(None) };
        let (kind, factor) = match method {
            Method::AllReduce | Method::ReduceScatter => {
                let Some((op, factor)) = self.reduce_op(&options)? else { return Ok(None) };
                (
                    if method == Method::AllReduce { Kind::AllReduce(op) } else { Kind::ReduceScatter(op) },
                    factor,
                )
            }
            Method::Broadcast if inputs.len() > 1 => return Ok(None),
            Method::Broadcast => {
                (Kind::Broadcast(group_rank(options.getattr(intern!(py, "rootRank"))?.extract()?)), 1.0)
            }
            Method::AllGather => (Kind::AllGather, 1.0),
            Method::AllToAll => (Kind::AllToAll, 1.0),
        };
        let splits = match method {
            Method::AllToAll => Some((args.get_item(3)?.extract()?, args.get_item(2)?.extract()?)),
            _ => None,
        };
        let timeout = options.getattr(intern!(py, "timeout"))?;
        let timeout =
            timeout.gt(&self.names.no_timeout)?.then(|| timeout.extract::<Duration>()).transpose()?;
        Ok(Some(Arguments {
            request: Request { kind, factor, timeout, splits },
            sides: (inputs, outputs),
            wait: !has(&options, intern!(py, "asyncOp"))?,
        }))
    }

    /// Gives what the method returns, or `None` if it declines.
    fn make(
        &self,
        backend: &Bound<PyAny>,
        Arguments { request, sides, wait }: Arguments,
        is_dispatched: bool,
    ) -> PyResult<Option<Object>> {
        let py = backend.py();
        if !(self.is_backend_idle(backend)? && (is_dispatched || self.is_dispatcher_idle(py, wait)?)) {
            return Ok(None);
        }
        let Ok((call, places)) = tensors::describe(&request, &sides) else { return Ok(None) };
        // A group may have another backend for the other device.
        let serves = if places.is_on_tpu() { intern!(py, "serves_tpu") } else { intern!(py, "serves_cpu") };
        if !(is_dispatched || has(backend, serves)?) {
            return Ok(None);
        }
        let route = if places.is_on_tpu() { self.device_route(backend)? } else { None };
        if places.is_on_tpu() && route.is_none() {
            return Ok(None);
        }
        self.calls.fetch_add(1, Ordering::Relaxed);
        let group = backend.getattr(intern!(py, "native"))?.cast_into::<Group>()?;
        let Some(work) = group.get().make(py, (call, places), Operands::new(&sides, None, wait), route)?
        else {
            return Ok(Some(py.None()));
        };
        let work = backend.call_method1(intern!(py, "work_of"), (request.kind.name(), work, sides))?;
        Ok(Some(work.unbind()))
    }
}

#[pymethods]
impl FastPath {
    #[new]
    fn new(names: Names) -> Self {
        let op = |name: &Option<String>| tensors::reduce_op(name.as_deref()?);
        Self { reduce_ops: names.reduce_ops.iter().map(op).collect(), names, calls: AtomicU64::new(0) }
    }

    /// Gives what the method returns, or `NotImplemented` if it declines. `is_dispatched` says that the call has
    /// come through torch's dispatcher.
    fn call(
        &self,
        backend: &Bound<PyAny>,
        method: Method,
        args: &Bound<PyTuple>,
        is_dispatched: bool,
    ) -> PyResult<Object> {
        let py = backend.py();
        let arguments = match self.read(method, args) {
            // The general path has torch's words for a wrong argument.
            Err(error) if error.is_instance_of::<pyo3::exceptions::PyException>(py) => None,
            read => read?,
        };
        let made = arguments.map(|arguments| self.make(backend, arguments, is_dispatched)).transpose()?;
        Ok(made.flatten().unwrap_or_else(|| py.NotImplemented()))
    }

    /// How many calls it has taken.
    #[getter]
    fn calls(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }
}
