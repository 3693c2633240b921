//! Tells the user, once, that the job's compiled graphs could be fused.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tpu_dist_compile_handshake::Listing;

use crate::diagnostics::survey::{Question, ask};
use crate::runtime::world::World;
use crate::settings::{Handshake, names_handshake};

/// By this run of a graph, the other ranks have begun their first.
const ASKING_RUN: u64 = 3;

static IS_TOLD: AtomicBool = AtomicBool::new(false);

impl World {
    /// Notes run number `run` of a graph whose collectives are split off only because the handshake is off. Its
    /// `outline` is equal on ranks that have the same graph.
    pub fn note_unfused(&self, outline: &str, run: u64) {
        let world = &self.0;
        if run > ASKING_RUN || world.settings.handshake != Handshake::Off || names_handshake() {
            return;
        }
        let listing = Listing::new(vec![outline.into()]);
        let fingerprint = listing.fingerprint();
        world.device.listings.keep(fingerprint, &listing);
        if run < ASKING_RUN || world.rank.0 != 0 || world.size == 1 || IS_TOLD.load(Ordering::Relaxed) {
            return;
        }
        let (others, question) = (&world.ranks()[1..], Question::GraphLine { fingerprint, index: 0 });
        let (answers, _) = ask::<String>(world, others, &question, Duration::from_secs(1));
        let alike: usize = answers.iter().map(|(ranks, _)| ranks.len()).sum();
        if alike == others.len() && !IS_TOLD.swap(true, Ordering::Relaxed) {
            let _ = writeln!(
                std::io::stderr(),
                "tpu_dist: every rank runs the same compiled graph, and each of its collectives is a module of its \
                 own. TPU_DIST_HANDSHAKE=compile fuses them with the compute, which a TPU can then overlap; \
                 TPU_DIST_HANDSHAKE=off hides this line."
            );
        }
    }
}
