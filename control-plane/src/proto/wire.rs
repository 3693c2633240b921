//! Messages and their framing: a little-endian `u32` length, then a version byte and the postcard body.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use super::election::Candidacy;
use super::gather::Tally;
use super::membership::Exit;
use super::merged::{Claim, MergedOffer};
use super::notices::Notice;
use super::partitions::Named;
use super::ranges::Ranges;
use super::summary::Summary;
use super::survey::{Echo, Query, SurveyId};
use crate::offer::{Failure, fate};

/// Ranks with different versions refuse each other.
pub const PROTOCOL_VERSION: u8 = 4;
/// The largest message. A larger one is refused from its length alone, and ends the link.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// The largest announcement or survey question.
pub const MAX_PAYLOAD_BYTES: usize = 1 << 20;

const HEADER_BYTES: usize = 4;

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    // To a neighbour.
    Heartbeat,
    /// `undecided`: the sender leaves a proposal for launch `count` unanswered.
    Goodbye {
        count: u64,
        undecided: bool,
    },
    Query(Query),
    Echo(SurveyId, Echo),
    Candidacy(Candidacy),
    Elected {
        topic: u128,
        won: bool,
    },

    // To any rank.
    /// Asks for a heartbeat.
    Ping,
    /// It spreads to everyone, and is the first message on a link that repairs the tree.
    Departed(Vec<Exit>),

    // Towards the root, over original links.
    Tally {
        round: u64,
        tally: Tally,
    },
    Offers(Batch),
    /// `count` is the rank's launches if it said goodbye.
    Left {
        rank: WorldRank,
        count: Option<u64>,
    },

    // From the root, or from the top of a subtree that is cut off, over original links.
    Gathered {
        round: u64,
        tally: Tally,
    },
    /// `partitions` are those of launch `count - 1`, if some rank waits for them.
    Confirmed {
        count: u64,
        partitions: Option<Vec<Named>>,
    },
    /// The offers of `ranks` in this round have left the ledger.
    Reply {
        launch: u64,
        attempt: u64,
        ranks: Ranges,
        outcome: Outcome,
    },
    /// Summaries no longer count for this launch. A rank that has sent one sends the offer itself.
    SpellOut(u64),
    /// These ranks wait for a verdict. A rank that waits for one of them answers in [`Batch::blocked`].
    Poll(Ranges),
    Gone(Departure),
    /// The way to the root is gone. It cannot have confirmed a launch from `unconfirmed` on.
    Cut {
        departure: Departure,
        unconfirmed: Option<u64>,
    },

    // To everyone, from anywhere.
    Mismatch(Conflict),
    Notice(Notice),
    /// `None` once the rank is heard again.
    Silent {
        rank: WorldRank,
        quiet: Option<Duration>,
    },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    /// With their launch numbers, in ascending order.
    pub offers: Vec<(u64, MergedOffer)>,
    /// Likewise.
    pub summaries: Vec<(u64, Summary)>,
    pub declines: Vec<Claim>,
    /// Ranks that wait for a rank of the last poll.
    pub blocked: Ranges,
    /// Ranks that were blocked, and no longer are.
    pub resumed: Ranges,
}

