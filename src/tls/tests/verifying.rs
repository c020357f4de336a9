//! The verdicts on chains. The real-cluster suite holds the same kinds of chain against a real apiserver.

use std::time::SystemTime;

use super::forge::*;
use crate::tls::x509::Certificate;
use crate::tls::{Rejection, Roots};

fn roots(trusted: &[&Issued]) -> Roots {
    Roots::parse(trusted.iter().map(|root| root.pem()).collect::<String>().as_bytes()).unwrap()
}

fn verify(trusted: &[&Issued], chain: &[&Issued]) -> Result<SystemTime, Rejection> {
    roots(trusted).verify_client(&chain.iter().map(|link| link.der.clone()).collect::<Vec<_>>(), SystemTime::now())
}

/// Issues each draft from the one before it, trusts the first, and presents the rest.
fn path<const N: usize>(drafts: [Draft; N]) -> Result<SystemTime, Rejection> {
    let mut issued: Vec<Issued> = Vec::new();
    for draft in drafts {
        issued.push(if let Some(issuer) = issued.last() { draft.by(issuer) } else { draft.self_signed() });
    }
    verify(&[&issued[0]], &issued[1..].iter().rev().collect::<Vec<_>>())
}

#[track_caller]
fn refused(result: Result<SystemTime, Rejection>, words: &str) {
    let why = result.expect_err("the chain was accepted").to_string();
    assert!(why.contains(words), "{why}");
}

fn root() -> Draft {
    Draft::ca("root")
}

fn leaf() -> Draft {
    Draft::leaf("alice")
}

#[test]
fn what_go_accepts_and_webpki_does_not_is_accepted() {
    path([root(), leaf().version(1)]).unwrap();
    path([root(), leaf().basic(true, None)]).unwrap();
    path([Draft::leaf("root").version(1), leaf()]).unwrap();
    let alone = leaf().self_signed();
    verify(&[&alone], &[&alone]).unwrap();
}

#[test]
fn every_kind_of_key_signs() {
    use rcgen::*;
    for algorithm in [&PKCS_ECDSA_P384_SHA384, &PKCS_ECDSA_P521_SHA512, &PKCS_ED25519, &PKCS_RSA_SHA256] {
        path([root().key(algorithm), leaf()]).unwrap();
    }
}

#[test]
fn an_rsa_pss_signature_counts_only_with_the_usual_parameters() {
    use aws_lc_rs::signature::{RSA_PSS_SHA256, RsaKeyPair};

    let root = root().key(&rcgen::PKCS_RSA_SHA256).self_signed();
    let key = RsaKeyPair::from_pkcs8(root.draft.key.serialized_der()).unwrap();
    let pkcs1 = |number| tlv(6, &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1, number]);
    let sha2 = |number| sequence(&[tlv(6, &[0x60, 0x86, 0x48, 1, 0x65, 3, 4, 2, number]), tlv(5, &[])]);
    let verdict = |mask_hash, salt| {
        let mask = sequence(&[pkcs1(8), sha2(mask_hash)]);
        let parameters = sequence(&[tlv(0xa0, &sha2(1)), tlv(0xa1, &mask), tlv(0xa2, &tlv(2, &[salt]))]);
        let algorithm = sequence(&[pkcs1(10), parameters]);
        let leaf = Draft { algorithm: Some(algorithm.clone()), ..leaf() }.by(&root);
        let signed = Certificate::parse(&leaf.der).unwrap().signed.to_vec();
        let mut signature = vec![0; 1 + key.public_modulus_len()];
        key.sign(&RSA_PSS_SHA256, &aws_lc_rs::rand::SystemRandom::new(), &signed, &mut signature[1..]).unwrap();
        verify(&[&root], &[&Issued { der: sequence(&[signed, algorithm, tlv(3, &signature)]).into(), ..leaf }])
    };
    verdict(1, 32).unwrap();
    assert_eq!(verdict(2, 32), Err(Rejection::WeakSignature));
    assert_eq!(verdict(1, 20), Err(Rejection::WeakSignature));
}

#[test]
fn a_stranger_is_refused_even_under_the_trusted_name_or_with_its_own_root() {
    let (trusted, twin, other) = (root().self_signed(), root().self_signed(), Draft::ca("other").self_signed());
    assert_eq!(verify(&[&trusted], &[&leaf().by(&other), &other]), Err(Rejection::UnknownAuthority));
    assert_eq!(verify(&[&trusted], &[&leaf().by(&twin), &twin]), Err(Rejection::BadSignature));
    assert_eq!(verify(&[&trusted], &[&leaf().self_signed(), &trusted]), Err(Rejection::UnknownAuthority));
    verify(&[&twin, &trusted], &[&leaf().by(&trusted)]).unwrap();
    refused(verify(&[&trusted], &[]), "missing");
}

