//! Placement, judged by a scorer that shares no code with the planner.

use std::collections::HashMap;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tpu_dist_topology::{
    AxisCost, Device, DeviceRecord, Generation, Job, Mesh, MeshRequest, Slice, Topology,
};

fn topology(name: &str, slices: u32) -> Topology {
    Topology::new(name.parse().unwrap(), slices).unwrap()
}

fn place(name: &str, slices: u32, shape: &[u32]) -> Mesh {
    topology(name, slices).place(&MeshRequest::new(shape)).unwrap()
}

fn reported(axes: &[AxisCost]) -> Vec<(u32, u32)> {
    axes.iter().map(|axis| (axis.link_load, axis.hops)).collect()
}

/// Each axis's link load and hops on a mesh or a plain torus, one step at a time.
fn score(slice: Slice, shape: &[u32], layout: &[Device]) -> Vec<(u32, u32)> {
    let score_axis = |axis: usize| {
        let (size, stride) = (shape[axis] as usize, shape[axis + 1..].iter().product::<u32>() as usize);
        let (mut loads, mut most_hops) = (HashMap::new(), 0);
        for (index, from) in layout.iter().enumerate() {
            let last = index / stride % size == size - 1;
            let to = layout[if last { index - (size - 1) * stride } else { index + stride }];
            let (mut at, mut hops) = (from.coords, 0);
            while let Some(dim) = (0..3).find(|&d| from.slice == to.slice && at[d] != to.coords[d]) {
                let (length, goal) = (slice.dims()[dim], to.coords[dim]);
                let ahead = (goal + length - at[dim]) % length;
                let up = if slice.wrap()[dim] { ahead <= length - ahead } else { goal > at[dim] };
                *loads.entry((from.slice, at, dim, up)).or_insert(0) += 1;
                at[dim] = (at[dim] + if up { 1 } else { length - 1 }) % length;
                hops += 1;
            }
            most_hops = most_hops.max(hops);
        }
        (loads.into_values().max().unwrap_or(0), most_hops)
    };
    (0..shape.len()).map(score_axis).collect()
}

fn no_worse(ours: &[(u32, u32)], theirs: &[(u32, u32)]) -> bool {
    ours.iter().rev().le(theirs.iter().rev())
}

fn is_one_axis_on_a_large_3d_slice(topology: Topology, shape: &[u32]) -> bool {
    let slice = topology.slice();
    let is_large = slice.dims().iter().min() >= Some(&4) && slice.generation() != Generation::Tpu8i;
    is_large && shape.iter().filter(|&&size| size > 1).count() == 1
}

fn records(topology: Topology) -> Vec<DeviceRecord> {
    let kind = topology.slice().generation().device_kind();
    let record = |(rank, Device { id, slice, coords, core, .. })| DeviceRecord {
        rank,
        id,
        kind: kind.into(),
        slice,
        coords,
        core,
    };
    (0..).zip(topology.devices()).map(record).collect()
}

#[test]
fn every_known_case_is_matched_or_beaten() {
    let (mut cases, mut by_id, mut beats_jax, mut beats_best) = (0, 0, 0, 0);
    for line in include_str!("mesh_cases.txt").lines().filter(|line| !line.starts_with('#')) {
        let fields: Vec<_> = line.split(" | ").collect();
        let numbers =
            |field: usize| fields[field].split([' ', '/']).map(|n| n.parse().unwrap()).collect::<Vec<u32>>();
        let pairs = |field| numbers(field).chunks(2).map(|pair| (pair[0], pair[1])).collect::<Vec<_>>();
        let mesh = place(fields[0], numbers(1)[0], &numbers(2));
        let ours = score(fields[0].parse().unwrap(), &numbers(2), mesh.devices());
        cases += 1;
        if is_one_axis_on_a_large_3d_slice(mesh.topology(), &numbers(2)) {
            assert!(mesh.devices().is_sorted_by_key(|device| device.id), "{line}");
            by_id += 1;
            continue;
        }
        assert!(no_worse(&ours, &pairs(4)), "{line}: ours is {ours:?}");
        beats_jax += u32::from(!no_worse(&pairs(3), &ours));
        beats_best += u32::from(ours != pairs(4));
    }
    println!("{cases} cases: better than JAX on {beats_jax}, and than the best known on {beats_best}");
    assert_eq!(
        (cases, by_id, beats_jax),
        (43, 2, 36),
        "the README and docs/performance.md give these counts"
    );
}

