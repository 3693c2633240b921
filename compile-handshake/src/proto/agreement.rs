//! Whether the bids for one launch agree.

use super::bid::{Bid, Claim, Mode};
use super::members::{self, Members};
use super::ranges::Ranges;

/// The partition for each seat index, if `bids`, which must come from every rank, agree.
pub fn partitions(bids: &[Bid], world: u32) -> Option<Vec<Vec<Members>>> {
    (0..common_seats(bids.iter())?).map(|seat| tiling(&claims_at(bids.iter(), seat), world)).collect()
}

/// Whether the ranks that cannot back down already differ, whatever the others go on to offer.
pub fn firm_conflict(bids: &[Bid], world: u32) -> bool {
    let firm = bids.iter().filter(|bid| matches!(bid.terms.mode, Mode::Firm | Mode::Posted));
    if firm.clone().next().is_none() {
        return false;
    }
    common_seats(firm.clone())
        .is_none_or(|seats| (0..seats).any(|seat| !could_tile(&claims_at(firm.clone(), seat), world)))
}

/// The number of seats, if all bids have that many and the same module.
fn common_seats<'a>(mut bids: impl Iterator<Item = &'a Bid>) -> Option<usize> {
    let first = bids.next()?;
    bids.all(|bid| bid.terms.module == first.terms.module && bid.seats.len() == first.seats.len())
        .then_some(first.seats.len())
}

fn claims_at<'a>(bids: impl Iterator<Item = &'a Bid>, seat: usize) -> Vec<&'a Claim> {
    let mut claims: Vec<&Claim> = bids.flat_map(|bid| &bid.seats[seat]).collect();
    claims.sort_by(|a, b| a.order(b));
    claims
}

/// Sorted claims, by what the members of a group must all show.
fn groups<'a>(claims: &'a [&'a Claim]) -> impl Iterator<Item = &'a [&'a Claim]> {
    claims.chunk_by(|a, b| a.call == b.call && a.digest == b.digest)
}

/// Each rank is in one claim, so groups whose members are all present cannot overlap.
fn tiling(claims: &[&Claim], world: u32) -> Option<Vec<Members>> {
    let size = claims.first()?.call.members.len();
    let mut partition = Vec::new();
    for group in groups(claims) {
        let present: u64 = group.iter().map(|claim| u64::from(claim.present.len())).sum();
        if group[0].call.members.len() != size || present != u64::from(size) {
            return None;
        }
        partition.push(group[0].call.members.clone());
    }
    partition.sort_by_key(Members::smallest);
    let tiles = partition.len() as u64 * u64::from(size) == u64::from(world);
    (tiles && assumptions_hold(claims, &partition)).then_some(partition)
}

fn assumptions_hold(claims: &[&Claim], partition: &[Members]) -> bool {
    let mut actual = None;
    let mut assumed = claims.iter().filter_map(|claim| claim.assumed);
    assumed.all(|assumed| assumed == *actual.get_or_insert_with(|| members::digest(partition)))
}

/// Whether more offers could complete these claims to a tiling.
fn could_tile(claims: &[&Claim], world: u32) -> bool {
    let Some(size) = claims.first().map(|claim| claim.call.members.len()) else { return true };
    let mut partition: Vec<Members> = groups(claims).map(|group| group[0].call.members.clone()).collect();
    if !world.is_multiple_of(size) || partition.iter().any(|members| members.len() != size) {
        return false;
    }
    let named = partition.len() as u64 * u64::from(size);
    let disjoint = partition.len() == 1
        || u64::from(partition.iter().flat_map(Members::iter).collect::<Ranges>().len()) == named;
    if named == u64::from(world) {
        partition.sort_by_key(Members::smallest);
        return disjoint && assumptions_hold(claims, &partition);
    }
    disjoint && claims.iter().filter_map(|claim| claim.assumed).is_sorted_by(|a, b| a == b)
}
