//! Passthrough, routes by name, pools that are not apiservers, and IPv6.

use crate::support::*;
use serde_json::json;
use tokio::io::AsyncWriteExt;

/// Terminates into mock 0, passes `through.test` to mock 1, and terminates `other.test` into mock 1.
async fn two_pools() -> (Rig, Cert) {
    let plan = Rig::with(2);
    let own = Spec::server(&["through.test", "127.0.0.1"]).issue();
    plan.backends[1].behave(|backend| backend.cert = own.clone());
    let [first, second] = [0, 1].map(|index| plan.backends[index].address.to_string());
    let routes = json!([
        {"names": ["through.test"], "mode": "passthrough", "pool": "other"},
        {"names": ["other.test", "*.wild.test"], "pool": "other"},
    ]);
    let plan = plan.set("pools.api.backends", json!([first])).set("listeners.api.routes", routes);
    (plan.set("pools.other", json!({"backends": [second], "ca": "ca.crt"})).start().await, own)
}

#[tokio::test]
async fn passthrough_leaves_tls_to_the_client_and_the_backend() {
    let rig = Rig::with(1).passthrough().start().await;
    let alice = Spec::user("alice").issue();
    for http in [Http::H1, Http::H2] {
        rig.dial().cert(&alice).http(http).await.get("/mine").await.backend();
        let seen = rig.backends.last("/mine");
        assert_eq!((seen.certificate.as_ref(), seen.sni.as_deref()), (Some(&alice.chain[0]), Some("api.test")));
    }
}

#[tokio::test]
async fn listen_and_backend_flags_serve_with_no_file() {
    let backends = Cluster::new(2);
    let [first, second] = [0, 1].map(|index| backends[index].address.to_string());
    let proxy = Proxy::run(Files::default(), &["--listen", "127.0.0.1:0", "--backend", &first, &second]).await;
    let mut clients = Vec::new();
    until("both backends to be used", async || {
        clients.push(proxy.dial().token("token-a").h2().await);
        clients.last().unwrap().get("/mine").await.backend();
        backends.iter().all(|backend| !backend.seen("/mine").is_empty())
    })
    .await;
}

#[tokio::test]
async fn one_listener_terminates_some_names_and_passes_others_through() {
    let (rig, own) = two_pools().await;
    let ours = &pki().server.chain[0];
    let cases = [
        ("api.test", 0, ours),
        ("127.0.0.1", 0, ours),
        ("unknown.test", 0, ours),
        ("other.test", 1, ours),
        ("a.wild.test", 1, ours),
        ("through.test", 1, &own.chain[0]),
        ("THROUGH.test", 1, &own.chain[0]),
    ];
    for (name, backend, certificate) in cases {
        let client = rig.dial().name(name).h1().await;
        assert_eq!((client.get("/api").await.backend(), &client.served), (backend, certificate), "{name}");
    }
}

#[tokio::test]
async fn an_authority_of_another_pool_gets_421_and_other_mismatches_pass() {
    let (rig, _) = two_pools().await;
    for http in [Http::H1, Http::H2] {
        let client = rig.dial().http(http).await;
        for authority in ["other.test", "OTHER.test:6443", "other.test.", "through.test"] {
            let answer = client.send(Call::get("/misdirected").authority(authority)).await;
            assert_eq!(answer.status, 421, "{authority}");
            answer.failure();
        }
        for authority in ["kubernetes.default.svc", "10.96.0.1:443", "[::1]:6443"] {
            assert_eq!(client.send(Call::get("/api").authority(authority)).await.backend(), 0);
        }
        let client = rig.dial().name("other.test").http(http).await;
        assert_eq!(client.send(Call::get("/api").authority("a.wild.test")).await.backend(), 1);
    }
    assert!(rig.backends.seen("/misdirected").is_empty());
}

