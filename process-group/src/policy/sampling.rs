//! Which launches are timed. Timing one takes an event, which costs more than a small launch does.

/// A call that follows this much time on the host is always timed, and others in proportion.
const PERIOD_US: u64 = 100_000;
/// The same for a call that waited for so long when it was last timed. That cost falls on a rank with time to spare.
const WAIT_PERIOD_US: u64 = 20_000;
const STRATA: usize = 256;

/// Calls that are alike, and that follow calls that are alike. So a step's first call has a stratum of its own.
#[derive(Clone, Copy)]
struct Stratum {
    credit_us: u64,
    untimed: u64,
    last_wait_us: u64,
}

/// A launch that is to be timed.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    stratum: usize,
    /// How many calls it stands for.
    pub weight: u64,
}

pub struct Sampler {
    strata: Box<[Stratum; STRATA]>,
    /// The hash and the time of the last call.
    last: (u64, u64),
}

impl Default for Sampler {
    fn default() -> Self {
        // Nothing is known of a new stratum's wait, so its first call is timed.
        let new = Stratum { credit_us: PERIOD_US, untimed: 0, last_wait_us: 0 };
        Self { strata: Box::new([new; STRATA]), last: (0, 0) }
    }
}

impl Sampler {
    /// `hash` is equal for calls that are alike.
    pub fn handle_call(&mut self, hash: u64, is_wanted: bool, now_us: u64) -> Option<Sample> {
        let (before, then_us) = std::mem::replace(&mut self.last, (hash, now_us));
        let index = (hash ^ before.rotate_left(17)) as usize % STRATA;
        let stratum = &mut self.strata[index];
        let earned = now_us.saturating_sub(then_us) + stratum.last_wait_us * (PERIOD_US / WAIT_PERIOD_US);
        stratum.credit_us += earned.min(PERIOD_US);
        stratum.untimed += 1;
        if stratum.credit_us < PERIOD_US && !is_wanted {
            return None;
        }
        stratum.credit_us = stratum.credit_us.saturating_sub(PERIOD_US);
        Some(Sample { stratum: index, weight: std::mem::take(&mut stratum.untimed) })
    }

    pub fn handle_wait(&mut self, sample: Sample, wait_us: u64) {
        self.strata[sample.stratum].last_wait_us = wait_us;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each of a step's calls is timed, and for how many calls that stands.
    fn run(steps: u64, calls: &[(u64, u64)]) -> Vec<(u64, u64)> {
        let (mut sampler, mut now, mut counts) = (Sampler::default(), 0, vec![(0, 0); calls.len()]);
        for (index, &(gap_us, wait_us)) in (0..steps).flat_map(|_| calls.iter().enumerate()) {
            now += gap_us;
            if let Some(sample) = sampler.handle_call(index as u64 + 1, false, now) {
                sampler.handle_wait(sample, wait_us);
                counts[index] = (counts[index].0 + 1, counts[index].1 + sample.weight);
            }
        }
        counts
    }

    #[test]
    fn small_calls_are_seldom_timed_and_still_all_counted() {
        let [(timed, counted)] = run(100_000, &[(50, 10)])[..] else { unreachable!() };
        assert!(timed < 110 && counted > 98_900, "{timed} {counted}");
    }

    #[test]
    fn a_call_that_waits_long_is_always_timed_though_it_follows_at_once() {
        let counts = run(1000, &[(1000, 10), (50, 30_000)]);
        assert!(counts[0].0 < 20 && counts[1] == (1000, 1000), "{counts:?}");
    }
}
