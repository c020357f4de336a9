//! `discover`: the backends follow the `kubernetes` Service.

use crate::support::*;
use serde_json::{Value, json};
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock, Mutex};

const ENDPOINTS: &str = "/api/v1/namespaces/default/endpoints/kubernetes";
const SLICE: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";

static APISERVER: LazyLock<Cert> =
    LazyLock::new(|| Spec::server(&["kubernetes.default.svc", "kubernetes", "localhost", "127.0.0.1"]).issue());

/// The Service's addresses, as every mock gives them.
#[derive(Clone, Default)]
struct Service(Arc<Mutex<Vec<SocketAddr>>>);

impl Service {
    fn list(&self, addresses: &[SocketAddr]) {
        *self.0.lock().unwrap() = addresses.to_vec();
    }

    fn list_backends(&self, backends: &Cluster, indices: &[usize]) {
        self.list(&indices.iter().map(|index| backends[*index].address).collect::<Vec<_>>());
    }

    fn answer(&self, seen: &Seen) -> Option<Reply> {
        let listed = self.0.lock().unwrap();
        let subset = |at: &SocketAddr| json!({"addresses": [{"ip": at.ip()}], "ports": [{"port": at.port()}]});
        match (seen.path(), seen.username()) {
            (ENDPOINTS, "system:node:a" | "system:node:b" | "system:apilb") => Some(Reply::json(
                200,
                &json!({"kind": "Endpoints", "subsets": listed.iter().map(subset).collect::<Value>()}),
            )),
            (SLICE, "slices") => {
                let (endpoints, ports) =
                    (json!([{"addresses": [listed[0].ip()]}]), json!([{"port": listed[0].port()}]));
                Some(Reply::json(200, &json!({"kind": "EndpointSlice", "endpoints": endpoints, "ports": ports})))
            }
            (ENDPOINTS | SLICE, "") => Some(Reply::status(401, "Unauthorized", "Unauthorized")),
            (ENDPOINTS | SLICE, user) => Some(Reply::status(403, "Forbidden", &format!("{user} cannot get it"))),
            _ => None,
        }
    }
}

fn write_kubeconfig(files: &Files, user: Value) {
    let config = json!({
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": "https://127.0.0.1:1", "certificate-authority": "ca.crt"}}],
        "users": [{"name": "a", "user": user}],
    });
    files.write("kubelet.conf", config.to_string());
}

/// A kubelet keeps its certificate and key in one file.
fn join(files: &Files, node: &str) {
    let cert = Spec::user(&format!("system:node:{node}")).issue();
    files.write("current.pem", cert.pem() + &cert.key_pem());
    write_kubeconfig(files, json!({"client-certificate": "current.pem", "client-key": "current.pem"}));
}

/// Only the first backend is in the file, and the Service lists them all.
fn discovering(plan: Plan) -> (Plan, Service) {
    let (service, seed) = (Service::default(), plan.backends[0].address.to_string());
    service.list(&plan.backends.iter().map(|backend| backend.address).collect::<Vec<_>>());
    join(&plan.files, "a");
    plan.files.write_pair("server", &APISERVER);
    let discover = json!({"kubeconfig": "kubelet.conf", "state_file": "state/api.json", "interval": "200ms"});
    let plan = plan.set("pools.api.backends", [seed]).set("pools.api.discover", discover).behave(|backend| {
        let service = service.clone();
        backend.cert = APISERVER.clone();
        backend.script(move |seen| service.answer(seen));
    });
    (plan, service)
}

fn on_a_node(backends: usize) -> (Plan, Service) {
    discovering(Rig::with(backends).passthrough().unset("pools.api.ca"))
}

fn saved(rig: &Rig) -> String {
    std::fs::read_to_string(rig.files.path("state/api.json")).unwrap_or_default()
}

async fn wait_until_saved(rig: &Rig, text: &str) {
    until(&format!("the state file to hold {text}"), async || saved(rig).contains(text)).await;
}

async fn wait_for_problem(proxy: &Proxy, text: &str) {
    let problems = async || proxy.status().await["pools"][0]["discovery"]["problems"].to_string();
    until(&format!("the problem {text:?}"), async || problems().await.contains(text)).await;
}

/// Kills apilb, and starts it with the same files.
async fn restart(rig: Rig) -> Rig {
    let Rig { proxy, backends, settings } = rig;
    let files = Files::default();
    for name in ["kubelet.conf", "current.pem", "server.crt", "server.key", "state/api.json"] {
        files.write(name, std::fs::read(proxy.files.path(name)).unwrap());
    }
    drop(proxy);
    Rig { proxy: Proxy::start(files, &settings.text()).await, backends, settings }
}

