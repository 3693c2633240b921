//! Messages from one rank to another, matched by group, sender and tag, in the order sent.
//!
//! A send does not wait for its receive, so two ranks may both send first. A thread for each connection moves
//! the bytes, straight into the receiver's memory if the receive is already posted.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use tpu_dist_collectives::{DType, WorldRank};

use crate::endpoint::{Shared, spawn};
use crate::greeting::Purpose;
use crate::local::offsets;
use crate::socket::Move;
use crate::{Endpoint, Error, Region, TICK};

/// How much a rank holds of messages that it has not asked for, before it makes their senders wait. The limit
/// is lifted while the rank itself waits on a message, which may be stuck behind them.
const BACKLOG_BYTES: usize = 64 << 20;
/// Every envelope is padded to this size.
const ENVELOPE_BYTES: usize = 64;
/// How much is moved between updates of the progress count.
const STRIDE: usize = 1 << 20;

/// What a message is matched by, and what it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    /// Identifies the group.
    pub group: u128,
    /// The user's tag.
    pub tag: i64,
    /// The element type.
    pub dtype: DType,
    /// The length in bytes.
    pub len: usize,
}

/// The other rank, and the envelope as it was sent. Data is written only if that equals the receiver's.
pub type Receipt = Result<(WorldRank, Envelope), Error>;

struct Request {
    peer: Option<WorldRank>,
    envelope: Envelope,
    data: Region<'static>,
    done: Box<dyn FnOnce(Receipt) + Send>,
}

// SAFETY: the caller of `send` or `receive` gave the region up until `done` runs.
unsafe impl Send for Request {}

impl Request {
    fn matches(&self, from: WorldRank, sent: &Envelope) -> bool {
        self.peer.is_none_or(|peer| peer == from)
            && (self.envelope.group, self.envelope.tag) == (sent.group, sent.tag)
    }

    fn deliver(self, (from, sent, mut bytes): Letter) {
        if sent == self.envelope {
            self.data.copy_from(Region::from(&mut bytes[..]));
        }
        (self.done)(Ok((from, sent)));
    }
}

type Letter = (WorldRank, Envelope, Vec<u8>);

#[derive(Default)]
struct State {
    posted: VecDeque<Request>,
    unclaimed: VecDeque<Letter>,
    backlog: usize,
    unsent: usize,
    outboxes: HashMap<WorldRank, mpsc::Sender<Request>>,
}

impl State {
    fn claim(&mut self, from: WorldRank, sent: &Envelope) -> Option<Request> {
        self.posted.remove(self.posted.iter().position(|request| request.matches(from, sent))?)
    }
}

#[derive(Default)]
pub(crate) struct Mailbox {
    state: Mutex<State>,
    changed: Condvar,
    progress: AtomicU64,
}

impl Mailbox {
    fn cancel(&self, cancelled: impl Fn(&Request) -> bool) {
        let mut state = self.state.lock();
        let (ended, kept): (VecDeque<_>, _) =
            std::mem::take(&mut state.posted).into_iter().partition(cancelled);
        state.posted = kept;
        drop(state);
        ended.into_iter().for_each(|request| (request.done)(Err(Error::Stopped)));
    }

    pub fn close(&self) {
        self.state.lock().outboxes.clear();
        self.cancel(|_| true);
    }
}

impl Shared {
    fn carry(&self, peer: WorldRank, socket: &OwnedFd, sending: bool, data: Region) -> Result<(), Error> {
        offsets(data.len(), STRIDE).try_for_each(|at| {
            Move { peer, socket: socket.as_fd(), sending, data: data.part(at, STRIDE) }
                .run(&mut |_| self.check_open())?;
            self.mailbox.progress.fetch_add(1, Ordering::Relaxed);
            Ok(())
        })
    }

    fn write_mail(&self, peer: WorldRank, requests: mpsc::Receiver<Request>) {
        let mut socket = self.call(peer, Purpose::Mail, &mut |_| self.check_open());
        for request in requests {
            let sent = socket.as_ref().map_err(Error::clone).and_then(|socket| {
                let mut header = [0; ENVELOPE_BYTES];
                postcard::to_slice(&request.envelope, &mut header)
                    .map_err(Error::system("cannot encode an envelope"))?;
                self.carry(peer, socket, true, Region::from(&mut header[..]))?;
                self.count_sent(peer, request.data.len());
                self.carry(peer, socket, true, request.data)
            });
            if let Err(error) = &sent {
                socket = Err(error.clone());
            }
            self.mailbox.state.lock().unsent -= 1;
            (request.done)(sent.map(|()| (peer, request.envelope)));
        }
    }

    pub(crate) fn read_mail(&self, peer: WorldRank, socket: &OwnedFd) {
        let error = std::iter::repeat_with(|| self.read_letter(peer, socket)).find_map(Result::err);
        tracing::debug!(%peer, ?error, "no more messages");
    }

