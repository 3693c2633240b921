//! Leaves out padding that a reduce-scatter only carries along.
//!
//! Padding its blocks to whole tiles is meant to halve a TPU's traffic. The fabric has no tiles, and for the engine
//! the two copies would take three times as long as the transfer.

use tpu_dist_pjrt::proto::Message;

use crate::error::Result;
use crate::hlo::{Computation, Shape, field};

/// The ids in `pad, reshape, reduce-scatter, reshape, slice`, where the slice is exactly what was not padding.
struct Padded {
    /// The pad's operand, which has a row for each block.
    blocks: u64,
    scatter: u64,
    flattened: u64,
}

fn is(instruction: &Message, opcode: &str) -> bool {
    instruction.text(field::OPCODE) == opcode
}

fn first_operand<'a>(computation: &'a Computation, instruction: &Message) -> Result<&'a Message> {
    computation.find(*instruction.ints(field::OPERANDS)?.first().ok_or("an HLO operand is missing")?)
}

/// The instruction that uses `id`, if nothing else does.
fn only_user(computation: &Computation, id: u64) -> Result<Option<&Message>> {
    let mut users = Vec::new();
    for instruction in &computation.instructions {
        if instruction.ints(field::OPERANDS)?.contains(&id) {
            users.push(instruction);
        }
    }
    Ok(users.pop().filter(|_| users.is_empty() && computation.root != id))
}

/// Whether a pad adds only to the end of dimension 1, and so to the end of each block.
fn pads_each_block(pad: &Message) -> Result<bool> {
    let dims = pad.message(field::PADDING)?.messages(1)?;
    Ok(dims.iter().enumerate().all(|(dim, padding)| {
        let [low, high, interior] = [1, 2, 3].map(|number| padding.int(number) as i64);
        low == 0 && interior == 0 && (high == 0 || dim == 1 && high > 0)
    }))
}

fn find(computation: &Computation, scatter: &Message) -> Result<Option<Padded>> {
    if scatter.ints(field::DIMENSIONS)? != [0] || scatter.ints(field::OPERANDS)?.len() != 1 {
        return Ok(None);
    }
    let tiles = first_operand(computation, scatter)?;
    let pad = if is(tiles, "reshape") { first_operand(computation, tiles)? } else { tiles };
    if !is(pad, "pad") || !pads_each_block(pad)? {
        return Ok(None);
    }
    let blocks = first_operand(computation, pad)?;
    let dims = Shape::of(blocks)?.dims()?;
    if Shape::of(scatter)?.dims()?.first() != Some(&1) || Shape::of(tiles)?.dims()?.first() != dims.first() {
        return Ok(None);
    }
    let Some(flattened) = only_user(computation, scatter.int(field::ID))?.filter(|user| is(user, "reshape"))
    else {
        return Ok(None);
    };
    let Some(slice) = only_user(computation, flattened.int(field::ID))?.filter(|user| is(user, "slice"))
    else {
        return Ok(None);
    };
    let ranges: Vec<_> =
        slice.messages(field::SLICE)?.iter().map(|range| [1, 2, 3].map(|number| range.int(number))).collect();
    let [blocks, scatter, flattened] = [blocks, scatter, flattened].map(|each| each.int(field::ID));
    Ok((ranges == [[0, dims[1..].iter().product(), 1]]).then_some(Padded { blocks, scatter, flattened }))
}

/// Has each such reduce-scatter take the blocks as they were. The engine then drops the pad and the slice.
pub(crate) fn leave_out(computation: &mut Computation) -> Result<()> {
    let mut found = Vec::new();
    for scatter in computation.instructions.iter().filter(|each| is(each, "reduce-scatter")) {
        found.extend(find(computation, scatter)?);
    }
    for Padded { blocks, scatter, flattened } in found {
        let shape = Shape::of(computation.find(blocks)?)?;
        let (element, mut dims) = (shape.element(), shape.dims()?);
        dims[0] = 1;
        for instruction in &mut computation.instructions {
            let dims = match instruction.int(field::ID) {
                id if id == scatter => {
                    instruction.set_ints(field::OPERANDS, [blocks]);
                    dims.clone()
                }
                id if id == flattened => vec![dims.iter().product()],
                _ => continue,
            };
            instruction.set_messages(field::SHAPE, [&Shape::array(element, &dims).0]);
        }
    }
    Ok(())
}
