//! Clients share connections to the backends, and must not feel each other.

use crate::support::*;
use futures_util::future::join_all;
use std::collections::HashSet;

const LOG: &str = "/api/v1/namespaces/default/pods/box/log?follow=true";

#[tokio::test]
async fn a_get_does_not_wait_behind_a_thousand_watches() {
    let rig = Rig::with(1).behave(|backend| backend.stream_limit = 100).start().await;
    let mut watches = Vec::new();
    for _ in 0..10 {
        let client = rig.client().await;
        watches.extend(join_all((0..100).map(|_| client.stream(PODS))).await);
    }
    assert_eq!(rig.backends.watches(), [1000]);
    rig.client().await.get("/api/v1/nodes").await.backend();

    let connections: HashSet<_> = rig.backends.seen("watch=").iter().map(|seen| seen.connection).collect();
    assert!(connections.len() <= 40, "1,000 watches took {} connections", connections.len());
    let revision = rig.backends.store.put("pods", "a");
    for watch in &mut watches {
        assert_eq!(version_of(watch.event().await), revision);
    }
}

#[tokio::test]
async fn watches_leave_room_for_a_get_on_their_connections() {
    for limit in [10, 100] {
        let rig = Rig::with(1).behave(move |backend| backend.stream_limit = limit).start().await;
        let client = rig.client().await;
        client.get("/api").await.backend();
        let mut watches = Vec::new();
        for _ in 0..limit {
            watches.push(client.stream(PODS).await);
        }
        client.get("/api/v1/nodes/a").await.backend();
        let first = rig.backends.seen("watch=")[0].connection;
        assert_eq!(rig.backends.last("/nodes/a").connection, first, "watches took all {limit} streams");
    }
}

#[tokio::test]
async fn a_get_that_finds_no_room_does_not_wait_for_the_watches_handshakes() {
    let rig = Rig::with(1).behave(|backend| backend.stream_limit = 1).start().await;
    let client = rig.client().await;
    client.get("/api").await.backend();
    rig.backends[0].behave(|backend| backend.handshake_delay = std::time::Duration::from_millis(100));
    let get = async {
        until("the first watches", async || rig.backends[0].watches() >= 2).await;
        client.get("/api/v1/nodes/a").await.backend();
        rig.backends[0].watches()
    };
    let opened = tokio::select! {
        _ = join_all((0..50).map(|_| client.stream(PODS))) => 50,
        opened = get => opened,
    };
    assert!(opened < 45, "the GET came after {opened} of 50 watches");
}

#[tokio::test]
async fn a_small_stream_limit_is_learnt_from_the_backend() {
    let rig = Rig::with(1).behave(|backend| backend.stream_limit = 2).start().await;
    let client = rig.client().await;
    let _watches = join_all((0..21).map(|_| client.stream(PODS))).await;
    client.get("/api/v1/nodes").await.backend();
}

/// Sends until the stream takes no more, and returns how many bytes it took.
async fn fill(feed: &Feed, chunk: &[u8]) -> usize {
    let mut sent = 0;
    while let Ok(open) = tokio::time::timeout(std::time::Duration::from_secs(1), feed.send(chunk.to_vec())).await {
        assert!(open, "a stalled stream was closed after {sent} bytes");
        sent += chunk.len();
        assert!(sent < 32 << 20, "the proxy keeps reading what nobody takes from it");
    }
    sent
}

#[tokio::test]
async fn stalled_readers_slow_nobody_and_cost_bounded_memory() {
    let rig = Rig::with(1).start().await;
    let (sleeper, other) = (rig.client().await, rig.client().await);
    let (mut watch, _) = rig.watch(&other, PODS).await;
    let before = rig.memory();
    let mut stalled = Vec::new();
    for _ in 0..20 {
        stalled.push(rig.held_stream(&sleeper, LOG, "text/plain").await);
    }
    let sent = join_all(stalled.iter().map(|(_, feed)| fill(feed, &[b'x'; 16 << 10]))).await;

    rig.assert_follows(&mut watch).await;
    for client in [&other, &sleeper] {
        assert_eq!(client.send(Call::post("/api/v1/pods", noise(1 << 20))).await.body.len(), 1 << 20);
    }
    let grown = rig.memory().saturating_sub(before);
    assert!(grown < 100 << 20, "20 stalled streams cost {grown} bytes");
    for ((mut body, feed), sent) in stalled.into_iter().zip(sent) {
        drop(feed);
        assert_eq!(body.rest().await.unwrap().len(), sent);
    }
}

