//! `apilb loadtest` against the demo, and through load balancers that fail, cut, stall and corrupt streams.

mod series;

use std::process::Stdio;
use std::sync::atomic::Ordering::SeqCst;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::flawed_path::{Flaw, QUIET, STALL};
use crate::support::*;

const PROTOCOLS: [&str; 2] = ["spdy", "websocket"];

/// Opened, failed and cut.
fn counts(result: &Value) -> [u64; 3] {
    ["opened", "failed", "cut"].map(|count| result["streams"][count].as_u64().unwrap())
}

fn number(result: &Value, pointer: &str) -> f64 {
    result.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("no {pointer} in {result:#}"))
}

/// Runs in each protocol through `flaw`, and expects exit 1 with failures of one cause.
async fn failing(flaw: Flaw, flags: &str, cause: &str) -> Vec<Value> {
    let demo = Demo::start(&[]).await;
    let mut results = Vec::new();
    for protocol in PROTOCOLS {
        demo.behind(flaw).await;
        let words = format!("loadtest --pod box --protocol {protocol} --streams 3 --ramp 0 {flags}");
        let (outcome, result) = demo.json("flawed", &words).await;
        assert_eq!((outcome.code, &result["ok"]), (Some(1), &json!(false)), "{result:#}");
        let causes: Vec<_> = result["failures"].as_array().unwrap().iter().map(|failure| &failure["cause"]).collect();
        assert_eq!(causes, [cause], "{result:#}");
        results.push(result);
    }
    results
}

#[tokio::test]
async fn each_scenario_passes_against_the_demo_in_each_protocol() {
    let demo = Demo::start(&[]).await;
    for scenario in ["echo", "connect", "bulk", "idle", "port-forward"] {
        for protocol in PROTOCOLS {
            let load = "--streams 8 --ramp 0 --rate 0 --duration 300ms";
            let words = format!("loadtest -l app=box --scenario {scenario} --protocol {protocol} {load}");
            let (outcome, result) = demo.json(&demo.about.kubeconfig, &words).await;
            outcome.success();
            let [opened, failed, cut] = counts(&result);
            assert!(opened == 8 || scenario == "connect" && opened > 1, "{result:#}");
            assert_eq!((failed, cut, &result["corrupt_bytes"]), (0, 0, &json!(0)));
            assert!(number(&result, "/first_echo_ms/p50") > 0.0 && number(&result, "/round_trip_ms/p99") > 0.0);
        }
    }
}

#[tokio::test]
async fn the_defaults_are_gentle_and_the_duration_starts_after_the_ramp() {
    let demo = Demo::start(&["--passthrough"]).await;
    let (outcome, result) = demo.json(&demo.about.kubeconfig, "loadtest --pod box --duration 1s").await;
    outcome.success();
    assert_eq!(counts(&result), [10, 0, 0]);
    assert!(number(&result, "/opened_per_second") <= 10.0 / 0.9);
    assert!(number(result["timeline"].as_array().unwrap().last().unwrap(), "/seconds") >= 1.9);
}

#[tokio::test]
async fn one_flipped_byte_is_caught() {
    for result in failing(Flaw::FlipsByte, "--rate 0 --duration 2s", "corrupted").await {
        assert_eq!((&result["corrupt_bytes"], counts(&result)), (&json!(1), [3, 0, 0]));
    }
}

#[tokio::test]
async fn one_flipped_byte_inside_tls_is_caught() {
    for result in failing(Flaw::FlipsTlsByte, "--scenario bulk --rate 20 --duration 2s", "corrupted").await {
        assert_eq!(counts(&result), [3, 0, 1]);
    }
}

#[tokio::test]
async fn streams_that_never_echo_are_failed_with_the_cause() {
    for result in failing(Flaw::DropsUpgrade, "--duration 1h", "upgrade_lost").await {
        assert_eq!(counts(&result), [0, 3, 0]);
        assert!(result["failures"][0]["fix"].as_str().unwrap().contains("proxy_http_version 1.1"));
        assert_eq!(result["round_trip_ms"].get("p99"), Some(&Value::Null));
        assert_eq!(result["bytes_per_second"], 0.0);
    }
}

#[tokio::test]
async fn streams_that_end_early_are_cut_and_not_opened_again() {
    for scenario in ["echo", "port-forward"] {
        for result in failing(Flaw::Cuts, &format!("--scenario {scenario} --rate 0 --duration 1h"), "closed").await {
            assert_eq!(counts(&result), [3, 0, 3]);
        }
    }
}

