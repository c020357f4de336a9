//! The signature by which a peer proves, in a handshake, that it holds its certificate's key.

use rustls::client::danger::HandshakeSignatureValid;
use rustls::{CertificateError, DigitallySignedStruct, PeerMisbehaved, ProtocolVersion, SignatureScheme};

use super::public_key::{KeyKind, SignatureAlgorithm};
use super::x509::Certificate;
use super::{RejectedCertificate, Rejection};

/// The signature schemes that we offer; a peer takes the first that suits it. PKCS#1, which only TLS 1.2 has, comes
/// before PSS because aws-lc verifies a key of under 2048 bits in no other way.
pub(crate) const SCHEMES: [SignatureScheme; 10] = [
    SignatureScheme::ECDSA_NISTP256_SHA256,
    SignatureScheme::ED25519,
    SignatureScheme::ECDSA_NISTP384_SHA384,
    SignatureScheme::ECDSA_NISTP521_SHA512,
    SignatureScheme::RSA_PKCS1_SHA256,
    SignatureScheme::RSA_PSS_SHA256,
    SignatureScheme::RSA_PSS_SHA384,
    SignatureScheme::RSA_PSS_SHA512,
    SignatureScheme::RSA_PKCS1_SHA384,
    SignatureScheme::RSA_PKCS1_SHA512,
];

/// Checks that the peer holds the key of the certificate that it sent.
pub(crate) fn verify_handshake(
    version: ProtocolVersion,
    message: &[u8],
    certificate: &[u8],
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, rustls::Error> {
    let key = Certificate::parse(certificate).map_err(|why| RejectedCertificate::error(why, certificate))?.key;
    let algorithm = SignatureAlgorithm::from_scheme(signed.scheme)
        .filter(|&algorithm| version != ProtocolVersion::TLSv1_3 || algorithm.suits_tls13(key.kind))
        .ok_or(PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme)?;
    if key.verifies(algorithm, message, signed.signature()) {
        return Ok(HandshakeSignatureValid::assertion());
    }
    match key.kind {
        KeyKind::Rsa { bits } if !(2048..=8192).contains(&bits) => Err(RejectedCertificate::error(
            Rejection::Unusable(format!("has an RSA key of {bits} bits, not 2048 to 8192")),
            certificate,
        )),
        _ => Err(CertificateError::BadSignature.into()),
    }
}
