//! Gets this host a connection to the coordinator, and gets it another when that is lost.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::TcpStream;
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::admission::Denial;
use super::connection::Connection;
use super::election::{Leader, advertise, elect};
use super::error::ConnectError;
use super::handshake::{Handshake, HandshakeError};
use super::listener::Listener;
use super::server::{Lease, Server};
use crate::plan::{Backend, Meeting, random};
use crate::rendezvous::{Assignment, Contact, Coordinator, Hello, Ledger, Order, Report, Rules, Time};
use crate::text::io_error;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Kubernetes lets a pod's name be cached for 30 s.
const NAME_CACHE_TIMEOUT: Duration = Duration::from_secs(40);

pub enum LinkEvent {
    Trouble(String),
    Fatal(String),
    /// `remote` is the coordinator, as messages name it, unless it is in this process.
    Up {
        contact: Contact,
        remote: Option<String>,
    },
    Order(Order),
    Down(String),
}

/// One try to reach the coordinator, and the connection that comes of it. Dropping it ends both.
pub struct Link {
    pub reports: mpsc::Sender<Report>,
    pub events: mpsc::Receiver<LinkEvent>,
    task: JoinHandle<()>,
}

/// This host's end of the network.
pub struct Network {
    connector: Arc<Mutex<Connector>>,
    listener: Listener,
    max_hosts: u32,
}

impl Network {
    pub fn new(meeting: Meeting, hello: Hello, rules: Rules, python: Option<PathBuf>) -> Result<Self> {
        let (listener, max_hosts) = (Listener::default(), meeting.size.max);
        let connector = Connector {
            handshake: Arc::new(Handshake::new(&meeting)?),
            listener: listener.clone(),
            meeting,
            hello,
            rules,
            python,
            has_met: false,
            tries: 0,
            denied_since: None,
            serving: None,
        };
        Ok(Self { connector: Arc::new(Mutex::new(connector)), listener, max_hosts })
    }

    pub fn connect(&self) -> Link {
        let ((reports, outbox), (inbox, events)) = (mpsc::channel(256), mpsc::channel(256));
        let connector = self.connector.clone();
        let task = tokio::spawn(async move {
            let joined = tokio::select! {
                joined = async { connector.lock().await.keep_trying(&inbox).await } => joined,
                () = inbox.closed() => None,
            };
            let Some(Joined { connection, contact, remote }) = joined else { return };
            let _ = inbox.send(LinkEvent::Up { contact, remote: remote.clone() }).await;
            let error = connection.relay(outbox, &inbox, LinkEvent::Order).await;
            let why = remote.map_or("it has stepped down".to_owned(), |_| io_error(&error));
            let _ = inbox.send(LinkEvent::Down(why)).await;
        });
        Link { reports, events, task }
    }

    /// Gives the attempt an empty store that serves only its hosts, at only the addresses that they use.
    pub fn begin(&self, at: &Assignment) -> Result<()> {
        self.listener.reset_store(&at.store_clients);
        self.listener.settle(at.addr, at.hosts == self.max_hosts).context("cannot listen for workers")
    }

    pub fn is_store_used(&self) -> bool {
        self.listener.is_store_used()
    }

    /// Frees the port for the next job, while this process may still wait for the reader of its output.
    pub fn stop_listening(&self) {
        self.listener.close();
    }

    /// Lets last words leave: this host's and, if it coordinates, the verdict.
    pub async fn close(&self, link: Option<Link>) {
        if let Some(Link { reports, events, task }) = link {
            drop((reports, events));
            let _ = task.await;
        }
        let serving = self.connector.lock().await.serving.take();
        if let Some(serving) = serving {
            let _ = serving.await;
        }
    }
}

struct Joined {
    connection: Connection,
    contact: Contact,
    remote: Option<String>,
}

struct Connector {
    meeting: Meeting,
    handshake: Arc<Handshake>,
    listener: Listener,
    /// What a coordinator on this host needs.
    hello: Hello,
    rules: Rules,
    python: Option<PathBuf>,
    /// A coordinator has been reached before.
    has_met: bool,
    tries: usize,
    /// Since when the coordinator has had another address for this host's name.
    denied_since: Option<Instant>,
    /// The coordinator that runs here.
    serving: Option<JoinHandle<()>>,
}

