//! How a call fits into a module that is the same on every rank.

use tpu_dist_collectives::{DType, Op, RaggedAllToAll, TensorType};
use tpu_dist_control_plane::Gather;

use crate::call::packing::{Packing, Slot};
use crate::call::splits::{self, Splits, even_key};
use crate::call::{Checked, Kind, digest};
use crate::device::executor::Executor;
use crate::device::route::DeviceRoute;
use crate::error::{Error, Failure, Result};
use crate::policy::routes::{Action, Promise, Rules, Signature};
use crate::runtime::dispatch::exchange_splits;
use crate::runtime::prepared::Prepared;
use crate::state::communicator::Turn;
use crate::state::started::Started;

/// Past this many even all-to-alls, a group's members swap the sizes of any new one every time.
const MAX_EVEN: usize = 1024;
/// The bit of a gathered number that outweighs the rest.
const FLAG: u64 = 1 << 63;

/// An all-to-all whose parts go as they are, by their offsets.
pub(crate) struct Ragged {
    /// The elements in a row.
    row: usize,
    /// How many rows the input and the output are padded to. No padding is sent.
    capacity: usize,
    /// Where each of this member's parts begins in its receiver's output, in elements.
    targets: Vec<usize>,
}

impl Ragged {
    fn new(splits: &Splits, targets: Vec<usize>) -> Self {
        // Capacities that double keep the number of modules small.
        Self { row: splits.row, capacity: splits.most.div_ceil(splits.row).next_power_of_two(), targets }
    }

    fn ty(&self, checked: &Checked) -> TensorType {
        TensorType::new(checked.call.items[0].dtype, [self.capacity, self.row])
    }

    pub fn collective(&self, checked: &Checked) -> RaggedAllToAll {
        RaggedAllToAll { input: self.ty(checked), output: self.ty(checked), slices: self.targets.len() }
    }

    fn packing(&self, checked: &Checked) -> Packing {
        Packing::of_slots(Op::AllToAll, [Slot::joined(checked, 0, self.ty(checked))])
    }

    /// The module's four tables, each with its type.
    pub fn tables(&self, checked: &Checked) -> [(TensorType, Vec<u8>); 4] {
        let counts = &checked.counts[0];
        [&splits::starts(&counts.given), &counts.given, &self.targets, &counts.taken].map(|table| {
            let bytes = table.iter().flat_map(|elements| ((elements / self.row) as i32).to_le_bytes());
            (TensorType::new(DType::I32, [table.len()]), bytes.collect())
        })
    }
}

pub(crate) struct Fit {
    /// With each part padded, if they differ. Every route can take it.
    pub padded: Packing,
    /// The elements in a row, which divides every part.
    pub row: usize,
    /// What this group alone would launch in its place.
    ragged: Option<Ragged>,
    /// Whether the group's parts are all equally long.
    is_even: bool,
    /// Siblings know only their own splits, so they settle on one module after the verdict.
    pub negotiates: bool,
    /// The sizes are taken to be those of an earlier call, and have yet to be swapped.
    pub owes_splits: bool,
}

impl Fit {
    pub fn new(
        started: &Started,
        prepared: &Prepared,
        turn: &mut Turn,
        (rules, promise): (&Rules, Promise),
    ) -> Result<Self> {
        let checked = &prepared.checked;
        let (size, routes, key) = (started.group.size(), &turn.routes, even_key(checked));
        let fixed = |padded| Self {
            padded,
            row: 1,
            ragged: None,
            is_even: true,
            negotiates: false,
            owes_splits: false,
        };
        if !checked.call.kind.is_ragged() {
            return Ok(fixed(prepared.packing(size)));
        }
        // Under NCCL a member may give no sizes where another gives unequal ones. Only a promise rules that out.
        if let Some(packing) =
            key.and_then(|key| turn.even.get(&key)).filter(|_| routes.is_promised(rules, promise))
        {
            let signature = Signature { call: checked.digest, module: packing.digest() };
            if routes.decide(rules, promise, signature, true).action == Action::Post {
                return Ok(Self { owes_splits: true, ..fixed(packing.clone()) });
            }
        }
        let (splits, targets) = exchange_splits(started, checked)?;
        if let Splits { launched: Some(key), even, .. } = splits {
            let packing = turn.even.get(&key).filter(|_| even).cloned();
            return packing.map(fixed).ok_or_else(|| {
                let (world, rank) = (&started.world, started.world.rank);
                let text = format!(
                    "{started} does not match: rank {rank} gives unequal split sizes, but another member gave none, \
                     and has launched it with equal parts as before, since the ranks are promised to be in lockstep. \
                     Give the split sizes on every rank"
                );
                world.fail_device(started, Failure::new(Error::Mismatch(text), [rank]))
            });
        }
        let packing = Packing::new(checked, size, Some(splits));
        let negotiates = !(routes.spans_world(rules) || routes.lockstep && splits.uniform);
        if let Some(key) = key.filter(|_| splits.uniform && !negotiates && turn.even.len() < MAX_EVEN) {
            turn.even.insert(key, packing.clone());
        }
        let ragged =
            (checked.call.kind == Kind::AllToAll).then(|| Ragged::new(&splits, targets)).filter(|ragged| {
                ragged.collective(checked).has_module() && i32::try_from(ragged.capacity).is_ok()
            });
        Ok(Self { negotiates, row: splits.row, ragged, is_even: splits.even, ..fixed(packing) })
    }

    /// What the siblings must have in common to launch together.
    pub fn digest(&self, checked: &Checked) -> u128 {
        match &self.ragged {
            _ if self.negotiates => digest((self.padded.op, checked.call.items[0].dtype)),
            Some(ragged) if !self.is_even => digest(ragged.collective(checked)),
            _ => self.padded.digest(),
        }
    }

    /// The module, once every rank is about to launch it.
    pub fn settle<E: Executor>(
        self,
        route: &DeviceRoute<E>,
        started: &Started,
        checked: &Checked,
    ) -> Result<(Packing, Option<Ragged>)> {
        let Self { padded, ragged, is_even, negotiates, .. } = self;
        let joined = |ragged: Ragged| (ragged.packing(checked), Some(ragged));
        if !negotiates {
            return Ok(ragged.filter(|_| !is_even).map_or((padded, None), joined));
        }
        let largest = |value| Ok::<_, Error>(route.gather(started, value, Gather::Largest)?[0]);
        let width = padded.width(started.group.size());
        let mut widest =
            largest(ragged.as_ref().filter(|_| !is_even).map_or(width, |own| FLAG | own.row as u64))?;
        if widest & FLAG != 0 {
            // Some group has uneven parts. All go by offsets if they can, with rows like that group's.
            let row = (widest ^ FLAG) as usize;
            let ragged = ragged.map(|own| if width == 0 { Ragged { row, ..own } } else { own });
            let ragged = ragged.filter(|own| own.row == row);
            let capacity = largest(ragged.as_ref().map_or(FLAG, |own| own.capacity as u64))?;
            if let Some(own) = ragged.filter(|_| capacity != FLAG) {
                return Ok(joined(Ragged { capacity: capacity as usize, ..own }));
            }
            widest = largest(width)?;
        }
        Ok((Packing::for_width(checked, started.group.size(), widest), None))
    }
}
