//! The words in which the ranks of a one-host job meet for a launch, with no message and no thread between them.
//!
//! A *round* is for one launch number. It ends once, in one compare-and-swap: as agreed, by the last rank to arrive
//! if all ballots cancel out; or as closed, by any rank at any time. So all ranks see the same end, and none holds a
//! lock that it could keep by being stopped or killed. A closed round decides nothing: its ranks ask the arbiter.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::Duration;

use super::ballot::Ballot;
use super::ledger::SUMMARY_WAIT;

/// How long a rank waits in a round before it closes it. After that the arbiter needs to see the offers.
pub const ROUND_WAIT: Duration = SUMMARY_WAIT;

/// Keeps the words of different writers apart, even where a processor fetches cache lines in pairs.
const LINE: usize = 16;
/// The latest [`Round`].
const ROUND: usize = 0;
/// The [`Ballot::terms`] of its first rank. It only serves to close a round early, so it may be stale.
const TERMS: usize = 1;
/// One more than the last launch that was agreed.
const AGREED: usize = LINE;
/// How many ranks have these words.
const PRESENT: usize = LINE + 1;
/// From here, a line for each rank's share.
const SHARES: usize = 2 * LINE;

const ARRIVAL_BITS: u32 = 14;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Round {
    launch: u64,
    /// Flips with each agreement. There is none without every rank, so a rank that finds a later round still
    /// learns how its own ended.
    parity: bool,
    is_over: bool,
    arrivals: u32,
}

impl Round {
    fn unpack(word: u64) -> Self {
        let flags = word >> ARRIVAL_BITS;
        let arrivals = (word % (1 << ARRIVAL_BITS)) as u32;
        Self { launch: flags >> 2, parity: flags & 2 != 0, is_over: flags & 1 != 0, arrivals }
    }

    fn pack(self) -> u64 {
        let flags = self.launch << 2 | u64::from(self.parity) << 1 | u64::from(self.is_over);
        flags << ARRIVAL_BITS | u64::from(self.arrivals)
    }

    /// The round for `launch`, unless it is over. A rank that has come to a launch will not arrive for an earlier one,
    /// so a later round takes an earlier one's place.
    fn open_for(self, launch: u64) -> Option<Self> {
        if self.launch < launch {
            return Some(Self { launch, parity: self.parity, is_over: false, arrivals: 0 });
        }
        (self.launch == launch && !self.is_over).then_some(self)
    }
}

/// A rank's place in a round.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    launch: u64,
    parity: bool,
}

/// How a round has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RoundEnd {
    /// Every rank launches, and all earlier launches agree too.
    Agreed,
    /// Every rank that proposes for this launch asks the arbiter.
    Closed,
}

/// One rank's view of the words. They begin as zeros.
#[derive(Clone, Copy)]
pub struct Board<'a> {
    words: &'a [AtomicU64],
    rank: usize,
}

impl<'a> Board<'a> {
    /// How many words a world of this size needs, unless it is too large for a board.
    pub fn words(world: u32) -> Option<usize> {
        (world < 1 << ARRIVAL_BITS).then_some(SHARES + LINE * world as usize)
    }

    /// `words` has the length that [`Self::words`] gives.
    pub fn new(words: &'a [AtomicU64], rank: usize) -> Self {
        Self { words, rank }
    }

    /// Each rank calls it once. Until all have, no rank waits in a round.
    pub fn join(self) {
        self.words[PRESENT].fetch_add(1, SeqCst);
    }

    /// How many launches are known from the board to agree. It counts a launch before any rank makes it.
    pub fn agreed(self) -> u64 {
        self.words[AGREED].load(SeqCst)
    }

    /// Enters the round for `launch`, and gives `None` if that is closed. A rank comes to each round once, and
    /// leaves it only when [`Self::poll`] or [`Self::withdraw`] has given its end.
    pub fn arrive(self, launch: u64, ballot: Ballot) -> Option<Arrival> {
        let world = self.shares().count() as u32;
        let own = &self.words[SHARES + LINE * self.rank..];
        own[0].store(ballot.share as u64, Relaxed);
        own[1].store((ballot.share >> 64) as u64, Relaxed);
        let before = self.update(launch, |mut round| {
            if round.arrivals == 0 {
                self.words[TERMS].store(ballot.terms, Relaxed);
            }
            round.arrivals += 1;
            let may_agree = self.words[TERMS].load(Relaxed) == ballot.terms
                && self.words[PRESENT].load(Relaxed) == u64::from(world);
            round.is_over = round.arrivals == world || !may_agree;
            // If the swap succeeds, the others have been waiting all along, so their shares were for this round.
            round.parity ^= round.arrivals == world && self.shares().fold(0, u128::wrapping_add) == 0;
            round
        })?;
        Some(Arrival { launch, parity: before.parity })
    }

    /// How the round has ended, if it has.
    pub fn poll(self, arrival: Arrival) -> Option<RoundEnd> {
        let round = Round::unpack(self.words[ROUND].load(SeqCst));
        if round.parity != arrival.parity {
            self.words[AGREED].fetch_max(arrival.launch + 1, SeqCst);
            return Some(RoundEnd::Agreed);
        }
        round.open_for(arrival.launch).is_none().then_some(RoundEnd::Closed)
    }

    /// Closes the round, unless it has just been agreed.
    pub fn withdraw(self, arrival: Arrival) -> RoundEnd {
        self.close(arrival.launch);
        self.poll(arrival).expect("a round that is over stays so")
    }

    /// Says that this rank will not arrive for `launch`. Returns whether that ends some rank's wait.
    pub fn close(self, launch: u64) -> bool {
        let before = self.update(launch, |round| Round { is_over: true, ..round });
        before.is_some_and(|round| !round.is_over && round.arrivals > 0)
    }

    fn shares(self) -> impl Iterator<Item = u128> {
        let read =
            |line: &[AtomicU64]| u128::from(line[1].load(Relaxed)) << 64 | u128::from(line[0].load(Relaxed));
        self.words[SHARES..].chunks(LINE).map(read)
    }

    /// Changes the round for `launch` unless it is over, and gives the round that was on the board.
    fn update(self, launch: u64, change: impl Fn(Round) -> Round) -> Option<Round> {
        let step = |word| Round::unpack(word).open_for(launch).map(|round| change(round).pack());
        self.words[ROUND].fetch_update(SeqCst, Acquire, step).ok().map(Round::unpack)
    }
}
