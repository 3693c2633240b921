//! A connected socket, with TLS or without. Nothing here blocks.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use nix::errno::Errno;
use nix::poll::PollFlags;
use nix::sys::socket::{MsgFlags, recv, sendmsg};
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection};
use tpu_dist_collectives::WorldRank;

use crate::Error;

/// How much is encrypted for one write, and read for one round of decrypting. It stays in a core's cache, and the
/// peer can begin on it while the next is made.
const BATCH_BYTES: usize = 128 << 10;
/// The first size of the buffer for reading. It doubles whenever a read fills it, so that a stranger, or a peer
/// that sends little, costs little.
const FIRST_READ_BYTES: usize = 4 << 10;

pub(crate) struct Transport {
    socket: Socket,
    tls: Option<Box<Tls>>,
}

impl Transport {
    /// Errors name `peer`.
    pub fn plain(peer: WorldRank, socket: OwnedFd) -> Self {
        let fd = Arc::new(socket);
        Self {
            socket: Socket { peer, fd, unwritten: VecDeque::new(), written: 0, write_error: None },
            tls: None,
        }
    }

    /// The calling end of TLS. The handshake takes place during the first [`Self::send`] or [`Self::read`].
    pub fn client(peer: WorldRank, socket: OwnedFd, config: &Arc<ClientConfig>) -> Result<Self, Error> {
        let session = ClientConnection::new(config.clone(), tpu_dist_tls::server_name());
        Self::plain(peer, socket).with_tls(session.map(Into::into))
    }

    /// The listening end of TLS.
    pub fn server(peer: WorldRank, socket: OwnedFd, config: &Arc<ServerConfig>) -> Result<Self, Error> {
        Self::plain(peer, socket).with_tls(ServerConnection::new(config.clone()).map(Into::into))
    }

    fn with_tls(mut self, session: Result<rustls::Connection, rustls::Error>) -> Result<Self, Error> {
        let mut session = session.map_err(Error::system("cannot begin TLS"))?;
        // Records are handed to the socket as soon as they are made.
        session.set_buffer_limit(None);
        let mut tls =
            Tls { session, received: vec![0; FIRST_READ_BYTES], undecrypted: 0..0, read_error: None };
        tls.write_records(&mut self.socket);
        self.tls = Some(Box::new(tls));
        Ok(self)
    }

    /// Goes on in plain bytes. Each end must have read all the other's records, and nothing beyond them.
    pub fn end_tls(&mut self) {
        self.tls = None;
    }

    pub fn peer(&self) -> WorldRank {
        self.socket.peer
    }

    /// For a listener, once its caller has said who it is.
    pub fn set_peer(&mut self, peer: WorldRank) {
        self.socket.peer = peer;
    }

    pub fn fd(&self) -> &Arc<OwnedFd> {
        &self.socket.fd
    }

    /// The bytes that the kernel has taken. Like [`Self::unwritten`], it counts them as they are on the network.
    pub fn written(&self) -> u64 {
        self.socket.written
    }

    /// The bytes that wait for [`Self::flush`].
    pub fn unwritten(&self) -> usize {
        self.socket.unwritten.len()
    }

    /// Why nothing more can be written.
    pub fn write_error(&self) -> Option<&Error> {
        self.socket.write_error.as_ref()
    }

