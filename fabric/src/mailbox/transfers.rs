//! A *parcel* is a message whose data travels by other means, as from one device to another.
//!
//! It is matched, ordered and counted against the receiver's room like any message. Where the receiver would pull the
//! data, its [`Carrier`] makes room and gives an address, and the sender ships the parcel there.

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tpu_dist_collectives::WorldRank;

use super::matching::{Action, Frame};
use super::{Contents, Done, Envelope, Receipt, Request, State};
use crate::endpoint::Shared;
use crate::{Endpoint, Error, Region};

/// Whatever a [`Carrier`] has made of a parcel's data.
pub type Parcel = Box<dyn Any + Send>;
/// Takes in the parcels that are sent to this rank. It must not block.
pub type Carrier = Arc<dyn Fn(Arrival) + Send + Sync>;

type Move = Box<dyn FnOnce()>;

/// What a request does with a parcel.
pub(super) enum Handler {
    None,
    Ship(Box<dyn FnOnce(Shipment) + Send>),
    Take(Box<dyn FnOnce(Parcel) -> Result<(), Error> + Send>),
}

#[derive(Default)]
pub(super) struct Parcels {
    carrier: Option<Carrier>,
    /// The parcels that are with their senders, each with its note.
    pub announced: HashMap<(WorldRank, u64), (Envelope, Vec<u8>)>,
    /// Those that the carrier has begun to make room for, and that have yet to come.
    begun: HashSet<(WorldRank, u64)>,
    /// The note or address for the frame that is being queued.
    extra: Vec<u8>,
}

impl Parcels {
    pub fn take_extra(&mut self, frame: Frame) -> Vec<u8> {
        if matches!(frame, Frame::Parcel(..) | Frame::Fetch(..)) {
            std::mem::take(&mut self.extra)
        } else {
            Vec::new()
        }
    }

    /// Keeps `bytes` for the next frame, and gives their length.
    fn attach(&mut self, bytes: Vec<u8>) -> Result<u16, Error> {
        let len =
            bytes.len().try_into().map_err(Error::system("a parcel's note or address exceeds 64 KiB"))?;
        self.extra = bytes;
        Ok(len)
    }
}

/// A parcel that this rank has room for.
pub struct Arrival {
    /// Its sender.
    pub from: WorldRank,
    /// What that has said of it.
    pub note: Vec<u8>,
    id: u64,
    envelope: Envelope,
    shared: Arc<Shared>,
}

impl Arrival {
    /// Comes before the carrier makes room, which it may be unable to take back. It fails if nothing would fill that.
    pub fn begin(&self) -> Result<(), Error> {
        self.shared.check_open().and_then(|()| self.shared.check_alive(&[self.from]))?;
        self.shared.update(|state| {
            state.matching.check_wanted(self.from, self.id)?;
            state.parcels.begun.insert((self.from, self.id));
            Ok(())
        })
    }

    /// Has the sender ship it to `address`.
    pub fn fetch(&self, address: Vec<u8>) -> Result<(), Error> {
        self.shared.update(|state| {
            let frame = Frame::Fetch(self.id, state.parcels.attach(address)?);
            state.matching.fetched.insert((self.from, self.id));
            state.matching.actions.push(Action::Write(self.from, frame, None));
            Ok(())
        })
    }

    /// Hands it to its receive, now or once there is one.
    pub fn finish(self, parcel: Result<Parcel, Error>) {
        self.shared.mailbox.progress.fetch_add(1, Ordering::Relaxed);
        self.shared.update(|state| {
            state.parcels.begun.remove(&(self.from, self.id));
            if !state.matching.fetched.contains(&(self.from, self.id)) {
                state.matching.actions.push(Action::Write(self.from, Frame::Done(self.id), None));
            }
            state.matching.handle_body(self.from, self.id, self.envelope, Contents::Parcel(parcel));
        });
    }
}

/// A parcel whose receiver has room for it.
pub struct Shipment {
    /// What the receiver's carrier gave.
    pub address: Vec<u8>,
    request: Request,
}

impl Shipment {
    /// Ends the send.
    pub fn finish(self, outcome: Result<(), Error>) {
        let (to, envelope) = (self.request.peer.expect("a send has a peer"), self.request.envelope);
        self.request.end(outcome.map(|()| (to, envelope)));
    }
}

