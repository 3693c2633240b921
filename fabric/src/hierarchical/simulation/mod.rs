//! The real schedules on a simulated network: their results on any layout, and their costs at the size of a pod.

mod budgets;
mod network;
mod results;
mod rounding;

use tpu_dist_collectives::{DType, ReduceOp};

use crate::{Reduction, Region};

/// Differs from rank to rank, and from element to element.
fn value(rank: usize, index: usize) -> i32 {
    ((rank * 7919 + index * 104_729 + rank * index) % 2003) as i32 - 1000
}

fn bytes(values: impl Iterator<Item = i32>) -> Vec<u8> {
    values.flat_map(i32::to_le_bytes).collect()
}

fn sum() -> Reduction {
    Reduction::new(DType::I32, ReduceOp::Sum).unwrap()
}

fn cut(bytes: &mut [u8], lens: impl IntoIterator<Item = usize>) -> Vec<Region<'_>> {
    Region::from(bytes).split(lens).collect()
}
