//! The call of `should_stop` at which all ranks stop. Until there is a notice, it takes no message.
//!
//! A rank that has a notice, or is asked by one that has, *holds*: it says how many calls it has answered, and answers
//! no more until it knows the decision. That is the call after the highest of those counts, which no rank has passed.

/// One rank's part.
#[derive(Default)]
pub struct Stop {
    /// The number of the last call that it has answered.
    answered: u64,
    is_held: bool,
    decision: Option<u64>,
}

/// What a rank knows of the decision.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Standing {
    Answered(u64),
    Decided(u64),
}

/// Survivors of a loss may be a call apart, so their calls are numbered afresh, above all earlier ones.
const CALLS_PER_SHRINK: u64 = 1 << 40;

impl Stop {
    /// The answer to the next call, or `None` while it is held. `lost` counts the ranks that the job has gone on without.
    pub fn handle_call(&mut self, lost: u32) -> Option<bool> {
        if self.is_held && self.decision.is_none() {
            return None;
        }
        self.answered = self.answered.max(u64::from(lost) * CALLS_PER_SHRINK) + 1;
        Some(self.decision.is_some_and(|call| self.answered >= call))
    }

    pub fn hold(&mut self) -> Standing {
        self.is_held = true;
        self.decision.map_or(Standing::Answered(self.answered), Standing::Decided)
    }

    pub fn handle_decision(&mut self, call: u64) {
        self.decision.get_or_insert(call);
    }

    pub fn is_held(&self) -> bool {
        self.is_held
    }

    pub fn is_decided(&self) -> bool {
        self.decision.is_some()
    }
}

/// The decision, from the standing of every rank that is left. One that some rank has already heard stays.
pub fn decide(standings: impl IntoIterator<Item = Standing>) -> u64 {
    let mut next = 1;
    for standing in standings {
        match standing {
            Standing::Decided(call) => return call,
            Standing::Answered(count) => next = next.max(count + 1),
        }
    }
    next
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_stop_at_one_call_however_calls_questions_and_decisions_interleave() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let size = random.usize(1..7);
            let mut ranks: Vec<_> = (0..size).map(|_| (Stop::default(), 0, false)).collect();
            // What each of several askers has heard so far, and the decisions on their way.
            let mut askers: Vec<Vec<Standing>> = vec![Vec::new(); random.usize(1..4)];
            let (mut news, quiet) = (Vec::new(), random.u32(0..50));
            for turn in 0.. {
                match random.u8(0..4) {
                    0 if turn > quiet => {
                        let asker = random.usize(0..askers.len());
                        let heard = &mut askers[asker];
                        if let Some((stop, ..)) =
                            ranks.get_mut((asker + heard.len()) % size).filter(|_| heard.len() < size)
                        {
                            heard.push(stop.hold());
                            if heard.len() == size {
                                news.extend((0..size).map(|rank| (rank, decide(heard.iter().copied()))));
                            }
                        }
                    }
                    1 if !news.is_empty() => {
                        let (rank, call) = news.swap_remove(random.usize(0..news.len()));
                        ranks[rank].0.handle_decision(call);
                    }
                    _ => {
                        let (stop, calls, has_stopped) = &mut ranks[random.usize(0..size)];
                        if !*has_stopped && let Some(answer) = stop.handle_call(0) {
                            assert!(turn > quiet || !answer);
                            (*calls, *has_stopped) = (*calls + 1, answer);
                        }
                    }
                }
                if ranks.iter().all(|rank| rank.2) {
                    break;
                }
                assert!(turn < 100_000, "seed {seed}");
            }
            assert!(ranks.iter().all(|rank| rank.1 == ranks[0].1), "seed {seed}");
        }
    }

    #[test]
    fn survivors_that_were_a_call_apart_stop_together() {
        let mut ranks = [Stop::default(), Stop::default()];
        ranks[0].handle_call(0);
        ranks.iter_mut().for_each(|rank| _ = rank.handle_call(1));
        let call = decide(ranks.iter_mut().map(Stop::hold));
        ranks.iter_mut().for_each(|rank| rank.handle_decision(call));
        assert_eq!(ranks.map(|mut rank| rank.handle_call(1)), [Some(true); 2]);
    }
}
