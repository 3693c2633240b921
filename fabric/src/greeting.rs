//! Opens a connection between two ranks. A TLS handshake shows that both hold the job's key, and the caller says
//! inside it what it wants. A connection that is not to be encrypted then goes on in plain bytes.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use rustls::{ClientConfig, ServerConfig};
use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use crate::roster::PeerInfo;
use crate::socket::{Move, Tick, keep_alive};
use crate::transport::Transport;
use crate::{Error, Region, Stall};

/// Every request is padded to this size.
const REQUEST_BYTES: usize = 64;
/// The size of the answer to a request for shared memory: an error's text, or zeros.
const ANSWER_BYTES: usize = 1024;
/// How long a caller has to prove itself.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Which connections are encrypted. All are authenticated. Of two ranks' wishes, the stricter holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Encryption {
    /// None.
    Off,
    /// Those that leave the machine.
    #[default]
    BetweenMachines,
    /// Those over loopback TCP too.
    AllTcp,
}

impl Encryption {
    /// Whether it covers TCP between these two addresses.
    pub fn covers(self, one: IpAddr, other: IpAddr) -> bool {
        match self {
            Self::Off => false,
            Self::BetweenMachines => one != other && !(one.is_loopback() && other.is_loopback()),
            Self::AllTcp => true,
        }
    }
}

/// What a connection is for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// Fetch the shared memory of a channel.
    Segment { channel: u128, ranks: u32 },
    /// Carry the collectives of all channels, both ways.
    Link,
    /// Carry messages, from the caller only.
    Mail,
    /// Fetch the words that the whole job shares.
    Words { count: u32 },
}

pub(crate) fn unix_address(name: u128) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("tpu-dist-{name:032x}"))
}

