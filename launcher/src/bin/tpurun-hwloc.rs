//! Prints the physical cores that this process may use, as JSON, for `tpurun --numa-binding`.
//!
//! It is a program of its own because it links libhwloc, and tpurun must also start where that is missing.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use hwloc2::{ObjectType, Topology, TopologyObject};
use nix::sched::sched_getaffinity;
use nix::unistd::Pid;
use tpu_dist_launcher::Core;
use tpu_dist_settings::{Env, vars};

fn main() -> Result<()> {
    let machine = Topology::new().context("hwloc cannot read this machine")?;
    // A made-up topology has CPUs that this process could never be allowed.
    let env = Env::of_process();
    let made_up = env.is_set(vars::HWLOC_SYNTHETIC) || env.is_set(vars::HWLOC_XMLFILE);
    let allowed = sched_getaffinity(Pid::this()).ok().filter(|_| !made_up);
    let mut cores = BTreeMap::new();
    for thread in machine.objects_with_type(&ObjectType::PU).unwrap_or_default() {
        if allowed.is_some_and(|allowed| allowed.is_set(thread.os_index() as usize) == Ok(false)) {
            continue;
        }
        let above = |kind: ObjectType| {
            let mut ancestors = std::iter::successors(thread.parent(), |object| object.parent());
            ancestors.find(|object| object.object_type() == kind).map(TopologyObject::logical_index)
        };
        let core =
            cores.entry(above(ObjectType::Core).unwrap_or(thread.logical_index())).or_insert_with(|| Core {
                cpus: Vec::new(),
                nodes: thread.nodeset().into_iter().flatten().collect(),
                socket: above(ObjectType::Package),
                l3: above(ObjectType::L3Cache),
            });
        core.cpus.push(thread.os_index());
    }
    Ok(serde_json::to_writer(std::io::stdout(), &cores.into_values().collect::<Vec<_>>())?)
}
