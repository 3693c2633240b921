//! Whether a failure is worth a restart, and how long that waits.

use std::time::Duration;

use super::message::{Failure, UNCAUGHT, Verdict};
use super::outcome::Outcome;

/// The first restart does not wait. The second waits this long, and each further one twice as long as the last.
const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(60);
/// An attempt that ran this long was healthy.
const HEALTHY_RUN: Duration = Duration::from_secs(600);
const SYNTAX_ERRORS: [&str; 3] = ["SyntaxError", "IndentationError", "TabError"];
/// Parts of the names of exceptions that come from the network or a peer, and may pass.
const TRANSIENT: [&str; 9] = [
    "DistNetworkError",
    "DistStoreError",
    "DistBackendError",
    "DistError",
    "Rendezvous",
    "Timeout",
    "Connection",
    "BrokenPipe",
    "gaierror",
];

#[derive(Default)]
pub struct Policy {
    /// `--no-restart-on`.
    final_codes: Vec<i32>,
    /// What ended the last attempt, if that was before its first collective.
    early_exception: Option<Exception>,
    next_delay: Duration,
}

impl Policy {
    pub fn new(final_codes: Vec<i32>) -> Self {
        Self { final_codes, ..Self::default() }
    }

    /// Why a restart would not help. Call it once for each failed attempt, which `ran` so long. If the host that
    /// caused it `gives_way` to a spare, the same exception may not come again.
    pub fn objection(
        &mut self,
        verdict: &Verdict,
        outcome: &Outcome,
        ran: Duration,
        gives_way: bool,
    ) -> Option<String> {
        let previous = self.early_exception.take();
        if let Some(why) = self.listed_code(verdict) {
            return Some(why);
        }
        // Only `tpu_dist` counts its calls. Workers that met through another backend, or ran long, have begun.
        let may_have_begun = !outcome.has_joined && (outcome.has_used_store || ran >= HEALTHY_RUN);
        let root = verdict.failures.first().filter(|_| !outcome.has_called && !may_have_begun)?;
        let exception = Exception::of(root)?;
        if exception.is_of_compiler() {
            return Some("the script does not compile".to_owned());
        }
        self.early_exception = Some(exception).filter(|exception| exception.is_lasting(root));
        (self.early_exception.is_some() && self.early_exception == previous && !gives_way)
            .then(|| "it failed twice in the same way before its first collective".to_owned())
    }

    /// An attempt that `ran` so long was stopped with no failure.
    pub fn note_no_failure(&mut self, ran: Duration) {
        self.early_exception = None;
        if ran >= HEALTHY_RUN {
            self.next_delay = Duration::ZERO;
        }
    }

    pub fn listed_code(&self, verdict: &Verdict) -> Option<String> {
        let mut own_failures = verdict.failures.iter().filter(|failure| failure.blame.is_none());
        let failure = own_failures.find(|failure| self.final_codes.contains(&failure.code))?;
        Some(format!("--no-restart-on names code {}", failure.code))
    }

    pub fn next_delay(&mut self, ran: Duration) -> Duration {
        let delay = if ran >= HEALTHY_RUN { Duration::ZERO } else { self.next_delay };
        self.next_delay = (delay * 2).clamp(FIRST_DELAY, LONGEST_DELAY);
        delay
    }
}

/// The Python exception that ended a worker.
#[derive(PartialEq)]
struct Exception {
    /// `ValueError: no such model`.
    line: String,
    /// `File "train.py", line 3, in main`. The compiler's own errors name no function, and some no place.
    place: Option<String>,
}

impl Exception {
    fn of(failure: &Failure) -> Option<Self> {
        let lines: Vec<_> = failure.trace.lines().filter(|line| !line.trim().is_empty()).collect();
        let place = lines.iter().rposition(|line| line.starts_with("  File \""));
        let line = match place {
            Some(at) => lines[at..].iter().find(|line| !line.starts_with(' ')),
            None => lines.last(),
        };
        let (line, place) = (line?.to_string(), place.map(|at| lines[at].trim().to_owned()));
        (failure.code == UNCAUGHT).then_some(Self { line, place })
    }

    fn name(&self) -> &str {
        self.line.split(':').next().unwrap_or_default()
    }

    /// `eval` and `ast` raise these too, about data, which they name as `<string>` or the like.
    fn is_of_compiler(&self) -> bool {
        let is_source = |place: &String| !place.starts_with("File \"<") && !place.contains(", in ");
        SYNTAX_ERRORS.contains(&self.name()) && self.place.as_ref().is_none_or(is_source)
    }

