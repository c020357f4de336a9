//! `block`, by command and in the file: a client is refused, and what it has open ends.

mod names;

use crate::support::exec::*;
use crate::support::*;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::{Value, json};

const LOG: &str = "/api/v1/namespaces/a/pods/b/log?follow=true";
const PORT_FORWARD: &str = "/api/v1/namespaces/a/pods/b/portforward";

/// A watch and a log over each HTTP version, an exec and a port-forward.
pub struct OpenStreams {
    bodies: Vec<Reader>,
    feeds: Vec<Feed>,
    exec: Wire,
    port_forward: Wire,
}

impl OpenStreams {
    const COUNT: usize = 6;

    pub async fn of(rig: &Rig, dial: &Dial) -> Self {
        let (mut bodies, mut feeds) = (Vec::new(), Vec::new());
        for http in [Http::H1, Http::H2] {
            let (log, feed) = rig.held_stream(&dial.http(http).await, LOG, "text/plain").await;
            bodies.extend([log, dial.http(http).await.stream(PODS).await]);
            feeds.push(feed);
        }
        Self { bodies, feeds, exec: echoing_exec(dial).await, port_forward: dial.tunnel(PORT_FORWARD).await }
    }

    pub async fn assert_end(mut self, reason: &str) {
        for body in &mut self.bodies {
            assert!(body.rest().await.is_err(), "a stream that was ended looks complete");
        }
        for feed in &self.feeds {
            feed.closed().await;
        }
        let frames = spdy_frames(&self.exec.rest().await);
        let status: Value = serde_json::from_slice(&frames.iter().find(|(stream, _)| *stream == 1).unwrap().1).unwrap();
        assert!(status["status"] == "Failure" && status["message"].as_str().unwrap().contains(reason), "{status}");
        self.port_forward.rest().await;
    }

    pub async fn assert_go_on(&mut self) {
        for (feed, log) in self.feeds.iter().zip(self.bodies.iter_mut().step_by(2)) {
            feed.send("x").await;
            assert_eq!(log.exactly(1).await, b"x");
        }
        assert_exec_echoes(&mut self.exec, "still here").await;
        self.port_forward.assert_echoes().await;
    }
}

pub async fn status_for(dial: &Dial) -> u16 {
    dial.h1().await.get("/api").await.status.as_u16()
}

pub async fn block(rig: &Rig, who: &str) -> Value {
    serde_json::from_str(&rig.control(&["block", who, "--json"]).await.success().stdout).unwrap()
}

fn user(rig: &Rig, name: &str) -> Dial {
    rig.dial().cert(&Spec::user(name).issue())
}

