//! Each cause of a failed handshake, on each side that can have it: one record, with the side, the cause and a fix.

use crate::support::*;
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rustls::version::{TLS12, TLS13};
use serde_json::{Value, json};
use std::net::SocketAddr;
use std::sync::Arc;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector};

const TLS_1_0: u8 = 1;
const TLS_1_2: u8 = 3;

/// Waits for the record, and checks that its message and its fix hold these words.
async fn recorded(proxy: &Proxy, side: &str, cause: &str, message: &str, fix: &str) -> Value {
    let record = proxy.logged(&[&format!(r#""side":"{side}""#), &format!(r#""cause":"{cause}""#)]).await;
    let holds = |field: &str, words| record[field].as_str().unwrap().contains(words);
    assert!(holds("message", message) && holds("fix", fix) && holds("peer", "127.0.0.1:"), "{record:#}");
    assert!(counted(proxy, side, cause).await >= 1);
    record
}

async fn counted(proxy: &Proxy, side: &str, cause: &str) -> u64 {
    let series = format!(r#"apilb_handshake_failures_total{{side="{side}",cause="{cause}"}} "#);
    proxy.admin("/metrics").await.1.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok()).unwrap_or(0)
}

async fn serving(cert: Cert) -> Rig {
    let plan = Rig::with(1);
    plan.files.write_pair("server", &cert);
    plan.start().await
}

/// A hello with one cipher suite, and the extensions that TLS 1.2 needs.
fn hello(minor_version: u8, suite: u16) -> Vec<u8> {
    let extensions = [0, 16, 0, 10, 0, 4, 0, 2, 0, 23, 0, 13, 0, 4, 0, 2, 4, 3];
    let body = [&[3, minor_version][..], &[7; 32], &[0, 0, 2], &suite.to_be_bytes(), &[1, 0], &extensions].concat();
    [&[22, 3, 1, 0, body.len() as u8 + 4, 1, 0, 0, body.len() as u8][..], &body].concat()
}

fn alert(description: u8) -> Vec<u8> {
    vec![21, 3, 3, 0, 2, 2, description]
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn store(ca: &Ca) -> Arc<rustls::RootCertStore> {
    let mut store = rustls::RootCertStore::empty();
    store.add(ca.der.clone()).unwrap();
    Arc::new(store)
}

/// Connects as a client that verifies, and that must refuse what it gets.
async fn refuse(rig: &Rig, name: &str, trusted: &Ca, version: &'static rustls::SupportedProtocolVersion) {
    let builder = rustls::ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[version]).unwrap();
    let config = builder.with_root_certificates(store(trusted)).with_no_client_auth();
    let stream = TcpStream::connect(rig.address("api")).await.unwrap();
    let handshake = TlsConnector::from(Arc::new(config)).connect(name.to_owned().try_into().unwrap(), stream);
    soon("the handshake to fail", handshake).await.unwrap_err();
}

/// A backend that does `serve` to each connection, and then reads it to its end.
async fn stand_in<F: Future<Output = Option<TcpStream>> + Send>(
    serve: impl Fn(TcpStream) -> F + Clone + Send + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let serve = serve.clone();
            tokio::spawn(async move { serve(stream).await?.read_to_end(&mut Vec::new()).await.ok() });
        }
    });
    address
}

async fn answering(bytes: impl Into<Vec<u8>>) -> SocketAddr {
    let bytes = bytes.into();
    stand_in(move |mut stream| {
        let bytes = bytes.clone();
        async move { stream.write_all(&bytes).await.ok().map(|()| stream) }
    })
    .await
}

/// Like etcd, it insists on a client certificate from the cluster's CA.
async fn demanding(version: &'static rustls::SupportedProtocolVersion) -> SocketAddr {
    let verifier =
        rustls::server::WebPkiClientVerifier::builder_with_provider(store(&pki().ca), provider()).build().unwrap();
    let config = rustls::ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[version])
        .unwrap()
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(rustls::sign::SingleCertAndKey::from(pki().server.certified())));
    let acceptor = TlsAcceptor::from(Arc::new(config));
    stand_in(move |stream| {
        let accept = acceptor.accept(stream).into_fallible();
        async move { accept.await.err().map(|(_, stream)| stream) }
    })
    .await
}

fn before(backend: SocketAddr) -> Plan {
    Rig::with(0).set("pools.api.backends", json!([backend]))
}

