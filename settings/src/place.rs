//! From a rank's place in a job to its variables, however the rank is started.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;

use tpu_dist_topology::{Slice, Topology};

use crate::env::Env;
use crate::setting::{Error, Setting};
use crate::vars;

/// torch-tpu 0.2.0 gives each rank this port + 2 x `LOCAL_RANK`, whatever the coordinator's address says.
pub const MEGASCALE_PORT: u16 = 8080;

/// One of several, counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs)]
pub struct OneOf {
    pub index: u32,
    pub count: u32,
}

/// Where a rank is in its job.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    /// Among all ranks.
    pub rank: OneOf,
    /// Among the ranks of its node: those that one launcher, or one Ray node, has started.
    pub local: OneOf,
    /// Its node among the nodes.
    pub node: OneOf,
    /// The host of the job's store.
    pub store_host: &'a str,
    /// That store's port.
    pub store_port: u16,
    /// Where other hosts reach this one, if there are any and the launcher knows.
    pub address: Option<&'a str>,
    /// From a launcher of ours, which also serves the store.
    pub attempt: Option<Attempt<'a>>,
    /// Its part in a job on TPUs.
    pub tpus: Option<Tpus<'a>>,
}

/// What is the same on all ranks, and new each time that they start.
#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    /// Authenticates the ranks.
    pub secret: &'a str,
    /// Names their profiles.
    pub profile_session: u64,
}

/// A rank's slice and device.
#[derive(Clone, Copy)]
pub struct Tpus<'a> {
    /// The shape of each of the job's slices.
    pub slice: Slice,
    /// Whether they are made of CPU processes.
    pub is_virtual: bool,
    /// What a virtual slice loads in place of libtpu, unless the process has that already.
    pub plugins: Option<&'a VirtualSlice>,
    /// The host of each rank of *this rank's slice*, in rank order: a name or an IPv4 address.
    pub slice_hosts: &'a [String],
    /// The host of rank 0, where MegaScale's coordinator runs.
    pub first_host: &'a str,
    /// The rank's device, if that need not be the one numbered by its local rank.
    pub device: Option<u32>,
    /// Added to the default base port, so that slices which share a host's devices do not share its ports.
    pub port_offset: u16,
}

/// The two shared libraries that make a virtual slice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VirtualSlice {
    /// The path of `libtpu_dist_virtual_slice.so`.
    pub plugin: String,
    /// The path of OpenXLA's CPU plugin.
    pub engine: String,
}

/// Why a [`Place`] cannot be described to torch-tpu.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlaceError {
    /// The rank is outside the job.
    #[error("there is no rank {} in a job of {}", .0.index, .0.count)]
    Rank(OneOf),
    /// The job or `slice_hosts` does not have one rank for each device.
    #[error("{0} ranks do not fit slices of {1} devices: run one rank per device")]
    SliceSize(usize, u32),
    /// torch-tpu splits its addresses at colons and commas.
    #[error("torch-tpu cannot use the host {0:?}: it takes a name or an IPv4 address")]
    Host(String),
    /// The ports run past 65535.
    #[error("the base port {0} leaves too few ports: lower TORCH_TPU_BASE_PORT")]
    BasePort(u16),
    /// One of the user's variables is bad.
    #[error(transparent)]
    Setting(#[from] Error),
}

