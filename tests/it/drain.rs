//! Taking a backend out for maintenance, and the control socket that it is done through.

mod operating;

use crate::support::*;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use std::os::unix::fs::PermissionsExt;

#[tokio::test]
async fn a_drained_backend_gets_no_work_and_loses_its_watches_until_it_is_undrained() {
    let rig = Rig::with(2).start().await;
    let client = rig.client().await;
    let (mut watch, home) = rig.watch(&client, PODS).await;
    rig.control(&["drain", &rig.name_of(home), "--wait"]).await.success();
    assert_eq!(rig.backend_status(rig.backends[home].address).await["state"], "draining");
    until("the watch to have left", async || rig.backends[home].watches() == 0).await;
    assert_eq!(rig.spread(&client, 6).await[home], 0);
    rig.assert_follows(&mut watch).await;

    rig.control(&["undrain", &rig.name_of(home)]).await.success();
    until("load to return", async || client.get("/api").await.backend() == home).await;
}

#[tokio::test]
async fn a_drained_backend_shows_whether_it_is_healthy() {
    let rig = Rig::with(2).start().await;
    let address = rig.backends[0].address;
    let gauge = format!("apilb_backend_healthy{{pool=\"api\",backend=\"{address}\"}}");
    rig.control(&["drain", &rig.name_of(0)]).await.success();
    for (readyz, health, word, value) in
        [(Readyz::Failing, "unready", "(unhealthy)", 0.0), (Readyz::Ok, "ready", "(healthy)", 1.0)]
    {
        rig.backends[0].behave(|backend| backend.readyz = readyz);
        until(health, async || rig.backend_status(address).await["health"] == health).await;
        assert!(rig.control(&["status"]).await.says(word));
        assert_eq!(rig.metric(&gauge).await, value);
    }
}

#[tokio::test]
async fn drain_waits_to_its_deadline_and_says_who_still_holds_the_backend() {
    for (plan, user) in [(Rig::with(2), "alice"), (Rig::with(2).passthrough(), "")] {
        let rig = plan.start().await;
        let mut tunnel = rig.dial().cert(&Spec::user("alice").issue()).tunnel(exec::EXEC).await;
        let name = rig.name_of(rig.backends.last("/exec").backend);
        let outcome = rig.control(&["drain", &name, "--wait", "--timeout", "1s"]).await;

        assert!(outcome.code == Some(1) && outcome.says("from 127.0.0.1") && outcome.says(user), "{outcome:#?}");
        tunnel.assert_echoes().await;

        let arguments = ["drain", &name, "--wait"];
        let (outcome, ()) = tokio::join!(rig.control(&arguments), async {
            pause(300).await;
            drop(tunnel);
        });
        outcome.success();
    }
}

#[tokio::test]
async fn a_drain_outlives_a_reload_and_a_handover() {
    let mut rig = Rig::with(2).start().await;
    rig.control(&["drain", &rig.name_of(0)]).await.success();
    rig.settings.set("pools.api.server_name", "kubernetes");
    rig.reload().await.success();
    assert_eq!(rig.spread(&rig.client().await, 6).await, [0, 6]);
    rig.control(&["handover"]).await.success();
    assert_eq!(rig.spread(&rig.client().await, 6).await, [0, 6]);
    rig.wait_for(0, "draining").await;
    rig.control(&["undrain", &rig.name_of(0)]).await.success();
    rig.wait_for(0, "ready").await;
}

#[tokio::test]
async fn a_drain_after_a_handover_moves_the_old_processs_watch_and_waits_for_its_tunnel() {
    let rig = Rig::with(2).start().await;
    rig.set_readyz(1, Readyz::Failing).await;
    let mut tunnel = rig.dial().cert(&Spec::user("alice").issue()).tunnel(exec::EXEC).await;
    let (mut watch, _) = rig.watch(&rig.client().await, PODS).await;
    rig.set_readyz(1, Readyz::Ok).await;
    rig.control(&["handover"]).await.success();

    let outcome = rig.control(&["drain", &rig.name_of(0), "--wait", "--timeout", "1s"]).await;
    assert!(outcome.code == Some(1) && outcome.says("alice"), "{outcome:#?}");
    rig.home_of_watch(&[0]).await;
    rig.assert_follows(&mut watch).await;
    tunnel.assert_echoes().await;
    drop(tunnel);
    rig.control(&["drain", &rig.name_of(0), "--wait"]).await.success();
}

#[tokio::test]
async fn with_move_watches_off_a_drain_ends_watches_cleanly() {
    let rig = Rig::with(2).set("pools.api.move_watches", false).start().await;
    let (mut watch, home) = rig.watch(&rig.client().await, PODS).await;
    rig.assert_follows(&mut watch).await;
    rig.control(&["drain", &rig.name_of(home), "--wait"]).await.success();
    assert_eq!(watch.event().await, None);
    assert_eq!(rig.backends.seen("watch=").len(), 1);
}

#[tokio::test]
async fn a_backend_can_be_drained_in_the_file() {
    let plan = Rig::with(2);
    let backends = json!([{"address": plan.backends[0].address, "drain": true}, plan.backends[1].address]);
    let rig = plan.set("pools.api.backends", backends).start_unready().await;
    rig.wait_for(0, "draining").await;
    rig.wait_for(1, "ready").await;
    assert_eq!(rig.spread(&rig.client().await, 6).await, [0, 6]);
}

#[tokio::test]
async fn draining_a_backend_that_does_not_exist_lists_those_that_do() {
    let rig = Rig::with(1).start().await;
    let address = rig.backends[0].address.to_string();
    for (name, existing) in [("api/127.0.0.1:1", &*address), (&format!("other/{address}"), "api")] {
        let outcome = rig.control(&["drain", name]).await;
        assert!(outcome.code != Some(0) && outcome.says(existing), "{outcome:#?}");
    }
}

