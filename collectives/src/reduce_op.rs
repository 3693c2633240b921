//! Reductions, and the element types that each one suits.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{DType, Error};

/// How the ranks' values are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ReduceOp {
    /// The sum. Integers wrap; for `bool` it is a logical or.
    Sum,
    /// The mean, which never overflows where it fits. Integers round toward zero.
    Avg,
    /// The product. For `bool` it is a logical and.
    Product,
    /// The least value, or NaN if any is NaN.
    Min,
    /// The greatest value, or NaN if any is NaN.
    Max,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
    /// The sum after each rank's values are multiplied by that rank's own factor.
    PremulSum,
}

impl ReduceOp {
    /// Every reduction.
    pub const ALL: &[ReduceOp] = {
        use ReduceOp::*;
        &[Sum, Avg, Product, Min, Max, And, Or, Xor, PremulSum]
    };

    /// PyTorch's name, in lower case.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Avg => "avg",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::And => "band",
            Self::Or => "bor",
            Self::Xor => "bxor",
            Self::PremulSum => "premul_sum",
        }
    }

    /// The reduction to carry out on `dtype`: `self`, or its logical twin for `bool`.
    pub fn resolve(self, dtype: DType) -> Result<ReduceOp, Error> {
        use ReduceOp::*;
        let resolved = match (self, dtype) {
            // This type holds only powers of two, as scales for other tensors.
            (_, DType::F8E8M0Fnu) | (Avg, DType::Bool) => None,
            (Sum | Max, DType::Bool) => Some(Or),
            (Product | Min, DType::Bool) => Some(And),
            (And | Or | Xor, _) if dtype.is_float() => None,
            (PremulSum, _) if !dtype.is_float() || dtype.is_fp8() => None,
            _ => Some(self),
        };
        resolved.ok_or(Error::Meaningless { op: self, dtype: dtype.name() })
    }

    /// Refuses a reduction that cannot treat the real and imaginary parts separately.
    pub fn check_complex(self) -> Result<(), Error> {
        match self {
            Self::Sum | Self::Avg | Self::PremulSum => Ok(()),
            op => Err(Error::Meaningless { op, dtype: "complex" }),
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The `(weight, divisor)` that average `count` floats as `sum(weight * x) / divisor`.
///
/// The weight is a power of two, so the result has the bits of `sum(x) / count` unless that sum overflows or
/// a weighted value is subnormal.
pub fn average_scale(count: usize) -> (f64, f64) {
    let weight = 1.0 / count.next_power_of_two() as f64;
    (weight, count as f64 * weight)
}
