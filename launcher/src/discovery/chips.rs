//! TPUs on the PCI bus, and the processes that hold them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tpu_dist_topology::Generation;

use super::finding::Finding;
use super::sysfs::sysfs_attribute;
use crate::text::count;

const GOOGLE: &str = "0x1ae0";

/// One TPU device that this process could open. A chip of tpu7x or 8i shows as two.
#[derive(Debug, Clone, PartialEq)]
pub struct Chip {
    pub generation: Generation,
    /// Its node under `/dev`.
    pub file: PathBuf,
    pub numa_node: Option<u32>,
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn generation(function: &Path) -> Option<Generation> {
    sysfs_attribute(function, "vendor").filter(|vendor| vendor == GOOGLE)?;
    match sysfs_attribute(function, "device")?.as_str() {
        "0x005e" => Some(Generation::V4),
        "0x0062" => Some(Generation::V5p),
        "0x0063" => Some(Generation::V5e),
        "0x006f" => Some(Generation::V6e),
        "0x0076" => Some(Generation::Tpu7x),
        "0x007c" => Some(Generation::Tpu8t),
        "0x0083" => Some(Generation::Tpu8i),
        _ => None,
    }
}

/// The TPUs that torch-tpu counts, in PCI order: those with a node under `/dev/vfio`, since a container sees
/// the whole bus. It is a failure if all have only a node of v4's `accel` driver.
pub fn find(root: &Path) -> Finding<Vec<Chip>> {
    let mut functions: Vec<_> = entries(&root.join("sys/bus/pci/devices")).collect();
    functions.sort();
    let (mut chips, mut without_vfio) = (Vec::new(), 0);
    for function in functions {
        let Some(generation) = generation(&function) else { continue };
        let node = |folder: &str, named: PathBuf| {
            Some(root.join(folder).join(named.file_name()?)).filter(|file| file.exists())
        };
        let group = fs::read_link(function.join("iommu_group")).ok();
        if let Some(file) = group.and_then(|group| node("dev/vfio", group)) {
            let numa_node = sysfs_attribute(&function, "numa_node").and_then(|node| node.parse().ok());
            chips.push(Chip { generation, file, numa_node });
        } else if entries(&function.join("accel")).any(|accel| node("dev", accel).is_some()) {
            without_vfio += 1;
        }
    }
    match (chips.len(), without_vfio) {
        (0, 0) => Finding::Absent,
        (0, _) => Finding::Failed(format!(
            "torch-tpu opens TPUs through /dev/vfio only, so it cannot use the {} under /dev/accel*",
            count(without_vfio, "chip")
        )),
        _ => Finding::Found(chips),
    }
}

/// One phrase for each process that has any of `chips` open, as far as this user may look.
pub fn holders(root: &Path, chips: &[Chip]) -> Vec<String> {
    let mut found = BTreeMap::new();
    for process in entries(&root.join("proc")) {
        let Some(pid) = process.file_name().and_then(|name| name.to_str()?.parse::<u32>().ok()) else {
            continue;
        };
        let open: Vec<_> = entries(&process.join("fd")).filter_map(|fd| fs::read_link(fd).ok()).collect();
        let held: Vec<_> =
            chips.iter().filter(|chip| open.contains(&chip.file)).map(|chip| chip.file.display()).collect();
        if !held.is_empty() {
            let name = sysfs_attribute(&process, "comm").unwrap_or_default();
            found.insert(pid, format!("process {pid} ({name}) holds {}", crate::text::list(held)));
        }
    }
    found.into_values().collect()
}
