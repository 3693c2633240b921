//! Matches messages with receives, and decides which bytes may travel. It has no sockets and no threads.
//!
//! A message that fits the sender's window leaves at once. Any other is announced, and stays with its sender
//! until the receiver pulls it: when a receive matches it, or when there is room to hold it. So the bound on
//! unclaimed messages stops no later message, whatever its tag. A [transfer](super::transfers) is always announced.

#[cfg(test)]
mod simulation;

use std::collections::{BTreeMap, HashMap, VecDeque};

use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use super::{Contents, Envelope, Parcel, Receipt, Request};
use crate::{Error, Region};

/// How much a rank pulls of messages that it has not asked for.
const BACKLOG_BYTES: usize = 64 << 20;
/// How much one rank may send another unasked, until that is claimed.
pub const WINDOW_BYTES: usize = 1 << 20;
/// What a message counts for beside its data, so that empty ones are bounded too.
const OVERHEAD_BYTES: usize = 256;
/// How many destroyed groups a rank remembers, to drop their late messages.
const MAX_DISCARDED: usize = 4096;

fn cost(envelope: &Envelope) -> usize {
    envelope.len.saturating_add(OVERHEAD_BYTES)
}

/// What one rank writes to another. Ids are the sender's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Frame {
    /// A message, with its data behind it.
    Eager(Envelope),
    /// A message whose data stays with the sender.
    Announce(u64, Envelope),
    /// The data of an announced message, behind it.
    Body(u64, Envelope),
    /// Asks for a `Done`, which shows that all earlier frames have been read.
    Flush(u64),
    /// Zero, unless the sender is waiting for an announced message to be pulled. Then it is the length of the
    /// longest chain of such senders that ends with it. In a cycle that grows until it is the world's size.
    Blocked(u32),
    /// From the receiver: send the body.
    Pull(u64),
    /// From the receiver: nothing more of this is needed.
    Done(u64),
    /// From the receiver: this much of the window is free again.
    Credit(usize),
    /// `Announce` for a transfer, with a note of this length behind it.
    Transfer(u64, Envelope, u16),
    /// `Pull` for a transfer, with an address of this length behind it.
    Fetch(u64, u16),
}

/// What the mailbox must do once it has let go of the state. Frames are queued before that, to keep their order.
pub enum Action {
    Write(WorldRank, Frame, Payload),
    /// Copies the bytes, if any, into the request's memory, and ends it.
    Finish(Request, Receipt, Contents),
    /// Has the device make a buffer for a transfer, which comes with its note.
    Admit(WorldRank, u64, Envelope, Vec<u8>),
    /// Has the device send a transfer's data to this address.
    Ship(Request, Vec<u8>),
}

/// What follows a frame.
pub enum Payload {
    /// A transfer's note or address, or nothing.
    Bytes(Vec<u8>),
    /// The data of a send, which ends once that has left.
    Of(Request),
}

impl Payload {
    pub fn into_request(self) -> Option<Request> {
        match self {
            Self::Bytes(_) => None,
            Self::Of(request) => Some(request),
        }
    }
}

fn short_length(bytes: &[u8]) -> Result<u16, Error> {
    bytes.len().try_into().map_err(Error::system("a transfer's note or address exceeds 64 KiB"))
}

/// How far a transfer to this rank has come. It is not listed while it waits for the device to begin.
enum Transfer {
    /// With its note.
    Announced(Envelope, Vec<u8>),
    /// The device is making a buffer for it.
    Begun,
    /// Its sender has been given the address. It no longer needs the connection, so it may come after that has ended.
    Fetched,
}

/// A message that no receive has matched.
struct Unclaimed {
    from: WorldRank,
    envelope: Envelope,
    data: Data,
}

enum Data {
    Eager(Vec<u8>),
    Announced(u64),
}

/// Where the data of an announced message is.
enum Body {
    WithSender,
    Pulled,
    Arrived(Contents),
    Claimed(Request),
}

#[derive(Default)]
struct Peer {
    /// The part of this rank's window there that is in use.
    spent: usize,
    /// The part of its window here that is free, and that it has not been told of.
    owed: usize,
    /// This rank's announced messages and flushes.
    parked: HashMap<u64, Request>,
    send_waits: usize,
    /// The last [`Frame::Blocked`] to it, and from it.
    told_chain: u32,
    chain: u32,
    /// Why nothing more comes from it, if so.
    ended: Option<Error>,
    /// How many of its unclaimed messages are on their way.
    pulled: usize,
}

