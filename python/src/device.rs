//! The device route on torch-tpu, whose side of it is `tpu_dist._core`.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCFunction, PyList};
use tpu_dist_collectives::{Module, Permute, RaggedAllToAll, ReplicaGroups, TensorType};
use tpu_dist_process_group::{self as pg, DeviceRoute, Error, Executor, Moment, Transfers};

use crate::errors::{invalid, python, raise, raise_in};
use crate::group::Group;
use crate::handlers::{apart, one_call};
use crate::operands::slots;
use crate::runner::Runner;
use crate::tensors::{self, Request, Sides};
use crate::transfers::CoreTransfers;
use crate::world::World;

type Object = Py<PyAny>;

/// What the calling thread has promised, and whether it is inside an eager region.
#[derive(Clone, Copy)]
pub struct Promise(pub pg::Promise, pub bool);

impl FromPyObject<'_, '_> for Promise {
    type Error = PyErr;

    fn extract(name: Borrowed<PyAny>) -> PyResult<Self> {
        Ok(match name.extract()? {
            "region" => Self(pg::Promise::Lockstep, true),
            "lockstep" => Self(pg::Promise::Lockstep, false),
            "unordered" => Self(pg::Promise::Unordered, false),
            _ => Self(pg::Promise::None, false),
        })
    }
}

/// A module's text, and the dtype and shape of each result.
pub fn describe(module: &Module) -> Description {
    (module.text.clone(), module.outputs.iter().map(|ty| (ty.dtype.torch_name(), ty.shape.clone())).collect())
}

pub struct Core {
    executor: Object,
    /// The `state` of `tpu_dist._regions`.
    state: Object,
    /// The core's function that gives its eager mode, and the mode in which it traces a graph.
    eager_mode: (Object, i64),
    witnesses: Arc<Witnesses>,
    /// A `tpu_dist._core.transfers.Transfers`, once the runtime has started.
    transfers: OnceLock<CoreTransfers>,
}

/// A `tpu_dist._core.witnesses.Witnesses`, and how many of its launches it has seen to succeed.
struct Witnesses {
    object: Object,
    /// Its method that takes the next launch's witness.
    append: Object,
    added: AtomicU64,
    succeeded: AtomicU64,
}

thread_local! {
    /// The number of the witness of this thread's newest launch, if it has one.
    static NEWEST: Cell<Option<u64>> = const { Cell::new(None) };
    /// The same, until that launch has its event.
    static UNRECORDED: Cell<Option<u64>> = const { Cell::new(None) };
}

impl Witnesses {
    /// Gives the launch's number. The launch order keeps callers apart.
    fn add(&self, witness: &Bound<PyAny>) -> PyResult<u64> {
        self.append.call1(witness.py(), (witness,))?;
        Ok(self.added.fetch_add(1, Ordering::Relaxed))
    }

    /// One answer from Python serves all the launches before it. As in [`event`], no exception is carried.
    fn event(self: &Arc<Self>, number: u64, is_awaited: bool) -> Event {
        let witnesses = self.clone();
        Box::new(move || {
            if number < witnesses.succeeded.load(Ordering::Relaxed) {
                return Ok(true);
            }
            let ask = |py: Python| {
                let (finished, succeeded) =
                    witnesses.object.call_method1(py, "query", (number, is_awaited))?.extract(py)?;
                witnesses.succeeded.fetch_max(succeeded, Ordering::Relaxed);
                Ok(finished)
            };
            Python::try_attach(|py| ask(py).map_err(|error: PyErr| Error::Backend(error.to_string())))
                .unwrap_or(Ok(true))
        })
    }
}

type Event = Box<dyn Fn() -> pg::Result<bool> + Send + Sync>;

/// An event from a Python function that says whether some work has finished. It may run on any thread, so its
/// exception is not carried to the caller.
fn event(query: PyResult<Object>) -> Event {
    let query = query.map_err(|error| Error::Backend(error.to_string()));
    Box::new(move || {
        let query = query.as_ref().map_err(Clone::clone)?;
        let answer = Python::try_attach(|py| {
            query
                .call0(py)
                .and_then(|answer| answer.is_truthy(py))
                .map_err(|error| Error::Backend(error.to_string()))
        });
        // The device has been drained before Python shuts down.
        answer.unwrap_or(Ok(true))
    })
}

