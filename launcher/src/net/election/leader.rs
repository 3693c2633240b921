//! The outcome of an election.

use std::net::SocketAddr;

use crate::net::server::Lease;
use crate::rendezvous::{Contact, Ledger};

pub enum Leader {
    /// Through etcd it has a lease, and perhaps a predecessor's ledger.
    ThisHost { contact: Contact, inherited: Option<Box<Ledger>>, lease: Option<Lease> },
    /// `name` is for messages, and `advice` follows an error in reaching it.
    Other { name: String, addrs: Vec<SocketAddr>, advice: &'static str },
}
