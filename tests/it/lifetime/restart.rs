//! Drains and blocks outlive a restart, in `state_dir`.

use crate::support::*;
use rustix::process::Signal;
use serde_json::{Value, json};

const FILE: &str = "state/drains-and-blocks.json";

/// Format version 1. Never change this text: such files are on users' hosts.
const VERSION_1: &str = r#"{
  "blocks": [
    {"pool": null, "since": "2026-01-02T03:04:05Z", "until": null, "who": "user:eve"},
    {"pool": "api", "since": "2026-01-02T03:04:05Z", "until": "2999-01-01T00:00:00Z", "who": "user:trudy"},
    {"pool": null, "since": "2026-01-02T03:04:05Z", "until": "2026-01-02T04:04:05Z", "who": "user:alice"}
  ],
  "drains": [{"backend": "BACKEND", "pool": "api", "since": "2026-01-02T03:04:06Z"}],
  "version": 1
}"#;

fn with_state(text: &str) -> Plan {
    let plan = Rig::with(2).set("state_dir", "state");
    plan.files.write(FILE, text.replace("BACKEND", &plan.backends[0].address.to_string()));
    plan
}

async fn status_for(rig: &Rig, name: &str) -> u16 {
    rig.dial().cert(&Spec::user(name).issue()).h2().await.get("/api").await.status.as_u16()
}

async fn json_of(rig: &Rig, words: &[&str]) -> Value {
    serde_json::from_str(&rig.control(&[words, &["--json"]].concat()).await.success().stdout).unwrap()
}

/// Kills the process, and starts another with the same state.
async fn crash(rig: Rig) -> Rig {
    rig.signal(Signal::KILL);
    let (Rig { proxy, backends, mut settings }, files) = (rig, Files::default());
    settings.set("state_dir", "state");
    files.write(FILE, std::fs::read(proxy.files.path(FILE)).unwrap());
    Rig { proxy: Proxy::start(files, &settings.text()).await, backends, settings }
}

#[tokio::test]
async fn under_systemd_what_commands_set_outlives_a_crash_and_so_does_its_lifting() {
    let rig = Rig::with(2).under(&[], "export STATE_DIRECTORY=\"$PWD/state:/other\"").start().await;
    rig.control(&["drain", &rig.name_of(0)]).await.success();
    assert_eq!(json_of(&rig, &["block", "user:eve"]).await["saved"], true);
    let before = rig.status().await;

    let rig = crash(rig).await;
    assert_eq!(status_for(&rig, "eve").await, 403);
    rig.wait_for(1, "ready").await;
    rig.wait_for(0, "draining").await;
    assert_eq!(rig.spread(&rig.client().await, 4).await, [0, 4]);
    for list in ["drains", "blocks"] {
        assert!(before[list][0]["since"].is_string());
        assert_eq!(rig.status().await[list][0]["since"], before[list][0]["since"]);
    }
    rig.control(&["undrain", &rig.name_of(0)]).await.success();
    rig.control(&["unblock", "user:eve"]).await.success();

    let rig = crash(rig).await;
    rig.wait_for(0, "ready").await;
    assert_eq!(status_for(&rig, "eve").await, 200);
}

#[tokio::test]
async fn a_version_1_file_opens_also_with_later_fields_and_as_an_editor_saves_it() {
    let edited = format!("\u{feff}{}", VERSION_1.replace('{', "{\"later\": 1,").replace('\n', "\r\n"));
    for text in [VERSION_1, &edited] {
        let rig = with_state(text).start_unready().await;
        rig.wait_for(1, "ready").await;
        for (name, status) in [("eve", 403), ("trudy", 403), ("alice", 200)] {
            assert_eq!(status_for(&rig, name).await, status, "{name}");
        }
        let shown = rig.control(&["status"]).await.success();
        assert!(shown.says("2026-01-02T03:04:05Z") && shown.says("2026-01-02T03:04:06Z"), "{shown:#?}");
    }
}

