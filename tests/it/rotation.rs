//! Certificates renew by themselves when their files change.

use crate::support::*;
use serde_json::json;
use std::os::unix::fs::symlink;

async fn serves(rig: &Rig, cert: &Cert) -> bool {
    rig.dial().h1().await.served == cert.chain[0]
}

fn renewed() -> Cert {
    Spec::server(&["api.test"]).issue()
}

#[tokio::test]
async fn a_replaced_certificate_is_served_within_10_s_and_open_streams_go_on() {
    let (rig, new) = (Rig::with(1).start().await, renewed());
    let (mut watch, _) = rig.watch(&rig.client().await, PODS).await;
    let replaced = std::time::Instant::now();
    rig.files.write_pair("server", &new);
    until("the new certificate", async || serves(&rig, &new).await).await;
    assert!(replaced.elapsed().as_secs() < 10);
    rig.assert_follows(&mut watch).await;
}

#[tokio::test]
async fn a_secrets_symlink_swap_is_picked_up_each_time() {
    let plan =
        Rig::with(1).set("listeners.api.certificates", json!([{"cert": "secret/tls.crt", "key": "secret/tls.key"}]));
    let publish = |files: &Files, version: &str, cert: &Cert| {
        files.write_pair(&format!("secret/{version}/tls"), cert);
        symlink(version, files.path("secret/..data_tmp")).unwrap();
        std::fs::rename(files.path("secret/..data_tmp"), files.path("secret/..data")).unwrap();
    };
    publish(&plan.files, "..1", &pki().server);
    for name in ["tls.crt", "tls.key"] {
        symlink(format!("..data/{name}"), plan.files.path(&format!("secret/{name}"))).unwrap();
    }
    let rig = plan.start().await;
    for (old, version) in [("secret/..1", "..2"), ("secret/..2", "..3")] {
        let new = renewed();
        publish(&rig.files, version, &new);
        std::fs::remove_dir_all(rig.files.path(old)).unwrap();
        until("the new certificate", async || serves(&rig, &new).await).await;
    }
}

#[tokio::test]
async fn a_half_written_or_mismatched_pair_never_replaces_a_good_one() {
    let new = Spec::server(&["api.test"]).issue_by(&pki().ca.intermediate("lower"));
    let (chain, key) = (new.pem(), new.key_pem());
    let test = async |cert: &str, key: &str| {
        let rig = Rig::with(1).start().await;
        rig.files.write("server.crt", cert);
        rig.files.write("server.key", key);
        for _ in 0..20 {
            assert!(serves(&rig, &pki().server).await, "{cert}");
            pause(250).await;
        }
        rig.files.write_pair("server", &new);
        until("the whole pair", async || serves(&rig, &new).await).await;
    };
    let old_key = pki().server.key_pem();
    tokio::join!(test(&chain, &old_key), test("", &key), test(&chain[..chain.len() - 200], &key));
}

#[tokio::test]
async fn renewal_does_not_apply_an_edit_that_nobody_asked_to_reload() {
    let (mut rig, new) = (Rig::with(1).start().await, renewed());
    let added = rig.backends.add("127.0.0.1:0").address;
    rig.settings.set("pools.api.backends", json!([added]));
    rig.files.write("apilb.toml", rig.settings.text());
    rig.files.write_pair("server", &new);
    until("the new certificate", async || serves(&rig, &new).await).await;
    assert_eq!(rig.spread(&rig.client().await, 4).await, [4, 0]);
}

#[tokio::test]
async fn a_renewal_does_not_hide_that_the_file_is_still_broken() {
    let rig = Rig::with(1).start().await;
    rig.files.write("apilb.toml", rig.settings.text() + "[[broken");
    assert_ne!(rig.control(&["reload"]).await.code, Some(0));
    assert_eq!(rig.status().await["reload_failed"], true);
    // Twice, since a change before the first look at the files does not count as a renewal.
    for new in [renewed(), renewed()] {
        rig.files.write_pair("server", &new);
        until("the new certificate", async || serves(&rig, &new).await).await;
    }
    rig.logged(&["certificates renewed"]).await;
    assert_eq!(rig.status().await["reload_failed"], true);
    rig.reload().await.success();
    assert_eq!(rig.status().await["reload_failed"], false);
}

#[tokio::test]
async fn no_new_request_uses_a_connection_made_with_the_old_front_proxy_certificate() {
    let rig = Rig::with(1).set("workers", 2).start().await;
    let dial = rig.dial().cert(&Spec::user("alice").issue());
    let clients = [dial.h2().await, dial.h2().await];
    let (mut watch, _) = rig.watch(&clients[0], PODS).await;
    let new = Spec::user("front-proxy-client").issue_by(&pki().front_ca);
    let uses_new = async |client: &Client| {
        client.get("/mine").await.backend();
        rig.backends.last("/mine").certificate.as_ref() == Some(&new.chain[0])
    };
    assert!(!uses_new(&clients[1]).await);
    rig.files.write_pair("front-proxy", &new);
    until("the new certificate", async || uses_new(&clients[0]).await).await;
    for client in clients.iter().cycle().take(10) {
        assert!(uses_new(client).await);
    }
    rig.assert_follows(&mut watch).await;
}

#[tokio::test]
async fn a_backend_that_the_new_ca_does_not_cover_gets_no_more_requests() {
    let rig = Rig::with(1).set("pools.api.ca", "backends.crt");
    rig.files.write("backends.crt", pki().ca.pem());
    let rig = rig.start().await;
    let client = rig.client().await;
    client.get("/api").await.backend();
    rig.files.write("backends.crt", Ca::new("another CA").pem());
    until("the old connections to be given up", async || client.get("/api").await.status != 200).await;
}

#[tokio::test]
async fn a_probes_token_is_read_again_when_it_changes() {
    let plan = Rig::with(1).set("pools.api.health.token_file", "token");
    plan.files.write("token", "token-old");
    let rig = plan.start().await;
    rig.files.write("token", "token-new");
    until("the new token", async || rig.backends.last("/readyz").username() == "new").await;
}

#[tokio::test]
async fn a_certificate_that_a_reload_took_gives_way_when_the_earlier_one_is_written_back() {
    let (rig, renewal) = (Rig::with(1).start().await, renewed());
    rig.files.write_pair("server", &renewal);
    until("the renewal", async || serves(&rig, &renewal).await).await;
    rig.files.write_pair("server", &renewed());
    rig.reload().await.success();
    rig.files.write_pair("server", &renewal);
    until("what the files hold", async || serves(&rig, &renewal).await).await;
}
