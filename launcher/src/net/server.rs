//! Runs a coordinator on real connections and a real clock.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, MissedTickBehavior, timeout};

use super::connection::Connection;
use super::handshake::{Handshake, HandshakeError};
use crate::flight;
use crate::output::{Remarks, say};
use crate::rendezvous::{Conn, Coordinator, Ledger, Order, Output, Report, TICK};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// Orders that a host has not read. One that falls so far behind is dropped.
const MAX_UNSENT: usize = 256;

enum Event {
    /// With the address that it comes from, unless that is this process.
    Opened(Connection, Option<IpAddr>),
    Refused(IpAddr, String),
    Report(Conn, Report),
    Closed(Conn),
    Explained(Option<String>),
}

/// Takes connections for a running coordinator.
#[derive(Clone)]
pub struct Server {
    events: mpsc::Sender<Event>,
    handshake: Arc<Handshake>,
    called_at: Arc<Mutex<BTreeSet<IpAddr>>>,
}

/// A coordinator's ties to etcd.
pub struct Lease {
    /// It may act until then.
    pub until: watch::Receiver<Instant>,
    pub save: watch::Sender<Option<Ledger>>,
    /// The `attempts` of each ledger that has been saved, or why a try has failed.
    pub saved: mpsc::UnboundedReceiver<Result<u32, String>>,
    /// Ends once `save` is dropped, the last ledger is written and the lease is given back.
    pub upkeep: JoinHandle<()>,
}

impl Server {
    /// The task runs the coordinator, whose clock must start now, until it is over or its lease ends. `python` makes
    /// the report on a job that fails.
    pub fn start(
        coordinator: Coordinator,
        handshake: Arc<Handshake>,
        lease: Option<Lease>,
        python: Option<PathBuf>,
    ) -> (Self, JoinHandle<()>) {
        let (events, inbox) = mpsc::channel(1024);
        let server = Self { events: events.clone(), handshake, called_at: Arc::default() };
        let (outboxes, relays, remarks) = Default::default();
        let task = Task { coordinator, events, lease, python, outboxes, relays, remarks, next_conn: 0 };
        (server, tokio::spawn(task.run(inbox)))
    }

    /// This host's own connection.
    pub async fn connect(&self) -> Connection {
        let (near, far) = Connection::pair();
        let _ = self.events.send(Event::Opened(far, None)).await;
        near
    }

    pub fn accept(&self, stream: TcpStream) {
        let (Ok(local), Ok(peer)) = (stream.local_addr(), stream.peer_addr()) else { return };
        let (server, peer) = (self.clone(), peer.ip().to_canonical());
        tokio::spawn(async move {
            let event = match timeout(HANDSHAKE_TIMEOUT, server.handshake.accept(stream)).await {
                Ok(Ok(connection)) => {
                    server.called_at.lock().insert(local.ip().to_canonical());
                    Event::Opened(connection, Some(peer))
                }
                Ok(Err(HandshakeError::Mismatch(why))) => Event::Refused(peer, why),
                Ok(Err(HandshakeError::Denied(denial))) => Event::Refused(peer, denial.text().to_owned()),
                Ok(Err(HandshakeError::Io(_))) | Err(_) => return,
            };
            let _ = server.events.send(event).await;
        });
    }

    /// The addresses of this host at which the job's other hosts have called.
    pub fn called_at(&self) -> BTreeSet<IpAddr> {
        self.called_at.lock().clone()
    }
}

struct Task {
    coordinator: Coordinator,
    events: mpsc::Sender<Event>,
    lease: Option<Lease>,
    python: Option<PathBuf>,
    outboxes: HashMap<Conn, mpsc::Sender<Order>>,
    relays: JoinSet<()>,
    remarks: Remarks,
    next_conn: Conn,
}

impl Task {
    async fn run(mut self, mut inbox: mpsc::Receiver<Event>) {
        let start = Instant::now();
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.coordinator.is_over() {
            let saved = async { self.lease.as_mut()?.saved.recv().await };
            tokio::select! {
                Some(event) = inbox.recv() => self.handle(event, start.elapsed()),
                Some(saved) = saved => match saved {
                    Ok(attempts) => self.coordinator.handle_saved(attempts),
                    Err(why) => self.coordinator.handle_not_saved(why),
                },
                _ = ticks.tick() => self.coordinator.handle_tick(start.elapsed()),
            }
            // Once the lease may have run out, not even a pong leaves, as it would prolong a member's own.
            if self.lease.as_ref().is_some_and(|lease| Instant::now() >= *lease.until.borrow()) {
                say("this host's lease in etcd has run out, so it no longer coordinates the job");
                self.relays.abort_all();
                break;
            }
            while let Some(output) = self.coordinator.poll_output() {
                self.carry_out(output);
            }
        }
        drop((self.outboxes, inbox));
        let upkeep = self.lease.map(|lease| lease.upkeep);
        while self.relays.join_next().await.is_some() {}
        if let Some(upkeep) = upkeep {
            let _ = upkeep.await;
        }
    }

    fn handle(&mut self, event: Event, now: Duration) {
        match event {
            Event::Opened(connection, peer) => self.open(connection, peer),
            Event::Refused(peer, why) => self.remarks.say(format!("turned away {peer}, which {why}")),
            Event::Report(conn, report) => self.coordinator.handle_report(conn, report, now),
            Event::Explained(report) => self.coordinator.handle_explained(report),
            Event::Closed(conn) => {
                self.outboxes.remove(&conn);
                self.coordinator.handle_disconnect(conn, now);
                while self.relays.try_join_next().is_some() {}
            }
        }
    }

    fn open(&mut self, connection: Connection, peer: Option<IpAddr>) {
        let (conn, events) = (self.next_conn, self.events.clone());
        self.next_conn += 1;
        let (outbox, orders) = mpsc::channel(MAX_UNSENT);
        self.outboxes.insert(conn, outbox);
        let received = move |mut report| {
            // A host behind a gateway does not know the address that others see.
            if let Report::Join { hello, .. } = &mut report {
                hello.addresses.extend(peer);
            }
            Event::Report(conn, report)
        };
        self.relays.spawn(async move {
            connection.relay(orders, &events, received).await;
            let _ = events.send(Event::Closed(conn)).await;
        });
    }

    fn carry_out(&mut self, output: Output) {
        match (output, &self.lease) {
            (Output::Send(conn, order), _) => {
                if self.outboxes.get(&conn).is_some_and(|outbox| outbox.try_send(order).is_err()) {
                    self.outboxes.remove(&conn);
                }
            }
            (Output::Explain(excerpts), _) => {
                let (python, events) = (self.python.clone(), self.events.clone());
                tokio::task::spawn_blocking(move || {
                    let report = python.and_then(|python| flight::report_excerpts(&python, excerpts));
                    let _ = events.blocking_send(Event::Explained(report));
                });
            }
            (Output::Close(conn), _) => _ = self.outboxes.remove(&conn),
            (Output::Save(ledger), Some(lease)) => _ = lease.save.send_replace(Some(ledger)),
            (Output::Save(ledger), None) => self.coordinator.handle_saved(ledger.attempts),
        }
    }
}
