//! A new process takes over the listening sockets, and the old one finishes its streams.

use crate::support::exec::{assert_exec_echoes, echoing_exec, spdy_frames};
use crate::support::*;
use std::cell::Cell;
use std::os::unix::fs::PermissionsExt;

#[tokio::test]
async fn no_connection_is_refused_and_the_command_returns_once_the_new_process_serves() {
    for plan in [Rig::with(1), Rig::with(1).passthrough()] {
        let rig = plan.start().await;
        let (dial, done) = (rig.dial().token("token-a"), Cell::new(false));
        let connect = async |http| {
            while !done.get() {
                dial.http(http).await.get("/api").await.backend();
            }
        };
        let hand_over = async {
            for _ in 0..3 {
                let old = rig.status().await["pid"].take();
                rig.control(&["handover"]).await.success();
                assert_ne!(rig.status().await["pid"], old);
                assert_eq!(rig.admin("/readyz").await.0, 200);
            }
            done.set(true);
        };
        tokio::join!(hand_over, connect(Http::H1), connect(Http::H2));
        assert_eq!(rig.exited().await, 0);
        rig.reload().await.success();
    }
}

#[tokio::test]
async fn the_old_process_finishes_its_streams_and_then_exits() {
    let rig = Rig::with(1).start().await;
    let mut exec = echoing_exec(&rig.dial()).await;
    let client = rig.client().await;
    let (mut log, feed) = rig.held_stream(&client, "/api/v1/namespaces/a/pods/b/log?follow=true", "text/plain").await;
    rig.control(&["handover", "--binary", binary().to_str().unwrap()]).await.success();
    pause(1500).await;
    assert_exec_echoes(&mut exec, "still here").await;
    feed.send("x").await;
    drop(feed);
    assert_eq!(log.rest().await.unwrap(), b"x");
    assert_eq!(rig.exit_code(), None);

    drop(exec);
    assert_eq!(rig.exited().await, 0);
    // The old process has not taken the new one's control socket with it.
    rig.reload().await.success();
}

#[tokio::test]
async fn at_the_deadline_the_old_process_fails_its_execs_and_ends_its_watches_cleanly() {
    let rig = Rig::with(1).set("timeouts.handover", "1s").start().await;
    let mut exec = echoing_exec(&rig.dial()).await;
    let (mut watch, _) = rig.watch(&rig.client().await, PODS).await;
    rig.control(&["handover"]).await.success();
    assert_eq!(watch.event().await, None);
    let frames = spdy_frames(&exec.rest().await);
    assert!(frames[0].0 == 1 && String::from_utf8_lossy(&frames[0].1).contains("Failure"), "{frames:?}");
    drop(exec);
    assert_eq!(rig.exited().await, 0);
}

#[tokio::test]
async fn if_the_new_process_fails_to_start_the_old_one_carries_on() {
    let rig = Rig::with(1).start().await;
    let (client, pid) = (rig.client().await, rig.pid());
    let not_a_program = rig.files.write("text", "not a program");
    std::fs::set_permissions(&not_a_program, std::fs::Permissions::from_mode(0o644)).unwrap();
    let missing = rig.files.path("missing");
    for program in ["/bin/false", "/bin/true", missing.to_str().unwrap(), not_a_program.to_str().unwrap()] {
        let outcome = rig.control(&["handover", "--binary", program]).await;
        assert!(outcome.code != Some(0) && !outcome.stderr.is_empty(), "{program}: {outcome:#?}");
    }
    rig.files.write("apilb.toml", format!("nonsense_key = 1\n{}", rig.settings.text()));
    let outcome = rig.control(&["handover"]).await;
    assert!(outcome.code != Some(0) && outcome.says("nonsense_key"), "{outcome:#?}");

    client.get("/api").await.backend();
    rig.client().await;
    assert_eq!(rig.status().await["pid"], pid);
    rig.reload().await.success();
}

#[tokio::test]
async fn systemd_is_told_of_readiness_reloads_and_the_new_main_process() {
    let plan = Rig::with(1);
    let systemd = tokio::net::UnixDatagram::bind(plan.files.path("notify")).unwrap();
    let rig = plan.under(&[], "export NOTIFY_SOCKET=\"$PWD/notify\"").start().await;
    let expect = async |line: &str| {
        let mut buffer = [0; 4096];
        loop {
            let length = soon(line, systemd.recv(&mut buffer)).await.unwrap();
            if String::from_utf8_lossy(&buffer[..length]).lines().any(|sent| sent == line) {
                return;
            }
        }
    };
    expect("READY=1").await;
    rig.signal(rustix::process::Signal::HUP);
    expect("RELOADING=1").await;
    expect("READY=1").await;
    rig.control(&["handover"]).await.success();
    expect(&format!("MAINPID={}", rig.status().await["pid"])).await;
}
