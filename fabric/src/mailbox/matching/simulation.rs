//! Random programs of messages and transfers on the real [`Matching`], with no sockets, threads or clock.
//!
//! A connection keeps its order, and nothing else does. A message claims a real length, but carries only its serial
//! number. The devices are a model: each runs [`WIDTH`] transfers at a time for each peer and direction, in order.
//! `SEEDS=100000` runs more programs.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tpu_dist_collectives::DType;

use super::*;
use crate::mailbox::transfers::Handler;

/// As in the process group's queues for transfers.
const WIDTH: usize = 4;
/// A message's length, by its tag: within the window, a third of it, beyond it, and beyond the receiver's room.
const LENGTHS: [usize; 5] = [8, WINDOW_BYTES / 3, 2 * WINDOW_BYTES, BACKLOG_BYTES / 3, 2 * BACKLOG_BYTES];
/// Of the groups 0 and 1, the one that may be destroyed.
const DOOMED: u128 = 1;

struct Random(blake3::OutputReader);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        let mut bytes = [0; 4];
        self.0.fill(&mut bytes);
        u32::from_le_bytes(bytes) as usize % bound
    }

    fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|index| items.swap(index, self.below(index + 1)));
    }
}

/// A send or a receive. Its place in [`Job::calls`] is its serial number.
#[derive(Clone, Copy, Debug)]
struct Call {
    rank: usize,
    /// `None` receives from any rank.
    peer: Option<usize>,
    envelope: Envelope,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Send,
    Transfer,
    Receive,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Start(usize),
    Await(usize),
}

/// The calls of one phase of a program, each rank's in its order. No phase needs a later one to end.
fn phase(index: usize, size: usize, random: &mut Random) -> Vec<Call> {
    let mut ranks: Vec<usize> = (0..size).collect();
    random.shuffle(&mut ranks);
    ranks.truncate(2 + random.below(size - 1));
    let shape = random.below(3);
    let pairs: Vec<(usize, usize)> = match shape {
        0 => vec![(ranks[0], ranks[1])],
        // A cycle, in which every rank sends first.
        1 => (0..ranks.len()).map(|at| (ranks[at], ranks[(at + 1) % ranks.len()])).collect(),
        _ => ranks[1..].iter().map(|&from| (from, ranks[0])).collect(),
    };
    // Receives from any rank have tags of their own, so that they take no later phase's message.
    let (from_any, group) = (shape == 2, random.below(2) as u128);
    let first_tag = if from_any { (index + 1) * LENGTHS.len() } else { 0 };
    let (mut sends, mut receives) = (Vec::new(), Vec::new());
    for (from, to) in pairs {
        for _ in 0..=random.below(2 * WIDTH) {
            let class = random.below(LENGTHS.len());
            let envelope =
                Envelope { group, tag: (first_tag + class) as i64, dtype: DType::U8, len: LENGTHS[class] };
            let kind = [Kind::Send, Kind::Transfer, Kind::Transfer][random.below(3)];
            sends.push(Call { rank: from, peer: Some(to), envelope, kind });
            receives.push(Call {
                rank: to,
                peer: (!from_any).then_some(from),
                envelope,
                kind: Kind::Receive,
            });
        }
    }
    if random.below(2) == 0 {
        random.shuffle(&mut receives);
    }
    [sends, receives].concat()
}

/// A transfer that a device is to receive.
struct Incoming {
    id: u64,
    envelope: Envelope,
    stage: Stage,
}

enum Stage {
    Admitted,
    Begun,
    Fetched,
    Filled(Vec<u8>),
}

/// What is on its way from one rank to another.
#[derive(Default)]
struct Link {
    frames: VecDeque<(Frame, Payload)>,
    /// The receiver's device's queue.
    incoming: Vec<Incoming>,
    /// The sender's device's queue, with the addresses.
    outgoing: Vec<(Request, Vec<u8>)>,
    has_ended: bool,
}

struct Rank {
    matching: Matching,
    program: VecDeque<Step>,
    waits: Option<Wait>,
    has_destroyed: bool,
}

#[derive(Clone, Copy, Debug)]
enum Event {
    Step(usize),
    Destroy(usize),
    Frame(usize, usize),
    End(usize, usize),
    /// With the place in the queue.
    Receive(usize, usize, usize),
    Send(usize, usize, usize),
}

