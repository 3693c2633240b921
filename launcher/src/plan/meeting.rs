//! Where the job's hosts meet, who may come, and this host's place among them.
//!
//! A flag always wins over what the platform says.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tpu_dist_settings::{Env, vars};
use uuid::Uuid;

use super::conf::{BackendKind, Conf};
use super::devices::Devices;
use super::etcd::EtcdAccess;
use super::identity::{Fingerprint, JobIdentity};
use super::secrets::{JobKey, read_secret};
use super::size::Size;
use crate::discovery::{Cluster, Discovered};
use crate::endpoint::Endpoint;
use crate::flags::Flags;
use crate::rendezvous::Position;

const STATIC_PORT: u16 = 29500;
const C10D_PORT: u16 = 29400;
const MAX_RUN_ID_BYTES: usize = 200;

#[derive(Clone)]
pub enum Backend {
    /// One tpurun listens at `endpoint`. If `is_host` is unknown, it is the first on that host to try.
    BuiltIn {
        endpoint: Endpoint,
        is_host: Option<bool>,
    },
    Etcd(Box<EtcdAccess>),
}

/// Every host of the job, as its platform names them.
#[derive(Clone)]
pub struct ListedHosts {
    pub platform: &'static str,
    pub names: Arc<[String]>,
    pub own: Option<String>,
    /// Slurm's need not be in DNS. A pod's name that does not resolve is only late.
    pub may_be_aliases: bool,
}

