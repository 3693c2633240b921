//! The variables of one worker.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tpu_dist_settings::{Env, vars};
use tpu_dist_topology::{Slice, Topology};

use super::meeting::Size;
use super::{Devices, Plan};
use crate::endpoint::Endpoint;
use crate::rendezvous::Assignment;
use crate::tpu_env::MEGASCALE_PORT;
use crate::{DEFAULT_BASE_PORT, TpuJob, tpu_variables};

/// Changes to the inherited environment. `None` removes a variable.
pub type Changes = BTreeMap<&'static str, Option<OsString>>;

/// The files of one attempt on this host.
pub struct AttemptPaths {
    /// Holds a folder for each local rank. There is none under `--log-dir /dev/null`.
    pub logs: Option<PathBuf>,
    /// Workers that use tpu_dist create it; tpurun never does.
    pub flight: PathBuf,
}

impl AttemptPaths {
    pub fn of_rank(&self, local_rank: u32, file: &str) -> Option<PathBuf> {
        self.logs.as_ref().map(|logs| logs.join(local_rank.to_string()).join(file))
    }
}

/// On a virtual slice the user's TPU variables describe other hardware, and in an elastic job other hosts.
fn keeps_users_variables(devices: &Devices, size: Size) -> bool {
    !devices.is_virtual && size.min == size.max
}

/// Tells the user if the port in their `MEGASCALE_COORDINATOR_ADDRESS` is replaced.
pub(super) fn note_megascale_port(env: &Env, devices: &Devices, size: Size, notes: &mut Vec<String>) {
    let is_used =
        devices.slice.is_some() && size.max > devices.slice_hosts() && keeps_users_variables(devices, size);
    let address = env.text(vars::MEGASCALE_COORDINATOR_ADDRESS).filter(|_| is_used);
    if let Some(Ok(Endpoint { port, .. })) = address.map(|address| Endpoint::parse(address, MEGASCALE_PORT))
        && port != MEGASCALE_PORT
    {
        notes.push(format!(
            "torch-tpu's MegaScale coordinator always listens on port {MEGASCALE_PORT}, so workers get that \
             in place of port {port} in MEGASCALE_COORDINATOR_ADDRESS"
        ));
    }
}

impl Plan {
    pub fn worker_env(&self, at: &Assignment, paths: &AttemptPaths, local_rank: u32) -> Result<Changes> {
        let rank = at.first_rank + local_rank;
        let numbers = [
            ("RANK", rank),
            ("LOCAL_RANK", if self.virtual_local_rank { 0 } else { local_rank }),
            ("GROUP_RANK", at.group_rank),
            ("ROLE_RANK", at.first_role_rank + local_rank),
            ("WORLD_SIZE", at.world_size),
            ("LOCAL_WORLD_SIZE", self.devices.workers),
            ("GROUP_WORLD_SIZE", at.hosts),
            ("ROLE_WORLD_SIZE", at.role_world_size),
            ("MASTER_PORT", at.master_port.into()),
            ("TORCHELASTIC_RESTART_COUNT", at.restarts),
            ("TORCHELASTIC_MAX_RESTARTS", self.max_restarts),
        ];
        let mut changes: Changes =
            numbers.into_iter().map(|(name, n)| (name, Some(n.to_string().into()))).collect();
        let mut set =
            |name, value: &dyn AsRef<std::ffi::OsStr>| changes.insert(name, Some(value.as_ref().to_owned()));
        set("ROLE_NAME", &self.role);
        set("MASTER_ADDR", &at.master_addr);
        set("TORCHELASTIC_RUN_ID", &self.meeting.run_id);
        set("TORCHELASTIC_USE_AGENT_STORE", &"True");
        set("TORCHELASTIC_SIGNALS_TO_HANDLE", &self.signal_list);
        set("TORCHELASTIC_ERROR_FILE", &paths.of_rank(local_rank, "error.json").unwrap_or_default());
        set("TPU_DIST_FLIGHT_DIR", &paths.flight);
        set("TPU_DIST_JOB_SECRET", &self.meeting.key.derive("attempt", &at.nonce).to_hex().as_str());
        if !self.env.is_set(vars::TORCH_NCCL_ASYNC_ERROR_HANDLING) {
            set("TORCH_NCCL_ASYNC_ERROR_HANDLING", &"1");
        }
        if self.devices.workers > 1 && !self.env.is_set(vars::OMP_NUM_THREADS) {
            set("OMP_NUM_THREADS", &"1");
        }
        // Once torch has loaded torch-tpu, even an optimizer's step on CPU tensors starts the device.
        if self.devices.shuns_tpus && !self.env.is_set(vars::TORCH_DEVICE_BACKEND_AUTOLOAD) {
            set("TORCH_DEVICE_BACKEND_AUTOLOAD", &"0");
        }
        if self.virtual_local_rank {
            let hip = self.env.is_set(vars::HIP_VISIBLE_DEVICES);
            let name = if hip { vars::HIP_VISIBLE_DEVICES } else { vars::CUDA_VISIBLE_DEVICES };
            let gpu = match self.env.list(name) {
                gpus if gpus.is_empty() => local_rank.to_string(),
                gpus => gpus
                    .get(local_rank as usize)
                    .cloned()
                    .with_context(|| format!("{name} names no GPU for local rank {local_rank}"))?,
            };
            set(name.name, &gpu);
            set("CUDA_VISIBLE_DEVICES", &gpu);
        }
        changes.insert("TPU_DIST_ADDR", (at.hosts > 1).then(|| at.addr.to_string().into()));
        changes.extend([("TPU_DIST_TOKEN", None), ("TPU_DIST_ETCD_PASSWORD", None)]);
        // Either would put a worker on a virtual slice other than this job's.
        changes.extend([("TPU_DIST_VIRTUAL", None), ("TPU_DIST_VIRTUAL_STORE", None)]);
        if let Some(slice) = self.devices.slice {
            self.add_tpu_variables(&mut changes, slice, at, local_rank)?;
        }
        Ok(changes)
    }