/// A call's memory, which holds a serial number, and how the call ended.
#[derive(Default)]
struct Outcome {
    data: [u8; 8],
    receipt: Option<Receipt>,
}

/// What the programs have run into, to show that they reach the rare cases.
#[derive(Debug, Default)]
struct Seen {
    transfers: usize,
    queued_for_a_device: usize,
    beyond_the_room: usize,
    failed_calls: usize,
}

struct Job {
    random: Random,
    calls: Vec<Call>,
    /// `None` until the call is started.
    outcomes: Vec<Option<Arc<Mutex<Outcome>>>>,
    ranks: Vec<Rank>,
    links: BTreeMap<(usize, usize), Link>,
    lost: Option<usize>,
    is_doomed: bool,
}

fn world(rank: usize) -> WorldRank {
    WorldRank(rank as u32)
}

fn read(data: Region) -> Vec<u8> {
    let mut bytes = vec![0; data.len()];
    Region::from(&mut bytes[..]).copy_from(data);
    bytes
}

impl Job {
    fn new(seed: u64) -> Self {
        let mut random = Random(blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof());
        let size = 2 + random.below(3);
        let (mut calls, mut programs) = (Vec::new(), vec![VecDeque::new(); size]);
        for index in 0..=random.below(5) {
            let blocks: Vec<bool> = (0..size).map(|_| random.below(2) == 0).collect();
            let mut open = Vec::new();
            for call in phase(index, size, &mut random) {
                programs[call.rank].push_back(Step::Start(calls.len()));
                match blocks[call.rank] {
                    true => programs[call.rank].push_back(Step::Await(calls.len())),
                    false => open.push(calls.len()),
                }
                calls.push(call);
            }
            random.shuffle(&mut open);
            open.into_iter().for_each(|serial| programs[calls[serial].rank].push_back(Step::Await(serial)));
        }
        let rank = |program| Rank {
            matching: Matching::new(size as u32),
            program,
            waits: None,
            has_destroyed: false,
        };
        let pairs = (0..size).flat_map(|from| (0..size).map(move |to| (from, to)));
        Self {
            random,
            outcomes: vec![None; calls.len()],
            calls,
            ranks: programs.into_iter().map(rank).collect(),
            links: pairs.filter(|(from, to)| from != to).map(|pair| (pair, Link::default())).collect(),
            lost: None,
            is_doomed: false,
        }
    }

    fn link(&mut self, from: usize, to: usize) -> &mut Link {
        self.links.get_mut(&(from, to)).unwrap()
    }

    fn receipt(&self, serial: usize) -> Option<Receipt> {
        self.outcomes[serial].as_ref()?.lock().receipt.clone()
    }

    /// Whether only a lost rank could end this call. The process group gives such a receive up.
    fn is_in_vain(&self, serial: usize) -> bool {
        let Call { rank, peer, kind, .. } = self.calls[serial];
        let has_ended = |lost| self.links.get(&(lost, rank)).is_some_and(|link| link.has_ended);
        kind == Kind::Receive
            && self.lost.is_some_and(|lost| peer.is_none_or(|peer| peer == lost) && has_ended(lost))
    }

    fn is_over(&self, serial: usize) -> bool {
        self.outcomes[serial].is_none() || self.receipt(serial).is_some() || self.is_in_vain(serial)
    }

    /// Everything that could happen next.
    fn events(&self) -> Vec<Event> {
        let (mut events, lives) = (Vec::new(), |rank| self.lost != Some(rank));
        for (me, rank) in self.ranks.iter().enumerate().filter(|&(me, _)| lives(me)) {
            match rank.program.front() {
                Some(&Step::Await(serial)) if rank.waits.is_some() && !self.is_over(serial) => {}
                Some(_) => events.push(Event::Step(me)),
                None => {}
            }
            events.extend((self.is_doomed && !rank.has_destroyed).then_some(Event::Destroy(me)));
        }
        for (&(from, to), link) in &self.links {
            if !link.frames.is_empty() {
                events.push(Event::Frame(from, to));
            } else if !lives(from) && !link.has_ended {
                events.push(Event::End(from, to));
            }
            for (at, transfer) in link.incoming.iter().enumerate().take(WIDTH).filter(|_| lives(to)) {
                let waits = matches!(transfer.stage, Stage::Fetched) && lives(from);
                events.extend((!waits).then_some(Event::Receive(from, to, at)));
            }
            events.extend(
                (0..link.outgoing.len().min(WIDTH))
                    .filter(|_| lives(from))
                    .map(|at| Event::Send(from, to, at)),
            );
        }
        events
    }

