//! One socket, cut into a stream of bytes each way for every channel. Nothing here blocks.
//!
//! A sender may be at most a window ahead of what its receiver has taken. So a reader can always set another
//! channel's bytes aside to get at its own, and no channel waits for another. A connection keeps no pointer
//! to a caller's memory, so a call can give up at any point and leave the others unharmed.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use nix::poll::PollFlags;

use crate::notifier::Notifier;
use crate::transport::Transport;
use crate::{Error, Region};

/// The most that a stream may have sent and its receiver not taken, and so the most that is set aside for it.
const WINDOW_BYTES: usize = 2 << 20;
/// The most data in a frame. Channels take turns between frames.
const FRAME_BYTES: usize = 512 << 10;
/// The room for bytes set aside that a stream keeps between calls.
const KEPT_BYTES: usize = 64 << 10;
/// The most streams that a peer may have open.
const MAX_STREAMS: usize = 1 << 16;
/// How much is read along with a header, so that a small frame takes one system call.
const READ_AHEAD_BYTES: usize = 4 << 10;
/// A channel's key, a kind and a length, in little-endian order.
const HEADER_BYTES: usize = 16 + 1 + 4;

/// The stream's next bytes follow.
const DATA: u8 = 1;
/// The receiver has taken this many more bytes.
const CREDIT: u8 = 2;
/// The sender's end of the channel is gone.
const CLOSE: u8 = 3;

fn header(channel: u128, kind: u8, len: usize) -> [u8; HEADER_BYTES] {
    let mut header = [0; HEADER_BYTES];
    header[..16].copy_from_slice(&channel.to_le_bytes());
    header[16] = kind;
    header[17..].copy_from_slice(&(len as u32).to_le_bytes());
    header
}

#[derive(Default)]
struct Stream {
    /// Bytes that were read before their call asked for them.
    held: VecDeque<u8>,
    /// Bytes sent, for which no credit has come.
    sent: usize,
    /// Bytes that the peer has sent and has no credit for, and how many of those have been taken.
    received: usize,
    taken: usize,
    is_closed: bool,
    is_closed_by_peer: bool,
}

pub(crate) struct Connection {
    /// It keeps what the socket had no room for: the rest of one data frame, then frames with no data.
    transport: Transport,
    streams: HashMap<u128, Stream>,
    /// Bytes read and yet to be parsed.
    unparsed: VecDeque<u8>,
    /// The channel of the data frame that is being read, and how much of it is left.
    body: (u128, usize),
    /// Where the last data frame ends.
    data_end: u64,
    /// The two directions end separately, since a peer that has gone may have left bytes to read.
    read_error: Option<Error>,
    /// Grows whenever bytes move.
    changes: u64,
    sleepers: Vec<Arc<Notifier>>,
}

impl Connection {
    pub fn new(transport: Transport) -> Self {
        Self {
            transport,
            streams: HashMap::new(),
            unparsed: VecDeque::new(),
            body: (0, 0),
            data_end: 0,
            read_error: None,
            changes: 0,
            sleepers: Vec::new(),
        }
    }

    /// Sends a frame of `data` if the socket and the window have room, and says how many bytes that took.
    /// They are with the kernel once [`Self::written`] has reached what [`Self::queued`] then is.
    pub fn send(&mut self, channel: u128, data: Region) -> usize {
        self.flush();
        let stream = self.streams.entry(channel).or_default();
        let data = data.part(0, FRAME_BYTES.min(WINDOW_BYTES - stream.sent));
        if data.is_empty() || self.transport.unwritten() > 0 || self.transport.write_error().is_some() {
            return 0;
        }
        stream.sent += data.len();
        // SAFETY: the region is readable, and nothing writes to it during this call.
        let body = unsafe { std::slice::from_raw_parts(data.as_ptr(), data.len()) };
        self.write(|transport| transport.push(&header(channel, DATA, body.len()), body));
        self.data_end = self.queued();
        data.len()
    }

    /// Fills `target` with what has come for `channel`, and says how many bytes that was.
    pub fn receive(&mut self, channel: u128, target: Region) -> usize {
        // SAFETY: the region is writable, and nothing else uses it during this call.
        let mut rest = unsafe { std::slice::from_raw_parts_mut(target.as_ptr(), target.len()) };
        take(&mut self.streams.entry(channel).or_default().held, &mut rest);
        while !rest.is_empty() && self.read(channel, &mut rest) {}
        let (stream, taken) = (self.streams.entry(channel).or_default(), target.len() - rest.len());
        stream.taken += taken;
        if stream.taken >= WINDOW_BYTES / 4 {
            stream.received -= stream.taken;
            let credit = header(channel, CREDIT, std::mem::take(&mut stream.taken));
            self.write(|transport| transport.push(&credit, &[]));
        } else {
            self.flush();
        }
        taken
    }

    /// Reads all that has come, for a sender that needs credit or must learn that its receiver has gone.
    pub fn drain(&mut self) {
        while self.read(0, &mut &mut [][..]) {}
    }