#[test]
fn a_whole_slice_is_a_ring_of_neighbours() {
    for name in ["v5e:2x2", "v6e:2x4", "v4:2x2x3", "v5e:6x6", "tpu7x:2x2x1", "v5p:2x4x8", "8t:4x4x3"] {
        let slice: Slice = name.parse().unwrap();
        let mesh = place(name, 1, &[slice.device_count()]);
        let ring = mesh.devices();
        for (from, to) in ring.iter().zip(ring.iter().cycle().skip(1)) {
            assert!(slice.hops(from.coords, to.coords).unwrap() <= 1, "{name}: {from:?} to {to:?}");
        }
    }
}

#[test]
fn one_axis_on_a_large_3d_slice_follows_the_ids_that_the_job_has() {
    for (name, slices) in [("v5p:4x4x4", 1), ("tpu7x:4x4x4", 2), ("v5p:4x4x8_twisted", 1), ("8t:4x4x12", 1)] {
        let topology = topology(name, slices);
        let (count, mut records) = (topology.device_count(), records(topology));
        for record in &mut records {
            (record.rank, record.id) = (count - 1 - record.rank, 7 + record.rank * 5 % count);
        }
        let job = Job::new(&records, topology.slice().twisted()).unwrap();
        records.sort_by_key(|record| record.id);
        let expected: Vec<_> = records.iter().map(|record| record.rank).collect();
        for shape in [vec![count], vec![1, count, 1]] {
            let mesh = job.place(&MeshRequest::new(shape)).unwrap();
            assert_eq!(mesh.ranks(), expected, "{name}");
            assert!(mesh.table(&[], 1).contains("device-id order"));
        }
    }
}

#[test]
fn rings_are_split_folded_and_mirrored() {
    for (name, shape, best) in [
        // A 4x4x4 torus is a six-dimensional hypercube.
        ("v4:4x4x4", &[8, 8][..], &[(1, 1), (1, 1)][..]),
        // An odd ring needs one double step, unless it can use a wrap.
        ("v5e:6x6", &[4, 9], &[(3, 3), (1, 2)]),
        ("v5e:1x8", &[8], &[(1, 2)]),
        ("tpu7x:2x2x3", &[4, 6], &[(2, 1), (1, 1)]),
        // The short dimensions of a twisted torus close after two laps.
        ("v5p:4x8x8_twisted", &[4, 8, 8], &[(1, 2), (1, 1), (1, 1)]),
        // Each of a board's eight devices has a ring, and all leave it by one link.
        ("8i:4x8x1", &[8, 8], &[(8, 3), (1, 1)]),
    ] {
        let ours = reported(place(name, 1, shape).axes());
        assert!(no_worse(&ours, best), "{name} {shape:?}: {ours:?}");
    }
}

#[test]
fn distances_match_the_wiring() {
    let diameter = |name: &str| {
        let (slice, devices) = (name.parse::<Slice>().unwrap(), topology(name, 1).devices());
        let from = devices.iter().take(64);
        from.flat_map(|a| devices.iter().map(|b| slice.hops(a.coords, b.coords))).max().flatten()
    };
    assert_eq!(diameter("v5e:8x8"), Some(14));
    assert_eq!(diameter("v5p:4x4x8"), Some(8));
    assert_eq!(diameter("v5p:4x4x8_twisted"), Some(6));
    assert_eq!(diameter("8i-1152"), Some(7));
    let twisted: Slice = "v5p:4x4x8_twisted".parse().unwrap();
    assert_eq!(twisted.hops([3, 0, 1], [0, 0, 5]), Some(1));
    assert_eq!(twisted.hops([4, 0, 0], [0, 0, 0]), None);
}

