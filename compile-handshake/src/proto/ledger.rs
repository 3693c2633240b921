//! The root's record of who offered what for each open launch, and the decisions it makes from it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tpu_dist_collectives::WorldRank;

use super::bid::{Bid, Call, Mode, clip, evidence};
use super::hosted::Hosted;
use super::ranges::Ranges;
use super::wire::{Batch, Conflict, Departure, Message, Outcome};
use super::{after, agreement};

/// Incomplete launches are searched for conflicts this long after an offer. Most are confirmed sooner, and
/// so never searched.
const AUDIT_DELAY: Duration = Duration::from_millis(200);
/// How long a conflict waits for the remaining ranks. With `AUDIT_DELAY` it stays under a second.
const STRAGGLER_WAIT: Duration = Duration::from_millis(700);

#[derive(Default)]
struct Entry {
    bids: Vec<Bid>,
    offered: Ranges,
    /// When each call that may yet take the host route was first offered.
    since: BTreeMap<Call, Instant>,
    /// Searched since the last offer, and free of conflicts.
    audited: bool,
}

impl Entry {
    /// A call that a member has posted is on the device for good, so a vote cannot move it.
    fn pinned(&self, call: &Call) -> bool {
        self.bids.iter().any(|bid| bid.terms.mode == Mode::Posted && bid.has(call))
    }

    /// Brings the rest in line after ranks were taken out of `bids`.
    fn recount(&mut self) {
        self.bids.retain(|bid| !bid.ranks.is_empty());
        self.offered = Ranges::default();
        self.bids.iter().for_each(|bid| self.offered.add(&bid.ranks));
        self.since.retain(|call, _| self.bids.iter().any(|bid| bid.has(call)));
    }

    fn posted_by(&self, ranks: &Ranges) -> bool {
        let posted = self.bids.iter().filter(|bid| bid.terms.mode == Mode::Posted);
        posted.fold(ranks.clone(), |rest, bid| rest.minus(&bid.ranks)).is_empty()
    }

    fn why_not(&self) -> Arc<str> {
        let first = &self.bids[0];
        match self.bids.iter().find(|bid| bid.terms.module != first.terms.module) {
            Some(other) => {
                let [a, b] =
                    [first, other].map(|bid| format!("{} on {}", clip(&bid.terms.label, 200), bid.ranks));
                format!("the ranks make different calls ({a}; {b})").into()
            }
            None => "the groups that make this call do not split the world into equal, matching parts".into(),
        }
    }
}

/// After a handler returns a conflict, `poll_messages` gives what was decided before it, and the ledger is
/// of no further use.
#[derive(Default)]
pub struct Ledger {
    world: u32,
    confirmed: u64,
    entries: BTreeMap<u64, Entry>,
    hosted: Hosted,
    /// The earliest end of a grace, by launch.
    graces: BTreeMap<u64, Instant>,
    audit_at: Option<Instant>,
    conflict_seen: bool,
    /// The departure with the lowest limit.
    end: Option<Departure>,
    /// Launches from this limit on cannot be confirmed. It is below `end` when a rank that left had posted
    /// more than the ranks that it cut off.
    horizon: Option<Departure>,
    out: Vec<Message>,
}

impl Ledger {
    pub fn new(world: u32) -> Self {
        Self { world, ..Self::default() }
    }

    /// Open launches and remembered host calls.
    pub fn len(&self) -> usize {
        self.entries.len() + self.hosted.len()
    }

    pub fn poll_messages(&mut self) -> Vec<Message> {
        std::mem::take(&mut self.out)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.graces.values().copied().chain(self.audit_at).min()
    }

    pub fn handle_batch(&mut self, batch: Batch, now: Instant) -> Result<(), Conflict> {
        let mut ruled = false;
        for claim in &batch.declines {
            ruled |= self
                .hosted
                .rule(claim, None, || format!("{} asked for the host route", claim.ranks()).into());
            self.hosted.tell(&claim.call, &claim.present);
        }
        for (launch, bid) in batch.bids {
            ruled |= self.admit(launch, bid, now)?;
        }
        if ruled {
            self.sweep()?;
        }
        self.advance()
    }

