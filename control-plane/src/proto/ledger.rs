//! The root's record of who offered what for each open launch. It confirms launches, and carries out the
//! arbiter's rulings.

use std::collections::{BTreeMap, BTreeSet, btree_map};
use std::time::{Duration, Instant};

use tpu_dist_collectives::WorldRank;

use super::arbiter::{Arbiter, Occasion, Round, Ruling};
use super::ballot::Agreement;
use super::hosted::Hosted;
use super::merged::{MergedOffer, Mode, Terms, evidence};
use super::partitions::Registry;
use super::ranges::Ranges;
use super::summary::Summary;
use super::wire::{Batch, Conflict, Departure, Message, Outcome};
use super::{after, agreement};

/// Incomplete launches are searched for conflicts this long after an offer. Most are confirmed sooner, and
/// so never searched.
const AUDIT_DELAY: Duration = Duration::from_millis(200);
/// How long a conflict waits for the remaining ranks. With `AUDIT_DELAY` it stays under a second.
const STRAGGLER_WAIT: Duration = Duration::from_millis(700);

/// A vote that has waited this long asks whether the ranks that it lacks are waiting for it. It asks again at
/// intervals that double up to the second.
const POLL_DELAY: (Duration, Duration) = (Duration::from_millis(25), Duration::from_millis(100));

/// How long a summary waits for the remaining ranks. After that the arbiter needs to see the offers.
pub const SUMMARY_WAIT: Duration = Duration::from_millis(25);

#[derive(Default)]
struct Entry {
    round: Round,
    /// Searched since the last offer, and free of conflicts.
    audited: bool,
}

impl Entry {
    fn posted_by(&self, ranks: &Ranges) -> bool {
        let posted = self.round.offers.iter().filter(|merged| merged.terms.mode == Mode::Posted);
        posted.fold(ranks.clone(), |rest, merged| rest.minus(&merged.ranks)).is_empty()
    }
}

/// When to look at a launch with offers that may give way.
struct Timer {
    at: Instant,
    interval: Duration,
}