#[tokio::test]
async fn a_2_kb_client_hello_is_routed_and_relayed_however_it_is_split() {
    let (port, plan) = (TcpBackend::listen().await, Rig::with(1));
    let routes = json!([{"names": ["through.test"], "mode": "passthrough", "pool": "raw"}]);
    let rig = plan.set("pools.raw", port.pool()).set("listeners.api.routes", routes).start().await;
    let hello = client_hello("through.test", 2000);
    for (record_size, write_size) in [(16384, 16384), (16384, 1400), (16384, 3), (512, 700), (1, 997)] {
        let bytes = tls_records(&hello, record_size);
        let mut client = rig.dial().tcp().await;
        for (count, piece) in bytes.chunks(write_size).enumerate() {
            client.send(piece).await;
            pause(u64::from(count < 20)).await;
        }
        assert!(port.next_talker().await.exactly(bytes.len()).await == bytes, "{record_size}, {write_size}");
    }
}

fn tcp_plan(port: &TcpBackend) -> Plan {
    Rig::with(0).passthrough().set("pools.api", port.pool())
}

#[tokio::test]
async fn a_tcp_pool_carries_bytes_that_are_not_tls() {
    let port = TcpBackend::listen().await;
    let rig = tcp_plan(&port).start().await;
    for opening in ["GET /health HTTP/1.1\r\n\r\n", "\0\x01binary", "x", "\x16"] {
        let mut client = rig.dial().tcp().await;
        client.send(opening).await;
        let mut backend = port.next_talker().await;
        assert_eq!(backend.exactly(opening.len()).await, opening.as_bytes());
        backend.send("reply").await;
        drop(backend);
        assert_eq!(client.rest().await, b"reply");
    }
}

#[tokio::test]
async fn a_tcp_pool_lets_the_server_speak_first() {
    let port = TcpBackend::listen().await;
    let rig = tcp_plan(&port).start().await;
    let greet = async {
        let mut open = Vec::new();
        loop {
            let mut tcp = port.listener.accept().await.unwrap().0;
            let _ = tcp.write_all(b"220 ready\r\n").await;
            open.push(tcp);
        }
    };
    let mut client = rig.dial().tcp().await;
    tokio::select! {
        greeting = client.through(b"\r\n") => assert_eq!(greeting, b"220 ready\r\n"),
        () = greet => {}
    }
}

#[tokio::test]
async fn ipv6_works_for_listeners_backends_and_probes() {
    std::net::TcpListener::bind("[::1]:0").expect("this test needs an IPv6 loopback");
    for (terminates, mut plan) in [(true, Rig::with(0)), (false, Rig::with(0).passthrough())] {
        let backend = plan.backends.add("[::1]:0").address.to_string();
        let plan = plan.set("pools.api.backends", json!([backend])).set("admin.address", "[::1]:0");
        let rig = plan.set("listeners.api.address", "[::1]:0").start().await;
        rig.dial().h1().await.get("/six").await.backend();
        assert!(!rig.backends.seen("/readyz").is_empty());
        assert_eq!(rig.backends.last("/six").values("x-forwarded-for") == ["::1"], terminates);
    }
}

#[tokio::test]
async fn a_backend_is_verified_before_it_gets_any_request() {
    let stranger = Spec::server(&["127.0.0.1"]).issue_by(&Ca::new("another CA"));
    for cert in [stranger, Spec::server(&["elsewhere.test"]).issue(), Spec::server(&["127.0.0.1"]).expired().issue()] {
        let plan = Rig::with(1);
        plan.backends[0].behave(|backend| backend.cert = cert);
        plan.backends[0].start();
        let rig = plan.start_unready().await;
        let answer = rig.dial().token("token-a").h2().await.get("/api").await;
        assert!(answer.status.is_server_error(), "{answer:?}");
        answer.failure();
        assert!(rig.backends.seen("").is_empty());
    }
}

#[tokio::test]
async fn server_name_is_what_backends_are_asked_for_and_checked_against() {
    let cert = Spec::server(&["kubernetes"]).issue();
    let plan = Rig::with(1).behave(|backend| backend.cert = cert.clone());
    let rig = plan.set("pools.api.server_name", "kubernetes").start().await;
    rig.client().await;
    assert!(rig.backends.seen("").iter().all(|seen| seen.sni.as_deref() == Some("kubernetes")));
}
