//! What a world is configured by.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{Error, Result};

const STUCK_EXIT: Duration = Duration::from_secs(5);

/// When ranks compare compiled graphs, and so whether their collectives may stay fused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handshake {
    /// Never, outside `spmd_safe`.
    Off,
    /// Before a graph first runs.
    Compile,
    /// Before every launch, of a graph or of a single collective.
    Dispatch,
}

/// How a call on part of the world finds its route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subgroups {
    /// The device, if sibling groups make the same call.
    Vote,
    /// The device: the user promises that siblings always make the same calls.
    Lockstep,
    /// The host.
    Host,
}

/// Which tensors go from device to device where no module can take them: `TPU_DIST_TRANSFERS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferSizes {
    /// Those over 64 KiB.
    Large,
    /// All.
    All,
    /// None.
    Host,
}

impl TransferSizes {
    /// Up to this size a tensor is quicker through host memory, where it needs no descriptor.
    pub(crate) const SMALL_BYTES: usize = 64 << 10;

    pub(crate) fn are_for(self, bytes: usize) -> bool {
        match self {
            Self::Large => bytes > Self::SMALL_BYTES,
            Self::All => bytes > 0,
            Self::Host => false,
        }
    }
}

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

    /// Tells the user of something that costs speed.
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
    /// The program above.
    pub frontend: Arc<dyn Frontend>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            // PyTorch's default.
            timeout: Duration::from_secs(30 * 60),
            handshake: Handshake::Off,
            subgroups: Subgroups::Vote,
            transfers: TransferSizes::Large,
            stuck_exit: Some(STUCK_EXIT),
            // Only siblings that show no sign of what they do are waited for this long, and only once.
            vote_grace: Duration::from_secs(10),
            // Outlasts a routing change or a host that swaps.
            heartbeat_timeout: Duration::from_secs(15),
            dump: None,
            flight_dir: None,
            frontend: Arc::new(()),
        }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn choice<T: Copy>(name: &str, choices: [(&str, T); 3]) -> Result<Option<T>> {
    let Some(value) = variable(name) else { return Ok(None) };
    let chosen =
        choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(&value)).map(|&(_, chosen)| Some(chosen));
    chosen.ok_or_else(|| {
        Error::Invalid(format!(
            "{name} is {value:?}; use one of {}",
            choices.map(|(word, _)| word).join(", ")
        ))
    })
}

fn seconds(name: &str, default: Duration) -> Result<Duration> {
    let Some(value) = variable(name) else { return Ok(default) };
    let seconds = value.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| Error::Invalid(format!("{name} is {value:?}; give seconds, from 0.001 to 86400")))
}

/// Whether the user has chosen a handshake, if only `off`.
pub(crate) fn names_handshake() -> bool {
    variable("TPU_DIST_HANDSHAKE").is_some()
}

/// As [`Settings::stuck_exit`].
pub(crate) fn stuck_exit() -> Result<Option<Duration>> {
    const NAME: &str = "TPU_DIST_STUCK_EXIT";
    if variable(NAME).is_some_and(|value| value == "0" || value.eq_ignore_ascii_case("off")) {
        return Ok(None);
    }
    seconds(NAME, STUCK_EXIT).map(Some).map_err(|error| Error::Invalid(format!("{error}, or off")))
}

impl Settings {
    /// The defaults, changed by the `TPU_DIST_*` variables.
    pub fn from_environment() -> Result<Self> {
        use Handshake::{Compile, Dispatch, Off};
        let defaults = Self::default();
        let ours =
            choice("TPU_DIST_HANDSHAKE", [("off", Off), ("compile", Compile), ("dispatch", Dispatch)])?;
        let cores = choice(
            "TORCH_TPU_SPMD_HANDSHAKE_STAGE",
            [("OFF", Off), ("COMPILE_STAGE", Compile), ("DISPATCH_STAGE", Dispatch)],
        )?;
        // This has the core fuse every compiled collective, unchecked.
        let fuses = variable("TORCH_TPU_INTERNAL_MATERIALIZE_COLLECTIVE_TENSORS")
            .filter(|value| ["0", "false"].contains(&value.to_lowercase().as_str()))
            .map(|_| Compile);
        let subgroups =
            [("vote", Subgroups::Vote), ("lockstep", Subgroups::Lockstep), ("host", Subgroups::Host)];
        let transfers =
            [("large", TransferSizes::Large), ("all", TransferSizes::All), ("host", TransferSizes::Host)];
        Ok(Self {
            transfers: choice("TPU_DIST_TRANSFERS", transfers)?.unwrap_or(defaults.transfers),
            stuck_exit: stuck_exit()?,
            handshake: ours.or(cores.filter(|&stage| stage != Off)).or(fuses).unwrap_or(defaults.handshake),
            subgroups: choice("TPU_DIST_SUBGROUPS", subgroups)?.unwrap_or(defaults.subgroups),
            vote_grace: seconds("TPU_DIST_VOTE_GRACE", defaults.vote_grace)?,
            heartbeat_timeout: seconds("TPU_DIST_HEARTBEAT_TIMEOUT", defaults.heartbeat_timeout)?,
            dump: variable("TPU_DIST_DUMP").map(PathBuf::from),
            flight_dir: variable("TPU_DIST_FLIGHT_DIR").map(PathBuf::from),
            ..defaults
        })
    }
}
