//! Rank 0's part: it begins an attempt, collects the peer infos, says who has come, and publishes the roster.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::Duration;

use tpu_dist_collectives::WorldRank;

use super::keys::{Attempt, Entry, Head, Key, Keys, News, Roster, Summary};
use super::relay::FAN_OUT;
use super::signing::{Identity, JobKey, SealedKey, SignedRoster};
use super::wait::Wait;
use super::{PeerInfo, cannot_reach};
use crate::{Error, TICK};

/// How many entries are awaited and read in one request. It is also how many ranks a roll call looks for one by one,
/// in a store that keeps no list of them.
const BATCH: usize = 256;
/// How many it looks for where there is a list. Another rank may reach the store by a way that cannot append.
const SPOT_CHECKS: usize = 4;
/// The longest pause between two roll calls, and so about the age of the list of missing ranks.
const MAX_PAUSE: Duration = Duration::from_secs(1);

struct Gathering<'a, 'b> {
    keys: &'a mut Keys<'b>,
    attempt: Attempt,
    identity: &'a Identity,
    key: JobKey,
    head: Head,
    /// Those of the lowest ranks, in order.
    infos: Vec<PeerInfo>,
    /// The key for each of those ranks but 0.
    sealed: Vec<SealedKey>,
    /// Whether ranks sign in on a list.
    has_list: bool,
    /// Where the next roll call begins to look one by one.
    next_called: WorldRank,
    /// The ranks that have come since the last news.
    unannounced: Vec<u32>,
    next_news: u32,
}

pub(super) fn gather(
    keys: &mut Keys,
    own: &PeerInfo,
    identity: &Identity,
    wait: &mut Wait,
) -> Result<(Roster, JobKey), Error> {
    let attempt = Attempt { public_key: identity.public_key(), size: own.size };
    begin(keys, &attempt)?;
    let mut gathering = Gathering {
        has_list: keys.sign_in(&attempt, 0)?,
        keys,
        attempt,
        identity,
        key: JobKey::new()?,
        head: Head::default(),
        infos: vec![own.clone()],
        sealed: Vec::new(),
        next_called: WorldRank(0),
        unannounced: vec![0],
        next_news: 0,
    };
    match gathering.collect(wait) {
        Err(Error::Stopped) if gathering.keys.has(Key::Replaced(&attempt)).unwrap_or(false) => {
            return Err(Error::Usage("another process has joined as rank 0".into()));
        }
        outcome => outcome?,
    }
    gathering.publish()
}

/// Publishes a new attempt, and wakes the ranks that came early and found the last one.
fn begin(keys: &mut Keys, attempt: &Attempt) -> Result<(), Error> {
    let last = keys.last_attempt()?;
    keys.set(Key::Epoch, attempt)?;
    if let Some(last) = &last {
        keys.set(Key::Replaced(last), &())?;
        // Each piece of news but the last tells of at least one rank.
        let mut number = 0;
        while number <= last.size && keys.has(Key::News(last, number))? {
            number += 1;
        }
        keys.set(Key::News(last, number), &News::Replaced)?;
    }
    Ok(())
}

impl Gathering<'_, '_> {
    /// Blocks on the lowest ranks that it has not read. A store cannot wait for any one of several keys, so once the
    /// wait grows long, roll calls find out which of the ranks are holding it up.
    fn collect(&mut self, wait: &mut Wait) -> Result<(), Error> {
        let attempt = self.attempt;
        wait.missing = (1..attempt.size).map(WorldRank).collect();
        let mut roll_call_due = TICK / 2;
        while self.infos.len() < attempt.size as usize {
            let batch = (self.infos.len() as u32..attempt.size).take(BATCH);
            let batch: Vec<Key> = batch.map(|rank| Key::PeerInfo(&attempt, rank)).collect();
            if let Some(entries) = self.keys.await_step::<Entry>(&batch, wait)? {
                entries.into_iter().for_each(|entry| self.admit(entry));
                let read = self.infos.len();
                self.note_arrivals(&mut wait.missing, |rank| rank.index() < read);
                continue;
            }
            if wait.waited() >= roll_call_due {
                self.call_roll(&mut wait.missing)?;
                roll_call_due = wait.waited() + (wait.waited() / 8).clamp(TICK, MAX_PAUSE);
                if wait.missing.is_empty() {
                    continue;
                }
                self.announce_arrivals()?;
            }
            wait.check()?;
        }
        Ok(())
    }

    /// Takes the next rank's entry.
    fn admit(&mut self, entry: Entry) {
        let rank = self.infos.len() as u32;
        let pair = self.identity.pair_key(&self.attempt, rank, entry.public_key);
        if entry.is_signed_by(&pair) {
            self.sealed.push(pair.seal(&self.key));
            self.head
                .leaders
                .extend(entry.relay_port.map(|port| (rank, SocketAddr::new(entry.info.tcp.ip(), port))));
        } else {
            self.sealed.push(SealedKey::default());
            self.head.refused.push(WorldRank(rank));
        }
        self.infos.push(entry.info);
    }

    /// Takes the ranks that have come off `missing`, with a number of requests that does not depend on how many they are.
    fn call_roll(&mut self, missing: &mut Vec<WorldRank>) -> Result<(), Error> {
        // The blocking wait is for that very rank.
        if missing.len() == 1 {
            return Ok(());
        }
        if self.has_list {
            let present: HashSet<u32> = self.keys.present(&self.attempt)?.into_iter().collect();
            self.note_arrivals(missing, |rank| present.contains(&rank.0));
        }
        let (before, after) = missing.split_at(missing.partition_point(|&rank| rank < self.next_called));
        let mut found = HashSet::new();
        for &rank in after.iter().chain(before).take(if self.has_list { SPOT_CHECKS } else { BATCH }) {
            self.next_called = WorldRank(rank.0 + 1);
            if self.keys.has(Key::PeerInfo(&self.attempt, rank.0))? {
                found.insert(rank);
            }
        }
        self.note_arrivals(missing, |rank| found.contains(&rank));
        Ok(())
    }

    fn note_arrivals(&mut self, missing: &mut Vec<WorldRank>, has_come: impl Fn(WorldRank) -> bool) {
        self.unannounced.extend(missing.extract_if(.., |rank| has_come(*rank)).map(|rank| rank.0));
    }

    fn announce(&mut self, news: &News) -> Result<(), Error> {
        self.next_news += 1;
        self.keys.set(Key::News(&self.attempt, self.next_news - 1), news)
    }

    fn announce_arrivals(&mut self) -> Result<(), Error> {
        let mut ranks = std::mem::take(&mut self.unannounced);
        if ranks.is_empty() {
            return Ok(());
        }
        ranks.sort_unstable();
        let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[run.len() - 1] + 1);
        self.announce(&News::Arrived(runs.collect()))
    }

    fn publish(mut self) -> Result<(Roster, JobKey), Error> {
        // Such a job is about to be refused, and every rank needs the roster to say why.
        if !self.head.refused.is_empty() || self.infos.iter().any(|info| cannot_reach(info, &self.infos[0])) {
            self.head.leaders.clear();
        }
        let roster = Roster::new(&self.head, &self.infos)?;
        let signed = SignedRoster::new(&roster, &self.key, &self.sealed);
        self.keys.write_roster(&self.attempt, &signed)?;
        self.announce(&News::Ready(Summary {
            bytes: signed.0.len(),
            digest: blake3::hash(&signed.0).into(),
            first_relayed: self.head.leaders.get(FAN_OUT).map_or(u32::MAX, |&(rank, _)| rank),
        }))?;
        Ok((roster, self.key))
    }
}
