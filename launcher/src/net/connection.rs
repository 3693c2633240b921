//! Messages between two tpuruns. Each is a length and then JSON.

use std::io::{self, ErrorKind};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

/// The largest messages are a host's flight records, and the addresses of all hosts.
const MAX_MESSAGE_BYTES: usize = 32 << 20;
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long to wait for the peer to close, since closing first could discard what it has not read.
const LINGER: Duration = Duration::from_secs(2);

trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

pub struct Connection(Box<dyn Transport>);

pub async fn send(stream: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    let write = async {
        stream.write_all(&[&(body.len() as u32).to_le_bytes()[..], &body].concat()).await?;
        stream.flush().await
    };
    tokio::time::timeout(WRITE_TIMEOUT, write).await?
}

pub async fn receive<M: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> io::Result<M> {
    let length = stream.read_u32_le().await? as usize;
    if length > limit {
        return Err(io::Error::other(format!("a message of {length} bytes is over the limit of {limit}")));
    }
    let mut body = vec![0; length];
    stream.read_exact(&mut body).await?;
    serde_json::from_slice(&body).map_err(|_| io::Error::other("it runs another version of tpurun"))
}

impl Connection {
    pub fn new(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Self {
        Self(Box::new(stream))
    }

    /// Both ends of a connection inside this process.
    pub fn pair() -> (Self, Self) {
        let (near, far) = tokio::io::duplex(64 << 10);
        (Self::new(near), Self::new(far))
    }

    /// Carries messages both ways until the connection ends, or `outbox` is closed and empty.
    pub async fn relay<In: DeserializeOwned, Event>(
        self,
        mut outbox: mpsc::Receiver<impl Serialize>,
        inbox: &mpsc::Sender<Event>,
        wrap: impl Fn(In) -> Event,
    ) -> io::Error {
        let (mut reader, mut writer) = tokio::io::split(self.0);
        let write = async {
            while let Some(message) = outbox.recv().await {
                if send(&mut writer, &message).await.is_err() {
                    break;
                }
            }
            let _ = tokio::time::timeout(LINGER, writer.shutdown()).await;
            tokio::time::sleep(LINGER).await;
            ErrorKind::UnexpectedEof.into()
        };
        let read = async {
            loop {
                match receive(&mut reader, MAX_MESSAGE_BYTES).await {
                    Ok(message) => _ = inbox.send(wrap(message)).await,
                    Err(error) => return error,
                }
            }
        };
        tokio::select! { error = write => error, error = read => error }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_message_over_the_limit_is_not_read() {
        let mut bytes = Vec::new();
        send(&mut bytes, &"start").await.unwrap();
        assert_eq!(receive::<String>(&mut &bytes[..], 7).await.unwrap(), "start");
        let error = receive::<String>(&mut &bytes[..], 6).await.unwrap_err();
        assert_eq!(error.to_string(), "a message of 7 bytes is over the limit of 6");
    }
}
