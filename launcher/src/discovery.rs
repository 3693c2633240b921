//! What this host can find out by itself: its TPU chips, and its place on the platform that runs it.

mod chips;
mod cloud;
mod metadata;
mod slurm;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, anyhow};

pub use chips::{Chip, find as find_chips, holders};
pub use cloud::SliceFacts;

use crate::endpoint::Endpoint;
use crate::text::{count, read_bounded};

const HOSTS: &str = "TPU_WORKER_HOSTNAMES";
const MAX_ATTRIBUTE_BYTES: usize = 4096;

/// Environment variables. An empty one counts as unset.
#[derive(Debug, Clone, Default)]
pub struct Env(BTreeMap<String, String>);

impl Env {
    pub fn of_process() -> Self {
        std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
            .collect()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.trim().is_empty())
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse =
            |value: &str| value.trim().parse().map_err(|_| anyhow!("{name}={value:?} is not a valid number"));
        self.get(name).map(parse).transpose()
    }

    /// Whether a switch is set to anything but a spelling of "no".
    pub fn is_on(&self, name: &str) -> bool {
        let is_no = |value: &str| ["0", "false", "no", "off"].iter().any(|no| value.eq_ignore_ascii_case(no));
        self.get(name).is_some_and(|value| !is_no(value.trim()))
    }

    /// The items of a comma-separated variable.
    pub fn list(&self, name: &str) -> Vec<String> {
        let items = self.get(name).unwrap_or_default().split(',').map(str::trim);
        items.filter(|item| !item.is_empty()).map(str::to_owned).collect()
    }

    /// Whether this host has TPUs that torch-tpu can use.
    pub fn has_tpus(&self) -> bool {
        !find_chips(&self.sysroot()).0.is_empty()
    }

    /// The folder that holds `sys`, `dev` and `proc`.
    pub fn sysroot(&self) -> PathBuf {
        self.get("TPU_DIST_SYSROOT").unwrap_or("/").into()
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Env {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

/// The hosts that a platform started together.
#[derive(Debug, Clone, PartialEq)]
pub struct Cluster {
    pub platform: &'static str,
    pub hosts: u32,
    pub node_rank: u32,
    /// The host of node rank 0, if the platform names it.
    pub first_host: Option<String>,
    /// A port and a name that no other job on these hosts uses.
    pub port: Option<u16>,
    pub run_id: Option<String>,
    /// Host names by node rank, as far as they are known.
    pub names: Vec<String>,
    /// Why these hosts cannot form one job, which matters only if the flags leave the layout to us.
    pub unusable: Option<String>,
}

impl Cluster {
    /// Whether the platform itself puts the first host on loopback, so that all are one machine.
    pub fn is_on_loopback(&self) -> bool {
        let first = self.first_host.as_deref().and_then(|host| Endpoint::parse(host, 0).ok());
        first.is_some_and(|first| first.is_loopback())
    }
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
        (found.chips, without_vfio) = chips::find(&env.sysroot());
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
        facts.0.retain(|name, _| !name.starts_with("TPU_PROCESS_ADDRESSES"));
    } else if !cloud::describes_slice(env)? {
        match metadata::ask(env) {
            Ok(attributes) => {
                platform = "TPU VM metadata";
                let lists_more = attributes.list(HOSTS).len() > 1 && env.list(HOSTS).len() == 1;
                let is_needed = |name: &str| env.get(name).is_none() || name == HOSTS && lists_more;
                facts.0.extend(attributes.0.into_iter().filter(|(name, _)| is_needed(name)));
            }
            Err(error) => found.metadata_error = Some(format!("{error:#}")),
        }
    }
    let cloud;
    (found.slice, cloud) = cloud::read(&facts, platform)?;
    if scope.other_hosts {
        found.cluster = slurm::read(env)?.or(cloud);
    }
    Ok(found)
}

/// The hosts that the variables alone describe, if they can be read.
pub fn platform_cluster(env: &Env) -> Option<Cluster> {
    slurm::read(env).ok()?.or_else(|| cloud::read(env, cloud::platform(env)).ok()?.1)
}

fn sysfs_attribute(folder: &Path, name: &str) -> Option<String> {
    let bytes = read_bounded(&folder.join(name), MAX_ATTRIBUTE_BYTES).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim().to_owned())
}