#[tokio::test]
async fn plain_http_gets_a_400_with_the_https_url() {
    let rig = Rig::with(1).start().await;
    let mut wire = rig.dial().tcp().await;
    wire.send("GET /version?token=hush HTTP/1.1\r\nHost: api.test:7443\r\n\r\n").await;
    let (head, body) = wire.response().await;
    assert_eq!(head.status(), 400);
    assert!(String::from_utf8(body).unwrap().ends_with("Use https://api.test:7443/version?token=hush\n"));
    drop(wire);
    recorded(&rig, "client", "plain_http", "plain HTTP", "https://api.test:7443").await;
    assert!(!rig.log().contains("hush"));

    let mut wire = rig.dial().tcp().await;
    wire.send("POST / HTTP/1.0\nAccept: application/json\nHost: <b>\n\n").await;
    wire.send(noise(200_000)).await;
    let status: Value = serde_json::from_slice(&wire.response().await.1).unwrap();
    assert!(status["message"].as_str().unwrap().ends_with(&format!("https://{}/", rig.address("api"))), "{status}");
}

#[tokio::test]
async fn a_clients_first_bytes_are_named_for_what_they_are() {
    let cases = [
        (b"SSH-2.0-x\r\n".to_vec(), "not_tls", "\"SSH-2.0-\"", "the right port"),
        (
            b"PROXY UNKNOWN\r\n".to_vec(),
            "unexpected_proxy_protocol",
            "PROXY",
            "add 127.0.0.1 to the listener's proxy_protocol_from",
        ),
        (hello(TLS_1_0, 0x002f), "no_shared_version", "offered TLS 1.0, and we accept TLS 1.2 and 1.3", "update"),
        (hello(TLS_1_2, 0x002f), "no_shared_cipher", "TLS_RSA_WITH_AES_128_CBC_SHA", "use one of those"),
        (hello(TLS_1_2, 0xc02b)[..20].to_vec(), "other", "after 20 bytes", "MTU"),
    ];
    let rig = Rig::with(1).start().await;
    for (bytes, cause, message, fix) in cases {
        let mut wire = rig.dial().tcp().await;
        wire.send(bytes).await;
        wire.finish().await;
        recorded(&rig, "client", cause, message, fix).await;
    }
}

#[tokio::test]
async fn a_client_below_min_tls_version_or_with_another_protocol_is_told_apart() {
    let rig = Rig::with(1).set("listeners.api.min_tls_version", "1.3").start().await;
    rig.dial().version(&TLS12).handshake(&["h2"]).await.unwrap_err();
    recorded(&rig, "client", "no_shared_version", "offered TLS 1.2, and we accept only TLS 1.3", "min_tls_version")
        .await;
    rig.dial().handshake(&["imap"]).await.unwrap_err();
    let record = recorded(&rig, "client", "no_shared_alpn", "imap, and we accept h2 and http/1.1", "passthrough").await;
    assert_eq!(record["sni"], "api.test");
}

#[tokio::test]
async fn a_stalled_client_times_out() {
    let rig = Rig::with(0).set("pools.api.backends", "127.0.0.1:1").set("timeouts.handshake", "200ms").start().await;
    let _wire = rig.dial().tcp().await;
    recorded(&rig, "client", "timeout", "in 200ms", "timeouts.handshake").await;
}

#[tokio::test]
async fn closing_before_a_byte_is_counted_and_not_logged() {
    let rig = before(stand_in(async |_| None).await).start().await;
    drop(rig.dial().tcp().await);
    for side in ["client", "backend"] {
        until("the count", async || counted(&rig, side, "closed_early").await > 0).await;
    }
    rig.logged(&["backend state", "without answering our ClientHello"]).await;
    assert!(rig.records(&["closed_early"]).is_empty());
}

#[tokio::test]
async fn a_client_that_refuses_our_certificate_gets_its_likely_reason() {
    let (stranger, ours) = (Ca::new("stranger"), || Spec::server(&["api.test"]));
    let cases = [
        (ours(), "api.test", &stranger, "does not trust that issuer", "add \"CN=kubernetes\""),
        (ours(), "other.test", &pki().ca, "not valid for other.test (its names: api.test)", "names other.test"),
        (ours(), "127.0.0.1", &pki().ca, "127.0.0.1, the address that the client probably dialled", "names 127.0.0.1"),
        (ours().expired(), "api.test", &pki().ca, "which expired at", "renew"),
        (ours().not_yet_valid(), "api.test", &pki().ca, "not valid until", "clocks"),
    ];
    for (spec, name, trusted, message, fix) in cases {
        let rig = serving(spec.issue()).await;
        refuse(&rig, name, trusted, &TLS13).await;
        let record = recorded(&rig, "client", "peer_rejected_certificate", message, fix).await;
        assert_eq!([&record["our_subject"], &record["our_issuer"]], ["CN=api.test", "CN=kubernetes"]);
        assert_eq!(record["our_file"], json!(rig.files.path("server.crt").canonicalize().unwrap()));
    }
}

