//! At the level `debug`, an operator can follow one request through the log.

use crate::support::*;
use serde_json::Value;

/// The records of the request for this resource, in order, once it has ended.
async fn story(rig: &Rig, resource: &str) -> Vec<Value> {
    let mark = format!(r#""resource":"{resource}""#);
    rig.logged(&[&mark, "request ended"]).await;
    rig.records(&[&mark])
}

#[track_caller]
fn told<'a>(story: &'a [Value], message: &str) -> &'a Value {
    story.iter().find(|record| record["message"] == message).unwrap_or_else(|| panic!("no {message:?} in {story:#?}"))
}

#[tokio::test]
async fn a_request_shows_who_which_backend_why_and_each_attempt() {
    let plan = Rig::with(2).rare_probes().set("log.level", "debug");
    plan.backends[0]
        .behave(|backend| backend.script(|seen| seen.target.contains("secrets").then(Reply::shutting_down)));
    let forbidden = || Reply::status(403, "Forbidden", "no");
    plan.backends[1].behave(|backend| backend.script(move |seen| seen.target.contains("secrets").then(forbidden)));
    let rig = plan.start().await;
    let client = rig.dial().cert(&Spec::user("alice").issue()).h2().await;
    until("the second backend's turn", async || client.get("/api").await.backend() == 1).await;
    until("the first backend's", async || client.get("/api").await.backend() == 0).await;
    client.get("/api").await;
    assert_eq!(client.get("/api/v1/secrets?token=hush").await.status, 403);
    let story = story(&rig, "secrets").await;
    assert_eq!(told(&story, "identified")["user"], "alice");
    assert_eq!(told(&story, "backend picked")["why"], "round-robin");
    let second_pick = story.iter().rfind(|record| record["message"] == "backend picked").unwrap();
    assert!(second_pick["drawbacks"].as_str().unwrap().starts_with(&format!("{}: tried", rig.backends[0].address)));
    assert_eq!(told(&story, "attempt failed")["retry"], "shutting_down");
    let ended = told(&story, "request ended");
    assert_eq!(ended["status"], 403);
    assert_eq!(ended["spans"][0]["client"], client.local.to_string());
    assert!(story.iter().all(|record| record["spans"][1]["id"] == ended["spans"][1]["id"]));
    assert!(!rig.log().contains("hush"));
}

#[tokio::test]
async fn our_own_401_and_503_show_their_causes() {
    let rig = Rig::with(1).set("log.level", "debug").start().await;
    rig.dial().cert(&Spec::user("eve").expired().issue()).h2().await.get("/api/v1/secrets").await;
    assert!(told(&story(&rig, "secrets").await, "refused by apilb")["why"].as_str().unwrap().contains("expired"));
    rig.backends[0].kill();
    rig.wait_for(0, "draining").await;
    rig.dial().token("token-hush").h2().await.get("/api/v1/nodes").await;
    assert_eq!(told(&story(&rig, "nodes").await, "refused by apilb")["status"], 503);
    assert!(!rig.log().contains("hush"));
}

#[tokio::test]
async fn a_watch_shows_each_move_and_why_one_was_refused() {
    let rig = Rig::with(2).set("log.level", "debug").start().await;
    let (mut watch, home) = rig.watch(&rig.client().await, PODS).await;
    rig.set_readyz(home, Readyz::ShuttingDown).await;
    rig.home_of_watch(&[home]).await;
    rig.backends.store.put("leases", "a");
    rig.backends[home].start();
    rig.wait_for(home, "ready").await;
    rig.backends[1 - home].kill();
    assert!(watch.event().await.is_none());
    let story = story(&rig, "pods").await;
    assert_eq!(told(&story, "watch moved")["to"], rig.backends[1 - home].address.to_string());
    let refusals: Vec<_> = story.iter().filter(|record| record["message"] == "move refused").collect();
    assert!(refusals.iter().any(|record| record["why"].as_str().unwrap().contains("history")), "{story:#?}");
    assert_eq!(told(&story, "request ended")["end"], "watch_not_moved");
}
