//! A simulated rank's end of the board, as the control plane's handle keeps it. The board and the ballots are the real ones.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use tpu_dist_collectives::WorldRank;
use tpu_dist_control_plane::proto::{Agreement, Arrival, Ballot, Ballots, Board};
use tpu_dist_control_plane::{Offer, Partition, Proposal, Verdict};

pub struct Voter {
    words: Arc<[AtomicU64]>,
    rank: usize,
    ballots: Ballots,
    /// How many launch numbers the rank has taken, and how many of them it has seen agreed on the board.
    pub launches: u64,
    pub agreed: u64,
    /// Those that its node has yet to hear of.
    pub agreements: Vec<Agreement>,
}

impl Voter {
    /// One for each rank.
    pub fn all(world: u32) -> impl Iterator<Item = Self> {
        let words: Arc<[AtomicU64]> = (0..Board::words(world).unwrap()).map(|_| AtomicU64::new(0)).collect();
        (0..world).map(WorldRank).map(move |rank| {
            Board::new(&words, rank.index()).join();
            Self {
                words: words.clone(),
                rank: rank.index(),
                ballots: Ballots::new(rank, world),
                launches: 0,
                agreed: 0,
                agreements: Vec::new(),
            }
        })
    }

    pub fn board(&self) -> Board<'_> {
        Board::new(&self.words, self.rank)
    }

    pub fn close_round(&self) {
        self.board().close(self.launches);
    }

    pub fn arrive(&mut self, confirmed: u64, offer: &Offer, proposal: Proposal) -> Option<(Ballot, Arrival)> {
        let ballot = self.ballots.ballot(self.launches, confirmed, offer, proposal)?;
        Some((ballot, self.board().arrive(self.launches, ballot)?))
    }

    pub fn handle_agreed(&mut self, offer: &Offer, proposal: Proposal, ballot: Ballot) -> Verdict {
        let (verdict, agreement) = self.ballots.handle_agreed(self.launches, offer, proposal, ballot);
        self.agreements.push(agreement);
        self.launches += 1;
        self.agreed = self.launches;
        verdict
    }

    pub fn handle_post(&mut self, offer: &Offer) {
        self.ballots.handle_post(self.launches, offer);
        self.close_round();
        self.launches += 1;
    }

    pub fn handle_launch(&mut self, offer: &Offer, partitions: &[Partition]) {
        self.ballots.handle_launch(self.launches, offer, partitions);
        self.launches += 1;
    }
}