impl Core {
    /// Whether the core is tracing a graph on this thread.
    pub fn is_tracing(&self, py: Python) -> PyResult<bool> {
        Ok(self.eager_mode.0.call0(py)?.extract::<i64>(py)? == self.eager_mode.1)
    }
}

impl Executor for Core {
    type Buffer = Object;
    type Program = Object;

    fn position(&self) -> pg::Result<u32> {
        python(|py| self.executor.call_method0(py, "position")?.extract(py))
    }

    fn device(
        &self,
        rank: tpu_dist_collectives::WorldRank,
    ) -> pg::Result<Option<tpu_dist_topology::DeviceRecord>> {
        python(|py| crate::mesh::own_device(py, rank.0))
    }

    fn compile(&self, module: &Module) -> pg::Result<Object> {
        python(|py| self.executor.call_method1(py, "compile", describe(module)))
    }

    fn upload(&self, ty: &TensorType, bytes: &[u8]) -> pg::Result<Object> {
        python(|py| {
            self.executor.call_method1(
                py,
                "upload",
                (ty.dtype.torch_name(), &ty.shape, PyBytes::new(py, bytes)),
            )
        })
    }

    fn run(&self, program: &Object, inputs: &[&Object]) -> pg::Result<Vec<Object>> {
        python(|py| {
            let inputs: Vec<_> = inputs.iter().map(|input| input.bind(py).clone()).collect();
            let runner = program.bind(py).getattr(intern!(py, "runner"))?;
            if runner.is_none() || self.state.bind(py).getattr(intern!(py, "depth"))?.is_truthy()? {
                return self.executor.call_method1(py, intern!(py, "run"), (program, inputs))?.extract(py);
            }
            let mut results = runner.cast::<Runner>()?.get().launch(py, inputs)?;
            let needs_witness = program.bind(py).getattr(intern!(py, "needs_witness"))?.is_truthy()?;
            let own = results.pop_if(|_| needs_witness);
            let witness =
                own.as_ref().or(results.first()).ok_or_else(|| invalid("a launch has no result"))?;
            UNRECORDED.set(Some(self.witnesses.add(witness.bind(py))?));
            Ok(results)
        })
    }

    fn watch(&self, _: &Object) -> Event {
        match NEWEST.get() {
            Some(number) => self.witnesses.event(number, true),
            None => Python::attach(|py| event(self.executor.call_method0(py, "watch"))),
        }
    }

    fn record_event(&self) -> Option<Event> {
        NEWEST.set(UNRECORDED.take());
        if let Some(number) = NEWEST.get() {
            return Some(self.witnesses.event(number, false));
        }
        Python::try_attach(|py| match self.executor.call_method0(py, intern!(py, "record_event")) {
            Ok(witness) if !witness.bind(py).is_callable() => match self.witnesses.add(witness.bind(py)) {
                Ok(number) => {
                    NEWEST.set(Some(number));
                    self.witnesses.event(number, false)
                }
                Err(error) => event(Err(error)),
            },
            query => event(query),
        })
    }

    fn notify(
        &self,
        moment: Moment,
        shown_as: Option<&str>,
        action: Box<dyn FnOnce() + Send>,
    ) -> pg::Result<()> {
        let (is_after, action) = (moment == Moment::AfterLaunch, Mutex::new(Some(action)));
        python(|py| {
            let action = PyCFunction::new_closure(py, None, None, move |_, _| {
                action.lock().take().into_iter().for_each(|action| action());
            })?;
            let has_witness = is_after && NEWEST.get().is_some();
            self.executor
                .call_method1(py, intern!(py, "notify"), (is_after, has_witness, shown_as, action))
                .map(drop)
        })
    }

    fn drain(&self) {
        // A launch that failed has finished too.
        let _ = python(|py| self.executor.call_method0(py, "drain"));
    }

    fn transfers(&self) -> Option<&dyn Transfers<Object, Object>> {
        Some(self.transfers.get()?)
    }
}

#[pyclass(frozen)]
pub struct Device(pub DeviceRoute<Core>);

