//! Merges a subtree's offers on their way to the root.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::merged::{Claim, MergedOffer};
use super::ranges::Ranges;
use super::summary::Summary;
use super::wire::{Batch, MAX_MESSAGE_BYTES, Message};

/// The longest that offers wait for the rest of their subtree. A complete subtree does not wait at all.
const HOLD: Duration = Duration::from_millis(2);
/// Keeps messages small enough that the root works on one while the next is in flight.
const ITEMS_PER_MESSAGE: usize = 1024;

pub struct Relay {
    /// The number of ranks in the subtree.
    size: u32,
    held: BTreeMap<u64, Vec<MergedOffer>>,
    summaries: BTreeMap<u64, Summary>,
    declines: Vec<Claim>,
    blocked: Ranges,
    resumed: Ranges,
    /// For each open launch, the ranks of the subtree whose offers stand.
    offered: BTreeMap<u64, Ranges>,
    /// For each open launch, how many have sent a summary.
    summarized: BTreeMap<u64, u32>,
    due: Option<Instant>,
}

impl Relay {
    pub fn new(size: u32) -> Self {
        Self {
            size,
            held: BTreeMap::new(),
            summaries: BTreeMap::new(),
            declines: Vec::new(),
            blocked: Ranges::default(),
            resumed: Ranges::default(),
            offered: BTreeMap::new(),
            summarized: BTreeMap::new(),
            due: None,
        }
    }

    pub fn handle_batch(&mut self, batch: Batch, now: Instant) {
        let mut complete = self.size == 1;
        for (launch, merged) in batch.offers {
            if self.size > 1 {
                let offered = self.offered.entry(launch).or_default();
                offered.add(&merged.ranks);
                complete |= offered.len() == self.size;
            }
            merged.merge_into(self.held.entry(launch).or_default());
        }
        for (launch, summary) in batch.summaries {
            let count = self.summarized.entry(launch).or_default();
            *count = count.saturating_add(summary.count);
            complete |= *count == self.size;
            match self.summaries.entry(launch) {
                Entry::Occupied(mut held) => held.get_mut().merge(summary),
                Entry::Vacant(place) => _ = place.insert(summary),
            }
        }
        batch.declines.into_iter().for_each(|claim| claim.merge_into(&mut self.declines));
        self.blocked = self.blocked.minus(&batch.resumed);
        self.blocked.add(&batch.blocked);
        self.resumed = self.resumed.minus(&batch.blocked);
        self.resumed.add(&batch.resumed);
        self.due = Some(if complete { now } else { self.due.unwrap_or(now + HOLD) });
    }

    pub fn handle_confirmed(&mut self, count: u64) {
        self.offered = self.offered.split_off(&count);
        self.summarized = self.summarized.split_off(&count);
    }

    /// The offers of `ranks` have left the ledger.
    pub fn handle_reply(&mut self, launch: u64, ranks: &Ranges) {
        self.offered.entry(launch).and_modify(|offered| *offered = offered.minus(ranks));
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.due
    }

    /// Everything held, as frames for the parent.
    pub fn flush(&mut self) -> Vec<Bytes> {
        let mut frames = Vec::new();
        if self.due.take().is_some() {
            let mut batch = Batch {
                offers: Vec::new(),
                summaries: std::mem::take(&mut self.summaries).into_iter().collect(),
                declines: std::mem::take(&mut self.declines),
                blocked: std::mem::take(&mut self.blocked),
                resumed: std::mem::take(&mut self.resumed),
            };
            for (launch, offers) in std::mem::take(&mut self.held) {
                batch.offers.extend(offers.into_iter().map(|merged| (launch, merged)));
            }
            encode(batch, &mut frames);
        }
        frames
    }
}

/// Halves `batch` until its parts are small enough. Declines stay ahead of merged offers, and summaries behind
/// both, as the root expects.
fn encode(batch: Batch, frames: &mut Vec<Bytes>) {
    let items = batch.declines.len() + batch.offers.len();
    let message = Message::Offers(batch);
    if items <= ITEMS_PER_MESSAGE {
        let frame = message.encode();
        if items <= 1 || frame.len() <= MAX_MESSAGE_BYTES {
            return frames.push(frame);
        }
    }
    if let Message::Offers(mut front) = message {
        let declines = front.declines.split_off(front.declines.len().min(items / 2));
        let offers = front.offers.split_off(items / 2 - front.declines.len());
        let summaries = std::mem::take(&mut front.summaries);
        encode(front, frames);
        encode(Batch { declines, summaries, ..Batch::of(offers) }, frames);
    }
}
