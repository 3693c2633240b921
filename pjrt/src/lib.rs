//! A safe client for PJRT plugins: libtpu, OpenXLA's CPU plugin, or the virtual slice.
//!
//! [`Plugin`] loads one. [`Client`] compiles modules and runs them on [`Buffer`]s, and [`Target`] compiles
//! for a slice that is not there.
//!
//! ```
//! use tpu_dist_pjrt::{Error, Plugin};
//!
//! match Plugin::load("/no/such/libtpu.so") {
//!     Ok(plugin) => println!("{} devices", plugin.client(&[])?.devices()?.len()),
//!     Err(error) => assert!(error.to_string().contains("cannot load the PJRT plugin /no/such/libtpu.so")),
//! }
//! # Ok::<(), Error>(())
//! ```

mod buffer;
mod client;
pub mod cross_host;
mod options;
mod plugin;
pub mod proto;
mod target;
mod transfer;
mod value;

use std::path::PathBuf;

pub use buffer::{Buffer, buffer_type};
pub use client::{Client, Device, Executable};
pub use options::{CompileOptions, Program};
/// The raw C interface, for code that implements a plugin.
pub use pjrt_sys as sys;
pub use plugin::{Plugin, raw_slice};
pub use target::Target;
pub use value::Value;

/// Why a call into a plugin failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The file is missing, or is no PJRT plugin.
    #[error("cannot load the PJRT plugin {}: {reason}", path.display())]
    Load {
        /// The file.
        path: PathBuf,
        /// What the loader said.
        reason: String,
    },
    /// The plugin speaks a version of the interface that this client does not.
    #[error(
        "the PJRT plugin {} has API version {major}.{minor}, but 0.{} or a later 0.x is needed; upgrade it",
        path.display(),
        sys::PJRT_API_MINOR
    )]
    Version {
        /// The file.
        path: PathBuf,
        /// Its major version.
        major: i32,
        /// Its minor version.
        minor: i32,
    },
    /// The plugin refused a call, or the call's arguments were wrong.
    #[error("{function}: {message}")]
    Call {
        /// The PJRT function.
        function: &'static str,
        /// The reason.
        message: String,
    },
}