fn raise_among(groups: &[&pg::Group], error: Error) -> PyErr {
    match groups.iter().find(|group| group.failure().is_some()) {
        Some(group) => raise_in(group, error),
        None => raise(error),
    }
}

#[pymethods]
impl Device {
    #[new]
    fn new(py: Python, world: &World, executor: Object) -> PyResult<Self> {
        let object = executor.getattr(py, "witnesses")?;
        let (append, [added, succeeded]) = (object.getattr(py, "add")?, [0; 2].map(AtomicU64::new));
        let core = Core {
            state: py.import("tpu_dist._regions")?.getattr("state")?.unbind(),
            eager_mode: (
                executor.getattr(py, "get_mode")?,
                executor.getattr(py, "tracing_mode")?.extract(py)?,
            ),
            executor,
            witnesses: Arc::new(Witnesses { object, append, added, succeeded }),
            transfers: OnceLock::new(),
        };
        DeviceRoute::new(&world.inner, core).map(Self).map_err(raise)
    }

    /// Calls `start` under the group's watch. That starts the core's runtime, and gives its transfers if it has any.
    fn start(&self, py: Python, group: &Group, start: Object) -> PyResult<()> {
        let start = || {
            if let Some(transfers) =
                python(|py| start.call0(py)?.extract::<Option<Object>>(py).map_err(Into::into))?
            {
                let _ = self.0.executor().transfers.set(CoreTransfers(transfers));
            }
            Ok(())
        };
        py.detach(|| self.0.start(&group.0, start)).map_err(|error| raise_in(&group.0, error))
    }

    fn positions(&self) -> Option<Vec<u32>> {
        self.0.known_positions().map(<[u32]>::to_vec)
    }

    /// Gives what `fused` returns for the groups' replica groups, or `None` if the graph must be split.
    fn run_graph(
        &self,
        py: Python,
        graph: &Graph,
        groups: Vec<Py<Group>>,
        promise: Promise,
        fused: Object,
    ) -> PyResult<Option<Object>> {
        let groups: Vec<&pg::Group> = groups.iter().map(|group| &*group.get().0).collect();
        let fused = |all: &[ReplicaGroups]| {
            python(|py| {
                // The same object while they stay the same, since a pod's take long to convert and to compare.
                let last = graph.1.lock().take().filter(|(last, _)| last == all);
                let convert = || all.iter().map(ReplicaGroups::groups).collect::<Vec<_>>().into_py_any(py);
                let last = last.map_or_else(|| convert().map(|lists| (all.to_vec(), lists)), Ok)?;
                let lists = graph.1.lock().insert(last).1.clone_ref(py);
                fused.call1(py, (lists,))
            })
        };
        one_call(py, || {
            let outcome = py.detach(|| self.0.run_graph(&mut graph.0.lock(), &groups, promise.0, fused));
            outcome.map_err(|error| raise_among(&groups, error))
        })
    }

    /// Gives what `split` returns, which makes the graph's collectives one by one.
    fn run_split(
        &self,
        graph: &Graph,
        groups: Vec<Py<Group>>,
        promise: Promise,
        split: Bound<PyAny>,
    ) -> PyResult<Object> {
        let (py, groups) = (split.py(), groups.iter().map(|group| &*group.get().0).collect::<Vec<_>>());
        one_call(py, || {
            let entered = py.detach(|| self.0.enter_graph(&graph.0.lock(), &groups, promise.0));
            let entered = entered.map_err(|error| raise_among(&groups, error))?;
            let result = apart(|| split.call0().map(Bound::unbind));
            py.detach(|| drop(entered));
            result
        })
    }

    /// The slots and the module of a collective inside a fused graph.
    #[staticmethod]
    fn lower_fused<'py>(
        group: &Group,
        request: Request,
        sides: Sides<'py>,
        replica_groups: Vec<Vec<u32>>,
    ) -> PyResult<(Bound<'py, PyList>, Option<Description>)> {
        let groups = group.0.in_rank_order(replica_groups).map_err(raise)?;
        let (packing, module) =
            group.0.lower_fused(tensors::describe(&request, &sides)?.0, &groups).map_err(raise)?;
        Ok((slots(sides.0.py(), &packing)?, module.as_ref().map(describe)))
    }
}

