//! The compile handshake: a graph keeps its collectives fused only if every rank is about to run the same one.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::MutexGuard;
use tpu_dist_collectives::{Module, ReplicaGroups};
use tpu_dist_compile_handshake::Listing;
use tpu_dist_control_plane::{Digest, Offer, Side, Verdict};

use crate::call::packing::Packing;
use crate::call::splits::Splits;
use crate::call::{Call, Checked, Kind, digest};
use crate::device::executor::Executor;
use crate::device::route::{DeviceRoute, group_call};
use crate::device::timing::Timing;
use crate::diagnostics::survey::{Question, ask};
use crate::diagnostics::table::table;
use crate::error::{Error, Result};
use crate::policy::routes::{self, Action, Decision, GraphRoutes, Promise, Retry, Routes, Rules};
use crate::runtime::group::Group;
use crate::runtime::monitor;
use crate::runtime::wait::USES_DEVICE;
use crate::state::communicator::{Communicator, Turn};
use crate::state::recorder::{Route, What};
use crate::state::started::Started;
use crate::state::stats::Counter;
use crate::state::world::WorldCore;

/// Starts the description of every graph.
const GRAPH_LABEL: &str = "graph";

/// A compiled graph that holds collectives, and what the ranks last agreed of it.
pub struct Graph {
    fingerprint: Digest,
    listing: Listing,
    /// What messages call it.
    name: &'static str,
    label: Arc<str>,
    site: Arc<str>,
    collectives: u64,
    routes: GraphRoutes,
    /// Each group's partition at the last fused run, as positions.
    replica_groups: Vec<ReplicaGroups>,
    was_split: bool,
    warned: bool,
    /// Its owner counts and explains a split.
    is_quiet: bool,
    explanation: Option<String>,
}

impl Graph {
    /// `listing` must hold all that decides the executable: versions, options, the inputs' types and layouts,
    /// operations and constants. It must leave out names, source lines and addresses, and give a group by its
    /// index in the list that [`DeviceRoute::run_graph`] gets. The handshake adds each group's whole partition.
    pub fn new(listing: Vec<String>, collectives: u64, site: &str) -> Self {
        let listing = Listing::new(listing);
        let hash = blake3::Hash::from(listing.fingerprint());
        let label =
            format!("{GRAPH_LABEL} {:.12} with {collectives} fused collectives", hash.to_hex().as_str())
                .into();
        Self {
            fingerprint: hash.into(),
            listing,
            name: GRAPH_LABEL,
            label,
            site: site.into(),
            collectives,
            routes: GraphRoutes::default(),
            replica_groups: Vec::new(),
            was_split: false,
            warned: false,
            is_quiet: false,
            explanation: None,
        }
    }

    /// A lone collective that is no [`Kind`], and that `arguments` describes whole. It counts as no graph.
    pub fn collective(name: &'static str, arguments: &str, site: &str) -> Self {
        let label = format!("{name} {arguments}");
        Self { name, label: label.as_str().into(), ..Self::new(vec![label], 1, site) }
    }

    /// For a caller that tries another form of the graph when the ranks differ. A split is then neither counted nor
    /// warned of, but has an [`explanation`](Self::explanation).
    pub fn quiet(self) -> Self {
        Self { is_quiet: true, ..self }
    }

    /// For a graph that the ranks may hold at one run and not at the next. They agree before each.
    pub fn fickle(mut self, is_fickle: bool) -> Self {
        self.routes.is_fickle = is_fickle;
        self
    }

    /// Why a quiet graph was first split, if the ranks differed.
    pub fn explanation(&self) -> Option<&str> {
        self.explanation.as_deref()
    }

    /// After a split on `groups`: which form of the graph to offer next. `can_be_halved`: it has several collectives,
    /// and none inside a loop or a branch.
    pub fn retry(&self, groups: &[&Group], is_lifted: bool, can_be_halved: bool) -> Retry {
        let spans_world = groups.iter().any(|group| group.members().len() == group.world.size as usize);
        self.routes.retry(is_lifted, can_be_halved, spans_world)
    }

