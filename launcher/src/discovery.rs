//! What this host can find out by itself: its TPU chips, and its place on the platform that runs it.

mod chips;
mod cloud;
mod cluster;
mod containers;
mod finding;
mod metadata;
mod slice_facts;
mod slurm;
mod sysfs;

use anyhow::Result;
use tpu_dist_settings::{Env, vars};

pub use chips::{Chip, find as find_chips, holders};
pub use cluster::Cluster;
pub use finding::Finding;
pub use slice_facts::SliceFacts;
pub use sysfs::sysroot;

/// Whether this host has TPUs that torch-tpu can use.
pub fn has_tpus(env: &Env) -> bool {
    find_chips(&sysroot(env)).found().is_some()
}

#[derive(Default)]
pub struct Discovered {
    pub tpus: Finding<Vec<Chip>>,
    /// The TPU VM's attributes, which `slice` and `cluster` take into account.
    pub metadata: Finding<Env>,
    pub slice: SliceFacts,
    pub cluster: Option<Cluster>,
}

impl Discovered {
    pub fn chips(&self) -> &[Chip] {
        self.tpus.found().map_or(&[], Vec::as_slice)
    }
}

/// What to look for.
#[derive(Debug, Clone, Copy)]
pub struct Scope {
    pub tpus: bool,
    /// The slice that the chips are part of.
    pub slice: bool,
    pub other_hosts: bool,
}

/// Looks around. Only a host with chips that looks for its slice asks for metadata.
pub fn discover(env: &Env, scope: Scope) -> Result<Discovered> {
    let mut found = Discovered::default();
    if !scope.tpus && !scope.other_hosts {
        return Ok(found);
    }
    let on_host = find_chips(&sysroot(env));
    let shared = shared_chips(env, &on_host);
    if scope.tpus {
        found.tpus = on_host;
    }
    let spans_slice = scope.slice && !found.chips().is_empty();
    if spans_slice && !cloud::describes_slice(env)? {
        env.get(vars::TPU_SKIP_MDS_QUERY)?;
        found.metadata = metadata::ask(env);
    }
    let (facts, platform) = match found.metadata.found() {
        Some(attributes) => (completed(env, attributes), "TPU VM metadata"),
        None => (env.clone(), cloud::platform(env)),
    };
    let (slice, cloud) = cloud::read(&facts, platform, &shared, spans_slice)?;
    let cluster = if scope.other_hosts { slurm::read(env)?.or(cloud) } else { None };
    Ok(Discovered { slice, cluster, ..found })
}

/// `env`, with the `attributes` that it lacks. A list of one host, such as `localhost`, may be only a default.
fn completed(env: &Env, attributes: &Env) -> Env {
    let (mut facts, hosts) = (env.clone(), vars::TPU_WORKER_HOSTNAMES);
    if attributes.list(hosts).len() > 1 && env.list(hosts).len() == 1 {
        facts.unset(hosts.name);
    }
    for name in attributes.names() {
        if facts.given(name).as_encoded_bytes().trim_ascii().is_empty() {
            facts.set(name, attributes.given(name));
        }
    }
    facts
}

/// The hosts that the variables alone describe, if they can be read.
pub fn platform_cluster(env: &Env) -> Option<Cluster> {
    let chips = shared_chips(env, &find_chips(&sysroot(env)));
    slurm::read(env).ok()?.or_else(|| cloud::read(env, cloud::platform(env), &chips, true).ok()?.1)
}

/// `chips`, if this may be one of several containers on their host. A TPU VM's metadata numbers only hosts.
fn shared_chips(env: &Env, chips: &Finding<Vec<Chip>>) -> Vec<Chip> {
    let is_container = env.is_set(vars::TPU_WORKER_ID)
        || env.is_set(vars::TPU_PROCESS_PORT)
        || env.is_set(vars::TPU_PROCESS_ADDRESSES)
        || env.is_set(vars::TPU_PROCESS_ADDRESSES_PATH);
    chips.found().filter(|_| is_container).cloned().unwrap_or_default()
}
