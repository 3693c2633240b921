//! When a job stays on this host: always if its command line says so, and never by accident.

use anyhow::{Result, bail};
use tpu_dist_settings::{Env, vars};
use tpu_dist_topology::Slice;

use super::size::Size;
use crate::discovery::{Discovered, SliceFacts, platform_cluster};
use crate::endpoint::Endpoint;
use crate::flags::Flags;
use crate::text::count;

const HOW_TO_ASK: &str = "or add --standalone to run on this host alone";

/// What the flags say of a job of one host, whatever the platform started around it.
#[derive(Clone, Copy, PartialEq)]
pub enum OneHost {
    /// They ask for it in so many words.
    Asked,
    /// They name a meeting place on loopback, which may be only a script's default.
    Implied,
    No,
}

pub fn read(flags: &Flags, env: &Env, notes: &mut Vec<String>) -> OneHost {
    if flags.standalone {
        return OneHost::Asked;
    }
    if let Some(text) = &flags.nnodes {
        return if Size::parse(text).is_ok_and(|size| size.max == 1) { OneHost::Asked } else { OneHost::No };
    }
    let Some((flag, place)) = meeting_place(flags) else { return OneHost::No };
    let cluster = platform_cluster(env);
    let on_one_machine = cluster.as_ref().is_some_and(|cluster| cluster.is_on_loopback());
    let node_rank = flags.node_rank.or(env.get(vars::NODE_RANK).ok().flatten().filter(|_| place.port != 0));
    let is_private = place.port == 0 || place.is_loopback() && !on_one_machine;
    if !is_private || node_rank.is_some_and(|rank| rank > 0) {
        return OneHost::No;
    }
    if let Some(cluster) = cluster {
        notes.push(format!(
            "{} describes {} hosts, but no other can reach this {flag}, so the job has one host",
            cluster.platform, cluster.hosts
        ));
    }
    if place.port == 0 { OneHost::Asked } else { OneHost::Implied }
}

/// The flag that says where the other hosts would come, and that place.
fn meeting_place(flags: &Flags) -> Option<(&'static str, Endpoint)> {
    // Each host may run a member of etcd, and then says with --local-addr where the others reach it.
    let is_etcd = flags.rdzv_backend.as_deref().is_some_and(|name| name.starts_with("etcd"));
    let (flag, text) = match &flags.rdzv_endpoint {
        Some(_) if is_etcd && flags.local_addr.is_some() => return None,
        Some(endpoint) => ("--rdzv-endpoint", endpoint.as_str()),
        None if flags.master_port == Some(0) => ("--master-port", "localhost:0"),
        None => ("--master-addr", flags.master_addr.as_deref()?),
    };
    Some((flag, Endpoint::parse(text, 1).ok()?))
}

/// Refuses a job of one host, which nobody asked for, on a host that is or may be part of a larger slice.
/// Every host of the slice would otherwise train by itself as rank 0.
pub fn refuse_part_of_slice(found: &Discovered, env: &Env) -> Result<()> {
    if found.chips().is_empty() {
        return Ok(());
    }
    let (devices, listed) = (found.chips().len() as u32, found.slice.hosts.len());
    let no_list = match found.metadata.failure() {
        Some(error) => format!("the metadata server did not name the others ({error})"),
        None if listed == 0 => "nothing names the others".to_owned(),
        None => format!("the job would have no other, with {} listed", count(listed, "host")),
    };
    if let Some(slices) = env.get(vars::MEGASCALE_NUM_SLICES)?.filter(|&slices| slices > 1) {
        bail!(
            "this host is in one of {slices} slices (MEGASCALE_NUM_SLICES), and {no_list}: \
             set TPU_WORKER_HOSTNAMES and TPU_WORKER_ID, {HOW_TO_ASK}"
        );
    }
    if found.slice.containers() > 1 {
        bail!(
            "this is one of {} containers on its host, and the job would have no other: let them meet, {HOW_TO_ASK}",
            found.slice.containers()
        );
    }
    let is_only_host = |slice: Slice| slice.hosts() == 1 && listed == 1;
    let is_first = found.slice.declared_worker.unwrap_or(0) == 0;
    // The core's own helper sets TORCH_TPU_TOPOLOGY to one host's shape, which must not hide the platform's.
    let slice = SliceFacts { shape: env.text(vars::TPU_TOPOLOGY).map(str::to_owned), ..found.slice.clone() };
    match [found.slice.declared(found.chips())?, slice.declared(found.chips()).ok().flatten()]
        .into_iter()
        .flatten()
        .max_by_key(|slice| slice.device_count())
    {
        Some(slice) if is_only_host(slice) && !is_first && slice.generation().splits_hosts() => {
            bail!(
                "TPU_WORKER_ID is above 0 on the only host of a {slice} slice. If the host has several containers, \
                 TPU_PROCESS_ADDRESSES must list each; else unset it, {HOW_TO_ASK}"
            )
        }
        Some(slice) if slice.device_count() <= devices => Ok(()),
        // A container that was given some of the chips of a slice's only host.
        Some(slice) if is_only_host(slice) && is_first => Ok(()),
        Some(slice) => bail!(
            "this host has {devices} of the {} devices of a {slice} slice, and {no_list}: \
             set TPU_WORKER_HOSTNAMES and TPU_WORKER_ID, or give --nnodes and --master-addr, {HOW_TO_ASK}",
            slice.device_count()
        ),
        None => match (found.metadata.failure(), found.slice.declared_worker) {
            _ if listed > 1 => {
                bail!("this host is one of a slice, and {no_list}: name the first host, {HOW_TO_ASK}")
            }
            (Some(error), _) => bail!(
                "this host may be one of a larger slice, and the metadata server did not say ({error}): \
                 try again, or set TPU_WORKER_HOSTNAMES, TPU_WORKER_ID and TPU_TOPOLOGY, {HOW_TO_ASK}"
            ),
            (_, Some(worker)) if worker > 0 => bail!(
                "this host is worker {worker} of a slice (TPU_WORKER_ID), and {no_list}: \
                 set TPU_WORKER_HOSTNAMES and TPU_TOPOLOGY, {HOW_TO_ASK}"
            ),
            _ => Ok(()),
        },
    }
}