#[test]
fn a_user_cannot_issue_certificates() {
    refused(path([root(), leaf(), Draft::leaf("admin")]), "is not a CA");
    refused(path([root(), leaf().basic(false, None), Draft::leaf("admin")]), "is not a CA");
    refused(path([root(), leaf().version(1), Draft::leaf("admin")]), "is not a CA");
    // Extensions mean nothing before version 3.
    refused(path([root(), leaf().basic(true, None).version(2), Draft::leaf("admin")]), "is not a CA");
    refused(path([leaf(), Draft::leaf("admin")]), "is not a CA");
}

#[test]
fn key_usage_binds_only_issuers() {
    let usage = |draft: Draft, bits: u8| draft.extension(15, true, tlv(3, &[0, bits]));
    refused(path([usage(root(), 0x80), leaf()]), "key usage");
    refused(path([root(), usage(Draft::ca("middle"), 0x02), leaf()]), "key usage");
    path([usage(root(), 0x04), usage(leaf(), 0x20)]).unwrap();
}

#[test]
fn path_length_counts_the_intermediates_below() {
    let limited = |name, length| Draft::leaf(name).basic(true, Some(length));
    path([limited("root", 0), leaf()]).unwrap();
    path([limited("root", 1), limited("middle", 0), leaf()]).unwrap();
    refused(path([limited("root", 0), Draft::ca("middle"), leaf()]), "fewer intermediate");
    refused(path([root(), limited("upper", 0), Draft::ca("lower"), leaf()]), "fewer intermediate");
}

#[test]
fn extended_usage_must_hold_all_the_way_up() {
    path([root().usages(&[&[0x55, 29, 37, 0]]), leaf().usages(&[SERVER_AUTH, CLIENT_AUTH])]).unwrap();
    assert_eq!(path([root(), leaf().usages(&[SERVER_AUTH])]), Err(Rejection::WrongUsage));
    assert_eq!(path([root(), leaf().usages(&[&[0x2a, 3]])]), Err(Rejection::WrongUsage));
    assert_eq!(path([root().usages(&[SERVER_AUTH]), leaf().usages(&[CLIENT_AUTH])]), Err(Rejection::WrongUsage));
    assert_eq!(path([root(), Draft::ca("middle").usages(&[SERVER_AUTH]), leaf()]), Err(Rejection::WrongUsage));
}

#[test]
fn dates_hold_for_each_link_and_the_earliest_end_is_returned() {
    refused(path([root(), leaf().years(2000, 2001)]), "expired at 2001-01-01T00:00:00Z");
    refused(path([root(), leaf().years(2199, 2200)]), "not valid until 2199");
    refused(path([root().years(1960, 1969), leaf()]), "\"CN=root\", which expired");
    let until = path([root(), Draft::ca("middle").years(2000, 2150), leaf().years(2000, 9999)]);
    assert_eq!(until, Ok(humantime::parse_rfc3339("2150-01-01T00:00:00Z").unwrap()));
}

#[test]
fn a_renewed_ca_is_found_beside_its_expired_self() {
    let (old, new) = {
        let draft = root();
        (draft.clone().years(2000, 2001).self_signed(), draft.self_signed())
    };
    verify(&[&old, &new], &[&leaf().by(&old)]).unwrap();
}

#[test]
fn intermediates_count_in_any_order_and_among_strays() {
    let root = root().self_signed();
    let upper = Draft::ca("upper").by(&root);
    let lower = Draft::ca("lower").by(&upper);
    let (leaf, stray) = (leaf().by(&lower), Draft::ca("upper").self_signed());
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..30 {
        let mut chain = [&leaf, &lower, &upper, &stray, &root];
        random.shuffle(&mut chain[1..]);
        verify(&[&root], &chain).unwrap();
    }
    refused(verify(&[&root], &[&leaf, &lower, &stray]), "not signed by a trusted CA");
    verify(&[&lower], &[&leaf]).unwrap();
}