/// Changes to an inherited environment, by name. `None` removes a variable.
#[derive(Clone, Default)]
pub struct Changes(pub BTreeMap<&'static str, Option<String>>);

impl Changes {
    /// Gives a variable this value.
    pub fn set<F>(&mut self, setting: Setting<F>, value: impl Display) {
        self.set_or_unset(setting, Some(value));
    }

    /// Removes a variable.
    pub fn unset<F>(&mut self, setting: Setting<F>) {
        self.0.insert(setting.name, None);
    }

    fn set_or_unset<F>(&mut self, setting: Setting<F>, value: Option<impl Display>) {
        self.0.insert(setting.name, value.map(|value| value.to_string()));
    }
}

impl VirtualSlice {
    /// What makes torch-tpu load the plugin in place of libtpu. It reads them as it is imported.
    pub fn select(&self, changes: &mut Changes) {
        changes.set(vars::TPU_LIBRARY_PATH, &self.plugin);
        changes.set(vars::TPU_DIST_VIRTUAL_ENGINE, &self.engine);
        changes.set(vars::TPU_SKIP_MDS_QUERY, 1);
    }
}

/// The variables of the rank at `place`, which inherits the user's from `env`.
pub fn rank_variables(place: &Place, env: &Env) -> Result<Changes, PlaceError> {
    if place.rank.index >= place.rank.count {
        return Err(PlaceError::Rank(place.rank));
    }
    let mut changes = Changes::default();
    let (mut local, mut node) = (place.local, place.node);
    if let Some(tpus) = &place.tpus {
        describe_slice(place.rank, tpus, env, &mut changes)?;
        let mut device = tpus.device;
        if let Some(on_host) = place_on_shared_host(place, tpus) {
            device = device.or(Some(local.index));
            local = on_host;
            node = OneOf { index: place.rank.index / local.count, count: place.rank.count / local.count };
        }
        changes.set_or_unset(vars::TPU_VISIBLE_DEVICES, device);
    }
    changes.set(vars::RANK, place.rank.index);
    changes.set(vars::WORLD_SIZE, place.rank.count);
    changes.set(vars::LOCAL_RANK, local.index);
    changes.set(vars::LOCAL_WORLD_SIZE, local.count);
    changes.set(vars::GROUP_RANK, node.index);
    changes.set(vars::GROUP_WORLD_SIZE, node.count);
    changes.set(vars::MASTER_ADDR, place.store_host);
    changes.set(vars::MASTER_PORT, place.store_port);
    if let Some(address) = place.address.filter(|_| !env.is_set(vars::TPU_DIST_ADDR)) {
        changes.set(vars::TPU_DIST_ADDR, address);
    }
    if let Some(attempt) = place.attempt {
        changes.set(vars::TORCHELASTIC_USE_AGENT_STORE, "True");
        changes.set(vars::TPU_DIST_JOB_SECRET, attempt.secret);
        // The ranks would meet in another job's store.
        changes.unset(vars::TPU_DIST_VIRTUAL_STORE);
        if place.tpus.is_some() && !env.is_set(vars::TORCH_TPU_XPROF_SESSION_ID) {
            changes.set(vars::TORCH_TPU_XPROF_SESSION_ID, attempt.profile_session);
        }
    }
    if !place.tpus.is_some_and(|tpus| tpus.is_virtual) {
        changes.unset(vars::TPU_DIST_VIRTUAL);
    }
    Ok(changes)
}

/// The containers of a pod share its ports, and MegaScale's follow from `LOCAL_RANK`. So in a job of several
/// slices the local ranks count through all containers of a host.
fn place_on_shared_host(place: &Place, tpus: &Tpus) -> Option<OneOf> {
    let hosts = tpus.slice_hosts;
    let own = place.rank.index as usize % hosts.len();
    let ranks_among =
        |hosts_of: &[String]| hosts_of.iter().filter(|host| **host == hosts[own]).count() as u32;
    let on_host = OneOf { index: ranks_among(&hosts[..own]), count: ranks_among(hosts) };
    let uses_megascale = !tpus.is_virtual && place.rank.count > tpus.slice.device_count();
    let is_shared = tpus.slice.generation().splits_hosts() && on_host.count > place.local.count;
    (uses_megascale && is_shared).then_some(on_host)
}

fn describe_slice(rank: OneOf, tpus: &Tpus, env: &Env, changes: &mut Changes) -> Result<(), PlaceError> {
    let (slice, devices) = (tpus.slice, tpus.slice.device_count());
    let topology = Topology::new(slice, rank.count / devices).ok();
    let topology = topology.filter(|topology| topology.device_count() == rank.count);
    let slices = topology.ok_or(PlaceError::SliceSize(rank.count as usize, devices))?.slices();
    changes.set(vars::TORCH_TPU_TOPOLOGY, slice.torch_tpu_topology());
    changes.set(vars::TORCH_TPU_SLICEBUILDER_ADDRESSES, slice_builder_addresses(tpus, env)?);
    // GKE's lists have one process for each container. torch-tpu gives libtpu a list of the ranks instead.
    changes.unset(vars::TPU_PROCESS_ADDRESSES);
    changes.unset(vars::TPU_PROCESS_ADDRESSES_PATH);

    // Left over in a job of one slice, MegaScale's variables can hang it.
    let coordinator = match tpus.first_host {
        ipv6 if ipv6.contains(':') => format!("[{ipv6}]:{MEGASCALE_PORT}"),
        host => format!("{host}:{MEGASCALE_PORT}"),
    };
    changes.set_or_unset(vars::MEGASCALE_COORDINATOR_ADDRESS, (slices > 1).then_some(coordinator));
    changes.set_or_unset(vars::MEGASCALE_NUM_SLICES, (slices > 1).then_some(slices));
    changes.set_or_unset(vars::MEGASCALE_SLICE_ID, (slices > 1).then_some(rank.index / devices));

    if let Some(plugins) = tpus.plugins {
        changes.set(vars::TPU_DIST_VIRTUAL, slice);
        changes.set(vars::TPU_DIST_VIRTUAL_SLICES, slices);
        plugins.select(changes);
    }
    Ok(())
}

/// The ranks of a host count their ports up from the base port.
fn slice_builder_addresses(tpus: &Tpus, env: &Env) -> Result<String, PlaceError> {
    if tpus.slice_hosts.len() != tpus.slice.device_count() as usize {
        return Err(PlaceError::SliceSize(tpus.slice_hosts.len(), tpus.slice.device_count()));
    }
    let base = match env.get(vars::TORCH_TPU_BASE_PORT)? {
        Some(port) => port,
        None => vars::TORCH_TPU_BASE_PORT.default_value()?.saturating_add(tpus.port_offset),
    };
    let (mut ranks_on, mut addresses) = (HashMap::new(), Vec::new());
    for host in tpus.slice_hosts {
        if host.is_empty() || host.contains([':', ',']) {
            return Err(PlaceError::Host(host.clone()));
        }
        let offset = *ranks_on.entry(host).and_modify(|earlier| *earlier += 1).or_insert(0);
        addresses.push(format!("{host}:{}", base.checked_add(offset).ok_or(PlaceError::BasePort(base))?));
    }
    Ok(addresses.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_torch_tpu_would_misread_is_refused() {
        let error = |hosts: &[&str], base_port: &str, index, count| {
            let tpus = Tpus {
                slice: "v5p:1x2x1".parse().unwrap(),
                is_virtual: false,
                plugins: None,
                slice_hosts: &hosts.iter().map(|&host| host.to_owned()).collect::<Vec<_>>(),
                first_host: "a",
                device: None,
                port_offset: 0,
            };
            let rank = OneOf { index, count };
            let place = Place {
                rank,
                local: rank,
                node: OneOf { index: 0, count: 1 },
                store_host: "a",
                store_port: 1,
                address: None,
                attempt: None,
                tpus: Some(tpus),
            };
            rank_variables(&place, &Env::from_iter([("TORCH_TPU_BASE_PORT", base_port)])).err().unwrap()
        };
        assert_eq!(error(&["a", "a"], "", 2, 2), PlaceError::Rank(OneOf { index: 2, count: 2 }));
        assert_eq!(error(&["a", "a"], "", 0, 3), PlaceError::SliceSize(3, 2));
        assert_eq!(error(&["a"], "", 0, 2), PlaceError::SliceSize(1, 2));
        assert_eq!(error(&["a", "::1"], "", 0, 2), PlaceError::Host("::1".into()));
        assert_eq!(error(&["a", "a"], "65535", 0, 2), PlaceError::BasePort(65535));
    }
}
