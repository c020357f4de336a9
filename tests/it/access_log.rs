//! The access log says who did what and how it ended, and no log holds a token.

use crate::support::*;
use base64::Engine;
use serde_json::{Value, json};

async fn entry(rig: &Rig, mark: &str) -> Value {
    rig.logged(&[r#""message":"access""#, mark]).await
}

#[tokio::test]
async fn a_line_has_user_verb_resource_backend_status_duration_and_bytes() {
    let rig = Rig::with(1).set("log.access", true).start().await;
    let client = rig.dial().cert(&Spec::user("alice").issue()).h2().await;
    client.send(Call::post("/apis/apps/v1/namespaces/shop/deployments", "12345")).await.backend();
    let line = entry(&rig, "deployments").await;
    let expected = json!({"user": "alice", "verb": "create", "resource": "deployments", "namespace": "shop",
        "backend": rig.backends[0].address, "client": client.local, "status": 200, "bytes": 5, "end": "complete"});
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&line[field], value, "{field} in {line}");
    }
    assert!(line["duration_ms"].as_f64() > Some(0.0));
}

#[tokio::test]
async fn a_line_leads_to_the_audit_log_and_to_the_credential() {
    let rig = Rig::with(1).set("log.access", true).start().await;
    let ask = async |client: &Client, resource: &str, code| {
        let call = Call::post(&format!("/api/v1/{resource}"), "").header("user-agent", "agent/v1").hold();
        let answer = async { rig.backends.held().await.reply(Reply::with(code, &[("audit-id", "id-1")], "")) };
        tokio::join!(client.send(call), answer);
        entry(&rig, resource).await
    };
    let client = rig.dial().cert(&Spec::user("alice").issue()).h2().await;
    let line = ask(&client, "pods", 201).await;
    assert_eq!(json!([line["who"], line["user_agent"], line["audit_id"]]), json!(["user:alice", "agent/v1", "id-1"]));
    let der = rig.backends.seen("pods")[0].values("x-remote-extra-authentication.kubernetes.io%2fcredential-id");
    assert_eq!(line["certificate"], der[0].replace("X509SHA256=", "cert:"));

    let client = rig.dial().token("token-bob").h2().await;
    let refused = ask(&client, "secrets", 401).await;
    assert_eq!(json!([refused["who"], refused["user"]]), json!(["address:127.0.0.1/32", null]));
    let accepted = ask(&client, "leases", 201).await;
    assert_eq!(json!([refused["token"], accepted["token"]]), json!([null, crate::block::token_rule("token-bob")]));
}

