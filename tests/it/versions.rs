//! Backends that do not serve the same APIs: in an upgrade, or just after a CRD was created.

use crate::support::*;
use serde_json::json;
use std::collections::BTreeSet;

const DEVICE_CLASSES: &str = "/apis/resource.k8s.io/v1/deviceclasses";
const WIDGETS: &str = "/apis/example.com/v1/widgets";
const UNSERVED: &str = "the server could not find the requested resource";

fn unknown_group() -> Reply {
    Reply::with(404, &[("content-type", "text/plain; charset=utf-8")], "404 page not found\n")
}

fn be_version(backend: &Backend, minor: u32) {
    backend.behave(|behaviour| {
        behaviour.script(move |seen| match seen.path() {
            "/version" => Some(Reply::json(200, &json!({"gitVersion": format!("v1.{minor}.2")}))),
            DEVICE_CLASSES if minor < 34 => Some(unknown_group()),
            _ => None,
        });
    });
}

async fn mixed(minors: &[u32]) -> Rig {
    let plan = Rig::with(minors.len());
    plan.backends.iter().zip(minors).for_each(|(backend, minor)| be_version(backend, *minor));
    let rig = plan.start().await;
    for (backend, minor) in minors.iter().enumerate() {
        wait_for_version(&rig, backend, *minor).await;
    }
    rig
}

async fn wait_for_version(rig: &Rig, backend: usize, minor: u32) {
    let version = async || rig.backend_status(rig.backends[backend].address).await["version"].clone();
    until("the version to be known", async || version().await == format!("v1.{minor}.2")).await;
}

async fn reached(client: &Client, call: impl Fn() -> Call) -> Vec<usize> {
    let mut backends = BTreeSet::new();
    for _ in 0..9 {
        backends.insert(client.send(call()).await.backend());
    }
    Vec::from_iter(backends)
}

#[tokio::test]
async fn discovery_comes_from_the_newest_and_components_avoid_older_ones_while_the_rest_spreads() {
    let rig = mixed(&[33, 34, 35]).await;
    let client = rig.client().await;
    for path in ["/api", "/apis", "/apis/apps/v1", "/openapi/v3"] {
        assert_eq!(reached(&client, || Call::get(path)).await, [2], "{path}");
    }
    for (agent, backends) in [
        ("kubectl/v1.35.0 (linux/amd64)", &[0, 1, 2][..]),
        ("kubelet/v1.33.9 (linux/amd64)", &[0, 1, 2]),
        ("kubelet/v1.34.9 (linux/amd64)", &[1, 2]),
        ("kube-scheduler/v1.36.0 (linux/amd64)", &[2]),
    ] {
        assert_eq!(reached(&client, || Call::get("/api/v1/nodes/a").header("user-agent", agent)).await, backends);
    }
    rig.set_readyz(2, Readyz::Failing).await;
    assert_eq!(reached(&client, || Call::get("/apis")).await, [1]);
}

#[tokio::test]
async fn one_connection_gets_its_openapi_from_one_backend() {
    let rig = mixed(&[33, 34, 34]).await;
    let backends = reached(&rig.client().await, || Call::get("/openapi/v3/api/v1?hash=0")).await;
    assert!(backends == [1] || backends == [2], "{backends:?}");
}

