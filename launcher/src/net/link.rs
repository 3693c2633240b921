//! Gets this host a connection to the coordinator, whichever driver says who that is.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::{Mutex, mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tpu_dist_store::Server;

use super::channel::{Channel, Side, Transport, is_refusal};
use super::event_loop::{EventLoop, Lease};
use super::{built_in, etcd, listener};
use crate::endpoint::Endpoint;
use crate::plan::{Backend, Meeting, random};
use crate::rendezvous::{Contact, Coordinator, Hello, Ledger, Order, Report, Rules, Time};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub enum LinkEvent {
    Trouble(String),
    Fatal(String),
    Up { contact: Contact, remote: Option<String> },
    Order(Order),
    Down(String),
}

pub enum Obstacle {
    /// Worth another try. The text reads on from "waiting for".
    Passing(String),
    Fatal(String),
}

pub struct Connection {
    channel: Channel,
    contact: Contact,
    /// The coordinator, as messages name it, unless it is in this process.
    remote: Option<String>,
}

/// What outlives any one connection.
pub struct Site {
    pub meeting: Meeting,
    hello: Hello,
    rules: Rules,
    python: Option<PathBuf>,
    store: Server,
    event_loop: watch::Sender<Option<EventLoop>>,
    /// The listener's port, once it is open.
    pub port: Option<u16>,
    /// A coordinator has been reached before.
    pub has_met: bool,
    /// Tries so far, by which etcd's endpoints take turns.
    pub tries: usize,
    /// The coordinator that runs here, and its upkeep.
    pub coordinator: Option<JoinHandle<()>>,
}

impl Site {
    pub fn open_listener(&mut self, only: Option<IpAddr>, port: u16) -> io::Result<u16> {
        let port = self.port.map_or_else(
            || listener::open(only, port, self.store.clone(), self.event_loop.subscribe()),
            Ok,
        )?;
        Ok(*self.port.insert(port))
    }

    /// Opens the listener if need be, and says where it is. `source` is this host's address towards `via`.
    pub async fn contact(
        &mut self,
        source: IpAddr,
        via: IpAddr,
        loopback_only: bool,
    ) -> Result<Contact, Obstacle> {
        let addr = match self.meeting.local_addr.clone().map(|host| Endpoint { host, port: 0 }) {
            Some(chosen) if self.meeting.size.max > 1 || chosen.is_loopback() => {
                let found = chosen.resolve().await.ok().and_then(|addrs| addrs.first().map(SocketAddr::ip));
                found.ok_or_else(|| Obstacle::Passing(format!("--local-addr {} to resolve", chosen.host)))?
            }
            _ => source,
        };
        let only = (loopback_only && addr.is_loopback()).then_some(addr);
        let store_port = self
            .open_listener(only, 0)
            .map_err(|error| Obstacle::Fatal(format!("cannot listen for workers: {error}")))?;
        Ok(Contact { addr, store_port, via })
    }

    /// Makes this host the coordinator. The caller runs the future, as `coordinator`.
    pub fn become_coordinator(
        &mut self,
        inherited: Option<Ledger>,
        lease: Option<Lease>,
    ) -> Result<impl Future<Output = ()> + use<>, Obstacle> {
        let seed = random().map_err(|error| Obstacle::Fatal(error.to_string()))?;
        let coordinator =
            Coordinator::new(self.rules.clone(), self.hello.clone(), inherited, seed, Time::ZERO);
        let (event_loop, serving) = EventLoop::new(coordinator, &self.meeting, lease, self.python.clone());
        self.event_loop.send_replace(Some(event_loop));
        Ok(serving)
    }

    /// Connects to the coordinator in this process.
    pub async fn join_own(&self, contact: Contact) -> Result<Connection, Obstacle> {
        let (near, far) = tokio::io::duplex(64 << 10);
        if let Some(event_loop) = &*self.event_loop.borrow() {
            event_loop.receive(Box::new(far), Ipv4Addr::LOCALHOST.into());
        }
        let channel = self.greet(Box::new(near), "this host's coordinator").await?;
        Ok(Connection { channel, contact, remote: None })
    }

    /// Connects to the first of `addrs` that answers, and gives this host's address and that one.
    pub async fn dial(&self, addrs: &[SocketAddr]) -> io::Result<(TcpStream, IpAddr, IpAddr)> {
        let mut error = io::Error::other("the name has no address");
        for addr in addrs {
            match self.promptly(TcpStream::connect(addr)).await {
                // A free port in the ephemeral range can end up connected to itself.
                Ok(stream) if stream.local_addr()? == *addr => {
                    error = io::ErrorKind::ConnectionRefused.into()
                }
                Ok(stream) => {
                    stream.set_nodelay(true)?;
                    let source = stream.local_addr()?.ip().to_canonical();
                    return Ok((stream, source, addr.ip()));
                }
                Err(failure) => error = failure,
            }
        }
        Err(error)
    }

