//! A few words of memory that all ranks of a one-host job share, for a protocol of the caller's.

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use memmap2::MmapRaw;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::Error;
use crate::segment::map_file;
use crate::waiting::{Futex, Waiting};

/// The futex comes first, on cache lines of its own.
const FUTEX_BYTES: usize = 128;

fn bytes(words: u32) -> usize {
    FUTEX_BYTES + words as usize * size_of::<AtomicU64>()
}

/// Makes the memory. It is in no file system, so it goes with its last user.
pub(crate) fn create(words: u32) -> Result<File, Error> {
    let allocate = || {
        let file = File::from(memfd_create(c"tpu-dist words", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(bytes(words) as u64).map(|()| file)
    };
    allocate().map_err(Error::system("cannot make shared memory"))
}

/// Words that begin as zeros. See [`Endpoint::shared_words`](crate::Endpoint::shared_words).
pub struct SharedWords {
    map: MmapRaw,
    count: usize,
    waiting: Waiting,
}

impl SharedWords {
    pub(crate) fn map(file: &File, count: u32, neighbours: usize) -> Result<Self, Error> {
        Ok(Self {
            map: map_file(file, bytes(count))?,
            count: count as usize,
            waiting: Waiting::new(neighbours).sleeping_early(),
        })
    }

    /// The words.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: aligned atomics inside the mapping.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(FUTEX_BYTES).cast(), self.count) }
    }

    fn futex(&self) -> &Futex {
        // SAFETY: aligned atomics inside the mapping.
        unsafe { &*self.map.as_ptr().cast() }
    }

    /// Returns once `is_over` holds, or after `limit`. Whoever makes it hold then calls [`Self::wake`].
    pub fn wait(&self, is_over: &dyn Fn() -> bool, limit: Duration) {
        let (futex, start) = (self.futex(), Instant::now());
        loop {
            let seen = futex.count.load(Ordering::SeqCst);
            if is_over() || self.waiting.pause(futex, seen, start, limit).is_some() {
                return;
            }
        }
    }

    /// Has every rank that waits look again.
    pub fn wake(&self) {
        self.futex().count.fetch_add(1, Ordering::SeqCst);
        self.futex().wake();
    }
}