#[tokio::test]
async fn the_control_socket_is_for_its_owner_only() {
    let rig = Rig::with(1).under(&[], "umask 0").start().await;
    assert_eq!(std::fs::metadata(rig.files.path("apilb.sock")).unwrap().permissions().mode() & 0o077, 0);
    rig.files.apilb(&["reload", "--socket", "apilb.sock"]).await.success();
}

#[tokio::test]
async fn a_dead_processs_socket_is_replaced_and_a_living_ones_is_not() {
    let plan = Rig::with(1);
    drop(std::os::unix::net::UnixListener::bind(plan.files.path("apilb.sock")).unwrap());
    let outcome = plan.files.apilb(&["reload", "--socket", "apilb.sock"]).await;
    assert!(outcome.code == Some(1) && outcome.says("apilb.sock"), "{outcome:#?}");
    let rig = plan.start().await;

    let second = rig.files.apilb(&["run", "--config", "apilb.toml"]).await;
    assert!(second.code != Some(0) && second.says("apilb.sock"), "{second:#?}");
    rig.reload().await.success();
}

#[tokio::test]
async fn a_file_at_the_sockets_path_is_not_deleted() {
    let plan = Rig::with(1);
    let precious = plan.files.write("apilb.sock", "precious");
    plan.files.write("apilb.toml", plan.settings.text());
    assert_ne!(plan.files.apilb(&["run", "--config", "apilb.toml"]).await.code, Some(0));
    assert_eq!(std::fs::read_to_string(precious).unwrap(), "precious");
}

#[tokio::test]
async fn a_drain_counts_a_tunnel_from_two_handovers_ago() {
    let rig = Rig::with(1).start().await;
    let mut tunnel = rig.dial().cert(&Spec::user("alice").issue()).tunnel(exec::EXEC).await;
    rig.control(&["handover"]).await.success();
    rig.control(&["handover"]).await.success();
    // Time for the process in the middle to find that it has no streams.
    pause(500).await;
    let outcome = rig.control(&["drain", &rig.name_of(0), "--force", "--timeout", "1s"]).await;
    assert!(outcome.code == Some(1) && outcome.says("alice"), "{outcome:#?}");
    tunnel.assert_echoes().await;
    drop(tunnel);
    rig.control(&["drain", &rig.name_of(0), "--wait"]).await.success();
}

#[tokio::test]
async fn an_old_process_that_does_not_answer_is_not_taken_for_empty() {
    let rig = Rig::with(1).start().await;
    let _tunnel = rig.dial().cert(&Spec::user("alice").issue()).tunnel(exec::EXEC).await;
    let old = Pid::from_raw(rig.pid()).unwrap();
    rig.control(&["handover"]).await.success();
    rig.control(&["handover"]).await.success();
    kill_process(old, Signal::STOP).unwrap();
    let outcome = rig.control(&["drain", &rig.name_of(0), "--force", "--wait"]).await;
    kill_process(old, Signal::CONT).unwrap();
    assert!(outcome.code == Some(1) && outcome.says("does not answer"), "{outcome:#?}");
    assert!(rig.control(&["drain", &rig.name_of(0)]).await.success().says("alice"));
}

#[tokio::test]
async fn a_drain_finds_the_old_processs_tunnel_on_a_backend_that_a_reload_has_removed() {
    let mut rig = Rig::with(2).start().await;
    let _tunnel = rig.dial().cert(&Spec::user("alice").issue()).tunnel(exec::EXEC).await;
    let home = rig.backends.last("/exec").backend;
    rig.settings.set("pools.api.backends", [rig.backends[1 - home].address.to_string()]);
    rig.files.write("apilb.toml", rig.settings.text());
    rig.control(&["handover"]).await.success();
    assert!(rig.control(&["drain", &rig.name_of(home)]).await.success().says("alice"));
}

#[tokio::test]
async fn draining_the_only_backend_ends_its_watches_cleanly() {
    let rig = Rig::with(1).start().await;
    let (mut watch, _) = rig.watch(&rig.client().await, PODS).await;
    rig.control(&["drain", &rig.name_of(0), "--force", "--timeout", "25s"]).await.success();
    assert_eq!(watch.event().await, None);
}

#[tokio::test]
async fn the_control_sockets_folder_is_made_for_its_owner_only() {
    let rig = Rig::with(1).set("control_socket", "run/apilb/apilb.sock").start().await;
    assert_eq!(std::fs::metadata(rig.files.path("run/apilb")).unwrap().permissions().mode() & 0o077, 0);
    rig.files.apilb(&["reload", "--config", "apilb.toml"]).await.success();
}

#[tokio::test]
async fn the_pools_name_is_needed_only_where_there_are_several() {
    let mut rig = Rig::with(2).start().await;
    let address = rig.backends[0].address;
    for (command, name, drained) in
        [("drain", address.to_string(), true), ("undrain", format!("https://{address}/"), false)]
    {
        assert!(rig.control(&[command, &name]).await.success().says(&format!("api/{name} is")));
        assert_eq!(rig.backend_status(address).await["drained"], drained);
    }

    rig.settings.set("pools.other.backends", address.to_string());
    rig.reload().await.success();
    let refused = rig.control(&["drain", &address.to_string()]).await;
    assert!(refused.code == Some(2) && refused.says("several pools: api, other"), "{refused:#?}");
    assert_eq!(rig.backend_status(address).await["drained"], false);
}
