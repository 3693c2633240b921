//! QUIC's settings, under mutual TLS from the job's secret.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{ClientConfig, ServerConfig, TransportConfig};
use tpu_dist_tls::Configs;

pub fn configs(secret: &[u8; 32]) -> Result<(ServerConfig, ClientConfig), Box<dyn Error + Send + Sync>> {
    let Configs { server, client } = tpu_dist_tls::mutual("tpu-dist control plane TLS key v1", secret)?;
    let transport = Arc::new(transport());
    let mut server = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(server)?));
    server.transport_config(transport.clone()).migration(false);
    let mut client = ClientConfig::new(Arc::new(QuicClientConfig::try_from(client)?));
    client.transport_config(transport);
    Ok((server, client))
}

fn transport() -> TransportConfig {
    let mut transport = TransportConfig::default();
    transport
        // A stopped rank may come back after any time. Heartbeats decide who is lost.
        .max_idle_timeout(None)
        // The default of 333 ms is for the internet, and makes one dropped first packet cost a second.
        .initial_rtt(Duration::from_millis(20))
        .mtu_discovery_config(None)
        // `Link::accept` allows one.
        .max_concurrent_bidi_streams(0u8.into())
        .max_concurrent_uni_streams(0u8.into())
        .datagram_receive_buffer_size(None);
    transport
}
