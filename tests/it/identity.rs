//! The backend takes each client for who it would take it for directly, or for nobody.

use crate::support::*;
use http::Version;
use rcgen::ExtendedKeyUsagePurpose::{Any, ServerAuth};
use rustls::version::{TLS12, TLS13};
use serde_json::json;
use time::Duration;

#[tokio::test]
async fn whoami_prints_what_it_prints_directly() {
    let rig = Rig::with(1).start().await;
    let intermediate = pki().ca.intermediate("kubernetes");
    let users = [
        ("groups and a UID", Spec::user("alice").group("dev").group("ops, too").uid("1234").issue()),
        ("several groups in one RDN", Spec::user("bob").groups_in_one_rdn(&["a", "b", "c"]).issue()),
        ("the last CN counts", Spec::user("admin").common_name("carol").issue()),
        ("a node", Spec::user("system:node:a").group("system:nodes").issue()),
        ("already authenticated", Spec::user("dan").group("system:authenticated").group("z").issue()),
        ("not ASCII", Spec::user("Zoë 山田").group("équipe %41").issue()),
        ("X.509 v1", Spec::user("old").group("dev").v1().issue()),
        ("no key usage", Spec::user("any").usage(&[]).issue()),
        ("any key usage", Spec::user("any").usage(&[Any]).issue()),
        ("CA:true", Spec::user("proud").marked_as_ca().issue()),
        ("Ed25519", Spec::user("ed").algorithm(&rcgen::PKCS_ED25519).issue()),
        ("P-521", Spec::user("large").algorithm(&rcgen::PKCS_ECDSA_P521_SHA512).issue()),
        ("RSA", Spec::user("rsa").algorithm(&rcgen::PKCS_RSA_SHA256).issue()),
        ("an intermediate", Spec::user("deep").issue_by(&intermediate)),
    ];
    for (what, cert) in users {
        let direct = Dial::to(rig.backends[0].address).cert(&cert).h2().await.whoami().await.unwrap();
        for (version, http) in [(&TLS13, Http::H2), (&TLS12, Http::H1)] {
            let proxied = rig.dial().version(version).cert(&cert).http(http).await.whoami().await;
            assert_eq!(proxied.expect(what), direct, "{what}");
        }
    }
}

#[tokio::test]
async fn a_valid_certificate_wins_over_a_token() {
    let rig = Rig::with(1).start().await;
    for token in ["token-bob", "wrong"] {
        let client = rig.dial().cert(&Spec::user("alice").issue()).token(token).h2().await;
        assert_eq!(client.whoami().await.unwrap()["username"], "alice");
    }
    // Its success says nothing about the token, which stays off the shared connections.
    assert_eq!(rig.dial().token("wrong").h2().await.get("/alone").await.status, 401);
    assert_eq!(rig.backends.last("/alone").version, Version::HTTP_11);
}

#[tokio::test]
async fn only_certificate_users_travel_with_the_front_proxy_certificate() {
    let rig = Rig::with(1).start().await;
    let users = [
        (rig.dial().cert(&Spec::user("alice").issue()), "alice", Some(&pki().front_proxy.chain[0])),
        (rig.dial().token("token-bob"), "bob", None),
        (rig.dial().cert(&Spec::user("alice").expired().issue()).token("token-bob"), "bob", None),
        (rig.dial(), "system:anonymous", None),
    ];
    for (dial, name, certificate) in users.iter().cycle().take(8) {
        let client = dial.h2().await;
        client.get("/mine/request").await;
        let _watch = client.stream("/mine/pods?watch=true").await;
        dial.tunnel("/mine/tunnel").await;
        for target in ["/mine/request", "/mine/pods", "/mine/tunnel"] {
            let seen = rig.backends.last(target);
            assert_eq!((seen.username(), seen.certificate.as_ref()), (*name, *certificate), "{target}");
        }
    }
}