#[tokio::test]
async fn behind_nat_the_name_of_our_certificate_is_not_called_right() {
    let rig = serving(Spec::server(&["127.0.0.1"]).issue()).await;
    refuse(&rig, "192.0.2.1", &pki().ca, &TLS13).await;
    let record =
        recorded(&rig, "client", "peer_rejected_certificate", "lacks it (its names: 127.0.0.1)", "certSANs").await;
    assert!(!record["message"].as_str().unwrap().contains("name and dates are right"), "{record:#}");
}

#[tokio::test]
async fn a_clients_alert_is_not_explained_by_a_guess_that_contradicts_it() {
    for (description, cause, message, fix) in [
        (44, "peer_rejected_certificate", "revoked", "CRL"),
        (43, "peer_rejected_certificate", "usage or key", "serverAuth"),
        (48, "peer_rejected_certificate", "or lacks an intermediate CA", "trusts"),
        (40, "no_shared_cipher", "after we had chosen from its offer", "client's own error"),
    ] {
        let rig = Rig::with(1).start().await;
        let mut client = TcpStream::connect(rig.address("api")).await.unwrap();
        client.write_all(&[hello(TLS_1_2, 0xc02b), alert(description)].concat()).await.unwrap();
        recorded(&rig, "client", cause, message, fix).await;
    }
}

#[tokio::test]
async fn a_backends_alert_is_not_explained_by_a_guess_that_contradicts_it() {
    for (description, message, fix) in
        [(45, "a clock is wrong", "clock"), (44, "revoked", "CRL"), (43, "usage", "clientAuth")]
    {
        let identity = json!({"cert": "front-proxy.crt", "key": "front-proxy.key"});
        let plan = before(answering(alert(description)).await).passthrough().set("pools.api.kind", "tcp");
        let rig = plan.set("pools.api.health", identity).set("pools.api.health.scheme", "https").start().await;
        recorded(&rig, "backend", "peer_rejected_certificate", message, fix).await;
    }
}

#[tokio::test]
async fn leaving_after_the_handshake_is_a_guess_and_only_for_a_name_that_we_lack() {
    let rig = Rig::with(1).start().await;
    for name in ["api.test", "other.test"] {
        let mut wire = rig.dial().name(name).wire().await;
        wire.finish().await;
        wire.rest().await;
    }
    recorded(&rig, "client", "peer_rejected_certificate", "probably refused our certificate for other.test", "names")
        .await;
    assert_eq!(counted(&rig, "client", "peer_rejected_certificate").await, 1);
}

#[tokio::test]
async fn a_client_certificate_judged_after_the_handshake_gets_the_same_record() {
    let user = || Spec::user("zed");
    let cases = [
        (user().issue_by(&Ca::new("stranger")), "unknown_authority", "CN=stranger", "pools.api.client_ca"),
        (user().expired().issue(), "expired", "expired at", "renew"),
        (user().not_yet_valid().issue(), "not_yet_valid", "not valid until", "clocks"),
        (user().usage(&[ServerAuth]).issue(), "wrong_usage", "extended key usage", "clientAuth"),
    ];
    let rig = Rig::with(1).start().await;
    for (cert, cause, message, fix) in cases {
        assert_eq!(rig.dial().cert(&cert).h2().await.get("/api").await.status, 401);
        assert_eq!(recorded(&rig, "client", cause, message, fix).await["their_subject"], "CN=zed");
    }
}

