//! A *transfer* is a message whose data travels by other means, as from one device to another.
//!
//! It is matched, ordered and counted against the receiver's room like any message. Where the receiver would pull the
//! data, its [`Carrier`] makes a buffer and gives its address, and the sender's device fills it.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tpu_dist_collectives::WorldRank;

use super::{Done, Envelope, Receipt, Request};
use crate::endpoint::Shared;
use crate::{Endpoint, Error, Region};

/// The buffer that a [`Carrier`] has received a transfer into.
pub type Parcel = Box<dyn Any + Send>;
/// Takes in the transfers to this rank. It must not block.
pub type Carrier = Arc<dyn Fn(Arrival) + Send + Sync>;

/// What a request does with a transfer.
pub(super) enum Handler {
    None,
    Ship(Box<dyn FnOnce(Shipment) + Send>),
    Take(Box<dyn FnOnce(Parcel) -> Result<(), Error> + Send>),
}

/// A transfer that this rank has room for.
pub struct Arrival {
    /// Its sender.
    pub from: WorldRank,
    /// What that has said of it.
    pub note: Vec<u8>,
    pub(super) id: u64,
    pub(super) envelope: Envelope,
    pub(super) shared: Arc<Shared>,
}

impl Arrival {
    /// Comes before the carrier makes a buffer, which it may be unable to take back. It fails if nothing would fill that.
    pub fn begin(&self) -> Result<(), Error> {
        self.shared.check_open().and_then(|()| self.shared.check_alive(&[self.from]))?;
        self.shared.update(|state| state.matching.begin_transfer(self.from, self.id))
    }

    /// Has the sender send it to `address`.
    pub fn fetch(&self, address: Vec<u8>) -> Result<(), Error> {
        self.shared.update(|state| state.matching.fetch_transfer(self.from, self.id, address))
    }

    /// Hands it to its receive, now or once there is one.
    pub fn finish(self, buffer: Result<Parcel, Error>) {
        self.shared.mailbox.progress.fetch_add(1, Ordering::Relaxed);
        self.shared.update(|state| state.matching.finish_transfer(self.from, self.id, self.envelope, buffer));
    }

    pub(super) fn hand_to(self, carrier: Option<&Carrier>) {
        match carrier {
            Some(carrier) => carrier(self),
            None => {
                self.finish(Err(Error::Usage("the message is on a device, and this rank has none".into())))
            }
        }
    }
}

/// A transfer whose receiver has room for it.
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
    pub(super) fn end_with(mut self, receipt: Receipt, buffer: Result<Parcel, Error>) {
        let taken = match std::mem::replace(&mut self.handler, Handler::None) {
            _ if !matches!(&receipt, Ok((_, sent)) if *sent == self.envelope) => Ok(()),
            Handler::Take(take) => buffer.and_then(take),
            _ => Err(Error::Usage(
                "the message is on a device, and this receive takes only host memory".into(),
            )),
        };
        self.end(taken.and(receipt));
    }

    pub(super) fn ship(mut self, address: Vec<u8>) {
        match std::mem::replace(&mut self.handler, Handler::None) {
            Handler::Ship(ship) => ship(Shipment { address, request: self }),
            _ => self.end(Err(Error::System("a message in host memory was fetched like a transfer".into()))),
        }
    }
}

impl Endpoint {
    /// Lets this rank take in transfers.
    pub fn set_carrier(&self, carrier: Carrier) {
        self.shared().update(|state| state.carrier = Some(carrier));
    }

    /// The ranks whose transfers are on their way here.
    pub fn parcel_senders(&self) -> Vec<WorldRank> {
        self.shared().mailbox.state.lock().matching.transfer_senders()
    }

    /// Whether no message has been announced yet for the receive of `len` bytes at this address.
    pub fn is_unmatched(&self, address: usize, len: usize) -> bool {
        // SAFETY: the region is only compared.
        let data = unsafe { Region::from_raw(std::ptr::without_provenance_mut(address), len) };
        self.shared().mailbox.state.lock().matching.is_posted(data)
    }

    /// Starts a transfer of `envelope.len` bytes. `ship` runs once the receiver has room, and must not block.
    pub fn start_parcel(
        &self,
        to: WorldRank,
        envelope: Envelope,
        note: Vec<u8>,
        ship: Box<dyn FnOnce(Shipment) + Send>,
        done: Done,
    ) {
        let request =
            Request { handler: Handler::Ship(ship), ..Request::new(Some(to), envelope, Region::EMPTY, done) };
        self.shared().update(|state| state.matching.send_transfer(to, request, note));
    }

    /// Starts receiving from `from`, or from any rank. A message in host memory is written to `data`, and a transfer's
    /// buffer goes to `take`. Then `done` runs. A rank that waits for that says so with [`Self::wait_to_receive`].
    ///
    /// # Safety
    /// `data` must be writable for `envelope.len` bytes, and left alone, until `done` runs or is dropped. It may be
    /// `None` if every sender is known to send a transfer.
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
        let request = Request { handler: Handler::Take(take), ..Request::new(from, envelope, data, done) };
        self.shared().update(|state| state.matching.receive(request));
    }
}
