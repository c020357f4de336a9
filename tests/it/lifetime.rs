//! How the process starts in awkward places, and how it stops.

mod restart;
mod switching;

use crate::support::exec::{assert_exec_echoes, echoing_exec, spdy_frames};
use crate::support::*;
use rustix::process::Signal;
use serde_json::json;

async fn refusal(plan: &Plan) -> Outcome {
    plan.files.write("apilb.toml", plan.settings.text());
    let outcome = plan.files.apilb(&["run", "--config", "apilb.toml"]).await;
    assert!(matches!(outcome.code, Some(1 | 2)), "{outcome:#?}");
    outcome
}

#[tokio::test]
async fn a_port_that_is_taken_stops_the_start_with_the_fix_and_is_never_shared() {
    // With SO_REUSEPORT, as the apiserver's --permit-port-sharing sets it.
    let taken = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    taken.set_reuse_port(true).unwrap();
    taken.bind(&"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap().into()).unwrap();
    taken.listen(8).unwrap();
    let address = taken.local_addr().unwrap().as_socket().unwrap().to_string();
    for key in ["listeners.api.address", "admin.address"] {
        let outcome = refusal(&Rig::with(1).set(key, &*address)).await;
        assert!(outcome.says(&address) && outcome.says("fix"), "{outcome:#?}");
    }
}

#[tokio::test]
async fn a_backend_that_is_the_listener_itself_is_refused() {
    let port = Port::reserve("127.0.0.1:0");
    let plan = Rig::with(0).passthrough().set("listeners.api.address", json!(port.address));
    let outcome = refusal(&plan.set("pools.api.backends", json!([port.address]))).await;
    assert!(outcome.says(&port.address.to_string()) && outcome.says("listener"), "{outcome:#?}");
}

#[tokio::test]
async fn a_standby_starts_with_a_warning_on_an_address_that_it_does_not_hold_yet() {
    let plan = Rig::with(1).unset("admin").set("listeners.api.address", "192.0.2.10:6443");
    require_namespace("--net", &["ip", "link"]);
    let rig = plan.under(&["unshare", "--map-root-user", "--net"], "ip link set lo up").start_unready().await;
    assert_eq!(rig.address("api").to_string(), "192.0.2.10:6443");
    rig.logged(&["192.0.2.10", "WARN"]).await;
}

#[tokio::test]
async fn sigterm_fails_each_health_check_at_once_and_keeps_serving_for_the_delay() {
    let rig =
        Rig::with(1).set("timeouts.shutdown_delay", "1m").set("admin.live_paths", ["/nginx-health"]).start().await;
    rig.signal(Signal::TERM);
    until("/readyz to fail", async || rig.admin("/readyz").await.0 == 503).await;
    for path in ["/livez", "/healthz", "/nginx-health"] {
        assert_eq!(rig.admin(path).await, (503, "shutting down\n".into()), "{path}");
    }
    rig.client().await.get("/api").await.backend();
}

#[tokio::test]
async fn sigterm_fails_a_live_path_on_the_apis_own_port_and_keeps_serving_for_the_delay() {
    let plan = Rig::with(1).set("timeouts.shutdown_delay", "1m").set("listeners.api.live_paths", ["/lb-health"]);
    let mut rig = plan.start().await;
    let client = rig.client().await;
    rig.settings.set("admin", json!(null));
    rig.reload().await.success();
    assert_eq!(client.get("/lb-health").await.status, 200);
    rig.signal(Signal::TERM);
    until("the live path to fail", async || client.get("/lb-health").await.status == 503).await;
    pause(500).await;
    rig.client().await.get("/api").await.backend();
}

#[tokio::test]
async fn a_stop_serves_on_until_the_streams_from_before_it_have_ended_and_waits_for_no_other() {
    for (signal, plan) in [(Signal::TERM, Rig::with(1)), (Signal::INT, Rig::with(1).passthrough())] {
        let rig = plan.set("timeouts.shutdown_delay", "0s").set("timeouts.shutdown", "10m").start().await;
        let mut earlier = rig.dial().tunnel("/echo").await;
        rig.signal(signal);
        rig.logged(&["stopping"]).await;
        pause(1000).await;
        earlier.assert_echoes().await;
        let mut later = rig.dial().tunnel("/echo").await;
        later.assert_echoes().await;
        drop(earlier);
        assert_eq!(rig.exited().await, 0);
    }
}

#[tokio::test]
async fn a_stop_serves_on_while_an_earlier_process_has_streams() {
    let rig = Rig::with(1).set("timeouts.shutdown_delay", "0s").set("timeouts.shutdown", "10m").start().await;
    let tunnel = rig.dial().tunnel("/echo").await;
    let new = rig.control(&["handover"]).await.success().stdout;
    until("the successor's log", async || new.contains(&rig.pid().to_string())).await;
    rig.signal(Signal::TERM);
    rig.logged(&["stopping"]).await;
    pause(1000).await;
    rig.client().await;
    drop(tunnel);
    until("both to stop", async || rig.records(&[r#""message":"stopped""#]).len() == 2).await;
}

#[tokio::test]
async fn livez_passes_through_a_handover_also_for_a_check_that_the_old_process_accepted() {
    let rig = Rig::with(1).start().await;
    let _tunnel = rig.dial().tunnel("/echo").await;
    let mut check = Dial::to(rig.admin_address()).tcp().await;
    // Connections are accepted in order, so after this answer the old process has `check`.
    assert_eq!(rig.admin("/livez").await.0, 200);
    rig.control(&["handover"]).await.success();
    check.send("GET /livez HTTP/1.1\r\nHost: localhost\r\n\r\n").await;
    assert_eq!((check.response().await.0.status(), rig.admin("/livez").await.0), (200, 200));
}

#[tokio::test]
async fn sigterm_finishes_requests_and_then_sends_goaway_and_ends_watches_between_events() {
    let rig = Rig::with(1).set("timeouts.shutdown_delay", "0s").set("timeouts.shutdown", "10m").start().await;
    let (client, idle) = (rig.client().await, rig.dial().h1().await);
    idle.get("/api").await.backend();
    let mut raw = rig.dial().h2_wire().await;
    raw.send(h2_get(1, "/api")).await;
    while raw.h2_frame().await.0 != 1 {}
    let (mut watch, feed) = rig.scripted_watch(&client, PODS).await;
    feed.send(json_event("ADDED", "a", 101) + r#"{"type":"ADD"#).await;
    watch.event().await.unwrap();

    let (answer, ()) = tokio::join!(client.send(Call::post("/api/v1/pods", "pod").hold()), async {
        let mut in_flight = rig.backends.held().await;
        rig.signal(Signal::TERM);
        rig.logged(&["stopping"]).await;
        pause(1000).await;
        in_flight.reply(Reply::with(201, &[], "created"));
    });
    assert_eq!(answer.text(), "created");
    const GOAWAY: u8 = 7;
    while raw.h2_frame().await.0 != GOAWAY {}
    drop(raw);
    assert_eq!(watch.event().await, None);
    assert_eq!(rig.exited().await, 0);
    assert!(!rig.files.path("apilb.sock").exists());
}

#[tokio::test]
async fn at_the_shutdown_deadline_execs_fail_with_the_reason() {
    let rig = Rig::with(1).set("timeouts.shutdown_delay", "0s").set("timeouts.shutdown", "3s").start().await;
    let mut exec = echoing_exec(&rig.dial()).await;
    assert_exec_echoes(&mut exec, "hello").await;
    let _never_closes = (rig.dial().tcp().await, rig.dial().tunnel("/echo").await);
    let asked = std::time::Instant::now();
    rig.signal(Signal::TERM);
    let frames = spdy_frames(&exec.rest().await);
    assert!(asked.elapsed().as_secs() >= 3);
    let status = String::from_utf8_lossy(&frames[0].1);
    assert!(frames[0].0 == 1 && status.contains("Failure") && status.contains("shut"), "{status}");
    assert_eq!(rig.exited().await, 0);
}
