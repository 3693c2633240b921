use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use crate::wire::{self, MAX_KEY_BYTES, MAX_REQUEST_KEYS, MAX_VALUE_BYTES, command};

/// The longest pause between tries to connect.
const MAX_PAUSE: Duration = Duration::from_millis(250);
/// One address that drops packets must not use up the time of the others.
const MAX_DIAL: Duration = Duration::from_secs(3);
/// The most that this client reads in one answer.
const MAX_ANSWER_BYTES: usize = 64 << 20;

/// A blocking connection to a TCPStore. Keys are the ones that `torch.distributed.TCPStore` sees.
///
/// After an error of the connection it is closed, as a late answer would be taken for the next one.
#[derive(Debug)]
pub struct Client {
    stream: TcpStream,
    /// The `WAIT` request that the server has yet to answer.
    waiting: Option<Vec<u8>>,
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
        Self::over(outcome?, timeout)
    }

    /// Uses a connection that is open already. `timeout` bounds each read and write.
    pub fn over(stream: TcpStream, timeout: Duration) -> io::Result<Self> {
        let mut client = Self { stream, waiting: None };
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
        self.write(command::SET, key, value)
    }

    /// Adds `tail` to the value under `key`, which starts empty. Every client can see it once this returns.
    pub fn append(&mut self, key: &str, tail: &[u8]) -> io::Result<()> {
        self.write(command::APPEND, key, tail)
    }

    fn write(&mut self, command: u8, key: &str, value: &[u8]) -> io::Result<()> {
        wire::within("a value", value.len() as u64, MAX_VALUE_BYTES)?;
        let mut request = keyed(&[command], key)?;
        wire::put_bytes(&mut request, value);
        // A write has no answer, so a ping behind it shows that it was applied.
        request.extend([command::PING, 0, 0, 0, 0]);
        self.ask::<4>(&request).map(drop)
    }

    /// The value under `key`, or `None` at once if there is none.
    pub fn try_get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        if self.ask(&listed(command::CHECK, &[key])?)? != [wire::READY] {
            return Ok(None);
        }
        self.send(&keyed(&[command::GET], key)?)?;
        self.read_value(MAX_VALUE_BYTES).map(Some)
    }

    /// The values of `keys`, which must exist, in one request. They may have 64 MiB in all.
    pub fn multi_get(&mut self, keys: &[impl AsRef<str>]) -> io::Result<Vec<Vec<u8>>> {
        self.send(&listed(command::MULTI_GET, keys)?)?;
        let mut room = MAX_ANSWER_BYTES;
        let read = |_| self.read_value(room.min(MAX_VALUE_BYTES)).inspect(|value| room -= value.len());
        keys.iter().map(read).collect()
    }

    /// Waits for all of `keys` to exist, and says whether they do. `timeout` or a signal ends it sooner.
    ///
    /// The request then stays with the server until another is made. So a long wait that is cut into many short
    /// calls costs the server one request.
    pub fn wait(&mut self, keys: &[impl AsRef<str>], timeout: Duration) -> io::Result<bool> {
        let request = listed(command::WAIT, keys)?;
        if self.waiting.as_ref() != Some(&request) {
            self.send(&request)?;
            self.waiting = Some(request);
        }
        let usual = self.stream.read_timeout()?;
        self.stream.set_read_timeout(Some(timeout.max(Duration::from_micros(1))))?;
        let mut answer = [0];
        let outcome = self.stream.read(&mut answer);
        self.stream.set_read_timeout(usual)?;
        match outcome {
            Ok(0) => Err(self.close(ErrorKind::UnexpectedEof.into())),
            Ok(_) if answer == [wire::READY] => {
                self.waiting = None;
                Ok(true)
            }
            Ok(_) => Err(self.close(unexpected_answer())),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(false),
            Err(error) => Err(self.close(error)),
        }
    }

    /// Adds `delta` to the counter under `key`, which starts at zero, and returns the sum.
    pub fn add(&mut self, key: &str, delta: i64) -> io::Result<i64> {
        let mut request = keyed(&[command::ADD], key)?;
        request.extend(delta.to_le_bytes());
        self.ask(&request).map(i64::from_le_bytes)
    }

    fn ask<const N: usize>(&mut self, request: &[u8]) -> io::Result<[u8; N]> {
        self.send(request)?;
        self.read()
    }

    /// Sends a request, after taking back a wait that is still with the server.
    fn send(&mut self, request: &[u8]) -> io::Result<()> {
        if self.waiting.take().is_some() {
            let mut answer = self.ask(&[command::CANCEL_WAIT])?;
            if answer == [wire::READY] {
                answer = self.read()?;
            }
            if answer != [wire::WAIT_CANCELED] {
                return Err(self.close(unexpected_answer()));
            }
        }
        self.stream.write_all(request).map_err(|error| self.close(error))
    }

    fn read<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut answer = [0; N];
        self.stream.read_exact(&mut answer).map_err(|error| self.close(error))?;
        Ok(answer)
    }

    fn read_value(&mut self, limit: usize) -> io::Result<Vec<u8>> {
        let length = u64::from_le_bytes(self.read()?);
        let mut value = vec![0; wire::within("a value", length, limit).map_err(|error| self.close(error))?];
        self.stream.read_exact(&mut value).map_err(|error| self.close(error))?;
        Ok(value)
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

/// `command`, then the number of `keys` and each of them.
fn listed(command: u8, keys: &[impl AsRef<str>]) -> io::Result<Vec<u8>> {
    wire::within("a list of keys", keys.len() as u64, MAX_REQUEST_KEYS)?;
    let mut request = [&[command][..], &(keys.len() as u64).to_le_bytes()].concat();
    for key in keys {
        request.extend(keyed(&[], key.as_ref())?);
    }
    Ok(request)
}

fn unexpected_answer() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "the store's answer to a wait is not of its protocol")
}