pub type Description = (String, Vec<(&'static str, Vec<usize>)>);

#[pyclass(frozen)]
pub struct Graph(Mutex<pg::Graph>, Mutex<Option<(Vec<ReplicaGroups>, Object)>>);

#[pymethods]
impl Graph {
    #[new]
    #[pyo3(signature = (listing, collectives, is_fickle=false))]
    fn new(py: Python, listing: Vec<String>, collectives: u64, is_fickle: bool) -> Self {
        Self(
            Mutex::new(
                pg::Graph::new(listing, collectives, &crate::site::current(py)).quiet().fickle(is_fickle),
            ),
            Mutex::default(),
        )
    }

    #[staticmethod]
    fn count_split() {
        pg::Graph::count_split();
    }

    fn retry(
        &self,
        py: Python,
        groups: Vec<Py<Group>>,
        is_lifted: bool,
        can_be_halved: bool,
    ) -> &'static str {
        let groups: Vec<&pg::Group> = groups.iter().map(|group| &*group.get().0).collect();
        match py.detach(|| self.0.lock().retry(&groups, is_lifted, can_be_halved)) {
            pg::Retry::Lifted => "lifted",
            pg::Retry::Halves => "halves",
            pg::Retry::Skinny => "skinny",
        }
    }

    fn explanation(&self, py: Python) -> Option<String> {
        py.detach(|| self.0.lock().explanation().map(str::to_owned))
    }

    /// Has messages show the caller's source line.
    fn note_site(&self, py: Python) {
        let site = crate::site::current(py);
        py.detach(|| self.0.lock().set_site(&site));
    }
}

/// A checked `ragged_all_to_all`.
#[pyclass(frozen, eq, hash)]
#[derive(PartialEq, Hash)]
pub struct Ragged(RaggedAllToAll);

#[pymethods]
impl Ragged {
    #[new]
    fn new(input: &Bound<PyAny>, output: &Bound<PyAny>, slices: usize, size: usize) -> PyResult<Self> {
        let ragged = RaggedAllToAll {
            input: tensors::tensor_type(input)?.0,
            output: tensors::tensor_type(output)?.0,
            slices,
        };
        ragged.check(size).map_err(invalid)?;
        Ok(Self(ragged))
    }

    /// What the ranks agree on before it runs, if a TPU can run it.
    fn graph(&self) -> Option<Graph> {
        let graph = || pg::Graph::collective(RaggedAllToAll::NAME, &self.0.to_string(), "");
        self.0.has_module().then(|| Graph(Mutex::new(graph()), Mutex::default()))
    }

    fn lower(&self, replica_groups: Vec<Vec<u32>>) -> PyResult<Description> {
        let module = ReplicaGroups::new(replica_groups).and_then(|groups| self.0.lower(&groups));
        Ok(describe(&module.map_err(invalid)?))
    }
}

/// A checked `collective_permute`.
#[pyclass(frozen, eq, hash)]
#[derive(PartialEq, Hash)]
pub struct Permutation(Permute);

#[pymethods]
impl Permutation {
    #[new]
    fn new(input: &Bound<PyAny>, targets: Vec<i64>, size: usize) -> PyResult<Self> {
        let targets = targets.into_iter().map(|target| usize::try_from(target).unwrap_or(size)).collect();
        let permute = Permute { input: tensors::tensor_type(input)?.0, targets };
        permute.check(size).map_err(invalid)?;
        Ok(Self(permute))
    }

    /// What the ranks agree on before it runs, if a TPU can run it.
    fn graph(&self) -> Option<Graph> {
        let graph =
            || pg::Graph::collective(Permute::NAME, &self.0.to_string(), "").fickle(!self.0.is_one_cycle());
        (self.0.input.count() > 0).then(|| Graph(Mutex::new(graph()), Mutex::default()))
    }

    fn lower(&self, replica_groups: Vec<Vec<u32>>) -> PyResult<Description> {
        let module = ReplicaGroups::new(replica_groups).and_then(|groups| self.0.lower(&groups));
        Ok(describe(&module.map_err(invalid)?))
    }
}
