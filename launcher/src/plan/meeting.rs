//! How many hosts the job has, where they meet, and this host's place among them.
//!
//! A flag always wins over what the platform says.

use std::fmt;
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use tpu_dist_settings::{Env, vars};

use super::secrets::{JobKey, random, read_secret};
use super::{Conf, Devices};
use crate::discovery::{Cluster, Discovered};
use crate::endpoint::Endpoint;
use crate::flags::Flags;
use crate::net::EtcdAccess;
use crate::rendezvous::{MAX_HOSTS, Position};

const STATIC_PORT: u16 = 29500;
const C10D_PORT: u16 = 29400;
const MAX_RUN_ID_BYTES: usize = 200;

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

#[derive(Clone)]
pub enum Backend {
    /// One tpurun listens at `endpoint`. If `is_host` is unknown, it is the first on that host to try.
    BuiltIn {
        endpoint: Endpoint,
        is_host: Option<bool>,
    },
    Etcd(Box<EtcdAccess>),
}

#[derive(Clone)]
pub struct Meeting {
    pub size: Size,
    pub backend: Backend,
    pub conf: Conf,
    pub run_id: String,
    pub key: JobKey,
    pub position: Position,
    pub local_addr: Option<String>,
    /// `MASTER_ADDR` as the user spelled it, if this host is the static master.
    pub master_name: Option<String>,
    /// This host's entry in `TPU_WORKER_HOSTNAMES`.
    pub platform_name: Option<String>,
    /// Where the layout came from, and the host names that it gave.
    pub platform: Option<&'static str>,
    pub names: Vec<String>,
    pub slice_names: Vec<String>,
}

fn backend_name(flags: &Flags) -> Result<&'static str> {
    match flags.rdzv_backend.as_deref() {
        _ if flags.standalone => Ok("c10d"),
        None | Some("static") => Ok("static"),
        Some("c10d") => Ok("c10d"),
        Some("etcd" | "etcd-v2") => Ok("etcd"),
        Some(other) => bail!("--rdzv-backend {other} is not supported: use static, c10d or etcd"),
    }
}

