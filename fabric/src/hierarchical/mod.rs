//! Collectives among members on several hosts. Each has stages inside a host and stages between hosts.
//!
//! The schedules are written against [`Network`], and are `async` only so that one thread can run thousands of
//! ranks on a simulated one. The real network blocks, so a real call never suspends.
//!
//! The order in which values are combined depends only on the group and the sizes, and each element is either
//! reduced in one place or reduced alike everywhere. So every member gets the same bits, run after run.

mod all_to_all;
mod cube;
mod layout;
mod packed;
mod real;
mod ring;
#[cfg(test)]
mod simulation;

use layout::Layout;
pub(crate) use real::Hierarchy;

use crate::local::{offsets, share};
use crate::reduce::{Carried, Stage, Term};
use crate::{Error, Reduction, Region};

/// The memory that a channel packs pieces or holds partial results in.
const SCRATCH_BYTES: usize = 2 << 20;
/// Up to this size, an all-reduce sends whole tensors, which takes half the rounds of sending shares.
const WHOLE_BYTES: usize = 32 << 10;
/// A large all-reduce takes this much for each member at a time. It is then still in a cache when its sum comes.
const SHARE_BYTES: usize = 256 << 10;
/// From this size of a ring's messages, the time of its many rounds matters less than that it packs nothing.
const RING_BYTES: usize = 64 << 10;

/// A member of the group, and bytes for it or from it.
type Parcel<'a> = (usize, Region<'a>);

fn total(blocks: &[Region]) -> usize {
    blocks.iter().map(|block| block.len()).sum()
}

/// Cuts an all-reduce's tensors into even steps, each with `count` blocks of about [`SHARE_BYTES`] at most.
fn steps<'r>(tensors: [Region<'r>; 2], count: usize) -> impl Iterator<Item = [Vec<Region<'r>>; 2]> {
    let len = tensors[0].len();
    let each = share(len, count * len.div_ceil(count * SHARE_BYTES));
    offsets(len, each * count)
        .map(move |at| tensors.map(|all| all.part(at, each * count).split(vec![each; count]).collect()))
}

