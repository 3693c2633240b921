//! The values of the settings that are a choice of words.

/// When ranks compare compiled graphs, and so whether their collectives may stay fused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handshake {
    /// Never, outside `spmd_safe`.
    Off,
    /// Before a graph first runs.
    Compile,
    /// Before every launch, of a graph or of a single collective.
    Dispatch,
}

/// How a call on part of the world finds its route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subgroups {
    /// The device, if sibling groups make the same call.
    Vote,
    /// The device: the user promises that siblings always make the same calls.
    Lockstep,
    /// The host.
    Host,
}

/// Which forms collectives are lowered to: `TPU_DIST_FORMS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FormChoice {
    /// Those that libtpu is expected to keep native on the job's slice.
    Auto,
    /// The same, with a group of all devices in id order on every slice.
    Ordered,
    /// Each collective in the shape and the order that it is given.
    Plain,
}

/// Which tensors go from device to device where no module can take them: `TPU_DIST_TRANSFERS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferSizes {
    /// Those over 64 KiB.
    Large,
    /// All.
    All,
    /// None.
    Host,
}

impl TransferSizes {
    /// Up to this size a tensor is quicker through host memory, where it needs no descriptor.
    pub const SMALL_BYTES: usize = 64 << 10;

    /// Whether a tensor of this size goes from device to device.
    pub fn are_for(self, bytes: usize) -> bool {
        match self {
            Self::Large => bytes > Self::SMALL_BYTES,
            Self::All => bytes > 0,
            Self::Host => false,
        }
    }
}