#[tokio::test]
async fn reopened_streams_tell_when_they_were_cut_and_how_soon_they_were_back() {
    for result in failing(Flaw::Cuts, "--reopen --rate 0 --duration 3s", "closed").await {
        let [opened, failed, cut] = counts(&result);
        let (back, not_back) = (number(&result, "/cuts/back_after_ms/count"), number(&result, "/cuts/not_back"));
        assert!((opened, failed) == (3, 0) && cut > 3, "{result:#}");
        assert!(back >= cut as f64 - 3.0 && back + not_back <= cut as f64, "{result:#}");
        let bursts = result["cuts"]["bursts"].as_array().unwrap();
        assert_eq!(bursts.iter().map(|burst| number(burst, "/streams")).sum::<f64>(), cut as f64);
    }
}

#[tokio::test]
async fn a_slow_reader_takes_no_more_than_its_rate() {
    let demo = Demo::start(&[]).await;
    let words = "loadtest --pod box --scenario bulk --streams 1 --read-rate 100kB --duration 2s";
    let (outcome, result) = demo.json(&demo.about.kubeconfig, words).await;
    outcome.success();
    assert!((1.0..125_000.0).contains(&number(&result, "/bytes_per_second")), "{result:#}");
}

#[tokio::test]
async fn a_stream_without_its_final_status_is_cut() {
    for result in failing(Flaw::LosesStatus, "--duration 100ms", "closed").await {
        assert_eq!(counts(&result), [3, 0, 3]);
    }
}

#[tokio::test]
async fn a_frozen_stream_is_cut_at_the_timeout() {
    for result in failing(Flaw::Freezes, "--rate 100 --duration 1h --timeout 4s", "stalled").await {
        assert_eq!(counts(&result), [3, 0, 3]);
    }
}

#[tokio::test]
async fn idle_says_how_long_a_quiet_stream_lasts() {
    for result in failing(Flaw::CutsQuiet, "--scenario idle --duration 1h", "idle_timeout").await {
        assert_eq!(counts(&result), [3, 0, 3]);
        assert!(number(&result, "/quiet_before_cut_ms/max") > QUIET.as_millis() as f64 / 2.0);
    }
}

#[tokio::test]
async fn idle_finds_a_stream_that_was_dropped_in_silence() {
    let demo = Demo::start(&[]).await;
    demo.behind(Flaw::DropsQuiet).await;
    let words = "loadtest --pod box --scenario idle --streams 1 --duration 4s --timeout 4s";
    let (_, result) = demo.json("flawed", words).await;
    assert_eq!(counts(&result), [1, 0, 1]);
    assert!(result["failures"][0]["message"].as_str().unwrap().contains("dropped without notice"), "{result:#}");
}

#[tokio::test]
async fn a_stall_weighs_as_much_as_the_messages_that_were_due_in_it() {
    let demo = Demo::start(&[]).await;
    demo.behind(Flaw::Stalls).await;
    let words = "loadtest --pod box --streams 1 --rate 50 --duration 3s --max-p99 500ms";
    let (outcome, result) = demo.json("flawed", words).await;
    assert!(number(&result, "/round_trip_ms/p90") > STALL.as_millis() as f64 / 2.0, "{result:#}");
    assert_eq!((outcome.code, counts(&result)), (Some(1), [1, 0, 0]));
    assert!(result["thresholds_exceeded"][0].as_str().unwrap().contains("--max-p99 500ms"));
}

#[tokio::test]
async fn turns_that_are_overdue_at_the_end_are_counted_and_fail_the_run() {
    let demo = Demo::start(&[]).await;
    for (scenario, times) in
        [("echo", "round_trip_ms"), ("port-forward", "round_trip_ms"), ("connect", "first_echo_ms")]
    {
        let words = format!("loadtest --pod box --scenario {scenario} --streams 1 --rate 1000000 --duration 1s");
        let (_, result) = demo.json(&demo.about.kubeconfig, &words).await;
        assert!(number(&result, &format!("/{times}/count")) > 500_000.0, "{result:#}");
        assert_eq!(result["ok"], false);
        assert!(result["thresholds_exceeded"][0].as_str().unwrap().contains("1000000 a second was not reached"));
    }
}

#[tokio::test]
async fn a_run_that_is_interrupted_in_its_ramp_does_not_pass() {
    let demo = Demo::start(&[]).await;
    let balancer = demo.behind(Flaw::None).await;
    let mut command = tokio::process::Command::new(binary());
    command.args("loadtest --pod box --streams 4 --ramp 0.001 --rate 100 --json".split(' ')).kill_on_drop(true);
    let child = command.env("KUBECONFIG", demo.files.path("flawed")).stdout(Stdio::piped()).spawn().unwrap();
    until("the first stream to echo", async || balancer.seen.busy.load(SeqCst) == 1).await;

    kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), Signal::INT).unwrap();
    let output = soon("the result", child.wait_with_output()).await.unwrap();
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &result["ok"], counts(&result)), (Some(1), &json!(false), [1, 0, 0]));
}