    fn is_lasting(&self, failure: &Failure) -> bool {
        let is_of_meeting = failure.trace.contains(", in init_process_group\n")
            && ["RuntimeError", "OSError"].contains(&self.name());
        let is_transient = is_of_meeting || TRANSIENT.iter().any(|part| self.name().contains(part));
        self.place.is_some() && failure.blame.is_none() && !is_transient
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(code: i32, trace: &str) -> Verdict {
        let failure = Failure {
            rank: 0,
            local_rank: 0,
            host: String::new(),
            pid: None,
            how: String::new(),
            code,
            at: Duration::ZERO,
            message: String::new(),
            trace: trace.to_owned(),
            blame: None,
            is_after_notice: false,
        };
        Verdict { failures: vec![failure], ..Verdict::default() }
    }

    fn raised(function: &str, line: &str) -> String {
        format!(
            "Traceback (most recent call last):\n  File \"a.py\", line 3, in {function}\n    f()\n{line}\n"
        )
    }

    /// Of three equal failures, the number of the first that is not restarted.
    fn last_attempt(verdict: &Verdict, outcome: &Outcome, ran: Duration) -> Option<u32> {
        let mut policy = Policy::new(vec![42]);
        (1..=3).find(|_| policy.objection(verdict, outcome, ran, false).is_some())
    }

    #[test]
    fn only_what_would_happen_again_is_not_restarted() {
        for (code, trace, last) in [
            (1, "  File \"a.py\", line 1\n    def\n       ^\nSyntaxError: invalid syntax\n".into(), Some(1)),
            (1, "SyntaxError: Non-UTF-8 code starting with '\\xff' in file a.py\n".into(), Some(1)),
            (1, "  File \"<unknown>\", line 1\n    {\nSyntaxError: never closed\n".into(), Some(2)),
            (1, raised("main", "SyntaxError: not a PNG file"), Some(2)),
            (1, raised("main", "KeyError: 'lr'"), Some(2)),
            (1, raised("init_process_group", "ValueError: no such backend"), Some(2)),
            (1, raised("init_process_group", "RuntimeError: rank 3 never came"), None),
            (1, raised("main", "torch.distributed.DistNetworkError: refused"), None),
            (1, raised("main", "ConnectionResetError: by peer"), None),
            (1, "the data is missing\n".into(), None),
            (3, raised("main", "KeyError: 'lr'"), None),
            (137, raised("main", "KeyError: 'lr'"), None),
            (42, String::new(), Some(1)),
        ] {
            assert_eq!(
                last_attempt(&verdict(code, &trace), &Outcome::default(), Duration::ZERO),
                last,
                "{trace}"
            );
        }
    }

    #[test]
    fn a_job_that_may_have_made_a_collective_keeps_its_restarts() {
        let verdict = verdict(1, &raised("main", "KeyError: 'lr'"));
        for (has_joined, has_called, has_used_store, ran, last) in [
            (true, false, true, HEALTHY_RUN, Some(2)),
            (true, true, true, Duration::ZERO, None),
            (false, false, true, Duration::ZERO, None),
            (false, false, false, HEALTHY_RUN, None),
        ] {
            let outcome = Outcome { has_joined, has_called, has_used_store, ..Outcome::default() };
            assert_eq!(last_attempt(&verdict, &outcome, ran), last, "{outcome:?}");
        }
    }

    #[test]
    fn an_attempt_that_does_not_fail_breaks_a_series() {
        let (verdict, outcome) = (verdict(1, &raised("main", "KeyError: 'lr'")), Outcome::default());
        let mut policy = Policy::default();
        let delays = [599, 599, 600, 0].map(|ran| {
            assert_eq!(policy.objection(&verdict, &outcome, Duration::ZERO, false), None);
            let delay = policy.next_delay(Duration::ZERO);
            policy.note_no_failure(Duration::from_secs(ran));
            delay.as_secs()
        });
        assert_eq!(delays, [0, 1, 2, 0]);
    }

    #[test]
    fn delays_double_up_to_a_limit_and_start_again_after_a_healthy_run() {
        let mut policy = Policy::default();
        let runs = [0, 0, 0, 0, 0, 0, 0, 0, 0, 600, 0];
        let delays = runs.map(|ran| policy.next_delay(Duration::from_secs(ran)).as_secs());
        assert_eq!(delays, [0, 1, 2, 4, 8, 16, 32, 60, 60, 0, 1]);
    }
}
