//! Backends that are ready but slow, and single connections that have stopped moving.

use crate::support::*;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

const NODE: &str = "/api/v1/nodes/a";

async fn is_spared(rig: &Rig, backend: usize) -> bool {
    !rig.backend_status(rig.backends[backend].address).await["spared"].is_null()
}

/// Lets a third of 36 requests hang at the third backend, until `meanwhile` is over.
async fn hang_requests(rig: &Rig, client: &Client, target: &'static str, meanwhile: impl Future) -> Vec<Held> {
    rig.backends[2].behave(|it| it.script(move |seen| (seen.path() == target).then_some(Reply::Hold)));
    let mut held = Vec::new();
    let ask = futures_util::future::join_all((0..36).map(|_| client.get(target)));
    tokio::select! {
        _ = ask => panic!("no request hung"),
        () = async {
            while held.len() < 12 {
                held.push(rig.backends.held().await);
            }
            // The other backends may have answered before the detector's first reading, and it needs times to compare.
            pause(1000).await;
            rig.spread(client, 9).await;
            meanwhile.await;
        } => {}
    }
    held
}

#[tokio::test]
async fn work_leaves_a_backend_whose_requests_hang_though_its_probes_pass_and_comes_back() {
    let rig = Rig::with(3).start().await;
    let client = rig.client().await;
    let held = hang_requests(&rig, &client, NODE, until("it to be spared", async || is_spared(&rig, 2).await)).await;
    assert!(rig.admin("/").await.1.contains("spared new work: most of its requests took at least"));
    assert!(
        rig.admin("/metrics")
            .await
            .1
            .contains(&format!(r#"spared{{pool="api",backend="{}"}} 1"#, rig.backends[2].address))
    );
    rig.logged(&["a slow backend is spared"]).await;
    for _ in 0..6 {
        assert_ne!(rig.watch(&client, PODS).await.1, 2);
    }
    assert!(rig.spread(&client, 30).await[2] <= 3);
    drop(held);
    until("work to return", async || rig.spread(&client, 30).await[2] >= 9).await;
    assert!(!is_spared(&rig, 2).await);
}

#[tokio::test]
async fn a_hanging_aggregated_api_says_nothing_of_its_backend() {
    let rig = Rig::with(3).start().await;
    let client = rig.client().await;
    rig.spread(&client, 30).await;
    let _held = hang_requests(&rig, &client, "/apis/metrics.k8s.io/v1beta1/nodes/a", pause(2000)).await;
    assert!(rig.records(&["a slow backend is spared"]).is_empty());
}

#[tokio::test]
async fn passthrough_connections_avoid_a_backend_with_slow_probes() {
    let rig = Rig::with(2).passthrough().start().await;
    rig.backends[0].behave(|backend| backend.script(|seen| (seen.path() == "/readyz").then_some(Reply::Hold)));
    let mut probe = rig.backends.held().await;
    until("it to be spared", async || is_spared(&rig, 0).await).await;
    for _ in 0..4 {
        assert_eq!(rig.client().await.get("/api").await.backend(), 1);
    }
    rig.backends[0].behave(|backend| backend.script(|_| None));
    probe.reply(Reply::with(200, &[], "ok"));
    until("work to return", async || rig.client().await.get("/api").await.backend() == 0).await;
}

#[tokio::test]
async fn an_apiservers_load_report_is_stripped_and_a_pods_is_not() {
    let report =
        [("endpoint-load-metrics", "TEXT cpu_utilization=0.3"), ("endpoint-load-metrics-bin", "CQ"), ("x-kept", "1")];
    let script = move |seen: &Seen| seen.path().starts_with(NODE).then(|| Reply::with(200, &report, ""));
    let rig = Rig::with(1).behave(|backend| backend.script(script)).start().await;
    let client = rig.client().await;
    for (target, kept) in [(NODE.to_owned(), 1), (format!("{NODE}/proxy/"), 3)] {
        let headers = client.get(&target).await.headers;
        assert_eq!(report.iter().filter(|(name, _)| headers.contains_key(*name)).count(), kept, "{target}");
    }
}

/// A TCP relay. Raising the counter makes it swallow everything on the connections of one HTTP version that it has then.
async fn forgetful_relay(to: SocketAddr, loses: Http) -> (SocketAddr, Arc<AtomicUsize>) {
    let (listener, epoch) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(AtomicUsize::new(0)));
    let result = (listener.local_addr().unwrap(), epoch.clone());
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let (born, epoch) = (epoch.load(SeqCst), epoch.clone());
            tokio::spawn(async move {
                let (mut far, mut up, mut down) = (TcpStream::connect(to).await?, [0; 4096], [0; 4096]);
                let length = near.read(&mut up).await?;
                let offers_http2 = up[..length].windows(12).any(|alpn| alpn == b"\x02h2\x08http/1.1");
                far.write_all(&up[..length]).await?;
                loop {
                    let (bytes, to) = tokio::select! {
                        length = near.read(&mut up) => (&up[..length?], &mut far),
                        length = far.read(&mut down) => (&down[..length?], &mut near),
                    };
                    if bytes.is_empty() {
                        return std::io::Result::Ok(());
                    }
                    if offers_http2 != matches!(loses, Http::H2) || epoch.load(SeqCst) == born {
                        to.write_all(bytes).await?;
                    }
                }
            });
        }
    });
    result
}

