//! The loop that connects a `Node` to its links, its timers and the rank's threads.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use quinn::{Connection, Endpoint, EndpointConfig, TokioRuntime};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until, timeout, timeout_at};
use tpu_dist_collectives::WorldRank;

use super::link::{Hello, Input, Link};
use super::tls;
use crate::proto::{Event, Node, Transmit, Tree, after};
use crate::shared::{Command, Shared, Slot, Ticket};
use crate::{Config, Error, Listener, Observer, Survey, Verdict};

/// Posts are promised to leave within 20 ms. The rest is for the timer's grain and the scheduler.
const FLUSH_DELAY: Duration = Duration::from_millis(15);
/// The longest that a closing rank stays on for the ranks below it.
const MAX_LINGER: Duration = Duration::from_millis(500);
/// The shortest and longest wait for neighbours to acknowledge a goodbye.
const GOODBYE_WAIT: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));
/// Callers that have not authenticated yet. More are ignored, and a real child then sends again.
const MAX_CALLERS: usize = 1024;
const CALLER_TIMEOUT: Duration = Duration::from_secs(30);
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
    let mut callers =
        Callers { rank: config.rank, shared, tickets: HashMap::new(), surveys: HashMap::new(), tokens: 0 };
    let result = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Error::Io)
        .and_then(|runtime| {
            runtime
                .block_on(async { Driver::new(listener, config, observer, &mut callers)?.run(&ready).await })
        });
    if let Err(error) = result {
        ready.send(Err(error)).ok();
    }
}

/// The threads that wait for the driver. However it ends, dropping this lets them all go.
struct Callers {
    rank: WorldRank,
    shared: Arc<Shared>,
    tickets: HashMap<u64, Ticket>,
    surveys: HashMap<u64, (Vec<WorldRank>, Arc<Slot<Survey>>)>,
    tokens: u64,
}

impl Drop for Callers {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        state.closed = true;
        let mut tickets: Vec<_> = self.tickets.drain().map(|(_, ticket)| ticket).collect();
        let mut surveys: Vec<_> = self.surveys.drain().map(|(_, survey)| survey).collect();
        for command in state.commands.drain(..) {
            match command {
                Command::Propose(.., ticket) | Command::Decline(_, ticket) => tickets.push(ticket),
                Command::Survey { ranks, result, .. } => surveys.push((ranks, result)),
                _ => {}
            }
        }
        tickets.iter().for_each(|ticket| ticket.0.fill(Err(state.refusal(self.rank))));
        surveys
            .into_iter()
            .for_each(|(unreachable, result)| result.fill(Survey { unreachable, ..Survey::default() }));
        self.shared.progress.notify_all();
    }
}

struct Driver<'a> {
    node: Node,
    config: Config,
    hello: Hello,
    parent: Option<WorldRank>,
    observer: Arc<dyn Observer>,
    callers: &'a mut Callers,
    endpoint: Endpoint,
    outboxes: HashMap<WorldRank, UnboundedSender<Bytes>>,
    /// The other ends of the outboxes of links that are not up yet.
    awaited: HashMap<WorldRank, UnboundedReceiver<Bytes>>,
    connections: HashMap<WorldRank, Connection>,
    links: JoinSet<()>,
    flush_at: Option<Instant>,
    /// Once closing: until when to stay for other ranks, and until when to wait at all.
    closing: Option<(Instant, Instant)>,
}

