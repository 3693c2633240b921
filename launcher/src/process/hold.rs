//! Keeps a script's wrappers from going on to their next commands while the script saves its work.
//!
//! A script that has saved exits with 0, which `python train.py && rm -r checkpoints` would take for the end of training.

use std::fs::{File, OpenOptions, read_dir, read_link};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::tree::{Process, Tree};

#[derive(Default)]
pub struct Hold {
    suspended: Vec<Process>,
    /// Shells that read a script's output, and the signal that each is owed. Suspended, they would block the script.
    readers: Vec<(Process, Signal)>,
    /// A write end of each pipe that they read, so that they do not come to its end.
    pipes: Vec<File>,
}

impl Hold {
    /// The shell finds `signal` when it is released.
    pub fn add_shell(&mut self, tree: &Tree, shell: Process, signal: Signal) {
        let outputs = outputs_read_by(tree, shell);
        if outputs.is_empty() {
            self.suspend(shell);
            let _ = kill(shell.pid, signal);
        } else {
            let open = |path| OpenOptions::new().write(true).custom_flags(libc::O_NONBLOCK).open(path).ok();
            self.pipes.extend(outputs.into_iter().filter_map(open));
            self.readers.push((shell, signal));
        }
    }

    /// Its children stay zombies until it is released, so their exit codes can be read.
    pub fn suspend(&mut self, wrapper: Process) {
        wrapper.suspend();
        self.suspended.push(wrapper);
    }

    pub fn has_readers(&self) -> bool {
        !self.readers.is_empty()
    }

    pub fn release(mut self) {
        for (reader, signal) in self.readers.iter().filter(|(reader, _)| reader.is_alive()) {
            let _ = kill(reader.pid, *signal);
        }
        drop(self.pipes);
        if self.suspended.len() > 1 {
            // The kernel hangs up on a process group that loses its parent while a member is suspended, so the innermost go first.
            let tree = Tree::read();
            self.suspended.sort_by_cached_key(|wrapper| tree.descendants(wrapper.pid, &[]).len());
        }
        self.suspended.iter().for_each(Process::resume);
    }
}

/// The stdouts and stderrs of its descendants that are pipes which it reads, as paths under /proc.
fn outputs_read_by(tree: &Tree, shell: Process) -> Vec<PathBuf> {
    let (inputs, family) = (pipes_read_by(shell.pid), tree.descendants(shell.pid, &[]));
    let outputs = family.iter().flat_map(|process| [1, 2].map(|fd| format!("/proc/{}/fd/{fd}", process.pid)));
    outputs
        .map(PathBuf::from)
        .filter(|path| read_link(path).is_ok_and(|pipe| inputs.contains(&pipe)))
        .collect()
}

fn pipes_read_by(pid: Pid) -> Vec<PathBuf> {
    let descriptors = read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    // The mode of such a link says how the file was opened.
    let readable =
        descriptors.filter(|link| link.metadata().is_ok_and(|link| link.mode() & libc::S_IRUSR != 0));
    let files = readable.filter_map(|link| read_link(link.path()).ok());
    files.filter(|file| file.to_string_lossy().starts_with("pipe:")).collect()
}