    fn is_handshaking(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.session.is_handshaking())
    }

    /// What to poll for, after a send or a read that moved nothing.
    pub fn events(&self, sending: bool) -> PollFlags {
        let sends = sending && !self.is_handshaking();
        let mut events = if sends { PollFlags::POLLOUT } else { PollFlags::POLLIN };
        if self.unwritten() > 0 && self.write_error().is_none() {
            events |= PollFlags::POLLOUT;
        }
        events
    }

    /// Writes what the socket had no room for earlier.
    pub fn flush(&mut self) {
        self.socket.write_unwritten();
    }

    /// Takes all of `header` and `body`, and keeps a copy of what the socket has no room for.
    pub fn push(&mut self, header: &[u8], body: &[u8]) {
        let Some(tls) = &mut self.tls else { return self.socket.push(&[header, body].map(IoSlice::new)) };
        let (first, rest) = body.split_at(body.len().min(BATCH_BYTES));
        tls.encrypt(&mut self.socket, &[header, first].map(IoSlice::new));
        rest.chunks(BATCH_BYTES).for_each(|batch| tls.encrypt(&mut self.socket, &[IoSlice::new(batch)]));
    }

    /// Takes as much of `data` as there is room for, and says how many bytes that was. With TLS, the last of them
    /// may be left [`Self::unwritten`].
    pub fn send(&mut self, data: &[u8]) -> Result<usize, Error> {
        self.flush();
        if let Some(tls) = &mut self.tls {
            while tls.session.is_handshaking() && tls.decrypt(&mut self.socket)? {}
        }
        let taken = if data.is_empty() || self.unwritten() > 0 || self.is_handshaking() {
            0
        } else if self.tls.is_some() {
            let batch = &data[..data.len().min(BATCH_BYTES)];
            self.push(&[], batch);
            batch.len()
        } else {
            self.socket.write_some(&[IoSlice::new(data)])
        };
        self.write_error().cloned().map_or(Ok(taken), Err)
    }

    /// Fills the front of `target`, which is not empty, and says how many bytes that was. If none, there will be
    /// none until the socket is readable.
    pub fn read(&mut self, target: &mut [u8]) -> Result<usize, Error> {
        match &mut self.tls {
            Some(tls) => tls.read(&mut self.socket, target),
            None => self.socket.read(target),
        }
    }
}

/// The bytes as they are on the network.
struct Socket {
    peer: WorldRank,
    fd: Arc<OwnedFd>,
    /// What the kernel had no room for.
    unwritten: VecDeque<u8>,
    written: u64,
    write_error: Option<Error>,
}

impl Socket {
    /// How many bytes a `send` or `recv` of at least one has moved: none if it would have blocked.
    fn outcome(&self, result: Result<usize, Errno>) -> Result<usize, Error> {
        match result {
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(0),
            Ok(0) | Err(Errno::EPIPE | Errno::ECONNRESET | Errno::ETIMEDOUT | Errno::EHOSTUNREACH) => {
                Err(Error::Left(self.peer))
            }
            Err(error) => Err(self.failure(error)),
            Ok(moved) => Ok(moved),
        }
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Error {
        Error::System(format!("the connection to rank {} failed: {cause}", self.peer))
    }

    fn read(&self, target: &mut [u8]) -> Result<usize, Error> {
        self.outcome(recv(self.fd.as_raw_fd(), target, MsgFlags::MSG_DONTWAIT))
    }

    fn write_some(&mut self, parts: &[IoSlice]) -> usize {
        if self.write_error.is_some() {
            return 0;
        }
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let outcome = self.outcome(sendmsg::<()>(self.fd.as_raw_fd(), parts, &[], flags, None));
        let written = outcome.unwrap_or_else(|error| {
            self.write_error = Some(error);
            0
        });
        self.written += written as u64;
        written
    }

    fn write_unwritten(&mut self) {
        if !self.unwritten.is_empty() {
            let mut unwritten = std::mem::take(&mut self.unwritten);
            let (front, back) = unwritten.as_slices();
            unwritten.drain(..self.write_some(&[front, back].map(IoSlice::new)));
            self.unwritten = unwritten;
        }
    }

    fn push(&mut self, parts: &[IoSlice]) {
        self.write_unwritten();
        let mut written = if self.unwritten.is_empty() { self.write_some(parts) } else { 0 };
        for part in parts {
            self.unwritten.extend(part.get(written..).unwrap_or_default());
            written = written.saturating_sub(part.len());
        }
    }
}

/// It takes every byte, and keeps any error for later.
impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        self.push(parts);
        Ok(parts.iter().map(|part| part.len()).sum())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Tls {
    session: rustls::Connection,
    /// rustls would read 4 KiB at a time, so it is fed from here.
    received: Vec<u8>,
    undecrypted: Range<usize>,
    read_error: Option<Error>,
}

impl Tls {
    fn write_records(&mut self, socket: &mut Socket) {
        while self.session.wants_write() && self.session.write_tls(socket).is_ok() {}
    }

