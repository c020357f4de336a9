//! What the release offered is still offered. The fixtures are in tests/released/; anything may be added to them.

mod fixture;
mod messages;
mod output;

use crate::support::exec::{assert_exec_echoes, echoing_exec};
use crate::support::*;
use serde_json::{Value, json};
use std::cell::Cell;
use std::process::Command;

/// Two backends, an exec of alice's, and the backend that has it.
async fn exec_on_one_of_two() -> (Rig, Wire, usize) {
    let rig = Rig::with(2).start().await;
    let exec = echoing_exec(&rig.dial().cert(&Spec::user("alice").issue())).await;
    let home = rig.backends.last("/exec").backend;
    (rig, exec, home)
}

/// The files that the released configurations name.
fn certificates() -> Files {
    let (files, server) = (Files::default(), Spec::server(&["api.test", "api-int.example.com"]).issue());
    files.write_pair("apiserver", &server);
    files.write("apiserver.pem", server.pem() + &server.key_pem());
    files.write_pair("public", &Spec::server(&["*.example.com"]).issue_by(&Ca::new("corp")));
    files.write_pair("front-proxy-client", &pki().front_proxy);
    files.write_pair("healthcheck-client", &Spec::user("healthcheck").issue());
    files.write("token", "token-probe\n");
    files.write("ca.crl", pki().ca.crl(&[], 1));
    files
}

/// Each listener's addresses, and the mode, pool and certificate that each of its names gets.
async fn routes(files: &Files, config: &[u8]) -> Vec<String> {
    files.write("apilb.toml", config);
    let outcome = files.apilb(&["check", "--config", "apilb.toml", "--json"]).await.success();
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let mut routes = Vec::new();
    for listener in report["listeners"].as_array().unwrap() {
        for row in listener["names"].as_array().unwrap() {
            let (name, addresses, certificate) = (&listener["name"], &listener["addresses"], &row["certificate"]);
            let route = json!([name, addresses, row["name"], row["mode"], row["pool"], certificate["subject"]]);
            routes.push(route.to_string().replace('"', ""));
        }
    }
    routes.sort();
    routes
}

#[tokio::test]
async fn each_configuration_file_opens_in_each_encoding_and_routes_the_same() {
    let (files, mut facts) = (certificates(), Vec::new());
    for entry in std::fs::read_dir(fixture::path("config")).unwrap().map(Result::unwrap) {
        let text = std::fs::read_to_string(entry.path()).unwrap();
        let text = text.replace("/etc/kubernetes/pki/", "").replace("/etc/apilb/", "").replace("etcd/", "");
        let found = routes(&files, text.as_bytes()).await;
        let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
        for text in [format!("\u{feff}{}", text.replace('\n', "\r\n")), text.replace('\n', "\r")] {
            let marked = format!("\u{feff}{}", text.trim_start_matches('\u{feff}'));
            for bytes in [utf16(&marked, u16::to_le_bytes), utf16(&marked, u16::to_be_bytes), text.into_bytes()] {
                assert_eq!(routes(&files, &bytes).await, found, "{entry:?}");
            }
        }
        let name = entry.file_name().into_string().unwrap();
        facts.extend(found.iter().map(|route| format!("{name} {route}")));
    }
    fixture::assert_has_lines("routes.txt", facts);
}

#[tokio::test]
async fn each_command_takes_its_flags() {
    let files = Files::default();
    // `--help` ends the command once the words before it have been parsed, so nothing runs.
    let parses = async |line: &str| {
        let words: Vec<_> = line.split(' ').chain(["--help"]).collect();
        files.apilb(&words).await.code == Some(0)
    };
    for wrong in ["nonsense", "run --nonsense", "run --log-format nonsense", "import nonsense FILE"] {
        assert!(!parses(wrong).await, "`--help` hides the mistake in `{wrong}`");
    }
    for line in fixture::read("commands.txt").lines() {
        assert!(parses(line).await, "`apilb {line}` is refused");
    }
    assert!(files.apilb(&["--version"]).await.success().stdout.starts_with("apilb "));
}

