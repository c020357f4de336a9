//! Public keys, and the signatures on certificates and in handshakes.

use aws_lc_rs::signature::{self as aws, UnparsedPublicKey, VerificationAlgorithm};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::{CertificateError, DigitallySignedStruct, PeerMisbehaved, ProtocolVersion, SignatureScheme};

use super::der::{self, Reader};
use super::x509::Certificate;
use super::{Refused, Rejection};

const ED25519: &[u8] = &[0x2b, 101, 112];
const MGF1: &[u8] = &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1, 8];

/// What we offer to verify in a handshake, best first.
pub const SCHEMES: [SignatureScheme; 10] = [
    SignatureScheme::ECDSA_NISTP256_SHA256,
    SignatureScheme::ED25519,
    SignatureScheme::ECDSA_NISTP384_SHA384,
    SignatureScheme::ECDSA_NISTP521_SHA512,
    SignatureScheme::RSA_PSS_SHA256,
    SignatureScheme::RSA_PSS_SHA384,
    SignatureScheme::RSA_PSS_SHA512,
    SignatureScheme::RSA_PKCS1_SHA256,
    SignatureScheme::RSA_PKCS1_SHA384,
    SignatureScheme::RSA_PKCS1_SHA512,
];

/// Checks that the peer holds the key of the certificate that it sent.
pub fn verify_handshake(
    version: ProtocolVersion,
    message: &[u8],
    certificate: &[u8],
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, rustls::Error> {
    let key = Certificate::parse(certificate).map_err(|why| Refused::error(why, certificate))?.key;
    let algorithm = Algorithm::of_scheme(signed.scheme)
        .filter(|&algorithm| version != ProtocolVersion::TLSv1_3 || algorithm.suits_tls13(key.kind))
        .ok_or(PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme)?;
    match key.kind {
        _ if key.verifies(algorithm, message, signed.signature()) => Ok(HandshakeSignatureValid::assertion()),
        KeyKind::Rsa { bits } if !(2048..=8192).contains(&bits) => Err(Refused::error(
            Rejection::Unusable(format!("has an RSA key of {bits} bits, not 2048 to 8192")),
            certificate,
        )),
        _ => Err(CertificateError::BadSignature.into()),
    }
}

#[derive(Clone, Copy)]
pub struct PublicKey<'a> {
    kind: KeyKind,
    bytes: &'a [u8],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum KeyKind {
    Rsa {
        bits: usize,
    },
    P256,
    P384,
    P521,
    Ed25519,
    /// Verifies nothing.
    Other,
}

impl<'a> PublicKey<'a> {
    pub fn parse(key_info: &'a [u8]) -> Option<Self> {
        let mut fields = Reader(key_info).sequence()?;
        let mut algorithm = fields.sequence()?;
        let (bytes, 0) = fields.bit_string()? else { return None };
        let kind = match algorithm.oid()? {
            [0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1, 1] => {
                let modulus = Reader(bytes).sequence()?.integer(der::INTEGER).filter(|_| algorithm.0 == der::NULL)?;
                KeyKind::Rsa { bits: modulus.len() * 8 - modulus.first()?.leading_zeros() as usize }
            }
            [0x2a, 0x86, 0x48, 0xce, 0x3d, 2, 1] => match (algorithm.oid()?, bytes.first()?, bytes.len()) {
                ([0x2a, 0x86, 0x48, 0xce, 0x3d, 3, 1, 7], 4, 65) => KeyKind::P256,
                ([0x2b, 0x81, 4, 0, 34], 4, 97) => KeyKind::P384,
                ([0x2b, 0x81, 4, 0, 35], 4, 133) => KeyKind::P521,
                _ => return None,
            },
            ED25519 => (algorithm.is_empty() && bytes.len() == 32).then_some(KeyKind::Ed25519)?,
            _ => KeyKind::Other,
        };
        Some(Self { kind, bytes })
    }

    pub fn verifies(&self, algorithm: Algorithm, message: &[u8], signature: &[u8]) -> bool {
        use {Algorithm::*, Hash::*, KeyKind::*};
        let verifier: &'static dyn VerificationAlgorithm = match (self.kind, algorithm) {
            // Go accepts a CA with a key of 1024 bits.
            (Rsa { .. }, Pkcs1(Sha256)) => &aws::RSA_PKCS1_1024_8192_SHA256_FOR_LEGACY_USE_ONLY,
            (Rsa { .. }, Pkcs1(Sha384)) => &aws::RSA_PKCS1_2048_8192_SHA384,
            (Rsa { .. }, Pkcs1(Sha512)) => &aws::RSA_PKCS1_1024_8192_SHA512_FOR_LEGACY_USE_ONLY,
            (Rsa { .. }, Pss(Sha256)) => &aws::RSA_PSS_2048_8192_SHA256,
            (Rsa { .. }, Pss(Sha384)) => &aws::RSA_PSS_2048_8192_SHA384,
            (Rsa { .. }, Pss(Sha512)) => &aws::RSA_PSS_2048_8192_SHA512,
            (P256, Ecdsa(Sha256)) => &aws::ECDSA_P256_SHA256_ASN1,
            (P256, Ecdsa(Sha384)) => &aws::ECDSA_P256_SHA384_ASN1,
            (P256, Ecdsa(Sha512)) => &aws::ECDSA_P256_SHA512_ASN1,
            (P384, Ecdsa(Sha256)) => &aws::ECDSA_P384_SHA256_ASN1,
            (P384, Ecdsa(Sha384)) => &aws::ECDSA_P384_SHA384_ASN1,
            (P384, Ecdsa(Sha512)) => &aws::ECDSA_P384_SHA512_ASN1,
            (P521, Ecdsa(Sha256)) => &aws::ECDSA_P521_SHA256_ASN1,
            (P521, Ecdsa(Sha384)) => &aws::ECDSA_P521_SHA384_ASN1,
            (P521, Ecdsa(Sha512)) => &aws::ECDSA_P521_SHA512_ASN1,
            (Ed25519, EdDsa) => &aws::ED25519,
            _ => return false,
        };
        UnparsedPublicKey::new(verifier, self.bytes).verify(message, signature).is_ok()
    }
}

