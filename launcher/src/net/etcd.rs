//! The etcd v3 driver: whoever holds the key `coordinator` under a lease coordinates, and keeps the job's
//! ledger beside it, so that any host can take over.
//!
//! Only the coordinator talks to etcd while a job runs. A restart of etcd or a change of its leader renews
//! every lease, so an outage shorter than the lease goes unnoticed.

mod access;

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use etcd_client::{Client, Compare, CompareOp, Error, PutOptions, Txn, TxnOp};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use super::event_loop::Lease;
use super::link::{Connection, Obstacle, Site, plainly};
use crate::endpoint::source_for;
use crate::rendezvous::Ledger;

pub use access::EtcdAccess;

/// How long a finished job's verdict stays, for hosts that were cut off.
const VERDICT_TTL_SECONDS: i64 = 3600;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

struct Keys {
    coordinator: String,
    ledger: String,
}

pub async fn connect(site: &mut Site, access: &EtcdAccess) -> Result<Connection, Obstacle> {
    let job = format!("{}/{}", access.prefix, site.meeting.run_id);
    let keys = Keys { coordinator: format!("{job}/coordinator"), ledger: format!("{job}/ledger") };
    let endpoint = access.endpoint(site.tries);
    let unreachable =
        |error: std::io::Error| Obstacle::Passing(format!("etcd at {endpoint} ({})", plainly(&error)));
    let failed = |error| access.obstacle(endpoint, &error);

    let target = site.promptly(endpoint.resolve()).await.map_err(unreachable)?;
    let source = match site.meeting.size.max {
        1 => Ipv4Addr::LOCALHOST.into(),
        _ => target
            .iter()
            .find_map(|&addr| source_for(addr).ok())
            .ok_or_else(|| unreachable(std::io::ErrorKind::NetworkUnreachable.into()))?,
    };
    let loopback_only = site.meeting.size.max == 1 || endpoint.is_loopback();
    let mut contact = site.contact(source, Ipv4Addr::LOCALHOST.into(), loopback_only).await?;
    let own = SocketAddr::new(contact.addr, contact.store_port).to_string();

    let mut client = access.client(site.tries).await.map_err(failed)?;
    let holder = access.within(client.get(keys.coordinator.as_str(), None)).await.map_err(failed)?;
    match holder.kvs().first() {
        // This host's own claim, left from before an outage. Nobody serves it any more.
        Some(claim) if claim.value() == own.as_bytes() => {
            access.within(client.lease_revoke(claim.lease())).await.map_err(failed)?;
        }
        Some(claim) => {
            let addr = claim.value_str().ok().and_then(|text| text.parse::<SocketAddr>().ok());
            let addr = addr.ok_or_else(|| {
                Obstacle::Fatal(format!(
                    "{} in etcd is not tpurun's: choose another --rdzv-id",
                    keys.coordinator
                ))
            })?;
            let advice = match addr.ip().is_loopback() && !source.is_loopback() {
                true => ". A host that reaches etcd over loopback needs --local-addr",
                false => "",
            };
            let dialed = site.dial(&[addr]).await;
            let (stream, _, via) = dialed.map_err(|error| {
                Obstacle::Passing(format!(
                    "the coordinator at {addr} ({}), or for its lease in etcd to end{advice}",
                    plainly(&error)
                ))
            })?;
            contact.via = via;
            return site.join(stream, contact, addr.to_string()).await;
        }
        None => {}
    }

    let asked = Instant::now();
    let lease = access
        .within(client.lease_grant(access.ttl.as_secs_f64().ceil() as i64, None))
        .await
        .map_err(failed)?;
    let claim = TxnOp::put(keys.coordinator.as_str(), own, Some(PutOptions::new().with_lease(lease.id())));
    let vacant = Compare::create_revision(keys.coordinator.as_str(), CompareOp::Equal, 0);
    if !access
        .within(client.txn(Txn::new().when([vacant]).and_then([claim])))
        .await
        .map_err(failed)?
        .succeeded()
    {
        let _ = access.within(client.lease_revoke(lease.id())).await;
        return Err(Obstacle::Passing("the host that has just become the coordinator".to_owned()));
    }
    let stored = access.within(client.get(keys.ledger.as_str(), None)).await.map_err(failed)?;
    let inherited =
        stored.kvs().first().map(|entry| serde_json::from_slice::<Ledger>(entry.value())).transpose();
    let inherited = inherited.map_err(|_| {
        Obstacle::Fatal(format!(
            "{} in etcd is not from this version of tpurun: choose another --rdzv-id",
            keys.ledger
        ))
    })?;

    let ttl = Duration::from_secs(lease.ttl().unsigned_abs());
    let ((prolong, until), (save, to_save)) = (watch::channel(asked + ttl), watch::channel(None));
    let (confirm, saved) = mpsc::unbounded_channel();
    let serving = site.become_coordinator(inherited, Some(Lease { until, save, saved }))?;
    let session =
        Session { access: access.clone(), client: Some(client), turn: site.tries, lease: lease.id() };
    site.coordinator = Some(tokio::spawn(async move {
        let (mut renewing, mut writing) = (session.clone(), session);
        let work = async {
            tokio::join!(serving, writing.keep_ledger(&keys, to_save, confirm, &prolong));
        };
        tokio::select! { () = work => {}, () = renewing.renew(ttl, &prolong) => {} }
        // Spares a successor the wait. If this fails, the lease ends by itself.
        let _ = writing.call(async |mut client, lease| client.lease_revoke(lease).await).await;
    }));
    site.join_own(contact).await
}