impl Connector {
    async fn keep_trying(&mut self, events: &mpsc::Sender<LinkEvent>) -> Option<Joined> {
        let mut pause = FIRST_PAUSE;
        if self.has_met {
            // A coordinator that accepts and then closes must not be called in a tight loop.
            sleep(5 * FIRST_PAUSE).await;
        }
        loop {
            match self.try_once().await {
                Ok(joined) => {
                    (self.has_met, self.denied_since) = (true, None);
                    return Some(joined);
                }
                Err(ConnectError::Transient(text)) => events.send(LinkEvent::Trouble(text)).await.ok()?,
                Err(ConnectError::Fatal(text)) => {
                    let _ = events.send(LinkEvent::Fatal(text)).await;
                    return None;
                }
            }
            self.tries += 1;
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn try_once(&mut self) -> Result<Joined, ConnectError> {
        if self.serving.is_some() && !self.can_change_leader() {
            return Err(ConnectError::Fatal("this host's coordinator has ended".to_owned()));
        }
        match elect(&self.meeting, &self.listener, self.tries).await? {
            Leader::ThisHost { contact, inherited, lease } => {
                self.lead(contact, inherited.map(|ledger| *ledger), lease).await
            }
            Leader::Other { name, addrs, advice } => self.follow(name, &addrs, advice).await,
        }
    }

    fn can_change_leader(&self) -> bool {
        matches!(self.meeting.backend, Backend::Etcd(_))
    }

    async fn lead(
        &mut self,
        contact: Contact,
        inherited: Option<Ledger>,
        lease: Option<Lease>,
    ) -> Result<Joined, ConnectError> {
        let seed = random().map_err(|error| ConnectError::Fatal(error.to_string()))?;
        let coordinator =
            Coordinator::new(self.rules.clone(), self.hello.clone(), inherited, seed, Time::ZERO);
        let (server, serving) =
            Server::start(coordinator, self.handshake.clone(), lease, self.python.clone());
        self.listener.hand_launchers_to(server.clone());
        self.serving = Some(serving);
        Ok(Joined { connection: server.connect().await, contact, remote: None })
    }

    async fn follow(
        &mut self,
        name: String,
        addrs: &[SocketAddr],
        advice: &str,
    ) -> Result<Joined, ConnectError> {
        let (whom, limit) = (format!("the coordinator at {name}"), self.meeting.conf.heartbeat_timeout);
        let unreached = |error| ConnectError::Transient(format!("{whom} ({}){advice}", io_error(&error)));
        let (stream, source, via) = dial(addrs, limit).await.map_err(|error| match error.kind() {
            // The job lived in that process, so there is nothing to come back to.
            ErrorKind::ConnectionRefused if self.has_met && !self.can_change_leader() => {
                ConnectError::Fatal(format!("the tpurun at {name}, which coordinated the job, is gone"))
            }
            _ => unreached(error),
        })?;
        let contact = advertise(&self.meeting, &self.listener, source.ip().to_canonical(), via.ip()).await?;
        let opened = timeout(limit, self.handshake.connect(stream)).await;
        let denial = match opened.map_err(|late| unreached(late.into()))? {
            Ok(connection) => return Ok(Joined { connection, contact, remote: Some(name) }),
            Err(HandshakeError::Io(error)) => return Err(unreached(error)),
            Err(HandshakeError::Mismatch(why)) => return Err(ConnectError::Fatal(format!("{whom} {why}"))),
            Err(HandshakeError::Denied(denial)) => denial,
        };
        let may_pass = match denial {
            Denial::Final(_) => false,
            Denial::Unresolved(_) => true,
            Denial::Outdated(_) => {
                self.denied_since.get_or_insert_with(Instant::now).elapsed() < NAME_CACHE_TIMEOUT
            }
        };
        Err(match may_pass {
            true => ConnectError::Transient(format!("{whom} to let in this host, which {}", denial.text())),
            false => ConnectError::Fatal(format!("{whom} turned away this host, which {}", denial.text())),
        })
    }
}

/// Connects to the first of `addrs` that answers, and gives this host's address and that one.
async fn dial(addrs: &[SocketAddr], limit: Duration) -> io::Result<(TcpStream, SocketAddr, SocketAddr)> {
    let mut error = io::Error::other("the name has no address");
    for &addr in addrs {
        match async { timeout(limit, TcpStream::connect(addr)).await? }.await {
            Ok(stream) => {
                let source = stream.local_addr()?;
                if source != addr {
                    return Ok((stream, source, addr));
                }
                // A free port in the ephemeral range can end up connected to itself.
                error = ErrorKind::ConnectionRefused.into();
            }
            Err(failure) => error = failure,
        }
    }
    Err(error)
}
