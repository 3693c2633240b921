//! A graph in words, its fingerprint, and the search for the first line in which two graphs differ.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use tpu_dist_control_plane::Digest;

/// How many listings a rank keeps, to tell the others where they differ.
const KEPT_LISTINGS: usize = 64;
/// How many lines' hashes go in one answer.
const PAGE: usize = 1024;

fn hash(line: &str) -> u32 {
    xxhash_rust::xxh3::xxh3_64(line.as_bytes()) as u32
}

/// All that decides a graph's executable, as lines of text. Clones share the lines.
#[derive(Clone)]
pub struct Listing {
    lines: Arc<[String]>,
    fingerprint: Digest,
}

impl Listing {
    /// Takes the fingerprint of `lines`.
    pub fn new(lines: Vec<String>) -> Self {
        let mut hasher = blake3::Hasher::new();
        for line in &lines {
            hasher.update(&line.len().to_le_bytes()).update(line.as_bytes());
        }
        Self { lines: lines.into(), fingerprint: hasher.finalize().into() }
    }

    /// Equal for equal lines.
    pub fn fingerprint(&self) -> Digest {
        self.fingerprint
    }

    /// One line, cut to 400 characters for a message.
    pub fn line(&self, index: usize) -> String {
        format!("{:.400}", self.lines.get(index).map_or("(the end of the graph)", |line| line))
    }

    /// The index of the first line that differs from another rank's, whose [`Listings::hashes`] come from `ask`.
    pub fn first_difference(&self, mut ask: impl FnMut(usize) -> Option<Vec<u32>>) -> Option<usize> {
        for from in (0..=self.lines.len()).step_by(PAGE) {
            let theirs = ask(from)?;
            let ours = |offset: usize| self.lines.get(from + offset).map(|line| hash(line));
            if let Some(offset) = (0..PAGE).find(|&offset| ours(offset) != theirs.get(offset).copied()) {
                return Some(from + offset);
            }
        }
        None
    }
}

/// The last 64 listings that a rank has offered.
#[derive(Default)]
pub struct Listings(Mutex<VecDeque<(Digest, Listing)>>);

impl Listings {
    /// Keeps `listing` under the module of the offer that it stands for.
    pub fn keep(&self, module: Digest, listing: &Listing) {
        if self.find(&module).is_none() {
            let mut kept = self.0.lock();
            kept.truncate(KEPT_LISTINGS - 1);
            kept.push_front((module, listing.clone()));
        }
    }

    fn find(&self, module: &Digest) -> Option<Listing> {
        self.0.lock().iter().find(|(kept, _)| kept == module).map(|(_, listing)| listing.clone())
    }

    /// The hashes of up to 1,024 lines, from line `from` on.
    pub fn hashes(&self, module: &Digest, from: usize) -> Option<Vec<u32>> {
        Some(self.find(module)?.lines.iter().skip(from).take(PAGE).map(|line| hash(line)).collect())
    }

    /// As [`Listing::line`].
    pub fn line(&self, module: &Digest, index: usize) -> Option<String> {
        Some(self.find(module)?.line(index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_difference_is_found_on_any_page_and_at_either_end() {
        let listing = |count: usize, changed: usize| {
            Listing::new((0..count).map(|line| format!("{line} {}", line == changed)).collect())
        };
        let (ours, none) = (listing(2 * PAGE, usize::MAX), usize::MAX);
        for (count, changed, expected) in [
            (2 * PAGE, none, None),
            (2 * PAGE, 0, Some(0)),
            (2 * PAGE, PAGE, Some(PAGE)),
            (PAGE + 1, none, Some(PAGE + 1)),
            (2 * PAGE + 1, none, Some(2 * PAGE)),
        ] {
            let theirs = Listings::default();
            theirs.keep([7; 32], &listing(count, changed));
            assert_eq!(ours.first_difference(|from| theirs.hashes(&[7; 32], from)), expected);
        }
    }
}
