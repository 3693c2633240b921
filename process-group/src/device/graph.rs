//! The compile handshake: a graph keeps its collectives fused only if every rank is about to run the same one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use tpu_dist_collectives::{Module, ReplicaGroups};
use tpu_dist_compile_handshake::{Digest, Offer, Partition, Seat, Side, Stance, Verdict, partition_digest};

use super::{DeviceRoute, Executor, Packing, Routing, widen};
use crate::call::Checked;
use crate::diagnose::{Question, ask, table};
use crate::flight::{Route, What};
use crate::group::{GroupCore, Started};
use crate::splits::Splits;
use crate::stats::Counter;
use crate::world::WorldCore;
use crate::{Call, Error, Group, Handshake, Kind, Result};

/// Starts the description of every graph.
pub(crate) const GRAPH_LABEL: &str = "graph";
/// How many graphs' listings a rank keeps, to tell the others where they differ.
const KEPT_LISTINGS: usize = 64;
/// How many lines' hashes go in one answer.
const PAGE: usize = 1024;

type Listing = Arc<[String]>;

#[derive(Default)]
pub(crate) struct Listings(Mutex<VecDeque<(Digest, Listing)>>);

fn hash(line: &str) -> u32 {
    xxhash_rust::xxh3::xxh3_64(line.as_bytes()) as u32
}

impl Listings {
    fn keep(&self, graph: &Graph) {
        if self.find(&graph.fingerprint).is_none() {
            let mut kept = self.0.lock();
            kept.truncate(KEPT_LISTINGS - 1);
            kept.push_front((graph.fingerprint, graph.listing.clone()));
        }
    }

    fn find(&self, fingerprint: &Digest) -> Option<Listing> {
        self.0.lock().iter().find(|(kept, _)| kept == fingerprint).map(|(_, listing)| listing.clone())
    }

    pub fn hashes(&self, fingerprint: &Digest, from: usize) -> Option<Vec<u32>> {
        Some(self.find(fingerprint)?.iter().skip(from).take(PAGE).map(|line| hash(line)).collect())
    }

    pub fn line(&self, fingerprint: &Digest, index: usize) -> Option<String> {
        Some(format!(
            "{:.400}",
            self.find(fingerprint)?.get(index).map_or("(the end of the graph)", |line| line)
        ))
    }
}

/// A compiled graph that holds collectives, and what the ranks last agreed of it.
pub struct Graph {
    fingerprint: Digest,
    listing: Listing,
    label: Arc<str>,
    site: Arc<str>,
    collectives: u64,
    /// Each group's partition at the last fused run, and the same as positions.
    fused: Option<(Vec<Digest>, Vec<ReplicaGroups>)>,
    split: bool,
}

impl Graph {
    /// `listing` must hold all that decides the executable: versions, options, the inputs' types and layouts,
    /// operations and constants. It must leave out names, source lines and addresses, and give a group by its
    /// index in the list that [`DeviceRoute::run_graph`] gets. The handshake adds each group's whole partition.
    pub fn new(listing: Vec<String>, collectives: u64, site: &str) -> Self {
        let mut hasher = blake3::Hasher::new();
        listing.iter().fold(&mut hasher, |hasher, line| {
            hasher.update(&line.len().to_le_bytes()).update(line.as_bytes())
        });
        let hash = hasher.finalize();
        let label =
            format!("{GRAPH_LABEL} {:.12} with {collectives} fused collectives", hash.to_hex().as_str())
                .into();
        Self {
            fingerprint: hash.into(),
            listing: listing.into(),
            label,
            site: site.into(),
            collectives,
            fused: None,
            split: false,
        }
    }

    /// Counts a graph whose collectives are split off with no handshake.
    pub fn count_split() {
        Counter::GraphsSplit.add(1);
    }

    fn what(&self) -> What {
        What::Other {
            text: self.label.clone(),
            site: self.site.clone(),
            digest: crate::call::digest(self.fingerprint),
        }
    }

