//! The order in which an axis visits its footprint, and what that costs.
//!
//! All rings of an axis are shifted copies of one another. A step along a digit of stride `t` is `t` hops
//! long and shares its links with `t` copies, and each order here uses a directed link once at most. So
//! the cost follows from the strides, with nothing routed.

use super::frame::{CORE, Cell, Footprint, Frame};

/// The dimensions in which the footprint has chips to visit, smallest stride first.
fn chip_dims(footprint: &Footprint) -> Vec<usize> {
    let mut dims: Vec<_> = (0..CORE).filter(|&dim| footprint[dim].size > 1).collect();
    dims.sort_by_key(|&dim| footprint[dim].stride);
    dims
}

/// How to get back to the start.
enum Way {
    /// No need to, or a single step does it.
    Snake,
    /// Out on one device of each chip, and back on the other.
    OutAndBack,
    /// Along a line: out on every second position, and back on the rest.
    Fold(usize),
    /// Along a spine in this dimension, which is even or wraps, and back through its teeth.
    Comb(usize),
    /// An odd grid has no ring of single steps. This takes one double step, in this dimension.
    OddComb(usize),
}

/// `closed` is false for an axis that spans slices: its ring leaves the slice and need not return.
fn way(frame: &Frame, footprint: &Footprint, closed: bool) -> Way {
    let dims = chip_dims(footprint);
    let closes = |dim: usize| frame.closes(dim, footprint[dim]);
    match dims[..] {
        _ if !closed || (frame.is_boardfly() && dims.iter().any(|&dim| dim > 0)) => Way::Snake,
        [] => Way::Snake,
        _ if footprint[CORE].size > 1 => Way::OutAndBack,
        [dim] if closes(dim) || footprint[dim].size == 2 => Way::Snake,
        [dim] => Way::Fold(dim),
        _ => match dims.iter().find(|&&dim| footprint[dim].size.is_multiple_of(2) || closes(dim)) {
            Some(&dim) => Way::Comb(dim),
            None => Way::OddComb(dims[0]),
        },
    }
}

/// The link load and the hops of [`order`]: exact on meshes and plain tori, an estimate elsewhere.
pub(super) fn price(frame: &Frame, footprint: &Footprint, closed: bool) -> (u32, u32) {
    let (mut load, mut hops) = (0, 0);
    for dim in chip_dims(footprint) {
        let stride = footprint[dim].stride;
        let step = if frame.is_boardfly() && dim > 0 {
            // Every ring that starts on a board, or in a group, leaves it by the same link.
            ((0..dim).map(|inner| frame.lengths[inner] / footprint[inner].size).product(), 4 * dim as u32 - 1)
        } else if frame.mirrors(dim, footprint[dim]) {
            (stride / 2, stride - 1)
        } else {
            (stride, stride)
        };
        (load, hops) = (load.max(step.0), hops.max(step.1));
    }
    if let Way::Fold(dim) | Way::OddComb(dim) = way(frame, footprint, closed) {
        hops = hops.max(2 * footprint[dim].stride);
    }
    (load * frame.lengths[CORE] / footprint[CORE].size, hops)
}

/// The footprint's cells, in ring order.
pub(super) fn order(frame: &Frame, footprint: &Footprint, closed: bool) -> Vec<Cell> {
    // Each is a position along `dim` and a position on a snake through the other dimensions.
    let unroll = |dim: usize, walk: &dyn Fn(u32, u32) -> Vec<(u32, u32)>| {
        let mut others = *footprint;
        others[dim].size = 1;
        let others = snake(&others);
        let cell = |(along, across): (u32, u32)| {
            let mut cell = others[across as usize];
            cell[dim] = along * footprint[dim].stride;
            cell
        };
        walk(footprint[dim].size, others.len() as u32).into_iter().map(cell).collect()
    };
    match way(frame, footprint, closed) {
        Way::Snake => snake(footprint),
        Way::OutAndBack => unroll(CORE, &comb),
        Way::Fold(dim) => unroll(dim, &|length, _| {
            (0..length).step_by(2).chain((1..length).step_by(2).rev()).map(|along| (along, 0)).collect()
        }),
        Way::Comb(dim) => unroll(dim, &comb),
        Way::OddComb(dim) => unroll(dim, &odd_comb),
    }
}

