//! The shared memory of one group on one host, and the step in which its ranks meet.
//!
//! Each rank has two slots and uses them in turn. It fills one, arrives, waits for the others, and reads
//! theirs. Whoever has arrived at a step has finished reading the step before, so its slots are free again.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use memmap2::{Advice, MmapRaw};
use nix::errno::Errno;
use tpu_dist_settings::{Env, vars};

use crate::waiting::{Futex, Waiting};
use crate::{Error, Owner, Region, TICK};

/// Data per slot. A slot, and the piece of a tensor that fills it, stay in a core's L2 cache together.
pub(crate) const SLOT_BYTES: usize = 256 << 10;
/// Keeps the words of different writers apart, even where a processor fetches cache lines in pairs.
const LINE: usize = 128;
/// The shared memory that a channel takes for each of its members.
pub const SHARED_BYTES_PER_RANK: usize = 2 * SLOT_BYTES + 4096;

// Where things lie in a rank's share. Only the first rank's count of arrivals is used.
const COMMON: usize = 0;
const STATUS: usize = LINE;
const SLOTS: [usize; 2] = [2 * LINE, 3 * LINE + SLOT_BYTES];

#[repr(C)]
struct Status {
    steps: AtomicU64,
    closed: AtomicU32,
}

/// What a rank says of a step, in front of its data.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Header {
    pub digest: u128,
    pub factor: f64,
}

/// Makes the memory for `ranks` ranks: a file with no name, open to this user alone.
pub(crate) fn create(ranks: usize) -> Result<File, Error> {
    let folder = PathBuf::from(Env::of_process().value(vars::TPU_DIST_SHM_DIR)?);
    let bytes = ranks * SHARED_BYTES_PER_RANK;
    let allocate = || {
        let file =
            File::options().read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(&folder)?;
        // Reserving the pages now turns a later SIGBUS into this error.
        loop {
            match nix::fcntl::posix_fallocate(&file, 0, bytes as libc::off_t) {
                Err(Errno::EINTR) => {}
                outcome => return outcome.map(|()| file).map_err(std::io::Error::from),
            }
        }
    };
    allocate().map_err(|error| {
        if error.raw_os_error() == Some(libc::EMFILE) {
            return Error::system("cannot make shared memory")(error);
        }
        Error::System(format!(
            "cannot get {} KiB of shared memory in {} for a group of {ranks} ranks on this host: {error}. Free or \
             enlarge it (in Docker: --shm-size), or set TPU_DIST_SHM_DIR to another tmpfs folder",
            bytes >> 10,
            folder.display(),
        ))
    })
}

pub(crate) fn map_file(file: &File, bytes: usize) -> Result<MmapRaw, Error> {
    let map = MmapRaw::map_raw(file).map_err(Error::system("cannot map shared memory"))?;
    if map.len() != bytes {
        return Err(Error::System("the ranks of a host disagree on a group's size".into()));
    }
    // A forked data loader must not keep the memory alive.
    map.advise(Advice::DontFork).map_err(Error::system("cannot map shared memory"))?;
    Ok(map)
}

pub(crate) struct Segment {
    map: MmapRaw,
    owner: Owner,
    ranks: usize,
    me: usize,
    /// How many steps this rank has arrived at.
    steps: u64,
    waiting: Waiting,
}

impl Segment {
    /// `neighbours` is how many ranks of the job share this machine's cores.
    pub fn map(file: &File, ranks: usize, me: usize, neighbours: usize) -> Result<Self, Error> {
        let map = map_file(file, ranks * SHARED_BYTES_PER_RANK)?;
        Ok(Self { map, owner: Owner::current(), ranks, me, steps: 0, waiting: Waiting::new(neighbours) })
    }

    fn at(&self, rank: usize, offset: usize) -> *mut u8 {
        assert!(rank < self.ranks);
        self.map.as_mut_ptr().wrapping_add(rank * SHARED_BYTES_PER_RANK + offset)
    }

    fn common(&self) -> &Futex {
        // SAFETY: aligned atomics inside the mapping.
        unsafe { &*self.at(0, COMMON).cast() }
    }

    fn status(&self, rank: usize) -> &Status {
        // SAFETY: aligned atomics inside the mapping.
        unsafe { &*self.at(rank, STATUS).cast() }
    }

    fn slot(&self, rank: usize, step: u64) -> Region<'_> {
        // SAFETY: inside the mapping. The steps keep its one writer apart from its readers.
        unsafe { Region::from_raw(self.at(rank, SLOTS[step as usize % 2] + LINE), SLOT_BYTES) }
    }

    /// Where this rank puts its data for the next step.
    pub fn outbox(&self) -> Region<'_> {
        self.slot(self.me, self.steps + 1)
    }

    /// What `rank` gave in the last step.
    pub fn inbox(&self, rank: usize) -> Region<'_> {
        self.slot(rank, self.steps)
    }

    /// What `rank` said of the last step.
    pub fn header(&self, rank: usize) -> Header {
        // SAFETY: aligned, inside the mapping, and written before its rank arrived.
        unsafe { self.at(rank, SLOTS[self.steps as usize % 2]).cast::<Header>().read() }
    }

    /// Publishes the outbox and waits for every rank. `stalled` is called each tick, and may end the wait.
    pub fn step(
        &mut self,
        header: Header,
        mut stalled: impl FnMut(&Self, Duration) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.steps += 1;
        // SAFETY: aligned and inside the mapping, and nobody reads it until this rank arrives.
        unsafe { self.at(self.me, SLOTS[self.steps as usize % 2]).cast::<Header>().write(header) };
        let common = self.common();
        let arrivals = common.count.fetch_add(1, Ordering::SeqCst).wrapping_add(1);
        self.status(self.me).steps.store(self.steps, Ordering::Release);
        if self.is_complete(arrivals) {
            common.wake();
            return Ok(());
        }

        let start = Instant::now();
        let mut next_tick = TICK;
        loop {
            let arrivals = common.count.load(Ordering::Acquire);
            if self.is_complete(arrivals) {
                return Ok(());
            }
            if let Some(waited) = self.waiting.pause(common, arrivals, start, next_tick) {
                next_tick = waited + TICK;
                // A peer may finish the step and exit at any time, so a fault counts only if the step is
                // still open after it was seen.
                if let Err(error) = stalled(self, waited)
                    && (matches!(error, Error::Stopped)
                        || !self.is_complete(common.count.load(Ordering::Acquire)))
                {
                    return Err(error);
                }
            }
        }
    }

    fn is_complete(&self, arrivals: u32) -> bool {
        arrivals.wrapping_sub((self.steps as u32).wrapping_mul(self.ranks as u32)) as i32 >= 0
    }

    pub fn has_arrived(&self, rank: usize) -> bool {
        self.status(rank).steps.load(Ordering::Acquire) >= self.steps
    }

    pub fn has_closed(&self, rank: usize) -> bool {
        self.status(rank).closed.load(Ordering::Acquire) != 0
    }

    /// Tells the others that this rank will take no further step.
    pub fn close(&self) {
        self.status(self.me).closed.store(1, Ordering::SeqCst);
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if self.owner.is_current() {
            self.close();
        }
    }
}