    /// `rank` is gone, and with it the way to the rest of `subtree`. `count` comes from its goodbye.
    pub fn handle_departure(
        &mut self,
        rank: WorldRank,
        count: Option<u64>,
        subtree: &Ranges,
        now: Instant,
    ) -> Result<(), Conflict> {
        let mut horizon = self.confirmed;
        while self.entries.get(&horizon).is_some_and(|entry| entry.posted_by(subtree)) {
            horizon += 1;
        }
        let departure = Departure { rank, clean: count.is_some(), limit: count.unwrap_or(horizon) };
        self.out.push(Message::Gone(departure));
        self.hosted.excuse(subtree);
        departure.lower(&mut self.end);
        let horizon = horizon.min(departure.limit);
        Departure { limit: horizon, ..departure }.lower(&mut self.horizon);

        self.graces.split_off(&horizon);
        let stranded = self.entries.split_off(&horizon).into_iter();
        let mut bids: Vec<(u64, Bid)> = stranded
            .flat_map(|(launch, entry)| entry.bids.into_iter().map(move |bid| (launch, bid)))
            .collect();
        // Votes first, so that a firm member of a voting group follows it to the host.
        bids.sort_by_key(|(_, bid)| !bid.terms.mode.is_vote());
        self.handle_batch(Batch { bids, declines: Vec::new() }, now)
    }

    pub fn handle_timeout(&mut self, now: Instant) -> Result<(), Conflict> {
        let due: Vec<u64> =
            self.graces.iter().filter(|(_, at)| **at <= now).map(|(launch, _)| *launch).collect();
        if !due.is_empty() {
            due.into_iter().for_each(|launch| self.expire(launch, now));
            self.sweep()?;
        }
        if self.audit_at.is_some_and(|at| at <= now) { self.audit(now) } else { Ok(()) }
    }

    /// Enters a bid or answers it at once. Returns whether it sent a call to the host route.
    fn admit(&mut self, launch: u64, mut bid: Bid, now: Instant) -> Result<bool, Conflict> {
        let Bid { terms, .. } = &bid;
        let (mode, attempt) = (terms.mode, terms.attempt);
        let end = self.end.filter(|end| launch >= end.limit);
        // A rank that posted past the end finds that out for itself, from the departure.
        if launch < self.confirmed || (end.is_some() && mode == Mode::Posted) {
            return Ok(false);
        }
        let host_reason = end.filter(|_| mode.is_vote()).map(Departure::reason);
        let mut ruled = false;
        if let Some(reason) = &host_reason {
            bid.claims().for_each(|claim| ruled |= self.hosted.rule(claim, Some(terms), || reason.clone()));
        }
        self.hosted.screen(launch, &mut bid, &mut self.out)?;
        if bid.ranks.is_empty() {
            return Ok(ruled);
        }
        if let Some(cause) =
            end.or(self.horizon.filter(|horizon| launch >= horizon.limit && mode != Mode::Posted))
        {
            let outcome = host_reason.map_or(Outcome::Gone(cause), Outcome::Host);
            self.out.push(Message::Reply { launch, attempt, ranks: bid.ranks, outcome });
            return Ok(ruled);
        }

        let entry = self.entries.entry(launch).or_default();
        if matches!(mode, Mode::Vote(_) | Mode::Firm) {
            for claim in bid.claims() {
                let since = *entry.since.entry(claim.call.clone()).or_insert(now);
                if let Mode::Vote(Some(grace)) = mode {
                    schedule(&mut self.graces, launch, after(since, grace));
                }
            }
        }
        entry.offered.add(&bid.ranks);
        entry.audited = false;
        bid.merge_into(&mut entry.bids);
        self.audit_at.get_or_insert(now + AUDIT_DELAY);
        Ok(false)
    }

    /// Takes every offer whose call is on the host route out of the ledger.
    fn sweep(&mut self) -> Result<(), Conflict> {
        for (&launch, entry) in &mut self.entries {
            let replies = self.out.len();
            entry.bids.iter_mut().try_for_each(|bid| self.hosted.screen(launch, bid, &mut self.out))?;
            if self.out.len() > replies {
                entry.recount();
            }
        }
        self.entries.retain(|_, entry| !entry.bids.is_empty());
        self.graces.retain(|launch, _| self.entries.contains_key(launch));
        Ok(())
    }

