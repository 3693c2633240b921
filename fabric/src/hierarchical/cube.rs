//! Recursive doubling and halving among the relays of a rail, in a logarithmic number of rounds.

use std::ops::Range;

use super::{Member, Network};
use crate::{Error, Reduction, Region};

/// A block for each host, one after the other.
pub(super) struct Blocks<'a> {
    pub all: Region<'a>,
    /// Where each starts, and then where the last ends.
    pub bounds: Vec<usize>,
}

impl<'a> Blocks<'a> {
    pub fn of(&self, hosts: Range<usize>) -> Region<'a> {
        self.all.part(self.bounds[hosts.start], self.bounds[hosts.end] - self.bounds[hosts.start])
    }
}

impl<N: Network> Member<'_, N> {
    /// The first host at this one's corner, if this is the second.
    pub(super) fn proxy(&self) -> Option<usize> {
        self.layout.partner_of(self.host).filter(|&partner| partner < self.host)
    }

    pub(super) async fn send(&mut self, to: usize, data: Region<'_>) -> Result<(), Error> {
        self.swap(to, data, to, Region::EMPTY).await
    }

    pub(super) async fn receive(&mut self, from: usize, data: Region<'_>) -> Result<(), Error> {
        self.swap(from, Region::EMPTY, from, data).await
    }

    /// Replaces `data` with the `combine` of every host's.
    pub(super) async fn cube_all_reduce(
        &mut self,
        data: Region<'_>,
        combine: impl Fn([Region; 2], Region),
    ) -> Result<(), Error> {
        if let Some(proxy) = self.proxy() {
            self.send(proxy, data).await?;
            return self.receive(proxy, data).await;
        }
        let (layout, mut scratch) = (self.layout, vec![0; data.len()]);
        let (corner, second) = (layout.corner_of(self.host), layout.partner_of(self.host));
        let theirs = Region::from(&mut scratch[..]);
        if let Some(second) = second {
            self.receive(second, theirs).await?;
            combine([data, theirs], data);
        }
        for stride in layout.strides() {
            let peer = layout.first_at(corner ^ stride);
            self.swap(peer, data, peer, theirs).await?;
            // The order decides between two zeros or two NaNs, so both sides use the same.
            combine(if peer > self.host { [data, theirs] } else { [theirs, data] }, data);
        }
        match second {
            Some(second) => self.send(second, data).await,
            None => Ok(()),
        }
    }

    /// Fills in every other host's block.
    pub(super) async fn cube_all_gather(&mut self, blocks: &Blocks<'_>) -> Result<(), Error> {
        let (layout, host) = (self.layout, self.host);
        let (corner, second) = (layout.corner_of(host), layout.partner_of(host));
        if let Some(proxy) = self.proxy() {
            self.send(proxy, blocks.of(host..host + 1)).await?;
            return self.receive(proxy, blocks.all).await;
        }
        if let Some(second) = second {
            self.receive(second, blocks.of(second..second + 1)).await?;
        }
        for stride in layout.strides() {
            let peer = layout.first_at(corner ^ stride);
            let [ours, theirs] =
                [corner, corner ^ stride].map(|at| blocks.of(layout.hosts_around(at, stride)));
            self.swap(peer, ours, peer, theirs).await?;
        }
        match second {
            Some(second) => self.send(second, blocks.all).await,
            None => Ok(()),
        }
    }

    /// Replaces this host's block with the reduction of everyone's, which is still a partial result. The other
    /// blocks are spoilt, and so is `room`, which is as long as all of them.
    pub(super) async fn cube_reduce_scatter(
        &mut self,
        blocks: &Blocks<'_>,
        room: Region<'_>,
        carrier: Reduction,
    ) -> Result<(), Error> {
        let (layout, host) = (self.layout, self.host);
        let (corner, second) = (layout.corner_of(host), layout.partner_of(host));
        if let Some(proxy) = self.proxy() {
            self.send(proxy, blocks.all).await?;
            return self.receive(proxy, blocks.of(host..host + 1)).await;
        }
        if let Some(second) = second {
            self.receive(second, room).await?;
            self.fold(carrier, [blocks.all, room], blocks.all, false);
        }
        for stride in layout.strides().rev() {
            let peer = layout.first_at(corner ^ stride);
            let [ours, theirs] =
                [corner, corner ^ stride].map(|at| blocks.of(layout.hosts_around(at, stride)));
            self.swap(peer, theirs, peer, room.part(0, ours.len())).await?;
            self.fold(carrier, [ours, room], ours, false);
        }
        match second {
            Some(second) => self.send(second, blocks.of(second..second + 1)).await,
            None => Ok(()),
        }
    }
}
