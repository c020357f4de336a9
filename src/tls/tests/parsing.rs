//! Which encodings parse. Each verdict is that of Go 1.25's `x509.ParseCertificate`.

use rcgen::PublicKeyData;

use super::forge::*;
use crate::tls::{CertificateInfo, Roots};

const EC_PUBLIC_KEY: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 2, 1];
const RSA: &[u8] = &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1, 1];
const DSA: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x38, 4, 1];
/// 1.2.2147483647 and 1.2.2147483648.
const LARGEST_ARC: &[u8] = &[0x2a, 0x87, 0xff, 0xff, 0xff, 0x7f];
const TOO_LARGE_ARC: &[u8] = &[0x2a, 0x88, 0x80, 0x80, 0x80, 0x00];

fn leaf() -> Draft {
    Draft::leaf("alice")
}

fn with_key(algorithm: &[u8], parameters: Vec<u8>, key: &[u8]) -> Draft {
    let key_info = sequence(&[sequence(&[tlv(6, algorithm), parameters]), tlv(3, &[&[0], key].concat())]);
    Draft { key_info: Some(key_info), ..leaf() }
}

fn with_rsa(modulus: &[u8], exponent: &[u8]) -> Draft {
    with_key(RSA, tlv(5, &[]), &sequence(&[tlv(2, modulus), tlv(2, exponent)]))
}

fn with_dsa(y: u8) -> Draft {
    with_key(DSA, sequence(&[tlv(2, &[23]), tlv(2, &[11]), tlv(2, &[4])]), &tlv(2, &[y]))
}

fn with_mailbox_constraint(mailbox: &str) -> Draft {
    leaf().extension(30, false, sequence(&[tlv(0xa0, &sequence(&[tlv(0x81, mailbox.as_bytes())]))]))
}

/// A description, the certificate, and whether Go parses it.
fn cases() -> Vec<(&'static str, Draft, bool)> {
    let raw_extension = |fields: &[Vec<u8>]| Draft { extensions: vec![sequence(fields)], ..leaf() };
    let (unknown, policy) = (tlv(6, &[0x2a, 3]), sequence(&[tlv(6, TOO_LARGE_ARC)]));
    let full_name = |content: &[u8]| sequence(&[sequence(&[tlv(0xa0, &tlv(0xa0, content))])]);
    let mut off_curve = leaf().key.der_bytes().to_vec();
    off_curve[64] ^= 1;
    vec![
        ("critical written as FALSE", raw_extension(&[unknown.clone(), tlv(1, &[0]), tlv(4, &[])]), true),
        ("TRUE written as 1", raw_extension(&[unknown.clone(), tlv(1, &[1]), tlv(4, &[])]), false),
        ("a padded length", raw_extension(&[unknown.clone(), vec![4, 0x81, 1, 0]]), false),
        ("a field after an extension's value", raw_extension(&[unknown, tlv(4, &[]), tlv(5, &[])]), true),
        ("cA written as FALSE", leaf().extension(19, true, sequence(&[tlv(1, &[0])])), true),
        ("a byte after basic constraints", leaf().extension(19, true, vec![0x30, 0, 0]), true),
        ("a negative path length", leaf().basic(true, Some(0xff)), false),
        ("a broken extension before version 3", leaf().extension(19, true, vec![0]).version(1), true),
        ("an empty list of names", leaf().names(&[]), true),
        ("a name with a long tag", leaf().extension(17, false, sequence(&[vec![0x9f, 0x20, 0]])), false),
        ("an address of five bytes", leaf().extension(17, false, sequence(&[tlv(0x87, &[1; 5])])), false),
        ("a critical key identifier", leaf().extension(14, true, tlv(4, &[1])), false),
        ("a CRL's URL", leaf().extension(31, false, full_name(&tlv(0x86, b"http://a"))), true),
        ("a CRL's URL that is cut short", leaf().extension(31, false, full_name(&[0x86, 9])), false),
        ("an arc of 31 bits", leaf().usages(&[LARGEST_ARC]), true),
        ("an arc of 32 bits", leaf().usages(&[TOO_LARGE_ARC]), false),
        ("a policy with an arc of 32 bits", leaf().extension(32, false, tlv(0x30, &policy)), true),
        ("a policy listed twice", leaf().extension(32, false, sequence(&[policy.clone(), policy])), false),
        ("a quoted mailbox as a constraint", with_mailbox_constraint("\"a b\"@example.com"), true),
        ("a broken mailbox as a constraint", with_mailbox_constraint("a b@example.com"), false),
        ("a lone dot as a constraint", with_mailbox_constraint("."), false),
        ("no signature algorithm", Draft { algorithm: Some(sequence(&[])), ..leaf() }, false),
        ("a small RSA key", with_rsa(&[77], &[3]), true),
        ("a negative modulus", with_rsa(&[0x81], &[3]), false),
        ("an exponent of zero", with_rsa(&[77], &[0]), false),
        ("a DSA key", with_dsa(8), true),
        ("a DSA key of zero", with_dsa(0), false),
        ("an unknown kind of key", with_key(&[0x2a, 3], Vec::new(), b"x"), true),
        (
            "a point that is not on its curve",
            with_key(EC_PUBLIC_KEY, tlv(6, &[0x2a, 0x86, 0x48, 0xce, 0x3d, 3, 1, 7]), &off_curve),
            false,
        ),
    ]
}

