//! The kernel's description of this host.

use std::path::{Path, PathBuf};

use tpu_dist_settings::{Env, vars};

use crate::text::read_bounded;

const MAX_ATTRIBUTE_BYTES: usize = 4096;

/// The folder that holds `sys`, `dev` and `proc`.
pub fn sysroot(env: &Env) -> PathBuf {
    env.path(vars::TPU_DIST_SYSROOT).unwrap_or(Path::new("/")).into()
}

pub fn sysfs_attribute(folder: &Path, name: &str) -> Option<String> {
    let bytes = read_bounded(&folder.join(name), MAX_ATTRIBUTE_BYTES).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim().to_owned())
}
