//! Which of the devices that this process can open are its job's.

use anyhow::{Context, Result, ensure};
use tpu_dist_settings::{Env, OneOf, vars};
use tpu_dist_topology::Slice;

use super::size::Size;
use crate::discovery::{Chip, Discovered};
use crate::flags::Flags;

/// One of several containers that split a host's devices.
#[derive(Clone, Copy)]
pub struct Container {
    pub place: OneOf,
    /// How many devices each has.
    share: u32,
    /// It can open those of the others too, as a privileged one can.
    sees_all: bool,
}

impl Container {
    /// `None` also if the flags count whole hosts: fewer than the platform's containers, with more workers each.
    pub fn new(
        flags: &Flags,
        found: &Discovered,
        slice: Slice,
        asked: Option<u32>,
        size: Size,
    ) -> Option<Self> {
        let (place, listed) = (found.slice.container()?, found.slice.hosts.len() as u32);
        let share = slice.device_count() / listed;
        let counts_hosts = (flags.nnodes.is_some() || flags.standalone)
            && size.max < listed
            && asked.is_some_and(|asked| asked > share);
        let sees_all = found.chips().len() as u32 == share * place.count;
        (share > 0 && !counts_hosts).then_some(Self { place, share, sees_all })
    }

    /// The number on its host of one of the devices that it can open.
    pub fn on_host(self, device: u32) -> u32 {
        if self.sees_all { device } else { self.place.index * self.share + device }
    }
}

/// The job's devices, numbered among `chips`, or nothing if it has them all.
pub fn visible_devices(env: &Env, chips: &[Chip], container: Option<Container>) -> Result<Vec<u32>> {
    let named = named_devices(env, chips, container)?;
    Ok(match container {
        // A list of the whole host says nothing of whose they are.
        Some(Container { place, share, sees_all: true })
            if named.is_empty() || named.len() == chips.len() =>
        {
            (place.index * share..).take(share as usize).collect()
        }
        _ => named,
    })
}

/// Those that `TPU_VISIBLE_DEVICES` or `TPU_VISIBLE_CHIPS` names, if either is set.
fn named_devices(env: &Env, chips: &[Chip], container: Option<Container>) -> Result<Vec<u32>> {
    let (name, noun, devices_each) = if env.is_set(vars::TPU_VISIBLE_DEVICES) {
        (vars::TPU_VISIBLE_DEVICES, "devices", 1)
    } else {
        (vars::TPU_VISIBLE_CHIPS, "chips", chips[0].generation.devices_per_chip().min(chips.len() as u32))
    };
    let (items, own) = (env.list(name), chips.len() as u32 / devices_each);
    // A list of all that a container holds may use the numbers that they have on its host.
    let is_by_host = |container: &Container| !container.sees_all && items.len() == own as usize;
    let present = container.filter(is_by_host).map_or(own, |container| own * container.place.count);
    let mut visible = Vec::new();
    for item in &items {
        let index = item.parse::<u32>().ok().filter(|&index| index < present);
        let index = index.with_context(|| {
            format!("{name} names {item}, but this host has TPU {noun} 0 to {}", present - 1)
        })?;
        let first = index % own * devices_each;
        ensure!(!visible.contains(&first), "{name} names {index} twice");
        visible.extend(first..first + devices_each);
    }
    Ok(visible)
}
