//! How much of its time a rank spends waiting for the others, and which ranks wait so much less that they are late.
//!
//! A rank needs only its own clock for this, and nothing tells it where a step begins. So it looks back over 16, 32,
//! 64 and more calls, and cuts each *history* into 16 parts. A pause falls into one part; a straggler shows in nearly all.
//!
//! Waiting is not yet a cost. A rank that once fell half a step behind stays there, and the others' collectives wait for
//! it while their hosts prepare the next step. Only time in which the host is idle too could be saved.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use crate::policy::sampling::Times;

const PARTS: usize = 16;
/// So many parts at either extreme are taken for pauses.
const PAUSES: usize = 3;
/// The longest history has parts of 2^23 calls.
const LEVELS: usize = 24;
/// A shorter history shows only how the operating system has shared out its cores.
const SHORTEST_US: u64 = 1_000_000;
/// A longer one is left out, unless there is no other.
const LONGEST_US: u64 = 3_600_000_000;
/// The least share of the job's time for which a rank is named.
const LEAST_COST: f32 = 0.08;
/// By how much it must have waited less in all parts but the pauses.
const MARGIN: f32 = 0.03;
/// A device that is this busy sets the pace, whatever its host does.
const NEVER_IDLE: f32 = 0.9;
/// A host that is this idle is not what holds its rank back.
const HELD_BY_DEVICE: f32 = 0.25;
/// Ranks that nothing holds back are known by making their calls in this much less time.
const RUNNING_AHEAD: f32 = 0.15;

/// A rank's totals at the start of a call.
#[derive(Clone, Copy, Default)]
struct Totals {
    at_us: u64,
    waited_us: u64,
    computed_us: u64,
    idle_us: u64,
    /// A bit for each kind of call since the totals before these.
    kinds: u64,
}

#[derive(Default)]
struct Level {
    totals: VecDeque<Totals>,
    kinds: u64,
}

/// One rank's account of its time. A call costs it two steps on average, and its size is fixed.
#[derive(Default)]
pub struct Pace {
    calls: u64,
    first_call_us: u64,
    waited_us: u64,
    /// Time for which a call was made, and the device had yet to come to it.
    computed_us: u64,
    /// The end of the latest wait. Waits that overlap count once.
    waited_until_us: u64,
    /// The nth has the totals at every 2^n calls.
    levels: [Level; LEVELS],
}

/// The shares of its time that a rank spent in the parts of one history.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct History {
    calls: u64,
    /// Ranks are compared only if this is equal: a pipeline's stages are meant to wait for different times.
    kinds: u64,
    /// The least, the median and the most that it waited, but for pauses.
    waited: [f32; 3],
    /// The median for which its device was behind its host.
    computed: f32,
    /// The median for which its host waited, for the device or for other ranks.
    idle: f32,
    /// The length of the parts together, but for pauses.
    seconds: f32,
}

/// What makes a rank late.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Slow {
    Host,
    Device,
}

/// A rank that is steadily late.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Straggler {
    pub rank: WorldRank,
    pub slow: Slow,
    /// The share of their time that the others wait for it.
    pub cost: f32,
    /// Over how many of the latest calls.
    pub calls: u64,
}

impl History {
    /// The share of its time that the rank would save if nobody were late.
    fn spare(&self) -> f32 {
        self.waited[1].min(self.idle)
    }
}

impl Pace {
    /// `idle_us` is how long the host has waited so far.
    pub fn handle_call(&mut self, now_us: u64, idle_us: u64) {
        let (waited_us, computed_us) = (self.waited_us, self.computed_us);
        if self.calls == 0 {
            self.first_call_us = now_us;
        }
        let mut kinds = 0;
        for level in self.levels.iter_mut().take(self.calls.trailing_zeros() as usize + 1) {
            kinds |= std::mem::take(&mut level.kinds);
            if level.totals.len() > PARTS {
                level.totals.pop_front();
            }
            level.totals.push_back(Totals { at_us: now_us, waited_us, computed_us, idle_us, kinds });
        }
        if let Some(next) = self.levels.get_mut(self.calls.trailing_zeros() as usize + 1) {
            next.kinds |= kinds;
        }
        self.calls += 1;
    }

