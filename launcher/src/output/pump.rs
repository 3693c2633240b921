//! A thread that empties one pipe of one worker, so that no disk or console ever holds up the agent.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use nix::poll::{PollFd, PollFlags, poll};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::console::{ERASE_LINE, console};
use super::lines::{Piece, Splitter};
use super::sinks::Sinks;
use super::tables::Tables;
use crate::plan::Stream;

/// A writer that is quiet for this many milliseconds has paused.
const PAUSE_MS: u16 = 200;
const MAX_BATCH_BYTES: usize = 64 << 10;
const TAIL_LINES: usize = 200;
const TAIL_LINE_BYTES: usize = 500;
/// Without a traceback, this many last lines stand in for one.
const LAST_WORDS: usize = 10;
/// What a pipe can hold, at the largest size that an unprivileged process may give it.
const MAX_PIPE_BYTES: usize = 1 << 20;

/// How far a worker has come, which decides how much of a reader's backlog holds it up.
#[derive(Clone, Copy, PartialEq, Default)]
enum Stage {
    #[default]
    Running,
    /// It has been signalled, and a `print` must not keep it from saving its work.
    Signalled,
    /// What is left is at most a pipe's worth, and the next attempt must not wait for it.
    Gone,
}

impl Stage {
    fn max_queued_bytes(self) -> usize {
        match self {
            Self::Running => 2 << 20,
            Self::Signalled => 64 << 20,
            Self::Gone => usize::MAX,
        }
    }
}

/// The end of a worker's stderr.
#[derive(Default)]
pub struct Tail {
    lines: VecDeque<Vec<u8>>,
    /// When the last traceback began, and how many lines have come since, its first included.
    traceback: Option<(SystemTime, usize)>,
    /// It had torch's label, which only an exception that nothing caught gets.
    pub uncaught: bool,
}

impl Tail {
    fn push(&mut self, line: &[u8], labelled: bool) {
        if line.starts_with(b"Traceback (most recent call last)") || line.starts_with(b"Fatal Python error") {
            (self.traceback, self.uncaught) = (Some((SystemTime::now(), 0)), labelled);
        }
        self.traceback.iter_mut().for_each(|(_, lines)| *lines += 1);
        let mut kept = if self.lines.len() == TAIL_LINES {
            self.lines.pop_front().unwrap_or_default()
        } else {
            Vec::new()
        };
        kept.clear();
        kept.extend(&line[..line.len().min(TAIL_LINE_BYTES)]);
        self.lines.push_back(kept);
    }

    pub fn traceback_time(&self) -> Option<SystemTime> {
        self.traceback.map(|(at, _)| at)
    }

    /// The last traceback and what followed it, or only the last few lines.
    pub fn text(&self, from_traceback: bool) -> String {
        let wanted = self.traceback.filter(|_| from_traceback).map_or(LAST_WORDS, |(_, lines)| lines);
        let lines = self.lines.iter().skip(self.lines.len().saturating_sub(wanted));
        lines.map(|line| String::from_utf8_lossy(line) + "\n").collect()
    }
}

/// What a pump has been doing.
#[derive(Default)]
struct Signs {
    has_read: AtomicBool,
    is_held_up: AtomicBool,
}

pub struct Pump {
    signs: Arc<Signs>,
    pub tail: Arc<Mutex<Tail>>,
    stage: Arc<Mutex<Stage>>,
    done: oneshot::Receiver<()>,
}

impl Pump {
    pub fn start(pipe: PipeReader, sinks: Sinks) -> io::Result<Self> {
        let (finished, done) = oneshot::channel();
        let pump = Self { signs: Arc::default(), tail: Arc::default(), stage: Arc::default(), done };
        let (signs, tail, stage) = (pump.signs.clone(), pump.tail.clone(), pump.stage.clone());
        std::thread::Builder::new().name(sinks.stream.name().into()).spawn(move || {
            Flow {
                sinks,
                signs,
                tail,
                stage,
                tables: Tables::default(),
                batch: Vec::new(),
                last_bar: Vec::new(),
            }
            .run(pipe);
            let _ = finished.send(());
        })?;
        Ok(pump)
    }

    /// Whether the worker has written anything since the last call.
    pub fn take_has_read(&self) -> bool {
        self.signs.has_read.swap(false, Ordering::Relaxed)
    }

    /// Whether it waits for the reader of the console.
    pub fn is_held_up(&self) -> bool {
        self.signs.is_held_up.load(Ordering::Relaxed)
    }

    /// The worker is being signalled.
    pub fn make_room(&self) {
        *self.stage.lock() = Stage::Signalled;
    }

