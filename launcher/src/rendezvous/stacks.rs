//! Keeps the stacks of a job of any size within bounds, and shortens them for a diagnosis.

use tpu_dist_supervision::Stacks;

/// So many different stacks are kept. The ranks of any others are only named.
const MAX_DIFFERENT: usize = 128;
const BRIEF_STACKS: usize = 4;
const BRIEF_LINES: usize = 6;
const OTHERS: &str = "other stacks";

pub fn gather(all: &mut Stacks, more: &Stacks) {
    for (ranks, text) in more.groups() {
        let known = all.groups();
        let fits = known.len() < MAX_DIFFERENT || known.iter().any(|(_, other)| *other == text);
        all.add(ranks.iter().copied(), if fits { text } else { OTHERS }.to_owned());
    }
}

/// The rarest few, each with only the innermost frames of its main thread.
pub fn brief(stacks: &Stacks) -> String {
    let (mut short, mut shown) = (Stacks::default(), Stacks::default());
    for (ranks, text) in stacks.groups() {
        short.add(ranks.iter().copied(), shorten(text));
    }
    for (index, (ranks, text)) in short.groups().into_iter().enumerate() {
        shown.add(ranks.iter().copied(), if index < BRIEF_STACKS { text } else { OTHERS }.to_owned());
    }
    shown.to_string()
}

fn shorten(text: &str) -> String {
    text.lines().take(BRIEF_LINES).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_of_different_stacks_stay_small_and_lose_no_rank() {
        let mut all = Stacks::default();
        for rank in 0..2000 {
            let mut one = Stacks::default();
            one.add([rank], format!("line {rank}"));
            gather(&mut all, &one);
        }
        assert_eq!(all.groups().len(), MAX_DIFFERENT + 1);
        assert!(brief(&all).ends_with("line 3\n  ranks 4-1999:\n    other stacks"), "{}", brief(&all));
    }
}
