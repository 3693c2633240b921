//! The variables of one worker.

use std::collections::BTreeMap;
use std::ffi::OsString;

use anyhow::{Context, Result};
use tpu_dist_settings::{Attempt, Changes, OneOf, Place, Tpus, rank_variables, unknown_names, vars};

use super::Plan;
use super::logs::AttemptPaths;
use super::users_variables::keeps_users_variables;
use crate::endpoint::Endpoint;
use crate::rendezvous::Assignment;

impl Plan {
    /// Changes to the inherited environment. `None` removes a variable.
    pub fn worker_env(
        &self,
        at: &Assignment,
        paths: &AttemptPaths,
        local_rank: u32,
    ) -> Result<BTreeMap<&'static str, Option<OsString>>> {
        let mut changes = self.place_variables(at, local_rank)?;
        self.add_torchruns_variables(&mut changes, at, local_rank)?;
        // Once torch has loaded torch-tpu, even an optimizer's step on CPU tensors starts the device.
        if self.devices.shuns_tpus && !self.env.is_set(vars::TORCH_DEVICE_BACKEND_AUTOLOAD) {
            changes.set(vars::TORCH_DEVICE_BACKEND_AUTOLOAD, 0);
        }
        let reported = unknown_names(&self.env);
        if !reported.is_empty() {
            changes.set(vars::TPU_DIST_REPORTED_NAMES, reported.join(","));
        }
        changes.set(vars::TPU_DIST_ATTEMPT_ID, &paths.id);
        changes.set(vars::TPU_DIST_SUPERVISOR, &paths.supervisor);
        changes.unset(vars::TPU_DIST_TOKEN);
        changes.unset(vars::TPU_DIST_ETCD_PASSWORD);

        // A path need not be text.
        let files = [
            (vars::TORCHELASTIC_ERROR_FILE, paths.of_rank(local_rank, "error.json").unwrap_or_default()),
            (
                vars::TPU_DIST_FLIGHT_DIR,
                paths.flight.as_ref().map(|folder| folder.path.clone()).unwrap_or_default(),
            ),
        ];
        let texts = changes.0.into_iter().map(|(name, value)| (name, value.map(OsString::from)));
        Ok(texts.chain(files.map(|(setting, path)| (setting.name, Some(path.into())))).collect())
    }

    /// What the worker would get from any other way of starting too.
    fn place_variables(&self, at: &Assignment, local_rank: u32) -> Result<Changes> {
        let (devices, env) = (&self.devices, &self.env);
        let keeps_users = keeps_users_variables(devices, self.meeting.size);
        let slice_devices = devices.slice.map_or(0, |slice| slice.device_count());
        let per_host = (slice_devices / devices.slice_hosts()) as usize;
        let slice_hosts: Vec<_> =
            at.slice_hosts.iter().flat_map(|host| std::iter::repeat_n(host.clone(), per_host)).collect();
        let first_host = match env.text(vars::MEGASCALE_COORDINATOR_ADDRESS) {
            Some(users) if keeps_users && (1..at.world_size).contains(&slice_devices) => {
                Endpoint::parse(users, 0).context(vars::MEGASCALE_COORDINATOR_ADDRESS)?.host
            }
            _ => at.first_host.clone(),
        };
        let tpus = devices.slice.map(|slice| Tpus {
            slice,
            is_virtual: devices.is_virtual,
            plugins: devices.plugins.as_ref(),
            slice_hosts: &slice_hosts,
            first_host: &first_host,
            device: devices
                .visible
                .get(local_rank as usize)
                .copied()
                .or(self.virtual_local_rank.then_some(local_rank)),
            port_offset: if at.hosts == 1 { devices.first_on_host as u16 } else { 0 },
        });
        let (secret, address) = (self.meeting.key.derive("attempt", &at.nonce).to_hex(), at.addr.to_string());
        let profile_session = at.nonce[..7].iter().fold(0, |id, &byte| id << 8 | u64::from(byte));
        let place = Place {
            rank: OneOf { index: at.first_rank + local_rank, count: at.world_size },
            local: OneOf { index: local_rank, count: devices.workers },
            node: OneOf { index: at.group_rank, count: at.hosts },
            store_host: &at.master_addr,
            store_port: at.master_port,
            address: (at.hosts > 1).then_some(&address),
            attempt: Some(Attempt { secret: &secret, profile_session }),
            tpus,
        };
        let mut changes = rank_variables(&place, env)?;

        let users = env.list(vars::TORCH_TPU_SLICEBUILDER_ADDRESSES);
        // A host that runs alone would wait for the rest of a longer list.
        let is_usable = !users.is_empty() && (at.hosts > 1 || users.len() <= slice_hosts.len());
        if tpus.is_some() && keeps_users && is_usable {
            changes.set(vars::TORCH_TPU_SLICEBUILDER_ADDRESSES, users.join(","));
        }
        Ok(changes)
    }

    fn add_torchruns_variables(&self, changes: &mut Changes, at: &Assignment, local_rank: u32) -> Result<()> {
        changes.set(vars::ROLE_NAME, &self.role);
        changes.set(vars::ROLE_RANK, at.first_role_rank + local_rank);
        changes.set(vars::ROLE_WORLD_SIZE, at.role_world_size);
        changes.set(vars::TORCHELASTIC_RUN_ID, &self.meeting.identity.run_id);
        changes.set(vars::TORCHELASTIC_RESTART_COUNT, at.restarts);
        changes.set(vars::TORCHELASTIC_MAX_RESTARTS, self.max_restarts);
        changes.set(vars::TORCHELASTIC_SIGNALS_TO_HANDLE, &self.signal_list);
        if !self.env.is_set(vars::TORCH_NCCL_ASYNC_ERROR_HANDLING) {
            changes.set(vars::TORCH_NCCL_ASYNC_ERROR_HANDLING, 1);
        }
        if self.devices.workers > 1 && !self.env.is_set(vars::OMP_NUM_THREADS) {
            changes.set(vars::OMP_NUM_THREADS, 1);
        }
        if self.virtual_local_rank {
            let is_amd = self.env.is_set(vars::HIP_VISIBLE_DEVICES);
            let visible = if is_amd { vars::HIP_VISIBLE_DEVICES } else { vars::CUDA_VISIBLE_DEVICES };
            let gpu = match self.env.list(visible) {
                gpus if gpus.is_empty() => local_rank.to_string(),
                gpus => gpus
                    .get(local_rank as usize)
                    .cloned()
                    .with_context(|| format!("{visible} names no GPU for local rank {local_rank}"))?,
            };
            changes.set(vars::LOCAL_RANK, 0);
            changes.set(visible, &gpu);
            changes.set(vars::CUDA_VISIBLE_DEVICES, &gpu);
        }
        Ok(())
    }
}