#[tokio::test]
async fn a_missing_pod_or_permission_is_said_once_before_any_load() {
    let demo = Demo::start(&[]).await;
    for (pod, cause, words, upgrades) in [("nope", "no_pod", "not found", 0), ("box", "forbidden", "pods/exec", 1)] {
        let balancer = demo.behind(Flaw::ForbidsExec).await;
        let (outcome, result) = demo.json("flawed", &format!("loadtest --pod {pod} --streams 50")).await;
        assert_eq!((outcome.code, outcome.stderr.matches(words).count()), (Some(1), 1), "{outcome:#?}");
        assert_eq!((&result["error"]["cause"], counts(&result)), (&json!(cause), [0, 0, 0]));
        assert_eq!(balancer.seen.upgrades.load(SeqCst), upgrades);
        assert!(!outcome.says("\x1b"));
    }
}

#[tokio::test]
async fn ctrl_c_ends_every_command_and_prints_what_was_measured() {
    let demo = Demo::start(&[]).await;
    let balancer = demo.behind(Flaw::None).await;
    let mut command = tokio::process::Command::new(binary());
    command.args("loadtest --pod box --streams 4 --rate 100 --duration 1h".split(' ')).kill_on_drop(true);
    let child = command.env("KUBECONFIG", demo.files.path("flawed")).stdout(Stdio::piped()).spawn().unwrap();
    until("the streams to echo", async || balancer.seen.busy.load(SeqCst) == 4).await;

    kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), Signal::INT).unwrap();
    let text = String::from_utf8(soon("the result", child.wait_with_output()).await.unwrap().stdout).unwrap();
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in ["streams opened 4", "streams cut 0", "round trip p99", "interrupted"] {
        assert!(text.contains(part), "{part} is missing from {text}");
    }
    assert_eq!(balancer.seen.succeeded.load(SeqCst), 4);
}

#[tokio::test]
async fn two_results_are_compared_and_their_text_stays_text_on_the_page() {
    let demo = Demo::start(&[]).await;
    let words = "loadtest --pod box --streams 2 --rate 0 --duration 600ms --html run.html";
    let (_, mut result) = demo.json(&demo.about.kubeconfig, words).await;
    result["round_trip_ms"]["p99"] = json!(2.0);
    demo.files.write("before.json", result.to_string());
    result["round_trip_ms"]["p99"] = json!(3.0);
    result["server"] = json!("<script>\x1b[2J");
    result["error"] = json!({"cause": "no_pod", "message": "gone\x1b[2J", "fix": ""});
    result["interrupted"] = json!(true);
    demo.files.write("after.json", result.to_string());

    let compare = ["loadtest", "--compare", "before.json", "after.json", "--html", "both.html"];
    let outcome = demo.files.apilb(&compare).await.success();
    let row = outcome.stdout.lines().find(|line| line.starts_with("round trip p99")).unwrap();
    assert_eq!(row.split_whitespace().skip(3).collect::<Vec<_>>(), ["2.000", "ms", "3.000", "ms"]);
    assert!(!outcome.says("\x1b"));
    assert!(outcome.says("after: error: gone") && outcome.says("after: interrupted"), "{outcome:#?}");
    assert!(outcome.says("may be chance"), "{outcome:#?}");
    for (name, lines) in [("run.html", 5), ("both.html", 10)] {
        let page = std::fs::read_to_string(demo.files.path(name)).unwrap();
        assert_eq!((page.matches("<svg").count(), page.matches("<polyline").count()), (5, lines));
        assert!(["<script", " src=", " href=", "NaN"].iter().all(|part| !page.contains(part)));
    }
}

#[tokio::test]
async fn bad_usage_exits_2_and_names_the_cause() {
    let files = Files::default();
    for (flags, words) in [
        ("", "--pod"),
        ("--pod box --streams 0", "--streams"),
        ("--pod box --rate NaN", "--rate"),
        ("--pod box --size 2MiB", "1MiB"),
        ("--pod box --duration 30", "unit"),
        ("--pod box --max-failures 0.5", "0.5%"),
        ("--pod box --scenario connect --reopen", "connect holds none"),
        ("--pod box --scenario connect --find-limit --rate 0", "highest rate"),
        ("--pod box --find-limit --server a --server b", "one --server"),
        ("--merge ca.crt", "not the output of loadtest --json"),
        ("--pod box", "kubeconfig missing"),
        ("--compare ca.crt ca.crt", "not the output of loadtest --json"),
    ] {
        let arguments = format!("loadtest --kubeconfig missing {flags}");
        let outcome = files.apilb(&arguments.split_whitespace().collect::<Vec<_>>()).await;
        assert!(outcome.code == Some(2) && outcome.stderr.contains(words), "{outcome:#?}");
    }
}
