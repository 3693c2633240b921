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
//! what they write (`output`) and ends with a `summary`, for which it reads their `flight` records.

mod tpu_env;

pub use tpu_env::{DEFAULT_BASE_PORT, TpuJob, TpuJobError, VirtualSlice, tpu_variables};

#[cfg(feature = "agent")]
mod agent;
#[cfg(feature = "agent")]
mod command;
#[cfg(feature = "agent")]
mod discovery;
#[cfg(feature = "agent")]
mod endpoint;
#[cfg(feature = "agent")]
mod flags;
#[cfg(feature = "agent")]
mod flight;
#[cfg(feature = "agent")]
mod net;
#[cfg(feature = "agent")]
mod output;
#[cfg(feature = "agent")]
mod plan;
#[cfg(feature = "agent")]
mod process;
#[cfg(feature = "agent")]
mod rendezvous;
#[cfg(feature = "agent")]
mod summary;
#[cfg(feature = "agent")]
mod text;

#[cfg(feature = "agent")]
pub use command::tpurun;
#[cfg(feature = "agent")]
pub use plan::{Core, has_tpus, install_command, slice_of_this_host};
