//! Costly reads wait their turn in a flood, and nothing else does.

use crate::support::*;
use base64::Engine;
use serde_json::json;
use std::sync::Arc;

const LARGE: &str = "/api/v1/namespaces/bulk/configmaps";

/// Its probes never answer once it is ready, so its limit stays at one.
async fn with_a_limit_of_one(plan: Plan) -> Rig {
    let rig = plan.set("log.access", true).set("pools.api.health.timeout", "5m").start().await;
    rig.dial().cert(&Spec::user("first").issue()).h2().await.get("/version").await.backend();
    rig.backends[0].behave(|backend| backend.script(|seen| (seen.path() == "/readyz").then_some(Reply::Hold)));
    std::mem::forget(rig.backends.held().await);
    rig
}

async fn user(rig: &Rig, name: &str) -> Arc<Client> {
    Arc::new(rig.dial().cert(&Spec::user(name).issue()).h2().await)
}

/// Sends lists that the test answers. Each task yields the answer's head.
fn send(client: &Arc<Client>, target: &'static str, count: usize) -> Vec<tokio::task::JoinHandle<Opened>> {
    let send = |client: Arc<Client>| tokio::spawn(async move { client.open(Call::get(target).hold()).await });
    std::iter::repeat_n(client.clone(), count).map(send).collect()
}

async fn queued(rig: &Rig, count: usize) {
    let line = format!("apilb_protection_queued{{pool=\"api\"}} {count}\n");
    until(&line, async || rig.admin("/metrics").await.1.contains(&line)).await;
}

fn large() -> Reply {
    Reply::with(200, &[("content-encoding", "gzip")], vec![0; 200 << 10])
}

