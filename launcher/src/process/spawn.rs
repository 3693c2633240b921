//! Starts one worker.

use std::os::unix::process::CommandExt;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::{Pid, setsid};
use tpu_dist_settings::vars;

use crate::output::{Pump, Sinks};
use crate::plan::{AttemptPaths, Plan, Stream};
use crate::rendezvous::Assignment;

/// The limit on open files that tpurun was given, and that workers get back.
static FILE_LIMIT: OnceLock<(u64, u64)> = OnceLock::new();

/// The store holds a connection for every rank of the job.
pub fn raise_file_limit() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        FILE_LIMIT.get_or_init(|| (soft, hard));
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// Gives the worker's id, and the pumps of its stdout and stderr. Call it on the main thread: the kernel
/// kills a worker when the thread that started it ends.
pub fn spawn(
    plan: &Plan,
    at: &Assignment,
    paths: &AttemptPaths,
    local_rank: u32,
) -> Result<(Pid, [Pump; 2])> {
    let variables = plan.worker_env(at, paths, local_rank)?;
    // The variable may count through all containers of the host, and under --virtual-local-rank it is 0.
    let given = variables.get(vars::LOCAL_RANK.name).and_then(|value| value.as_ref()?.to_str()?.parse().ok());
    let mut command = plan.program.command(local_rank.max(given.unwrap_or(0)));
    for (name, value) in variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let pipe = |stream| -> Result<_> {
        let (reader, writer) = std::io::pipe()?;
        Ok((
            Pump::start(reader, Sinks::open(plan, paths, at.first_rank + local_rank, local_rank, stream)?)?,
            writer,
        ))
    };
    let ((out_pump, stdout), (err_pump, stderr)) = (pipe(Stream::Stdout)?, pipe(Stream::Stderr)?);
    command.stdout(stdout).stderr(stderr);

    let cpus = plan.cpus.get(local_rank as usize).map(|cpus| {
        let mut set = CpuSet::new();
        cpus.iter().try_for_each(|&cpu| set.set(cpu as usize)).map(|()| set)
    });
    let cpus = cpus.transpose().context("--numa-binding cannot reach CPUs with numbers this high")?;
    let file_limit = FILE_LIMIT.get().copied();
    let prepare = move || {
        setsid()?;
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        file_limit.map(|(soft, hard)| setrlimit(Resource::RLIMIT_NOFILE, soft, hard)).transpose()?;
        cpus.map(|cpus| sched_setaffinity(Pid::from_raw(0), &cpus)).transpose()?;
        Ok(())
    };
    // SAFETY: `prepare` only makes system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
    let child = command.spawn().with_context(|| command.get_program().display().to_string())?;
    Ok((Pid::from_raw(child.id() as i32), [out_pump, err_pump]))
}
