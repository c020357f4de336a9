//! A reload is all or nothing, in the same process, and loses no stream.

use crate::support::exec::{assert_exec_echoes, echoing_exec};
use crate::support::*;
use rustix::process::Signal;
use serde_json::json;
use std::cell::Cell;

#[tokio::test]
async fn an_exec_and_steady_requests_outlive_20_reloads_a_broken_file_and_a_handover() {
    let rig = Rig::with(2).set("workers", 2).start().await;
    let dial = rig.dial().cert(&Spec::user("alice").issue());
    let mut exec = echoing_exec(&dial).await;
    let (mut watch, _) = rig.watch(&dial.h2().await, PODS).await;
    let (pid, done, sent) = (rig.pid(), Cell::new(false), Cell::new(0));
    let requests = async |http| {
        while !done.get() {
            assert_eq!(dial.http(http).await.send(Call::post("/api/v1/secrets", "s")).await.text(), "s");
            sent.set(sent.get() + 1);
        }
    };
    let changes = async {
        let mut settings = rig.settings.clone();
        for round in 0..20 {
            settings.set("timeouts.header", format!("{}s", 40 + round));
            rig.files.write("apilb.toml", settings.text());
            rig.control(&["reload"]).await.success();
            assert_exec_echoes(&mut exec, "after a reload").await;
            rig.assert_follows(&mut watch).await;
        }
        rig.files.write("apilb.toml", settings.text() + "[[broken");
        assert_ne!(rig.control(&["reload"]).await.code, Some(0));
        assert_eq!(rig.status().await["pid"], pid);
        rig.files.write("apilb.toml", settings.text());
        rig.control(&["handover"]).await.success();
        pause(500).await;
        assert_exec_echoes(&mut exec, "after the handover").await;
        done.set(true);
    };
    tokio::join!(changes, requests(Http::H1), requests(Http::H2));
    assert_eq!(rig.backends.seen("/secrets").len(), sent.get());
}

#[tokio::test]
async fn reloads_leave_no_descriptor_task_or_memory_behind() {
    let mut rig = Rig::with(2).behave(|backend| backend.records = false).start().await;
    let client = rig.dial().cert(&Spec::user("alice").issue()).h2().await;
    let mut cycle = async |rounds: usize| {
        for round in 0..rounds {
            // A new name to verify makes new connection pools.
            rig.settings.set("pools.api.server_name", ["kubernetes", "localhost"][round % 2]);
            rig.reload().await.success();
            rig.spread(&client, 4).await;
        }
        let mut least = (usize::MAX, u64::MAX);
        for _ in 0..15 {
            pause(100).await;
            least = (least.0.min(rig.descriptors()), least.1.min(rig.status().await["tasks"].as_u64().unwrap()));
        }
        (least.0, least.1, rig.memory())
    };
    let (before, after) = (cycle(4).await, cycle(30).await);
    assert!(after.0 <= before.0 + 6 && after.1 <= before.1 + 12, "{before:?}, then {after:?}");
    assert!(after.2 < before.2 + (4 << 20), "{before:?}, then {after:?}");
}

#[tokio::test]
async fn sighup_reloads_and_open_connections_follow_the_new_backends() {
    let mut rig = Rig::with(1).start().await;
    let client = rig.client().await;
    let added = rig.backends.add("127.0.0.1:0").address;
    rig.settings.set("pools.api.backends", json!([added]));
    rig.files.write("apilb.toml", rig.settings.text());
    rig.signal(Signal::HUP);
    until("the new backend to be used", async || client.get("/api").await.backend() == 1).await;
    assert_eq!(rig.spread(&client, 4).await, [0, 4]);
}

