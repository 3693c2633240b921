//! What the rank's threads and the driver's thread share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;
use tpu_dist_collectives::WorldRank;

use crate::local::SharedBoard;
use crate::proto::{Agreement, Ballots, after};
use crate::{Failure, Gather, GroupCall, Loss, Offer, Proposal, Survey, Verdict};

/// A value that one thread sets and others wait for.
#[derive(Debug)]
pub struct Slot<T> {
    value: Mutex<Option<T>>,
    filled: Condvar,
}

impl<T> Slot<T> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { value: Mutex::new(None), filled: Condvar::new() })
    }

    pub fn fill(&self, value: T) {
        *self.value.lock() = Some(value);
        self.filled.notify_all();
    }
}

impl<T: Clone> Slot<T> {
    pub fn wait(&self, wait: Duration) -> Option<T> {
        let mut value = self.value.lock();
        self.filled.wait_while_until(&mut value, |value| value.is_none(), after(Instant::now(), wait));
        value.clone()
    }
}

/// The coming answer to a proposal or a decline.
///
/// Dropping it does not withdraw the offer. An offer made while a proposal is unanswered is a mismatch.
#[derive(Clone, Debug)]
#[must_use]
pub struct Ticket(pub(crate) Arc<Slot<Result<Verdict, Failure>>>);

impl Ticket {
    /// Waits up to `slice` for the answer. Once there is one, every call returns it.
    pub fn wait(&self, slice: Duration) -> Option<Result<Verdict, Failure>> {
        self.0.wait(slice)
    }
}

/// The coming result of a [`gather`](crate::ControlPlane::gather).
#[derive(Clone, Debug)]
#[must_use]
pub struct Gathering(pub(crate) Arc<Slot<Vec<u64>>>);

impl Gathering {
    /// Waits up to `slice` for the result, which never comes if a rank has gone without giving its number.
    pub fn wait(&self, slice: Duration) -> Option<Vec<u64>> {
        self.0.wait(slice)
    }
}

pub enum Command {
    Agreements(Vec<Agreement>),
    Posts(Vec<Offer>),
    Propose(Offer, Proposal, Ticket),
    Waiting(Vec<WorldRank>),
    Decline(GroupCall, Ticket),
    Survey { ranks: Vec<WorldRank>, question: Vec<u8>, wait: Duration, result: Arc<Slot<Survey>> },
    AnnounceOnce { topic: u128, audience: Vec<WorldRank>, payload: Vec<u8> },
    Elect { topic: u128, among: Vec<WorldRank>, term: Duration, result: Arc<Slot<bool>> },
    Gather(u64, Gather, Gathering),
    Close { wait: Duration },
}

#[derive(Default)]
pub struct State {
    /// For the driver to run at once.
    pub commands: Vec<Command>,
    /// Reached after all `commands`, and waiting for the next flush.
    pub agreements: Vec<Agreement>,
    /// Made after all `agreements`, and waiting likewise.
    pub posts: Vec<Offer>,
    /// The driver will come for `posts` without being woken.
    pub flush_armed: bool,
    /// If the ranks share memory, until the driver ends.
    pub board: Option<Arc<SharedBoard>>,
    /// If they ever did.
    pub ballots: Option<Ballots>,
    pub launches: u64,
    pub confirmed: u64,
    pub failure: Option<Failure>,
    /// As `Node::limit`.
    pub limit: Option<(u64, Failure)>,
    /// As `Node::silent`, with the time of asking.
    pub silent: Vec<(WorldRank, Duration, Instant)>,
    pub losses: Vec<Loss>,
    /// As `Node::neighbours`.
    pub neighbours: Vec<WorldRank>,
    /// The driver has ended and takes no more commands.
    pub closed: bool,
}

impl State {
    /// Puts waiting agreements and posts in line. Returns whether there were any.
    pub fn release_posts(&mut self) -> bool {
        let queued = self.commands.len();
        if !self.agreements.is_empty() {
            self.commands.push(Command::Agreements(std::mem::take(&mut self.agreements)));
        }
        if !self.posts.is_empty() {
            self.commands.push(Command::Posts(std::mem::take(&mut self.posts)));
        }
        self.commands.len() > queued
    }

    /// Spares the ranks that vote locally for the next launch their wait for this one.
    pub fn close_round(&self) {
        if let Some(board) = &self.board {
            board.close(self.launches);
        }
    }

    /// What a request gets once `rank`, this rank, has closed.
    pub fn refusal(&self, rank: WorldRank) -> Failure {
        self.failure.clone().unwrap_or(Failure::Gone { rank, launch: self.launches, clean: true })
    }
}

#[derive(Default)]
pub struct Shared {
    pub state: Mutex<State>,
    /// Signals a change of `confirmed`, `failure` or `closed`.
    pub progress: Condvar,
    pub wake_driver: Notify,
}
