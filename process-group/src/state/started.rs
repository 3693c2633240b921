//! A call that has its place in a communicator.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::call::Checked;
use crate::error::{Error, Failure, Result};
use crate::policy::deadlines::Launch;
use crate::state::communicator::Communicator;
use crate::state::extensions::Extension;
use crate::state::identity::FOREVER;
use crate::state::launches::LaunchedCall;
use crate::state::loss::lost;
use crate::state::recorder::{Mark, Route, What};
use crate::state::world::WorldCore;

/// A collective that has its sequence number.
#[derive(Clone)]
pub(crate) struct Started {
    pub world: Arc<WorldCore>,
    pub group: Arc<Communicator>,
    /// From 1; or 0 for a step that is not one of the group's calls.
    pub number: u64,
    /// What it is, such as `all_reduce`.
    pub name: &'static str,
    pub mark: Mark,
    pub timeout: Duration,
    pub extension: Extension,
}

impl fmt::Display for Started {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number {
            0 => write!(f, "{} on {}", self.name, self.group.identity),
            number => write!(f, "{} #{number} on {}", self.name, self.group.identity),
        }
    }
}

impl Started {
    /// Numbers and records a call. The caller has the turn.
    pub fn new(
        world: &Arc<WorldCore>,
        group: &Arc<Communicator>,
        name: &'static str,
        what: What,
        route: Route,
    ) -> Self {
        let number = group.calls.load(Ordering::Relaxed) + 1;
        // A rank that is asked about this call finds it in the record, or has not counted it yet.
        let mark = world.recorder.start(&group.identity, Some(number), what, route);
        group.calls.store(number, Ordering::Release);
        Self { number, mark, ..Self::step(world, group, name) }
    }

    /// The same for a collective, which fails at once if a member has vanished.
    pub fn collective(
        world: &Arc<WorldCore>,
        group: &Arc<Communicator>,
        checked: &Arc<Checked>,
        route: Route,
    ) -> Result<Self> {
        let call = &checked.call;
        let mut started = Self::new(world, group, call.kind.name(), What::Collective(checked.clone()), route);
        started.timeout = call.timeout.map_or(started.timeout, |timeout| timeout.min(FOREVER));
        tracing::debug!("{started}: {checked} at {}", call.site);
        started.check_members().map(|()| started)
    }

    /// A step that waits for other ranks, and is none of the group's calls.
    pub fn step(world: &Arc<WorldCore>, group: &Arc<Communicator>, name: &'static str) -> Self {
        let extension = group.identity.shared.extensions.now();
        Self {
            world: world.clone(),
            group: group.clone(),
            number: 0,
            name,
            mark: Mark::NONE,
            timeout: group.identity.shared.timeout_with(extension),
            extension,
        }
    }

    /// The call that made `launch`.
    pub fn of_launch(world: &Arc<WorldCore>, launch: &Launch<LaunchedCall>) -> Self {
        let LaunchedCall { group, number, name, .. } = &launch.call;
        Self { number: *number, timeout: launch.timeout, ..Self::step(world, group, name) }
    }

    /// Notes that the call has finished, in a way that needed no launch of its own to be watched.
    pub fn finish(&self, route: Route) {
        self.world.recorder.finish(self.mark, route);
        self.group.identity.shared.extensions.end(self.extension);
    }

    /// `failure`, with this call in its fields unless it has one.
    pub fn locate(&self, failure: impl Into<Failure>) -> Failure {
        let mut failure = failure.into();
        if failure.call.is_none() {
            failure.group = Some(self.group.identity.shared.label.lock().clone());
            (failure.call, failure.sequence_number) =
                (Some(self.name.into()), Some(self.number).filter(|&n| n > 0));
        }
        failure
    }

    /// Fails the group on every member, and gives its first failure.
    pub fn fail(&self, failure: impl Into<Failure>) -> Error {
        self.world.fail_group(&self.group, self.locate(failure))
    }

    /// Fails at once if a member is known to have vanished.
    pub fn check_members(&self) -> Result<()> {
        let (world, members) = (&self.world, &self.group.identity.members);
        match world.vanished(|rank| members.contains(&rank)) {
            Some(departure) => Err(self.fail(lost(world, self, departure))),
            None => Ok(()),
        }
    }
}
