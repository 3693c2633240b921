//! What each collective must give, worked out one element at a time. An element is its bits, in a `u64`.

use half::{bf16, f16};
use tpu_dist_collectives::{DType, Op, ReduceOp};

fn mask(dtype: DType) -> u64 {
    if dtype == DType::Bool { 1 } else { u64::MAX >> (64 - 8 * dtype.size()) }
}

fn is_signed(dtype: DType) -> bool {
    dtype.name().starts_with('i')
}

fn integer(dtype: DType, bits: u64) -> i128 {
    let negative = is_signed(dtype) && bits > mask(dtype) / 2;
    i128::from(bits) - if negative { i128::from(mask(dtype)) + 1 } else { 0 }
}

pub fn float(dtype: DType, bits: u64) -> f64 {
    let (fraction_bits, bias) = match (dtype, bits) {
        (DType::F64, _) => return f64::from_bits(bits),
        (DType::F32, _) => return f32::from_bits(bits as u32).into(),
        (DType::F16, _) => return f16::from_bits(bits as u16).into(),
        (DType::BF16, _) => return bf16::from_bits(bits as u16).into(),
        (DType::F8E5M2, _) => return f16::from_bits((bits as u16) << 8).into(),
        (DType::F8E4M3Fn, 0x7f | 0xff) | (DType::F8E4M3Fnuz | DType::F8E5M2Fnuz, 0x80) => return f64::NAN,
        (DType::F8E4M3Fn, _) => (3, 7),
        (DType::F8E4M3Fnuz, _) => (3, 8),
        (DType::F8E5M2Fnuz, _) => (2, 16),
        _ => unreachable!("{dtype} has no arithmetic"),
    };
    let (exponent, fraction) = ((bits & 0x7f) as i32 >> fraction_bits, bits as i32 % (1 << fraction_bits));
    let significand = if exponent == 0 { fraction } else { fraction + (1 << fraction_bits) };
    let size = f64::from(significand) * 2f64.powi(exponent.max(1) - bias - fraction_bits);
    if bits < 0x80 { size } else { -size }
}

/// The nearest value of the type, or the even one of two.
fn rounded(dtype: DType, value: f64) -> u64 {
    let distance = |&bits: &u64| {
        let candidate = float(dtype, bits);
        let gap = if candidate.is_nan() && value.is_nan() { 0.0 } else { (candidate - value).abs() };
        (gap.to_bits(), bits % 2, candidate.is_sign_negative() != value.is_sign_negative())
    };
    match dtype {
        DType::F64 => value.to_bits(),
        DType::F32 => (value as f32).to_bits().into(),
        DType::F16 => f16::from_f64(value).to_bits().into(),
        DType::BF16 => bf16::from_f64(value).to_bits().into(),
        _ => (0..256).min_by_key(distance).unwrap(),
    }
}

/// A rank's factor for a premultiplied sum.
pub fn factor(position: usize) -> f64 {
    [0.5, -1.0, 2.0][position % 3]
}

/// An input element. Ranks give elements with the same `index` to the same reduction.
pub fn element(op: Op, dtype: DType, index: usize, with_nan: bool, random: &mut fastrand::Rng) -> u64 {
    let (any, top_bit) = (random.u64(..) & mask(dtype), mask(dtype) / 2 + 1);
    let (Op::AllReduce(reduce) | Op::ReduceScatter(reduce)) = op else {
        let signalling_nan =
            if dtype.is_float() && !dtype.is_fp8() { rounded(dtype, f64::INFINITY) + 1 } else { 0 };
        // Among floats these are -0.0, a NaN with a payload, a signalling NaN and a subnormal.
        return [top_bit, mask(dtype), signalling_nan, 1, any, any, any][random.usize(..7)];
    };
    match (dtype.is_float(), reduce, index % 8) {
        // Any sum of these overflows, but their mean does not.
        (false, _, 0) => (mask(dtype) >> u32::from(is_signed(dtype))) - any % 2,
        (false, _, 1) => top_bit | (any % 2),
        (true, ReduceOp::Avg, 0) => {
            let largest_exponent = match dtype {
                DType::F64 => 1023,
                DType::F32 | DType::BF16 => 127,
                DType::F8E4M3Fn => 8,
                DType::F8E4M3Fnuz => 7,
                _ => 15,
            };
            rounded(dtype, 2f64.powi(largest_exponent))
        }
        // Small values of both signs, whose mean has to be rounded toward zero.
        (false, _, 2..=4) => random.i64(-4..=4) as u64 & mask(dtype),
        (false, ..) => any,
        (true, _, 1) if with_nan && random.usize(..3) == 0 => rounded(dtype, f64::NAN),
        // Sums and products of the rest are exact in any order.
        (true, ReduceOp::Product, _) => rounded(dtype, [0.5, -0.5, 1.0, -1.0, 2.0, -2.0][random.usize(..6)]),
        (true, ..) => rounded(dtype, f64::from(random.i32(-8..=8)) / 2.0),
    }
}

