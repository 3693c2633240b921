use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use crate::wire::{self, MAX_KEY_BYTES, MAX_VALUE_BYTES, command};

/// The longest pause between tries to connect.
const MAX_PAUSE: Duration = Duration::from_millis(250);
/// One address that drops packets must not use up the time of the others.
const MAX_DIAL: Duration = Duration::from_secs(3);

/// A blocking connection to a TCPStore. Keys are the ones that `torch.distributed.TCPStore` sees.
///
/// After an error of the connection it is closed, as a late answer would be taken for the next one.
#[derive(Debug)]
pub struct Client {
    stream: TcpStream,
}

impl Client {
    /// Connects, and retries until `timeout` has passed. `timeout` then bounds each later read and write.
    pub fn connect(host: &str, port: u16, timeout: Duration) -> io::Result<Self> {
        let host = host.trim_start_matches('[').trim_end_matches(']');
        let timeout = timeout.max(Duration::from_millis(1));
        let start = Instant::now();
        let left = || timeout.saturating_sub(start.elapsed());
        let mut pause = Duration::from_millis(2);
        loop {
            let error = match Self::dial(host, port, left().max(Duration::from_millis(1))) {
                Ok(client) => return client.set_timeout(timeout).map(|()| client),
                Err(error) => error,
            };
            std::thread::sleep(pause.min(left()));
            pause = MAX_PAUSE.min(pause * 2);
            if left().is_zero() {
                let message = format!("no store answered at {host} port {port} within {timeout:?}: {error}");
                return Err(io::Error::new(ErrorKind::TimedOut, message));
            }
        }
    }

    fn dial(host: &str, port: u16, timeout: Duration) -> io::Result<Self> {
        let mut outcome = Err(io::Error::new(ErrorKind::NotFound, "the name has no address"));
        for address in (host, port).to_socket_addrs()? {
            outcome = TcpStream::connect_timeout(&address, timeout.min(MAX_DIAL));
            if outcome.is_ok() {
                break;
            }
        }
        let mut client = Self { stream: outcome? };
        client.stream.set_nodelay(true)?;
        client.set_timeout(timeout)?;
        let nonce = std::process::id().to_le_bytes();
        let hello = [&[command::VALIDATE][..], &wire::MAGIC.to_le_bytes(), &[command::PING], &nonce].concat();
        if client.ask(&hello)? != nonce {
            return Err(io::Error::new(ErrorKind::InvalidData, "what listens there is not a TCPStore"));
        }
        Ok(client)
    }

    fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.stream.set_read_timeout(Some(timeout))?;
        self.stream.set_write_timeout(Some(timeout))
    }

    /// Stores `value` under `key`. Every client can see it once this returns.
    pub fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        wire::within("a value", value.len() as u64, MAX_VALUE_BYTES)?;
        let mut request = keyed(&[command::SET], key)?;
        wire::put_bytes(&mut request, value);
        // SET has no answer, so a ping behind it shows that it was applied.
        request.extend([command::PING, 0, 0, 0, 0]);
        self.ask::<4>(&request).map(drop)
    }

    /// The value under `key`, or `None` at once if there is none.
    pub fn try_get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let one_key = [&[command::CHECK][..], &1u64.to_le_bytes()].concat();
        if self.ask(&keyed(&one_key, key)?)? != [wire::READY] {
            return Ok(None);
        }
        let length = u64::from_le_bytes(self.ask(&keyed(&[command::GET], key)?)?);
        let mut value = vec![0; wire::within("a value", length, MAX_VALUE_BYTES).map_err(|e| self.close(e))?];
        self.stream.read_exact(&mut value).map_err(|error| self.close(error))?;
        Ok(Some(value))
    }

    /// Adds `delta` to the counter under `key`, which starts at zero, and returns the sum.
    pub fn add(&mut self, key: &str, delta: i64) -> io::Result<i64> {
        let mut request = keyed(&[command::ADD], key)?;
        request.extend(delta.to_le_bytes());
        self.ask(&request).map(i64::from_le_bytes)
    }

    fn ask<const N: usize>(&mut self, request: &[u8]) -> io::Result<[u8; N]> {
        let mut answer = [0; N];
        let sent = self.stream.write_all(request);
        sent.and_then(|()| self.stream.read_exact(&mut answer)).map_err(|error| self.close(error))?;
        Ok(answer)
    }

    fn close(&self, error: io::Error) -> io::Error {
        let _ = self.stream.shutdown(Shutdown::Both);
        match error.kind() {
            ErrorKind::WouldBlock => io::Error::new(ErrorKind::TimedOut, "the store did not answer in time"),
            ErrorKind::UnexpectedEof => io::Error::new(error.kind(), "the store closed the connection"),
            _ => error,
        }
    }
}

/// `head`, then `key` behind the slash that torch's client puts before every key.
fn keyed(head: &[u8], key: &str) -> io::Result<Vec<u8>> {
    wire::within("a key", key.len() as u64, MAX_KEY_BYTES - 1)?;
    let mut request = head.to_vec();
    wire::put_bytes(&mut request, format!("/{key}").as_bytes());
    Ok(request)
}
