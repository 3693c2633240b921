//! The connections that carry collectives between hosts: one for each peer, shared by all channels.
//!
//! A link has no thread. Whichever threads wait on it move its bytes, each for the others too.

mod connection;
mod streams;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use connection::Connection;
use parking_lot::{Condvar, Mutex};
pub(crate) use streams::Streams;
use tpu_dist_collectives::WorldRank;

use crate::endpoint::Shared;
use crate::greeting::Purpose;
use crate::notifier::Notifier;
use crate::socket::Tick;
use crate::transport::Transport;
use crate::{Error, Stall, TICK};

/// How long an endpoint that closes waits for the data that it has sent to be acknowledged.
const LINGER: Duration = Duration::from_secs(5);

type Link = Arc<Mutex<Connection>>;

/// An endpoint's links. Each opens at its first use, and lasts until it breaks or the endpoint closes.
#[derive(Default)]
pub(crate) struct Links {
    /// `None` while a thread dials that peer.
    table: Mutex<HashMap<WorldRank, Option<Link>>>,
    changed: Condvar,
    /// Those that no sleeping thread holds.
    notifiers: Mutex<Vec<Arc<Notifier>>>,
    closing_since: OnceLock<Instant>,
}

impl Links {
    /// Closes each link as soon as no channel uses it.
    pub fn close(&self) {
        self.linger();
        self.table.lock().clear();
    }

    /// Waits for the peers' hosts to acknowledge all data. A peer's next frame would reset a closed socket, and a
    /// lost packet would then never be sent again.
    pub fn linger(&self) {
        let links: Vec<Link> = self.table.lock().values().flatten().cloned().collect();
        let start = *self.closing_since.get_or_init(Instant::now);
        for link in links {
            let is_awaited = || {
                let mut link = link.lock();
                link.drain();
                link.awaits_acknowledgement()
            };
            while is_awaited() && start.elapsed() < LINGER {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}

impl Shared {
    /// The link to `peer`, for a channel that has yet to use one. The higher rank dials, and the lower one waits
    /// for that.
    fn link(&self, peer: WorldRank, channel: u128, tick: Tick) -> Result<Link, Error> {
        let start = Instant::now();
        loop {
            let mut table = self.links.table.lock();
            if matches!(table.get(&peer), Some(Some(link)) if link.lock().is_spent(channel)) {
                table.remove(&peer);
            }
            let is_awaited = |table: &mut HashMap<_, Option<Link>>| {
                table.get(&peer).map_or(peer > self.rank, Option::is_none)
            };
            self.links.changed.wait_while_for(&mut table, is_awaited, TICK);
            match table.get(&peer) {
                Some(Some(link)) => return Ok(link.clone()),
                None if peer < self.rank => {
                    table.insert(peer, None);
                    break;
                }
                _ => drop(table),
            }
            tick(&Stall { missing: &[peer], waited: start.elapsed() })?;
        }
        let dialled = self.call(peer, Purpose::Link, tick).map(|transport| self.add_link(transport));
        if dialled.is_err() {
            self.links.table.lock().remove(&peer);
            self.links.changed.notify_all();
        }
        dialled
    }

    pub(crate) fn add_link(&self, transport: Transport) -> Link {
        let peer = transport.peer();
        let link = Arc::new(Mutex::new(Connection::new(transport)));
        self.links.table.lock().insert(peer, Some(link.clone()));
        self.links.changed.notify_all();
        link
    }
}
