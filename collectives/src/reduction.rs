//! What a reduction does to each member's tensor before they are combined, and to the result afterwards.

use crate::builder::{Builder, Value};
use crate::{DType, ReduceOp, TensorType, average_scale};

/// The type in which the tensors of `size` members travel and are combined.
///
/// A partial result would be rounded at every hop, so floats narrower than f32 travel as f32 and are rounded once.
pub(crate) fn summed_as(dtype: DType, op: ReduceOp, size: usize) -> DType {
    match op {
        ReduceOp::Avg if dtype == DType::U64 => dtype,
        ReduceOp::Avg if dtype.is_integer() => DType::I64,
        _ if !dtype.is_float() || dtype == DType::F64 => dtype,
        _ if dtype.is_fp8() => DType::F32,
        ReduceOp::Min | ReduceOp::Max => dtype,
        // A pair has no partial result.
        ReduceOp::Sum | ReduceOp::Product if size <= 2 => dtype,
        _ => DType::F32,
    }
}

/// The same for a module, in which the compiler's own collective does the combining.
///
/// A plain sum of bf16 stays bf16 there, as with NCCL and torch-tpu's group: it has f32's range, and programs choose
/// it to halve their traffic. So does an average whose scaling is exact.
pub(crate) fn reduced_as(dtype: DType, op: ReduceOp, size: usize) -> DType {
    let is_plain_sum = op == ReduceOp::Sum || (op == ReduceOp::Avg && size.is_power_of_two());
    if dtype == DType::BF16 && is_plain_sum { dtype } else { summed_as(dtype, op, size) }
}

/// One member's share of any reduction but an integer mean, in the type `wire`.
pub(crate) fn scale(b: &mut Builder, x: &Value, wire: DType, op: ReduceOp, factor: Option<&Value>) -> Value {
    let x = b.convert(x, wire);
    match (op, factor) {
        (ReduceOp::Avg, _) => {
            b.binary_with("multiply", &x, &format!("{:.17e}", average_scale(b.group_size()).0))
        }
        (ReduceOp::PremulSum, Some(factor)) => {
            let factor = b.convert(factor, x.ty.dtype);
            let factor = b.spread(&factor, &x.ty.shape);
            b.binary("multiply", &x, &factor)
        }
        _ => x,
    }
}

/// The result from the combined shares, still in their type.
pub(crate) fn unscale(b: &mut Builder, sum: &Value, op: ReduceOp) -> Value {
    let (_, divisor) = average_scale(b.group_size());
    if op != ReduceOp::Avg || divisor == 1.0 {
        return sum.clone();
    }
    // XLA would multiply by the reciprocal of a constant, which can change the last bit.
    let divisor = b.splat(&format!("{divisor:.17e}"), &TensorType::new(sum.ty.dtype, []));
    let divisor = b.unary("optimization_barrier", &divisor, divisor.ty.clone());
    let divisor = b.spread(&divisor, &sum.ty.shape);
    b.binary("divide", sum, &divisor)
}

/// The `divide` or the `remainder` by the group's size. An integer mean sums the two apart, so no sum overflows.
pub(crate) fn divide_integers(b: &mut Builder, x: &Value, part: &str) -> Value {
    b.binary_with(part, x, &b.group_size().to_string())
}

/// The mean, rounded toward zero, from those two sums.
pub(crate) fn integer_mean(b: &mut Builder, quotients: &Value, remainders: &Value) -> Value {
    let carry = divide_integers(b, remainders, "divide");
    let mean = b.binary("add", quotients, &carry);
    if mean.ty.dtype == DType::U64 {
        return mean;
    }
    // A leftover of the opposite sign means that `mean` is one step too far from zero.
    let leftover = divide_integers(b, remainders, "remainder");
    let [sign, pull] = [&mean, &leftover].map(|value| b.unary("sign", value, value.ty.clone()));
    let product = b.binary("multiply", &sign, &pull);
    let zero = b.splat("0", &mean.ty);
    let opposed = b.compare("LT", &product, &zero);
    let nearer = b.binary("add", &mean, &pull);
    b.select(&opposed, &nearer, &mean)
}
