//! Shares out the digits of a frame's coordinates among the mesh axes.

use std::collections::BTreeMap;

use super::frame::{Digit, Footprint, Frame};
use super::{Demand, Goal, Rating, ring};
use crate::AxisCost;
use crate::request::divisors;

/// How many partial layouts go on to the next axis, beside those that are sure to be completed.
const BEAM: usize = 512;

/// The digits still free in each dimension, by rising stride.
type Free = [Vec<Digit>; 4];

#[derive(Clone, Default)]
struct Partial {
    footprints: Vec<Footprint>,
    rating: Rating,
}

/// The best footprints for `demands`, which come busiest first.
///
/// Later axes care only about which digits are left, so of the partial layouts that leave the same ones,
/// only the best is kept.
pub(super) fn footprints(frame: &Frame, demands: &[Demand], goal: &Goal) -> Option<Vec<Footprint>> {
    let whole = frame.lengths.map(|size| Vec::from_iter((size > 1).then_some(Digit { stride: 1, size })));
    let mut partials = vec![(whole, Partial::default())];
    for (placed, demand) in demands.iter().enumerate() {
        let axes_left = demands.len() - placed - 1;
        let mut best = BTreeMap::<Free, Partial>::new();
        for (free, partial) in &partials {
            let choices = free.each_ref().map(|free| choices(free, demand.within, axes_left));
            combine(&choices, demand.within, &mut Vec::new(), &mut |picks| {
                let footprint = std::array::from_fn(|dim| picks[dim].0);
                let (link_load, hops) = ring::price(frame, &footprint, demand.slices == 1);
                let size = demand.within * demand.slices;
                let mut rating = partial.rating.clone();
                goal.add(&mut rating, demand.axis, AxisCost { size, slices: demand.slices, link_load, hops });
                let left: Free = std::array::from_fn(|dim| picks[dim].1.clone());
                if best.get(&left).is_none_or(|rival| rating < rival.rating) {
                    let footprints = [&partial.footprints[..], &[footprint]].concat();
                    best.insert(left, Partial { footprints, rating });
                }
            });
        }
        partials = best.into_iter().collect();
        partials.sort_by(|(_, a), (_, b)| a.rating.cmp(&b.rating));
        let mut kept = 0..BEAM;
        partials.retain(|(free, _)| kept.next().is_some() || only_outer_digits_left(frame, free));
    }
    partials.into_iter().next().map(|(_, partial)| partial.footprints)
}

/// Such a layout can be completed whatever sizes follow, and there are few of them.
fn only_outer_digits_left(frame: &Frame, free: &Free) -> bool {
    free.iter().zip(frame.lengths).all(|(free, length)| free.iter().all(|d| d.stride * d.size == length))
}

/// A digit to take from one dimension, and the digits that it leaves.
type Choice = (Digit, Vec<Digit>);

/// An axis takes one digit of a dimension at most, so no more may be left than there are axes to come.
fn choices(free: &[Digit], size: u32, axes_left: usize) -> Vec<Choice> {
    let mut choices = vec![(Digit { stride: 1, size: 1 }, free.to_vec())];
    for (index, gap) in free.iter().enumerate() {
        for below in divisors(gap.size) {
            for taken in divisors(gap.size / below).into_iter().filter(|&n| n > 1 && size.is_multiple_of(n)) {
                let digit = Digit { stride: gap.stride * below, size: taken };
                let inner = Digit { stride: gap.stride, size: below };
                let outer = Digit { stride: digit.stride * taken, size: gap.size / below / taken };
                let mut left = free.to_vec();
                left.splice(index..=index, [inner, outer].into_iter().filter(|part| part.size > 1));
                choices.push((digit, left));
            }
        }
    }
    choices.retain(|(_, left)| left.len() <= axes_left);
    choices
}

/// Visits each pick of one choice per dimension whose sizes multiply to `size`.
fn combine<'a>(
    dims: &'a [Vec<Choice>],
    size: u32,
    picks: &mut Vec<&'a Choice>,
    visit: &mut impl FnMut(&[&Choice]),
) {
    match dims.split_first() {
        None if size == 1 => visit(picks),
        None => {}
        Some((choices, rest)) => {
            for choice in choices.iter().filter(|(digit, _)| size.is_multiple_of(digit.size)) {
                picks.push(choice);
                combine(rest, size / choice.0.size, picks, visit);
                picks.pop();
            }
        }
    }
}
