//! The element types of reductions. The 16-bit conversions have no branches, so that they vectorise.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul};

/// An integer whose arithmetic wraps.
pub(super) trait Whole:
    Copy + Ord + Into<i128> + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self>
{
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn wrap(value: i128) -> Self;
}

macro_rules! whole {
    ($($t:ty)*) => {$(
        impl Whole for $t {
            #[inline(always)]
            fn add(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)]
            fn wrap(value: i128) -> Self { value as Self }
        }
    )*};
}
whole!(i8 i16 i32 i64 u8 u16 u32 u64);

/// A type that floats accumulate in.
pub(super) trait Float:
    Copy + PartialOrd + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn of(value: f64) -> Self;
    fn is_nan(self) -> bool;
}

/// A stored float. Narrowing rounds to the nearest value, ties to even.
pub(super) trait Element: Copy {
    type Wide: Float;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
}

macro_rules! float {
    ($($t:ty)*) => {$(
        impl Float for $t {
            #[inline(always)]
            fn of(value: f64) -> Self { value as Self }
            #[inline(always)]
            fn is_nan(self) -> bool { <$t>::is_nan(self) }
        }
        impl Element for $t {
            type Wide = Self;
            #[inline(always)]
            fn widen(self) -> Self { self }
            #[inline(always)]
            fn narrow(wide: Self) -> Self { wide }
        }
    )*};
}
float!(f32 f64);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Bf16(u16);

impl Element for Bf16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let bits = wide.to_bits();
        let rounded =
            if wide.is_nan() { bits | 1 << 22 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
        Self((rounded >> 16) as u16)
    }
}

#[inline(always)]
const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

/// The value of a finite, positive code in a format with this many fraction bits and this exponent bias.
#[inline(always)]
fn decode(code: u32, fraction: u32, bias: i32) -> f32 {
    let normal = f32::from_bits((code << (23 - fraction)) + (((127 - bias) as u32) << 23));
    if code >> fraction == 0 { code as i32 as f32 * power_of_two(1 - bias - fraction as i32) } else { normal }
}

/// The nearest code to `magnitude`, as if the format's exponent had no upper limit.
#[inline(always)]
fn encode(magnitude: f32, fraction: u32, bias: i32) -> u32 {
    let (bits, dropped) = (magnitude.to_bits(), 23 - fraction);
    let rounded = bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1);
    let normal = rounded.wrapping_sub(((127 - bias) as u32) << 23) >> dropped;
    // Adding a number whose last place is the smallest subnormal makes the processor do the rounding.
    let ruler = power_of_two(24 - bias - fraction as i32);
    let subnormal = (magnitude + ruler).to_bits().wrapping_sub(ruler.to_bits());
    if magnitude < power_of_two(1 - bias) { subnormal } else { normal }
}

