//! The device route on torch-tpu, whose side of it is `tpu_dist._core`.

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use tpu_dist_collectives::{Module, ReplicaGroups, TensorType};
use tpu_dist_process_group::{
    self as pg, DeviceRoute, Error, Executor, Kind, Memory, Operands, Outcome, Packing, Promise,
};

use crate::errors::{carry, invalid, raise};
use crate::group::{Group, Work};
use crate::tensors::{self, Request, Sides};
use crate::whole::{self, Whole};
use crate::world::World;

type Object = Py<PyAny>;

fn python<T>(body: impl FnOnce(Python) -> PyResult<T>) -> pg::Result<T> {
    let outcome = Python::try_attach(|py| body(py).map_err(|error| carry(py, error)));
    outcome.unwrap_or_else(|| Err(Error::Backend("Python is shutting down".into())))
}

/// A module's text, and the dtype and shape of each result.
fn describe(module: &Module) -> Description {
    (module.text.clone(), module.outputs.iter().map(|ty| (ty.dtype.torch_name(), ty.shape.clone())).collect())
}

fn slots<'py>(py: Python<'py>, packing: &Packing) -> PyResult<Bound<'py, PyList>> {
    PyList::new(
        py,
        packing.slots.iter().map(|slot| (slot.item, &slot.ty.shape, slot.width, &slot.given, &slot.taken)),
    )
}

struct Core(Object);

impl Executor for Core {
    type Buffer = Object;
    type Program = Object;

    fn position(&self) -> pg::Result<u32> {
        python(|py| self.0.call_method0(py, "position")?.extract(py))
    }

    fn compile(&self, module: &Module) -> pg::Result<Object> {
        python(|py| self.0.call_method1(py, "compile", describe(module)))
    }

    fn upload(&self, ty: &TensorType, bytes: &[u8]) -> pg::Result<Object> {
        python(|py| {
            self.0.call_method1(py, "upload", (ty.dtype.torch_name(), &ty.shape, PyBytes::new(py, bytes)))
        })
    }

    fn run(&self, program: &Object, inputs: &[&Object]) -> pg::Result<Vec<Object>> {
        python(|py| {
            self.0
                .call_method1(py, intern!(py, "run"), (program, PyList::new(py, inputs.iter().copied())?))?
                .extract(py)
        })
    }

    fn watch(&self, result: &Object) -> Box<dyn Fn() -> pg::Result<bool> + Send + Sync> {
        let (core, result) = Python::attach(|py| (self.0.clone_ref(py), result.clone_ref(py)));
        Box::new(move || python(|py| core.call_method1(py, "is_ready", (&result,))?.is_truthy(py)))
    }

    fn drain(&self) {
        // A launch that failed has finished too.
        let _ = python(|py| self.0.call_method0(py, "drain"));
    }
}

/// A `tpu_dist._operands.Operands`.
struct Tensors {
    object: Object,
    will_wait: bool,
    whole: Option<Whole>,
    /// The object had no part in packing, and so has none in writing the results.
    bypassed: bool,
}

impl Operands<Object> for Tensors {
    fn pack(&mut self, packing: &Packing) -> pg::Result<Vec<Object>> {
        // Tensors that do not fit are dropped, which needs the interpreter.
        if let Some(parameters) =
            python(|_| Ok(self.whole.take().and_then(|whole| whole.parameters(packing))))?
        {
            self.bypassed = true;
            return Ok(parameters);
        }
        python(|py| self.object.call_method1(py, intern!(py, "pack"), (slots(py, packing)?,))?.extract(py))
    }

    fn stage(&mut self) -> pg::Result<Memory> {
        python(|py| {
            tensors::memory(&self.object.bind(py).call_method0("stage")?.extract()?, true)?
                .ok_or_else(|| invalid("staging failed"))
        })
    }

    fn will_wait(&self) -> bool {
        self.will_wait
    }
}

#[pyclass(frozen)]
pub struct Device(DeviceRoute<Core>);

#[pymethods]
impl Device {
    #[new]
    fn new(world: &World, executor: Object) -> PyResult<Self> {
        DeviceRoute::new(&world.inner, Core(executor)).map(Self).map_err(raise)
    }

    /// Gives the work, of which a lone rank has none, and whether the device took the call and wrote its outputs.
    fn run(
        &self,
        group: &Group,
        request: Request,
        sides: Sides,
        operands: Object,
        promise: &str,
        will_wait: bool,
    ) -> PyResult<(Option<Work>, bool)> {
        let call = tensors::call(&request, &sides)?;
        let promise = match promise {
            "lockstep" => Promise::Lockstep,
            "unordered" => Promise::Unordered,
            _ => Promise::None,
        };
        let py = sides.0.py();
        let is_source = call.kind == Kind::Broadcast(group.0.rank());
        let is_watched = operands.getattr(py, intern!(py, "is_watched"))?.is_truthy(py)?;
        let whole = if is_watched { None } else { Whole::of(&call, &sides)? };
        let mut operands = Tensors { object: operands, will_wait, whole, bypassed: false };
        Ok(match py.detach(|| self.0.run(&group.0, call, promise, &mut operands)).map_err(raise)? {
            Outcome::Device { results, work, .. } => {
                match (operands.bypassed, is_source) {
                    (_, true) => {}
                    (true, _) => whole::write(&sides.1, &results)?,
                    (false, _) => _ = operands.object.call_method1(py, intern!(py, "unpack"), (results,))?,
                }
                (Some(Work(work)), true)
            }
            Outcome::Host(work) => (Some(Work(work)), false),
            Outcome::Alone => (None, false),
        })
    }

    /// Gives what `fused` returns for the groups' replica groups, or `None` if the graph must be split.
    fn run_graph(
        &self,
        py: Python,
        graph: &Graph,
        groups: Vec<Py<Group>>,
        fused: Object,
    ) -> PyResult<Option<Object>> {
        let groups: Vec<&pg::Group> = groups.iter().map(|group| &group.get().0).collect();
        let fused = |all: &[ReplicaGroups]| {
            python(|py| fused.call1(py, (all.iter().map(ReplicaGroups::groups).collect::<Vec<_>>(),)))
        };
        py.detach(|| self.0.run_graph(&mut graph.0.lock(), &groups, fused)).map_err(raise)
    }

    /// The slots and the module of a collective inside a fused graph.
    #[staticmethod]
    fn lower_fused<'py>(
        group: &Group,
        request: Request,
        sides: Sides<'py>,
        replica_groups: Vec<Vec<u32>>,
    ) -> PyResult<(Bound<'py, PyList>, Option<Description>)> {
        let groups = ReplicaGroups::new(replica_groups).map_err(invalid)?;
        let (packing, module) =
            group.0.lower_fused(tensors::call(&request, &sides)?, &groups).map_err(raise)?;
        Ok((slots(sides.0.py(), &packing)?, module.as_ref().map(describe)))
    }
}

type Description = (String, Vec<(&'static str, Vec<usize>)>);

#[pyclass(frozen)]
pub struct Graph(Mutex<pg::Graph>);

#[pymethods]
impl Graph {
    #[new]
    fn new(py: Python, listing: Vec<String>, collectives: u64) -> Self {
        Self(Mutex::new(pg::Graph::new(listing, collectives, &crate::site::current(py))))
    }

    #[staticmethod]
    fn count_split() {
        pg::Graph::count_split();
    }
}