impl Batch {
    pub fn of(offers: Vec<(u64, MergedOffer)>) -> Self {
        Self { offers, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.offers.is_empty()
            && self.summaries.is_empty()
            && self.declines.is_empty()
            && self.blocked.is_empty()
            && self.resumed.is_empty()
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Outcome {
    Host(Arc<str>),
    Split(Vec<MergedOffer>),
    Gone(Departure),
}

/// A rank is gone, and launches from `limit` on cannot happen.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Departure {
    pub rank: WorldRank,
    pub clean: bool,
    pub limit: u64,
}

impl Departure {
    /// Takes the place of `lowest` if its limit is lower.
    pub fn lower(self, lowest: &mut Option<Self>) {
        if lowest.is_none_or(|lowest| self.limit < lowest.limit) {
            *lowest = Some(self);
        }
    }

    /// Why a vote gets the host route.
    pub fn reason(self) -> Arc<str> {
        format!("rank {} {}", self.rank, fate(self.clean)).into()
    }

    pub fn failure(self, launch: u64) -> Failure {
        Failure::Gone { rank: self.rank, launch, clean: self.clean }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Conflict {
    pub launch: u64,
    pub offers: Vec<MergedOffer>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    #[error("a message of {0} bytes exceeds the limit of {MAX_MESSAGE_BYTES}")]
    Oversized(usize),
    #[error("protocol version {0}, where this rank speaks {PROTOCOL_VERSION}")]
    Version(u8),
    #[error("a malformed message")]
    Malformed,
    #[error("a message that this neighbour may not send")]
    Misdirected,
}

impl Message {
    pub fn encode(&self) -> Bytes {
        let mut frame = Vec::with_capacity(256);
        frame.extend([0, 0, 0, 0, PROTOCOL_VERSION]);
        let mut frame = postcard::to_extend(self, frame).expect("every sequence in a message has a length");
        let len = u32::try_from(frame.len() - HEADER_BYTES).unwrap_or(u32::MAX);
        frame[..HEADER_BYTES].copy_from_slice(&len.to_le_bytes());
        frame.into()
    }

    /// Takes the first message off `bytes`, or returns `None` if it is incomplete. Every rank, range and
    /// position in the result is valid in a world of this size, so nothing later needs to check them.
    pub fn decode(bytes: &mut &[u8], world: u32) -> Result<Option<Self>, WireError> {
        let Some((header, rest)) = bytes.split_first_chunk::<HEADER_BYTES>() else { return Ok(None) };
        let len = u32::from_le_bytes(*header) as usize;
        if len > MAX_MESSAGE_BYTES {
            return Err(WireError::Oversized(len));
        }
        let Some((frame, rest)) = rest.split_at_checked(len) else { return Ok(None) };
        *bytes = rest;
        match frame.split_first().ok_or(WireError::Malformed)? {
            (&PROTOCOL_VERSION, body) => match postcard::take_from_bytes::<Self>(body) {
                Ok((message, [])) if message.fits(world) => Ok(Some(message)),
                _ => Err(WireError::Malformed),
            },
            (&version, _) => Err(WireError::Version(version)),
        }
    }

    fn fits(&self, world: u32) -> bool {
        let all_fit = |offers: &[MergedOffer]| offers.iter().all(|merged| merged.fits(world));
        match self {
            Self::Heartbeat | Self::Goodbye { .. } | Self::Elected { .. } | Self::Ping => true,
            Self::SpellOut(_) => true,
            Self::Candidacy(candidacy) => candidacy.among.fits(world),
            Self::Departed(exits) => exits.iter().all(|exit| exit.ranks.fits(world)),
            Self::Tally { tally, .. } | Self::Gathered { tally, .. } => tally.fits(world),
            Self::Notice(Notice { from, audience, payload, .. }) => {
                from.0 < world && audience.fits(world) && payload.len() <= MAX_PAYLOAD_BYTES
            }
            Self::Query(query) => query.ranks.fits(world),
            Self::Echo(_, echo) => echo.fits(world),
            Self::Poll(voters) => voters.fits(world),
            Self::Offers(Batch { offers, summaries, declines, blocked, resumed }) => {
                blocked.fits(world)
                    && resumed.fits(world)
                    && offers.iter().all(|(_, merged)| merged.fits(world))
                    && summaries.iter().all(|(_, summary)| summary.fits(world))
                    && declines.iter().all(|claim| claim.fits(world))
            }
            Self::Confirmed { partitions, .. } => partitions.iter().flatten().all(|named| named.fits(world)),
            Self::Reply { ranks, outcome, .. } => {
                ranks.fits(world)
                    && match outcome {
                        Outcome::Host(_) => true,
                        Outcome::Split(offers) => all_fit(offers),
                        Outcome::Gone(departure) => departure.rank.0 < world,
                    }
            }
            Self::Mismatch(conflict) => all_fit(&conflict.offers),
            Self::Gone(Departure { rank, .. })
            | Self::Cut { departure: Departure { rank, .. }, .. }
            | Self::Left { rank, .. }
            | Self::Silent { rank, .. } => rank.0 < world,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(mut bytes: &[u8]) -> Result<bool, WireError> {
        Message::decode(&mut bytes, 4).map(|message| message.is_some())
    }

    #[test]
    fn a_frame_decodes_only_when_whole() {
        let frame = Message::Query(Query {
            id: (WorldRank(3), 0),
            ranks: Ranges::one(1),
            question: vec![9; 300],
            wait: Duration::ZERO,
        })
        .encode();
        assert_eq!(decode(&frame), Ok(true));
        assert!((0..frame.len()).all(|len| decode(&frame[..len]) == Ok(false)));
    }

    #[test]
    fn an_oversized_message_is_refused_from_its_header() {
        let limit = MAX_MESSAGE_BYTES as u32;
        assert_eq!(decode(&limit.to_le_bytes()), Ok(false));
        assert_eq!(decode(&(limit + 1).to_le_bytes()), Err(WireError::Oversized(MAX_MESSAGE_BYTES + 1)));
    }

    #[test]
    fn bad_frames_are_refused() {
        assert_eq!(decode(&[2, 0, 0, 0, 9, 0]), Err(WireError::Version(9)));
        let reply =
            |ranks| Message::Reply { launch: 0, attempt: 0, ranks, outcome: Outcome::Host("".into()) };
        let frames: [&[u8]; 5] = [
            &[0, 0, 0, 0],
            &[2, 0, 0, 0, PROTOCOL_VERSION, 99],
            &[3, 0, 0, 0, PROTOCOL_VERSION, 0, 0],
            &Message::Left { rank: WorldRank(4), count: None }.encode(),
            &reply(Ranges::below(5)).encode(),
        ];
        for frame in frames {
            assert_eq!(decode(frame), Err(WireError::Malformed), "{frame:?}");
        }
    }
}
