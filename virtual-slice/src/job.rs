//! The slice, and this process's place in it, as the launcher describes them.

use std::env;
use std::sync::LazyLock;
use std::time::Duration;

use tpu_dist_collectives::{DeviceId, WorldRank};
use tpu_dist_topology::Topology;

use crate::Result;

pub(crate) struct Job {
    pub topology: Topology,
    /// In rank order.
    pub devices: Vec<tpu_dist_topology::Device>,
    pub rank: WorldRank,
    /// Whether ranks compare the modules that they launch. A TPU does not.
    pub checks: bool,
    /// How long a collective waits for a rank.
    pub timeout: Duration,
}

pub(crate) fn required(name: &str) -> Result<String> {
    env::var(name)
        .map_err(|_| format!("{name} is not set; start the program with `tpurun --virtual SLICE`").into())
}

fn number(name: &str, default: Option<u32>) -> Result<u32> {
    match (required(name), default) {
        (Ok(text), _) => {
            Ok(text.parse().map_err(|_| format!("{name} must be a whole number, not {text:?}"))?)
        }
        (Err(missing), default) => default.ok_or(missing),
    }
}

impl Job {
    fn from_environment() -> Result<Self> {
        let topology = Topology::new(
            required("TPU_DIST_VIRTUAL")?.parse()?,
            number("TPU_DIST_VIRTUAL_SLICES", Some(1))?,
        )?;
        let (rank, size) = (number("RANK", None)?, number("WORLD_SIZE", None)?);
        if size != topology.device_count() || rank >= size {
            let (slice, count) = (topology.slice(), topology.device_count());
            return Err(format!(
                "{slice} needs one process for each of its {count} devices, but this is rank {rank} of {size}"
            )
            .into());
        }
        Ok(Self {
            devices: topology.devices(),
            topology,
            rank: WorldRank(rank),
            checks: !env::var("TPU_DIST_VIRTUAL_CHECK").is_ok_and(|value| value == "off"),
            timeout: Duration::from_secs(number("TPU_DIST_VIRTUAL_TIMEOUT", Some(1800))?.into()),
        })
    }

    pub fn get() -> Result<&'static Self> {
        static JOB: LazyLock<Result<Job>> = LazyLock::new(Job::from_environment);
        JOB.as_ref().map_err(|error| error.to_string().into())
    }

    pub fn rank_of(&self, id: DeviceId) -> Result<WorldRank> {
        let rank = self.devices.iter().position(|device| device.id == id.0);
        Ok(WorldRank(rank.ok_or_else(|| format!("{} has no device {id}", self.topology.slice()))? as u32))
    }

    /// The devices of a module that names none.
    pub fn default_assignment(&self, count: usize) -> Result<Vec<DeviceId>> {
        let devices = self.devices.get(..count).ok_or_else(|| {
            format!("the module needs {count} devices, and there are {}", self.devices.len())
        })?;
        Ok(devices.iter().map(|device| DeviceId(device.id)).collect())
    }
}
