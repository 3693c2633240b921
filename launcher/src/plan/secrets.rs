//! The job's token, and what is derived from it.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs::UTF_8;
use tpu_dist_settings::form::Text;
use tpu_dist_settings::{Env, Setting, vars};

const MAX_SECRET_BYTES: usize = 64 << 10;
/// Whoever can connect may test guesses offline, so a short token protects nothing.
const MIN_TOKEN_BYTES: usize = 16;

/// The key behind every attempt's secret, together with a random number that only travels over TLS.
#[derive(Clone)]
pub struct JobKey {
    key: [u8; 32],
    pub from_token: bool,
}

impl JobKey {
    pub fn read(file: Option<&Path>, env: &Env) -> Result<Self> {
        let file = file.or(env.path(vars::TPU_DIST_TOKEN_FILE));
        // A bare word may be the token itself, given in the wrong place.
        let is_stray_token = |file: &Path| {
            !file.exists()
                && file.extension().is_none()
                && file.components().count() == 1
                && file.as_os_str().len() >= MIN_TOKEN_BYTES
        };
        ensure!(
            !file.is_some_and(is_stray_token),
            "--token-file or TPU_DIST_TOKEN_FILE names no file: the token itself goes in TPU_DIST_TOKEN"
        );
        let token = read_secret(file, env, vars::TPU_DIST_TOKEN)?;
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

    /// With a token only its holders can connect. With none, the keys are new for this process.
    pub fn tls(&self) -> Result<tpu_dist_tls::Configs> {
        Ok(match self.from_token {
            true => tpu_dist_tls::mutual("tpurun TLS key v1", &self.key)?,
            false => tpu_dist_tls::anonymous()?,
        })
    }

    /// A key for one purpose, which reveals nothing about the others.
    pub fn derive(&self, purpose: &str, nonces: &[u8]) -> blake3::Hash {
        blake3::Hasher::new_keyed(&self.key).update(purpose.as_bytes()).update(&[0]).update(nonces).finalize()
    }
}

/// The secret in `file`, or else in `variable`, without the white space and marks that editors add.
pub fn read_secret(file: Option<&Path>, env: &Env, variable: Setting<Text>) -> Result<Option<Vec<u8>>> {
    let Some(file) = file else { return Ok(env.get(variable)?.map(String::into_bytes)) };
    let bytes = crate::text::read_bounded(file, MAX_SECRET_BYTES)
        .with_context(|| format!("cannot read {}", file.display()))?;
    let (text, encoding, is_malformed) = UTF_8.decode(&bytes);
    // A key of random bytes is not text, and decoding would throw half of them away.
    let is_binary = is_malformed && encoding == UTF_8;
    let text = if is_binary { &bytes } else { text.trim_end_matches(char::REPLACEMENT_CHARACTER).as_bytes() };
    ensure!(!text.trim_ascii().is_empty(), "{} is empty", file.display());
    Ok(Some(text.trim_ascii().to_vec()))
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("the kernel gave no random bytes: {error}"))?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_the_same_however_an_editor_saved_it_and_a_binary_one_keeps_its_bytes() {
        let read = |bytes: &[u8]| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, bytes).unwrap();
            read_secret(Some(file.path()), &Env::default(), vars::TPU_DIST_TOKEN).unwrap().unwrap()
        };
        let saved = "\u{feff}pässword\r\n";
        let little: Vec<_> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<_> = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let appended_to = [&little[..], b"\n"].concat();
        for bytes in [saved.as_bytes(), &little, &big, &appended_to, "pässword".as_bytes()] {
            assert_eq!(read(bytes), "pässword".as_bytes());
        }
        assert_eq!(read(b"\x80\xc1key"), b"\x80\xc1key");
    }
}
