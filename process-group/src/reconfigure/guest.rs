//! The part of every other member: it waits until rank 0 opens the meeting, and then uses its store.

use std::io::{self, ErrorKind, Read};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use tpu_dist_collectives::WorldRank;
use tpu_dist_fabric::{Store, TICK};
use tpu_dist_store::Client;

use super::handle::{FAILURE_KEY, Meeting};
use crate::error::{Error, Failure};
use crate::settings::Settings;

/// The longest try to connect, and so how late an interruption can be.
const DIAL: Duration = Duration::from_secs(1);
/// The most that is read of the reason for which rank 0 has given up.
const MAX_FAILURE_BYTES: usize = 1 << 20;

pub(super) struct Guest {
    store: Client,
    /// What has become of rank 0, once it is no longer there.
    end: Option<Failure>,
}

fn of_host(error: Error) -> Failure {
    Failure::new(error, [WorldRank(0)])
}

/// Whether the greeting has come in full.
fn read_greeting(stream: &mut TcpStream, greeting: &mut Vec<u8>) -> io::Result<bool> {
    stream.set_read_timeout(Some(TICK))?;
    match stream.take(32 - greeting.len() as u64).read_to_end(greeting) {
        Ok(_) if greeting.len() < 32 => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
        outcome => Ok(outcome.is_ok()),
    }
}

impl Guest {
    /// Until rank 0 opens the meeting, the connection waits in its kernel's queue.
    pub fn arrive(meeting: &Meeting, settings: &Settings) -> Result<Self, Failure> {
        let (place, timeout, start) = (meeting.place, settings.timeout, Instant::now());
        let (mut call, mut doubt) = (None, String::new());
        while start.elapsed() < timeout {
            if settings.frontend.interrupted() {
                return Err(Error::Interrupted.into());
            }
            let dial = || TcpStream::connect_timeout(&place, DIAL).map(|stream| (stream, Vec::new()));
            match call.take().map_or_else(dial, Ok) {
                Ok((mut stream, mut greeting)) => match read_greeting(&mut stream, &mut greeting) {
                    Ok(false) => {
                        call = Some((stream, greeting));
                        continue;
                    }
                    Ok(true) if greeting == meeting.greeting() => {
                        // Its server needs no GIL, so silence there means what it does from any other rank.
                        let left = timeout.saturating_sub(start.elapsed()).max(DIAL);
                        let store = Client::over(stream, left.min(settings.heartbeat_timeout));
                        return store.map(|store| Self { store, end: None }).map_err(|error| gone(&error));
                    }
                    // It may still be ending its last meeting.
                    Ok(true) => doubt = "; it was last seen with another uuid or other handles".into(),
                    Err(_) => {}
                },
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    let hint = match place.ip().is_loopback() {
                        true => ". If it is on another host, set TPU_DIST_ADDR on each host",
                        false => "",
                    };
                    let text =
                        format!("rank 0 has exited or destroyed its group: nothing listens at {place}{hint}");
                    return Err(of_host(Error::PeerLost(text)));
                }
                Err(error) => doubt = format!("; it cannot be reached at {place}: {error}"),
            }
            std::thread::sleep(TICK);
        }
        Err(of_host(Error::Timeout(format!("rank 0 did not come within {timeout:?}{doubt}"))))
    }

    /// The reason for a join that ended in `failure`.
    pub fn explain(&mut self, failure: Failure) -> Failure {
        self.end.take().filter(|_| failure.error != Error::Interrupted).unwrap_or(failure)
    }

    fn ask<T>(&mut self, request: impl FnOnce(&mut Client) -> io::Result<T>) -> io::Result<T> {
        request(&mut self.store).inspect_err(|error| _ = self.end.get_or_insert_with(|| gone(error)))
    }

    /// Fails if rank 0 has given up.
    fn check_host(&mut self) -> io::Result<()> {
        let Some(bytes) = self.ask(|store| store.try_get(FAILURE_KEY))? else { return Ok(()) };
        let told = postcard::from_bytes::<Failure>(&bytes[..bytes.len().min(MAX_FAILURE_BYTES)]).ok();
        self.end = told.filter(|failure| failure.error != Error::Interrupted);
        self.end.get_or_insert_with(|| of_host(Error::PeerLost("rank 0 was interrupted".into())));
        Err(io::Error::other("rank 0 has given up"))
    }
}

fn gone(error: &io::Error) -> Failure {
    of_host(Error::PeerLost(format!("rank 0 has gone or given up: {error}")))
}

impl Store for Guest {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.ask(|store| store.set(key, value))
    }

    fn try_get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.ask(|store| store.try_get(key))
    }

    fn append(&mut self, key: &str, tail: &[u8]) -> io::Result<bool> {
        self.ask(|store| store.append(key, tail)).map(|()| true)
    }

    fn wait(&mut self, keys: &[String], timeout: Duration) -> io::Result<bool> {
        if self.ask(|store| store.wait(keys, timeout))? {
            Ok(true)
        } else {
            self.check_host().map(|()| false)
        }
    }

    fn multi_get(&mut self, keys: &[String]) -> io::Result<Vec<Vec<u8>>> {
        self.ask(|store| store.multi_get(keys))
    }
}