/// A wait of this rank for a message.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Wait {
    Send(WorldRank),
    Receive(Option<WorldRank>),
}

#[derive(Default)]
pub struct Matching {
    pub actions: Vec<Action>,
    posted: VecDeque<Request>,
    unclaimed: VecDeque<Unclaimed>,
    bodies: HashMap<(WorldRank, u64), Body>,
    transfers: HashMap<(WorldRank, u64), Transfer>,
    /// Each sender's announced messages that there was no room for, with their cost, oldest first.
    held: BTreeMap<WorldRank, VecDeque<(u64, usize)>>,
    world_size: u32,
    backlog: usize,
    peers: HashMap<WorldRank, Peer>,
    send_waits: usize,
    receive_waits: HashMap<Option<WorldRank>, usize>,
    discarded: VecDeque<u128>,
    ids: u64,
}

impl Matching {
    pub fn new(world_size: u32) -> Self {
        Self { world_size, ..Self::default() }
    }

    fn peer(&mut self, rank: WorldRank) -> &mut Peer {
        self.peers.entry(rank).or_default()
    }

    fn write(&mut self, to: WorldRank, frame: Frame) {
        self.actions.push(Action::Write(to, frame, Payload::Bytes(Vec::new())));
    }

    fn fail(&mut self, request: Request, error: Error) {
        self.actions.push(Action::Finish(request, Err(error), Contents::NONE));
    }

    fn park(&mut self, to: WorldRank, request: Request, note: Vec<u8>, frame: impl FnOnce(u64) -> Frame) {
        self.ids += 1;
        let id = self.ids;
        self.peer(to).parked.insert(id, request);
        self.actions.push(Action::Write(to, frame(id), Payload::Bytes(note)));
        self.tell_blocked(to);
    }

    pub fn send(&mut self, to: WorldRank, request: Request) {
        let (envelope, peer) = (request.envelope, self.peer(to));
        if peer.spent.saturating_add(cost(&envelope)) > WINDOW_BYTES {
            return self.park(to, request, Vec::new(), |id| Frame::Announce(id, envelope));
        }
        peer.spent += cost(&envelope);
        self.actions.push(Action::Write(to, Frame::Eager(envelope), Payload::Of(request)));
    }

    pub fn send_transfer(&mut self, to: WorldRank, request: Request, note: Vec<u8>) {
        let envelope = request.envelope;
        match short_length(&note) {
            Ok(len) => self.park(to, request, note, |id| Frame::Transfer(id, envelope, len)),
            Err(error) => self.fail(request, error),
        }
    }

    pub fn flush(&mut self, to: WorldRank, request: Request) {
        self.park(to, request, Vec::new(), Frame::Flush);
    }

    pub fn receive(&mut self, request: Request) {
        let first =
            self.unclaimed.iter().position(|message| request.matches(message.from, &message.envelope));
        match first.and_then(|index| self.unclaimed.remove(index)) {
            Some(message) => self.settle(message, Some(request)),
            None => self.posted.push_back(request),
        }
        self.pull_held();
    }

    /// Gives a message to its receive, or with none drops it. Data is written only if the envelopes are equal.
    fn settle(&mut self, Unclaimed { from, envelope, data }: Unclaimed, request: Option<Request>) {
        let bytes = match data {
            Data::Eager(bytes) => {
                self.refund(from, &envelope);
                Contents::Bytes(bytes)
            }
            Data::Announced(id) => {
                let body = self.bodies.remove(&(from, id));
                let wanted = request.as_ref().is_some_and(|request| request.envelope == envelope);
                match body {
                    Some(Body::WithSender) if wanted => self.ask_for(from, id),
                    Some(Body::WithSender) => {
                        self.transfers.remove(&(from, id));
                        self.write(from, Frame::Done(id));
                    }
                    Some(Body::Pulled) => {
                        self.peer(from).pulled -= 1;
                        self.backlog -= cost(&envelope);
                    }
                    _ => self.backlog -= cost(&envelope),
                }
                match body {
                    Some(Body::Arrived(bytes)) => bytes,
                    _ if wanted => {
                        return request.into_iter().for_each(|request| self.await_body(from, id, request));
                    }
                    _ => Contents::NONE,
                }
            }
        };
        self.actions.extend(request.map(|request| Action::Finish(request, Ok((from, envelope)), bytes)));
    }

