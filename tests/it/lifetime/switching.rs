//! Taking the ports from another program, and leaving them to one.

use crate::support::exec::{assert_exec_echoes, echoing_exec};
use crate::support::*;
use rustix::process::Signal;
use serde_json::json;
use tokio::net::TcpStream;

async fn start_waiting(plan: Plan) -> Rig {
    let Plan { backends, files, settings, .. } = plan;
    files.write("apilb.toml", settings.text());
    Rig { proxy: Proxy::run(files, &["--config", "apilb.toml", "--wait-for-port"]).await, backends, settings }
}

#[tokio::test]
async fn it_gets_ready_beside_the_old_proxy_and_takes_each_port_as_that_frees_it() {
    let [api, admin] = [(); 2].map(|()| Port::reserve("127.0.0.1:0"));
    let (old_api, old_admin) = (api.listen(), admin.listen());
    let plan = Rig::with(1).set("listeners.api.address", json!(api.address)).set("admin.address", json!(admin.address));
    let rig = start_waiting(plan).await;
    let waits_for = async |port: &Port| rig.control(&["status"]).await.says(&format!("waiting for {}", port.address));
    until("the probes", async || rig.control(&["status"]).await.says("apilb is ready")).await;
    rig.reload().await.success();
    assert!(rig.control(&["handover"]).await.says("still waits for"));
    assert!(waits_for(&api).await && waits_for(&admin).await);

    drop(old_api);
    rig.logged(&["took the port", &api.address.to_string()]).await;
    Dial::to(api.address).h2().await.get("/api").await.backend();
    assert!(!waits_for(&api).await && waits_for(&admin).await);
    drop(old_admin);
    rig.logged(&["took the port", &admin.address.to_string()]).await;
    rig.control(&["handover"]).await.success();
    Dial::to(api.address).h2().await.get("/api").await.backend();
}

#[tokio::test]
async fn only_the_start_waits_so_a_reload_to_a_port_that_is_taken_is_still_refused() {
    let (mut rig, taken) = (start_waiting(Rig::with(1)).await, Port::reserve("127.0.0.1:0"));
    let _other = taken.listen();
    rig.settings.set("listeners.api.address", json!(taken.address));
    for outcome in [rig.reload().await, rig.control(&["handover"]).await] {
        assert!(outcome.code == Some(1) && outcome.says("another program has that port"), "{outcome:#?}");
    }
}

#[tokio::test]
async fn sigquit_frees_each_port_and_lets_streams_outlast_the_shutdown_timeout() {
    let [api, admin] = [(); 2].map(|()| Port::reserve("127.0.0.1:0"));
    let plan = Rig::with(1).set("listeners.api.address", json!(api.address)).set("admin.address", json!(admin.address));
    let rig = plan.set("timeouts.shutdown_delay", "1m").set("timeouts.shutdown", "0s").start().await;
    let mut exec = echoing_exec(&rig.dial()).await;
    let (mut watch, _) = rig.watch(&rig.client().await, PODS).await;
    rig.signal(Signal::QUIT);
    for port in [&api, &admin] {
        until("the port to be free", async || TcpStream::connect(port.address).await.is_err()).await;
        drop(port.listen());
    }
    pause(1500).await;
    assert_exec_echoes(&mut exec, "still here").await;
    rig.assert_follows(&mut watch).await;
    drop((exec, watch));
    assert_eq!(rig.exited().await, 0);
}

#[tokio::test]
async fn after_sigquit_the_exit_code_is_the_one_that_the_unit_does_not_restart() {
    let rig = Rig::with(1).under(&[], "export NOTIFY_SOCKET=\"$PWD/notify\"").start().await;
    rig.signal(Signal::QUIT);
    let (code, unit) = (rig.exited().await, include_str!("../../../deploy/systemd/apilb.service"));
    assert!(code != 0 && unit.contains(&format!("\nRestartPreventExitStatus={code}\nSuccessExitStatus={code}\n")));
}
