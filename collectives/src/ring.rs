//! The arithmetic of a collective that runs as a ring of transfers. Each module here is for one device alone.

use crate::builder::{Builder, Value};
use crate::lower::{cut_as, moved_as, reducer};
use crate::reduction::{divide_integers, integer_mean, scale, unscale};
use crate::{Collective, DType, Error, Module, Op, Operand, ReduceOp, ReplicaGroups, TensorType};

/// One tensor of a collective, cut into a block for each member of a ring.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ring {
    /// The operation.
    pub op: Op,
    /// What each member gives.
    pub input: TensorType,
    /// The number of members.
    pub size: usize,
    /// Where the parts are uneven: the rows of one block. `input` is then a buffer that holds parts back to back, and
    /// a block's index is its first row.
    pub block_rows: Option<usize>,
}

/// A module of a [`Ring`]. All but `Join` and `Begin` take the input first, and then an `i32[2]` that begins with a block's index.
/// A last parameter is the [`Module::operand`], if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RingStep {
    /// Gives that block, ready to send.
    Take,
    /// Also takes a partial result, and adds that block to it.
    Fold,
    /// The same for the last member, whose result has the input's element type.
    Finish,
    /// Makes the output of every member's block.
    Join,
    /// For uneven parts. It takes a block and its index, and gives a buffer of zeros with that block in its place.
    Begin,
    /// For uneven parts. It also takes a block, and gives the buffer with that block in its place.
    Put,
}

/// Adds the `i32[2]` parameter, and gives the index that it begins with.
fn index_parameter(b: &mut Builder) -> Value {
    let pair = b.parameter(TensorType::new(DType::I32, [2]));
    let index = b.slice(&pair, 0, 0, 1);
    b.reshape(&index, &[])
}

impl Ring {
    fn reduction(&self) -> Result<Option<ReduceOp>, Error> {
        match self.op {
            Op::AllReduce(op) | Op::ReduceScatter(op) => op.resolve(self.input.dtype).map(Some),
            _ => Ok(None),
        }
    }

    /// The input's shape as it is cut along its first dimension. Keeping the rest spares a TPU a change of layout.
    fn rows(&self) -> Vec<usize> {
        let may_overlap = matches!(self.op, Op::AllReduce(_) | Op::Broadcast);
        match self.input.shape.first() {
            Some(&rows)
                if self.op == Op::AllGather
                    || self.block_rows.is_some()
                    || rows % self.size == 0
                    || may_overlap && rows >= 8 * self.size =>
            {
                self.input.shape.clone()
            }
            _ => vec![self.input.count()],
        }
    }

    /// A finished block. If the rows do not divide among the members, the last blocks overlap those before them.
    pub fn block(&self) -> TensorType {
        let mut shape = self.rows();
        let even = if self.op == Op::AllGather { shape[0] } else { shape[0].div_ceil(self.size) };
        shape[0] = self.block_rows.unwrap_or(even);
        TensorType::new(self.input.dtype, shape)
    }

    /// What `Take` and `Fold` give, and so what travels to the next member.
    pub fn travelling(&self) -> Result<TensorType, Error> {
        Ok(self.reduction()?.map_or_else(|| self.block(), |op| self.partial(op)))
    }

    /// The module of one step.
    pub fn lower(&self, step: RingStep) -> Result<Module, Error> {
        let collective = Collective { op: self.op, inputs: vec![self.input.clone()] };
        collective.check(self.size)?;
        let members = ReplicaGroups::new(vec![(0..self.size as u32).collect()])?;
        let mut b = Builder::new(&members);
        let operand =
            collective.operand().filter(|each| matches!(each, Operand::Factor(_)) && step != RingStep::Join);
        let result = match step {
            RingStep::Join => self.join(&mut b),
            RingStep::Begin | RingStep::Put => self.put(&mut b, step),
            _ => self.fold(&mut b, step, operand)?,
        };
        let outputs = vec![result.ty.clone()];
        Ok(Module {
            text: b.finish(&format!("ring_{}", self.op.name()), &[result]),
            devices: 1,
            operand,
            outputs,
        })
    }