    /// Sets the data of an announced message on its way.
    fn ask_for(&mut self, from: WorldRank, id: u64) {
        match self.transfers.remove(&(from, id)) {
            Some(Transfer::Announced(envelope, note)) => {
                self.actions.push(Action::Admit(from, id, envelope, note))
            }
            _ => self.write(from, Frame::Pull(id)),
        }
    }

    fn is_fetched(&self, from: WorldRank, id: u64) -> bool {
        matches!(self.transfers.get(&(from, id)), Some(Transfer::Fetched))
    }

    fn await_body(&mut self, from: WorldRank, id: u64, request: Request) {
        match self.peer(from).ended.clone() {
            Some(error) if !self.is_fetched(from, id) => self.fail(request, error),
            _ => _ = self.bodies.insert((from, id), Body::Claimed(request)),
        }
    }

    fn refund(&mut self, from: WorldRank, envelope: &Envelope) {
        let peer = self.peer(from);
        peer.owed += cost(envelope);
        if peer.owed >= WINDOW_BYTES / 4 {
            let owed = std::mem::take(&mut peer.owed);
            self.write(from, Frame::Credit(owed));
        }
    }

    fn take_posted(&mut self, from: WorldRank, envelope: &Envelope) -> Option<Request> {
        self.posted.remove(self.posted.iter().position(|request| request.matches(from, envelope))?)
    }

    fn arrive(&mut self, message: Unclaimed) {
        match self.take_posted(message.from, &message.envelope) {
            None if !self.discarded.contains(&message.envelope.group) => self.unclaimed.push_back(message),
            request => self.settle(message, request),
        }
    }

    /// The receive that the data behind `frame` can be read straight into, if there is one.
    pub fn claim(&mut self, from: WorldRank, frame: Frame) -> Option<Request> {
        match frame {
            Frame::Eager(envelope) => {
                let index = self.posted.iter().position(|request| request.matches(from, &envelope));
                let index = index.filter(|&index| self.posted[index].envelope == envelope)?;
                self.refund(from, &envelope);
                self.posted.remove(index)
            }
            Frame::Body(id, envelope) => match self.bodies.remove(&(from, id))? {
                Body::Claimed(request) if request.envelope == envelope => Some(request),
                other => {
                    self.bodies.insert((from, id), other);
                    None
                }
            },
            _ => None,
        }
    }

    /// A frame that [`Self::claim`] had no receive for, with its data.
    pub fn handle_frame(&mut self, from: WorldRank, frame: Frame, bytes: Vec<u8>) {
        match frame {
            Frame::Eager(envelope) => self.arrive(Unclaimed { from, envelope, data: Data::Eager(bytes) }),
            Frame::Announce(id, envelope) | Frame::Transfer(id, envelope, _) => {
                if let Frame::Transfer(..) = frame {
                    self.transfers.insert((from, id), Transfer::Announced(envelope, bytes));
                }
                self.bodies.insert((from, id), Body::WithSender);
                self.held.entry(from).or_default().push_back((id, cost(&envelope)));
                self.arrive(Unclaimed { from, envelope, data: Data::Announced(id) });
            }
            Frame::Body(id, envelope) => self.handle_body(from, id, envelope, Contents::Bytes(bytes)),
            Frame::Flush(id) => self.write(from, Frame::Done(id)),
            Frame::Blocked(chain) => {
                self.peer(from).chain = chain;
                let awaited =
                    self.peers.iter().filter(|(_, peer)| peer.send_waits > 0).map(|(&rank, _)| rank);
                awaited.collect::<Vec<_>>().into_iter().for_each(|to| self.tell_blocked(to));
            }
            Frame::Pull(id) | Frame::Fetch(id, _) | Frame::Done(id) => {
                if let Some(request) = self.peer(from).parked.remove(&id) {
                    let envelope = request.envelope;
                    self.actions.push(match frame {
                        Frame::Pull(_) => {
                            Action::Write(from, Frame::Body(id, envelope), Payload::Of(request))
                        }
                        Frame::Fetch(..) => Action::Ship(request, bytes),
                        _ => Action::Finish(request, Ok((from, envelope)), Contents::NONE),
                    });
                }
                self.tell_blocked(from);
            }
            Frame::Credit(bytes) => self.peer(from).spent = self.peer(from).spent.saturating_sub(bytes),
        }
        self.pull_held();
    }

