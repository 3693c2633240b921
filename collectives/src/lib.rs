//! The vocabulary of collectives, and their lowering to StableHLO text. Nothing here does I/O.
//!
//! A [`Collective`] holds only what is the same on every rank, so equal collectives give the same bytes
//! everywhere. What differs between ranks, such as being the root, is an [`Operand`] of the module.
//!
//! ```
//! use tpu_dist_collectives::{Collective, DType, Op, ReduceOp, ReplicaGroups, TensorType};
//!
//! let gradients = TensorType::new(DType::BF16, [1024, 512]);
//! let collective = Collective { op: Op::AllReduce(ReduceOp::Sum), inputs: vec![gradients.clone()] };
//! let module = collective.lower(&ReplicaGroups::new(vec![vec![0, 2], vec![1, 3]])?)?;
//! assert!(module.text.contains("stablehlo.all_reduce"));
//! assert_eq!(module.outputs, [gradients]);
//! # Ok::<(), tpu_dist_collectives::Error>(())
//! ```

mod builder;
mod collective;
mod dtype;
mod forms;
mod lower;
mod permute;
mod ragged;
mod rank;
mod reduce_op;
mod reduction;
mod ring;

pub use collective::{Collective, Module, Op, Operand, ReplicaGroups, TensorType};
pub use dtype::DType;
pub use forms::Forms;
pub use permute::Permute;
pub use ragged::RaggedAllToAll;
pub use rank::{DeviceId, GroupRank, WorldRank, name_ranks};
pub use reduce_op::{ReduceOp, average_scale};
pub use ring::{Ring, RingStep};

/// Why a collective has no meaning, or no module.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The reduction is not defined for the element type.
    #[error("reduce op {} is not defined for {dtype} tensors", op.name().to_uppercase())]
    Meaningless {
        /// The reduction that was asked for.
        op: ReduceOp,
        /// The element type's name.
        dtype: &'static str,
    },
    /// The groups are not an equal split of all devices, the only form that a TPU always accepts.
    #[error("replica groups must be equal in size and list every device once, but {0}")]
    Groups(String),
    /// The inputs do not suit the operation.
    #[error("{0}")]
    Inputs(String),
}
