//! Which certificate a client is served, and which of a backend's are accepted.

use crate::support::*;
use rustls::version::{TLS12, TLS13};
use serde_json::{Value, json};

/// Serves the cluster's certificate first, and then each of `more`, with the names listed for it.
fn also_serving(more: &[(&Cert, &[&str])]) -> Plan {
    let plan = Rig::with(1);
    let mut entries: Vec<Value> = vec![json!({"cert": "server.crt", "key": "server.key"})];
    for (number, (cert, names)) in more.iter().enumerate() {
        let file = format!("{number}.pem");
        plan.files.write(&file, cert.key_pem() + &cert.pem());
        entries.push(json!({"cert": file, "key": file}));
        if !names.is_empty() {
            entries[number + 1]["names"] = json!(names);
        }
    }
    plan.set("listeners.api.certificates", entries)
}

async fn serves(dial: Dial, cert: &Cert) -> bool {
    dial.h2().await.served == cert.chain[0]
}

#[tokio::test]
async fn a_company_wildcard_leaves_the_clusters_names_alone() {
    let public = Spec::server(&["*.test"]).issue_by(&Ca::new("corp"));
    let rig = also_serving(&[(&public, &[])]).start().await;
    assert!(serves(rig.dial().name("public.test"), &public).await);
    for name in ["api.test", "API.test.", "two.labels.test", "127.0.0.1"] {
        assert!(serves(rig.dial().name(name), &pki().server).await, "{name}");
    }
    rig.logged(&["can capture api.test"]).await;
}

#[tokio::test]
async fn a_listed_name_wins_and_is_all_that_its_certificate_gets() {
    let public = Spec::server(&["*.test"]).issue_by(&Ca::new("corp"));
    let rig = also_serving(&[(&public, &["api.test"])]).start().await;
    assert!(serves(rig.dial().name("api.test"), &public).await);
    assert!(serves(rig.dial().name("public.test"), &pki().server).await);
}

#[tokio::test]
async fn a_client_with_no_sni_gets_the_certificate_of_the_local_address_or_the_default() {
    let second = Spec::server(&["127.0.0.2"]).issue();
    for (local, expected) in [("127.0.0.2:0", &second), ("127.0.0.3:0", &pki().server)] {
        let rig = also_serving(&[(&second, &[])]).set("listeners.api.address", local).start().await;
        // The name is an address, so it is not sent: behind NAT it is not the local one.
        assert!(serves(rig.dial().name("192.0.2.1"), expected).await, "{local}");
    }
}

#[tokio::test]
async fn each_kind_of_key_is_served_with_its_chain_in_both_versions() {
    use rcgen::*;
    let middle = pki().ca.intermediate("middle");
    for algorithm in [&PKCS_RSA_SHA256, &PKCS_ECDSA_P384_SHA384, &PKCS_ECDSA_P521_SHA512, &PKCS_ED25519] {
        let cert = Spec::server(&["odd.test", "127.0.0.1"]).algorithm(algorithm).issue_by(&middle);
        for versions in [&[&TLS12], &[&TLS13]].map(|versions| &*Vec::leak(versions.to_vec())) {
            let plan =
                also_serving(&[(&cert, &[])]).behave(|mock| (mock.cert, mock.tls_versions) = (cert.clone(), versions));
            let rig = plan.start().await;
            let stream = rig.dial().name("odd.test").version(versions[0]).handshake(&["h2"]).await.unwrap();
            assert_eq!(stream.get_ref().1.peer_certificates().unwrap(), cert.chain);
        }
    }
}