    /// Drops what has come for `channel` and what is yet to, and tells the peer.
    pub fn close(&mut self, channel: u128) {
        let stream = self.streams.entry(channel).or_default();
        (stream.is_closed, stream.held) = (true, VecDeque::new());
        self.forget_if_closed(channel);
        self.write(|transport| transport.push(&header(channel, CLOSE, 0), &[]));
    }

    /// Fails if nothing more will move in this direction for `channel`.
    pub fn check(&self, channel: u128, sending: bool) -> Result<(), Error> {
        match self.read_error.as_ref().or(self.transport.write_error().filter(|_| sending)) {
            Some(error) => Err(error.clone()),
            None if self.streams.get(&channel).is_some_and(|stream| stream.is_closed_by_peer) => {
                Err(Error::Left(self.transport.peer()))
            }
            None => Ok(()),
        }
    }

    /// The bytes of all frames so far, as they are on the network.
    pub fn queued(&self) -> u64 {
        self.written() + self.transport.unwritten() as u64
    }

    /// Those of them that the kernel has taken.
    pub fn written(&self) -> u64 {
        self.transport.written()
    }

    /// Those of them that it has put on the network.
    pub fn transmitted(&self) -> u64 {
        self.written_but(libc::SIOCOUTQNSD as _)
    }

    /// Whether the kernel may yet have to send data again. Frames that carry none do not count.
    pub fn awaits_acknowledgement(&self) -> bool {
        self.read_error.is_none() && self.written_but(libc::TIOCOUTQ) < self.data_end.min(self.written())
    }

    /// The bytes written, less those in the kernel's queue that `request` measures.
    fn written_but(&self, request: libc::Ioctl) -> u64 {
        let mut waiting: libc::c_int = 0;
        // SAFETY: both requests write one integer, or fail and write nothing.
        unsafe { libc::ioctl(self.transport.fd().as_raw_fd(), request, &mut waiting) };
        self.written().saturating_sub(waiting as u64)
    }

    /// Whether it has ended, with nothing for `channel` to read.
    pub fn is_spent(&mut self, channel: u128) -> bool {
        self.drain();
        self.read_error.is_some() && !self.streams.contains_key(&channel)
    }

    /// Gives back the memory in which a large call's bytes were set aside.
    pub fn trim(&mut self, channel: u128) {
        if let Some(stream) = self.streams.get_mut(&channel) {
            stream.held.shrink_to(KEPT_BYTES);
        }
    }

    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// Has `notifier` set at the next change, and gives what to poll until then.
    pub fn add_sleeper(&mut self, notifier: &Arc<Notifier>) -> (Arc<OwnedFd>, PollFlags) {
        self.sleepers.push(notifier.clone());
        (self.transport.fd().clone(), self.transport.events(false))
    }

    pub fn remove_sleeper(&mut self, notifier: &Arc<Notifier>) {
        self.sleepers.retain(|other| !Arc::ptr_eq(other, notifier));
    }

    fn note_change(&mut self) {
        self.changes += 1;
        self.sleepers.drain(..).for_each(|notifier| notifier.notify());
    }

    fn write(&mut self, write: impl FnOnce(&mut Transport)) {
        let state = |transport: &Transport| (transport.written(), transport.write_error().is_some());
        let before = state(&self.transport);
        write(&mut self.transport);
        if state(&self.transport) != before {
            self.note_change();
        }
    }

    fn flush(&mut self) {
        self.write(Transport::flush);
    }

    /// Takes one step of reading, and says whether there was one to take. Data for `channel` goes to the front
    /// of `target` while that has room.
    fn read(&mut self, channel: u128, target: &mut &mut [u8]) -> bool {
        if self.read_error.is_some() {
            return false;
        }
        let moved = self.try_read(channel, target).unwrap_or_else(|error| {
            self.read_error = Some(error);
            true
        });
        if moved {
            self.note_change();
        }
        moved
    }

    fn try_read(&mut self, channel: u128, target: &mut &mut [u8]) -> Result<bool, Error> {
        let (owner, left) = self.body;
        let wanted = if owner == channel { left.min(target.len()) } else { 0 };
        if left == 0 && self.unparsed.len() >= HEADER_BYTES {
            let mut header = [0; HEADER_BYTES];
            take(&mut self.unparsed, &mut &mut header[..]);
            return self.handle_header(header).map(|()| true);
        }
        let moved = if left > 0 && !self.unparsed.is_empty() {
            match wanted {
                0 => self.set_aside(owner, left.min(self.unparsed.len())),
                _ => take(&mut self.unparsed, &mut &mut target[..wanted]),
            }
        } else if wanted >= READ_AHEAD_BYTES {
            self.transport.read(&mut target[..wanted])?
        } else {
            return self.read_ahead(if wanted == 0 { left } else { 0 } + READ_AHEAD_BYTES);
        };
        self.body.1 -= moved;
        *target = &mut std::mem::take(target)[moved.min(wanted)..];
        Ok(moved > 0)
    }

