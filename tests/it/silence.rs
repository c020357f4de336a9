//! A backend that stops answering is found in seconds, and one that is merely slow is left alone.

use crate::support::*;
use std::time::{Duration, Instant};

/// The product takes 3 to 6 s. The rest is for a busy machine.
const SECONDS: Duration = Duration::from_secs(20);

#[tokio::test]
async fn clients_of_a_frozen_backend_are_freed_within_seconds() {
    let rig = Rig::with(2).impatient_probes().start().await;
    let client = rig.client().await;
    rig.set_readyz(1, Readyz::Failing).await;
    let mut tunnel = rig.dial().tunnel("/echo").await;
    let (mut watch, _) = rig.watch(&client, PODS).await;
    let (mut log, _feed) = rig.held_stream(&client, "/api/v1/namespaces/a/pods/b/log?follow=true", "text/plain").await;
    let anonymous = rig.dial().h1().await;

    let (read, http1_read, write, frozen) = tokio::join!(
        client.send(Call::get("/api/v1/nodes").hold()),
        anonymous.send(Call::get("/api/v1/nodes").hold()),
        client.send(Call::post("/api/v1/secrets", "secret").hold()),
        async {
            let in_flight = [rig.backends.held().await, rig.backends.held().await, rig.backends.held().await];
            assert!(in_flight.iter().all(|held| held.seen.backend == 0));
            rig.set_readyz(1, Readyz::Ok).await;
            rig.backends[0].freeze();
            let frozen = Instant::now();
            for _ in 0..2 {
                rig.backends.held().await.reply(Reply::with(200, &[("x-backend", "1")], ""));
            }
            frozen
        }
    );
    assert_eq!((read.backend(), http1_read.backend()), (1, 1));
    assert!(write.status.is_server_error() && !write.headers.contains_key("retry-after"), "{write:?}");
    assert!(rig.backends[1].seen("/secrets").is_empty());
    rig.assert_follows(&mut watch).await;
    assert!(log.rest().await.is_err());
    assert_eq!(tunnel.rest().await, b"");
    assert!(frozen.elapsed() < SECONDS);

    rig.wait_for(0, "unreachable").await;
    rig.backends[0].thaw();
    until("load to return", async || client.get("/api").await.backend() == 0).await;
}

#[tokio::test]
async fn passthrough_clients_of_a_frozen_backend_are_freed_within_seconds() {
    let rig = Rig::with(2).passthrough().impatient_probes().start().await;
    let (mut watch, stuck) = rig.watch(&rig.client().await, PODS).await;
    rig.backends[stuck].freeze();
    let frozen = Instant::now();
    assert!(watch.rest().await.is_err());
    assert!(frozen.elapsed() < SECONDS);
    assert_eq!(rig.client().await.get("/api").await.backend(), 1 - stuck);
}

#[tokio::test]
async fn an_exec_that_waits_for_a_frozen_backends_handshake_goes_elsewhere() {
    let rig = Rig::with(2).impatient_probes().start().await;
    rig.backends[0].freeze();
    let frozen = Instant::now();
    let dial = rig.dial();
    futures_util::future::join_all((0..4).map(|_| dial.tunnel(exec::EXEC))).await;
    assert!(frozen.elapsed() < Duration::from_secs(12), "it waited for the handshake's timeout");
}

#[tokio::test]
async fn a_backend_that_is_slow_but_answers_pings_is_not_cut_off() {
    let test = async |plan: Plan| {
        let rig = plan.impatient_probes().start().await;
        rig.set_readyz(1, Readyz::Failing).await;
        let mut tunnel = rig.dial().tunnel("/echo").await;
        let client = rig.client().await;
        let (answer, ()) = tokio::join!(client.send(Call::post("/api/v1/pods", "pod").hold()), async {
            let mut slow = rig.backends.held().await;
            rig.set_readyz(1, Readyz::Ok).await;
            rig.backends[0].behave(|backend| backend.script(|_| Some(Reply::Hold)));
            pause(8000).await;
            slow.reply(Reply::with(201, &[], "at last"));
        });
        assert_eq!(answer.text(), "at last");
        tunnel.assert_echoes().await;
    };
    tokio::join!(test(Rig::with(2)), test(Rig::with(2).passthrough()));
}

#[tokio::test]
async fn nothing_is_cut_when_every_backend_goes_silent_at_once() {
    let test = async |plan: Plan| {
        let rig = plan.impatient_probes().start().await;
        let mut tunnels = [rig.dial().tunnel("/echo").await, rig.dial().tunnel("/echo").await];
        let client = rig.client().await;
        let (mut watch, _) = rig.watch(&client, PODS).await;
        let (mut log, feed) = rig.held_stream(&client, "/api/v1/namespaces/a/pods/b/log?follow=1", "text/plain").await;
        rig.backends.iter().for_each(Backend::freeze);
        pause(9000).await;
        rig.backends.iter().for_each(Backend::thaw);
        for tunnel in &mut tunnels {
            tunnel.assert_echoes().await;
        }
        feed.send("x").await;
        log.exactly(1).await;
        rig.assert_follows(&mut watch).await;
    };
    tokio::join!(test(Rig::with(2)), test(Rig::with(2).passthrough()));
}

#[tokio::test]
async fn when_all_were_silent_the_backend_that_wakes_a_little_later_keeps_its_tunnel() {
    let rig = Rig::with(2).impatient_probes().start().await;
    let mut tunnel = rig.dial().tunnel("/echo").await;
    let later = rig.backends.last("/echo").backend;
    rig.backends.iter().for_each(Backend::freeze);
    rig.wait_for(0, "unreachable").await;
    rig.wait_for(1, "unreachable").await;
    // Longer than the grace before a cut.
    pause(3000).await;
    rig.backends[1 - later].thaw();
    pause(500).await;
    rig.backends[later].thaw();
    rig.wait_for(later, "ready").await;
    tunnel.assert_echoes().await;
}
