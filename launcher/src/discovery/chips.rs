//! TPUs on the PCI bus, and the processes that hold them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tpu_dist_topology::Generation;

const GOOGLE: &str = "0x1ae0";
const MAX_ATTRIBUTE_BYTES: usize = 4096;

/// One TPU device that this process could open. A TPU7x chip shows as two.
#[derive(Debug, Clone, PartialEq)]
pub struct Chip {
    pub generation: Generation,
    /// Its node under `/dev`.
    pub file: PathBuf,
    pub numa_node: Option<u32>,
}

fn attribute(folder: &Path, name: &str) -> Option<String> {
    let bytes = crate::text::read_bounded(&folder.join(name), MAX_ATTRIBUTE_BYTES).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim().to_owned())
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The TPUs in PCI order. A container sees the whole bus, so only those with a device node count.
pub fn find(root: &Path) -> Vec<Chip> {
    let mut functions: Vec<_> = entries(&root.join("sys/bus/pci/devices")).collect();
    functions.sort();
    let chip = |function: &PathBuf| {
        attribute(function, "vendor").filter(|vendor| vendor == GOOGLE)?;
        let generation = match attribute(function, "device")?.as_str() {
            "0x005e" => Generation::V4,
            "0x0062" => Generation::V5p,
            "0x0063" => Generation::V5e,
            "0x006f" => Generation::V6e,
            "0x0076" => Generation::Tpu7x,
            _ => return None,
        };
        let group = fs::read_link(function.join("iommu_group")).ok();
        let vfio = group.and_then(|group| Some(root.join("dev/vfio").join(group.file_name()?)));
        // v4 has a driver of its own.
        let accel = entries(&function.join("accel"))
            .filter_map(|node| Some(root.join("dev").join(node.file_name()?)));
        let file = vfio.into_iter().chain(accel).find(|file| file.exists())?;
        Some(Chip {
            generation,
            file,
            numa_node: attribute(function, "numa_node").and_then(|n| n.parse().ok()),
        })
    };
    functions.iter().filter_map(chip).collect()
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
            let name = attribute(&process, "comm").unwrap_or_default();
            found.insert(pid, format!("process {pid} ({name}) holds {}", crate::text::list(held)));
        }
    }
    found.into_values().collect()
}
