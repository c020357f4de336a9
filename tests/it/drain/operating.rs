//! Commands that forgive a slip, can be repeated, and tell one cluster from another.

use crate::support::*;
use serde_json::{Value, json};

#[tokio::test]
async fn draining_the_last_ready_backend_needs_force() {
    let rig = Rig::with(3).start().await;
    rig.control(&["drain", &rig.name_of(0)]).await.success();
    rig.set_readyz(1, Readyz::Failing).await;
    let refused = rig.control(&["drain", &rig.name_of(2)]).await;
    assert!(refused.code == Some(1) && refused.says("last backend") && refused.says("--force"), "{refused:#?}");
    assert_eq!(rig.client().await.get("/api").await.backend(), 2);
    rig.control(&["drain", &rig.name_of(1)]).await.success();
    assert!(rig.control(&["drain", &rig.name_of(2), "--force"]).await.success().says("no other backend"));
    assert!(rig.control(&["drain", &rig.name_of(2)]).await.success().says("empty on this instance"));
}

#[tokio::test]
async fn draining_the_last_backend_that_serves_certificates_needs_force() {
    let plan = Rig::with(2);
    plan.backends[1].behave(|backend| backend.front_proxy = FrontProxy::Unknown);
    let rig = plan.start().await;
    until("the verdict", async || rig.backend_status(rig.backends[1].address).await["front_proxy"] == "refused").await;
    assert!(rig.control(&["drain", &rig.name_of(0)]).await.says("ready for client certificates"));
}

#[tokio::test]
async fn undrain_says_when_the_backend_is_not_ready_and_can_wait_until_it_is() {
    let rig = Rig::with(2).start().await;
    let name = rig.name_of(0);
    rig.set_readyz(0, Readyz::Failing).await;
    rig.control(&["drain", &name]).await.success();
    assert!(rig.control(&["undrain", &name]).await.success().says("but it is unready"));
    let late = rig.control(&["undrain", &name, "--timeout", "100ms"]).await;
    assert!(late.code == Some(1) && late.says("did not get ready"), "{late:#?}");
    let wait = ["undrain", &name, "--wait"];
    let (outcome, ()) = tokio::join!(rig.control(&wait), async {
        pause(700).await;
        rig.set_readyz(0, Readyz::Ok).await;
    });
    assert!(outcome.success().says("and is ready"));
}

#[tokio::test]
async fn each_change_can_be_repeated_and_says_whether_it_changed_anything() {
    let mut rig = Rig::with(2).start().await;
    rig.settings.set("timeouts.header", "30s");
    rig.files.write("apilb.toml", rig.settings.text());
    let name = rig.name_of(0);
    let commands: [&[&str]; _] = [
        &["drain", &name, "--wait"],
        &["undrain", &name],
        &["block", "user:eve"],
        &["unblock", "user:eve"],
        &["reload"],
    ];
    for words in commands {
        for changed in [true, false] {
            let printed = rig.control(&[words, &["--json"]].concat()).await.success().stdout;
            assert_eq!(serde_json::from_str::<Value>(&printed).unwrap()["changed"], changed, "{words:?}");
        }
    }
}

/// Backend 0 is the pool `api`, and backend 1 the pool `other`, which the name `localhost` leads to.
async fn two_clusters() -> Rig {
    let plan = Rig::with(2);
    let [first, second] = [0, 1].map(|index| plan.backends[index].address);
    let front_proxy = json!({"cert": "front-proxy.crt", "key": "front-proxy.key"});
    let health = json!({"interval": "200ms", "timeout": "20s"});
    let other = json!({"backends": [second], "ca": "ca.crt", "client_ca": "ca.crt", "front_proxy": front_proxy, "health": health});
    plan.set("pools.api.backends", json!([first]))
        .set("pools.other", other)
        .set("listeners.api.routes", json!([{"names": ["localhost"], "pool": "other"}]))
        .set("log.access", true)
        .start()
        .await
}

async fn eves_statuses(rig: &Rig) -> [u16; 2] {
    let eve = rig.dial().cert(&Spec::user("eve").issue());
    [
        eve.h2().await.get("/api").await.status.as_u16(),
        eve.name("localhost").h2().await.get("/api").await.status.as_u16(),
    ]
}

#[tokio::test]
async fn readiness_can_be_asked_for_one_pool() {
    let rig = two_clusters().await;
    rig.set_readyz(1, Readyz::Failing).await;
    for (path, status) in [("/readyz", 200), ("/readyz/api", 200), ("/readyz/other", 503), ("/readyz/none", 404)] {
        assert_eq!(rig.admin(path).await.0, status, "{path}");
    }
}

#[tokio::test]
async fn a_block_can_name_a_pool_and_access_lines_have_it() {
    let rig = two_clusters().await;
    assert!(rig.control(&["block", "user:eve", "--pool", "none"]).await.says("the pools are: api, other"));
    rig.control(&["block", "user:eve", "--pool", "other"]).await.success();
    assert_eq!(eves_statuses(&rig).await, [200, 403]);
    assert_eq!(rig.logged(&[r#""message":"access""#, r#""status":403"#]).await["pool"], "other");
    rig.reload().await.success();
    let new = rig.control(&["handover"]).await.success().stdout;
    until("the successor's log", async || new.contains(&rig.pid().to_string())).await;
    assert!(rig.control(&["unblock", "user:eve", "--pool", "api"]).await.success().says("there is no rule"));
    assert_eq!(eves_statuses(&rig).await, [200, 403]);
    rig.control(&["unblock", "user:eve"]).await.success();
    assert_eq!(eves_statuses(&rig).await, [200, 200]);
}

#[tokio::test]
async fn a_pools_block_needs_force_only_for_the_nodes_of_that_pool() {
    let rig = two_clusters().await;
    let node = rig.dial().cert(&Spec::user("system:node:a").group("system:nodes").issue());
    let _watch = node.h2().await.stream(PODS).await;
    let refused = rig.control(&["block", "address:127.0.0.0/8", "--pool", "api"]).await;
    assert!(refused.code == Some(1) && refused.says("would shut out nodes"), "{refused:#?}");
    rig.control(&["block", "address:127.0.0.0/8", "--pool", "other"]).await.success();
}

#[tokio::test]
async fn a_pools_block_sets_aside_the_files_exception_and_leaves_the_files_rule_when_it_ends() {
    let rule = json!([{"who": "user:eve", "unless_from": ["127.0.0.9"]}]);
    let rig = Rig::with(1).set("pools.api.block", rule).start().await;
    let from = async |last| rig.dial().cert(&Spec::user("eve").issue()).source([127, 0, 0, last]).h2().await;
    let (exempt, other) = (from(9).await, from(8).await);
    rig.control(&["block", "user:eve", "--pool", "api"]).await.success();
    assert_eq!(exempt.get("/api").await.status, 403);
    rig.control(&["block", "user:eve", "--pool", "api", "--for", "300ms"]).await.success();
    until("the command's rule to end", async || {
        assert_eq!(other.get("/api").await.status, 403);
        exempt.get("/api").await.status == 200
    })
    .await;
    assert_eq!(from(8).await.get("/api").await.status, 403);
}
