//! The election through etcd v3: whoever holds the key `coordinator` under a lease coordinates, and keeps the job's
//! ledger beside it, so that any host can take over.

mod client;
mod upkeep;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use etcd_client::{Compare, CompareOp, KeyValue, PutOptions, Txn, TxnOp};
use tokio::time::{Instant, timeout};

use self::client::Etcd;
use self::upkeep::{Claim, Keys};
use super::contact::advertise;
use super::leader::Leader;
use crate::endpoint::{Endpoint, source_for};
use crate::net::error::ConnectError;
use crate::net::listener::Listener;
use crate::plan::{EtcdAccess, Meeting};
use crate::rendezvous::Ledger;
use crate::text::io_error;

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

pub async fn elect(
    meeting: &Meeting,
    access: &EtcdAccess,
    listener: &Listener,
    turn: usize,
) -> Result<Leader, ConnectError> {
    let job = format!("{}/{}", access.prefix, meeting.identity.key());
    let keys = Keys { coordinator: format!("{job}/coordinator"), ledger: format!("{job}/ledger") };
    let endpoint = access.endpoint(turn);
    let source = own_address(meeting, endpoint)
        .await
        .map_err(|error| ConnectError::Transient(format!("etcd at {endpoint} ({})", io_error(&error))))?;
    let contact = advertise(meeting, listener, source, LOOPBACK).await?;
    let own = SocketAddr::new(contact.addr, contact.store_port).to_string();
    let failed = |error| client::classify(endpoint, &error);

    let mut etcd = Etcd::new(access.clone(), turn);
    let holder = etcd.get(&keys.coordinator).await.map_err(failed)?;
    match holder {
        // This host's own claim, left from before an outage. Nobody serves it any more.
        Some(claim) if claim.value() == own.as_bytes() => etcd.revoke(claim.lease()).await.map_err(failed)?,
        Some(claim) => return follow(&claim, source, &keys),
        None => {}
    }

    let asked = Instant::now();
    let lease = etcd.grant(access.ttl).await.map_err(failed)?;
    let put = TxnOp::put(keys.coordinator.as_str(), own, Some(PutOptions::new().with_lease(lease.id())));
    let vacant = Compare::create_revision(keys.coordinator.as_str(), CompareOp::Equal, 0);
    if !etcd.transact(Txn::new().when([vacant]).and_then([put])).await.map_err(failed)? {
        let _ = etcd.revoke(lease.id()).await;
        return Err(ConnectError::Transient("the host that has just become the coordinator".to_owned()));
    }
    let stored = etcd.get(&keys.ledger).await.map_err(failed)?;
    let inherited = stored.map(|entry| serde_json::from_slice::<Ledger>(entry.value())).transpose();
    let inherited = inherited.map_err(|_| {
        ConnectError::Fatal(format!(
            "{} in etcd is not from this version of tpurun: choose another --rdzv-id",
            keys.ledger
        ))
    })?;
    let claim =
        Claim { keys, lease: lease.id(), ttl: Duration::from_secs(lease.ttl().unsigned_abs()), asked };
    let longest_wait = meeting.conf.join_timeout.max(meeting.conf.read_timeout.unwrap_or_default());
    Ok(Leader::ThisHost {
        contact,
        inherited: inherited.map(Box::new),
        lease: Some(upkeep::start(etcd, claim, longest_wait)),
    })
}

/// This host's address on the way to etcd.
async fn own_address(meeting: &Meeting, endpoint: &Endpoint) -> io::Result<IpAddr> {
    let targets = timeout(meeting.conf.heartbeat_timeout, endpoint.resolve()).await??;
    if meeting.size.max == 1 {
        return Ok(LOOPBACK);
    }
    targets.into_iter().find_map(|addr| source_for(addr).ok()).ok_or(ErrorKind::NetworkUnreachable.into())
}

fn follow(claim: &KeyValue, source: IpAddr, keys: &Keys) -> Result<Leader, ConnectError> {
    let addr = claim.value_str().ok().and_then(|text| text.parse::<SocketAddr>().ok()).ok_or_else(|| {
        ConnectError::Fatal(format!("{} in etcd is not tpurun's: choose another --rdzv-id", keys.coordinator))
    })?;
    let advice = match addr.ip().is_loopback() && !source.is_loopback() {
        true => {
            ", or for its lease in etcd to end. A host that reaches etcd over loopback needs --local-addr"
        }
        false => ", or for its lease in etcd to end",
    };
    Ok(Leader::Other { name: addr.to_string(), addrs: vec![addr], advice })
}
