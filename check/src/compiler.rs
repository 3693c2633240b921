//! Keeps libtpu in a child process, and outlives it.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;
use tpu_dist_settings::{Env, vars};
use tpu_dist_topology::{Generation, Topology};

use crate::wire::{Greeting, receive, send};
use crate::{Error, MAX_MODULE_BYTES, Verdict};

/// How long libtpu may take to load, and to take a module in.
const START_DEADLINE: Duration = Duration::from_secs(120);
/// How often a wait asks its caller whether to go on.
const TICK: Duration = Duration::from_millis(100);
/// How much of a dead child's output is searched for the cause.
const MAX_LOG_BYTES: u64 = 1 << 20;

/// The first switch keeps libtpu from asking a cloud metadata server. The next lifts its lock file, and the
/// rest answer what it would have asked; they suit any target.
const OFFLINE: [(&str, &str); 5] = [
    (vars::TPU_SKIP_MDS_QUERY.name, "1"),
    (vars::ALLOW_MULTIPLE_LIBTPU_LOAD.name, "1"),
    (vars::TPU_ACCELERATOR_TYPE.name, "v5litepod-4"),
    (vars::TPU_WORKER_HOSTNAMES.name, "localhost"),
    (vars::TPU_WORKER_ID.name, "0"),
];

/// What to compile for, and with what.
#[derive(Clone, Debug)]
pub struct Setup {
    /// A program that calls [`serve`](crate::serve).
    pub program: PathBuf,
    /// Its arguments.
    pub arguments: Vec<OsString>,
    /// `libtpu.so`.
    pub libtpu: PathBuf,
    /// Modules get one partition on each of its devices, in rank order.
    pub topology: Topology,
    /// XLA flags for every compile, as names and values.
    pub flags: Vec<(String, String)>,
    /// How long one module may take.
    pub deadline: Duration,
}

/// libtpu at arm's length. Its process starts with the first module, and again after one that ends it.
pub struct Compiler {
    setup: Setup,
    worker: Option<Worker>,
}

impl Compiler {
    /// Starts nothing yet.
    pub fn new(setup: Setup) -> Self {
        Self { setup, worker: None }
    }

    /// Compiles StableHLO text or bytecode. `go_on` is called while it waits, and `false` ends the wait.
    pub fn compile(&mut self, code: &[u8], go_on: &mut dyn FnMut() -> bool) -> Result<Verdict, Error> {
        if code.len() > MAX_MODULE_BYTES {
            return Err(Error::TooLarge);
        }
        let mut worker = self.worker.take().map_or_else(|| Worker::start(&self.setup, go_on), Ok)?;
        Ok(match worker.ask(code, self.setup.deadline, go_on)? {
            Reply::Answer(verdict) => {
                self.worker = Some(worker);
                verdict
            }
            Reply::Died(cause) => Verdict::Aborted(cause),
            Reply::Late => Verdict::TimedOut,
        })
    }
}

enum Reply<T> {
    Answer(T),
    Died(String),
    Late,
}

struct Worker {
    child: Child,
    socket: UnixStream,
    /// Holds libtpu's logs, and the child's output.
    folder: TempDir,
}

impl Worker {
    fn start(setup: &Setup, go_on: &mut dyn FnMut() -> bool) -> Result<Self, Error> {
        let failed =
            |reason: &str| Error::Start { target: setup.topology.to_string(), reason: reason.into() };
        let slice = setup.topology.slice();
        if matches!(slice.generation(), Generation::Tpu8t | Generation::Tpu8i) {
            return Err(failed("it knows v4, v5e, v5p, v6e and tpu7x only"));
        }
        let folder = tempfile::Builder::new().prefix("tpu-dist-check-").tempdir()?;
        let output = File::create(folder.path().join("output"))?;
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_write_timeout(Some(START_DEADLINE))?;
        socket.set_read_timeout(Some(TICK))?;
        let child = {
            let mut command = Command::new(&setup.program);
            // Inside a job, these describe its slice and its coordinator, and libtpu would act on them.
            let of_a_job = |name: &&str| {
                ["TPU_", "MEGASCALE_", "CLOUD_TPU_"].iter().any(|start| name.starts_with(start))
            };
            for name in Env::of_process().names().filter(of_a_job) {
                command.env_remove(name);
            }
            command.args(&setup.arguments).envs(OFFLINE).env(vars::TPU_LOG_DIR.name, folder.path());
            command.stdin(OwnedFd::from(theirs)).stdout(output.try_clone()?).stderr(output).spawn()?
        };
        let mut worker = Self { child, socket, folder };
        let greeting = Greeting {
            libtpu: setup.libtpu.clone(),
            slice: slice.to_string(),
            slices: setup.topology.slices(),
            flags: setup.flags.clone(),
        };
        match worker.ask::<Result<(), String>>(&greeting, START_DEADLINE, go_on)? {
            Reply::Answer(Ok(())) => Ok(worker),
            Reply::Answer(Err(reason)) | Reply::Died(reason) => Err(failed(&reason)),
            Reply::Late => Err(failed(&format!("it did not load within {START_DEADLINE:?}"))),
        }
    }

    fn ask<T: DeserializeOwned>(
        &mut self,
        message: &(impl Serialize + ?Sized),
        limit: Duration,
        go_on: &mut dyn FnMut() -> bool,
    ) -> Result<Reply<T>, Error> {
        let mut patient =
            Patient { socket: &self.socket, start: Instant::now(), limit, go_on, gave_up: false };
        match send(&self.socket, message).and_then(|()| receive(&mut patient)) {
            Ok(answer) => Ok(Reply::Answer(answer)),
            // Ctrl-C reaches the child too, and its death is then no verdict on the module.
            Err(_) if patient.gave_up || !(patient.go_on)() => Err(Error::Interrupted),
            Err(error) if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::WouldBlock) => {
                Ok(Reply::Late)
            }
            Err(_) => Ok(Reply::Died(self.last_words()?)),
        }
    }

    /// How the child ended, and the line of its output that best says why.
    fn last_words(&mut self) -> io::Result<String> {
        // A process that is already exiting keeps its own status.
        self.child.kill()?;
        let status = self.child.wait()?;
        let (mut file, mut bytes) = (File::open(self.folder.path().join("output"))?, Vec::new());
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(MAX_LOG_BYTES)))?;
        file.take(MAX_LOG_BYTES).read_to_end(&mut bytes)?;
        let output = String::from_utf8_lossy(&bytes);
        // A fatal line of libtpu's log starts with F and a date, and has its text after the source location.
        let is_fatal =
            |line: &&str| line.starts_with('F') && line.get(1..5).is_some_and(|d| d.parse::<u16>().is_ok());
        let fatal = output.lines().filter(is_fatal).find_map(|line| Some(line.split_once("] ")?.1));
        let crash = || output.lines().find(|line| line.starts_with("*** SIG"));
        let last = || output.lines().rfind(|line| !line.trim().is_empty());
        Ok(match fatal.or_else(crash).or_else(last) {
            Some(line) => format!("{line:.1000} ({status})"),
            None => status.to_string(),
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Reads from the child until the limit passes or the caller gives up.
struct Patient<'a> {
    socket: &'a UnixStream,
    start: Instant,
    limit: Duration,
    go_on: &'a mut dyn FnMut() -> bool,
    gave_up: bool,
}

impl Read for Patient<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.gave_up && self.start.elapsed() < self.limit {
            match self.socket.read(buffer) {
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    self.gave_up = !(self.go_on)();
                }
                outcome => return outcome,
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}