#[tokio::test]
async fn a_connection_that_stops_moving_is_retired_and_only_its_reads_are_replayed() {
    let plan = Rig::with(1);
    let (relay, epoch) = forgetful_relay(plan.backends[0].address, Http::H2).await;
    let rig = plan.set("pools.api.backends", vec![relay.to_string()]).start_unready().await;
    rig.wait_for_state(relay, "ready").await;
    let client = rig.client().await;
    let (mut watch, _) = rig.watch(&client, PODS).await;
    rig.assert_follows(&mut watch).await;
    epoch.fetch_add(1, SeqCst);
    let write = client.send(Call::post("/api/v1/secrets", "secret"));
    let reads = async {
        assert_eq!(client.get(NODE).await.status, 200);
        assert_eq!(client.send(Call::post("/api/v1/events", "later")).await.status, 200);
        std::time::Instant::now()
    };
    let (write, read_at) = tokio::join!(write, reads);
    assert!(read_at.elapsed().as_secs() >= 3, "the read waited until the connection was closed");
    assert!(write.status.is_server_error() && rig.backends.seen("/secrets").is_empty(), "{write:?}");
    rig.assert_follows(&mut watch).await;
    rig.logged(&["a connection has stopped moving"]).await;
}

#[tokio::test]
async fn a_read_on_a_stuck_http1_connection_is_answered_on_a_new_one() {
    let plan = Rig::with(1);
    let (relay, epoch) = forgetful_relay(plan.backends[0].address, Http::H1).await;
    // The probes go round the relay, so that they keep passing.
    let plan = plan.set("pools.api.backends", vec![relay.to_string()]);
    let port = plan.backends[0].address.port();
    let rig = plan.set("pools.api.health.port", port).start_unready().await;
    rig.wait_for_state(relay, "ready").await;
    let anonymous = rig.dial().h2().await;
    anonymous.get(NODE).await.backend();
    epoch.fetch_add(1, SeqCst);
    anonymous.get(NODE).await.backend();
}

#[tokio::test]
async fn a_connection_that_waits_for_a_slow_answer_is_kept() {
    let rig = Rig::with(1).start().await;
    let client = rig.client().await;
    let answer = async {
        let mut held = rig.backends.held().await;
        pause(6000).await;
        held.reply(Reply::with(200, &[], ""));
    };
    assert_eq!(tokio::join!(client.send(Call::get(NODE).hold()), answer).0.status, 200);
    assert_eq!(rig.backends.seen(NODE).len(), 1);
}