/// A lease, and a client that moves on to the next endpoint after any error.
#[derive(Clone)]
struct Session {
    access: EtcdAccess,
    client: Option<Client>,
    turn: usize,
    lease: i64,
}

impl Session {
    async fn call<T, F: Future<Output = Result<T, Error>>>(
        &mut self,
        request: impl FnOnce(Client, i64) -> F,
    ) -> Result<T, Error> {
        let client = match self.client.take() {
            Some(client) => client,
            None => {
                self.turn += 1;
                self.access.client(self.turn).await?
            }
        };
        let answer = self.access.within(request(client.clone(), self.lease)).await;
        self.client = answer.is_ok().then_some(client);
        answer
    }

    /// Never returns. The lease counts from when a request was sent, so it ends here before it does in etcd.
    async fn renew(&mut self, ttl: Duration, until: &watch::Sender<Instant>) {
        // One endpoint that hangs must leave time to try the others.
        self.access.request_timeout = self.access.request_timeout.min(ttl / 4);
        loop {
            let asked = Instant::now();
            let outcome =
                self.call(async |mut client, lease| client.lease_keep_alive(lease).await.map(drop)).await;
            let lapsed = Instant::now() >= *until.borrow();
            match &outcome {
                Ok(()) if !lapsed => _ = until.send_replace(asked + ttl),
                Err(Error::LeaseKeepAliveError(text)) if text.contains("not found") => {
                    _ = until.send_replace(asked)
                }
                Ok(()) => {}
                Err(error) => tracing::debug!("cannot renew the lease: {error}"),
            }
            sleep(if outcome.is_ok() { ttl / 10 } else { RETRY_PAUSE }).await;
        }
    }

    /// Writes each ledger, but only while the lease is ours. Returns when the coordinator has no more.
    async fn keep_ledger(
        &mut self,
        keys: &Keys,
        mut ledgers: watch::Receiver<Option<Ledger>>,
        saved: mpsc::UnboundedSender<u32>,
        until: &watch::Sender<Instant>,
    ) {
        while ledgers.changed().await.is_ok() {
            let Some(ledger) = ledgers.borrow_and_update().clone() else { continue };
            let value = serde_json::to_vec(&ledger).unwrap_or_default();
            let is_last = ledger.verdict.is_some();
            while Instant::now() < *until.borrow() {
                let value = value.clone();
                let write = |mut client: Client, lease| async move {
                    let expiry =
                        if is_last { client.lease_grant(VERDICT_TTL_SECONDS, None).await?.id() } else { 0 };
                    let put =
                        TxnOp::put(keys.ledger.as_str(), value, Some(PutOptions::new().with_lease(expiry)));
                    let ours = Compare::lease(keys.coordinator.as_str(), CompareOp::Equal, lease);
                    client.txn(Txn::new().when([ours]).and_then([put])).await
                };
                match self.call(write).await {
                    Ok(answer) if answer.succeeded() => {
                        let _ = saved.send(ledger.attempts);
                        break;
                    }
                    Ok(_) => _ = until.send_replace(Instant::now()),
                    Err(_) => sleep(RETRY_PAUSE).await,
                }
            }
        }
    }
}

impl EtcdAccess {
    async fn within<T>(&self, request: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        timeout(self.request_timeout, request)
            .await
            .unwrap_or_else(|_| Err(Error::IoError(std::io::Error::other("no answer"))))
    }
}
