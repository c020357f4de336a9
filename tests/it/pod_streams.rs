//! An operator can see each exec, attach and port-forward, and end one.

use crate::support::exec::*;
use crate::support::*;
use serde_json::{Value, json};

const SHELL: &str = "/api/v1/namespaces/shop/pods/db/exec?command=mysql&command=-psecret&container=main";
const PING: [u8; 6] = [0x89, 0x80, 0, 0, 0, 0];

/// The client's and the backend's end of a WebSocket exec of alice's, and the Audit-ID that the backend got.
async fn shell(rig: &Rig, headers: &str) -> (Wire, Wire, String) {
    let dial = rig.dial().cert(&Spec::user("alice").issue());
    let (mut client, chosen) = (dial.wire().await, "Sec-WebSocket-Protocol: v5.channel.k8s.io\r\n");
    client.send(dial.upgrade_request("GET", SHELL, "websocket", &format!("{chosen}{headers}X-Raw: 1\r\n"))).await;
    let (request, mut backend) = rig.backends.raw().await;
    backend
        .send(format!("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n{chosen}\r\n"))
        .await;
    assert_eq!(client.head().await.status(), 101);
    (client, backend, request.headers["audit-id"].to_str().unwrap().to_owned())
}

async fn listed(rig: &Rig, filter: &[&str]) -> Vec<Value> {
    let outcome = rig.control(&[&["streams", "--json"], filter].concat()).await.success();
    serde_json::from_value(serde_json::from_str::<Value>(&outcome.stdout).unwrap()["streams"].take()).unwrap()
}

async fn assert_told(client: &mut Wire, why: &str) {
    let frames = websocket_frames(&client.rest().await);
    assert!(frames.iter().any(|(_, payload)| String::from_utf8_lossy(payload).contains(why)), "{frames:?}");
}

#[tokio::test]
async fn a_stream_is_listed_filtered_and_closed_with_the_reason() {
    let rig = Rig::with(1).start().await;
    let (mut client, _backend, _) = shell(&rig, "Impersonate-User: bob\r\n").await;
    let mut other = echoing_exec(&rig.dial()).await;
    let backend = rig.backends[0].address.to_string();
    assert_eq!(listed(&rig, &["--backend", &backend]).await.len(), 2);
    for none in [["--user", "carol"], ["--pod", "default/db"], ["--backend", "127.0.0.1:1"]] {
        assert!(listed(&rig, &none).await.is_empty());
    }
    assert!(rig.control(&["streams", "--backend", "127.0.0.1:1"]).await.says("no backend 127.0.0.1:1"));
    assert!(!rig.control(&["streams", "--backend", &backend]).await.says("no backend"));
    for one in [["--user", "alice"], ["--user", "bob"], ["--pod", "db"], ["--pod", "shop/db"]] {
        let [stream] = &listed(&rig, &one).await[..] else { panic!("{one:?}") };
        let fields = ["kind", "who", "namespace", "pod", "container", "program", "backend"].map(|name| &stream[name]);
        assert_eq!(json!(fields), json!(["exec", "user:alice", "shop", "db", "main", "mysql", backend]));
    }
    let id = listed(&rig, &["--pod", "db"]).await[0]["id"].as_str().unwrap().to_owned();
    let table = rig.control(&["streams"]).await.success();
    assert!(table.says(&id) && table.says("shop/db") && !table.says("secret"));

    rig.control(&["close", &id]).await.success();
    assert_told(&mut client, "operator closed").await;
    assert_exec_echoes(&mut other, "untouched").await;
    assert_eq!(listed(&rig, &[]).await.len(), 1);
    let again = rig.control(&["close", &id]).await;
    assert!(again.code == Some(0) && again.says("apilb streams"));
    assert_eq!(rig.logged(&["stream ended", &id]).await["end"], "closed");
}

