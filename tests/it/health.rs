//! Probes, the states that they give, and how new work is spread.

use crate::support::*;
use serde_json::json;

#[tokio::test]
async fn one_clients_requests_reach_all_backends_by_weight() {
    let plan = Rig::with(3);
    let address = |index: usize| plan.backends[index].address.to_string();
    let backends = json!([address(0), address(1), {"address": address(2), "weight": 2}]);
    let rig = plan.set("pools.api.backends", backends).start().await;
    let client = rig.client().await;
    until("shares by weight", async || rig.spread(&client, 40).await == [10, 10, 20]).await;
}

#[tokio::test]
async fn open_streams_do_not_count_against_short_requests_and_new_ones_go_to_the_emptiest() {
    let rig = Rig::with(2).start().await;
    let client = rig.client().await;
    rig.set_readyz(1, Readyz::Failing).await;
    let mut logs = Vec::new();
    for _ in 0..20 {
        logs.push(rig.held_stream(&client, "/api/v1/namespaces/a/pods/b/log?follow=true", "text/plain").await);
    }
    rig.set_readyz(1, Readyz::Ok).await;
    // Shares look even before the ramp is over.
    pause(5500).await;
    until("even shares", async || rig.spread(&client, 20).await == [10, 10]).await;
    for _ in 0..10 {
        logs.push(rig.held_stream(&client, "/api/v1/namespaces/a/pods/new/log?follow=true", "text/plain").await);
    }
    assert_eq!(rig.backends[1].seen("/new/log").len(), 10);
}

#[tokio::test]
async fn passthrough_connections_go_to_the_ready_backend_with_the_fewest() {
    let rig = Rig::with(2).passthrough().start().await;
    let open = async |count: usize| {
        let (mut clients, mut spread) = (Vec::new(), [0, 0]);
        for _ in 0..count {
            clients.push(rig.dial().h1().await);
            spread[clients.last().unwrap().get("/api").await.backend()] += 1;
        }
        (clients, spread)
    };
    rig.set_readyz(1, Readyz::Failing).await;
    let (_first, spread) = open(8).await;
    assert_eq!(spread, [8, 0]);
    rig.set_readyz(1, Readyz::Ok).await;
    pause(5500).await;
    assert_eq!(open(7).await.1, [0, 7]);
}

#[tokio::test]
async fn an_unready_or_draining_backend_gets_no_new_work_and_keeps_its_tunnels() {
    for readyz in [Readyz::Failing, Readyz::ShuttingDown] {
        for plan in [Rig::with(2), Rig::with(2).passthrough()] {
            let rig = plan.start().await;
            let mut tunnel = rig.dial().tunnel("/echo").await;
            let sick = rig.backends.last("/echo").backend;
            rig.set_readyz(sick, readyz).await;
            for _ in 0..4 {
                let client = rig.client().await;
                assert_eq!(client.get("/api").await.backend(), 1 - sick);
                assert_eq!(rig.watch(&client, PODS).await.1, 1 - sick);
            }
            tunnel.assert_echoes().await;
        }
    }
}

#[tokio::test]
async fn a_closed_port_is_draining_and_its_open_streams_go_on() {
    let rig = Rig::with(2).start().await;
    let mut tunnel = rig.dial().tunnel("/echo").await;
    let closing = rig.backends.last("/echo").backend;
    rig.backends[closing].close_port();
    rig.wait_for(closing, "draining").await;
    rig.logged(&["backend state", "draining", &rig.backends[closing].address.to_string()]).await;
    pause(6000).await;
    tunnel.assert_echoes().await;
}

#[tokio::test]
async fn load_returns_to_a_restarted_backend_by_a_ramp() {
    let rig = Rig::with(2).start().await;
    let client = rig.client().await;
    until("even shares", async || rig.spread(&client, 20).await == [10, 10]).await;
    rig.backends[0].kill();
    rig.wait_for(0, "draining").await;
    assert_eq!(rig.spread(&client, 10).await, [0, 10]);

    let restarted = std::time::Instant::now();
    rig.backends[0].start();
    rig.wait_for(0, "ready").await;
    let at_first = rig.spread(&client, 20).await;
    assert!(at_first[0] < 10 || restarted.elapsed().as_secs() >= 2, "no ramp: {at_first:?}");
    pause(5200).await;
    assert!(matches!(rig.spread(&client, 40).await[0], 19..=21));
}

#[tokio::test]
async fn a_backup_serves_only_while_no_other_is_ready() {
    let plan = Rig::with(2);
    let backends = json!([plan.backends[0].address, {"address": plan.backends[1].address, "backup": true}]);
    let rig = plan.set("pools.api.backends", backends).start().await;
    let client = rig.client().await;
    assert_eq!(rig.spread(&client, 6).await, [6, 0]);
    rig.set_readyz(0, Readyz::Failing).await;
    assert_eq!(rig.spread(&client, 6).await, [0, 6]);
    rig.set_readyz(0, Readyz::Ok).await;
    assert_eq!(rig.spread(&client, 6).await, [6, 0]);
}

