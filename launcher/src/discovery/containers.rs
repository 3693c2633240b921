//! Pods whose containers each hold some of the host's chips, and each run a tpurun.
//!
//! `TPU_WORKER_ID` then counts containers, while `TPU_WORKER_HOSTNAMES` still lists hosts.

use anyhow::Result;
use tpu_dist_settings::{Env, vars};

use super::chips::Chip;
use super::slice_facts::SliceFacts;
use crate::endpoint::Endpoint;

/// Gives `facts`, which count hosts, a worker for each container. `addresses` is GKE's list of the slice's workers.
pub fn split(facts: &mut SliceFacts, addresses: &[Endpoint], chips: &[Chip], env: &Env) -> Result<()> {
    let Some(containers) = per_host(facts, addresses, chips, env) else { return Ok(()) };
    let pod = env.get(vars::JOB_COMPLETION_INDEX)?.or((facts.hosts.len() == 1).then_some(0));
    facts.hosts = facts.hosts.iter().flat_map(|host| std::iter::repeat_n(host.clone(), containers)).collect();
    let port = env.get(vars::TPU_PROCESS_PORT)?;
    let by_port = addresses.iter().take(containers).position(|address| Some(address.port) == port);
    facts.worker = match (facts.declared_worker, by_port) {
        (Some(worker), None) => Some(worker),
        // The number is the pod's, if there is one, so only its port tells a container from the others.
        (worker, Some(own)) if worker.is_none() || worker == pod => {
            pod.map(|pod| pod.saturating_mul(containers as u32).saturating_add(own as u32))
        }
        (worker, Some(own)) => worker.filter(|&worker| worker as usize % containers == own),
        (None, None) => None,
    };
    Ok(())
}

/// How many containers each host has, if more than one.
fn per_host(facts: &SliceFacts, addresses: &[Endpoint], chips: &[Chip], env: &Env) -> Option<usize> {
    let slice = facts.declared(chips).ok()??;
    let (hosts, on_host) = (facts.hosts.len(), slice.devices_per_host() as usize);
    if chips.is_empty() || !slice.generation().splits_hosts() || hosts != slice.hosts() as usize {
        return None;
    }
    let per_chip = slice.generation().devices_per_chip() as usize;
    let visible =
        [env.list(vars::TPU_VISIBLE_DEVICES).len(), env.list(vars::TPU_VISIBLE_CHIPS).len() * per_chip];
    let usable = visible.into_iter().find(|&devices| devices > 0).unwrap_or(chips.len());
    let containers = if addresses.is_empty() {
        // On a slice of one host, a user may choose some chips for a job of their own.
        on_host / if hosts == 1 { chips.len() } else { usable }
    } else {
        Some(addresses.len() / hosts).filter(|_| addresses.len().is_multiple_of(hosts))?
    };
    let share = on_host.checked_div(containers)?;
    // A privileged container sees every chip of its host.
    let fits = on_host.is_multiple_of(containers * per_chip) && [share, on_host].contains(&usable);
    (containers > 1 && fits).then_some(containers)
}