    /// Fails if a transfer that was admitted has been dropped since, or its sender can no longer be asked for it.
    pub fn begin_transfer(&mut self, from: WorldRank, id: u64) -> Result<(), Error> {
        if let Some(error) = &self.peer(from).ended {
            return Err(error.clone());
        }
        if !self.bodies.contains_key(&(from, id)) {
            return Err(Error::Stopped);
        }
        self.transfers.insert((from, id), Transfer::Begun);
        Ok(())
    }

    pub fn fetch_transfer(&mut self, from: WorldRank, id: u64, address: Vec<u8>) -> Result<(), Error> {
        let frame = Frame::Fetch(id, short_length(&address)?);
        self.transfers.insert((from, id), Transfer::Fetched);
        self.actions.push(Action::Write(from, frame, Payload::Bytes(address)));
        Ok(())
    }

    pub fn finish_transfer(
        &mut self,
        from: WorldRank,
        id: u64,
        envelope: Envelope,
        buffer: Result<Parcel, Error>,
    ) {
        if !matches!(self.transfers.remove(&(from, id)), Some(Transfer::Fetched)) {
            self.write(from, Frame::Done(id));
        }
        self.handle_body(from, id, envelope, Contents::Transferred(buffer));
    }

    /// The senders of the transfers that have begun, and have yet to end.
    pub fn transfer_senders(&self) -> Vec<WorldRank> {
        let begun =
            self.transfers.iter().filter(|(_, transfer)| !matches!(transfer, Transfer::Announced(..)));
        begun.map(|(&(from, _), _)| from).collect()
    }

    /// The data of a message that was pulled.
    fn handle_body(&mut self, from: WorldRank, id: u64, envelope: Envelope, contents: Contents) {
        match self.bodies.remove(&(from, id)) {
            Some(Body::Claimed(request)) => {
                self.actions.push(Action::Finish(request, Ok((from, envelope)), contents))
            }
            Some(_) => {
                self.peer(from).pulled -= 1;
                self.bodies.insert((from, id), Body::Arrived(contents));
            }
            None => {}
        }
        self.pull_held();
    }

    /// Pulls the messages that there is room for. One more is pulled from a blocked sender if neither rank could
    /// go on otherwise: this one waits for a later message of it, or they are in a cycle of ranks that send first.
    fn pull_held(&mut self) {
        let mut held = std::mem::take(&mut self.held);
        held.retain(|&from, messages| {
            while messages.front().is_some_and(|&(id, cost)| self.pull(from, id, cost)) {
                messages.pop_front();
            }
            !messages.is_empty()
        });
        self.held = held;
    }

    /// Says whether the message is no longer held.
    fn pull(&mut self, from: WorldRank, id: u64, cost: usize) -> bool {
        if !matches!(self.bodies.get(&(from, id)), Some(Body::WithSender)) {
            return true;
        }
        let awaits_it = [None, Some(from)].iter().any(|peer| self.receive_waits.contains_key(peer));
        let peer = self.peers.entry(from).or_default();
        let in_cycle = self.send_waits > 0 && peer.chain >= self.world_size;
        let is_deadlock = peer.pulled == 0 && (in_cycle || awaits_it && peer.chain > 0);
        if !is_deadlock && self.backlog.saturating_add(cost) > BACKLOG_BYTES {
            return false;
        }
        peer.pulled += 1;
        self.backlog += cost;
        self.bodies.insert((from, id), Body::Pulled);
        self.ask_for(from, id);
        true
    }

    fn tell_blocked(&mut self, to: WorldRank) {
        let peer = self.peer(to);
        let chain = if peer.send_waits > 0 && !peer.parked.is_empty() {
            let behind = self.held.keys().filter_map(|from| Some(self.peers.get(from)?.chain)).max();
            behind.unwrap_or(0).saturating_add(1).min(self.world_size)
        } else {
            0
        };
        if std::mem::replace(&mut self.peer(to).told_chain, chain) != chain {
            self.write(to, Frame::Blocked(chain));
        }
    }

