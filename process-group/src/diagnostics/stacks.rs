//! The stack of the program above the process group, for tpurun and for `tpu-dist status`.

use std::sync::OnceLock;

use parking_lot::Mutex;
use tpu_dist_supervision::MAX_STACK_BYTES;

use crate::state::recorder::clipped;

/// The program that this process runs. Threads of ours call it, while its own may be stuck.
pub trait Program: Sync {
    /// Where its threads are, in about a second at most. The text is equal on ranks that are at the same lines.
    fn stack(&self) -> String;

    /// The job has failed, so the signal that follows is no notice of a preemption.
    fn handle_job_failure(&self) {}
}

static PROGRAM: OnceLock<&dyn Program> = OnceLock::new();
/// The asker's number for the latest stack, and that stack once it is taken.
static LATEST: Mutex<(u64, Option<String>)> = Mutex::new((0, Some(String::new())));

pub(crate) fn set_program(program: &'static dyn Program) {
    let _ = PROGRAM.set(program);
}

pub(crate) fn take(program: &dyn Program) -> String {
    clipped(&program.stack(), MAX_STACK_BYTES)
}

/// For the control plane's thread, which must not wait. It gives `None` until the stack for `request` is taken.
pub(crate) fn poll(request: u64) -> Option<String> {
    let Some(&program) = PROGRAM.get() else { return Some("this program gives no stack".into()) };
    let mut latest = LATEST.lock();
    if latest.0 == request || latest.1.is_none() {
        return latest.1.clone();
    }
    let thread = std::thread::Builder::new().name("tpu-dist-stack".into());
    let fill = move || {
        let text = take(program);
        LATEST.lock().1 = Some(text);
    };
    *latest = (request, thread.spawn(fill).err().map(|error| format!("cannot start a thread: {error}")));
    None
}
