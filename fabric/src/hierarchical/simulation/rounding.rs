//! Floats narrower than f32 are rounded once: every layout and schedule against float64, and against one host.

use tpu_dist_collectives::{DType, ReduceOp};

use super::cut;
use super::network::Simulated;
use super::results::{on_world, reduce_and_gather};
use crate::hierarchical::Member;
use crate::reduce::{Stage, Term};
use crate::{Error, Reduction, Region};

/// Tensors repeat after this many elements. It is a prime, so no two blocks of a tensor begin alike.
const PERIOD: usize = 211;

/// A float's layout, from its definition.
#[derive(Clone, Copy, Debug)]
struct Format {
    dtype: DType,
    fraction_bits: i32,
    bias: i32,
    largest_code: i32,
}

const FORMATS: [Format; 6] = [
    Format { dtype: DType::F16, fraction_bits: 10, bias: 15, largest_code: 0x7bff },
    Format { dtype: DType::BF16, fraction_bits: 7, bias: 127, largest_code: 0x7f7f },
    Format { dtype: DType::F8E4M3Fn, fraction_bits: 3, bias: 7, largest_code: 0x7e },
    Format { dtype: DType::F8E5M2, fraction_bits: 2, bias: 15, largest_code: 0x7b },
    Format { dtype: DType::F8E4M3Fnuz, fraction_bits: 3, bias: 8, largest_code: 0x7f },
    Format { dtype: DType::F8E5M2Fnuz, fraction_bits: 2, bias: 16, largest_code: 0x7f },
];

/// A *place* counts a format's values from zero, so neighbours are one unit in the last place apart.
impl Format {
    fn value(self, place: i32) -> f64 {
        let one = 1 << self.fraction_bits;
        let (exponent, fraction) = (place.abs() / one, place.abs() % one);
        let significand = place.signum() * (fraction + if exponent > 0 { one } else { 0 });
        f64::from(significand) * 2f64.powi(exponent.max(1) - self.bias - self.fraction_bits)
    }

    /// The place of the nearest value, or the even one of two.
    fn nearest(self, value: f64) -> i32 {
        assert!(value.abs() <= self.value(self.largest_code), "{value} does not fit {self:?}");
        let with_bit = |place, bit| place | i32::from(self.value(place | 1 << bit) <= value.abs()) << bit;
        let below = (0..15).rev().fold(0, with_bit);
        let middle = (self.value(below) + self.value(below + 1)) / 2.0;
        let is_above = value.abs() > middle || value.abs() == middle && below % 2 == 1;
        (below + i32::from(is_above)) * value.signum() as i32
    }

    fn sign_bit(self) -> i32 {
        1 << (8 * self.dtype.size() - 1)
    }

    fn pack(self, places: impl Iterator<Item = i32>) -> Vec<u8> {
        let code = |place: i32| if place < 0 { self.sign_bit() - place } else { place };
        places.flat_map(|place| code(place).to_le_bytes().into_iter().take(self.dtype.size())).collect()
    }

    /// An infinity or a NaN is far from every value.
    fn unpack(self, bytes: &[u8]) -> impl Iterator<Item = i32> {
        let has_one_zero = matches!(self.dtype, DType::F8E4M3Fnuz | DType::F8E5M2Fnuz);
        bytes.chunks(self.dtype.size()).map(move |element| {
            let code = element.iter().rev().fold(0, |code, &byte| code << 8 | i32::from(byte));
            match code % self.sign_bit() {
                place if place > self.largest_code || has_one_zero && code == self.sign_bit() => 1 << 20,
                place if place == code => place,
                place => -place,
            }
        })
    }
}

fn factor(op: ReduceOp, rank: usize) -> f64 {
    if op == ReduceOp::PremulSum { [0.75, -1.5, 3.0][rank % 3] } else { 1.0 }
}

