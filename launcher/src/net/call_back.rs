//! A caller shows that it is also at another address: it is called there, and repeats what it was told.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

/// Hosts of one job answer far sooner, and the caller's own deadline is a few seconds.
const CALL_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_CALLS: usize = 4;

pub type Nonce = [u8; 16];

/// Whether any of `addrs` took the nonce.
pub async fn call(addrs: &[IpAddr], port: u16, nonce: &Nonce) -> bool {
    for &addr in addrs.iter().take(MAX_CALLS) {
        let tell = async { TcpStream::connect((addr, port)).await?.write_all(nonce).await };
        if matches!(timeout(CALL_TIMEOUT, tell).await, Ok(Ok(()))) {
            return true;
        }
    }
    false
}

/// A port that is open for one call, at every address, since this host cannot tell which the coordinator has.
pub struct Expectation(TcpListener);

impl Expectation {
    pub async fn open() -> io::Result<Self> {
        let anywhere: [IpAddr; 2] = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
        TcpListener::bind(&anywhere.map(|addr| (addr, 0).into())[..]).await.map(Self)
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(self.0.local_addr()?.port())
    }

    /// What the call said. It has been made by now, so if there is none, another machine took it.
    pub async fn nonce(self) -> Option<Nonce> {
        let mut nonce = Nonce::default();
        let hear = async { self.0.accept().await?.0.read_exact(&mut nonce).await };
        timeout(CALL_TIMEOUT, hear).await.ok()?.ok().map(|_| nonce)
    }
}
