//! Every schedule against plain arithmetic, on hosts of any number and size.

use std::cell::RefCell;
use std::collections::BTreeSet;

use half::bf16;
use proptest::prelude::*;
use tpu_dist_collectives::{DType, ReduceOp};

use super::network::{Job, Simulated};
use super::{bytes, cut, sum, value};
use crate::hierarchical::{Layout, Member};
use crate::{Error, Reduction, Region};

/// Each rank's host: up to 13 hosts of up to 5 ranks, in any order.
fn hosts() -> impl Strategy<Value = Vec<u32>> {
    let ranks = |(least, extra): (usize, Vec<usize>)| {
        extra.iter().zip(0..).flat_map(|(extra, host)| vec![host; least + extra]).collect::<Vec<u32>>()
    };
    (1..3usize, prop::collection::vec(0..4usize, 2..14)).prop_map(ranks).prop_shuffle()
}

pub(super) fn on_world(hosts: &[u32], program: impl AsyncFn(&mut Member<Simulated>) -> Result<(), Error>) {
    let mut job = Job::new(hosts.to_vec());
    job.run(&job.world(), program);
}

/// A reduce-scatter and then an all-gather of its results: round the rings in pieces of `piece`, or else packed.
pub(super) async fn reduce_and_gather(
    member: &mut Member<'_, Simulated<'_>>,
    blocks: &[Region<'_>],
    reduction: Reduction,
    piece: Option<usize>,
) -> Result<(), Error> {
    let (own, carried) = (blocks[member.me], reduction.carried());
    let Some(piece) = piece else {
        member.packed_reduce_scatter(blocks, own, carried).await?;
        return member.all_gather(own, blocks).await;
    };
    member.ring_reduce_scatter(blocks, own, carried, piece).await?;
    let on_host: Vec<Region> = member.neighbours().iter().map(|&other| blocks[other]).collect();
    member.share_on_host(&on_host).await?;
    member.ring_all_gather(blocks, piece).await
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    fn uneven_blocks_are_reduced_and_gathered(
        hosts in hosts(),
        counts in prop::collection::vec(prop_oneof![Just(0), 0..70usize], 65),
        piece in prop::option::of(Just(64)),
        op in prop::sample::select(&[ReduceOp::Sum, ReduceOp::Avg, ReduceOp::Max][..]),
    ) {
        let (size, counts) = (hosts.len(), &counts[..hosts.len()]);
        let elements = 0..counts.iter().sum();
        let expected = bytes(elements.clone().map(|index| {
            let column = (0..size).map(|rank| value(rank, index));
            match op {
                ReduceOp::Max => column.max().unwrap(),
                ReduceOp::Avg => column.sum::<i32>() / size as i32,
                _ => column.sum(),
            }
        }));
        on_world(&hosts, async |member| {
            let mut data = bytes(elements.clone().map(|index| value(member.me, index)));
            let blocks = cut(&mut data, counts.iter().map(|count| 4 * count));
            reduce_and_gather(member, &blocks, Reduction::new(DType::I32, op)?, piece).await?;
            assert!(data == expected);
            Ok(())
        });
    }

    #[test]
    fn a_widened_bf16_sum_is_rounded_once(
        hosts in hosts(),
        piece in prop::option::of(Just(64)),
    ) {
        // The scaled values and their sums are exact in f32, and far from it in bf16.
        let (size, factor) = (hosts.len(), |rank| (1 + rank % 3) as f32);
        let input = |rank, index| bf16::from_f32(value(rank, index) as f32);
        let total = |index| (0..size).map(|rank| input(rank, index).to_f32() * factor(rank)).sum();
        let expected: Vec<u8> = (0..40 * size).flat_map(|index| bf16::from_f32(total(index)).to_le_bytes()).collect();
        on_world(&hosts, async |member| {
            let me = member.me;
            let reduction = Reduction::new(DType::BF16, ReduceOp::PremulSum)?.with_factor(factor(me).into());
            let mut data: Vec<u8> = (0..40 * size).flat_map(|index| input(me, index).to_le_bytes()).collect();
            let mut whole = vec![0; data.len()];
            member.all_reduce(Region::from(&mut data[..]), Region::from(&mut whole[..]), reduction).await?;
            reduce_and_gather(member, &cut(&mut data, vec![80; size]), reduction, piece).await?;
            assert!(data == expected && whole == expected);
            Ok(())
        });
    }

    #[test]
    fn a_large_bf16_all_reduce_is_exact_where_its_sums_are(
        hosts in hosts(),
        count in 33_000..34_000usize,
        is_in_place: bool,
    ) {
        check_large_bf16_all_reduce(&hosts, count, is_in_place);
    }

    #[test]
    fn every_rank_gets_the_same_bits_where_the_order_matters(hosts in hosts()) {
        for (op, scale) in [(ReduceOp::Sum, 0.1), (ReduceOp::Min, 0.0)] {
            let results = RefCell::new(BTreeSet::new());
            on_world(&hosts, async |member| {
                // With no scale, they are zeros of both signs.
                let input = |index| (value(member.me, index) as f32 * scale).to_le_bytes();
                let mut data: Vec<u8> = (0..50).flat_map(input).collect();
                let region = Region::from(&mut data[..]);
                member.all_reduce(region, region, Reduction::new(DType::F32, op)?).await?;
                results.borrow_mut().insert(data);
                Ok(())
            });
            prop_assert_eq!(results.into_inner().len(), 1);
        }
    }

    #[test]
    fn ragged_parts_reach_their_receivers(hosts in hosts(), long in 0..200_000usize) {
        let size = hosts.len();
        let count = |from: usize, to: usize| match (from, to) {
            (0, 1) => long,
            _ => (from * 5 + to * 3 + long) % 7 % 5,
        };
        let part = |from: usize, to: usize| (0..count(from, to)).map(move |index| value(from, index + 9 * to));
        on_world(&hosts, async |member| {
            let me = member.me;
            let mut sent = bytes((0..size).flat_map(|to| part(me, to)));
            let expected = bytes((0..size).flat_map(|from| part(from, me)));
            let mut received = vec![0; expected.len()];
            let inputs = cut(&mut sent, (0..size).map(|to| 4 * count(me, to)));
            let outputs = cut(&mut received, (0..size).map(|from| 4 * count(from, me)));
            member.all_to_all(&inputs, &outputs, 4 * long.max(4)).await?;
            assert!(received == expected);
            Ok(())
        });
    }

    #[test]
    fn one_rank_with_another_digest_stops_them_all(hosts in hosts(), odd: prop::sample::Index) {
        on_world(&hosts, async |member| {
            let digest = 7 + (u128::from(member.me == odd.index(hosts.len())) << 100);
            assert!(matches!(member.agree(digest).await, Err(Error::Mismatch(_))));
            member.agree(7).await
        });
    }
}

#[test]
fn blocks_that_are_small_but_many_are_packed_in_several_passes() {
    let (hosts, count): (Vec<u32>, _) = ((0..40).map(|rank| rank / 2).collect(), 14_000);
    let expected = bytes((0..40 * count).map(|index| (0..40).map(|rank| value(rank, index)).sum()));
    on_world(&hosts, async |member| {
        let mut data = bytes((0..40 * count).map(|index| value(member.me, index)));
        reduce_and_gather(member, &cut(&mut data, [4 * count; 40]), sum(), None).await?;
        assert!(data == expected);
        Ok(())
    });
}

fn check_large_bf16_all_reduce(hosts: &[u32], count: usize, is_in_place: bool) {
    // Every partial sum is a small integer.
    let (input, factor) = (|rank, index| (value(rank, index) % 3) as f32, |rank| (1 + rank % 2) as f32);
    let pack = |of: &dyn Fn(usize) -> f32| {
        (0..count).flat_map(|index| bf16::from_f32(of(index)).to_le_bytes()).collect::<Vec<u8>>()
    };
    let expected = pack(&|index| (0..hosts.len()).map(|rank| input(rank, index) * factor(rank)).sum());
    on_world(hosts, async |member| {
        let me = member.me;
        let reduction = Reduction::new(DType::BF16, ReduceOp::PremulSum)?.with_factor(factor(me).into());
        let (mut given, mut other) = (pack(&|index| input(me, index)), vec![0; 2 * count]);
        let given = Region::from(&mut given[..]);
        let output = if is_in_place { given } else { Region::from(&mut other[..]) };
        member.all_reduce(given, output, reduction).await?;
        assert!(output.to_vec() == expected);
        Ok(())
    });
}

#[test]
fn a_bf16_all_reduce_may_be_larger_than_the_scratch() {
    check_large_bf16_all_reduce(&[0, 0, 1, 1, 1, 2, 2], 2_500_001, true);
}

#[test]
fn a_large_f16_sum_does_not_overflow_on_its_way() {
    for count in [40_000, 400_000] {
        on_world(&[0, 1, 2, 3], async |member| {
            let own = [40_000.0, -40_000.0, 40_000.0, -39_968.0][member.me];
            let mut data = half::f16::from_f32(own).to_le_bytes().repeat(count);
            let region = Region::from(&mut data[..]);
            member.all_reduce(region, region, Reduction::new(DType::F16, ReduceOp::Sum)?).await?;
            assert!(data == half::f16::from_f32(32.0).to_le_bytes().repeat(count));
            Ok(())
        });
    }
}

#[test]
fn a_ring_adds_at_most_one_link_to_those_of_the_cube() {
    for count in (2..70).chain([1000, 1024]) {
        let layout = Layout::new(0..count);
        let ring = layout.ring_from(0);
        let mut added = vec![0; ring.len()];
        for (&host, &next) in ring.iter().zip(ring.iter().cycle().skip(1)) {
            let corners = [host, next].map(|host| layout.corner_of(host));
            let is_edge = corners.map(|corner| layout.first_at(corner)) == [host, next]
                && (corners[0] ^ corners[1]).is_power_of_two();
            if !is_edge && corners[0] != corners[1] {
                added[host] += 1;
                added[next] += 1;
            }
        }
        assert!(added.iter().all(|&links| links <= usize::from(!count.is_power_of_two())), "{count} hosts");
    }
}
