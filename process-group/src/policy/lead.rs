//! How many steps a host may be ahead of its device. All that it has launched must run before the job can stop.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// So many steps may always be queued, which keeps the device busy.
const STEPS: usize = 2;
/// And as many as the device has just finished in this time, so that short steps never wait.
const WINDOW: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Lead {
    /// How many launches had been made at the end of each step that is still queued.
    queued: VecDeque<u64>,
    launched: u64,
    finished_at: VecDeque<Instant>,
}

impl Lead {
    /// A step that has launched nothing does not count.
    pub fn handle_step(&mut self, launched: u64) {
        if launched > std::mem::replace(&mut self.launched, launched) {
            self.queued.push_back(launched);
        }
    }

    /// `running` is the launch that the device is at, if it has any left.
    pub fn is_too_long(&mut self, running: Option<u64>, now: Instant) -> bool {
        while self.queued.front().is_some_and(|&end| running.is_none_or(|running| running >= end)) {
            self.queued.pop_front();
            self.finished_at.push_back(now);
        }
        while self.finished_at.front().is_some_and(|&at| now - at > WINDOW) {
            self.finished_at.pop_front();
        }
        self.queued.len() > STEPS.max(self.finished_at.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The least and the most steps that are queued once a host that takes no time has settled.
    fn queued(step_ms: u64) -> (u64, u64) {
        let (mut lead, start, mut launched, mut seen) = (Lead::default(), Instant::now(), 0, Vec::new());
        for now_ms in 0..20_000 {
            let (finished, now) = (now_ms / step_ms, start + Duration::from_millis(now_ms));
            while !lead.is_too_long((finished < launched).then_some(finished), now) {
                launched += 1;
                lead.handle_step(launched);
            }
            seen.push(launched - finished);
        }
        let settled = &seen[10_000..];
        (*settled.iter().min().unwrap(), *settled.iter().max().unwrap())
    }

    #[test]
    fn a_host_is_three_steps_or_about_a_second_ahead_and_its_device_never_idles() {
        assert_eq!(queued(3000), (3, 3));
        let (least, most) = queued(10);
        assert!(least >= 100 && most <= 102, "{least} {most}");
    }

    #[test]
    fn calls_with_no_launch_between_them_never_wait() {
        let mut lead = Lead::default();
        (0..100).for_each(|_| lead.handle_step(1));
        assert!(!lead.is_too_long(Some(0), Instant::now()));
    }
}
