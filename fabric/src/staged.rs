//! Collectives among members on several hosts, in stages: within a host, across, and within again.
//!
//! On every host one rank is the relay for each member of the group. What a member sends to a whole host goes
//! to its relay there, and what a host has for a member is reduced at that relay first. So a block crosses
//! between two hosts once, and all ranks of a host share the work.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};

use tpu_dist_collectives::WorldRank;

use crate::local::{Local, longest, offsets, share};
use crate::reduce::{Stage, Term};
use crate::socket::{self, Move};
use crate::{Call, Error, Reduction, Region};

/// The memory that a rank holds partial results in.
const SCRATCH_BYTES: usize = 2 << 20;

/// Members are positions in the group throughout.
pub(crate) struct Staged {
    key: u128,
    ranks: Vec<WorldRank>,
    me: usize,
    hosts: Vec<Vec<usize>>,
    /// Each member's host, and its place among that host's members.
    seats: Vec<(usize, usize)>,
    /// The members that each rank of this host is the relay for, itself first.
    duties: Vec<Vec<usize>>,
    links: HashMap<usize, OwnedFd>,
    scratch: Vec<u8>,
}

type Parcels<'a> = Vec<(usize, Region<'a>)>;

impl Staged {
    pub fn new(key: u128, ranks: Vec<WorldRank>, me: usize, hosts: Vec<Vec<usize>>) -> Self {
        let mut seats = vec![(0, 0); ranks.len()];
        for (host, members) in hosts.iter().enumerate() {
            members.iter().enumerate().for_each(|(place, &member)| seats[member] = (host, place));
        }
        let home = seats[me].0;
        let mut duties: Vec<Vec<usize>> = hosts[home].iter().map(|&member| vec![member]).collect();
        for (member, &(_, place)) in seats.iter().enumerate().filter(|(_, (host, _))| *host != home) {
            duties[place % hosts[home].len()].push(member);
        }
        Self { key, ranks, me, hosts, seats, duties, links: HashMap::new(), scratch: Vec::new() }
    }

    /// This rank's relay on each host, in the hosts' order. On its own host that is itself.
    fn relays(&self) -> Vec<usize> {
        self.hosts.iter().map(|members| members[self.seats[self.me].1 % members.len()]).collect()
    }

    fn own_duties(&self) -> &[usize] {
        &self.duties[self.seats[self.me].1]
    }

