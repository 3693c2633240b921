//! Collectives among the members of a group that share a host.
//!
//! Data moves a slot at a time, so a rank fills the next piece while the others still read the last.

use tpu_dist_collectives::WorldRank;

use crate::reduce::{Stage, Term};
use crate::segment::{Header, SLOT_BYTES, Segment};
use crate::{Call, Endpoint, Error, Reduction, Region, Stall};

/// Up to this many bytes read per rank, everyone reduces everything in one step. Above it, the halved
/// reading is worth a second step.
const ONE_STEP_BYTES: usize = 128 << 10;

pub(crate) struct Local {
    pub segment: Segment,
    pub endpoint: Endpoint,
    /// In group order.
    pub ranks: Vec<WorldRank>,
    pub me: usize,
    /// Until the kernel refuses it to any member.
    pub reads_peers: bool,
}

/// The offsets of the pieces of `len` bytes. There is always one, so that an empty call is still checked.
pub(crate) fn offsets(len: usize, piece: usize) -> impl Iterator<Item = usize> {
    (0..len.max(1)).step_by(piece)
}

/// The longest region's length.
pub(crate) fn longest(regions: &[Region]) -> usize {
    regions.iter().map(|region| region.len()).max().unwrap_or(0)
}

/// One of `parts` equal shares of `len` bytes, rounded up to whole cache lines and so to whole elements.
pub(crate) fn share(len: usize, parts: usize) -> usize {
    len.div_ceil(parts).next_multiple_of(64).max(64)
}

