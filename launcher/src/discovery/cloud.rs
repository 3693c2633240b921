//! The variables of a GKE pod. A TPU VM's metadata is put into the same form.

use anyhow::{Context, Result, ensure};

use super::{Cluster, Env};
use crate::net::Endpoint;

/// What the platform says about this host's slice.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SliceFacts {
    /// A Cloud name such as `v5litepod-16`, or GKE's label for the generation.
    pub accelerator_type: Option<String>,
    /// A shape such as `4x4`.
    pub shape: Option<String>,
    /// The slice's hosts, by worker number.
    pub hosts: Vec<String>,
    pub worker: Option<u32>,
    pub slice_id: Option<u32>,
}

pub fn read(env: &Env, platform: &'static str) -> Result<(SliceFacts, Option<Cluster>)> {
    let hosts = env.list("TPU_WORKER_HOSTNAMES");
    let slices = env.number::<u32>("MEGASCALE_NUM_SLICES")?.unwrap_or(1);
    let jobset = hosts.first().filter(|_| slices > 1).and_then(|name| jobset_place(name));
    let worker = env.number("TPU_WORKER_ID")?.or(env.number("JOB_COMPLETION_INDEX")?);
    let facts = SliceFacts {
        accelerator_type: env.get("TPU_ACCELERATOR_TYPE").map(str::to_owned),
        shape: env.get("TORCH_TPU_TOPOLOGY").or(env.get("TPU_TOPOLOGY")).map(str::to_owned),
        worker: worker.or((hosts.len() == 1).then_some(0)),
        slice_id: env.number("MEGASCALE_SLICE_ID")?.or(jobset.as_ref().map(|(index, _)| *index)),
        hosts,
    };
    let per_slice = facts.hosts.len() as u32;
    let total = per_slice.saturating_mul(slices);
    if total <= 1 {
        return Ok((facts, None));
    }

    let coordinator = env.get("MEGASCALE_COORDINATOR_ADDRESS").filter(|_| slices > 1);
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
    let worker = facts.worker.with_context(|| {
        format!("TPU_WORKER_HOSTNAMES lists {hosts} hosts, but neither TPU_WORKER_ID nor JOB_COMPLETION_INDEX says which this is")
    })?;
    ensure!(worker < hosts, "this is TPU worker {worker}, but TPU_WORKER_HOSTNAMES lists only {hosts} hosts");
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