/// A path of single steps through the footprint, with a chip's devices side by side.
pub(super) fn snake(footprint: &Footprint) -> Vec<Cell> {
    let mut path = vec![[0; 4]];
    for dim in [CORE, 0, 1, 2] {
        let mut layer = std::mem::take(&mut path);
        for position in 0..footprint[dim].size {
            layer.iter_mut().for_each(|cell| cell[dim] = position * footprint[dim].stride);
            path.extend(&layer);
            layer.reverse();
        }
    }
    path
}

/// Walks columns `columns` of a grid, leaving out row 0: the first away from that row, the next back.
fn teeth(columns: impl Iterator<Item = u32>, rows: u32) -> impl Iterator<Item = (u32, u32)> {
    columns.enumerate().flat_map(move |(turn, column)| {
        (1..rows).map(move |row| (column, if turn % 2 == 0 { row } else { rows - row }))
    })
}

/// A ring of single steps through a grid whose columns are even in number, or wrap.
fn comb(columns: u32, rows: u32) -> Vec<(u32, u32)> {
    if columns.is_multiple_of(2) {
        return (0..columns).map(|column| (column, 0)).chain(teeth((0..columns).rev(), rows)).collect();
    }
    // Column 0 is the way back. Each row ends next to it, directly or round the wrap.
    let sweep =
        |row: u32| (1..columns).map(move |at| (if row.is_multiple_of(2) { at } else { columns - at }, row));
    (0..rows).flat_map(sweep).chain((0..rows).rev().map(|row| (0, row))).collect()
}

/// A ring through an odd grid, whose only double step is from column 0 to column 2.
fn odd_comb(columns: u32, rows: u32) -> Vec<(u32, u32)> {
    let spine = [1, 0].into_iter().chain(2..columns).map(|column| (column, 0));
    let zigzag = (1..rows).rev().flat_map(|row| [(1 - row % 2, row), (row % 2, row)]);
    spine.chain(teeth((2..columns).rev(), rows)).chain(zigzag).collect()
}

#[cfg(test)]
mod tests {
    use super::super::frame::Digit;
    use super::*;
    use crate::request::divisors;
    use crate::{AxisCost, Topology};

    /// The search trusts `price`, and a wrong one would only make its layouts quietly worse.
    #[test]
    fn prices_are_what_routing_finds() {
        for name in ["v5e:16x6", "v5p:4x12x12", "v4:6x6x3", "tpu7x:2x6x3"] {
            let topology = Topology::new(name.parse().unwrap(), 1).unwrap();
            let (frame, devices) = (Frame::all(topology.slice())[0], topology.devices());
            let digits = frame.lengths.map(|length| {
                let sized =
                    |stride| divisors(length / stride).into_iter().map(move |size| Digit { stride, size });
                divisors(length)
                    .into_iter()
                    .flat_map(sized)
                    .filter(|d| d.size > 1 || d.stride == 1)
                    .collect::<Vec<_>>()
            });
            let cells = snake(&frame.lengths.map(|size| Digit { stride: 1, size }));
            for mut pick in 0..digits.iter().map(Vec::len).product() {
                let footprint = digits.each_ref().map(|digits| {
                    let digit = digits[pick % digits.len()];
                    pick /= digits.len();
                    digit
                });
                let ring = order(&frame, &footprint, true);
                let mirrored = [0, 1, 2].map(|dim| frame.mirrors(dim, footprint[dim]));
                let starts = cells.iter().filter(|cell| {
                    (0..4).all(|d| (cell[d] / footprint[d].stride).is_multiple_of(footprint[d].size))
                });
                let layout: Vec<_> = starts
                    .flat_map(|start| ring.iter().map(|step| std::array::from_fn(|d| start[d] + step[d])))
                    .map(|cell: Cell| {
                        devices[topology.rank_at(0, frame.coords(cell, mirrored), cell[CORE]) as usize]
                    })
                    .collect();
                let shape = [(layout.len() / ring.len()) as u32, ring.len() as u32];
                let cost = AxisCost::measure(topology, &shape, &layout)[1];
                assert_eq!(
                    price(&frame, &footprint, true),
                    (cost.link_load, cost.hops),
                    "{name} {footprint:?}"
                );
            }
        }
    }
}
