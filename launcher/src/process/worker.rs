//! One worker and its descendants: who gets a signal, and when.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::time::Instant;

use super::hold::Hold;
use super::ranks::Peer;
use super::recipients::{Recipients, Script};
use super::tree::{Exit, Process, Tree};
use crate::output::Pump;

/// Once a script has gone, its wrapper has this long to end by itself and its `tee` to pass the last output on.
const WRAPPER_LINGER: Duration = Duration::from_secs(1);
const HELPER_LINGER: Duration = Duration::from_millis(100);
/// A shell that reads the script's output has this long to read the last of it.
const READER_LINGER: Duration = Duration::from_secs(1);
/// When nothing in a worker has joined a group, its script may be a parent that only waits for the real one. So the script's
/// descendants get the signal after this share of the grace period.
const SHARE_BEFORE_DESCENDANTS: f64 = 2.0 / 3.0;

pub struct Worker {
    pub local_rank: u32,
    pub pid: Pid,
    pub pumps: [Pump; 2],
    pub ended: Option<(Exit, SystemTime)>,
    /// It ended after `should_stop` had turned true on this host.
    pub is_after_notice: bool,
    stop: Option<Stop>,
    was_killed: bool,
}

/// A worker that has been asked to stop.
struct Stop {
    signal: Signal,
    /// Those that had the signal first.
    recipients: Recipients,
    /// The wrappers that wait for the scripts, until when once that is known, and how the scripts ended if it could be seen.
    hold: Option<Hold>,
    release_at: Option<Instant>,
    exits: HashMap<Pid, Exit>,
    /// When the descendants of scripts that still run get it.
    descendants_at: Option<Instant>,
    /// When the rest get it. It is known once the first have gone.
    rest_at: Option<Instant>,
    is_swept: bool,
}

impl Stop {
    fn signal_descendants_if_due(&mut self) {
        if self.descendants_at.take_if(|at| Instant::now() >= *at).is_some() {
            let tree = Tree::read();
            let scripts = self.recipients.scripts.iter().filter(|script| script.process.is_alive());
            for process in scripts.flat_map(|script| tree.descendants(script.process.pid, &[])) {
                let _ = kill(process.pid, self.signal);
            }
        }
    }

    /// Lets the wrappers go on once the scripts have gone, and says whether that is done.
    fn release_wrappers(&mut self) -> bool {
        let Some(hold) = &self.hold else { return true };
        let scripts = self.recipients.scripts.iter().map(|script| script.process);
        if scripts.clone().any(|script| script.is_alive()) {
            return false;
        }
        let linger = if hold.has_readers() { READER_LINGER } else { Duration::ZERO };
        let release_at = *self.release_at.get_or_insert_with(|| Instant::now() + linger);
        let Some(hold) = self.hold.take_if(|_| Instant::now() >= release_at) else { return false };
        self.exits = scripts.filter_map(|script| Some((script.pid, script.exit()?))).collect();
        hold.release();
        // `su` suspends itself when its child is suspended.
        self.recipients.trapping.iter().for_each(Process::resume);
        true
    }

    /// Whether a process died of what tpurun sent it, or exited as a shell would then.
    fn explains(&self, exit: Exit) -> bool {
        [self.signal, Signal::SIGTERM].iter().any(|&signal| exit.code() == 128 + signal as i32)
    }

    fn fate_of_script(&self, exit: Exit) -> Fate {
        match exit {
            _ if !self.explains(exit) => Fate::of(exit),
            Exit::Code(_) => Fate::Finished,
            Exit::Signal(_) => Fate::Signalled,
        }
    }

    /// A wrapper that dies of the signal says nothing about its scripts. Those that had a handler count.
    fn fate_behind_wrapper(&self) -> Fate {
        let handlers = self.recipients.scripts.iter().filter(|script| script.process.catches(script.signal));
        let fate =
            |script: &Script| self.exits.get(&script.process.pid).map(|&exit| self.fate_of_script(exit));
        handlers.map(|script| fate(script).unwrap_or(Fate::Finished)).max().unwrap_or(Fate::Signalled)
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    Finished,
    Failed,
    Signalled,
    Killed,
}

impl Fate {
    fn of(exit: Exit) -> Self {
        if exit == Exit::Code(0) { Self::Finished } else { Self::Failed }
    }
}

impl Worker {
    pub fn new(local_rank: u32, pid: Pid, pumps: [Pump; 2]) -> Self {
        Self { local_rank, pid, pumps, ended: None, is_after_notice: false, stop: None, was_killed: false }
    }