fn transfer(transport: &mut Transport, sending: bool, bytes: &mut [u8], tick: Tick) -> Result<(), Error> {
    Move { transport, sending, data: Region::from(bytes) }.run(tick)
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

#[derive(Serialize, Deserialize)]
struct Request {
    from: WorldRank,
    to: WorldRank,
    purpose: Purpose,
    is_encrypted: bool,
}

/// One rank's end of all its greetings.
///
/// The caller sends a [`Request`], the listener a byte, and the caller a byte, which is the first that may be plain.
/// Since they take turns, TLS never reads past its own records. And a call that gives up half-way leaves the
/// listener no dead link for other groups to find.
pub(crate) struct Greeter {
    rank: WorldRank,
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Greeter {
    pub fn new(rank: WorldRank, key: &[u8; 32]) -> Result<Self, Error> {
        let configs = tpu_dist_tls::mutual("tpu-dist fabric TLS key v1", key)
            .map_err(|error| Error::System(error.to_string()))?;
        Ok(Self { rank, client: Arc::new(configs.client), server: Arc::new(configs.server) })
    }

    /// Connects this rank, whose peer info is `own`, to `peer`.
    pub fn call(
        &self,
        own: &PeerInfo,
        (peer, info): (WorldRank, &PeerInfo),
        same_host: bool,
        purpose: Purpose,
        tick: Tick,
    ) -> Result<Transport, Error> {
        let socket = dial(peer, info, same_host, tick)?;
        keep_alive(&socket);
        let mut transport = Transport::client(peer, socket, &self.client)?;
        let is_encrypted =
            !same_host && own.encryption.max(info.encryption).covers(own.tcp.ip(), info.tcp.ip());
        let mut request = [0; REQUEST_BYTES];
        postcard::to_slice(&Request { from: self.rank, to: peer, purpose, is_encrypted }, &mut request)
            .map_err(Error::system("cannot encode a request"))?;
        transfer(&mut transport, true, &mut request, tick)?;
        transfer(&mut transport, false, &mut [0], tick)?;
        if !is_encrypted {
            transport.end_tls();
        }
        transfer(&mut transport, true, &mut [0], tick).map(|()| transport)
    }

    /// The listener's half of [`Self::call`].
    pub fn answer(&self, socket: OwnedFd) -> Result<(Transport, Purpose), Error> {
        keep_alive(&socket);
        let deadline = Instant::now() + TIMEOUT;
        let tick: Tick = &mut |_| if Instant::now() < deadline { Ok(()) } else { Err(Error::Stopped) };
        let (mut transport, mut bytes) =
            (Transport::server(self.rank, socket, &self.server)?, [0; REQUEST_BYTES]);
        transfer(&mut transport, false, &mut bytes, tick)?;
        let request: Request = postcard::from_bytes(&bytes).map_err(Error::system("bad request"))?;
        if request.to != self.rank {
            return Err(Error::System(format!("rank {} asked for rank {}", request.from, request.to)));
        }
        transport.set_peer(request.from);
        transfer(&mut transport, true, &mut [0], tick)?;
        if !request.is_encrypted {
            transport.end_tls();
        }
        transfer(&mut transport, false, &mut [0], tick).map(|()| (transport, request.purpose))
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

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;
    use crate::process::Process;

    /// Rank 1 greets rank 0, and gives what each made of it.
    fn greet(keys: [u8; 2], encryption: [Encryption; 2], asked_for: u32) -> [Result<Transport, Error>; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let infos = encryption.map(|encryption| PeerInfo {
            name: 0,
            process: Process::current().unwrap(),
            slice: 0,
            tcp: listener.local_addr().unwrap(),
            extra: Vec::new(),
            size: 2,
            encryption,
        });
        let greeter = |rank: u32| Greeter::new(WorldRank(rank), &[keys[rank as usize]; 32]).unwrap();
        std::thread::scope(|scope| {
            let answered = scope.spawn(|| Ok(greeter(0).answer(listener.accept().unwrap().0.into())?.0));
            let peer = (WorldRank(asked_for), &infos[0]);
            let called = greeter(1).call(&infos[1], peer, false, Purpose::Mail, &mut |_| Ok(()));
            [answered.join().unwrap(), called]
        })
    }

    #[test]
    fn another_job_or_rank_is_refused_even_with_encryption_off() {
        for encryption in [Encryption::Off, Encryption::AllTcp] {
            assert!(greet([1, 1], [encryption; 2], 0).iter().all(Result::is_ok));
            assert!(greet([1, 2], [encryption; 2], 0).iter().all(Result::is_err));
            assert!(greet([1, 1], [encryption; 2], 2).iter().all(Result::is_err));
        }
    }

    #[test]
    fn a_caller_with_no_certificate_is_refused() {
        let (near, far) = UnixStream::pair().unwrap();
        let config = Arc::new(tpu_dist_tls::anonymous().unwrap().client);
        let (from, to, mut request) = (WorldRank(1), WorldRank(0), [0; REQUEST_BYTES]);
        postcard::to_slice(&Request { from, to, purpose: Purpose::Mail, is_encrypted: true }, &mut request)
            .unwrap();
        let mut stranger = Transport::client(to, near.into(), &config).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| transfer(&mut stranger, true, &mut request, &mut |_| Ok(())));
            let error = Greeter::new(to, &[1; 32]).unwrap().answer(far.into()).map(drop).unwrap_err();
            assert!(error.to_string().contains("no certificates"), "{error}");
        });
    }

    #[test]
    fn loopback_is_plain_unless_either_rank_wants_it_encrypted() {
        use Encryption::{AllTcp, BetweenMachines, Off};
        for (wishes, is_plain) in
            [([BetweenMachines; 2], true), ([Off, AllTcp], false), ([AllTcp, Off], false)]
        {
            let [mut listener, mut caller] = greet([1, 1], wishes, 0).map(Result::unwrap);
            let (before, mut bytes) = (caller.written(), *b"tensor");
            transfer(&mut caller, true, &mut bytes, &mut |_| Ok(())).unwrap();
            bytes.fill(0);
            transfer(&mut listener, false, &mut bytes, &mut |_| Ok(())).unwrap();
            assert_eq!((&bytes, caller.written() - before == 6), (b"tensor", is_plain));
        }
    }
}
