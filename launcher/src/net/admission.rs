//! Which addresses may join a job that has no token.

use std::net::IpAddr;

use ipnet::IpNet;
use nix::sys::socket::SockaddrStorage;
use serde::{Deserialize, Serialize};

use crate::endpoint::{Endpoint, needs_interface};
use crate::plan::ListedHosts;

/// The most addresses that a host tells the others. A Kubernetes node can have one for every service.
const MAX_OWN_ADDRESSES: usize = 16;
const USE_A_TOKEN: &str = "To let it join, give every host the same --token-file or TPU_DIST_TOKEN";

/// Why an address may not join. Each text reads on from the address.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Denial {
    Final(String),
    /// The host's name has no address yet, as a new pod's may not.
    Unresolved(String),
    /// The name has another address, which may be a replaced pod's, left in a cache.
    Outdated(String),
}

impl Denial {
    pub fn text(&self) -> &str {
        let (Self::Final(text) | Self::Unresolved(text) | Self::Outdated(text)) = self;
        text
    }
}

/// What the address of a caller shows.
pub enum Ruling {
    Admitted,
    /// Unless it shows that it is also at one of these addresses, as a listed host that calls from another interface is.
    Denied(Denial, Vec<IpAddr>),
}

/// `claimed` is the peer's own entry in the platform's list, which spares looking up every name.
pub async fn check(peer: IpAddr, claimed: Option<&str>, listed: Option<&ListedHosts>) -> Ruling {
    let subnets = own_subnets();
    if peer.is_loopback() || subnets.iter().any(|subnet| subnet.addr() == peer) {
        return Ruling::Admitted;
    }
    let by_network = || match is_private(peer) || subnets.iter().any(|subnet| subnet.contains(&peer)) {
        true => Ruling::Admitted,
        false => Ruling::Denied(
            Denial::Final(format!(
                "is neither on a private network nor on the coordinator's subnet. {USE_A_TOKEN}"
            )),
            Vec::new(),
        ),
    };
    let Some(listed) = listed else { return by_network() };
    let unlisted = format!("is not among the hosts that {} lists", listed.platform);
    let Some(name) = listed.names.iter().find(|name| Some(name.as_str()) == claimed) else {
        for name in listed.names.iter() {
            if addresses_of(name).await.contains(&peer) {
                return Ruling::Admitted;
            }
        }
        return Ruling::Denied(Denial::Final(format!("{unlisted}. {USE_A_TOKEN}")), Vec::new());
    };
    let found = addresses_of(name).await;
    let denial = match found.first() {
        _ if found.contains(&peer) => return Ruling::Admitted,
        None if listed.may_be_aliases => return by_network(),
        None => Denial::Unresolved(format!("{unlisted}, while {name} does not resolve. {USE_A_TOKEN}")),
        Some(_) if name.parse::<IpAddr>().is_ok() => Denial::Final(format!("{unlisted}. {USE_A_TOKEN}")),
        Some(addr) => Denial::Outdated(format!("{unlisted}, as {name} is {addr}. {USE_A_TOKEN}")),
    };
    Ruling::Denied(denial, found)
}

async fn addresses_of(name: &str) -> Vec<IpAddr> {
    let found = Endpoint { host: name.to_owned(), port: 0 }.resolve().await;
    found.into_iter().flatten().map(|addr| addr.ip()).collect()
}

/// Whether the internet has no route to it. Kubernetes also numbers pods from 100.64.0.0/10 and 240.0.0.0/4.
fn is_private(addr: IpAddr) -> bool {
    match addr {
        IpAddr::V4(v4) => {
            v4.is_private()
                || v4.is_link_local()
                || matches!(v4.octets(), [100, 64..128, ..] | [240..=255, ..])
        }
        IpAddr::V6(v6) => v6.is_unique_local() || v6.is_unicast_link_local(),
    }
}

/// Each interface's address, with the length of its prefix.
fn own_subnets() -> Vec<IpNet> {
    let ip = |addr: SockaddrStorage| match addr.as_sockaddr_in() {
        Some(v4) => Some(IpAddr::from(v4.ip())),
        None => addr.as_sockaddr_in6().map(|v6| v6.ip().into()),
    };
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    interfaces.filter_map(|each| IpNet::with_netmask(ip(each.address?)?, ip(each.netmask?)?).ok()).collect()
}

/// The addresses from which this host's workers may call a store on another.
pub fn own_addresses() -> Vec<IpAddr> {
    let is_routed = |addr: &IpAddr| !addr.is_loopback() && !needs_interface(*addr);
    own_subnets().iter().map(IpNet::addr).filter(is_routed).take(MAX_OWN_ADDRESSES).collect()
}

#[cfg(test)]
mod tests {
    use super::is_private;

    #[test]
    fn private_networks_end_where_their_prefixes_do() {
        let private =
            "10.0.0.1 172.16.0.1 172.31.9.9 192.168.1.1 100.64.0.1 100.127.0.1 240.0.0.1 fd00::1 fe80::1";
        let public =
            "11.0.0.1 172.15.0.1 172.32.0.1 192.169.1.1 100.63.0.1 100.128.0.1 203.0.113.1 2001:db8::1";
        for (addresses, expected) in [(private, true), (public, false)] {
            for addr in addresses.split(' ') {
                assert_eq!(is_private(addr.parse().unwrap()), expected, "{addr}");
            }
        }
    }
}