#[derive(Clone)]
pub struct Meeting {
    pub size: Size,
    pub backend: Backend,
    pub conf: Conf,
    pub identity: JobIdentity,
    /// The user or the platform has named the job.
    pub has_job_id: bool,
    pub key: JobKey,
    /// With no token, only these may join.
    pub listed: Option<ListedHosts>,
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

impl Meeting {
    pub fn new(
        flags: &Flags,
        env: &Env,
        found: &Discovered,
        size: Size,
        devices: &Devices,
        notes: &mut Vec<String>,
    ) -> Result<Self> {
        let kind = BackendKind::of(flags)?;
        let conf = Conf::parse(flags.rdzv_conf.as_deref().unwrap_or_default(), kind)?;
        let cluster = found.cluster.as_ref().filter(|cluster| size.max > 1 && cluster.unusable.is_none());
        let key = JobKey::read(flags.token_file.as_deref(), env)?;
        note_overruled(flags, kind, notes);

        let chosen_rank = match (flags.node_rank, cluster) {
            (None, Some(_)) => env.get(vars::NODE_RANK)?,
            (rank, _) => rank,
        };
        // An Indexed Job numbers its pods, and says nothing else about them.
        let pod_index = if size.max > 1 { env.get(vars::JOB_COMPLETION_INDEX)? } else { None };
        let node_rank = chosen_rank.or(cluster.map(|cluster| cluster.node_rank)).or(pod_index);
        let physical = physical_position(found, devices, size);
        let per_slice = devices.slice_hosts();
        let position = match (kind, node_rank.unwrap_or(0)) {
            (BackendKind::Static, rank) => {
                ensure!(rank < size.max, "node rank {rank} is outside a job of --nnodes {size}");
                let numbered =
                    Position::Fixed { slice: (rank / per_slice, String::new()), index: rank % per_slice };
                physical.filter(|_| chosen_rank.is_none()).unwrap_or(numbered)
            }
            _ => physical.unwrap_or(Position::Free { hint: node_rank }),
        };

        let backend = match kind {
            BackendKind::Etcd => {
                let endpoints = flags.rdzv_endpoint.as_deref().unwrap_or("127.0.0.1");
                let password =
                    read_secret(conf.etcd.password_file.as_deref(), env, vars::TPU_DIST_ETCD_PASSWORD)?;
                Backend::Etcd(Box::new(EtcdAccess::new(endpoints, &conf, password)?))
            }
            BackendKind::Static => built_in(
                endpoint(flags, env, kind, cluster, size)?,
                Some(node_rank.unwrap_or(0) == 0),
                size,
                notes,
            )?,
            BackendKind::C10d => {
                built_in(endpoint(flags, env, kind, cluster, size)?, conf.is_host, size, notes)?
            }
        };
        let master_name = match &backend {
            Backend::BuiltIn { endpoint, is_host: Some(true) } if kind == BackendKind::Static => {
                Some(endpoint.host.clone())
            }
            _ => None,
        };

        // One slice's hosts are no list of a job of several.
        let listed =
            cluster.filter(|cluster| cluster.names.len() >= size.max as usize).map(|cluster| ListedHosts {
                platform: cluster.platform,
                names: cluster.names.as_slice().into(),
                own: cluster.names.get(cluster.node_rank as usize).cloned(),
                may_be_aliases: cluster.platform == "Slurm",
            });
        if size.max > 1 && !key.from_token && listed.is_none() {
            notes.push(
                "this job has no token, so it trusts the network: any host on a private network or the same subnet \
                 may join. Give every host the same --token-file or TPU_DIST_TOKEN"
                    .to_owned(),
            );
        }

        let job_id = flags.rdzv_id.clone().or_else(|| cluster?.run_id.clone());
        let own_entry = found.slice.worker.and_then(|worker| found.slice.hosts.get(worker as usize));
        Ok(Self {
            has_job_id: job_id.is_some(),
            identity: identity(flags, kind, job_id, size)?,
            local_addr: local_addr(flags, env, size, notes)?,
            platform_name: own_entry.filter(|_| per_slice > 1 && !devices.is_virtual).cloned(),
            platform: cluster.map(|cluster| cluster.platform),
            names: cluster.map(|cluster| cluster.names.clone()).unwrap_or_default(),
            slice_names: found.slice.hosts.clone(),
            size,
            backend,
            conf,
            key,
            listed,
            position,
            master_name,
        })
    }
}

fn built_in(
    mut endpoint: Endpoint,
    is_host: Option<bool>,
    size: Size,
    notes: &mut Vec<String>,
) -> Result<Backend> {
    if size.max > 1 {
        return Ok(Backend::BuiltIn { endpoint, is_host });
    }
    ensure!(is_host != Some(false), "--rdzv-conf is_host=false leaves a job of one host with no coordinator");
    if !endpoint.is_loopback() || endpoint.host.parse().is_ok_and(|addr: IpAddr| addr.is_unspecified()) {
        notes.push(format!(
            "a job of one host stays on loopback, so it uses 127.0.0.1 in place of {}",
            endpoint.host
        ));
        endpoint.host = "127.0.0.1".to_owned();
    }
    Ok(Backend::BuiltIn { endpoint, is_host: Some(true) })
}

fn identity(flags: &Flags, kind: BackendKind, job_id: Option<String>, size: Size) -> Result<JobIdentity> {
    let is_own_job = size.max == 1
        && match kind {
            BackendKind::Static => flags.rdzv_endpoint.is_none() && flags.master_port.is_none(),
            BackendKind::C10d => false,
            BackendKind::Etcd => true,
        };
    if flags.standalone || job_id.is_none() && is_own_job {
        return Ok(JobIdentity { run_id: Uuid::new_v4().to_string(), program: None });
    }
    if let Some(run_id) = job_id {
        ensure!(run_id.len() <= MAX_RUN_ID_BYTES, "--rdzv-id is longer than {MAX_RUN_ID_BYTES} bytes");
        return Ok(JobIdentity { run_id, program: None });
    }
    let is_script = flags.run_path || !(flags.module || flags.no_python);
    let program = flags.program.split_first().and_then(|(program, arguments)| match kind {
        _ if size.max == 1 => None,
        BackendKind::Static => None,
        // An endpoint serves one job, and job scripts pass each host its own number or a folder with the time.
        BackendKind::C10d if !flags.no_python => Some(Fingerprint::new(program.as_ref(), is_script, &[])),
        // One etcd serves many, such as the runs of a sweep. And `bash` or `python` alone names no program.
        BackendKind::C10d | BackendKind::Etcd => {
            Some(Fingerprint::new(program.as_ref(), is_script, arguments))
        }
    });
    Ok(JobIdentity { run_id: "none".to_owned(), program })
}

/// The name or address at which the user has other hosts reach this one.
fn local_addr(flags: &Flags, env: &Env, size: Size, notes: &mut Vec<String>) -> Result<Option<String>> {
    let Some(text) = &flags.local_addr else {
        return Ok(env.get(vars::TPU_DIST_ADDR)?.filter(|_| size.max > 1).map(|addr| addr.to_string()));
    };
    let chosen = Endpoint::parse(text, 0).context("--local-addr")?;
    if size.max == 1 && !chosen.is_loopback() {
        notes.push("a job of one host stays on loopback, so it has no use for --local-addr".to_owned());
    }
    Ok(Some(chosen.host))
}

/// torchrun drops these flags in silence. They are as harmless here, but the user hears of it.
fn note_overruled(flags: &Flags, backend: BackendKind, notes: &mut Vec<String>) {
    let master = flags.master_addr.is_some() || flags.master_port.is_some();
    if flags.standalone
        && (master
            || flags.rdzv_backend.is_some()
            || flags.rdzv_endpoint.is_some()
            || flags.rdzv_id.is_some())
    {
        notes.push("--standalone takes the place of --rdzv-backend, --rdzv-endpoint, --rdzv-id, --master-addr and --master-port".into());
    } else if master && (flags.rdzv_endpoint.is_some() || backend == BackendKind::Etcd) {
        notes.push("--rdzv-endpoint takes the place of --master-addr and --master-port".into());
    }
}

fn endpoint(
    flags: &Flags,
    env: &Env,
    backend: BackendKind,
    cluster: Option<&Cluster>,
    size: Size,
) -> Result<Endpoint> {
    let usual_port = if backend == BackendKind::Static { STATIC_PORT } else { C10D_PORT };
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
