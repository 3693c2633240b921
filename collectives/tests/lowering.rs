//! What can be said of a module without running it. Its results are checked in `virtual-slice`'s tests.

use tpu_dist_collectives::*;
use tpu_dist_topology::Topology;

fn pairs() -> ReplicaGroups {
    ReplicaGroups::new(vec![vec![0, 2], vec![1, 3]]).unwrap()
}

fn lower(op: Op, inputs: &[(DType, &[usize])]) -> Result<Module, Error> {
    let inputs = inputs.iter().map(|&(dtype, shape)| TensorType::new(dtype, shape)).collect();
    Collective { op, inputs }.lower(&pairs())
}

#[test]
fn the_order_of_siblings_does_not_change_the_text_but_the_order_of_members_does() {
    let collective = Collective { op: Op::AllGather, inputs: vec![TensorType::new(DType::F32, [3])] };
    let text = |groups| collective.lower(&ReplicaGroups::new(groups).unwrap()).unwrap().text;
    assert_eq!(text(vec![vec![1, 3], vec![0, 2]]), text(vec![vec![0, 2], vec![1, 3]]));
    assert_ne!(text(vec![vec![2, 0], vec![1, 3]]), text(vec![vec![0, 2], vec![1, 3]]));
}

#[test]
fn groups_that_a_tpu_refuses_are_refused() {
    for (groups, reason) in [
        (vec![], "no group"),
        (vec![vec![0, 1], vec![2]], "differ in size"),
        (vec![vec![0, 1], vec![1, 2]], "listed twice"),
        (vec![vec![0, 2]], "missing"),
    ] {
        assert!(ReplicaGroups::new(groups).unwrap_err().to_string().contains(reason), "{reason}");
    }
}

#[test]
fn results_keep_their_later_dimensions() {
    let sum = ReduceOp::Sum;
    let cases: [(Op, &[usize], &[usize]); 7] = [
        (Op::AllReduce(sum), &[], &[]),
        (Op::AllGather, &[], &[2]),
        (Op::AllGather, &[3, 5], &[6, 5]),
        (Op::ReduceScatter(sum), &[4, 5], &[2, 5]),
        (Op::ReduceScatter(sum), &[3, 4], &[6]),
        (Op::AllToAll, &[3, 4], &[3, 4]),
        (Op::Scatter, &[2, 7], &[1, 7]),
    ];
    for (op, input, output) in cases {
        let module = lower(op, &[(DType::F32, input)]).unwrap();
        assert_eq!(module.outputs, [TensorType::new(DType::F32, output)], "{op:?} {input:?}");
    }
}

#[test]
fn coalesced_tensors_share_one_transfer_per_type() {
    let inputs: [(DType, &[usize]); 3] = [(DType::F32, &[2, 3]), (DType::I32, &[5]), (DType::F32, &[])];
    let module = lower(Op::AllReduce(ReduceOp::Max), &inputs).unwrap();
    assert_eq!(module.text.matches("\"stablehlo.all_reduce\"").count(), 2);
    assert_eq!(module.outputs, inputs.map(|(dtype, shape)| TensorType::new(dtype, shape)));
}

/// The virtual slice accumulates widely whatever travels, so only the text can show this.
#[test]
fn narrow_partial_results_travel_as_f32_but_for_a_modules_plain_sum_of_bf16() {
    use ReduceOp::*;
    for (dtype, narrow) in [(DType::F16, "xf16>"), (DType::BF16, "xbf16>")] {
        for (reduce, size, is_wide) in [
            (Sum, 3, true),
            (Product, 3, true),
            (Avg, 2, true),
            (Avg, 3, true),
            (PremulSum, 2, true),
            (Sum, 2, false),
            (Max, 3, false),
        ] {
            for op in [Op::AllReduce(reduce), Op::ReduceScatter(reduce)] {
                let input = TensorType::new(dtype, [6]);
                let groups = ReplicaGroups::new(vec![(0..size as u32).collect()]).unwrap();
                let text = Collective { op, inputs: vec![input.clone()] }.lower(&groups).unwrap().text;
                let reducer = text.lines().find(|line| line.contains("^bb0")).unwrap();
                let is_plain_bf16 = dtype == DType::BF16 && matches!((reduce, size), (Sum, _) | (Avg, 2));
                assert!(text.contains(narrow), "{text}");
                assert_eq!(reducer.contains("tensor<f32>"), is_wide && !is_plain_bf16, "{text}");
                let ring = Ring { op, input, size, block_rows: None };
                assert_eq!(ring.travelling().unwrap().dtype, if is_wide { DType::F32 } else { dtype });
            }
        }
    }
}

