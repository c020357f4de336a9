//! The search for a valid path from a peer's certificate to a trusted one, by the rules of Go's `x509.Verify`.

use std::time::SystemTime;

use rustls::pki_types::CertificateDer;

use super::extensions::Usage;
use super::signature::Algorithm;
use super::x509::Certificate;
use super::{Rejection, Roots, policy};

/// Go's limits. The peer chooses the intermediates, and could otherwise make the search exponential.
const MAX_SIGNATURES: usize = 100;
const MAX_NAME_COMPARISONS: usize = 250_000;

/// Returns the moment at which the path found stops being valid.
pub fn verify(
    roots: &Roots,
    leaf: &[u8],
    intermediates: &[CertificateDer<'_>],
    usage: Usage,
    now: SystemTime,
) -> Result<SystemTime, Rejection> {
    let leaf = Certificate::parse(leaf)?;
    let intermediates = intermediates.iter().map(|der| Certificate::parse(der)).collect::<Result<Vec<_>, _>>()?;
    check_alone(&leaf, now, || None)?;
    if roots.contains(leaf.der) {
        return check_whole(&[&leaf], usage);
    }
    let mut search = Search {
        roots,
        intermediates: &intermediates,
        usage,
        now,
        signatures_left: MAX_SIGNATURES,
        comparisons_left: MAX_NAME_COMPARISONS,
    };
    search.extend(&[&leaf])
}

struct Search<'a> {
    roots: &'a Roots,
    intermediates: &'a [Certificate<'a>],
    usage: Usage,
    now: SystemTime,
    signatures_left: usize,
    comparisons_left: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Root,
    Intermediate,
}

impl Search<'_> {
    /// Tries each certificate that bears the name of the issuer of the last one in `path`.
    fn extend(&mut self, path: &[&Certificate<'_>]) -> Result<SystemTime, Rejection> {
        let Some(child) = path.last() else { return Err(Rejection::UnknownAuthority) };
        let roots: Vec<_> = self.roots.named(child.issuer.der).filter_map(|der| Certificate::parse(der).ok()).collect();
        let sent = self.intermediates.iter().filter(|candidate| candidate.subject.der == child.issuer.der);
        let candidates = roots.iter().map(|root| (root, Role::Root)).chain(sent.map(|sent| (sent, Role::Intermediate)));

        let mut best = Rejection::UnknownAuthority;
        for (parent, role) in candidates.filter(|(parent, _)| !path.iter().any(|seen| is_same(seen, parent))) {
            let outcome = self.check_link(child, parent, role, path).and_then(|()| {
                let longer = [path, &[parent]].concat();
                if role == Role::Root { check_whole(&longer, self.usage) } else { self.extend(&longer) }
            });
            match outcome {
                Ok(_) | Err(Rejection::TooComplex) => return outcome,
                Err(why) if detail(&why) > detail(&best) => best = why,
                Err(_) => {}
            }
        }
        Err(best)
    }

    /// Whether `parent` signed `child`, and may stand above all of `below`.
    fn check_link(
        &mut self,
        child: &Certificate<'_>,
        parent: &Certificate<'_>,
        role: Role,
        below: &[&Certificate<'_>],
    ) -> Result<(), Rejection> {
        self.signatures_left = self.signatures_left.checked_sub(1).ok_or(Rejection::TooComplex)?;
        let algorithm = Algorithm::of_certificate(child).ok_or(Rejection::WeakSignature)?;
        if !parent.key.verifies(algorithm, child.signed, child.signature) {
            return Err(if role == Role::Root { Rejection::BadSignature } else { Rejection::UnknownAuthority });
        }
        check_alone(parent, self.now, || Some(parent.subject.text()))?;

        let refuse = |reason| Err(Rejection::Unauthorized { authority: parent.subject.text(), reason });
        let extensions = &parent.extensions;
        // A root from before version 3 cannot say that it is a CA, and is believed.
        if !extensions.is_ca.unwrap_or(role == Role::Root && !parent.is_v3) {
            return refuse("is not a CA");
        }
        if extensions.forbids_signing {
            return refuse("has a key usage that does not allow signing certificates");
        }
        if extensions.max_intermediates.is_some_and(|most| below.len() - 1 > most) {
            return refuse("allows fewer intermediate CAs below it");
        }
        if let Some(constraints) = &extensions.name_constraints {
            for name in below.iter().flat_map(|certificate| &certificate.extensions.alt_names) {
                let left = self.comparisons_left.checked_sub(constraints.size());
                self.comparisons_left = left.ok_or(Rejection::TooComplex)?;
                if !constraints.allow(*name) {
                    return refuse("has name constraints that do not allow all of its names");
                }
            }
        }
        Ok(())
    }
}

fn check_alone(
    certificate: &Certificate<'_>,
    now: SystemTime,
    authority: impl FnOnce() -> Option<String>,
) -> Result<(), Rejection> {
    let Certificate { not_before, not_after, .. } = *certificate;
    if certificate.extensions.has_unknown_critical {
        Err(Rejection::CriticalExtension { authority: authority() })
    } else if now < not_before {
        Err(Rejection::NotYetValid { authority: authority(), not_before })
    } else if now > not_after {
        Err(Rejection::Expired { authority: authority(), not_after })
    } else {
        Ok(())
    }
}

/// The rules that need the whole path, from the leaf to the root.
fn check_whole(path: &[&Certificate<'_>], usage: Usage) -> Result<SystemTime, Rejection> {
    if !path.iter().all(|certificate| certificate.extensions.allows(usage)) {
        return Err(Rejection::WrongUsage);
    }
    if !policy::allow(path) {
        return Err(Rejection::Unusable("does not meet the policy constraints of its chain".into()));
    }
    path.iter().map(|certificate| certificate.not_after).min().ok_or(Rejection::UnknownAuthority)
}

/// Keeps cross-signed CAs from sending the search round in a circle.
fn is_same(a: &Certificate<'_>, b: &Certificate<'_>) -> bool {
    a.subject.der == b.subject.der && a.key_info == b.key_info && a.extensions.alt_names == b.extensions.alt_names
}

/// Of several dead ends, the one that got furthest says most.
fn detail(why: &Rejection) -> u8 {
    match why {
        Rejection::UnknownAuthority => 0,
        Rejection::BadSignature => 1,
        _ => 2,
    }
}