#[tokio::test]
async fn a_token_joins_http2_after_a_success_and_leaves_on_a_401() {
    let rig = Rig::with(1).start().await;
    rig.backends[0].behave(|backend| {
        backend.script(|seen| (seen.path() == "/broken").then(|| Reply::status(500, "InternalError", "no")));
    });
    let client = rig.dial().token("token-a").h2().await;
    let ask = async |path| (client.get(path).await.status.as_u16(), rig.backends.last(path).version);
    assert_eq!(ask("/broken").await, (500, Version::HTTP_11));
    assert_eq!(ask("/mine").await, (200, Version::HTTP_11));
    assert_eq!(ask("/mine").await, (200, Version::HTTP_2));
    rig.backends[0].behave(|backend| backend.revoked_tokens.push("token-a".into()));
    assert_eq!(ask("/mine").await, (401, Version::HTTP_2));
    assert_eq!(ask("/mine").await, (401, Version::HTTP_11));
    assert!(rig.backends.seen("/readyz").iter().all(|probe| probe.version == Version::HTTP_11));
}

/// The apiserver ignores such headers, and answers as it would an anonymous request.
#[tokio::test]
async fn an_authorization_that_is_no_token_never_joins_http2() {
    let rig = Rig::with(1).start().await;
    let client = rig.dial().h2().await;
    for value in ["Basic YTpi", "Bearer", ""] {
        for _ in 0..2 {
            client.send(Call::get("/public").header("authorization", value)).await.backend();
            assert_eq!(rig.backends.last("/public").version, Version::HTTP_11, "{value:?}");
        }
    }
}

#[tokio::test]
async fn an_invalid_certificate_gets_401_with_the_cause_unless_a_token_comes_with_it() {
    let rig = Rig::with(1).start().await;
    let admin = || Spec::user("admin").group("system:masters");
    let mut without_intermediate = admin().issue_by(&pki().ca.intermediate("lower"));
    without_intermediate.chain.truncate(1);
    let invalid = [
        (admin().issue_by(&Ca::new("another CA")), "unknown_authority"),
        (admin().issue_by(&Ca::new("kubernetes")), "unknown_authority"),
        (admin().self_signed(), "unknown_authority"),
        (without_intermediate, "unknown_authority"),
        (pki().front_proxy.clone(), "unknown_authority"),
        (admin().expired().issue(), "expired"),
        (admin().not_yet_valid().issue(), "not_yet_valid"),
        (admin().usage(&[ServerAuth]).issue(), "wrong_usage"),
        (Spec::nameless().group("system:masters").issue(), "name"),
        (admin().common_name("").issue(), "name"),
    ];
    for (cert, cause) in invalid {
        for call in [Call::get("/secret"), Call::get("/secret").header("x-remote-user", "admin")] {
            let answer = rig.dial().cert(&cert).h2().await.send(call).await;
            assert_eq!(answer.status, 401, "{cause}: {answer:?}");
            assert!(answer.failure().contains(cause), "{cause}: {answer:?}");
        }
        let with_token = rig.dial().cert(&cert).token("token-bob").h1().await;
        assert_eq!(with_token.whoami().await.unwrap()["username"], "bob", "{cause}");
    }
    assert!(rig.backends.seen("/secret").is_empty());
}

#[tokio::test]
async fn an_invalid_certificate_never_turns_anonymous() {
    let rig = Rig::with(1).start().await;
    let dial = rig.dial().cert(&Spec::user("alice").expired().issue());
    for value in ["Basic YTpi", "Bearer", "Bearer ", "Bearer  two-spaces", ""] {
        let answer = dial.h1().await.send(Call::get("/public").header("authorization", value)).await;
        assert_eq!(answer.status, 401, "{value:?}");
    }
    let call = Call::get("/public").token("token-a").header("connection", "authorization");
    dial.h1().await.send(call).await;
    let mut wire = dial.wire().await;
    wire.send(dial.upgrade_request("GET", "/public", "websocket", "Sec-WebSocket-Protocol: v5.channel.k8s.io\r\n"))
        .await;
    assert_eq!(wire.head().await.status(), 401);
    // The apiserver takes a token from a subprotocol only in a WebSocket upgrade.
    let call =
        Call::get("/public").header("sec-websocket-protocol", "base64url.bearer.authorization.k8s.io.dG9rZW4tYQ");
    assert_eq!(dial.h1().await.send(call).await.status, 401);
    assert!(rig.backends.seen("/public").iter().all(|seen| seen.username() != "system:anonymous"));
}

