//! `--numa-binding`: the CPUs near each worker's device. Linux then places a worker's memory beside them.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tpu_dist_settings::Env;

use super::program::find_sibling;
use crate::flags::BindingMode;
use crate::helper;

const HELPER: &str = "tpurun-hwloc";
const HELPER_TIMEOUT: Duration = Duration::from_secs(30);

/// One physical core that this process may use.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Core {
    /// Its hardware threads.
    pub cpus: Vec<u32>,
    /// Its NUMA nodes: more than one where nodes of memory alone, such as HBM, are as near.
    pub nodes: Vec<u32>,
    /// Its socket.
    pub socket: Option<u32>,
    /// Its L3 cache.
    pub l3: Option<u32>,
}

/// The CPUs of each worker, given the NUMA node of its device. Empty, with a note, if there is no binding.
pub fn choose(
    mode: BindingMode,
    device_nodes: &[Option<u32>],
    env: &Env,
    notes: &mut Vec<String>,
) -> Vec<Vec<u32>> {
    match read_cores(env) {
        Ok(cores) => assign(mode, &cores, device_nodes),
        Err(reason) => {
            notes.push(format!("--numa-binding is unavailable, so workers are not bound: {reason:#}"));
            Vec::new()
        }
    }
}

fn read_cores(env: &Env) -> Result<Vec<Core>> {
    let program = find_sibling(HELPER, HELPER, env).with_context(|| {
        format!("this tpurun was built without libhwloc, and has no {HELPER}: install libhwloc-dev and build again")
    })?;
    let answer = helper::output(&mut Command::new(program), HELPER_TIMEOUT).with_context(|| {
        format!("run {HELPER} to see why; it needs libhwloc 2 (libhwloc15 on Debian and Ubuntu)")
    })?;
    let mut cores: Vec<Core> = serde_json::from_str(&answer)
        .with_context(|| format!("{HELPER} is of another version than tpurun"))?;
    cores.retain(|core| !core.nodes.is_empty());
    ensure!(!cores.is_empty(), "hwloc sees no CPUs");
    Ok(cores)
}

fn assign(mode: BindingMode, cores: &[Core], device_nodes: &[Option<u32>]) -> Vec<Vec<u32>> {
    let mut usable: Vec<_> = cores.iter().map(|core| core.nodes[0]).collect();
    usable.sort_unstable();
    usable.dedup();
    // Workers with no device, or none near a usable CPU, are spread over the nodes in rank order.
    let node_of = |(rank, node): (usize, &Option<u32>)| {
        let near = node.filter(|node| cores.iter().any(|core| core.nodes.contains(node)));
        near.unwrap_or(usable[rank * usable.len() / device_nodes.len()])
    };
    let nodes: Vec<_> = device_nodes.iter().enumerate().map(node_of).collect();

    let cpus_of = |(rank, node): (usize, &u32)| {
        let near: Vec<_> = cores.iter().filter(|core| core.nodes.contains(node)).collect();
        let sharing = |nodes: &[u32]| nodes.iter().filter(|other| *other == node).count();
        let (place, workers) = (sharing(&nodes[..rank]), sharing(&nodes));
        let chosen = match mode {
            BindingMode::Node => near,
            BindingMode::Socket => {
                cores.iter().filter(|core| near.iter().any(|n| n.socket == core.socket)).collect()
            }
            BindingMode::Exclusive => {
                // With more workers than cores, neighbours share one.
                let first = place * near.len() / workers;
                near[first..((place + 1) * near.len() / workers).max(first + 1)].to_vec()
            }
            BindingMode::CoreComplex => {
                let mut complexes = BTreeMap::<_, Vec<_>>::new();
                near.into_iter().for_each(|core| complexes.entry(core.l3).or_default().push(core));
                let pick = place % complexes.len();
                complexes.into_values().nth(pick).unwrap_or_default()
            }
        };
        let mut cpus: Vec<_> = chosen.iter().flat_map(|core| core.cpus.iter().copied()).collect();
        cpus.sort_unstable();
        cpus
    };
    nodes.iter().enumerate().map(cpus_of).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mode_picks_cpus_near_the_device() {
        // Two sockets of two nodes; a node has two cores with an L3 each.
        let core =
            |n: u32| Core { cpus: vec![n, n + 8], nodes: vec![n / 2], socket: Some(n / 4), l3: Some(n) };
        let cores: Vec<_> = (0..8).map(core).collect();
        let cpus = |mode, nodes: &[Option<u32>]| assign(mode, &cores, nodes);
        assert_eq!(cpus(BindingMode::Node, &[Some(3), Some(0)]), [[6, 7, 14, 15], [0, 1, 8, 9]]);
        assert_eq!(cpus(BindingMode::Socket, &[Some(3)]), [[4, 5, 6, 7, 12, 13, 14, 15]]);
        assert_eq!(cpus(BindingMode::Exclusive, &[Some(1); 2]), [[2, 10], [3, 11]]);
        assert_eq!(cpus(BindingMode::Exclusive, &[Some(1); 3]), [[2, 10], [2, 10], [3, 11]]);
        assert_eq!(cpus(BindingMode::CoreComplex, &[Some(1); 3]), [[2, 10], [3, 11], [2, 10]]);
        assert_eq!(cpus(BindingMode::Node, &[None, Some(99)]), [[0, 1, 8, 9], [4, 5, 12, 13]]);
    }
}
