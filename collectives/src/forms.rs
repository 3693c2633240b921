//! Which forms of a collective a module uses, so that libtpu is expected to keep it native.
//!
//! libtpu turns some all-gathers and reduce-scatters into all-reduces, which move twice the bytes. Each rule here
//! follows what libtpu 0.0.55 made of modules of that form. None has been timed on a TPU.

use tpu_dist_topology::{Generation, Topology};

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
        // A wrong guess here would change bits, so only the chips on which it was seen to stay native have it.
        let is_native = match slice.generation() {
            Generation::V5p | Generation::Tpu7x => id_order,
            Generation::V6e => slice.dims() == [2, 2, 1],
            _ => false,
        };
        Self { id_order, bare_gather: is_native && topology.slices() == 1, ..Self::ANYWHERE }
    }

    /// The same with id order on any slice, and with a bare all-gather on any single host too.
    pub fn ordered(topology: Topology) -> Self {
        let usual = Self::on(topology);
        let is_one_host = topology.slices() == 1 && topology.slice().hosts() == 1;
        Self { id_order: true, bare_gather: usual.bare_gather || is_one_host, ..usual }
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

#[test]
fn an_all_gather_is_bare_unasked_only_where_it_was_seen_to_stay_native() {
    for (name, slices, is_bare) in [
        ("v6e:2x2", 1, true),
        ("v5p:4x4x4", 1, true),
        ("tpu7x:4x4x8", 1, true),
        ("v6e:2x2", 2, false),
        ("v6e:2x4", 1, false),
        ("v5e:2x2", 1, false),
        ("v5p:2x2x1", 1, false),
        ("v4:4x4x4", 1, false),
    ] {
        let topology = Topology::new(name.parse().unwrap(), slices).unwrap();
        assert_eq!(Forms::on(topology).bare_gather, is_bare, "{slices} x {name}");
    }
}