    fn add_tpu_variables(
        &self,
        changes: &mut Changes,
        slice: Slice,
        at: &Assignment,
        local_rank: u32,
    ) -> Result<()> {
        let devices = &self.devices;
        let per_host = (slice.device_count() / devices.slice_hosts()) as usize;
        let slice_hosts: Vec<_> =
            at.slice_hosts.iter().flat_map(|host| std::iter::repeat_n(host.clone(), per_host)).collect();
        // Jobs that share a host's devices must not share its ports.
        let offset =
            if at.hosts == 1 { devices.visible.iter().min().map_or(0, |&first| first as u16) } else { 0 };
        let job = TpuJob {
            topology: Topology::new(slice, at.world_size / slice.device_count())?,
            slice_hosts: &slice_hosts,
            first_host: &at.first_host,
            base_port: self.env.get(vars::TORCH_TPU_BASE_PORT)?.unwrap_or(DEFAULT_BASE_PORT + offset),
            virtual_slice: devices.plugins.as_ref(),
        };
        let settled = keeps_users_variables(devices, self.meeting.size);
        for (name, value) in tpu_variables(&job, at.first_rank + local_rank)? {
            let value = match (
                name,
                self.env
                    .given(name)
                    .to_str()
                    .map(str::trim)
                    .filter(|theirs| !theirs.is_empty() && settled && value.is_some()),
            ) {
                ("TORCH_TPU_SLICEBUILDER_ADDRESSES", Some(_)) => {
                    let theirs = self.env.list(vars::TORCH_TPU_SLICEBUILDER_ADDRESSES);
                    // A host that runs alone would wait for the rest of a longer list.
                    if at.hosts == 1 && theirs.len() > slice_hosts.len() {
                        value
                    } else {
                        Some(theirs.join(","))
                    }
                }
                ("MEGASCALE_COORDINATOR_ADDRESS", Some(theirs)) => {
                    let host = Endpoint::parse(theirs, 0).context(name)?.host;
                    Some(Endpoint { host, port: MEGASCALE_PORT }.to_string())
                }
                _ => value,
            };
            changes.insert(name, value.map(OsString::from));
        }
        if !self.env.is_set(vars::TORCH_TPU_XPROF_SESSION_ID) {
            let session = at.nonce[..7].iter().fold(0u64, |id, &byte| id << 8 | u64::from(byte));
            changes.insert("TORCH_TPU_XPROF_SESSION_ID", Some(session.to_string().into()));
        }
        // torch-tpu keeps this variable only if it names one device.
        let own = devices.visible.get(local_rank as usize).copied();
        if let Some(device) = own.or(self.virtual_local_rank.then_some(local_rank)) {
            changes.insert("TPU_VISIBLE_DEVICES", Some(device.to_string().into()));
        }
        Ok(())
    }
}
