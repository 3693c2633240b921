use crate::Generation;

/// A chip's bandwidth. `docs/mesh.md` gives the source of each figure, and marks those that are assumed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Bandwidth {
    /// Gigabytes per second over all ICI links, both directions added up.
    pub ici_gigabytes: u32,
    /// The ICI links that share it.
    pub ici_links: u32,
    /// Gigabits per second to other slices.
    pub dcn_gigabits: u32,
}

impl Bandwidth {
    /// What one ICI link carries in one direction.
    pub fn link_bytes_per_second(&self) -> f64 {
        f64::from(self.ici_gigabytes) * 1e9 / f64::from(2 * self.ici_links)
    }

    /// What one chip sends to other slices.
    pub fn dcn_bytes_per_second(&self) -> f64 {
        f64::from(self.dcn_gigabits) * 1e9 / 8.0
    }
}

impl Generation {
    /// The bandwidth of one chip.
    pub(crate) fn bandwidth(self) -> Bandwidth {
        let (ici_gigabytes, ici_links, dcn_gigabits) = match self {
            Self::V4 => (540, 6, 50),
            Self::V5e => (400, 4, 25),
            Self::V5p => (1200, 6, 50),
            Self::V6e => (800, 4, 100),
            Self::Tpu7x => (1200, 6, 100),
            Self::Tpu8t => (2400, 6, 400),
            Self::Tpu8i => (2400, 6, 100),
        };
        Bandwidth { ici_gigabytes, ici_links, dcn_gigabits }
    }
}