#[tokio::test]
async fn a_stalled_reader_of_tiny_frames_breaks_nobody() {
    let rig = Rig::with(1).start().await;
    let other = rig.client().await;
    let (mut watch, _) = rig.watch(&other, PODS).await;
    let before = rig.memory();
    // This client never widens its window of 64 KiB, so the rest stays with the proxy.
    let mut sleeper = rig.dial().cert(&Spec::user("alice").issue()).h2_wire().await;
    let neighbour = rig.dial().cert(&Spec::user("bob").issue()).h2().await;
    let (mut neighbours_log, neighbours_feed) = rig.held_stream(&neighbour, LOG, "text/plain").await;
    rig.backends[0].behave(|backend| backend.script(|seen| seen.target.starts_with(LOG).then_some(Reply::Hold)));
    sleeper.send(h2_get(1, LOG)).await;
    let feed = rig.backends.held().await.stream(&[]);
    fill(&feed, b"a short line\n").await;

    neighbours_feed.send("x").await;
    neighbours_log.exactly(1).await;
    rig.assert_follows(&mut watch).await;
    let grown = rig.memory().saturating_sub(before);
    assert!(grown < 64 << 20, "one stalled stream costs {grown} bytes");
}

#[tokio::test]
async fn cancelling_hundreds_of_watches_disturbs_nobody() {
    let rig = Rig::with(1).behave(|backend| backend.stream_limit = 1000).start().await;
    let (fickle, other) = (rig.client().await, rig.client().await);
    let (mut others_log, feed) = rig.held_stream(&other, LOG, "text/plain").await;
    for _ in 0..6 {
        let watches = join_all((0..100).map(|_| fickle.stream(PODS))).await;
        rig.backends.store.put("pods", "a");
        drop(watches);
        // These are cancelled before they have been answered.
        let hasty = join_all((0..100).map(|_| fickle.stream(PODS)));
        let _ = tokio::time::timeout(std::time::Duration::from_millis(1), hasty).await;
    }
    until("the backend to be rid of them", async || rig.backends.watches() == [0]).await;
    fickle.get("/api").await.backend();
    feed.send("x").await;
    others_log.exactly(1).await;
}

#[tokio::test]
async fn a_bad_token_or_an_anonymous_request_costs_no_shared_connection() {
    let rig = Rig::with(1).start().await;
    let client = rig.client().await;
    client.get("/first").await.backend();
    for _ in 0..3 {
        assert_eq!(rig.dial().token("wrong").h2().await.get("/stranger").await.status, 401);
        rig.dial().h2().await.get("/stranger").await.backend();
    }
    client.get("/second").await.backend();
    assert!(rig.backends.seen("/stranger").iter().all(|seen| seen.version == http::Version::HTTP_11));
    assert_eq!(rig.backends.last("/first").connection, rig.backends.last("/second").connection);
}

#[tokio::test]
async fn a_huge_method_or_a_proxy_path_never_uses_a_shared_connection() {
    let rig = Rig::with(1).start().await;
    let (client, huge) = (rig.client().await, "M".repeat(20_000));
    let calls = [("GET", "/usual"), (&*huge, "/huge"), ("GET", "/api/v1/namespaces/a/pods/b/proxy/")];
    let mut shared = Vec::new();
    for (method, target) in calls {
        client.send(Call::new(method, target)).await.backend();
        shared.push(rig.backends.last(target).version == http::Version::HTTP_2);
    }
    assert_eq!(shared, [true, false, false]);
}

#[tokio::test]
async fn oversized_trailers_get_400_and_cost_no_shared_connection() {
    let rig = Rig::with(1).start().await;
    let (sender, other) = (rig.client().await, rig.client().await);
    let (mut others_log, others_feed) = rig.held_stream(&other, LOG, "text/plain").await;
    let (feed, body) = pipe();
    feed.send("data").await;
    feed.trailers(http::HeaderMap::from_iter([("x-large".parse().unwrap(), "x".repeat(20_000).parse().unwrap())]))
        .await;
    let answer = sender.send(Call::new("POST", "/api/v1/pods").body(body)).await;
    assert!(answer.status == 400 && answer.failure().contains("trailers"), "{answer:?}");

    others_feed.send("x").await;
    others_log.exactly(1).await;
    sender.get("/after").await.backend();
    assert_eq!(rig.backends.last("/after").connection, rig.backends.last(LOG).connection);
}

