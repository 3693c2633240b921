use std::fmt;

use crate::{Error, Generation};

/// Chips of one generation joined by ICI. Parse one from its name; it displays as its canonical name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Slice {
    generation: Generation,
    dims: [u32; 3],
    twisted: bool,
}

impl Slice {
    /// A slice of `dims` chips along x, y and z, if the generation can have that shape.
    pub fn new(generation: Generation, dims: [u32; 3], twisted: bool) -> Result<Self, Error> {
        let slice = Self { generation, dims, twisted };
        match slice.broken_rule() {
            None => Ok(slice),
            Some(reason) => {
                Err(Error::NoSuchSlice { generation, asked: format!("shape {}", slice.shape()), reason })
            }
        }
    }

    fn broken_rule(&self) -> Option<String> {
        let [x, y, z] = self.dims;
        let most = self.generation.max_chips();
        let mut sorted = self.dims;
        sorted.sort_unstable();
        let [short, middle, long] = sorted;
        let rule = if short == 0 {
            "every dimension must be at least 1"
        } else if x.saturating_mul(y).saturating_mul(z) > most {
            return Some(format!("a whole pod has {most} chips"));
        } else if self.generation.axes() == 2 && z != 1 {
            "its shapes have 2 dimensions, such as 2x4"
        } else if self.generation == Generation::Tpu8i && (x > 4 || y > 8 || z > 36) {
            "its shape is chips per board (up to 4) x boards per group (up to 8) x groups (up to 36)"
        } else if self.generation != Generation::Tpu8i && [x, y].iter().any(|&n| n > 1 && n % 2 == 1) {
            "a host holds 2x2 chips, so the first two dimensions are 1 or even"
        } else if self.twisted
            && !(self.wrap() == [true; 3] && long == 2 * short && (middle == short || middle == long))
        {
            "a twisted torus is k x k x 2k or k x 2k x 2k with k a multiple of 4, such as 4x4x8"
        } else {
            return None;
        };
        Some(rule.to_owned())
    }

    fn shape(&self) -> String {
        let twist = if self.twisted { "_twisted" } else { "" };
        match self.dims {
            [x, y, 1] if self.generation.axes() == 2 => format!("{x}x{y}{twist}"),
            [x, y, z] => format!("{x}x{y}x{z}{twist}"),
        }
    }

    /// The kind of chip.
    pub fn generation(&self) -> Generation {
        self.generation
    }

    /// Chips along x, y and z. A 2-D slice has z = 1.
    pub fn dims(&self) -> [u32; 3] {
        self.dims
    }

    /// Whether the wraparound links are twisted.
    pub fn twisted(&self) -> bool {
        self.twisted
    }

    /// Which axes close into a ring.
    pub fn wrap(&self) -> [bool; 3] {
        match self.generation {
            Generation::V5e | Generation::V6e => self.dims.map(|length| length == 16),
            Generation::Tpu8i => [self.dims[0] == 4, false, false],
            // Optical switches close the rings, and they join whole 4x4x4 cubes only.
            _ => [self.dims.iter().all(|length| length % 4 == 0); 3],
        }
    }

    /// Whether a group of all devices must be listed in the order of their ids: on 3-D slices from 4x4x4 up. In other
    /// orders libtpu 0.0.55 made all-reduces of its all-gathers and reduce-scatters, on v5p and tpu7x.
    pub fn needs_id_order(&self) -> bool {
        self.generation != Generation::Tpu8i && self.dims.iter().all(|&length| length >= 4)
    }

    /// The block of chips that one host holds.
    pub fn host_dims(&self) -> [u32; 3] {
        let [x, y, _] = self.dims;
        match self.generation {
            Generation::V5e | Generation::V6e if self.chips() <= 8 => self.dims,
            Generation::Tpu8i => [x, 1, 1],
            _ => [x.min(2), y.min(2), 1],
        }
    }

    /// Chips in the slice.
    pub fn chips(&self) -> u32 {
        self.dims.iter().product()
    }

    /// Chips on each host.
    pub(crate) fn chips_per_host(&self) -> u32 {
        self.host_dims().iter().product()
    }

    /// Hosts in the slice.
    pub fn hosts(&self) -> u32 {
        self.chips() / self.chips_per_host()
    }

    /// Devices, and so ranks, in the slice.
    pub fn device_count(&self) -> u32 {
        self.chips() * self.generation.devices_per_chip()
    }

    /// Devices on each host.
    pub fn devices_per_host(&self) -> u32 {
        self.device_count() / self.hosts()
    }

    /// The value of `TORCH_TPU_TOPOLOGY`: `2,4,1`, with a fourth part where a chip holds two devices.
    pub fn torch_tpu_topology(&self) -> String {
        let [x, y, z] = self.dims;
        match self.generation.devices_per_chip() {
            1 => format!("{x},{y},{z}"),
            devices => format!("{x},{y},{z},{devices}"),
        }
    }
}

impl fmt::Display for Slice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.generation, self.shape())
    }
}
