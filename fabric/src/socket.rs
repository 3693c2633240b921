//! Moves regions over non-blocking stream sockets, and keeps the watch informed while they stall.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollTimeout};
use nix::sys::socket::{setsockopt, sockopt};
use tpu_dist_collectives::WorldRank;

use crate::transport::Transport;
use crate::{Error, Region, Stall, TICK};

/// A reply from a nearby host usually comes within this, and sleeping would delay it.
const EAGER: Duration = Duration::from_micros(100);
/// An idle connection is probed this often, which keeps firewalls and NATs from forgetting it.
const KEEP_ALIVE_SECONDS: u32 = 30;
/// After this many probes with no answer, it has ended.
const KEEP_ALIVE_PROBES: u32 = 10;

/// Called each tick of a stall. An error ends the wait.
pub(crate) type Tick<'a> = &'a mut dyn FnMut(&Stall) -> Result<(), Error>;

/// Something to send to a peer, or to receive from it.
pub(crate) trait Pending {
    fn peer(&self) -> WorldRank;
    fn is_done(&self) -> bool;
    /// Moves what it can without blocking, and says whether that was anything.
    fn advance(&mut self) -> Result<bool, Error>;
}

/// Bytes still to move over a transport that carries nothing else meanwhile.
pub(crate) struct Move<'a> {
    pub transport: &'a mut Transport,
    pub sending: bool,
    pub data: Region<'a>,
}

impl Pending for Move<'_> {
    fn peer(&self) -> WorldRank {
        self.transport.peer()
    }

    fn is_done(&self) -> bool {
        self.data.is_empty() && self.transport.unwritten() == 0
    }

    fn advance(&mut self) -> Result<bool, Error> {
        let (data, len, written) = (self.data.as_ptr(), self.data.len(), self.transport.written());
        let moved = if len == 0 {
            self.transport.send(&[])?
        } else if self.sending {
            // SAFETY: the region is readable, and nothing writes to it during this call.
            self.transport.send(unsafe { std::slice::from_raw_parts(data, len) })?
        } else {
            self.transport.flush();
            // SAFETY: the region is writable, and nothing else uses it during this call.
            self.transport.read(unsafe { std::slice::from_raw_parts_mut(data, len) })?
        };
        self.data = self.data.part(moved, len);
        Ok(moved > 0 || self.transport.written() > written)
    }
}

impl Move<'_> {
    pub fn run(self, tick: Tick) -> Result<(), Error> {
        run_all(&mut [self], tick, |left, _| {
            let Move { transport, sending, .. } = &left[0];
            wait(&mut [PollFd::new(transport.fd().as_fd(), transport.events(*sending))]);
            Ok(())
        })
    }
}

/// Has the kernel probe a TCP connection while it is idle. A Unix socket refuses, and has no need.
pub(crate) fn keep_alive(socket: &OwnedFd) {
    let _ = setsockopt(socket, sockopt::TcpKeepIdle, &KEEP_ALIVE_SECONDS)
        .and_then(|()| setsockopt(socket, sockopt::TcpKeepInterval, &KEEP_ALIVE_SECONDS))
        .and_then(|()| setsockopt(socket, sockopt::TcpKeepCount, &KEEP_ALIVE_PROBES))
        .and_then(|()| setsockopt(socket, sockopt::KeepAlive, &true));
}

/// Waits a tick at most for one of `sockets`. A signal may end it sooner.
pub(crate) fn wait(sockets: &mut [PollFd]) {
    let _ = nix::poll::poll(sockets, PollTimeout::try_from(TICK).unwrap_or(PollTimeout::ZERO));
}

/// Completes all of `pending`, and leaves them in any order. `sleep` waits a tick at most for those that are
/// left, and is told for how long none has moved.
pub(crate) fn run_all<P: Pending>(
    mut pending: &mut [P],
    tick: Tick,
    mut sleep: impl FnMut(&[P], Duration) -> Result<(), Error>,
) -> Result<(), Error> {
    let (mut progressed, mut next_tick) = (Instant::now(), TICK);
    loop {
        pending.sort_by_key(P::is_done);
        let left = pending.partition_point(|each| !each.is_done());
        pending = &mut pending[..left];
        if pending.is_empty() {
            return Ok(());
        }
        let mut moved = false;
        for each in &mut *pending {
            moved |= each.advance()?;
        }
        match progressed.elapsed() {
            _ if moved => (progressed, next_tick) = (Instant::now(), TICK),
            waited if waited < EAGER && next_tick == TICK => std::thread::yield_now(),
            waited if waited < next_tick => sleep(pending, waited)?,
            waited => {
                next_tick = waited + TICK;
                let mut missing: Vec<WorldRank> = pending.iter().map(P::peer).collect();
                missing.sort_unstable();
                missing.dedup();
                match tick(&Stall { missing: &missing, waited }) {
                    // A peer may have sent its last bytes just before it exited.
                    Err(Error::Died(peer))
                        if pending
                            .iter_mut()
                            .any(|each| each.peer() == peer && matches!(each.advance(), Ok(true))) => {}
                    outcome => outcome?,
                }
            }
        }
    }
}
