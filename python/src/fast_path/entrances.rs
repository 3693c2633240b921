//! Stands in for torch's functions and methods: reads their arguments for the fast path, or else calls the original.

use std::time::Duration;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use tpu_dist_collectives::ReduceOp;
use tpu_dist_process_group::Kind;

use super::{Arguments, FastPath, Object, has, or_decline};
use crate::errors::invalid;
use crate::tensors::{self, Request, group_rank};

#[derive(Clone, Copy, PartialEq)]
enum Collective {
    AllReduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
}

impl FromPyObject<'_, '_> for Collective {
    type Error = PyErr;

    fn extract(name: Borrowed<PyAny>) -> PyResult<Self> {
        Ok(match name.extract()? {
            "all_reduce" => Self::AllReduce,
            "broadcast" => Self::Broadcast,
            "all_gather" => Self::AllGather,
            "reduce_scatter" => Self::ReduceScatter,
            "all_to_all" => Self::AllToAll,
            other => return Err(invalid(format!("{other} has no fast path"))),
        })
    }
}

impl Collective {
    /// How many tensors its arguments begin with. The output comes first.
    fn tensors(self) -> usize {
        if matches!(self, Self::AllReduce | Self::Broadcast) { 1 } else { 2 }
    }
}

/// A method of `ProcessGroup` or of our `Backend`, which have the same arguments.
#[pyclass(frozen, dict)]
pub struct Method {
    path: Py<FastPath>,
    collective: Collective,
    original: Object,
    /// For `ProcessGroup`'s: the backend of each group whose calls need not go through the dispatcher.
    backends: Option<Py<PyDict>>,
    /// By the value of torch's `RedOpType`.
    reduce_ops: Vec<Option<ReduceOp>>,
}

/// One side of a call, from a tensor or from a list with one for each item.
fn side<'py>(given: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyList>> {
    match given.cast::<PyList>() {
        // A copy, since the caller may change its list while the call is under way.
        Ok(list) => Ok(list.get_slice(0, list.len())),
        Err(_) => PyList::new(given.py(), [given]),
    }
}

impl Method {
    fn reduction(&self, options: &Bound<PyAny>) -> PyResult<(ReduceOp, f64)> {
        let py = options.py();
        let given = options.getattr(intern!(py, "reduceOp"))?;
        // Its hash is the value of its type, which costs several times as much to ask for.
        match self.reduce_ops.get(given.hash()? as usize).copied().flatten() {
            Some(op @ ReduceOp::PremulSum) => {
                Ok((op, py.import("tpu_dist._compat")?.call_method1("premul_factor", (given,))?.extract()?))
            }
            op => Ok((op.ok_or_else(|| invalid("unknown reduce op"))?, 1.0)),
        }
    }

    /// `args` are the group or the backend, the tensors, any split sizes, and the options.
    fn read<'py>(&self, args: &Bound<'py, PyTuple>) -> PyResult<Option<Arguments<'py>>> {
        let (py, collective, owner) = (args.py(), self.collective, args.get_item(0)?);
        let backend = match &self.backends {
            Some(backends) => backends.bind(py).get_item(owner)?,
            None => Some(owner),
        };
        let has_splits = collective == Collective::AllToAll;
        let count = 2 + collective.tensors() + if has_splits { 2 } else { 0 };
        let Some(backend) = backend.filter(|_| args.len() == count) else { return Ok(None) };
        let (options, outputs) = (args.get_item(count - 1)?, side(args.get_item(1)?)?);
        let inputs = if collective.tensors() == 1 { outputs.clone() } else { side(args.get_item(2)?)? };
        if inputs.is_empty() || collective == Collective::Broadcast && inputs.len() > 1 {
            return Ok(None);
        }
        let (kind, factor) = match collective {
            Collective::AllReduce => self.reduction(&options).map(|(op, by)| (Kind::AllReduce(op), by))?,
            Collective::ReduceScatter => self.reduction(&options).map(|(op, by)| (Kind::ReduceScatter(op), by))?,
            Collective::Broadcast => {
                (Kind::Broadcast(group_rank(options.getattr(intern!(py, "rootRank"))?.extract()?)), 1.0)
            }
            Collective::AllGather => (Kind::AllGather, 1.0),
            Collective::AllToAll => (Kind::AllToAll, 1.0),
        };
        let splits = match has_splits {
            true => Some((args.get_item(4)?.extract()?, args.get_item(3)?.extract()?)),
            false => None,
        };
        // torch gives zero, or minus one millisecond, for "no timeout".
        let timeout = options.getattr(intern!(py, "timeout"))?;
        let timeout = match timeout.getattr(intern!(py, "days"))?.extract::<i32>()? {
            ..0 => None,
            _ => Some(timeout.extract::<Duration>()?).filter(|timeout| !timeout.is_zero()),
        };
        Ok(Some(Arguments {
            backend,
            request: Request { kind, factor, timeout, splits },
            sides: (inputs, outputs),
            wait: !has(&options, intern!(py, "asyncOp"))?,
            is_dispatched: self.backends.is_none(),
        }))
    }
}

