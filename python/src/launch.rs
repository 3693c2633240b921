//! Ranks and their variables for a launcher other than tpurun: `tpu_dist.ray`.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tpu_dist_settings::{Attempt, Env, OneOf, Place, Tpus, VirtualSlice, vars};
use tpu_dist_topology::Slice;

use crate::mesh::invalid;

/// Where a process runs. The fields are in the order that decides ranks.
#[derive(FromPyObject, PartialEq, Eq, PartialOrd, Ord)]
#[pyo3(from_item_all)]
struct Location {
    /// The name of the host's slice, if it is a TPU host.
    slice: Option<String>,
    /// The host's number in its slice.
    worker: Option<u32>,
    /// Tells hosts apart, even those that share an address.
    node: String,
    /// The device that the scheduler gave the process.
    device: Option<u32>,
    address: String,
    /// Those of the process's variables that [`inherited_names`] lists.
    variables: BTreeMap<String, OsString>,
}

type Variables = BTreeMap<&'static str, Option<String>>;

#[derive(IntoPyObject)]
struct SliceFacts {
    generation: String,
    dims: Vec<u32>,
    devices: u32,
    devices_per_chip: u32,
    hosts: u32,
}

#[pyfunction]
fn describe_slice(name: &str) -> PyResult<SliceFacts> {
    let slice: Slice = name.parse().map_err(invalid)?;
    let generation = slice.generation();
    Ok(SliceFacts {
        generation: generation.to_string(),
        dims: slice.dims()[..generation.axes()].to_vec(),
        devices: slice.device_count(),
        devices_per_chip: generation.devices_per_chip(),
        hosts: slice.hosts(),
    })
}

/// For each rank, the position in `locations` of the process that takes it.
#[pyfunction]
fn rank_order(locations: Vec<Location>) -> Vec<usize> {
    let mut order: Vec<_> = (0..locations.len()).collect();
    order.sort_by_key(|&index| &locations[index]);
    order
}

/// Whether `locations`, in rank order, are whole slices with a device for each rank.
fn check(slice: Slice, locations: &[Location], is_virtual: bool) -> Result<(), String> {
    let size = slice.device_count() as usize;
    if locations.is_empty() || !locations.len().is_multiple_of(size) {
        return Err(format!(
            "{slice} needs one actor for each of its {size} devices, not {}",
            locations.len()
        ));
    }
    let mut taken = HashSet::new();
    for (rank, location) in locations.iter().enumerate() {
        let first = &locations[rank - rank % size];
        if location.slice != first.slice && (location.device.is_some() || !is_virtual) {
            let [one, other] =
                [first, location].map(|location| location.slice.as_deref().unwrap_or("no slice"));
            return Err(format!("the actors do not fill whole {slice} slices: {one} is mixed with {other}"));
        }
        match location.device {
            Some(device) if !taken.insert((&location.node, device)) => {
                return Err(format!("two actors on {} hold TPU device {device}", location.address));
            }
            None if !is_virtual => {
                return Err(format!(
                    "an actor on {} holds no TPU: give each resources={{\"TPU\": 1}}, or pass virtual=True",
                    location.address
                ));
            }
            _ => {}
        }
    }
    if is_virtual { Ok(()) } else { check_whole_chips(slice, locations) }
}

/// Where a chip has two devices, a slice needs both.
fn check_whole_chips(slice: Slice, locations: &[Location]) -> Result<(), String> {
    let per_chip = slice.generation().devices_per_chip();
    for ranks in locations.chunks(slice.device_count() as usize) {
        let mut held = BTreeMap::<_, Vec<_>>::new();
        for location in ranks {
            let device = location.device.unwrap_or(0);
            held.entry((&location.node, &location.address, device / per_chip)).or_default().push(device);
        }
        if let Some(((_, address, chip), devices)) =
            held.iter().find(|(_, held)| held.len() != per_chip as usize)
        {
            return Err(format!(
                "the actors of a {slice} slice hold device {} on {address} without the rest of chip {chip}. \
                 Start Ray there with RAY_TPU_RESOURCE_PER_CHIP={per_chip}, and reserve whole chips",
                devices[0]
            ));
        }
    }
    Ok(())
}

