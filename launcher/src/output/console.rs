//! tpurun's stdout and stderr, each behind a bounded queue and a thread of its own.
//!
//! A reader that is slow holds workers back and loses nothing. One that has stopped, or gone, costs
//! lines, and never the job.

use std::fmt::Display;
use std::io::IsTerminal;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::stat::fstat;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::plan::Stream;

const MAX_QUEUED_BYTES: usize = 2 << 20;
/// A reader that takes nothing for this long has stopped.
const STALL: Duration = Duration::from_secs(5);
/// `PIPE_BUF`: writes up to this size are never mixed with those of other processes.
const ATOMIC_WRITE: usize = 4096;
/// Returns to the start of a terminal's line and clears it.
pub const ERASE_LINE: &[u8] = b"\r\x1b[K";

static CONSOLES: OnceLock<[Arc<Console>; 2]> = OnceLock::new();

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    /// While the thread writes, when it last got anywhere.
    progress: Option<Instant>,
    dropped_lines: usize,
    closed: bool,
    /// The terminal shows an unfinished line.
    line_open: bool,
}

pub struct Console {
    pub is_terminal: bool,
    queue: Mutex<Queue>,
    changed: Condvar,
}

/// Starts the threads. Call it once, after any fork.
pub fn open() -> std::io::Result<()> {
    let file = |fd: BorrowedFd| fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
    let stdout = Console::start(std::io::stdout())?;
    // Two writers on one pipe would cut each other's long lines.
    let shared = file(std::io::stdout().as_fd()) == file(std::io::stderr().as_fd());
    let stderr = if shared { stdout.clone() } else { Console::start(std::io::stderr())? };
    let _ = CONSOLES.set([stdout, stderr]);
    Ok(())
}

pub fn console(stream: Stream) -> Option<&'static Console> {
    CONSOLES.get().map(|consoles| &*consoles[stream as usize - 1])
}

/// tpurun's own word, on stderr. It never waits.
pub fn say(text: impl Display) {
    if let Some(console) = console(Stream::Stderr) {
        console.append(console.queue.lock(), format!("tpurun: {text}\n").as_bytes(), 2 * MAX_QUEUED_BYTES);
    }
}

/// Waits until everything is written, or its reader has stopped.
pub fn flush() {
    for console in [Stream::Stdout, Stream::Stderr].into_iter().filter_map(console) {
        let mut queue = console.wait_until(|queue| queue.bytes.is_empty() && queue.progress.is_none());
        let lost = std::mem::take(&mut queue.dropped_lines) + count_lines(&std::mem::take(&mut queue.bytes));
        drop(queue);
        if lost > 0 {
            say(dropped(lost));
        }
    }
}

fn count_lines(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte == b'\n').count()
}

fn dropped(lines: usize) -> String {
    format!("dropped {lines} lines because nothing was reading them; --tee 3 keeps every line in files")
}

impl Console {
    fn start(target: impl AsFd + IsTerminal + Send + 'static) -> std::io::Result<Arc<Self>> {
        let console = Arc::new(Self {
            is_terminal: target.is_terminal(),
            queue: Mutex::default(),
            changed: Condvar::new(),
        });
        let writer = console.clone();
        std::thread::Builder::new().name("console".into()).spawn(move || writer.drain(target.as_fd()))?;
        Ok(console)
    }

    /// Queues whole lines; on a terminal, the last may be unfinished, and the next write replaces it.
    pub fn write(&self, lines: &[u8]) {
        self.append(self.wait_until(|queue| queue.bytes.len() < MAX_QUEUED_BYTES), lines, MAX_QUEUED_BYTES);
    }

    fn wait_until(&self, ready: impl Fn(&Queue) -> bool) -> MutexGuard<'_, Queue> {
        let mut queue = self.queue.lock();
        while !ready(&queue) && !queue.closed && queue.progress.is_none_or(|at| at.elapsed() < STALL) {
            self.changed.wait_for(&mut queue, STALL / 20);
        }
        queue
    }

    fn append(&self, mut queue: MutexGuard<Queue>, lines: &[u8], limit: usize) {
        if queue.closed {
            return;
        } else if queue.bytes.len() >= limit {
            queue.dropped_lines += count_lines(lines);
            return;
        }
        if std::mem::replace(&mut queue.line_open, !lines.ends_with(b"\n")) {
            queue.bytes.extend(ERASE_LINE);
        }
        queue.bytes.extend(lines);
        let lost =
            if queue.bytes.len() < MAX_QUEUED_BYTES { std::mem::take(&mut queue.dropped_lines) } else { 0 };
        drop(queue);
        self.changed.notify_all();
        if lost > 0 {
            say(dropped(lost));
        }
    }

    fn drain(&self, target: BorrowedFd) {
        let mut batch = Vec::new();
        loop {
            let mut queue = self.queue.lock();
            queue.progress = None;
            self.changed.notify_all();
            self.changed.wait_while(&mut queue, |queue| queue.bytes.is_empty());
            batch.clear();
            std::mem::swap(&mut batch, &mut queue.bytes);
            queue.progress = Some(Instant::now());
            drop(queue);
            self.changed.notify_all();

            let mut rest = &batch[..];
            while !rest.is_empty() {
                let most = &rest[..rest.len().min(ATOMIC_WRITE)];
                let whole = most.iter().rposition(|&byte| byte == b'\n').map_or(most, |end| &most[..=end]);
                match nix::unistd::write(target, whole) {
                    Ok(written) => {
                        rest = &rest[written..];
                        self.queue.lock().progress = Some(Instant::now());
                    }
                    Err(Errno::EINTR) => {}
                    Err(Errno::EAGAIN) => _ = poll(&mut [PollFd::new(target, PollFlags::POLLOUT)], 1000u16),
                    Err(error) => {
                        // A full disk may get room again. A closed pipe or terminal will not.
                        let mut queue = self.queue.lock();
                        queue.closed = !matches!(error, Errno::ENOSPC | Errno::EDQUOT);
                        queue.bytes.clear();
                        break;
                    }
                }
            }
        }
    }
}
