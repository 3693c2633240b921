//! What can be said of a module without running it. Its results are checked in `virtual-slice`'s tests.

use tpu_dist_collectives::*;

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