#[tokio::test]
async fn backends_are_probed_each_second_with_no_handshake_error_in_their_logs() {
    // Protection takes the first ones in a row.
    let passthrough = || Rig::with(1).passthrough();
    for (first, plan) in [(11, Rig::with(1)), (0, passthrough()), (0, passthrough().unset("pools.api.ca"))] {
        let rig = plan.unset("pools.api.health.interval").start().await;
        until("three more probes", async || rig.backends.seen("/readyz").len() >= first + 3).await;
        let probes = &rig.backends.seen("/readyz")[first..];
        assert!((probes[2].at - probes[0].at).as_millis() > 700);
        assert_eq!(rig.backends[0].record().failed_handshakes, 0);
    }
}

#[tokio::test]
async fn a_health_port_that_closes_idle_connections_gets_no_extra_probes() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let plan = Rig::with(1).passthrough().set("pools.api.health.port", listener.local_addr().unwrap().port());
    let plan = plan.set("pools.api.health.scheme", "http").set("pools.api.health.interval", "1500ms");
    let serve = async {
        let mut answers = [0; 3];
        for count in &mut answers {
            let (mut probes, mut patience) = (listener.accept().await.unwrap().0, 10_000);
            let patient = std::time::Duration::from_millis;
            while let Ok(Ok(1..)) = tokio::time::timeout(patient(patience), probes.read(&mut [0; 4096])).await {
                probes.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await.unwrap();
                (*count, patience) = (*count + 1, 300);
            }
        }
        answers
    };
    let (_rig, answers) = tokio::join!(plan.start(), serve);
    assert_eq!(answers[2], 1, "{answers:?}");
}

#[tokio::test]
async fn trouble_brings_a_probe_at_once() {
    let rig = Rig::with(2).rare_probes().start().await;
    let client = rig.client().await;
    rig.backends[0].kill();
    assert_eq!(rig.spread(&client, 4).await, [0, 4]);
    rig.wait_for(0, "draining").await;
}

#[tokio::test]
async fn answers_to_clients_never_change_a_state() {
    let plan = Rig::with(2).behave(|backend| {
        backend.script(|seen| match seen.path().rsplit('/').next() {
            Some("shutdown") => Some(Reply::shutting_down()),
            Some("failed") => Some(Reply::with(500, &[], "[-]shutdown failed: reason withheld\n")),
            Some("reset") => Some(Reply::Reset(h2::Reason::INTERNAL_ERROR)),
            _ => None,
        });
    });
    let rig = plan.start().await;
    let client = rig.client().await;
    for page in ["shutdown", "failed", "reset"].repeat(10) {
        assert_ne!(client.get(&format!("/api/v1/namespaces/a/pods/b/proxy/{page}")).await.status, 200);
    }
    let changes = rig.records(&["backend state"]);
    assert!(changes.iter().all(|change| change["state"] == "ready"), "{changes:#?}");
}

#[tokio::test]
async fn a_probe_that_gets_401_means_alive_with_a_warning() {
    let rig = Rig::with(1)
        .unset("pools.api.front_proxy")
        .unset("pools.api.client_ca")
        .behave(|backend| backend.readyz = Readyz::NeedsCredential)
        .start()
        .await;
    rig.logged(&["shutdown", "token_file"]).await;
    rig.client().await;
}

#[tokio::test]
async fn a_probe_that_is_forbidden_goes_as_our_own_user_and_so_sees_a_shutdown() {
    let forbid = |seen: &Seen| (seen.username() == "system:anonymous").then(|| Reply::status(403, "Forbidden", "no"));
    let rig = Rig::with(1).behave(|backend| backend.script(forbid)).start().await;
    rig.set_readyz(0, Readyz::ShuttingDown).await;
}

#[tokio::test]
async fn a_restarted_backend_gets_no_work_while_it_still_forbids_everything() {
    let rig = Rig::with(2).start().await;
    let (client, starting) = (rig.client().await, &rig.backends[0]);
    let killed = std::time::Instant::now();
    starting.kill();
    rig.wait_for(0, "draining").await;
    starting.behave(|backend| backend.script(|_| Some(Reply::status(403, "Forbidden", "no rules yet"))));
    let probes = starting.seen("/readyz").len();
    starting.start();
    until("a probe to be judged", async || starting.seen("/readyz").len() >= probes + 2).await;
    let state = rig.backend_status(starting.address).await["state"].take();
    for _ in 0..20 {
        let status = client.get("/api").await.status;
        // After 10 s, a 403 means that the probe lacks a credential.
        assert!(state == "unready" && status == 200 || killed.elapsed().as_secs() >= 10, "{state}, {status}");
    }
    starting.behave(|backend| backend.script(|_| None));
    until("load to return", async || client.get("/api").await.backend() == 0).await;
}

