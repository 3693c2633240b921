//! Worlds whose members come and go, and may belong to jobs that were launched apart.
//!
//! Such members share no store and no job secret. Each has a [`Candidate`], whose *handle* says where it listens.
//! Someone else hands every member the same list of handles. The first on it then serves a store for as long as
//! the meeting lasts (`host`), the others visit it (`guest`), and all join a new [`World`] there in the usual way.

mod guest;
mod handle;
mod host;

use std::net::TcpListener;
use std::time::Instant;

use tpu_dist_collectives::WorldRank;
use tpu_dist_fabric::Join;
use tpu_dist_settings::{Env, vars};

use self::guest::Guest;
use self::handle::{Handle, Meeting};
use self::host::Host;
use crate::call::{Call, Kind};
use crate::error::{Error, Failure, Result};
use crate::runtime::host::Memory;
use crate::runtime::world::World;
use crate::settings::Settings;

/// A process that can be listed as a member of one world after another. It holds one socket, and no thread.
pub struct Candidate {
    listener: TcpListener,
    handle: Handle,
    /// All but the rank, the size and the secret.
    join: Join,
}

/// A list of members that has been checked.
pub struct Membership {
    meeting: Meeting,
    rank: WorldRank,
}

impl Membership {
    /// This process's place on the list.
    pub fn rank(&self) -> WorldRank {
        self.rank
    }

    /// The number of members.
    pub fn size(&self) -> u32 {
        self.meeting.size
    }
}

impl Candidate {
    /// It listens at `TPU_DIST_ADDR`, or else at this host's address on the way to `toward` or to `MASTER_ADDR`.
    pub fn new(toward: Option<&str>) -> Result<Self> {
        let failed = |error: &dyn std::fmt::Display| Error::Backend(format!("cannot make a handle: {error}"));
        let join = Join::new(WorldRank(0), 1).beyond_the_job(toward).map_err(|error| failed(&error))?;
        if join.address.to_canonical().is_unspecified() {
            return Err(failed(&"set TPU_DIST_ADDR to one of this host's addresses, not to all"));
        }
        let listen = || {
            let listener = TcpListener::bind((join.address, 0))?;
            listener.set_nonblocking(true)?;
            Ok((Handle::new(listener.local_addr()?)?, listener))
        };
        let (handle, listener) =
            listen().map_err(|error: std::io::Error| failed(&format!("{}: {error}", join.address)))?;
        Ok(Self { listener, handle, join })
    }

    /// What stands for this process on a list of members. It never changes.
    pub fn handle(&self) -> String {
        self.handle.to_string()
    }

    /// Checks a list of members, in rank order. `id` tells this world from others of the same members.
    pub fn membership(&self, id: i64, handles: &[String]) -> Result<Membership> {
        let (meeting, rank) = Meeting::read(id, handles, &self.handle)?;
        Ok(Membership { meeting, rank })
    }

    /// Waits until all members have come, for the timeout of `settings` at most, and names those that have not.
    pub fn meet(&self, members: &Membership, settings: Settings) -> std::result::Result<World, Failure> {
        let (meeting, start) = (&members.meeting, Instant::now());
        let own = Env::of_process().get(vars::TPU_DIST_RECONFIGURE_SECRET).map_err(Error::from)?;
        let secret = Some(meeting.secret(own.as_deref()));
        let join = Join { rank: members.rank, size: meeting.size, secret, ..self.join.clone() };
        let outcome = if members.rank.0 == 0 {
            let mut host = Host::open(&self.listener, meeting)?;
            let outcome = World::join_since(start, host.store(), join, settings)
                .and_then(|world| confirm(world, start));
            outcome.inspect_err(|failure| host.give_up(failure))
        } else {
            Guest::arrive(meeting, &settings).and_then(|mut guest| {
                let joined = World::join_since(start, &mut guest, join, settings);
                let world = joined.map_err(|failure| guest.explain(failure))?;
                drop(guest);
                confirm(world, start)
            })
        };
        outcome.map_err(|failure| meeting.blame(failure))
    }
}

/// A member may have read the roster and then died. And the host must stay until all have read it.
fn confirm(world: World, start: Instant) -> std::result::Result<World, Failure> {
    let group = world.group("meeting", "the new members", &world.ranks())?;
    group.set_timeout(world.0.settings.timeout.saturating_sub(start.elapsed()).max(host::LINGER));
    // SAFETY: a barrier has no tensors.
    let met =
        group.run(Call::new(Kind::Barrier, Vec::new()), unsafe { Memory::new(Vec::new(), Box::new(())) });
    met.map_err(|error| {
        group.failure().filter(|_| error != Error::Interrupted).cloned().unwrap_or(error.into())
    })?;
    Ok(world)
}