#[test]
fn name_constraints_are_enforced() {
    const PERMIT: u8 = 0xa0;
    const EXCLUDE: u8 = 0xa1;
    let network: &[u8] = &[10, 0, 0, 0, 255, 0, 0, 0];
    let cases: &[(u8, u8, &[u8], &str, bool)] = &[
        (PERMIT, 0x82, b"example.com", "a.b.EXAMPLE.com", true),
        (PERMIT, 0x82, b"example.com", "example.com", true),
        (PERMIT, 0x82, b"example.com", "badexample.com", false),
        (PERMIT, 0x82, b".example.com", "example.com", false),
        (PERMIT, 0x82, b"example.com", "a..example.com", false),
        (PERMIT, 0x82, b"a.example.com", "*.example.com", false),
        (PERMIT, 0x82, b"example.com", "192.0.2.1", true),
        (EXCLUDE, 0x82, b"a.example.com", "*.example.com", false),
        (EXCLUDE, 0x82, b"a.example.com", "a.example.com.", false),
        (EXCLUDE, 0x82, b"a.example.com", "b.example.com", true),
        (EXCLUDE, 0x82, b"", "anything", false),
        (PERMIT, 0x87, network, "10.1.2.3", true),
        (PERMIT, 0x87, network, "11.1.2.3", false),
        (PERMIT, 0x87, network, "::1", false),
        (EXCLUDE, 0x87, network, "10.1.2.3", false),
        (PERMIT, 0x81, b"example.com", "a@example.com", true),
        (PERMIT, 0x81, b"a@example.com", "b@example.com", false),
        (EXCLUDE, 0x81, b"a@example.com", "\"a\"@example.com", false),
        (PERMIT, 0x86, b"example.com", "spiffe://example.com:1/a", true),
        (PERMIT, 0x86, b"example.com", "spiffe://example.com@evil.test/a", false),
        (EXCLUDE, 0x86, b"example.com", "urn:no:host", false),
    ];
    let constrained = |list, tag, value, critical| {
        root().extension(30, critical, sequence(&[tlv(list, &sequence(&[tlv(tag, value)]))]))
    };
    for &(list, tag, value, name, allowed) in cases {
        let result = path([constrained(list, tag, value, false), Draft::ca("middle"), leaf().names(&[name])]);
        assert_eq!(result.is_ok(), allowed, "{name} under {value:?}: {result:?}");
    }
    let upper = constrained(PERMIT, 0x82, b"example.com", true);
    refused(path([upper, Draft::ca("middle").names(&["evil.test"]), leaf()]), "name constraints");
    refused(path([constrained(PERMIT, 0xa4, &[0x30, 0], true), leaf()]), "critical extension");
}

#[test]
fn a_required_policy_must_be_listed_all_the_way() {
    let policy = |draft: Draft, last: u8| draft.extension(32, false, sequence(&[sequence(&[tlv(6, &[0x2a, last])])]));
    let middle = policy(Draft::ca("middle"), 1).extension(36, true, sequence(&[tlv(0x80, &[0])]));
    path([root(), middle.clone(), policy(leaf(), 1)]).unwrap();
    refused(path([root(), middle.clone(), policy(leaf(), 2)]), "policy");
    refused(path([root(), middle.clone(), leaf()]), "policy");
    let mapping = middle.extension(33, true, sequence(&[sequence(&[tlv(6, &[0x2a, 1]), tlv(6, &[0x2a, 2])])]));
    path([root(), mapping.clone(), policy(leaf(), 2)]).unwrap();
    refused(path([root(), mapping, policy(leaf(), 1)]), "policy");
    let after = |count| Draft::ca("upper").extension(36, true, sequence(&[tlv(0x80, &[count])]));
    path([root(), after(2), leaf()]).unwrap();
    refused(path([root(), after(1), leaf()]), "policy");
    refused(path([root(), after(2), Draft::ca("lower"), leaf()]), "policy");
}

#[test]
fn an_unknown_extension_matters_only_if_critical() {
    path([root(), leaf().extension(99, false, vec![])]).unwrap();
    refused(path([root(), leaf().extension(99, true, vec![])]), "critical extension");
    refused(path([root().extension(99, true, vec![]), leaf()]), "critical extension");
}

#[test]
fn weak_and_malformed_certificates_are_refused() {
    let claiming = |oid: &[u8]| Draft { algorithm: Some(sequence(&[tlv(6, oid)])), ..leaf() };
    let (sha1, md5) = ([0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 1], [0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1, 4]);
    assert_eq!(path([root(), claiming(&sha1)]), Err(Rejection::WeakSignature));
    assert_eq!(path([root(), claiming(&md5)]), Err(Rejection::WeakSignature));
    refused(path([root(), Draft { serial: 0x80, ..leaf() }]), "negative serial");
    for uri in ["https://a..test", "https://a/%zz", "https://a b/", "https://a:b/", ":a", "x://[a]"] {
        refused(path([root(), leaf().names(&[uri])]), "malformed");
    }
    refused(path([root(), leaf().version(4)]), "bad version");
    refused(path([root(), leaf().usages(&[SERVER_AUTH]).usages(&[CLIENT_AUTH])]), "twice");
}