#[tokio::test]
async fn the_log_has_a_streams_start_its_exit_code_and_its_audit_id_but_no_argument() {
    let rig = Rig::with(1).start().await;
    let (mut client, mut backend, audit_id) = shell(&rig, "Impersonate-User: bob\r\n").await;
    let start = rig.logged(&["stream started"]).await;
    let fields = ["who", "impersonated", "pod", "container", "program"].map(|name| &start[name]);
    assert_eq!(json!(fields), json!(["user:alice", "bob", "db", "main", "mysql"]));
    assert!(start["audit_id"] == audit_id && audit_id.len() == 36);

    let status = br#"{"status":"Failure","details":{"causes":[{"reason":"ExitCode","message":"3"}]}}"#;
    let status = websocket_data(3, status);
    backend.send(&status).await;
    client.exactly(status.len()).await;
    backend.reset();
    drop(client);
    let end = rig.logged(&["stream ended"]).await;
    assert_eq!(json!([end["end"], end["exit_code"], end["stream"]]), json!(["complete", 3, start["stream"]]));
    assert!(!rig.log().contains("secret"));
    assert_eq!(
        rig.metric(r#"apilb_pod_streams_total{kind="exec",protocol="websocket",outcome="complete"}"#).await,
        1.0
    );
    assert_eq!(rig.metric(r#"apilb_pod_stream_upgrade_seconds_count{kind="exec",protocol="websocket"}"#).await, 1.0);

    let (.., audit_id) = shell(&rig, "Audit-ID: the-clients\r\n").await;
    assert_eq!(audit_id, "the-clients");
    rig.logged(&["stream started", "the-clients"]).await;
}

#[tokio::test]
async fn pings_do_not_hide_that_a_stream_is_idle() {
    let rig = Rig::with(1).start().await;
    let (mut client, mut backend, _) = shell(&rig, "").await;
    until("it counts as idle", async || {
        client.send(PING).await;
        assert_eq!(backend.exactly(PING.len()).await, PING);
        listed(&rig, &[]).await[0]["idle_seconds"].as_u64() >= Some(2)
    })
    .await;
}

#[tokio::test]
async fn what_an_old_process_carries_is_counted_listed_and_closed() {
    let rig = Rig::with(1).start().await;
    let (mut client, _backend, _) = shell(&rig, "").await;
    let old = rig.status().await["pid"].clone();
    rig.control(&["handover"]).await.success();
    until("the status counts it", async || {
        let status = rig.status().await;
        status["predecessors"] == json!([old]) && status["pools"][0]["backends"][0]["tunnels"] == 1
    })
    .await;
    assert_eq!(rig.metric(r#"apilb_pod_streams_open{kind="exec"}"#).await, 1.0);
    rig.control(&["close", listed(&rig, &[]).await[0]["id"].as_str().unwrap()]).await.success();
    assert_told(&mut client, "operator closed").await;
    until("the old process is gone", async || rig.status().await["predecessors"] == json!([])).await;
    assert_eq!(rig.metric(r#"apilb_pod_streams_open{kind="exec"}"#).await, 0.0);
}

#[tokio::test]
async fn a_ping_during_output_is_answered_and_never_reaches_the_backend() {
    let rig = Rig::with(1).start().await;
    let (mut client, mut backend, _) = shell(&rig, "").await;
    let (output, input) = (websocket_data(1, b"output"), [BINARY, 0x81, 0, 0, 0, 0, 0]);
    // The pong must not land inside the frame that is still arriving.
    backend.send([&output[..], &output[..4]].concat()).await;
    client.exactly(output.len()).await;
    client.send([&PING[..], &input].concat()).await;
    assert_eq!(client.exactly(2).await, websocket_frame(0x8a, b""));
    assert_eq!(backend.exactly(input.len()).await, input);
    backend.send(&output[4..]).await;
    assert_eq!(client.exactly(output.len()).await, output);
}

#[tokio::test]
async fn a_client_whose_upload_is_stuck_still_gets_pongs() {
    let rig = Rig::with(1).start().await;
    let (mut client, _backend, _) = shell(&rig, "").await;
    let upload = [&[BINARY, 0xff][..], &(1u64 << 40).to_be_bytes(), &noise(64 << 20)].concat();
    assert!(tokio::time::timeout(std::time::Duration::from_secs(3), client.send(upload)).await.is_err());
    assert_eq!(client.exactly(2).await, websocket_frame(0x8a, b""));
}

#[tokio::test]
async fn an_exec_that_is_evicted_at_a_limit_fails_with_the_reason() {
    let rig = Rig::with(1).set("limits.connections", 6).start().await;
    let (heavy, mut execs) = (rig.dial().source([127, 0, 0, 9]), Vec::new());
    for _ in 0..6 {
        execs.push(echoing_exec(&heavy).await);
    }
    rig.client().await;
    let frames = spdy_frames(&execs[5].rest().await);
    assert!(matches!(&frames[..], [(1, status)] if String::from_utf8_lossy(status).contains("connection limit")));
    assert_eq!(rig.logged(&["stream ended"]).await["end"], "evicted");
}

#[tokio::test]
async fn a_drain_names_the_pods_that_it_waits_for_and_closes_them_only_if_asked() {
    let rig = Rig::with(1).start().await;
    let (mut client, _backend, _) = shell(&rig, "").await;
    let waited = rig.control(&["drain", &rig.name_of(0), "--force", "--timeout", "1ms"]).await;
    assert!(waited.code == Some(1) && waited.says("pod shop/db, of user:alice"));
    assert_eq!(listed(&rig, &[]).await.len(), 1);
    rig.control(&["drain", &rig.name_of(0), "--force", "--timeout", "1ms", "--close"]).await.success();
    assert_told(&mut client, "operator closed").await;
}

#[tokio::test]
async fn a_stopping_backend_keeps_a_watch_until_its_exec_has_ended() {
    let rig = Rig::with(2).start().await;
    rig.control(&["drain", &rig.name_of(1)]).await.success();
    let (exec, client) = (echoing_exec(&rig.dial()).await, rig.client().await);
    let (mut watch, _) = rig.watch(&client, PODS).await;
    rig.assert_follows(&mut watch).await;
    rig.control(&["undrain", &rig.name_of(1)]).await.success();
    rig.set_readyz(0, Readyz::ShuttingDown).await;
    until("the watch has moved", async || rig.backend_status(rig.backends[1].address).await["watches"] == 1).await;
    rig.assert_follows(&mut watch).await;
    pause(1000).await;
    assert_eq!(rig.backends.watches(), [1, 1]);
    drop(exec);
    until("the backend is let go", async || rig.backends.watches() == [0, 1]).await;
}
