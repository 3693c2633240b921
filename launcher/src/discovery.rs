//! What this host can find out by itself: its TPU chips, and its place on the platform that runs it.

mod chips;
mod cloud;
mod metadata;
mod slurm;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, anyhow};

pub use chips::{Chip, holders};
pub use cloud::SliceFacts;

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

    /// The items of a comma-separated variable.
    pub fn list(&self, name: &str) -> Vec<String> {
        let items = self.get(name).unwrap_or_default().split(',').map(str::trim);
        items.filter(|item| !item.is_empty()).map(str::to_owned).collect()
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

#[derive(Debug, Default)]
pub struct Discovered {
    pub chips: Vec<Chip>,
    pub slice: SliceFacts,
    pub cluster: Option<Cluster>,
}

/// Looks around. With `tpus` off it sees no chips, and so never asks for metadata.
pub fn discover(env: &Env, tpus: bool, notes: &mut Vec<String>) -> Result<Discovered> {
    let chips = if tpus { chips::find(&env.sysroot()) } else { Vec::new() };
    let mut facts = env.clone();
    let mut platform =
        if env.get("KUBERNETES_SERVICE_HOST").is_some() { "GKE" } else { "TPU_WORKER_HOSTNAMES" };
    if !chips.is_empty() && env.get("TPU_WORKER_HOSTNAMES").is_none() {
        match metadata::ask(env) {
            Ok(attributes) => {
                platform = "TPU VM metadata";
                facts.0.extend(attributes.0.into_iter().filter(|(name, _)| env.get(name).is_none()));
            }
            Err(error) => {
                notes.push(format!("no TPU VM metadata, so other hosts of this slice are unknown: {error:#}"))
            }
        }
    }
    let (slice, cloud) = cloud::read(&facts, platform)?;
    Ok(Discovered { chips, slice, cluster: slurm::read(env)?.or(cloud) })
}
