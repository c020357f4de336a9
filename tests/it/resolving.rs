//! Backends given by name. The proxy gets a hosts file of its own, in a mount namespace, and asks no name server.

use crate::support::*;

fn with_hosts(plan: Plan, hosts: &str) -> Plan {
    require_namespace("--mount", &["mount", "--bind", "/etc/hosts", "/etc/hosts"]);
    plan.files.write("hosts", hosts);
    plan.files.write("nsswitch.conf", "hosts: files\n");
    plan.files.write("host.conf", "multi on\n");
    let mounts = "for f in hosts nsswitch.conf host.conf; do [ ! -e /etc/$f ] || mount --bind $f /etc/$f || exit; done";
    plan.under(&["unshare", "--map-root-user", "--mount"], mounts)
}

#[tokio::test]
async fn a_name_may_be_unknown_at_start_is_followed_and_keeps_its_last_good_answer() {
    let mut plan = Rig::with(1);
    let port = plan.backends[0].address.port();
    plan.backends.add(&format!("127.0.0.2:{port}"));
    let plan = with_hosts(plan.set("pools.api.backends", [format!("api.test:{port}")]), "");
    let rig = plan.start_unready().await;
    rig.logged(&["api.test", "resolve"]).await;
    let client = rig.dial().token("token-a").h2().await;
    assert_eq!(client.get("/api").await.status, 503);

    rig.files.write("hosts", "127.0.0.1 api.test\n");
    rig.wait_for(0, "ready").await;
    rig.files.write("hosts", "127.0.0.1 api.test\n127.0.0.2 api.test\n");
    until("each address to be a backend", async || !rig.spread(&client, 4).await.contains(&0)).await;
    assert_eq!(rig.backends.last("/nodes").sni.as_deref(), Some("api.test"));

    let warnings = rig.records(&["api.test", "resolve"]).len();
    rig.files.write("hosts", "");
    until("the lookup to fail", async || rig.records(&["api.test", "resolve"]).len() > warnings).await;
    assert!(!rig.spread(&client, 20).await.contains(&0));

    rig.files.write("hosts", "127.0.0.2 api.test\n");
    until("the old address to be left", async || rig.spread(&client, 8).await == [0, 8]).await;
}

#[tokio::test]
async fn a_backend_that_is_only_respelt_keeps_its_tunnel() {
    let plan = Rig::with(1).set("timeouts.removed_backend", "1s");
    let plan = with_hosts(plan, "127.0.0.1 localhost\n");
    let mut rig = plan.start().await;
    let mut tunnel = rig.dial().tunnel("/echo").await;
    rig.settings.set("pools.api.backends", [format!("localhost:{}", rig.backends[0].address.port())]);
    rig.reload().await.success();
    pause(2500).await;
    tunnel.assert_echoes().await;
    rig.client().await;
    assert_eq!(rig.backends.last("/version").sni.as_deref(), Some("localhost"));
}

#[tokio::test]
async fn a_name_that_resolves_to_the_listener_itself_is_never_used() {
    let (port, plan) = (Port::reserve("127.0.0.1:0"), Rig::with(1).passthrough());
    let backends = [format!("lb.test:{}", port.address.port()), plan.backends[0].address.to_string()];
    let plan = plan.set("listeners.api.address", port.address.to_string()).set("pools.api.backends", backends);
    let plan = with_hosts(plan.unset("pools.api.ca"), "127.0.0.1 lb.test\n");
    let rig = plan.start().await;
    rig.logged(&["lb.test", "listener"]).await;
    rig.backends[0].kill();
    assert!(rig.dial().try_http(Http::H2).await.is_err());
    assert!(rig.descriptors() < 50);
}

#[tokio::test]
async fn a_backend_that_is_only_respelt_stays_drained() {
    let plan = with_hosts(Rig::with(1), "127.0.0.1 localhost\n");
    let name = format!("localhost:{}", plan.backends[0].address.port());
    let mut rig = plan.set("pools.api.backends", [&*name]).start().await;
    rig.control(&["drain", &format!("api/{name}"), "--force"]).await.success();
    rig.settings.set("pools.api.backends", [rig.backends[0].address.to_string()]);
    rig.reload().await.success();
    let client = rig.dial().token("token-a").h2().await;
    assert_eq!(client.get("/api").await.status, 503);
    rig.control(&["undrain", &rig.name_of(0)]).await.success();
    client.get("/api").await.backend();
}

#[tokio::test]
async fn undraining_one_address_of_a_name_leaves_the_other_drained() {
    let mut plan = Rig::with(1);
    let port = plan.backends[0].address.port();
    plan.backends.add(&format!("127.0.0.2:{port}"));
    let plan = plan.set("pools.api.backends", [format!("api.test:{port}")]);
    let plan = with_hosts(plan, "127.0.0.1 api.test\n127.0.0.2 api.test\n");
    let rig = plan.start().await;
    rig.control(&["drain", &format!("api/api.test:{port}"), "--force"]).await.success();
    rig.control(&["undrain", &rig.name_of(1)]).await.success();
    assert_eq!(rig.spread(&rig.client().await, 6).await, [0, 6]);
    rig.control(&["undrain", &format!("api/api.test:{port}")]).await.success();
    rig.wait_for(0, "ready").await;
}