impl<'a> Driver<'a> {
    fn new(
        listener: Listener,
        config: Config,
        observer: Arc<dyn Observer>,
        callers: &'a mut Callers,
    ) -> Result<Self, Error> {
        let rank = config.rank;
        let hosts: Vec<u32> = config.peers.iter().map(|peer| peer.host).collect();
        let tree = Arc::new(Tree::new(&hosts));
        let node = Node::new(tree.clone(), rank, config.heartbeat_timeout, Instant::now())
            .ok_or(Error::Rank { rank, world: hosts.len() })?;
        let layout =
            blake3::hash(&hosts.iter().flat_map(|host| host.to_le_bytes()).collect::<Vec<_>>()).into();

        let (server, client) = tls::configs(&config.secret).map_err(io::Error::other)?;
        let mut endpoint =
            Endpoint::new(EndpointConfig::default(), Some(server), listener.socket, Arc::new(TokioRuntime))?;
        endpoint.set_default_client_config(client);

        let (mut outboxes, mut awaited) = (HashMap::new(), HashMap::new());
        for neighbour in tree.neighbours(rank) {
            let (sender, receiver) = mpsc::unbounded_channel();
            outboxes.insert(neighbour, sender);
            awaited.insert(neighbour, receiver);
        }
        Ok(Self {
            node,
            config,
            hello: Hello { rank, layout },
            parent: tree.parent(rank),
            observer,
            callers,
            endpoint,
            outboxes,
            awaited,
            connections: HashMap::new(),
            links: JoinSet::new(),
            flush_at: None,
            closing: None,
        })
    }

    async fn run(mut self, ready: &Ready) -> Result<(), Error> {
        let (sender, mut inputs) = mpsc::channel(INPUT_QUEUE);
        let mut result = self.connect(&sender, &mut inputs).await;
        let mut last_words = Bytes::new();
        if result.is_ok() {
            ready.send(Ok(())).ok();
            result = self.serve(&mut inputs).await;
            drop(inputs);
            last_words = self.say_goodbye().await;
        }
        // The goodbye rides on the close too, for a neighbour that has not acknowledged the stream.
        self.endpoint.close(0u8.into(), &last_words);
        // Long enough to send the closes. Draining fully would take three probe timeouts.
        timeout(Duration::from_millis(2), self.endpoint.wait_idle()).await.ok();
        result
    }

    /// Brings the links up, while already serving those that are.
    async fn connect(
        &mut self,
        sender: &mpsc::Sender<Input>,
        inputs: &mut mpsc::Receiver<Input>,
    ) -> Result<(), Error> {
        let deadline = after(Instant::now(), self.config.connect_timeout);
        let hello = self.hello;
        let (mut dialing, mut accepting) = (JoinSet::new(), JoinSet::new());
        if let Some(rank) = self.parent {
            let addr = self.config.peers[rank.index()].addr;
            let refused = move |reason: String| Error::Refused { rank, addr, reason };
            let connecting =
                self.endpoint.connect(addr, tls::SERVER_NAME).map_err(|e| refused(e.to_string()))?;
            dialing.spawn(async move {
                Link::dial(connecting, hello, rank).await.map_err(|e| refused(e.to_string()))
            });
        }
        while !self.awaited.is_empty() {
            let wake = self.node.poll_timeout().map_or(deadline, |at| at.min(deadline));
            tokio::select! {
                Some(Ok(link)) = dialing.join_next() => self.adopt(link?, sender),
                Some(incoming) = self.endpoint.accept() => {
                    if accepting.len() < MAX_CALLERS {
                        accepting.spawn(timeout(CALLER_TIMEOUT, Link::accept(incoming, hello)));
                    } else {
                        incoming.ignore();
                    }
                }
                Some(caller) = accepting.join_next() => match caller {
                    Ok(Ok(Ok(link))) if Some(link.rank) != self.parent => self.adopt(link, sender),
                    Ok(Ok(Err(error))) => tracing::debug!(%error, "turned a caller away"),
                    _ => {}
                },
                Some(input) = inputs.recv() => self.receive(input),
                () = sleep_until(wake.into()) => {
                    if Instant::now() >= deadline {
                        let mut missing: Vec<_> = self.awaited.keys().copied().collect();
                        missing.sort();
                        return Err(Error::Timeout { missing, waited: self.config.connect_timeout });
                    }
                }
            }
            self.turn()?;
        }
        // Nobody else has any business here. Packets that start a connection are now dropped unread.
        self.endpoint.set_server_config(None);
        Ok(())
    }

