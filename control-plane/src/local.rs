//! A rank's end of the [`Board`], in memory that all ranks of the job share.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use tpu_dist_collectives::WorldRank;

use crate::proto::{Ballot, Board, ROUND_WAIT, RoundEnd};

/// Words that every rank of a job has mapped, and a way to wait for them to change.
pub trait SharedMemory: Send + Sync + 'static {
    /// As many as [`Board::words`] says. They begin as zeros.
    fn words(&self) -> &[AtomicU64];
    /// Returns once `is_over` holds, or after `limit`.
    fn wait(&self, is_over: &dyn Fn() -> bool, limit: Duration);
    /// Has every rank that waits look again.
    fn wake(&self);
}

pub struct SharedBoard {
    memory: Box<dyn SharedMemory>,
    rank: WorldRank,
}

impl SharedBoard {
    pub fn join(memory: Box<dyn SharedMemory>, rank: WorldRank) -> Self {
        let shared = Self { memory, rank };
        shared.board().join();
        shared
    }

    fn board(&self) -> Board<'_> {
        Board::new(self.memory.words(), self.rank.index())
    }

    pub fn agreed(&self) -> u64 {
        self.board().agreed()
    }

    pub fn close(&self, launch: u64) {
        if self.board().close(launch) {
            self.memory.wake();
        }
    }

    /// Takes part in the round for `launch`, for [`ROUND_WAIT`] at most.
    pub fn vote(&self, launch: u64, ballot: Ballot) -> RoundEnd {
        let board = self.board();
        let Some(arrival) = board.arrive(launch, ballot) else { return RoundEnd::Closed };
        if board.poll(arrival).is_none() {
            self.memory.wait(&|| board.poll(arrival).is_some(), ROUND_WAIT);
            if let Some(end) = board.poll(arrival) {
                return end;
            }
        }
        let end = board.withdraw(arrival);
        self.memory.wake();
        end
    }
}
