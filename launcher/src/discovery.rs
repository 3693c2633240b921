//! What this host can find out by itself: its TPU chips, and its place on the platform that runs it.

mod chips;
mod cloud;
mod cluster;
mod containers;
mod metadata;
mod slice_facts;
mod slurm;
mod sysfs;

use anyhow::Result;
use tpu_dist_settings::{Env, vars};

pub use chips::{Chip, find as find_chips, holders};
pub use cluster::Cluster;
pub use slice_facts::SliceFacts;
pub use sysfs::sysroot;

use crate::text::count;

/// Whether this host has TPUs that torch-tpu can use.
pub fn has_tpus(env: &Env) -> bool {
    !find_chips(&sysroot(env)).0.is_empty()
}

#[derive(Debug, Default)]
pub struct Discovered {
    pub chips: Vec<Chip>,
    /// Why TPUs that this host has are not among `chips`.
    pub unusable_chips: Option<String>,
    pub slice: SliceFacts,
    pub cluster: Option<Cluster>,
    /// Why the metadata server, which was asked, did not describe the slice.
    pub metadata_error: Option<String>,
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
    if scope.tpus {
        let without_vfio;
        (found.chips, without_vfio) = chips::find(&sysroot(env));
        found.unusable_chips = (without_vfio > 0).then(|| {
            format!(
                "torch-tpu opens TPUs through /dev/vfio only, so it cannot use the {} under /dev/accel*",
                count(without_vfio, "chip")
            )
        });
    }
    let (mut facts, mut platform) = (env.clone(), cloud::platform(env));
    if !scope.slice || found.chips.is_empty() {
        // These are libtpu's, and say nothing to a job that does not span the slice.
        facts.unset(vars::TPU_PROCESS_ADDRESSES.name);
        facts.unset(vars::TPU_PROCESS_ADDRESSES_PATH.name);
    } else if !cloud::describes_slice(env)? {
        match metadata::ask(env) {
            Ok(attributes) => {
                platform = "TPU VM metadata";
                let hosts = vars::TPU_WORKER_HOSTNAMES;
                if attributes.list(hosts).len() > 1 && env.list(hosts).len() == 1 {
                    facts.unset(hosts.name);
                }
                for name in attributes.names() {
                    if facts.given(name).as_encoded_bytes().trim_ascii().is_empty() {
                        facts.set(name, attributes.given(name));
                    }
                }
            }
            Err(error) => found.metadata_error = Some(format!("{error:#}")),
        }
    }
    let cloud;
    (found.slice, cloud) =
        cloud::read(&facts, platform, if scope.slice { shared_chips(env, &found.chips) } else { &[] })?;
    if scope.other_hosts {
        found.cluster = slurm::read(env)?.or(cloud);
    }
    Ok(found)
}

/// The hosts that the variables alone describe, if they can be read.
pub fn platform_cluster(env: &Env) -> Option<Cluster> {
    let (chips, _) = find_chips(&sysroot(env));
    slurm::read(env)
        .ok()?
        .or_else(|| cloud::read(env, cloud::platform(env), shared_chips(env, &chips)).ok()?.1)
}

/// `chips`, if this may be one of several containers on their host. A TPU VM's metadata numbers only hosts.
fn shared_chips<'a>(env: &Env, chips: &'a [Chip]) -> &'a [Chip] {
    if env.is_set(vars::TPU_WORKER_ID) || env.is_set(vars::TPU_PROCESS_PORT) { chips } else { &[] }
}
