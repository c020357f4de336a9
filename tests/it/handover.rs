//! A new process takes over the listening sockets, and the old one finishes its streams.

use crate::support::exec::{assert_exec_echoes, echoing_exec, spdy_frames};
use crate::support::*;
use rustix::process::Signal;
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
                let began = std::time::Instant::now();
                rig.control(&["handover"]).await.success();
                assert_ne!(rig.status().await["pid"], old);
                // The new process waits only 500 ms for its first probe.
                assert!(rig.admin("/readyz").await.0 == 200 || began.elapsed().as_millis() >= 500);
                until("/readyz to pass", async || rig.admin("/readyz").await.0 == 200).await;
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

/// A successor that waits for the file `go`, and then serves.
fn slow_successor(rig: &Rig) -> String {
    let wait = "touch started; for i in $(seq 600); do [ -e go ] && break; sleep 0.05; done";
    let script = format!("#!/bin/sh\n{wait}\nexec {:?} \"$@\"\n", binary());
    // By another process, since a file that this one has just written may still be open in a child of another test.
    rig.files.write("slow.txt", script);
    let install = ["-m", "755", "slow.txt", "slow"];
    assert!(
        std::process::Command::new("install").args(install).current_dir(rig.files.path("")).status().unwrap().success()
    );
    rig.files.path("slow").to_str().unwrap().to_owned()
}

async fn successor_started(rig: &Rig) {
    until("the successor to start", async || rig.files.path("started").exists()).await;
}

#[tokio::test]
async fn a_waiting_drain_outlives_a_handover() {
    let rig = Rig::with(2).start().await;
    let tunnel = rig.dial().tunnel(exec::EXEC).await;
    let (home, slow) = (rig.backends.last("/exec").backend, slow_successor(&rig));
    let drain = ["drain", &rig.name_of(home), "--wait"];
    let (outcome, ()) = tokio::join!(rig.control(&drain), async {
        rig.wait_for(home, "draining").await;
        let hand_over = ["handover", "--binary", &slow];
        let (outcome, ()) = tokio::join!(rig.control(&hand_over), async {
            successor_started(&rig).await;
            // Long enough for the drain to ask again.
            pause(1000).await;
            rig.files.write("go", "");
        });
        outcome.success();
        drop(tunnel);
    });
    outcome.success();
}

#[tokio::test]
async fn a_sighup_during_a_handover_reaches_the_new_process() {
    let rig = Rig::with(1).start().await;
    let hand_over = ["handover", "--binary", &slow_successor(&rig)];
    let (outcome, ()) = tokio::join!(rig.control(&hand_over), async {
        successor_started(&rig).await;
        rig.signal(Signal::HUP);
        rig.files.write("go", "");
    });
    outcome.success();
    rig.logged(&["reloaded"]).await;
}

#[tokio::test]
async fn sigterm_during_a_handover_fails_readyz_at_once_and_a_second_one_stops_both() {
    let port = Port::reserve("127.0.0.1:0");
    let address = port.address;
    let rig = Rig::with(1).set("listeners.api.address", address.to_string()).start().await;
    let slow = slow_successor(&rig);
    let hand_over = ["handover", "--binary", &slow];
    tokio::join!(rig.control(&hand_over), async {
        successor_started(&rig).await;
        rig.signal(Signal::TERM);
        until("/readyz to fail", async || rig.admin("/readyz").await.0 == 503).await;
        rig.signal(Signal::TERM);
        assert_eq!(rig.exited().await, 0);
        assert!(rig.records(&["handover failed"]).is_empty());
        rig.files.write("go", "");
        until("the successor to give up", async || rig.log().contains("handing over has been stopped")).await;
        until("the port to close", async || std::net::TcpStream::connect(address).is_err()).await;
    });
}
