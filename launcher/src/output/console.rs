//! tpurun's stdout and stderr, each behind a queue and a thread of its own.
//!
//! A reader that is slow, or has stopped, holds the workers back and loses nothing. It never holds up the agent.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::stat::fstat;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::plan::Stream;
use crate::text::{count, io_error};

/// Once tpurun has been told to stop, a reader that takes nothing for this long is given up.
const STALL: Duration = Duration::from_secs(5);
/// How often a thread that waits for a reader asks whether it still has to.
const RECHECK: Duration = Duration::from_millis(50);
/// `PIPE_BUF`: writes up to this size are never mixed with those of other processes.
const ATOMIC_WRITE: usize = 4096;
/// Returns to the start of a terminal's line and clears it.
pub const ERASE_LINE: &[u8] = b"\r\x1b[K";

static CONSOLES: OnceLock<[Arc<Console>; 2]> = OnceLock::new();
static HAS_LOST_OUTPUT: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    /// While the thread writes, when it last got anywhere.
    progress: Option<Instant>,
    /// The lines that are queued or being written.
    unwritten_lines: usize,
    /// The reader has gone, or was given up.
    closed: bool,
    /// The terminal shows an unfinished line.
    line_open: bool,
}

pub struct Console {
    pub is_terminal: bool,
    stream: Stream,
    queue: Mutex<Queue>,
    changed: Condvar,
}

/// Starts the threads. Call it once, after any fork.
pub fn open() -> io::Result<()> {
    let file = |fd: BorrowedFd| fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
    let stdout = Console::start(Stream::Stdout, io::stdout())?;
    // Two writers on one pipe would cut each other's long lines.
    let shared = file(io::stdout().as_fd()) == file(io::stderr().as_fd());
    let stderr = if shared { stdout.clone() } else { Console::start(Stream::Stderr, io::stderr())? };
    let _ = CONSOLES.set([stdout, stderr]);
    Ok(())
}

pub fn console(stream: Stream) -> Option<&'static Console> {
    CONSOLES.get().map(|consoles| &*consoles[stream as usize - 1])
}

/// tpurun's own word, on stderr. It never waits.
pub fn say(text: impl Display) {
    Log.append(format!("tpurun: {text}\n").as_bytes());
}

/// Says that some output is lost, which fails the exit code.
pub fn say_lost(text: impl Display) {
    HAS_LOST_OUTPUT.store(true, Ordering::Relaxed);
    say(text);
}

pub fn has_lost_output() -> bool {
    HAS_LOST_OUTPUT.load(Ordering::Relaxed)
}

/// Stderr for whole lines of tpurun's own. It never waits.
pub struct Log;

impl Log {
    fn append(&self, lines: &[u8]) {
        if let Some(console) = console(Stream::Stderr) {
            console.append(console.queue.lock(), lines);
        }
    }
}

impl io::Write for Log {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        self.append(lines);
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Waits until everything is written. A pager may sit on its page for a day, so only `is_stopped` sets a deadline.
pub fn flush(is_stopped: &AtomicBool) {
    for console in [Stream::Stdout, Stream::Stderr].into_iter().filter_map(console) {
        let is_stalled = |queue: &Queue| {
            is_stopped.load(Ordering::Relaxed) && queue.progress.is_some_and(|at| at.elapsed() > STALL)
        };
        let mut queue = console
            .wait_until(|queue| queue.bytes.is_empty() && queue.progress.is_none() || is_stalled(queue));
        if !queue.closed && queue.progress.is_some() {
            queue.closed = true;
            let lines = count(queue.unwritten_lines, "line");
            drop(queue);
            say_lost(format!("stopped before the reader of {} took its last {lines}", console.stream.name()));
        }
    }
}

fn count_lines(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte == b'\n').count()
}

impl Console {
    fn start(stream: Stream, target: impl AsFd + IsTerminal + Send + 'static) -> io::Result<Arc<Self>> {
        let console = Arc::new(Self {
            is_terminal: target.is_terminal(),
            stream,
            queue: Mutex::default(),
            changed: Condvar::new(),
        });
        let writer = console.clone();
        std::thread::Builder::new().name("console".into()).spawn(move || writer.drain(target.as_fd()))?;
        Ok(console)
    }

    /// Queues whole lines, once `has_room` says so of the bytes that are queued. On a terminal, the last line may be
    /// unfinished, and the next write replaces it.
    pub fn write(&self, lines: &[u8], has_room: impl Fn(usize) -> bool) {
        self.append(self.wait_until(|queue| has_room(queue.bytes.len())), lines);
    }

    fn wait_until(&self, ready: impl Fn(&Queue) -> bool) -> MutexGuard<'_, Queue> {
        let mut queue = self.queue.lock();
        while !ready(&queue) && !queue.closed {
            self.changed.wait_for(&mut queue, RECHECK);
        }
        queue
    }

    fn append(&self, mut queue: MutexGuard<Queue>, lines: &[u8]) {
        if queue.closed {
            return;
        }
        if std::mem::replace(&mut queue.line_open, !lines.ends_with(b"\n")) {
            queue.bytes.extend(ERASE_LINE);
        }
        queue.bytes.extend(lines);
        queue.unwritten_lines += count_lines(lines);
        drop(queue);
        self.changed.notify_all();
    }

    fn drain(&self, target: BorrowedFd) {
        let mut has_failed = false;
        loop {
            let mut queue = self.queue.lock();
            queue.progress = None;
            self.changed.notify_all();
            self.changed.wait_while(&mut queue, |queue| queue.bytes.is_empty());
            let batch = std::mem::take(&mut queue.bytes);
            queue.progress = Some(Instant::now());
            drop(queue);
            self.changed.notify_all();

            match self.write_all(target, &batch) {
                Ok(()) => {}
                // The reader has had enough, as `head` soon has.
                Err(Errno::EPIPE | Errno::ECONNRESET) => self.queue.lock().closed = true,
                // A full disk may get room again, so later lines are still tried.
                Err(_) if has_failed => {}
                Err(error) => {
                    has_failed = true;
                    say_lost(format!("cannot write to {}: {}", self.stream.name(), io_error(&error.into())));
                }
            }
        }
    }

    fn write_all(&self, target: BorrowedFd, mut rest: &[u8]) -> Result<(), Errno> {
        while !rest.is_empty() {
            let most = &rest[..rest.len().min(ATOMIC_WRITE)];
            let whole = most.iter().rposition(|&byte| byte == b'\n').map_or(most, |end| &most[..=end]);
            match nix::unistd::write(target, whole) {
                Ok(written) => {
                    let mut queue = self.queue.lock();
                    queue.progress = Some(Instant::now());
                    queue.unwritten_lines -= count_lines(&rest[..written]);
                    rest = &rest[written..];
                }
                Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN) => _ = poll(&mut [PollFd::new(target, PollFlags::POLLOUT)], 1000u16),
                Err(error) => {
                    self.queue.lock().unwritten_lines -= count_lines(rest);
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}
