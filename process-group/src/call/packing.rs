//! Fits a call into a module that is the same on every rank.

use std::sync::Arc;

use tpu_dist_collectives::{Collective, Op, TensorType};

use crate::call::Checked;
use crate::call::Kind;
use crate::call::splits::Splits;

/// One parameter of a module, and its result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    /// Which of the call's items it carries. Items with no elements have no slot.
    pub item: usize,
    /// The parameter's type. It holds the item's input parts, in order; zeros if the member has none.
    pub ty: TensorType,
    /// If the parts differ in length, the number of elements that each is padded to. The result is padded alike; or,
    /// if it is one part, at its end. Parts that travel with no padding are given as one part on each side.
    pub width: Option<usize>,
    /// The elements in each part that this member gives.
    pub given: Vec<usize>,
    /// The elements in each part that it takes; none if it has no output.
    pub taken: Vec<usize>,
}

impl Slot {
    /// An item with all its parts as one on each side, in a parameter of type `ty`.
    pub(crate) fn joined(checked: &Checked, item: usize, ty: TensorType) -> Self {
        let counts = &checked.counts[item];
        let [given, taken] = [&counts.given, &counts.taken].map(|parts| vec![parts.iter().sum()]);
        Self { item, width: Some(ty.count()), ty, given, taken }
    }
}

/// How a call's tensors map to a module's parameters and results.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packing {
    /// The operation on the device.
    pub op: Op,
    /// The parameters.
    pub slots: Arc<[Slot]>,
    digest: u128,
}

fn op(kind: Kind) -> Op {
    match kind {
        Kind::AllReduce(op) | Kind::Reduce(op, _) => Op::AllReduce(op),
        Kind::Broadcast(_) => Op::Broadcast,
        Kind::AllGather | Kind::Gather(_) => Op::AllGather,
        Kind::Scatter(_) => Op::Scatter,
        Kind::ReduceScatter(op) => Op::ReduceScatter(op),
        Kind::AllToAll => Op::AllToAll,
        Kind::Barrier => Op::Barrier,
    }
}

impl Packing {
    pub(crate) fn of_slots(op: Op, slots: impl IntoIterator<Item = Slot>) -> Self {
        let slots: Arc<[Slot]> = slots.into_iter().collect();
        let digest = crate::call::digest((op, slots.iter().map(|slot| &slot.ty).collect::<Vec<_>>()));
        Self { op, slots, digest }
    }

    /// `layout` gives an item's shape for one part, and the width if that is padded.
    fn build(checked: &Checked, size: usize, layout: impl Fn(usize) -> (Vec<usize>, Option<usize>)) -> Self {
        let op = op(checked.call.kind);
        let slot = |(index, (item, counts)): (usize, (&crate::call::Item, &crate::call::Counts))| {
            let (mut shape, width) = layout(index);
            if matches!(op, Op::ReduceScatter(_) | Op::Scatter | Op::AllToAll) {
                shape.resize(shape.len().max(1), 1);
                shape[0] *= size;
            }
            Slot {
                item: index,
                ty: TensorType::new(item.dtype, shape),
                width,
                given: counts.given.clone(),
                taken: counts.taken.clone(),
            }
        };
        let slots = checked.call.items.iter().zip(&checked.counts).enumerate().map(slot);
        Self::of_slots(op, slots.filter(|slot| slot.ty.count() > 0))
    }

    pub(crate) fn new(checked: &Checked, size: usize, splits: Option<Splits>) -> Self {
        Self::build(checked, size, |index| {
            let (own, all) = checked.sides(&checked.call.items[index]);
            let padded = |width| (vec![width], Some(width));
            match (splits, all.uneven(), own.first()) {
                (None, None, shape) => (shape.to_vec(), None),
                (None, Some(shapes), _) => {
                    padded(shapes.iter().map(|shape| crate::call::count(shape)).max().unwrap_or(0))
                }
                (Some(Splits { uniform: true, .. }), _, [first, rest @ ..]) if first.is_multiple_of(size) => {
                    ([&[first / size], rest].concat(), None)
                }
                (Some(Splits { even: true, longest, .. }), ..) => (vec![longest], None),
                // Buckets that double keep the number of modules small, and waste less than half.
                (Some(Splits { longest, row, .. }), ..) => {
                    padded(longest.div_ceil(row).next_power_of_two() * row)
                }
            }
        })
    }

    /// The elements per part of a ragged call, as this member's group would have it.
    pub(crate) fn width(&self, size: usize) -> u64 {
        let parts = if self.op == Op::AllGather { 1 } else { size };
        self.slots.first().map_or(0, |slot| slot.ty.count() / parts) as u64
    }

    /// A ragged call that suits the `widest` of all ranks.
    pub(crate) fn for_width(checked: &Checked, size: usize, widest: u64) -> Self {
        let width = widest.max(1) as usize;
        let counts = &checked.counts[0];
        let exact = counts.given.iter().chain(&counts.taken).all(|&count| count == width);
        Self::build(checked, size, |_| (vec![width], (!exact).then_some(width)))
    }

    /// The size of the inputs or of the outputs, whichever is larger.
    pub(crate) fn bytes(&self, size: usize) -> usize {
        let given: usize = self.slots.iter().map(|slot| slot.ty.count() * slot.ty.dtype.size()).sum();
        if self.op == Op::AllGather { given * size } else { given }
    }

    /// Whether there is nothing to launch.
    pub(crate) fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.op != Op::Barrier
    }

    /// Equal where the modules are.
    pub(crate) fn digest(&self) -> u128 {
        self.digest
    }

    /// What is lowered.
    pub(crate) fn collective(&self) -> Collective {
        Collective { op: self.op, inputs: self.slots.iter().map(|slot| slot.ty.clone()).collect() }
    }
}
