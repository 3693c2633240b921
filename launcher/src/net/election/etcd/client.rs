//! Requests to etcd, each with a deadline.

use std::time::Duration;

use etcd_client::{
    Certificate, Client, ConnectOptions, Error, Identity, KeyValue, LeaseGrantResponse, TlsOptions, Txn,
};
use tokio::time::timeout;

use crate::endpoint::Endpoint;
use crate::net::error::ConnectError;
use crate::plan::{EtcdAccess, EtcdTls};
use crate::text::io_error;

/// gRPC's INVALID_ARGUMENT, PERMISSION_DENIED, UNIMPLEMENTED and UNAUTHENTICATED.
const FINAL_CODES: [i32; 4] = [3, 7, 12, 16];

/// A client that moves on to the next endpoint after any error, with a fresh login: etcd forgets its tokens when
/// it restarts.
#[derive(Clone)]
pub struct Etcd {
    pub access: EtcdAccess,
    client: Option<Client>,
    turn: usize,
}

impl Etcd {
    pub fn new(access: EtcdAccess, turn: usize) -> Self {
        Self { access, client: None, turn }
    }

    pub async fn get(&mut self, key: &str) -> Result<Option<KeyValue>, Error> {
        self.call(async |mut client| Ok(client.get(key, None).await?.take_kvs().pop())).await
    }

    /// Whether the transaction's conditions held.
    pub async fn transact(&mut self, transaction: Txn) -> Result<bool, Error> {
        self.call(async |mut client| Ok(client.txn(transaction).await?.succeeded())).await
    }

    pub async fn grant(&mut self, ttl: Duration) -> Result<LeaseGrantResponse, Error> {
        self.call(async |mut client| client.lease_grant(ttl.as_secs_f64().ceil() as i64, None).await).await
    }

    pub async fn renew(&mut self, lease: i64) -> Result<(), Error> {
        self.call(async |mut client| client.lease_keep_alive(lease).await.map(drop)).await
    }

    pub async fn revoke(&mut self, lease: i64) -> Result<(), Error> {
        self.call(async |mut client| client.lease_revoke(lease).await.map(drop)).await
    }

    async fn call<T, F: Future<Output = Result<T, Error>>>(
        &mut self,
        request: impl FnOnce(Client) -> F,
    ) -> Result<T, Error> {
        let attempt = async {
            let client = match self.client.take() {
                Some(client) => client,
                None => within(&self.access, connect(&self.access, self.turn)).await?,
            };
            let answer = within(&self.access, request(client.clone())).await?;
            self.client = Some(client);
            Ok(answer)
        };
        attempt.await.inspect_err(|_| self.turn += 1)
    }
}

async fn within<T>(access: &EtcdAccess, request: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(access.request_timeout, request).await.map_err(|late| Error::IoError(late.into()))?
}

async fn connect(access: &EtcdAccess, turn: usize) -> Result<Client, Error> {
    let endpoint = access.endpoint(turn);
    let mut options = ConnectOptions::new().with_require_leader(true);
    if let Some((user, password)) = &access.login {
        options = options.with_user(user, password);
    }
    if let Some(tls) = &access.tls {
        // Named outright, as the brackets of an IPv6 address are no part of a certificate's name.
        options = options.with_tls(tls_options(tls).domain_name(&endpoint.host));
    }
    let scheme = if access.tls.is_some() { "https" } else { "http" };
    Client::connect([format!("{scheme}://{endpoint}")], Some(options)).await
}

fn tls_options(tls: &EtcdTls) -> TlsOptions {
    let options = match &tls.ca_cert {
        Some(pem) => TlsOptions::new().ca_certificate(Certificate::from_pem(pem)),
        None => TlsOptions::new().with_native_roots(),
    };
    match &tls.cert_and_key {
        Some((cert, key)) => options.identity(Identity::from_pem(cert, key)),
        None => options,
    }
}

/// The root cause's own words.
pub fn describe(error: &Error) -> String {
    let root = |error: &(dyn std::error::Error + 'static)| {
        let deepest = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        deepest.downcast_ref().map_or_else(|| deepest.to_string(), io_error)
    };
    match error {
        Error::GRpcStatus(status) => {
            std::error::Error::source(status).map_or(status.message().to_owned(), root)
        }
        Error::TransportError(error) => root(error),
        Error::IoError(error) => io_error(error),
        other => other.to_string(),
    }
}

pub fn classify(endpoint: &Endpoint, error: &Error) -> ConnectError {
    let text = describe(error);
    let is_refused =
        matches!(error, Error::GRpcStatus(status) if FINAL_CODES.contains(&(status.code() as i32)));
    // A token is void after etcd restarts, and the next try gets a new one.
    if is_refused && !text.contains("invalid auth token") || text.to_lowercase().contains("certificate") {
        return ConnectError::Fatal(format!(
            "cannot use etcd at {endpoint}: {text}. Check the user, password and certificates in --rdzv-conf"
        ));
    }
    ConnectError::Transient(format!("etcd at {endpoint} ({text})"))
}