#[tokio::test]
async fn probes_carry_the_configured_credential_to_the_configured_path_and_port() {
    for with_token in [true, false] {
        let mut plan = Rig::with(1).set("pools.api.health.path", "/livez?verbose");
        plan.files.write("token", "token-prober\n");
        plan.files.write_pair("prober", &Spec::user("prober").issue());
        let side = Cluster::new(1);
        plan = plan.set("pools.api.health.port", side[0].address.port());
        plan = match with_token {
            true => plan.set("pools.api.health.token_file", "token"),
            false => plan.set("pools.api.health.cert", "prober.crt").set("pools.api.health.key", "prober.key"),
        };
        let rig = plan.start().await;
        assert_eq!(side.last("/livez?verbose").username(), "prober");
        // The probes' credential is theirs alone.
        assert_eq!(rig.dial().h1().await.whoami().await.unwrap()["username"], "system:anonymous");
    }
}

#[tokio::test]
async fn when_no_backend_is_ready_all_are_tried() {
    for plan in [Rig::with(2), Rig::with(2).passthrough()] {
        let rig = plan.start().await;
        rig.set_readyz(0, Readyz::Failing).await;
        rig.set_readyz(1, Readyz::Failing).await;
        rig.backends[0].kill();
        for _ in 0..4 {
            assert_eq!(rig.client().await.get("/api").await.backend(), 1);
        }
    }
}

#[tokio::test]
async fn another_backend_is_tried_when_a_connection_cannot_be_made() {
    for plan in [Rig::with(3), Rig::with(3).passthrough()] {
        let rig = plan.rare_probes().start().await;
        rig.backends[0].kill();
        rig.backends[2].kill();
        rig.dial().tunnel("/echo").await.assert_echoes().await;
        for _ in 0..3 {
            assert_eq!(rig.dial().h1().await.send(Call::post("/api/v1/pods", "pod")).await.backend(), 1);
        }
    }
}

#[tokio::test]
async fn with_no_backend_at_all_a_client_gets_a_prompt_answer() {
    let rig = Rig::with(2).start().await;
    rig.backends.iter().for_each(Backend::kill);
    let started = std::time::Instant::now();
    for dial in [rig.dial().token("token-a"), rig.dial().cert(&Spec::user("alice").issue())] {
        let client = dial.h2().await;
        for call in [Call::get("/api"), Call::post("/api/v1/pods", "pod")] {
            let answer = client.send(call).await;
            assert_eq!(answer.status, 503, "{answer:?}");
            answer.failure();
        }
        // A 503 would make informers list everything again.
        let watch = client.get(PODS).await;
        assert!(watch.status == 429 && watch.headers.contains_key("retry-after"), "{watch:?}");
        watch.failure();
    }
    assert!(started.elapsed().as_secs() < 20);

    let rig = Rig::with(2).passthrough().start().await;
    rig.backends.iter().for_each(Backend::kill);
    assert!(rig.dial().try_http(Http::H2).await.is_err());
}

#[tokio::test]
async fn livez_depends_on_the_proxy_alone_and_readyz_needs_a_backend() {
    let rig = Rig::with(1).set("admin.live_paths", ["/nginx-health"]).start().await;
    assert_eq!(rig.admin("/readyz").await.0, 200);
    assert_eq!(rig.status().await["ready"], true);
    rig.backends[0].kill();
    until("/readyz to fail", async || rig.admin("/readyz").await.0 == 503).await;
    assert_eq!(rig.status().await["ready"], false);
    for path in ["/livez", "/healthz", "/nginx-health", "/livez?verbose"] {
        assert_eq!(rig.admin(path).await.0, 200, "{path}");
    }
    assert_eq!(rig.admin("/other").await.0, 404);
    rig.backends[0].start();
    until("/readyz to pass", async || rig.admin("/readyz").await.0 == 200).await;
}

#[tokio::test]
async fn status_counts_what_each_backend_holds() {
    let rig = Rig::with(1).start().await;
    let counts = async || {
        let backend = rig.backend_status(rig.backends[0].address).await;
        json!([backend["watches"], backend["tunnels"], rig.status().await["connections"]])
    };
    let client = rig.client().await;
    let open = (client.stream(PODS).await, client.stream(PODS).await, rig.dial().tunnel("/echo").await, client);
    until("them to be counted", async || counts().await == json!([2, 1, 2])).await;
    drop(open);
    until("them to be gone", async || counts().await == json!([0, 0, 0])).await;
}
