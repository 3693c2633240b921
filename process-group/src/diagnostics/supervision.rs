//! The thread that keeps tpurun informed, and does what it asks.

use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tpu_dist_collectives::WorldRank;
use tpu_dist_settings::{Env, vars};
use tpu_dist_supervision::{FromRank, MAX_LINE_BYTES, Straggler, ToRank, decode};

use crate::diagnostics::stacks::{self, Program};
use crate::diagnostics::stragglers;
use crate::state::supervisor;
use crate::state::world::WorldCore;

/// The first rank looks for stragglers this often. A larger job looks less often, so that it hears from no more than
/// `ANSWERS_PER_SECOND` ranks.
const SURVEY_PERIOD: Duration = Duration::from_secs(1);
const ANSWERS_PER_SECOND: u32 = 256;

static WORLDS: Mutex<Vec<Weak<WorldCore>>> = Mutex::new(Vec::new());

/// Lets others ask for this process's stack, and connects it to its tpurun if it has one. A second call does nothing.
pub fn supervise(program: &'static dyn Program) {
    stacks::set_program(program);
    let env = Env::of_process();
    let (Ok(Some(name)), Ok(Some(local_rank))) =
        (env.get(vars::TPU_DIST_SUPERVISOR), env.get(vars::LOCAL_RANK))
    else {
        return;
    };
    let place = env.get(vars::RANK).ok().flatten().zip(env.get(vars::WORLD_SIZE).ok().flatten());
    let start = |socket: Arc<UnixStream>| {
        std::thread::Builder::new().name("tpu-dist-pulse".into()).spawn(move || {
            serve(&socket, program, Lookout::new(place));
            supervisor::disconnect();
        })
    };
    if let Err(error) =
        supervisor::connect(&name, local_rank).and_then(|socket| socket.map(start).transpose())
    {
        tracing::warn!("tpurun will not hear of this process's progress: {error}");
    }
}

pub(crate) fn add_world(world: &Arc<WorldCore>) {
    let mut worlds = WORLDS.lock();
    worlds.retain(|world| world.strong_count() > 0);
    worlds.push(Arc::downgrade(world));
}

/// Oldest first.
fn open_worlds() -> Vec<Arc<WorldCore>> {
    let worlds: Vec<_> = WORLDS.lock().iter().filter_map(Weak::upgrade).collect();
    worlds
        .into_iter()
        .filter(|world| world.owner.is_current() && !world.closed.load(Ordering::Relaxed))
        .collect()
}

/// Until tpurun has gone.
fn serve(socket: &UnixStream, program: &dyn Program, mut lookout: Lookout) {
    let (mut reader, mut line) = (BufReader::new(socket), Vec::new());
    loop {
        match (&mut reader).take((MAX_LINE_BYTES - line.len()) as u64).read_until(b'\n', &mut line) {
            Ok(_) if line.ends_with(b"\n") => {
                if let Ok(order) = decode(&std::mem::take(&mut line)) {
                    dump(order, program);
                }
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => lookout.look(),
            _ => return,
        }
        supervisor::send_pulse();
    }
}

fn dump(order: ToRank, program: &dyn Program) {
    if order == ToRank::DumpAfterFault {
        program.handle_job_failure();
    }
    let worlds = open_worlds();
    worlds.iter().for_each(|world| world.save_later(None));
    let text = stacks::take(program);
    worlds.iter().for_each(|world| world.writer.wait());
    supervisor::send(&FromRank::Stack { text });
}

/// Looks for stragglers, if this is the job's first rank.
struct Lookout {
    /// The rank and the world size that tpurun gave this process.
    place: Option<(u32, u32)>,
    next: Instant,
    calls: u64,
    /// The ranks of the last look. One is reported once two looks in a row have found it.
    suspects: Vec<u32>,
    /// The ranks that tpurun was last told of, and their costs in percent.
    told: Vec<(u32, u32)>,
}

impl Lookout {
    fn new(place: Option<(u32, u32)>) -> Self {
        Self { place, next: Instant::now(), calls: 0, suspects: Vec::new(), told: Vec::new() }
    }

    fn look(&mut self) {
        let calls = supervisor::pulse().calls;
        if Instant::now() < self.next || std::mem::replace(&mut self.calls, calls) == calls {
            return;
        }
        let is_first = |world: &Arc<WorldCore>| {
            let health = world.health.lock();
            world.size > 1 && (0..world.rank.0).all(|rank| health.has_gone(WorldRank(rank)))
        };
        let spans_job = |world: &Arc<WorldCore>| self.place == Some((world.rank.0, world.size));
        self.next = Instant::now() + SURVEY_PERIOD;
        let Some(world) = open_worlds().into_iter().find(spans_job).filter(is_first) else { return };
        self.next = Instant::now() + SURVEY_PERIOD * world.size.div_ceil(ANSWERS_PER_SECOND);
        let Some(mut found) = stragglers::find(&world, SURVEY_PERIOD) else { return };
        let earlier = std::mem::replace(&mut self.suspects, found.iter().map(|each| each.rank.0).collect());
        found.retain(|each| earlier.contains(&each.rank.0));
        let brief: Vec<_> = found.iter().map(|each| (each.rank.0, (each.cost * 100.0) as u32)).collect();
        if brief != self.told {
            self.told = brief;
            let ranks = found.iter().map(|each| Straggler {
                rank: each.rank.0,
                slow: stragglers::part(each.slow).into(),
                cost: each.cost.into(),
            });
            let text = stragglers::describe(&found).join("; ");
            supervisor::send(&FromRank::Stragglers { ranks: ranks.collect(), text });
        }
    }
}
