//! Runs a coordinator on real connections and a real clock.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, timeout};

use super::channel::{Channel, Side, Transport, is_refusal};
use crate::flight;
use crate::output::say;
use crate::plan::{JobKey, Meeting};
use crate::rendezvous::{Conn, Coordinator, Ledger, Order, Output, Report, TICK};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// Orders that a host has not read. One that falls so far behind is dropped.
const MAX_UNSENT: usize = 256;
/// Hosts that were turned away are named once each, up to this many.
const MAX_NAMED_REFUSALS: usize = 16;

enum Event {
    Opened(Box<Channel>),
    Refused(IpAddr, String),
    Report(Conn, Report),
    Closed(Conn),
    Explained(Option<String>),
}

/// Where connections are handed to a running coordinator.
#[derive(Clone)]
pub struct EventLoop {
    events: mpsc::Sender<Event>,
    identity: Arc<(JobKey, String)>,
}

/// A coordinator's ties to etcd.
pub struct Lease {
    /// It may act until then.
    pub until: watch::Receiver<Instant>,
    pub save: watch::Sender<Option<Ledger>>,
    /// The `attempts` of each ledger that has been saved.
    pub saved: mpsc::UnboundedReceiver<u32>,
}

impl EventLoop {
    /// The future runs the coordinator, whose clock must start now, until it is over or its lease ends.
    /// `python` makes the report on a job that fails.
    pub fn new(
        coordinator: Coordinator,
        meeting: &Meeting,
        lease: Option<Lease>,
        python: Option<PathBuf>,
    ) -> (Self, impl Future<Output = ()> + use<>) {
        let (events, inbox) = mpsc::channel(1024);
        let event_loop = Self {
            events: events.clone(),
            identity: Arc::new((meeting.key.clone(), meeting.run_id.clone())),
        };
        (event_loop, serve(coordinator, events, inbox, lease, python))
    }

    pub fn receive(&self, stream: Box<dyn Transport>, peer: IpAddr) {
        let Self { events, identity } = self.clone();
        tokio::spawn(async move {
            let opening = Channel::open(stream, Side::Coordinator, &identity.0, &identity.1);
            let event = match timeout(HANDSHAKE_TIMEOUT, opening).await {
                Ok(Ok(channel)) => Event::Opened(Box::new(channel)),
                Ok(Err(error)) if is_refusal(&error) => Event::Refused(peer, error.to_string()),
                _ => return,
            };
            let _ = events.send(event).await;
        });
    }
}

async fn serve(
    mut coordinator: Coordinator,
    events: mpsc::Sender<Event>,
    mut inbox: mpsc::Receiver<Event>,
    mut lease: Option<Lease>,
    python: Option<PathBuf>,
) {
    let start = Instant::now();
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut outboxes, mut relays) = (HashMap::<Conn, mpsc::Sender<Order>>::new(), JoinSet::new());
    let (mut next_conn, mut refused) = (0.., HashSet::new());
    while !coordinator.is_over() {
        let saved = async { lease.as_mut()?.saved.recv().await };
        tokio::select! {
            Some(event) = inbox.recv() => match event {
                Event::Opened(channel) => {
                    let (conn, events) = (next_conn.next().unwrap_or(Conn::MAX), events.clone());
                    let (outbox, orders) = mpsc::channel(MAX_UNSENT);
                    outboxes.insert(conn, outbox);
                    relays.spawn(async move {
                        channel.relay(orders, &events, |report| Event::Report(conn, report)).await;
                        let _ = events.send(Event::Closed(conn)).await;
                    });
                }
                Event::Refused(peer, why) => {
                    if refused.len() < MAX_NAMED_REFUSALS && refused.insert((peer, why.clone())) {
                        say(format!("turned away {peer}, which {why}"));
                    }
                }
                Event::Report(conn, report) => coordinator.handle_report(conn, report, start.elapsed()),
                Event::Explained(report) => coordinator.handle_explained(report),
                Event::Closed(conn) => {
                    outboxes.remove(&conn);
                    coordinator.handle_disconnect(conn, start.elapsed());
                    while relays.try_join_next().is_some() {}
                }
            },
            Some(attempts) = saved => coordinator.handle_saved(attempts),
            _ = ticks.tick() => coordinator.handle_tick(start.elapsed()),
        }
        // Once the lease may have run out, not even a pong leaves, as it would prolong a member's own.
        if lease.as_ref().is_some_and(|lease| Instant::now() >= *lease.until.borrow()) {
            return say("this host's lease in etcd has run out, so it no longer coordinates the job");
        }
        while let Some(output) = coordinator.poll_output() {
            match (output, &lease) {
                (Output::Send(conn, order), _) => {
                    if outboxes.get(&conn).is_some_and(|outbox| outbox.try_send(order).is_err()) {
                        outboxes.remove(&conn);
                    }
                }
                (Output::Explain(excerpts), _) => {
                    let (python, events) = (python.clone(), events.clone());
                    tokio::task::spawn_blocking(move || {
                        let report = python.and_then(|python| flight::report_excerpts(&python, excerpts));
                        let _ = events.blocking_send(Event::Explained(report));
                    });
                }
                (Output::Close(conn), _) => _ = outboxes.remove(&conn),
                (Output::Save(ledger), Some(lease)) => _ = lease.save.send_replace(Some(ledger)),
                (Output::Save(ledger), None) => coordinator.handle_saved(ledger.attempts),
            }
        }
    }
    drop((outboxes, inbox, lease));
    while relays.join_next().await.is_some() {}
}
