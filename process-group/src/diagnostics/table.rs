//! Lists what each rank has done, with equal rows merged.

use std::collections::BTreeMap;

use tpu_dist_collectives::{WorldRank, name_ranks};

/// The most rows in an error.
const FEW: usize = 16;
pub(crate) const SILENT: &str = "does not answer: stopped, frozen or cut off";

/// Lines that start with the ranks that each text is about, aligned. It has only the first few.
pub(crate) fn table(rows: impl IntoIterator<Item = (WorldRank, String)>) -> String {
    table_of(rows, FEW)
}

pub(crate) fn whole_table(rows: impl IntoIterator<Item = (WorldRank, String)>) -> String {
    table_of(rows, usize::MAX)
}

fn table_of(rows: impl IntoIterator<Item = (WorldRank, String)>, most: usize) -> String {
    let mut by_text: BTreeMap<String, Vec<WorldRank>> = BTreeMap::new();
    rows.into_iter().for_each(|(rank, text)| by_text.entry(text).or_default().push(rank));
    let mut rows: Vec<_> = by_text
        .into_iter()
        .map(|(text, ranks)| (ranks.iter().min().copied(), name_ranks(ranks), text))
        .collect();
    rows.sort();
    let width = rows.iter().take(most).map(|(_, ranks, _)| ranks.len()).max().unwrap_or(0).min(40);
    let more = (rows.len() > most).then(|| format!("\n  and {} more", rows.len() - most));
    rows.iter()
        .take(most)
        .map(|(_, ranks, text)| format!("\n  {ranks:width$.400}  {text}"))
        .chain(more)
        .collect()
}

pub(crate) fn each<'a>(
    ranks: &'a [WorldRank],
    text: &'a str,
) -> impl Iterator<Item = (WorldRank, String)> + 'a {
    ranks.iter().map(move |&rank| (rank, text.to_owned()))
}

/// The ranks outside the largest side; or all, if no side is the largest.
pub(crate) fn odd_ranks(mut sides: Vec<Vec<WorldRank>>) -> Vec<WorldRank> {
    sides.sort_by_key(Vec::len);
    if matches!(&sides[..], [.., next, largest] if next.len() < largest.len()) {
        sides.pop();
    }
    sides.concat()
}

/// Group names and paths are the user's text, and must not steer a terminal.
pub(crate) fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}
