//! The digests that name an image's parts.

use std::fmt::{self, Display};
use std::io::{self, Write};

use ring::digest::{Context, SHA256, SHA512};
use sandbank_api::{Error, ErrorCode, Result, hex};
use serde::Deserialize;

use crate::quoted;

/// Well formed, and so safe in a URL or a path.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

pub fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        match text.split_once(':').map(|(algorithm, hex)| (algorithm, hex.len(), is_hex(hex))) {
            Some(("sha256", 64, true) | ("sha512", 128, true)) => Ok(Self(text)),
            _ => Err(Error::invalid(format!("{} is not a sha256 or sha512 digest", quoted(&text)))),
        }
    }
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(format!("sha256:{}", hex(ring::digest::digest(&SHA256, bytes).as_ref())))
    }

    pub fn algorithm(&self) -> &str {
        &self.0[..6]
    }

    pub fn hex(&self) -> &str {
        &self.0[7..]
    }

    pub fn short(&self) -> &str {
        &self.hex()[..12]
    }

    pub fn check(&self, bytes: &[u8]) -> Result<()> {
        let mut checker = Checker::new(self);
        checker.write_all(bytes)?;
        checker.finish()
    }
}

impl Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Takes the bytes that should have a digest.
pub struct Checker<'a> {
    expected: &'a Digest,
    context: Context,
    pub bytes: u64,
}

impl<'a> Checker<'a> {
    pub fn new(expected: &'a Digest) -> Self {
        let algorithm = if expected.algorithm() == "sha256" { &SHA256 } else { &SHA512 };
        Self { expected, context: Context::new(algorithm), bytes: 0 }
    }

    pub fn finish(self) -> Result<()> {
        let (expected, found) = (self.expected, hex(self.context.finish().as_ref()));
        if found == expected.hex() {
            return Ok(());
        }
        let message = format!("its digest is {}:{found}, not {expected}", expected.algorithm());
        Err(Error::new(ErrorCode::ChecksumMismatch, message))
    }
}

impl Write for Checker<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.context.update(bytes);
        self.bytes += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
