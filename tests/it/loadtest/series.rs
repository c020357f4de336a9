//! What takes several runs: the search for a limit, servers compared in rounds, and results that are merged.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{counts, number};
use crate::flawed_path::Flaw;
use crate::support::*;

/// Thresholds that a busy machine does not break by itself.
const PATIENT: &str = "--timeout 20s --max-p99 10s --max-first-echo-p99 10s --max-bystander-p99 10s";
const QUICK_SEARCH: &str = "loadtest --pod box --find-limit --ramp 30 --duration 200ms";

/// What a TCP relay does once more than `capacity` connections are open.
#[derive(Clone, Copy)]
enum Overload {
    Refuses,
    DelaysHandshakes(Duration),
    /// What the server sends, on each connection.
    DelaysAnswers(Duration),
}

/// Returns the relay's `--server` flag.
async fn relay(backend: SocketAddr, capacity: usize, overload: Overload) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, open) = (listener.local_addr().unwrap(), Arc::new(AtomicUsize::new(0)));
    let serve = move |client: TcpStream, open: Arc<AtomicUsize>| async move {
        let overloaded = || open.load(SeqCst) > capacity;
        match overload {
            Overload::Refuses if overloaded() => return Ok(()),
            Overload::DelaysHandshakes(delay) if overloaded() => tokio::time::sleep(delay).await,
            _ => {}
        }
        let server = TcpStream::connect(backend).await?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
            (client.into_split(), server.into_split());
        let answers = async {
            let mut buffer = vec![0; 65536];
            while let count @ 1.. = from_server.read(&mut buffer).await? {
                if let (Overload::DelaysAnswers(delay), true) = (overload, overloaded()) {
                    tokio::time::sleep(delay).await;
                }
                to_client.write_all(&buffer[..count]).await?;
            }
            std::io::Result::Ok(())
        };
        tokio::select! { ended = answers => ended, ended = tokio::io::copy(&mut from_client, &mut to_server) => ended.map(drop) }
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            open.fetch_add(1, SeqCst);
            let (served, open) = (serve(client, open.clone()), open.clone());
            tokio::spawn(async move {
                served.await.ok();
                open.fetch_sub(1, SeqCst);
            });
        }
    });
    format!("--server https://{address}")
}

async fn run_through(capacity: usize, overload: Overload, words: &str) -> (Outcome, Value) {
    let demo = Demo::start(&[]).await;
    let server = relay(demo.about.stand_ins[0], capacity, overload).await;
    demo.json(&demo.about.kubeconfig, &format!("{words} {server}")).await
}

#[tokio::test]
async fn the_search_finds_a_limit_on_connections_and_stops_early() {
    let (outcome, result) = run_through(21, Overload::Refuses, &format!("{QUICK_SEARCH} {PATIENT}")).await;
    outcome.success();
    let limit = &result["limit"];
    assert!((17.0..=20.0).contains(&number(limit, "/value")), "{limit:#}");
    assert_eq!((&limit["reached"], &limit["phase"]), (&json!(true), &json!("tls")), "{limit:#}");
    assert!(limit["failure"]["fix"].as_str().unwrap().contains("limit_conn"), "{limit:#}");
    assert_eq!(number(&result, "/streams/opened"), number(limit, "/value"));
    let broken = &result["steps"][3];
    assert_eq!((&broken["load"], &broken["ok"]), (&json!(32), &json!(false)));
    assert!(counts(broken)[1] < 12, "{broken:#}");
}

#[tokio::test]
async fn the_search_names_the_phase_that_grew() {
    let words = format!("{QUICK_SEARCH} --streams 4 --max-first-echo-p99 2s --max-p99 10s --max-bystander-p99 10s");
    let (_, result) = run_through(4, Overload::DelaysHandshakes(Duration::from_millis(2500)), &words).await;
    let limit = &result["limit"];
    assert_eq!((&limit["value"], &limit["phase"]), (&json!(3), &json!("tls")), "{limit:#}");
    assert_eq!(limit["hops"], json!(["load_balancer", "apiserver"]));
}

