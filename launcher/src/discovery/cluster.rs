//! The launchers that a platform started together.

use crate::endpoint::Endpoint;

/// The hosts that a platform started together. Where a host has several containers, each counts as one.
#[derive(Debug, Clone, PartialEq)]
pub struct Cluster {
    pub platform: &'static str,
    pub hosts: u32,
    pub node_rank: u32,
    /// The host of node rank 0, if the platform names it.
    pub first_host: Option<String>,
    /// A port and a name that no other job on these hosts uses.
    pub port: Option<u16>,
    pub run_id: Option<String>,
    /// Host names by node rank, as far as they are known.
    pub names: Vec<String>,
    /// Why these hosts cannot form one job, which matters only if the flags leave the layout to us.
    pub unusable: Option<String>,
}

impl Cluster {
    /// Whether the platform itself puts the first host on loopback, so that all are one machine.
    pub fn is_on_loopback(&self) -> bool {
        let first = self.first_host.as_deref().and_then(|host| Endpoint::parse(host, 0).ok());
        first.is_some_and(|first| first.is_loopback())
    }
}
