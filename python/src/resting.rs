//! Keeps a thread out of torch for a moment, while another writes a view of one of its tensors.
//!
//! torch lets go of the GIL inside an operation, so holding that is not enough. Instead the write waits until the
//! thread is asleep. The main thread is also given a pending call, which stops it between two bytecodes, and which it
//! meets before it can start another operation. Python has no such call for other threads.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{RwLock, RwLockReadGuard};
use pyo3::ffi;
use pyo3::prelude::*;

/// The longest that either thread waits for the other, which might be waiting for it in turn.
const MOST: Duration = Duration::from_secs(10);
/// For a thread that cannot be stopped, and may never sleep.
const MOST_UNSTOPPED: Duration = Duration::from_secs(1);
/// One look could catch the thread at a contended lock inside an operation.
const LOOKS: u32 = 4;
const BETWEEN_LOOKS: Duration = Duration::from_micros(500);

/// Held for reading by each thread that needs the main one stopped.
static GATE: RwLock<()> = RwLock::new(());
/// Python has room for few pending calls, and a main thread that sleeps takes none.
static IS_PENDING: AtomicBool = AtomicBool::new(false);

extern "C" fn stop_at_gate(process: *mut c_void) -> c_int {
    IS_PENDING.store(false, Ordering::Relaxed);
    // A forked child inherits the call, but not the thread that would open the gate.
    if process.addr() == std::process::id() as usize {
        Python::try_attach(|py| py.detach(|| drop(GATE.try_write_for(MOST))));
    }
    0
}

fn is_running(thread: u32) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/self/task/{thread}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_name, fields)| fields.starts_with(['R', 'D']))
}

fn stop_main_thread(py: Python) -> RwLockReadGuard<'static, ()> {
    let closed = loop {
        match GATE.try_read_recursive() {
            Some(closed) => break closed,
            None => py.detach(std::thread::yield_now),
        }
    };
    if !IS_PENDING.swap(true, Ordering::Relaxed) {
        let process = std::ptr::without_provenance_mut(std::process::id() as usize);
        // SAFETY: the function takes its argument for a number, and Python never unloads an extension.
        let refused = unsafe { ffi::Py_AddPendingCall(Some(stop_at_gate), process) } != 0;
        IS_PENDING.store(!refused, Ordering::Relaxed);
    }
    closed
}

/// Calls `body` while another thread, whose native id is `thread`, is stopped or asleep.
#[pyfunction]
pub fn while_thread_rests(thread: u32, is_main: bool, body: Bound<PyAny>) -> PyResult<Py<PyAny>> {
    let py = body.py();
    let _closed = is_main.then(|| stop_main_thread(py));
    py.detach(|| {
        let (start, mut asleep) = (Instant::now(), 0);
        while asleep < LOOKS && start.elapsed() < if is_main { MOST } else { MOST_UNSTOPPED } {
            std::thread::sleep(BETWEEN_LOOKS);
            asleep = if is_running(thread) { 0 } else { asleep + 1 };
        }
    });
    body.call0().map(Bound::unbind)
}
