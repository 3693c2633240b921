//! Reads from a compiled module whether its collectives run beside its compute.
//!
//! XLA splits a collective that it can overlap into a start and a done, and schedules other work between them.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use serde::{Deserialize, Serialize};
use tpu_dist_pjrt::proto::{Malformed, Message};

// Fields of HloModuleProto, HloComputationProto and HloInstructionProto.
const COMPUTATIONS: u32 = 3;
const ENTRY: u32 = 6;
const SCHEDULE: u32 = 7;
const NAME: u32 = 1;
const INSTRUCTIONS: u32 = 2;
const COMPUTATION_ID: u32 = 5;
const OPCODE: u32 = 2;
const TARGET: u32 = 28;
const ID: u32 = 35;
const OPERANDS: u32 = 36;
const CALLED: u32 = 38;

/// Opcodes start with these. Between slices, libtpu turns a collective into a `send` and a `recv`.
const COLLECTIVES: [(&str, &str); 7] = [
    ("all-reduce", "all_reduce"),
    ("all-gather", "all_gather"),
    ("reduce-scatter", "reduce_scatter"),
    ("all-to-all", "all_to_all"),
    ("ragged-all-to-all", "ragged_all_to_all"),
    ("collective-permute", "collective_permute"),
    ("recv", "DCN transfer"),
];
/// Opcodes that start with these only name, move or order data.
const NOT_COMPUTE: [&str; 20] = [
    "add-dependency",
    "after-all",
    "async-",
    "bitcast",
    "broadcast",
    "concatenate",
    "constant",
    "copy",
    "custom-call",
    "dynamic-slice",
    "dynamic-update-slice",
    "fusion",
    "get-tuple-element",
    "opt-barrier",
    "pad",
    "parameter",
    "reshape",
    "send",
    "slice",
    "tuple",
];

/// One collective in a compiled module.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    /// Its name, such as `all_reduce`.
    pub kind: String,
    /// Whether the schedule has compute between its start and its end.
    pub overlapped: bool,
}

/// The collectives of a compiled module, in the order in which they start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    /// The collectives. XLA may have merged or split those of the source.
    pub transfers: Vec<Transfer>,
}

/// What an instruction does, with all that is fused into it.
#[derive(Clone, Copy, Default)]
struct Work {
    collective: Option<&'static str>,
    computes: bool,
    starts: bool,
    ends: bool,
}

impl Work {
    fn of(instruction: &Message, computations: &HashMap<u64, Work>) -> Result<Self, Malformed> {
        let (opcode, target) = (instruction.text(OPCODE), instruction.text(TARGET));
        let collective =
            COLLECTIVES.iter().find(|(start, _)| opcode.starts_with(start)).map(|&(_, name)| name);
        let plain = collective.is_none() && !NOT_COMPUTE.iter().any(|start| opcode.starts_with(start));
        let own = Self {
            collective,
            computes: plain || target == "tpu_custom_call",
            starts: opcode.ends_with("-start") || opcode == "recv" || target == "AsyncCollectiveStart",
            ends: opcode.ends_with("-done") || target == "AsyncCollectiveDone",
        };
        // A reduction calls its reducer, which is no compute of its own. Loops have their own schedules.
        if collective.is_some() || is_control_flow(instruction) {
            return Ok(own);
        }
        let called = instruction.ints(CALLED)?;
        Ok(called.iter().filter_map(|id| computations.get(id)).fold(own, |all, &part| all.with(part)))
    }

    fn with(self, other: Self) -> Self {
        Self {
            collective: self.collective.or(other.collective),
            computes: self.computes || other.computes,
            starts: self.starts || other.starts,
            ends: self.ends || other.ends,
        }
    }
}

fn is_control_flow(instruction: &Message) -> bool {
    matches!(instruction.text(OPCODE), "while" | "conditional" | "call")
}

