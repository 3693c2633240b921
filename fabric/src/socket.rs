//! Moves regions over non-blocking stream sockets, many at once.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout};
use tpu_dist_collectives::WorldRank;

use crate::{Error, Region, Stall, TICK};

/// A reply from a nearby host usually comes within this, and sleeping would delay it.
const EAGER: Duration = Duration::from_micros(100);

/// Called each tick of a stall. An error ends the wait.
pub(crate) type Tick<'a> = &'a mut dyn FnMut(&Stall) -> Result<(), Error>;

/// Bytes still to send to a peer, or to receive from it.
pub(crate) struct Move<'a> {
    pub peer: WorldRank,
    pub socket: BorrowedFd<'a>,
    pub sending: bool,
    pub data: Region<'a>,
}

impl Move<'_> {
    /// Moves what the socket allows, and says whether that was anything.
    fn advance(&mut self) -> Result<bool, Error> {
        let (socket, data, len) = (self.socket.as_raw_fd(), self.data.as_ptr().cast(), self.data.len());
        // SAFETY: the region is valid for `len` bytes.
        let moved = Errno::result(unsafe {
            match self.sending {
                true => libc::send(socket, data, len, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL),
                false => libc::recv(socket, data, len, libc::MSG_DONTWAIT),
            }
        });
        match moved {
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(false),
            Ok(0) | Err(Errno::EPIPE | Errno::ECONNRESET | Errno::ETIMEDOUT | Errno::EHOSTUNREACH) => {
                Err(Error::Left(self.peer))
            }
            Err(error) => Err(Error::System(format!("the connection to rank {} failed: {error}", self.peer))),
            Ok(moved) => {
                self.data = self.data.part(moved as usize, len);
                Ok(true)
            }
        }
    }

    pub fn run(self, tick: Tick) -> Result<(), Error> {
        run_all(vec![self], tick)
    }
}

/// Waits a tick at most for one of `sockets`. A signal may end it sooner.
pub(crate) fn wait(sockets: &mut [PollFd]) {
    let _ = nix::poll::poll(sockets, PollTimeout::try_from(TICK).unwrap_or(PollTimeout::ZERO));
}

/// Completes all `moves`. Those with one peer in one direction go in the order given.
pub(crate) fn run_all(mut moves: Vec<Move>, tick: Tick) -> Result<(), Error> {
    let lane = |m: &Move| (!m.sending, m.peer);
    moves.sort_by_key(lane);
    let (mut progressed, mut next_tick) = (Instant::now(), TICK);
    loop {
        moves.retain(|m| !m.data.is_empty());
        if moves.is_empty() {
            return Ok(());
        }
        let mut moved = false;
        for queue in moves.chunk_by_mut(|a, b| lane(a) == lane(b)) {
            moved |= queue[0].advance()?;
        }
        match progressed.elapsed() {
            _ if moved => (progressed, next_tick) = (Instant::now(), TICK),
            waited if waited < EAGER && next_tick == TICK => std::thread::yield_now(),
            waited if waited < next_tick => {
                let event = |m: &Move| if m.sending { PollFlags::POLLOUT } else { PollFlags::POLLIN };
                wait(&mut moves.iter().map(|m| PollFd::new(m.socket, event(m))).collect::<Vec<_>>());
            }
            waited => {
                next_tick = waited + TICK;
                let mut missing: Vec<WorldRank> = moves.iter().map(|m| m.peer).collect();
                missing.sort_unstable();
                missing.dedup();
                match tick(&Stall { missing: &missing, waited }) {
                    // A peer may have sent its last bytes just before it exited.
                    Err(Error::Died(peer))
                        if moves
                            .iter_mut()
                            .find(|m| m.peer == peer)
                            .is_some_and(|m| matches!(m.advance(), Ok(true))) => {}
                    outcome => outcome?,
                }
            }
        }
    }
}
