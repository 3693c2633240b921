//! Which of a worker's processes a signal is meant for.
//!
//! It is meant for the script. Below that are its helpers, such as data loaders, and above it may be wrappers, such as
//! shells. Both kinds would die of the signal while the script still needs them.

use std::fs::read_link;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::ranks::Peer;
use super::tree::{Process, Tree};

const SHELLS: [&str; 10] = ["sh", "ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "tcsh", "zsh"];

#[derive(Default)]
pub struct Recipients {
    pub scripts: Vec<Script>,
    /// Wrappers that have a handler for the signal.
    pub trapping: Vec<Process>,
    /// Shells that may have one. With a trap on EXIT, bash catches every fatal signal only to die of it.
    pub doubtful: Vec<Process>,
    /// Shells that have none.
    pub plain: Vec<Process>,
    /// The program `timeout`, which must not get the signal: it would pass it to its whole process group.
    pub timeouts: Vec<Process>,
}

pub struct Script {
    pub process: Process,
    /// The signal as it is to get it.
    pub signal: Signal,
    pub takes_notice: bool,
    /// A wrapper above it may pass the signal on.
    pub is_below_trap: bool,
}

struct Search<'a> {
    tree: &'a Tree,
    ranks: &'a [&'a Peer],
    signal: Signal,
    /// The worker's processes.
    family: Vec<Process>,
    found: Recipients,
}

impl Recipients {
    /// `worker` is the process that tpurun started, if it lives, and `ranks` are those that said they are its rank.
    pub fn find(tree: &Tree, worker: Option<Pid>, ranks: &[&Peer], signal: Signal) -> Self {
        let root = worker.and_then(|pid| tree.get(pid));
        let family = root.iter().flat_map(|root| tree.descendants(root.pid, &[])).chain(root).collect();
        let mut search = Search { tree, ranks, signal, family, found: Self::default() };
        if let Some(root) = root {
            search.visit(root, false);
        }
        // A rank whose wrapper has left it.
        for rank in ranks.iter().filter(|rank| rank.pulse.is_joined && tree.is_below(rank.pid, Pid::this())) {
            let is_found = search.found.scripts.iter().any(|script| script.process.pid == rank.pid);
            if let Some(process) = tree.get(rank.pid).filter(|_| !is_found) {
                search.add_script(process, false);
            }
        }
        search.found
    }
}

impl Search<'_> {
    fn visit(&mut self, process: Process, is_below_trap: bool) {
        let is_rank = self.ranks.iter().any(|rank| rank.pid == process.pid);
        let children: Vec<_> = self.tree.children(process.pid).filter(|child| !child.is_zombie).collect();
        let program = program(process.pid);
        let (is_shell, is_timeout) = (SHELLS.contains(&program.as_str()), program == "timeout");
        let wraps_joined = self.ranks_below(process).any(|rank| rank.pulse.is_joined);
        let traps = process.catches(self.signal) && !is_timeout;
        // A process that has only imported torch may be the helper of a script that handles the signal itself.
        let wraps_rank = wraps_joined || (!traps && self.ranks_below(process).next().is_some());
        let wraps = wraps_rank || ((is_shell || is_timeout) && !children.is_empty());
        if is_rank || !wraps {
            return self.add_script(process, is_below_trap);
        }
        if traps && is_shell && process.catches(Signal::SIGVTALRM) {
            self.found.doubtful.push(process);
        } else if traps {
            self.found.trapping.push(process);
        } else if is_shell {
            self.found.plain.push(process);
        } else if is_timeout {
            self.found.timeouts.push(process);
        }
        for child in children {
            let leads_to_rank = self.ranks.iter().any(|rank| rank.pid == child.pid)
                || self.ranks_below(child).next().is_some();
            if leads_to_rank || !(wraps_joined || self.is_filter(child)) {
                self.visit(child, is_below_trap || traps);
            }
        }
    }

    fn add_script(&mut self, process: Process, is_below_trap: bool) {
        let takes_notice = self.ranks.iter().any(|rank| rank.pid == process.pid && rank.pulse.takes_notice);
        // `should_stop` does not handle SIGHUP.
        let would_die_of_hangup = self.signal == Signal::SIGHUP && !process.catches(self.signal);
        let signal = if takes_notice && would_die_of_hangup { Signal::SIGTERM } else { self.signal };
        self.found.scripts.push(Script { process, signal, takes_notice, is_below_trap });
    }

    fn ranks_below(&self, process: Process) -> impl Iterator<Item = &&Peer> {
        self.ranks.iter().filter(move |rank| self.tree.is_below(rank.pid, process.pid))
    }

    /// Whether it passes on what a script writes, as `tee` does. In `yes | python train.py`, Python is the script.
    fn is_filter(&self, process: Process) -> bool {
        let Some(input) = pipe(process.pid, 0) else { return false };
        let is_python = |process: &Process| program(process.pid).starts_with("python");
        let feeds = |other: &&Process| [1, 2].iter().any(|&fd| pipe(other.pid, fd).as_ref() == Some(&input));
        self.family.iter().filter(feeds).any(|writer| is_python(writer) || !is_python(&process))
    }
}

/// The name of its executable file. A shell script's own name would hide its shell.
fn program(pid: Pid) -> String {
    let path = read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn pipe(pid: Pid, fd: u8) -> Option<PathBuf> {
    let target = read_link(format!("/proc/{pid}/fd/{fd}")).ok()?;
    target.to_str()?.starts_with("pipe:").then_some(target)
}
