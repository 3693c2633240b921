//! One link: a QUIC connection from child to parent, with a single stream.

use std::error::Error;

use bytes::Bytes;
use quinn::{Connecting, Connection, ConnectionError, Incoming, RecvStream, SendStream};
use tokio::sync::mpsc::{Sender, UnboundedReceiver};
use tpu_dist_collectives::WorldRank;

use crate::Digest;
use crate::proto::PROTOCOL_VERSION;

type Reason = Box<dyn Error + Send + Sync>;

/// The first bytes in each direction: version, host layout and rank. This form holds across versions.
#[derive(Clone, Copy)]
pub struct Hello {
    pub rank: WorldRank,
    pub layout: Digest,
}

impl Hello {
    async fn write(self, send: &mut SendStream) -> Result<(), Reason> {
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

pub enum Input {
    Bytes(WorldRank, Bytes),
    /// With the reason that the other end gave for closing.
    Ended(WorldRank, Bytes),
}

/// An authenticated link.
pub struct Link {
    pub rank: WorldRank,
    pub connection: Connection,
    send: SendStream,
    recv: RecvStream,
}

impl Link {
    /// Returns once `parent` has accepted this rank.
    pub async fn dial(connecting: Connecting, hello: Hello, parent: WorldRank) -> Result<Self, Reason> {
        let connection = connecting.await?;
        let (mut send, mut recv) = connection.open_bi().await?;
        hello.write(&mut send).await?;
        match hello.read(&mut recv).await {
            Ok(rank) if rank == parent => Ok(Self { rank, connection, send, recv }),
            Ok(rank) => Err(format!("rank {rank} answers there").into()),
            Err(error) => Err(connection.close_reason().map_or(error, Into::into)),
        }
    }

    /// Authenticates a caller. It is a child only once the driver has chosen to `run` the link.
    pub async fn accept(incoming: Incoming, hello: Hello) -> Result<Self, Reason> {
        let connection = incoming.await?;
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
        mut outbox: UnboundedReceiver<Bytes>,
        inputs: Sender<Input>,
    ) {
        let Self { rank, connection, mut send, mut recv } = self;
        let write = async {
            if let Some(hello) = hello {
                hello.write(&mut send).await?;
            }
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
            inputs.send(Input::Ended(rank, last_words)).await.ok();
        };
        // A failed write does not end the task: a goodbye may still be waiting to be read.
        tokio::select! {
            biased;
            Ok(()) = write => {}
            () = read => {}
        }
    }
}
