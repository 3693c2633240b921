//! A slice seen as a box of cells, and the part of that box that one mesh axis walks.

use crate::{Generation, Slice};

/// x, y, z, and the device on its chip.
pub(super) type Cell = [u32; 4];
pub(super) const CORE: usize = 3;

/// One digit of a coordinate: `size` positions, `stride` apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Digit {
    pub stride: u32,
    pub size: u32,
}

/// The digit that an axis owns in each dimension. Size 1 means none.
pub(super) type Footprint = [Digit; 4];

/// A box whose neighbouring cells are neighbouring chips.
#[derive(Debug, Clone, Copy)]
pub(super) struct Frame {
    pub lengths: Cell,
    wrap: [bool; 3],
    slice: Slice,
    /// On a twisted torus, a short dimension closes after two laps. This frame has it at twice its
    /// length, and this long dimension at half.
    two_laps: Option<(usize, usize)>,
}

impl Frame {
    /// Every view of the slice, the plain one first.
    pub fn all(slice: Slice) -> Vec<Self> {
        let dims @ [x, y, z] = slice.dims();
        let lengths = [x, y, z, slice.generation().devices_per_chip()];
        let mut plain = Self { lengths, wrap: slice.wrap(), slice, two_laps: None };
        if !slice.twisted() {
            return vec![plain];
        }
        let shortest = x.min(y).min(z);
        plain.wrap = dims.map(|length| length > shortest);
        let pairs = (0..3).flat_map(|short| (0..3).map(move |long| (short, long)));
        let doubled = pairs.filter(|&(short, long)| dims[short] < dims[long]).map(|(short, long)| {
            let mut frame = Self { two_laps: Some((short, long)), ..plain };
            frame.lengths.swap(short, long);
            frame.wrap.swap(short, long);
            frame
        });
        [plain].into_iter().chain(doubled).collect()
    }

    pub fn is_boardfly(&self) -> bool {
        self.slice.generation() == Generation::Tpu8i
    }

    /// Whether the digit's last position is next to its first.
    pub fn closes(&self, dim: usize, digit: Digit) -> bool {
        self.wrap[dim] && digit.stride * digit.size == self.lengths[dim]
    }

    /// Whether the digit picks a half of a wrapped dimension. The second half is then mirrored, so that
    /// sends between the halves go both ways round: a ring of 4 acts as a 2x2 square.
    pub fn mirrors(&self, dim: usize, digit: Digit) -> bool {
        digit.size == 2 && self.closes(dim, digit)
    }

    /// The chip of a cell.
    pub fn coords(&self, cell: Cell, mirrored: [bool; 3]) -> [u32; 3] {
        let mut coords = [0, 1, 2].map(|dim| {
            let half = self.lengths[dim] / 2;
            if mirrored[dim] && cell[dim] >= half { 3 * half - 1 - cell[dim] } else { cell[dim] }
        });
        if let Some((short, _)) = self.two_laps {
            let (dims, lap) = (self.slice.dims(), self.slice.dims()[short]);
            if coords[short] >= lap {
                // This takes a lap off the short dimension and shifts each long one by as much.
                for dim in (0..3).filter(|&dim| dim == short || dims[dim] > lap) {
                    coords[dim] = (coords[dim] + lap) % dims[dim];
                }
            }
        }
        coords
    }
}
