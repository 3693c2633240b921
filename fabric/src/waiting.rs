//! How a rank waits for a word of shared memory to change: it spins, then yields, then sleeps on a futex.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::TICK;

/// With a core for each rank, most steps end within this, and a system call would cost more than it saves.
const SPIN: Duration = Duration::from_micros(15);
/// Until this, a waiting rank offers its core to others. Waking from a futex takes tens of microseconds.
const YIELD: Duration = Duration::from_micros(300);
/// The same, where the cores are too few and the others are not expected at once.
const BRIEF_YIELD: Duration = Duration::from_micros(40);
/// Longer than the other ranks of a core take over a small step, and shorter than a time slice.
const LONG_YIELD: Duration = Duration::from_micros(700);

/// A count in shared memory, which ranks can sleep on.
#[repr(C)]
pub(crate) struct Futex {
    pub count: AtomicU32,
    sleepers: AtomicU32,
}

impl Futex {
    /// After a change of the count. It makes no system call unless a rank sleeps.
    pub fn wake(&self) {
        if self.sleepers.load(Ordering::SeqCst) != 0 {
            self.call(libc::FUTEX_WAKE, i32::MAX as u32, TICK);
        }
    }

    fn sleep(&self, seen: u32, limit: Duration) {
        self.sleepers.fetch_add(1, Ordering::SeqCst);
        self.call(libc::FUTEX_WAIT, seen, limit);
        self.sleepers.fetch_sub(1, Ordering::SeqCst);
    }

    fn call(&self, operation: libc::c_int, value: u32, limit: Duration) {
        let timeout = libc::timespec { tv_sec: 0, tv_nsec: limit.min(TICK).subsec_nanos().into() };
        // SAFETY: both pointers are valid for the call.
        unsafe { libc::syscall(libc::SYS_futex, self.count.as_ptr(), operation, value, &timeout) };
    }
}

pub(crate) struct Waiting {
    crowded: bool,
    yields: Duration,
    yields_from: Mutex<Instant>,
}

impl Waiting {
    /// `neighbours` is how many ranks of the job share this machine's cores.
    pub fn new(neighbours: usize) -> Self {
        let crowded = std::thread::available_parallelism().is_ok_and(|cores| cores.get() < neighbours);
        Self { crowded, yields: YIELD, yields_from: Mutex::new(Instant::now()) }
    }

    /// For ranks that each run much code of their own between two waits. To yield to those again and again only
    /// empties their caches.
    pub fn sleeping_early(self) -> Self {
        Self { yields: if self.crowded { BRIEF_YIELD } else { YIELD }, ..self }
    }

    /// Lets a moment pass, in a wait that began at `start` and has last seen the count at `seen`. Once the wait has
    /// lasted for `limit`, it gives that time instead.
    pub fn pause(&self, futex: &Futex, seen: u32, start: Instant, limit: Duration) -> Option<Duration> {
        match start.elapsed() {
            waited if waited >= limit => return Some(waited),
            waited if waited < SPIN && !self.crowded => std::hint::spin_loop(),
            waited if waited < self.yields && start >= *self.yields_from.lock() => {
                std::thread::yield_now();
                // Unrelated work keeps a core for its whole time slice, and a futex's wake-up would not
                // wait for that. So after a long yield there are none for a while.
                let lost = start.elapsed() - waited;
                if lost > LONG_YIELD {
                    *self.yields_from.lock() = start + waited + 16 * lost.min(TICK);
                }
            }
            waited => futex.sleep(seen, limit - waited),
        }
        None
    }
}
