//! Lowers a collective to operations that libtpu compiles.

use std::collections::BTreeMap;

use crate::builder::{Builder, Value};
use crate::forms::LANES;
use crate::reduction::{divide_integers, integer_mean, reduced_as, scale, unscale};
use crate::{Collective, DType, Error, Module, Op, Operand, ReduceOp, ReplicaGroups, TensorType};

impl Op {
    /// The name that modules and messages use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::AllReduce(_) => "all_reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Broadcast => "broadcast",
            Self::Scatter => "scatter",
            Self::Barrier => "barrier",
        }
    }

    /// How many blocks the input and the output hold, in a group of `size`.
    const fn blocks(self, size: usize) -> (usize, usize) {
        match self {
            Self::AllReduce(_) | Self::Broadcast | Self::Barrier => (1, 1),
            Self::AllGather => (1, size),
            Self::ReduceScatter(_) | Self::Scatter => (size, 1),
            Self::AllToAll => (size, size),
        }
    }

    /// The result's shape. The later dimensions stay where they can, which spares a TPU a change of layout.
    pub(crate) fn output_shape(self, input: &TensorType, size: usize) -> Vec<usize> {
        let (blocks_in, blocks_out) = self.blocks(size);
        match input.shape.split_first() {
            _ if blocks_in == blocks_out => input.shape.clone(),
            Some((first, rest)) if first % blocks_in == 0 => {
                [&[first / blocks_in * blocks_out], rest].concat()
            }
            _ => vec![input.count() / blocks_in * blocks_out],
        }
    }
}

impl Collective {
    /// The module that every device of `groups` runs for this collective.
    pub fn lower(&self, groups: &ReplicaGroups) -> Result<Module, Error> {
        self.check(groups.group_size())?;
        let mut b = Builder::new(groups);
        let inputs: Vec<Value> = self.inputs.iter().map(|ty| b.parameter(ty.clone())).collect();
        let operand = self.operand();
        let extra = operand.map(|operand| match operand {
            Operand::RankAndRoot => b.parameter(TensorType::new(DType::I32, [2])),
            Operand::Factor(dtype) => b.parameter(TensorType::new(dtype, [])),
        });

        let mut by_dtype: BTreeMap<DType, Vec<usize>> = BTreeMap::new();
        for (index, input) in self.inputs.iter().enumerate() {
            by_dtype.entry(input.dtype).or_default().push(index);
        }
        let mut results = inputs.clone();
        for indices in by_dtype.values() {
            let batch: Vec<Value> = indices.iter().map(|&index| inputs[index].clone()).collect();
            for (&index, result) in indices.iter().zip(lower_batch(&mut b, self.op, &batch, extra.as_ref())?)
            {
                results[index] = result;
            }
        }
        if self.op == Op::Barrier {
            // The count comes from the operand: a compiler may fold an all_reduce of a constant away.
            let rank_and_root = b.slice(extra.as_ref().expect("a barrier has its rank and root"), 0, 0, 1);
            let zero = b.splat("0", &rank_and_root.ty);
            let present = b.compare("GE", &rank_and_root, &zero);
            let present = b.convert(&present, DType::I32);
            results.push(b.all_reduce(&present, "add"));
        }
        let outputs = results.iter().map(|result| result.ty.clone()).collect();
        Ok(Module { text: b.finish(self.op.name(), &results), devices: groups.devices(), operand, outputs })
    }

    pub(crate) fn operand(&self) -> Option<Operand> {
        match self.op {
            Op::Broadcast | Op::Scatter | Op::Barrier => Some(Operand::RankAndRoot),
            Op::AllReduce(ReduceOp::PremulSum) | Op::ReduceScatter(ReduceOp::PremulSum) => {
                let wide = self.inputs.iter().any(|input| input.dtype == DType::F64);
                Some(Operand::Factor(if wide { DType::F64 } else { DType::F32 }))
            }
            _ => None,
        }
    }

