use std::fmt;

use crate::{Error, Slice};

/// In a multi-slice job, libtpu numbers slice `s` from `(s + 1)` times this.
const SLICE_ID_STRIDE: u32 = 100_000;
/// Bounds on a job, so that a mistyped count is refused before anything is allocated.
const MAX_DEVICES: u32 = 1 << 20;
const MAX_SLICES: u32 = 4096;

/// One device, as libtpu describes it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Device {
    /// The PJRT device id, which need not equal the rank.
    pub id: u32,
    /// The index of its slice.
    pub slice: u32,
    /// The index of its host, counted over the whole job.
    pub host: u32,
    /// The position of its chip within the slice.
    pub coords: [u32; 3],
    /// Which of its chip's devices it is.
    pub core: u32,
}

/// The devices of a job: equal slices joined by DCN.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Topology {
    slice: Slice,
    slices: u32,
}

impl Topology {
    /// `slices` copies of `slice`: at most 4,096 of them, with at most 2^20 devices in all.
    pub fn new(slice: Slice, slices: u32) -> Result<Self, Error> {
        let most = (MAX_DEVICES / slice.device_count()).min(MAX_SLICES);
        if !(1..=most).contains(&slices) {
            return Err(Error::SliceCount { asked: slices, most });
        }
        Ok(Self { slice, slices })
    }

    /// The shape that every slice has.
    pub fn slice(&self) -> Slice {
        self.slice
    }

    /// The number of slices.
    pub fn slices(&self) -> u32 {
        self.slices
    }

    /// Devices in all slices: the world size.
    pub fn device_count(&self) -> u32 {
        self.slice.device_count() * self.slices
    }

    /// Every device in rank order: slice by slice, then host by host, with x changing fastest.
    pub fn devices(&self) -> Vec<Device> {
        (0..self.device_count()).map(|rank| self.device(rank)).collect()
    }

    /// The rank that [`devices`](Self::devices) gives to this place.
    pub(crate) fn rank_at(&self, slice: u32, coords: [u32; 3], core: u32) -> u32 {
        let (dims, tile) = (self.slice.dims(), self.slice.host_dims());
        let host = ravel([0, 1, 2].map(|a| coords[a] / tile[a]), [0, 1, 2].map(|a| dims[a] / tile[a]));
        let chip = host * self.slice.chips_per_host() + ravel([0, 1, 2].map(|a| coords[a] % tile[a]), tile);
        slice * self.slice.device_count() + chip * self.slice.generation().devices_per_chip() + core
    }

    fn device(&self, rank: u32) -> Device {
        let (dims, tile) = (self.slice.dims(), self.slice.host_dims());
        let per_chip = self.slice.generation().devices_per_chip();
        let (slice, host) = (rank / self.slice.device_count(), rank / self.slice.devices_per_host());
        let host_at = unravel(host % self.slice.hosts(), [0, 1, 2].map(|axis| dims[axis] / tile[axis]));
        let chip_at = unravel(rank % self.slice.devices_per_host() / per_chip, tile);
        let coords = [0, 1, 2].map(|axis| host_at[axis] * tile[axis] + chip_at[axis]);
        let core = rank % per_chip;
        let chip = ravel(coords, dims);
        let first_id = if self.slices > 1 { (slice + 1) * SLICE_ID_STRIDE } else { 0 };
        Device { id: first_id + chip * per_chip + core, slice, host, coords, core }
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.slices {
            1 => self.slice.fmt(f),
            slices => write!(f, "{slices} x {}", self.slice),
        }
    }
}

fn ravel(at: [u32; 3], [x, y, _]: [u32; 3]) -> u32 {
    at[0] + x * (at[1] + y * at[2])
}

fn unravel(index: u32, [x, y, _]: [u32; 3]) -> [u32; 3] {
    [index % x, index / x % y, index / (x * y)]
}
