//! The JSON that commands print and that logs hold, and the metrics.

use super::fixture::{self, assert_has_fields, assert_has_lines};
use crate::flawed_path::Flaw;
use crate::support::exec::echoing_exec;
use crate::support::*;
use serde_json::{Value, json};

fn parse(outcome: Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("no JSON in {outcome:#?}"))
}

/// A backend that is ready, one that refuses the front-proxy identity, and one whose certificate is from another CA.
fn troubled() -> Plan {
    let plan = Rig::with(3).set("listeners.api.routes", json!([{"names": ["localhost"], "mode": "passthrough"}]));
    plan.backends[1].behave(|backend| backend.front_proxy = FrontProxy::Unknown);
    plan.backends[2].behave(|backend| backend.cert = Spec::server(&["127.0.0.1"]).issue_by(&Ca::new("stranger")));
    plan
}

#[tokio::test]
async fn status_and_the_log_of_failed_handshakes() {
    let rig = troubled().start_unready().await;
    Dial::to(rig.address("api")).tcp().await.send("GET / HTTP/1.1\r\nHost: a\r\n\r\n").await;
    let mut records = Vec::new();
    for cause in ["plain_http", "unknown_authority"] {
        records.push(rig.logged(&[&format!(r#""cause":"{cause}""#)]).await);
    }
    assert_has_fields("handshake-log.json", &records.into());
    for (backend, verdict) in [(0, "accepted"), (1, "refused")] {
        rig.wait_for(backend, "ready").await;
        let address = rig.backends[backend].address;
        until(verdict, async || rig.backend_status(address).await["front_proxy"] == verdict).await;
    }
    rig.wait_for(2, "unready").await;
    assert_has_fields("status.json", &rig.status().await);
    assert_has_fields("status.json", &parse(rig.control(&["status", "--json"]).await));
}

#[tokio::test]
async fn check() {
    let plan = troubled();
    let ending = || Spec::server(&["localhost", "127.0.0.1"]).valid(time::Duration::days(-1), time::Duration::days(3));
    plan.files.write_pair("server", &ending().issue());
    plan.backends[0].behave(|backend| backend.cert = ending().issue());
    plan.files.write("apilb.toml", plan.settings.text());
    plan.files.write("invalid.toml", "nonsense = 1\n");
    let check = async |file| parse(plan.files.apilb(&["check", "--config", file, "--live", "--json"]).await);
    assert_has_fields(
        "check.json",
        &json!({"live": check("apilb.toml").await, "invalid": check("invalid.toml").await}),
    );
}

#[tokio::test]
async fn the_commands_that_operate_a_process() {
    let (rig, _exec, home) = super::exec_on_one_of_two().await;
    until("alice to be among the clients", async || rig.status().await["top"]["clients"][0].is_object()).await;
    let run = async |words: &[&str]| parse(rig.control(&[words, &["--json"]].concat()).await);
    let printed = json!({
        "drain": run(&["drain", &rig.name_of(home)]).await,
        "undrain": run(&["undrain", &rig.name_of(home)]).await,
        "top": run(&["top"]).await,
        "block": run(&["block", "user:alice", "--for", "1h"]).await,
        "blocks": run(&["status"]).await["blocks"],
        "unblock": run(&["unblock", "user:alice"]).await,
        "failed": run(&["drain", "other/127.0.0.1:1"]).await,
        "reload": run(&["reload"]).await,
        "handover": run(&["handover"]).await,
    });
    // The test ends the processes that it has seen in the log.
    until("the successor's log", async || printed["handover"]["pid"] == rig.pid()).await;
    assert_has_fields("operations.json", &printed);
}

#[tokio::test]
async fn demo() {
    let mut printed = Demo::start(&[]).await.printed;
    printed["token"] = "TOKEN".into();
    assert_has_fields("demo.json", &printed);
}

#[tokio::test]
async fn doctor() {
    let demo = Demo::start(&[]).await;
    let passed = demo.json(&demo.about.kubeconfig, "doctor --pod box --idle 1s").await.1;
    demo.behind(Flaw::DropsUpgrade).await;
    let failed = demo.json("flawed", "doctor --pod box").await.1;
    let no_pod = demo.json(&demo.about.kubeconfig, "doctor --pod missing").await.1;
    assert_has_fields("doctor.json", &json!({"passed": passed, "failed": failed, "no_pod": no_pod}));
}

#[tokio::test]
async fn loadtest_and_its_saved_results() {
    let demo = Demo::start(&[]).await;
    let load = "loadtest --pod box --streams 2 --ramp 0 --rate 0";
    let mut passed = demo.json(&demo.about.kubeconfig, &format!("{load} --duration 1s")).await.1;
    // How many points there are, and whether each has a sample, depends on the machine.
    passed["timeline"].as_array_mut().unwrap().retain(|point| !point["p50_ms"].is_null());
    assert_has_fields("loadtest-passed.json", &passed);
    demo.behind(Flaw::DropsUpgrade).await;
    let failed = demo.json("flawed", &format!("{load} --protocol spdy --scenario bulk --max-p99 1s")).await.1;
    assert_has_fields("loadtest-failed.json", &failed);
    let stopped = demo.json(&demo.about.kubeconfig, "loadtest --pod missing --scenario port-forward").await.1;
    assert_has_fields("loadtest-stopped.json", &stopped);

    let saved = |name| fixture::path(&format!("loadtest-{name}.json")).to_str().unwrap().to_owned();
    let mut compared = json!({});
    for after in ["passed", "failed", "stopped"] {
        let words = ["loadtest", "--compare", &saved("passed"), &saved(after), "--json"];
        compared[after] = parse(demo.files.apilb(&words).await.success());
    }
    assert_has_fields("loadtest-compared.json", &compared);
    // Builds before the release saved these.
    for name in ["passed", "failed", "stopped"] {
        let earlier = fixture::path(&format!("earlier/loadtest-{name}.json"));
        demo.files.apilb(&["loadtest", "--compare", earlier.to_str().unwrap(), &saved(name)]).await.success();
    }
}

/// Makes a request of each class, verb and kind of credential, and a passthrough connection. Returns how many.
async fn make_traffic(rig: &Rig) -> usize {
    const PODS: &str = "/apis/example.com/v1/namespaces/a/pods";
    let alice = rig.dial().cert(&Spec::user("alice").issue());
    let client = alice.h2().await;
    let calls = [
        ("GET", "/b/log"),
        ("GET", "/b"),
        ("GET", ""),
        ("POST", ""),
        ("PUT", "/b/status"),
        ("PATCH", "/b"),
        ("DELETE", "/b"),
        ("DELETE", ""),
        ("OPTIONS", ""),
    ];
    for (method, rest) in calls {
        client.send(Call::new(method, &format!("{PODS}{rest}"))).await.backend();
    }
    drop(client.stream(&format!("{PODS}?watch=true")).await);
    drop(echoing_exec(&alice).await);
    for dial in [rig.dial(), rig.dial().token("token-a"), rig.dial().name("localhost")] {
        dial.h1().await.get("/version").await.backend();
    }
    calls.len() + 5
}

fn both_modes() -> Plan {
    Rig::with(1).set("listeners.api.routes", json!([{"names": ["localhost"], "mode": "passthrough"}]))
}

#[tokio::test]
async fn the_access_log() {
    let rig = both_modes().set("log.access", true).start().await;
    let count = make_traffic(&rig).await;
    let lines = || rig.records(&[r#""message":"access""#]);
    until("a line for each request", async || lines().len() >= count).await;
    assert_has_fields("access-log.json", &lines().into());
}

#[tokio::test]
async fn metrics() {
    // These labels' values come from the configuration or the build.
    const FREE: [&str; 5] = ["pool", "backend", "file", "subject", "version"];
    let rig = both_modes().start().await;
    make_traffic(&rig).await;
    let mut facts = Vec::new();
    for line in rig.admin("/metrics").await.1.lines() {
        if line.starts_with('#') {
            facts.extend(line.strip_prefix("# TYPE ").map(|family| family.replace(' ', " is a ")));
            continue;
        }
        let series = line.rsplit_once(' ').unwrap().0;
        let (name, labels) = series.split_once('{').unwrap_or((series, ""));
        facts.push(name.to_owned());
        for (label, value) in labels.trim_end_matches("\"}").split("\",").filter_map(|pair| pair.split_once("=\"")) {
            facts.push(match label {
                // Prometheus reads `1` and `1.0` as the same bound.
                "le" => format!("{name} le={}", value.parse::<f64>().unwrap()),
                _ if FREE.contains(&label) => format!("{name} {label}"),
                _ => format!("{name} {label}={value}"),
            });
        }
    }
    assert_has_lines("metrics.txt", facts);
}
