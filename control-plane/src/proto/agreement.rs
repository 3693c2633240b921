//! Whether the merged offers for one launch agree.

use super::members::{self, Members};
use super::merged::{Claim, MergedOffer, Mode};
use super::ranges::Ranges;

/// The partition for each group call index, if `offers`, which must come from every rank, agree.
pub fn partitions(offers: &[MergedOffer], world: u32) -> Option<Vec<Vec<Members>>> {
    (0..common_group_calls(offers)?).map(|group_call| tiling(&claims_at(offers, group_call), world)).collect()
}

/// Whether the ranks that cannot back down already differ, whatever the others go on to offer.
pub fn firm_conflict(offers: &[MergedOffer], world: u32) -> bool {
    let firm: Vec<MergedOffer> = offers.iter().filter_map(|merged| firm_part(merged, offers)).collect();
    !firm.is_empty() && conflict(&firm, world)
}

/// Whether `offers` cannot all stay as they are, whatever the other ranks go on to offer.
pub fn conflict(offers: &[MergedOffer], world: u32) -> bool {
    common_group_calls(offers).is_none_or(|group_calls| {
        (0..group_calls).any(|group_call| !could_tile(&claims_at(offers, group_call), world))
    })
}

/// `merged` without the ranks that can back down. A waiting member can, if its group's vote goes to the host.
fn firm_part(merged: &MergedOffer, offers: &[MergedOffer]) -> Option<MergedOffer> {
    let mut firm = matches!(merged.terms.mode, Mode::Firm | Mode::Posted).then(|| merged.clone())?;
    if merged.terms.mode == Mode::Firm {
        let voted =
            |claim: &&Claim| offers.iter().any(|other| other.terms.mode.is_vote() && other.has(&claim.call));
        let mut followers = Ranges::default();
        merged.claims().filter(voted).for_each(|claim| followers.add(&claim.ranks()));
        firm.remove(&followers);
    }
    (!firm.ranks.is_empty()).then_some(firm)
}

/// The number of group calls, if all merged offers have that many and the same module.
pub fn common_group_calls(offers: &[MergedOffer]) -> Option<usize> {
    let (first, rest) = offers.split_first()?;
    rest.iter()
        .all(|merged| {
            merged.terms.module == first.terms.module && merged.group_calls.len() == first.group_calls.len()
        })
        .then_some(first.group_calls.len())
}

fn claims_at(offers: &[MergedOffer], group_call: usize) -> Vec<&Claim> {
    let mut claims: Vec<&Claim> = offers.iter().flat_map(|merged| &merged.group_calls[group_call]).collect();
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