#[tokio::test]
async fn balance_by_connection_keeps_a_client_on_one_backend_while_it_is_ready() {
    let rig = Rig::with(3).set("pools.api.balance", "connection").start().await;
    let mut clients = Vec::new();
    for _ in 0..9 {
        let client = rig.client().await;
        let home = client.get("/api").await.backend();
        assert_eq!(rig.spread(&client, 10).await[home], 10);
        assert_eq!(rig.watch(&client, PODS).await.1, home);
        clients.push((client, home));
    }
    assert_eq!(clients.iter().map(|(_, home)| home).collect::<HashSet<_>>().len(), 3);

    let (client, home) = &clients[0];
    rig.set_readyz(*home, Readyz::ShuttingDown).await;
    let spread = rig.spread(client, 10).await;
    assert!(spread[*home] == 0 && spread.contains(&10), "{spread:?}");
}

#[tokio::test]
async fn a_backend_with_only_http_1_serves_watches_and_reuses_its_connections() {
    let rig = Rig::with(1).behave(|backend| backend.http = Http::H1).start().await;
    let client = rig.client().await;
    let mut watches = join_all((0..10).map(|_| client.stream(PODS))).await;
    rig.spread(&client, 40).await;
    let connections: HashSet<_> = rig.backends.seen("/nodes").iter().map(|seen| seen.connection).collect();
    assert!(connections.len() <= 10, "40 requests in a row took {} connections", connections.len());
    rig.assert_follows(&mut watches[9]).await;
}

#[tokio::test]
async fn a_write_succeeds_after_the_backend_closed_an_idle_connection() {
    let rig = Rig::with(1).start().await;
    let client = rig.dial().h1().await;
    let (answer, ()) = tokio::join!(client.send(Call::get("/api").header("x-raw", "1")), async {
        let (_, mut backend) = rig.backends.raw().await;
        backend.send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await;
        backend.finish().await;
        backend.rest().await;
    });
    assert_eq!(answer.status, 200);
    assert_eq!(client.send(Call::post("/api/v1/pods", "pod")).await.text(), "pod");
}

#[tokio::test]
#[ignore = "takes up to 90 s"]
async fn idle_connections_are_dropped_before_the_backend_would() {
    let rig = Rig::with(1).start().await;
    // The monitor opens its last connection after the first probe.
    pause(2000).await;
    let for_probes = rig.backends[0].connections();
    rig.client().await.get("/api").await.backend();
    assert!(rig.backends[0].connections() > for_probes);
    // The apiserver closes them after 90 s.
    for _ in 0..88 {
        pause(1000).await;
        if rig.backends[0].connections() <= for_probes {
            return;
        }
    }
    panic!("{} connections are still open", rig.backends[0].connections());
}

#[tokio::test]
async fn a_new_tokens_watches_share_a_connection_once_the_first_has_proved_it() {
    let rig = Rig::with(1).start().await;
    let client = rig.dial().token("token-new").h2().await;
    let began = std::time::Instant::now();
    let _watches = futures_util::future::join_all((0..20).map(|_| client.stream(PODS))).await;
    let seen = rig.backends.seen("watch=");
    let alone = seen.iter().filter(|seen| seen.version != http::Version::HTTP_2).count();
    // They wait for the first for a second, which a busy machine can miss.
    assert!(alone == 1 || began.elapsed().as_secs() >= 1, "{alone} watches took a connection each");
}

#[tokio::test]
async fn a_watch_that_gets_no_answer_does_not_hold_up_the_others_of_its_token() {
    let rig = Rig::with(1).start().await;
    let client = rig.dial().token("token-new").h2().await;
    tokio::select! {
        _ = client.open(Call::get(PODS).hold()) => panic!("the held watch was answered"),
        () = async {
            let _held = rig.backends.held().await;
            rig.assert_follows(&mut client.stream(PODS).await).await;
        } => {}
    }
}
