//! Who has gone. Every rank comes to hold the same set, and the tree follows from it.

use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use super::ranges::Ranges;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    Left,
    Lost,
    /// Given up for its silence, though its process still existed.
    Paused,
}

/// Ranks that went together: one, or those of a host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exit {
    pub ranks: Ranges,
    pub fate: Fate,
}

/// Ranks that were lost together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loss {
    /// One rank, or all of its host that fell silent with it.
    pub ranks: Vec<WorldRank>,
    /// Whether their host still answered for the first of them, as it does for a process that is stopped.
    pub is_paused: bool,
}

#[derive(Default)]
pub struct Membership {
    pub gone: Ranges,
    /// In the order of hearing, which keeps a cause ahead of its effects.
    pub exits: Vec<Exit>,
    /// Lost ranks that have spoken again, and have been answered. Two that gave each other up would never stop.
    pub told: Ranges,
}

impl Membership {
    /// Gives the part of `exit` that is news.
    pub fn record(&mut self, exit: Exit) -> Option<Exit> {
        let news = Exit { ranks: exit.ranks.minus(&self.gone), ..exit };
        if news.ranks.is_empty() {
            return None;
        }
        self.gone.add(&news.ranks);
        self.exits.push(news.clone());
        Some(news)
    }

    pub fn exit_of(&self, rank: WorldRank) -> Option<&Exit> {
        self.exits.iter().rfind(|exit| exit.ranks.contains(rank.0))
    }

    pub fn loss_of(&self, rank: WorldRank) -> Option<Loss> {
        let exit = self.exit_of(rank).filter(|exit| exit.fate != Fate::Left)?;
        Some(Loss { ranks: exit.ranks.ranks(), is_paused: exit.fate == Fate::Paused })
    }

    /// The fate of a new neighbour that turns out to be gone. Its goodbye may have gone to a rank that was leaving
    /// too, as happens at the end of any job.
    pub fn presumed_fate(&self) -> Fate {
        if self.exits.iter().all(|exit| exit.fate == Fate::Left) { Fate::Left } else { Fate::Lost }
    }
}
