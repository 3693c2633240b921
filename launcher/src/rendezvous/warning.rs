//! Slurm's warning, kept until ranks have stopped on it. It may come while they start, or between two attempts.

use super::clock::Time;
use super::message::WARNING_LASTS;

#[derive(Default)]
pub struct Warning {
    until: Option<Time>,
    /// It has reached ranks of this attempt that call `should_stop`.
    is_delivered: bool,
}

impl Warning {
    pub fn new(is_delivered: bool, now: Time) -> Self {
        Self { until: Some(now + WARNING_LASTS), is_delivered }
    }

    pub fn note_start(&mut self) {
        self.is_delivered = false;
    }

    /// Ranks have stopped on notice. To warn their successors too would only restart the job again and again.
    pub fn note_stop(&mut self) {
        self.until = None;
    }

    /// The ranks call `should_stop`. Says whether to warn them now.
    pub fn deliver(&mut self, now: Time) -> bool {
        self.until.is_some_and(|until| now < until) && !std::mem::replace(&mut self.is_delivered, true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_attempt_gets_it_once_until_one_stops_or_it_is_old() {
        let now = Time::ZERO;
        assert!(!Warning::default().deliver(now) && !Warning::new(true, now).deliver(now));
        assert!(!Warning::new(false, now).deliver(now + WARNING_LASTS));
        let mut warning = Warning::new(false, now);
        for _ in 0..2 {
            assert!(warning.deliver(now) && !warning.deliver(now));
            warning.note_start();
        }
        warning.note_stop();
        assert!(!warning.deliver(now));
    }
}
