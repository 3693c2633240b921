//! Keeps the stacks of a job of any size within bounds, and shortens them for a diagnosis.

use std::collections::BTreeSet;

use tpu_dist_supervision::Stacks;

/// So many different stacks are kept. The ranks of any others are only named.
const MAX_DIFFERENT: usize = 128;
const BRIEF_STACKS: usize = 4;
/// A brief stack has so many of its innermost frames, and so many of the innermost that are the program's own.
const BRIEF_FRAMES: usize = 2;
const LIBRARIES: [&str; 5] = ["/site-packages/", "/dist-packages/", "/lib/python3", "/tpu_dist/", "<frozen "];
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
    // A heading, and then a line for each frame of the main thread, the innermost last.
    let frames: Vec<_> = text.lines().skip(1).take_while(|line| line.starts_with(' ')).collect();
    let is_own = |&index: &usize| !LIBRARIES.iter().any(|folder| frames[index].contains(folder));
    let inwards = || (0..frames.len()).rev();
    let kept: BTreeSet<_> =
        inwards().take(BRIEF_FRAMES).chain(inwards().filter(is_own).take(BRIEF_FRAMES)).collect();
    let (mut lines, mut next) = (Vec::new(), 0);
    for index in kept {
        lines.extend((index > next).then_some("..."));
        lines.push(frames[index].trim_start());
        next = index + 1;
    }
    if lines.is_empty() { text.lines().next().unwrap_or_default().to_owned() } else { lines.join("\n") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_brief_stack_keeps_the_programs_own_line() {
        let frames = ["train.py", "/site-packages/a.py", "/site-packages/b.py", "/lib/python3.11/queue.py"];
        let text = format!("Main thread:\n  {}\nAnother thread:\n  other.py", frames.join("\n  "));
        assert_eq!(shorten(&text), "train.py\n...\n/site-packages/b.py\n/lib/python3.11/queue.py");
    }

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
