//! The host route: carries a call out on the fabric.

use tpu_dist_fabric::{Error, Reduction, Region, Session};

use crate::call::{Checked, Counts, splits};
use crate::call::{Item, Kind, Tensors};

/// Where a call's tensors are in host memory.
pub struct Memory {
    addresses: Vec<usize>,
    _owner: Box<dyn Send>,
}

impl Memory {
    /// `addresses` lists, item by item, each input tensor and then each output tensor. They may overlap.
    ///
    /// # Safety
    /// Each must lead to a dense tensor of the shape and type that the call gives for it. Until `owner` is
    /// dropped, the tensors must stay in place, and nothing else may write to them or read the outputs.
    pub unsafe fn new(addresses: Vec<usize>, owner: Box<dyn Send>) -> Self {
        Self { addresses, _owner: owner }
    }

    pub(crate) fn suits(&self, checked: &Checked) -> bool {
        self.addresses.len()
            == checked.call.items.iter().map(|item| item.input.len() + item.output.len()).sum::<usize>()
    }

    pub(crate) fn first(&self) -> Option<*mut u8> {
        self.addresses.first().copied().map(std::ptr::with_exposed_provenance_mut)
    }
}

/// A region for each part. It takes the tensors' addresses off the front of `addresses`.
fn regions<'a>(
    tensors: &Tensors,
    counts: &[usize],
    width: usize,
    addresses: &mut &'a [usize],
) -> Vec<Region<'a>> {
    let own = addresses.split_off(..tensors.len()).expect("the memory suits the call");
    // SAFETY: the promise of `Memory::new`, and the counts come from the tensors' shapes.
    let region = |address: usize, count: usize| unsafe {
        Region::from_raw(std::ptr::with_exposed_provenance_mut(address), count * width)
    };
    match tensors {
        Tensors::List(_) => own.iter().zip(counts).map(|(&address, &count)| region(address, count)).collect(),
        _ => region(own[0], counts.iter().sum()).split(counts.iter().map(|count| count * width)).collect(),
    }
}

/// The fabric lets member `me`'s own input be the place of its own result. Any other overlap needs a copy.
fn needs_copy(inputs: &[Region], outputs: &[Region], me: usize) -> bool {
    let own = |regions: &[Region]| if regions.len() == 1 { 0 } else { me };
    match (inputs.get(own(inputs)), outputs.get(own(outputs))) {
        (Some(input), Some(&output)) if input.is(output) => {
            let others = |regions: &[_]| [&regions[..own(regions)], &regions[own(regions) + 1..]].concat();
            Region::any_overlap(&others(inputs), outputs) || Region::any_overlap(&[*input], &others(outputs))
        }
        _ => Region::any_overlap(inputs, outputs),
    }
}

/// The fabric passes blocks on from the outputs, so outputs that share memory would spoil other members' results.
fn all_gather_through_copies(session: &mut Session, input: Region, outputs: &[Region]) -> Result<(), Error> {
    let mut copies: Vec<Vec<u8>> = outputs.iter().map(|output| vec![0; output.len()]).collect();
    let blocks: Vec<Region> = copies.iter_mut().map(|copy| Region::from(&mut copy[..])).collect();
    session.all_gather(input, &blocks)?;
    outputs.iter().zip(blocks).for_each(|(output, block)| output.copy_from(block));
    Ok(())
}

pub(crate) fn run(
    session: &mut Session,
    checked: &Checked,
    (me, size): (usize, usize),
    memory: &Memory,
) -> Result<(), Error> {
    let kind = checked.call.kind;
    if kind == Kind::Barrier {
        return session.gather_bytes(Vec::new()).map(drop);
    }
    let longest = if kind.is_ragged() { splits::exchange(session, checked, me, false)?.longest } else { 0 };
    let mut addresses = &memory.addresses[..];
    for (Item { dtype, input, output }, Counts { given, taken }) in
        checked.call.items.iter().zip(&checked.counts)
    {
        let mut copies: Vec<Vec<u8>>;
        let mut inputs = regions(input, given, dtype.size(), &mut addresses);
        let outputs = regions(output, taken, dtype.size(), &mut addresses);

        if needs_copy(&inputs, &outputs, me) {
            copies = inputs.iter().map(|input| input.to_vec()).collect();
            inputs = copies.iter_mut().map(|copy| Region::from(&mut copy[..])).collect();
        }

        let reduction = |op| Ok::<_, Error>(Reduction::new(*dtype, op)?.with_factor(checked.call.factor));
        let only = |member: usize, region| {
            (0..size).map(|other| if other == member { region } else { Region::EMPTY }).collect::<Vec<_>>()
        };
        let or_none = |parts: &[_]| if parts.is_empty() { vec![Region::EMPTY; size] } else { parts.to_vec() };
        let longest = longest * dtype.size();
        match kind {
            Kind::AllReduce(op) => session.all_reduce(inputs[0], outputs[0], reduction(op)?),
            Kind::Reduce(op, root) => {
                session.reduce_scatter(&only(root.index(), inputs[0]), or_none(&outputs)[0], reduction(op)?)
            }
            Kind::Broadcast(root) => {
                session.all_gather(only(root.index(), inputs[0])[me], &only(root.index(), outputs[0]))
            }
            Kind::AllGather if matches!(output, Tensors::List(_)) && Region::overlap_each_other(&outputs) => {
                all_gather_through_copies(session, inputs[0], &outputs)
            }
            Kind::AllGather => session.all_gather(inputs[0], &outputs),
            Kind::Gather(root) => {
                session.all_to_all(&only(root.index(), inputs[0]), &or_none(&outputs), longest)
            }
            Kind::Scatter(root) => {
                session.all_to_all(&or_none(&inputs), &only(root.index(), outputs[0]), longest)
            }
            Kind::ReduceScatter(op) => session.reduce_scatter(&inputs, outputs[0], reduction(op)?),
            Kind::AllToAll | Kind::Barrier => session.all_to_all(&inputs, &outputs, longest),
        }?;
    }
    Ok(())
}