    fn recipients(&self, tree: &Tree, ranks: &[&Peer], signal: Signal) -> Recipients {
        Recipients::find(tree, self.ended.is_none().then_some(self.pid), ranks, signal)
    }

    /// A wrapper that traps the signal decides whether the script gets it, unless that has called `should_stop`.
    pub fn relay(&self, tree: &Tree, ranks: &[&Peer], signal: Signal) {
        let Recipients { scripts, trapping, mut doubtful, .. } = self.recipients(tree, ranks, signal);
        if scripts.iter().any(|script| script.takes_notice) {
            doubtful.clear();
        }
        let scripts = scripts.iter().filter(|script| script.takes_notice || !script.is_below_trap);
        for process in scripts.map(|script| script.process).chain(trapping).chain(doubtful) {
            let _ = kill(process.pid, signal);
        }
    }

    pub fn stop(&mut self, tree: &Tree, ranks: &[&Peer], signal: Signal, grace: Duration) {
        let (recipients, mut hold) = (self.recipients(tree, ranks, signal), Hold::default());
        // bash ignores SIGQUIT.
        let fatal = if signal == Signal::SIGQUIT { Signal::SIGTERM } else { signal };
        recipients.doubtful.iter().for_each(|&shell| hold.add_shell(tree, shell, signal));
        recipients.plain.iter().for_each(|&shell| hold.add_shell(tree, shell, fatal));
        recipients.timeouts.iter().for_each(|&timeout| hold.suspend(timeout));
        recipients.trapping.iter().for_each(|wrapper| _ = kill(wrapper.pid, signal));
        recipients.scripts.iter().for_each(|script| _ = kill(script.process.pid, script.signal));

        let has_joined = ranks.iter().any(|rank| rank.pulse.is_joined);
        self.stop = Some(Stop {
            signal,
            hold: Some(hold),
            release_at: None,
            exits: HashMap::new(),
            descendants_at: (!has_joined).then(|| Instant::now() + grace.mul_f64(SHARE_BEFORE_DESCENDANTS)),
            rest_at: (self.ended.is_some() && recipients.scripts.is_empty()).then(Instant::now),
            is_swept: false,
            recipients,
        });
    }

    /// Signals the rest of its processes once the first have gone, and says whether that is done. `swept` has the
    /// process groups that have had the signal.
    pub fn sweep(&mut self, swept: &mut HashSet<Pid>) -> bool {
        let Some(stop) = self.stop.as_mut().filter(|stop| !stop.is_swept) else { return true };
        stop.signal_descendants_if_due();
        if stop.release_wrappers() && stop.rest_at.is_none() {
            let Recipients { scripts, trapping, doubtful, .. } = &stop.recipients;
            if !trapping.iter().chain(doubtful).any(Process::is_alive) {
                let is_wrapped = scripts.iter().any(|script| script.process.pid != self.pid);
                stop.rest_at = Some(Instant::now() + if is_wrapped { WRAPPER_LINGER } else { HELPER_LINGER });
            }
        }
        if stop.rest_at.is_some_and(|at| Instant::now() >= at) {
            let tree = Tree::read();
            let is_own =
                |process: &Process| process.session == self.pid || tree.is_below(process.pid, self.pid);
            tree.signal_groups(stop.signal, is_own, swept);
            stop.is_swept = true;
        }
        stop.is_swept
    }

    /// Whether it, or a script that it has left behind, still runs.
    pub fn is_running(&self) -> bool {
        let mut scripts = self.stop.iter().flat_map(|stop| &stop.recipients.scripts);
        self.ended.is_none() || scripts.any(|script| script.process.is_alive())
    }

    pub fn note_kill(&mut self) {
        self.was_killed |= self.is_running();
    }

    pub fn fate(&self) -> Fate {
        let Some((exit, _)) = self.ended.filter(|_| !self.was_killed) else { return Fate::Killed };
        let is_wrapper =
            |stop: &Stop| stop.recipients.scripts.iter().any(|script| script.process.pid != self.pid);
        let is_wrapped = self.stop.as_ref().is_some_and(is_wrapper);
        if self.is_after_notice && !is_wrapped && exit == Exit::Code(128 + Signal::SIGTERM as i32) {
            return Fate::Finished;
        }
        let Some(stop) = self.stop.as_ref().filter(|stop| stop.explains(exit)) else { return Fate::of(exit) };
        let is_script = stop.recipients.scripts.iter().any(|script| script.process.pid == self.pid);
        if is_script { stop.fate_of_script(exit) } else { stop.fate_behind_wrapper() }
    }
}