#[test]
fn meaningless_collectives_are_refused_by_name() {
    let error = |op, dtype, shape: &[usize]| lower(op, &[(dtype, shape)]).unwrap_err().to_string();
    assert_eq!(
        error(Op::AllReduce(ReduceOp::Xor), DType::F32, &[2]),
        "reduce op BXOR is not defined for f32 tensors"
    );
    assert!(error(Op::AllToAll, DType::F32, &[3]).contains("f32[3] into 2"));
    assert!(error(Op::AllGather, DType::F32, &[0]).contains("non-empty"));
}

#[test]
fn rank_lists_fold_runs() {
    let name = |ranks: &[u32]| name_ranks(ranks.iter().copied().map(WorldRank));
    assert_eq!(name(&[2]), "rank 2");
    assert_eq!(name(&[3, 0, 1]), "ranks 0,1,3");
    assert_eq!(name(&[0, 1, 2, 3, 8]), "ranks 0-3,8");
}

/// The world's module on a slice, with the members in id order or in its reverse.
fn on_slice(name: &str, slices: u32, is_reversed: bool, op: Op, dtype: DType, shape: &[usize]) -> String {
    let topology = Topology::new(name.parse().unwrap(), slices).unwrap();
    let ids: Vec<_> = topology.devices().iter().map(|device| DeviceId(device.id)).collect();
    let mut members: Vec<_> = (0..topology.device_count()).collect();
    members.sort_by_key(|&member| i64::from(ids[member as usize].0) * if is_reversed { -1 } else { 1 });
    let groups = ReplicaGroups::new(vec![members]).unwrap().with_forms(Forms::on(topology), &ids);
    Collective { op, inputs: vec![TensorType::new(dtype, shape)] }.lower(&groups).unwrap().text
}

#[test]
fn a_large_flat_reduce_scatter_is_whole_tiles_of_the_type_that_travels_if_padding_is_cheap() {
    let cases: [(&str, DType, &[usize], &str); 10] = [
        ("v6e:2x2", DType::F32, &[4 * 65_536], "4x512x128xf32"),
        ("v6e:2x2", DType::F32, &[4 * 65_535], "262140xf32"),
        ("v6e:2x2", DType::F32, &[4, 65_537], "4x520x128xf32"),
        ("v6e:2x2", DType::BF16, &[4 * 131_073], "4x1040x128xbf16"),
        ("v6e:2x2", DType::F16, &[4 * 131_073], "4x1032x128xf32"),
        ("v6e:2x2", DType::I8, &[4 * 262_145], "4x2080x128xi8"),
        ("v6e:2x2", DType::F32, &[1024, 1024], "1024x1024xf32"),
        ("v6e:16x16", DType::F32, &[256 * 1821], "256x16x128xf32"),
        ("v6e:16x16", DType::F32, &[256 * 1820], "465920xf32"),
        ("v6e:1x1", DType::F32, &[1 << 20], "1048576xf32"),
    ];
    for (slice, dtype, shape, operand) in cases {
        let text = on_slice(slice, 1, false, Op::ReduceScatter(ReduceOp::Sum), dtype, shape);
        let expected = format!("use_global_device_ids}} : (tensor<{operand}>)");
        assert!(text.contains(&expected), "{dtype}{shape:?} on {slice}: {text}");
    }
}

#[test]
fn a_bf16_all_gather_is_bare_only_where_it_is_expected_to_stay_native() {
    let cases: [(&str, u32, bool, &[usize], bool); 10] = [
        ("v6e:2x2", 1, false, &[1 << 17], true),
        ("v5p:4x4x4", 1, false, &[64, 128], true),
        ("v6e:2x2", 1, true, &[1 << 17], false),
        ("v5p:4x4x4", 1, true, &[64, 128], false),
        ("v5p:4x4x4", 2, false, &[64, 128], false),
        ("v6e:8x8", 1, false, &[1 << 17], false),
        ("v6e:2x2", 1, false, &[1 << 16], false),
        ("v6e:2x2", 1, false, &[(1 << 17) + 1024], false),
        ("v5p:4x4x4", 1, false, &[72, 128], false),
        ("v5p:4x4x4", 1, false, &[64, 129], false),
    ];
    for (slice, slices, is_reversed, shape, is_bare) in cases {
        let text = on_slice(slice, slices, is_reversed, Op::AllGather, DType::BF16, shape);
        let operations = text.matches("\"stablehlo.").count();
        assert_eq!((operations == 1, !text.contains("ui16")), (is_bare, is_bare), "{shape:?} on {slice}");
    }
}