#[tokio::test]
async fn the_search_stops_for_the_bystander() {
    let words = "loadtest --pod box --find-limit --scenario idle --streams 1 --duration 1s --timeout 20s \
                 --max-p99 10s --max-first-echo-p99 10s --max-bystander-p99 300ms";
    let (outcome, result) = run_through(1, Overload::DelaysAnswers(Duration::from_millis(600)), words).await;
    assert_eq!((outcome.code, &result["limit"]["value"]), (Some(1), &json!(0)), "{result:#}");
    assert_eq!(result["steps"][0]["bottleneck"]["criterion"], "bystander_latency");
}

#[tokio::test]
async fn a_slow_read_of_the_bystander_counts_for_each_turn_that_it_took() {
    let words = "loadtest --pod box --scenario idle --streams 1 --duration 2s";
    let (_, result) = run_through(1, Overload::DelaysAnswers(Duration::from_secs(1)), words).await;
    assert!(number(&result, "/bystander/read_ms/count") >= 5.0, "{:#}", result["bystander"]);
}

#[tokio::test]
async fn a_search_that_breaks_nothing_ends_at_its_ceiling_and_says_so() {
    let demo = Demo::start(&[]).await;
    let words =
        format!("{QUICK_SEARCH} {PATIENT} --streams 10 --html page.html --kubeconfig {}", demo.about.kubeconfig);
    let outcome = demo.files.apilb(&words.split(' ').collect::<Vec<_>>()).await.success();
    let sentence = "The most that held was 10 streams at once; nothing gave way, so raise --streams to look further.";
    assert_eq!(outcome.stdout.lines().last(), Some(sentence));
    let page = std::fs::read_to_string(demo.files.path("page.html")).unwrap();
    assert!([sentence, "held 10", "Phases by step"].iter().all(|part| page.contains(part)) && !page.contains("NaN"));
}

#[tokio::test]
async fn a_share_of_failures_may_be_allowed() {
    for (allowed, code) in [("10%", 1), ("50%", 0)] {
        let words = format!("loadtest --pod box --streams 10 --duration 200ms --max-failures {allowed}");
        let (outcome, result) = run_through(9, Overload::Refuses, &words).await;
        assert_eq!((outcome.code, &result["failures"][0]["phase"]), (Some(code), &json!("tls")), "{result:#}");
    }
}

#[tokio::test]
async fn of_three_servers_only_the_slow_one_differs() {
    let demo = Demo::start(&[]).await;
    let backend = demo.about.stand_ins[0];
    let slow = relay(backend, 0, Overload::DelaysAnswers(Duration::from_millis(200))).await;
    let direct = format!("--server https://{backend}");
    let words =
        format!("loadtest --pod box --streams 1 --rate 0 --duration 300ms {direct} {direct} {slow} --html page.html");
    let (outcome, result) = demo.json(&demo.about.kubeconfig, &words).await;
    outcome.success();
    let differences = result["differences"].as_array().unwrap();
    let round_trips = differences.iter().filter(|found| found["measure"] == "round_trip_ms.p50");
    let pairs: Vec<_> = round_trips.map(|found| (number(found, "/server"), number(found, "/than"))).collect();
    assert_eq!(pairs, [(2.0, 0.0), (2.0, 1.0)], "{:#}", result["measures"]);
    assert_eq!(counts(&result["servers"][2]), [5, 0, 0]);
    assert!(std::fs::read_to_string(demo.files.path("page.html")).unwrap().contains("Server 3 against server 1: "));
}

