//! Reads a call, and the memory behind it, from PyTorch tensors.

use std::mem::discriminant;
use std::time::Duration;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyString, PyTuple};
use tpu_dist_collectives::{DType, GroupRank, ReduceOp, TensorType};
use tpu_dist_process_group::{Call, Item, Kind, Memory, Tensors};

use crate::errors::invalid;
use crate::site;

type Object<'py> = Bound<'py, PyAny>;

const NO_MEMORY: &str = "the tensor has no memory: its storage was freed, or it only wraps other tensors";
const ONE_DEVICE: &str = "a call's tensors must be all on cpu or all on tpu";
const NEGATED: &str =
    "torch-tpu loses the sign of a lazily negated view, such as z.conj().imag; pass -z.imag";

/// A tensor's type, in which a complex number is a last dimension of two; and whether it is complex.
pub fn tensor_type(tensor: &Object) -> PyResult<(TensorType, bool)> {
    static DTYPES: PyOnceLock<Vec<(Py<PyAny>, DType, bool)>> = PyOnceLock::new();
    let py = tensor.py();
    let known = DTYPES.get_or_try_init(py, || {
        let complex = [
            ("complex32", DType::F16, true),
            ("complex64", DType::F32, true),
            ("complex128", DType::F64, true),
        ];
        let all = DType::ALL.iter().map(|&dtype| (dtype.torch_name(), dtype, false)).chain(complex);
        all.map(|(name, dtype, complex)| Ok((py.import("torch")?.getattr(name)?.unbind(), dtype, complex)))
            .collect::<PyResult<_>>()
    })?;
    let given = tensor.getattr(intern!(py, "dtype"))?;
    let found = known.iter().find(|(object, ..)| given.is(object));
    let &(_, dtype, complex) = found.ok_or_else(|| invalid(format!("{given} tensors are not supported")))?;
    let size = tensor.getattr(intern!(py, "shape"))?;
    let mut shape =
        size.cast::<PyTuple>()?.iter_borrowed().map(|dim| dim.extract()).collect::<PyResult<Vec<usize>>>()?;
    shape.extend(complex.then_some(2));
    Ok((TensorType { dtype, shape }, complex))
}

/// Where a tensor lives, and whether a route can take it just as it is.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// With the address of its elements, if they lie in row-major order and mean what their bits say.
    Cpu(Option<usize>),
    /// With whether it can be a module's parameter, and be overwritten by a result.
    Tpu(bool),
}

fn says(tensor: &Object, method: &Bound<PyString>) -> PyResult<bool> {
    tensor.call_method0(method)?.is_truthy()
}

fn storage<'py>(tensor: &Object<'py>) -> PyResult<Object<'py>> {
    tensor.call_method0(intern!(tensor.py(), "untyped_storage"))
}

pub fn storage_bytes(tensor: &Object) -> PyResult<usize> {
    storage(tensor)?.call_method0(intern!(tensor.py(), "nbytes"))?.extract()
}

fn fills(tensor: &Object, storage_bytes: usize) -> PyResult<bool> {
    let py = tensor.py();
    Ok(says(tensor, intern!(py, "is_contiguous"))?
        && tensor.getattr(intern!(py, "nbytes"))?.extract::<usize>()? == storage_bytes)
}

/// Whether the tensor is all of its storage, in row-major order.
#[pyfunction]
pub fn is_whole(tensor: &Object) -> PyResult<bool> {
    fills(tensor, storage_bytes(tensor)?)
}

/// torch lets an inference tensor be written only in inference mode.
pub fn is_writable(tensor: &Object) -> PyResult<bool> {
    static IS_ENABLED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = tensor.py();
    Ok(!says(tensor, intern!(py, "is_inference"))?
        || IS_ENABLED.import(py, "torch", "is_inference_mode_enabled")?.call0()?.is_truthy()?)
}

fn address(tensor: &Object) -> PyResult<Option<usize>> {
    let py = tensor.py();
    let is_plain = says(tensor, intern!(py, "is_contiguous"))?
        && !says(tensor, intern!(py, "is_conj"))?
        && !says(tensor, intern!(py, "is_neg"))?;
    is_plain.then(|| tensor.call_method0(intern!(py, "data_ptr"))?.extract()).transpose()
}

