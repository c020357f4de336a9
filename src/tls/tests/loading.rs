//! Certificate and key files in the forms that people have them.

use base64::Engine;

use super::forge::*;
use crate::tls::{KeyPair, Roots};

/// The PKCS#1 or SEC1 key inside a PKCS#8 one.
fn unwrapped(issued: &Issued) -> Vec<u8> {
    let mut fields =
        asn1::parse_single::<asn1::SequenceOf<'_, asn1::Tlv<'_>>>(issued.draft.key.serialized_der()).unwrap();
    fields.nth(2).unwrap().data().to_vec()
}

#[track_caller]
fn problem(cert: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> String {
    KeyPair::parse(cert.as_ref(), key.as_ref()).unwrap_err().to_string()
}

#[test]
fn each_key_format_loads_as_pem_and_as_der() {
    let rsa = Draft::leaf("rsa").key(&rcgen::PKCS_RSA_SHA256).version(1).self_signed();
    let (ec, ed) = (Draft::leaf("ec").self_signed(), Draft::leaf("ed").key(&rcgen::PKCS_ED25519).self_signed());
    let pkcs8 = [&rsa, &ec, &ed].map(|issued| (issued, "PRIVATE KEY", issued.draft.key.serialize_der()));
    let older = [(&rsa, "RSA PRIVATE KEY", unwrapped(&rsa)), (&ec, "EC PRIVATE KEY", unwrapped(&ec))];
    for (issued, label, key) in pkcs8.into_iter().chain(older) {
        let text = pem("EC PARAMETERS", &[6, 1, 0]) + &pem(label, &key);
        let from_pem = KeyPair::parse(issued.pem().as_bytes(), text.as_bytes()).unwrap();
        assert_eq!(from_pem, KeyPair::parse(&issued.der, &key).unwrap(), "{label}");
    }
}

#[test]
fn one_file_loads_in_any_order_encoding_and_layout() {
    let ca = Draft::ca("ca").self_signed();
    let leaf = Draft::leaf("leaf").by(&ca);
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..300 {
        let mut blocks = [leaf.pem(), ca.pem(), leaf.key_pem(), pem("DH PARAMETERS", b"x")];
        random.shuffle(&mut blocks);
        let mut text = String::new();
        for block in blocks {
            text += random.choice(["", "\n\n", "\u{feff}", "Bag Attributes\n  friendlyName: é\n"]).unwrap();
            text += &match random.u8(..5) {
                0 => block.trim_end().to_owned(),
                1 => block.lines().map(|line| format!("    {line} \n")).collect(),
                2 => block.replace('\n', " "),
                3 => block.replace('\n', "\n\n"),
                _ => block,
            };
            text += if text.ends_with('\n') { "" } else { "\n" };
        }
        let text = text.replace('\n', random.choice(["\n", "\r\n", "\r"]).unwrap());
        let units = || "\u{feff}".encode_utf16().chain(text.encode_utf16());
        let bytes: Vec<u8> = match random.u8(..3) {
            0 => units().flat_map(u16::to_le_bytes).collect(),
            1 => units().flat_map(u16::to_be_bytes).collect(),
            _ => text.clone().into(),
        };
        let pair = KeyPair::parse(&bytes, &bytes).unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(pair.certified.cert, [leaf.der.clone(), ca.der.clone()]);
        assert_eq!(pair.info.subject, "CN=leaf");
    }
}

#[test]
fn utf16_without_a_byte_order_mark_is_named() {
    let text = Draft::ca("ca").self_signed().pem();
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes: Vec<u8> = text.encode_utf16().flat_map(unit).collect();
        assert!(Roots::parse(&bytes).unwrap_err().problem.contains("UTF-16 without a byte order mark"));
    }
}

#[test]
fn files_joined_without_a_line_end_load() {
    let (a, b) = (Draft::ca("a").self_signed(), Draft::ca("b").self_signed());
    let joined = a.pem().trim_end().to_owned() + &b.pem();
    assert_eq!(Roots::parse(joined.as_bytes()).unwrap().certificates().count(), 2);
}

#[test]
fn a_ca_that_is_commented_out_is_not_trusted() {
    let (kept, dropped) = (Draft::ca("kept").self_signed().pem(), Draft::ca("dropped").self_signed().pem());
    for comment in [format!("#{dropped}"), dropped.lines().map(|line| format!("# {line}\n")).collect()] {
        assert_eq!(Roots::parse((comment + &kept).as_bytes()), Roots::parse(kept.as_bytes()));
    }
}

#[test]
fn a_wrong_file_is_named_for_what_it_is() {
    let (leaf, other) = (Draft::leaf("leaf").self_signed(), Draft::leaf("other").self_signed());
    let (cert, key) = (leaf.pem(), leaf.key_pem());
    let legacy = key.replacen("KEY-----\n", "KEY-----\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n", 1);
    let pbes2 = sequence(&[sequence(&[tlv(6, &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 5, 13])]), tlv(4, b"x")]);
    let cases = [
        (problem(&cert, other.key_pem()), "does not match the certificate \"CN=leaf\""),
        (problem(&cert, pem("ENCRYPTED PRIVATE KEY", b"x")), "encrypted"),
        (problem(&cert, legacy), "encrypted"),
        (problem(&cert, pbes2), "encrypted"),
        (problem(&key, &cert), "swapped"),
        (problem(&cert, &cert), "no private key, but a certificate"),
        (problem(pem("CERTIFICATE REQUEST", b"x"), &key), "a certificate request"),
        (problem(sequence(&[tlv(2, &[3])]), &key), "PKCS#12"),
        (problem(base64::prelude::BASE64_STANDARD.encode(&cert), &key), "base64 -d"),
        (problem("\n", &key), "is empty"),
        (problem(format!("\n{}", &cert[..200]), &key), "at line 2 that has no end"),
        (problem(format!("{}\n{cert}", &cert[..200]), &key), "has no end"),
        (problem(&cert, key.replacen("\nM", "\n!", 1)), "not valid base64"),
        (problem(pem("CERTIFICATE", b"x"), &key), "malformed"),
    ];
    for (message, expected) in cases {
        assert!(message.contains(expected) && message.contains("fix: "), "{message}");
        assert!(key.lines().all(|line| !message.contains(line)), "{message}");
    }
}
