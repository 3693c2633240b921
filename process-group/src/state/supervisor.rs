//! This process's progress, and its socket to the tpurun that watches it.

use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tpu_dist_fabric::Owner;
use tpu_dist_supervision::{FromRank, PULSE_PERIOD, Pulse, encode};

/// A tpurun that is stopped, or a lock that was held at a fork, holds a rank up for no longer.
const SEND_WAIT: Duration = Duration::from_secs(1);

static IS_JOINED: AtomicBool = AtomicBool::new(false);
static TAKES_NOTICE: AtomicBool = AtomicBool::new(false);
static OPEN_WORLDS: AtomicU64 = AtomicU64::new(0);
static CALLS: AtomicU64 = AtomicU64::new(0);
static STEPS: AtomicU64 = AtomicU64::new(0);
static ENDS: AtomicU64 = AtomicU64::new(0);
static LINK: Mutex<Option<Link>> = Mutex::new(None);

struct Link {
    owner: Owner,
    socket: Arc<UnixStream>,
    last_pulse: Pulse,
    /// What a full socket has yet to take.
    unsent: Vec<u8>,
}

impl Link {
    fn send(&mut self, message: &FromRank) {
        self.unsent.extend(encode(message));
        self.flush();
    }

    fn flush(&mut self) {
        if let Ok(count) = (&*self.socket).write(&self.unsent) {
            self.unsent.drain(..count);
        }
    }
}

fn with_link(action: impl FnOnce(&mut Link)) {
    if let Some(mut link) = LINK.try_lock_for(SEND_WAIT)
        && let Some(link) = link.as_mut().filter(|link| link.owner.is_current())
    {
        action(link);
    }
}

fn check_user(socket: &UnixStream) -> io::Result<()> {
    let (mut peer, mut size) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as u32);
    // SAFETY: the option fits `peer`, whose size is given. `geteuid` only reads.
    let is_ours = unsafe {
        let (fd, peer_pointer) = (socket.as_raw_fd(), (&raw mut peer).cast());
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, peer_pointer, &mut size) == 0
            && peer.uid == libc::geteuid()
    };
    if is_ours { Ok(()) } else { Err(io::Error::other("it belongs to another user")) }
}

/// Gives the socket to read from, unless this process is connected already.
pub(crate) fn connect(name: &str, local_rank: u32) -> io::Result<Option<Arc<UnixStream>>> {
    let mut link = LINK.try_lock_for(SEND_WAIT).ok_or(io::ErrorKind::WouldBlock)?;
    if link.as_ref().is_some_and(|link| link.owner.is_current()) {
        return Ok(None);
    }
    let socket = Arc::new(UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?);
    check_user(&socket)?;
    socket.set_read_timeout(Some(PULSE_PERIOD))?;
    socket.set_write_timeout(Some(PULSE_PERIOD))?;
    let new = Link {
        owner: Owner::current(),
        socket: socket.clone(),
        last_pulse: Pulse::default(),
        unsent: Vec::new(),
    };
    link.insert(new).send(&FromRank::Hello { local_rank });
    Ok(Some(socket))
}

pub(crate) fn disconnect() {
    LINK.lock().take();
}

pub(crate) fn send(message: &FromRank) {
    with_link(|link| link.send(message));
}

pub(crate) fn pulse() -> Pulse {
    let [calls, steps, ends] = [&CALLS, &STEPS, &ENDS].map(|count| count.load(Relaxed));
    let (is_joined, takes_notice) = (IS_JOINED.load(Relaxed), TAKES_NOTICE.load(Relaxed));
    let is_in_group = OPEN_WORLDS.load(Relaxed) > 0;
    Pulse { is_joined, is_in_group, takes_notice, calls, steps, progress: calls + steps + ends }
}

/// Sends the pulse if it has changed, and tpurun has taken all that came before.
pub(crate) fn send_pulse() {
    with_link(|link| match pulse() {
        _ if !link.unsent.is_empty() => link.flush(),
        pulse if pulse == link.last_pulse => {}
        pulse => {
            link.last_pulse = pulse;
            link.send(&FromRank::Pulse(pulse));
        }
    });
}

pub(crate) fn note_joining() {
    IS_JOINED.store(true, Relaxed);
    send_pulse();
}

pub(crate) fn note_world_opened() {
    OPEN_WORLDS.fetch_add(1, Relaxed);
    send_pulse();
}

pub(crate) fn note_world_closed() {
    OPEN_WORLDS.fetch_sub(1, Relaxed);
    send_pulse();
}

/// tpurun must know of the first, even if the process dies in it.
pub(crate) fn note_call() {
    if CALLS.fetch_add(1, Relaxed) == 0 {
        send_pulse();
    }
}

pub(crate) fn note_end() {
    ENDS.fetch_add(1, Relaxed);
}

/// Counts a call of `should_stop`, and gives how many there have been.
pub(crate) fn note_step() -> u64 {
    let steps = STEPS.fetch_add(1, Relaxed) + 1;
    if steps == 1 {
        TAKES_NOTICE.store(true, Relaxed);
        send_pulse();
    }
    steps
}
