//! Prints the seconds that checking, numbering and recording add to an 8-byte all_reduce on two ranks.

use std::time::Instant;

use tpu_dist_collectives::{DType, ReduceOp, WorldRank};
use tpu_dist_fabric::{Endpoint, Join, MemoryStore, Reduction, Region, Stall};
use tpu_dist_process_group::{Call, Memory, Settings, World};

const CALLS: u32 = 100_000;

fn seconds_per_call(mut call: impl FnMut()) -> f64 {
    let batch = |_| {
        let start = Instant::now();
        (0..CALLS).for_each(|_| call());
        (start.elapsed() / CALLS).as_secs_f64()
    };
    (0..5).map(batch).fold(f64::INFINITY, f64::min)
}

fn rank(rank: u32, mut store: MemoryStore) -> Result<f64, Box<dyn std::error::Error + Send + Sync>> {
    let (join, mut bytes) = (Join::new(WorldRank(rank), 2), [0; 8]);
    let mut watch = |stall: &Stall| stall.waited.as_secs() < 60;
    let world = World::join(&mut store, join.clone(), Settings::default())?;
    let endpoint = Endpoint::join(&mut store, Join { prefix: "bare".into(), ..join }, &mut watch)?;
    let (group, mut channel) =
        (world.group("0", "0", &world.ranks())?, endpoint.channel("0", &world.ranks())?);

    let (call, address) =
        (Call::all_reduce(DType::F32, &[2], ReduceOp::Sum), bytes.as_mut_ptr().expose_provenance());
    // SAFETY: `bytes` is the tensor, and outlives each call.
    let arguments = || (call.clone(), unsafe { Memory::new(vec![address; 2], Box::new(())) });
    let making = seconds_per_call(|| drop(std::hint::black_box(arguments())));
    let checked = seconds_per_call(|| {
        let (call, memory) = arguments();
        group.run(call, memory).expect("the ranks agree");
    });

    let (data, sum) = (Region::from(&mut bytes[..]), Reduction::new(DType::F32, ReduceOp::Sum)?);
    let bare = seconds_per_call(|| {
        let call = tpu_dist_fabric::Call { digest: 1, describe: &String::new, watch: &mut watch };
        channel
            .begin(call)
            .and_then(|mut session| session.all_reduce(data, data, sum))
            .expect("the ranks agree");
    });
    Ok(checked - making - bare)
}

fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let (store, shared) = {
        let store = MemoryStore::default();
        (store.clone(), store)
    };
    let other = std::thread::spawn(move || rank(1, shared));
    println!("{:e}", rank(0, store)?);
    other.join().expect("the other rank does not panic").map(drop)
}
