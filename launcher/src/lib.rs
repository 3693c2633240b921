//! `tpurun`, a drop-in torchrun that knows TPUs. With default features off, the crate is only
//! [`tpu_variables`], for other launchers to call.
//!
//! ```
//! use tpu_dist_launcher::{DEFAULT_BASE_PORT, TpuJob, tpu_variables};
//! use tpu_dist_topology::Topology;
//!
//! let job = TpuJob {
//!     topology: Topology::new("v5p:1x2x1".parse()?, 2)?,
//!     slice_hosts: &["second".to_owned(), "second".to_owned()],
//!     first_host: "first",
//!     base_port: DEFAULT_BASE_PORT,
//!     virtual_slice: None,
//! };
//! let variables = tpu_variables(&job, 3)?;
//! assert!(variables.contains(&("MEGASCALE_SLICE_ID", Some("1".into()))));
//! assert!(variables.contains(&("TORCH_TPU_SLICEBUILDER_ADDRESSES", Some("second:8070,second:8071".into()))));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A launch goes through the modules in this order: `flags` and `discovery` give a `plan`; the `agent`
//! meets the other hosts (`rendezvous` decides, `net` carries), starts the workers (`process`), labels
//! what they write (`output`) and ends with a `summary`.

mod tpu_env;

pub use tpu_env::{DEFAULT_BASE_PORT, TpuJob, TpuJobError, VirtualSlice, tpu_variables};

#[cfg(feature = "tpurun")]
mod agent;
#[cfg(feature = "tpurun")]
mod command;
#[cfg(feature = "tpurun")]
mod discovery;
#[cfg(feature = "tpurun")]
mod flags;
#[cfg(feature = "tpurun")]
mod net;
#[cfg(feature = "tpurun")]
mod output;
#[cfg(feature = "tpurun")]
mod plan;
#[cfg(feature = "tpurun")]
mod process;
#[cfg(feature = "tpurun")]
mod rendezvous;
#[cfg(feature = "tpurun")]
mod summary;
#[cfg(feature = "tpurun")]
mod text;

#[cfg(feature = "tpurun")]
pub use command::tpurun;