impl Request {
    pub(super) fn end_with(mut self, receipt: Receipt, parcel: Result<Parcel, Error>) {
        let taken = match std::mem::replace(&mut self.parcel, Handler::None) {
            _ if !matches!(&receipt, Ok((_, sent)) if *sent == self.envelope) => Ok(()),
            Handler::Take(take) => parcel.and_then(take),
            _ => Err(Error::Usage(
                "the message is on a device, and this receive takes only host memory".into(),
            )),
        };
        self.end(taken.and(receipt));
    }
}

impl Shared {
    /// Takes over the actions that move a parcel, which start once the state is free. It gives any other back.
    pub(super) fn divert(
        self: &Arc<Self>,
        state: &mut State,
        action: Action,
        moves: &mut Vec<Move>,
    ) -> Option<Action> {
        match action {
            Action::Write(from, Frame::Pull(id), _) if state.parcels.announced.contains_key(&(from, id)) => {
                let (envelope, note) = state.parcels.announced.remove(&(from, id))?;
                let (arrival, carrier) = (
                    Arrival { from, note, id, envelope, shared: self.clone() },
                    state.parcels.carrier.clone(),
                );
                moves.push(Box::new(move || match carrier {
                    Some(carrier) => carrier(arrival),
                    None => arrival.finish(Err(Error::Usage(
                        "the message is on a device, and this rank has none".into(),
                    ))),
                }));
                None
            }
            Action::Write(from, Frame::Done(id), _) => {
                state.parcels.announced.remove(&(from, id));
                Some(action)
            }
            Action::Ship(mut request, address) => match std::mem::replace(&mut request.parcel, Handler::None)
            {
                Handler::Ship(ship) => {
                    moves.push(Box::new(move || ship(Shipment { address, request })));
                    None
                }
                _ => Some(Action::Finish(
                    request,
                    Err(Error::System("a message was fetched like a parcel".into())),
                    Contents::NONE,
                )),
            },
            other => Some(other),
        }
    }
}

#[doc(hidden)]
impl Endpoint {
    /// Lets this rank take in parcels.
    pub fn set_carrier(&self, carrier: Carrier) {
        self.shared().update(|state| state.parcels.carrier = Some(carrier));
    }

    /// The ranks whose parcels are on their way here.
    pub fn parcel_senders(&self) -> Vec<WorldRank> {
        self.shared().mailbox.state.lock().parcels.begun.iter().map(|&(from, _)| from).collect()
    }

    /// Starts sending a parcel of `envelope.len` bytes. `ship` runs once the receiver has room, and must not block.
    pub fn start_parcel(
        &self,
        to: WorldRank,
        envelope: Envelope,
        note: Vec<u8>,
        ship: Box<dyn FnOnce(Shipment) + Send>,
        done: Done,
    ) {
        let request =
            Request { parcel: Handler::Ship(ship), ..Request::new(Some(to), envelope, Region::EMPTY, done) };
        self.shared().update(|state| match state.parcels.attach(note) {
            Ok(len) => state.matching.park(to, request, |id| Frame::Parcel(id, envelope, len)),
            Err(error) => state.matching.actions.push(Action::Finish(request, Err(error), Contents::NONE)),
        });
    }

    /// [`Self::start_receive`] of a message that may be a parcel. `take` then gets that, and `data` is left alone.
    ///
    /// # Safety
    /// As for [`Self::receive`]. If every sender is known to send a parcel, `data` may be `None`.
    pub unsafe fn start_receive_or_parcel(
        &self,
        from: Option<WorldRank>,
        envelope: Envelope,
        data: Option<*mut u8>,
        take: Box<dyn FnOnce(Parcel) -> Result<(), Error> + Send>,
        done: Done,
    ) {
        // SAFETY: the caller's promise.
        let data = data.map_or(Region::EMPTY, |data| unsafe { Region::from_raw(data, envelope.len) });
        let request = Request { parcel: Handler::Take(take), ..Request::new(from, envelope, data, done) };
        self.shared().update(|state| state.matching.receive(request));
    }
}
