//! Backends that are ready, but cannot serve what their peers can.

use crate::support::exec::EXEC;
use crate::support::*;
use serde_json::json;

const WIDGETS: &str = "/apis/example.com/v1/widgets";

fn too_many(message: &str) -> Reply {
    let status = json!({"kind": "Status", "status": "Failure", "message": message, "code": 429});
    Reply::with(429, &[("retry-after", "1"), ("x-kubernetes-pf-flowschema-uid", "1")], status.to_string())
}

#[tokio::test]
async fn a_backend_that_fails_at_once_loses_its_share_of_streams_and_gets_it_back() {
    for code in [500, 401] {
        let rig = Rig::with(3).start().await;
        let (dial, client) = (rig.dial().token("token-tester"), rig.client().await);
        let fails = move |seen: &Seen| seen.target.contains("pods").then(|| Reply::status(code, "", "broken"));
        rig.backends[0].behave(|backend| backend.script(fails));
        let (mut watches, mut execs, mut failed, began) = (Vec::new(), Vec::new(), 0, std::time::Instant::now());
        for _ in 0..45 {
            let (watch, mut exec) = (client.open(Call::get(PODS)).await, dial.wire().await);
            exec.send(dial.upgrade_request("POST", EXEC, "SPDY/3.1", "")).await;
            failed += u64::from(watch.status != 200) + u64::from(exec.head().await.status() != 101);
            watches.push(watch);
            execs.push(exec);
        }
        // Three of each kind show the fault, and each kind has a trial every 2 s at most.
        assert!(failed <= 8 + began.elapsed().as_secs(), "{failed} of 90 got {code}");
        rig.logged(&["a failing backend is spared", &rig.backends[0].address.to_string()]).await;
        assert!(rig.backend_status(rig.backends[0].address).await["spared"].as_str().unwrap().contains("fails"));
        rig.backends[0].behave(|backend| backend.script(|_| None));
        until("a watch on the mended backend", async || rig.watch(&client, PODS).await.1 == 0).await;
    }
}

#[tokio::test]
async fn a_client_whose_requests_fail_everywhere_ejects_no_backend() {
    let fails =
        |seen: &Seen| (seen.username() == "unlucky" && seen.path() != REVIEW).then(|| Reply::status(500, "", "no"));
    let rig = Rig::with(3).behave(|backend| backend.script(fails)).start().await;
    let (client, unlucky) = (rig.client().await, rig.dial().token("token-unlucky").h2().await);
    for round in 0..60 {
        for _ in 0..round % 4 {
            assert_eq!(unlucky.get("/api/v1/nodes").await.status, 500);
        }
        client.get("/api/v1/nodes").await.backend();
    }
    assert!(!rig.spread(&client, 9).await.contains(&0) && rig.records(&["is spared"]).is_empty());
}

#[tokio::test]
async fn a_cold_caches_429_reaches_the_client_only_if_every_cache_is_cold() {
    let rig = Rig::with(3).start().await;
    let client = rig.client().await;
    let refuse = |backend: usize, message: &'static str| {
        rig.backends[backend]
            .behave(|backend| backend.script(move |seen| (seen.path() == WIDGETS).then(|| too_many(message))));
    };
    (0..2).for_each(|backend| refuse(backend, "storage is (re)initializing"));
    for query in ["", "?resourceVersion=0", "?watch=true&resourceVersion=100"].repeat(3) {
        assert_eq!(rig.watch(&client, &format!("{WIDGETS}{query}")).await.1, 2);
    }
    refuse(2, "storage is (re)initializing");
    let answer = client.get(WIDGETS).await;
    assert!(answer.status == 429 && answer.text().contains("initializing"), "{answer:?}");

    (0..3).for_each(|backend| refuse(backend, "Too many requests, please try again later."));
    let other = rig.dial().token("token-other").h2().await;
    assert_eq!(other.get(&format!("{WIDGETS}?flow=control")).await.status, 429);
    assert_eq!(rig.backends.seen("flow=control").len(), 1);
}

#[tokio::test]
async fn a_connections_cached_reads_stay_with_one_backend_while_it_is_ready() {
    let rig = Rig::with(3).start().await;
    let client = rig.client().await;
    let reached = async || {
        let mut backends = std::collections::BTreeSet::new();
        for target in ["nodes?", "nodes/a?", "pods?watch=true&"].repeat(3) {
            backends.insert(rig.watch(&client, &format!("/api/v1/{target}resourceVersion=0")).await.1);
            assert!(!rig.spread(&client, 4).await.contains(&4));
        }
        Vec::from_iter(backends)
    };
    let [first] = reached().await[..] else { panic!("they were spread") };
    rig.set_readyz(first, Readyz::Failing).await;
    assert!(matches!(reached().await[..], [second] if second != first));
}