    /// Changes the source line that messages show.
    pub fn set_site(&mut self, site: &str) {
        self.site = site.into();
    }

    /// Counts a graph whose collectives are split off with no handshake.
    pub fn count_split() {
        Counter::GraphsSplit.add(1);
    }

    fn what(&self) -> What {
        What::Other { text: self.label.clone(), site: self.site.clone(), digest: digest(self.fingerprint) }
    }

    fn note_split(&mut self) {
        Counter::GraphsSplit.add((!self.was_split && !self.is_quiet && self.name == GRAPH_LABEL).into());
        self.was_split = true;
    }

    /// The first line in which the graph of `other` differs from this one: ours, then theirs.
    fn first_difference(&self, world: &WorldCore, other: &Side) -> Option<[String; 2]> {
        fn one<T: serde::de::DeserializeOwned>(
            world: &WorldCore,
            side: &Side,
            question: Question,
        ) -> Option<T> {
            ask(world, side.ranks.get(..1)?, &question, Duration::from_secs(1))
                .0
                .pop()
                .map(|(_, answer)| answer)
        }
        let fingerprint = other.offer.module;
        let index = self
            .listing
            .first_difference(|from| one(world, other, Question::GraphHashes { fingerprint, from }))?;
        Some([self.listing.line(index), one(world, other, Question::GraphLine { fingerprint, index })?])
    }

    fn explain_split(&self, world: &WorldCore, module: Digest, sides: &[Side]) -> String {
        let rows = table(sides.iter().flat_map(|side| {
            side.ranks.iter().map(|&rank| (rank, format!("{}  {}", side.offer.label, side.offer.site)))
        }));
        let other = sides.iter().find(|side| side.offer.module != module);
        let difference = match other.map(|other| (other, self.first_difference(world, other))) {
            None => "\nThe graphs are equal, but their groups do not split the world into equal parts, call for call.".to_owned(),
            Some((other, Some([ours, theirs]))) => format!("\nThe first difference:{}", table([(world.rank, ours), (other.ranks[0], theirs)])),
            Some((_, None)) => String::new(),
        };
        format!(
            "the ranks are not about to run the same graph, so collectives are split off where they differ, which is slower{rows}{difference}"
        )
    }
}

fn next_number(group: &Communicator) -> u64 {
    group.calls.load(Ordering::Relaxed) + 1
}

/// The turns of a graph's groups.
struct Turns<'a> {
    world: &'a Arc<WorldCore>,
    /// In the order of the graph's list, which may name a group twice.
    groups: Vec<&'a Arc<Communicator>>,
    /// In the order of their keys, which keeps two threads from waiting for each other.
    held: Vec<(&'a Arc<Communicator>, MutexGuard<'a, Turn>)>,
}

impl<'a> Turns<'a> {
    fn take(world: &'a Arc<WorldCore>, groups: impl Iterator<Item = &'a Group>) -> Result<Self> {
        let groups: Vec<_> = groups.map(|group| &group.device).collect();
        let mut sorted = groups.clone();
        sorted.sort_by_key(|group| group.identity.key);
        sorted.dedup_by_key(|group| group.identity.key);
        let held = sorted.into_iter().map(|group| Ok((group, world.turn(group)?))).collect::<Result<_>>()?;
        USES_DEVICE.set(true);
        Ok(Self { world, groups, held })
    }

    fn index(&self, group: &Communicator) -> usize {
        self.held.partition_point(|(other, _)| other.identity.key < group.identity.key)
    }

    fn rules(&self) -> Rules {
        self.world.rules(self.groups.iter().copied(), self.groups[0].timeout())
    }

    fn routes(&self) -> Vec<&Routes> {
        self.groups.iter().map(|group| &self.held[self.index(group)].1.routes).collect()
    }

