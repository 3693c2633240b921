//! Decides when a ring may start.
//!
//! A device runs its launches in order, so a ring's arithmetic must not queue behind a module whose other ranks wait
//! for the ring. In each round the members hold their posts, merge their [`Readiness`], and all decide alike.

use std::time::Duration;

/// How long the members wait for their launches to be confirmed, before they go through host memory after all.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// What a member knows of its own device in one round.
pub struct RingFacts {
    /// It posts no launch until the round, or the ring that follows, has ended.
    pub holds_posts: bool,
    pub launches: u64,
    /// How many of them every rank is known to have made.
    pub confirmed: u64,
    /// Another thread is in an eager region, which a launch would cut.
    pub is_deferring: bool,
    pub route_failed: bool,
}

/// Whether any member's device is not clear, and whether any member has given up.
#[derive(Clone, Copy, Default)]
pub struct Readiness(pub [u64; 2]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Go {
    Ring,
    Host,
    AskAgain,
}

impl Readiness {
    pub fn of(facts: &RingFacts, waited: Duration) -> Self {
        let is_clear = facts.holds_posts
            && facts.launches <= facts.confirmed
            && !facts.is_deferring
            && !facts.route_failed;
        Self([!is_clear, facts.route_failed || waited > LONGEST_WAIT].map(u64::from))
    }

    pub fn and(self, other: Self) -> Self {
        Self([self.0[0] | other.0[0], self.0[1] | other.0[1]])
    }

    pub fn decide(self) -> Go {
        match self.0 {
            [0, _] => Go::Ring,
            [_, 0] => Go::AskAgain,
            _ => Go::Host,
        }
    }
}