    /// Changes a rank's state and carries out what follows, as the mailbox does. Then it checks the bounds.
    fn update<T>(&mut self, me: usize, seen: &mut Seen, change: impl FnOnce(&mut Matching) -> T) -> T {
        let before = self.ranks[me].matching.backlog;
        let value = change(&mut self.ranks[me].matching);
        for action in std::mem::take(&mut self.ranks[me].matching.actions) {
            match action {
                Action::Write(to, frame, payload) => {
                    self.link(me, to.index()).frames.push_back((frame, payload))
                }
                Action::Finish(request, receipt, contents) => request.finish(receipt, contents),
                Action::Admit(from, id, envelope, note) => {
                    assert_eq!(note, envelope.tag.to_le_bytes());
                    let queue = &mut self.link(from.index(), me).incoming;
                    queue.push(Incoming { id, envelope, stage: Stage::Admitted });
                    seen.queued_for_a_device += usize::from(queue.len() > WIDTH);
                }
                Action::Ship(request, address) => {
                    self.link(me, request.peer.unwrap().index()).outgoing.push((request, address));
                }
            }
        }
        let Rank { matching, waits, .. } = &self.ranks[me];
        let (mut unasked, mut pulled) = (vec![0; self.ranks.len()], 0);
        for Unclaimed { from, envelope, data } in &matching.unclaimed {
            match data {
                Data::Eager(_) => unasked[from.index()] += cost(envelope),
                Data::Announced(id) if matches!(matching.bodies[&(*from, *id)], Body::WithSender) => {}
                Data::Announced(_) => pulled += cost(envelope),
            }
        }
        assert!(unasked.iter().all(|&bytes| bytes <= WINDOW_BYTES), "a sender has overrun its window");
        assert_eq!(pulled, matching.backlog);
        if pulled > BACKLOG_BYTES && pulled > before {
            assert!(waits.is_some(), "a rank that is not blocked has pulled more than it has room for");
            seen.beyond_the_room += 1;
        }
        value
    }

    fn start(&mut self, serial: usize, seen: &mut Seen) {
        let Call { rank, peer, envelope, kind } = self.calls[serial];
        let data = if kind == Kind::Receive { u64::MAX } else { serial as u64 }.to_le_bytes();
        let outcome =
            self.outcomes[serial].insert(Arc::new(Mutex::new(Outcome { data, receipt: None }))).clone();
        // SAFETY: there is one thread, and the request's `done` keeps the bytes alive.
        let data = unsafe { Region::from_raw((&raw mut (*outcome.data_ptr()).data).cast(), data.len()) };
        let own = outcome.clone();
        let done = Box::new(move |receipt| own.lock().receipt = Some(receipt));
        let take = move |buffer: Parcel| {
            outcome.lock().data.copy_from_slice(&buffer.downcast::<Vec<u8>>().unwrap());
            Ok(())
        };
        let request = Request::new(peer.map(world), envelope, data, done);
        self.update(rank, seen, |matching| match (kind, request.peer) {
            (Kind::Send, Some(to)) => matching.send(to, request),
            (Kind::Transfer, Some(to)) => {
                matching.send_transfer(to, request, envelope.tag.to_le_bytes().into())
            }
            _ => matching.receive(Request { handler: Handler::Take(Box::new(take)), ..request }),
        });
    }

    fn step(&mut self, me: usize, seen: &mut Seen) {
        match self.ranks[me].program[0] {
            Step::Start(serial)
                if self.ranks[me].has_destroyed && self.calls[serial].envelope.group == DOOMED => {}
            Step::Start(serial) => self.start(serial, seen),
            Step::Await(serial) if !self.is_over(serial) => {
                let wait = match self.calls[serial] {
                    Call { kind: Kind::Receive, peer, .. } => Wait::Receive(peer.map(world)),
                    Call { peer, .. } => Wait::Send(world(peer.unwrap())),
                };
                self.ranks[me].waits = Some(wait);
                return self.update(me, seen, |matching| matching.count_wait(wait, true));
            }
            Step::Await(_) => {
                if let Some(wait) = self.ranks[me].waits.take() {
                    self.update(me, seen, |matching| matching.count_wait(wait, false));
                }
            }
        }
        self.ranks[me].program.pop_front();
    }