/// Every rank's place for one element. Some partial results are far larger or smaller than the result.
fn column(format: Format, op: ReduceOp, size: usize, index: usize) -> Vec<i32> {
    let mut noise = blake3::Hasher::new().update(&index.to_le_bytes()).finalize_xof();
    let mut below = |limit: i32| {
        let mut bytes = [0; 2];
        noise.fill(&mut bytes);
        i32::from(u16::from_le_bytes(bytes)) % limit
    };
    let (one, octave) = (format.nearest(1.0), 1 << format.fraction_bits);
    // No accumulator spans bf16's range. These values span what f32 holds of it.
    let is_bf16 = format.dtype == DType::BF16;
    let (small, large) = if is_bf16 { (one, one + 8 * octave) } else { (1, format.largest_code) };
    let mut places: Vec<i32> = (0..size)
        .map(|_| match (op, index % 3) {
            (ReduceOp::Product, _) => (one + below(3) - 1) * (2 * below(2) - 1),
            (_, 0) => 1 + below(12),
            (_, 1) => small + below(octave),
            _ => (one - below(2 * octave)) * (2 * below(2) - 1),
        })
        .collect();
    if index % 3 == 1 {
        let mut ranks: Vec<usize> = (0..size).collect();
        ranks.sort_by_cached_key(|_| below(1 << 16));
        for &[first, second] in ranks[1..].as_chunks().0.iter().take(8) {
            let value = format.value(large - below(octave));
            // These cancel after their factors.
            let share = |rank| value * factor(op, 0) / factor(op, rank);
            let pair =
                if op == ReduceOp::Product { [value, 1.0 / value] } else { [share(first), -share(second)] };
            [places[first], places[second]] = pair.map(|value| format.nearest(value));
        }
    }
    places
}

/// One period of each rank's tensor, and of the result.
struct Case {
    format: Format,
    op: ReduceOp,
    inputs: Vec<Vec<u8>>,
    in_float64: Vec<i32>,
    on_one_host: Vec<i32>,
}

impl Case {
    fn new(format: Format, op: ReduceOp, columns: &[Vec<i32>]) -> Self {
        let size = columns[0].len();
        let reduce = |column: &Vec<i32>| {
            let terms =
                column.iter().enumerate().map(|(rank, &place)| format.value(place) * factor(op, rank));
            format.nearest(match op {
                ReduceOp::Product => terms.product(),
                ReduceOp::Avg => terms.sum::<f64>() / size as f64,
                _ => terms.sum(),
            })
        };
        let mut inputs: Vec<_> =
            (0..size).map(|rank| format.pack(columns.iter().map(|column| column[rank]))).collect();
        let mut result = vec![0; inputs[0].len()];
        let terms: Vec<Term> = (inputs.iter_mut().enumerate())
            .map(|(rank, input)| Term { data: Region::from(&mut input[..]), factor: factor(op, rank) })
            .collect();
        let reduction = Reduction::new(format.dtype, op).unwrap();
        reduction.fold(Stage::whole(size), &terms, Region::from(&mut result[..]));
        let on_one_host = format.unpack(&result).collect();
        Self { format, op, inputs, in_float64: columns.iter().map(reduce).collect(), on_one_host }
    }

    fn all(size: usize) -> impl Iterator<Item = Self> {
        let ops = [ReduceOp::Sum, ReduceOp::Avg, ReduceOp::Product, ReduceOp::PremulSum];
        let pairs = FORMATS.into_iter().flat_map(move |format| ops.map(|op| (format, op)));
        pairs.filter(|(format, op)| op.resolve(format.dtype).is_ok()).map(move |(format, op)| {
            let columns: Vec<_> = (0..PERIOD).map(|index| column(format, op, size, index)).collect();
            Self::new(format, op, &columns)
        })
    }

    fn input(&self, rank: usize, len: usize) -> Vec<u8> {
        let mut input = self.inputs[rank].repeat(len.div_ceil(self.inputs[rank].len()));
        input.truncate(len);
        input
    }

    fn reduction(&self, rank: usize) -> Reduction {
        Reduction::new(self.format.dtype, self.op).unwrap().with_factor(factor(self.op, rank))
    }