    fn adopt(&mut self, link: Link, sender: &mpsc::Sender<Input>) {
        let Some(outbox) = self.awaited.remove(&link.rank) else {
            return link.connection.close(0u8.into(), b"this rank is not expected here");
        };
        self.node.handle_linked(link.rank, Instant::now());
        self.connections.insert(link.rank, link.connection.clone());
        let hello = (Some(link.rank) != self.parent).then_some(self.hello);
        self.links.spawn(link.run(hello, outbox, sender.clone()));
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
                Some(input) = inputs.recv() => self.receive(input),
                () = &mut timer, if wake.is_some() => {}
            }
            self.turn()?;
        }
    }

    async fn say_goodbye(&mut self) -> Bytes {
        let goodbye = self.node.handle_close();
        self.transmit();
        self.outboxes.clear();
        let now = Instant::now();
        let deadline = self.closing.map_or(now, |(_, deadline)| deadline);
        let deadline = deadline.clamp(now + GOODBYE_WAIT.0, now + GOODBYE_WAIT.1);
        timeout_at(deadline.into(), async { while self.links.join_next().await.is_some() {} }).await.ok();
        goodbye
    }

    fn receive(&mut self, input: Input) {
        match input {
            Input::Bytes(from, bytes) => self.node.handle_bytes(from, &bytes, Instant::now()),
            Input::Ended(from, last_words) => self.node.handle_unlinked(from, &last_words, Instant::now()),
        }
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
            self.callers.tokens += 1;
            let token = self.callers.tokens;
            match command {
                Command::Posts(offers) => self.node.handle_posts(&offers, now),
                Command::Propose(offer, stance, ticket) => {
                    self.callers.tickets.insert(token, ticket);
                    self.node.handle_propose(token, &offer, stance, now);
                }
                Command::Decline(seat, ticket) => {
                    self.callers.tickets.insert(token, ticket);
                    self.node.handle_decline(token, &seat, now);
                }
                Command::Announce(payload) => self.node.handle_announce(payload),
                Command::Survey { ranks, question, wait, result } => {
                    self.node.handle_survey(token, &ranks, question, wait, now);
                    self.callers.surveys.insert(token, (ranks, result));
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
        let now = Instant::now();
        if self.node.poll_timeout().is_some_and(|at| at <= now) {
            self.node.handle_timeout(now, |rank| self.observer.alive(rank));
        }
        // Before any ticket or observer hears of it, so that they see counts at least as new.
        let mut state = self.callers.shared.state.lock();
        state.limit = self.node.limit();
        let advanced = state.confirmed < self.node.confirmed();
        // A proposal's launch is counted when its verdict is delivered, and `confirmed` must not lead.
        state.confirmed = self.node.confirmed().min(state.launches);
        drop(state);
        while let Some(event) = self.node.poll_event() {
            self.deliver(event)?;
        }
        if advanced {
            self.callers.shared.progress.notify_all();
        }
        self.transmit();
        Ok(())
    }

    fn transmit(&mut self) {
        while let Some(Transmit { to, bytes }) = self.node.poll_transmit() {
            if let Some(outbox) = self.outboxes.get(&to) {
                // A link that has ended says so through its input.
                outbox.send(bytes).ok();
            }
        }
    }

    fn deliver(&mut self, event: Event) -> Result<(), Error> {
        let Shared { state, progress, .. } = &*self.callers.shared;
        match event {
            Event::Verdict { token, result } => {
                if matches!(result, Ok(Verdict::Launch { .. })) {
                    let mut state = state.lock();
                    state.launches += 1;
                    state.confirmed = self.node.confirmed().min(state.launches);
                }
                if let Some(ticket) = self.callers.tickets.remove(&token) {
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
                self.observer.gone(rank, clean);
            }
            Event::Unlinked(rank) => {
                self.outboxes.remove(&rank);
                self.connections.remove(&rank).ok_or(Error::Lost { rank })?.close(0u8.into(), b"");
            }
            Event::Notice { from, payload } => self.observer.notice(from, &payload),
            Event::Question { id, question } => {
                self.node.handle_answer(id, self.observer.answer(&question), Instant::now());
            }
            Event::Surveyed { token, survey } => {
                if let Some((_, result)) = self.callers.surveys.remove(&token) {
                    result.fill(survey);
                }
            }
            Event::SilenceChanged => {
                let now = Instant::now();
                state.lock().silent =
                    self.node.silent(now).into_iter().map(|(rank, quiet)| (rank, quiet, now)).collect();
            }
        }
        Ok(())
    }
}