#[tokio::test]
async fn a_block_whose_pool_was_renamed_is_warned_of_at_the_start_and_at_a_reload() {
    let rig = with_state(&VERSION_1.replace(r#""api""#, r#""old""#)).start().await;
    assert_eq!(rig.logged(&["user:trudy shuts nobody out", "no pool old"]).await["level"], "WARN");
    assert!(rig.reload().await.success().says("user:trudy shuts nobody out"));
    rig.control(&["unblock", "user:trudy"]).await.success();
    assert!(!rig.reload().await.success().says("shuts nobody out"));
}

#[tokio::test]
async fn a_restored_drain_yields_while_no_other_backend_is_ready_until_it_is_given_again() {
    let rig = with_state(VERSION_1).start_unready().await;
    rig.wait_for(1, "ready").await;
    rig.control(&["handover"]).await.success();
    rig.set_readyz(1, Readyz::Failing).await;
    rig.wait_for(0, "ready").await;
    assert_eq!(rig.spread(&rig.client().await, 4).await, [4, 0]);
    assert!(rig.control(&["status"]).await.says("it yields now"));
    rig.set_readyz(1, Readyz::Ok).await;
    rig.wait_for(0, "draining").await;

    rig.control(&["drain", &rig.name_of(0)]).await.success();
    rig.set_readyz(1, Readyz::Failing).await;
    pause(300).await;
    assert_eq!(rig.backend_status(rig.backends[0].address).await["state"], "draining");
}

#[tokio::test]
async fn undraining_a_backend_whose_drain_yields_lifts_it_for_good() {
    let rig = with_state(VERSION_1).start_unready().await;
    rig.set_readyz(1, Readyz::Failing).await;
    rig.wait_for(0, "ready").await;
    assert_eq!(json_of(&rig, &["undrain", &rig.name_of(0)]).await["changed"], true);
    rig.set_readyz(1, Readyz::Ok).await;
    assert_eq!(rig.status().await["drains"], json!([]));
}

#[tokio::test]
async fn a_file_that_cannot_be_read_is_reported_and_kept_and_apilb_serves() {
    let cases = [
        ("", "not JSON"),
        (&VERSION_1[..60], "not JSON"),
        (r#"{"version": 2}"#, "version 2"),
        (r#"{"version": 1, "drains": [], "blocks": [{"who": "hunter2"}]}"#, "wrong form"),
    ];
    for (text, cause) in cases {
        let rig = with_state(text).start().await;
        rig.logged(&["ERROR", "drains-and-blocks.json", cause]).await;
        assert!(rig.control(&["status"]).await.says(cause) && !rig.log().contains("hunter2"));
        assert_eq!(rig.metric("apilb_state_file_failed").await, 1.0);
        rig.control(&["block", "user:eve"]).await.success();
        assert_eq!(std::fs::read_to_string(rig.files.path(&format!("{FILE}.broken"))).unwrap(), text);
        assert_eq!(rig.metric("apilb_state_file_failed").await, 0.0);
    }
}

#[tokio::test]
async fn a_block_that_cannot_be_saved_holds_with_a_warning_and_is_saved_once_it_can_be() {
    let rig = Rig::with(1).set("state_dir", "state").start().await;
    rig.files.write("state", "not a folder");
    let outcome = rig.control(&["block", "user:eve"]).await.success();
    assert!(outcome.says("cannot be written") && outcome.says("not a restart"), "{outcome:#?}");
    assert_eq!(status_for(&rig, "eve").await, 403);
    std::fs::remove_file(rig.files.path("state")).unwrap();
    until("the file", async || std::fs::read_to_string(rig.files.path(FILE)).is_ok_and(|text| text.contains("eve")))
        .await;
}

#[tokio::test]
async fn a_state_file_that_hangs_does_not_keep_apilb_from_serving() {
    let plan = Rig::with(1).set("state_dir", "state");
    std::fs::create_dir(plan.files.path("state")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, plan.files.path(FILE), rustix::fs::Mode::RWXU).unwrap();
    let rig = plan.start().await;
    rig.logged(&["ERROR", "no answer"]).await;
    assert!(rig.control(&["block", "user:eve"]).await.success().says("cannot be written"));
}
