//! The variables of a rank that tpurun did not start.

use std::collections::BTreeMap;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tpu_dist_launcher::slice_of_this_host;
use tpu_dist_settings::{Changes, Env, OneOf, Place, PlaceError, Tpus, VirtualSlice, rank_variables, vars};
use tpu_dist_topology::{Slice, Topology};

use crate::mesh::invalid;

const TORCHRUNS_PORT: u16 = 29500;

type Variables = BTreeMap<&'static str, Option<String>>;

fn virtual_topology(name: &str, slices: u32, size: u32) -> PyResult<Topology> {
    let topology = Topology::new(name.parse().map_err(invalid)?, slices).map_err(invalid)?;
    let (slice, devices) = (topology.slice(), topology.device_count());
    if devices == size {
        return Ok(topology);
    }
    let or_slices = match size.is_multiple_of(slice.device_count()) {
        true => format!(", or set TPU_DIST_VIRTUAL_SLICES={}", size / slice.device_count()),
        false => String::new(),
    };
    let named = if slices == 1 { slice.to_string() } else { format!("{slices} x {slice}") };
    Err(PyValueError::new_err(format!(
        "the virtual slice {named} needs one process for each of its {devices} devices, but the job has {size}. \
         Start {devices}, or name another slice in TPU_DIST_VIRTUAL{or_slices}"
    )))
}

/// A job of one process needs no variables. On TPUs, there are none unless the job has one rank for each device of
/// this host and no other: only tpurun finds more hosts.
#[pyfunction]
fn variables_without_tpurun(rank: u32, size: u32, is_on_loopback: bool) -> PyResult<Variables> {
    let env = Env::of_process();
    let is_on_one_host = is_on_loopback || env.get(vars::LOCAL_WORLD_SIZE) == Ok(Some(size));
    let slice = match env.text(vars::TPU_DIST_VIRTUAL) {
        _ if size == 1 => None,
        Some(name) => {
            let slices = env.value(vars::TPU_DIST_VIRTUAL_SLICES).map_err(invalid)?;
            Some(virtual_topology(name, slices, size)?.slice())
        }
        None => slice_of_this_host().filter(|slice| is_on_one_host && slice.device_count() == size),
    };
    let Some(slice) = slice else { return Ok(Variables::new()) };
    Ok(on_this_host(OneOf { index: rank, count: size }, slice, &env).map_err(invalid)?.0)
}

/// What another launcher has said of the rank's place is kept.
fn on_this_host(rank: OneOf, slice: Slice, env: &Env) -> Result<Changes, PlaceError> {
    // A job of one process may have spawned the ranks, and its place is not theirs.
    let nothing = Env::default();
    let given = if env.get(vars::WORLD_SIZE) == Ok(Some(1)) { &nothing } else { env };
    let tpus = Tpus {
        slice,
        is_virtual: env.is_set(vars::TPU_DIST_VIRTUAL),
        plugins: None,
        slice_hosts: &vec!["localhost".to_owned(); slice.device_count() as usize],
        first_host: "localhost",
        device: None,
        port_offset: 0,
    };
    let place = Place {
        rank,
        local: OneOf {
            index: given.get(vars::LOCAL_RANK)?.unwrap_or(rank.index),
            count: given.get(vars::LOCAL_WORLD_SIZE)?.unwrap_or(rank.count),
        },
        node: OneOf {
            index: given.get(vars::GROUP_RANK).ok().flatten().unwrap_or(0),
            count: given.get(vars::GROUP_WORLD_SIZE).ok().flatten().unwrap_or(1),
        },
        // The core insists on an address, which it does not use.
        store_host: env.text(vars::MASTER_ADDR).unwrap_or("localhost"),
        store_port: env.get(vars::MASTER_PORT).ok().flatten().unwrap_or(TORCHRUNS_PORT),
        address: None,
        attempt: None,
        tpus: Some(tpus),
    };
    let mut changes = rank_variables(&place, env)?;
    // This runs at `import torch`, which needs none of these. A bad one is left for whoever does.
    let bad = [
        env.get(vars::MASTER_PORT).err().map(|_| vars::MASTER_PORT.name),
        env.get(vars::GROUP_RANK).err().map(|_| vars::GROUP_RANK.name),
        env.get(vars::GROUP_WORLD_SIZE).err().map(|_| vars::GROUP_WORLD_SIZE.name),
    ];
    changes.0.retain(|name, _| !bad.contains(&Some(name)));
    Ok(changes)
}

/// What makes the core load the virtual slice in place of libtpu.
#[pyfunction]
fn virtual_slice_variables(plugin: String, engine: String) -> Variables {
    let mut changes = Changes::default();
    VirtualSlice { plugin, engine }.select(&mut changes);
    changes.0
}

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(virtual_slice_variables, module)?)?;
    module.add_function(wrap_pyfunction!(variables_without_tpurun, module)?)
}