    /// For each round within the host, the block of the member that each of its ranks acts for.
    fn rounds<'a>(&self, block: impl Fn(usize) -> Region<'a>) -> Vec<Vec<Region<'a>>> {
        let count = self.duties.iter().map(Vec::len).max().unwrap_or(0);
        let round = |round| {
            self.duties
                .iter()
                .map(|duty| duty.get(round).map_or(Region::EMPTY, |&member| block(member)))
                .collect()
        };
        (0..count).map(round).collect()
    }

    fn exchange(
        &mut self,
        local: &Local,
        call: &mut Call,
        mut sends: Parcels,
        mut receives: Parcels,
    ) -> Result<(), Error> {
        let endpoint = &local.endpoint;
        sends.retain(|(peer, data)| *peer != self.me && !data.is_empty());
        receives.retain(|(peer, data)| *peer != self.me && !data.is_empty());
        let mut tick =
            |stall: &crate::Stall| endpoint.check_alive(stall.missing).and_then(|()| call.tick(stall));

        let mut new: Vec<usize> = sends.iter().chain(&receives).map(|(peer, _)| *peer).collect();
        new.retain(|peer| !self.links.contains_key(peer));
        // The later member dials. Doing all of that first means that no wait for a link depends on another.
        new.sort_unstable();
        new.dedup();
        for peer in new {
            self.links.insert(peer, endpoint.link(self.key, self.ranks[peer], peer < self.me, &mut tick)?);
        }

        sends.iter().for_each(|(peer, data)| endpoint.count_sent(self.ranks[*peer], data.len()));
        let moves =
            sends.iter().map(|parcel| (true, parcel)).chain(receives.iter().map(|parcel| (false, parcel)));
        let moves = moves.map(|(sending, &(peer, data))| Move {
            peer: self.ranks[peer],
            socket: self.links[&peer].as_fd(),
            sending,
            data,
        });
        socket::run_all(moves.collect(), &mut tick)
    }

    pub fn all_gather(
        &mut self,
        local: &mut Local,
        call: &mut Call,
        input: Region,
        outputs: &[Region],
    ) -> Result<(), Error> {
        outputs[self.me].copy_from(input);
        let sends = self.relays().into_iter().map(|relay| (relay, input)).collect();
        let receives = self.own_duties().iter().map(|&member| (member, outputs[member])).collect();
        self.exchange(local, call, sends, receives)?;
        let shared = |blocks: &&Vec<Region>| blocks.len() > 1 && longest(blocks) > 0;
        self.rounds(|member| outputs[member])
            .iter()
            .filter(shared)
            .try_for_each(|blocks| local.all_gather(call, blocks[local.me], blocks))
    }

    pub fn all_to_all(
        &mut self,
        local: &mut Local,
        call: &mut Call,
        inputs: &[Region],
        outputs: &[Region],
        len: usize,
    ) -> Result<(), Error> {
        let home = self.seats[self.me].0;
        let [near_in, near_out] = [inputs, outputs]
            .map(|all| self.hosts[home].iter().map(|&member| all[member]).collect::<Vec<_>>());
        local.all_to_all(call, &near_in, &near_out, len)?;
        let [sends, receives] = [inputs, outputs].map(|all| {
            all.iter().copied().enumerate().filter(|(member, _)| self.seats[*member].0 != home).collect()
        });
        self.exchange(local, call, sends, receives)
    }

    pub fn reduce_scatter(
        &mut self,
        local: &mut Local,
        call: &mut Call,
        inputs: &[Region],
        output: Region,
        reduction: Reduction,
    ) -> Result<(), Error> {
        // The count is the same on every rank. The busiest relay of all is the first rank of the smallest host.
        let smallest = self.hosts.iter().map(Vec::len).min().unwrap_or(1);
        let most_duties: usize = self.hosts.iter().map(|members| members.len().div_ceil(smallest)).sum();
        let blocks = if reduction.has_partials() { self.hosts.len() + most_duties } else { self.ranks.len() };
        let piece = share(SCRATCH_BYTES, blocks).min(share(longest(inputs), 1));
        let mut scratch = std::mem::take(&mut self.scratch);
        scratch.resize(scratch.len().max(piece * blocks), 0);
        let room: Vec<Region> = Region::from(&mut scratch[..]).split(vec![piece; blocks]).collect();
        for at in offsets(longest(inputs), piece) {
            let pieces: Vec<Region> = inputs.iter().map(|input| input.part(at, piece)).collect();
            match reduction.has_partials() {
                true => {
                    self.reduce_in_stages(local, call, &pieces, output.part(at, piece), reduction, &room)?
                }
                false => {
                    self.reduce_at_once(local, call, &pieces, output.part(at, piece), reduction, &room)?
                }
            }
        }
        self.scratch = scratch;
        Ok(())
    }

    fn reduce_in_stages(
        &mut self,
        local: &mut Local,
        call: &mut Call,
        inputs: &[Region],
        output: Region,
        reduction: Reduction,
        room: &[Region],
    ) -> Result<(), Error> {
        let ranks = self.ranks.len();
        let (inbound, outbound) = room.split_at(self.hosts.len());
        let mut partials: Parcels =
            self.own_duties().iter().map(|&member| (member, inputs[member])).collect();
        if local.ranks.len() > 1 || reduction.scales() {
            for (round, blocks) in self.rounds(|member| inputs[member]).iter().enumerate() {
                let partial = outbound[round].part(0, blocks[local.me].len());
                local.reduce_scatter(
                    call,
                    blocks,
                    partial,
                    reduction,
                    Stage { ranks, first: true, last: false },
                )?;
                if let Some((_, data)) = partials.get_mut(round) {
                    *data = partial;
                }
            }
        }
        let mut receives: Parcels =
            self.relays().into_iter().zip(inbound.iter().map(|room| room.part(0, output.len()))).collect();
        receives[self.seats[self.me].0].1 = partials[0].1;
        let terms: Vec<Term> = receives.iter().map(|&(_, data)| Term { data, factor: 1.0 }).collect();
        self.exchange(local, call, partials, receives)?;
        reduction.fold(Stage { ranks, first: false, last: true }, &terms, output);
        Ok(())
    }

    /// For types too narrow to hold a partial result: every member's block goes to its receiver.
    fn reduce_at_once(
        &mut self,
        local: &mut Local,
        call: &mut Call,
        inputs: &[Region],
        output: Region,
        reduction: Reduction,
        room: &[Region],
    ) -> Result<(), Error> {
        let blocks: Vec<Region> = room.iter().map(|room| room.part(0, output.len())).collect();
        self.all_to_all(local, call, inputs, &blocks, longest(inputs))?;
        let terms: Vec<Term> = blocks.iter().map(|&data| Term { data, factor: 1.0 }).collect();
        reduction.fold(Stage::whole(terms.len()), &terms, output);
        Ok(())
    }

    pub fn all_reduce(
        &mut self,
        local: &mut Local,
        call: &mut Call,
        input: Region,
        output: Region,
        reduction: Reduction,
    ) -> Result<(), Error> {
        let lens = vec![share(input.len(), self.ranks.len()); self.ranks.len()];
        let [inputs, outputs] =
            [input, output].map(|all| all.split(lens.iter().copied()).collect::<Vec<_>>());
        self.reduce_scatter(local, call, &inputs, outputs[self.me], reduction)?;
        self.all_gather(local, call, outputs[self.me], &outputs)
    }
}
