//! Whether there is a CPU for each worker.

use nix::unistd::{SysconfVar, sysconf};

use crate::text::count;

/// The CPUs that this process's affinity and its cgroup's quota leave it.
pub fn usable() -> u32 {
    std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32)
}

/// A warning, if workers would share CPUs. Every collective then waits for a rank that is not running.
pub fn shortage(workers: u32, is_virtual: bool) -> Option<String> {
    let usable = usable();
    let online = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().unwrap_or(0);
    // A virtual slice is not run for its speed, and its user can do nothing about a small machine.
    let is_avoidable = !is_virtual || i64::from(usable) < online;
    (usable < workers && is_avoidable).then(|| {
        format!(
            "{workers} workers share {}, which slows every collective. Ask for more: --cpus-per-task under Slurm, \
             or a higher CPU limit for a container",
            count(usable, "CPU")
        )
    })
}