    fn routes_mut(&mut self, place: usize) -> &mut Routes {
        let index = self.index(self.groups[place]);
        &mut self.held[index].1.routes
    }

    /// Records the graph, which takes a number on its groups only if it runs fused, and offers it. The launch
    /// order comes with a verdict to launch.
    fn offer(
        &self,
        graph: &Graph,
        decision: &Decision,
    ) -> Result<(Started, Verdict, Option<MutexGuard<'a, ()>>)> {
        let (first, world) = (self.groups[0], self.world);
        let mark = world.recorder.start(&first.identity, None, graph.what(), Route::Undecided);
        let started = Started { number: next_number(first), mark, ..Started::step(world, first, graph.name) };
        tracing::debug!(action = ?decision.action, reason = decision.reason, "{started} asks for the device");
        world.require_device(&started)?;
        let assumed = graph.routes.fused.as_ref().filter(|_| decision.action == Action::Post);
        let group_calls = self.groups.iter().enumerate().map(|(place, group)| {
            group_call(group, next_number(group), 0, assumed.and_then(|digests| digests.get(place).copied()))
        });
        let offer = Offer {
            module: decision.module,
            group_calls: group_calls.collect(),
            label: graph.label.clone(),
            site: graph.site.clone(),
        };
        if assumed.is_none() {
            world.device.listings.keep(decision.module, &graph.listing);
        }
        let order = world.take_order(&started, decision.grace())?;
        let verdict = if order.is_some() {
            world.offer(&started, offer, decision)?
        } else {
            Verdict::Split { sides: Vec::new() }
        };
        world.recorder.withdraw(mark);
        Ok((started, verdict, order))
    }
}

/// A split graph that all ranks are in. Until it is dropped, the calls on its groups need no vote.
pub struct Entered {
    world: Arc<WorldCore>,
    groups: Vec<Arc<Communicator>>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        // A group that has failed makes no more calls.
        for mut turn in self.groups.iter().filter_map(|group| self.world.turn(group).ok()) {
            turn.routes.set_entered(None);
        }
    }
}

impl<E: Executor> DeviceRoute<E> {
    /// Runs `graph` fused if all ranks agree, by calling `fused` with the replica groups of each of `groups`.
    /// Otherwise it gives `None` on every rank that offered a graph, and the caller makes the graph's
    /// collectives one by one, with the same `promise`.
    pub fn run_graph<T>(
        &self,
        graph: &mut Graph,
        groups: &[&Group],
        promise: Promise,
        fused: impl FnOnce(&[ReplicaGroups]) -> Result<T>,
    ) -> Result<Option<T>> {
        if groups.is_empty() {
            return Err(Error::Invalid("a graph with collectives needs a group".into()));
        }
        let (world, mut turns) = (&self.world, Turns::take(&self.world, groups.iter().copied())?);
        let Some(decision) = graph.routes.decide(&turns.rules(), promise, graph.fingerprint, &turns.routes())
        else {
            graph.note_split();
            return Ok(None);
        };
        let timing = Timing::begin(world, graph.what().digest(), None, &*self.executor)?;
        let (started, verdict, order) = turns.offer(graph, &decision)?;
        let partitions = match verdict {
            Verdict::Launch { partitions } => partitions,
            refusal => {
                drop((order, turns));
                let sides = if let Verdict::Split { sides } = refusal { sides } else { Vec::new() };
                graph.routes.handle_split(&sides, world.size as usize);
                graph.note_split();
                if sides.len() > 1 && !std::mem::replace(&mut graph.warned, true) {
                    let explanation = graph.explain_split(world, decision.module, &sides);
                    if !graph.is_quiet {
                        world.settings.frontend.warn(&explanation);
                    }
                    graph.explanation = Some(explanation);
                }
                return Ok(None);
            }
        };
        if !partitions.is_empty() {
            Counter::GraphsFused.add((graph.routes.fused.is_none() && graph.name == GRAPH_LABEL).into());
            if graph.routes.handle_launch(&partitions) {
                let groups =
                    partitions.iter().map(|partition| self.replica_groups(&started, partition, false));
                graph.replica_groups =
                    groups.collect::<Result<_>>().map_err(|error| world.fail_device(&started, error))?;
            }
            for (place, partition) in partitions.into_iter().enumerate() {
                turns.routes_mut(place).handle_graph_launch(&decision, partition);
            }
        }
        let mut numbered = Vec::with_capacity(turns.held.len());
        for (group, _) in &turns.held {
            group.identity.shared.on_device.store(true, Ordering::Relaxed);
            numbered.push(Started::new(world, group, graph.name, graph.what(), Route::Device));
        }
        let result = fused(&graph.replica_groups)
            .map_err(|error| world.fail_device(&started, monitor::first_cause(&started, error)))?;
        let launch = self.note_launch(&numbered[0], graph.collectives, None)?.launch;
        for started in &numbered[1..] {
            world.recorder.end(started.mark, Route::Device);
            started.group.launched.store(launch + 1, Ordering::Relaxed);
        }
        timing.end(&numbered[0], &*self.executor)?;
        Ok(Some(result))
    }

