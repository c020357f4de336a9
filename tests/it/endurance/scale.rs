//! What many idle watches cost, and many clients that come back at once.

use super::mib;
use crate::support::*;
use futures_util::future::join_all;
use std::time::Instant;

async fn rig() -> Rig {
    assert!(allow_many_descriptors() > 12_000, "this needs a limit of more than 12,000 open files");
    Rig::with(3).unset("pools.api.health.interval").behave(|backend| backend.records = false).start().await
}

#[tokio::test]
#[ignore = "opens 10,000 watches"]
async fn idle_watches() {
    println!("watches  a connection  memory MiB  KiB a watch  CPU s to open  CPU s an event  CPU s idle for 5 s");
    for each in [100, 1] {
        let (few, many) = (hold(1000, each).await, hold(10_000, each).await);
        assert!(many.0 <= few.0 * 11, "memory grows faster than the count");
        // CPU time on a shared machine is too noisy for a tighter bound, and quadratic growth would give 100.
        assert!(many.1 <= few.1 * 20.0, "time grows faster than the count");
    }
}

/// Returns the memory and the CPU seconds that the proxy took.
async fn hold(count: usize, each: usize) -> (usize, f64) {
    let rig = rig().await;
    let dial = rig.dial().cert(&Spec::user("system:node:a").group("system:nodes").issue());
    dial.h2().await.get("/api").await.backend();
    let (memory, cpu) = (rig.memory(), rig.cpu_seconds());
    let mut watches = Vec::new();
    while watches.len() < count {
        let clients = join_all((0..100 / each).map(|_| dial.h2())).await;
        watches.extend(join_all(clients.iter().cycle().take(100).map(|client| client.stream(PODS))).await);
    }
    let opened = rig.cpu_seconds();
    let revision = rig.backends.store.put("pods", "a");
    for watch in &mut watches {
        assert_eq!(version_of(watch.event().await), revision);
    }
    let delivered = rig.cpu_seconds();
    pause(5000).await;
    assert_eq!(rig.backends.watches().iter().sum::<usize>(), count);

    let (grown, idle) = (rig.memory() - memory, rig.cpu_seconds() - delivered);
    let (to_open, an_event, a_watch) = (opened - cpu, delivered - opened, grown as f64 / 1024.0 / count as f64);
    println!("{count:7}  {each:12}  {:10.1}  {a_watch:11.1}  {to_open:13.3}  {an_event:14.3}  {idle:18.3}", mib(grown));
    (grown, delivered - cpu)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "opens 5,000 connections at once"]
async fn reconnecting_clients() {
    println!("clients  failed  seconds  CPU s  memory MiB");
    for count in [1000, 5000] {
        let rig = rig().await;
        let cert = Spec::user("system:node:a").group("system:nodes").issue();
        // A `Dial` each, so that no handshake is resumed.
        let dials = || (0..count).map(|_| rig.dial().cert(&cert)).collect::<Vec<_>>();
        let connect = |dial: Dial| tokio::spawn(async move { dial.h2().await.stream(PODS).await });
        let mut first = Vec::new();
        for some in dials().chunks(100) {
            first.extend(join_all(some.iter().cloned().map(connect)).await.into_iter().map(Result::unwrap));
        }

        let (dials, cpu, started) = (dials(), rig.cpu_seconds(), Instant::now());
        drop(first);
        let mut watches: Vec<Reader> = join_all(dials.into_iter().map(connect)).await.into_iter().flatten().collect();
        let (failed, seconds, cpu) = (count - watches.len(), started.elapsed().as_secs_f64(), rig.cpu_seconds() - cpu);
        println!("{count:7}  {failed:6}  {seconds:7.1}  {cpu:5.2}  {:10.1}", mib(rig.memory()));
        assert_eq!(failed, 0);
        let revision = rig.backends.store.put("pods", "a");
        for watch in &mut watches {
            assert_eq!(version_of(watch.event().await), revision);
        }
    }
}