#[test]
fn a_maze_of_intermediates_is_given_up_on() {
    let shared = Draft::ca("maze");
    let turns: Vec<_> = (0..30).map(|n| shared.clone().names(&[&format!("n{n}")]).self_signed()).collect();
    let leaf = leaf().by(&turns[0]);
    let chain: Vec<_> = std::iter::once(&leaf).chain(&turns).collect();
    assert_eq!(verify(&[&root().self_signed()], &chain), Err(Rejection::TooComplex));
}

#[test]
fn no_changed_or_cut_byte_leaves_a_chain_valid() {
    let root = root().self_signed();
    let middle = Draft::ca("middle").by(&root);
    let chain = [leaf().usages(&[CLIENT_AUTH]).names(&["a.test", "::1"]).by(&middle).der, middle.der];
    let (roots, mut random) = (roots(&[&root]), fastrand::Rng::with_seed(2));
    roots.verify_client(&chain, SystemTime::now()).unwrap();
    for link in 0..chain.len() {
        for at in 0..chain[link].len() {
            let mut flipped = chain[link].to_vec();
            flipped[at] ^= random.u8(1..);
            for bytes in [flipped, chain[link][..at].to_vec()] {
                let mut changed = chain.clone();
                changed[link] = bytes.into();
                assert!(roots.verify_client(&changed, SystemTime::now()).is_err(), "byte {at} of link {link}");
            }
        }
    }
}

#[test]
fn a_server_that_has_passed_is_still_refused_for_another_host_time_or_key() {
    let [server, twin] = [(); 2].map(|()| Draft::leaf("api").names(&["api.test"]).self_signed());
    let (roots, now) = (roots(&[&server]), SystemTime::now());
    let check = |server: &Issued, host, now| roots.verify_server(std::slice::from_ref(&server.der), Some(host), now);
    let valid_until = check(&server, "api.test", now).unwrap();
    assert_eq!(check(&server, "api.test", now).unwrap(), valid_until);
    assert!(check(&server, "other.test", now).is_err());
    assert!(check(&twin, "api.test", now).is_err());
    for outside in [SystemTime::UNIX_EPOCH, valid_until + std::time::Duration::from_secs(1)] {
        assert!(check(&server, "api.test", outside).is_err());
    }
}

#[test]
fn a_server_must_have_the_name_even_if_it_is_its_own_ca() {
    let server = Draft::leaf("cn.test").names(&["API.test", "*.wild.test", "10.0.0.1", "fd00::1"]).self_signed();
    let check =
        |host| roots(&[&server]).verify_server(std::slice::from_ref(&server.der), Some(host), SystemTime::now());
    for host in ["api.test", "Api.Test.", "a.wild.test", "10.0.0.1", "::ffff:10.0.0.1", "fd00::1"] {
        check(host).unwrap();
    }
    for host in ["cn.test", "wild.test", ".wild.test", "a.b.wild.test", "10.0.0.2", ""] {
        refused(check(host), "its names: api.test, *.wild.test, 10.0.0.1, fd00::1");
    }
}

#[test]
fn a_cas_expiry_matters_if_it_was_used_or_ends_last_and_has_no_renewal() {
    let renewed = Draft::ca("renewed");
    let (old, new) = (renewed.clone().years(2000, 2100).self_signed(), renewed.years(2000, 2110).self_signed());
    let [idle, expired, used, last] = [("idle", 2100), ("expired", 2001), ("used", 2100), ("last", 2200)]
        .map(|(name, end)| Draft::ca(name).years(2000, end).self_signed());
    let bundle = [&old, &new, &idle, &expired, &used, &last];
    let matters = || roots(&bundle).certificates_by_use().map(|info| !info.unused).collect::<Vec<_>>();
    assert_eq!(matters(), [false, false, false, false, false, true]);

    verify(&bundle, &[&leaf().by(&old)]).unwrap();
    verify(&bundle, &[&leaf().by(&used)]).unwrap();
    verify(&bundle, &[&leaf().by(&expired)]).unwrap_err();
    assert_eq!(matters(), [false, true, false, false, true, true]);
}
