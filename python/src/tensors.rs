//! Reads a call, and the memory behind it, from PyTorch tensors.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::time::Duration;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyTuple};
use tpu_dist_collectives::{DType, GroupRank, ReduceOp, TensorType};
use tpu_dist_process_group::{Call, Item, Kind, Memory, Tensors};

use crate::errors::invalid;
use crate::site;

type Object<'py> = Bound<'py, PyAny>;

const NO_MEMORY: &str = "the tensor has no memory: its storage was freed, or it only wraps other tensors";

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

/// Where a tensor's elements are, if they lie in host memory in row-major order and mean what their bits say.
pub fn address(tensor: &Object) -> PyResult<Option<usize>> {
    let py = tensor.py();
    // A sparse tensor has no answer to some of these.
    let says = |method| tensor.call_method0(method).and_then(|answer| answer.is_truthy()).ok();
    let plain = tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
        && says(intern!(py, "is_contiguous")) == Some(true)
        && says(intern!(py, "is_conj")) == Some(false)
        && says(intern!(py, "is_neg")) == Some(false);
    match plain
        .then(|| tensor.call_method0(intern!(py, "data_ptr")).and_then(|address| address.extract()).ok())
        .flatten()
    {
        Some(0) if tensor.call_method0("numel")?.is_truthy()? => Err(invalid(NO_MEMORY)),
        address => Ok(address),
    }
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

/// torch is slow to spell a device's type out, so this process's TPU is remembered.
fn device_type(tensor: &Object) -> PyResult<Cow<'static, str>> {
    static TPU: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = tensor.py();
    if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        return Ok("cpu".into());
    }
    let device = tensor.getattr(intern!(py, "device"))?;
    if TPU.get(py).map_or(Ok(false), |tpu| device.eq(tpu))? {
        return Ok("tpu".into());
    }
    let kind: String = device.getattr("type")?.extract()?;
    if kind == "tpu" {
        let _ = TPU.set(py, device.unbind());
    }
    Ok(kind.into())
}

/// Whether a call has no tensor on the CPU. It refuses tensors that no route can take.
#[pyfunction]
pub fn are_on_tpu<'py>(inputs: Bound<'py, PyList>, outputs: Bound<'py, PyList>) -> PyResult<bool> {
    static STRIDED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = inputs.py();
    let strided = STRIDED.import(py, "torch", "strided")?;
    let mut kinds = BTreeSet::new();
    for side in inputs.iter().chain(outputs.iter().filter(|_| !outputs.is(&inputs))) {
        each(&side, |tensor| {
            let layout = tensor.getattr(intern!(py, "layout"))?;
            if !layout.is(strided) {
                return Err(invalid(format!("tpu_dist takes dense tensors, not sparse ones ({layout})")));
            }
            let kind = device_type(tensor)?;
            // The core would abort the process.
            if kind == "tpu" {
                let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
                if !storage.call_method0(intern!(py, "nbytes"))?.is_truthy()?
                    && tensor.call_method0("numel")?.is_truthy()?
                {
                    return Err(invalid(NO_MEMORY));
                }
            }
            kinds.insert(kind);
            Ok(())
        })?;
    }
    match kinds.iter().map(Cow::as_ref).collect::<Vec<_>>()[..] {
        [] | ["tpu"] => Ok(true),
        ["cpu"] => Ok(false),
        ref kinds => {
            Err(invalid(format!("a call's tensors must be all on cpu or all on tpu, not on {kinds:?}")))
        }
    }
}

/// The memory of a call's tensors, unless one of them has to be copied first. A call that may outlive its
/// caller's wait `holds` their storages, which the tensors themselves could be made to drop.
pub fn memory((inputs, outputs): &Sides, holds: bool) -> PyResult<Option<Memory>> {
    let (mut addresses, mut owners) = (Vec::with_capacity(2), Vec::with_capacity(2));
    let mut last: Option<(Object, Option<usize>)> = None;
    for side in inputs.iter().zip(outputs).flat_map(<[Object; 2]>::from) {
        each(&side, |tensor| {
            if !last.as_ref().is_some_and(|(last, _)| last.is(tensor)) {
                let found = address(tensor)?;
                let owner = if holds && found.is_some() {
                    tensor.call_method0(intern!(tensor.py(), "untyped_storage"))?
                } else {
                    tensor.clone()
                };
                owners.push(owner.unbind());
                last = Some((tensor.clone(), found));
            }
            addresses.push(last.as_ref().and_then(|(_, address)| *address));
            Ok(())
        })?;
    }
    // SAFETY: each address is that of a contiguous tensor, whose shape `call` reads, and which its owner keeps.
    Ok(addresses
        .into_iter()
        .collect::<Option<_>>()
        .map(|addresses| unsafe { Memory::new(addresses, Box::new(owners)) }))
}

/// `_native.pyi` describes it.
pub type Request<'py> =
    (Object<'py>, Option<Object<'py>>, f64, i64, Option<f64>, Option<(Vec<i64>, Vec<i64>)>);

pub fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

/// A negative rank becomes one that no group has.
pub fn group_rank(rank: i64) -> GroupRank {
    GroupRank(i32::try_from(rank).unwrap_or(i32::MAX) as u32)
}

fn kind(name: &str, op: Option<&str>, root: GroupRank) -> PyResult<Kind> {
    let op = || {
        ReduceOp::ALL
            .iter()
            .copied()
            .find(|known| Some(known.name()) == op)
            .ok_or_else(|| invalid(format!("{name}: unknown reduce op {op:?}")))
    };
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

fn item(
    kind: Kind,
    input: &Object,
    output: &Object,
    splits: Option<&(Vec<i64>, Vec<i64>)>,
) -> PyResult<Item> {
    let name = kind.name();
    let mut common = None;
    let mut read = |side: &Object, rows: Option<&Vec<i64>>| {
        let mut shapes = Vec::with_capacity(1);
        each(side, |tensor| {
            let (TensorType { dtype, shape }, complex) = tensor_type(tensor)?;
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
    let given = read(input, splits.map(|(rows, _)| rows))?;
    let taken = if output.is(input) && splits.is_none() {
        given.clone()
    } else {
        read(output, splits.map(|(_, rows)| rows))?
    };
    Ok(Item {
        dtype: common.ok_or_else(|| invalid(format!("{name}: there is no tensor")))?,
        input: given,
        output: taken,
    })
}

pub fn call(
    (name, op, factor, root, timeout, splits): &Request,
    (inputs, outputs): &Sides,
) -> PyResult<Call> {
    let kind = kind(name.extract()?, op.as_ref().map(|op| op.extract()).transpose()?, group_rank(*root))?;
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
        .map(|(input, output)| item(kind, &input, &output, splits.as_ref()))
        .collect::<PyResult<_>>()?;
    Ok(Call { kind, items, factor: *factor, timeout: timeout.map(seconds), site: site::current(inputs.py()) })
}
