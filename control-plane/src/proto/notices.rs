//! Announcements on their way through the tree. Each rank passes one on only once.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use super::links::Links;
use super::ranges::Ranges;
use super::wire::Message;

/// How many topics are remembered.
const MAX_SEEN: usize = 4096;
/// How many announcements a new neighbour is sent, since it may have been cut off when they passed.
const MAX_REPLAYED: usize = 32;
/// How many announcements a rank passes on beyond their audience, and in what time. So everyone hears of a job's
/// first failures, and nobody of every group that fails after them.
const BYSTANDERS: (u32, Duration) = (16, Duration::from_secs(60));

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notice {
    pub from: WorldRank,
    pub topic: u128,
    pub audience: Ranges,
    pub payload: Vec<u8>,
}

#[derive(Default)]
pub struct Notices {
    seen: BTreeSet<u128>,
    seen_in_order: VecDeque<u128>,
    recent: VecDeque<Notice>,
    /// Since when announcements have gone beyond their audience, and how many.
    overheard: Option<(Instant, u32)>,
}

impl Notices {
    /// Sends `notice` on, away from `via`, and says whether it is news.
    pub fn pass_on(
        &mut self,
        notice: &Notice,
        via: Option<WorldRank>,
        links: &mut Links,
        now: Instant,
    ) -> bool {
        if !self.seen.insert(notice.topic) {
            return false;
        }
        self.seen_in_order.push_back(notice.topic);
        if self.seen_in_order.len() > MAX_SEEN
            && let Some(oldest) = self.seen_in_order.pop_front()
        {
            self.seen.remove(&oldest);
        }
        if self.recent.len() == MAX_REPLAYED {
            self.recent.pop_front();
        }
        self.recent.push_back(notice.clone());
        let to_all = self.may_be_overheard(now);
        links.spread(&Message::Notice(notice.clone()), |link| {
            Some(link.rank) != via && (to_all || link.reach.overlaps(&notice.audience))
        });
        true
    }

    pub fn replay(&self, to: WorldRank, links: &mut Links) {
        self.recent.iter().for_each(|notice| links.send(to, Message::Notice(notice.clone()).encode()));
    }

    fn may_be_overheard(&mut self, now: Instant) -> bool {
        self.overheard.take_if(|(since, _)| now - *since > BYSTANDERS.1);
        let (_, count) = self.overheard.get_or_insert((now, 0));
        *count = count.saturating_add(1);
        *count <= BYSTANDERS.0
    }
}
