//! A placed mesh, and its table.

use crate::request::tuple;
use crate::{AxisCost, Device, Topology};

/// Longer axis names are cut.
const MAX_NAME_CHARS: usize = 24;

/// A mesh laid out on a topology.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mesh {
    pub(crate) topology: Topology,
    pub(crate) ranks: Vec<u32>,
    pub(crate) devices: Vec<Device>,
    pub(crate) axes: Vec<AxisCost>,
    pub(crate) rank_order: Vec<AxisCost>,
    pub(crate) warnings: Vec<String>,
}

impl Mesh {
    /// The slices that it lies on.
    pub fn topology(&self) -> Topology {
        self.topology
    }

    /// The rings of one axis, as ranks in ring order.
    ///
    /// # Panics
    /// If the mesh has no such axis.
    pub fn rings(&self, axis: usize) -> Vec<Vec<u32>> {
        let (size, stride) = (self.axes[axis].size as usize, self.stride(axis));
        let blocks = self.ranks.chunks(size * stride);
        blocks
            .flat_map(|block| {
                (0..stride).map(|first| block[first..].iter().step_by(stride).copied().collect())
            })
            .collect()
    }

    /// How far apart ring neighbours are in the row-major lists.
    pub(crate) fn stride(&self, axis: usize) -> usize {
        self.axes[axis + 1..].iter().map(|later| later.size as usize).product()
    }

    /// The rank at each place of the mesh, row-major.
    pub fn ranks(&self) -> &[u32] {
        &self.ranks
    }

    /// The device at each place of the mesh, row-major.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// What each axis costs.
    pub fn axes(&self) -> &[AxisCost] {
        &self.axes
    }

    /// What each axis would cost with the devices taken host by host, as [`Topology::devices`] lists them.
    pub fn rank_order(&self) -> &[AxisCost] {
        &self.rank_order
    }

    /// One sentence for each busy axis that has to cross DCN.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// A text table of the axes beside plain rank order, with the modelled time to all-reduce `bytes`.
    pub fn table(&self, names: &[String], bytes: u64) -> String {
        let cells = |cost: &AxisCost| {
            let seconds = cost.all_reduce_seconds(self.topology.slice().generation(), bytes as f64);
            let (kind, time) = (cost.link_kind(), format!("{:.3} ms", seconds * 1e3));
            format!("{kind:<8}{:>5}{:>6}{time:>13}", cost.hops, cost.link_load)
        };
        let names: Vec<_> = (0..self.axes.len()).map(|axis| axis_name(names, axis)).collect();
        let width = names.iter().map(|name| name.chars().count()).fold(4, usize::max);
        let columns = format!("{:<8}{:>5}{:>6}{:>13}", "link", "hops", "load", "all-reduce");
        let mut lines = vec![
            self.title(),
            String::new(),
            format!("{:width$}{:8}   {:<32}   rank order", "", "", "planned"),
            format!("{:width$}{:>8}   {columns}   {columns}", "axis", "size"),
        ];
        for ((name, planned), plain) in names.iter().zip(&self.axes).zip(&self.rank_order) {
            lines.push(format!("{name:width$}{:>8}   {}   {}", planned.size, cells(planned), cells(plain)));
        }
        let size = match bytes.is_multiple_of(1 << 20) {
            true => format!("{} MiB", bytes >> 20),
            false => format!("{bytes} bytes"),
        };
        lines.push(
            "\nhops: the longest send between ring neighbours. load: the most sends on one link.".into(),
        );
        lines.push(format!("Times are a model, not a measurement: a ring all-reduce of {size} per device."));
        lines.push("Fewer hops is a model too: XLA builds its own rings, and need not follow it.".into());
        if self.topology.slice().needs_id_order()
            && self.axes.iter().any(|axis| axis.size == self.topology.device_count())
        {
            lines.push("The plan is device-id order, the only one in which libtpu was seen to keep collectives native here.".into());
        }
        lines.join("\n")
    }

    pub(crate) fn title(&self) -> String {
        let shape: Vec<_> = self.axes.iter().map(|axis| axis.size).collect();
        format!("mesh {} on {}", tuple(&shape), self.topology)
    }
}

/// The user's name for an axis, fit for a terminal or XML, or else its number.
pub(crate) fn axis_name(names: &[String], axis: usize) -> String {
    let printable = |c: &char| !c.is_control() && !matches!(c, '\u{fffe}' | '\u{ffff}');
    match names.get(axis) {
        Some(name) => name.chars().filter(printable).take(MAX_NAME_CHARS).collect(),
        None => axis.to_string(),
    }
}
