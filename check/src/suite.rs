//! Every kind of module that the process group can launch on a mesh.

use tpu_dist_collectives::{
    Collective, DType, DeviceId, Error, Forms, Op, Permute, RaggedAllToAll, ReduceOp, ReplicaGroups, Ring,
    RingStep, TensorType,
};
use tpu_dist_topology::{Mesh, Topology};

/// One operation on every element type that it suits. Each type gets its own transfer in the module, the same
/// as it would in a module of its own.
#[derive(Clone, Debug)]
pub struct Case {
    /// The groups, the operation and the form, such as `axis 0: all_reduce sum, single`.
    pub name: String,
    lowered: Lowered,
    groups: ReplicaGroups,
}

#[derive(Clone, Debug)]
enum Lowered {
    Collective(Collective),
    Permute(Permute),
    Ragged(RaggedAllToAll),
    Ring(Ring, RingStep),
}

impl Case {
    /// The module's StableHLO.
    pub fn text(&self) -> Result<String, Error> {
        let module = match &self.lowered {
            Lowered::Collective(collective) => collective.lower(&self.groups),
            Lowered::Permute(permute) => permute.lower(&self.groups),
            Lowered::Ragged(ragged) => ragged.lower(&self.groups),
            Lowered::Ring(ring, step) => ring.lower(*step),
        };
        Ok(module?.text)
    }

    /// A case for each of this one's types, to find which of them a refusal is about. Empty if it has one.
    pub fn by_dtype(&self) -> Vec<Case> {
        let Lowered::Collective(collective) = &self.lowered else { return Vec::new() };
        let batches: Vec<_> = collective.inputs.chunk_by(|a, b| a.dtype == b.dtype).collect();
        let case = |inputs: &&[TensorType]| Case {
            name: format!("{}, {}", self.name, inputs[0].dtype),
            lowered: Lowered::Collective(Collective { op: collective.op, inputs: inputs.to_vec() }),
            groups: self.groups.clone(),
        };
        if batches.len() > 1 { batches.iter().map(case).collect() } else { Vec::new() }
    }
}

/// The modules that take one tensor, each on the element types that it treats differently.
fn others(size: usize) -> Vec<(String, Lowered)> {
    let mut all = Vec::new();
    for dtype in [DType::BF16, DType::F64] {
        let (input, targets) = (TensorType::new(dtype, [3, 5]), (1..=size).map(|next| next % size).collect());
        all.push((format!("{} {dtype}", Permute::NAME), Lowered::Permute(Permute { input, targets })));
    }
    for row in [1, 256] {
        let ty = TensorType::new(DType::BF16, [16, row]);
        let ragged = RaggedAllToAll { input: ty.clone(), output: ty, slices: size };
        all.push((format!("{} rows of {row}", RaggedAllToAll::NAME), Lowered::Ragged(ragged)));
    }
    for (step, op, dtype) in [
        (RingStep::Take, Op::Broadcast, DType::BF16),
        (RingStep::Fold, Op::AllReduce(ReduceOp::PremulSum), DType::F64),
        (RingStep::Finish, Op::AllReduce(ReduceOp::Avg), DType::F16),
        (RingStep::Finish, Op::AllReduce(ReduceOp::Avg), DType::I64),
        (RingStep::Join, Op::Broadcast, DType::BF16),
    ] {
        let ring = Ring { op, input: TensorType::new(dtype, [8 * size + 1, 3]), size, block_rows: None };
        all.push((format!("ring {step:?} {dtype}").to_lowercase(), Lowered::Ring(ring, step)));
    }
    for (step, op, dtype) in [
        (RingStep::Take, Op::Broadcast, DType::BF16),
        (RingStep::Begin, Op::Broadcast, DType::F64),
        (RingStep::Put, Op::Broadcast, DType::BF16),
        (RingStep::Finish, Op::AllReduce(ReduceOp::Avg), DType::F32),
    ] {
        let ring = Ring { op, input: TensorType::new(dtype, [20, 3]), size, block_rows: Some(7) };
        all.push((format!("uneven ring {step:?} {dtype}").to_lowercase(), Lowered::Ring(ring, step)));
    }
    all
}

