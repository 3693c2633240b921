//! One worker and its descendants: who gets a signal, and when.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::time::Instant;

use super::ranks::Peer;
use super::recipients::Recipients;
use super::tree::{Exit, Process, Tree};
use crate::output::Pump;

/// Once a script has gone, its wrapper has this long to end by itself and its `tee` to pass the last output on.
const WRAPPER_LINGER: Duration = Duration::from_secs(1);
const HELPER_LINGER: Duration = Duration::from_millis(100);

pub struct Worker {
    pub local_rank: u32,
    pub pid: Pid,
    pub pumps: [Pump; 2],
    pub ended: Option<(Exit, SystemTime)>,
    stop: Option<Stop>,
    was_killed: bool,
}

/// A worker that has been asked to stop.
struct Stop {
    signal: Signal,
    /// Those that had the signal first.
    recipients: Recipients,
    /// When the rest get it. It is known once the first have gone.
    rest_at: Option<Instant>,
    is_swept: bool,
}

#[derive(PartialEq)]
pub enum Fate {
    Finished,
    Failed,
    Signalled,
    Killed,
}

impl Worker {
    pub fn new(local_rank: u32, pid: Pid, pumps: [Pump; 2]) -> Self {
        Self { local_rank, pid, pumps, ended: None, stop: None, was_killed: false }
    }

    fn recipients(&self, tree: &Tree, ranks: &[&Peer], signal: Signal) -> Recipients {
        Recipients::find(tree, self.ended.is_none().then_some(self.pid), ranks, signal)
    }

    /// A wrapper that traps the signal decides whether the script gets it, unless that has called `should_stop`.
    pub fn relay(&self, tree: &Tree, ranks: &[&Peer], signal: Signal) {
        let Recipients { scripts, trapping, mut doubtful } = self.recipients(tree, ranks, signal);
        if scripts.iter().any(|script| script.takes_notice) {
            doubtful.clear();
        }
        let scripts = scripts.iter().filter(|script| script.takes_notice || !script.is_below_trap);
        for process in scripts.map(|script| script.process).chain(trapping).chain(doubtful) {
            let _ = kill(process.pid, signal);
        }
    }

    pub fn stop(&mut self, tree: &Tree, ranks: &[&Peer], signal: Signal) {
        let recipients = self.recipients(tree, ranks, signal);
        // Such a shell finds the signal when it is woken, after the script has gone.
        recipients.doubtful.iter().for_each(|shell| shell.suspend());
        let scripts = recipients.scripts.iter().map(|script| &script.process);
        for process in recipients.doubtful.iter().chain(&recipients.trapping).chain(scripts) {
            let _ = kill(process.pid, signal);
        }
        let rest_at = (self.ended.is_some() && recipients.scripts.is_empty()).then(Instant::now);
        self.stop = Some(Stop { signal, recipients, rest_at, is_swept: false });
    }

    /// Signals the rest of its processes once the first have gone, and says whether that is done. `swept` has the
    /// process groups that have had the signal.
    pub fn sweep(&mut self, swept: &mut HashSet<Pid>) -> bool {
        let Some(stop) = self.stop.as_mut().filter(|stop| !stop.is_swept) else { return true };
        let Recipients { scripts, trapping, doubtful } = &stop.recipients;
        if stop.rest_at.is_none() && !scripts.iter().any(|script| script.process.is_alive()) {
            doubtful
                .iter()
                .filter(|shell| shell.is_alive())
                .for_each(|shell| _ = kill(shell.pid, Signal::SIGCONT));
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
        let stop = self.stop.as_ref().filter(|stop| exit.code() == 128 + stop.signal as i32);
        let Some(Stop { signal, recipients: Recipients { scripts, .. }, .. }) = stop else {
            return if exit == Exit::Code(0) { Fate::Finished } else { Fate::Failed };
        };
        // A wrapper's end says little about that of the script, which has handled the signal if it could.
        let has_handled = match scripts.iter().any(|script| script.process.pid == self.pid) {
            true => matches!(exit, Exit::Code(_)),
            false => scripts.iter().any(|script| script.process.catches(*signal)),
        };
        if has_handled { Fate::Finished } else { Fate::Signalled }
    }
}
