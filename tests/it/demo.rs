//! `apilb demo`: what it prints, what its stand-ins serve through the real proxy, and that it cleans up.

use std::net::SocketAddr;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};

use crate::support::exec::{BINARY, CLOSE, Spdy, spdy_data, spdy_frames, websocket_frames};
use crate::support::*;

const MAPS: &str = "/api/v1/namespaces/default/configmaps";
const POD: &str = "/api/v1/namespaces/default/pods/box";

#[tokio::test]
async fn says_what_to_try_and_leaves_nothing_after_ctrl_c() {
    let temporary = tempfile::tempdir().unwrap();
    let (mut process, mut stdout) = Demo::spawn(&[], temporary.path().into());
    let mut text = String::new();
    while !text.contains("Ctrl-C") {
        text += &(soon("the demo's output", stdout.next_line()).await.unwrap().expect("the demo ended") + "\n");
    }
    for part in ["stand-in", "curl -i --cacert", "export KUBECONFIG=", "kubectl exec box -- echo"] {
        assert!(text.contains(part), "{part} is missing from {text}");
    }
    let kubeconfig = text.lines().find_map(|line| line.strip_prefix("  export KUBECONFIG=")).unwrap();
    assert!(Path::new(kubeconfig).is_file());

    kill_process(Pid::from_raw(process.id().unwrap() as i32).unwrap(), Signal::INT).unwrap();
    assert_eq!(soon("the demo's end", process.wait()).await.unwrap().code(), Some(0));
    assert_eq!(std::fs::read_dir(temporary.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn a_staged_flood_is_named_by_top() {
    let temporary = tempfile::tempdir().unwrap();
    let (_process, mut stdout) = Demo::spawn(&["--flood", "1m", "--json"], temporary.path().into());
    let report: Value = serde_json::from_str(&soon("the demo", stdout.next_line()).await.unwrap().unwrap()).unwrap();
    let (files, config) = (Files::default(), report["config"].as_str().unwrap());
    until("the flood to come first, with the bystander behind it", async || {
        let top: Value = serde_json::from_str(&files.apilb(&["top", "--json", "-c", config]).await.stdout).unwrap();
        let [flood, bystander] = [0, 1].map(|rank| &top["clients"][rank]);
        json!([flood["who"], flood["addresses"], flood["mostly"], bystander["who"]])
            == json!(["user:log-agent", 90, "list configmaps", "user:demo-admin"])
    })
    .await;
    let endless = files.apilb(&["demo", "--flood", "1h"]).await;
    assert!(endless.code == Some(2) && endless.says("at most 10m"), "{endless:#?}");
}

#[tokio::test]
async fn a_taken_port_is_an_error_that_names_it() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let outcome = Files::default().apilb(&["demo", "--port", &port]).await;
    assert_eq!(outcome.code, Some(1));
    assert!(outcome.stderr.contains(&port), "{}", outcome.stderr);
}

#[tokio::test]
async fn requests_reach_each_stand_in_and_they_share_one_store() {
    let demo = Demo::start(&[]).await;
    let client = demo.dial().h2().await;
    create(&client, "shared", json!({})).await;
    let mut seen = std::collections::BTreeSet::new();
    until("all three stand-ins have answered", async || {
        let answer = client.get(&format!("{MAPS}/shared")).await;
        assert_eq!(answer.json()["metadata"]["name"], "shared");
        seen.extend(values(&answer.headers, "x-stand-in"));
        seen.len() == 3
    })
    .await;
}

#[tokio::test]
async fn identity_is_the_same_through_each_mode_as_directly() {
    for flags in [&[][..], &["--passthrough"]] {
        let demo = Demo::start(flags).await;
        let admin = demo.admin_certificate();
        for address in [demo.address(), demo.about.stand_ins[0]] {
            let user = Dial::to(address).cert(&admin).h2().await.whoami().await.ok().unwrap();
            let expected = json!({
                "username": "demo-admin",
                "groups": ["system:masters", "system:authenticated"],
                "extra": { "authentication.kubernetes.io/credential-id": [admin.credential_id()] },
            });
            assert_eq!(user, expected);
            let user = Dial::to(address).token(&demo.about.token).h1().await.whoami().await.ok().unwrap();
            assert_eq!(user["username"], "demo-token");

            let claim = || Call::get(MAPS).header("x-remote-user", "demo-admin");
            assert_eq!(Dial::to(address).h1().await.send(claim()).await.status, 403);
            assert_eq!(Dial::to(address).token("wrong").h1().await.send(claim()).await.status, 401);
            let stranger = Spec::user("demo-admin").issue();
            assert_eq!(Dial::to(address).cert(&stranger).h1().await.send(claim()).await.status, 401);
        }
    }
}

#[tokio::test]
async fn a_watch_follows_its_selector_and_outlives_a_drain() {
    let demo = Demo::start(&[]).await;
    let client = demo.dial().h2().await;
    let version = client.get(MAPS).await.json()["metadata"]["resourceVersion"].as_str().unwrap().to_owned();
    let mut watch = client.stream(&format!("{MAPS}?watch=1&resourceVersion={version}&labelSelector=app%3Dweb")).await;
    for address in &demo.about.stand_ins[..2] {
        let backend = format!("api/{address}");
        Files::default().apilb(&["drain", &backend, "--config", &demo.about.config]).await.success();
    }

    create(&client, "other", json!({ "app": "db" })).await;
    create(&client, "web", json!({ "app": "web" })).await;
    for patch in [json!({ "data": { "a": "b" } }), json!({ "metadata": { "labels": { "app": null } } })] {
        let call = Call::new("PATCH", &format!("{MAPS}/web")).body(full(patch.to_string()));
        assert_eq!(client.send(call).await.status, 200);
    }
    for kind in ["ADDED", "MODIFIED", "DELETED"] {
        let event = watch.event().await.unwrap();
        assert_eq!((&event["type"], &event["object"]["metadata"]["name"]), (&json!(kind), &json!("web")));
    }
}

#[tokio::test]
async fn a_timed_watch_ends_with_a_bookmark() {
    let demo = Demo::start(&[]).await;
    let client = demo.dial().h1().await;
    let latest = client.get(MAPS).await.json()["metadata"]["resourceVersion"].clone();
    let mut watch = client.stream("/api/v1/pods?watch=1&allowWatchBookmarks=true&timeoutSeconds=4").await;
    assert_eq!(watch.event().await.unwrap()["object"]["metadata"]["name"], "box");
    let bookmark = watch.event().await.unwrap();
    assert_eq!((&bookmark["type"], &bookmark["object"]["metadata"]["resourceVersion"]), (&json!("BOOKMARK"), &latest));
    assert_eq!(watch.event().await, None);
}

#[tokio::test]
async fn bad_writes_get_a_status_that_names_the_cause() {
    let demo = Demo::start(&[]).await;
    let client = demo.dial().h2().await;
    let large = json!({ "metadata": { "name": "large" }, "data": { "a": "x".repeat(2 << 20) } }).to_string();
    for (path, body, code, cause) in [
        (MAPS, "{", 400, "not JSON"),
        (MAPS, r#"{"metadata":7}"#, 400, "not a ConfigMap"),
        (MAPS, r#"{"metadata":{"name":"A/b"}}"#, 400, "metadata.name"),
        (MAPS, r#"{"metadata":{"name":"kube-root-ca.crt"}}"#, 409, "already exists"),
        (MAPS, &large, 413, "bytes"),
        ("/api/v1/namespaces/nowhere/configmaps", r#"{"metadata":{"name":"a"}}"#, 404, "nowhere"),
        ("/api/v1/namespaces/default/pods", "{}", 405, "ConfigMaps"),
    ] {
        let answer = client.send(Call::post(path, body.to_owned())).await;
        assert_eq!(answer.status, code, "{}", answer.text());
        assert!(answer.failure().contains(cause), "{}", answer.text());
    }
}

#[tokio::test]
async fn spdy_exec_copies_its_input_and_reports_success() {
    let demo = Demo::start(&[]).await;
    let offer = "X-Stream-Protocol-Version: v4.channel.k8s.io\r\n";
    let mut wire = demo.upgrade("POST", "exec?command=cat&stdin=true&stdout=true", "SPDY/3.1", offer).await;
    let (mut spdy, input) = (Spdy::default(), noise(20_000));
    wire.send([spdy.open_stream(1, "error"), spdy.open_stream(3, "stdin"), spdy.open_stream(5, "stdout")].concat())
        .await;
    wire.send([spdy_data(3, false, &input), spdy_data(3, true, b"")].concat()).await;

    let frames = spdy_frames(&wire.rest().await);
    let stream = |id| frames.iter().filter(|(stream, _)| *stream == id).flat_map(|(_, data)| data.clone()).collect();
    let (output, status): (Vec<u8>, Vec<u8>) = (stream(5), stream(1));
    assert!(output == input);
    assert_eq!(serde_json::from_slice::<Value>(&status).unwrap()["status"], "Success");
}

#[tokio::test]
async fn websocket_exec_runs_no_real_program() {
    let demo = Demo::start(&[]).await;
    let offer = "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\
                 Sec-WebSocket-Protocol: v5.channel.k8s.io\r\n";
    let mut wire = demo.upgrade("GET", "exec?command=sh&stdout=true&stderr=true", "websocket", offer).await;
    let frames = websocket_frames(&wire.through(&[CLOSE, 2, 3, 232]).await);
    let [(BINARY, stderr), (BINARY, status), (CLOSE, _)] = &frames[..] else { panic!("{frames:?}") };
    assert!(stderr.starts_with(b"\x02the demo's pod has no shell"));
    assert_eq!(serde_json::from_slice::<Value>(&status[1..]).unwrap()["details"]["causes"][0]["message"], "127");
}

#[tokio::test]
async fn doctor_finds_nothing_wrong() {
    let demo = Demo::start(&[]).await;
    let outcome = Files::default().apilb(&["doctor", "--kubeconfig", &demo.about.kubeconfig, "--pod", "box"]).await;
    assert!(outcome.success().says("exec WebSocket"));
}

async fn create(client: &Client, name: &str, labels: Value) {
    let map = json!({ "metadata": { "name": name, "labels": labels } });
    assert_eq!(client.send(Call::post(MAPS, map.to_string())).await.status, 201);
}

impl Demo {
    fn address(&self) -> SocketAddr {
        self.about.server.strip_prefix("https://").unwrap().parse().unwrap()
    }

    fn dial(&self) -> Dial {
        Dial::to(self.address()).token(&self.about.token)
    }

    fn admin_certificate(&self) -> Cert {
        let chain = vec![CertificateDer::from_pem_file(self.about.directory.join("admin.crt")).unwrap()];
        let key = PrivateKeyDer::from_pem_file(self.about.directory.join("admin.key")).unwrap();
        Cert { chain, key: key.secret_der().into() }
    }

    async fn upgrade(&self, method: &str, subresource: &str, protocol: &str, offer: &str) -> Wire {
        let dial = self.dial();
        let mut wire = dial.wire().await;
        wire.send(dial.upgrade_request(method, &format!("{POD}/{subresource}"), protocol, offer)).await;
        assert_eq!(wire.head().await.status(), 101);
        wire
    }
}

#[tokio::test]
async fn a_port_forward_outlives_the_stand_ins_restarts() {
    let demo = Demo::start(&["--restarts"]).await;
    let run = ["loadtest", "--scenario", "port-forward", "--kubeconfig", &demo.about.kubeconfig, "--pod", "box"];
    demo.files.apilb(&[&run[..], &["--streams", "3", "--rate", "1", "--duration", "10s"]].concat()).await.success();
}
