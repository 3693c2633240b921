//! Mesh placement, for `tpu_dist.mesh` and `tpu-dist mesh`.

use pyo3::exceptions::{PyKeyError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use tpu_dist_topology::{AxisCost, DeviceRecord, Job, Mesh, MeshRequest, Topology};

pub(crate) fn invalid(error: impl std::error::Error) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// The topology that a slice name and a count stand for.
pub(crate) fn topology(slice: &str, slices: &Bound<PyAny>) -> PyResult<Topology> {
    let slices = slices
        .extract()
        .map_err(|_| PyValueError::new_err(format!("{slices} is not a possible number of slices")))?;
    Topology::new(slice.parse().map_err(invalid)?, slices).map_err(invalid)
}

/// The sizes of a mesh's axes.
pub(crate) fn sizes(what: &str, sizes: &Bound<PyAny>) -> PyResult<Vec<u32>> {
    let all = sizes.try_iter().and_then(|items| items.map(|item| item?.extract()).collect());
    all.map_err(|_| {
        let limit = u32::MAX;
        PyValueError::new_err(format!("{what} must list whole numbers from 1 to {limit}, not {sizes}"))
    })
}

fn request(
    shape: &Bound<PyAny>,
    dcn_shape: Option<&Bound<PyAny>>,
    traffic: Option<Vec<f64>>,
) -> PyResult<MeshRequest> {
    let dcn_shape = dcn_shape.map(|dcn| sizes("dcn_mesh_shape", dcn)).transpose()?;
    Ok(MeshRequest { shape: sizes("a mesh shape", shape)?, dcn_shape, traffic })
}

/// What `tpu_dist._core.own_device` gives.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct OwnDevice {
    id: u32,
    kind: String,
    coords: Vec<u32>,
    core: Option<u32>,
    slice: Option<u32>,
}

impl OwnDevice {
    fn record(self, rank: u32) -> DeviceRecord {
        DeviceRecord {
            rank,
            id: self.id,
            kind: self.kind,
            slice: self.slice.unwrap_or(0),
            coords: [0, 1, 2].map(|dim| self.coords.get(dim).copied().unwrap_or(0)),
            core: self.core.unwrap_or(0),
        }
    }
}

/// This process's device, as that of `rank`. One that lacks an attribute is unknown, and its job still starts.
pub(crate) fn own_device(py: Python, rank: u32) -> PyResult<Option<DeviceRecord>> {
    let described = py.import("tpu_dist._core")?.call_method0("own_device");
    match described.and_then(|device| device.extract::<OwnDevice>()) {
        Err(error) if error.is_instance_of::<PyKeyError>(py) || error.is_instance_of::<PyTypeError>(py) => {
            Ok(None)
        }
        device => Ok(Some(device?.record(rank))),
    }
}

#[derive(IntoPyObject)]
struct PlacedDevice {
    rank: u32,
    id: u32,
    slice: u32,
    coords: [u32; 3],
    core: u32,
}

#[derive(IntoPyObject)]
struct Axis {
    size: u32,
    link: &'static str,
    slices: u32,
    hops: u32,
    link_load: u32,
    modelled_seconds: f64,
}

/// A mesh laid out on a topology.
#[pyclass(frozen, module = "tpu_dist._native")]
struct MeshPlan(Mesh);

impl MeshPlan {
    fn describe(&self, costs: &[AxisCost], bytes: u64) -> Vec<Axis> {
        let describe = |cost: &AxisCost| Axis {
            size: cost.size,
            link: cost.link_kind(),
            slices: cost.slices,
            hops: cost.hops,
            link_load: cost.link_load,
            modelled_seconds: cost.all_reduce_seconds(self.0.topology().slice().generation(), bytes as f64),
        };
        costs.iter().map(describe).collect()
    }
}

#[pymethods]
impl MeshPlan {
    #[getter]
    fn slice(&self) -> String {
        self.0.topology().slice().to_string()
    }

    #[getter]
    fn ranks(&self) -> Vec<u32> {
        self.0.ranks().to_vec()
    }

    #[getter]
    fn warnings(&self) -> Vec<String> {
        self.0.warnings().to_vec()
    }

    fn devices(&self) -> Vec<PlacedDevice> {
        let places = self.0.ranks().iter().zip(self.0.devices());
        places
            .map(|(&rank, d)| PlacedDevice { rank, id: d.id, slice: d.slice, coords: d.coords, core: d.core })
            .collect()
    }

    fn axes(&self, bytes: u64) -> Vec<Axis> {
        self.describe(self.0.axes(), bytes)
    }

    fn rank_order(&self, bytes: u64) -> Vec<Axis> {
        self.describe(self.0.rank_order(), bytes)
    }

    fn table(&self, names: Vec<String>, bytes: u64) -> String {
        self.0.table(&names, bytes)
    }

    fn svg(&self, names: Vec<String>) -> String {
        self.0.svg(&names)
    }
}

/// Places a mesh on a topology that is given by name.
#[pyfunction]
fn plan_mesh(
    slice: &str,
    slices: &Bound<PyAny>,
    shape: &Bound<PyAny>,
    dcn_shape: Option<&Bound<PyAny>>,
    traffic: Option<Vec<f64>>,
) -> PyResult<MeshPlan> {
    topology(slice, slices)?.place(&request(shape, dcn_shape, traffic)?).map(MeshPlan).map_err(invalid)
}

/// Places a mesh on a job's devices, which come in rank order.
#[pyfunction]
fn plan_job_mesh(
    devices: Vec<OwnDevice>,
    twisted: bool,
    shape: &Bound<PyAny>,
    dcn_shape: Option<&Bound<PyAny>>,
    traffic: Option<Vec<f64>>,
) -> PyResult<MeshPlan> {
    let record = |(rank, device): (u32, OwnDevice)| device.record(rank);
    let job = Job::new(&(0..).zip(devices).map(record).collect::<Vec<_>>(), twisted).map_err(invalid)?;
    job.place(&request(shape, dcn_shape, traffic)?).map(MeshPlan).map_err(invalid)
}

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<MeshPlan>()?;
    module.add_function(wrap_pyfunction!(plan_mesh, module)?)?;
    module.add_function(wrap_pyfunction!(plan_job_mesh, module)?)
}
