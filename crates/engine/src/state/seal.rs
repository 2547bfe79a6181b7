//! Encryption of what must not be readable where it is stored. `docs/internals/format.md` has the form.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::SystemRandom;
use sandbank_api::{Error, ErrorCode, Result, Secret};
use serde::Serialize;
use serde::de::DeserializeOwned;

const VERSION: &str = "1\n";

/// Seals one kind of document.
pub struct Seal {
    kind: &'static str,
    key: LessSafeKey,
}

impl Seal {
    pub fn new(kind: &'static str, secret: &Secret) -> Result<Self> {
        let key = blake3::derive_key(&format!("sandbank {kind}s"), secret.expose().as_bytes());
        let key =
            UnboundKey::new(&CHACHA20_POLY1305, &key).map_err(|_| Error::internal("a bad key"))?;
        Ok(Self { kind, key: LessSafeKey::new(key) })
    }

    fn label(&self) -> String {
        format!("sandbank-{} ", self.kind)
    }

    /// It opens only for the same `id`.
    pub fn close(&self, id: &str, document: &impl Serialize) -> Result<Vec<u8>> {
        let failed = |_| Error::internal(format!("cannot encrypt a {}", self.kind));
        let nonce: [u8; NONCE_LEN] =
            ring::rand::generate(&SystemRandom::new()).map_err(failed)?.expose();
        let mut body = serde_json::to_vec(document).map_err(std::io::Error::from)?;
        let once = Nonce::assume_unique_for_key(nonce);
        self.key.seal_in_place_append_tag(once, Aad::from(id), &mut body).map_err(failed)?;
        Ok([self.label().as_bytes(), VERSION.as_bytes(), &nonce, &body].concat())
    }

    /// `None` if it is damaged, or was sealed with another key.
    pub fn open<T: DeserializeOwned>(&self, id: &str, bytes: &[u8]) -> Result<Option<T>> {
        let Some(rest) = bytes.strip_prefix(self.label().as_bytes()) else { return Ok(None) };
        let rest = rest.strip_prefix(VERSION.as_bytes()).ok_or_else(|| {
            let kind = self.kind;
            let message = format!("the {kind} of {id} has a version above 1; upgrade Sandbank");
            Error::new(ErrorCode::Unsupported, message)
        })?;
        Ok(rest.split_first_chunk().and_then(|(nonce, body)| {
            let (once, mut body) = (Nonce::assume_unique_for_key(*nonce), body.to_vec());
            serde_json::from_slice(self.key.open_in_place(once, Aad::from(id), &mut body).ok()?)
                .ok()
        }))
    }
}