    /// Asks once for all the collectives of a graph that makes them one by one. Its listing must fix every one of
    /// them, in order, and it must make no other call that waits for another rank. With `None`, each asks for
    /// itself as usual.
    pub fn enter_graph(&self, graph: &Graph, groups: &[&Group], promise: Promise) -> Result<Option<Entered>> {
        // A group of one only copies.
        let mut turns =
            Turns::take(&self.world, groups.iter().copied().filter(|group| group.members().len() > 1))?;
        if turns.groups.is_empty() {
            return Ok(None);
        }
        let Some(decision) =
            routes::decide_entry(&turns.rules(), promise, graph.fingerprint, &turns.routes())
        else {
            return Ok(None);
        };
        let (_, Verdict::Launch { partitions }, _) = turns.offer(graph, &decision)? else { return Ok(None) };
        Counter::VotesWon.add(1);
        for (place, partition) in partitions.into_iter().enumerate() {
            turns.routes_mut(place).set_entered(Some(partition));
        }
        let groups = turns.held.iter().map(|(group, _)| Arc::clone(group)).collect();
        Ok(Some(Entered { world: self.world.clone(), groups }))
    }
}

impl Group {
    /// The replica groups for a fused graph whose device assignment is in rank order, from lists of ranks.
    pub fn in_rank_order(&self, groups: Vec<Vec<u32>>) -> Result<ReplicaGroups> {
        Ok(self.world.device.with_forms(ReplicaGroups::new(groups)?, true))
    }

    /// The module for one collective inside a fused graph. Nothing in it may depend on the rank, so it cannot
    /// have a root or a factor, and an all-to-all must have equal parts.
    pub fn lower_fused(&self, call: Call, groups: &ReplicaGroups) -> Result<(Packing, Option<Module>)> {
        let (kind, size) = (call.kind, self.device.size());
        let checked = Checked::new(call, self.device.me, size, true)?;
        let parts = || checked.counts.iter().flat_map(|counts| counts.given.iter().chain(&counts.taken));
        let longest = parts().max().copied().unwrap_or(0);
        let splits = (kind == Kind::AllToAll).then_some(Splits {
            longest,
            most: longest * size,
            even: true,
            row: 1,
            uniform: true,
            launched: None,
        });
        let packing = Packing::new(&checked, size, splits);
        let module = (!packing.is_empty()).then(|| packing.collective().lower(groups)).transpose()?;
        if kind.root().is_some()
            || splits.is_some() && parts().any(|&count| count != longest)
            || module.as_ref().is_some_and(|module| module.operand.is_some())
        {
            return Err(Error::Invalid(format!("{checked} differs between ranks, so it cannot be fused")));
        }
        Ok((packing, module))
    }
}
