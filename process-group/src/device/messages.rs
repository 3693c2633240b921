//! Sends and receives of device buffers.

use std::sync::Arc;

use tpu_dist_collectives::{GroupRank, TensorType};

use crate::device::executor::Executor;
use crate::device::route::DeviceRoute;
use crate::device::transfers::unwrap;
use crate::error::Result;
use crate::runtime::group::Group;
use crate::runtime::messages::{Message, Posting};
use crate::runtime::work::Work;
use crate::state::recorder::Route;

impl<E: Executor> DeviceRoute<E> {
    /// Whether a tensor for member `to` is best given to [`Self::send`]. If not, it goes through host memory.
    pub fn sends_on_device(&self, group: &Group, to: GroupRank, ty: &TensorType) -> bool {
        let world = &self.world;
        to != group.rank()
            && world.settings.transfers.are_for(ty.count() * ty.dtype.size())
            && group.members().get(to.index()).is_some_and(|&to| world.lack_of_transfers(&[to]).is_none())
            && world.check_device().is_ok()
            && !group.device.is_shrunk()
    }

    /// [`Group::send`] from device to device. `buffer` is of type `ty`, in the default layout, and never changes.
    pub fn send(
        &self,
        group: &Group,
        to: GroupRank,
        (ty, buffer): (TensorType, E::Buffer),
        tag: i64,
        site: Arc<str>,
    ) -> Result<Work> {
        self.courier.core()?;
        let posting = Posting { sending: true, peer: Some(to), ty: &ty, tag, site, route: Route::Device };
        group.post(posting, |peer, envelope, done| {
            let to = peer.expect("a send has a peer");
            self.courier.send(&self.world, (to, envelope), (&ty, Arc::new(buffer)), done);
        })
    }

    /// [`Group::receive`] of a message that may come from a device. Its buffer, which has the sender's shape, then goes
    /// to `deliver` before the receive ends, and the memory is left alone.
    pub fn receive(
        &self,
        group: &Group,
        from: Option<GroupRank>,
        message: Message,
        deliver: impl FnOnce(E::Buffer) + Send + 'static,
    ) -> Result<Work> {
        let is_large = self.world.settings.transfers.are_for(message.ty.count() * message.ty.dtype.size());
        let route =
            if is_large && self.world.lack_of_transfers(&[]).is_none() { Route::Device } else { Route::Host };
        let (courier, ty, memory) = (self.courier.clone(), message.ty.clone(), message.memory.first());
        let work = group.receive_with(from, message, route, Some(Box::new(|parcel| unwrap(parcel).map(deliver))))?;
        let may_be_early = route == Route::Device && !group.device.is_shrunk();
        // A receive that nobody waits for may never be matched, in a program that is right.
        Ok(match memory.filter(|_| may_be_early).map(<*mut u8>::addr) {
            Some(address) => work.on_wait(Box::new(move |receive| courier.expect(receive, &ty, address))),
            None => work,
        })
    }
}
