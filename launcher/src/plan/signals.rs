//! `--signals-to-handle`.

use anyhow::{Result, bail};
use nix::libc;
use nix::sys::signal::Signal;

pub fn stop_signals(list: &str) -> Result<Vec<Signal>> {
    use Signal::*;
    let mut signals = Vec::new();
    for name in list.split(',').map(str::trim).filter(|name| !name.is_empty()) {
        let upper = name.to_uppercase();
        match format!("SIG{}", upper.trim_start_matches("SIG")).parse() {
            Ok(SIGUSR1 | SIGUSR2) => {}
            Ok(SIGKILL | SIGSTOP | SIGCHLD | SIGSEGV | SIGILL | SIGFPE | SIGBUS | SIGPIPE) => {
                bail!("--signals-to-handle: {name} cannot be handled")
            }
            // Under nohup, a closed terminal must not end the job.
            Ok(SIGHUP) if is_ignored(SIGHUP) => {}
            Ok(signal) if !signals.contains(&signal) => signals.push(signal),
            Ok(_) => {}
            Err(_) => bail!("--signals-to-handle: {name} is not a signal's name, such as SIGTERM"),
        }
    }
    Ok(signals)
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: with a null action, sigaction only writes the current one, and all zeroes is a valid value.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