#[tokio::test]
async fn a_bad_file_is_refused_with_its_error_and_none_of_it_applies() {
    let mut rig = Rig::with(1).start().await;
    let added = rig.backends.add("127.0.0.1:0").address;
    let (free, taken) = (Port::reserve("127.0.0.1:0"), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let listener = |address: std::net::SocketAddr| json!({"address": address, "mode": "passthrough", "pool": "api"});
    let (good, port) = (rig.settings.clone(), taken.local_addr().unwrap().port().to_string());
    for (key, value, error) in [
        ("pools.api.balanse", json!("request"), "balanse"),
        ("pools.api.ca", json!("missing.crt"), "missing.crt"),
        ("listeners.taken", listener(taken.local_addr().unwrap()), &*port),
    ] {
        rig.settings = good.clone();
        rig.settings.set("pools.api.backends", json!([added]));
        rig.settings.set("listeners.free", listener(free.address));
        rig.settings.set(key, value);
        let outcome = rig.reload().await;
        assert!(outcome.code != Some(0) && outcome.says(error), "{outcome:#?}");
        assert_eq!(rig.spread(&rig.client().await, 4).await, [4, 0]);
        assert!(std::net::TcpStream::connect(free.address).is_err(), "{key}: half of the file was applied");
    }
    rig.files.write("apilb.toml", "nonsense_key = 1");
    rig.signal(Signal::HUP);
    rig.logged(&["nonsense_key"]).await;
    rig.client().await;
}

#[tokio::test]
async fn listeners_routes_and_pools_come_and_go() {
    let mut rig = Rig::with(1).start().await;
    let (added, port) = (rig.backends.add("127.0.0.1:0").address, Port::reserve("127.0.0.1:0"));
    let (original, first) = (rig.settings.clone(), rig.dial());
    rig.settings.set("pools.other", json!({"backends": [added], "ca": "ca.crt"}));
    rig.settings.set("listeners.other", json!({"address": port.address, "mode": "passthrough", "pool": "other"}));
    rig.settings.set("listeners.api.routes", json!([{"names": ["other.test"], "pool": "other"}]));
    rig.reload().await.success();
    let (by_route, by_listener) = (first.clone().name("other.test"), Dial::to(port.address));
    assert_eq!(first.h1().await.get("/api").await.backend(), 0);
    assert_eq!(by_route.h1().await.get("/api").await.backend(), 1);
    let mut tunnel = by_listener.tunnel("/echo").await;
    assert_eq!(rig.backends.last("/echo").backend, 1);

    rig.settings = original;
    rig.reload().await.success();
    assert_eq!(by_route.h1().await.get("/api").await.backend(), 0);
    until("the listener to close", async || std::net::TcpStream::connect(port.address).is_err()).await;
    tunnel.assert_echoes().await;
}

#[tokio::test]
async fn a_connection_never_slides_into_another_pool() {
    let mut rig = Rig::with(1).start().await;
    let client = rig.client().await;
    let added = rig.backends.add("127.0.0.1:0").address;
    // This name sorts first, so the pool `api` changes its place in the list.
    rig.settings.set("pools.aaa", json!({"backends": [added], "ca": "ca.crt"}));
    rig.settings.set("listeners.api.routes", json!([{"names": ["other.test"], "pool": "aaa"}]));
    rig.reload().await.success();
    assert_eq!(rig.spread(&client, 4).await, [4, 0]);
}

#[tokio::test]
async fn a_reload_keeps_what_is_known_of_the_backends() {
    let rig = Rig::with(2).start().await;
    let client = rig.client().await;
    rig.set_readyz(0, Readyz::Failing).await;
    rig.backends[0].freeze();
    rig.reload().await.success();
    assert_eq!(rig.backend_status(rig.backends[0].address).await["state"], "unready");
    assert_eq!(rig.spread(&client, 6).await, [0, 6]);
}

#[tokio::test]
async fn a_setting_that_needs_a_restart_says_so() {
    let mut rig = Rig::with(1).start().await;
    rig.settings.set("workers", 2);
    let outcome = rig.reload().await;
    assert!(outcome.says("workers") && (outcome.says("restart") || outcome.says("handover")), "{outcome:#?}");
    rig.client().await;
}

#[tokio::test]
async fn a_removed_backends_watches_move_and_its_connections_close_at_the_deadline() {
    let test = async |plan: Plan, terminates: bool| {
        let mut rig = plan.set("timeouts.removed_backend", "4s").start().await;
        let mut tunnel = rig.dial().tunnel("/echo").await;
        let (mut watch, _) = rig.watch(&rig.client().await, PODS).await;
        let added = rig.backends.add("127.0.0.1:0").address;
        rig.settings.set("pools.api.backends", json!([added]));
        let removed = std::time::Instant::now();
        rig.reload().await.success();
        assert_eq!(tunnel.rest().await, b"");
        assert!(removed.elapsed().as_secs() >= 4);
        drop(tunnel);
        until("the old backend to be left alone", async || rig.backends[0].connections() == 0).await;
        if terminates {
            rig.assert_follows(&mut watch).await;
        }
    };
    tokio::join!(test(Rig::with(1), true), test(Rig::with(1).passthrough(), false));
}

#[tokio::test]
async fn an_unchanged_file_reloads_after_the_number_of_cores_has_changed() {
    let rig = Rig::with(1).unset("workers").start().await;
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    let first = allowed.trim().split(['-', ',']).next().unwrap();
    let pinned = std::process::Command::new("taskset").args(["-acp", first, &rig.pid().to_string()]).output();
    assert!(pinned.is_ok_and(|output| output.status.success()), "this test needs taskset, to pin the proxy");
    rig.reload().await.success();
}

#[tokio::test]
async fn a_reload_that_would_refuse_ipv4_clients_says_so() {
    std::net::TcpListener::bind("[::1]:0").expect("this test needs an IPv6 loopback");
    let reserved = Port::reserve("[::]:0");
    let [four, six] = ["127.0.0.1", "[::]"].map(|host| format!("{host}:{}", reserved.address.port()));
    let mut rig = Rig::with(1).set("listeners.api.address", [&*four, &*six]).start().await;
    rig.settings.set("listeners.api.address", six);
    let outcome = rig.reload().await;
    assert!(outcome.code == Some(1) && outcome.says("IPv4") && outcome.says("restart"), "{outcome:#?}");
    std::net::TcpStream::connect(four).unwrap();
}

/// A reload waits 2 s or more for its probes. Only if a busy machine made it wait that long may it be tried again.
async fn reload_expecting(rig: &Rig, is_right: impl Fn(&str) -> bool) {
    until("a reload that says what its probes found", async || {
        let (started, outcome) = (std::time::Instant::now(), rig.reload().await.success());
        assert!(is_right(&outcome.stderr) || started.elapsed().as_secs() >= 2, "{outcome:#?}");
        is_right(&outcome.stderr)
    })
    .await;
}

#[tokio::test]
async fn a_reload_that_leaves_a_pool_unable_to_serve_warns_with_the_reason() {
    let mut rig = Rig::with(1).rare_probes().start().await;
    let (good, dead, live) = (rig.settings.clone(), Port::reserve("127.0.0.1:0"), rig.backends[0].address);
    rig.files.write_pair("stranger", &Spec::user("stranger").issue());
    for (key, value, warning) in [
        ("pools.api.backends", json!([dead.address]), format!("{} is draining (its port is closed)", dead.address)),
        ("pools.api.backends", json!([{"address": live, "drain": true}]), format!("{live} is draining")),
        ("pools.api.server_name", json!("wrong.test"), "wrong.test".into()),
        ("pools.api.front_proxy", json!({"cert": "stranger.crt", "key": "stranger.key"}), "client certificates".into()),
    ] {
        rig.settings.set(key, value);
        reload_expecting(&rig, |stderr| stderr.starts_with("warning: pool api ") && stderr.contains(&warning)).await;
        rig.logged(&["WARN", "pool api ", &warning]).await;
        rig.settings = good.clone();
        reload_expecting(&rig, str::is_empty).await;
    }
    rig.settings.set("pools.api.backends", json!([dead.address, live]));
    reload_expecting(&rig, str::is_empty).await;
}

#[tokio::test]
async fn a_handover_to_backends_that_are_all_dead_warns_too() {
    let (mut rig, dead) = (Rig::with(1).start().await, Port::reserve("127.0.0.1:0"));
    rig.settings.set("pools.api.backends", json!([dead.address]));
    rig.files.write("apilb.toml", rig.settings.text());
    let outcome = rig.control(&["handover"]).await.success();
    assert!(outcome.stderr.contains(&format!("pool api has no ready backend: {}", dead.address)), "{outcome:#?}");
}

#[tokio::test]
async fn a_connection_whose_route_is_removed_sends_nothing_to_the_default_pool() {
    let (plan, other) = (Rig::with(1), Cluster::new(1));
    let pool = serde_json::json!({"backends": [other[0].address], "ca": "ca.crt"});
    let route = serde_json::json!([{"names": ["api.test"], "pool": "other"}]);
    let mut rig = plan.set("pools.other", pool).set("listeners.api.routes", route).start().await;
    let dial = rig.dial().token("token-secret");
    let clients = [dial.h1().await, dial.h2().await];
    for client in &clients {
        client.get("/before").await.backend();
    }
    let mut watch = clients[1].stream(PODS).await;
    rig.settings.set("listeners.api.routes", serde_json::Value::Null);
    rig.reload().await.success();
    for client in &clients {
        let _ = client.try_send(Call::get("/after")).await;
    }
    assert!(rig.backends.seen("/after").is_empty());
    until("the idle connection to close", async || clients[0].is_closed()).await;
    let revision = other.store.put("pods", "a");
    assert_eq!(version_of(watch.event().await), revision);
}
