//! Mesh placement.
//!
//! Each coordinate of a chip is written as digits of mixed radix, and each mesh axis owns some of them.
//! [`search`] picks the owners, and [`ring`] orders each axis's digits into a ring. The result is then
//! routed link by link, beside a few plain orders, and the cheapest wins. The exception is a mesh of one axis on a
//! slice that [needs id order](crate::Slice::needs_id_order), which gets that order whatever the model says.

mod frame;
mod ring;
mod search;

use self::frame::{CORE, Cell, Digit, Frame};
use crate::{AxisCost, Device, Error, Generation, Mesh, MeshRequest, Topology};

/// Traffic is relative. Bandwidth is weighed against delay as if each all-reduce were this large.
const TYPICAL_BYTES: f64 = (64 << 20) as f64;

/// An axis with more than one device in a slice.
struct Demand {
    axis: usize,
    within: u32,
    slices: u32,
}

/// Lower is better: weighted time, where traffic is given, and then each axis from the busiest down.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rating {
    picoseconds: u64,
    axes: Vec<(bool, u32, u32)>,
}

/// What makes one layout better than another.
struct Goal {
    generation: Generation,
    /// The largest is 1, or all are 0.
    weights: Vec<f64>,
}

impl Goal {
    fn new(generation: Generation, request: &MeshRequest) -> Self {
        let weights = match &request.traffic {
            None => vec![0.0; request.shape.len()],
            Some(traffic) => {
                let most = traffic.iter().copied().fold(0.0, f64::max);
                traffic.iter().map(|traffic| traffic / most).collect()
            }
        };
        Self { generation, weights }
    }

    /// Adds the next axis, going from the busiest to the quietest.
    fn add(&self, rating: &mut Rating, axis: usize, cost: AxisCost) {
        let seconds = self.weights[axis] * cost.all_reduce_seconds(self.generation, TYPICAL_BYTES);
        rating.picoseconds += (seconds * 1e12) as u64;
        rating.axes.push((cost.slices > 1, cost.link_load, cost.hops));
    }
}

impl Topology {
    /// Lays a mesh out on the devices. The result depends on nothing but the topology and the request.
    pub fn place(&self, request: &MeshRequest) -> Result<Mesh, Error> {
        self.place_devices(request, &self.devices())
    }

    /// The same for [`devices`](Self::devices) that may have other ids.
    pub(crate) fn place_devices(&self, request: &MeshRequest, devices: &[Device]) -> Result<Mesh, Error> {
        request.check(*self)?;
        let (shape, busiest_first) = (&request.shape, request.busiest_first());
        let dcn = request.dcn_shape.clone().unwrap_or_else(|| request.default_dcn_shape(self.slices()));
        let within: Vec<_> = shape.iter().zip(&dcn).map(|(size, slices)| size / slices).collect();
        let goal = Goal::new(self.slice().generation(), request);
        let measure = |ranks: &[u32]| {
            let layout: Vec<Device> = ranks.iter().map(|&rank| devices[rank as usize]).collect();
            AxisCost::measure(*self, shape, &layout)
        };
        let rate = |axes: &[AxisCost]| {
            let mut rating = Rating::default();
            busiest_first.iter().for_each(|&axis| goal.add(&mut rating, axis, axes[axis]));
            rating
        };

        let mut plain: Vec<_> = (0..self.device_count()).collect();
        let rank_order = measure(&plain);
        let (axes, ranks) = if self.slice().needs_id_order() && shape.contains(&self.device_count()) {
            plain.sort_by_key(|&rank| devices[rank as usize].id);
            (measure(&plain), plain)
        } else {
            let demands: Vec<_> = (busiest_first.iter().filter(|&&axis| within[axis] > 1))
                .map(|&axis| Demand { axis, within: within[axis], slices: dcn[axis] })
                .collect();
            let layouts = self.layouts(&demands, &goal);
            let spread_out = layouts.iter().map(|layout| spread(layout, &within, &dcn));
            let measured = spread_out.map(|ranks| (measure(&ranks), ranks));
            // Over the whole job, rank order may cut rings unevenly at a slice's edge, so it loses ties.
            let unplanned = request.dcn_shape.is_none().then(|| (rank_order.clone(), plain));
            measured.chain(unplanned).min_by_key(|(axes, _)| rate(axes)).unwrap_or_default()
        };
        let warnings = if request.dcn_shape.is_none() { warnings(&axes, &busiest_first) } else { Vec::new() };
        let devices = ranks.iter().map(|&rank| devices[rank as usize]).collect();
        Ok(Mesh { topology: *self, ranks, devices, axes, rank_order, warnings })
    }

