//! Compares the ranks' calls, group by group, while their records stream past.
//!
//! A group is *open* from its first record until its last, and holds a few numbers for each call, whatever its size.
//! The next record to read is always one of the smallest open group. So a mesh's many small groups close at once,
//! and only its few large ones stay open.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use serde::Deserialize;
use tpu_dist_collectives::WorldRank;
use xxhash_rust::xxh3::xxh3_64;

/// How many groups' findings are kept: the earliest.
const MAX_FINDINGS: usize = 64;
/// How many spans of lateness are kept before they are added up.
const MAX_SPANS: usize = 1 << 17;

/// What a comparison needs of a line.
#[derive(Deserialize)]
pub(super) struct Stamp<'a> {
    #[serde(borrow)]
    pub group_id: Cow<'a, str>,
    pub number: Option<u64>,
    #[serde(borrow)]
    digest: Cow<'a, str>,
    started_us: u64,
}

/// One call, over all ranks that have made it.
struct Call {
    digest: u64,
    differs: bool,
    lowest_rank: WorldRank,
    /// The last rank to start it and when, and when the one before did.
    last: (u64, WorldRank),
    next_to_last_us: Option<u64>,
}

#[derive(Default)]
struct Group {
    members: Option<Vec<WorldRank>>,
    /// How many of the members are known to need no reading.
    visited: usize,
    calls: BTreeMap<u64, Call>,
    newest: BTreeMap<WorldRank, u64>,
}

/// The first call of a group that differs between ranks, or that some rank never made.
pub(super) struct Finding {
    pub group_id: String,
    pub number: u64,
    /// The ranks whose lines describe it.
    pub witnesses: Vec<WorldRank>,
    /// The ranks that never made it, or none if it differs.
    pub absent: Vec<WorldRank>,
}

/// How much later than the next-to-last a rank started the calls to which it came last.
#[derive(Default)]
pub(super) struct Lateness {
    pub calls: usize,
    pub total_us: u64,
    pub longest_us: u64,
    spans: Vec<Range<u64>>,
}

#[derive(Default)]
pub(super) struct Comparison {
    open: HashMap<String, Group>,
    /// The open groups whose members are known, by size and then by age.
    queue: BTreeMap<(usize, usize), String>,
    queued: usize,
    /// The ranks whose records hold every call that they have made.
    whole: BTreeSet<WorldRank>,
    spans: usize,
    /// By the time of the call.
    pub findings: BTreeMap<(u64, String), Finding>,
    pub omitted_findings: usize,
    pub lateness: BTreeMap<WorldRank, Lateness>,
    /// How many calls more than one rank made.
    pub shared_calls: usize,
}

impl Comparison {
    pub fn add_group(&mut self, id: String, members: Vec<WorldRank>) {
        let group = self.open.entry(id.clone()).or_default();
        if group.members.is_none() {
            self.queued += 1;
            self.queue.insert((members.len(), self.queued), id);
            group.members = Some(members);
        }
    }

    pub fn add_call(&mut self, rank: WorldRank, stamp: &Stamp) {
        let Some(number) = stamp.number else { return };
        let group = match self.open.get_mut(&*stamp.group_id) {
            Some(group) => group,
            None => self.open.entry(stamp.group_id.to_string()).or_default(),
        };
        let newest = group.newest.entry(rank).or_default();
        *newest = number.max(*newest);
        let (digest, start) = (xxh3_64(stamp.digest.as_bytes()), (stamp.started_us, rank));
        let add = |call: &mut Call| {
            call.differs |= call.digest != digest;
            call.lowest_rank = call.lowest_rank.min(rank);
            call.next_to_last_us = call.next_to_last_us.max(Some(call.last.min(start).0));
            call.last = call.last.max(start);
        };
        let first = Call { digest, differs: false, lowest_rank: rank, last: start, next_to_last_us: None };
        group.calls.entry(number).and_modify(add).or_insert(first);
    }

    pub fn add_whole(&mut self, rank: WorldRank) {
        self.whole.insert(rank);
    }

    /// Which of the `unread` ranks to read next. Groups that have none left are closed on the way.
    pub fn next_rank(&mut self, unread: &BTreeSet<WorldRank>) -> Option<WorldRank> {
        while let Some(smallest) = self.queue.first_entry() {
            if let Some(Group { members: Some(members), visited, .. }) = self.open.get_mut(smallest.get()) {
                *visited += members[*visited..].iter().take_while(|rank| !unread.contains(rank)).count();
                if let Some(&rank) = members.get(*visited) {
                    return Some(rank);
                }
            }
            if let Some((id, group)) = self.open.remove_entry(&smallest.remove()) {
                self.close(id, &group);
            }
        }
        unread.first().copied()
    }

    /// Call it once every record has been read.
    pub fn finish(&mut self) {
        for (id, group) in std::mem::take(&mut self.open) {
            self.close(id, &group);
        }
        self.add_up_spans();
    }

    fn close(&mut self, id: String, group: &Group) {
        if let Some((at, finding)) = self.find(&id, group) {
            self.findings.insert((at, id), finding);
            if self.findings.len() > MAX_FINDINGS {
                self.findings.pop_last();
                self.omitted_findings += 1;
            }
        }
        for call in group.calls.values() {
            let (Some(before), (last, rank)) = (call.next_to_last_us, call.last) else { continue };
            let lateness = self.lateness.entry(rank).or_default();
            lateness.calls += 1;
            lateness.longest_us = lateness.longest_us.max(last - before);
            lateness.spans.push(before..last);
            self.shared_calls += 1;
            self.spans += 1;
        }
        if self.spans > MAX_SPANS {
            self.add_up_spans();
        }
    }

    fn find(&self, id: &str, group: &Group) -> Option<(u64, Finding)> {
        // A rank's last number, if its record shows it: one that holds no call of the group may have lost them all.
        let last =
            |rank: &WorldRank| group.newest.get(rank).copied().or(self.whole.contains(rank).then_some(0));
        let members = group.members.as_deref().unwrap_or_default();
        let made_by_all = members.iter().filter_map(last).min().unwrap_or(u64::MAX);
        let (&number, call) =
            group.calls.iter().find(|&(&number, call)| call.differs || number > made_by_all)?;
        let (witnesses, absent) = if call.differs {
            (group.newest.keys().copied().collect(), Vec::new())
        } else {
            let absent = members.iter().filter(|rank| last(rank).is_some_and(|last| last < number));
            (vec![call.lowest_rank], absent.copied().collect())
        };
        Some((call.last.0, Finding { group_id: id.to_owned(), number, witnesses, absent }))
    }

    /// Spans overlap where ranks run ahead of their devices, and such time counts once. Only in a large job can a
    /// span come after those that it overlaps have been added up, and count again.
    fn add_up_spans(&mut self) {
        for lateness in self.lateness.values_mut() {
            let (mut spans, mut reached) = (std::mem::take(&mut lateness.spans), 0);
            spans.sort_unstable_by_key(|span| span.start);
            for span in spans {
                let new = span.end.saturating_sub(span.start.max(reached));
                lateness.total_us = lateness.total_us.saturating_add(new);
                reached = reached.max(span.end);
            }
        }
        self.spans = 0;
    }
}