#[derive(Clone, Copy)]
pub enum Algorithm {
    Pkcs1(Hash),
    Pss(Hash),
    Ecdsa(Hash),
    EdDsa,
}

#[derive(Clone, Copy)]
pub enum Hash {
    Sha256,
    Sha384,
    Sha512,
}

impl Algorithm {
    /// `None` for SHA-1, MD5 and whatever else Go refuses.
    pub fn of_certificate(certificate: &Certificate<'_>) -> Option<Self> {
        let mut identifier = Reader(certificate.signature_algorithm);
        Some(match identifier.oid()? {
            [0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1, last] => match last {
                10 => Self::Pss(pss_hash(identifier.sequence()?)?),
                11 => Self::Pkcs1(Hash::Sha256),
                12 => Self::Pkcs1(Hash::Sha384),
                13 => Self::Pkcs1(Hash::Sha512),
                _ => return None,
            },
            [0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, 2] => Self::Ecdsa(Hash::Sha256),
            [0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, 3] => Self::Ecdsa(Hash::Sha384),
            [0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, 4] => Self::Ecdsa(Hash::Sha512),
            ED25519 if identifier.is_empty() => Self::EdDsa,
            _ => return None,
        })
    }

    fn of_scheme(scheme: SignatureScheme) -> Option<Self> {
        Some(match scheme {
            SignatureScheme::ECDSA_NISTP256_SHA256 => Self::Ecdsa(Hash::Sha256),
            SignatureScheme::ECDSA_NISTP384_SHA384 => Self::Ecdsa(Hash::Sha384),
            SignatureScheme::ECDSA_NISTP521_SHA512 => Self::Ecdsa(Hash::Sha512),
            SignatureScheme::ED25519 => Self::EdDsa,
            SignatureScheme::RSA_PSS_SHA256 => Self::Pss(Hash::Sha256),
            SignatureScheme::RSA_PSS_SHA384 => Self::Pss(Hash::Sha384),
            SignatureScheme::RSA_PSS_SHA512 => Self::Pss(Hash::Sha512),
            SignatureScheme::RSA_PKCS1_SHA256 => Self::Pkcs1(Hash::Sha256),
            SignatureScheme::RSA_PKCS1_SHA384 => Self::Pkcs1(Hash::Sha384),
            SignatureScheme::RSA_PKCS1_SHA512 => Self::Pkcs1(Hash::Sha512),
            _ => return None,
        })
    }

    /// TLS 1.3 drops PKCS#1, and ties each curve to one hash.
    fn suits_tls13(self, key: KeyKind) -> bool {
        matches!(
            (self, key),
            (Self::Pss(_) | Self::EdDsa, _)
                | (Self::Ecdsa(Hash::Sha256), KeyKind::P256)
                | (Self::Ecdsa(Hash::Sha384), KeyKind::P384)
                | (Self::Ecdsa(Hash::Sha512), KeyKind::P521)
        )
    }
}

/// Accepts the three usual parameter sets: one hash throughout, and a salt of its length.
fn pss_hash(mut parameters: Reader<'_>) -> Option<Hash> {
    fn hash_oid(mut identifier: Reader<'_>) -> Option<&[u8]> {
        identifier.oid().filter(|_| identifier.is_empty() || identifier.0 == der::NULL)
    }
    let hash = hash_oid(Reader(parameters.read(der::explicit(0))?).sequence()?)?;
    let mut mask = Reader(parameters.read(der::explicit(1))?).sequence()?;
    let salt = Reader(parameters.read(der::explicit(2))?).small_integer(der::INTEGER)?;
    let trailer = parameters.optional(der::explicit(3))?;
    if mask.oid()? != MGF1 || hash_oid(mask.sequence()?)? != hash || !matches!(trailer, None | Some([2, 1, 1])) {
        return None;
    }
    match (hash.strip_prefix(&[0x60, 0x86, 0x48, 1, 0x65, 3, 4, 2])?, salt) {
        ([1], 32) => Some(Hash::Sha256),
        ([2], 48) => Some(Hash::Sha384),
        ([3], 64) => Some(Hash::Sha512),
        _ => None,
    }
}
