//! Messages from device to device.
//!
//! Each is a parcel of the fabric's mailbox, which matches and orders it with the messages in host memory, and carries
//! its descriptor. A buffer reaches its receive only once it has arrived. So no launch ever waits for a transfer, and
//! one that never ends costs an error, not the device.

use std::sync::Arc;

use tpu_dist_collectives::{TensorType, WorldRank};
use tpu_dist_fabric::{Arrival, Envelope, Parcel, Receipt, Shipment};

use crate::device::cache::Cache;
use crate::device::executor::{Executor, Transfers};
use crate::device::peer_queues::PeerQueues;
use crate::error::{Error, Result};
use crate::runtime::messages::Arrived;
use crate::runtime::pending::Done;
use crate::state::stats::Counter;
use crate::state::world::WorldCore;

/// Sends and receives this rank's buffers.
pub(crate) struct Courier<E: Executor> {
    pub cache: Arc<Cache<E>>,
    incoming: PeerQueues,
    outgoing: PeerQueues,
}

fn for_fabric(error: Error) -> tpu_dist_fabric::Error {
    tpu_dist_fabric::Error::System(format!(
        "{error} (TPU_DIST_TRANSFERS=host avoids transfers between devices)"
    ))
}

/// The buffer in a parcel of this world's courier.
pub(crate) fn unwrap<B: 'static>(parcel: Parcel) -> std::result::Result<B, tpu_dist_fabric::Error> {
    let buffer = parcel.downcast::<Arrived>().ok().and_then(|arrived| arrived.buffer.downcast::<B>().ok());
    buffer
        .map(|buffer| *buffer)
        .ok_or_else(|| tpu_dist_fabric::Error::Usage("a world has one device route".into()))
}

impl<E: Executor> Courier<E> {
    pub fn new(cache: Arc<Cache<E>>) -> Self {
        Self { cache, incoming: PeerQueues::default(), outgoing: PeerQueues::default() }
    }

    pub fn core(&self) -> Result<&dyn Transfers<E::Buffer, E::Program>> {
        self.cache
            .executor
            .transfers()
            .ok_or_else(|| Error::Invalid("the tensor library has no transfers".into()))
    }

    /// From now on other ranks can send to this one's device.
    pub fn open(self: &Arc<Self>, world: &WorldCore) {
        let courier = self.clone();
        world.endpoint.set_carrier(Arc::new(move |arrival: Arrival| {
            let own = courier.clone();
            courier.incoming.run(
                arrival.from,
                Box::new(move |may_run| {
                    let begun = may_run.map_err(for_fabric).and_then(|()| arrival.begin());
                    let parcel = begun.and_then(|()| own.take_in(&arrival).map_err(for_fabric));
                    arrival.finish(parcel);
                }),
            );
        }));
    }

    fn take_in(self: &Arc<Self>, arrival: &Arrival) -> Result<Parcel> {
        let failed = |error: &dyn std::fmt::Display| Error::Backend(error.to_string());
        let ty: TensorType = postcard::from_bytes(&arrival.note).map_err(|error| failed(&error))?;
        let (buffer, descriptor) = self.core()?.receive(&ty)?;
        arrival.fetch(descriptor).map_err(|error| failed(&error))?;
        self.core()?.wait(&buffer)?;
        let courier = self.clone();
        let download = move |buffer: &dyn std::any::Any| {
            courier.download(buffer.downcast_ref().expect("it is the buffer beside it")).map_err(for_fabric)
        };
        Ok(Box::new(Arrived { buffer: Box::new(buffer), download: Box::new(download) }))
    }

    pub fn download(&self, buffer: &E::Buffer) -> Result<Vec<u8>> {
        self.core()?.download(buffer).inspect(|bytes| Counter::StagedBytes.add(bytes.len() as u64))
    }

    pub fn send(
        self: &Arc<Self>,
        world: &WorldCore,
        (to, envelope): (WorldRank, Envelope),
        (ty, buffer): (&TensorType, Arc<E::Buffer>),
        done: Done,
    ) {
        let courier = self.clone();
        let ship = move |shipment: Shipment| {
            let own = courier.clone();
            let send = move |may_run: Result<()>| {
                let sent = may_run.and_then(|()| {
                    // A device's sends leave in order, so one that waited there would hold up those to other ranks.
                    // If the buffer has failed, the send tells both ends.
                    let _ = own.core()?.wait(&buffer);
                    own.core()?.send(&buffer, &shipment.address)
                });
                drop(buffer);
                shipment.finish(sent.map_err(for_fabric));
            };
            courier.outgoing.run(to, Box::new(send));
        };
        let counted = move |receipt: Receipt| {
            Counter::TransferredBytes.add(if receipt.is_ok() { envelope.len as u64 } else { 0 });
            done(receipt);
        };
        let note = postcard::to_stdvec(ty).expect("a type is plain data");
        world.endpoint.start_parcel(to, envelope, note, Box::new(ship), Box::new(counted));
    }
}