/// These codes appear only under a fault, so this looks for the source that spells each: a string, or the variant that
/// serde names it after. The tests that stage the faults are with their topics.
#[test]
fn each_code_is_in_the_source_and_in_the_manual() {
    let read = |pattern: String| -> String {
        let files = glob::glob(&format!("{}/{pattern}", glob::Pattern::escape(env!("CARGO_MANIFEST_DIR")))).unwrap();
        files.map(|file| std::fs::read_to_string(file.unwrap()).unwrap()).collect()
    };
    for line in fixture::read("codes.txt").lines() {
        let [code, page, module, spelling] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        assert!(read(format!("docs/{page}")).contains(&format!("`{code}`")), "docs/{page} lacks {code}");
        let source = read(format!("src/{module}/**/*.rs"));
        assert!(source.contains(spelling) || source.contains(&format!("{code:?}")), "src/{module} lacks {code}");
    }
}

#[tokio::test]
async fn each_admin_route_answers() {
    let rig = Rig::with(1).set("admin.live_paths", "/alive").start().await;
    let mut facts = Vec::new();
    for path in ["/", "/status", "/metrics", "/readyz", "/livez", "/healthz", "/alive"] {
        for method in ["GET", "HEAD", "OPTIONS"] {
            let mut wire = Dial::to(rig.admin_address()).tcp().await;
            wire.send(format!("{method} {path} HTTP/1.0\r\n\r\n")).await;
            let head = wire.head().await;
            let media_type = head.headers["content-type"].to_str().unwrap().split(';').next().unwrap();
            facts.push(format!("{method} {path} {} {media_type}", head.status()));
        }
    }
    fixture::assert_has_lines("admin.txt", facts);
}

#[tokio::test]
#[ignore = "needs a build of the release: run tests/released/run"]
async fn the_release_hands_over_to_this_build_and_back_and_nothing_is_lost() {
    let release = std::path::absolute(std::env::var_os("APILB_RELEASED").expect("APILB_RELEASED")).unwrap();
    let Plan { backends, files, settings, .. } = Rig::with(2);
    files.write("apilb.toml", settings.text());
    let mut command = Command::new(&release);
    command.args(["run", "--log-format", "json", "--config", "apilb.toml"]);
    let rig = Rig { proxy: Proxy::spawn(files, command).await, backends, settings };
    rig.wait_for(0, "ready").await;
    rig.control(&["drain", &rig.name_of(1)]).await.success();

    let (dial, done) = (rig.dial().cert(&Spec::user("alice").issue()), Cell::new(false));
    let keep_reading = async |http| {
        while !done.get() {
            assert_eq!(dial.http(http).await.get("/api").await.backend(), 0, "the drain was lost");
        }
    };
    let hand_over = async {
        let mut streams = Vec::new();
        for successor in [binary(), release.clone()] {
            streams.push((rig.watch(&dial.h2().await, PODS).await.0, echoing_exec(&dial).await));
            for revision in 101..=rig.backends.store.revision() {
                assert_eq!(version_of(streams.last_mut().unwrap().0.event().await), revision);
            }
            rig.control(&["handover", "--binary", successor.to_str().unwrap()]).await.success();
            let serving = std::fs::read_link(format!("/proc/{}/exe", rig.status().await["pid"])).unwrap();
            assert_eq!(serving, successor.canonicalize().unwrap());

            let revision = rig.backends.store.put("pods", "a");
            for (watch, exec) in &mut streams {
                assert_eq!(version_of(watch.event().await), revision);
                assert_exec_echoes(exec, "still here").await;
            }
        }
        done.set(true);
        streams
    };
    let (mut streams, (), ()) = tokio::join!(hand_over, keep_reading(Http::H1), keep_reading(Http::H2));

    // A drain reaches both earlier processes: their watches move, and their execs are counted.
    rig.control(&["undrain", &rig.name_of(1)]).await.success();
    let drained = rig.control(&["drain", &rig.name_of(0), "--json"]).await.success();
    let holders = serde_json::from_str::<Value>(&drained.stdout).unwrap()["holders"].take();
    let tunnels = holders.as_array().unwrap().iter().filter(|holder| holder["kind"] == "tunnel");
    assert_eq!(tunnels.map(|holder| holder["count"].as_u64().unwrap()).sum::<u64>(), 2, "{holders}");
    until("the watches to move", async || rig.backends.watches() == [0, 2]).await;
    let revision = rig.backends.store.put("pods", "a");
    for (watch, _) in &mut streams {
        assert_eq!(version_of(watch.event().await), revision);
    }
    drop(streams);
    assert_eq!(rig.exited().await, 0);
}
