//! `apilb status`, and the status page as far as it needs no browser.

use serde_json::Value;

use crate::support::*;

#[tokio::test]
async fn status_shows_backends_names_and_certificates() {
    let rig = Rig::with(2).start().await;
    rig.control(&["drain", &format!("api/{}", rig.backends[1].address)]).await.success();
    let text = rig.control(&["status"]).await.success().stdout;
    let line = |part: &str| text.lines().find(|line| line.contains(part)).unwrap_or_else(|| panic!("{part}:\n{text}"));
    assert_eq!(line("apilb is"), "apilb is ready, 1 of 2 backends in service");
    assert!(line(&rig.backends[0].address.to_string()).contains(" ready "), "{text}");
    assert!(line(&rig.backends[1].address.to_string()).contains(" draining "), "{text}");
    assert!(line("api.test").contains("terminate") && line("api.test").contains(" day"), "{text}");

    let json: Value = serde_json::from_str(&rig.control(&["status", "--json"]).await.success().stdout).unwrap();
    assert_eq!(json["listeners"], rig.status().await["listeners"]);
    assert_eq!(json["pools"][0]["backends"][1]["state"], "draining");
}

#[tokio::test]
async fn a_peers_text_stays_text_on_the_page_and_in_the_terminal() {
    let rig = Rig::with(1).start().await;
    let hostile = Spec::user("<marquee>\x1b[2J\u{202e}").issue_by(&Ca::new("stranger"));
    assert_eq!(rig.dial().cert(&hostile).h2().await.get("/api").await.status, 401);
    let terminal = rig.control(&["status"]).await.success().stdout;
    let (_, page) = rig.admin("/").await;
    assert!(
        terminal.contains("unknown_authority") && terminal.contains("marquee") && terminal.contains("fix: "),
        "{terminal}"
    );
    assert!(page.contains("&lt;marquee") && !page.contains("<marquee"), "{page}");
    assert!(!terminal.contains(['\x1b', '\u{202e}']) && !page.contains(['\x1b', '\u{202e}']));
}

#[tokio::test]
async fn status_without_a_process_fails_with_the_fix() {
    let outcome = Files::default().apilb(&["status", "--socket", "none.sock"]).await;
    assert!(outcome.code == Some(1) && outcome.says("fix: check that apilb runs"), "{outcome:#?}");
}