    pub(crate) fn check(&self, size: usize) -> Result<(), Error> {
        let name = self.op.name();
        if self.inputs.is_empty() != (self.op == Op::Barrier) {
            return Err(Error::Inputs(format!("{name} cannot take {} tensors", self.inputs.len())));
        }
        let (blocks, _) = self.op.blocks(size);
        match self.inputs.iter().find(|input| input.count() == 0 || input.count() % blocks != 0) {
            Some(input) => {
                Err(Error::Inputs(format!("{name} cannot cut {input} into {blocks} non-empty parts")))
            }
            None => Ok(()),
        }
    }
}

/// Floats that only move travel as integers, since a compiler may widen a float and so change a NaN.
/// A TPU emulates f64, and cannot take its bits.
pub(crate) fn moved_as(dtype: DType) -> DType {
    if dtype.is_float() && dtype != DType::F64 { dtype.bits() } else { dtype }
}

/// The type in which the tensors of a reduction are cut and joined. XLA does that to fp8 in f16, and the way back
/// changes the smallest values of e5m2fnuz.
pub(crate) fn cut_as(dtype: DType) -> DType {
    if dtype.is_fp8() { dtype.bits() } else { dtype }
}

/// Lowers tensors of one type as one transfer. They are joined, since a TPU refuses several operands.
fn lower_batch(
    b: &mut Builder,
    op: Op,
    inputs: &[Value],
    extra: Option<&Value>,
) -> Result<Vec<Value>, Error> {
    let (dtype, size) = (inputs[0].ty.dtype, b.group_size());
    let (blocks, _) = op.blocks(size);
    let moves = !matches!(op, Op::AllReduce(_) | Op::ReduceScatter(_));
    let wire = match inputs {
        // It is then one transfer, with no cutting or joining that could touch a bit.
        [only] if op == Op::AllGather && b.forms().is_bare(&only.ty, size) => dtype,
        _ if moves => moved_as(dtype),
        _ => cut_as(dtype),
    };
    let inputs: Vec<Value> = inputs.iter().map(|input| b.bitcast(input, wire)).collect();

    let joined = match &inputs[..] {
        [only] if only.ty.shape.first().is_some_and(|first| first % blocks == 0) => only.clone(),
        [only] => b.reshape(only, &[only.ty.count()]),
        several => {
            let rows: Vec<Value> =
                several.iter().map(|x| b.reshape(x, &[blocks, x.ty.count() / blocks])).collect();
            b.concatenate(&rows, 1)
        }
    };
    let result = match (op, extra) {
        (Op::AllReduce(reduce) | Op::ReduceScatter(reduce), _) => {
            let (joined, scatter) = (b.bitcast(&joined, dtype), matches!(op, Op::ReduceScatter(_)));
            let reduced = lower_reduction(b, &joined, reduce.resolve(dtype)?, scatter, extra);
            b.bitcast(&reduced, wire)
        }
        (Op::AllGather, _) => b.all_gather(&joined),
        (Op::AllToAll, _) => b.all_to_all(&joined),
        (_, rank_and_root) => lower_from_root(
            b,
            &joined,
            op == Op::Scatter,
            rank_and_root.expect("a rooted op has its rank and root"),
        ),
    };

    let mut start = 0;
    let unpack = |input: &Value| {
        let width = input.ty.count() / blocks;
        let own = if inputs.len() == 1 { result.clone() } else { b.slice(&result, 1, start, width) };
        start += width;
        let shaped = b.reshape(&own, &op.output_shape(&input.ty, size));
        b.bitcast(&shaped, dtype)
    };
    Ok(inputs.iter().map(unpack).collect())
}

/// A TPU has no broadcast. The others add integer zeros to the root's bits; f64 picks the root's block instead.
fn lower_from_root(b: &mut Builder, x: &Value, scatter: bool, rank_and_root: &Value) -> Value {
    let [own, root] = [0, 1].map(|index| {
        let entry = b.slice(rank_and_root, 0, index, 1);
        b.reshape(&entry, &[])
    });
    if x.ty.dtype == DType::F64 {
        let all = if scatter { b.all_to_all(x) } else { b.all_gather(x) };
        return b.block_at(&all, &root);
    }
    let (zero, op) = if x.ty.dtype == DType::Bool { ("false", ReduceOp::Or) } else { ("0", ReduceOp::Sum) };
    let is_root = b.compare("EQ", &own, &root);
    let zeros = b.splat(zero, &x.ty);
    let own = b.select(&is_root, x, &zeros);
    combine(b, &own, op, scatter)
}