#[tokio::test]
async fn merged_results_have_the_percentiles_of_all_their_samples() {
    let demo = Demo::start(&[]).await;
    let (_, mut result) = demo.json(&demo.about.kubeconfig, "loadtest --pod box --streams 2 --duration 100ms").await;
    for phase in ["connect", "tls", "upgrade", "start"] {
        assert_eq!(result["phases_ms"][phase]["count"], 2);
    }
    result["histograms"]["round_trip"] = json!({"100": 98});
    demo.files.write("quick.json", result.to_string());
    // As `kubectl logs` prints two pods: standard error is among the lines.
    result["histograms"]["round_trip"] = json!({"900": 1});
    demo.files.write("logs", format!("warning: busy\n{result:#}\n{result:#}\n"));

    let outcome = demo.files.apilb(&["loadtest", "--merge", "quick.json", "logs", "--json"]).await.success();
    let merged: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let expected = json!({"count": 100, "min": 0.1, "mean": 0.116, "p50": 0.1, "p90": 0.1, "p99": 0.9, "max": 0.9});
    assert_eq!((&merged["round_trip_ms"], counts(&merged)), (&expected, [6, 0, 0]));
    assert_eq!((&merged["load"]["streams"], &merged["phases_ms"]["start"]["count"]), (&json!(6), &json!(6)));
}

#[tokio::test]
async fn a_merge_says_each_thing_once_and_tells_of_a_generator_that_ended_early() {
    let demo = Demo::start(&[]).await;
    let (_, mut result) = demo.json(&demo.about.kubeconfig, "loadtest --pod box --streams 1 --duration 100ms").await;
    for (name, seconds) in [("long", 60), ("short", 5)] {
        result["seconds"] = json!(seconds);
        result["timeline"] = json!([{"seconds": seconds, "open": 1}]);
        result["warnings"] = json!([format!("busy {seconds}%")]);
        result["thresholds_exceeded"] = json!([format!("a p99 of {seconds} ms")]);
        demo.files.write(name, result.to_string());
    }
    let outcome = demo.files.apilb(&["loadtest", "--merge", "long", "short", "--json"]).await;
    let merged: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(merged["thresholds_exceeded"], json!(["in one generator, a p99 of 60 ms"]));
    let overlap = "the generators all ran together for only 5 of 60 s, so otherwise the load was less than this sum";
    assert_eq!(merged["warnings"], json!(["busy 60%", overlap]));

    let outcome = demo.files.apilb(&["loadtest", "--merge", "long", "--html", "./long"]).await;
    assert_eq!(outcome.stderr, "error: --html would overwrite the result long: name another file\n");
    demo.files.apilb(&["loadtest", "--compare", "long", "short"]).await.success();
}

#[tokio::test]
async fn a_merge_keeps_a_failure_and_refuses_what_cannot_be_added() {
    let demo = Demo::start(&[]).await;
    demo.behind(Flaw::DropsUpgrade).await;
    let words = "loadtest --pod box --streams 2 --duration 100ms";
    let (passed, mut failed) = (demo.json(&demo.about.kubeconfig, words).await.1, demo.json("flawed", words).await.1);
    demo.files.write("passed", passed.to_string());
    failed["failures"][0]["message"] = json!("gone\x1b[2J");
    demo.files.write("failed", failed.to_string());
    let outcome = demo.files.apilb(&["loadtest", "--merge", "passed", "failed", "failed"]).await;
    assert!(outcome.code == Some(1) && outcome.says("4 failed at upgrade") && !outcome.says("\x1b"), "{outcome:#?}");

    for (field, value, words) in [
        ("/scenario", json!("bulk"), "other differs from passed"),
        ("/histograms", json!(null), "other has no histograms"),
        ("/histograms/first_echo", json!({"1": u64::MAX, u64::MAX.to_string(): u64::MAX}), "more samples"),
    ] {
        let mut other = passed.clone();
        *other.pointer_mut(field).unwrap() = value;
        demo.files.write("other", other.to_string());
        let outcome = demo.files.apilb(&["loadtest", "--merge", "passed", "other"]).await;
        assert!(outcome.code == Some(2) && outcome.says(words), "{outcome:#?}");
    }
}
