//! One QUIC connection between two ranks, with a single stream.

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use quinn::{Connection, ConnectionError, Endpoint, Incoming, RecvStream, SendStream};
use tokio::sync::mpsc::{Sender, UnboundedReceiver};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tpu_dist_collectives::WorldRank;

use super::visit::{Inspection, Request};
use crate::proto::PROTOCOL_VERSION;
use crate::{Digest, Peer};

/// How long the first try at a handshake may take, and the longest that a later one may.
const HANDSHAKE_TRIES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(8));

pub type Reason = Box<dyn Error + Send + Sync>;

/// The first bytes in each direction: version, host layout and rank. This form holds across versions.
#[derive(Clone, Copy)]
pub struct Hello {
    pub rank: WorldRank,
    layout: Digest,
}

impl Hello {
    pub fn new(rank: WorldRank, peers: &[Peer]) -> Self {
        let hosts: Vec<u8> = peers.iter().flat_map(|peer| peer.host.to_le_bytes()).collect();
        Self { rank, layout: blake3::hash(&hosts).into() }
    }

    pub async fn write(self, send: &mut SendStream) -> Result<(), Reason> {
        Ok(send
            .write_all(&[&[PROTOCOL_VERSION][..], &self.layout, &self.rank.0.to_le_bytes()].concat())
            .await?)
    }

    /// Reads the other end's hello and returns its rank.
    async fn read(self, recv: &mut RecvStream) -> Result<WorldRank, Reason> {
        let mut bytes = [0; 37];
        recv.read_exact(&mut bytes).await?;
        let [version, layout @ .., a, b, c, d] = bytes;
        if version != PROTOCOL_VERSION {
            return Err(format!("the ranks speak protocol versions {version} and {PROTOCOL_VERSION}").into());
        }
        if layout != self.layout {
            return Err("the ranks disagree on the world's size or hosts".into());
        }
        Ok(WorldRank(u32::from_le_bytes([a, b, c, d])))
    }
}

/// What the tasks of the network tell the driver.
pub enum Input {
    Bytes(WorldRank, Bytes),
    /// With the connection's id, and the reason that the other end gave for closing.
    Ended(WorldRank, usize, Bytes),
    Called(Link),
    /// With what is to be sent there, unless it is the link to the original parent.
    Dialled(Link, Option<UnboundedReceiver<Bytes>>),
    /// The original parent has turned this rank away.
    Refused(crate::Error),
    /// As in `Node::handle_probe`.
    Probed(WorldRank, Option<bool>),
    Visited(Request, oneshot::Sender<Inspection>),
}

/// An authenticated link.
pub struct Link {
    pub rank: WorldRank,
    pub connection: Connection,
    pub send: SendStream,
    pub recv: RecvStream,
}

/// Connects, and opens the stream. The callee allows one only once it has finished the handshake too.
///
/// QUIC takes a callee's lateness for the time of a round trip, and multiplies it by the caller's backoff. After
/// one late second, a lost packet would be sent again in a minute. So a slow handshake is begun afresh, which is
/// safe until the hello is sent.
async fn handshake(
    endpoint: &Endpoint,
    addr: SocketAddr,
) -> Result<(Connection, (SendStream, RecvStream)), Reason> {
    let mut limit = HANDSHAKE_TRIES.0;
    loop {
        let attempt = async {
            let connection = endpoint.connect(addr, tpu_dist_tls::SERVER_NAME)?.await?;
            let stream = connection.open_bi().await?;
            Ok((connection, stream))
        };
        if let Ok(outcome) = timeout(limit, attempt).await {
            return outcome;
        }
        limit = HANDSHAKE_TRIES.1.min(2 * limit);
    }
}

impl Link {
    /// Returns once `callee` has accepted this rank.
    pub async fn dial(
        endpoint: &Endpoint,
        addr: SocketAddr,
        hello: Hello,
        callee: WorldRank,
    ) -> Result<Self, Reason> {
        let (connection, (mut send, mut recv)) = handshake(endpoint, addr).await?;
        hello.write(&mut send).await?;
        match hello.read(&mut recv).await {
            Ok(rank) if rank == callee => Ok(Self { rank, connection, send, recv }),
            Ok(rank) => Err(format!("rank {rank} answers there").into()),
            Err(error) => Err(connection.close_reason().map_or(error, Into::into)),
        }
    }

    /// Authenticates a caller. It is accepted only once it gets a hello back.
    pub async fn accept(incoming: Incoming, hello: Hello) -> Result<Self, Reason> {
        let connection = incoming.await?;
        connection.set_max_concurrent_bi_streams(1u8.into());
        let (send, mut recv) = connection.accept_bi().await?;
        let rank = hello.read(&mut recv).await;
        let rank = rank.inspect_err(|error| connection.close(0u8.into(), error.to_string().as_bytes()))?;
        Ok(Self { rank, connection, send, recv })
    }

    /// Moves bytes both ways, after sending `hello` if there is one. Ends when the other side does, or when
    /// `outbox` is closed and everything in it has been acknowledged.
    pub async fn run(
        self,
        hello: Option<Hello>,
        outbox: Option<UnboundedReceiver<Bytes>>,
        inputs: Sender<Input>,
    ) {
        let Self { rank, connection, mut send, mut recv } = self;
        let write = async {
            if let Some(hello) = hello {
                hello.write(&mut send).await?;
            }
            let Some(mut outbox) = outbox else { return std::future::pending().await };
            while let Some(bytes) = outbox.recv().await {
                send.write_chunk(bytes).await?;
            }
            send.finish()?;
            send.stopped().await?;
            Ok::<(), Reason>(())
        };
        let read = async {
            while let Ok(Some(chunk)) = recv.read_chunk(usize::MAX, true).await {
                // Nobody listens once this rank is closing, and then the bytes do not matter.
                inputs.send(Input::Bytes(rank, chunk.bytes)).await.ok();
            }
            let last_words = match connection.close_reason() {
                Some(ConnectionError::ApplicationClosed(close)) => close.reason,
                _ => Bytes::new(),
            };
            inputs.send(Input::Ended(rank, connection.stable_id(), last_words)).await.ok();
        };
        // A failed write does not end the task: a goodbye may still be waiting to be read.
        tokio::select! {
            biased;
            Ok(()) = write => {}
            () = read => {}
        }
    }
}
