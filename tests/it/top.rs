//! `apilb top` names who causes the load, and the status page shows the same.

use serde_json::{Value, json};

use crate::support::exec::{assert_exec_echoes, echoing_exec};
use crate::support::*;

/// Asks until the heaviest client is as wanted.
async fn first(rig: &Rig, what: &str, is_wanted: impl Fn(&Value) -> bool) -> Value {
    eventually(what, async || {
        let mut top: Value = serde_json::from_str(&rig.control(&["top", "--json"]).await.success().stdout).unwrap();
        top["clients"].get_mut(0).map(Value::take).filter(&is_wanted)
    })
    .await
}

fn above(client: &Value, field: &str, least: f64) -> bool {
    client[field].as_f64().unwrap() > least
}

async fn user(rig: &Rig, name: &str) -> Client {
    rig.dial().cert(&Spec::user(name).issue()).h2().await
}

#[tokio::test]
async fn requests_that_have_no_answer_yet_outrank_many_quiet_watches() {
    let rig = Rig::with(1).set("workers", 2).start().await;
    let (idle, mut watches) = (user(&rig, "idle").await, Vec::new());
    for _ in 0..50 {
        watches.push(idle.stream("/api/v1/nodes?watch=true&resourceVersion=100").await);
    }
    first(&rig, "the watches", |client| client["watches"] == 50 && client["mostly"] == "watch nodes").await;

    let flood = user(&rig, "flood").await;
    let call = || Call::get("/apis/apps/v1/deployments").header("user-agent", "agent/v1").hold();
    let found = tokio::select! {
        _ = futures_util::future::join_all((0..4).map(|_| flood.send(call()))) => panic!("they are held"),
        found = first(&rig, "the flood", |client| {
            client["who"] == "user:flood" && above(client, "backend_seconds_per_second", 0.5)
        }) => found,
    };
    let described = json!([found["mostly"], found["user_agent"], found["addresses"], found["last_address"]]);
    assert_eq!(described, json!(["list deployments.apps", "agent/v1", 1, "127.0.0.1"]));
}

#[tokio::test]
async fn open_streams_show_with_their_bytes_until_they_close() {
    let rig = Rig::with(1).start().await;
    let dial = rig.dial().cert(&Spec::user("alice").issue());
    let mut exec = echoing_exec(&dial).await;
    assert_exec_echoes(&mut exec, "hello").await;
    first(&rig, "the exec", |client| client["tunnels"] == 1 && above(client, "bytes_per_second", 0.0)).await;

    let client = dial.h2().await;
    let (mut log, feed) = rig.held_stream(&client, "/api/v1/namespaces/a/pods/chatty/log", "text/plain").await;
    first(&rig, "the log", |client| client["streams"] == 1).await;
    let send = async {
        loop {
            tokio::join!(feed.send(noise(100_000)), log.exactly(100_000), pause(50));
        }
    };
    let is_chatty = |client: &Value| above(client, "bytes_per_second", 50e3) && client["mostly"] == "get pods/log";
    tokio::select! {
        () = send => {}
        _ = first(&rig, "its bytes", is_chatty) => {}
    }
    drop((exec, log));
    first(&rig, "both to close", |client| client["streams"] == 0 && client["tunnels"] == 0).await;
}

#[tokio::test]
async fn a_token_goes_by_its_address_until_an_apiserver_accepts_it() {
    let rig = Rig::with(1).start().await;
    let client = rig.dial().token("token-bob").h2().await;
    let answer = async {
        let mut held = rig.backends.held().await;
        first(&rig, "the address", |client| client["who"] == "address:127.0.0.1/32").await;
        held.stream(&[])
    };
    let _open = tokio::join!(client.open(Call::get("/api/v1/namespaces/a/pods/b").hold()), answer);
    first(&rig, "the user", |client| client["who"] == "user:bob").await;
}

#[tokio::test]
async fn it_answers_while_every_apiserver_is_down() {
    let rig = Rig::with(1).start().await;
    rig.backends[0].kill();
    rig.wait_for(0, "draining").await;
    assert_eq!(rig.dial().h2().await.get("/api/v1/pods?watch=true").await.status, 429);
    let found = first(&rig, "the refusal", |client| above(client, "throttled_per_second", 0.0)).await;
    assert_eq!((&found["mostly"], &found["watches"]), (&json!("watch pods"), &json!(0)));
}

#[tokio::test]
async fn passthrough_shows_addresses_connections_and_bytes() {
    let rig = Rig::with(1).passthrough().start().await;
    let clients = [rig.dial().h1().await, rig.dial().h1().await];
    clients[0].send(Call::post("/api", noise(1 << 20))).await.backend();
    let found =
        first(&rig, "both", |client| client["connections"] == 2 && above(client, "bytes_per_second", 2e4)).await;
    assert_eq!(found["who"], "address:127.0.0.1/32");
    let text = rig.control(&["top"]).await.success().stdout;
    assert!(text.contains("address:127.0.0.1/32") && text.contains("CONNS") && !text.contains("WATCH"), "{text}");
}

#[tokio::test]
async fn a_clients_text_stays_text() {
    let rig = Rig::with(1).start().await;
    let client = user(&rig, "<marquee>\u{202e}").await;
    let call = Call::get("/api/v1/%1B%5B2J%0Aforged?watch=true").header("user-agent", "<blink>\u{9b}2J");
    let _watch = client.open(call).await;
    first(&rig, "the watch", |client| client["watches"] == 1).await;
    let (text, (_, page)) = (rig.control(&["top"]).await.success().stdout, rig.admin("/").await);
    let json = rig.control(&["top", "--json"]).await.success().stdout;
    assert!(text.contains("user:<marquee>") && text.contains("<blink>") && !text.contains("\nforged"), "{text}");
    assert!(page.contains("user:&lt;marquee") && page.contains("&lt;blink") && !page.contains("<blink"), "{page}");
    assert!([text, page, json].iter().all(|shown| !shown.contains(['\x1b', '\u{9b}', '\u{202e}'])));
}

#[tokio::test]
async fn the_admin_port_names_users_on_loopback_unless_told_not_to() {
    let mut rig = Rig::with(1).start().await;
    let client = user(&rig, "alice").await;
    let _watch = client.stream("/api/v1/nodes?watch=true").await;
    first(&rig, "alice", |client| client["who"] == "user:alice").await;
    for (setting, is_named) in [(Value::Null, true), (json!(false), false)] {
        if !setting.is_null() {
            rig.settings.set("admin.show_users", setting);
            rig.reload().await.success();
        }
        for path in ["/", "/status"] {
            let (_, text) = rig.admin(path).await;
            assert!(text.contains("watch nodes") && text.contains("alice") == is_named, "{text}");
        }
        assert!(rig.control(&["status"]).await.success().stdout.contains("user:alice"));
    }
}
