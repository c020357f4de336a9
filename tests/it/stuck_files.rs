//! No file holds up traffic, a command or a stop. A named pipe that nobody writes to stands for any file that hangs.

use crate::support::*;
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::Signal;

fn make_pipe(files: &Files, name: &str) {
    mkfifoat(CWD, files.path("pipe"), Mode::RWXU).unwrap();
    std::fs::rename(files.path("pipe"), files.path(name)).unwrap();
}

fn with_each_kind_of_file() -> Plan {
    let plan = Rig::with(2).set("pools.api.crl", "ca.crl").set("pools.api.health.token_file", "token");
    plan.files.write("ca.crl", pki().ca.crl(&[], 1));
    plan.files.write("token", "token-probe");
    plan
}

#[tokio::test]
async fn a_file_that_hangs_fails_the_reload_by_its_name_and_holds_up_nothing_else() {
    let each = ["apilb.toml", "server.crt", "server.key", "ca.crl", "token"].map(async |name| {
        let rig = with_each_kind_of_file().start().await;
        let command = async |words: &[&str]| rig.files.apilb(&[words, &["--socket", "apilb.sock"]].concat()).await;
        make_pipe(&rig.files, name);
        let (refused, ()) = tokio::join!(command(&["reload"]), async {
            command(&["drain", &rig.name_of(0)]).await.success();
            command(&["block", "user:eve"]).await.success();
            assert_eq!(rig.client().await.get("/api").await.backend(), 1);
        });
        assert!(refused.code == Some(1) && refused.says(name) && refused.says("no answer"), "{refused:#?}");
        rig.signal(Signal::HUP);
        rig.signal(Signal::TERM);
        assert_eq!(rig.exited().await, 0);
    });
    futures_util::future::join_all(each).await;
}

#[tokio::test]
async fn certificates_are_renewed_again_once_a_file_that_hung_has_been_replaced() {
    let rig = Rig::with(1).start().await;
    make_pipe(&rig.files, "server.key");
    rig.logged(&["changed certificates cannot be used", "server.key"]).await;
    std::fs::remove_file(rig.files.path("server.key")).unwrap();
    rig.files.write_pair("server", &pki().server);
    rig.logged(&["certificates renewed"]).await;
}

#[tokio::test]
async fn a_command_gives_up_on_a_configuration_file_that_hangs() {
    let files = Files::default();
    make_pipe(&files, "apilb.toml");
    let each = ["run", "check", "status"].map(async |command| files.apilb(&[command, "--config", "apilb.toml"]).await);
    for outcome in futures_util::future::join_all(each).await {
        assert!(outcome.code == Some(2) && outcome.says("apilb.toml") && outcome.says("no answer"), "{outcome:#?}");
    }
}

#[tokio::test]
async fn an_access_log_whose_reader_is_away_loses_lines_until_that_is_back() {
    use rustix::fs::{OFlags, open};
    use std::io::Read;
    let plan = Rig::with(1).set("log.access", "access.log");
    make_pipe(&plan.files, "access.log");
    let rig = plan.start().await;
    rig.reload().await.success();
    let client = rig.client().await;
    rig.logged(&["cannot write the access log", "no program reads"]).await;

    let reader = open(rig.files.path("access.log"), OFlags::RDONLY | OFlags::NONBLOCK, Mode::empty()).unwrap();
    let (mut reader, mut text) = (std::fs::File::from(reader), String::new());
    client.get("/api/v1/leases").await.backend();
    until("the line", async || {
        let _ = reader.read_to_string(&mut text);
        text.contains("leases")
    })
    .await;
}
