//! How long a plan takes, and how it compares with rank order. Prints a Markdown table.

use std::time::Instant;

use tpu_dist_topology::{AxisCost, Error, MeshRequest, Topology};

fn scores(axes: &[AxisCost]) -> String {
    axes.iter().map(|axis| format!("{}/{}", axis.link_load, axis.hops)).collect::<Vec<_>>().join(" ")
}

fn main() -> Result<(), Error> {
    println!("| Topology | Chips | Shape | Load/hops, planned | Load/hops, rank order | Median of 5 plans |");
    println!("|---|---|---|---|---|---|");
    let cases: [(&str, u32, &[u32], bool); 10] = [
        ("v5e:4x4", 1, &[2, 8], false),
        ("v6e:16x16", 1, &[32, 8], false),
        ("v6e:16x16", 36, &[36, 32, 8], false),
        ("8i:4x8x36", 1, &[36, 8, 8], false),
        ("v5p:16x16x32_twisted", 1, &[8, 32, 32], false),
        ("tpu7x:16x24x24", 1, &[18432], false),
        ("tpu7x:16x24x24", 1, &[36, 64, 8], false),
        ("tpu7x:16x24x24", 1, &[4, 6, 8, 12, 8], false),
        ("tpu7x:16x24x24", 1, &[4, 6, 8, 12, 8], true),
        ("tpu7x:16x24x24", 1, &[2, 3, 4, 2, 4, 6, 4, 4], false),
    ];
    for (name, slices, shape, equal_traffic) in cases {
        let topology = Topology::new(name.parse()?, slices)?;
        let traffic = equal_traffic.then(|| vec![1.0; shape.len()]);
        let request = MeshRequest { traffic, ..MeshRequest::new(shape) };
        let mesh = topology.place(&request)?;
        let mut times = [(); 5].map(|()| {
            let start = Instant::now();
            drop(std::hint::black_box(topology.place(&request)));
            start.elapsed()
        });
        times.sort();
        println!(
            "| {topology} | {} | {shape:?}{} | {} | {} | {:.1} ms |",
            topology.slice().chips() * slices,
            if equal_traffic { ", equal traffic" } else { "" },
            scores(mesh.axes()),
            scores(mesh.rank_order()),
            times[2].as_secs_f64() * 1e3,
        );
    }
    Ok(())
}
