//! Opens a connection between two ranks. Each proves that it holds the job's key; the data is not encrypted.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use crate::roster::PeerInfo;
use crate::socket::{Move, Tick, keep_alive};
use crate::{Error, Region, Stall, random};

/// Every request is padded to this size, so a stranger cannot make a listener read more.
const REQUEST_BYTES: usize = 64;
/// The size of the answer to a request for shared memory: an error's text, or zeros.
const ANSWER_BYTES: usize = 1024;
/// How long a caller has to prove itself.
const TIMEOUT: Duration = Duration::from_secs(30);

/// What a connection is for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// Fetch the shared memory of a channel.
    Segment { channel: u128, ranks: u32 },
    /// Carry the collectives of all channels, both ways.
    Link,
    /// Carry messages, from the caller only.
    Mail,
}

pub(crate) fn unix_address(name: u128) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("tpu-dist-{name:032x}"))
}

fn proof(key: &[u8; 32], role: &str, challenge: &[u8], request: &[u8]) -> blake3::Hash {
    blake3::Hasher::new_keyed(key).update(role.as_bytes()).update(challenge).update(request).finalize()
}

fn transfer(
    socket: &OwnedFd,
    peer: WorldRank,
    sending: bool,
    bytes: &mut [u8],
    tick: Tick,
) -> Result<(), Error> {
    Move { peer, socket: socket.as_fd(), sending, data: Region::from(bytes) }.run(tick)
}

fn dial(peer: WorldRank, info: &PeerInfo, same_host: bool, tick: Tick) -> Result<OwnedFd, Error> {
    let start = Instant::now();
    loop {
        let dialled = if same_host {
            unix_address(info.name).and_then(|address| UnixStream::connect_addr(&address)).map(OwnedFd::from)
        } else {
            let stream = TcpStream::connect_timeout(&info.tcp, Duration::from_secs(1));
            stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream.into()))
        };
        match dialled {
            Ok(socket) => return Ok(socket),
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return Err(Error::Left(peer)),
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                tick(&Stall { missing: &[peer], waited: start.elapsed() })?
            }
            Err(error) => {
                return Err(Error::system(&format!("cannot connect to rank {peer} at {}", info.tcp))(error));
            }
        }
    }
}

/// Connects `from` to `peer`, whose peer info this is.
pub(crate) fn call(
    key: &[u8; 32],
    from: WorldRank,
    (peer, info): (WorldRank, &PeerInfo),
    same_host: bool,
    purpose: Purpose,
    tick: Tick,
) -> Result<OwnedFd, Error> {
    let socket = dial(peer, info, same_host, tick)?;
    keep_alive(&socket);
    let (mut challenge, mut answer, mut request) = ([0; 32], [0; 32], [0; REQUEST_BYTES]);
    postcard::to_slice(&(random::<16>()?, from, peer, purpose), &mut request)
        .map_err(Error::system("cannot encode a request"))?;
    transfer(&socket, peer, false, &mut challenge, tick)?;
    transfer(
        &socket,
        peer,
        true,
        &mut [&request[..], proof(key, "caller", &challenge, &request).as_bytes()].concat(),
        tick,
    )?;
    let answered = transfer(&socket, peer, false, &mut answer, tick);
    match answered {
        Ok(()) if proof(key, "listener", &challenge, &request) == answer => Ok(socket),
        Ok(()) | Err(Error::Left(_)) => Err(Error::System(format!(
            "rank {peer} does not share this rank's TPU_DIST_JOB_SECRET, or has just exited"
        ))),
        Err(error) => Err(error),
    }
}

/// The listener's half of [`call`]. It gives the caller's rank and purpose.
pub(crate) fn answer(
    key: &[u8; 32],
    own: WorldRank,
    socket: &OwnedFd,
) -> Result<(WorldRank, Purpose), Error> {
    keep_alive(socket);
    let deadline = Instant::now() + TIMEOUT;
    let tick: Tick = &mut |_| if Instant::now() < deadline { Ok(()) } else { Err(Error::Stopped) };
    let (mut challenge, mut message) = (random::<32>()?, [0; REQUEST_BYTES + 32]);
    transfer(socket, own, true, &mut challenge, tick)?;
    transfer(socket, own, false, &mut message, tick)?;
    let (request, given) = message.split_at(REQUEST_BYTES);
    // `Hash` compares in constant time.
    let genuine = proof(key, "caller", &challenge, request) == *given;
    match postcard::from_bytes::<([u8; 16], WorldRank, WorldRank, Purpose)>(request) {
        Ok((_, from, to, purpose)) if genuine && to == own => {
            transfer(
                socket,
                from,
                true,
                &mut proof(key, "listener", &challenge, request).as_bytes().clone(),
                tick,
            )?;
            Ok((from, purpose))
        }
        _ => Err(Error::System("a caller did not prove that it belongs to this job".into())),
    }
}

/// Passes a file, or the reason why there is none, over a Unix socket.
pub(crate) fn send_file(socket: &OwnedFd, file: Result<&File, &Error>) {
    let mut text = file.err().map(Error::to_string).unwrap_or_default().into_bytes();
    text.resize(ANSWER_BYTES, 0);
    let files: Vec<RawFd> = file.iter().map(|file| file.as_raw_fd()).collect();
    let rights = [ControlMessage::ScmRights(&files)];
    // A caller that has gone needs no answer.
    let _ = sendmsg::<()>(
        socket.as_raw_fd(),
        &[IoSlice::new(&text)],
        &rights[..files.len()],
        MsgFlags::MSG_NOSIGNAL,
        None,
    );
}

/// The other half of [`send_file`].
pub(crate) fn receive_file(socket: &OwnedFd, peer: WorldRank, tick: Tick) -> Result<File, Error> {
    let (start, mut text) = (Instant::now(), [0; ANSWER_BYTES]);
    loop {
        let (mut space, mut parts) = (nix::cmsg_space!([RawFd; 1]), [IoSliceMut::new(&mut text)]);
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
        match recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut space), flags) {
            Ok(message) if message.bytes > 0 => {
                let mut controls = message.cmsgs().map_err(Error::system("cannot receive shared memory"))?;
                return match controls.next() {
                    Some(ControlMessageOwned::ScmRights(files)) if !files.is_empty() => {
                        // SAFETY: the kernel has just given this process the descriptor.
                        Ok(unsafe { File::from_raw_fd(files[0]) })
                    }
                    _ => Err(Error::System(String::from_utf8_lossy(&text).trim_end_matches('\0').to_owned())),
                };
            }
            Err(nix::Error::EAGAIN | nix::Error::EINTR) => {
                tick(&Stall { missing: &[peer], waited: start.elapsed() })?;
                crate::socket::wait(&mut [nix::poll::PollFd::new(
                    socket.as_fd(),
                    nix::poll::PollFlags::POLLIN,
                )]);
            }
            _ => return Err(Error::Left(peer)),
        }
    }
}