    /// The layouts of one slice that are worth routing.
    fn layouts(&self, demands: &[Demand], goal: &Goal) -> Vec<Vec<u32>> {
        // Rank order goes first, so that it stays wherever nothing beats it.
        let mut layouts = vec![(0..self.slice().device_count()).collect()];
        let frames = Frame::all(self.slice());
        layouts.extend(frames.iter().filter_map(|frame| self.search(frame, demands, goal)));
        layouts.extend(self.plain_orders(&frames[0]));
        layouts
    }

    /// The best layout of one slice in this frame, as row-major ranks.
    fn search(&self, frame: &Frame, demands: &[Demand], goal: &Goal) -> Option<Vec<u32>> {
        let footprints = search::footprints(frame, demands, goal)?;
        let mirrored = [0, 1, 2].map(|dim| footprints.iter().any(|owned| frame.mirrors(dim, owned[dim])));
        let mut axes: Vec<_> = demands.iter().zip(&footprints).collect();
        axes.sort_by_key(|(demand, _)| demand.axis);
        let mut cells: Vec<Cell> = vec![[0; 4]];
        for (demand, footprint) in axes {
            let ring = ring::order(frame, footprint, demand.slices == 1);
            let around = |base: Cell| ring.iter().map(move |step| std::array::from_fn(|d| base[d] + step[d]));
            cells = cells.into_iter().flat_map(around).collect();
        }
        Some(
            cells.into_iter().map(|cell| self.rank_at(0, frame.coords(cell, mirrored), cell[CORE])).collect(),
        )
    }

    /// One slice in id order and along a snake. They can win where a ring does not fill whole chips.
    fn plain_orders(&self, frame: &Frame) -> [Vec<u32>; 2] {
        let mut cells = ring::snake(&frame.lengths.map(|size| Digit { stride: 1, size }));
        let ranks =
            |cells: &[Cell]| cells.iter().map(|&[x, y, z, core]| self.rank_at(0, [x, y, z], core)).collect();
        let snake = ranks(&cells);
        cells.sort_by_key(|&[x, y, z, core]| [z, y, x, core]);
        [ranks(&cells), snake]
    }
}

/// Repeats one slice's layout on every slice. A ring finishes with a slice before it goes to the next.
fn spread(layout: &[u32], within: &[u32], dcn: &[u32]) -> Vec<u32> {
    let mut places = vec![(0, 0)];
    for (&within, &slices) in within.iter().zip(dcn) {
        let along = |(slice, index): (u32, u32)| {
            (0..slices * within).map(move |at| (slice * slices + at / within, index * within + at % within))
        };
        places = places.into_iter().flat_map(along).collect();
    }
    places.into_iter().map(|(slice, index)| slice * layout.len() as u32 + layout[index as usize]).collect()
}

/// Names each axis that crosses DCN although it is the busiest of several, or a quieter one uses ICI.
fn warnings(axes: &[AxisCost], busiest_first: &[usize]) -> Vec<String> {
    // An axis of size 1 carries nothing, wherever it stands.
    let idle = busiest_first.iter().take_while(|&&axis| axes[axis].size == 1).count();
    let busiest_first = &busiest_first[idle..];
    let warning = |(place, &axis): (usize, &usize)| {
        let quieter = &busiest_first[place + 1..];
        let busy =
            (place == 0 && !quieter.is_empty()) || quieter.iter().any(|&q| axes[q].size > axes[q].slices);
        (busy && axes[axis].slices > 1).then(|| {
            format!(
                "mesh axis {axis} (size {}) is busy but must cross DCN, which is far slower than ICI: the sizes \
                 of the quieter axes do not multiply to a multiple of the number of slices",
                axes[axis].size
            )
        })
    };
    busiest_first.iter().enumerate().filter_map(warning).collect()
}