    /// The worker is gone. What is in the pipe is passed on, but a stranger that was handed its other end is not
    /// waited for.
    pub fn close(&self) {
        *self.stage.lock() = Stage::Gone;
    }

    pub async fn closed(&mut self) {
        let _ = (&mut self.done).await;
    }
}

struct Flow {
    sinks: Sinks,
    signs: Arc<Signs>,
    tail: Arc<Mutex<Tail>>,
    stage: Arc<Mutex<Stage>>,
    tables: Tables,
    batch: Vec<u8>,
    /// The bar state that a log has just been given.
    last_bar: Vec<u8>,
}

impl Flow {
    fn run(mut self, mut pipe: PipeReader) {
        let (mut splitter, mut chunk) = (Splitter::default(), vec![0; 64 << 10]);
        let (mut paused, mut since_closing) = (false, 0);
        while since_closing <= MAX_PIPE_BYTES {
            let closing = *self.stage.lock() == Stage::Gone;
            match poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], PAUSE_MS) {
                Ok(0) if closing => break,
                Ok(0) if !std::mem::replace(&mut paused, true) => {
                    self.release_rows();
                    splitter.pause(&mut |piece, text| self.emit(piece, text));
                }
                Ok(0) | Err(_) => {}
                Ok(_) => {
                    let Ok(length @ 1..) = pipe.read(&mut chunk) else { break };
                    since_closing += if closing { length.max(MAX_PIPE_BYTES / 32) } else { 0 };
                    paused = false;
                    self.signs.has_read.store(true, Ordering::Relaxed);
                    if let Some(file) = &mut self.sinks.file {
                        file.write(&chunk[..length]);
                    }
                    splitter.feed(&chunk[..length], &mut |piece, text| self.emit(piece, text));
                }
            }
            self.send();
        }
        splitter.finish(&mut |piece, text| self.emit(piece, text));
        self.release_rows();
        self.send();
    }

    fn emit(&mut self, piece: Piece, text: &[u8]) {
        let Sinks { stream, label, torch_label, filtered, console: shown, .. } = &mut self.sinks;
        let bare = text.strip_prefix(torch_label.as_bytes()).unwrap_or(text);
        let labelled = bare.len() < text.len();
        let text = if label == torch_label { bare } else { text };
        if piece == Piece::Line {
            if *stream == Stream::Stderr {
                self.tail.lock().push(bare, labelled);
            }
            let contains =
                |filter: &String| text.windows(filter.len()).any(|window| window == filter.as_bytes());
            if let Some((file, _)) = filtered.as_mut().filter(|(_, filters)| filters.iter().any(contains)) {
                file.write(&[label.as_bytes(), text, b"\n"].concat());
            }
        }
        if !*shown {
            return;
        }
        if *stream == Stream::Stderr {
            if piece != Piece::Line {
                self.release_rows();
            } else if !self.tables.is_next_row(bare) {
                self.release_rows();
                self.tables.note(bare, labelled);
            } else if self.tables.hold(bare, text) {
                return;
            }
        }
        self.show(piece, text);
    }

    fn release_rows(&mut self) {
        self.tables.release().iter().for_each(|row| self.show(Piece::Line, row));
    }

    fn show(&mut self, piece: Piece, text: &[u8]) {
        let Some(console) = console(self.sinks.stream) else { return };
        if console.is_terminal {
            if self.batch.last().is_some_and(|&byte| byte != b'\n') {
                self.batch.extend(ERASE_LINE);
            }
        } else {
            // A log cannot redraw: each state of a bar is a line, and the last state is not repeated.
            let repeats = !text.is_empty() && self.last_bar == text;
            self.last_bar.clear();
            self.last_bar.extend(if piece == Piece::Bar { text } else { &[] });
            if repeats || piece == Piece::Unfinished {
                return;
            }
        }
        self.batch.extend(self.sinks.label.as_bytes());
        self.batch.extend(text);
        if piece == Piece::Line || !console.is_terminal {
            self.batch.push(b'\n');
        }
        if self.batch.len() >= MAX_BATCH_BYTES {
            self.send();
        }
    }

    fn send(&mut self) {
        if let Some(console) = console(self.sinks.stream).filter(|_| !self.batch.is_empty()) {
            let hold_up = |is_held_up| self.signs.is_held_up.store(is_held_up, Ordering::Relaxed);
            console.write(&self.batch, |queued| {
                let has_room = queued < self.stage.lock().max_queued_bytes();
                hold_up(!has_room);
                has_room
            });
            hold_up(false);
            self.batch.clear();
        }
    }
}
