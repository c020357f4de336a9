//! Backends that are ready, but cannot serve what their peers can.

use crate::support::*;
use serde_json::json;

const WIDGETS: &str = "/apis/example.com/v1/widgets";

fn too_many(message: &str) -> Reply {
    let status = json!({"kind": "Status", "status": "Failure", "message": message, "code": 429});
    Reply::with(429, &[("retry-after", "1"), ("x-kubernetes-pf-flowschema-uid", "1")], status.to_string())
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