    /// Notes a split, and says whether it is the first.
    fn note_split(&mut self) -> bool {
        Counter::GraphsSplit.add((!self.split).into());
        !std::mem::replace(&mut self.split, true)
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
        for from in (0..=self.listing.len()).step_by(PAGE) {
            let theirs: Vec<u32> = one(world, other, Question::GraphHashes { fingerprint, from })?;
            let differs = |&offset: &usize| {
                self.listing.get(from + offset).map(|line| hash(line)) != theirs.get(offset).copied()
            };
            if let Some(index) = (0..PAGE).find(differs).map(|offset| from + offset) {
                return Some([
                    world.device.listings.line(&self.fingerprint, index)?,
                    one(world, other, Question::GraphLine { fingerprint, index })?,
                ]);
            }
        }
        None
    }

    fn explain_split(&self, world: &WorldCore, sides: &[Side]) -> String {
        let rows = table(sides.iter().flat_map(|side| {
            side.ranks.iter().map(|&rank| (rank, format!("{}  {}", side.offer.label, side.offer.site)))
        }));
        let other = sides.iter().find(|side| side.offer.module != self.fingerprint);
        let difference = match other.map(|other| (other, self.first_difference(world, other))) {
            None => "\nThe graphs are equal, but their groups do not split the world into equal parts, call for call.".to_owned(),
            Some((other, Some([ours, theirs]))) => format!("\nThe first difference:{}", table([(world.rank, ours), (other.ranks[0], theirs)])),
            Some((_, None)) => String::new(),
        };
        format!(
            "the ranks are not about to run the same graph, so its collectives are split off, which is slower{rows}{difference}"
        )
    }
}

fn next_number(group: &GroupCore) -> u64 {
    group.calls.load(Ordering::Relaxed) + 1
}

impl<E: Executor> DeviceRoute<E> {
    /// Runs `graph` fused if all ranks agree, by calling `fused` with the replica groups of each of `groups`.
    /// Otherwise it gives `None` on every rank that offered a graph, and the caller makes the graph's
    /// collectives one by one, with [`super::Promise::Lockstep`].
    pub fn run_graph<T>(
        &self,
        graph: &mut Graph,
        groups: &[&Group],
        fused: impl FnOnce(&[ReplicaGroups]) -> Result<T>,
    ) -> Result<Option<T>> {
        let world = &self.world;
        let every_run = world.settings.handshake == Handshake::Dispatch;
        let first =
            &groups.first().ok_or_else(|| Error::Invalid("a graph with collectives needs a group".into()))?.0;
        // Taking the turns in the order of the keys keeps two threads from waiting for each other.
        let mut sorted = groups.to_vec();
        sorted.sort_by_key(|group| group.0.identity.key);
        sorted.dedup_by_key(|group| group.0.identity.key);
        let mut turns = sorted.iter().map(|group| group.0.turn()).collect::<Result<Vec<_>>>()?;
        let mut possible = every_run || !graph.split;
        for group in groups {
            let routing =
                &mut turns[sorted.partition_point(|other| other.0.identity.key < group.0.identity.key)];
            possible &= Routing::obstacle(world, group.0.size()).is_none();
            if possible && routing.partition().is_none() {
                possible = !graph.split && self.meet_siblings(graph, &group.0, routing)?;
            }
        }
        if !possible {
            graph.note_split();
            return Ok(None);
        }
        world.check_device().map_err(|error| first.fail(error))?;

        let known = graph.fused.as_ref().filter(|_| !every_run).map(|(digests, _)| digests);
        let seat = |(index, group): (usize, &&Group)| Seat {
            group: group.0.identity.name.clone(),
            members: group.0.identity.members.clone(),
            call: next_number(&group.0),
            digest: widen(0),
            assumed: known.map(|digests| digests[index]),
        };
        let offer = Offer {
            module: graph.fingerprint,
            seats: groups.iter().enumerate().map(seat).collect(),
            label: graph.label.clone(),
            site: graph.site.clone(),
        };
        let started = self.pending(graph, first);
        let _order = world.take_order(&started, Stance::Graph)?;
        if known.is_some() {
            world.post(&started, offer)?;
        } else {
            world.device.listings.keep(graph);
            match world.propose(&started, offer, Stance::Graph)? {
                Verdict::Launch { partitions } => self
                    .agree(graph, &started, &partitions)
                    .map_err(|error| world.fail_device(&started, error))?,
                verdict => {
                    world.recorder.end(started.mark, Route::Undecided);
                    if let (true, Verdict::Split { sides }) = (graph.note_split(), verdict) {
                        world.settings.frontend.warn(&graph.explain_split(world, &sides));
                    }
                    return Ok(None);
                }
            }
        }
        world.recorder.withdraw(started.mark);
        let numbered: Vec<Started> = sorted
            .iter()
            .map(|group| group.0.start(GRAPH_LABEL, graph.what(), None, Route::Device))
            .collect();
        turns.iter_mut().for_each(|routing| routing.on_device = true);
        let (_, replica_groups) = graph.fused.as_ref().expect("a verdict has named them");
        let result = fused(replica_groups).map_err(|error| world.fail_device(&started, error))?;
        numbered[1..].iter().for_each(|started| world.recorder.end(started.mark, Route::Device));
        self.note_launch(&numbered[0], graph.collectives).map(|_| Some(result))
    }