/// What one member can do. The collectives are among the members of its host, and are those of `Local`.
pub(crate) trait Network {
    /// Completes transfers with members on other hosts. Each is at most once in a list, and no parcel is empty.
    /// A send may have to wait for its receive.
    async fn exchange(&mut self, sends: &[Parcel<'_>], receives: &[Parcel<'_>]) -> Result<(), Error>;
    async fn all_gather(&mut self, input: Region<'_>, outputs: &[Region<'_>]) -> Result<(), Error>;
    async fn all_to_all(
        &mut self,
        inputs: &[Region<'_>],
        outputs: &[Region<'_>],
        longest: usize,
    ) -> Result<(), Error>;
    async fn reduce_scatter(
        &mut self,
        inputs: &[Region<'_>],
        output: Region<'_>,
        reduction: Reduction,
        stage: Stage,
    ) -> Result<(), Error>;
}

/// One member's side of the collectives, whose arguments are those of `Session`.
pub(crate) struct Member<'a, N> {
    layout: &'a Layout,
    network: N,
    scratch: &'a mut Vec<u8>,
    me: usize,
    host: usize,
    local_rank: usize,
}

impl<'a, N: Network> Member<'a, N> {
    fn new(layout: &'a Layout, me: usize, network: N, scratch: &'a mut Vec<u8>) -> Self {
        Self { layout, network, scratch, me, host: layout.host_of(me), local_rank: layout.local_rank_of(me) }
    }

    /// The members of this host.
    fn neighbours(&self) -> &'a [usize] {
        &self.layout.hosts[self.host]
    }

    /// At least `len` bytes, to be put back after use. New memory for each call would cost more than the copies.
    fn take_scratch(&mut self, len: usize) -> Vec<u8> {
        let scratch = std::mem::take(self.scratch);
        if scratch.len() < len { vec![0; len] } else { scratch }
    }

    fn is_relay(&self) -> bool {
        self.local_rank < self.layout.rails.len()
    }

    /// Sends to this relay's counterpart on one host, and receives from that on another.
    async fn swap(
        &mut self,
        to: usize,
        sent: Region<'_>,
        from: usize,
        received: Region<'_>,
    ) -> Result<(), Error> {
        let [send, receive] = [(to, sent), (from, received)]
            .map(|(host, data)| (!data.is_empty()).then(|| (self.layout.hosts[host][self.local_rank], data)));
        if send.is_none() && receive.is_none() {
            return Ok(());
        }
        self.network.exchange(send.as_slice(), receive.as_slice()).await
    }

    /// Gives every member of this host each one's block. `blocks` may leave out the last members.
    async fn share_on_host(&mut self, blocks: &[Region<'_>]) -> Result<(), Error> {
        if self.neighbours().len() == 1 || blocks.iter().all(|block| block.is_empty()) {
            return Ok(());
        }
        let blocks = self.for_each_neighbour(blocks);
        self.network.all_gather(blocks[self.local_rank], &blocks).await
    }

    /// Gives each member of this host the reduction of everyone's block for it: in `room`, or where it already is.
    /// `blocks` may leave out the last members.
    async fn reduce_on_host<'r>(
        &mut self,
        blocks: &[Region<'r>],
        room: Region<'r>,
        reduction: Reduction,
    ) -> Result<Region<'r>, Error> {
        let (blocks, stage) = (self.for_each_neighbour(blocks), self.stage(true, false));
        let own = blocks[self.local_rank];
        let room = room.part(0, own.len());
        match blocks.len() {
            1 if !reduction.scales() => return Ok(own),
            1 => reduction.fold(stage, &[Term { data: own, factor: reduction.factor }], room),
            _ if blocks.iter().all(|block| block.is_empty()) => {}
            _ => self.network.reduce_scatter(&blocks, room, reduction, stage).await?,
        }
        Ok(room)
    }

    /// Passes results from the relays to the members of this host that they serve, themselves included.
    /// `result` gives a relay's result for a member, and none is longer than `longest`.
    async fn hand_out<'r>(
        &mut self,
        result: impl Fn(usize) -> Region<'r>,
        output: Region<'_>,
        longest: usize,
    ) -> Result<(), Error> {
        let (neighbours, rails) = (self.neighbours(), self.layout.rails.len());
        if neighbours.len() == rails {
            output.copy_from(result(self.me));
            return Ok(());
        }
        let served = |(local_rank, &member)| {
            if local_rank % rails == self.local_rank { result(member) } else { Region::EMPTY }
        };
        let inputs: Vec<Region> = neighbours.iter().enumerate().map(served).collect();
        let mut outputs = vec![Region::EMPTY; neighbours.len()];
        outputs[self.local_rank % rails] = output;
        self.network.all_to_all(&inputs, &outputs, longest).await
    }

    fn for_each_neighbour<'r>(&self, blocks: &[Region<'r>]) -> Vec<Region<'r>> {
        (0..self.neighbours().len())
            .map(|local_rank| blocks.get(local_rank).copied().unwrap_or(Region::EMPTY))
            .collect()
    }

    fn stage(&self, first: bool, last: bool) -> Stage {
        Stage { ranks: self.layout.size(), first, last }
    }

    /// Combines partial results into `out`, which may be one of them.
    fn fold<const COUNT: usize>(
        &self,
        carrier: Reduction,
        partials: [Region; COUNT],
        out: Region,
        last: bool,
    ) {
        carrier.combine(self.stage(false, last), partials, out);
    }

    /// The size of the messages that would take `blocks` round the rings, if it is worth their rounds.
    fn ring_piece(&self, blocks: &[Region]) -> Option<usize> {
        let piece = share(total(blocks), self.layout.hosts.len() * self.layout.rails.len());
        (piece >= RING_BYTES).then_some(piece)
    }

    /// Fails on every member unless all give the same `digest`. None returns before all have called.
    pub async fn agree(&mut self, digest: u128) -> Result<(), Error> {
        let own = [digest as u64, (digest >> 64) as u64];
        // No call has a digest of zero, so that stands for a difference.
        let common = self.merge(own, |first, second| if first == second { first } else { [0; 2] }).await?;
        if common == own { Ok(()) } else { Err(Error::Mismatch(Vec::new())) }
    }

    pub async fn all_gather(&mut self, input: Region<'_>, outputs: &[Region<'_>]) -> Result<(), Error> {
        outputs[self.me].copy_from(input);
        let on_host: Vec<Region> = self.neighbours().iter().map(|&member| outputs[member]).collect();
        self.share_on_host(&on_host).await?;
        match self.ring_piece(outputs) {
            Some(piece) => self.ring_all_gather(outputs, piece).await,
            None => self.packed_all_gather(outputs).await,
        }
    }

    pub async fn reduce_scatter(
        &mut self,
        inputs: &[Region<'_>],
        output: Region<'_>,
        reduction: Reduction,
    ) -> Result<(), Error> {
        let carried = reduction.carried();
        match self.ring_piece(inputs) {
            Some(piece) => self.ring_reduce_scatter(inputs, output, carried, piece).await,
            None => self.packed_reduce_scatter(inputs, output, carried).await,
        }
    }

    pub async fn all_reduce(
        &mut self,
        input: Region<'_>,
        output: Region<'_>,
        reduction: Reduction,
    ) -> Result<(), Error> {
        if reduction.carried().wide_len(input.len()) <= WHOLE_BYTES {
            return self.all_reduce_whole(input, output, reduction.carried()).await;
        }
        for [inputs, outputs] in steps([input, output], self.layout.size()) {
            self.reduce_scatter(&inputs, outputs[self.me], reduction).await?;
            self.all_gather(outputs[self.me], &outputs).await?;
        }
        Ok(())
    }

    async fn all_reduce_whole(
        &mut self,
        input: Region<'_>,
        output: Region<'_>,
        carried: Carried,
    ) -> Result<(), Error> {
        let mut scratch = vec![0; carried.wide_len(input.len())];
        let (sum, carrier, stage) =
            (Region::from(&mut scratch[..]), carried.carrier, self.stage(false, false));
        carried.widen(input, sum);
        self.reduce_on_host(&[sum], sum, carrier).await?;
        if self.local_rank == 0 {
            self.cube_all_reduce(sum, |partials, out| carrier.combine(stage, partials, out)).await?;
            self.fold(carrier, [sum], sum, true);
            carried.narrow(sum, output);
        }
        self.share_on_host(&[output]).await
    }

    /// The `combine` of every member's `record`.
    pub async fn merge<const WORDS: usize>(
        &mut self,
        record: [u64; WORDS],
        combine: impl Fn([u64; WORDS], [u64; WORDS]) -> [u64; WORDS],
    ) -> Result<[u64; WORDS], Error> {
        let mut scratch = vec![record.map(u64::to_le_bytes); self.neighbours().len()];
        let records: Vec<Region> = scratch.iter_mut().map(|words| words.as_flattened_mut().into()).collect();
        self.share_on_host(&records).await?;
        let merged = records[0];
        if self.local_rank == 0 {
            let fold = |[first, second]: [Region; 2], out: Region| {
                let mut words = combine(first.to_words(), second.to_words()).map(u64::to_le_bytes);
                out.copy_from(words.as_flattened_mut().into());
            };
            records[1..].iter().for_each(|&other| fold([merged, other], merged));
            self.cube_all_reduce(merged, fold).await?;
        }
        self.share_on_host(&[merged]).await?;
        Ok(merged.to_words())
    }
}