/// Rounds to odd, so that rounding the result to a narrower type is the same as rounding `wide` to it.
#[inline(always)]
fn shorten(wide: f64) -> f32 {
    const DROPPED: u64 = (1 << (f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS)) - 1;
    let bits = wide.to_bits();
    // The sum carries into the last bit that is kept if any dropped bit is set.
    f64::from_bits((bits | ((bits & DROPPED) + DROPPED)) & !DROPPED) as f32
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct F16(u16);

impl Element for F16 {
    type Wide = f64;

    #[inline(always)]
    fn widen(self) -> f64 {
        let (sign, code) = (u32::from(self.0 & 0x8000) << 16, u32::from(self.0 & 0x7fff));
        let magnitude =
            if code >= 0x7c00 { code << 13 | 0x7f80_0000 } else { decode(code, 10, 15).to_bits() };
        f32::from_bits(sign | magnitude).into()
    }

    #[inline(always)]
    fn narrow(wide: f64) -> Self {
        let wide = shorten(wide);
        let code = if wide.is_nan() { 0x7e00 } else { encode(wide.abs(), 10, 15).min(0x7c00) };
        Self((wide.to_bits() >> 16 & 0x8000 | code) as u16)
    }
}

/// An 8-bit float. The `UZ` formats have no negative zero, and its code is their NaN. Only e5m2 has an
/// infinity; the others overflow to NaN, as they do in XLA.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Fp8<const FRACTION: u32, const UZ: bool>(u8);

impl<const FRACTION: u32, const UZ: bool> Fp8<FRACTION, UZ> {
    const BIAS: i32 = (1 << (6 - FRACTION)) - if UZ { 0 } else { 1 };
    const HAS_INFINITY: bool = FRACTION == 2 && !UZ;
    /// The first code past the largest finite value.
    const LIMIT: u32 = if UZ {
        0x80
    } else if Self::HAS_INFINITY {
        0x7c
    } else {
        0x7f
    };
}

impl<const FRACTION: u32, const UZ: bool> Element for Fp8<FRACTION, UZ> {
    type Wide = f64;

    fn widen(self) -> f64 {
        let magnitude = match u32::from(self.0 & 0x7f) {
            _ if UZ && self.0 == 0x80 => f32::NAN,
            code if code < Self::LIMIT => decode(code, FRACTION, Self::BIAS),
            0x7c => f32::INFINITY,
            _ => f32::NAN,
        };
        f64::from(if self.0 & 0x80 == 0 { magnitude } else { -magnitude })
    }

    fn narrow(wide: f64) -> Self {
        let wide = shorten(wide);
        let code = if wide.is_nan() {
            Self::LIMIT.max(0x7f)
        } else {
            encode(wide.abs(), FRACTION, Self::BIAS).min(Self::LIMIT)
        };
        let negative = wide.is_sign_negative() && !(UZ && code == 0);
        Self(code as u8 | u8::from(negative) << 7)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn same(a: impl Into<f64>, b: impl Into<f64>) -> bool {
        let (a, b): (f64, f64) = (a.into(), b.into());
        a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
    }

    #[test]
    fn sixteen_bit_conversions_agree_with_the_half_crate() {
        for code in 0..=u16::MAX {
            assert!(same(F16(code).widen(), half::f16::from_bits(code).to_f32()), "{code:#x}");
            assert!(same(Bf16(code).widen(), half::bf16::from_bits(code).to_f32()), "{code:#x}");
            // The low bits put the value at, just under and just over a tie of each format.
            for low in [0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let x = f32::from_bits(u32::from(code) << 16 | low);
                assert!(same(F16::narrow(x.into()).widen(), half::f16::from_f32(x).to_f32()), "{x:e}");
                assert!(same(Bf16::narrow(x).widen(), half::bf16::from_f32(x).to_f32()), "{x:e}");
            }
        }
    }

    #[test]
    fn a_value_next_to_a_tie_is_not_rounded_twice() {
        for code in 0..0x7bff {
            let tie = (F16(code).widen() + F16(code + 1).widen()) / 2.0;
            let rounded = [tie.next_down(), tie, tie.next_up()].map(|x| F16::narrow(x).0);
            assert_eq!(rounded, [code, code + code % 2, code + 1]);
        }
        assert_eq!([1e300, -1e-300].map(|x| F16::narrow(x).0), [0x7c00, 0x8000]);
    }

    fn check_fp8<const FRACTION: u32, const UZ: bool>(largest: f64, smallest: f64) {
        let values: Vec<f64> = (0..=255).map(|code| Fp8::<FRACTION, UZ>(code).widen()).collect();
        assert_eq!(values.iter().copied().filter(|x| x.is_finite()).fold(0.0, f64::max), largest);
        assert_eq!(values[1], smallest);
        assert!(values.iter().all(|&x| same(Fp8::<FRACTION, UZ>::narrow(x).widen(), x)));
        assert!(!Fp8::<FRACTION, UZ>::narrow(largest * 2.0).widen().is_finite());
    }

    #[test]
    fn fp8_formats_have_their_published_ranges() {
        check_fp8::<3, false>(448.0, 2f64.powi(-9));
        check_fp8::<2, false>(57344.0, 2f64.powi(-16));
        check_fp8::<3, true>(240.0, 2f64.powi(-10));
        check_fp8::<2, true>(57344.0, 2f64.powi(-17));
    }
}
