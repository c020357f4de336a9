//! Past a limit comes a quick refusal, and those who are in go on.

mod own_errors;

use crate::support::*;
use futures_util::future::join_all;

#[tokio::test]
async fn headers_as_large_as_the_apiserver_takes_pass() {
    let rig = Rig::with(1).start().await;
    for http in [Http::H1, Http::H2] {
        let client = rig.dial().cert(&Spec::user("alice").issue()).http(http).await;
        let call = (0..100).fold(Call::get("/large"), |call, _| call.header("x-large", "x".repeat(10_000)));
        client.send(call).await.backend();
        assert_eq!(rig.backends.last("/large").values("x-large").concat().len(), 1_000_000);
    }
}

#[tokio::test]
async fn headers_past_the_limit_get_431_and_a_logged_cause_while_other_streams_go_on() {
    for http in [Http::H1, Http::H2] {
        let rig = Rig::with(1).set("limits.header_bytes", 32768).start().await;
        let client = rig.dial().token("token-a").http(http).await;
        let same_or_new = if http == Http::H2 { &client } else { &rig.client().await };
        let (mut watch, _) = rig.watch(same_or_new, PODS).await;
        let call = (0..5).fold(Call::get("/large"), |call, _| call.header("x-large", "x".repeat(8000)));
        assert_eq!(client.send(call).await.status, 431, "{http:?}");
        rig.logged(&["header_bytes"]).await;
        rig.assert_follows(&mut watch).await;
        assert!(rig.backends.seen("/large").is_empty());
    }
}

#[tokio::test]
async fn an_endless_client_hello_is_refused_at_once() {
    let rig = Rig::with(1).set("timeouts.handshake", "10m").start().await;
    let mut wire = rig.dial().tcp().await;
    let hello = [&[1, 0xff, 0xff, 0xff, 3, 3][..], &[0; 100_000]].concat();
    let _ = wire.try_send(tls_records(&hello, 16384)).await;
    wire.rest().await;
    rig.client().await;
}

#[tokio::test]
async fn a_stall_at_any_stage_times_out_and_delays_nobody() {
    let plan = Rig::with(1).set("timeouts.handshake", "3s").set("timeouts.header", "3s");
    let rig = plan.set("listeners.api.proxy_protocol_from", ["127.0.0.0/8"]).start().await;
    let dial = rig.dial().preamble("PROXY TCP4 192.0.2.7 192.0.2.1 50000 6443\r\n");
    let hello = tls_records(&client_hello("api.test", 0), 16384);
    let mut stalled = vec![
        ("nothing", rig.dial().tcp().await),
        ("half a PROXY header", rig.dial().preamble("PROXY TCP4 192.").tcp().await),
        ("no request", dial.wire().await),
        ("no HTTP/2 preface", Wire::new(tokio_rustls::TlsStream::from(dial.handshake(&["h2"]).await.unwrap()))),
    ];
    let unfinished_h2 = h2_frame(1, 0, 1, &[0x82]);
    for (stage, mut wire, bytes) in [
        ("half a ClientHello", dial.tcp().await, &hello[..40]),
        ("half a handshake", dial.tcp().await, &hello[..]),
        ("half of the headers", dial.wire().await, &b"GET /api HTTP/1.1\r\nHost: a"[..]),
        ("half of the HTTP/2 headers", dial.h2_wire().await, &unfinished_h2[..]),
    ] {
        wire.send(bytes).await;
        stalled.push((stage, wire));
    }
    dial.h2().await.get("/api").await.backend();
    for (stage, mut wire) in stalled {
        println!("{stage}");
        wire.rest().await;
    }
}

#[tokio::test]
async fn headers_that_trickle_in_still_time_out() {
    let rig = Rig::with(1).set("timeouts.header", "1s").start().await;
    let mut wire = rig.dial().wire().await;
    wire.send("GET /api HTTP/1.1\r\nX-Slow: ").await;
    until("the proxy to hang up", async || wire.try_send("x").await.is_err()).await;
}

#[tokio::test]
async fn memory_does_not_grow_with_the_size_of_a_body() {
    const CHUNK: usize = 1 << 20;
    let rig = Rig::with(1).start().await;
    let client = rig.client().await;
    let before = rig.memory();
    let (upload, body) = pipe();
    let call = Call::new("POST", "/api/v1/configmaps").body(body).hold();
    let send = async |feed: &Feed| {
        for _ in 0..32 {
            assert!(feed.send(vec![7; CHUNK]).await);
        }
    };
    let receive = async |mut body: Reader| {
        let (mut total, mut peak) = (0, 0);
        while let Some(chunk) = body.chunk().await.unwrap() {
            total += chunk.len();
            if total % CHUNK < chunk.len() {
                peak = peak.max(rig.memory().saturating_sub(before));
            }
        }
        assert_eq!(total, 32 * CHUNK);
        assert!(peak < 20 << 20, "32 MiB each way cost {peak} bytes");
    };
    tokio::join!(
        async move { send(&{ upload }).await },
        async { receive(client.open(call).await.body).await },
        async {
            let mut held = rig.backends.held().await;
            let download = held.stream(&[]);
            tokio::join!(receive(held.body), send(&download));
        }
    );
}

