//! The loop that connects a `Node` to its links, its timers and the rank's threads.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, sleep_until};
use tpu_dist_collectives::WorldRank;

use super::link::Input;
use super::network::Network;
use super::visit::{Inspection, Request, VISITOR};
use crate::proto::{Completion, Event, Node, Transmit, Tree, after};
use crate::shared::{Command, Gathering, Shared, Slot, Ticket};
use crate::{Config, Error, Listener, Observer, Offer, Survey, Verdict};

/// Posts are promised to leave within 20 ms. The rest is for the timer's grain and the scheduler.
const FLUSH_DELAY: Duration = Duration::from_millis(15);
/// The longest that a closing rank stays on for the ranks below it.
const MAX_LINGER: Duration = Duration::from_millis(500);
/// The shortest and longest wait for neighbours to acknowledge a goodbye.
const GOODBYE_WAIT: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));
/// Chunks read but not handled. Beyond this, QUIC's flow control holds the senders back.
const INPUT_QUEUE: usize = 256;

type Ready = std::sync::mpsc::Sender<Result<(), Error>>;

/// The body of the control plane's thread. It reports to `ready` when the links are up, or why they are not.
pub fn run(
    listener: Listener,
    config: Config,
    observer: Arc<dyn Observer>,
    shared: Arc<Shared>,
    ready: Ready,
) {
    let mut callers = Callers { rank: config.rank, shared, waiting: HashMap::new(), tokens: 0 };
    let result =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::Io).and_then(
            |runtime| {
                let (sender, inputs) = mpsc::channel(INPUT_QUEUE);
                runtime.block_on(async {
                    Driver::new(listener, config, observer, &mut callers, sender)?.run(inputs, &ready).await
                })
            },
        );
    if let Err(error) = result {
        ready.send(Err(error)).ok();
    }
}

/// Where the answer to a request goes.
enum Caller {
    Ticket(Ticket),
    Survey(Vec<WorldRank>, Arc<Slot<Survey>>),
    Election(Arc<Slot<bool>>),
    Gather(Gathering),
    Visitor(oneshot::Sender<Inspection>),
}

/// The threads that wait for the driver. However it ends, dropping this lets them all go.
struct Callers {
    rank: WorldRank,
    shared: Arc<Shared>,
    /// By token.
    waiting: HashMap<u64, Caller>,
    tokens: u64,
}

impl Callers {
    fn token(&mut self, caller: Caller) -> u64 {
        self.tokens += 1;
        self.waiting.insert(self.tokens, caller);
        self.tokens
    }
}

impl Drop for Callers {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        (state.closed, state.board) = (true, None);
        let unread = std::mem::take(&mut state.commands).into_iter().filter_map(|command| match command {
            Command::Propose(.., ticket) | Command::Decline(_, ticket) => Some(Caller::Ticket(ticket)),
            Command::Survey { ranks, result, .. } => Some(Caller::Survey(ranks, result)),
            _ => None,
        });
        for caller in self.waiting.drain().map(|(_, caller)| caller).chain(unread) {
            match caller {
                Caller::Ticket(ticket) => ticket.0.fill(Err(state.refusal(self.rank))),
                Caller::Survey(unreachable, result) => {
                    result.fill(Survey { unreachable, ..Survey::default() })
                }
                Caller::Election(_) | Caller::Gather(_) | Caller::Visitor(_) => {}
            }
        }
        self.shared.progress.notify_all();
    }
}

struct Driver<'a> {
    node: Node,
    network: Network,
    connect_timeout: Duration,
    observer: Arc<dyn Observer>,
    callers: &'a mut Callers,
    flush_at: Option<Instant>,
    /// The last proposal, which is the one that a verdict to launch answers.
    proposed: Option<Offer>,
    /// Once closing: until when to stay for other ranks, and until when to wait at all.
    closing: Option<(Instant, Instant)>,
}

impl<'a> Driver<'a> {
    fn new(
        listener: Listener,
        config: Config,
        observer: Arc<dyn Observer>,
        callers: &'a mut Callers,
        inputs: mpsc::Sender<Input>,
    ) -> Result<Self, Error> {
        let rank = config.rank;
        let hosts: Vec<u32> = config.peers.iter().map(|peer| peer.host).collect();
        let tree = Arc::new(Tree::new(&hosts));
        let node = Node::new(tree.clone(), rank, config.heartbeat_timeout, Instant::now())
            .ok_or(Error::Rank { rank, world: hosts.len() })?;
        callers.shared.state.lock().neighbours = node.neighbours();
        Ok(Self {
            node,
            network: Network::open(listener, &config, &tree, inputs)?,
            connect_timeout: config.connect_timeout,
            observer,
            callers,
            flush_at: None,
            proposed: None,
            closing: None,
        })
    }

    async fn run(mut self, mut inputs: mpsc::Receiver<Input>, ready: &Ready) -> Result<(), Error> {
        let mut result = self.connect(&mut inputs).await;
        let mut last_words = Bytes::new();
        if result.is_ok() {
            ready.send(Ok(())).ok();
            result = self.serve(&mut inputs).await;
            drop(inputs);
            last_words = self.say_goodbye().await;
        }
        // The goodbye rides on the close too, for a neighbour that has not acknowledged the stream.
        self.network.close(&last_words).await;
        result
    }

