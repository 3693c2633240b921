//! The topology of a running job, from what its ranks say about their devices.

use std::collections::BTreeMap;

use crate::{Error, Generation, Mesh, MeshRequest, Slice, Topology};

/// One rank's device, as PJRT describes it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceRecord {
    /// The world rank that drives it.
    pub rank: u32,
    /// The PJRT device id.
    pub id: u32,
    /// The device kind, such as `TPU v5 lite`.
    pub kind: String,
    /// The index of its slice; 0 where PJRT reports none.
    pub slice: u32,
    /// The position of its chip.
    pub coords: [u32; 3],
    /// Which of its chip's devices it is.
    pub core: u32,
}

/// A topology whose devices have been given to ranks in any order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Job {
    topology: Topology,
    /// The job's rank and id for each of [`Topology::devices`].
    owners: Vec<(u32, u32)>,
}

impl Job {
    /// Reads the topology off one record per rank, in any order. Devices do not report a twist.
    pub fn new(records: &[DeviceRecord], twisted: bool) -> Result<Self, Error> {
        let bad = |reason: String| Err(Error::BadDevices(reason));
        let Some(first) = records.first() else { return bad("there are none".to_owned()) };
        if let Some(odd) = records.iter().find(|record| record.kind != first.kind) {
            return bad(format!(
                "rank {} has a {:?}, but rank {} a {:?}",
                first.rank, first.kind, odd.rank, odd.kind
            ));
        }
        let Ok(generation) = first.kind.parse::<Generation>() else {
            return bad(format!("{:?} is not a known kind of TPU", first.kind));
        };
        let mut slices = BTreeMap::<u32, Vec<&DeviceRecord>>::new();
        records.iter().for_each(|record| slices.entry(record.slice).or_default().push(record));

        let (_, dims) = extent(&slices[&first.slice]);
        let topology = Topology::new(Slice::new(generation, dims, twisted)?, slices.len() as u32)?;
        let mut owners = vec![None; topology.device_count() as usize];
        for (index, (label, members)) in slices.iter().enumerate() {
            let (corner, own_dims) = extent(members);
            if own_dims != dims {
                return bad(format!(
                    "slice {label} spans {own_dims:?} chips, but slice {} {dims:?}",
                    first.slice
                ));
            }
            for &&DeviceRecord { rank, id, coords, core, .. } in members {
                if core >= generation.devices_per_chip() {
                    let most = generation.devices_per_chip();
                    return bad(format!(
                        "rank {rank} is on core {core}, but a {generation} chip is {most} device(s)"
                    ));
                }
                let place = topology.rank_at(index as u32, [0, 1, 2].map(|d| coords[d] - corner[d]), core);
                if let Some((other, _)) = owners[place as usize].replace((rank, id)) {
                    return bad(format!(
                        "ranks {other} and {rank} both have chip {coords:?} of slice {label}"
                    ));
                }
            }
        }
        let Some(owners) = owners.into_iter().collect::<Option<Vec<_>>>() else {
            let (wanted, found) = (topology.device_count(), records.len());
            return bad(format!(
                "they span {topology}, which has {wanted} devices, but there are {found} ranks"
            ));
        };
        let mut ranks: Vec<_> = owners.iter().map(|&(rank, _)| rank).collect();
        ranks.sort_unstable();
        match (0..).zip(ranks).find(|(wanted, rank)| wanted != rank) {
            Some((wanted, _)) => {
                bad(format!("the ranks are not 0 to {}, once each: see {wanted}", owners.len() - 1))
            }
            None => Ok(Self { topology, owners }),
        }
    }

    /// The slices that the devices form.
    pub fn topology(&self) -> Topology {
        self.topology
    }

    /// As [`Topology::place`], with the job's own ranks and ids. Which chip goes where does not depend on the ranks.
    pub fn place(&self, request: &MeshRequest) -> Result<Mesh, Error> {
        let mut devices = self.topology.devices();
        for (device, &(_, id)) in devices.iter_mut().zip(&self.owners) {
            device.id = id;
        }
        let mut mesh = self.topology.place_devices(request, &devices)?;
        for rank in &mut mesh.ranks {
            (*rank, _) = self.owners[*rank as usize];
        }
        Ok(mesh)
    }
}

/// The lowest corner and the size of the box around some chips. A job on part of a host need not start at 0.
fn extent(records: &[&DeviceRecord]) -> ([u32; 3], [u32; 3]) {
    let along = |dim: usize| records.iter().map(move |record| record.coords[dim]);
    let corner = [0, 1, 2].map(|dim| along(dim).min().unwrap_or(0));
    (corner, [0, 1, 2].map(|dim| (along(dim).max().unwrap_or(0) - corner[dim]).saturating_add(1)))
}