#[test]
fn traffic_replaces_the_order_of_the_axes() {
    let with = |name, slices, shape: [u32; 2], traffic: [f64; 2]| {
        let request = MeshRequest { traffic: Some(traffic.into()), ..MeshRequest::new(shape) };
        topology(name, slices).place(&request).unwrap().axes().to_vec()
    };
    assert_eq!(reported(&with("v5e:4x4", 1, [4, 4], [1e9, 1.0])), [(1, 1), (2, 2)]);
    assert_eq!(reported(&with("v5e:4x4", 1, [4, 4], [1.0, 1.0])), [(1, 2), (1, 2)]);
    let axes = with("v5e:2x2", 2, [4, 2], [9.0, 1.0]);
    assert_eq!((axes[0].link_kind(), axes[1].link_kind()), ("ICI", "DCN"));
}

#[test]
fn only_quiet_axes_cross_slices() {
    for (slices, shape, spans, warned) in [
        (2, &[4, 2][..], &[2, 1][..], false),
        (4, &[2, 2, 4], &[2, 2, 1], false),
        (2, &[1, 2, 4], &[1, 2, 1], false),
        (2, &[8], &[2], false),
        (4, &[2, 8], &[2, 2], true),
        (4, &[2, 1, 8, 1], &[2, 1, 2, 1], true),
        (3, &[2, 3, 2], &[1, 3, 1], true),
    ] {
        let mesh = place("v5e:2x2", slices, shape);
        assert_eq!(mesh.axes().iter().map(|axis| axis.slices).collect::<Vec<_>>(), spans, "{shape:?}");
        assert_eq!(!mesh.warnings().is_empty(), warned, "{shape:?}");
    }
    let request = MeshRequest { dcn_shape: Some(vec![1, 2]), ..MeshRequest::new([2, 4]) };
    let mesh = topology("v5e:2x2", 2).place(&request).unwrap();
    assert_eq!(
        mesh.devices().iter().map(|device| device.slice).collect::<Vec<_>>(),
        [0, 0, 1, 1, 0, 0, 1, 1]
    );
    assert!(mesh.warnings().is_empty());
}

#[test]
fn the_time_model_follows_the_bandwidths() {
    // 6 steps of 25 MB at 50 GB/s, and 6 hops.
    let ring = AxisCost { size: 4, slices: 1, link_load: 1, hops: 1 };
    assert!((ring.all_reduce_seconds(Generation::V5e, 1e8) - 3.006e-3).abs() < 1e-9);
    // 2 steps of 50 MB at 25 Gbit/s, and 2 sends.
    let across = AxisCost { size: 2, slices: 2, link_load: 0, hops: 0 };
    assert!((across.all_reduce_seconds(Generation::V5e, 1e8) - 32.1e-3).abs() < 1e-9);
}

