//! The connections that carry transfers. One that leaves the machine is encrypted, by the fabric's rule.
//!
//! The caller's first byte says whether TLS follows. Either way, each transfer must then show its buffer's token.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use rustls::{ClientConnection, ServerConfig, ServerConnection, StreamOwned};
use serde::{Deserialize, Serialize};
use tpu_dist_fabric::{Encryption, Join};

use crate::error::Result;
use crate::job::Job;

/// How to reach a receiver.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Address {
    pub socket: SocketAddr,
    /// Random. The TLS key comes from it and the job's secret.
    seed: [u8; 16],
    encryption: Encryption,
}

fn place(job: &Job) -> Result<Join> {
    Ok(Join::new(job.rank, job.devices.len() as u32).with_environment(None)?)
}

fn configs(own: &Join, address: &Address) -> io::Result<tpu_dist_tls::Configs> {
    let key = blake3::Hasher::new()
        .update(&address.seed)
        .update(own.secret.as_deref().unwrap_or_default())
        .finalize();
    tpu_dist_tls::mutual("tpu-dist virtual slice transfers TLS key v1", key.as_bytes())
        .map_err(io::Error::other)
}

pub(super) fn listen(job: &Job) -> Result<(TcpListener, Address, Acceptor)> {
    let (own, mut seed) = (place(job)?, [0; 16]);
    getrandom::fill(&mut seed).map_err(|error| error.to_string())?;
    let listener = TcpListener::bind((own.address, 0))?;
    let address = Address { socket: listener.local_addr()?, seed, encryption: own.encryption };
    Ok((listener, address, Acceptor(Arc::new(configs(&own, &address)?.server))))
}

#[derive(Clone)]
pub(super) struct Acceptor(Arc<ServerConfig>);

impl Acceptor {
    pub fn accept<'a>(&self, mut socket: &'a TcpStream) -> io::Result<Box<dyn Read + 'a>> {
        let mut is_encrypted = [0];
        socket.read_exact(&mut is_encrypted)?;
        if is_encrypted == [0] {
            return Ok(Box::new(socket));
        }
        let session = ServerConnection::new(self.0.clone()).map_err(io::Error::other)?;
        Ok(Box::new(StreamOwned::new(session, socket)))
    }
}

pub(super) struct Caller {
    own: Join,
    timeout: Duration,
}

pub(super) struct Connection {
    pub stream: Box<dyn Write + Send>,
    pub is_other_host: bool,
}

impl Caller {
    pub fn new(job: &Job) -> Result<Self> {
        Ok(Self { own: place(job)?, timeout: job.timeout })
    }

    pub fn call(&self, to: &Address) -> io::Result<Connection> {
        let mut socket = TcpStream::connect_timeout(&to.socket, self.timeout)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(self.timeout))?;
        socket.set_write_timeout(Some(self.timeout))?;
        let (near, far) = (socket.local_addr()?.ip(), to.socket.ip());
        let is_encrypted = self.own.encryption.max(to.encryption).covers(near, far);
        socket.write_all(&[is_encrypted.into()])?;
        let stream: Box<dyn Write + Send> = if is_encrypted {
            let config = Arc::new(configs(&self.own, to)?.client);
            let session =
                ClientConnection::new(config, tpu_dist_tls::server_name()).map_err(io::Error::other)?;
            Box::new(StreamOwned::new(session, socket))
        } else {
            Box::new(socket)
        };
        Ok(Connection { stream, is_other_host: near != far })
    }
}
