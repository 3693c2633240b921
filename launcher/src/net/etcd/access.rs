//! Where etcd is, and the credentials for it.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use etcd_client::{Certificate, Client, ConnectOptions, Error, Identity, TlsOptions};

use crate::endpoint::Endpoint;
use crate::net::link::Obstacle;
use crate::plan::{Conf, EtcdConf};
use crate::text::{list, read_bounded};

const ETCD_PORT: u16 = 2379;
const MAX_PEM_BYTES: usize = 1 << 20;
/// gRPC's INVALID_ARGUMENT, PERMISSION_DENIED, UNIMPLEMENTED and UNAUTHENTICATED.
const FINAL_CODES: [i32; 4] = [3, 7, 12, 16];

#[derive(Clone)]
pub struct EtcdAccess {
    endpoints: Vec<Endpoint>,
    tls: Option<TlsOptions>,
    login: Option<(String, String)>,
    pub(super) prefix: String,
    pub(super) ttl: Duration,
    pub(super) request_timeout: Duration,
}

impl EtcdAccess {
    pub fn new(endpoints: &str, conf: &Conf, password: Option<Vec<u8>>) -> Result<Self> {
        let etcd = &conf.etcd;
        let has_files = etcd.ca_cert.is_some() || etcd.cert.is_some();
        let https = etcd.https.unwrap_or(has_files || endpoints.contains("https://"));
        ensure!(
            if https {
                !endpoints.contains("http://")
            } else {
                !has_files && !endpoints.contains("https://")
            },
            "--rdzv-endpoint and --rdzv-conf ask for both http and https: certificates need protocol=https"
        );
        let parse = |text: &str| {
            let bare = text
                .trim()
                .trim_start_matches("https://")
                .trim_start_matches("http://")
                .trim_end_matches('/');
            Endpoint::parse(bare, ETCD_PORT).context("--rdzv-endpoint")
        };
        let login = match (&etcd.user, password) {
            (Some(user), Some(password)) => {
                Some((user.clone(), String::from_utf8(password).context("the etcd password is not text")?))
            }
            (Some(_), None) => bail!("--rdzv-conf user needs password_file=FILE or TPU_DIST_ETCD_PASSWORD"),
            (None, Some(_)) => bail!("an etcd password needs --rdzv-conf user=NAME"),
            (None, None) => None,
        };
        Ok(Self {
            endpoints: endpoints.split(',').map(parse).collect::<Result<_>>()?,
            tls: https.then(|| tls(etcd)).transpose()?,
            login,
            prefix: etcd.prefix.as_deref().unwrap_or("/tpurun").trim_end_matches('/').to_owned(),
            ttl: etcd.ttl.unwrap_or(conf.keep_alive_timeout()),
            request_timeout: conf.heartbeat_timeout,
        })
    }

    pub(super) fn endpoint(&self, turn: usize) -> &Endpoint {
        &self.endpoints[turn % self.endpoints.len()]
    }

    /// A client of one endpoint, with a fresh login: etcd forgets its tokens when it restarts.
    pub(super) async fn client(&self, turn: usize) -> Result<Client, Error> {
        let mut options = ConnectOptions::new().with_require_leader(true);
        if let Some((user, password)) = &self.login {
            options = options.with_user(user, password);
        }
        if let Some(tls) = &self.tls {
            // Named outright, as the brackets of an IPv6 address are no part of a certificate's name.
            options = options.with_tls(tls.clone().domain_name(&self.endpoint(turn).host));
        }
        let url = format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.endpoint(turn));
        self.within(Client::connect([url], Some(options))).await
    }

    pub(super) fn obstacle(&self, endpoint: &Endpoint, error: &Error) -> Obstacle {
        let root = |error: &(dyn std::error::Error + 'static)| {
            let deepest = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
            deepest.to_string().split(" (os error").next().unwrap_or_default().to_owned()
        };
        let (text, is_final) = match error {
            Error::GRpcStatus(status) => {
                let text = std::error::Error::source(status).map_or(status.message().to_owned(), root);
                // A token is void after etcd restarts, and the next try gets a new one.
                let is_final =
                    FINAL_CODES.contains(&(status.code() as i32)) && !text.contains("invalid auth token");
                (text, is_final)
            }
            Error::TransportError(error) => (root(error), false),
            Error::IoError(error) => (error.to_string(), false),
            other => (other.to_string(), false),
        };
        if is_final || text.to_lowercase().contains("certificate") {
            return Obstacle::Fatal(format!(
                "cannot use etcd at {endpoint}: {text}. Check the user, password and certificates in --rdzv-conf"
            ));
        }
        Obstacle::Passing(format!("etcd at {endpoint} ({text})"))
    }
}

impl fmt::Display for EtcdAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "etcd at {}{}", list(&self.endpoints), if self.tls.is_some() { " over TLS" } else { "" })
    }
}

fn tls(conf: &EtcdConf) -> Result<TlsOptions> {
    let pem = |path: &PathBuf| {
        let bytes =
            read_bounded(path, MAX_PEM_BYTES).with_context(|| format!("cannot read {}", path.display()))?;
        let start = bytes.windows(10).position(|window| window == b"-----BEGIN");
        start
            .map(|start| bytes[start..].to_vec())
            .with_context(|| format!("{} is not a PEM file", path.display()))
    };
    let mut options = match &conf.ca_cert {
        Some(path) => TlsOptions::new().ca_certificate(Certificate::from_pem(pem(path)?)),
        None => TlsOptions::new().with_native_roots(),
    };
    if let Some((cert, key)) = conf.cert.as_ref().zip(conf.key.as_ref()) {
        options = options.identity(Identity::from_pem(pem(cert)?, pem(key)?));
    }
    Ok(options)
}
