//! When watches move, how fast, and how they even out after a backend returns.

use crate::support::*;

#[tokio::test]
async fn an_unready_backends_watches_move_after_ten_seconds() {
    let rig = Rig::with(2).start().await;
    let (mut watch, home) = rig.watch(&rig.client().await, PODS).await;
    let since = std::time::Instant::now();
    rig.set_readyz(home, Readyz::Failing).await;
    until("the watch to move", async || rig.backends[home].watches() == 0).await;
    assert!(since.elapsed().as_secs() >= 9);
    rig.assert_follows(&mut watch).await;
}

#[tokio::test]
async fn a_drain_moves_watches_at_a_pace() {
    let rig = Rig::with(2).start().await;
    rig.set_readyz(1, Readyz::Failing).await;
    let mut watches = Vec::new();
    for _ in 0..4 {
        let client = rig.client().await;
        watches.extend(futures_util::future::join_all((0..100).map(|_| client.stream(PODS))).await);
    }
    rig.backends[1].behave(|backend| backend.readyz = Readyz::Ok);
    rig.set_readyz(0, Readyz::ShuttingDown).await;
    until("all to have moved", async || rig.backends.watches() == [0, 400]).await;
    let arrivals = rig.backends[1].seen("watch=");
    assert!((arrivals.last().unwrap().at - arrivals[0].at).as_millis() > 200, "400 watches arrived at once");
    let revision = rig.backends.store.put("pods", "a");
    for watch in &mut watches {
        assert_eq!(version_of(watch.event().await), revision);
    }
}

#[tokio::test]
async fn a_returned_backend_regains_its_share_of_each_resources_watches() {
    let rig = Rig::with(2).start().await;
    let client = rig.client().await;
    rig.backends[1].kill();
    rig.wait_for(1, "draining").await;
    let mut watches = Vec::new();
    for resource in ["pods", "nodes"].repeat(12) {
        watches.push((resource, client.stream(&PODS.replace("pods", resource)).await));
    }
    rig.backends.store.put("leases", "a");
    rig.backends[1].start();
    let moved = |resource: &str| {
        let arrivals = rig.backends[1].seen(resource).into_iter();
        arrivals
            .filter(|seen| seen.query("timeoutSeconds").is_none() && seen.query("resourceVersion").unwrap() != "100")
            .count()
    };
    until("even shares", async || moved("/pods") >= 5 && moved("/nodes") >= 5).await;
    pause(1000).await;
    // Moves that are slow to finish can overshoot, which later ones undo.
    until("half on each, and none open twice", async || rig.backends.watches() == [12, 12]).await;
    let [pods, nodes] = ["pods", "nodes"].map(|resource| rig.backends.store.put(resource, "a"));
    for (resource, watch) in &mut watches {
        assert_eq!(version_of(watch.event().await), if *resource == "pods" { pods } else { nodes });
    }
}

#[tokio::test]
async fn a_move_to_even_out_that_fails_leaves_the_watch_where_it_is() {
    let rig = Rig::with(2).start().await;
    let client = rig.client().await;
    rig.backends[1].kill();
    rig.wait_for(1, "draining").await;
    let mut watches = futures_util::future::join_all((0..6).map(|_| client.stream(PODS))).await;
    rig.backends[1].behave(|backend| {
        backend.script(|seen| seen.query("watch").map(|_| Reply::status(429, "TooManyRequests", "initializing")));
    });
    rig.backends[1].start();
    until("a move to be tried", async || !rig.backends[1].seen("watch=").is_empty()).await;
    pause(300).await;
    let revision = rig.backends.store.put("pods", "a");
    for watch in &mut watches {
        assert_eq!(version_of(watch.event().await), revision);
    }
}

#[tokio::test]
async fn a_freeze_costs_no_side_watches() {
    let rig = Rig::with(3).impatient_probes().start().await;
    let client = rig.client().await;
    let _watches = futures_util::future::join_all((0..12).map(|_| client.stream(PODS))).await;
    rig.backends[0].freeze();
    until("its watches to leave", async || rig.backends.watches()[1..].iter().sum::<usize>() == 12).await;
    rig.backends[0].thaw();
    until("them to come back", async || rig.backends.watches() == [4, 4, 4]).await;
    assert_eq!(rig.backends.seen("timeoutSeconds").len(), 0);
}

#[tokio::test]
async fn after_a_restart_only_the_watches_that_move_there_need_a_side_watch() {
    let rig = Rig::with(3).start().await;
    let client = rig.client().await;
    let _watches = futures_util::future::join_all((0..12).map(|_| client.stream(PODS))).await;
    rig.backends[0].kill();
    rig.wait_for(0, "draining").await;
    until("its watches to leave", async || rig.backends.watches()[1..].iter().sum::<usize>() == 12).await;
    rig.backends.store.put("leases", "a");
    rig.backends[0].start();
    until("them to come back", async || rig.backends.watches() == [4, 4, 4]).await;
    assert_eq!(rig.backends.seen("timeoutSeconds").len(), 4);
}

#[tokio::test]
async fn a_watch_of_an_api_that_may_ignore_versions_is_rebalanced_only_after_a_bookmark() {
    let rig = Rig::with(2).start().await;
    let client = rig.client().await;
    rig.set_readyz(1, Readyz::Failing).await;
    let things = PODS.replace("api/v1/pods", "apis/example.com/v1/things");
    let _watches = futures_util::future::join_all((0..4).map(|_| client.stream(&things))).await;
    rig.set_readyz(1, Readyz::Ok).await;
    pause(3000).await;
    // A short watch may prime it.
    assert!(rig.backends[1].seen("things").iter().all(|seen| seen.target.contains("timeoutSeconds")));
    rig.backends.store.bookmark();
    until("even shares", async || rig.backends.watches() == [2, 2]).await;
}
