//! Watches that begin with the current state, as `kubectl get pod NAME -w` and the Python and Node clients open them.

use crate::support::*;
use serde_json::json;

const ALL: &str = "/api/v1/namespaces/a/pods?watch=true";
const ONE: &str = "/api/v1/namespaces/a/pods?watch=true&resourceVersion=0&fieldSelector=metadata.name%3Da";

#[tokio::test]
async fn a_collection_moves_after_the_hidden_bookmark_and_misses_nothing_in_between() {
    let rig = Rig::with(2).start().await;
    let revision = rig.backends.store.put("pods", "b");
    let (mut watch, feed) = rig.scripted_watch(&rig.client().await, ALL).await;
    feed.send(json_event("ADDED", "b", revision) + &json_event("BOOKMARK", "", revision)).await;
    assert_eq!(version_of(watch.event().await), revision);
    let missed = rig.backends.store.put("pods", "c");
    feed.abort().await;
    assert_eq!(version_of(watch.event().await), missed);
    rig.assert_follows(&mut watch).await;
}

#[tokio::test]
async fn one_object_moves_to_a_backend_with_no_history_unless_it_has_changed() {
    for has_changed in [false, true] {
        let rig = Rig::with(2).start().await;
        rig.set_readyz(1, Readyz::Failing).await;
        let revision = rig.backends.store.put("pods", "a");
        let (mut watch, feed) = rig.scripted_watch(&rig.client().await, ONE).await;
        feed.send(json_event("ADDED", "a", revision)).await;
        assert_eq!(version_of(watch.event().await), revision);
        // No side watch can fetch a later resume point.
        rig.backends[0].behave(|backend| backend.script(|seen| seen.query("watch").map(|_| Reply::Hold)));
        rig.backends.store.put(if has_changed { "pods" } else { "leases" }, "a");
        rig.backends[1].start();
        rig.wait_for(1, "ready").await;
        rig.backends[0].kill();
        if has_changed {
            assert_eq!(watch.event().await, None);
        } else {
            let survivor = &rig.backends[1];
            until("the comparison", async || !survivor.seen("resourceVersion=0").is_empty()).await;
            until("the move", async || rig.metric("apilb_watch_moves_total{reason=\"cut\"}").await == 1.0).await;
            until("its watch", async || survivor.watches() == 1).await;
            rig.assert_follows(&mut watch).await;
        }
    }
}

#[tokio::test]
async fn where_added_bookmarks_change_the_answer_the_client_gets_its_own_and_no_other_watch_is_changed() {
    let changed_answers: [fn() -> Reply; 3] = [
        || Reply::status(406, "NotAcceptable", "no Table"),
        || streamed(json!({"type": "ERROR", "object": {"kind": "Status", "code": 500}}).to_string() + "\n"),
        || streamed(json_event("ADDED", "not-a-table", 101)),
    ];
    for answer in changed_answers {
        let script = move |seen: &Seen| seen.query("allowWatchBookmarks").map(|_| answer());
        let rig = Rig::with(1).behave(|backend| backend.script(script)).start().await;
        rig.backends.store.put("pods", "a");
        let client = rig.client().await;
        for _ in 0..2 {
            let mut watch = client.open(Call::get(ALL).header("accept", TABLE)).await.body;
            assert_eq!(watch.event().await.unwrap()["object"]["rows"][0]["cells"][0], "a");
            rig.assert_follows(&mut watch).await;
        }
        let sent: Vec<_> = rig.backends.seen("watch=").into_iter().map(|seen| seen.target).collect();
        assert_eq!(sent, [&format!("{ALL}&allowWatchBookmarks=true"), ALL].repeat(2));
    }
}

#[tokio::test]
async fn a_table_of_replication_controllers_moves_and_never_gets_bookmarks() {
    let rig = Rig::with(2).start().await;
    let call = Call::get("/api/v1/replicationcontrollers?watch=true&resourceVersion=100").header("accept", TABLE);
    let mut watch = rig.client().await.open(call).await.body;
    rig.backends[rig.home_of_watch(&[]).await].kill();
    let revision = rig.backends.store.put("replicationcontrollers", "a");
    assert_eq!(version_of(watch.event().await), revision);
    assert!(rig.backends.seen("allowWatchBookmarks=true").is_empty());
}

#[tokio::test]
async fn a_sharded_watch_is_never_moved_to_an_apiserver_that_may_ignore_its_selector() {
    let rig = Rig::with(2).start().await;
    let target = format!("{PODS}&shardSelector=shardRange(object.metadata.uid,'0x0','0x8')");
    let (mut watch, home) = rig.watch(&rig.client().await, &target).await;
    rig.assert_follows(&mut watch).await;
    rig.backends[home].kill();
    assert_eq!(watch.event().await, None);
    assert_eq!(rig.backends.seen("watch=").iter().map(|seen| &*seen.target).collect::<Vec<_>>(), [target]);
}

#[tokio::test]
async fn a_watch_moves_though_its_request_did_not_end_with_its_headers() {
    for body in ["", "ignored"] {
        let rig = Rig::with(2).start().await;
        let (feed, sent) = pipe();
        let client = rig.client().await;
        let (opened, ()) = tokio::join!(client.open(Call::get(PODS).body(sent)), async move {
            pause(100).await;
            feed.send(body).await;
        });
        let mut watch = opened.body;
        rig.backends[rig.home_of_watch(&[]).await].kill();
        rig.assert_follows(&mut watch).await;
    }
}

#[tokio::test]
async fn an_error_that_bookmarks_did_not_cause_reaches_the_client_once() {
    let error = || streamed(json!({"type": "ERROR", "object": {"kind": "Status", "code": 504}}).to_string() + "\n");
    let rig =
        Rig::with(1).behave(|backend| backend.script(move |seen| seen.query("watch").map(|_| error()))).start().await;
    let mut watch = rig.client().await.stream(ALL).await;
    assert_eq!(watch.event().await.unwrap()["object"]["code"], 504);
    assert_eq!(watch.event().await, None);
}

/// A JSON watch with no length given.
fn streamed(events: String) -> Reply {
    let (feed, body) = pipe();
    tokio::spawn(async move { feed.send(events).await });
    Reply::Answer(response(200, &[("content-type", "application/json")], body))
}
