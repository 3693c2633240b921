//! tpurun is two processes, so that killing either leaves one to clean up.
//!
//! The guardian is the one that the user started. It passes signals on, and waits. Its child, the agent,
//! does all the work in a session of its own. Both are subreapers, so every descendant of a worker stays
//! their descendant, whatever it does to detach itself.

use std::io::{PipeReader, Read, Write};

use anyhow::{Context, Result};
use nix::sys::prctl;
use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use nix::unistd::{ForkResult, Pid, fork, setsid};

use super::tree::{self, Exit};

/// The signals that go to the workers and leave the job running.
pub const RELAYED: [Signal; 2] = [Signal::SIGUSR1, Signal::SIGUSR2];

/// The agent's end of a pipe that the guardian never writes to.
pub struct Lifeline(PipeReader);

impl Lifeline {
    /// Blocks for as long as the guardian lives.
    pub fn wait(mut self) {
        let _ = self.0.read_to_end(&mut Vec::new());
    }
}

pub fn prepare_signals() {
    // SAFETY: neither disposition runs any code of ours.
    unsafe {
        // If our parent ignored it, children could not be waited for.
        let _ = signal::signal(Signal::SIGCHLD, SigHandler::SigDfl);
        for relayed in RELAYED {
            let _ = signal::signal(relayed, SigHandler::SigIgn);
        }
    }
}

/// Forks. Returns only in the agent, with the handled signals blocked until it is ready for them.
pub fn split(stop_signals: &[Signal]) -> Result<Lifeline> {
    let handled: SigSet = stop_signals.iter().copied().chain(RELAYED).chain([Signal::SIGCHLD]).collect();
    handled.thread_block()?;
    prctl::set_child_subreaper(true)?;
    let (reader, writer) = std::io::pipe()?;
    // SAFETY: the process has one thread, so the child inherits no lock that another thread holds.
    match unsafe { fork() }.context("cannot fork")? {
        ForkResult::Parent { child } => std::process::exit(guard(child, &handled)),
        ForkResult::Child => {
            drop(writer);
            setsid()?;
            prctl::set_child_subreaper(true)?;
            // A signal sent to every process called tpurun then arrives once, not twice.
            prctl::set_name(c"tpu-dist-agent")?;
            Ok(Lifeline(reader))
        }
    }
}

fn guard(agent: Pid, handled: &SigSet) -> i32 {
    // A shell that execs tpurun hands over its children, such as the reader of `> >(tee log)`.
    let inherited: Vec<_> = tree::children().into_iter().filter(|&pid| pid != agent).collect();
    let exit = loop {
        match handled.wait() {
            Ok(Signal::SIGCHLD) | Err(_) => {}
            Ok(other) => _ = signal::kill(agent, other),
        }
        if let Some((_, exit)) = tree::reap().0.into_iter().find(|(pid, _)| *pid == agent) {
            break exit;
        }
    };
    tree::kill_all(&inherited);
    if let Exit::Signal(_) = exit {
        let _ = writeln!(std::io::stderr(), "tpurun: the agent process {exit}, so its workers were killed");
    }
    exit.code()
}