    fn read_letter(&self, peer: WorldRank, socket: &OwnedFd) -> Result<(), Error> {
        let mut header = [0; ENVELOPE_BYTES];
        self.carry(peer, socket, false, Region::from(&mut header[..]))?;
        let sent: Envelope = postcard::from_bytes(&header).map_err(Error::system("bad envelope"))?;
        let mut state = self.mailbox.state.lock();
        let claimed = loop {
            let claimed = state.claim(peer, &sent);
            let waiting = !state.posted.is_empty() || state.unsent > 0;
            if claimed.is_some() || waiting || state.backlog.saturating_add(sent.len) <= BACKLOG_BYTES {
                break claimed;
            }
            self.check_open()?;
            self.mailbox.changed.wait_for(&mut state, TICK);
        };
        drop(state);
        let claimed = match claimed {
            Some(request) if request.envelope == sent => {
                let read = self.carry(peer, socket, false, request.data);
                (request.done)(read.clone().map(|()| (peer, sent)));
                return read;
            }
            Some(request) => {
                request.deliver((peer, sent, Vec::new()));
                true
            }
            None => false,
        };
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(sent.len).map_err(Error::system("no memory for a message"))?;
        bytes.resize(sent.len, 0);
        self.carry(peer, socket, false, Region::from(&mut bytes[..]))?;
        if claimed {
            return Ok(());
        }
        let mut state = self.mailbox.state.lock();
        if let Some(request) = state.claim(peer, &sent) {
            drop(state);
            request.deliver((peer, sent, bytes));
        } else {
            state.backlog += sent.len;
            state.unclaimed.push_back((peer, sent, bytes));
        }
        Ok(())
    }
}

impl Endpoint {
    /// Starts sending `envelope.len` bytes to `to`, a rank of the job. `done` runs once they have left.
    ///
    /// # Safety
    /// `data` must be readable, and unchanged, until `done` runs or is dropped.
    pub unsafe fn send(
        &self,
        to: WorldRank,
        envelope: Envelope,
        data: *const u8,
        done: Box<dyn FnOnce(Receipt) + Send>,
    ) {
        let shared = self.shared();
        // SAFETY: the caller's promise.
        let data = unsafe { Region::from_raw(data.cast_mut(), envelope.len) };
        let request = Request { peer: Some(to), envelope, data, done };
        let mut state = shared.mailbox.state.lock();
        let outbox = shared.check_open().and_then(|()| match state.outboxes.entry(to) {
            Entry::Occupied(entry) => Ok(entry.get().clone()),
            Entry::Vacant(entry) => {
                let ((outbox, requests), shared) = (mpsc::channel(), shared.clone());
                spawn("tpu-dist-send", move || shared.write_mail(to, requests))
                    .map(|()| entry.insert(outbox).clone())
            }
        });
        state.unsent += usize::from(outbox.is_ok());
        drop(state);
        shared.mailbox.changed.notify_all();
        match outbox {
            Ok(outbox) => outbox.send(request).unwrap_or_else(|unsent| (unsent.0.done)(Err(Error::Stopped))),
            Err(error) => (request.done)(Err(error)),
        }
    }

    /// Starts receiving from `from`, or from any rank. `done` runs once a message has matched.
    ///
    /// # Safety
    /// `data` must be writable for `envelope.len` bytes, and left alone, until `done` runs or is dropped.
    pub unsafe fn receive(
        &self,
        from: Option<WorldRank>,
        envelope: Envelope,
        data: *mut u8,
        done: Box<dyn FnOnce(Receipt) + Send>,
    ) {
        let mailbox = &self.shared().mailbox;
        // SAFETY: the caller's promise.
        let data = unsafe { Region::from_raw(data, envelope.len) };
        let request = Request { peer: from, envelope, data, done };
        let mut state = mailbox.state.lock();
        let waiting = state.unclaimed.iter().position(|(from, sent, _)| request.matches(*from, sent));
        match waiting.and_then(|index| state.unclaimed.remove(index)) {
            Some(letter) => {
                state.backlog -= letter.1.len;
                drop(state);
                request.deliver(letter);
            }
            None => state.posted.push_back(request),
        }
        mailbox.changed.notify_all();
    }

    /// Ends a group's receives that no message has matched yet, with [`Error::Stopped`].
    pub fn cancel_receives(&self, group: u128) {
        self.shared().mailbox.cancel(|request| request.envelope.group == group);
    }

    /// A number that grows while messages are moving, to tell a long transfer from a stalled one.
    pub fn mail_progress(&self) -> u64 {
        self.shared().mailbox.progress.load(Ordering::Relaxed)
    }
}