    fn encrypt(&mut self, socket: &mut Socket, parts: &[IoSlice]) {
        let len = parts.iter().map(|part| part.len()).sum();
        let fault = match self.session.writer().write_vectored(parts) {
            Ok(taken) if taken == len => return self.write_records(socket),
            Ok(_) => socket.failure("TLS takes no more data"),
            Err(error) => socket.failure(error),
        };
        socket.write_error.get_or_insert(fault);
    }

    fn read(&mut self, socket: &mut Socket, target: &mut [u8]) -> Result<usize, Error> {
        let mut filled = 0;
        loop {
            match self.session.reader().read(&mut target[filled..]) {
                Ok(count @ 1..) => filled += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                _ if filled > 0 => return Ok(filled),
                _ => return Err(Error::Left(socket.peer)),
            }
            if filled == target.len() || (filled > 0 && self.undecrypted.is_empty()) {
                return Ok(filled);
            }
            match self.decrypt(socket) {
                Ok(true) => {}
                Err(error) if filled == 0 => return Err(error),
                _ => return Ok(filled),
            }
        }
    }

    /// Gives rustls some more of what has come, and says whether there was any. An error is for good.
    fn decrypt(&mut self, socket: &mut Socket) -> Result<bool, Error> {
        if let Some(error) = &self.read_error {
            return Err(error.clone());
        }
        self.try_decrypt(socket).inspect_err(|error| self.read_error = Some(error.clone()))
    }

    fn try_decrypt(&mut self, socket: &mut Socket) -> Result<bool, Error> {
        if self.undecrypted.is_empty() {
            if self.undecrypted.end == self.received.len() {
                self.received.resize(BATCH_BYTES.min(2 * self.received.len()), 0);
            }
            self.undecrypted = 0..socket.read(&mut self.received)?;
            if self.undecrypted.is_empty() {
                return Ok(false);
            }
        }
        let was_handshaking = self.session.is_handshaking();
        match self.session.read_tls(&mut &self.received[self.undecrypted.clone()]) {
            Ok(0) => return Err(Error::Left(socket.peer)),
            Ok(taken) => self.undecrypted.start += taken,
            Err(error) => return Err(socket.failure(error)),
        }
        let processed = self.session.process_new_packets();
        if was_handshaking {
            self.write_records(socket);
        }
        processed.map(|_| true).map_err(|error| match error {
            rustls::Error::DecryptError => socket.failure("its data was altered on the way"),
            other => socket.failure(other),
        })
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    /// Two ends whose handshake, if any, is over.
    pub fn pair(is_encrypted: bool) -> [Transport; 2] {
        let (peer, (near, far)) = (WorldRank(5), UnixStream::pair().unwrap());
        if !is_encrypted {
            return [near, far].map(|end| Transport::plain(peer, end.into()));
        }
        let configs = tpu_dist_tls::mutual("a test", &[7; 32]).unwrap();
        let mut ends = [
            Transport::client(peer, near.into(), &Arc::new(configs.client)).unwrap(),
            Transport::server(peer, far.into(), &Arc::new(configs.server)).unwrap(),
        ];
        while ends.iter().any(Transport::is_handshaking) {
            ends.iter_mut().for_each(|end| _ = end.send(&[]).unwrap());
        }
        ends
    }

    #[test]
    fn bytes_that_were_altered_on_the_way_are_refused() {
        let ([mut sender, mut receiver], mut bytes) = (pair(true), [0; 100]);
        sender.push(b"altered", &[]);
        let len = receiver.socket.read(&mut bytes).unwrap();
        bytes[len - 20] ^= 1;
        sender.socket.push(&[IoSlice::new(&bytes[..len])]);
        for _ in 0..2 {
            let error = receiver.read(&mut bytes).unwrap_err().to_string();
            assert_eq!(error, "the connection to rank 5 failed: its data was altered on the way");
        }
    }

    #[test]
    fn data_goes_on_when_tls_changes_its_keys() {
        let (mut ends, mut byte) = (pair(true), [0]);
        for round in 0..4 {
            let [sender, receiver] = &mut ends;
            sender.tls.as_mut().unwrap().session.refresh_traffic_keys().unwrap();
            sender.push(&[round], &[]);
            assert_eq!((receiver.read(&mut byte).unwrap(), byte), (1, [round]));
            ends.reverse();
        }
    }
}
