//! Keeps a coordinator's lease and ledger in etcd.
//!
//! Only the coordinator talks to etcd while a job runs. A restart of etcd or a change of its leader renews every
//! lease, so an outage shorter than the lease goes unnoticed.

use std::time::Duration;

use etcd_client::{Compare, CompareOp, Error, PutOptions, Txn, TxnOp};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use super::client::{Etcd, describe};
use crate::net::server::Lease;
use crate::rendezvous::Ledger;

/// A ledger outlives its last writer by this long, and by as long as any host of the job would wait or run.
const LEDGER_TTL: Duration = Duration::from_secs(3600);
/// While the job runs, its ledger is written again this often.
const LEDGER_REFRESH: Duration = Duration::from_secs(900);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Every try at a write takes out a lease.
const WRITE_RETRY_PAUSE: Duration = Duration::from_millis(500);

pub struct Keys {
    pub coordinator: String,
    pub ledger: String,
}

/// This host's hold on the key `coordinator`.
pub struct Claim {
    pub keys: Keys,
    pub lease: i64,
    pub ttl: Duration,
    /// A lease counts from when its request was sent, so it ends here before it does in etcd.
    pub asked: Instant,
}

/// Works until the lease that it gives is dropped.
pub fn start(mut etcd: Etcd, claim: Claim, longest_wait: Duration) -> Lease {
    let ((prolong, until), (save, ledgers)) = (watch::channel(claim.asked + claim.ttl), watch::channel(None));
    let (confirm, saved) = mpsc::unbounded_channel();
    let upkeep = tokio::spawn(async move {
        tokio::select! {
            () = renew(etcd.clone(), &claim, &prolong) => {}
            () = keep_ledger(&mut etcd, &claim, longest_wait, ledgers, confirm, &prolong) => {}
        }
        // Spares a successor the wait. If this fails, the lease ends by itself.
        let _ = etcd.revoke(claim.lease).await;
    });
    Lease { until, save, saved, upkeep }
}

/// Never returns.
async fn renew(mut etcd: Etcd, claim: &Claim, until: &watch::Sender<Instant>) {
    // One endpoint that hangs must leave time to try the others.
    etcd.access.request_timeout = etcd.access.request_timeout.min(claim.ttl / 4);
    loop {
        let asked = Instant::now();
        let outcome = etcd.renew(claim.lease).await;
        let lapsed = Instant::now() >= *until.borrow();
        match &outcome {
            Ok(()) if !lapsed => _ = until.send_replace(asked + claim.ttl),
            Err(Error::LeaseKeepAliveError(text)) if text.contains("not found") => {
                _ = until.send_replace(asked)
            }
            Ok(()) => {}
            Err(error) => tracing::debug!("cannot renew the lease: {error}"),
        }
        sleep(if outcome.is_ok() { claim.ttl / 10 } else { RETRY_PAUSE }).await;
    }
}

/// Writes each ledger, but only while the lease is ours. Returns when the coordinator has no more.
async fn keep_ledger(
    etcd: &mut Etcd,
    claim: &Claim,
    longest_wait: Duration,
    mut ledgers: watch::Receiver<Option<Ledger>>,
    saved: mpsc::UnboundedSender<Result<u32, String>>,
    until: &watch::Sender<Instant>,
) {
    while !matches!(timeout(LEDGER_REFRESH, ledgers.changed()).await, Ok(Err(_))) {
        while Instant::now() < *until.borrow() {
            let Some(ledger) = ledgers.borrow_and_update().clone() else { break };
            match write(etcd, claim, &ledger, LEDGER_TTL + longest_wait + ledger.fence).await {
                Ok(true) => {
                    let _ = saved.send(Ok(ledger.attempts));
                    break;
                }
                Ok(false) => _ = until.send_replace(Instant::now()),
                Err(error) => {
                    let _ = saved.send(Err(describe(&error)));
                    sleep(WRITE_RETRY_PAUSE).await;
                }
            }
        }
    }
}

/// Whether the claim still held, so that the ledger was written.
async fn write(etcd: &mut Etcd, claim: &Claim, ledger: &Ledger, ttl: Duration) -> Result<bool, Error> {
    let expiry = PutOptions::new().with_lease(etcd.grant(ttl).await?.id());
    let put =
        TxnOp::put(claim.keys.ledger.as_str(), serde_json::to_vec(ledger).unwrap_or_default(), Some(expiry));
    let ours = Compare::lease(claim.keys.coordinator.as_str(), CompareOp::Equal, claim.lease);
    etcd.transact(Txn::new().when([ours]).and_then([put])).await
}