#[pymethods]
impl Method {
    #[new]
    fn new(
        path: Py<FastPath>,
        collective: Collective,
        original: Object,
        backends: Option<Py<PyDict>>,
        op_names: Vec<Option<String>>,
    ) -> Self {
        let reduce_ops = op_names.iter().map(|name| tensors::reduce_op(name.as_deref()?)).collect();
        Self { path, collective, original, backends, reduce_ops }
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__(&self, args: &Bound<PyTuple>, kwargs: Option<&Bound<PyDict>>) -> PyResult<Object> {
        if kwargs.is_none_or(|kwargs| kwargs.is_empty())
            && let Some(call) = or_decline(args.py(), self.read(args))?
            && let Some(made) = self.path.get().make(call)?
        {
            return Ok(made);
        }
        self.original.call(args.py(), args, kwargs)
    }
}

/// The most parameters that one of the functions has.
const MOST_PARAMETERS: usize = 6;

/// What a function of `torch.distributed` looks at, as `tpu_dist._fast_path` has found it.
#[derive(FromPyObject)]
struct Surroundings {
    /// The names of its parameters. The last two are the group and `async_op`.
    parameters: Vec<Py<PyString>>,
    /// The globals of its module, and the `_world` that they hold unless a test of torch's has replaced it.
    globals: Py<PyDict>,
    world: Object,
    coalescing: Py<PyDict>,
    has_torch_function: Object,
    /// `ProcessGroup`'s attributes, the name of the method that it calls, and what we have put there.
    methods: Object,
    method_name: Py<PyString>,
    method: Object,
    /// `ReduceOp.SUM` and the others that need no factor, with their names.
    reduce_ops: Vec<(Object, String)>,
    backends: Py<PyDict>,
}

/// The body of a function such as `dist.all_reduce`. Making its options object, and reading that again, would take
/// as long as the launch.
#[pyclass(frozen, dict)]
pub struct Function {
    path: Py<FastPath>,
    collective: Collective,
    original: Object,
    around: Surroundings,
}

type Given<'py> = [Option<Bound<'py, PyAny>>; MOST_PARAMETERS];

impl Function {
    /// The arguments by the place of their parameters, unless they do not fit.
    fn bind<'py>(&self, args: &Bound<'py, PyTuple>, kwargs: Option<&Bound<'py, PyDict>>) -> Option<Given<'py>> {
        let (mut given, parameters) = (Given::default(), &self.around.parameters);
        given.iter_mut().zip(args).for_each(|(place, value)| *place = Some(value));
        for (name, value) in kwargs.into_iter().flatten() {
            let place = parameters.iter().position(|parameter| name.is(parameter))?;
            if given.get_mut(place)?.replace(value).is_some() {
                return None;
            }
        }
        (args.len() <= parameters.len()).then_some(given)
    }

    /// The group's backend, if the function would do no more than call our method.
    fn backend<'py>(&self, py: Python<'py>, group: Option<Bound<'py, PyAny>>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (around, globals) = (&self.around, self.around.globals.bind(py));
        let group = match group.filter(|group| !group.is_none()) {
            None => around.world.bind(py).getattr(intern!(py, "_default_pg"))?,
            Some(group) => group,
        };
        let Some(backend) = around.backends.bind(py).get_item(group)? else { return Ok(None) };
        let is_usual = around.coalescing.bind(py).is_empty()
            && globals.get_item(intern!(py, "_world"))?.is_some_and(|world| world.is(&around.world))
            && around.methods.bind(py).get_item(&around.method_name)?.is(&around.method);
        Ok(is_usual.then_some(backend))
    }

    fn read<'py>(&self, py: Python<'py>, mut given: Given<'py>) -> PyResult<Option<Arguments<'py>>> {
        let (around, count, tensors) = (&self.around, self.around.parameters.len(), self.collective.tensors());
        let Some(backend) = self.backend(py, given[count - 2].take())? else { return Ok(None) };
        let wait = !given[count - 1].take().map_or(Ok(false), |flag| flag.extract())?;
        let op = || match &given[tensors] {
            Some(op) => tensors::reduce_op(&around.reduce_ops.iter().find(|(known, _)| op.is(known))?.1),
            None => Some(ReduceOp::Sum),
        };
        let kind = match self.collective {
            Collective::AllReduce => op().map(Kind::AllReduce),
            Collective::ReduceScatter => op().map(Kind::ReduceScatter),
            Collective::AllGather => Some(Kind::AllGather),
            Collective::AllToAll => given[2..4].iter().flatten().all(|sizes| sizes.is_none()).then_some(Kind::AllToAll),
            Collective::Broadcast => None,
        };
        let (Some(kind), Some(output), Some(input)) = (kind, &given[0], &given[tensors - 1]) else {
            return Ok(None);
        };
        if around.has_torch_function.bind(py).call1((input,))?.is_truthy()? {
            return Ok(None);
        }
        let outputs = PyList::new(py, [output])?;
        let inputs = if tensors == 1 { outputs.clone() } else { PyList::new(py, [input])? };
        let request = Request { kind, factor: 1.0, timeout: None, splits: None };
        Ok(Some(Arguments { backend, request, sides: (inputs, outputs), wait, is_dispatched: false }))
    }
}

#[pymethods]
impl Function {
    #[new]
    fn new(path: Py<FastPath>, collective: Collective, original: Object, around: Surroundings) -> Self {
        Self { path, collective, original, around }
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__(&self, args: &Bound<PyTuple>, kwargs: Option<&Bound<PyDict>>) -> PyResult<Object> {
        let py = args.py();
        if let Some(given) = self.bind(args, kwargs)
            && let Some(call) = or_decline(py, self.read(py, given))?
            && let Some(made) = self.path.get().make(call)?
        {
            return Ok(made);
        }
        self.original.call(py, args, kwargs)
    }
}