    /// A graph's offer waits for every rank, so it is made only for groups that are known to have siblings. A
    /// vote, which launches nothing, finds that out within its grace.
    fn meet_siblings(&self, graph: &Graph, group: &Arc<GroupCore>, routing: &mut Routing) -> Result<bool> {
        let (world, identity) = (&self.world, &group.identity);
        let started = self.pending(graph, group);
        let stance = Routing::first_vote(world);
        // It has a name and numbers of its own, since a member that runs eagerly takes no part.
        routing.meetings += 1;
        let name = format!("{} meeting", identity.name).into();
        let seat = Seat {
            group: name,
            members: identity.members.clone(),
            call: routing.meetings,
            digest: widen(0),
            assumed: None,
        };
        let offer = Offer {
            module: widen(0),
            seats: vec![seat],
            label: graph.label.clone(),
            site: graph.site.clone(),
        };
        let _order = world.take_order(&started, Stance::Graph)?;
        let verdict = world.propose(&started, offer, stance)?;
        world.recorder.withdraw(started.mark);
        if let Verdict::Launch { partitions } = verdict {
            partitions.into_iter().for_each(|partition| routing.meet(partition));
        }
        Ok(routing.partition().is_some())
    }

    /// Records a graph that has no number yet. It takes one on its groups only if it stays fused.
    fn pending(&self, graph: &Graph, group: &Arc<GroupCore>) -> Started {
        let mark = self.world.recorder.start(&group.identity, None, graph.what(), Route::Undecided);
        Started {
            group: group.clone(),
            number: next_number(group),
            name: GRAPH_LABEL,
            mark,
            timeout: group.timeout(),
        }
    }

    fn agree(&self, graph: &mut Graph, started: &Started, partitions: &[Partition]) -> Result<()> {
        let digests: Vec<Digest> = partitions.iter().map(partition_digest).collect();
        if graph.fused.as_ref().is_none_or(|(known, _)| *known != digests) {
            let groups = partitions
                .iter()
                .map(|partition| self.replica_groups(started, partition))
                .collect::<Result<_>>()?;
            Counter::GraphsFused.add(graph.fused.is_none().into());
            graph.fused = Some((digests, groups));
        }
        Ok(())
    }
}

impl Group {
    /// The module for one collective inside a fused graph. Nothing in it may depend on the rank, so it cannot
    /// have a root or a factor, and an all-to-all must have equal parts.
    pub fn lower_fused(&self, call: Call, groups: &ReplicaGroups) -> Result<(Packing, Option<Module>)> {
        let (kind, size) = (call.kind, self.0.size());
        let checked = Checked::new(call, self.0.me, size, true)?;
        let parts = || checked.counts.iter().flat_map(|counts| counts.given.iter().chain(&counts.taken));
        let longest = parts().max().copied().unwrap_or(0);
        let splits =
            (kind == Kind::AllToAll).then_some(Splits { longest, even: true, row: 1, uniform: true });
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
