//! How many hosts the job has. A flag always wins over what the platform says.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use tpu_dist_settings::{Env, vars};

use super::conf::BackendKind;
use crate::discovery::{Cluster, Discovered};
use crate::endpoint::Endpoint;
use crate::flags::Flags;
use crate::rendezvous::MAX_HOSTS;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub min: u32,
    pub max: u32,
}

impl Size {
    const ONE_HOST: Self = Self { min: 1, max: 1 };

    /// Reads `--nnodes`.
    pub fn parse(text: &str) -> Result<Self> {
        let (min, max) = text.split_once(':').unwrap_or((text, text));
        let size = min.trim().parse().ok().zip(max.trim().parse().ok()).map(|(min, max)| Self { min, max });
        let size = size.filter(|size| 1 <= size.min && size.min <= size.max && size.max <= MAX_HOSTS);
        size.with_context(|| {
            format!("--nnodes {text} is not N or MIN:MAX, with 1 <= MIN <= MAX <= {MAX_HOSTS}")
        })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.min == self.max { write!(f, "{}", self.max) } else { write!(f, "{}:{}", self.min, self.max) }
    }
}

pub fn choose(flags: &Flags, env: &Env, found: &Discovered, notes: &mut Vec<String>) -> Result<Size> {
    let Some(text) = &flags.nnodes else {
        let Some(cluster) = &found.cluster else { return Ok(Size::ONE_HOST) };
        if let Some(address) = unreachable_master_variable(flags, env, cluster) {
            let finding = format!(
                "{} describes {} hosts, but no other can reach MASTER_ADDR={address}",
                cluster.platform, cluster.hosts
            );
            // A Slurm step may run a job on each node. The hosts of a slice do that only if a flag says so.
            ensure!(
                found.slice.hosts.len() <= 1 && cluster.platform == "Slurm",
                "{finding}: unset it, or add --standalone to run on this host alone"
            );
            notes.push(format!("{finding}, so the job has one host"));
            return Ok(Size::ONE_HOST);
        }
        if let Some(reason) = &cluster.unusable {
            bail!("{reason}");
        }
        ensure!(
            cluster.hosts <= MAX_HOSTS,
            "{} describes {} hosts; the most is {MAX_HOSTS}",
            cluster.platform,
            cluster.hosts
        );
        return Ok(Size { min: cluster.hosts, max: cluster.hosts });
    };
    let size = Size::parse(text)?;
    if flags.standalone {
        ensure!(
            size.min == 1,
            "--standalone runs on one host, but --nnodes is {text}: leave one of them out"
        );
        return Ok(Size::ONE_HOST);
    }
    let by_platform = found.cluster.is_some() && flags.rdzv_backend.is_none();
    if size.min < size.max && BackendKind::of(flags)? == BackendKind::Static && !by_platform {
        notes.push(format!(
            "static rendezvous waits for all {} hosts; use --rdzv-backend c10d for --nnodes {text}",
            size.max
        ));
        return Ok(Size { min: size.max, max: size.max });
    }
    Ok(size)
}

/// `MASTER_ADDR`, if the hosts would meet there and it is loopback.
fn unreachable_master_variable<'a>(flags: &Flags, env: &'a Env, cluster: &Cluster) -> Option<&'a str> {
    let is_used = flags.rdzv_endpoint.is_none() && flags.master_addr.is_none() && !cluster.is_on_loopback();
    env.text(vars::MASTER_ADDR)
        .filter(|address| is_used && Endpoint::parse(address, 0).is_ok_and(|place| place.is_loopback()))
}
