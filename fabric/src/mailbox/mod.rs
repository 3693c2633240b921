//! Messages from one rank to another, matched by group, sender and tag, in the order sent.
//!
//! A send does not wait for its receive, so two ranks may both send first. A thread for each connection moves
//! the bytes, straight into the receiver's memory if the receive is already posted.

mod matching;
mod transfers;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use matching::{Action, Frame, Matching, Payload, WINDOW_BYTES, Wait};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tpu_dist_collectives::{DType, WorldRank};
pub use transfers::{Arrival, Carrier, Parcel, Shipment};

use crate::endpoint::{Shared, spawn};
use crate::greeting::Purpose;
use crate::local::offsets;
use crate::socket::Move;
use crate::transport::Transport;
use crate::{Endpoint, Error, Region};

/// Every frame is padded to this size.
const FRAME_BYTES: usize = 64;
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

type Done = Box<dyn FnOnce(Receipt) + Send>;

pub(crate) struct Request {
    peer: Option<WorldRank>,
    envelope: Envelope,
    data: Region<'static>,
    done: Done,
    handler: transfers::Handler,
}

impl Request {
    fn new(peer: Option<WorldRank>, envelope: Envelope, data: Region<'static>, done: Done) -> Self {
        Self { peer, envelope, data, done, handler: transfers::Handler::None }
    }

    fn end(self, receipt: Receipt) {
        (self.done)(receipt);
    }
}

/// What has come for a receive.
pub(crate) enum Contents {
    Bytes(Vec<u8>),
    Transferred(Result<Parcel, Error>),
}

impl Contents {
    const NONE: Self = Self::Bytes(Vec::new());
}

// SAFETY: the caller of `send` or `receive` gave the region up until `done` runs.
unsafe impl Send for Request {}

type Outgoing = (Frame, Payload);

#[derive(Default)]
struct State {
    matching: Matching,
    outboxes: HashMap<WorldRank, mpsc::Sender<Outgoing>>,
    /// The group of each receive that is being written to.
    reading: Vec<u128>,
    carrier: Option<Carrier>,
}

pub(crate) struct Mailbox {
    state: Mutex<State>,
    progress: AtomicU64,
}

impl Mailbox {
    pub fn new(world_size: u32) -> Self {
        let state = State { matching: Matching::new(world_size), ..State::default() };
        Self { state: Mutex::new(state), progress: AtomicU64::new(0) }
    }

    fn end_reading(&self, group: u128) {
        let reading = &mut self.state.lock().reading;
        if let Some(index) = reading.iter().position(|&other| other == group) {
            reading.swap_remove(index);
        }
    }
}

impl Shared {
    /// Changes the state, and carries out what follows from that.
    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.mailbox.state.lock();
        let value = change(&mut state);
        let (mut ended, mut arrivals, mut fetched) = (Vec::new(), Vec::new(), Vec::new());
        while !state.matching.actions.is_empty() {
            for action in std::mem::take(&mut state.matching.actions) {
                match action {
                    Action::Finish(request, receipt, contents) => ended.push((request, receipt, contents)),
                    Action::Write(to, frame, payload) => match self.outbox(&mut state, to) {
                        // Its thread outlives it.
                        Ok(outbox) => _ = outbox.send((frame, payload)),
                        Err(error) => {
                            state.matching.handle_hangup(to, &error);
                            ended.extend(
                                payload.into_request().map(|request| (request, Err(error), Contents::NONE)),
                            );
                        }
                    },
                    Action::Admit(from, id, envelope, note) => {
                        let arrival = Arrival { from, note, id, envelope, shared: self.clone() };
                        arrivals.push((arrival, state.carrier.clone()));
                    }
                    Action::Ship(request, address) => fetched.push((request, address)),
                }
            }
        }
        state.reading.extend(ended.iter().map(|(request, ..)| request.envelope.group));
        drop(state);
        arrivals.into_iter().for_each(|(arrival, carrier)| arrival.hand_to(carrier.as_ref()));
        fetched.into_iter().for_each(|(request, address)| request.ship(address));
        for (request, receipt, contents) in ended {
            let group = request.envelope.group;
            request.finish(receipt, contents);
            self.mailbox.end_reading(group);
        }
        value
    }

    fn outbox<'a>(
        self: &Arc<Self>,
        state: &'a mut State,
        to: WorldRank,
    ) -> Result<&'a mpsc::Sender<Outgoing>, Error> {
        self.check_open()?;
        Ok(match state.outboxes.entry(to) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let ((outbox, frames), shared) = (mpsc::channel(), self.clone());
                spawn("tpu-dist-send", move || shared.write_mail(to, frames))?;
                entry.insert(outbox)
            }
        })
    }

    pub(crate) fn close_mailbox(self: &Arc<Self>) {
        self.update(|state| {
            state.outboxes.clear();
            state.matching.close();
            state.carrier = None;
        });
    }

    fn carry(&self, transport: &mut Transport, sending: bool, data: Region) -> Result<(), Error> {
        offsets(data.len(), STRIDE).try_for_each(|at| {
            Move { transport, sending, data: data.part(at, STRIDE) }.run(&mut |_| self.check_open())?;
            self.mailbox.progress.fetch_add(1, Ordering::Relaxed);
            Ok(())
        })
    }

    fn write_mail(self: &Arc<Self>, peer: WorldRank, frames: mpsc::Receiver<Outgoing>) {
        let mut transport = self.call(peer, Purpose::Mail, &mut |_| self.check_open());
        for (frame, payload) in frames {
            let sent = transport.as_mut().map_err(|error| error.clone()).and_then(|transport| {
                let mut header = vec![0; FRAME_BYTES];
                postcard::to_slice(&frame, &mut header).map_err(Error::system("cannot encode a frame"))?;
                let data = match &payload {
                    Payload::Bytes(bytes) => {
                        header.extend(bytes);
                        Region::EMPTY
                    }
                    Payload::Of(request) => request.data,
                };
                self.carry(transport, true, Region::from(&mut header[..]))?;
                self.count_sent(peer, data.len());
                self.carry(transport, true, data)
            });
            if let Err(error) = &sent {
                transport = Err(error.clone());
                self.update(|state| state.matching.handle_hangup(peer, error));
            }
            if let Payload::Of(request) = payload {
                (request.done)(sent.map(|()| (peer, request.envelope)));
            }
        }
    }

    pub(crate) fn read_mail(self: &Arc<Self>, mut transport: Transport) {
        let peer = transport.peer();
        let error = loop {
            if let Err(error) = self.read_frame(&mut transport) {
                break error;
            }
        };
        tracing::debug!(%peer, %error, "no more messages");
        self.update(|state| state.matching.handle_end_of_mail(peer, &error));
    }

    fn read_frame(self: &Arc<Self>, transport: &mut Transport) -> Result<(), Error> {
        let (peer, mut header) = (transport.peer(), [0; FRAME_BYTES]);
        self.carry(transport, false, Region::from(&mut header[..]))?;
        let frame: Frame = postcard::from_bytes(&header).map_err(Error::system("bad frame"))?;
        let len = match frame {
            Frame::Eager(envelope) if envelope.len > WINDOW_BYTES => {
                return Err(Error::System("a message that was not asked for exceeds the window".into()));
            }
            Frame::Eager(envelope) | Frame::Body(_, envelope) => envelope.len,
            Frame::Transfer(.., len) | Frame::Fetch(_, len) => len.into(),
            _ => 0,
        };
        let claimed = self.update(|state| {
            state.matching.claim(peer, frame).inspect(|request| state.reading.push(request.envelope.group))
        });
        if let Some(Request { envelope, data, done, .. }) = claimed {
            let read = self.carry(transport, false, data);
            done(read.clone().map(|()| (peer, envelope)));
            self.mailbox.end_reading(envelope.group);
            return read;
        }
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).map_err(Error::system("no memory for a message"))?;
        bytes.resize(len, 0);
        self.carry(transport, false, Region::from(&mut bytes[..]))?;
        self.update(|state| state.matching.handle_frame(peer, frame, bytes));
        Ok(())
    }
}