/// The variables of an actor that bear on what it is given.
#[pyfunction]
fn inherited_names() -> [&'static str; 2] {
    [vars::TPU_DIST_ADDR.name, vars::TORCH_TPU_BASE_PORT.name]
}

/// Raises unless `locations`, in rank order, make a job.
#[pyfunction]
fn check_locations(name: &str, locations: Vec<Location>, is_virtual: bool) -> PyResult<()> {
    check(name.parse().map_err(invalid)?, &locations, is_virtual).map_err(PyValueError::new_err)
}

/// The ranks must agree on the base port, so that of rank 0 holds for all, or else the driver's.
fn inherited(own: &Location, first: &Location, driver: &Env) -> Env {
    let port = vars::TORCH_TPU_BASE_PORT;
    let firsts = Env::from_iter(first.variables.clone());
    let mut env = Env::from_iter(own.variables.clone());
    env.set(port.name, if firsts.is_set(port) { &firsts } else { driver }.given(port.name));
    env
}

/// The variables of every rank, given the locations in rank order. `plugins` makes the slice virtual.
#[pyfunction]
fn rank_variables(
    name: &str,
    locations: Vec<Location>,
    plugins: Option<[String; 2]>,
    store_port: u16,
    secret: &str,
    profile_session: u64,
) -> PyResult<Vec<Variables>> {
    let slice: Slice = name.parse().map_err(invalid)?;
    check(slice, &locations, plugins.is_some()).map_err(PyValueError::new_err)?;
    let size = slice.device_count() as usize;
    let plugins = plugins.map(|[plugin, engine]| VirtualSlice { plugin, engine });
    let nodes: Vec<_> = locations.chunk_by(|one, other| one.node == other.node).collect();
    let addresses: Vec<_> = locations.iter().map(|location| location.address.clone()).collect();
    let one_of = |index: usize, count: usize| OneOf { index: index as u32, count: count as u32 };
    let driver = Env::of_process();

    let mut ranks = Vec::new();
    for (node_rank, node) in nodes.iter().enumerate() {
        for (local_rank, location) in node.iter().enumerate() {
            let rank = ranks.len();
            let first = rank - rank % size;
            let tpus = Tpus {
                slice,
                is_virtual: plugins.is_some(),
                plugins: plugins.as_ref(),
                slice_hosts: &addresses[first..first + size],
                first_host: &addresses[0],
                device: location.device,
                port_offset: locations[first].device.unwrap_or(0) as u16,
            };
            let place = Place {
                rank: one_of(rank, locations.len()),
                local: one_of(local_rank, node.len()),
                node: one_of(node_rank, nodes.len()),
                store_host: &addresses[0],
                store_port,
                address: (nodes.len() > 1).then_some(&location.address),
                attempt: Some(Attempt { secret, profile_session }),
                tpus: Some(tpus),
            };
            let mut env = inherited(location, &locations[0], &driver);
            // One value serves all slices here, so those that share a host must be kept apart above it too.
            if let Some(base) = env.get(vars::TORCH_TPU_BASE_PORT).map_err(invalid)? {
                env.set(vars::TORCH_TPU_BASE_PORT.name, base.saturating_add(tpus.port_offset).to_string());
            }
            let mut changes = tpu_dist_settings::rank_variables(&place, &env).map_err(invalid)?;
            // Ray describes an actor's one chip as a slice of its own.
            changes.unset(vars::TPU_CHIPS_PER_HOST_BOUNDS);
            changes.unset(vars::TPU_HOST_BOUNDS);
            ranks.push(changes.0);
        }
    }
    Ok(ranks)
}

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(describe_slice, module)?)?;
    module.add_function(wrap_pyfunction!(rank_order, module)?)?;
    module.add_function(wrap_pyfunction!(inherited_names, module)?)?;
    module.add_function(wrap_pyfunction!(check_locations, module)?)?;
    module.add_function(wrap_pyfunction!(rank_variables, module)?)
}
