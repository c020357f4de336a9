//! Costly reads wait their turn in a flood, and nothing else does.

use crate::support::*;
use base64::Engine;
use serde_json::json;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const LARGE: &str = "/api/v1/namespaces/bulk/configmaps";
/// More reads than the limit lets in before it meets distress.
const FLOOD: usize = 60;

/// The probes that `is_late` picks by their number take 60 ms.
async fn with_late_probes(plan: Plan, is_late: fn(usize) -> bool) -> Rig {
    let probes = Arc::new(AtomicUsize::new(0));
    let rig = plan.set("log.access", true).start().await;
    rig.dial().cert(&Spec::user("first").issue()).h2().await.get("/version").await.backend();
    until("protection to learn what is usual", async || rig.backends.seen("/readyz").len() > 12).await;
    rig.backends[0].behave(|backend| {
        backend.script(move |seen| {
            (seen.path() == "/readyz" && is_late(probes.fetch_add(1, Relaxed))).then(|| {
                let (feed, body) = pipe();
                tokio::spawn(async move {
                    pause(60).await;
                    feed.send("ok").await;
                });
                Reply::Answer(response(200, &[], body))
            })
        })
    });
    rig
}

/// As on a real apiserver whose cores are taken, most probes are late, but not all.
async fn with_full_cores(plan: Plan) -> Rig {
    with_late_probes(plan, |probe| probe % 4 != 3).await
}

async fn user(rig: &Rig, name: &str) -> Arc<Client> {
    Arc::new(rig.dial().cert(&Spec::user(name).issue()).h2().await)
}

/// Sends reads that the test answers. Each task yields the answer's head.
fn send(client: &Arc<Client>, target: &'static str, count: usize) -> Vec<tokio::task::JoinHandle<Opened>> {
    let send = |client: Arc<Client>| tokio::spawn(async move { client.open(Call::get(target).hold()).await });
    std::iter::repeat_n(client.clone(), count).map(send).collect()
}

