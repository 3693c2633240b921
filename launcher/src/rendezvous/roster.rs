//! Which hosts make an attempt, in which order and with which ranks.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use super::message::{Assignment, Conn, Contact, Hello, Position};
use super::rules::Rules;
use crate::endpoint::Endpoint;
use crate::text::{count, list};

#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub conn: Conn,
    pub hello: &'a Hello,
    pub contact: &'a Contact,
    /// It runs the coordinator.
    pub own: bool,
}

type Slices<'a> = BTreeMap<&'a (u32, String), BTreeMap<u32, Candidate<'a>>>;

/// The hosts with fixed positions by slice, and the rest in order. The older of two claims to a position wins.
fn arrange<'a>(candidates: impl Iterator<Item = Candidate<'a>>) -> (Slices<'a>, Vec<Candidate<'a>>) {
    let (mut slices, mut free) = (Slices::new(), Vec::new());
    for candidate in candidates {
        match &candidate.hello.position {
            Position::Fixed { slice, index } => {
                _ = slices.entry(slice).or_default().entry(*index).or_insert(candidate)
            }
            Position::Free { hint } => free.push((hint.unwrap_or(u32::MAX), candidate)),
        }
    }
    free.sort_by_key(|(hint, candidate)| (*hint, !candidate.own, candidate.conn));
    (slices, free.into_iter().map(|(_, candidate)| candidate).collect())
}

/// As many whole slices as there are and as fit, in rank order.
pub fn select<'a>(candidates: impl Iterator<Item = Candidate<'a>>, rules: &Rules) -> Vec<Candidate<'a>> {
    let per_slice = rules.slice_hosts as usize;
    let (slices, free) = arrange(candidates);
    let whole = slices.into_values().filter(|hosts| hosts.len() == per_slice);
    let mut chosen: Vec<_> = whole.flat_map(BTreeMap::into_values).chain(free).collect();
    chosen.truncate(chosen.len().min(rules.max_hosts as usize) / per_slice * per_slice);
    chosen
}

/// Whom the job lacks, as precisely as that can be known.
pub fn absent<'a>(candidates: impl Iterator<Item = Candidate<'a>>, rules: &Rules) -> String {
    let per_slice = rules.slice_hosts;
    let (slices, free) = arrange(candidates);
    let numbered = free.is_empty() && slices.keys().all(|(_, name)| name.is_empty());
    if numbered && rules.min_hosts == rules.max_hosts {
        let is_taken = |rank: &u32| {
            slices
                .get(&(rank / per_slice, String::new()))
                .is_some_and(|s| s.contains_key(&(rank % per_slice)))
        };
        let name = |rank: u32| match rules.names.get(rank as usize) {
            Some(name) => format!("node rank {rank} ({name})"),
            None => format!("node rank {rank}"),
        };
        return list((0..rules.max_hosts).filter(|rank| !is_taken(rank)).map(name));
    }
    let partial = slices.iter().filter(|(_, hosts)| hosts.len() < per_slice as usize);
    let gaps = list(partial.map(|((number, name), hosts)| {
        let workers = list((0..per_slice).filter(|index| !hosts.contains_key(index)));
        format!(
            "worker {workers} of slice {}",
            if name.is_empty() { number.to_string() } else { name.clone() }
        )
    }));
    let here: Vec<_> = slices.values().flat_map(BTreeMap::values).chain(&free).collect();
    let needed = rules.min_hosts.next_multiple_of(per_slice) as usize;
    let lacking = if gaps.is_empty() { count(needed.saturating_sub(here.len()), "more host") } else { gaps };
    format!("{lacking} (here: {})", list(here.iter().map(|host| label(host.hello, host.contact))))
}

/// How messages name a host.
pub fn label(hello: &Hello, contact: &Contact) -> String {
    if contact.addr.is_loopback() { hello.name.clone() } else { format!("{} [{}]", hello.name, contact.addr) }
}

/// What the assignments of one attempt have in common.
pub struct Attempt {
    pub job: u64,
    pub number: u32,
    pub restarts: u32,
    pub nonce: [u8; 32],
}

pub fn assign(hosts: &[Candidate], rules: &Rules, attempt: &Attempt) -> Vec<Assignment> {
    // A name often means loopback on its own machine. The others know a better address for it.
    let outside = hosts.iter().map(|host| host.contact.via).find(|via| !via.is_loopback());
    let addr = |host: &Candidate| match outside {
        Some(outside) if host.contact.addr.is_loopback() => outside,
        _ => host.contact.addr,
    };
    let tpu_name = |host: &Candidate| match (
        host.hello.platform_name.as_ref().filter(|name| !name.contains(':')),
        addr(host),
    ) {
        (Some(name), _) => name.clone(),
        (None, IpAddr::V4(addr)) => addr.to_string(),
        (None, addr) if addr.is_loopback() => "localhost".to_owned(),
        (None, _) => host.hello.name.clone(),
    };
    let suits_all =
        |name: &String| outside.is_none() || !Endpoint { host: name.clone(), port: 0 }.is_loopback();
    let master_addr =
        hosts[0].hello.master_name.clone().filter(suits_all).unwrap_or_else(|| addr(&hosts[0]).to_string());

    let mut store_clients: BTreeSet<_> =
        hosts.iter().flat_map(|host| host.hello.addresses.iter().copied().chain([addr(host)])).collect();

    let mut role_sizes = HashMap::<&str, u32>::new();
    hosts.iter().for_each(|host| *role_sizes.entry(&host.hello.role).or_default() += host.hello.workers);
    let world_size = role_sizes.values().sum();
    let (mut next_rank, mut next_role_rank) = (0, HashMap::<&str, u32>::new());
    let mut assignments = Vec::with_capacity(hosts.len());
    for slice in hosts.chunks(rules.slice_hosts as usize) {
        let slice_hosts: Arc<[String]> = slice.iter().map(tpu_name).collect();
        for host in slice {
            let role_rank = next_role_rank.entry(&host.hello.role).or_default();
            assignments.push(Assignment {
                job: attempt.job,
                attempt: attempt.number,
                restarts: attempt.restarts,
                last_chance: attempt.restarts >= rules.max_restarts,
                nonce: attempt.nonce,
                group_rank: assignments.len() as u32,
                hosts: hosts.len() as u32,
                first_rank: next_rank,
                world_size,
                first_role_rank: *role_rank,
                role_world_size: role_sizes[host.hello.role.as_str()],
                master_addr: master_addr.clone(),
                master_port: hosts[0].contact.store_port,
                addr: addr(host),
                store_clients: std::mem::take(&mut store_clients).into_iter().collect(),
                first_host: tpu_name(&hosts[0]),
                slice_hosts: slice_hosts.clone(),
            });
            next_rank += host.hello.workers;
            *role_rank += host.hello.workers;
        }
    }
    assignments
}
