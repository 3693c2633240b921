//! The real route policy and control plane run random programs that are correct under NCCL, with no clock.
//!
//! `SEEDS=100000 cargo test --release -p tpu-dist-process-group simulation` runs more of them, and `FIRST_SEED`
//! says where to start.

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

#[test]
fn every_launch_has_all_its_ranks_and_no_program_fails_or_hangs() {
    let mut seen = BTreeMap::<_, usize>::new();
    for seed in seeds() {
        let job = Job::run(Program::anything(seed));
        let decided = |go| job.rings.decisions.iter().filter(|&&each| each == go).count();
        for (what, count) in [
            ("launches", job.launches()),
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
    for seed in seeds() {
        let job = Job::run(Program::disturbed_loop(seed));
        if job.hosted_steps.iter().any(|step| CHECKED_STEPS.contains(step)) {
            slow.push(format!(
                "seed {seed}: {}\nthe host in steps {:?}",
                job.program.story, job.hosted_steps
            ));
        }
        disturbed += usize::from(!job.hosted_steps.is_empty());
    }
    assert!(slow.is_empty(), "{} loops are not:\n{}", slow.len(), slow[..slow.len().min(8)].join("\n\n"));
    assert!(disturbed > 0);
}
