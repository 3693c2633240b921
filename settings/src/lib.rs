//! Every environment variable that tpu-dist reads or sets, and the rules by which it is read.
//!
//! [`vars`] is the table. Each row is a [`Setting`], whose [`form`] gives its type. An [`Env`] holds the values.
//! [`rank_variables`] goes the other way: it gives the variables of the rank at a [`Place`].
//!
//! ```
//! use tpu_dist_settings::{Env, vars};
//!
//! let env = Env::from_iter([("WORLD_SIZE", " 4\n"), ("RANK", ""), ("MASTER_PORT", "http")]);
//! assert_eq!(env.get(vars::WORLD_SIZE)?, Some(4));
//! assert_eq!(env.get(vars::RANK)?, None);
//! assert!(env.value(vars::TPU_DIST_ENCRYPT)?);
//! assert_eq!(
//!     env.get(vars::MASTER_PORT).unwrap_err().to_string(),
//!     r#"MASTER_PORT must be a port, from 0 to 65535, not "http""#
//! );
//! # Ok::<(), tpu_dist_settings::Error>(())
//! ```

mod audit;
mod choices;
mod env;
pub mod form;
mod place;
mod setting;
pub mod vars;

pub use audit::{check, describe_unknown, unknown_names};
pub use choices::{FormChoice, Handshake, Subgroups, TransferSizes};
pub use env::Env;
pub use place::{
    Attempt, Changes, MEGASCALE_PORT, OneOf, Place, PlaceError, Tpus, VirtualSlice, rank_variables,
};
pub use setting::{Error, Row, Setting};