#[tokio::test]
async fn without_front_proxy_a_certificate_gets_401_and_a_token_counts() {
    for plan in [Rig::with(1), Rig::with(1).unset("pools.api.client_ca")] {
        let rig = plan.unset("pools.api.front_proxy").start().await;
        let dial = rig.dial().cert(&Spec::user("alice").issue());
        let answer = dial.h2().await.whoami().await.unwrap_err();
        assert_eq!(answer.status, 401);
        assert!(answer.failure().contains("front_proxy"), "{answer:?}");
        assert_eq!(dial.token("token-bob").h2().await.whoami().await.unwrap()["username"], "bob");
    }
}

#[tokio::test]
async fn a_name_that_no_header_can_carry_is_refused_and_never_trimmed() {
    let rig = Rig::with(1).start().await;
    for odd in ["system:masters ", " system:masters", "system:masters\t", "a\r\nx-remote-group: b", "a\0b", "a\x7fb"] {
        for spec in [Spec::user(odd), Spec::user("alice").group("dev").group(odd)] {
            let answer = rig.dial().cert(&spec.issue()).h2().await.get("/secret").await;
            assert_eq!(answer.status, 401, "{odd:?}");
            assert!(answer.failure().contains("header"), "{answer:?}");
        }
    }
    assert!(rig.backends.seen("/secret").is_empty());
}

#[tokio::test]
async fn a_certificate_without_its_key_gets_nowhere() {
    let rig = Rig::with(1).start().await;
    for spec in [Spec::user("admin"), Spec::user("admin").v1()] {
        let stolen = Cert { chain: spec.issue().chain, key: Spec::user("thief").issue().key };
        for version in [&TLS12, &TLS13] {
            if let Ok(client) = rig.dial().version(version).cert(&stolen).try_http(Http::H1).await {
                assert!(client.try_send(Call::get("/secret")).await.is_err());
            }
        }
    }
    assert!(rig.backends.seen("/secret").is_empty());
}

#[tokio::test]
async fn the_handshake_names_the_client_ca_and_offers_no_early_data() {
    use std::sync::{Arc, Mutex};
    #[derive(Debug, Default)]
    struct Hints(Mutex<Vec<u8>>);
    impl rustls::client::ResolvesClientCert for Hints {
        fn resolve(&self, hints: &[&[u8]], _: &[rustls::SignatureScheme]) -> Option<Arc<rustls::sign::CertifiedKey>> {
            *self.0.lock().unwrap() = hints.concat();
            None
        }

        fn has_certs(&self) -> bool {
            true
        }
    }
    let (rig, hints) = (Rig::with(1).start().await, Arc::new(Hints::default()));
    let dial = rig.dial().configure(|config| {
        config.client_auth_cert_resolver = hints.clone();
        config.enable_early_data = true;
    });
    dial.h1().await.get("/api").await.backend();
    assert!(hints.0.lock().unwrap().ends_with(b"kubernetes"));

    let again = dial.handshake(&["http/1.1"]).await.unwrap();
    assert_eq!(again.get_ref().1.handshake_kind(), Some(rustls::HandshakeKind::Resumed));
    assert!(!again.get_ref().1.is_early_data_accepted());
}