#[tokio::test]
async fn a_flood_waits_and_is_named_while_other_requests_pass() {
    let rig = with_a_limit_of_one(Rig::with(1)).await;
    let (flood, other) = (user(&rig, "it's me").await, user(&rig, "other").await);
    flood.get("/api/v1/nodes").await.backend();
    let _lists = send(&flood, LARGE, 10);
    let mut running = rig.backends.held().await;
    queued(&rig, 9).await;
    for call in [
        Call::post(LARGE, "{}"),
        Call::get(&format!("{LARGE}/one")),
        Call::get(&format!("{LARGE}?fieldSelector=metadata.name%3Done")),
        Call::get("/api/v1/nodes"),
        Call::get(PODS),
    ] {
        assert_eq!(flood.open(call).await.status, 200);
    }
    other.get("/api/v1/secrets").await.backend();
    let line = rig.logged(&["WARN", "is holding"]).await;
    assert_eq!((&line["who"], &line["asks"]), (&json!("user:it's me"), &json!("list configmaps in bulk")));
    assert!(line["block"].as_str().unwrap().starts_with(r#"apilb block "user:it's me" --for 10m --socket "#), "{line}");
    running.reply(large());
    rig.logged(&["holds no more"]).await;
}

#[tokio::test]
async fn the_client_that_has_used_least_is_next() {
    let rig = with_a_limit_of_one(Rig::with(1)).await;
    let (flood, other) = (user(&rig, "flood").await, user(&rig, "other").await);
    let _lists = send(&flood, LARGE, 6);
    let mut floods = rig.backends.held().await;
    queued(&rig, 5).await;
    pause(2000).await;
    let _others = send(&other, LARGE, 2);
    let mut others = rig.backends.held().await;
    assert_eq!(others.seen.username(), "other");
    queued(&rig, 6).await;
    others.reply(large());
    let mut others = rig.backends.held().await;
    assert_eq!(others.seen.username(), "other");
    others.reply(large());
    floods.reply(large());
    assert_eq!(rig.backends.held().await.seen.username(), "flood");
}

#[tokio::test]
async fn a_wait_ends_with_a_429_that_names_the_cause() {
    let rig = with_a_limit_of_one(Rig::with(1)).await;
    let flood = user(&rig, "flood").await;
    let _first = send(&flood, LARGE, 1);
    let _running = rig.backends.held().await;
    let answer = flood.get(LARGE).await;
    assert!(answer.status == 429 && answer.failure().contains("user:flood"), "{answer:?}");
    let seconds: u64 = answer.headers["retry-after"].to_str().unwrap().parse().unwrap();
    assert!((2..=10).contains(&seconds) && answer.json()["details"]["retryAfterSeconds"] == seconds);
    assert_eq!(rig.backends.seen(LARGE).len(), 1);
}

#[tokio::test]
async fn a_client_that_does_not_read_gives_up_its_place() {
    let rig = with_a_limit_of_one(Rig::with(1)).await;
    let _lists = send(&user(&rig, "slow").await, LARGE, 2);
    rig.backends.held().await.reply(Reply::with(200, &[], vec![0; 8 << 20]));
    rig.backends.held().await;
}

#[tokio::test]
async fn a_streaming_list_has_its_place_until_its_bookmark_and_another_watch_until_it_pauses() {
    let rig = with_a_limit_of_one(Rig::with(1)).await;
    let client = user(&rig, "informer").await;
    let _lists = send(&client, "/api/v1/pods?watch=1&sendInitialEvents=true&allowWatchBookmarks=true", 1);
    let feed = rig.backends.held().await.stream(&[("content-type", "application/json")]);
    let _watches = send(&client, "/api/v1/nodes?watch=1", 1);
    queued(&rig, 1).await;
    feed.send(json_event("ADDED", "a", 7)).await;
    pause(600).await;
    assert!(rig.backends.seen("nodes").is_empty());
    let metadata = json!({"resourceVersion": "9", "annotations": {"k8s.io/initial-events-end": "true"}});
    feed.send(format!("{}\n", json!({"type": "BOOKMARK", "object": {"metadata": metadata}}))).await;
    let _quiet = rig.backends.held().await.stream(&[("content-type", "application/json")]);
    client.get(LARGE).await.backend();
}

#[tokio::test]
async fn a_new_token_waits_under_its_own_name_and_a_made_up_one_not_at_all() {
    let claims = json!({"iss": "idp", "sub": "agent"}).to_string();
    let claims = base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(claims);
    let rig = with_a_limit_of_one(Rig::with(1)).await;
    let _lists = [send(&user(&rig, "one").await, LARGE, 1), send(&user(&rig, "two").await, LARGE, 1)];
    let _running = [rig.backends.held().await, rig.backends.held().await];
    assert_eq!(rig.dial().token(&format!("made-up.{claims}.x")).h2().await.get(LARGE).await.status, 401);
    let _waiting = send(&Arc::new(rig.dial().token(&format!("token-real.{claims}.x")).h2().await), LARGE, 1);
    assert_eq!(rig.logged(&["is holding"]).await["who"], "user:real");
}

#[tokio::test]
async fn with_report_or_false_nothing_waits() {
    for protect in [json!("report"), json!(false)] {
        let rig = with_a_limit_of_one(Rig::with(1).set("pools.api.protect", protect.clone())).await;
        let _lists = send(&user(&rig, "flood").await, LARGE, 10);
        let mut running = Vec::new();
        while running.len() < 10 {
            running.push(rig.backends.held().await);
        }
        if protect == "report" {
            assert_eq!(rig.logged(&["would hold"]).await["who"], "user:flood");
        }
    }
}

#[tokio::test]
async fn the_limit_gets_out_of_the_way_of_a_backend_that_stays_prompt() {
    // Probes that always take 100 ms, beside which a busy machine's delays are small.
    let slow_probe = |seen: &Seen| {
        (seen.path() == "/readyz").then(|| {
            let (feed, body) = pipe();
            tokio::spawn(async move {
                pause(100).await;
                feed.send("ok").await;
            });
            Reply::Answer(response(200, &[], body))
        })
    };
    let rig = Rig::with(1).behave(|backend| backend.script(slow_probe)).start().await;
    let _lists = send(&user(&rig, "busy").await, LARGE, 200);
    let mut running = Vec::new();
    while running.len() < 200 {
        running.push(rig.backends.held().await);
    }
    queued(&rig, 0).await;
}
