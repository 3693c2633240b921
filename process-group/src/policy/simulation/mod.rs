//! The real route policy and control plane run random programs that are correct under NCCL, with no clock.
//!
//! `SEEDS=100000 cargo test --release -p tpu-dist-process-group simulation` runs more of them, and `FIRST_SEED`
//! says where to start.

mod boards;
mod job;
mod programs;
mod rings;

use std::collections::BTreeMap;

use job::Job;
use programs::{CHECKED_STEPS, Program};

use crate::policy::clearance::Go;

/// Seeds that make rare cases of siblings at different points of a loop: beside a group's calls of its own, and
/// with a graph that the loop runs twice. The first ends with a decline on its way.
const RARE_SEEDS: [u64; 3] = [13_902, 79_260, 107_388];

fn seeds() -> impl Iterator<Item = u64> {
    let read = |name, default| std::env::var(name).map_or(default, |value: String| value.parse().unwrap());
    (read("FIRST_SEED", 0)..read("FIRST_SEED", 0) + read("SEEDS", 1000)).chain(RARE_SEEDS)
}

/// Each seed's program, on several hosts and on one.
fn programs(make: impl Fn(u64) -> Program) -> impl Iterator<Item = Program> {
    seeds().flat_map(move |seed| [make(seed), make(seed).on_one_host()])
}

#[test]
fn every_launch_has_all_its_ranks_and_no_program_fails_or_hangs() {
    let mut seen = BTreeMap::<_, usize>::new();
    for job in programs(Program::anything).map(Job::run) {
        let decided = |go| job.rings.decisions.iter().filter(|&&each| each == go).count();
        for (what, count) in [
            ("launches", job.launches()),
            ("local verdicts", job.local_steps.len()),
            ("lost votes", job.hosted_steps.len()),
            ("rings cleared", decided(Go::Ring)),
            ("rings held back", decided(Go::AskAgain)),
            ("rings sent to the host", decided(Go::Host)),
            ("graphs fused with lifted constants", job.fused_retries[0]),
            ("halves fused", job.fused_retries[1]),
        ] {
            *seen.entry(what).or_default() += count;
        }
    }
    println!("{seen:?}");
    assert!(seen.values().all(|&count| count > 0), "{seen:?}");
}

#[test]
fn a_loop_is_back_on_the_device_within_five_steps_of_a_disturbance() {
    let (mut disturbed, mut slow) = (0, Vec::new());
    for job in programs(Program::disturbed_loop).map(Job::run) {
        if job.hosted_steps.iter().any(|step| CHECKED_STEPS.contains(step)) {
            slow.push(format!(
                "seed {}: {}\nthe host in steps {:?}",
                job.program.seed, job.program.story, job.hosted_steps
            ));
        }
        disturbed += usize::from(!job.hosted_steps.is_empty());
    }
    assert!(slow.is_empty(), "{} loops are not:\n{}", slow.len(), slow[..slow.len().min(8)].join("\n\n"));
    assert!(disturbed > 0);
}

#[test]
fn a_steady_loop_on_one_host_asks_rank_0_only_in_its_first_step() {
    for seed in seeds() {
        let Job { program, arbitrated_steps, local_steps, .. } =
            Job::run(Program::steady_loop(seed, false).on_one_host());
        assert!(
            arbitrated_steps.iter().all(|&step| step == 0),
            "seed {seed}: {}\n{arbitrated_steps:?}",
            program.story
        );
        assert!(local_steps.contains(&11));
    }
}

#[test]
fn a_loop_may_break_out_of_its_pattern_and_then_votes_locally_again() {
    for job in programs(|seed| Program::steady_loop(seed, true)).map(Job::run) {
        let Job { program, local_steps, hosted_steps, .. } = &job;
        let story = format!("seed {}: {}\n{local_steps:?}\n{hosted_steps:?}", program.seed, program.story);
        assert_eq!(hosted_steps.iter().min(), Some(&4), "{story}");
        assert_eq!(local_steps.contains(&10), program.has_board, "{story}");
    }
}