    /// `hash` is equal for calls that are alike.
    pub fn handle_kind(&mut self, hash: u64) {
        self.levels[0].kinds |= 1 << (hash % 64);
    }

    /// Notes a wait, and gives the time that it adds.
    pub fn handle_wait(&mut self, from_us: u64, until_us: u64) -> u64 {
        let new = until_us.saturating_sub(from_us.max(self.waited_until_us));
        self.waited_until_us = self.waited_until_us.max(until_us);
        self.waited_us += new;
        new
    }

    /// The same for a call that was held up by this rank's own device.
    pub fn handle_compute(&mut self, from_us: u64, until_us: u64) -> u64 {
        let new = until_us.saturating_sub(from_us.max(self.waited_until_us));
        self.computed_us += new;
        new
    }

    /// Notes a launch that was not timed, and gives the wait that it adds.
    pub fn handle_assumed(&mut self, times: Times, now_us: u64) -> u64 {
        // Timing a tiny launch takes longer than the launch, and the waits cannot be more than all the time.
        let new = times.waited_us.min(now_us.saturating_sub(self.first_call_us + self.waited_us));
        self.waited_us += new;
        self.computed_us += times.computed_us;
        new
    }

    /// Shortest first.
    pub fn histories(&self) -> Vec<History> {
        let mut histories = Vec::new();
        for (number, Level { totals, .. }) in self.levels.iter().enumerate() {
            let Some(last) = totals.get(PARTS) else { break };
            let span_us = last.at_us.saturating_sub(totals[0].at_us);
            if span_us > LONGEST_US && !histories.is_empty() {
                break;
            }
            let mut lengths: [u64; PARTS] =
                std::array::from_fn(|part| totals[part + 1].at_us.saturating_sub(totals[part].at_us));
            lengths.sort_unstable();
            let shares = |spent: fn(&Totals) -> u64| {
                let mut parts: [f32; PARTS] = std::array::from_fn(|part| {
                    let (from, to) = (&totals[part], &totals[part + 1]);
                    let length = to.at_us.saturating_sub(from.at_us).max(1);
                    (spent(to).saturating_sub(spent(from)) as f32 / length as f32).min(1.0)
                });
                parts.sort_unstable_by(f32::total_cmp);
                parts
            };
            // A pause must not make a history seem long enough.
            if lengths[PARTS / 2] * PARTS as u64 >= SHORTEST_US {
                let waited = shares(|totals| totals.waited_us);
                histories.push(History {
                    calls: (PARTS as u64) << number,
                    kinds: totals.iter().skip(1).fold(0, |kinds, totals| kinds | totals.kinds),
                    waited: [PAUSES, PARTS / 2, PARTS - 1 - PAUSES].map(|place| waited[place]),
                    computed: shares(|totals| totals.computed_us)[PARTS / 2],
                    idle: shares(|totals| totals.idle_us)[PARTS / 2],
                    seconds: lengths[..PARTS - PAUSES].iter().sum::<u64>() as f32 / 1e6,
                });
            }
        }
        histories
    }
}

/// The histories of a job's ranks, side by side.
#[derive(Default)]
pub struct Paces(BTreeMap<(u64, u64), Vec<(WorldRank, History)>>);

impl Paces {
    pub fn add(&mut self, rank: WorldRank, histories: &[History]) {
        for history in histories.iter().take(LEVELS) {
            self.0.entry((history.calls, history.kinds)).or_default().push((rank, *history));
        }
    }

    /// Whether any two ranks have run for long enough to be compared.
    pub fn can_tell(&self) -> bool {
        self.0.values().any(|peers| peers.len() > 1)
    }

