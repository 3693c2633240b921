//! Every operation, reduce op and element type of our lowering, run and compared with the reference.

use tpu_dist_collectives::{
    Collective, DType, DeviceId, Forms, Op, Operand, ReduceOp, ReplicaGroups, TensorType,
};
use tpu_dist_pjrt::{Buffer, Client, CompileOptions, Plugin, Program, Value};

use crate::harness::{engine, on_slice};
use crate::reference;

/// The devices of a module, and the positions among them that this process drives.
struct Devices<'a> {
    client: &'a Client,
    ids: &'a [DeviceId],
    local: Vec<usize>,
    /// Whether XLA's in-process collectives serve them. Those have no and, or or xor of integers, and their
    /// minimum and maximum keep a NaN only on some members. The virtual slice's run covers both.
    on_xla: bool,
}

impl Devices<'_> {
    fn upload(&self, local: usize, ty: &TensorType, elements: &[u64]) -> Buffer {
        let bytes = elements.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(ty.dtype.size()));
        self.client.upload(local, ty, &bytes.collect::<Vec<_>>()).unwrap()
    }

    /// Checks every operation, with one tensor of each shape for each element type that suits it.
    fn check_all(&self, groups: &[&[u32]], shapes: &[&[usize]]) {
        let groups = ReplicaGroups::new(groups.iter().map(|group| group.to_vec()).collect()).unwrap();
        let mut random = fastrand::Rng::with_seed(5);
        let mut check = |op, suits: &dyn Fn(DType) -> bool| {
            let dtypes = DType::ALL.iter().filter(|&&dtype| suits(dtype));
            let inputs =
                dtypes.flat_map(|&dtype| shapes.iter().map(move |&shape| TensorType::new(dtype, shape)));
            let inputs: Vec<_> = inputs.collect();
            if !inputs.is_empty() || op == Op::Barrier {
                self.check(&Collective { op, inputs }, &groups, &mut random);
            }
        };
        for &op in ReduceOp::ALL {
            let bitwise = matches!(op, ReduceOp::And | ReduceOp::Or | ReduceOp::Xor);
            let runs = |dtype| !(self.on_xla && bitwise) || (dtype == DType::Bool && op != ReduceOp::Xor);
            check(Op::AllReduce(op), &|dtype| op.resolve(dtype).is_ok() && runs(dtype));
            // A 64-bit reduce_scatter reduces after its transfer.
            check(Op::ReduceScatter(op), &|dtype| {
                op.resolve(dtype).is_ok() && (runs(dtype) || dtype.size() == 8)
            });
        }
        // Without an f64 tensor, the factor is an f32.
        check(Op::AllReduce(ReduceOp::PremulSum), &|dtype| dtype == DType::BF16);
        for op in [Op::AllGather, Op::AllToAll, Op::Broadcast, Op::Scatter] {
            check(op, &|_| true);
        }
        check(Op::Barrier, &|_| false);
    }

    /// Checks each operation that a form changes, on a group of all devices, with tiles at any size.
    fn check_forms(&self, members: &[u32]) {
        use DType::{BF16, Bool, F16, F32, F64, I8, I64};
        let forms = Forms { large_bytes: 0, id_order: true, bare_gather: false };
        let groups = ReplicaGroups::new(vec![members.to_vec()]).unwrap().with_forms(forms, self.ids);
        let mut random = fastrand::Rng::with_seed(8);
        let cases: [(Op, &[DType], &[usize]); 9] = [
            (Op::ReduceScatter(ReduceOp::Avg), &[F16, F32], &[1001]),
            (Op::ReduceScatter(ReduceOp::Min), &[Bool, I8], &[31 * 128]),
            (Op::ReduceScatter(ReduceOp::PremulSum), &[F32, F64], &[1000, 7]),
            (Op::ReduceScatter(ReduceOp::Sum), &[I64, BF16], &[5]),
            (Op::Scatter, &[BF16, F64], &[2047]),
            (Op::AllGather, DType::ALL, &[1, 6]),
            (Op::AllToAll, &[F32], &[3]),
            (Op::Broadcast, &[F32, F64], &[3]),
            (Op::AllReduce(ReduceOp::Sum), &[F32], &[3]),
        ];
        for (op, dtypes, blocks) in cases {
            let of = |dtype| blocks.iter().map(move |block| TensorType::new(dtype, [members.len() * block]));
            let collective = Collective { op, inputs: dtypes.iter().copied().flat_map(of).collect() };
            let is_padded = collective.lower(&groups).unwrap().text.contains("stablehlo.pad");
            assert_eq!(is_padded, blocks[0] >= 1000, "{op:?}");
            self.check(&collective, &groups, &mut random);
        }
    }

    fn check(&self, collective: &Collective, groups: &ReplicaGroups, random: &mut fastrand::Rng) {
        let (op, module) = (collective.op, collective.lower(groups).unwrap());
        let extremum = [ReduceOp::Min, ReduceOp::Max]
            .iter()
            .any(|&by| op == Op::AllReduce(by) || op == Op::ReduceScatter(by));
        let with_nan = !(self.on_xla && extremum);
        let mut tensor = |ty: &TensorType| -> Vec<u64> {
            (0..ty.count()).map(|index| reference::element(op, ty.dtype, index, with_nan, random)).collect()
        };
        let inputs: Vec<Vec<_>> =
            self.ids.iter().map(|_| collective.inputs.iter().map(&mut tensor).collect()).collect();
        // Each group has a root of its own.
        let membership = |position: usize| {
            let mut all = groups.groups().iter().enumerate();
            let found = all.find_map(|(index, group)| {
                Some((
                    group,
                    group.iter().position(|&member| member as usize == position)?,
                    (index + 1) % group.len(),
                ))
            });
            found.unwrap()
        };

        let mut buffers = Vec::new();
        for (local, &position) in self.local.iter().enumerate() {
            let ((_, me, root), factor) = (membership(position), reference::factor(position));
            let operand = module.operand.map(|operand| match operand {
                Operand::RankAndRoot => (TensorType::new(DType::I32, [2]), vec![me as u64, root as u64]),
                Operand::Factor(DType::F64) => (TensorType::new(DType::F64, []), vec![factor.to_bits()]),
                Operand::Factor(dtype) => {
                    (TensorType::new(dtype, []), vec![(factor as f32).to_bits().into()])
                }
            });
            let all = collective
                .inputs
                .iter()
                .zip(&inputs[position])
                .chain(operand.iter().map(|(ty, bits)| (ty, bits)));
            buffers.push(all.map(|(ty, elements)| self.upload(local, ty, elements)).collect::<Vec<_>>());
        }
        // LLVM's optimiser would take most of the time. XLA's own passes still run.
        let mut options =
            CompileOptions::spmd(self.ids).with_flag("xla_backend_optimization_level", Value::Int(0));
        if self.on_xla {
            options = options.with_flag("xla_cpu_enable_fast_min_max", Value::Bool(false));
        }
        let executable = self.client.compile(Program::Mlir(module.text.as_bytes()), &options);
        let arguments: Vec<_> = buffers.iter().map(|list| list.iter().collect()).collect();
        let results = executable.and_then(|executable| executable.run(&arguments));
        let results = results.unwrap_or_else(|error| panic!("{op:?}: {error}"));

        for (&position, results) in self.local.iter().zip(results) {
            assert_eq!(results.len(), module.outputs.len());
            let (group, me, root) = membership(position);
            for (index, (buffer, ty)) in results.iter().zip(&module.outputs).enumerate() {
                let input = |&member: &u32| {
                    (member as usize, inputs[member as usize].get(index).map_or(&[][..], Vec::as_slice))
                };
                let members: Vec<_> = group.iter().map(input).collect();
                let expected = reference::result(op, ty.dtype, &members, me, root);
                let widen =
                    |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
                let found: Vec<_> = buffer.download().unwrap().chunks(ty.dtype.size()).map(widen).collect();
                let agree = found.iter().zip(&expected).all(|(&a, &b)| reference::agree(op, ty.dtype, a, b));
                assert!(
                    agree && found.len() == expected.len() && found.len() == ty.count(),
                    "{op:?} to {ty} on member {me} of {group:?}\n   found {found:x?}\nexpected {expected:x?}\n    from {members:x?}"
                );
            }
        }
    }
}

