//! `--rdzv-backend` and `--rdzv-conf`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::flags::Flags;

/// Thirty days: far beyond any timeout, and far below where sums of them would overflow.
const MAX_SECONDS: f64 = 30.0 * 86_400.0;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum BackendKind {
    Static,
    C10d,
    Etcd,
}

impl BackendKind {
    pub fn of(flags: &Flags) -> Result<Self> {
        match flags.rdzv_backend.as_deref() {
            _ if flags.standalone => Ok(Self::C10d),
            None | Some("static") => Ok(Self::Static),
            Some("c10d") => Ok(Self::C10d),
            Some("etcd" | "etcd-v2") => Ok(Self::Etcd),
            Some(other) => bail!("--rdzv-backend {other} is not supported: use static, c10d or etcd"),
        }
    }
}

/// The defaults are torchrun's, but for `close_timeout`, which here covers a few small messages.
#[derive(Debug, Clone)]
pub struct Conf {
    pub join_timeout: Duration,
    pub last_call: Duration,
    /// How long a host that is done keeps trying to tell the others.
    pub close_timeout: Duration,
    /// How long the endpoint may be out of reach.
    pub read_timeout: Option<Duration>,
    /// How long one try to connect, or one request to etcd, may take.
    pub heartbeat_timeout: Duration,
    pub keep_alive_interval: Duration,
    pub keep_alive_misses: u32,
    pub is_host: Option<bool>,
    pub etcd: EtcdConf,
}

#[derive(Debug, Clone, Default)]
pub struct EtcdConf {
    pub https: Option<bool>,
    pub prefix: Option<String>,
    pub ttl: Option<Duration>,
    pub ca_cert: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub user: Option<String>,
    pub password_file: Option<PathBuf>,
}

impl Conf {
    pub fn parse(text: &str, backend: BackendKind) -> Result<Self> {
        let mut conf = Self {
            join_timeout: Duration::from_secs(600),
            last_call: Duration::from_secs(30),
            close_timeout: Duration::from_secs(5),
            read_timeout: None,
            heartbeat_timeout: Duration::from_secs(5),
            keep_alive_interval: Duration::from_secs(5),
            keep_alive_misses: 3,
            is_host: None,
            etcd: EtcdConf::default(),
        };
        for pair in text.split(',').map(str::trim).filter(|pair| !pair.is_empty()) {
            let (key, value) =
                pair.split_once(['=', ':']).map_or((pair, ""), |(key, value)| (key.trim(), value.trim()));
            conf.set(key, value, backend).with_context(|| format!("--rdzv-conf {key}"))?;
        }
        ensure!(
            conf.etcd.cert.is_some() == conf.etcd.key.is_some(),
            "--rdzv-conf needs both cert and key, or neither"
        );
        Ok(conf)
    }

    fn set(&mut self, key: &str, value: &str, backend: BackendKind) -> Result<()> {
        ensure!(!value.is_empty(), "it needs a value, as in {key}=VALUE");
        let positive =
            || Some(seconds(value)?).filter(|time| !time.is_zero()).context("it must be more than 0");
        match (key, backend) {
            ("join_timeout" | "timeout", _) => self.join_timeout = positive()?,
            ("last_call_timeout", _) => self.last_call = seconds(value)?,
            ("close_timeout", _) => self.close_timeout = positive()?,
            ("read_timeout", _) => self.read_timeout = Some(positive()?),
            ("heartbeat_timeout", _) => self.heartbeat_timeout = positive()?,
            ("keep_alive_interval", _) => self.keep_alive_interval = positive()?,
            ("keep_alive_max_attempt", _) => {
                let misses = value.parse().ok().filter(|misses| (1..=1000).contains(misses));
                self.keep_alive_misses = misses.context("it must be a whole number from 1 to 1000")?;
            }
            ("is_host", BackendKind::C10d) => {
                self.is_host = Some(match value.to_lowercase().as_str() {
                    "1" | "true" | "t" | "yes" | "y" => true,
                    "0" | "false" | "f" | "no" | "n" => false,
                    _ => bail!("it must be true or false"),
                });
            }
            ("store_type", BackendKind::C10d) => {
                ensure!(value.eq_ignore_ascii_case("tcp"), "only tcp is supported")
            }
            ("protocol", BackendKind::Etcd) => {
                ensure!(matches!(value, "http" | "https"), "it must be http or https");
                self.etcd.https = Some(value == "https");
            }
            ("etcd_prefix" | "key_prefix", BackendKind::Etcd) => self.etcd.prefix = Some(value.to_owned()),
            ("ttl", BackendKind::Etcd) => self.etcd.ttl = Some(positive()?),
            ("cacert" | "ca_cert", BackendKind::Etcd) => self.etcd.ca_cert = Some(value.into()),
            ("cert" | "ssl_cert", BackendKind::Etcd) => self.etcd.cert = Some(value.into()),
            ("key" | "ssl_cert_key", BackendKind::Etcd) => self.etcd.key = Some(value.into()),
            ("user", BackendKind::Etcd) => self.etcd.user = Some(value.to_owned()),
            ("password_file", BackendKind::Etcd) => self.etcd.password_file = Some(value.into()),
            ("password", _) => {
                bail!("other users can read a command line: use password_file=FILE or TPU_DIST_ETCD_PASSWORD")
            }
            ("token", _) => {
                bail!("other users can read a command line: use --token-file FILE or TPU_DIST_TOKEN")
            }
            _ => {
                let (name, own_options) = match backend {
                    BackendKind::Static => ("static", ""),
                    BackendKind::C10d => ("c10d", ", is_host"),
                    BackendKind::Etcd => {
                        ("etcd", ", protocol, etcd_prefix, ttl, cacert, cert, key, user, password_file")
                    }
                };
                bail!(
                    "the {name} backend has no such option. It has join_timeout, last_call_timeout, close_timeout, \
                     read_timeout, heartbeat_timeout, keep_alive_interval, keep_alive_max_attempt{own_options}"
                )
            }
        }
        Ok(())
    }

    /// How long a host and the coordinator go without hearing each other before they part.
    pub fn keep_alive_timeout(&self) -> Duration {
        self.keep_alive_interval * self.keep_alive_misses
    }
}

pub fn seconds(text: &str) -> Result<Duration> {
    let number = text.trim().parse().ok().filter(|number| (0.0..=MAX_SECONDS).contains(number));
    number
        .map(Duration::from_secs_f64)
        .with_context(|| format!("{text:?} is not a number of seconds from 0 to {MAX_SECONDS}"))
}