#[test]
fn bad_requests_say_why() {
    let dcn = |dcn: &[u32]| MeshRequest { dcn_shape: Some(dcn.into()), ..MeshRequest::new([1, 32]) };
    let traffic = |traffic: &[f64]| MeshRequest { traffic: Some(traffic.into()), ..MeshRequest::new([4, 8]) };
    for (request, reason) in [
        (
            MeshRequest::new([3, 8]),
            "holds 24 devices, but 2 x v5e:4x4 has 32; shapes that fit: (4, 8), (8, 4)",
        ),
        (MeshRequest::new([0, 0]), "holds 0 devices"),
        (MeshRequest::new([u32::MAX; 3]), "holds too many devices"),
        (MeshRequest::new([]), "from 1 to 32 axes"),
        (dcn(&[2]), "has 1 axes"),
        (dcn(&[0, 2]), "covers 0 slices, but the job has 2; (1, 2) would fit"),
        (dcn(&[2, 1]), "does not divide mesh shape (1, 32) on axis 0"),
        (traffic(&[1.0]), "each of the 2 axes"),
        (traffic(&[1.0, f64::NAN]), "finite"),
    ] {
        let message = topology("v5e:4x4", 2).place(&request).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn bad_records_say_why() {
    type Spoil = fn(&mut Vec<DeviceRecord>);
    let cases: [(Spoil, &str); 8] = [
        (|r| r.clear(), "there are none"),
        (|r| r[1].kind = "TPU v4".into(), "rank 1 a \"TPU v4\""),
        (|r| r[1].coords = [0, 0, 0], "ranks 0 and 1 both have chip"),
        (|r| r[1].core = 1, "rank 1 is on core 1"),
        (|r| r[1].rank = 0, "once each"),
        (|r| r[1].coords[0] = u32::MAX, "a whole pod has 256 chips"),
        (|r| r.truncate(7), "has 8 devices, but there are 7 ranks"),
        (|r| r.truncate(6), "slice 1 spans [2, 1, 1]"),
    ];
    for (spoil, reason) in cases {
        let mut records = records(topology("v5e:2x2", 2));
        spoil(&mut records);
        let message = Job::new(&records, false).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
}

/// A topology, a shape that fills it, and two shuffles of its devices.
fn jobs() -> impl Strategy<Value = (Topology, Vec<u32>, [Vec<u32>; 2])> {
    let side = || prop::sample::select(vec![1, 2, 2, 4, 4, 4, 6, 8, 10, 12, 16]);
    let depth = prop::sample::select(vec![1, 2, 3, 4, 4, 5, 8, 9]);
    let parts =
        (prop::sample::select(Generation::ALL.to_vec()), side(), side(), depth, any::<bool>(), 1..=4u32);
    let topologies = parts.prop_filter_map("no such slice", |(generation, x, y, z, twisted, slices)| {
        let dims = [x, y, if generation.axes() == 2 { 1 } else { z }];
        let slice = Slice::new(generation, dims, twisted).or_else(|_| Slice::new(generation, dims, false));
        Topology::new(slice.ok()?, slices).ok().filter(|topology| topology.device_count() <= 600)
    });
    (topologies, 1..=4usize, any::<[usize; 10]>()).prop_flat_map(|(topology, axes, picks)| {
        let (mut shape, mut left) = (vec![1; axes], topology.device_count());
        for pick in picks {
            let prime = (2..=left).find(|&n| left.is_multiple_of(n)).unwrap_or(1);
            shape[pick % axes] *= prime;
            left /= prime;
        }
        let shuffle = || Just((0..topology.device_count()).collect::<Vec<_>>()).prop_shuffle();
        (Just(topology), Just(shape), [shuffle(), shuffle()])
    })
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_plan_is_a_permutation_no_worse_than_rank_order((topology, shape, _) in jobs()) {
        let (slice, devices) = (topology.slice(), topology.devices());
        let mesh = topology.place(&MeshRequest::new(shape.clone())).unwrap();
        let mut ranks = mesh.ranks().to_vec();
        prop_assert!(ranks.iter().zip(mesh.devices()).all(|(&rank, device)| devices[rank as usize] == *device));
        ranks.sort_unstable();
        prop_assert!(ranks.into_iter().eq(0..topology.device_count()));

        // Staying off DCN counts for more than any ICI cost.
        let rating = |axes: &[AxisCost]| axes.iter().rev().map(|a| (a.slices > 1, a.link_load, a.hops)).collect::<Vec<_>>();
        if is_one_axis_on_a_large_3d_slice(topology, &shape) {
            prop_assert!(mesh.devices().is_sorted_by_key(|device| device.id));
        } else {
            prop_assert!(rating(mesh.axes()) <= rating(mesh.rank_order()));
        }
        if !slice.twisted() && slice.generation() != Generation::Tpu8i {
            prop_assert_eq!(reported(mesh.axes()), score(slice, &shape, mesh.devices()));
            prop_assert_eq!(reported(mesh.rank_order()), score(slice, &shape, &devices));
        }
    }

    #[test]
    fn the_layout_ignores_record_order_and_ranks((topology, shape, [order, ranks]) in jobs()) {
        let (request, plain) = (MeshRequest::new(shape), records(topology));
        let shuffled: Vec<_> =
            order.iter().zip(ranks).map(|(&at, rank)| DeviceRecord { rank, ..plain[at as usize].clone() }).collect();
        let job = Job::new(&shuffled, topology.slice().twisted()).unwrap();
        prop_assert_eq!(job.topology(), topology);
        let (mesh, expected) = (job.place(&request).unwrap(), topology.place(&request).unwrap());
        prop_assert_eq!(mesh.devices(), expected.devices());
        let id_of: HashMap<_, _> = shuffled.iter().map(|record| (record.rank, record.id)).collect();
        prop_assert!(mesh.ranks().iter().zip(mesh.devices()).all(|(rank, device)| id_of[rank] == device.id));
    }
}
