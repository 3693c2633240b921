//! The variables of a GKE pod. A TPU VM's metadata is put into the same form.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use tpu_dist_settings::{Env, vars};

use super::chips::Chip;
use super::cluster::Cluster;
use super::containers;
use super::slice_facts::SliceFacts;
use crate::endpoint::Endpoint;
use crate::text::read_bounded;

const MAX_ADDRESS_FILE_BYTES: usize = 1 << 20;

/// What to call the source of these variables.
pub fn platform(env: &Env) -> &'static str {
    match (env.is_set(vars::KUBERNETES_SERVICE_HOST), env.is_set(vars::TPU_WORKER_HOSTNAMES)) {
        (true, _) => "GKE",
        (false, true) => "TPU_WORKER_HOSTNAMES",
        (false, false) => "TPU_PROCESS_ADDRESSES",
    }
}

/// The host and libtpu's port of each of the slice's workers, where GKE lists those.
fn addresses(env: &Env) -> Result<Vec<Endpoint>> {
    let (source, list) = match env.path(vars::TPU_PROCESS_ADDRESSES_PATH) {
        Some(path) if env.list(vars::TPU_WORKER_HOSTNAMES).len() > 1 && !path.exists() => {
            return Ok(Vec::new());
        }
        Some(path) => {
            let bytes = read_bounded(path, MAX_ADDRESS_FILE_BYTES)
                .with_context(|| format!("cannot read TPU_PROCESS_ADDRESSES_PATH={}", path.display()))?;
            (vars::TPU_PROCESS_ADDRESSES_PATH, String::from_utf8_lossy(&bytes).into_owned())
        }
        None => (vars::TPU_PROCESS_ADDRESSES, env.get(vars::TPU_PROCESS_ADDRESSES)?.unwrap_or_default()),
    };
    let items = list.split([',', '\n']).filter(|address| !address.trim().is_empty());
    items.map(|address| Endpoint::parse(address, 0).context(source)).collect()
}

/// The slice's hosts in order. GKE lists them by name, or in `addresses`, or both.
fn hosts(env: &Env, addresses: &[Endpoint]) -> Vec<String> {
    let (named, mut seen) = (env.list(vars::TPU_WORKER_HOSTNAMES), HashSet::new());
    let addressed: Vec<_> =
        addresses.iter().map(|address| &address.host).filter(|&host| seen.insert(host)).cloned().collect();
    if addressed.len() > named.len() { addressed } else { named }
}

/// Whether the variables leave nothing to ask. A list of one host, such as `localhost`, may be only a default.
pub fn describes_slice(env: &Env) -> Result<bool> {
    Ok(match hosts(env, &addresses(env)?).len() {
        0 => false,
        1 => env.is_set(vars::TPU_TOPOLOGY) || env.is_set(vars::TPU_ACCELERATOR_TYPE),
        _ => env.is_set(vars::TPU_WORKER_ID) || env.is_set(vars::JOB_COMPLETION_INDEX),
    })
}

/// `chips` are this host's, if its containers may share them. To a job that does not span the slice, libtpu's list
/// of addresses only counts those containers.
pub fn read(
    env: &Env,
    platform: &'static str,
    chips: &[Chip],
    spans_slice: bool,
) -> Result<(SliceFacts, Option<Cluster>)> {
    let addresses = if spans_slice { addresses(env)? } else { addresses(env).unwrap_or_default() };
    let hosts = hosts(env, if spans_slice { &addresses } else { &[] });
    let slices = env.value(vars::MEGASCALE_NUM_SLICES)?;
    let jobset = hosts.first().filter(|_| slices > 1).and_then(|name| jobset_place(name));
    let declared_worker = env.get(vars::TPU_WORKER_ID)?;
    let worker = declared_worker.or(env.get(vars::JOB_COMPLETION_INDEX)?);
    let mut facts = SliceFacts {
        accelerator_type: env.text(vars::TPU_ACCELERATOR_TYPE).map(str::to_owned),
        shape: env.text(vars::TORCH_TPU_TOPOLOGY).or(env.text(vars::TPU_TOPOLOGY)).map(str::to_owned),
        worker: worker.or((hosts.len() == 1).then_some(0)),
        slice_id: env.get(vars::MEGASCALE_SLICE_ID)?.or(jobset.as_ref().map(|(index, _)| *index)),
        declared_worker,
        hosts,
    };
    containers::split(&mut facts, &addresses, chips, env)?;
    let per_slice = facts.hosts.len() as u32;
    let total = per_slice.saturating_mul(slices);
    if total <= 1 {
        return Ok((facts, None));
    }

    let coordinator = env.text(vars::MEGASCALE_COORDINATOR_ADDRESS).filter(|_| slices > 1);
    let first_host = match coordinator {
        Some(address) => Some(Endpoint::parse(address, 0).context("MEGASCALE_COORDINATOR_ADDRESS")?.host),
        None if slices == 1 || facts.slice_id == Some(0) => facts.hosts.first().cloned(),
        None => jobset.map(|(_, first)| first),
    };
    let node_rank = node_rank(&facts, slices);
    let cluster = Cluster {
        platform,
        hosts: total,
        node_rank: *node_rank.as_ref().unwrap_or(&0),
        first_host,
        port: None,
        run_id: None,
        names: if slices == 1 || facts.slice_id == Some(0) { facts.hosts.clone() } else { Vec::new() },
        unusable: node_rank.err().map(|error| error.to_string()),
    };
    Ok((facts, Some(cluster)))
}

fn node_rank(facts: &SliceFacts, slices: u32) -> Result<u32> {
    let hosts = facts.hosts.len() as u32;
    let worker = facts.worker.with_context(|| match facts.containers() {
        1 => format!("the slice has {hosts} hosts, but neither TPU_WORKER_ID nor JOB_COMPLETION_INDEX says which this is"),
        containers => format!(
            "each of this host's {containers} containers needs its own TPU_WORKER_ID, which agrees with any TPU_PROCESS_PORT"
        ),
    })?;
    ensure!(
        worker < hosts,
        "this is TPU worker {worker}, but TPU_WORKER_HOSTNAMES or TPU_PROCESS_ADDRESSES lists only {hosts} hosts. \
         If a host has several containers, TPU_PROCESS_ADDRESSES must list each"
    );
    if slices == 1 {
        return Ok(worker);
    }
    let slice = facts
        .slice_id
        .with_context(|| format!("MEGASCALE_NUM_SLICES is {slices}, but MEGASCALE_SLICE_ID is not set"))?;
    ensure!(slice < slices, "this is slice {slice}, but MEGASCALE_NUM_SLICES is {slices}");
    Ok(slice.saturating_mul(hosts).saturating_add(worker))
}

/// From the name of a job's first pod, `<set>-<job>-<job index>-0.<subdomain>`: the job's index, and the
/// name of the first job's first pod.
fn jobset_place(name: &str) -> Option<(u32, String)> {
    let (pod, subdomain) = name.split_once('.')?;
    let (job, index) = pod.strip_suffix("-0")?.rsplit_once('-')?;
    Some((index.parse().ok()?, format!("{job}-0-0.{subdomain}")))
}