    pub async fn join(
        &self,
        stream: TcpStream,
        contact: Contact,
        name: String,
    ) -> Result<Connection, Obstacle> {
        let channel = self.greet(Box::new(stream), &format!("the coordinator at {name}")).await?;
        Ok(Connection { channel, contact, remote: Some(name) })
    }

    async fn greet(&self, stream: Box<dyn Transport>, whom: &str) -> Result<Channel, Obstacle> {
        let opening = Channel::open(stream, Side::Member, &self.meeting.key, &self.meeting.run_id);
        self.promptly(opening).await.map_err(|error| match is_refusal(&error) {
            true => Obstacle::Fatal(format!("{whom} {error}")),
            false => Obstacle::Passing(format!("{whom} ({})", plainly(&error))),
        })
    }

    pub async fn promptly<T>(&self, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        timeout(self.meeting.conf.heartbeat_timeout, step).await?
    }
}

/// An I/O error without its number.
pub fn plainly(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
            "the connection was closed".to_owned()
        }
        io::ErrorKind::TimedOut => "no answer".to_owned(),
        _ => error.to_string().split(" (os error").next().unwrap_or_default().to_lowercase(),
    }
}

/// This host's end of the network.
pub struct Network {
    site: Arc<Mutex<Site>>,
    pub store: Server,
}

/// One try to reach the coordinator, and the connection that comes of it. Dropping it ends both.
pub struct Link {
    pub reports: mpsc::Sender<Report>,
    pub events: mpsc::Receiver<LinkEvent>,
    task: JoinHandle<()>,
}

impl Network {
    pub fn new(meeting: Meeting, hello: Hello, rules: Rules, python: Option<PathBuf>) -> Self {
        let (store, event_loop) = (Server::default(), watch::Sender::new(None));
        let site = Site {
            meeting,
            hello,
            rules,
            python,
            store: store.clone(),
            event_loop,
            port: None,
            has_met: false,
            tries: 0,
            coordinator: None,
        };
        Self { site: Arc::new(Mutex::new(site)), store }
    }

    pub fn connect(&self) -> Link {
        let ((reports, outbox), (inbox, events)) = (mpsc::channel(256), mpsc::channel(256));
        let site = self.site.clone();
        let task = tokio::spawn(async move {
            let connection = tokio::select! {
                connection = async { keep_trying(&mut *site.lock().await, &inbox).await } => connection,
                () = inbox.closed() => None,
            };
            let Some(Connection { channel, contact, remote }) = connection else { return };
            let _ = inbox.send(LinkEvent::Up { contact, remote: remote.clone() }).await;
            let error = channel.relay(outbox, &inbox, LinkEvent::Order).await;
            let why = remote.map_or("it has stepped down".to_owned(), |_| plainly(&error));
            let _ = inbox.send(LinkEvent::Down(why)).await;
        });
        Link { reports, events, task }
    }

    /// Lets last words leave: this host's and, if it coordinates, the verdict.
    pub async fn close(&self, link: Option<Link>) {
        if let Some(Link { reports, events, task }) = link {
            drop((reports, events));
            let _ = task.await;
        }
        let coordinator = self.site.lock().await.coordinator.take();
        if let Some(coordinator) = coordinator {
            let _ = coordinator.await;
        }
    }
}

async fn keep_trying(site: &mut Site, events: &mpsc::Sender<LinkEvent>) -> Option<Connection> {
    let mut pause = FIRST_PAUSE;
    if site.has_met {
        // A coordinator that accepts and then closes must not be called in a tight loop.
        tokio::time::sleep(5 * FIRST_PAUSE).await;
    }
    loop {
        let outcome = match site.meeting.backend.clone() {
            Backend::BuiltIn { endpoint, is_host } => built_in::connect(site, &endpoint, is_host).await,
            Backend::Etcd(access) => etcd::connect(site, &access).await,
        };
        match outcome {
            Ok(connection) => {
                site.has_met = true;
                return Some(connection);
            }
            Err(Obstacle::Passing(text)) => events.send(LinkEvent::Trouble(text)).await.ok()?,
            Err(Obstacle::Fatal(text)) => return events.send(LinkEvent::Fatal(text)).await.ok().and(None),
        }
        site.tries += 1;
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