#[tokio::test]
async fn a_line_says_why_a_stream_ended() {
    let rig = Rig::with(1).set("log.access", true).start().await;
    let client = rig.client().await;
    drop(client.stream("/api/v1/nodes?watch=true").await);
    assert_eq!(entry(&rig, "nodes").await["end"], "client_closed");

    let (mut body, feed) = rig.held_stream(&client, "/api/v1/namespaces/a/pods/chatty/log", "text/plain").await;
    feed.send("abc").await;
    body.exactly(3).await;
    feed.abort().await;
    let line = entry(&rig, "chatty").await;
    assert_eq!((&line["end"], &line["bytes"]), (&json!("backend_cut"), &json!(3)));

    let mut exec = exec::echoing_exec(&rig.dial()).await;
    rig.backends[0].kill();
    exec.rest().await;
    drop(exec);
    let line = entry(&rig, r#""exec""#).await;
    assert_eq!((&line["end"], &line["status"]), (&json!("backend_cut"), &json!(101)));

    client.get("/api/v1/services").await;
    assert_eq!(entry(&rig, "services").await["status"], 503);
}

#[tokio::test]
async fn a_passthrough_connection_gets_a_line() {
    let rig = Rig::with(1).passthrough().set("log.access", true).start().await;
    rig.dial().h1().await.send(Call::post("/api", noise(10_000))).await.backend();
    let line = entry(&rig, "api.test").await;
    assert!(line["backend"] == json!(rig.backends[0].address) && line["bytes"].as_u64() > Some(10_000), "{line}");
}

#[tokio::test]
async fn it_is_off_by_default_and_can_go_to_a_file_that_a_reload_reopens() {
    let mut rig = Rig::with(1).start().await;
    let client = rig.client().await;
    rig.settings.set("log.access", "access.log");
    let (path, rotated) = (rig.files.path("access.log"), rig.files.path("access.log.1"));
    for resource in ["secrets", "leases"] {
        rig.reload().await.success();
        client.get(&format!("/api/v1/{resource}")).await.backend();
        until("the line", async || std::fs::read_to_string(&path).unwrap().contains(resource)).await;
        std::fs::rename(&path, &rotated).unwrap();
    }
    assert!(rig.records(&[r#""message":"access""#]).is_empty());
}

#[tokio::test]
async fn in_text_a_peer_cannot_forge_a_line_or_reach_the_terminal() {
    let (port, plan) = (Port::reserve("127.0.0.1:0"), Rig::with(1).set("log.access", "access.log"));
    let plan = plan.set("listeners.api.address", json!(port.address));
    plan.files.write("apilb.toml", plan.settings.text());
    let visit = async {
        let dial = Dial::to(port.address).cert(&Spec::user("eve\nforged\x1b[2J\u{9b}2J").issue());
        eventually("the proxy", async || dial.try_http(Http::H2).await.ok()).await.get("/api/v1/nodes").await;
        Dial::to(port.address).h1().await.get("/api/v1/namespaces/a%0Aforged%1B%C2%9B/pods").await.backend();
        let read = || std::fs::read_to_string(plan.files.path("access.log")).ok();
        eventually("both lines", async || read().filter(|log| log.contains("nodes") && log.contains("pods"))).await
    };
    let log = tokio::select! {
        outcome = plan.files.apilb(&["run", "--config", "apilb.toml"]) => panic!("{outcome:#?}"),
        log = visit => log,
    };
    assert_eq!(log.lines().count(), 2, "{log}");
    assert!(log.contains("status=401") && log.chars().all(|c| c == '\n' || !c.is_control()), "{log:?}");
}

#[tokio::test]
async fn no_token_is_logged_or_shown_wherever_it_travelled() {
    const SECRET: &str = "s3cr3t-0123456789";
    let encoded = base64::prelude::BASE64_URL_SAFE_NO_PAD.encode(SECRET);
    let plan = Rig::with(1).set("log.access", true).set("log.level", "debug").set("limits.header_bytes", 16384);
    plan.files.write("token", format!("token-user.{SECRET}"));
    let rig = plan.set("pools.api.health.token_file", "token").start().await;
    let calls = || {
        [
            Call::get("/api").token(&format!("token-user.{SECRET}")),
            Call::get("/api").token(SECRET),
            Call::get("/api").header("authorization", format!("Basic {encoded}")),
            Call::get("/api").header("proxy-authorization", SECRET).header("cookie", format!("session={SECRET}")),
            Call::get(&format!("/api/v1/pods?access_token={SECRET}&watch=true&timeoutSeconds=0")),
            Call::get(&format!("/healthz?token={SECRET}")),
            Call::get(&format!("/api/v1/namespaces/a/services/web/proxy/reset/{SECRET}")),
            Call::post("/apis/authentication.k8s.io/v1/tokenreviews", SECRET),
            Call::get("/api").token(&SECRET.repeat(1200)),
        ]
    };
    // The second time round the backend is dead, so each request leaves an error behind.
    let mut shown = String::new();
    for _ in 0..2 {
        for http in [Http::H1, Http::H2] {
            for call in calls() {
                let _ = rig.dial().http(http).await.try_open(call).await;
            }
        }
        let mut wire = rig.dial().wire().await;
        let protocols = format!("Sec-WebSocket-Protocol: base64url.bearer.authorization.k8s.io.{encoded}\r\n");
        wire.send(rig.dial().upgrade_request(
            "GET",
            &format!("{}&command={SECRET}", exec::EXEC),
            "websocket",
            &protocols,
        ))
        .await;
        wire.head().await;
        shown += &rig.admin("/status").await.1;
        shown +=
            &format!("{:?}", rig.control(&["drain", &rig.name_of(0), "--force", "--wait", "--timeout", "100ms"]).await);
        rig.control(&["undrain", &rig.name_of(0)]).await.success();
        rig.backends[0].kill();
    }
    let request = format!("GET /api?token={SECRET} HTTP/1.1\r\nAuthorization: Bearer {SECRET}\r\nbroken\r\n\r\n");
    for mut wire in [rig.dial().tcp().await, rig.dial().wire().await] {
        wire.send(&request).await;
        wire.rest().await;
    }
    rig.dial().h1().await.get("/api/v1/lasts").await;
    entry(&rig, "lasts").await;

    for path in ["/", "/status", "/metrics"] {
        shown += &rig.admin(path).await.1;
    }
    for line in shown.lines().chain(rig.log().lines()) {
        assert!(!line.contains(&SECRET[..6]) && !line.contains(&encoded[..8]), "{line:.500}");
    }
}

#[tokio::test]
async fn a_line_does_not_call_our_own_error_complete() {
    let rig = Rig::with(1).set("log.access", true).start().await;
    let client = rig.client().await;
    rig.dial().cert(&Spec::user("eve").expired().issue()).h2().await.get("/api/v1/secrets").await;
    assert_eq!(entry(&rig, "secrets").await["end"], "refused");
    let broken = async { drop(rig.backends.held().await) };
    tokio::join!(client.send(Call::post("/api/v1/nodes", "node").hold()), broken);
    assert_eq!(entry(&rig, "nodes").await["end"], "backend_cut");
    rig.backends[0].kill();
    rig.wait_for(0, "draining").await;
    client.get("/api/v1/services").await;
    assert_eq!(entry(&rig, "services").await["end"], "no_backend");
}
