//! Lays out a call with uneven parts for transfers, which carry each part as it is.
//!
//! A member's parts lie back to back in one buffer. A transfer needs a buffer of exactly its size, which a module
//! cuts out, and each new size costs a compile. The splits of an all-to-all may change at every call, so its parts
//! travel in pieces of a few sizes.

use std::ops::Range;

use tpu_dist_collectives::{GroupRank, TensorType};

use crate::call::splits::starts;
use crate::call::{Checked, Kind};

/// One item of such a call, on one member. Every range is of rows.
pub(crate) struct Uneven {
    /// The buffer of the member's inputs.
    pub input: TensorType,
    /// The buffer of its outputs.
    pub output: TensorType,
    /// For each member, the pieces of the input that go to it.
    pub sent: Vec<Vec<Range<usize>>>,
    /// For each member, the pieces of the output that come from it. A reduction has none.
    pub received: Vec<Vec<Range<usize>>>,
}

/// A piece for each octal digit of the length: at most four for 4,095 rows, of 28 sizes in all.
fn pieces(part: Range<usize>) -> Vec<Range<usize>> {
    let mut pieces = Vec::new();
    let mut start = part.start;
    while start < part.end {
        let (rest, from) = (part.end - start, start);
        start += rest - rest % 8usize.pow(rest.ilog(8));
        pieces.push(from..start);
    }
    pieces
}

/// One of four sizes between a power of two and the next, so that less than a quarter is added.
fn capacity(rows: usize) -> usize {
    rows.next_multiple_of(1 << rows.ilog2().saturating_sub(2))
}

impl Uneven {
    /// `row` is a number of elements that divides every part of every member.
    pub fn new(checked: &Checked, item: usize, row: usize, size: usize) -> Self {
        let (kind, counts) = (checked.call.kind, &checked.counts[item]);
        let varies = kind == Kind::AllToAll;
        let buffer = |parts: &[usize]| {
            let rows = (parts.iter().sum::<usize>() / row).max(1);
            let rows = if varies { capacity(rows) } else { rows };
            TensorType::new(
                checked.call.items[item].dtype,
                if row == 1 { vec![rows] } else { vec![rows, row] },
            )
        };
        let cut = |start: usize, count: usize| match start / row..(start + count) / row {
            part if varies || part.is_empty() => pieces(part),
            part => vec![part],
        };
        let for_each_member = |parts: &[usize]| -> Vec<_> {
            let mut all: Vec<_> =
                starts(parts).into_iter().zip(parts).map(|(start, &count)| cut(start, count)).collect();
            all.resize(size, Vec::new());
            all
        };
        let for_root = |root: GroupRank, count: usize| -> Vec<_> {
            (0..size).map(|member| cut(0, if member == root.index() { count } else { 0 })).collect()
        };
        let (sent, received) = match kind {
            Kind::AllGather => (vec![cut(0, counts.given[0]); size], for_each_member(&counts.taken)),
            Kind::Gather(root) => (for_root(root, counts.given[0]), for_each_member(&counts.taken)),
            Kind::Scatter(root) => (for_each_member(&counts.given), for_root(root, counts.taken[0])),
            Kind::ReduceScatter(_) => (for_each_member(&counts.given), for_each_member(&[])),
            _ => (for_each_member(&counts.given), for_each_member(&counts.taken)),
        };
        Self { input: buffer(&counts.given), output: buffer(&counts.taken), sent, received }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn pieces_cover_a_part_exactly_with_few_sizes() {
        let mut sizes = BTreeSet::new();
        for rows in 0..4096 {
            let pieces = pieces(5..5 + rows);
            assert!(pieces.len() <= 4 && pieces.iter().cloned().flatten().eq(5..5 + rows), "{pieces:?}");
            sizes.extend(pieces.iter().map(Range::len));
        }
        assert_eq!(sizes.len(), 28);
    }

    #[test]
    fn a_buffer_is_less_than_a_quarter_larger_than_its_parts() {
        assert!((1..5000).all(|rows| (4 * rows..5 * rows).contains(&(4 * capacity(rows)))));
        assert_eq!((1025..=2048).map(capacity).collect::<BTreeSet<_>>().len(), 4);
    }
}
