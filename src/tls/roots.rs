//! A bundle of trusted certificates.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use quick_cache::sync::Cache;
use rustls::pki_types::CertificateDer;

use super::anchor::TrustAnchor;
use super::extensions::KeyPurpose;
use super::x509::Certificate;
use super::{CertificateInfo, LoadError, Rejection, path, pem};

/// More than a pool has backends.
const MAX_VERIFIED_SERVERS: usize = 64;

/// A chain, and the host that it is for.
type Server = (Vec<Vec<u8>>, Option<String>);

pub struct Roots {
    anchors: Vec<TrustAnchor>,
    skipped: Vec<LoadError>,
    /// From when each passed until it expires. Each exec has a handshake of its own, which shows the same chain again.
    verified: Cache<Server, RangeInclusive<SystemTime>>,
}

impl Roots {
    fn new(anchors: Vec<TrustAnchor>, skipped: Vec<LoadError>) -> Self {
        Self { anchors, skipped, verified: Cache::new(MAX_VERIFIED_SERVERS) }
    }

    pub fn load(path: &Path) -> Result<Self, LoadError> {
        Self::from_file(&pem::read(path)?, Some(path))
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, LoadError> {
        Self::from_file(bytes, None)
    }

    /// Parses a PEM bundle that is not ours to correct, such as an apiserver's list of client CAs. Skips each
    /// certificate that we cannot parse or verify with, and returns how many those were. The result may be empty.
    pub fn parse_usable(text: &str) -> (Self, usize) {
        let is_usable =
            |der: &CertificateDer<'_>| Certificate::parse(der).is_ok_and(|parsed| parsed.key.is_supported());
        let all = pem::unchecked_certificates(text);
        let total = all.len();
        let roots: Vec<_> =
            all.into_iter().flatten().filter(is_usable).filter_map(|der| TrustAnchor::new(der, None)).collect();
        let skipped = total - roots.len();
        (Self::new(roots, Vec::new()), skipped)
    }

    /// The CAs that the operating system trusts. May be empty.
    pub fn system() -> Self {
        let found = rustls_native_certs::load_native_certs().certs;
        Self::new(found.into_iter().filter_map(|der| TrustAnchor::new(der, None)).collect(), Vec::new())
    }

    /// Skips the certificates that cannot be parsed, as Go's `CertPool.AppendCertsFromPEM` does, unless that is all of them.
    fn from_file(bytes: &[u8], file: Option<&Path>) -> Result<Self, LoadError> {
        let (mut anchors, mut skipped) = (Vec::new(), Vec::new());
        for certificate in pem::certificates_or_errors(bytes).map_err(|error| error.in_file(file))? {
            match certificate {
                Ok(der) => anchors.extend(TrustAnchor::new(der, file)),
                Err(error) => skipped.push(error.in_file(file)),
            }
        }
        match skipped.first() {
            Some(error) if anchors.is_empty() => Err(error.clone()),
            _ => Ok(Self::new(anchors, skipped)),
        }
    }

    /// Why each of the file's certificates that is not in the bundle was left out.
    pub fn skipped(&self) -> &[LoadError] {
        &self.skipped
    }

    /// Verifies a client's chain, leaf first, as the apiserver does. Returns when it stops being valid.
    pub fn verify_client(&self, chain: &[CertificateDer<'_>], now: SystemTime) -> Result<SystemTime, Rejection> {
        let (leaf, intermediates) = chain.split_first().ok_or(Rejection::Malformed("it is missing"))?;
        path::verify(&self.anchors, leaf, intermediates, KeyPurpose::ClientAuth, now)
    }

    /// Verifies a server's chain as kubectl does. `host` is a name or an address; with `None` it is not checked.
    pub fn verify_server(
        &self,
        chain: &[CertificateDer<'_>],
        host: Option<&str>,
        now: SystemTime,
    ) -> Result<SystemTime, Rejection> {
        let (leaf, intermediates) = chain.split_first().ok_or(Rejection::Malformed("it is missing"))?;
        let server = (chain.iter().map(|der| der.to_vec()).collect(), host.map(str::to_owned));
        if let Some(valid) = self.verified.get(&server).filter(|valid| valid.contains(&now)) {
            return Ok(*valid.end());
        }
        let valid_until = path::verify(&self.anchors, leaf, intermediates, KeyPurpose::ServerAuth, now)?;
        let leaf = Certificate::parse(leaf)?;
        if let Some(host) = host.filter(|host| !leaf.is_for(host)) {
            return Err(Rejection::NameMismatch { expected: host.to_owned(), names: leaf.names() });
        }
        self.verified.insert(server, now..=valid_until);
        Ok(valid_until)
    }

    /// Whether this bundle holds each of the other's certificates.
    pub fn covers(&self, other: &Self) -> bool {
        other.anchors.iter().all(|root| self.contains(&root.der))
    }

    pub fn certificates(&self) -> impl Iterator<Item = &Arc<CertificateInfo>> {
        self.anchors.iter().map(|root| &root.info)
    }

    /// Each certificate, with `unused` set unless its expiry would break something: a verified path has ended at it or
    /// it is the last of the bundle to expire, and the bundle holds no renewal of it.
    pub fn certificates_by_use(&self) -> impl Iterator<Item = Arc<CertificateInfo>> {
        let last = self.anchors.iter().max_by_key(|root| root.info.not_after).map(|root| &root.der);
        self.anchors.iter().map(move |root| {
            let was_used = || self.anchors.iter().any(|old| root.renews(old) && old.is_used()) || root.is_used();
            let is_renewed = || self.anchors.iter().any(|new| new.renews(root));
            if Some(&root.der) == last || (was_used() && !is_renewed()) {
                root.info.clone()
            } else {
                Arc::new(CertificateInfo { unused: true, ..CertificateInfo::clone(&root.info) })
            }
        })
    }

    fn contains(&self, der: &[u8]) -> bool {
        self.anchors.iter().any(|root| *root.der == *der)
    }

    pub(super) fn all_der(&self) -> impl Iterator<Item = &[u8]> {
        self.anchors.iter().map(|root| &*root.der)
    }

    pub(super) fn subjects(&self) -> impl Iterator<Item = &[u8]> {
        self.anchors.iter().map(|root| &*root.subject)
    }
}

impl PartialEq for Roots {
    fn eq(&self, other: &Self) -> bool {
        self.covers(other) && other.covers(self)
    }
}

impl fmt::Debug for Roots {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.certificates().map(|info| &info.subject)).finish()
    }
}