#[tokio::test]
async fn each_version_is_shown_and_follows_a_restart() {
    let rig = mixed(&[33, 34]).await;
    let series = format!(r#"backend="{}",version="v1.33.2"}} 1"#, rig.backends[0].address);
    assert!(rig.admin("/metrics").await.1.contains(&series));
    assert!(rig.control(&["status"]).await.says("v1.33.2"));
    assert!(rig.files.apilb(&["check", "--config", "apilb.toml", "--live"]).await.says("Kubernetes v1.33.2"));
    be_version(&rig.backends[0], 35);
    rig.backends[0].start();
    wait_for_version(&rig, 0, 35).await;
}

#[tokio::test]
async fn a_watch_moves_to_an_older_backend_only_when_no_other_is_left() {
    let rig = mixed(&[34, 33, 34]).await;
    let client = rig.client().await;
    let opened = client.open(Call::get(PODS).header("user-agent", "kubelet/v1.34.0")).await;
    let (mut watch, first) = (opened.body, rig.home_of_watch(&[]).await);
    rig.assert_follows(&mut watch).await;
    // The other new one is the more loaded, so only its version speaks for it.
    let mut streams = Vec::new();
    rig.set_readyz(1, Readyz::Failing).await;
    for _ in 0..6 {
        streams.push(rig.held_stream(&client, "/api/v1/namespaces/a/pods/b/proxy/", "text/plain").await);
    }
    rig.set_readyz(1, Readyz::Ok).await;
    pause(4000).await;
    rig.set_readyz(first, Readyz::ShuttingDown).await;
    assert_eq!(rig.home_of_watch(&[first]).await, 2 - first);
    rig.set_readyz(2 - first, Readyz::ShuttingDown).await;
    assert_eq!(rig.home_of_watch(&[0, 2]).await, 1);
    rig.assert_follows(&mut watch).await;
}

#[tokio::test]
async fn a_new_api_works_though_only_one_backend_serves_it_and_a_write_is_carried_out_once() {
    let rig = mixed(&[33, 33, 34]).await;
    let client = rig.client().await;
    assert_eq!(reached(&client, || Call::get(DEVICE_CLASSES)).await, [2]);
    assert_eq!(reached(&client, || Call::get(&format!("{DEVICE_CLASSES}?watch=false"))).await, [2]);
    for _ in 0..9 {
        assert_eq!(client.send(Call::post(DEVICE_CLASSES, "whole")).await.text(), "whole");
    }
    assert_eq!(rig.backends[2].seen(DEVICE_CLASSES).iter().filter(|seen| seen.method == "POST").count(), 9);
}

#[tokio::test]
async fn only_the_answer_for_a_resource_that_is_not_served_is_followed_up() {
    let protobuf =
        |message: &str| [b"k8s\0\x12\x07Failure\x1a", &[message.len() as u8][..], message.as_bytes()].concat();
    let longer = format!("{UNSERVED} (get pods a)");
    let status = |message: &str| json!({"kind": "Status", "message": message}).to_string().into_bytes();
    let rig = Rig::with(3).start().await;
    let client = rig.client().await;
    for (path, body, attempts) in [
        ("/apis/apps/v1/a", status(UNSERVED), 3),
        ("/apis/apps/v1/b", protobuf(UNSERVED), 3),
        ("/apis/example.com/v1", b"404 page not found\n".to_vec(), 3),
        ("/api/v1/pods/c", status("pods \"c\" not found"), 1),
        ("/api/v1/pods/d", status(&longer), 1),
        ("/api/v1/pods/e", protobuf(&longer), 1),
        ("/api/v1/pods/f", noise(100_000), 1),
        ("/api/v1/nodes/g/proxy/x", b"404 page not found\n".to_vec(), 1),
        ("/elsewhere", b"404 page not found\n".to_vec(), 1),
    ] {
        for backend in rig.backends.iter() {
            let body = body.clone();
            backend
                .behave(|it| it.script(move |seen| (seen.path() == path).then(|| Reply::with(404, &[], body.clone()))));
        }
        let answer = client.get(path).await;
        assert_eq!((answer.status.as_u16(), &answer.body[..]), (404, &body[..]), "{path}");
        assert_eq!(rig.backends.seen(path).len(), attempts, "{path}");
    }
}

#[tokio::test]
async fn a_write_outside_the_built_in_groups_is_sent_again_only_where_no_aggregated_api_can_have_acted() {
    type MakeReply = fn() -> Reply;
    let cases: [(MakeReply, usize); 4] = [
        (|| Reply::json(200, &json!({"kind": "APIService", "spec": {"group": "example.com"}})), 3),
        (|| Reply::json(404, &json!({"kind": "Status", "details": {"kind": "apiservices"}})), 3),
        (|| Reply::json(200, &json!({"kind": "APIService", "spec": {"service": {"name": "widgets"}}})), 1),
        (|| Reply::status(403, "Forbidden", "no"), 1),
    ];
    for (api_service, attempts) in cases {
        let script = move |seen: &Seen| match seen.path() {
            "/apis/apiregistration.k8s.io/v1/apiservices/v1.example.com" => Some(api_service()),
            WIDGETS => Some(unknown_group()),
            _ => None,
        };
        let rig = Rig::with(3).behave(|backend| backend.script(script)).start().await;
        assert_eq!(rig.client().await.send(Call::post(WIDGETS, "{}")).await.status, 404);
        assert_eq!(rig.backends.seen(WIDGETS).len(), attempts);
        assert_eq!(rig.backends.last("/apiservices/").username(), rig.backends.last(WIDGETS).username());
    }
}

#[tokio::test]
async fn asking_for_what_nobody_serves_does_not_triple_the_load_and_works_once_somebody_does() {
    let unserved = |backend: &mut Behaviour| backend.script(|seen| (seen.path() == WIDGETS).then(unknown_group));
    let rig = Rig::with(3).behave(unserved).start().await;
    let client = rig.client().await;
    for _ in 0..200 {
        assert_eq!(client.get(WIDGETS).await.status, 404);
    }
    assert!(rig.backends.seen(WIDGETS).len() < 230, "{}", rig.backends.seen(WIDGETS).len());
    rig.backends[1].behave(|backend| backend.script(|_| None));
    until("the first answer", async || client.get(WIDGETS).await.status == 200).await;
    assert_eq!(reached(&client, || Call::get(WIDGETS)).await, [1]);
}
