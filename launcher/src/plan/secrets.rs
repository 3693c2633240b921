//! The job's token, and what is derived from it.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use crate::discovery::Env;

const MAX_SECRET_BYTES: usize = 64 << 10;
/// Whoever can connect may test guesses offline, so a short token protects nothing.
const MIN_TOKEN_BYTES: usize = 16;

/// The key behind every handshake and every attempt's secret. Without a token it is public.
#[derive(Clone)]
pub struct JobKey {
    key: [u8; 32],
    pub from_token: bool,
}

impl JobKey {
    pub fn read(file: Option<&Path>, env: &Env) -> Result<Self> {
        let file = file.or(env.get("TPU_DIST_TOKEN_FILE").map(Path::new));
        let token = read_secret(file, env, "TPU_DIST_TOKEN")?;
        ensure!(
            token.as_ref().is_none_or(|token| token.len() >= MIN_TOKEN_BYTES),
            "the job token has fewer than {MIN_TOKEN_BYTES} characters: make one with `openssl rand -hex 32`"
        );
        Ok(Self::new(token.as_deref()))
    }

    pub fn new(token: Option<&[u8]>) -> Self {
        Self {
            key: blake3::derive_key("tpurun job key", token.unwrap_or_default()),
            from_token: token.is_some(),
        }
    }

    /// A key for one purpose, which reveals nothing about the others.
    pub fn derive(&self, purpose: &str, nonces: &[u8]) -> blake3::Hash {
        blake3::Hasher::new_keyed(&self.key).update(purpose.as_bytes()).update(&[0]).update(nonces).finalize()
    }
}

/// The secret in `file`, or else in `variable`, without the white space and marks that editors add.
pub fn read_secret(file: Option<&Path>, env: &Env, variable: &str) -> Result<Option<Vec<u8>>> {
    let Some(file) = file else { return Ok(env.get(variable).map(|text| text.trim().into())) };
    let bytes = crate::text::read_bounded(file, MAX_SECRET_BYTES)
        .with_context(|| format!("cannot read {}", file.display()))?;
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes[2..].chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect();
        String::from_utf16(&units).map_or_else(|_| bytes.clone(), String::into_bytes)
    };
    let text = match bytes[..] {
        [0xef, 0xbb, 0xbf, ..] => bytes[3..].to_vec(),
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => bytes.clone(),
    };
    ensure!(!text.trim_ascii().is_empty(), "{} is empty", file.display());
    Ok(Some(text.trim_ascii().to_vec()))
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("the kernel gave no random bytes: {error}"))?;
    Ok(bytes)
}