    fn read_ahead(&mut self, len: usize) -> Result<bool, Error> {
        // Going through a vector keeps the memory, and makes the free part of it contiguous.
        let mut bytes = Vec::from(std::mem::take(&mut self.unparsed));
        let start = bytes.len();
        bytes.resize(start + len, 0);
        let read = self.transport.read(&mut bytes[start..])?;
        bytes.truncate(start + read);
        self.unparsed = bytes.into();
        Ok(read > 0)
    }

    fn set_aside(&mut self, channel: u128, len: usize) -> usize {
        if let Some(stream) = self.streams.get_mut(&channel).filter(|stream| !stream.is_closed) {
            stream.held.extend(&self.unparsed.make_contiguous()[..len]);
        }
        self.unparsed.drain(..len);
        len
    }

    fn handle_header(&mut self, header: [u8; HEADER_BYTES]) -> Result<(), Error> {
        let [channel @ .., kind, a, b, c, d] = header;
        let (channel, len) = (u128::from_le_bytes(channel), u32::from_le_bytes([a, b, c, d]) as usize);
        let has_room = self.streams.len() < MAX_STREAMS || self.streams.contains_key(&channel);
        let stream = has_room.then(|| self.streams.entry(channel).or_default());
        match (kind, stream) {
            (DATA, Some(stream)) if len <= FRAME_BYTES.min(WINDOW_BYTES - stream.received) => {
                stream.received += len;
                self.body = (channel, len);
            }
            (CREDIT, Some(stream)) if len <= stream.sent => stream.sent -= len,
            (CLOSE, Some(stream)) => {
                stream.is_closed_by_peer = true;
                self.forget_if_closed(channel);
            }
            _ => {
                let peer = self.transport.peer();
                return Err(Error::System(format!(
                    "rank {peer} sent a frame that breaks the link's limits (kind {kind}, {len} bytes)"
                )));
            }
        }
        Ok(())
    }

    fn forget_if_closed(&mut self, channel: u128) {
        if self.streams.get(&channel).is_some_and(|stream| stream.is_closed && stream.is_closed_by_peer) {
            self.streams.remove(&channel);
        }
    }
}

/// Moves bytes from the front of `queue` to the front of `target`, which then starts after them.
fn take(queue: &mut VecDeque<u8>, target: &mut &mut [u8]) -> usize {
    let len = queue.len().min(target.len());
    if let Some(front) = target.split_off_mut(..len) {
        // It cannot fail, since the queue holds that much.
        let _ = std::io::Read::read_exact(queue, front);
    }
    len
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::tests::pair;

    /// Sends as much of `data` as `sender` may, while `receiver` reads and takes nothing.
    fn flood(sender: &mut Connection, receiver: &mut Connection, channel: u128, data: &mut [u8]) -> usize {
        (0..1000).fold(0, |sent, _| {
            receiver.drain();
            sender.drain();
            sent + sender.send(channel, Region::from(&mut data[sent..]))
        })
    }

    #[test]
    fn a_stream_gets_a_window_ahead_of_its_receiver_and_no_more() {
        for is_encrypted in [false, true] {
            let ([mut sender, mut receiver], mut data) =
                (pair(is_encrypted).map(Connection::new), vec![0; 3 * WINDOW_BYTES]);
            blake3::Hasher::new().finalize_xof().fill(&mut data);
            let mut taken = vec![0; data.len()];
            for at in [0, WINDOW_BYTES] {
                assert_eq!(flood(&mut sender, &mut receiver, 1, &mut data[at..]), WINDOW_BYTES);
                assert_eq!(receiver.receive(1, Region::from(&mut taken[at..])), WINDOW_BYTES);
            }
            assert!(taken[..2 * WINDOW_BYTES] == data[..2 * WINDOW_BYTES]);
        }
    }

    #[test]
    fn a_closed_stream_holds_no_data_and_is_forgotten_once_both_ends_have_closed_it() {
        let [mut sender, mut receiver] = pair(false).map(Connection::new);
        receiver.close(1);
        assert_eq!(flood(&mut sender, &mut receiver, 1, &mut [1; 100_000]), 100_000);
        assert!(receiver.streams[&1].held.is_empty());
        sender.close(1);
        receiver.drain();
        assert!(sender.streams.is_empty() && receiver.streams.is_empty());
    }

    #[test]
    fn frames_beyond_the_limits_end_the_link() {
        let full = [&header(1, DATA, FRAME_BYTES)[..], &[0; FRAME_BYTES]].concat();
        for frames in [
            header(1, DATA, FRAME_BYTES + 1).to_vec(),
            header(1, CREDIT, 1).to_vec(),
            header(1, 0, 0).to_vec(),
            [full.repeat(WINDOW_BYTES / FRAME_BYTES), header(1, DATA, 1).to_vec()].concat(),
            (0..=MAX_STREAMS).flat_map(|channel| header(channel as u128, DATA, 0)).collect(),
        ] {
            let [mut peer, own] = pair(false);
            let mut link = Connection::new(own);
            for chunk in frames.chunks(10_000) {
                link.check(1, false).unwrap();
                peer.push(chunk, &[]);
                link.drain();
            }
            let error = link.check(1, false).unwrap_err().to_string();
            assert!(error.starts_with("rank 5 sent a frame that breaks"), "{error}");
        }
    }
}