/// `members` holds each member's position in the device assignment, and its element.
fn reduce(op: ReduceOp, dtype: DType, members: &[(usize, u64)]) -> u64 {
    let count = members.len();
    if !dtype.is_float() {
        let values = members.iter().map(|&(_, bits)| integer(dtype, bits));
        let result = match op {
            ReduceOp::Sum if dtype == DType::Bool => values.max(),
            ReduceOp::Sum => Some(values.sum()),
            ReduceOp::Avg => Some(values.sum::<i128>() / count as i128),
            ReduceOp::Product => values.reduce(i128::wrapping_mul),
            ReduceOp::Min => values.min(),
            ReduceOp::Max => values.max(),
            ReduceOp::And => values.reduce(|a, b| a & b),
            ReduceOp::Or => values.reduce(|a, b| a | b),
            ReduceOp::Xor => values.reduce(|a, b| a ^ b),
            ReduceOp::PremulSum => None,
        };
        return result.unwrap() as u64 & mask(dtype);
    }
    let values = members.iter().map(|&(_, bits)| float(dtype, bits));
    let result = match op {
        _ if values.clone().any(f64::is_nan) => f64::NAN,
        ReduceOp::Sum => values.sum(),
        // Scaling by a power of two is exact, and keeps the largest f64 values from overflowing here.
        ReduceOp::Avg => values.map(|value| value / 64.0).sum::<f64>() / count as f64 * 64.0,
        ReduceOp::Product => values.product(),
        ReduceOp::Min => values.fold(f64::INFINITY, f64::min),
        ReduceOp::Max => values.fold(f64::NEG_INFINITY, f64::max),
        _ => values.zip(members).map(|(value, &(position, _))| value * factor(position)).sum(),
    };
    rounded(dtype, result)
}

/// The result on member `me`, given each member's position and input.
pub fn result(op: Op, dtype: DType, members: &[(usize, &[u64])], me: usize, root: usize) -> Vec<u64> {
    let length = members[0].1.len();
    let own_block = me * length / members.len()..(me + 1) * length / members.len();
    let reduced = |op, index: usize| {
        reduce(
            op,
            dtype,
            &members.iter().map(|&(position, input)| (position, input[index])).collect::<Vec<_>>(),
        )
    };
    match op {
        Op::AllReduce(op) => (0..length).map(|index| reduced(op, index)).collect(),
        Op::ReduceScatter(op) => own_block.map(|index| reduced(op, index)).collect(),
        Op::AllGather => members.iter().flat_map(|(_, input)| input.to_vec()).collect(),
        Op::AllToAll => members.iter().flat_map(|(_, input)| input[own_block.clone()].to_vec()).collect(),
        Op::Broadcast => members[root].1.to_vec(),
        Op::Scatter => members[root].1[own_block].to_vec(),
        Op::Barrier => vec![members.len() as u64],
    }
}

/// Moves keep their bits. Arithmetic may give any NaN, and a zero of either sign.
pub fn agree(op: Op, dtype: DType, found: u64, expected: u64) -> bool {
    let arithmetic = dtype.is_float() && matches!(op, Op::AllReduce(_) | Op::ReduceScatter(_));
    let same_value = |[a, b]: [f64; 2]| a == b || (a.is_nan() && b.is_nan());
    found == expected || (arithmetic && same_value([found, expected].map(|bits| float(dtype, bits))))
}
