//! TPU generations, slices and the devices in them. Pure: no I/O and no clock.
//!
//! ```
//! use tpu_dist_topology::{Slice, Topology};
//!
//! let slice: Slice = "v5litepod-16".parse()?;
//! assert_eq!(slice.to_string(), "v5e:4x4");
//!
//! // Ranks go host by host, and a host holds a 2x2 tile, so rank 2 is not device 2.
//! let devices = Topology::new(slice, 1)?.devices();
//! assert_eq!((devices[2].id, devices[2].coords), (4, [0, 1, 0]));
//! # Ok::<(), tpu_dist_topology::Error>(())
//! ```

mod error;
mod generation;
mod name;
mod slice;
mod topology;

pub use error::Error;
pub use generation::Generation;
pub use slice::Slice;
pub use topology::{Device, Topology};