    /// Brings the links up, while already serving those that are.
    async fn connect(&mut self, inputs: &mut mpsc::Receiver<Input>) -> Result<(), Error> {
        let deadline = after(Instant::now(), self.connect_timeout);
        while !self.network.awaited().is_empty() {
            let wake = self.node.poll_timeout().map_or(deadline, |at| at.min(deadline));
            tokio::select! {
                Some(input) = inputs.recv() => self.receive(input)?,
                () = sleep_until(wake.into()) => {
                    if Instant::now() >= deadline {
                        return Err(Error::Timeout { missing: self.network.awaited(), waited: self.connect_timeout });
                    }
                }
            }
            self.turn()?;
        }
        Ok(())
    }

    async fn serve(&mut self, inputs: &mut mpsc::Receiver<Input>) -> Result<(), Error> {
        let shared = self.callers.shared.clone();
        let mut timer = std::pin::pin!(sleep(Duration::ZERO));
        loop {
            let linger = self.closing.map(|(linger, _)| linger);
            if linger.is_some_and(|linger| !self.node.is_needed() || Instant::now() >= linger) {
                return Ok(());
            }
            // Moving a timer earlier costs a system call, so one that fires too soon is left alone.
            let wake = [self.node.poll_timeout(), self.flush_at, linger].into_iter().flatten().min();
            if let Some(wake) = wake.filter(|&wake| timer.is_elapsed() || wake < timer.deadline().into_std())
            {
                timer.as_mut().reset(wake.into());
            }
            tokio::select! {
                biased;
                () = shared.wake_driver.notified() => self.run_commands(),
                Some(input) = inputs.recv() => self.receive(input)?,
                () = &mut timer, if wake.is_some() => {}
            }
            self.turn()?;
        }
    }

    async fn say_goodbye(&mut self) -> Bytes {
        let goodbye = self.node.handle_close();
        self.transmit();
        let now = Instant::now();
        let deadline = self.closing.map_or(now, |(_, deadline)| deadline);
        self.network.finish(deadline.clamp(now + GOODBYE_WAIT.0, now + GOODBYE_WAIT.1)).await;
        goodbye
    }

    /// Catches up with the launches that the ranks have agreed on among themselves.
    fn read_board(&mut self) {
        let mut state = self.callers.shared.state.lock();
        let agreed = state.board.as_ref().map_or(0, |board| board.agreed());
        if agreed > self.node.confirmed() {
            state.release_posts();
            drop(state);
            self.run_commands();
            self.node.handle_board(agreed, Instant::now());
        }
    }

    fn receive(&mut self, input: Input) -> Result<(), Error> {
        self.read_board();
        let now = Instant::now();
        match input {
            Input::Bytes(from, bytes) => self.node.handle_bytes(from, &bytes, now),
            Input::Ended(from, connection, last_words) => {
                if self.network.is_last(from, connection) {
                    self.node.handle_unlinked(from, &last_words, now);
                }
            }
            Input::Called(link) if link.rank == VISITOR => self.network.handle_visitor(link),
            Input::Called(link) => {
                if let Some(neighbour) = self.network.handle_called(link) {
                    self.node.handle_linked(neighbour, now);
                }
            }
            Input::Dialled(link, outbox) => {
                if let Some(neighbour) = self.network.handle_dialled(link, outbox) {
                    self.node.handle_linked(neighbour, now);
                }
            }
            Input::Refused(error) => return Err(error),
            Input::Probed(rank, is_open) => self.node.handle_probe(rank, is_open),
            Input::Visited(Request { ranks, question, wait }, reply) => {
                self.node.handle_survey(
                    self.callers.token(Caller::Visitor(reply)),
                    &ranks,
                    question,
                    wait,
                    now,
                );
            }
        }
        Ok(())
    }

    fn run_commands(&mut self) {
        let now = Instant::now();
        let mut state = self.callers.shared.state.lock();
        if self.flush_at.is_some_and(|at| at <= now) {
            self.flush_at = None;
            // While posts keep coming the timer stays armed, so that posting never has to wake this thread.
            state.flush_armed = state.release_posts();
        }
        if state.flush_armed {
            self.flush_at.get_or_insert(now + FLUSH_DELAY);
        }
        let commands = std::mem::take(&mut state.commands);
        drop(state);

        for command in commands {
            match command {
                Command::Agreements(agreements) => {
                    agreements.iter().for_each(|agreement| self.node.handle_agreement(agreement, now));
                }
                Command::Posts(offers) => self.node.handle_posts(&offers, now),
                Command::Propose(offer, proposal, ticket) => {
                    self.node.handle_propose(
                        self.callers.token(Caller::Ticket(ticket)),
                        &offer,
                        proposal,
                        now,
                    );
                    self.proposed = Some(offer);
                }
                Command::Decline(group_call, ticket) => {
                    self.node.handle_decline(self.callers.token(Caller::Ticket(ticket)), &group_call, now);
                }
                Command::Waiting(ranks) => self.node.handle_waiting(&ranks, now),
                Command::AnnounceOnce { topic, audience, payload } => {
                    self.node.handle_announce_once(topic, &audience, payload, now);
                }
                Command::Survey { ranks, question, wait, result } => {
                    let token = self.callers.token(Caller::Survey(ranks.clone(), result));
                    self.node.handle_survey(token, &ranks, question, wait, now);
                }
                Command::Elect { topic, among, term, result } => {
                    self.node.handle_elect(
                        self.callers.token(Caller::Election(result)),
                        topic,
                        &among,
                        term,
                        now,
                    );
                }
                Command::Gather(value, gather, gathering) => {
                    self.node.handle_gather(self.callers.token(Caller::Gather(gathering)), value, gather);
                }
                Command::Close { wait } => {
                    self.closing.get_or_insert((now + MAX_LINGER.min(wait / 2), after(now, wait)));
                }
            }
        }
    }