    /// Counts a wait as begun, or as ended.
    pub fn count_wait(&mut self, wait: Wait, begins: bool) {
        let step = |count: &mut usize| *count = if begins { *count + 1 } else { *count - 1 };
        match wait {
            Wait::Send(to) => {
                step(&mut self.send_waits);
                step(&mut self.peer(to).send_waits);
                self.tell_blocked(to);
            }
            Wait::Receive(from) => {
                step(self.receive_waits.entry(from).or_default());
                self.receive_waits.retain(|_, count| *count > 0);
            }
        }
        self.pull_held();
    }

    /// Whether the receive into `data` has yet to be matched.
    pub fn is_posted(&self, data: Region) -> bool {
        self.posted.iter().any(|request| request.data.is(data))
    }

    /// Whether a message of `group` has matched a receive, and its data has yet to come.
    pub fn is_pulling(&self, group: u128) -> bool {
        self.bodies
            .values()
            .any(|body| matches!(body, Body::Claimed(request) if request.envelope.group == group))
    }

    fn fail_claimed(&mut self, error: &Error, test: impl Fn(&Self, (WorldRank, u64), &Request) -> bool) {
        let ended = self
            .bodies
            .iter()
            .filter(|&(&key, body)| matches!(body, Body::Claimed(request) if test(self, key, request)));
        for key in ended.map(|(&key, _)| key).collect::<Vec<_>>() {
            if let Some(Body::Claimed(request)) = self.bodies.remove(&key) {
                self.fail(request, error.clone());
            }
        }
    }

    fn fail_receives(&mut self, test: impl Fn(&Request) -> bool) {
        let (ended, kept): (VecDeque<_>, _) = std::mem::take(&mut self.posted).into_iter().partition(&test);
        self.posted = kept;
        ended.into_iter().for_each(|request| self.fail(request, Error::Stopped));
        self.fail_claimed(&Error::Stopped, |_, _, request| test(request));
    }

    /// Ends a group's receives, and drops its messages, now and later.
    pub fn discard(&mut self, group: u128) {
        self.discarded.truncate(MAX_DISCARDED - 1);
        self.discarded.push_front(group);
        self.fail_receives(|request| request.envelope.group == group);
        let (dropped, kept): (VecDeque<_>, _) = std::mem::take(&mut self.unclaimed)
            .into_iter()
            .partition(|message| message.envelope.group == group);
        self.unclaimed = kept;
        dropped.into_iter().for_each(|message| self.settle(message, None));
        self.pull_held();
    }

    /// A connection with `rank` has ended, so it cannot pull what is parked for it.
    pub fn handle_hangup(&mut self, rank: WorldRank, error: &Error) {
        for (_, request) in std::mem::take(&mut self.peer(rank).parked) {
            self.fail(request, error.clone());
        }
    }

    /// The connection from `rank` has ended.
    pub fn handle_end_of_mail(&mut self, rank: WorldRank, error: &Error) {
        self.handle_hangup(rank, error);
        self.peer(rank).ended = Some(error.clone());
        self.fail_claimed(error, |own, (from, id), _| from == rank && !own.is_fetched(from, id));
    }

    pub fn close(&mut self) {
        self.fail_receives(|_| true);
        for rank in self.peers.keys().copied().collect::<Vec<_>>() {
            self.handle_hangup(rank, &Error::Stopped);
        }
        self.unclaimed.clear();
        self.bodies.clear();
        self.transfers.clear();
    }
}

impl Request {
    fn matches(&self, from: WorldRank, sent: &Envelope) -> bool {
        self.peer.is_none_or(|peer| peer == from)
            && (self.envelope.group, self.envelope.tag) == (sent.group, sent.tag)
    }

    pub(super) fn finish(self, receipt: Receipt, contents: Contents) {
        match contents {
            Contents::Bytes(mut bytes) => {
                if matches!(&receipt, Ok((_, sent)) if *sent == self.envelope && !bytes.is_empty()) {
                    self.data.copy_from(Region::from(&mut bytes[..]));
                }
                self.end(receipt);
            }
            Contents::Transferred(buffer) => self.end_with(receipt, buffer),
        }
    }
}