    fn fold(&self, b: &mut Builder, step: RingStep, operand: Option<Operand>) -> Result<Value, Error> {
        let (dtype, op) = (self.input.dtype, self.reduction()?);
        let (input, index) = (b.parameter(self.input.clone()), index_parameter(b));
        let input = b.bitcast(&input, if op.is_some() { cut_as(dtype) } else { moved_as(dtype) });
        let rows = b.reshape(&input, &self.rows());
        let block = match self.block_rows {
            Some(count) => b.rows_from(&rows, &index, count),
            None => b.rows_at(&rows, &index, self.block().shape[0]),
        };
        let block = b.bitcast(&block, dtype);
        let Some(op) = op else { return Ok(block) };

        let is_integer_mean = op == ReduceOp::Avg && dtype.is_integer();
        let partial = (step != RingStep::Take).then(|| self.partial(op)).map(|ty| b.parameter(ty));
        let factor = match operand {
            Some(Operand::Factor(dtype)) => Some(b.parameter(TensorType::new(dtype, []))),
            _ => None,
        };
        let own = if is_integer_mean {
            let wide = b.convert(&block, self.partial(op).dtype);
            let parts = ["divide", "remainder"].map(|part| divide_integers(b, &wide, part));
            b.concatenate(&parts, 0)
        } else {
            scale(b, &block, self.partial(op).dtype, op, factor.as_ref())
        };
        let Some(partial) = partial else { return Ok(own) };
        let sum = b.binary(reducer(op), &partial, &own);
        if step == RingStep::Fold {
            return Ok(sum);
        }
        let result = if is_integer_mean {
            let [quotients, remainders] =
                [0, 1].map(|half| b.slice(&sum, 0, half * block.ty.shape[0], block.ty.shape[0]));
            integer_mean(b, &quotients, &remainders)
        } else {
            unscale(b, &sum, op)
        };
        Ok(b.convert(&result, dtype))
    }

    fn put(&self, b: &mut Builder, step: RingStep) -> Value {
        let (dtype, bits) = (self.input.dtype, moved_as(self.input.dtype));
        let (buffer, index, block);
        if step == RingStep::Begin {
            (block, index) = (b.parameter(self.block()), index_parameter(b));
            buffer = b.splat(if bits.is_float() { "0.0" } else { "0" }, &TensorType::new(bits, self.rows()));
        } else {
            (buffer, index, block) =
                (b.parameter(self.input.clone()), index_parameter(b), b.parameter(self.block()));
        }
        let (buffer, block) = (b.bitcast(&buffer, bits), b.bitcast(&block, bits));
        let filled = b.put_rows(&buffer, &block, &index);
        b.bitcast(&filled, dtype)
    }

    /// A partial result. That of an integer mean is the quotients, and then the remainders.
    fn partial(&self, op: ReduceOp) -> TensorType {
        let mut ty = self.block();
        ty.shape[0] *= if op == ReduceOp::Avg && ty.dtype.is_integer() { 2 } else { 1 };
        TensorType::new(crate::reduction::summed_as(ty.dtype, op, self.size), ty.shape)
    }

    /// What `Join` takes from each member. A ring of one takes its input, and so makes a copy.
    fn joined(&self) -> TensorType {
        if self.size == 1 { self.input.clone() } else { self.block() }
    }

    fn join(&self, b: &mut Builder) -> Value {
        let (block, dtype) = (self.block(), self.input.dtype);
        let (each, is_gathered) = (block.shape[0], self.op == Op::AllGather);
        let all = if is_gathered { each * self.size } else { self.rows()[0] };
        let blocks: Vec<Value> = (0..self.size).map(|_| b.parameter(self.joined())).collect();
        let mut parts = Vec::new();
        for (start, given) in (0..all).step_by(each).zip(&blocks) {
            let bits = b.bitcast(given, moved_as(dtype));
            let (bits, len) = (b.reshape(&bits, &block.shape), each.min(all - start));
            parts.push(if len == each { bits } else { b.slice(&bits, 0, each - len, len) });
        }
        let joined = b.concatenate(&parts, 0);
        let shaped = b.reshape(&joined, &self.op.output_shape(&self.input, self.size));
        b.bitcast(&shaped, dtype)
    }
}
