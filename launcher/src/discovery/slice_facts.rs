//! What the platform says about this host's slice.

use anyhow::{Context, Result};
use tpu_dist_settings::OneOf;
use tpu_dist_topology::Slice;

use super::chips::Chip;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct SliceFacts {
    /// A Cloud name such as `v5litepod-16`, or GKE's label for the generation.
    pub accelerator_type: Option<String>,
    /// A shape such as `4x4`.
    pub shape: Option<String>,
    /// The host of each of the slice's workers. A host with several containers is there once for each.
    pub hosts: Vec<String>,
    pub worker: Option<u32>,
    /// `TPU_WORKER_ID` itself. A pod's index may stand in for `worker`, but does not show that there is a slice.
    pub declared_worker: Option<u32>,
    pub slice_id: Option<u32>,
}

impl SliceFacts {
    /// The whole slice that `chips` are part of, as the platform or the user describes it.
    pub fn declared(&self, chips: &[Chip]) -> Result<Option<Slice>> {
        if chips.is_empty() && self.hosts.is_empty() {
            return Ok(None);
        }
        let named = self.accelerator_type.as_deref().and_then(|name| name.parse::<Slice>().ok());
        // GKE's node labels, such as tpu-v5-lite-podslice, name only the generation.
        let labelled = || {
            let label = self.accelerator_type.as_deref()?.to_lowercase();
            label
                .trim_end_matches("-podslice")
                .trim_end_matches("-slice")
                .trim_end_matches("-device")
                .replace('-', "")
                .parse()
                .ok()
        };
        let generation = chips.first().map(|chip| chip.generation).or(named.map(|slice| slice.generation()));
        match (generation.or_else(labelled), &self.shape) {
            (Some(generation), Some(shape)) => {
                Slice::with_shape(generation, shape).map(Some).context("TORCH_TPU_TOPOLOGY or TPU_TOPOLOGY")
            }
            _ => Ok(named),
        }
    }

    /// How many containers each host has.
    pub fn containers(&self) -> usize {
        self.hosts.iter().filter(|host| **host == self.hosts[0]).count().max(1)
    }

    /// This container's place among those of its host, if there are several.
    pub fn container(&self) -> Option<OneOf> {
        let worker = self.worker? as usize;
        let own = self.hosts.get(worker)?;
        let among = |hosts: &[String]| hosts.iter().filter(|host| *host == own).count() as u32;
        Some(OneOf { index: among(&self.hosts[..worker]), count: among(&self.hosts) })
            .filter(|place| place.count > 1)
    }
}