/// It refuses a tensor that no route can take.
fn place(tensor: &Object, is_complex: bool) -> PyResult<Place> {
    static STRIDED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    // torch is slow to spell a device's type out, so this process's TPU is remembered.
    static TPU: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = tensor.py();
    let refuse_if_any =
        |reason| if says(tensor, intern!(py, "numel"))? { Err(invalid(reason)) } else { Ok(()) };
    let is_cpu = tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?;
    // A sparse tensor has no address, or no answer.
    if let Some(Ok(Some(address))) = is_cpu.then(|| address(tensor)) {
        if address == 0 {
            refuse_if_any(NO_MEMORY)?;
        }
        return Ok(Place::Cpu(Some(address)));
    }
    let layout = tensor.getattr(intern!(py, "layout"))?;
    if !layout.is(STRIDED.import(py, "torch", "strided")?) {
        return Err(invalid(format!("tpu_dist takes dense tensors, not sparse ones ({layout})")));
    }
    if is_cpu {
        return Ok(Place::Cpu(None));
    }
    let device = tensor.getattr(intern!(py, "device"))?;
    if !TPU.get(py).map_or(Ok(false), |tpu| device.eq(tpu))? {
        if device.getattr("type")?.ne("tpu")? {
            return Err(invalid(format!("{ONE_DEVICE}, not on {device}")));
        }
        let _ = TPU.set(py, device.unbind());
    }
    let bytes = storage_bytes(tensor)?;
    // The core would abort the process.
    if bytes == 0 {
        refuse_if_any(NO_MEMORY)?;
    }
    if says(tensor, intern!(py, "is_neg"))? {
        refuse_if_any(NEGATED)?;
    }
    Ok(Place::Tpu(
        !is_complex
            && fills(tensor, bytes)?
            && is_writable(tensor)?
            && !tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?,
    ))
}

/// Whether the host route has to copy the tensor.
#[pyfunction]
pub fn needs_staging(tensor: &Object) -> PyResult<bool> {
    Ok(!matches!(place(tensor, false)?, Place::Cpu(Some(_))))
}

/// Calls `visit` with a side's tensor, or with each of its list.
fn each<'py>(side: &Object<'py>, mut visit: impl FnMut(&Object<'py>) -> PyResult<()>) -> PyResult<()> {
    match side.cast::<PyList>() {
        Ok(list) => list.iter().try_for_each(|tensor| visit(&tensor)),
        Err(_) => visit(side),
    }
}

/// For each item, a tensor or a list of them: the inputs, then the outputs.
pub type Sides<'py> = (Bound<'py, PyList>, Bound<'py, PyList>);

/// Where a call's tensors are: item by item, each input and then each output.
#[derive(Default)]
pub struct Places<'py>(Vec<(Object<'py>, Place)>);

impl<'py> Places<'py> {
    /// Looks at one more tensor.
    pub fn add(&mut self, tensor: &Object<'py>) -> PyResult<(TensorType, bool)> {
        let (ty, is_complex) = tensor_type(tensor)?;
        let place = place(tensor, is_complex)?;
        if self.0.first().is_some_and(|(_, first)| discriminant(first) != discriminant(&place)) {
            return Err(invalid(format!("{ONE_DEVICE}, not on both")));
        }
        self.0.push((tensor.clone(), place));
        Ok((ty, is_complex))
    }

    /// Of tensors that `Operands.stage` has made.
    pub fn of_staged((inputs, outputs): &Sides<'py>) -> PyResult<Self> {
        let mut places = Self::default();
        for side in inputs.iter().zip(outputs).flat_map(<[Object; 2]>::from) {
            each(&side, |tensor| places.add(tensor).map(drop))?;
        }
        Ok(places)
    }

    /// Of single tensors that are known to be contiguous in host memory.
    pub fn of_contiguous((inputs, outputs): &Sides<'py>) -> PyResult<Self> {
        let place = |tensor: Object<'py>| {
            let address = tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()?;
            Ok((tensor, Place::Cpu(Some(address))))
        };
        inputs.iter().zip(outputs).flat_map(<[Object; 2]>::from).map(place).collect::<PyResult<_>>().map(Self)
    }

    /// A call with no tensors is on neither device.
    pub fn is_on_tpu(&self) -> bool {
        matches!(self.0.first(), Some((_, Place::Tpu(_))))
    }

    pub fn are_parameters(&self) -> bool {
        self.0.iter().all(|(_, place)| *place == Place::Tpu(true))
    }

    /// The tensors' memory, unless one of them has to be copied first. A call that may outlive its caller's wait
    /// `holds` their storages, which the tensors themselves could be made to drop.
    pub fn memory(&self, holds: bool) -> PyResult<Option<Memory>> {
        let address = |(_, place): &(_, Place)| if let Place::Cpu(address) = *place { address } else { None };
        let Some(addresses) = self.0.iter().map(address).collect() else { return Ok(None) };
        let storages = self.0.iter().filter(|_| holds).map(|(tensor, _)| storage(tensor).map(Bound::unbind));
        let owner = Box::new(storages.collect::<PyResult<Vec<_>>>()?);
        // SAFETY: each address is that of a contiguous tensor whose shape the call has. Its storage is held, or
        // else the caller has it until the call is done with it.
        Ok(Some(unsafe { Memory::new(addresses, owner) }))
    }
}