    fn deliver(&mut self, from: usize, to: usize, seen: &mut Seen) {
        let (frame, payload) = self.link(from, to).frames.pop_front().unwrap();
        let sent = if self.lost == Some(to) { Err(Error::Left(world(to))) } else { Ok(()) };
        let mut bytes = match payload {
            Payload::Bytes(bytes) => bytes,
            Payload::Of(request) => {
                let (bytes, envelope) = (read(request.data), request.envelope);
                request.end(sent.clone().map(|()| (world(to), envelope)));
                bytes
            }
        };
        if let Err(error) = sent {
            return self.update(from, seen, |matching| matching.handle_hangup(world(to), &error));
        }
        match self.update(to, seen, |matching| matching.claim(world(from), frame)) {
            Some(request) => {
                let receipt = Ok((world(from), request.envelope));
                request.data.copy_from(Region::from(&mut bytes[..]));
                request.end(receipt);
            }
            None => self.update(to, seen, |matching| matching.handle_frame(world(from), frame, bytes)),
        }
    }

    /// Takes a transfer that a device is receiving one stage further.
    fn receive(&mut self, from: usize, to: usize, at: usize, seen: &mut Seen) {
        let Incoming { id, envelope, stage } = self.link(from, to).incoming.remove(at);
        let next = match stage {
            Stage::Admitted => {
                self.update(to, seen, |own| own.begin_transfer(world(from), id)).map(|()| Stage::Begun)
            }
            Stage::Begun => {
                let address = id.to_le_bytes().into();
                self.update(to, seen, |own| own.fetch_transfer(world(from), id, address))
                    .map(|()| Stage::Fetched)
            }
            Stage::Fetched => Err(Error::Died(world(from))),
            Stage::Filled(bytes) => {
                seen.transfers += 1;
                return self.update(to, seen, |own| {
                    own.finish_transfer(world(from), id, envelope, Ok(Box::new(bytes)))
                });
            }
        };
        match next {
            Ok(stage) => self.link(from, to).incoming.insert(at, Incoming { id, envelope, stage }),
            Err(error) => {
                self.update(to, seen, |own| own.finish_transfer(world(from), id, envelope, Err(error)))
            }
        }
        let begun =
            self.link(from, to).incoming.iter().filter(|each| !matches!(each.stage, Stage::Admitted)).count();
        let senders = self.ranks[to].matching.transfer_senders();
        assert_eq!(senders.iter().filter(|&&sender| sender == world(from)).count(), begun);
    }

    fn send(&mut self, from: usize, to: usize, at: usize) {
        let link = self.link(from, to);
        let (request, address) = link.outgoing.remove(at);
        let buffer = link.incoming.iter_mut().find(|buffer| address == buffer.id.to_le_bytes());
        let buffer = buffer.expect("a transfer is sent to a buffer that exists");
        assert!(matches!(buffer.stage, Stage::Fetched) && buffer.envelope == request.envelope);
        buffer.stage = Stage::Filled(read(request.data));
        let receipt = Ok((world(to), request.envelope));
        request.end(receipt);
    }

    /// What the rank had written may still arrive, or only a part of it.
    fn lose(&mut self, rank: usize) {
        self.lost = Some(rank);
        for (_, link) in self.links.iter_mut().filter(|&(&(from, _), _)| from == rank) {
            link.frames.truncate(self.random.below(link.frames.len() + 1));
        }
    }

