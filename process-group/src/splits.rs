//! The sizes of a gather, scatter or all-to-all, of which a member knows only its own row and column.
//!
//! The members swap them before any data, so that all of them find a disagreement, and know the longest part.

use tpu_dist_collectives::GroupRank;
use tpu_dist_fabric::Session;

use crate::call::{Checked, count, digest};
use crate::{Kind, Tensors};

/// A part's number of elements, and a hash of its shape if it is a tensor of its own.
type Part = [u64; 2];

/// What the members learn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Splits {
    /// The elements in the longest part.
    pub longest: usize,
    /// Whether all parts are that long.
    pub even: bool,
    /// A number of elements that divides every member's rows.
    pub row: usize,
    /// Whether every member gave one tensor of the same shape, with no split sizes.
    pub uniform: bool,
}

fn shape_tag(shape: &[usize]) -> u64 {
    digest(shape.iter().filter(|&&dim| dim != 1).collect::<Vec<_>>()) as u64
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// A member's row: its rows' length and its shape, then the parts that it sends and those that it expects.
fn row(checked: &Checked, size: usize) -> Vec<Part> {
    let (kind, item, counts) = (checked.call.kind, &checked.call.items[0], &checked.counts[0]);
    let side = |tensors: &Tensors, counts: &[usize], to_root: bool| {
        let mut parts = vec![[0, 0]; size];
        for (index, &count) in counts.iter().enumerate() {
            let tag = match tensors {
                Tensors::List(shapes) => shape_tag(&shapes[index]),
                Tensors::One(shape) if to_root => shape_tag(shape),
                _ => 0,
            };
            parts[kind.root().filter(|_| to_root).map_or(index, GroupRank::index)] = [count as u64, tag];
        }
        parts
    };
    let head = match (&item.input, &item.output) {
        (Tensors::One(shape), Tensors::One(_)) if kind == Kind::AllToAll => {
            [counts.given[0].min(count(shape.get(1..).unwrap_or(&[]))) as u64, digest(shape) as u64]
        }
        (Tensors::Split(shape, _), _) => [count(&shape[1..]) as u64, 0],
        _ => [1, 0],
    };
    let sent = side(&item.input, &counts.given, matches!(kind, Kind::Gather(_)));
    [vec![head], sent, side(&item.output, &counts.taken, matches!(kind, Kind::Scatter(_)))].concat()
}

/// `None` if the rows do not fit together.
fn compare(kind: Kind, rows: &[&[Part]]) -> Option<Splits> {
    let size = rows.len();
    let (mut longest, mut shortest) = (0, u64::MAX);
    for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
        let ([sent, sent_shape], [expected, expected_shape]) =
            (rows[from][1 + to], rows[to][1 + size + from]);
        if sent != expected || sent > 0 && sent_shape != expected_shape && sent_shape.min(expected_shape) != 0
        {
            return None;
        }
        if kind.root().is_none_or(|root| root.index() == if kind == Kind::Gather(root) { to } else { from }) {
            (longest, shortest) = (longest.max(sent), shortest.min(sent));
        }
    }
    let mut shapes = rows.iter().map(|row| row[0][1]).filter(|&shape| shape != 0);
    let first = shapes.next();
    shapes.all(|shape| Some(shape) == first).then(|| Splits {
        longest: longest as usize,
        even: longest == shortest,
        row: rows.iter().fold(0, |row, other| gcd(row, other[0][0])).max(1) as usize,
        uniform: rows.iter().all(|row| row[0][1] != 0),
    })
}

pub(crate) fn exchange(
    session: &mut Session,
    checked: &Checked,
    size: usize,
) -> Result<Splits, tpu_dist_fabric::Error> {
    let own = row(checked, size);
    let all = session.gather_bytes(own.iter().flatten().flat_map(|word| word.to_le_bytes()).collect())?;
    let words: Vec<u64> = all.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes)).collect();
    let rows: Vec<&[Part]> = words.as_chunks().0.chunks(own.len()).collect();
    compare(checked.call.kind, &rows)
        .ok_or_else(|| session.explain(tpu_dist_fabric::Error::Mismatch(Vec::new())))
}
