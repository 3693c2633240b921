//! A thread that empties one pipe of one worker, so that no disk or console ever holds up the agent.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use nix::poll::{PollFd, PollFlags, poll};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::console::{ERASE_LINE, console, say};
use super::lines::{Piece, Splitter};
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

/// Where one stream goes.
pub struct Sinks {
    pub stream: Stream,
    pub label: String,
    /// The label that torch itself puts on the lines of a traceback.
    pub torch_label: String,
    pub console: bool,
    /// Gets the bytes as they were written.
    pub file: Option<File>,
    /// Gets the labelled lines that contain one of these.
    pub filtered: Option<(File, Vec<String>)>,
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

pub struct Pump {
    pub tail: Arc<Mutex<Tail>>,
    last_call: Arc<AtomicBool>,
    done: oneshot::Receiver<()>,
}

impl Pump {
    pub fn start(pipe: PipeReader, sinks: Sinks) -> io::Result<Self> {
        let (finished, done) = oneshot::channel();
        let pump = Self { tail: Arc::default(), last_call: Arc::default(), done };
        let (tail, last_call) = (pump.tail.clone(), pump.last_call.clone());
        std::thread::Builder::new().name(sinks.stream.name().into()).spawn(move || {
            Flow { sinks, tail, tables: Tables::default(), batch: Vec::new(), last_bar: Vec::new() }
                .run(pipe, &last_call);
            let _ = finished.send(());
        })?;
        Ok(pump)
    }

    /// Waits for what is in the pipe, but not for a stranger that was handed its other end.
    pub async fn finish(&mut self) {
        self.last_call.store(true, Ordering::Relaxed);
        let _ = (&mut self.done).await;
    }
}

struct Flow {
    sinks: Sinks,
    tail: Arc<Mutex<Tail>>,
    tables: Tables,
    batch: Vec<u8>,
    /// The bar state that a log has just been given.
    last_bar: Vec<u8>,
}

impl Flow {
    fn run(mut self, mut pipe: PipeReader, last_call: &AtomicBool) {
        let (mut splitter, mut chunk) = (Splitter::default(), vec![0; 64 << 10]);
        let (mut paused, mut since_last_call) = (false, 0);
        while since_last_call <= MAX_PIPE_BYTES {
            let closing = last_call.load(Ordering::Relaxed);
            match poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], PAUSE_MS) {
                Ok(0) if closing => break,
                Ok(0) if !std::mem::replace(&mut paused, true) => {
                    self.release_rows();
                    splitter.pause(&mut |piece, text| self.emit(piece, text));
                }
                Ok(0) | Err(_) => {}
                Ok(_) => {
                    let Ok(length @ 1..) = pipe.read(&mut chunk) else { break };
                    since_last_call += if closing { length.max(MAX_PIPE_BYTES / 32) } else { 0 };
                    paused = false;
                    self.keep(&chunk[..length]);
                    splitter.feed(&chunk[..length], &mut |piece, text| self.emit(piece, text));
                }
            }
            self.send();
        }
        splitter.finish(&mut |piece, text| self.emit(piece, text));
        self.release_rows();
        self.send();
    }

    fn keep(&mut self, bytes: &[u8]) {
        if let Some(Err(error)) = self.sinks.file.as_mut().map(|file| file.write_all(bytes)) {
            say(format!(
                "cannot write the {} log of {}any more: {error}",
                self.sinks.stream.name(),
                self.sinks.torch_label.replace(':', "")
            ));
            self.sinks.file = None;
        }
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
                let _ = file.write_all(&[label.as_bytes(), text, b"\n"].concat());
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
            console.write(&self.batch);
            self.batch.clear();
        }
    }
}
