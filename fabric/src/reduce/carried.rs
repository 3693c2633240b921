//! The form in which partial results travel between hosts, so that a sum loses nothing at each hop.

use tpu_dist_collectives::{DType, ReduceOp};

use super::elements::{Element, Whole};
use super::{Kernel, Reduction, Stage, Term, dispatch};
use crate::Region;

/// A reduction, and the one that its partial results are combined with.
#[derive(Clone, Copy)]
pub(crate) struct Carried {
    dtype: DType,
    /// The same reduction: of the type that a narrow float accumulates in, and of i128 for an average of integers.
    pub carrier: Reduction,
    /// How many times as long its elements are.
    growth: usize,
}

impl Reduction {
    fn rounds_below_f32(self) -> bool {
        let is_exact = matches!(self.op, ReduceOp::Min | ReduceOp::Max);
        self.dtype.is_float() && self.dtype.size() < size_of::<f32>() && !is_exact
    }

    /// Folds partial results, whose factors have been applied.
    pub(crate) fn combine<const COUNT: usize>(self, stage: Stage, partials: [Region; COUNT], out: Region) {
        self.fold(stage, &partials.map(|data| Term { data, factor: 1.0 }), out);
    }

    /// Partial results travel in the type that a host accumulates in.
    pub(crate) fn carried(self) -> Carried {
        let (dtype, width) = (self.dtype, self.dtype.size());
        if dtype.is_integer() && self.op == ReduceOp::Avg {
            Carried { dtype, carrier: Self { is_i128: true, ..self }, growth: size_of::<i128>() / width }
        } else if self.rounds_below_f32() {
            let wide = if dtype == DType::BF16 { DType::F32 } else { DType::F64 };
            Carried { dtype, carrier: Self { dtype: wide, ..self }, growth: wide.size() / width }
        } else {
            Carried { dtype, carrier: self, growth: 1 }
        }
    }
}

impl Carried {
    pub fn is_wider(self) -> bool {
        self.growth > 1
    }

    /// The bytes that carry `len` bytes of elements.
    pub fn wide_len(self, len: usize) -> usize {
        len * self.growth
    }

    /// Puts `elements` at the start of `wide`.
    pub fn widen(self, elements: Region, wide: Region) {
        match self.is_wider() {
            true => dispatch(self.dtype, &Conversion { elements, wide, widens: true }),
            false => wide.copy_from(elements),
        }
    }

    /// Puts the results in `wide` at the start of `elements`.
    pub fn narrow(self, wide: Region, elements: Region) {
        match self.is_wider() {
            true => dispatch(self.dtype, &Conversion { elements, wide, widens: false }),
            false => elements.copy_from(wide),
        }
    }
}

/// Converts as many elements as both regions hold. They do not overlap.
struct Conversion<'a> {
    elements: Region<'a>,
    wide: Region<'a>,
    widens: bool,
}

impl Kernel for Conversion<'_> {
    #[inline(always)]
    fn integers<T: Whole>(&self) {
        self.convert(T::into, T::wrap)
    }

    #[inline(always)]
    fn floats<T: Element>(&self) {
        self.convert(T::widen, T::narrow)
    }
}

impl Conversion<'_> {
    #[inline(always)]
    fn convert<T, W>(&self, widen: impl Fn(T) -> W, narrow: impl Fn(W) -> T) {
        if self.widens { map(self.elements, self.wide, widen) } else { map(self.wide, self.elements, narrow) }
    }
}

#[inline(always)]
fn map<A, B>(source: Region, target: Region, convert: impl Fn(A) -> B) {
    let count = (source.len() / size_of::<A>()).min(target.len() / size_of::<B>());
    let (source, target) = (source.as_ptr().cast::<A>(), target.as_ptr().cast::<B>());
    for index in 0..count {
        // SAFETY: the element is inside both regions, and any bits are a valid `A`.
        unsafe { target.add(index).write_unaligned(convert(source.add(index).read_unaligned())) }
    }
}