    /// Runs the timers that are due, and carries out whatever the node has decided.
    fn turn(&mut self) -> Result<(), Error> {
        if self.flush_at.is_some_and(|at| at <= Instant::now()) {
            self.run_commands();
        }
        if self.node.poll_timeout().is_some_and(|at| at <= Instant::now()) {
            self.read_board();
            let now = Instant::now();
            self.node.handle_timeout(now, |rank| self.observer.alive(rank));
            self.network.probe(self.node.suspects(), now);
        }
        // Before any ticket or observer hears of it, so that they see counts at least as new.
        let mut state = self.callers.shared.state.lock();
        state.limit = self.node.limit();
        let advanced = state.confirmed < self.node.confirmed();
        // A proposal's launch is counted when its verdict is delivered, and `confirmed` must not lead.
        state.confirmed = self.node.confirmed().clamp(state.confirmed, state.launches);
        drop(state);
        while let Some(event) = self.node.poll_event() {
            self.deliver(event)?;
        }
        while let Some(completion) = self.node.poll_completion() {
            self.complete(completion);
        }
        if advanced {
            self.callers.shared.progress.notify_all();
        }
        self.transmit();
        Ok(())
    }

    fn transmit(&mut self) {
        while let Some(Transmit { to, bytes }) = self.node.poll_transmit() {
            self.network.send(to, bytes);
        }
    }

    fn complete(&mut self, completion: Completion) {
        let (Completion::Elected(token, _) | Completion::Gathered(token, _)) = completion;
        match (self.callers.waiting.remove(&token), completion) {
            (Some(Caller::Election(result)), Completion::Elected(_, won)) => result.fill(won),
            (Some(Caller::Gather(gathering)), Completion::Gathered(_, values)) => gathering.0.fill(values),
            _ => {}
        }
    }

    fn deliver(&mut self, event: Event) -> Result<(), Error> {
        let Shared { state, progress, .. } = &*self.callers.shared;
        match event {
            Event::Verdict { token, result } => {
                if let Ok(Verdict::Launch { partitions }) = &result {
                    let state = &mut *state.lock();
                    if let Some((ballots, offer)) = state.ballots.as_mut().zip(self.proposed.take()) {
                        ballots.handle_launch(state.launches, &offer, partitions);
                    }
                    state.launches += 1;
                    state.confirmed = self.node.confirmed().min(state.launches);
                }
                if let Some(Caller::Ticket(ticket)) = self.callers.waiting.remove(&token) {
                    ticket.0.fill(result);
                }
            }
            Event::Failed(failure) => {
                tracing::debug!(%failure, "launches cannot go on");
                let failure = state.lock().failure.get_or_insert(failure).clone();
                self.observer.failed(&failure);
                progress.notify_all();
            }
            Event::Gone { rank, clean } => {
                tracing::debug!(%rank, clean, "a rank is gone");
                let mut state = state.lock();
                // The ranks of one loss come one after the other.
                if !clean && state.losses.last().is_none_or(|loss| !loss.ranks.contains(&rank)) {
                    state.losses.extend(self.node.loss(rank));
                }
                state.neighbours = self.node.neighbours();
                drop(state);
                self.observer.gone(rank, clean);
            }
            Event::Unlinked(rank) => {
                state.lock().neighbours = self.node.neighbours();
                self.network.unlink(rank, &self.node.last_words_for(rank))?;
            }
            Event::Notice { from, payload } => self.observer.notice(from, &payload),
            Event::Question { id, question } => {
                self.node.handle_answer(id, self.observer.answer(&question), Instant::now());
            }
            Event::Surveyed { token, survey } => match self.callers.waiting.remove(&token) {
                Some(Caller::Survey(_, result)) => result.fill(survey),
                Some(Caller::Visitor(reply)) => _ = reply.send(Inspection { survey, gone: self.node.gone() }),
                _ => {}
            },
            Event::SilenceChanged => {
                let now = Instant::now();
                state.lock().silent =
                    self.node.silent(now).into_iter().map(|(rank, quiet)| (rank, quiet, now)).collect();
            }
        }
        Ok(())
    }
}
