//! Compiles modules with the real TPU compiler, libtpu, on a machine that has no TPU.
//!
//! libtpu aborts on some modules, so a [`Compiler`] keeps it in a child process, which calls [`serve`].
//! [`suite`] gives every kind of module that the process group can launch.
//!
//! ```
//! use tpu_dist_check::suite;
//! use tpu_dist_topology::{MeshRequest, Topology};
//!
//! let topology = Topology::new("v5e:2x4".parse()?, 1)?;
//! let cases = suite(topology, Some(&topology.place(&MeshRequest::new([2, 4]))?))?;
//! assert!(cases.iter().any(|case| case.name == "axis 1: reduce_scatter avg, coalesced"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod compiler;
mod schedule;
mod suite;
mod wire;
mod worker;

pub use compiler::{Compiler, Setup};
pub use schedule::{Schedule, Transfer};
pub use suite::{Case, suite};
pub use wire::{MAX_MODULE_BYTES, Verdict};
pub use worker::serve;

/// Why a module could not be put to the compiler. A refusal is a [`Verdict`], not an error.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// libtpu did not load, or does not know the slice.
    #[error("libtpu cannot compile for {target}: {reason}")]
    Start {
        /// The topology's name.
        target: String,
        /// What went wrong.
        reason: String,
    },
    /// The module is larger than [`MAX_MODULE_BYTES`].
    #[error("the module is larger than {} MiB", MAX_MODULE_BYTES >> 20)]
    TooLarge,
    /// The caller gave up.
    #[error("interrupted")]
    Interrupted,
    /// The child process or its files could not be handled.
    #[error("cannot run the compiler's process: {0}")]
    Io(#[from] std::io::Error),
}
