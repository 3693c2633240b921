//! Opens a connection between a host and the coordinator.
//!
//! Each side first sends eight plain bytes: the magic, the protocol's number, and whether it has a token. They are
//! only there to make errors clear. All else goes over TLS, in which a token, if there is one, proves both sides.
//! The host then says which job it is in, and the coordinator answers with its own, or with a denial. Before that, it
//! may call the host back.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::rustls::{self, AlertDescription};
use tokio_rustls::server::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::admission::{self, Denial, Ruling};
use super::call_back::{self, Expectation, Nonce};
use super::connection::{Connection, receive, send};
use crate::plan::{JobIdentity, ListedHosts, Meeting, random};

/// The first byte also tells these connections from the store's, which start with zero.
pub const MAGIC: &[u8; 6] = b"TPURUN";
const PROTOCOL: u8 = 3;
const MAX_GREETING_BYTES: usize = 8 << 10;

#[derive(Serialize, Deserialize)]
struct Greeting {
    job: JobIdentity,
    /// The host's entry in the platform's list.
    listed_as: Option<String>,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Admitted(JobIdentity),
    Denied(Denial),
    /// The host sends a port, is told whether a call to it was taken, and if so sends what it has heard.
    CallBack,
}

pub enum HandshakeError {
    Io(io::Error),
    /// Trying again would not help. The text reads on from the peer's name.
    Mismatch(String),
    Denied(Denial),
}

impl From<io::Error> for HandshakeError {
    fn from(error: io::Error) -> Self {
        use AlertDescription::{BadCertificate, CertificateUnknown, DecryptError, UnknownCA};
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(
                rustls::Error::InvalidCertificate(_)
                | rustls::Error::AlertReceived(BadCertificate | CertificateUnknown | DecryptError | UnknownCA),
            ) => Self::Mismatch("has a different job token: give every host the same one".into()),
            _ => Self::Io(error),
        }
    }
}

/// This host's side of every handshake. The caller sets the deadlines.
pub struct Handshake {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
    has_token: bool,
    job: JobIdentity,
    listed: Option<ListedHosts>,
}

impl Handshake {
    pub fn new(meeting: &Meeting) -> Result<Self> {
        let configs = meeting.key.tls()?;
        Ok(Self {
            acceptor: Arc::new(configs.server).into(),
            connector: Arc::new(configs.client).into(),
            has_token: meeting.key.from_token,
            job: meeting.identity.clone(),
            listed: meeting.listed.clone(),
        })
    }

    pub async fn connect(&self, mut stream: TcpStream) -> Result<Connection, HandshakeError> {
        self.exchange_preambles(&mut stream).await?;
        let mut stream = self.connector.connect(tpu_dist_tls::server_name(), stream).await?;
        let listed_as = self.listed.as_ref().and_then(|listed| listed.own.clone());
        send(&mut stream, &Greeting { job: self.job.clone(), listed_as }).await?;
        loop {
            match receive(&mut stream, MAX_GREETING_BYTES).await? {
                Answer::Admitted(job) => {
                    self.job.check(&job).map_err(HandshakeError::Mismatch)?;
                    return Ok(Connection::new(stream));
                }
                Answer::Denied(denial) => return Err(HandshakeError::Denied(denial)),
                Answer::CallBack => {
                    let expectation = Expectation::open().await?;
                    send(&mut stream, &expectation.port()?).await?;
                    if receive(&mut stream, MAX_GREETING_BYTES).await? {
                        send(&mut stream, &expectation.nonce().await).await?;
                    }
                }
            }
        }
    }

    pub async fn accept(&self, mut stream: TcpStream) -> Result<Connection, HandshakeError> {
        let peer = stream.peer_addr()?.ip().to_canonical();
        self.exchange_preambles(&mut stream).await?;
        let mut stream = self.acceptor.accept(stream).await?;
        let greeting: Greeting = receive(&mut stream, MAX_GREETING_BYTES).await?;
        if !self.has_token
            && let Ruling::Denied(denial, listed_at) =
                admission::check(peer, greeting.listed_as.as_deref(), self.listed.as_ref()).await
            && !is_also_at(&mut stream, &listed_at).await?
        {
            send(&mut stream, &Answer::Denied(denial.clone())).await?;
            return Err(HandshakeError::Denied(denial));
        }
        send(&mut stream, &Answer::Admitted(self.job.clone())).await?;
        self.job.check(&greeting.job).map_err(HandshakeError::Mismatch)?;
        Ok(Connection::new(stream))
    }

    async fn exchange_preambles(&self, stream: &mut TcpStream) -> Result<(), HandshakeError> {
        stream.set_nodelay(true)?;
        stream.write_all(&[&MAGIC[..], &[PROTOCOL, self.has_token.into()]].concat()).await?;
        let mut theirs = [0; 8];
        stream.read_exact(&mut theirs).await?;
        let [magic @ .., protocol, has_token] = theirs;
        Err(HandshakeError::Mismatch(if magic != *MAGIC {
            "is not a tpurun: check the endpoint, and that every host runs tpurun".into()
        } else if protocol != PROTOCOL {
            format!(
                "runs another version of tpurun (protocol {protocol}, not {PROTOCOL}): install the same one on every host"
            )
        } else if (has_token != 0) != self.has_token {
            let (theirs, ours) =
                if self.has_token { ("no job token", "one") } else { ("a job token", "none") };
            format!(
                "has {theirs}, but this host has {ours}: give every host the same --token-file or TPU_DIST_TOKEN"
            )
        } else {
            return Ok(());
        }))
    }
}

/// The coordinator's half of [`Answer::CallBack`].
async fn is_also_at(stream: &mut TlsStream<TcpStream>, addrs: &[IpAddr]) -> io::Result<bool> {
    if addrs.is_empty() {
        return Ok(false);
    }
    let nonce: Nonce = random().map_err(io::Error::other)?;
    send(stream, &Answer::CallBack).await?;
    let was_taken = call_back::call(addrs, receive(stream, MAX_GREETING_BYTES).await?, &nonce).await;
    send(stream, &was_taken).await?;
    Ok(was_taken && receive::<Option<Nonce>>(stream, MAX_GREETING_BYTES).await? == Some(nonce))
}
