//! `TPU_DIST_DUMP`: saves the modules that a rank makes.

use std::path::Path;

use tpu_dist_collectives::{Module, WorldRank};

use crate::state::world::WorldCore;

/// Writes a module under `folder`, as `rank-N/NAME-DIGEST.mlir`.
pub fn dump_module(folder: &Path, rank: WorldRank, name: &str, text: &str) {
    let folder = folder.join(format!("rank-{rank}"));
    let path = folder.join(format!("{name}-{:.16}.mlir", blake3::hash(text.as_bytes()).to_hex().as_str()));
    if let Err(error) = std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(&path, text)) {
        tracing::warn!("cannot write {}: {error}", path.display());
    }
}

pub(super) fn dump(world: &WorldCore, name: &str, module: &Module) {
    if let Some(folder) = &world.settings.dump {
        dump_module(folder, world.rank, name, &module.text);
    }
}