impl Local {
    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let (size, me) = (self.ranks.len(), self.me);
        (1..size).map(move |distance| (me + distance) % size)
    }

    /// The most that fits in a slot for each of `parts` ranks.
    fn room(parts: usize) -> usize {
        SLOT_BYTES / parts.max(1) / 64 * 64
    }

    /// Which of `sender`'s shares, one for each other rank, is meant for `receiver`.
    fn part_index(sender: usize, receiver: usize) -> usize {
        receiver - usize::from(receiver > sender)
    }

    pub fn step(&mut self, call: &mut Call, factor: f64) -> Result<(), Error> {
        let Self { segment, endpoint, ranks, .. } = self;
        segment.step(Header { digest: call.digest, factor }, |segment, waited| {
            endpoint.check_alive(ranks)?;
            let absent = || (0..ranks.len()).filter(|&rank| !segment.has_arrived(rank));
            let missing: Vec<WorldRank> = absent().map(|rank| ranks[rank]).collect();
            call.tick(&Stall { missing: &missing, waited })?;
            absent()
                .find(|&rank| segment.has_closed(rank))
                .map_or(Ok(()), |rank| Err(Error::Left(ranks[rank])))
        })?;
        // Every rank sees every header, so all of them stop here or none does.
        match self.peers().all(|peer| self.segment.header(peer).digest == call.digest) {
            true => Ok(()),
            false => Err(Error::Mismatch(Vec::new())),
        }
    }

    /// Folds this rank's `own` piece with the peers' pieces, which start at `offset(peer)` of their slots.
    fn fold(
        &self,
        reduction: Reduction,
        stage: Stage,
        own: Region,
        offset: impl Fn(usize) -> usize,
        out: Region,
    ) {
        let term = |rank| match rank == self.me {
            true => Term { data: own, factor: reduction.factor },
            false => Term {
                data: self.segment.inbox(rank).part(offset(rank), own.len()),
                factor: self.segment.header(rank).factor,
            },
        };
        reduction.fold(stage, &(0..self.ranks.len()).map(term).collect::<Vec<_>>(), out);
    }

    pub fn all_reduce(
        &mut self,
        call: &mut Call,
        input: Region,
        output: Region,
        reduction: Reduction,
    ) -> Result<(), Error> {
        let (size, me, len) = (self.ranks.len(), self.me, input.len());
        let stage = Stage::whole(size);
        // Two ranks read as much either way.
        if size <= 2 || len * size <= ONE_STEP_BYTES {
            for at in offsets(len, SLOT_BYTES) {
                let piece = input.part(at, SLOT_BYTES);
                self.segment.outbox().copy_from(piece);
                self.step(call, reduction.factor)?;
                self.fold(reduction, stage, piece, |_| 0, output.part(at, SLOT_BYTES));
            }
            return Ok(());
        }
        // Each rank reduces its own piece of a chunk, and passes the result on with the next chunk's inputs.
        let piece = share(len, size).min(Self::room(size));
        let chunk = piece * size;
        for at in offsets(len + chunk, chunk) {
            for peer in self.peers() {
                self.segment
                    .outbox()
                    .part(peer * piece, piece)
                    .copy_from(input.part(at + peer * piece, piece));
            }
            self.step(call, reduction.factor)?;
            for peer in self.peers().filter(|_| at > 0) {
                output
                    .part(at - chunk + peer * piece, piece)
                    .copy_from(self.segment.inbox(peer).part(peer * piece, piece));
            }
            let result = output.part(at + me * piece, piece);
            self.fold(reduction, stage, input.part(at + me * piece, piece), |_| me * piece, result);
            self.segment.outbox().part(me * piece, piece).copy_from(result);
        }
        Ok(())
    }

    /// Hands piece `at` of `inputs[peer]` to each peer.
    fn deal(
        &mut self,
        call: &mut Call,
        inputs: &[Region],
        at: usize,
        piece: usize,
        factor: f64,
    ) -> Result<(), Error> {
        for peer in self.peers() {
            self.segment
                .outbox()
                .part(Self::part_index(self.me, peer) * piece, piece)
                .copy_from(inputs[peer].part(at, piece));
        }
        self.step(call, factor)
    }

    pub fn reduce_scatter(
        &mut self,
        call: &mut Call,
        inputs: &[Region],
        output: Region,
        reduction: Reduction,
        stage: Stage,
    ) -> Result<(), Error> {
        let (me, len) = (self.me, longest(inputs));
        let piece = share(len, 1).min(Self::room(self.ranks.len() - 1));
        for at in offsets(len, piece) {
            self.deal(call, inputs, at, piece, reduction.factor)?;
            let offset = |peer| Self::part_index(peer, me) * piece;
            self.fold(reduction, stage, inputs[me].part(at, piece), offset, output.part(at, piece));
        }
        Ok(())
    }

    /// `len` is at least the longest part that any rank sends, and is the same on every rank.
    pub fn all_to_all(
        &mut self,
        call: &mut Call,
        inputs: &[Region],
        outputs: &[Region],
        len: usize,
    ) -> Result<(), Error> {
        if self.fetch(call, |peer| inputs[peer], outputs, len)? {
            return Ok(());
        }
        let me = self.me;
        let piece = share(len, 1).min(Self::room(self.ranks.len() - 1));
        for at in offsets(len, piece) {
            self.deal(call, inputs, at, piece, 1.0)?;
            for peer in self.peers() {
                outputs[peer]
                    .part(at, piece)
                    .copy_from(self.segment.inbox(peer).part(Self::part_index(peer, me) * piece, piece));
            }
            outputs[me].part(at, piece).copy_from(inputs[me].part(at, piece));
        }
        Ok(())
    }

    pub fn all_gather(&mut self, call: &mut Call, input: Region, outputs: &[Region]) -> Result<(), Error> {
        // In a broadcast the slots are faster, since the sender's core then does half of the work.
        let several = outputs.iter().filter(|output| !output.is_empty()).count() > 1;
        if several && self.fetch(call, |_| input, outputs, longest(outputs))? {
            return Ok(());
        }
        for at in offsets(longest(outputs), SLOT_BYTES) {
            let piece = input.part(at, SLOT_BYTES);
            self.segment.outbox().copy_from(piece);
            self.step(call, 1.0)?;
            outputs[self.me].part(at, SLOT_BYTES).copy_from(piece);
            for peer in self.peers() {
                outputs[peer].part(at, SLOT_BYTES).copy_from(self.segment.inbox(peer));
            }
        }
        Ok(())
    }
}
