//! Collectives on a device through PJRT, with no Python or PyTorch in the process.
//!
//! ```text
//! cargo build --release --example pjrt_collectives
//! tpurun --virtual v5e:2x2 --no-python target/release/examples/pjrt_collectives
//! ```

use std::sync::Arc;

use tpu_dist_collectives::{Collective, DType, GroupRank, Op, ReduceOp, TensorType};
use tpu_dist_pjrt::{Buffer, Plugin};
use tpu_dist_process_group::{
    self as pg, Call, DeviceRoute, Executor, Graph, Group, Item, Kind, Memory, Operands, Outcome, Packing,
    PjrtExecutor, Promise, Tensors, World,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// One buffer that already has the module's shape. A full core would also pad, join and stage its tensors.
struct OneBuffer(Arc<Buffer>);

impl Operands<Arc<Buffer>> for OneBuffer {
    fn pack(&mut self, _: &Packing) -> pg::Result<Vec<Arc<Buffer>>> {
        Ok(vec![self.0.clone()])
    }

    fn stage(&mut self) -> pg::Result<Memory> {
        Err(pg::Error::Backend("this example uses the device route only".into()))
    }
}

fn upload(route: &DeviceRoute<PjrtExecutor>, values: &[f32]) -> pg::Result<Arc<Buffer>> {
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    route.executor().upload(&TensorType::new(DType::F32, [values.len()]), &bytes)
}

fn download(buffer: &Buffer) -> Result<Vec<f32>> {
    Ok(buffer.download()?.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect())
}

fn run(
    route: &DeviceRoute<PjrtExecutor>,
    group: &Group,
    kind: Kind,
    input: &[f32],
    outputs: usize,
) -> Result<Vec<f32>> {
    let item = Item {
        dtype: DType::F32,
        input: Tensors::One(vec![input.len()]),
        output: Tensors::One(vec![outputs]),
    };
    match route.run(
        group,
        Call::new(kind, vec![item]),
        Promise::None,
        &mut OneBuffer(upload(route, input)?),
    )? {
        Outcome::Device { results, .. } => download(&results[0]),
        _ => Err("the call did not take the device route".into()),
    }
}

fn main() -> Result<()> {
    let world = World::from_environment()?;
    let client = Plugin::load(std::env::var("TPU_LIBRARY_PATH")?)?.client(&[])?;
    let route = DeviceRoute::new(&world, PjrtExecutor::new(client)?)?;
    let group = world.group("world", "world", &world.ranks())?;
    let (rank, size) = (world.rank().0, world.ranks().len());
    let own: Vec<f32> = (0..size as u32).map(|index| (10 * rank + index) as f32).collect();

    for (kind, input, outputs) in [
        (Kind::AllReduce(ReduceOp::Sum), &own[..], size),
        (Kind::AllGather, &own[..1], size),
        (Kind::ReduceScatter(ReduceOp::Max), &own[..], 1),
        (Kind::AllToAll, &own[..], size),
        (Kind::Broadcast(GroupRank(size as u32 - 1)), &own[..], size),
    ] {
        println!("{} {:?}", kind.name(), run(&route, &group, kind, input, outputs)?);
    }

    // The compile handshake. A core would list its own graph here, and compile it with the collectives inside.
    let mean =
        Collective { op: Op::AllReduce(ReduceOp::Avg), inputs: vec![TensorType::new(DType::F32, [size])] };
    for (name, constant) in [("equal graphs", 1), ("unequal graphs", rank)] {
        let mut graph = Graph::new(vec![format!("{mean:?}"), format!("constant {constant}")], 1, name);
        let fused = route.run_graph(&mut graph, &[&group], Promise::None, |groups| {
            let program = route.executor().compile(&mean.lower(&groups[0])?)?;
            route.executor().run(&program, &[&upload(&route, &own)?])
        })?;
        match fused {
            Some(results) => println!("{name}: fused {:?}", download(&results[0])?),
            None => println!(
                "{name}: split {:?}",
                run(&route, &group, Kind::AllReduce(ReduceOp::Avg), &own, size)?
            ),
        }
    }
    Ok(())
}
