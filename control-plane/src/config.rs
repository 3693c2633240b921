//! What a rank needs to join the control plane, and how joining fails.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::time::Duration;

use tpu_dist_collectives::{WorldRank, name_ranks};

use crate::Failure;

/// How many ports are tried, to find one that is free for both TCP and UDP.
const BIND_TRIES: usize = 64;
/// Room for a burst from every neighbour at once. Linux gives at most `net.core.rmem_max`.
const RECEIVE_BUFFER_BYTES: usize = 4 << 20;

/// A bound port. It is held from before its address is published, so no other job can take it.
#[derive(Debug)]
pub struct Listener {
    pub(crate) socket: UdpSocket,
    /// Shows other hosts that this process exists, even while it is stopped.
    pub(crate) beacon: TcpListener,
    addr: SocketAddr,
}

impl Listener {
    /// Binds a port that the system chooses.
    pub fn bind(ip: IpAddr) -> io::Result<Self> {
        for _ in 0..BIND_TRIES {
            let beacon = TcpListener::bind((ip, 0))?;
            let addr = beacon.local_addr()?;
            match UdpSocket::bind(addr) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(error) => return Err(error),
                Ok(socket) => {
                    socket2::SockRef::from(&socket).set_recv_buffer_size(RECEIVE_BUFFER_BYTES)?;
                    return Ok(Self { socket, beacon, addr });
                }
            }
        }
        Err(io::ErrorKind::AddrInUse.into())
    }

    /// The address to publish.
    pub fn addr(&self) -> SocketAddr {
        self.addr
    }
}

/// Where a rank is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// The address of its [`Listener`].
    pub addr: SocketAddr,
    /// The index of its host. A host's ranks need not be consecutive.
    pub host: u32,
}

/// One rank's view of the job. It has no `Debug`, to keep the secret out of logs.
#[derive(Clone)]
pub struct Config {
    /// This rank.
    pub rank: WorldRank,
    /// Every rank, this one included, by rank.
    pub peers: Vec<Peer>,
    /// Known to the ranks of this attempt of this job, and to nobody else.
    pub secret: [u8; 32],
    /// The silence after which a neighbour counts as lost, unless [`Observer::alive`] vouches for it.
    pub heartbeat_timeout: Duration,
    /// How long [`ControlPlane::start`](crate::ControlPlane::start) waits for the neighbours.
    pub connect_timeout: Duration,
}

/// The rank's side of the control plane. Methods run on the control plane's thread and must not block.
///
/// `()` is an observer that knows nothing and ignores everything.
pub trait Observer: Send + Sync + 'static {
    /// This rank's answer to a [`survey`](crate::ControlPlane::survey).
    fn answer(&self, question: &[u8]) -> Vec<u8>;
    /// Another rank called [`announce_once`](crate::ControlPlane::announce_once).
    fn notice(&self, from: WorldRank, payload: &[u8]);
    /// A rank said goodbye (`clean`) or was lost; it is this one if the others have given it up. It comes before any
    /// failure that it causes.
    fn gone(&self, rank: WorldRank, clean: bool);
    /// This rank's first failure. Called at most once.
    fn failed(&self, failure: &Failure);
    /// Whether the rank's process exists, if it is on this machine; `None` if unknown.
    fn alive(&self, rank: WorldRank) -> Option<bool>;
}

impl Observer for () {
    fn answer(&self, _: &[u8]) -> Vec<u8> {
        Vec::new()
    }
    fn notice(&self, _: WorldRank, _: &[u8]) {}
    fn gone(&self, _: WorldRank, _: bool) {}
    fn failed(&self, _: &Failure) {}
    fn alive(&self, _: WorldRank) -> Option<bool> {
        None
    }
}

/// Why a rank could not join the control plane.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The rank is not among the peers.
    #[error("rank {rank} is outside a world of {world}")]
    Rank {
        /// The configured rank.
        rank: WorldRank,
        /// The number of peers.
        world: usize,
    },
    /// The thread, the socket or TLS could not be set up.
    #[error("cannot set up the control plane: {0}")]
    Io(#[from] io::Error),
    /// The parent's address answered, but not as a rank of this job.
    #[error(
        "cannot join rank {rank} at {addr}: {reason}; check that both belong to the same job and attempt"
    )]
    Refused {
        /// The parent.
        rank: WorldRank,
        /// Its address.
        addr: SocketAddr,
        /// What went wrong.
        reason: String,
    },
    /// A neighbour's process ended before it connected.
    #[error("rank {rank} ended before it joined the control plane; see its log")]
    Lost {
        /// The neighbour.
        rank: WorldRank,
    },
    /// Neighbours did not connect in time.
    #[error(
        "no control connection with {} after {waited:?}; check that every rank started and that UDP passes between the hosts",
        name_ranks(missing.iter().copied())
    )]
    Timeout {
        /// The neighbours.
        missing: Vec<WorldRank>,
        /// The configured `connect_timeout`.
        waited: Duration,
    },
}