#[tokio::test]
async fn repeats_are_folded_and_each_distinct_failure_appears() {
    let (rig, stranger) = (Rig::with(1).start().await, Ca::new("stranger"));
    for name in ["api.test"; 30].into_iter().chain(["localhost"]) {
        refuse(&rig, name, &stranger, &TLS13).await;
    }
    until("each to be counted", async || counted(&rig, "client", "peer_rejected_certificate").await == 31).await;
    rig.logged(&["peer_rejected_certificate", r#""sni":"localhost""#]).await;
    let records = || rig.records(&["peer_rejected_certificate", r#""sni":"api.test""#]);
    let total = || records().iter().map(|record| record["count"].as_u64().unwrap()).sum::<u64>();
    until("the count of the repeats", async || total() == 30).await;
    assert!(records().len() <= 3);
}

#[tokio::test]
async fn a_backends_certificate_is_refused_with_its_cause_and_address() {
    let server = || Spec::server(&["127.0.0.1"]);
    let cases = [
        (server().issue_by(&Ca::new("stranger")), "unknown_authority", "CN=stranger", "the pool's ca"),
        (server().expired().issue(), "expired", "expired at", "renew"),
        (server().not_yet_valid().issue(), "not_yet_valid", "not valid until", "clocks"),
        (
            Spec::server(&["a.test"]).issue(),
            "name_mismatch",
            "not valid for 127.0.0.1 (its names: a.test)",
            "server_name",
        ),
        (server().usage(&[ClientAuth]).issue(), "wrong_usage", "extended key usage", "serverAuth"),
    ];
    let plan = Rig::with(cases.len());
    plan.backends.iter().zip(&cases).for_each(|(backend, case)| backend.behave(|mock| mock.cert = case.0.clone()));
    let rig = plan.start_unready().await;
    for (backend, (_, cause, message, fix)) in rig.backends.iter().zip(cases) {
        let record = recorded(&rig, "backend", cause, message, fix).await;
        assert_eq!(record["peer"], backend.address.to_string());
        assert!(record["their_not_after"].is_string() && backend.seen("/").is_empty(), "{record}");
    }
}

#[tokio::test]
async fn a_backends_first_bytes_are_named_for_what_they_are() {
    let cases = [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n".to_vec(), "plain_http", "\"HTTP/1.1 400 Bad Request\"", "TLS port"),
        (b"SSH-2.0-\x1b[2J\r\n".to_vec(), "not_tls", r"SSH-2.0-\u{1b}[2J", "address and port"),
        (alert(70), "no_shared_version", "we offered TLS 1.2 and 1.3", "enable"),
        (alert(40), "no_shared_cipher", "probably", "--tls-cipher-suites"),
        (alert(120), "no_shared_alpn", "http/1.1", "health.scheme"),
        (alert(80), "other", "InternalError", "the backend's log"),
    ];
    for (bytes, cause, message, fix) in cases {
        let rig = before(answering(bytes).await).start().await;
        recorded(&rig, "backend", cause, message, fix).await;
    }
}

#[tokio::test]
async fn a_backend_that_drops_our_hello_is_plain_only_if_it_serves_http() {
    for (status, reason) in [("404 Not Found", "speaks plain HTTP"), ("400 Bad Request", "without answering")] {
        let backend = stand_in(move |mut stream| async move {
            stream.read_u8().await.ok().filter(|&first| first == b'G')?;
            stream.write_all(format!("HTTP/1.0 {status}\r\n\r\n").as_bytes()).await.ok().map(|()| stream)
        });
        let rig = before(backend.await).start().await;
        until(reason, async || rig.status().await.to_string().contains(reason)).await;
        assert_eq!(counted(&rig, "backend", "plain_http").await > 0, status.starts_with("404"));
    }
}

#[tokio::test]
async fn a_stalled_backend_times_out() {
    let rig = before(answering([]).await).set("timeouts.handshake", "200ms").start().await;
    recorded(&rig, "backend", "timeout", "in 200ms", "frozen").await;
}

#[tokio::test]
async fn a_probe_in_plain_http_learns_that_the_backend_wants_tls() {
    let rig = Rig::with(1).set("pools.api.health.scheme", "http").start_unready().await;
    recorded(&rig, "backend", "tls_expected", "speaks TLS", "health.scheme = \"https\"").await;
}

#[tokio::test]
async fn a_backend_that_wants_another_certificate_says_so_in_either_version() {
    for version in [&TLS12, &TLS13] {
        let plan = async || before(demanding(version).await).passthrough().set("pools.api.kind", "tcp");
        let rig = plan().await.set("pools.api.health.scheme", "https").start().await;
        recorded(&rig, "backend", "certificate_required", "we had none", "health.cert").await;

        let wrong = json!({"cert": "front-proxy.crt", "key": "front-proxy.key"});
        let rig = plan().await.set("pools.api.health", wrong).start().await;
        let record = recorded(&rig, "backend", "peer_rejected_certificate", "probably", "--trusted-ca-file").await;
        assert_eq!(record["our_issuer"], "CN=front-proxy-ca");
    }
}

#[tokio::test]
async fn passthrough_reports_the_alerts_that_it_can_see() {
    for (version, message) in [(&TLS12, "UnknownCA"), (&TLS13, "probably refused")] {
        let rig = Rig::with(1).passthrough().start().await;
        rig.dial().version(version).h2().await.get("/version").await;
        refuse(&rig, "api.test", &Ca::new("stranger"), version).await;
        let record = recorded(&rig, "client", "peer_rejected_certificate", message, "check --live").await;
        assert_eq!(record["backend"], rig.backends[0].address.to_string());
        assert_eq!(counted(&rig, "client", "peer_rejected_certificate").await, 1);

        rig.dial().version(&TLS12).handshake(&["imap"]).await.unwrap_err();
        recorded(&rig, "backend", "no_shared_alpn", "the client offered imap", "offer a protocol").await;
    }
}

#[tokio::test]
async fn the_manual_explains_each_cause() {
    let manual = include_str!("../../docs/troubleshooting.md");
    let metrics = Rig::with(1).start().await.admin("/metrics").await.1;
    let causes: Vec<_> =
        metrics.lines().filter_map(|line| line.split_once(r#"side="client",cause=""#)?.1.split('"').next()).collect();
    assert!(causes.len() >= 17);
    assert_eq!(causes.iter().find(|cause| !manual.contains(&format!("| `{cause}` |"))), None);
}
