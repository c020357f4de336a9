//! Certificates: loading them, choosing one by SNI, and verifying a peer's.
//!
//! Kubernetes is written in Go, so a certificate must mean here what it means to Go's `crypto/x509`. webpki refuses
//! certificates that real clusters use (version 1, `CA:true` leaves), so the rules for a path are ours. DER is parsed
//! by the `asn1` crate, and the cryptography is aws-lc's.

mod alt_name;
mod anchor;
mod client;
mod constraints;
mod crl;
mod extensions;
mod fingerprint;
mod hello;
mod info;
mod key_pair;
mod name;
mod path;
mod pem;
mod policy;
mod public_key;
mod rejected;
mod rejection;
mod roots;
mod schema;
mod selector;
mod server;
mod signature;
mod subject;
#[cfg(test)]
pub(crate) mod tests;
mod uri;
mod x509;

use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;
use rustls::{CipherSuite, NamedGroup};

pub use client::client_config;
pub(crate) use client::note_certificate_request;
pub(crate) use crl::{CrlInfo, RevocationList, Revocations};
pub(crate) use fingerprint::{fingerprints, raw_ecdsa_twin};
pub(crate) use hello::MAX_HELLO_BYTES;
pub use hello::{ClientHello, HelloOutcome, HelloParser};
pub use info::CertificateInfo;
pub use key_pair::KeyPair;
pub(crate) use pem::LoadError;
pub(crate) use rejected::RejectedCertificate;
pub(crate) use rejection::Rejection;
pub use roots::Roots;
pub(crate) use selector::{CertificateSelector, NameMap};
pub(crate) use server::{MinVersion, ServerTemplate, server_config};
pub use subject::Subject;

/// aws-lc, with AES-128-GCM first: it is the cheapest suite, and the one that Go prefers.
pub(crate) fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = rustls::crypto::aws_lc_rs::default_provider();
        // The first random byte takes a while to seed. That must not happen inside a handshake that is being timed.
        let _ = provider.secure_random.fill(&mut [0]);
        provider.cipher_suites.sort_by_key(|suite| {
            !matches!(
                suite.suite(),
                CipherSuite::TLS13_AES_128_GCM_SHA256
                    | CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256
                    | CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256
            )
        });
        // A server that lacks the first group may take the next one that we list, and P-384 costs many times the others.
        provider.kx_groups.sort_by_key(|group| group.name() == NamedGroup::secp384r1);
        Arc::new(provider)
    });
    PROVIDER.clone()
}