fn on_xla(count: usize, body: impl FnOnce(Devices)) {
    let options = [("cpu_device_count", Value::Int(count as i64))];
    let client = Plugin::load(engine()).unwrap().client(&options).unwrap();
    let ids: Vec<_> = client.devices().unwrap().iter().map(|device| device.id).collect();
    body(Devices { client: &client, ids: &ids, local: (0..count).collect(), on_xla: true });
}

#[test]
fn xla_runs_single_tensors_on_the_world() {
    on_xla(4, |devices| devices.check_all(&[&[0, 1, 2, 3]], &[&[8, 5]]));
}

#[test]
fn xla_runs_coalesced_tensors_on_unordered_groups_of_three() {
    on_xla(6, |devices| devices.check_all(&[&[4, 0, 2], &[1, 5, 3]], &[&[3, 7], &[2, 9]]));
}

#[test]
fn the_virtual_slice_runs_them_across_two_slices() {
    on_slice("v5e:1x2", 2, |rank| {
        Devices { client: &rank.client, ids: &rank.ids, local: vec![rank.index], on_xla: false }
            .check_all(&[&[2, 0, 3, 1]], &[&[2, 10]]);
    });
}

#[test]
fn xla_runs_the_forms_on_three_devices() {
    on_xla(3, |devices| devices.check_forms(&[2, 0, 1]));
}

#[test]
fn the_virtual_slice_runs_the_forms_across_two_slices() {
    on_slice("v5e:1x2", 2, |rank| {
        Devices { client: &rank.client, ids: &rank.ids, local: vec![rank.index], on_xla: false }
            .check_forms(&[2, 0, 3, 1]);
    });
}
