//! Rank 0's part: it begins an attempt, collects the peer infos, says who has come, and publishes the roster.

use std::net::SocketAddr;
use std::time::Duration;

use tpu_dist_collectives::WorldRank;

use super::keys::{Attempt, Entry, Key, Keys, Leaders, News, Roster, Summary};
use super::relay::FAN_OUT;
use super::wait::Wait;
use super::{PeerInfo, cannot_reach};
use crate::{Error, TICK, random};

/// How many peer infos are awaited and read in one request, and looked for in one step of a roll call.
const BATCH: usize = 256;
/// The longest pause between two roll calls, and so about the age of the list of missing ranks.
const MAX_PAUSE: Duration = Duration::from_secs(1);

struct Gathering<'a, 'b> {
    keys: &'a mut Keys<'b>,
    attempt: Attempt,
    entries: Vec<Option<Entry>>,
    /// The ranks that have come since the last news.
    unannounced: Vec<u32>,
    next_news: u32,
}

pub(super) fn gather(keys: &mut Keys, own: &PeerInfo, wait: &mut Wait) -> Result<(Attempt, Roster), Error> {
    let attempt = begin(keys, own.size)?;
    let mut entries = vec![Some(Entry { info: own.clone(), relay_port: None })];
    entries.resize_with(own.size as usize, || None);
    let mut gathering = Gathering { keys, attempt, entries, unannounced: vec![0], next_news: 0 };
    match gathering.collect(wait) {
        Err(Error::Stopped) if gathering.keys.has(Key::Replaced(&attempt)).unwrap_or(false) => {
            return Err(Error::Usage("another process has joined as rank 0".into()));
        }
        outcome => outcome?,
    }
    Ok((attempt, gathering.publish()?))
}

/// Publishes a new attempt, and wakes the ranks that came early and found the last one.
fn begin(keys: &mut Keys, size: u32) -> Result<Attempt, Error> {
    let (last, attempt) = (keys.last_attempt()?, Attempt { epoch: random()?, size });
    keys.set(Key::Epoch, &attempt)?;
    if let Some(last) = &last {
        keys.set(Key::Replaced(last), &())?;
        // Each piece of news but the last tells of at least one rank.
        let mut number = 0;
        while number <= last.size && keys.has(Key::News(last, number))? {
            number += 1;
        }
        keys.set(Key::News(last, number), &News::Replaced)?;
    }
    Ok(attempt)
}

impl Gathering<'_, '_> {
    /// Blocks on the lowest missing ranks. A store cannot wait for any one of several keys, so once the wait
    /// grows long, roll calls find out which of the ranks are holding it up.
    fn collect(&mut self, wait: &mut Wait) -> Result<(), Error> {
        let attempt = self.attempt;
        wait.missing = (1..attempt.size).map(WorldRank).collect();
        let (mut roll_call_due, mut next_called) = (TICK / 2, WorldRank(0));
        while !wait.missing.is_empty() {
            let batch = &wait.missing[..wait.missing.len().min(BATCH)];
            let infos: Vec<Key> = batch.iter().map(|rank| Key::PeerInfo(&attempt, rank.0)).collect();
            if let Some(entries) = self.keys.await_step(&infos, wait)? {
                wait.missing
                    .drain(..infos.len())
                    .zip(entries)
                    .for_each(|(rank, entry)| self.add(rank, entry));
                continue;
            }
            if wait.waited() >= roll_call_due {
                next_called = self.call_roll(&mut wait.missing, next_called)?;
                if wait.missing.is_empty() {
                    break;
                }
                let is_over = next_called == WorldRank(0);
                let pause = if is_over { (wait.waited() / 8).clamp(TICK, MAX_PAUSE) } else { TICK };
                roll_call_due = wait.waited() + pause;
                if is_over {
                    self.announce_arrivals()?;
                }
            }
            wait.check()?;
        }
        Ok(())
    }

    /// Looks for a batch of the `missing` ranks from `first` on. Gives the next one, or rank 0 after the last.
    fn call_roll(&mut self, missing: &mut Vec<WorldRank>, first: WorldRank) -> Result<WorldRank, Error> {
        // The blocking wait is for that very rank.
        if missing.len() == 1 {
            return Ok(WorldRank(0));
        }
        let rest = &missing[missing.partition_point(|&rank| rank < first)..];
        for &rank in rest.iter().take(BATCH) {
            if let Some(entry) = self.keys.get(Key::PeerInfo(&self.attempt, rank.0))? {
                self.add(rank, entry);
            }
        }
        let next = rest.get(BATCH).copied().unwrap_or(WorldRank(0));
        missing.retain(|rank| self.entries[rank.index()].is_none());
        Ok(next)
    }

    fn add(&mut self, rank: WorldRank, entry: Entry) {
        self.entries[rank.index()] = Some(entry);
        self.unannounced.push(rank.0);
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

    fn publish(mut self) -> Result<Roster, Error> {
        let (mut leaders, mut infos) = (Leaders::new(), Vec::new());
        for (rank, Entry { info, relay_port }) in (0..).zip(self.entries.drain(..).flatten()) {
            leaders.extend(relay_port.map(|port| (rank, SocketAddr::new(info.tcp.ip(), port))));
            infos.push(info);
        }
        // Such a job is about to be refused, and every rank needs the roster to say why.
        if infos.iter().any(|info| cannot_reach(info, &infos[0])) {
            leaders.clear();
        }
        let roster = Roster::new(&leaders, &infos)?;
        self.keys.write_roster(&self.attempt, &roster)?;
        self.announce(&News::Ready(Summary {
            bytes: roster.0.len(),
            digest: blake3::hash(&roster.0).into(),
            first_relayed: leaders.get(FAN_OUT).map_or(u32::MAX, |&(rank, _)| rank),
        }))?;
        Ok(roster)
    }
}
