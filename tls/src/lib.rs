//! The TLS 1.3 settings of every connection that leaves a machine: tpurun's, the fabric's and the control plane's.
//!
//! [`mutual`] lets in only the holders of a secret. [`anonymous`] lets in anyone, and only keeps listeners out.
//! Either way each connection agrees on keys of its own, so a capture stays unreadable even to someone who
//! learns the secret.
//!
//! ```
//! use std::sync::Arc;
//!
//! let configs = tpu_dist_tls::mutual("an example", &[7; 32])?;
//! let client = rustls::ClientConnection::new(Arc::new(configs.client), tpu_dist_tls::server_name())?;
//! assert!(client.is_handshaking());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod any_server;

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName};
use rustls::server::{VerifierBuilderError, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{CipherSuite, ClientConfig, RootCertStore, ServerConfig};

use any_server::AnyServer;

/// The name in every certificate.
pub const SERVER_NAME: &str = "tpu-dist";

/// What precedes the seed in the PKCS #8 form of an Ed25519 key (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// The settings of both ends.
#[derive(Debug, Clone)]
pub struct Configs {
    /// For the end that listens.
    pub server: ServerConfig,
    /// For the end that calls.
    pub client: ClientConfig,
}

/// Why the settings could not be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No key or certificate could be made.
    #[error("cannot make a TLS certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    /// rustls refuses the certificate or the settings.
    #[error("cannot set up TLS: {0}")]
    Settings(#[from] rustls::Error),
    /// rustls refuses the certificate as a root.
    #[error("cannot set up TLS: {0}")]
    Verifier(#[from] VerifierBuilderError),
}

/// [`SERVER_NAME`], as a client gives it to rustls.
pub fn server_name() -> ServerName<'static> {
    ServerName::try_from(SERVER_NAME).expect("the constant is a DNS name")
}

/// Both ends derive the same key from `secret`, sign themselves a certificate with it, and trust nothing else. So
/// only a holder of the secret can complete a handshake, from either end, and only for the same `purpose`.
pub fn mutual(purpose: &str, secret: &[u8; 32]) -> Result<Configs, Error> {
    let seed = PrivatePkcs8KeyDer::from([PKCS8_PREFIX, &blake3::derive_key(purpose, secret)].concat());
    let (certificate, key) =
        self_signed(&rcgen::KeyPair::from_pkcs8_der_and_sign_algo(&seed, &rcgen::PKCS_ED25519)?)?;
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone())?;
    let (roots, provider) = (Arc::new(roots), provider());

    let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
    let mut server = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier)
        .with_single_cert(vec![certificate.clone()], key.clone_key())?;
    server.send_tls13_tickets = 0;
    let client = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(roots)
        .with_client_auth_cert(vec![certificate], key)?;
    Ok(Configs { server, client })
}

/// For ends that share no secret yet. The server's key is new, and the client takes any.
pub fn anonymous() -> Result<Configs, Error> {
    let (certificate, key) = self_signed(&rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519)?)?;
    let provider = provider();
    let mut server = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)?;
    server.send_tls13_tickets = 0;
    let verifier = Arc::new(AnyServer(provider.signature_verification_algorithms));
    let client = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth();
    Ok(Configs { server, client })
}

fn self_signed(key: &rcgen::KeyPair) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), Error> {
    let certificate = rcgen::CertificateParams::new([SERVER_NAME.to_owned()])?.self_signed(key)?;
    Ok((certificate.der().clone(), PrivatePkcs8KeyDer::from(key.serialize_der()).into()))
}

fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but needs no CMake to build")]
    let mut provider = rustls::crypto::ring::default_provider();
    // These are the fastest, and as strong as the certificates' keys.
    provider.kx_groups = vec![rustls::crypto::ring::kx_group::X25519];
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    Arc::new(provider)
}