/// Collectives that are large enough for each of the [`Forms`].
fn large(size: usize) -> [(String, Lowered); 6] {
    let block = (Forms::ANYWHERE.large_bytes / size).next_multiple_of(1 << 14);
    let sum = Op::ReduceScatter(ReduceOp::Sum);
    [
        ("flat", sum, DType::F32, vec![size * block]),
        ("flat", sum, DType::BF16, vec![size * block]),
        ("padded", sum, DType::BF16, vec![size * (block - 3)]),
        ("matrix", sum, DType::BF16, vec![size * 256, 1024]),
        ("flat", Op::AllGather, DType::F32, vec![block]),
        ("flat", Op::AllGather, DType::BF16, vec![block]),
    ]
    .map(|(form, op, dtype, shape)| {
        let collective = Collective { op, inputs: vec![TensorType::new(dtype, shape)] };
        (format!("large {form} {} {dtype}", op.name()), Lowered::Collective(collective))
    })
}

/// Each operation, on single and on coalesced tensors, for the world and for each axis of `mesh`.
pub fn suite(topology: Topology, mesh: Option<&Mesh>) -> Result<Vec<Case>, Error> {
    let ids: Vec<_> = topology.devices().iter().map(|device| DeviceId(device.id)).collect();
    let as_in_a_job =
        |groups| ReplicaGroups::new(groups).map(|all| all.with_forms(Forms::on(topology), &ids));
    let world = as_in_a_job(vec![(0..topology.device_count()).collect()])?;
    let mut splits = vec![("world".to_owned(), world)];
    let rings = mesh.iter().flat_map(|mesh| (0..mesh.axes().len()).map(|axis| mesh.rings(axis)));
    for (axis, rings) in rings.enumerate() {
        let groups = as_in_a_job(rings)?;
        if groups.group_size() > 1 && groups != splits[0].1 {
            splits.push((format!("axis {axis}"), groups));
        }
    }
    let reductions = ReduceOp::ALL.iter().flat_map(|&op| [Op::AllReduce(op), Op::ReduceScatter(op)]);
    let ops: Vec<_> = reductions.chain([Op::AllGather, Op::AllToAll, Op::Broadcast, Op::Scatter]).collect();

    let mut cases = Vec::new();
    for (split, groups) in splits {
        let mut add = |name: String, op, inputs| {
            cases.push(Case {
                name,
                lowered: Lowered::Collective(Collective { op, inputs }),
                groups: groups.clone(),
            });
        };
        let size = groups.group_size();
        let forms = [("single", vec![vec![size, 3]]), ("coalesced", vec![vec![size, 2], vec![3 * size]])];
        for (form, shapes) in &forms {
            for &op in &ops {
                let (name, reduce) = match op {
                    Op::AllReduce(reduce) | Op::ReduceScatter(reduce) => {
                        (format!("{} {reduce}", op.name()), Some(reduce))
                    }
                    _ => (op.name().to_owned(), None),
                };
                let dtypes =
                    DType::ALL.iter().filter(|&&dtype| reduce.is_none_or(|op| op.resolve(dtype).is_ok()));
                let inputs = dtypes
                    .flat_map(|&dtype| shapes.iter().map(move |shape| TensorType::new(dtype, &shape[..])));
                add(format!("{split}: {name}, {form}"), op, inputs.collect());
            }
        }
        // With no f64 beside it, the factor is an f32.
        let scalar = vec![TensorType::new(DType::BF16, [])];
        add(format!("{split}: all_reduce premul_sum, scalar"), Op::AllReduce(ReduceOp::PremulSum), scalar);
        add(format!("{split}: barrier"), Op::Barrier, Vec::new());
        let case =
            |(name, lowered)| Case { name: format!("{split}: {name}"), lowered, groups: groups.clone() };
        cases.extend(others(size).into_iter().chain(large(size)).map(case));
    }
    Ok(cases)
}