#[tokio::test]
async fn one_seed_is_enough_through_the_replacement_of_every_apiserver_and_a_restart() {
    let test = async |(plan, service): (Plan, Service)| {
        service.list_backends(&plan.backends, &[0]);
        let rig = plan.start_unready().await;
        for new in [1, 2] {
            service.list_backends(&rig.backends, &[new - 1, new]);
            rig.wait_for(new, "ready").await;
            rig.backends[new - 1].kill();
            service.list_backends(&rig.backends, &[new]);
            assert_eq!(rig.client().await.get("/api").await.backend(), new);
        }
        wait_until_saved(&rig, &rig.backends[2].address.to_string()).await;
        let rig = restart(rig).await;
        rig.wait_for(2, "ready").await;
        assert_eq!(rig.client().await.get("/api").await.backend(), 2);
    };
    tokio::join!(test(on_a_node(3)), test(discovering(Rig::with(3))));
}

#[tokio::test]
async fn an_apiserver_that_restarts_is_verified_though_the_kubeconfig_is_gone() {
    let rig = on_a_node(2).0.start().await;
    std::fs::remove_file(rig.files.path("kubelet.conf")).unwrap();
    rig.backends[1].kill();
    rig.wait_for(1, "draining").await;
    rig.backends[1].start();
    rig.wait_for(1, "ready").await;
}

#[tokio::test]
async fn when_all_have_stopped_the_one_that_stopped_first_is_found() {
    let (plan, service) = on_a_node(3);
    let rig = plan.start().await;
    rig.backends[2].kill();
    service.list_backends(&rig.backends, &[0, 1]);
    wait_until_saved(&rig, "missing_since").await;
    service.list(&[]);
    rig.logged(&["apiservers discovered", "none"]).await;
    rig.backends.iter().for_each(Backend::kill);
    // An outage of years, and a restart of the node.
    let mut state: Value = serde_json::from_str(&saved(&rig)).unwrap();
    let entries = state["backends"].as_array_mut().unwrap().iter_mut();
    entries.filter_map(|entry| entry.get_mut("missing_since")).for_each(|since| *since = "2001-01-01T00:00:00Z".into());
    rig.files.write("state/api.json", state.to_string());
    let rig = restart(rig).await;
    rig.backends[2].start();
    rig.wait_for(2, "ready").await;
    assert_eq!(rig.client().await.get("/api").await.backend(), 2);
}

#[tokio::test]
async fn it_reads_the_list_at_start_and_a_broken_state_file_is_only_a_warning() {
    let (plan, _service) = on_a_node(2);
    plan.files.write("state/api.json", "{\"version\": 1, \"back");
    let rig = plan.set("pools.api.discover.interval", "1h").start().await;
    assert_eq!(rig.logged(&["state file", "not JSON"]).await["level"], "WARN");
    wait_until_saved(&rig, &rig.backends[1].address.to_string()).await;
}

#[tokio::test]
async fn with_no_state_file_the_addresses_are_kept_in_state_dir_or_in_systemds() {
    let in_the_file: fn(Plan) -> Plan = |plan| plan.set("state_dir", "state");
    for with_state_dir in [in_the_file, |plan| plan.under(&[], "export STATE_DIRECTORY=\"$PWD/state\"")] {
        let (plan, service) = on_a_node(2);
        service.list_backends(&plan.backends, &[0]);
        let remembered = json!({"version": 1, "backends": [{"address": plan.backends[1].address}]});
        plan.files.write("state/discovered-api.json", remembered.to_string());
        let plan = plan.set("pools.api.discover", json!({"kubeconfig": "kubelet.conf"}));
        with_state_dir(plan).start_unready().await.wait_for(1, "ready").await;
    }
}

#[tokio::test]
async fn a_state_file_that_cannot_be_written_is_reported_until_it_can() {
    let (plan, _service) = on_a_node(2);
    let obstacle = plan.files.write("state", "");
    let rig = plan.start().await;
    wait_for_problem(&rig, "cannot write the state file").await;
    assert!(rig.control(&["status"]).await.says("cannot write the state file"));
    assert!(rig.admin("/metrics").await.1.contains("apilb_discovery_problems{pool=\"api\"} 1"));
    std::fs::remove_file(obstacle).unwrap();
    wait_until_saved(&rig, "version").await;
    wait_for_problem(&rig, "[]").await;
}

#[tokio::test]
async fn the_credential_may_come_later_and_rotate() {
    let (plan, service) = on_a_node(3);
    service.list_backends(&plan.backends, &[0, 1]);
    std::fs::remove_file(plan.files.path("kubelet.conf")).unwrap();
    let rig = plan.start_unready().await;
    wait_for_problem(&rig, "does not exist").await;
    assert_eq!(rig.client().await.get("/api").await.backend(), 0);
    join(&rig.files, "a");
    rig.wait_for(1, "ready").await;

    join(&rig.files, "b");
    for backend in rig.backends.iter() {
        let service = service.clone();
        let expired =
            |seen: &Seen| (seen.username() == "system:node:a").then(|| Reply::status(401, "Unauthorized", ""));
        backend.behave(|backend| backend.script(move |seen| expired(seen).or_else(|| service.answer(seen))));
    }
    service.list_backends(&rig.backends, &[0, 1, 2]);
    rig.wait_for(2, "ready").await;
}

