//! Gives the control plane of a one-host job the memory for its local votes.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use tpu_dist_control_plane::SharedMemory;
use tpu_dist_control_plane::proto::Board;
use tpu_dist_fabric::{Endpoint, SharedWords};

/// Rank 0 has just been seen. If it has stopped since, the control plane's start reports that.
const FETCH_WAIT: Duration = Duration::from_secs(10);

struct Words(SharedWords);

impl SharedMemory for Words {
    fn words(&self) -> &[AtomicU64] {
        self.0.words()
    }

    fn wait(&self, is_over: &dyn Fn() -> bool, limit: Duration) {
        self.0.wait(is_over, limit);
    }

    fn wake(&self) {
        self.0.wake();
    }
}

/// If any rank goes without, all proposals go to rank 0, as they do in a job of several hosts.
pub(crate) fn memory(endpoint: &Endpoint, world_size: u32) -> Option<Box<dyn SharedMemory>> {
    let (count, start) = (Board::words(world_size)? as u32, Instant::now());
    let words = endpoint.shared_words(count, &mut |_| start.elapsed() < FETCH_WAIT);
    let words = words.inspect_err(|error| tracing::info!(%error, "every vote will go to rank 0")).ok()??;
    Some(Box::new(Words(words)))
}
