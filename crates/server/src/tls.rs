//! TLS for the server's port.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use sandbank_api::{Error, Result};
use tokio_rustls::TlsAcceptor;

use crate::config::Tls;

pub fn acceptor(files: &Tls) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(&files.certificate).and_then(Iterator::collect);
    let chain = chain.map_err(|error| unusable(&files.certificate, error))?;
    let key =
        PrivateKeyDer::from_pem_file(&files.key).map_err(|error| unusable(&files.key, error))?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| unusable(&files.certificate, error))?;
    Ok(Arc::new(config).into())
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds quickly")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn unusable(file: &Path, error: impl Display) -> Error {
    Error::invalid(format!("cannot use {} for TLS: {error}", file.display()))
}
