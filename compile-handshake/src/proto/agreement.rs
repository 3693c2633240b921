//! Whether the bids for one launch agree.

use super::bid::{Bid, Claim, Mode};
use super::members::{self, Members};
use super::ranges::Ranges;

/// The partition for each seat index, if `bids`, which must come from every rank, agree.
pub fn partitions(bids: &[Bid], world: u32) -> Option<Vec<Vec<Members>>> {
    (0..common_seats(bids)?).map(|seat| tiling(&claims_at(bids, seat), world)).collect()
}

/// Whether the ranks that cannot back down already differ, whatever the others go on to offer.
pub fn firm_conflict(bids: &[Bid], world: u32) -> bool {
    let firm: Vec<Bid> = bids.iter().filter_map(|bid| firm_part(bid, bids)).collect();
    !firm.is_empty()
        && common_seats(&firm)
            .is_none_or(|seats| (0..seats).any(|seat| !could_tile(&claims_at(&firm, seat), world)))
}

/// `bid` without the ranks that can back down. A waiting member can, if its group's vote goes to the host.
fn firm_part(bid: &Bid, bids: &[Bid]) -> Option<Bid> {
    let mut firm = matches!(bid.terms.mode, Mode::Firm | Mode::Posted).then(|| bid.clone())?;
    if bid.terms.mode == Mode::Firm {
        let voted =
            |claim: &&Claim| bids.iter().any(|other| other.terms.mode.is_vote() && other.has(&claim.call));
        let mut followers = Ranges::default();
        bid.claims().filter(voted).for_each(|claim| followers.add(&claim.ranks()));
        firm.remove(&followers);
    }
    (!firm.ranks.is_empty()).then_some(firm)
}

/// The number of seats, if all bids have that many and the same module.
fn common_seats(bids: &[Bid]) -> Option<usize> {
    let (first, rest) = bids.split_first()?;
    rest.iter()
        .all(|bid| bid.terms.module == first.terms.module && bid.seats.len() == first.seats.len())
        .then_some(first.seats.len())
}

fn claims_at(bids: &[Bid], seat: usize) -> Vec<&Claim> {
    let mut claims: Vec<&Claim> = bids.iter().flat_map(|bid| &bid.seats[seat]).collect();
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