pub fn jwt(claims: Value) -> String {
    format!("eyJ9.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()))
}

pub fn token_rule(token: &str) -> String {
    format!("token:{}", &credential_id(token.as_bytes())["X509SHA256=".len()..][..16])
}

#[tokio::test]
async fn each_form_ends_a_clients_streams_and_refuses_it_until_unblock_and_nobody_else_notices() {
    let rig = Rig::with(1).set("workers", 2).start().await;
    let cert = Spec::user("mallory").group("thieves").issue();
    let (by_cert, by_token) = (rig.dial().cert(&cert).source([127, 0, 0, 9]), rig.dial().token("token-mallory"));
    let mut others = OpenStreams::of(&rig, &user(&rig, "alice")).await;
    let fingerprint = cert.credential_id().replace("X509SHA256=", "cert:");
    for (who, dial) in [
        ("user:mallory", &by_cert),
        ("group:thieves", &by_cert),
        (&fingerprint, &by_cert),
        ("address:127.0.0.8/30", &by_cert),
        (&token_rule("token-mallory"), &by_token),
    ] {
        let (open, idle) = (OpenStreams::of(&rig, dial).await, dial.h2().await);
        idle.get("/api").await.backend();
        assert_eq!(block(&rig, who).await["ended"], OpenStreams::COUNT, "{who}");
        open.assert_end(who).await;
        let resumed = dial.h1().await;
        assert!(resumed.resumed);
        for client in [&idle, &resumed] {
            let answer = client.get("/blocked").await;
            assert!(answer.status == 403 && answer.json()["reason"] == "Forbidden", "{answer:?}");
            assert_eq!(answer.failure(), format!("apilb: this client is blocked by the rule {who}"));
        }
        let rule = rig.status().await["blocks"][0].take();
        assert_eq!([&rule["who"], &rule["refused"], &rule["ended"]], [&json!(who), &json!(2), &json!(6)]);
        others.assert_go_on().await;
        rig.control(&["unblock", who]).await.success();
        idle.get("/api").await.backend();
    }
    assert!(rig.backends.seen("/blocked").is_empty());
    assert!(rig.control(&["unblock", "user:mallory"]).await.success().says("there is no rule"));
}

#[tokio::test]
async fn a_request_that_waits_for_its_answer_or_is_not_being_read_ends_too() {
    let rig = Rig::with(1).start().await;
    let dial = user(&rig, "mallory");
    let (mut unread, mut floods) = (Vec::new(), tokio::task::JoinSet::new());
    for http in [Http::H1, Http::H2] {
        let (log, feed) = rig.held_stream(&dial.http(http).await, LOG, "text/plain").await;
        let send = async |feed: &Feed| feed.send(vec![0; 64 << 10]).await;
        while tokio::time::timeout(std::time::Duration::from_millis(200), send(&feed)).await.is_ok() {}
        floods.spawn(async move { while send(&feed).await {} });
        unread.push(log);
    }
    // An exec whose client neither reads nor closes.
    let exec = echoing_exec(&dial).await;
    let (h1, h2) = (dial.h1().await, dial.h2().await);
    let (write, read, _held) =
        tokio::join!(h1.send(Call::post("/api/v1/pods", "pod").hold()), h2.send(Call::get(PODS).hold()), async {
            let held = (rig.backends.held().await, rig.backends.held().await);
            assert_eq!(block(&rig, "user:mallory").await["ended"], 5);
            held
        });
    assert!(write.status == 403 && write.failure().contains("may have been carried out"), "{write:?}");
    assert!(read.status == 403 && !read.failure().contains("carried out"), "{read:?}");
    soon("the backend's streams to close", floods.join_all()).await;
    // Well before the 30 s for which a tunnel otherwise waits for its client.
    let closed = until("the exec to close", async || rig.backend_status(rig.backends[0].address).await["tunnels"] == 0);
    tokio::time::timeout(PATIENCE / 2, closed).await.unwrap();
    drop((unread, exec));
}

#[tokio::test]
async fn a_token_is_blocked_by_its_claims_however_it_is_sent() {
    let account = jwt(json!({"iss": "k8s", "sub": "system:serviceaccount:ci:bot", "kubernetes.io": {}}));
    let person = jwt(json!({"iss": "https://idp", "sub": "eve", "groups": ["contractors"]}));
    let rig = Rig::with(1).start().await;
    for (who, token) in [
        ("user:system:serviceaccount:ci:bot", &account),
        ("group:system:serviceaccounts:ci", &account),
        ("user:https://idp#eve", &person),
        ("group:contractors", &person),
        (&token_rule(&person), &person),
    ] {
        block(&rig, who).await;
        let protocol = format!("a, base64url.bearer.authorization.k8s.io.{}", BASE64_URL_SAFE_NO_PAD.encode(token));
        for call in [
            Call::get("/blocked").token(token),
            Call::get("/blocked").token(&format!("{token}= and more")),
            Call::get("/blocked").header("authorization", format!("\u{a0}bearer {token}\u{a0}")),
            Call::get("/blocked").header("sec-websocket-protocol", &protocol),
            Call::get("/blocked").token("token-a").header("sec-websocket-protocol", &protocol),
        ] {
            let client = rig.client().await;
            assert!(client.send(call).await.failure().ends_with(who));
            client.get("/api").await.backend();
        }
        rig.control(&["unblock", who]).await.success();
    }
    assert!(rig.backends.seen("/blocked").is_empty());
}

#[tokio::test]
async fn the_files_rules_spare_unless_from_and_follow_a_reload() {
    let rules = json!(["agent:scanner/", {"who": "group:system:masters", "unless_from": ["127.0.0.5/32"]}]);
    let mut rig = Rig::with(1).set("pools.api.block", rules).start().await;
    let admin = rig.dial().cert(&Spec::user("admin").group("system:masters").issue());
    assert_eq!((status_for(&admin).await, status_for(&admin.clone().source([127, 0, 0, 5])).await), (403, 200));
    let client = rig.client().await;
    for (agent, status) in [("scanner", 200), ("scanner/1.0", 403), ("kubectl scanner/1.0", 200)] {
        for _ in 0..20 {
            assert_eq!(client.send(Call::get("/api").header("user-agent", agent)).await.status, status, "{agent}");
        }
    }
    rig.logged(&["access denied", r#""rule":"agent:scanner/""#]).await;
    assert!(rig.records(&["access denied"]).len() < 10);
    assert!(rig.admin("/metrics").await.1.contains("apilb_denied_total{by=\"block\"} 21"));
    rig.settings.set("admin.show_users", false);
    rig.reload().await.success();
    let page = rig.admin("/").await.1;
    assert!(page.contains("agent:scanner/") && !page.contains("system:masters") && !page.contains("user:admin"));
    let status = rig.control(&["status"]).await.success();
    assert!(
        status.says("group:system:masters unless from 127.0.0.5/32") && status.says("hit user:admin from 127.0.0.1"),
        "{status:?}"
    );
    assert!(rig.control(&["unblock", "agent:scanner/"]).await.says("blocked by the file"));

    let open = OpenStreams::of(&rig, &user(&rig, "mallory")).await;
    rig.settings.set("pools.api.block", "user:mallory");
    rig.reload().await.success();
    open.assert_end("user:mallory").await;
    assert_eq!(status_for(&admin).await, 200);
}

#[tokio::test]
async fn a_rule_given_for_a_time_ends_by_itself() {
    let rig = Rig::with(1).start().await;
    let client = user(&rig, "mallory").h2().await;
    let outcome = rig.control(&["block", "user:mallory", "--for", "1h"]).await.success();
    assert!(outcome.says("not a restart") && outcome.says("block = [\"user:mallory\"]"), "{outcome:?}");
    assert!(client.get("/api").await.failure().contains(" until 2"));
    assert!(rig.control(&["status"]).await.says("in 59m"));
    rig.control(&["block", "user:mallory", "--for", "1s"]).await.success();
    until("the rule to end", async || client.get("/api").await.status == 200).await;
    assert_eq!(rig.status().await["blocks"], json!([]));
}

#[tokio::test]
async fn rules_outlive_reloads_and_handovers_and_reach_every_old_process() {
    let mut rig = Rig::with(1).start().await;
    let [mallory, eve, trudy] = ["mallory", "eve", "trudy"].map(|name| user(&rig, name));
    let (first, eves, trudys) =
        (OpenStreams::of(&rig, &mallory).await, OpenStreams::of(&rig, &eve).await, OpenStreams::of(&rig, &trudy).await);
    rig.control(&["handover"]).await.success();
    let second = OpenStreams::of(&rig, &mallory).await;
    rig.settings.set("pools.api.block", "user:eve");
    rig.files.write("apilb.toml", rig.settings.text());
    rig.control(&["handover"]).await.success();
    eves.assert_end("user:eve").await;

    let result = block(&rig, "user:mallory").await;
    assert_eq!((&result["ended"], &result["warnings"]), (&json!(2 * OpenStreams::COUNT), &json!([])));
    first.assert_end("user:mallory").await;
    second.assert_end("user:mallory").await;
    rig.settings.set("pools.api.block", "user:trudy");
    rig.reload().await.success();
    trudys.assert_end("user:trudy").await;
    rig.control(&["handover"]).await.success();
    assert_eq!((status_for(&mallory).await, status_for(&eve).await), (403, 200));
}

#[tokio::test]
#[ignore = "needs a build of the release: run tests/released/run"]
async fn rules_hold_through_the_release_and_reach_the_streams_of_both_versions() {
    let release = std::path::absolute(std::env::var_os("APILB_RELEASED").expect("APILB_RELEASED")).unwrap();
    let rig = Rig::with(1).start().await;
    let [eve, mallory, trudy] = ["eve", "mallory", "trudy"].map(|name| user(&rig, name));
    block(&rig, "user:eve").await;
    for (successor, client, who) in [(release, mallory, "user:mallory"), (binary(), trudy, "user:trudy")] {
        let open = OpenStreams::of(&rig, &client).await;
        rig.control(&["handover", "--binary", successor.to_str().unwrap()]).await.success();
        assert_eq!(status_for(&eve).await, 403);
        assert_eq!(block(&rig, who).await["ended"], OpenStreams::COUNT);
        open.assert_end(who).await;
    }
}

#[tokio::test]
#[ignore = "needs a build of the release: run tests/released/run"]
async fn the_released_process_refuses_a_rule_for_one_pool_and_never_takes_it_for_all() {
    let release = std::path::absolute(std::env::var_os("APILB_RELEASED").expect("APILB_RELEASED")).unwrap();
    let rig = Rig::with(1).start().await;
    block(&rig, "user:eve").await;
    rig.control(&["handover", "--binary", release.to_str().unwrap()]).await.success();
    for (command, name, status) in [("block", "alice", 200), ("unblock", "eve", 403)] {
        let outcome = rig.control(&[command, &format!("user:{name}"), "--pool", "api"]).await;
        assert!(outcome.code == Some(1) && outcome.says("does not know this request"), "{outcome:?}");
        assert_eq!(status_for(&user(&rig, name)).await, status);
    }
}

#[tokio::test]
async fn a_moved_watch_still_ends() {
    let rig = Rig::with(2).start().await;
    let (mut watch, home) = rig.watch(&user(&rig, "mallory").h2().await, PODS).await;
    rig.backends[home].kill();
    rig.assert_follows(&mut watch).await;
    assert_eq!(block(&rig, "user:mallory").await["ended"], 1);
    assert!(watch.rest().await.is_err());
    until("the backend's watch to close", async || rig.backends[1 - home].watches() == 0).await;
}

#[tokio::test]
async fn shutting_out_the_nodes_or_everybody_needs_force() {
    let rig = Rig::with(1).start().await;
    let node = rig.dial().cert(&Spec::user("system:node:a").group("system:nodes").issue());
    let mut watch = node.h2().await.stream(PODS).await;
    for who in ["group:system:nodes", "group:system:authenticated", "address:::/0", "agent:kube", "address:127.0.0.0/8"]
    {
        let outcome = rig.control(&["block", who]).await;
        assert!(outcome.code == Some(1) && outcome.says("--force"), "{outcome:?}");
    }
    rig.assert_follows(&mut watch).await;
    assert_eq!(block(&rig, "user:system:node:a").await["ended"], 1);
    rig.control(&["block", "group:system:authenticated", "--force"]).await.success();
    assert_eq!((status_for(&rig.dial().token("token-a")).await, status_for(&rig.dial()).await), (403, 200));
}

#[tokio::test]
async fn a_who_of_no_known_form_lists_the_forms_and_is_not_repeated() {
    for (who, says) in [("s3cret", "address:CIDR or agent:PREFIX"), ("token:s3cret", "sha256sum")] {
        let outcome = Files::default().apilb(&["block", who, "--socket", "none"]).await;
        assert!(outcome.code == Some(2) && outcome.says(says) && !outcome.says("s3cret"), "{outcome:?}");
    }
}

#[tokio::test]
async fn passthrough_can_block_only_by_address_and_says_so() {
    let rig = Rig::with(1).passthrough().set("pools.api.block", "user:eve").start().await;
    assert!(rig.control(&["check"]).await.success().says("a passthrough name leads to this pool"));
    let outcome = rig.control(&["block", "user:mallory"]).await;
    assert!(outcome.code == Some(1) && outcome.says("terminates no name"), "{outcome:?}");
    let dial = rig.dial().source([127, 0, 0, 9]);
    let mut watch = dial.h2().await.stream(PODS).await;
    assert_eq!(block(&rig, "address:127.0.0.9").await["ended"], 1);
    assert!(watch.rest().await.is_err() && dial.try_http(Http::H1).await.is_err());
    assert_eq!(status_for(&rig.dial()).await, 200);
}