#[tokio::test]
async fn a_resumed_connection_keeps_its_user_and_is_judged_again() {
    for version in [&TLS12, &TLS13] {
        let mut rig = Rig::with(1).start().await;
        let dial = rig.dial().version(version).cert(&Spec::user("alice").issue());
        dial.h2().await.whoami().await.unwrap();
        let resumed = dial.h2().await;
        assert!(resumed.resumed);
        assert_eq!(resumed.whoami().await.unwrap()["username"], "alice");

        rig.files.write("other-ca.crt", Ca::new("another CA").pem());
        rig.settings.set("pools.api.client_ca", "other-ca.crt");
        rig.reload().await.success();
        for client in [resumed, dial.h2().await] {
            assert_eq!(client.whoami().await.unwrap_err().status, 401);
        }
    }
}

#[tokio::test]
async fn a_certificate_stops_working_on_an_open_connection_when_it_expires() {
    let rig = Rig::with(1).start().await;
    let cert = Spec::user("brief").valid(Duration::days(-1), Duration::seconds(6)).issue();
    let client = rig.dial().cert(&cert).h2().await;
    client.whoami().await.unwrap();
    pause(7000).await;
    let answer = client.whoami().await.unwrap_err();
    assert!(answer.status == 401 && answer.failure().contains("expired"), "{answer:?}");
}

#[tokio::test]
async fn identity_headers_from_a_client_never_reach_the_backend() {
    let plan = Rig::with(1).set("pools.api.front_proxy.strip_headers", ["X-Team", "X-Claim-*"]);
    let rig = plan.start().await;
    let forged = ["X-Remote-User", "x-remote-group", "X-REMOTE-UID", "X-Remote-Extra-Scopes", "X-Team", "X-Claim-Role"];
    let users = [rig.dial().cert(&Spec::user("alice").issue()), rig.dial().token("token-bob"), rig.dial()];
    for dial in users {
        for http in [Http::H1, Http::H2] {
            let call = forged.iter().fold(Call::get("/mine"), |call, name| call.header(name, "forged"));
            dial.http(http).await.send(call.header("impersonate-user", "carol")).await.backend();
            assert_eq!(rig.backends.last("/mine").values("impersonate-user"), ["carol"]);
        }
        let lines: String = forged.iter().map(|name| format!("{name}: forged\r\n")).collect();
        let mut wire = dial.wire().await;
        wire.send(dial.upgrade_request("GET", "/mine", "websocket", &lines)).await;
        assert_eq!(wire.head().await.status(), 101);
    }
    for seen in rig.backends.seen("/mine") {
        assert!(seen.headers.values().all(|value| value != "forged"), "{seen:?}");
    }
}

#[tokio::test]
async fn a_client_cannot_remove_our_headers_by_naming_them_in_connection() {
    let rig = Rig::with(1).start().await;
    let client = rig.dial().cert(&Spec::user("alice").group("interns").issue()).h1().await;
    let call = Call::get("/mine").header("connection", "x-remote-user, x-remote-group, x-forwarded-for");
    client.send(call.token("token-bob")).await.backend();
    let seen = rig.backends.last("/mine");
    assert_eq!(seen.values("x-forwarded-for"), ["127.0.0.1"]);
    assert_eq!((seen.username(), &seen.user.as_ref().unwrap()["groups"][0]), ("alice", &json!("interns")));
}

#[tokio::test]
async fn forwarded_for_is_the_true_peer_unless_that_peer_is_listed() {
    let call = || Call::get("/mine").header("x-forwarded-for", "192.0.2.9").header("x-real-ip", "192.0.2.9");
    for (listed, believed) in [("10.0.0.0/8", "127.0.0.1"), ("127.0.0.0/8", "192.0.2.9")] {
        let rig = Rig::with(1).set("listeners.api.forwarded_for_from", [listed]).start().await;
        rig.client().await.send(call()).await.backend();
        let seen = rig.backends.last("/mine");
        // The audit log believes the first address.
        assert_eq!(seen.values("x-forwarded-for")[0].split(',').next(), Some(believed));
        assert_eq!(seen.values("x-real-ip"), [believed]);
    }
}