/// After a handler returns a conflict, `poll_messages` gives what was decided before it, and the ledger is
/// of no further use.
#[derive(Default)]
pub struct Ledger {
    world: u32,
    confirmed: u64,
    entries: BTreeMap<u64, Entry>,
    /// Offers that are not in `entries` yet, and when they must be spelt out.
    summaries: BTreeMap<u64, (Summary, Instant)>,
    /// The open launches for which summaries no longer count.
    spelt_out: BTreeSet<u64>,
    hosted: Hosted,
    arbiter: Arbiter,
    registry: Registry,
    timers: BTreeMap<u64, Timer>,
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
        Self { world, arbiter: Arbiter::new(world), ..Self::default() }
    }

    /// Open launches and remembered host calls.
    pub fn len(&self) -> usize {
        self.entries.len() + self.summaries.len() + self.hosted.len()
    }

    pub fn poll_messages(&mut self) -> Vec<Message> {
        std::mem::take(&mut self.out)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let summaries = self.summaries.values().map(|&(_, due)| due);
        self.timers.values().map(|timer| timer.at).chain(self.audit_at).chain(summaries).min()
    }

    pub fn handle_batch(&mut self, batch: Batch, now: Instant) -> Result<(), Conflict> {
        let mut ruled = false;
        self.arbiter.handle_back(&batch.resumed);
        for claim in &batch.declines {
            ruled |= self
                .hosted
                .rule(claim, None, || format!("{} asked for the host route", claim.ranks()).into());
            self.hosted.tell(&claim.call, &claim.present);
        }
        for (launch, merged) in batch.offers {
            self.arbiter.handle_back(&merged.ranks);
            ruled |= self.admit(launch, merged, now)?;
        }
        for (launch, summary) in batch.summaries {
            if launch < self.confirmed || self.spelt_out.contains(&launch) {
                continue;
            }
            match self.summaries.entry(launch) {
                btree_map::Entry::Occupied(mut kept) => kept.get_mut().0.merge(summary),
                btree_map::Entry::Vacant(place) => _ = place.insert((summary, now + SUMMARY_WAIT)),
            }
        }
        if ruled {
            self.sweep()?;
        }
        self.advance()?;
        let occasion =
            if batch.blocked.is_empty() { Occasion::Offers } else { Occasion::Blocked(&batch.blocked) };
        self.review(self.timers.keys().copied().collect(), occasion)?;
        self.review_summaries(now);
        Ok(())
    }

    /// The ranks know among themselves that `count` launches agree, so none needs to be told.
    pub fn handle_confirmed(&mut self, count: u64) -> Result<(), Conflict> {
        self.confirmed = self.confirmed.max(count);
        self.entries = self.entries.split_off(&count);
        self.advance()
    }

    /// Keeps the arbiter's history as if the launch had been confirmed here.
    pub fn handle_agreement(&mut self, agreement: &Agreement) {
        // Every rank took part, though this ledger may have had no offer from it.
        self.arbiter.handle_back(&Ranges::below(self.world));
        if agreement.follows_world_post {
            self.arbiter.handle_launch(Mode::Posted, agreement.module, true);
        }
        self.arbiter.handle_launch(agreement.mode, agreement.module, agreement.spans_world);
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

        self.timers.split_off(&horizon);
        let stranded = self.entries.split_off(&horizon).into_iter();
        let mut offers: Vec<(u64, MergedOffer)> = stranded
            .flat_map(|(launch, entry)| entry.round.offers.into_iter().map(move |merged| (launch, merged)))
            .collect();
        // Votes first, so that a firm member of a voting group follows it to the host.
        offers.sort_by_key(|(_, merged)| !merged.terms.mode.is_vote());
        self.handle_batch(Batch::of(offers), now)
    }

    pub fn handle_timeout(&mut self, now: Instant) -> Result<(), Conflict> {
        let due: Vec<u64> =
            self.timers.iter().filter(|(_, timer)| timer.at <= now).map(|(launch, _)| *launch).collect();
        self.review(due.clone(), Occasion::Time(now))?;
        if self.audit_at.is_some_and(|at| at <= now) {
            self.audit(now)?;
        }
        let mut voters = Ranges::default();
        for launch in due {
            let (Some(timer), Some(entry)) = (self.timers.get_mut(&launch), self.entries.get(&launch)) else {
                continue;
            };
            timer.interval = POLL_DELAY.1.min(2 * timer.interval);
            let graces = entry.round.graces().map(|(.., end)| end).filter(|&end| end > now);
            timer.at = graces.fold(now + timer.interval, Instant::min);
            voters.add(&entry.round.voters());
        }
        if !voters.is_empty() {
            self.out.push(Message::Poll(voters));
        }
        self.review_summaries(now);
        Ok(())
    }

    /// Confirms the next launch if its summary shows that all ranks agree. A summary waits for more only while
    /// nothing speaks against its launch. Otherwise its ranks spell their offers out, and every rule applies to those.
    fn review_summaries(&mut self, now: Instant) {
        let is_calm = self.horizon.is_none() && self.hosted.len() == 0 && !self.arbiter.has_given_up();
        for (launch, (summary, due)) in std::mem::take(&mut self.summaries) {
            let may_agree = is_calm && summary.sums.is_some() && !self.entries.contains_key(&launch);
            if may_agree && summary.count < self.world && now < due {
                self.summaries.insert(launch, (summary, due));
            } else if !(may_agree && launch == self.confirmed && self.confirm(&summary)) {
                self.spelt_out.insert(launch);
                self.out.push(Message::SpellOut(launch));
            }
        }
        self.spelt_out = self.spelt_out.split_off(&self.confirmed);
    }

    /// Says whether `summary` was enough to confirm the next launch.
    fn confirm(&mut self, Summary { count, mode, sums }: &Summary) -> bool {
        let Some(sums) = sums.as_ref().filter(|sums| *count == self.world && sums.checksum == 0) else {
            return false;
        };
        let partitions: Option<Vec<_>> = sums.partitions.iter().map(|sum| self.registry.find(sum)).collect();
        let Some(partitions) = partitions else { return false };
        self.arbiter.handle_launch(*mode, sums.module, partitions.iter().any(|known| known.is_whole));
        self.confirmed += 1;
        let named = partitions.iter().map(|known| known.name()).collect();
        self.out.push(Message::Confirmed { count: self.confirmed, partitions: Some(named) });
        true
    }

    /// Enters a merged offer or answers it at once. Returns whether it sent a call to the host route.
    fn admit(&mut self, launch: u64, mut merged: MergedOffer, now: Instant) -> Result<bool, Conflict> {
        let MergedOffer { terms, .. } = &merged;
        let (mode, attempt) = (terms.mode, terms.attempt);
        let end = self.end.filter(|end| launch >= end.limit);
        // A rank that posted past the end finds that out for itself, from the departure.
        if launch < self.confirmed || (end.is_some() && mode == Mode::Posted) {
            return Ok(false);
        }
        let host_reason = end.filter(|_| mode.is_vote()).map(Departure::reason);
        let mut ruled = false;
        if let Some(reason) = &host_reason {
            merged
                .claims()
                .for_each(|claim| ruled |= self.hosted.rule(claim, Some(terms), || reason.clone()));
        }
        self.hosted.screen(launch, &mut merged, &mut self.out)?;
        if merged.ranks.is_empty() {
            return Ok(ruled);
        }
        if let Some(cause) =
            end.or(self.horizon.filter(|horizon| launch >= horizon.limit && mode != Mode::Posted))
        {
            let outcome = match host_reason {
                Some(reason) => Outcome::Host(reason),
                None if mode.is_entry() && end.is_some() => Outcome::Split(Vec::new()),
                None => Outcome::Gone(cause),
            };
            self.out.push(Message::Reply { launch, attempt, ranks: merged.ranks, outcome });
            return Ok(ruled);
        }

        let entry = self.entries.entry(launch).or_default();
        let round = &mut entry.round;
        if mode.yields() || mode == Mode::Firm {
            let since = merged.claims().map(|claim| *round.since.entry(claim.call.clone()).or_insert(now));
            let first = since.fold(now, Instant::min);
            if mode.yields() {
                let timer = Timer { at: now + POLL_DELAY.0, interval: POLL_DELAY.0 };
                let timer = self.timers.entry(launch).or_insert(timer);
                timer.at = mode.grace().map_or(timer.at, |grace| timer.at.min(after(first, grace)));
            }
        }
        round.offered.add(&merged.ranks);
        merged.merge_into(&mut round.offers);
        entry.audited = false;
        self.audit_at.get_or_insert(now + AUDIT_DELAY);
        Ok(false)
    }

    /// Takes every offer whose call is on the host route out of the ledger.
    fn sweep(&mut self) -> Result<(), Conflict> {
        for (&launch, entry) in &mut self.entries {
            let replies = self.out.len();
            entry
                .round
                .offers
                .iter_mut()
                .try_for_each(|merged| self.hosted.screen(launch, merged, &mut self.out))?;
            if self.out.len() > replies {
                entry.round.recount();
            }
        }
        self.entries.retain(|_, entry| !entry.round.offers.is_empty());
        self.timers.retain(|launch, _| {
            self.entries.get(launch).is_some_and(|entry| !entry.round.voters().is_empty())
        });
        Ok(())
    }

    /// Confirms launches while all ranks agree, and settles the first on which they all offered and do not.
    fn advance(&mut self) -> Result<(), Conflict> {
        let mut announced = self.confirmed;
        let mut disputed = false;
        while let Some(entry) =
            self.entries.get(&self.confirmed).filter(|entry| entry.round.offered.len() == self.world)
        {
            let Some(partitions) = agreement::partitions(&entry.round.offers, self.world) else {
                disputed = true;
                break;
            };
            let Terms { mode, module, .. } = entry.round.offers[0].terms;
            self.arbiter.handle_launch(mode, module, partitions.iter().any(|groups| groups.len() == 1));
            if entry.round.offers.iter().any(|merged| merged.terms.mode != Mode::Posted) {
                announced = self.confirmed + 1;
                let named = partitions.into_iter().map(|groups| self.registry.name(groups)).collect();
                self.out.push(Message::Confirmed { count: announced, partitions: Some(named) });
            }
            self.entries.remove(&self.confirmed);
            self.timers.remove(&self.confirmed);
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

    /// If nobody can give way, the job has failed.
    fn settle(&mut self, launch: u64) -> Result<(), Conflict> {
        if self.rule(launch, Arbiter::settle)? {
            return Ok(());
        }
        Err(Conflict { launch, offers: evidence(&self.entries[&launch].round.offers) })
    }

    /// Lets the arbiter look at each launch that has voters, until it has nothing more to say.
    fn review(&mut self, launches: Vec<u64>, occasion: Occasion) -> Result<(), Conflict> {
        for launch in launches {
            while self.rule(launch, |arbiter, round| arbiter.review(round, occasion))? {}
        }
        Ok(())
    }

    /// Carries out what the arbiter decides for `launch`, and says whether that was anything.
    fn rule(
        &mut self,
        launch: u64,
        decide: impl for<'a> FnOnce(&mut Arbiter, &'a Round) -> Option<Ruling<'a>>,
    ) -> Result<bool, Conflict> {
        let Some(Entry { round, .. }) = self.entries.get_mut(&launch) else { return Ok(false) };
        match decide(&mut self.arbiter, round) {
            None => return Ok(false),
            Some(Ruling::Host(votes, reason)) => {
                tracing::debug!(launch, calls = votes.len(), %reason, "calls take the host route");
                for vote in votes {
                    self.arbiter.handle_host(&vote);
                    self.hosted.rule(vote.claim, Some(vote.terms), || reason.clone());
                }
            }
            Some(Ruling::Split(gives_way, reason)) => {
                tracing::debug!(launch, %reason, "graphs are split");
                let all = evidence(&round.offers);
                let mut attempts: BTreeMap<u64, Ranges> = BTreeMap::new();
                for merged in round.offers.extract_if(.., |merged| gives_way(merged.terms.mode)) {
                    attempts.entry(merged.terms.attempt).or_default().add(&merged.ranks);
                }
                for (attempt, ranks) in attempts {
                    self.out.push(Message::Reply {
                        launch,
                        attempt,
                        ranks,
                        outcome: Outcome::Split(all.clone()),
                    });
                }
                round.recount();
            }
        }
        self.sweep().map(|()| true)
    }

    /// Looks for a conflict that some rank's silence would otherwise hide, and reports it on second sight.
    fn audit(&mut self, now: Instant) -> Result<(), Conflict> {
        self.audit_at = None;
        let seen_before = std::mem::take(&mut self.conflict_seen);
        for (&launch, entry) in self.entries.iter_mut().filter(|(_, entry)| !entry.audited) {
            entry.audited = !agreement::firm_conflict(&entry.round.offers, self.world);
            if !entry.audited {
                if seen_before {
                    return Err(Conflict { launch, offers: evidence(&entry.round.offers) });
                }
                (self.audit_at, self.conflict_seen) = (Some(now + STRAGGLER_WAIT), true);
                break;
            }
        }
        Ok(())
    }
}
