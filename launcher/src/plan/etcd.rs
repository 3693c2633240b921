//! Where etcd is, and the credentials for it.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::UTF_8;

use super::conf::{Conf, EtcdConf};
use crate::endpoint::Endpoint;
use crate::text::{list, read_bounded};

const ETCD_PORT: u16 = 2379;
const MAX_PEM_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct EtcdAccess {
    endpoints: Vec<Endpoint>,
    pub tls: Option<EtcdTls>,
    pub login: Option<(String, String)>,
    pub prefix: String,
    pub ttl: Duration,
    pub request_timeout: Duration,
}

/// PEM texts.
#[derive(Clone)]
pub struct EtcdTls {
    pub ca_cert: Option<String>,
    pub cert_and_key: Option<(String, String)>,
}

impl EtcdAccess {
    pub fn new(urls: &str, conf: &Conf, password: Option<Vec<u8>>) -> Result<Self> {
        let etcd = &conf.etcd;
        let has_files = etcd.ca_cert.is_some() || etcd.cert.is_some();
        let https = etcd.https.unwrap_or(has_files || urls.contains("https://"));
        ensure!(
            if https { !urls.contains("http://") } else { !has_files && !urls.contains("https://") },
            "--rdzv-endpoint and --rdzv-conf ask for both http and https: certificates need protocol=https"
        );
        let parse = |url: &str| {
            let bare =
                url.trim().trim_start_matches("https://").trim_start_matches("http://").trim_end_matches('/');
            Endpoint::parse(bare, ETCD_PORT).context("--rdzv-endpoint")
        };
        let endpoints: Vec<_> = urls.split(',').map(parse).collect::<Result<_>>()?;
        let login = match (&etcd.user, password) {
            (Some(user), Some(password)) => {
                Some((user.clone(), String::from_utf8(password).context("the etcd password is not text")?))
            }
            (Some(_), None) => bail!("--rdzv-conf user needs password_file=FILE or TPU_DIST_ETCD_PASSWORD"),
            (None, Some(_)) => bail!("an etcd password needs --rdzv-conf user=NAME"),
            (None, None) => None,
        };
        if let Some(remote) = endpoints.iter().find(|endpoint| !endpoint.is_loopback())
            && login.is_some()
            && !https
            && etcd.https.is_none()
        {
            bail!(
                "the etcd password would travel to {remote} unencrypted: add protocol=https to --rdzv-conf, or \
                 protocol=http to allow that"
            );
        }
        Ok(Self {
            endpoints,
            tls: https.then(|| EtcdTls::read(etcd)).transpose()?,
            login,
            prefix: etcd.prefix.as_deref().unwrap_or("/tpurun").trim_end_matches('/').to_owned(),
            ttl: etcd.ttl.unwrap_or(conf.keep_alive_timeout()),
            request_timeout: conf.heartbeat_timeout,
        })
    }

    /// The endpoints take turns.
    pub fn endpoint(&self, turn: usize) -> &Endpoint {
        &self.endpoints[turn % self.endpoints.len()]
    }
}

impl fmt::Display for EtcdAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "etcd at {}{}", list(&self.endpoints), if self.tls.is_some() { " over TLS" } else { "" })
    }
}

impl EtcdTls {
    fn read(conf: &EtcdConf) -> Result<Self> {
        let pem = |path: &PathBuf| {
            let bytes = read_bounded(path, MAX_PEM_BYTES)
                .with_context(|| format!("cannot read {}", path.display()))?;
            let text = UTF_8.decode(&bytes).0.trim().to_owned();
            ensure!(text.contains("-----BEGIN"), "{} is not a PEM file", path.display());
            Ok(text)
        };
        let (cert, key) = (conf.cert.as_ref().map(pem).transpose()?, conf.key.as_ref().map(pem).transpose()?);
        Ok(Self { ca_cert: conf.ca_cert.as_ref().map(pem).transpose()?, cert_and_key: cert.zip(key) })
    }
}
