//! The command that each worker runs.

use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use nix::libc;
use tpu_dist_settings::{Env, vars};

use crate::flags::Flags;

const RUN_PATH: &str = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')";

pub struct Program {
    executable: PathBuf,
    arguments: Vec<OsString>,
    /// The interpreter, which `--no-python` can do without.
    pub python: Option<PathBuf>,
}

impl Program {
    pub fn new(flags: &Flags, env: &Env) -> Result<Self> {
        let Some((script, arguments)) = flags.program.split_first() else {
            bail!("no script to run: tpurun [OPTIONS] SCRIPT [ARGUMENTS]...; see tpurun --help");
        };
        let python = interpreter(env);
        let shown = script.display();
        if flags.no_python && !flags.run_path {
            ensure!(!flags.module, "--no-python and --module cannot be used together");
            let executable = find_executable(script, env);
            ensure!(executable.is_some(), "cannot run {shown}: there is no such executable file");
            return Ok(Self {
                executable: script.into(),
                arguments: arguments.to_vec(),
                python: python.ok(),
            });
        }
        let mode: &[&str] = match (flags.run_path, flags.module) {
            (true, _) => &["-u", "-c", RUN_PATH],
            (false, true) => &["-u", "-m"],
            (false, false) => &["-u"],
        };
        let is_file = flags.run_path || !flags.module;
        if is_file && !script.as_bytes().contains(&b'$') {
            let here = std::env::current_dir().unwrap_or_default();
            std::fs::metadata(script)
                .with_context(|| format!("cannot find the script {shown} from {}", here.display()))?;
        }
        let python = python?;
        let arguments = mode.iter().map(OsString::from).chain(flags.program.iter().cloned()).collect();
        Ok(Self { executable: python.clone(), arguments, python: Some(python) })
    }

    /// The interpreter that workers are known to run. A program under `--no-python` may choose another.
    pub fn workers_python(&self) -> Option<&Path> {
        self.python.as_deref().filter(|python| *python == self.executable)
    }

    /// The command of one worker. As under torchrun, `${local_rank}` in an argument is filled in.
    pub fn command(&self, local_rank: u32) -> Command {
        let values = [("local_rank", &*local_rank.to_string())];
        let mut command = Command::new(&self.executable);
        command.args(self.arguments.iter().map(|argument| match argument.to_str() {
            Some(text) => crate::text::substitute(text, &values).into(),
            None => argument.clone(),
        }));
        command
    }
}

fn interpreter(env: &Env) -> Result<PathBuf> {
    if let Some(chosen) = env.text(vars::PYTHON_EXEC) {
        let found = find_executable(chosen.as_ref(), env);
        return found.with_context(|| format!("PYTHON_EXEC={chosen} is not an executable file"));
    }
    let found = find_sibling("python", "python3", env);
    found.context("there is no python beside tpurun and no python3 on PATH: set PYTHON_EXEC")
}

/// The program `name` in tpurun's own folder, or else `on_path` from `PATH`.
pub(super) fn find_sibling(name: &str, on_path: &str, env: &Env) -> Option<PathBuf> {
    // The path as invoked comes first: a virtual environment may hold only a link to this binary.
    let places = [invoked_path(), std::env::current_exe().ok()];
    let mut beside = places.into_iter().flatten().map(|path| path.with_file_name(name));
    beside
        .find_map(|path| find_executable(path.as_ref(), env))
        .or_else(|| find_executable(on_path.as_ref(), env))
}

fn invoked_path() -> Option<PathBuf> {
    // SAFETY: getauxval has no preconditions, and AT_EXECFN is null or a C string that lives as long as
    // the process.
    let path = unsafe {
        let pointer = libc::getauxval(libc::AT_EXECFN) as *const libc::c_char;
        (!pointer.is_null()).then(|| CStr::from_ptr(pointer))?
    };
    std::path::absolute(OsStr::from_bytes(path.to_bytes())).ok()
}

fn find_executable(name: &OsStr, env: &Env) -> Option<PathBuf> {
    let folders =
        env.path(vars::PATH).map(PathBuf::from).or(vars::PATH.default_value().ok().map(PathBuf::from));
    which::which_in(name, folders, std::env::current_dir().unwrap_or_default()).ok()
}
