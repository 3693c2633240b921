//! This process's descendants.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::time::{Duration, Instant};

use nix::libc;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgrp};
use procfs_core::FromRead;
use procfs_core::process::Stat;

/// SIGKILL cannot end a process that is stuck in a driver. After this long it is left behind.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(10);
const SUSPEND_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    fn of_wait_status(status: i32) -> Self {
        if libc::WIFEXITED(status) {
            Self::Code(libc::WEXITSTATUS(status))
        } else {
            Self::Signal(libc::WTERMSIG(status))
        }
    }

    /// As a shell reports it.
    pub fn code(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(number) => match Signal::try_from(number) {
                Ok(signal) => write!(f, "was killed by {signal}"),
                Err(_) => write!(f, "was killed by signal {number}"),
            },
        }
    }
}

/// Collects the children that have ended, and says whether any child is left.
pub fn reap() -> (Vec<(Pid, Exit)>, bool) {
    let mut ended = Vec::new();
    loop {
        let mut status = 0;
        // SAFETY: `status` is valid for the write. nix's wrapper would lose a child that a real-time
        // signal had killed.
        let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
        if pid <= 0 {
            return (ended, pid == 0);
        }
        ended.push((Pid::from_raw(pid), Exit::of_wait_status(status)));
    }
}

/// A process as it was when it was read.
#[derive(Clone, Copy)]
pub struct Process {
    pub pid: Pid,
    pub session: Pid,
    pub is_zombie: bool,
    pub is_stopped: bool,
    parent: Pid,
    group: Pid,
    /// Tells it from a later one with the same id.
    start_time: u64,
    /// A bit for each signal that it has a handler for.
    caught: u64,
}

impl Process {
    pub fn read(pid: Pid) -> Option<Self> {
        let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
        Some(Self {
            pid,
            session: Pid::from_raw(stat.session),
            is_zombie: stat.state == 'Z',
            is_stopped: matches!(stat.state, 'T' | 't'),
            parent: Pid::from_raw(stat.ppid),
            group: Pid::from_raw(stat.pgrp),
            start_time: stat.starttime,
            caught: stat.sigcatch,
        })
    }

    pub fn is_alive(&self) -> bool {
        Self::read(self.pid).is_some_and(|now| now.start_time == self.start_time && !now.is_zombie)
    }

    /// How it has ended, for as long as its parent has not collected it.
    pub fn exit(&self) -> Option<Exit> {
        let stat = Stat::from_file(format!("/proc/{}/stat", self.pid)).ok()?;
        stat.exit_code
            .filter(|_| stat.starttime == self.start_time && stat.state == 'Z')
            .map(Exit::of_wait_status)
    }

    pub fn resume(&self) {
        if self.is_alive() {
            let _ = kill(self.pid, Signal::SIGCONT);
        }
    }

    pub fn catches(&self, signal: Signal) -> bool {
        self.caught >> (signal as i32 - 1) & 1 == 1
    }

    /// Waits a moment for it to have stopped, since it would take a signal with a lower number first.
    pub fn suspend(&self) {
        let deadline = Instant::now() + SUSPEND_TIMEOUT;
        let _ = kill(self.pid, Signal::SIGSTOP);
        while Self::read(self.pid).is_some_and(|now| !now.is_stopped) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Every process.
pub struct Tree {
    by_id: HashMap<Pid, Process>,
    by_parent: HashMap<Pid, Vec<Process>>,
}

impl Tree {
    pub fn read() -> Self {
        let read = |entry: std::fs::DirEntry| {
            Process::read(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
        };
        let mut tree = Self { by_id: HashMap::new(), by_parent: HashMap::new() };
        for process in std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(read) {
            tree.by_id.insert(process.pid, process);
            tree.by_parent.entry(process.parent).or_default().push(process);
        }
        tree
    }

    pub fn get(&self, pid: Pid) -> Option<Process> {
        self.by_id.get(&pid).copied()
    }

    pub fn children(&self, parent: Pid) -> impl Iterator<Item = Process> {
        self.by_parent.get(&parent).into_iter().flatten().copied()
    }

    pub fn is_below(&self, pid: Pid, ancestor: Pid) -> bool {
        let parent = |pid: &Pid| Some(self.get(*pid)?.parent);
        // Ids that were used again while /proc was read could make a circle.
        std::iter::successors(parent(&pid), parent).take(self.by_id.len()).any(|pid| pid == ancestor)
    }

    /// All but those under `spared`.
    pub fn descendants(&self, root: Pid, spared: &[Pid]) -> Vec<Process> {
        let (mut found, mut parents) = (Vec::new(), vec![root]);
        while let Some(parent) = parents.pop() {
            for child in
                self.children(parent).filter(|child| child.pid != root && !spared.contains(&child.pid))
            {
                parents.push(child.pid);
                found.push(child);
            }
        }
        found
    }

    /// Sends `signal` to the process group of each descendant of this process that is `wanted`, unless the group is in
    /// `done`, and adds it there.
    pub fn signal_groups(&self, signal: Signal, wanted: impl Fn(&Process) -> bool, done: &mut HashSet<Pid>) {
        for process in self.descendants(Pid::this(), &[]).into_iter().filter(wanted) {
            if process.group != getpgrp() && done.insert(process.group) {
                let _ = killpg(process.group, signal);
            }
        }
    }
}

pub fn children() -> Vec<Pid> {
    Tree::read().children(Pid::this()).map(|child| child.pid).collect()
}

fn descendants(spared: &[Pid]) -> Vec<Process> {
    Tree::read().descendants(Pid::this(), spared)
}

/// Kills each process group that has a descendant in it, and the groups of `leaders`.
pub fn kill_groups(leaders: impl Iterator<Item = Pid>) {
    Tree::read().signal_groups(Signal::SIGKILL, |_| true, &mut HashSet::new());
    leaders.for_each(|group| _ = killpg(group, Signal::SIGKILL));
}

/// The descendants that are still alive.
pub fn survivors() -> Vec<Pid> {
    descendants(&[]).into_iter().filter(|process| !process.is_zombie).map(|process| process.pid).collect()
}

/// Kills every descendant but those under `spared`, over and over, as some may be forking.
pub fn kill_all(spared: &[Pid]) {
    let deadline = Instant::now() + KILL_TIMEOUT;
    while reap().1 && Instant::now() < deadline {
        let victims = descendants(spared);
        if victims.is_empty() {
            return;
        }
        victims.iter().for_each(|process| _ = kill(process.pid, Signal::SIGKILL));
        std::thread::sleep(Duration::from_millis(5));
    }
}
