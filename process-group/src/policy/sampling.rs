//! Which launches are timed. Timing one takes an event, which costs more than a small launch does.
//!
//! Each of the rest is taken to be like the last of its kind that were timed.

/// A call that follows this much time on the host is always timed, and others in proportion.
const PERIOD_US: u64 = 300_000;
/// The same for a call that waited for so long when it was last timed. That cost falls on a rank with time to spare.
const WAIT_PERIOD_US: u64 = 60_000;
const STRATA: usize = 256;

/// For how long the device was busy with earlier work after a call, and then in the call itself.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Times {
    pub computed_us: u64,
    pub waited_us: u64,
}

/// Calls that are alike, and that follow calls that are alike. So a step's first call has a stratum of its own.
#[derive(Clone, Copy)]
struct Stratum {
    credit_us: u64,
    /// The newest first.
    timed: [Times; 2],
}

/// What becomes of a launch.
#[derive(Clone, Copy, Debug)]
pub enum Choice {
    /// It is timed, for the stratum of this number.
    Time(usize),
    Assume(Times),
}

pub struct Sampler {
    strata: Box<[Stratum; STRATA]>,
    /// The hash and the time of the last call.
    last: (u64, u64),
}

impl Default for Sampler {
    fn default() -> Self {
        // Nothing is known of a new stratum, so its first two calls are timed.
        let new = Stratum { credit_us: 2 * PERIOD_US, timed: Default::default() };
        Self { strata: Box::new([new; STRATA]), last: (0, 0) }
    }
}

impl Sampler {
    /// `hash` is equal for calls that are alike.
    pub fn handle_call(&mut self, hash: u64, is_wanted: bool, now_us: u64) -> Choice {
        let (before, then_us) = std::mem::replace(&mut self.last, (hash, now_us));
        let index = (hash ^ before.rotate_left(17)) as usize % STRATA;
        let Stratum { credit_us, timed: [last, older] } = &mut self.strata[index];
        let earned = now_us.saturating_sub(then_us) + last.waited_us * (PERIOD_US / WAIT_PERIOD_US);
        *credit_us += earned.min(PERIOD_US);
        if *credit_us >= PERIOD_US || is_wanted {
            *credit_us = credit_us.saturating_sub(PERIOD_US);
            return Choice::Time(index);
        }
        // The lesser, so that a pause is not taken to repeat.
        let computed_us = last.computed_us.min(older.computed_us);
        Choice::Assume(Times { computed_us, waited_us: last.waited_us.min(older.waited_us) })
    }

    pub fn handle_timed(&mut self, stratum: usize, times: Times) {
        let timed = &mut self.strata[stratum].timed;
        *timed = [times, timed[0]];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each of a step's calls is timed, and its wait in all.
    fn run(steps: u64, calls: &[(u64, u64)]) -> Vec<(u64, u64)> {
        let (mut sampler, mut now, mut totals) = (Sampler::default(), 0, vec![(0, 0); calls.len()]);
        for (index, &(gap_us, waited_us)) in (0..steps).flat_map(|_| calls.iter().enumerate()) {
            now += gap_us;
            let (timed, total_us) = &mut totals[index];
            match sampler.handle_call(index as u64 + 1, false, now) {
                Choice::Time(stratum) => {
                    sampler.handle_timed(stratum, Times { computed_us: 0, waited_us });
                    (*timed, *total_us) = (*timed + 1, *total_us + waited_us);
                }
                Choice::Assume(times) => *total_us += times.waited_us,
            }
        }
        totals
    }

    #[test]
    fn small_calls_are_seldom_timed_and_still_all_counted() {
        let [(timed, total_us)] = run(100_000, &[(50, 10)])[..] else { unreachable!() };
        assert!(timed < 40 && total_us == 1_000_000, "{timed} {total_us}");
    }

    #[test]
    fn a_call_that_waits_long_is_always_timed_though_it_follows_at_once() {
        let totals = run(1000, &[(1000, 10), (50, 70_000)]);
        assert!(totals[0].0 < 10 && totals[1] == (1000, 70_000_000), "{totals:?}");
    }
}
