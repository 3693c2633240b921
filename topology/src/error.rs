use crate::Generation;

/// Why a name or a shape describes no TPU topology, or no mesh on it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The text is not a slice name.
    #[error(
        "unknown slice {0:?}: write a generation (v4, v5e, v5p, v6e, tpu7x, 8t, 8i) and a shape, \
         such as v5e:2x2 or v5p:2x2x4, or a Cloud name, such as v6e-8 or v5litepod-16"
    )]
    UnknownName(String),
    /// The generation is not built in that shape or size.
    #[error("there is no {generation} slice of {asked}: {reason}")]
    NoSuchSlice {
        /// The generation that was named.
        generation: Generation,
        /// The shape or size that was asked for.
        asked: String,
        /// The rule that it breaks.
        reason: String,
    },
    /// There are no slices, or too many.
    #[error("a job has from 1 to {most} slices of this size, not {asked}")]
    SliceCount {
        /// The number that was asked for.
        asked: u32,
        /// The largest number allowed.
        most: u32,
    },
    /// The mesh does not fit the topology.
    #[error("{0}")]
    BadMesh(String),
    /// A job's devices are not those of whole, equal slices.
    #[error("the job's devices do not form whole slices: {0}")]
    BadDevices(String),
}