/// What a call asks for, but for its tensors.
pub struct Request {
    pub kind: Kind,
    pub factor: f64,
    pub timeout: Option<Duration>,
    /// Of the input, and of the output.
    pub splits: Option<(Vec<i64>, Vec<i64>)>,
}

impl FromPyObject<'_, '_> for Request {
    type Error = PyErr;

    /// From the tuple that `_native.pyi` describes.
    fn extract(tuple: Borrowed<PyAny>) -> PyResult<Self> {
        let (name, op, factor, root, timeout, splits): (PyBackedStr, Option<PyBackedStr>, _, _, Option<f64>, _) =
            tuple.extract()?;
        let kind = kind(&name, op.as_deref(), group_rank(root))?;
        Ok(Self { kind, factor, timeout: timeout.map(seconds), splits })
    }
}

pub fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

/// A negative rank becomes one that no group has.
pub fn group_rank(rank: i64) -> GroupRank {
    GroupRank(i32::try_from(rank).unwrap_or(i32::MAX) as u32)
}

pub fn reduce_op(name: &str) -> Option<ReduceOp> {
    ReduceOp::ALL.iter().copied().find(|known| known.name() == name)
}

fn kind(name: &str, op: Option<&str>, root: GroupRank) -> PyResult<Kind> {
    let op = || op.and_then(reduce_op).ok_or_else(|| invalid(format!("{name}: unknown reduce op {op:?}")));
    Ok(match name {
        "all_reduce" => Kind::AllReduce(op()?),
        "reduce" => Kind::Reduce(op()?, root),
        "broadcast" => Kind::Broadcast(root),
        "all_gather" => Kind::AllGather,
        "gather" => Kind::Gather(root),
        "scatter" => Kind::Scatter(root),
        "reduce_scatter" => Kind::ReduceScatter(op()?),
        "all_to_all" => Kind::AllToAll,
        "barrier" => Kind::Barrier,
        _ => return Err(invalid(format!("unknown collective {name}"))),
    })
}

fn item<'py>(
    places: &mut Places<'py>,
    kind: Kind,
    input: &Object<'py>,
    output: &Object<'py>,
    splits: Option<&(Vec<i64>, Vec<i64>)>,
) -> PyResult<Item> {
    let name = kind.name();
    let mut common = None;
    let mut read = |places: &mut Places<'py>, side: &Object<'py>, rows: Option<&Vec<i64>>| {
        let mut shapes = Vec::with_capacity(1);
        each(side, |tensor| {
            let (TensorType { dtype, shape }, complex) = places.add(tensor)?;
            if let Some(op) = kind.op().filter(|_| complex) {
                op.check_complex().map_err(|error| invalid(format!("{name}: {error}")))?;
            }
            shapes.push(shape);
            match *common.get_or_insert(dtype) {
                first if first == dtype => Ok(()),
                first => {
                    Err(invalid(format!("{name}: the tensors must have one dtype, not {first} and {dtype}")))
                }
            }
        })?;
        Ok::<_, PyErr>(match rows.filter(|rows| !rows.is_empty()) {
            _ if side.is_instance_of::<PyList>() => Tensors::List(shapes),
            None => Tensors::One(shapes.remove(0)),
            Some(rows) => {
                let sizes = rows.iter().map(|&rows| usize::try_from(rows)).collect::<Result<_, _>>();
                Tensors::Split(
                    shapes.remove(0),
                    sizes.map_err(|_| invalid(format!("{name}: a split size in {rows:?} is negative")))?,
                )
            }
        })
    };
    let first = places.0.len();
    let given = read(places, input, splits.map(|(rows, _)| rows))?;
    let taken = if output.is(input) && splits.is_none() {
        places.0.extend_from_within(first..);
        given.clone()
    } else {
        read(places, output, splits.map(|(_, rows)| rows))?
    };
    Ok(Item {
        dtype: common.ok_or_else(|| invalid(format!("{name}: there is no tensor")))?,
        input: given,
        output: taken,
    })
}

/// Looks at each tensor once.
pub fn describe<'py>(
    &Request { kind, factor, timeout, ref splits }: &Request,
    (inputs, outputs): &Sides<'py>,
) -> PyResult<(Call, Places<'py>)> {
    let mut places = Places(Vec::with_capacity(2));
    if inputs.len() != outputs.len() {
        return Err(invalid(format!(
            "{}: there are {} inputs and {} outputs",
            kind.name(),
            inputs.len(),
            outputs.len()
        )));
    }
    let items = inputs
        .iter()
        .zip(outputs)
        .map(|(input, output)| item(&mut places, kind, &input, &output, splits.as_ref()))
        .collect::<PyResult<_>>()?;
    Ok((
        Call {
            kind,
            items,
            factor,
            timeout,
            site: site::current(inputs.py()),
        },
        places,
    ))
}
