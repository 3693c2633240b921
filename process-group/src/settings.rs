//! What a world is configured by.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tpu_dist_settings::{Env, describe_unknown, unknown_names, vars};
pub use tpu_dist_settings::{FormChoice, Handshake, Subgroups, TransferSizes};

use crate::error::Result;

/// The program above the process group.
pub trait Frontend: Send + Sync {
    /// Asked every tick of a wait, on the waiting thread.
    fn interrupted(&self) -> bool {
        false
    }

    /// Whether no other thread could make a call while this one waits. Only then is a cycle of waits a deadlock.
    fn is_only_thread(&self) -> bool {
        false
    }

    /// Tells the user of something that costs speed, or has no effect.
    fn warn(&self, message: &str) {
        tracing::warn!("{message}");
    }
}

impl Frontend for () {}

/// The same on every rank.
#[derive(Clone)]
pub struct Settings {
    /// For joining, and for each group until it sets its own.
    pub timeout: Duration,
    /// `TPU_DIST_HANDSHAKE`.
    pub handshake: Handshake,
    /// `TPU_DIST_SUBGROUPS`.
    pub subgroups: Subgroups,
    /// `TPU_DIST_TRANSFERS`.
    pub transfers: TransferSizes,
    /// `TPU_DIST_FORMS`.
    pub forms: FormChoice,
    /// `TPU_DIST_SPARSECORE`.
    pub sparsecore: bool,
    /// How long a device may be stuck after a fault before its process is ended, if it ever is: `TPU_DIST_STUCK_EXIT`.
    pub stuck_exit: Option<Duration>,
    /// How long a vote waits for sibling groups that are merely late: `TPU_DIST_VOTE_GRACE`.
    pub vote_grace: Duration,
    /// After how much silence a rank on another machine is lost: `TPU_DIST_HEARTBEAT_TIMEOUT`.
    pub heartbeat_timeout: Duration,
    /// Where each module is written: `TPU_DIST_DUMP`.
    pub dump: Option<PathBuf>,
    /// Where flight records go: `TPU_DIST_FLIGHT_DIR`.
    pub flight_dir: Option<PathBuf>,
    /// What the flight records call this attempt: `TPU_DIST_ATTEMPT_ID`.
    pub attempt: Option<String>,
    /// Whether the caller may refuse a call for a NaN in its input: `TORCH_DIST_NAN_CHECK`. A launch then waits
    /// until all ranks have offered it, so that none is left in a collective that another has refused.
    pub checks_nan: bool,
    /// The program above.
    pub frontend: Arc<dyn Frontend>,
}

impl Default for Settings {
    fn default() -> Self {
        Self::read(&Env::default()).expect("the table has a default for each")
    }
}

/// Whether the user has chosen a handshake, if only `off`.
pub(crate) fn names_handshake() -> bool {
    Env::of_process().is_set(vars::TPU_DIST_HANDSHAKE)
}

/// Says which `TPU_DIST_` variables mean nothing, once for the process.
pub(crate) fn warn_of_unknown_names(frontend: &dyn Frontend) {
    static SAID: AtomicBool = AtomicBool::new(false);
    if !SAID.swap(true, Ordering::Relaxed) {
        for name in unknown_names(&Env::of_process()) {
            frontend.warn(&describe_unknown(name));
        }
    }
}

/// As [`Settings::stuck_exit`].
pub(crate) fn stuck_exit() -> Result<Option<Duration>> {
    Ok(Env::of_process().value(vars::TPU_DIST_STUCK_EXIT)?)
}

impl Settings {
    /// The defaults, changed by the `TPU_DIST_*` variables.
    pub fn from_environment() -> Result<Self> {
        Self::read(&Env::of_process())
    }

    fn read(env: &Env) -> Result<Self> {
        tpu_dist_settings::check(env)?;
        let cores = env.get(vars::TORCH_TPU_SPMD_HANDSHAKE_STAGE)?.filter(|&stage| stage != Handshake::Off);
        // Off, this has the core fuse every compiled collective, unchecked.
        let fuses = env.get(vars::TORCH_TPU_INTERNAL_MATERIALIZE_COLLECTIVE_TENSORS)? == Some(false);
        let implied = cores.or(fuses.then_some(Handshake::Compile));
        Ok(Self {
            // PyTorch's default.
            timeout: Duration::from_secs(30 * 60),
            handshake: match implied {
                Some(implied) if !env.is_set(vars::TPU_DIST_HANDSHAKE) => implied,
                _ => env.value(vars::TPU_DIST_HANDSHAKE)?,
            },
            subgroups: env.value(vars::TPU_DIST_SUBGROUPS)?,
            transfers: env.value(vars::TPU_DIST_TRANSFERS)?,
            forms: env.value(vars::TPU_DIST_FORMS)?,
            sparsecore: env.value(vars::TPU_DIST_SPARSECORE)?,
            stuck_exit: env.value(vars::TPU_DIST_STUCK_EXIT)?,
            vote_grace: env.value(vars::TPU_DIST_VOTE_GRACE)?,
            heartbeat_timeout: env.value(vars::TPU_DIST_HEARTBEAT_TIMEOUT)?,
            dump: env.path(vars::TPU_DIST_DUMP).map(PathBuf::from),
            flight_dir: env.path(vars::TPU_DIST_FLIGHT_DIR).map(PathBuf::from),
            attempt: env.get(vars::TPU_DIST_ATTEMPT_ID)?,
            checks_nan: env.text(vars::TORCH_DIST_NAN_CHECK) == Some("1"),
            frontend: Arc::new(()),
        })
    }
}
