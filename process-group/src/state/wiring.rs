//! The slice that a job's devices form, and what follows from it for every module. Pure.
//!
//! Each rank makes it from the same gathered words and the same settings, so all choose alike. It never changes
//! within a world, and no cache that is keyed by anything but a module's text outlives the world.

use tpu_dist_collectives::{DeviceId, Forms, ReplicaGroups};
use tpu_dist_settings::FormChoice;
use tpu_dist_topology::{DeviceRecord, Generation, Job, Topology};

pub(crate) struct Wiring {
    /// `None` if a core does not describe its device, or the devices form no slice.
    topology: Option<Topology>,
    forms: Forms,
    /// The devices' ids, in the two orders that a device assignment may have. Empty if there is no topology.
    ids_by_rank: Vec<DeviceId>,
    ids_by_position: Vec<DeviceId>,
}

/// A device as the two numbers that the ranks exchange. Zeros stand for an unknown one.
pub(crate) fn to_words(device: Option<&DeviceRecord>) -> [u64; 2] {
    let words = |device: &DeviceRecord| {
        let generation: Generation = device.kind.parse().ok()?;
        let kind = Generation::ALL.iter().position(|&each| each == generation)? as u64 + 1;
        let field = |value: u32| u16::try_from(value).ok().map(u64::from);
        let [x, y, z] = device.coords.map(field);
        Some([
            kind << 48 | field(device.slice)? << 32 | u64::from(device.id),
            field(device.core)? << 48 | z? << 32 | y? << 16 | x?,
        ])
    };
    device.and_then(words).unwrap_or_default()
}

fn from_words(rank: u32, [name, place]: [u64; 2]) -> Option<DeviceRecord> {
    let field = |word: u64, shift: u32| u32::from((word >> shift) as u16);
    let generation = Generation::ALL.get((field(name, 48) as usize).checked_sub(1)?)?;
    Some(DeviceRecord {
        rank,
        id: name as u32,
        kind: generation.device_kind().to_owned(),
        slice: field(name, 32),
        coords: [0, 16, 32].map(|shift| field(place, shift)),
        core: field(place, 48),
    })
}

impl Wiring {
    /// `words` and `positions` have an entry for each rank.
    pub fn new(words: impl IntoIterator<Item = [u64; 2]>, positions: &[u32], choice: FormChoice) -> Self {
        let devices: Option<Vec<_>> = (0..).zip(words).map(|(rank, words)| from_words(rank, words)).collect();
        let devices = devices.unwrap_or_default();
        let topology = Job::new(&devices, false).ok().map(|job| job.topology());
        let ids_by_rank: Vec<_> =
            devices.iter().filter(|_| topology.is_some()).map(|device| DeviceId(device.id)).collect();
        let mut placed: Vec<_> = positions.iter().zip(&ids_by_rank).collect();
        placed.sort_unstable();
        let ids_by_position = placed.into_iter().map(|(_, &id)| id).collect();
        let forms = match (choice, topology) {
            (FormChoice::Plain, _) => Forms::PLAIN,
            (_, None) => Forms::ANYWHERE,
            (FormChoice::Auto, Some(topology)) => Forms::on(topology),
            (FormChoice::Ordered, Some(topology)) => Forms::ordered(topology),
        };
        Self { topology, forms, ids_by_rank, ids_by_position }
    }

    /// `groups` with the job's forms. Their numbers are ranks if `by_rank`, and otherwise positions.
    pub fn apply(&self, groups: ReplicaGroups, by_rank: bool) -> ReplicaGroups {
        groups.with_forms(self.forms, if by_rank { &self.ids_by_rank } else { &self.ids_by_position })
    }

    /// The compiler's switches that move collectives to these chips' SparseCores.
    pub fn sparsecore_options(&self) -> &'static [&'static str] {
        self.topology.map_or(&[], |topology| topology.slice().generation().sparsecore_options())
    }
}

#[cfg(test)]
mod tests {
    use tpu_dist_collectives::{Collective, DType, Op, TensorType};

    use super::*;

    /// The ids of the devices as the world's all-gather lists them, and as the ranks have them.
    fn listed_ids(name: &str, slices: u32, choice: FormChoice, by_rank: bool, known: usize) -> [Vec<u32>; 2] {
        let topology = Topology::new(name.parse().unwrap(), slices).unwrap();
        let (mut devices, mut random) = (topology.devices(), fastrand::Rng::with_seed(3));
        let mut positions: Vec<u32> = (0..topology.device_count()).collect();
        random.shuffle(&mut devices);
        random.shuffle(&mut positions);
        let words = devices.iter().enumerate().map(|(rank, device)| {
            let kind = topology.slice().generation().device_kind().to_owned();
            let (id, slice, coords, core) = (device.id, device.slice, device.coords, device.core);
            to_words(Some(&DeviceRecord { rank: 0, id, kind, slice, coords, core }).filter(|_| rank < known))
        });
        let wiring = Wiring::new(words, &positions, choice);

        let members = if by_rank { (0..topology.device_count()).collect() } else { positions };
        let groups = wiring.apply(ReplicaGroups::new(vec![members.clone()]).unwrap(), by_rank);
        let gather = Collective { op: Op::AllGather, inputs: vec![TensorType::new(DType::F32, [3])] };
        let text = gather.lower(&groups).unwrap().text;
        let listed = text.split("replica_groups = dense<[[").nth(1).unwrap().split("]]").next().unwrap();
        let id_of = |number: &str| {
            devices[members.iter().position(|&member| member == number.parse::<u32>().unwrap()).unwrap()].id
        };
        [listed.split(", ").map(id_of).collect(), devices.iter().map(|device| device.id).collect()]
    }

    #[test]
    fn the_world_is_listed_in_id_order_on_large_3d_slices_alone() {
        for (name, slices, choice, known, is_sorted) in [
            ("v5p:4x4x4", 1, FormChoice::Auto, usize::MAX, true),
            ("tpu7x:4x4x8", 1, FormChoice::Auto, usize::MAX, true),
            ("v4:4x4x4", 3, FormChoice::Auto, usize::MAX, true),
            ("v5e:4x4", 2, FormChoice::Ordered, usize::MAX, true),
            ("v5p:4x4x4", 1, FormChoice::Plain, usize::MAX, false),
            ("v5p:4x4x4", 1, FormChoice::Auto, 63, false),
            ("v5p:2x4x8", 1, FormChoice::Auto, usize::MAX, false),
            ("v6e:16x16", 1, FormChoice::Auto, usize::MAX, false),
        ] {
            for by_rank in [false, true] {
                let [listed, mut expected] = listed_ids(name, slices, choice, by_rank, known);
                if is_sorted {
                    expected.sort_unstable();
                }
                assert_eq!(listed, expected, "{slices} x {name}, {choice:?}, by rank: {by_rank}");
            }
        }
    }
}
