//! The fingerprints that a certificate may be known by.
//!
//! Its holder can change its SHA-256 and keep it valid, in two ways: Go ignores elements after the signature, and an
//! ECDSA signature (r, s) has the twin (r, n - s). So a rule is also compared with each form that the CA can have issued.

use asn1::{BigUint, BitString, SequenceWriter};
use aws_lc_rs::digest::{SHA256, digest};

use super::schema::{EcdsaSignature, SignedCertificate};

/// The orders of P-256, P-384 and P-521, from SEC 2. A certificate does not say which of them its CA's key is on.
const CURVE_ORDERS: [&str; 3] = [
    "ffffffff00000000ffffffffffffffffbce6faada7179e84f3b9cac2fc632551",
    "ffffffffffffffffffffffffffffffffffffffffffffffffc7634d81f4372ddf581a0db248b0a77aecec196accc52973",
    "01ffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff\
     fa51868783bf2f966b7fcc0148f709a5d03bb5c9b8899c47aebb6fb71e91386409",
];

/// The first is that of the bytes as they are.
pub(crate) fn fingerprints(der: &[u8]) -> Vec<[u8; 32]> {
    let forms = std::iter::once(der.to_vec()).chain(issued_forms(der).unwrap_or_default());
    let mut all: Vec<_> = forms.filter_map(|form| digest(&SHA256, &form).as_ref().try_into().ok()).collect();
    all.dedup();
    all
}

fn issued_forms(der: &[u8]) -> Option<Vec<Vec<u8>>> {
    let parts: SignedCertificate<'_> = asn1::parse_single(der).ok()?;
    let signature = parts.signature.parse::<BitString<'_>>().ok()?.as_bytes();
    let with_signature = |signature: Vec<u8>| {
        let bits = BitString::new(&signature, 0)?;
        let write = |writer: &mut asn1::Writer<'_>| {
            writer.write_element(&parts.tbs_certificate)?;
            writer.write_element(&parts.signature_algorithm)?;
            writer.write_element(&bits)
        };
        asn1::write_single(&SequenceWriter::new(&write)).ok()
    };
    let twins = CURVE_ORDERS.iter().filter_map(|order| twin(signature, order));
    Some(std::iter::once(signature.to_vec()).chain(twins).filter_map(with_signature).collect())
}

/// `None` unless it is an ECDSA signature whose s is below `order`.
fn twin(signature: &[u8], order: &str) -> Option<Vec<u8>> {
    let EcdsaSignature { r, s } = asn1::parse_single(signature).ok()?;
    let negated = negated(s.as_bytes(), order)?;
    let minimal = (0..negated.len()).find_map(|start| BigUint::new(&negated[start..]))?;
    asn1::write_single(&EcdsaSignature { r, s: minimal }).ok()
}

/// The twin of a signature that is r and s side by side, as in a JWT. `None` unless its length is an ECDSA signature's.
pub(crate) fn raw_ecdsa_twin(signature: &[u8]) -> Option<Vec<u8>> {
    let order = CURVE_ORDERS.iter().find(|order| order.len() == signature.len())?;
    let (r, s) = signature.split_at(signature.len() / 2);
    Some([r, &negated(s, order)?[1..]].concat())
}

/// `order - s`, with a zero in front, which DER needs before a high bit. `None` if that is negative.
fn negated(s: &[u8], order: &str) -> Option<Vec<u8>> {
    let order = (0..order.len()).step_by(2).map(|at| u8::from_str_radix(&order[at..at + 2], 16).ok());
    let mut difference: Vec<u8> = std::iter::once(Some(0)).chain(order).collect::<Option<_>>()?;
    let (mut digits, mut borrow) = (s.iter().rev(), false);
    for byte in difference.iter_mut().rev() {
        (*byte, borrow) = byte.borrowing_sub(digits.next().copied().unwrap_or(0), borrow);
    }
    (!borrow && digits.next().is_none()).then_some(difference)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::tls::Roots;

    #[test]
    fn a_certificate_that_its_holder_has_altered_keeps_its_fingerprint() {
        for algorithm in
            [&rcgen::PKCS_ECDSA_P256_SHA256, &rcgen::PKCS_ECDSA_P384_SHA384, &rcgen::PKCS_ECDSA_P521_SHA512]
        {
            let (key, mut params) =
                (rcgen::KeyPair::generate_for(algorithm).unwrap(), rcgen::CertificateParams::default());
            params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
            let ca = rcgen::CertifiedIssuer::self_signed(params, key).unwrap();
            let roots = Roots::parse(ca.der()).unwrap();
            for _ in 0..8 {
                let issued =
                    rcgen::CertificateParams::default().signed_by(&rcgen::KeyPair::generate().unwrap(), &ca).unwrap();
                let is_valid = |der: &Vec<u8>| roots.verify_client(&[der.clone().into()], SystemTime::now()).is_ok();
                let valid: Vec<_> = issued_forms(issued.der()).unwrap().into_iter().filter(is_valid).collect();
                assert_eq!(valid.len(), 2, "the certificate and its twin");
                for form in valid {
                    let mut padded = [&form[..], &[5, 0]].concat();
                    let length = u16::try_from(padded.len() - 4).unwrap();
                    padded[2..4].copy_from_slice(&length.to_be_bytes());
                    assert!(is_valid(&padded));
                    assert!(
                        [form, padded].iter().all(|der| fingerprints(der).contains(&fingerprints(issued.der())[0]))
                    );
                }
            }
        }
    }
}