#[tokio::test]
async fn a_plugin_is_never_run_a_refusal_has_its_fix_and_a_slice_will_do() {
    let (plan, service) = on_a_node(2);
    service.list_backends(&plan.backends, &[1]);
    let ran = plan.files.path("ran");
    write_kubeconfig(&plan.files, json!({"exec": {"command": "touch", "args": [ran]}}));
    let rig = plan.start_unready().await;
    wait_for_problem(&rig, "never runs").await;
    assert!(!ran.exists());
    write_kubeconfig(&rig.files, json!({"token": "token-nobody"}));
    wait_for_problem(&rig, "nobody cannot get it; fix: kubectl -n default create role").await;
    write_kubeconfig(&rig.files, json!({"tokenFile": rig.files.write("token", "token-slices\n")}));
    rig.wait_for(1, "ready").await;
    assert!(!rig.log().contains("token-"));
}

#[tokio::test]
async fn a_terminating_instance_needs_no_kubeconfig_and_keeps_its_backends_through_reloads_and_a_handover() {
    let mut rig = discovering(Rig::with(2)).0.unset("pools.api.discover.kubeconfig").start().await;
    assert_eq!(rig.backends.last(ENDPOINTS).username(), "system:apilb");
    rig.control(&["drain", &rig.name_of(1)]).await.success();
    rig.reload().await.success();
    wait_until_saved(&rig, &rig.backends[1].address.to_string()).await;
    rig.backends[0].kill();
    rig.control(&["handover"]).await.success();
    assert_eq!(rig.backend_status(rig.backends[1].address).await["drained"], true);
    rig.control(&["undrain", &rig.name_of(1)]).await.success();
    let alice = rig.dial().cert(&Spec::user("alice").issue()).h2().await;
    until("a certificate user to be served", async || alice.get("/api").await.status == 200).await;

    rig.settings.set("pools.api.discover", Value::Null);
    rig.reload().await.success();
    until("it to leave the pool", async || rig.backend_status(rig.backends[1].address).await.is_null()).await;
}

#[tokio::test]
async fn an_address_with_a_node_s_certificate_gets_no_client_and_no_credential_even_in_an_outage() {
    for (plan, _service) in [on_a_node(3), discovering(Rig::with(3).passthrough())] {
        plan.backends[1].behave(|node| node.cert = Spec::server(&["127.0.0.1", "localhost"]).issue());
        let foreign = Spec::server(&["kubernetes.default.svc"]).issue_by(&Ca::new("other"));
        plan.backends[2].behave(|stranger| stranger.cert = foreign);
        let rig = plan.start_unready().await;
        for impostor in [1, 2] {
            rig.wait_for(impostor, "unready").await;
            let reason = rig.backend_status(rig.backends[impostor].address).await["reason"].to_string();
            assert!(reason.contains("not verified"), "{reason}");
        }
        rig.backends[0].kill();
        wait_for_problem(&rig, "discovery cannot ask").await;
        assert!(rig.dial().try_http(Http::H2).await.is_err());
        assert!(rig.backends[1..].iter().all(|impostor| impostor.seen("/api").is_empty()));
    }
}

/// A second instance before the same backends.
async fn peer_of(rig: &Rig, address: &str) -> Proxy {
    let (files, mut settings) = (Files::default(), rig.settings.clone());
    join(&files, "b");
    files.write_pair("server", &APISERVER);
    settings.set("listeners.api.address", address);
    Proxy::start(files, &settings.text()).await
}

#[tokio::test]
async fn instances_that_the_service_points_at_use_neither_themselves_nor_each_other() {
    let test = async |(plan, service): (Plan, Service)| {
        let rig = plan.start().await;
        let peer = peer_of(&rig, "127.0.0.1:0").await;
        service.list(&[rig.address("api"), peer.address("api")]);
        for proxy in [&*rig, &peer] {
            wait_for_problem(proxy, "points at apilb").await;
            let backends = async || proxy.status().await["pools"][0]["backends"].as_array().unwrap().len();
            until("only the seed to be left", async || backends().await == 1).await;
        }
        assert!(!saved(&rig).contains(&peer.address("api").to_string()));
        assert_eq!(rig.client().await.get("/api").await.status, 200);
    };
    tokio::join!(test(on_a_node(1)), test(discovering(Rig::with(1))));
}

#[tokio::test]
async fn an_apilb_that_takes_an_apiserver_s_address_is_dropped() {
    let rig = on_a_node(2).0.start().await;
    let address = rig.backends[1].address;
    rig.backends[1].kill();
    let _peer = peer_of(&rig, &address.to_string()).await;
    rig.logged(&["leads to an apilb"]).await;
    until("it to leave the pool", async || rig.backend_status(address).await.is_null()).await;
}