#[test]
fn a_certificate_parses_if_and_only_if_go_parses_it() {
    let cases = cases().into_iter();
    let wrong = cases
        .filter(|(_, draft, parses)| CertificateInfo::from_der(&draft.clone().self_signed().der).is_some() != *parses);
    assert_eq!(wrong.map(|(what, ..)| what).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn one_odd_ca_in_the_apiservers_list_does_not_refuse_the_others() {
    let (first, last) = (Draft::ca("first").self_signed(), Draft::ca("last").self_signed());
    let p224 = with_key(EC_PUBLIC_KEY, tlv(6, &[0x2b, 0x81, 4, 0, 33]), &[4; 57]);
    let odd = [p224, Draft { serial: 0x80, ..leaf() }, with_dsa(8), with_rsa(&[77], &[3])];
    let odd: String = odd.map(|draft| draft.self_signed().pem()).concat();
    let cut_short = format!("{}\n", &first.pem()[..200]);
    let bundle = [first.pem(), odd.clone(), cut_short, pem("X509 CRL", b"x"), last.pem()].concat();

    let (roots, skipped) = Roots::parse_usable(&bundle);
    assert_eq!((roots.certificates().count(), skipped), (2, 5));
    for ca in [first, last] {
        roots.verify_client(&[leaf().by(&ca).der], std::time::SystemTime::now()).unwrap();
    }
    let (roots, skipped) = Roots::parse_usable(&odd);
    assert_eq!((roots.certificates().count(), skipped), (0, 4));
}

#[test]
fn one_odd_ca_in_a_file_does_not_refuse_the_others() {
    let good = Draft::ca("good").self_signed();
    let curve = |oid: &[u8], length| with_key(EC_PUBLIC_KEY, tlv(6, oid), &vec![4; length]);
    let (p192, p224) = (curve(&[0x2a, 0x86, 0x48, 0xce, 0x3d, 3, 1, 1], 49), curve(&[0x2b, 0x81, 4, 0, 33], 57));
    for odd in [p192, p224, with_mailbox_constraint("a b@example.com"), Draft { serial: 0x80, ..leaf() }] {
        let (odd, now) = (odd.self_signed(), std::time::SystemTime::now());
        let roots = Roots::parse((odd.pem() + &good.pem()).as_bytes()).unwrap();
        roots.verify_client(&[leaf().by(&good).der], now).unwrap();
        roots.verify_client(&[Draft::leaf("bob").by(&odd).der], now).unwrap_err();
        assert!(matches!(roots.skipped(), [only] if only.problem.contains("number 1")));
        assert!(Roots::parse(odd.pem().as_bytes()).unwrap_err().problem.contains("number 1"));
    }
}