async fn gauge(rig: &Rig, name: &str) -> usize {
    let metrics = rig.admin("/metrics").await.1;
    let line = metrics.lines().find(|line| line.starts_with(&format!("apilb_protection_{name}{{"))).unwrap();
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

/// Waits until a flood has brought the limit down to one, and answers all but one of the reads that got in before.
async fn only_running(rig: &Rig) -> Held {
    rig.logged(&["is holding"]).await;
    until("a limit of one", async || gauge(rig, "limit").await == 1).await;
    for _ in 1..gauge(rig, "in_flight").await {
        rig.backends.held().await.reply(small());
    }
    until("one read in flight", async || gauge(rig, "in_flight").await == 1).await;
    rig.backends.held().await
}

/// A read is costly by its time, however little it returns.
fn small() -> Reply {
    Reply::with(200, &[], "{}")
}

#[tokio::test]
async fn a_flood_waits_and_is_named_while_other_requests_pass() {
    let rig = with_full_cores(Rig::with(1)).await;
    let (flood, other) = (user(&rig, "it's me").await, user(&rig, "other").await);
    flood.get("/api/v1/nodes").await.backend();
    let lists = send(&flood, LARGE, FLOOD);
    let _running = only_running(&rig).await;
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
    lists.iter().for_each(tokio::task::JoinHandle::abort);
    rig.logged(&["holds no more"]).await;
}

#[tokio::test]
async fn a_read_of_one_object_waits_once_it_has_proved_slow_but_only_behind_itself() {
    const SECRET: &str = "/api/v1/namespaces/a/secrets/large";
    let rig = with_full_cores(Rig::with(1)).await;
    let flood = user(&rig, "flood").await;
    for target in [SECRET, "/apis/coordination.k8s.io/v1/namespaces/a/leases/b"] {
        let answer = send(&flood, target, 1).remove(0);
        let mut held = rig.backends.held().await;
        pause(1200).await;
        held.reply(small());
        answer.await.unwrap();
    }
    let _reads = send(&flood, SECRET, FLOOD);
    let _running = only_running(&rig).await;
    flood.get("/apis/coordination.k8s.io/v1/namespaces/a/leases/b").await.backend();
}

#[tokio::test]
async fn the_first_wave_of_a_flood_waits_even_if_it_is_no_list() {
    let rig = with_full_cores(Rig::with(1)).await;
    let flood = user(&rig, "flood").await;
    let _reads = send(&flood, "/metrics", FLOOD);
    let _running = only_running(&rig).await;
    assert!(gauge(&rig, "queued").await > 0);
    flood.get("/version").await.backend();
}

#[tokio::test]
async fn the_client_that_has_used_least_is_next() {
    let rig = with_full_cores(Rig::with(1)).await;
    let (flood, other) = (user(&rig, "flood").await, user(&rig, "other").await);
    let _lists = send(&flood, LARGE, FLOOD);
    let mut floods = only_running(&rig).await;
    let queued = gauge(&rig, "queued").await;
    let _others = send(&other, LARGE, 2);
    let mut others = rig.backends.held().await;
    assert_eq!(others.seen.username(), "other");
    until("the second to wait", async || gauge(&rig, "queued").await > queued).await;
    others.reply(small());
    let mut others = rig.backends.held().await;
    assert_eq!(others.seen.username(), "other");
    others.reply(small());
    floods.reply(small());
    assert_eq!(rig.backends.held().await.seen.username(), "flood");
}

#[tokio::test]
async fn a_wait_in_distress_ends_with_a_429_that_names_the_cause() {
    let rig = with_full_cores(Rig::with(1)).await;
    let flood = user(&rig, "flood").await;
    let _first = send(&flood, LARGE, FLOOD);
    until("a queue", async || gauge(&rig, "queued").await > 0).await;
    let answer = flood.get(LARGE).await;
    assert!(answer.status == 429 && answer.failure().contains("user:flood"), "{answer:?}");
    let seconds: u64 = answer.headers["retry-after"].to_str().unwrap().parse().unwrap();
    assert!((2..=10).contains(&seconds) && answer.json()["details"]["retryAfterSeconds"] == seconds);
}

#[tokio::test]
async fn a_streaming_list_has_its_slot_until_its_bookmark_or_a_pause() {
    let rig = with_full_cores(Rig::with(1)).await;
    let client = user(&rig, "informer").await;
    let _lists = send(&client, "/api/v1/pods?watch=1&sendInitialEvents=true&allowWatchBookmarks=true", FLOOD);
    let mut first = only_running(&rig).await;
    let (queued, feed) = (gauge(&rig, "queued").await, first.stream(&[("content-type", "application/json")]));
    pause(600).await;
    assert_eq!(gauge(&rig, "queued").await, queued, "its initial events have not begun");
    let metadata = json!({"resourceVersion": "9", "annotations": {"k8s.io/initial-events-end": "true"}});
    feed.send(format!("{}\n", json!({"type": "BOOKMARK", "object": {"metadata": metadata}}))).await;
    let feed = rig.backends.held().await.stream(&[("content-type", "application/json")]);
    feed.send(json_event("ADDED", "a", 7)).await;
    rig.backends.held().await;
}

#[tokio::test]
async fn a_list_that_is_retried_leaves_the_first_backends_slot() {
    let rig = Rig::with(2).start().await;
    let _list = send(&user(&rig, "one").await, LARGE, 1);
    let mut first = rig.backends.held().await;
    first.reply(Reply::shutting_down());
    let second = rig.backends.held().await;
    let metrics = rig.admin("/metrics").await.1;
    let second = &rig.backends[second.seen.backend];
    let mut in_flight = metrics.lines().filter(|line| line.starts_with("apilb_protection_in_flight"));
    assert!(in_flight.all(|line| line.ends_with(" 1") == line.contains(&second.address.to_string())), "{metrics}");
}

#[tokio::test]
async fn a_new_token_waits_under_its_own_name_and_a_made_up_one_not_at_all() {
    let claims = json!({"iss": "idp", "sub": "agent"}).to_string();
    let claims = base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(claims);
    let rig = with_full_cores(Rig::with(1)).await;
    let _lists = send(&user(&rig, "one").await, LARGE, FLOOD);
    let _running = only_running(&rig).await;
    let _spare = (send(&user(&rig, "two").await, LARGE, 1), rig.backends.held().await);
    assert_eq!(rig.dial().token(&format!("made-up.{claims}.x")).h2().await.get(LARGE).await.status, 401);
    let answer = rig.dial().token(&format!("token-real.{claims}.x")).h2().await.get(LARGE).await;
    assert!(answer.failure().contains("user:real"), "{answer:?}");
}

#[tokio::test]
async fn with_report_or_false_nothing_waits() {
    for protect in [json!("report"), json!(false)] {
        let rig = with_full_cores(Rig::with(1).set("pools.api.protect", protect.clone())).await;
        let _lists = send(&user(&rig, "flood").await, LARGE, FLOOD);
        let mut running = Vec::new();
        while running.len() < FLOOD {
            running.push(rig.backends.held().await);
        }
        if protect == "report" {
            assert_eq!(rig.logged(&["would hold"]).await["who"], "user:flood");
        }
    }
}

#[tokio::test]
async fn the_limit_gets_out_of_the_way_of_a_backend_whose_probes_fail() {
    let rig = Rig::with(1).start().await;
    let client = user(&rig, "busy").await;
    client.get("/version").await.backend();
    let failing = |seen: &Seen| (seen.path() == "/readyz").then(|| Reply::with(500, &[], "[-]etcd failed"));
    rig.backends[0].behave(|backend| backend.script(failing));
    until("a failed probe", async || rig.admin("/readyz").await.0 != 200).await;
    let _lists = send(&client, LARGE, 200);
    let mut running = Vec::new();
    while running.len() < 200 {
        running.push(rig.backends.held().await);
    }
}

#[tokio::test]
async fn one_clients_pending_writes_leave_room_to_replay_anothers() {
    let rig = Rig::with(2).set("limits.replay_bytes", "1MiB").start().await;
    let (greedy, mut pending) = (user(&rig, "greedy").await, Vec::new());
    for _ in 0..12 {
        let greedy = greedy.clone();
        let write = tokio::spawn(async move { greedy.send(Call::post(LARGE, noise(100_000)).hold()).await });
        let mut held = rig.backends.held().await;
        held.body.rest().await.unwrap();
        pending.push((write, held));
    }
    let other = user(&rig, "other").await;
    let (answer, ()) = tokio::join!(other.send(Call::post(LARGE, noise(200_000)).hold()), async {
        for reply in [Reply::shutting_down(), small()] {
            let mut held = rig.backends.held().await;
            assert!(held.body.rest().await.unwrap() == noise(200_000));
            held.reply(reply);
        }
    });
    assert_eq!(answer.status, 200);
}
