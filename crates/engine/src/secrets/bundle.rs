//! Lists of certificates, in the forms that programs read.

use std::sync::LazyLock;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

pub type Certificate = CertificateDer<'static>;

/// What the server's machine trusts. Many images have no list of their own.
pub static OF_THE_HOST: LazyLock<Vec<Certificate>> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs);

pub fn from_pem(text: &[u8]) -> Vec<Certificate> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    // One that is malformed would make programs refuse the whole list.
    let is_sound = |one: &Certificate| RootCertStore::empty().add(one.clone()).is_ok();
    CertificateDer::pem_slice_iter(text).map_while(Result::ok).filter(is_sound).collect()
}

pub fn to_pem(certificates: &[&Certificate]) -> Vec<u8> {
    let mut text = String::new();
    for certificate in certificates {
        text += "-----BEGIN CERTIFICATE-----\n";
        for line in certificate.chunks(48) {
            STANDARD.encode_string(line, &mut text);
            text.push('\n');
        }
        text += "-----END CERTIFICATE-----\n";
    }
    text.into()
}

/// Java's own key store, which every release reads with no password. Its numbers are big-endian.
pub fn to_jks(certificates: &[&Certificate]) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes()[..], text.as_bytes()].concat();
    let mut store = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (index, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&index.to_string()));
        // When it was added.
        store.extend(0_u64.to_be_bytes());
        store.extend(text("X.509"));
        store.extend((certificate.len() as u32).to_be_bytes());
        store.extend_from_slice(certificate);
    }
    // The checksum, for a program that gives the usual password. The phrase is part of the format.
    let mut sum = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    "changeit".encode_utf16().for_each(|unit| sum.update(&unit.to_be_bytes()));
    sum.update(b"Mighty Aphrodite");
    sum.update(&store);
    store.extend_from_slice(sum.finish().as_ref());
    store
}
