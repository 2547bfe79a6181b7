//! Which sites the server trusts with a secret.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use sandbank_api::{Error, Result};

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds quickly")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// The system's authorities, and those of the config's `ca_file`.
pub struct Trust {
    listed: Vec<CertificateDer<'static>>,
    /// Made on first use, since reading the system's authorities would slow every start.
    config: OnceLock<Result<ClientConfig>>,
}

impl Trust {
    pub fn new(ca_file: Option<&Path>) -> Result<Self> {
        let listed = ca_file.map(read).transpose()?.unwrap_or_default();
        Ok(Self { listed, config: OnceLock::new() })
    }

    pub fn client_config(&self) -> Result<ClientConfig> {
        self.config.get_or_init(|| self.make_config()).clone()
    }

    fn make_config(&self) -> Result<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots.add_parsable_certificates(self.listed.iter().cloned());
        let provider = provider();
        let standard =
            WebPkiServerVerifier::builder_with_provider(roots.into(), Arc::clone(&provider))
                .build()
                .map_err(|_| Error::invalid("the host has no CA certificates"))?;
        let verifier = Verifier { standard, listed: self.listed.clone() };
        Ok(ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::internal(error.to_string()))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth())
    }
}

fn read(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let unusable = |cause: &dyn std::fmt::Display| {
        Error::invalid(format!("cannot use {}: {cause}", path.display()))
    };
    let text = std::fs::read(path).map_err(|error| unusable(&error))?;
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(text)
        .collect::<std::result::Result<_, _>>()
        .map_err(|error| unusable(&error))?;
    if RootCertStore::empty().add_parsable_certificates(certificates.iter().cloned()).0 == 0 {
        return Err(unusable(&"it holds no certificate in PEM form"));
    }
    Ok(certificates)
}

/// webpki, but a site may also show a certificate that is itself in `ca_file`. `openssl req -x509`
/// marks a self-signed certificate as an authority, which webpki refuses from a site.
#[derive(Debug)]
struct Verifier {
    standard: Arc<WebPkiServerVerifier>,
    listed: Vec<CertificateDer<'static>>,
}

type Verdict<T> = std::result::Result<T, rustls::Error>;

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        match self.standard.verify_server_cert(leaf, chain, name, ocsp, now) {
            // webpki has checked the dates by then, and those have errors of their own.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                if self.listed.iter().any(|listed| listed == leaf) =>
            {
                verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        self.standard.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        self.standard.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

    use super::*;

    #[test]
    fn a_listed_self_signed_certificate_counts_for_its_names_and_dates() {
        let [good, expired, unlisted] = [4000, 2001, 4000].map(|year| {
            let mut params = CertificateParams::new(["a.test".to_owned()]).unwrap();
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params.not_after = date_time_ymd(year, 1, 1);
            params.self_signed(&KeyPair::generate().unwrap()).unwrap().der().clone()
        });
        let listed = vec![good.clone(), expired.clone()];
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(listed.clone());
        let standard = WebPkiServerVerifier::builder_with_provider(roots.into(), provider());
        let verifier = Verifier { standard: standard.build().unwrap(), listed };
        let accepts = |leaf, name: &'static str| {
            let name = name.try_into().unwrap();
            verifier.verify_server_cert(leaf, &[], &name, &[], UnixTime::now()).is_ok()
        };
        assert!(accepts(&good, "a.test") && !accepts(&good, "b.test"));
        assert!(!accepts(&expired, "a.test") && !accepts(&unlisted, "a.test"));
    }
}
