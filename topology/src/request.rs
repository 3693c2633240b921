//! The mesh that a program asks for, checked against a topology.

use crate::{Error, Topology};

/// No real mesh comes near this many axes.
const MAX_AXES: usize = 32;

/// A mesh to place.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct MeshRequest {
    /// The size of each axis, from the quietest to the busiest. Their product is the world size.
    pub shape: Vec<u32>,
    /// How many slices each axis spans. By default the quietest axes take them all.
    pub dcn_shape: Option<Vec<u32>>,
    /// Relative traffic on each axis. With it, the order of `shape` means nothing, and the layout
    /// minimises modelled time, summed over the axes with these weights.
    pub traffic: Option<Vec<f64>>,
}

impl MeshRequest {
    /// A shape, from the quietest axis to the busiest, with no other wishes.
    pub fn new(shape: impl Into<Vec<u32>>) -> Self {
        Self { shape: shape.into(), ..Self::default() }
    }

    pub(crate) fn check(&self, topology: Topology) -> Result<(), Error> {
        let axes = self.shape.len();
        if !(1..=MAX_AXES).contains(&axes) {
            return Err(Error::BadMesh(format!("a mesh has from 1 to {MAX_AXES} axes, not {axes}")));
        }
        let (wanted, devices) = (product(&self.shape), topology.device_count());
        if wanted != u64::from(devices) {
            let wanted = if wanted == u64::MAX { "too many".to_owned() } else { wanted.to_string() };
            let fitting: Vec<_> = self.nearest_shapes(devices).iter().map(|shape| tuple(shape)).collect();
            return Err(Error::BadMesh(format!(
                "mesh shape {} holds {wanted} devices, but {topology} has {devices}; shapes that fit: {}",
                tuple(&self.shape),
                fitting.join(", ")
            )));
        }
        if let Some(traffic) = &self.traffic {
            let valid =
                traffic.iter().all(|t| t.is_finite() && *t >= 0.0) && traffic.iter().any(|t| *t > 0.0);
            if traffic.len() != axes || !valid {
                return Err(Error::BadMesh(format!(
                    "traffic needs one finite number for each of the {axes} axes, none negative and not all zero"
                )));
            }
        }
        let Some(dcn) = &self.dcn_shape else { return Ok(()) };
        let problem = if dcn.len() != axes {
            format!("has {} axes, but the mesh has {axes}", dcn.len())
        } else if product(dcn) != u64::from(topology.slices()) {
            format!("covers {} slices, but the job has {}", product(dcn), topology.slices())
        } else if let Some(axis) = (0..axes).find(|&axis| !self.shape[axis].is_multiple_of(dcn[axis])) {
            format!("does not divide mesh shape {} on axis {axis}", tuple(&self.shape))
        } else {
            return Ok(());
        };
        let fitting = tuple(&self.default_dcn_shape(topology.slices()));
        Err(Error::BadMesh(format!("dcn_mesh_shape {problem}; {fitting} would fit")))
    }

    /// Shapes of the right size: those that change one axis, then splits in two, squarest first.
    fn nearest_shapes(&self, devices: u32) -> Vec<Vec<u32>> {
        let one_changed = (0..self.shape.len()).filter_map(|axis| {
            let mut shape = self.shape.clone();
            shape[axis] = 1;
            let others = u32::try_from(product(&shape)).ok().filter(|&n| devices.is_multiple_of(n))?;
            shape[axis] = devices / others;
            Some(shape)
        });
        let short_sides = divisors(devices).into_iter().rev().filter(|&n| n > 1 && n <= devices / n);
        let pairs = short_sides.flat_map(|n| [vec![n, devices / n], vec![devices / n, n]]);
        let mut shapes = Vec::new();
        for shape in one_changed.take(4).chain(pairs.take(4)).chain([vec![devices]]) {
            if !shapes.contains(&shape) {
                shapes.push(shape);
            }
        }
        shapes
    }

    /// The axes, busiest first. Of two with equal traffic, the later counts as the busier.
    pub(crate) fn busiest_first(&self) -> Vec<usize> {
        let mut axes: Vec<_> = (0..self.shape.len()).rev().collect();
        if let Some(traffic) = &self.traffic {
            axes.sort_by(|&a, &b| traffic[b].total_cmp(&traffic[a]));
        }
        axes
    }

    /// Each axis, quietest first, takes as many of the slices as divide it.
    pub(crate) fn default_dcn_shape(&self, mut slices: u32) -> Vec<u32> {
        let mut dcn = vec![1; self.shape.len()];
        for axis in self.busiest_first().into_iter().rev() {
            dcn[axis] =
                divisors(slices).into_iter().rfind(|&n| self.shape[axis].is_multiple_of(n)).unwrap_or(1);
            slices /= dcn[axis];
        }
        dcn
    }
}

fn product(sizes: &[u32]) -> u64 {
    sizes.iter().fold(1, |product, &size| product.saturating_mul(size.into()))
}

/// In rising order.
pub(crate) fn divisors(number: u32) -> Vec<u32> {
    (1..=number).filter(|&n| number.is_multiple_of(n)).collect()
}

/// As Python prints it.
pub(crate) fn tuple(sizes: &[u32]) -> String {
    let sizes: Vec<_> = sizes.iter().map(u32::to_string).collect();
    format!("({}{})", sizes.join(", "), if sizes.len() == 1 { "," } else { "" })
}