impl Schedule {
    /// Reads a scheduled `HloModuleProto`.
    pub(crate) fn read(module: &Message) -> Result<Self, Malformed> {
        let (mut bodies, mut totals) = (HashMap::new(), HashMap::new());
        // Each computation comes after those that it calls.
        for computation in module.messages(COMPUTATIONS)? {
            let mut body = HashMap::new();
            let mut total = Work::default();
            for instruction in computation.messages(INSTRUCTIONS)? {
                let work = Work::of(&instruction, &totals)?;
                total = total.with(work);
                body.insert(instruction.int(ID), (instruction, work));
            }
            // A fusion of this name holds an all-reduce and a slice, and runs as a real reduce-scatter.
            if computation.text(NAME).starts_with("all-reduce-scatter") {
                total.collective = Some("reduce_scatter");
            }
            totals.insert(computation.int(COMPUTATION_ID), total);
            bodies.insert(computation.int(COMPUTATION_ID), body);
        }
        let orders: HashMap<_, _> =
            module.message(SCHEDULE)?.messages(1)?.into_iter().map(|entry| (entry.int(1), entry)).collect();

        let (mut schedule, mut pending) = (Self::default(), vec![module.int(ENTRY)]);
        while let Some(id) = pending.pop() {
            let (Some(body), Some(order)) = (bodies.remove(&id), orders.get(&id)) else { continue };
            let order = order.message(2)?.ints(1)?;
            let steps =
                order.iter().map(|id| body.get(id).ok_or(Malformed)).collect::<Result<Vec<_>, _>>()?;
            for (instruction, _) in steps.iter().filter(|(instruction, _)| is_control_flow(instruction)) {
                pending.extend(instruction.ints(CALLED)?);
            }
            schedule.follow(&steps)?;
        }
        Ok(schedule)
    }

    /// Adds the transfers of one computation.
    fn follow(&mut self, steps: &[&(Message, Work)]) -> Result<(), Malformed> {
        // A transfer in flight hands its state from instruction to instruction, up to its done.
        let (mut open, mut carriers) = (Vec::new(), HashMap::new());
        for (instruction, work) in steps {
            let operands = instruction.ints(OPERANDS)?;
            let mut carried =
                operands.iter().filter_map(|id| carriers.get(id).copied()).find(|t| open.contains(t));
            if work.computes {
                open.iter().for_each(|&transfer: &usize| self.transfers[transfer].overlapped = true);
            }
            match work.collective {
                _ if work.ends => open.retain(|&transfer| Some(transfer) != carried),
                Some(kind) if work.starts || carried.is_none() || instruction.text(OPCODE) != "fusion" => {
                    carried = work.starts.then_some(self.transfers.len());
                    open.extend(carried);
                    self.transfers.push(Transfer { kind: kind.to_owned(), overlapped: false });
                }
                _ => {}
            }
            carriers.extend(carried.map(|transfer| (instruction.int(ID), transfer)));
        }
        Ok(())
    }
}

/// Such as `overlapped with compute: 1 of 1 all_gather, 0 of 2 all_reduce`.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut kinds = BTreeMap::<&str, (usize, usize)>::new();
        for transfer in &self.transfers {
            let (overlapped, all) = kinds.entry(&transfer.kind).or_default();
            (*overlapped, *all) = (*overlapped + usize::from(transfer.overlapped), *all + 1);
        }
        let counts: Vec<_> =
            kinds.iter().map(|(kind, (some, all))| format!("{some} of {all} {kind}")).collect();
        match &counts[..] {
            [] => f.write_str("no collectives"),
            _ => write!(f, "overlapped with compute: {}", counts.join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A module whose one instruction is a fusion that calls a computation of this name, with an all-reduce in it.
    fn fusion_of(name: &str) -> Message {
        let computation = |id: u64, name: &str, opcode: &str, called: &[u64]| {
            let (mut instruction, mut computation) = (Message::default(), Message::default());
            instruction.set_bytes(OPCODE, opcode).set_int(ID, id).set_ints(CALLED, called.iter().copied());
            computation.set_bytes(NAME, name).set_int(COMPUTATION_ID, id).push(INSTRUCTIONS, &instruction);
            computation
        };
        let [mut order, mut entry, mut schedule, mut module] = [(); 4].map(|()| Message::default());
        order.set_ints(1, [2]);
        entry.set_int(1, 2).push(2, &order);
        schedule.push(1, &entry);
        module.push(COMPUTATIONS, &computation(1, name, "all-reduce", &[]));
        module.push(COMPUTATIONS, &computation(2, "main", "fusion", &[1]));
        module.set_int(ENTRY, 2).push(SCHEDULE, &schedule);
        module
    }

    #[test]
    fn only_a_fusion_of_all_reduce_scatter_counts_as_a_reduce_scatter() {
        for (name, kind) in [("all-reduce-scatter.3", "reduce_scatter"), ("fused_computation", "all_reduce")]
        {
            let found = Schedule::read(&fusion_of(name)).unwrap().transfers;
            assert_eq!(found, [Transfer { kind: kind.to_owned(), overlapped: false }]);
        }
    }
}
