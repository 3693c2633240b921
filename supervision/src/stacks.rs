//! Ranks' Python stacks, grouped where they are equal.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use tpu_dist_collectives::{WorldRank, name_ranks};

/// A rank cuts the text of its threads to this size.
pub const MAX_STACK_BYTES: usize = 32 << 10;
/// The text shows this many different stacks, and names the ranks of the rest.
const MOST_SHOWN: usize = 16;

/// The ranks that have each stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stacks(BTreeMap<String, Vec<u32>>);

impl Stacks {
    /// Notes that these ranks have this stack.
    pub fn add(&mut self, ranks: impl IntoIterator<Item = u32>, text: String) {
        let known = self.0.entry(text).or_default();
        known.extend(ranks);
        known.sort_unstable();
        known.dedup();
    }

    /// Adds those of another host.
    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(text, ranks)| self.add(ranks, text));
    }

    /// Whether no rank has one.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each stack with its ranks. The rarest come first, since the odd rank is the likeliest cause.
    pub fn groups(&self) -> Vec<(&[u32], &str)> {
        let mut groups: Vec<_> = self.0.iter().map(|(text, ranks)| (&ranks[..], &text[..])).collect();
        groups.sort_by_key(|&(ranks, _)| (ranks.len(), ranks.first()));
        groups
    }
}

impl fmt::Display for Stacks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let groups = self.groups();
        let (shown, rest) = groups.split_at(groups.len().min(MOST_SHOWN));
        let mut lines = Vec::new();
        for (ranks, text) in shown {
            lines.push(format!("  {}:", name_ranks(ranks.iter().copied().map(WorldRank))));
            lines.extend(text.lines().map(|line| format!("    {line}")));
        }
        if !rest.is_empty() {
            let mut ranks: Vec<_> = rest.iter().flat_map(|(ranks, _)| ranks.iter().copied()).collect();
            ranks.sort_unstable();
            lines.push(format!("  {}: other stacks", name_ranks(ranks.into_iter().map(WorldRank))));
        }
        f.write_str(&lines.join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_stacks_are_shown_once_and_the_odd_one_first() {
        let (mut here, mut there) = (Stacks::default(), Stacks::default());
        here.add([1, 0], "a\nb".into());
        there.add([2], "a\nb".into());
        there.add([3], "c".into());
        here.merge(there);
        assert_eq!(here.to_string(), "  rank 3:\n    c\n  ranks 0-2:\n    a\n    b");
    }
}
