//! The mocks themselves, with no proxy before them: other tests prove nothing unless these hold.

use crate::support::*;
use serde_json::json;

#[tokio::test]
async fn a_mock_authenticates_as_the_apiserver_does() {
    let cluster = Cluster::new(1);
    let dial = || Dial::to(cluster[0].address);
    let alice = Spec::user("nobody").common_name("alice").groups_in_one_rdn(&["a", "b"]).uid("7").v1().issue();
    let expected = json!({"username": "alice", "uid": "7", "groups": ["a", "b", "system:authenticated"],
        "extra": {CREDENTIAL_ID: [alice.credential_id()]}});
    assert_eq!(dial().cert(&alice).token("token-bob").h2().await.whoami().await.unwrap(), expected);
    assert_eq!(dial().token("token-bob").h1().await.whoami().await.unwrap()["username"], "bob");

    let front_proxy = dial().cert(&pki().front_proxy).h2().await;
    front_proxy.send(Call::get("/api").header("x-remote-user", "carol")).await;
    assert_eq!(cluster.last("/api").username(), "carol");
    assert_eq!(front_proxy.get("/api").await.status, 401);
    until("the GOAWAY that follows a 401", async || front_proxy.is_closed()).await;
}

#[tokio::test]
async fn a_restarted_mock_has_no_history() {
    let cluster = Cluster::new(1);
    let dial = Dial::to(cluster[0].address).token("token-a");
    let mut watch = dial.h2().await.stream("/api/v1/pods?watch=1&resourceVersion=100").await;
    let revision = cluster.store.put("pods", "a");
    assert_eq!(version_of(watch.event().await), revision);

    cluster[0].kill();
    assert!(watch.rest().await.is_err());
    assert!(dial.try_http(Http::H2).await.is_err());

    cluster[0].start();
    let mut watch = dial.h2().await.stream("/api/v1/pods?watch=1&resourceVersion=100").await;
    assert_eq!(watch.event().await.unwrap()["object"]["code"], 410);
}

#[tokio::test]
async fn a_frozen_mock_is_silent_until_it_thaws() {
    let cluster = Cluster::new(1);
    let mut tunnel = Dial::to(cluster[0].address).tunnel("/echo").await;
    cluster[0].freeze();
    tunnel.send("x").await;
    tokio::select! {
        _ = tunnel.fill() => panic!("a frozen mock answered"),
        () = pause(100) => cluster[0].thaw(),
    }
    assert_eq!(tunnel.exactly(1).await, b"x");
}