    fn run(&mut self, seen: &mut Seen) {
        let (fault, fault_turn) = (self.random.below(4), self.random.below(6 * self.calls.len()));
        // One kind of event is rare in each job, so that it falls far behind.
        let slow = self.random.below(4);
        for turn in 0..200 * self.calls.len() {
            if turn == fault_turn {
                self.is_doomed = fault == 0;
                if fault == 1 {
                    let victim = self.random.below(self.ranks.len());
                    self.lose(victim);
                }
            }
            let events = self.events();
            if events.is_empty() {
                return;
            }
            let is_slow = |event: &Event| {
                matches!((slow, event), (0, Event::Step(0)) | (1, Event::Frame(..)) | (2, Event::Receive(..)))
            };
            let picks = [(); 4].map(|()| events[self.random.below(events.len())]);
            match picks.into_iter().find(|event| !is_slow(event)).unwrap_or(picks[0]) {
                Event::Step(me) => self.step(me, seen),
                Event::Destroy(me) => {
                    self.ranks[me].has_destroyed = true;
                    self.update(me, seen, |matching| matching.discard(DOOMED));
                }
                Event::Frame(from, to) => self.deliver(from, to, seen),
                Event::End(from, to) => {
                    self.link(from, to).has_ended = true;
                    self.update(to, seen, |own| {
                        own.handle_end_of_mail(world(from), &Error::Left(world(from)))
                    });
                }
                Event::Receive(from, to, at) => self.receive(from, to, at, seen),
                Event::Send(from, to, at) => self.send(from, to, at),
            }
        }
        panic!("the ranks never stop writing to each other");
    }

    /// The reference: a rank's n-th receive from a sender, in a group and with a tag, gets its n-th such message.
    fn check(&self, seen: &mut Seen) {
        for (me, Rank { matching, program, .. }) in self.ranks.iter().enumerate() {
            if self.lost != Some(me) {
                assert!(program.is_empty(), "rank {me} hangs in {:?}", program[0]);
                assert!(matching.transfer_senders().is_empty(), "a buffer is never filled");
                assert!(
                    !matching.is_pulling(0) && !matching.is_pulling(1),
                    "a receive is matched, and never ends"
                );
            }
            if self.lost.is_none() {
                assert!(matching.unclaimed.is_empty() && matching.posted.is_empty());
                assert!(matching.bodies.is_empty() && matching.transfers.is_empty());
                assert!(matching.peers.values().all(|peer| peer.parked.is_empty() && peer.pulled == 0));
            }
        }
        let mut sent: HashMap<_, VecDeque<usize>> = HashMap::new();
        let mut received = BTreeSet::new();
        for (serial, &Call { rank, peer, envelope, kind }) in self.calls.iter().enumerate() {
            let key = |from, to| (from, to, envelope.group, envelope.tag);
            let is_spared = !(self.is_doomed && envelope.group == DOOMED)
                && self.lost.is_none_or(|lost| lost != rank && peer.is_some_and(|peer| peer != lost));
            let from = self.receipt(serial).and_then(Result::ok).map(|(from, _)| from.index());
            assert!(
                from.is_some() || !is_spared,
                "{:?} ended in {:?}",
                self.calls[serial],
                self.receipt(serial)
            );
            seen.failed_calls += usize::from(matches!(self.receipt(serial), Some(Err(_))));
            if kind != Kind::Receive {
                sent.entry(key(rank, peer.unwrap())).or_default().push_back(serial);
                continue;
            }
            let Some(queue) = peer.or(from).and_then(|from| sent.get_mut(&key(from, rank))) else { continue };
            let mut expected = queue.pop_front();
            if from.is_some() {
                let got = u64::from_le_bytes(self.outcomes[serial].as_ref().unwrap().lock().data) as usize;
                // A receive from any rank that has failed does not tell whose message it took.
                while peer.is_none() && !is_spared && expected.is_some_and(|expected| expected < got) {
                    expected = queue.pop_front();
                }
                assert_eq!((Some(got), from), (expected, peer.or(from)), "{:?}", self.calls[serial]);
                assert!(received.insert(got));
            }
        }
    }
}

#[test]
fn every_message_gets_to_its_receive_once_and_in_order_and_no_program_hangs() {
    let mut seen = Seen::default();
    for seed in 0..std::env::var("SEEDS").map_or(3000, |seeds| seeds.parse().unwrap()) {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let mut job = Job::new(seed);
            job.run(&mut seen);
            job.check(&mut seen);
        }));
        assert!(outcome.is_ok(), "seed {seed}");
    }
    println!("{seen:?}");
    let Seen { transfers, queued_for_a_device, beyond_the_room, failed_calls } = seen;
    assert!(transfers > 0 && queued_for_a_device > 0 && beyond_the_room > 0 && failed_calls > 0);
}