    /// Confirms launches while all ranks agree, and settles the first on which they all offered and do not.
    fn advance(&mut self) -> Result<(), Conflict> {
        let mut announced = self.confirmed;
        let mut disputed = false;
        while let Some(entry) =
            self.entries.get(&self.confirmed).filter(|entry| entry.offered.len() == self.world)
        {
            let Some(partitions) = agreement::partitions(&entry.bids, self.world) else {
                disputed = true;
                break;
            };
            if entry.bids.iter().any(|bid| bid.terms.mode != Mode::Posted) {
                announced = self.confirmed + 1;
                self.out.push(Message::Confirmed { count: announced, partitions: Some(partitions) });
            }
            self.entries.remove(&self.confirmed);
            self.graces.remove(&self.confirmed);
            self.confirmed += 1;
        }
        if announced < self.confirmed {
            self.out.push(Message::Confirmed { count: self.confirmed, partitions: None });
        }
        if self.entries.is_empty() {
            (self.audit_at, self.conflict_seen) = (None, false);
        }
        if disputed { self.settle(self.confirmed) } else { Ok(()) }
    }

    /// Graphs give way first, then votes. If there are neither, the job has failed.
    fn settle(&mut self, launch: u64) -> Result<(), Conflict> {
        let Some(entry) = self.entries.get_mut(&launch) else { return Ok(()) };
        if entry.bids.iter().any(|bid| bid.terms.mode == Mode::Graph) {
            let mut attempts: BTreeMap<u64, Ranges> = BTreeMap::new();
            let all = evidence(&entry.bids);
            for bid in entry.bids.extract_if(.., |bid| bid.terms.mode == Mode::Graph) {
                attempts.entry(bid.terms.attempt).or_default().add(&bid.ranks);
            }
            for (attempt, ranks) in attempts {
                self.out.push(Message::Reply {
                    launch,
                    attempt,
                    ranks,
                    outcome: Outcome::Split(all.clone()),
                });
            }
            entry.recount();
            return Ok(());
        }
        let reason = entry.why_not();
        let mut ruled = false;
        for bid in entry.bids.iter().filter(|bid| bid.terms.mode.is_vote()) {
            for claim in bid.claims().filter(|claim| !entry.pinned(&claim.call)) {
                ruled |= self.hosted.rule(claim, Some(&bid.terms), || reason.clone());
            }
        }
        if ruled { self.sweep() } else { Err(Conflict { launch, bids: evidence(&entry.bids) }) }
    }

    /// Sends the votes for `launch` whose grace has passed to the host route.
    fn expire(&mut self, launch: u64, now: Instant) {
        self.graces.remove(&launch);
        let Some(entry) = self.entries.get(&launch) else { return };
        for bid in &entry.bids {
            let Mode::Vote(Some(grace)) = bid.terms.mode else { continue };
            let mut reason = None;
            for claim in bid.claims().filter(|claim| !entry.pinned(&claim.call)) {
                let at = after(entry.since.get(&claim.call).copied().unwrap_or(now), grace);
                if at > now {
                    schedule(&mut self.graces, launch, at);
                    continue;
                }
                let reason = reason.get_or_insert_with(|| {
                    let missing = Ranges::below(self.world).minus(&entry.offered);
                    Arc::<str>::from(format!("{missing} did not make a matching call within {grace:?}"))
                });
                self.hosted.rule(claim, Some(&bid.terms), || reason.clone());
            }
        }
    }

    /// Looks for a conflict that some rank's silence would otherwise hide, and reports it on second sight.
    fn audit(&mut self, now: Instant) -> Result<(), Conflict> {
        self.audit_at = None;
        let seen_before = std::mem::take(&mut self.conflict_seen);
        for (&launch, entry) in self.entries.iter_mut().filter(|(_, entry)| !entry.audited) {
            entry.audited = !agreement::firm_conflict(&entry.bids, self.world);
            if !entry.audited {
                if seen_before {
                    return Err(Conflict { launch, bids: evidence(&entry.bids) });
                }
                (self.audit_at, self.conflict_seen) = (Some(now + STRAGGLER_WAIT), true);
                break;
            }
        }
        Ok(())
    }
}

fn schedule(graces: &mut BTreeMap<u64, Instant>, launch: u64, at: Instant) {
    graces.entry(launch).and_modify(|earliest| *earliest = at.min(*earliest)).or_insert(at);
}
