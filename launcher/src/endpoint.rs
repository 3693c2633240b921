//! Hosts and ports as people write them.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use anyhow::{Context, Result, ensure};

const MAX_HOST_BYTES: usize = 255;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    /// A name or an address, without brackets.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    /// Reads `host`, `host:port`, `[::1]:port`, `[::1]` or `::1`.
    pub fn parse(text: &str, default_port: u16) -> Result<Self> {
        let text = text.trim();
        ensure!(
            !text.contains('@'),
            "an address takes no login: for etcd, give user and password_file in --rdzv-conf"
        );
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !text.ends_with(']') && text.parse::<Ipv6Addr>().is_err() => (
                host,
                port.trim()
                    .parse()
                    .ok()
                    .with_context(|| format!("the port in {text:?} is not a number from 0 to 65535"))?,
            ),
            _ => (text, default_port),
        };
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let is_name = (1..=MAX_HOST_BYTES).contains(&host.len())
            && host.chars().all(|c| c.is_alphanumeric() || "._-".contains(c));
        ensure!(
            is_name || host.parse::<Ipv6Addr>().is_ok(),
            "{text:?} is not HOST, HOST:PORT or [IPV6]:PORT"
        );
        Ok(Self { host: host.to_owned(), port })
    }

    /// The address, if it takes no lookup. `0.0.0.0` and `::` mean this host.
    fn literal(&self) -> Option<IpAddr> {
        match self.host.parse::<IpAddr>() {
            Ok(addr) if !addr.is_unspecified() => Some(addr),
            Ok(IpAddr::V6(_)) => Some(Ipv6Addr::LOCALHOST.into()),
            Ok(IpAddr::V4(_)) => Some(Ipv4Addr::LOCALHOST.into()),
            Err(_) => self.host.eq_ignore_ascii_case("localhost").then_some(Ipv4Addr::LOCALHOST.into()),
        }
    }

    pub fn is_loopback(&self) -> bool {
        self.literal().is_some_and(|addr| addr.is_loopback())
    }

    /// Its addresses, IPv4 first, as torch-tpu can use no others.
    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        if let Some(addr) = self.literal() {
            return Ok(vec![SocketAddr::new(addr, self.port)]);
        }
        let found = tokio::net::lookup_host((self.host.as_str(), self.port)).await;
        let mut addrs: Vec<_> = found.map_err(|_| io::Error::other("the name does not resolve"))?.collect();
        addrs.sort_by_key(SocketAddr::is_ipv6);
        Ok(addrs)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// This host's address on the way to `target`. Connecting a UDP socket sends nothing.
pub fn source_for(target: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(target)?;
    Ok(socket.local_addr()?.ip().to_canonical())
}

/// Whether `addr` means nothing without the name of its interface, as a link-local IPv6 address does.
pub fn needs_interface(addr: IpAddr) -> bool {
    matches!(addr, IpAddr::V6(v6) if v6.is_unicast_link_local())
}

/// Whether `addr` is one of this host's.
pub fn is_local(addr: SocketAddr) -> bool {
    addr.ip().is_loopback() || source_for(addr).is_ok_and(|source| source == addr.ip())
}

#[cfg(test)]
mod tests {
    use super::Endpoint;

    #[test]
    fn endpoints_parse() {
        for (text, shown) in [
            ("a.b-c", "a.b-c:7"),
            (" 10.0.0.1:80 ", "10.0.0.1:80"),
            ("[::1]:80", "[::1]:80"),
            ("[::1]", "[::1]:7"),
            ("fd00::1:80", "[fd00::1:80]:7"),
        ] {
            assert_eq!(Endpoint::parse(text, 7).unwrap().to_string(), shown);
        }
        for text in ["", ":80", "a:", "a:65536", "a b", "[::1", "tcp://a:1", "a:b:1"] {
            assert!(Endpoint::parse(text, 7).is_err(), "{text}");
        }
    }
}