fn lower_reduction(b: &mut Builder, x: &Value, op: ReduceOp, scatter: bool, factor: Option<&Value>) -> Value {
    let dtype = x.ty.dtype;
    let wire = reduced_as(dtype, op, b.group_size());
    let result = if op == ReduceOp::Avg && dtype.is_integer() {
        let x = b.convert(x, wire);
        let [quotients, remainders] = ["divide", "remainder"].map(|part| {
            let part = divide_integers(b, &x, part);
            combine(b, &part, ReduceOp::Sum, scatter)
        });
        integer_mean(b, &quotients, &remainders)
    } else {
        let share = scale(b, x, wire, op, factor);
        let sum = combine(b, &share, op, scatter);
        unscale(b, &sum, op)
    };
    b.convert(&result, dtype)
}

/// The StableHLO operation that combines two members' shares.
pub(crate) fn reducer(op: ReduceOp) -> &'static str {
    match op {
        ReduceOp::Sum | ReduceOp::Avg | ReduceOp::PremulSum => "add",
        ReduceOp::Product => "multiply",
        ReduceOp::Min => "minimum",
        ReduceOp::Max => "maximum",
        ReduceOp::And => "and",
        ReduceOp::Or => "or",
        ReduceOp::Xor => "xor",
    }
}

/// A reduce-scatter of `[blocks, rows, 128]`. The padding is reduced apart from the data, and then dropped.
fn reduce_scatter_tiles(b: &mut Builder, x: &Value, reducer: &str, rows: usize) -> Value {
    let (blocks, mut shape) = (b.group_size(), x.ty.shape.clone());
    let block = x.ty.count() / blocks;
    // A reshape that keeps 128 last is free, so whole rows are padded where the block has them.
    let unit: &[usize] = if block.is_multiple_of(LANES) { &[LANES] } else { &[] };
    let [len, padded_len] = [block, rows * LANES].map(|count| count / unit.iter().product::<usize>());

    let mut tiles = b.reshape(x, &[&[blocks, len], unit].concat());
    if len < padded_len {
        tiles = b.pad(&tiles, 1, padded_len);
    }
    let tiles = b.reshape(&tiles, &[blocks, rows, LANES]);
    let mut own = b.reduce_scatter(&tiles, reducer);
    if len < padded_len {
        own = b.reshape(&own, &[rows * LANES]);
        own = b.slice(&own, 0, 0, block);
    }
    shape[0] /= blocks;
    b.reshape(&own, &shape)
}

/// The reducing transfer itself.
fn combine(b: &mut Builder, x: &Value, op: ReduceOp, scatter: bool) -> Value {
    let reducer = reducer(op);
    if !scatter {
        return b.all_reduce(x, reducer);
    }
    if x.ty.dtype.size() < 8 {
        return match b.forms().tiled_rows(&x.ty, b.group_size()) {
            Some(rows) => reduce_scatter_tiles(b, x, reducer, rows),
            None => b.reduce_scatter(x, reducer),
        };
    }
    // libtpu emulates 64-bit types and has few reduce_scatters for them: swap the blocks and fold them here.
    let all = b.all_to_all(x);
    if x.ty.dtype == DType::F64 {
        // Rounding depends on the order, which a `reduce` leaves open.
        let rows = x.ty.shape[0] / b.group_size();
        let first = b.slice(&all, 0, 0, rows);
        return (1..b.group_size()).fold(first, |sum, member| {
            let block = b.slice(&all, 0, member * rows, rows);
            b.binary(reducer, &sum, &block)
        });
    }
    let identity = match (reducer, x.ty.dtype) {
        ("multiply", _) => "1",
        ("minimum" | "and", DType::U64) => "18446744073709551615",
        ("minimum", _) => "9223372036854775807",
        ("maximum", DType::I64) => "-9223372036854775808",
        ("and", _) => "-1",
        _ => "0",
    };
    b.reduce_blocks(&all, reducer, identity)
}