#[tokio::test]
async fn a_self_signed_backend_listed_in_ca_is_accepted_with_its_name_and_dates_checked() {
    let own = || Spec::server(&["127.0.0.1"]);
    let certs =
        [own(), own().marked_as_ca(), own().expired(), Spec::server(&["other.test"]), own()].map(Spec::self_signed);
    let plan = Rig::with(certs.len()).set("pools.api.ca", "backends.crt");
    plan.files.write("backends.crt", certs[..4].iter().map(Cert::pem).collect::<String>());
    plan.backends.iter().zip(&certs).for_each(|(backend, cert)| backend.behave(|mock| mock.cert = cert.clone()));
    let rig = plan.start_unready().await;
    for (backend, state) in ["ready", "ready", "unready", "unready", "unready"].into_iter().enumerate() {
        rig.wait_for(backend, state).await;
    }
    for (backend, cause) in [(2, "expired"), (3, "name_mismatch"), (4, "unknown_authority")] {
        rig.logged(&[&format!(r#""cause":"{cause}""#), &rig.backends[backend].address.to_string()]).await;
    }
}

#[tokio::test]
async fn a_backend_with_a_good_certificate_and_not_its_key_gets_nothing() {
    for versions in [&[&TLS12], &[&TLS13]].map(|versions| &*Vec::leak(versions.to_vec())) {
        let stolen = Cert { key: Spec::user("thief").issue().key, ..pki().server.clone() };
        let rig = Rig::with(1)
            .behave(|mock| (mock.cert, mock.tls_versions) = (stolen.clone(), versions))
            .start_unready()
            .await;
        rig.logged(&[r#""side":"backend""#, "BadSignature"]).await;
        assert!(rig.dial().token("token-a").h2().await.get("/api").await.status.is_server_error());
        assert!(rig.backends.seen("/").is_empty());
    }
}

#[tokio::test]
async fn a_client_with_a_huge_certificate_can_come_back_though_it_cannot_resume() {
    let rig = Rig::with(1).start().await;
    for (padding, resumes) in [(1, true), (63_000, false)] {
        let cert = Spec::nameless().common_name(&"x".repeat(padding)).common_name("zed").issue();
        for version in [&TLS12, &TLS13] {
            let dial = rig.dial().version(version).cert(&cert);
            for resumed in [false, resumes] {
                let client = dial.h2().await;
                assert_eq!((client.get("/api").await.status.as_u16(), client.resumed), (200, resumed));
            }
        }
    }
}

#[tokio::test]
async fn start_and_reload_refuse_a_certificate_that_trusted_by_would_reject() {
    let route = json!([{"names": ["api.test"], "trusted_by": "ca.crt"}]);
    let rig = Rig::with(1).set("listeners.api.routes", route).start().await;
    rig.files.write_pair("server", &Spec::server(&["*.test"]).issue_by(&Ca::new("corp")));
    for outcome in [rig.reload().await, rig.files.apilb(&["run", "--config", "apilb.toml"]).await] {
        assert!(outcome.code != Some(0) && outcome.says("the clients of api.test would refuse"), "{outcome:#?}");
    }
    assert!(serves(rig.dial(), &pki().server).await);
}

#[tokio::test]
async fn p384_is_used_only_with_a_client_that_has_nothing_cheaper() {
    use rustls::crypto::aws_lc_rs::{default_provider, kx_group};
    let rig = Rig::with(1).start().await;
    for groups in [vec![kx_group::X25519, kx_group::SECP384R1], vec![kx_group::SECP384R1]] {
        let first = groups[0].name();
        let provider = rustls::crypto::CryptoProvider { kx_groups: groups, ..default_provider() };
        let config = crate::support::tls::client_with(provider, None, &[&TLS13]);
        let socket = tokio::net::TcpStream::connect(rig.proxy.address("api")).await.unwrap();
        let connector = tokio_rustls::TlsConnector::from(std::sync::Arc::new(config));
        let stream = connector.connect("localhost".try_into().unwrap(), socket).await.unwrap();
        let session = stream.get_ref().1;
        assert_eq!(session.negotiated_key_exchange_group().map(|group| group.name()), Some(first));
        assert_eq!(session.handshake_kind(), Some(rustls::HandshakeKind::Full));
    }
}

#[tokio::test]
async fn the_expiry_of_a_ca_in_a_bundle_counts_only_if_something_chains_to_it() {
    let ending = |name: &str, days| {
        let spec = Spec::server(&["127.0.0.1"]).common_name(name).marked_as_ca();
        spec.valid(time::Duration::days(-9), time::Duration::days(days)).self_signed()
    };
    let (expired, idle, used) = (ending("expired", -1), ending("idle", 3), ending("used", 3));
    let plan = Rig::with(1).behave(|mock| mock.cert = used.clone()).set("pools.api.ca", "bundle.crt");
    plan.files.write("bundle.crt", [expired.pem(), idle.pem(), used.pem(), pki().ca.pem()].concat());
    let rig = plan.start().await;
    let warned = |text: &str| ["expired", "idle", "used"].map(|name| text.contains(&format!("CN={name}")));

    for _ in ["at the start", "after a reload"] {
        assert_eq!(warned(&rig.admin("/metrics").await.1), [false, false, true]);
        rig.reload().await.success();
    }
    rig.logged(&["CN=used", "expires in 2 days"]).await;
    assert_eq!(warned(&rig.log()), [false, false, true]);
    assert_eq!(warned(&rig.control(&["check"]).await.success().stderr), [false, false, false]);
    assert_eq!(warned(&rig.control(&["check", "--live"]).await.success().stderr), [false, false, true]);
}

#[tokio::test]
async fn memory_grows_with_pools_plus_certificates_and_not_with_their_product() {
    let (few, many) = (memory_with_pools_and_certificates(75).await, memory_with_pools_and_certificates(300).await);
    // Four times the count takes under four times the memory. A TLS configuration for each pair makes that nine.
    assert!(many < 5 * few, "{} MiB, then {} MiB", few >> 20, many >> 20);
}

async fn memory_with_pools_and_certificates(count: usize) -> usize {
    let certificates: Vec<_> = (0..count).map(|n| Spec::server(&[&format!("c{n}.test")]).issue()).collect();
    let mut plan = also_serving(&certificates.iter().map(|cert| (cert, &[][..])).collect::<Vec<_>>());
    let backend = plan.backends[0].address.to_string();
    for n in 0..count {
        plan = plan.set(
            &format!("pools.p{n}"),
            json!({"backends": backend, "ca": "ca.crt", "health": {"scheme": "tcp", "interval": "1m"}}),
        );
    }
    let routes: Vec<_> = (0..count).map(|n| json!({"names": format!("c{n}.test"), "pool": format!("p{n}")})).collect();
    let rig = plan.set("listeners.api.routes", routes).start().await;
    assert!(serves(rig.dial().name(&format!("c{}.test", count - 1)), &certificates[count - 1]).await);
    rig.memory()
}