#[tokio::test]
async fn at_the_connection_limit_newcomers_are_refused_and_the_rest_go_on() {
    let rig = Rig::with(1).set("limits.connections", 3).set("timeouts.handshake", "10m").start().await;
    let (first, second, mut tunnel) = (rig.client().await, rig.client().await, rig.dial().tunnel("/echo").await);
    assert!(rig.dial().try_http(Http::H2).await.is_err());
    rig.logged(&["connections", "limit"]).await;
    first.get("/api").await.backend();
    tunnel.assert_echoes().await;
    assert_eq!(rig.admin("/livez").await.0, 200);

    drop(second);
    until("the place to be free again", async || rig.dial().try_http(Http::H2).await.is_ok()).await;
}

#[tokio::test]
async fn at_the_handshake_limit_newcomers_are_refused_and_the_rest_go_on() {
    let rig = Rig::with(1).set("limits.handshakes", 4).set("timeouts.handshake", "10m").start().await;
    let mut established = Vec::new();
    for _ in 0..6 {
        established.push(rig.client().await);
    }
    let mut stalled = Vec::new();
    for _ in 0..4 {
        stalled.push(rig.dial().preamble([0x16, 3]).tcp().await);
    }
    until("a refusal", async || rig.dial().try_http(Http::H2).await.is_err()).await;
    established[0].get("/api").await.backend();
    drop(stalled);
    until("room again", async || rig.dial().try_http(Http::H2).await.is_ok()).await;
}

#[tokio::test]
async fn one_clients_anonymous_requests_hold_100_backend_connections_until_their_responses_begin() {
    let rig = Rig::with(1).start().await;
    let client = rig.dial().h2().await;
    let held = async |count: usize| join_all((0..count).map(|_| rig.backends.held())).await;
    let (opened, _feeds) =
        tokio::join!(join_all((0..120).map(|nth| client.open(Call::get(&format!("/slow/{nth}")).hold()))), async {
            let mut first = held(100).await;
            rig.dial().h2().await.get("/another-client").await.backend();
            pause(1000).await;
            assert_eq!(rig.backends.seen("/slow").len(), 100);
            let mut feeds: Vec<_> = first.iter_mut().map(|held| held.stream(&[])).collect();
            feeds.extend(held(20).await.iter_mut().map(|held| held.stream(&[])));
            feeds
        });
    assert!(opened.iter().all(|opened| opened.status == 200));
}

#[tokio::test]
async fn two_thousand_clients_connect_at_once() {
    assert!(allow_many_descriptors() >= 8192, "this test needs a limit of 8192 open files");
    let rig = Rig::with(1).set("timeouts.handshake", "10m").behave(|backend| backend.records = false).start().await;
    rig.client().await;
    let dial = rig.dial().token("token-tester");
    let clients = join_all((0..2000).map(|_| dial.h2())).await;
    assert!(rig.status().await["connections"].as_u64() >= Some(2000));
    for answer in join_all(clients.iter().map(|client| client.get("/api"))).await {
        answer.backend();
    }
}

#[tokio::test]
async fn running_out_of_descriptors_does_not_end_the_accept_loop() {
    let rig = Rig::with(1).set("timeouts.handshake", "10m").under(&[], "ulimit -n 64").start().await;
    let client = rig.client().await;
    client.get("/api").await.backend();
    let dial = rig.dial();
    let crowd = join_all((0..100).map(|_| tokio::net::TcpStream::connect(rig.address("api")))).await;
    pause(500).await;
    client.get("/api").await.backend();
    drop(crowd);
    let newcomer = eventually("room again", async || dial.try_http(Http::H2).await.ok()).await;
    until("service again", async || newcomer.get("/api").await.status == 200).await;
}

#[tokio::test]
async fn the_descriptor_limit_is_raised_and_no_memory_is_sized_from_it() {
    let small = Rig::with(1).under(&[], "ulimit -n 256").start().await;
    let large = Rig::with(1).under(&[], "ulimit -S -n 256").start().await;
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", large.pid())).unwrap();
    let files = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    let [soft, hard] = [0, 1].map(|column| files.split_whitespace().nth(column).unwrap().parse::<u64>().unwrap());
    assert!(soft >= hard.min(200_000), "{files}");
    assert!(large.memory() < small.memory() + (2 << 20), "{} against {}", large.memory(), small.memory());
}