    /// `result` begins `start` bytes into the tensor. Only a product is not exact before it is rounded.
    fn check(&self, result: &[u8], start: usize, call: &str) {
        let (Self { format, op, .. }, most) = (self, i32::from(self.op == ReduceOp::Product));
        let expected =
            self.in_float64.iter().zip(&self.on_one_host).cycle().skip(start / format.dtype.size());
        for (found, (exact, on_one_host)) in format.unpack(result).zip(expected) {
            assert!(
                (found - exact).abs() <= most && (found - on_one_host).abs() <= most,
                "{call} {op} of {}: place {found}, but {exact} in float64 and {on_one_host} on one host",
                format.dtype
            );
        }
    }

    async fn all_reduce(&self, member: &mut Member<'_, Simulated<'_>>, len: usize) -> Result<(), Error> {
        let mut data = self.input(member.me, len);
        let region = Region::from(&mut data[..]);
        member.all_reduce(region, region, self.reduction(member.me)).await?;
        self.check(&data, 0, "all_reduce");
        Ok(())
    }

    async fn reduce_scatter(
        &self,
        member: &mut Member<'_, Simulated<'_>>,
        lens: &[usize],
    ) -> Result<(), Error> {
        let me = member.me;
        let (mut data, mut result) = (self.input(me, lens.iter().sum()), vec![0; lens[me]]);
        let blocks = cut(&mut data, lens.iter().copied());
        member.reduce_scatter(&blocks, Region::from(&mut result[..]), self.reduction(me)).await?;
        self.check(&result, lens[..me].iter().sum(), "reduce_scatter");
        Ok(())
    }
}

/// The blocks of a reduce of `len` bytes to rank 1.
fn rooted(size: usize, len: usize) -> Vec<usize> {
    (0..size).map(|rank| if rank == 1 { len } else { 0 }).collect()
}

#[test]
fn small_tensors_are_rounded_once_on_every_layout() {
    let spread = |hosts: u32, size: u32| (0..size).map(|rank| rank % hosts).collect::<Vec<_>>();
    let in_fours = (0..32).map(|rank| rank / 4).collect();
    for hosts in [spread(32, 32), in_fours, spread(2, 32), spread(7, 24), vec![0, 1, 1, 1, 1, 1, 2, 2]] {
        let size = hosts.len();
        let uneven: Vec<usize> = (0..size).map(|rank| rank * 5 % 7 * 30).collect();
        for case in Case::all(size) {
            on_world(&hosts, async |member| {
                for len in [2 * PERIOD, 17 << 10] {
                    case.all_reduce(member, len).await?;
                }
                for lens in [&vec![60; size], &uneven, &rooted(size, 2 * PERIOD)] {
                    case.reduce_scatter(member, lens).await?;
                }
                let mut data = case.input(member.me, uneven.iter().sum());
                let blocks = cut(&mut data, uneven.iter().copied());
                reduce_and_gather(member, &blocks, case.reduction(member.me), Some(64)).await?;
                case.check(&data, 0, "a ring's");
                Ok(())
            });
        }
    }
}

#[test]
fn large_tensors_are_rounded_once() {
    for hosts in [&[0, 1, 2, 3][..], &[0, 1, 1, 2, 1]] {
        for case in Case::all(hosts.len()) {
            on_world(hosts, async |member| {
                // The first is packed, and the second goes round the ring.
                for len in [70_002, 270_002] {
                    case.all_reduce(member, len).await?;
                    case.reduce_scatter(member, &rooted(hosts.len(), len)).await?;
                }
                Ok(())
            });
        }
    }
}

#[test]
fn a_tiny_f16_average_over_32_hosts_is_not_lost() {
    let (format, hosts): (_, Vec<u32>) = (FORMATS[0], (0..32).collect());
    let tiny = format.nearest(4.8e-7);
    let columns: Vec<Vec<i32>> =
        (1..8).map(|gap| (0..32).map(|rank| tiny + gap * (rank % 2 * 2 - 1)).collect()).collect();
    let case = Case::new(format, ReduceOp::Avg, &columns);
    assert!(tiny > 0 && case.in_float64 == [tiny; 7]);
    on_world(&hosts, async |member| {
        for len in [14, 100_000, 32 << 16] {
            case.all_reduce(member, len).await?;
        }
        Ok(())
    });
}