/// While it lives, its rank counts as blocked on a message. Where two blocked ranks could not go on otherwise,
/// one holds more unclaimed messages than its bound.
pub struct MailWait(Arc<Shared>, Wait);

impl MailWait {
    fn begin(shared: &Arc<Shared>, wait: Wait) -> Self {
        shared.update(|state| state.matching.count_wait(wait, true));
        Self(shared.clone(), wait)
    }
}

impl Drop for MailWait {
    fn drop(&mut self) {
        self.0.update(|state| state.matching.count_wait(self.1, false));
    }
}

impl Endpoint {
    /// Starts sending `envelope.len` bytes to `to`, a rank of the job. `done` runs once they have left. A rank that
    /// waits for that says so with [`Self::wait_to_send`].
    ///
    /// # Safety
    /// `data` must be readable, and unchanged, until `done` runs or is dropped.
    pub unsafe fn start_send(&self, to: WorldRank, envelope: Envelope, data: *const u8, done: Done) {
        // SAFETY: the caller's promise.
        let data = unsafe { Region::from_raw(data.cast_mut(), envelope.len) };
        self.shared().update(|state| state.matching.send(to, Request::new(Some(to), envelope, data, done)));
    }

    /// Says that this rank is blocked on a send to `to`.
    pub fn wait_to_send(&self, to: WorldRank) -> MailWait {
        MailWait::begin(self.shared(), Wait::Send(to))
    }

    /// Says that this rank is blocked on a receive.
    pub fn wait_to_receive(&self, from: Option<WorldRank>) -> MailWait {
        MailWait::begin(self.shared(), Wait::Receive(from))
    }

    /// Runs `done` once `to` has matched every earlier message from this rank that it has a receive for.
    pub fn flush_messages(&self, to: WorldRank, done: Done) {
        let envelope = Envelope { group: 0, tag: 0, dtype: DType::U8, len: 0 };
        let request = Request::new(Some(to), envelope, Region::EMPTY, done);
        self.shared().update(|state| state.matching.flush(to, request));
    }

    /// Whether a receive of `group` has matched a message, and is yet to hold all its data.
    pub fn is_receiving(&self, group: u128) -> bool {
        let state = self.shared().mailbox.state.lock();
        state.reading.contains(&group) || state.matching.is_pulling(group)
    }

    /// Ends a group's receives that no data has reached yet, with [`Error::Stopped`], and drops its messages, those that
    /// are yet to come too.
    pub fn discard_messages(&self, group: u128) {
        self.shared().update(|state| state.matching.discard(group));
    }

    /// A number that grows while messages are moving, to tell a long transfer from a stalled one.
    pub fn mail_progress(&self) -> u64 {
        self.shared().mailbox.progress.load(Ordering::Relaxed)
    }
}
