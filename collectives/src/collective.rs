//! What a collective is, apart from the rank that runs it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{DType, DeviceId, Error, Forms, ReduceOp};

/// A tensor's element type and shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorType {
    /// The element type.
    pub dtype: DType,
    /// The extent of each dimension; empty for a scalar.
    pub shape: Vec<usize>,
}

impl TensorType {
    /// A tensor of `dtype` and `shape`.
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

/// An operation on the device. A "block" is one of the equal, consecutive parts of a tensor, one per member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Op {
    /// Every member gets the reduction of all inputs.
    AllReduce(ReduceOp),
    /// Every member gets all inputs, joined along the first dimension.
    AllGather,
    /// Member `i` gets the reduction of every input's block `i`.
    ReduceScatter(ReduceOp),
    /// Member `i` gets every input's block `i`, joined.
    AllToAll,
    /// Every member gets the root's input.
    Broadcast,
    /// Member `i` gets block `i` of the root's input.
    Scatter,
    /// Takes no tensor. Its one result, the group's size, is ready once every member has launched it.
    Barrier,
}

/// One operation on one or more tensors. Several tensors share a module, and those of one type share a transfer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Collective {
    /// The operation.
    pub op: Op,
    /// The tensors that each member gives. None may be empty: a TPU refuses that.
    pub inputs: Vec<TensorType>,
}

/// A module's last parameter, for what may differ between ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    /// `i32[2]`: this rank's position in its group, then the root's.
    RankAndRoot,
    /// A scalar of this type: this rank's factor for [`ReduceOp::PremulSum`].
    Factor(DType),
}

/// A lowered collective.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Module {
    /// StableHLO, for one replica of `devices` partitions.
    pub text: String,
    /// How many devices must launch it.
    pub devices: usize,
    /// The parameter that follows the collective's inputs, if any.
    pub operand: Option<Operand>,
    /// One result for each input.
    pub outputs: Vec<TensorType>,
}

/// An equal split of all devices into groups. The numbers are positions in the device assignment.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ReplicaGroups {
    groups: Vec<Vec<u32>>,
    forms: Forms,
    /// For one group that is to be listed in the order of its devices' ids: the member at each place of that list.
    by_id: Option<Vec<usize>>,
}

impl ReplicaGroups {
    /// Checks the split. Order inside a group matters; the order of the groups does not. Its forms are
    /// [plain](Forms::PLAIN).
    pub fn new(mut groups: Vec<Vec<u32>>) -> Result<Self, Error> {
        let size = groups.first().map_or(0, Vec::len);
        if size == 0 {
            return Err(Error::Groups("there is no group, or an empty one".into()));
        }
        if let Some(odd) = groups.iter().find(|group| group.len() != size) {
            return Err(Error::Groups(format!("{:?} and {odd:?} differ in size", groups[0])));
        }
        let mut seen = vec![false; size * groups.len()];
        for &position in groups.iter().flatten() {
            match seen.get_mut(position as usize) {
                Some(seen) if !*seen => *seen = true,
                Some(_) => return Err(Error::Groups(format!("device {position} is listed twice"))),
                None => return Err(Error::Groups(format!("a device below {position} is missing"))),
            }
        }
        groups.sort_unstable();
        Ok(Self { groups, forms: Forms::PLAIN, by_id: None })
    }

    /// The same groups, for modules that use `forms` and give the same results. `ids` has the id of the device at
    /// each position. If it does not, the forms that depend on ids are left out.
    pub fn with_forms(self, forms: Forms, ids: &[DeviceId]) -> Self {
        let by_id = match &self.groups[..] {
            [all] if ids.len() == all.len() => {
                let mut members: Vec<usize> = (0..all.len()).collect();
                members.sort_by_key(|&member| ids[all[member] as usize]);
                Some(members)
            }
            _ => None,
        };
        let is_in_id_order = by_id.as_ref().is_some_and(|members| members.is_sorted());
        Self {
            groups: self.groups,
            // Blocks that must be put back take a pass over HBM anyway.
            forms: Forms { bare_gather: forms.bare_gather && is_in_id_order, ..forms },
            by_id: by_id.filter(|_| forms.id_order && !is_in_id_order),
        }
    }

    pub(crate) fn forms(&self) -> Forms {
        self.forms
    }

    pub(crate) fn by_id(&self) -> Option<&[usize]> {
        self.by_id.as_deref()
    }

    /// Members per group.
    pub fn group_size(&self) -> usize {
        self.groups[0].len()
    }

    /// Devices in all groups together.
    pub fn devices(&self) -> usize {
        self.groups.len() * self.group_size()
    }

    /// The groups, sorted.
    pub fn groups(&self) -> &[Vec<u32>] {
        &self.groups
    }
}