    /// The ranks that have no other to be compared with.
    pub fn incomparable(&self) -> Vec<WorldRank> {
        let ranks = |is_alone: bool| -> BTreeSet<_> {
            let sets = self.0.values().filter(|peers| (peers.len() == 1) == is_alone);
            sets.flatten().map(|&(rank, _)| rank).collect()
        };
        ranks(true).difference(&ranks(false)).copied().collect()
    }

    /// The costliest first. Each is judged by the longest history in which it is late.
    pub fn stragglers(&self) -> Vec<Straggler> {
        let mut found = BTreeMap::new();
        for peers in self.0.values() {
            // The upper median, so that half of the ranks can be late.
            let usual = |value: fn(&History) -> f32| {
                let mut values: Vec<_> = peers.iter().map(|(_, history)| value(history)).collect();
                *values.select_nth_unstable_by(peers.len() / 2, f32::total_cmp).1
            };
            let (least, median) = (usual(|peer| peer.waited[0]), usual(|peer| peer.waited[1]));
            let computed = -usual(|peer| -peer.computed);
            let (spare, seconds) = (usual(History::spare), -usual(|peer| -peer.seconds));
            for &(rank, own) in peers {
                let lateness = median - own.waited[1];
                let cost = match 1.0 - seconds / own.seconds {
                    // The others only fill their queues sooner, and their shares are of another time.
                    lead if lead >= RUNNING_AHEAD && own.idle >= HELD_BY_DEVICE => 0.0,
                    lead if lead >= RUNNING_AHEAD => lead.max(spare - own.spare()),
                    _ if own.computed + own.waited[1] >= NEVER_IDLE => lateness,
                    _ => spare - own.spare(),
                };
                if cost >= LEAST_COST && least - own.waited[2] >= MARGIN {
                    let slow =
                        if own.computed - computed > lateness / 2.0 { Slow::Device } else { Slow::Host };
                    found.insert(rank, Straggler { rank, slow, cost, calls: own.calls });
                }
            }
        }
        let mut found: Vec<_> = found.into_values().collect();
        found.sort_by(|a, b| b.cost.total_cmp(&a.cost));
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ranks that meet `calls` times in a step. `work` gives a rank's host and device time before a step's first call.
    fn run(ranks: u32, steps: u64, calls: u64, mut work: impl FnMut(u32, u64) -> (u64, u64)) -> Paces {
        let (mut paces, mut now): (Vec<_>, _) = ((0..ranks).map(|_| Pace::default()).collect(), 0);
        let mut idle = vec![0; ranks as usize];
        for (step, call) in (0..steps).flat_map(|step| (0..calls).map(move |call| (step, call))) {
            let times: Vec<_> =
                (0..ranks).map(|rank| if call == 0 { work(rank, step) } else { (100, 0) }).collect();
            let end = now + times.iter().map(|(host, device)| host + device).max().unwrap() + 50;
            for ((pace, idle), (host, device)) in paces.iter_mut().zip(&mut idle).zip(times) {
                pace.handle_call(now + host, *idle);
                *idle += end - now - host;
                pace.handle_kind(call);
                pace.handle_compute(now + host, now + host + device);
                pace.handle_wait(now + host + device, end);
            }
            now = end;
        }
        let mut all = Paces::default();
        (0..).zip(&paces).for_each(|(rank, pace)| all.add(WorldRank(rank), &pace.histories()));
        all
    }

    fn named(paces: &Paces) -> Vec<(u32, Slow)> {
        paces.stragglers().iter().map(|straggler| (straggler.rank.0, straggler.slow)).collect()
    }

    #[test]
    fn a_rank_that_turns_slow_is_named_within_50_steps_beside_a_pause() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (ranks, calls, before) = (random.u32(2..9), random.u64(1..40), random.u64(0..300));
            let (pause, on_device) = (before + random.u64(0..50), random.bool());
            let paces = run(ranks, before + 50, calls, |rank, step| {
                let (jitter, extra) = (random.u64(0..5_000), 30_000 * u64::from(rank == 1 && step >= before));
                let host = 100_000 + jitter + 20_000_000 * u64::from((rank, step) == (0, pause));
                if on_device { (host, extra) } else { (host + extra, 0) }
            });
            assert_eq!(named(&paces), [(1, if on_device { Slow::Device } else { Slow::Host })]);
            assert!((paces.stragglers()[0].cost - 0.3 / 1.35).abs() < 0.05, "{:?}", paces.stragglers());
        }
    }

    #[test]
    fn jitter_and_pauses_name_nobody() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..500 {
            let (ranks, calls, steps) = (random.u32(2..9), random.u64(1..8), random.u64(40..400));
            let paces = run(ranks, steps, calls, |rank, step| {
                (100_000 + random.u64(0..50_000) + 5_000_000 * u64::from(rank == 0 && step % 100 == 9), 0)
            });
            assert!(paces.can_tell());
            assert_eq!(named(&paces), []);
        }
    }

    #[test]
    fn half_of_the_ranks_can_be_late_and_the_costliest_comes_first() {
        let paces = run(4, 100, 3, |rank, _| ([100_000, 130_000, 100_000, 160_000][rank as usize], 0));
        assert_eq!(named(&paces), [(3, Slow::Host), (1, Slow::Host)]);
    }

    #[test]
    fn ranks_that_make_other_calls_are_not_compared() {
        let paces = run(2, 50, 1, |rank, _| (100_000 + 100_000 * u64::from(rank), 0));
        let mut stages = Paces::default();
        for (rank, history) in paces.0.values().flatten() {
            stages.add(*rank, &[History { kinds: rank.0.into(), ..*history }]);
        }
        assert_eq!((named(&paces).len(), named(&stages).len(), stages.can_tell()), (1, 0, false));
        assert_eq!((paces.incomparable().len(), stages.incomparable().len()), (0, 2));
    }

    /// Rank 0 starts a collective every 100 ms and never reads its result. Rank 1 is `behind` it.
    fn unread(behind: impl Fn(u64) -> u64) -> Paces {
        let (mut paces, mut all) = ([Pace::default(), Pace::default()], Paces::default());
        for step in 0..50 {
            let calls = [100_000 * step, 100_000 * step + behind(step)];
            for (pace, call) in paces.iter_mut().zip(calls) {
                pace.handle_call(call, 0);
                pace.handle_wait(call, calls[1] + 50);
            }
        }
        (0..).zip(&paces).for_each(|(rank, pace)| all.add(WorldRank(rank), &pace.histories()));
        all
    }

    #[test]
    fn a_rank_that_stays_behind_costs_nothing_and_one_that_falls_behind_does() {
        assert_eq!(named(&unread(|_| 60_000)), []);
        let [Straggler { rank, cost, .. }] = unread(|step| 30_000 * step).stragglers()[..] else { panic!() };
        assert!(rank.0 == 1 && (cost - 0.3 / 1.3).abs() < 0.01, "{cost}");
    }

    #[test]
    fn a_rank_that_reads_its_results_is_not_late_beside_one_that_runs_ahead() {
        let history = |waited, idle, seconds| History {
            calls: 16,
            kinds: 0,
            waited: [waited; 3],
            computed: 0.95,
            idle,
            seconds,
        };
        let mut paces = Paces::default();
        paces.add(WorldRank(0), &[history(0.05, 0.7, 4.0)]);
        paces.add(WorldRank(1), &[history(0.2, 0.0, 1.0)]);
        assert_eq!(named(&paces), []);
    }

    #[test]
    fn waits_that_overlap_count_once() {
        let mut pace = Pace::default();
        assert_eq!([(0, 10), (5, 12), (6, 7)].map(|(from, until)| pace.handle_wait(from, until)), [10, 2, 0]);
    }
}