pub fn size(flags: &Flags, env: &Env, found: &Discovered, notes: &mut Vec<String>) -> Result<Size> {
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
    if size.min < size.max && backend_name(flags)? == "static" && !by_platform {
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

impl Meeting {
    pub fn new(
        flags: &Flags,
        env: &Env,
        found: &Discovered,
        size: Size,
        devices: &Devices,
        notes: &mut Vec<String>,
    ) -> Result<Self> {
        let name = backend_name(flags)?;
        let conf = Conf::parse(flags.rdzv_conf.as_deref().unwrap_or_default(), name)?;
        let cluster = found.cluster.as_ref().filter(|cluster| size.max > 1 && cluster.unusable.is_none());
        let key = JobKey::read(flags.token_file.as_deref(), env)?;
        note_overruled(flags, name, notes);

        let chosen_rank = match (flags.node_rank, cluster) {
            (None, Some(_)) => env.get(vars::NODE_RANK)?,
            (rank, _) => rank,
        };
        // An Indexed Job numbers its pods, and says nothing else about them.
        let pod_index = if size.max > 1 { env.get(vars::JOB_COMPLETION_INDEX)? } else { None };
        let node_rank = chosen_rank.or(cluster.map(|cluster| cluster.node_rank)).or(pod_index);
        let physical = physical_position(found, devices, size);
        let per_slice = devices.slice_hosts();
        let position = match (name, node_rank.unwrap_or(0)) {
            ("static", rank) => {
                ensure!(rank < size.max, "node rank {rank} is outside a job of --nnodes {size}");
                let numbered =
                    Position::Fixed { slice: (rank / per_slice, String::new()), index: rank % per_slice };
                physical.filter(|_| chosen_rank.is_none()).unwrap_or(numbered)
            }
            _ => physical.unwrap_or(Position::Free { hint: node_rank }),
        };

        let mut master_name = None;
        let backend = if name == "etcd" {
            let endpoints = flags.rdzv_endpoint.as_deref().unwrap_or("127.0.0.1");
            let password =
                read_secret(conf.etcd.password_file.as_deref(), env, vars::TPU_DIST_ETCD_PASSWORD)?;
            Backend::Etcd(Box::new(EtcdAccess::new(endpoints, &conf, password)?))
        } else {
            let mut endpoint = endpoint(flags, env, name, cluster, size)?;
            let mut is_host = if name == "static" { Some(node_rank.unwrap_or(0) == 0) } else { conf.is_host };
            if size.max == 1 {
                ensure!(
                    is_host != Some(false),
                    "--rdzv-conf is_host=false leaves a job of one host with no coordinator"
                );
                is_host = Some(true);
                if !endpoint.is_loopback()
                    || endpoint.host.parse().is_ok_and(|addr: IpAddr| addr.is_unspecified())
                {
                    notes.push(format!(
                        "a job of one host stays on loopback, so it uses 127.0.0.1 in place of {}",
                        endpoint.host
                    ));
                    endpoint.host = "127.0.0.1".to_owned();
                }
            }
            master_name = (name == "static" && is_host == Some(true)).then(|| endpoint.host.clone());
            Backend::BuiltIn { endpoint, is_host }
        };
        if size.max > 1 && !key.from_token {
            notes.push(
                "this job has no token, so it trusts the network: any host that can reach it may join. \
                 Give every host the same --token-file or TPU_DIST_TOKEN"
                    .to_owned(),
            );
        }

        let unnamed_place = name == "static" && flags.rdzv_endpoint.is_none() && flags.master_port.is_none();
        let run_id = match &flags.rdzv_id {
            _ if flags.standalone || (size.max == 1 && unnamed_place && flags.rdzv_id.is_none()) => uuid()?,
            Some(id) => id.clone(),
            None => cluster.and_then(|cluster| cluster.run_id.clone()).unwrap_or("none".to_owned()),
        };
        ensure!(run_id.len() <= MAX_RUN_ID_BYTES, "--rdzv-id is longer than {MAX_RUN_ID_BYTES} bytes");
        let local_addr = flags.local_addr.as_deref().map(|host| Endpoint::parse(host, 0)).transpose();
        let local_addr = local_addr.context("--local-addr")?;
        if size.max == 1 && local_addr.as_ref().is_some_and(|addr| !addr.is_loopback()) {
            notes.push("a job of one host stays on loopback, so it has no use for --local-addr".to_owned());
        }
        let own_entry = found.slice.worker.and_then(|worker| found.slice.hosts.get(worker as usize));
        Ok(Self {
            local_addr: local_addr.map(|endpoint| endpoint.host),
            platform_name: own_entry.filter(|_| per_slice > 1 && !devices.is_virtual).cloned(),
            platform: cluster.map(|cluster| cluster.platform),
            names: cluster.map(|cluster| cluster.names.clone()).unwrap_or_default(),
            slice_names: found.slice.hosts.clone(),
            size,
            backend,
            conf,
            run_id,
            key,
            position,
            master_name,
        })
    }
}

/// torchrun drops these flags in silence. They are as harmless here, but the user hears of it.
fn note_overruled(flags: &Flags, backend: &str, notes: &mut Vec<String>) {
    let master = flags.master_addr.is_some() || flags.master_port.is_some();
    if flags.standalone
        && (master
            || flags.rdzv_backend.is_some()
            || flags.rdzv_endpoint.is_some()
            || flags.rdzv_id.is_some())
    {
        notes.push("--standalone takes the place of --rdzv-backend, --rdzv-endpoint, --rdzv-id, --master-addr and --master-port".into());
    } else if master && (flags.rdzv_endpoint.is_some() || backend == "etcd") {
        notes.push("--rdzv-endpoint takes the place of --master-addr and --master-port".into());
    }
}

fn endpoint(
    flags: &Flags,
    env: &Env,
    backend: &str,
    cluster: Option<&Cluster>,
    size: Size,
) -> Result<Endpoint> {
    let usual_port = if backend == "static" { STATIC_PORT } else { C10D_PORT };
    let endpoint = match (&flags.rdzv_endpoint, cluster) {
        _ if flags.standalone => Endpoint::parse("127.0.0.1", 0)?,
        (Some(text), _) => Endpoint::parse(text, usual_port).context("--rdzv-endpoint")?,
        (None, Some(cluster)) => {
            let host = flags
                .master_addr
                .as_deref()
                .or(env.text(vars::MASTER_ADDR))
                .or(cluster.first_host.as_deref());
            let host = host.context(
                "the job's first host is unknown: set MEGASCALE_COORDINATOR_ADDRESS or --master-addr",
            )?;
            let port = flags.master_port.or(env.get(vars::MASTER_PORT)?).or(cluster.port);
            Endpoint::parse(host, port.unwrap_or(usual_port))?
        }
        (None, None) => {
            let port = flags.master_port.unwrap_or(if size.max == 1 { 0 } else { usual_port });
            Endpoint::parse(flags.master_addr.as_deref().unwrap_or("127.0.0.1"), port)
                .context("--master-addr")?
        }
    };
    ensure!(
        size.max == 1 || endpoint.port != 0,
        "other hosts cannot find port 0 of {}: choose a port",
        endpoint.host
    );
    Ok(endpoint)
}

/// This host's place in a real slice, if the platform gives enough to tell slices apart.
fn physical_position(found: &Discovered, devices: &Devices, size: Size) -> Option<Position> {
    let (facts, per_slice) = (&found.slice, devices.slice_hosts());
    if devices.slice.is_none() || devices.is_virtual || size.max == 1 {
        return None;
    }
    let slice = match facts.slice_id {
        _ if size.max == per_slice => (0, String::new()),
        Some(id) => (id, String::new()),
        None => (0, facts.hosts.first().filter(|_| per_slice > 1)?.clone()),
    };
    Some(Position::Fixed { slice, index: facts.worker.filter(|&worker| worker < per_slice)? })
}

fn uuid() -> Result<String> {
    let hex = format!("{:032x}", u128::from_le_bytes(random()?));
    Ok(format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..]))
}
