//! The certificate authority that sandboxes trust for their secrets' hosts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use p256::ecdsa::signature::Signer;
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, SerialNumber, date_time_ymd,
};
use rustls::crypto::ring::sign::any_ecdsa_type;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::sign::CertifiedKey;
use sandbank_api::{Error, Result, now_ms};

const DAY: Duration = Duration::from_secs(24 * 3600);
const CACHED_CERTIFICATES: usize = 1024;
/// RFC 5280's `ub-common-name`.
const LONGEST_COMMON_NAME: usize = 64;

pub struct Authority {
    issuer: Issuer<'static, SeededKey>,
    pem: String,
    der: Vec<u8>,
    issued: Mutex<HashMap<String, (Instant, Arc<CertifiedKey>)>>,
}

impl Authority {
    /// A seed always gives the same certificate, so it is all that a server needs to keep.
    pub fn from_seed(seed: &[u8; 32]) -> Result<Arc<Self>> {
        let secret = p256::ecdsa::SigningKey::from_slice(seed).map_err(failure)?;
        let key = SeededKey { public: secret.verifying_key().to_sec1_bytes(), secret };
        // Verifiers find an issuer by its name, so two servers must not share one.
        let tag: String = key.public[1..7].iter().map(|byte| format!("{byte:02x}")).collect();
        let mut params = CertificateParams::default();
        params.distinguished_name = subject(Some(&format!("Sandbank secrets {tag}")));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        params.not_before = date_time_ymd(2020, 1, 1);
        params.not_after = date_time_ymd(2120, 1, 1);
        let certificate = params.self_signed(&key).map_err(failure)?;
        Ok(Arc::new(Self {
            issuer: Issuer::new(params, key),
            pem: certificate.pem(),
            der: certificate.der().to_vec(),
            issued: Mutex::default(),
        }))
    }

    pub fn pem(&self) -> &str {
        &self.pem
    }

    pub fn der(&self) -> &[u8] {
        &self.der
    }

    pub(crate) fn certificate_for(&self, name: &str) -> Result<Arc<CertifiedKey>> {
        if let Some((made, certificate)) = self.issued.lock().get(name)
            && made.elapsed() < DAY
        {
            return Ok(Arc::clone(certificate));
        }
        let certificate = Arc::new(self.issue(name)?);
        let mut issued = self.issued.lock();
        if issued.len() >= CACHED_CERTIFICATES {
            issued.clear();
        }
        issued.insert(name.to_owned(), (Instant::now(), Arc::clone(&certificate)));
        Ok(certificate)
    }

    fn issue(&self, name: &str) -> Result<CertifiedKey> {
        let now = date_time_ymd(1970, 1, 1) + Duration::from_millis(now_ms());
        let mut params = CertificateParams::new([name.to_owned()]).map_err(failure)?;
        params.distinguished_name = subject((name.len() <= LONGEST_COMMON_NAME).then_some(name));
        params.serial_number = Some(SerialNumber::from(getrandom::u64().map_err(failure)?));
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        // The cache's clock stops while the host is suspended, so this is well over a day.
        (params.not_before, params.not_after) = (now - DAY, now + 90 * DAY);
        let key = KeyPair::generate().map_err(failure)?;
        let certificate = params.signed_by(&key, &self.issuer).map_err(failure)?;
        let key = any_ecdsa_type(&PrivatePkcs8KeyDer::from(key.serialize_der()).into());
        Ok(CertifiedKey::new(vec![certificate.der().clone()], key.map_err(failure)?))
    }
}

fn subject(common_name: Option<&str>) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::OrganizationName, "Sandbank");
    if let Some(name) = common_name {
        subject.push(DnType::CommonName, name);
    }
    subject
}

fn failure(cause: impl std::fmt::Display) -> Error {
    Error::internal(format!("cannot make a certificate: {cause}"))
}

/// ring can neither derive a key from a seed nor sign the same way twice (RFC 6979).
struct SeededKey {
    secret: p256::ecdsa::SigningKey,
    public: Box<[u8]>,
}

impl rcgen::PublicKeyData for SeededKey {
    fn der_bytes(&self) -> &[u8] {
        &self.public
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl rcgen::SigningKey for SeededKey {
    fn sign(&self, message: &[u8]) -> std::result::Result<Vec<u8>, rcgen::Error> {
        let signature: p256::ecdsa::Signature = self.secret.sign(message);
        Ok(signature.to_der().as_bytes().to_vec())
    }
}

#[cfg(test)]
mod tests {
    use rustls::RootCertStore;
    use rustls::client::verify_server_cert_signed_by_trust_anchor as verify;
    use rustls::client::verify_server_name;
    use rustls::pki_types::UnixTime;
    use rustls::server::ParsedCertificate;

    use super::*;

    #[test]
    fn a_seed_gives_one_authority_whose_certificates_webpki_accepts() {
        let [one, again, other] = [1, 1, 2].map(|byte| Authority::from_seed(&[byte; 32]).unwrap());
        assert_eq!(one.pem(), again.pem());
        let algorithms = crate::inject::trust::provider().signature_verification_algorithms;
        for name in ["api.test".to_owned(), format!("{0}.{0}.test", "a".repeat(60))] {
            let issued = one.certificate_for(&name).unwrap();
            let leaf = ParsedCertificate::try_from(&issued.cert[0]).unwrap();
            verify_server_name(&leaf, &name.try_into().unwrap()).unwrap();
            for (root, is_trusted) in [(&again, true), (&other, false)] {
                let mut roots = RootCertStore::empty();
                roots.add(root.der().into()).unwrap();
                let verdict = verify(&leaf, &roots, &[], UnixTime::now(), algorithms.all);
                assert_eq!(verdict.is_ok(), is_trusted);
            }
        }
    }
}
