//! Which forms of a collective a module uses, so that libtpu is expected to keep it native.
//!
//! libtpu turns some all-gathers and reduce-scatters into all-reduces, which move twice the bytes. Each rule here
//! follows what libtpu 0.0.55 made of modules of that form. None has been timed on a TPU.

use tpu_dist_topology::Topology;

use crate::{DType, TensorType};

/// The last dimension of a TPU's tile.
pub(crate) const LANES: usize = 128;
/// Padding is cheap up to this fraction of a block: it costs a pass over HBM, and saves half the bytes on the links.
const MOST_PADDING: usize = 8;

/// The forms that a job's modules may use. Every rank must have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Forms {
    /// From this many bytes in all its blocks, a reduce-scatter is cut into tiles and an all-gather may be bare.
    pub large_bytes: usize,
    /// Whether a group of all devices is listed in the order of their ids.
    pub id_order: bool,
    /// Whether an all-gather on all devices in id order stays native. Only then does bf16 keep its bits with no
    /// bitcast: an all-reduce in its place would add zeros to it.
    pub bare_gather: bool,
}

impl Forms {
    /// Each collective in the shape and the order that it is given.
    pub const PLAIN: Self = Self { large_bytes: usize::MAX, id_order: false, bare_gather: false };
    /// For devices whose slice is not known.
    pub const ANYWHERE: Self = Self { large_bytes: 1 << 20, ..Self::PLAIN };

    /// For a job on `topology`.
    pub fn on(topology: Topology) -> Self {
        let slice = topology.slice();
        let id_order = slice.needs_id_order();
        let bare_gather = topology.slices() == 1 && (id_order || slice.hosts() == 1);
        Self { id_order, bare_gather, ..Self::ANYWHERE }
    }

    /// The rows of 128 that each of `blocks` blocks of a reduce-scatter's operand becomes, unless it stays as it is.
    ///
    /// Only a flat operand and one with a row for each block are cut. Any other would need a new layout.
    pub(crate) fn tiled_rows(self, operand: &TensorType, blocks: usize) -> Option<usize> {
        let is_flat =
            matches!(operand.shape[..], [_]) || matches!(operand.shape[..], [rows, _] if rows == blocks);
        let block = operand.count() / blocks;
        let padded = block.next_multiple_of(tile_rows(operand.dtype) * LANES);
        let is_cheap = padded - block <= block / MOST_PADDING;
        (is_flat && is_cheap && blocks > 1 && self.is_large(operand, 1)).then_some(padded / LANES)
    }

    /// Whether an all-gather of `block` from `blocks` devices in id order needs no bitcasts.
    pub(crate) fn is_bare(self, block: &TensorType, blocks: usize) -> bool {
        self.bare_gather
            && block.dtype == DType::BF16
            && self.is_large(block, blocks)
            && is_whole_tiles(block)
    }

    fn is_large(self, ty: &TensorType, copies: usize) -> bool {
        ty.count() * ty.dtype.size() * copies >= self.large_bytes
    }
}

/// A tile is 8 rows of 32-bit words, and narrower types pack several rows into each.
fn tile_rows(dtype: DType) -> usize {
    8 * (4 / dtype.size()).max(1)
}

fn is_whole_tiles(ty: &TensorType) -> bool {
    match ty.shape[..] {
        [] => false,
        [count] => count.is_multiple_of(tile_rows(ty.dtype) * LANES),
        [.., rows, columns] => rows.is_multiple_of(tile_rows(ty.dtype)) && columns.is_multiple_of(LANES),
    }
}
