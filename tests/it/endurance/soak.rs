//! Requests, watches, execs, slow readers, reloads and backend kills, all at once and for a long time.
//!
//! `SOAK_MINUTES` sets the length. There are ten reloads and two kills a minute.

use super::mib;
use crate::support::exec::{spdy_data, spdy_frames, try_echoing_exec};
use crate::support::*;
use futures_util::future::join_all;
use serde_json::json;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::{Instant, sleep_until};

struct Soak {
    rig: Rig,
    start: Instant,
    minutes: u64,
    a_backend_is_dead: Cell<bool>,
    tally: RefCell<BTreeMap<&'static str, u64>>,
}

#[tokio::test]
#[ignore = "takes 20 minutes"]
async fn soak() {
    let minutes = std::env::var("SOAK_MINUTES").map_or(20, |text| text.parse().expect("SOAK_MINUTES is a number"));
    let plan = Rig::with(3).set("workers", 2).set("log.access", "access.log").unset("pools.api.health.interval");
    let plan = plan.set("listeners.api.routes", json!([{"names": ["through.test"], "mode": "passthrough"}]));
    let rig = plan.behave(|backend| backend.records = false).start().await;
    pause(3000).await;
    let before = at_rest(&rig).await;

    let soak =
        Soak { rig, start: Instant::now(), minutes, a_backend_is_dead: Cell::new(false), tally: RefCell::default() };
    let alice = soak.rig.dial().cert(&Spec::user("alice").issue());
    let users = [alice.clone(), soak.rig.dial().token("token-bob")];
    let (memory, ..) = tokio::join!(
        soak.sample(),
        soak.reload(),
        soak.kill_backends(),
        soak.change_pods(),
        soak.read_slowly(&alice),
        soak.pass_through(),
        join_all(users.iter().map(|dial| soak.request(dial))),
        join_all(users.iter().map(|dial| soak.exec(dial))),
        join_all(users.iter().cycle().take(20).map(|dial| soak.watch(dial))),
    );
    soak.tally.borrow().iter().for_each(|(what, count)| println!("{count:9} {what}"));

    // Idle connections to backends stay for less than 90 s.
    let (stopped, mut after) = (Instant::now(), at_rest(&soak.rig).await);
    while (after.0 > before.0 || after.1 > before.1) && stopped.elapsed() < Duration::from_secs(120) {
        after = at_rest(&soak.rig).await;
    }
    println!("descriptors and tasks: {before:?} before, {after:?} after {} s of rest", stopped.elapsed().as_secs());
    let quarters: Vec<usize> =
        memory.chunks(memory.len() / 4).map(|part| part.iter().sum::<usize>() / part.len()).collect();
    println!("mean memory in each quarter, MiB: {:.1?}", quarters.iter().map(|bytes| mib(*bytes)).collect::<Vec<_>>());

    assert!(after.0 <= before.0 && after.1 <= before.1, "descriptors or tasks were left behind");
    assert!(quarters[3] <= quarters[2] + quarters[2] / 20, "memory grew by over 5% in the last quarter");
    assert!(soak.tally.borrow().keys().all(|what| !what.starts_with("FAULT")));
}

/// The fewest descriptors and tasks in two seconds, since probes come and go.
async fn at_rest(rig: &Rig) -> (usize, u64) {
    let mut least = (usize::MAX, u64::MAX);
    for _ in 0..10 {
        pause(200).await;
        least = (least.0.min(rig.descriptors()), least.1.min(rig.status().await["tasks"].as_u64().unwrap()));
    }
    least
}

impl Soak {
    async fn sample(&self) -> Vec<usize> {
        println!("minute  memory MiB  descriptors  tasks");
        let mut memory = Vec::new();
        for tick in 1..=self.minutes * 12 {
            self.reach(tick * 5).await;
            memory.push(self.rig.memory());
            if tick % 12 == 0 {
                let tasks = self.rig.status().await["tasks"].as_u64().unwrap();
                println!("{:6}  {:10.1}  {:11}  {tasks:5}", tick / 12, mib(self.rig.memory()), self.rig.descriptors());
            }
        }
        memory
    }

    /// Each reload has new certificates, and so needs new connections to the backends.
    async fn reload(&self) {
        let mut settings = self.rig.settings.clone();
        for round in 0..self.minutes * 10 {
            self.reach(round * 6 + 1).await;
            settings.set("pools.api.server_name", ["kubernetes", "localhost"][round as usize % 2]);
            self.rig.files.write_pair("server", &Spec::server(&["api.test"]).issue());
            self.rig.files.write_pair("front-proxy", &Spec::user("front-proxy-client").issue_by(&pki().front_ca));
            self.rig.files.write("apilb.toml", settings.text());
            self.rig.control(&["reload"]).await.success();
            self.count("reloads");
        }
    }

    async fn kill_backends(&self) {
        for (round, backend) in (0..self.minutes * 2).zip(self.rig.backends.iter().cycle()) {
            self.reach(round * 30 + 15).await;
            self.a_backend_is_dead.set(true);
            backend.kill();
            pause(3000).await;
            backend.start();
            self.a_backend_is_dead.set(false);
            self.count("backend kills");
        }
    }

    /// Goes on a little past the end, so that no watch waits for an event.
    async fn change_pods(&self) {
        while self.start.elapsed().as_secs() < self.minutes * 60 + 5 {
            self.rig.backends.store.put("pods", "a");
            pause(500).await;
        }
    }

    async fn request(&self, dial: &Dial) {
        while self.goes_on() {
            let client = dial.http(if fastrand::bool() { Http::H1 } else { Http::H2 }).await;
            for _ in 0..10 {
                let read = client.try_send(Call::get("/api/v1/nodes")).await;
                self.count(if read.is_ok_and(|read| read.status == 200) { "reads" } else { "FAULT: failed reads" });
                let body = noise(fastrand::usize(..20_000));
                match client.try_send(Call::post("/api/v1/secrets", body.clone())).await {
                    Ok(answer) if answer.status == 200 && answer.body == body => self.count("writes"),
                    Ok(answer) if answer.status == 200 => self.count("FAULT: garbled writes"),
                    _ if self.near_a_kill() => {
                        self.count("writes in flight at a kill");
                        break;
                    }
                    _ => {
                        self.count("FAULT: failed writes");
                        break;
                    }
                }
                pause(200).await;
            }
        }
    }

    async fn watch(&self, dial: &Dial) {
        while self.goes_on() {
            let mut last = self.rig.backends.store.revision();
            let call = Call::get(&format!("/api/v1/pods?watch=true&resourceVersion={last}"));
            let Ok(Opened { status: http::StatusCode::OK, body: mut watch, .. }) = dial.h2().await.try_open(call).await
            else {
                self.count("FAULT: refused watches");
                pause(1000).await;
                continue;
            };
            self.count("watches");
            for _ in (0..fastrand::u32(1..400)).take_while(|_| self.goes_on()) {
                let Some(event) = watch.event().await else {
                    self.count("FAULT: broken watches");
                    break;
                };
                last += 1;
                if event["object"]["metadata"]["resourceVersion"].as_str() != Some(&last.to_string()) {
                    self.count("FAULT: wrong histories");
                    break;
                }
                self.count("watch events");
            }
        }
    }

    async fn exec(&self, dial: &Dial) {
        while self.goes_on() {
            let Ok(mut exec) = try_echoing_exec(dial).await else {
                self.count(if self.near_a_kill() {
                    "execs that were opening at a kill"
                } else {
                    "FAULT: refused execs"
                });
                continue;
            };
            self.count("execs");
            for _ in (0..fastrand::u32(1..60)).take_while(|_| self.goes_on()) {
                let frame = spdy_data(3, false, &noise(fastrand::usize(..30_000)));
                let _ = exec.try_send(&frame).await;
                while exec.buffer.len() < frame.len() && exec.fill().await {}
                if exec.buffer.starts_with(&frame) {
                    exec.buffer.drain(..frame.len());
                    pause(300).await;
                    continue;
                }
                let frames = spdy_frames(&exec.rest().await);
                let told = frames.iter().any(|(stream, status)| *stream == 1 && !status.is_empty());
                self.count(if told && self.near_a_kill() {
                    "execs failed with a reason at a kill"
                } else {
                    "FAULT: cut execs"
                });
                break;
            }
        }
    }

    /// Takes a few chunks of a large answer, stalls, and then reads the rest or leaves.
    async fn read_slowly(&self, dial: &Dial) {
        while self.goes_on() {
            let client = dial.http(if fastrand::bool() { Http::H1 } else { Http::H2 }).await;
            let Ok(mut opened) = client.try_open(Call::post("/api/v1/secrets", noise(2 << 20))).await else { continue };
            for _ in 0..5 {
                let _ = opened.body.chunk().await;
                pause(1000).await;
            }
            if fastrand::bool() {
                let _ = opened.body.rest().await;
            }
            self.count("slow readers");
        }
    }

    async fn pass_through(&self) {
        while self.goes_on() {
            let visit = async {
                let client = self.rig.dial().name("through.test").try_http(Http::H1).await.ok()?;
                client.try_send(Call::post("/api/v1/secrets", noise(100_000))).await.ok()
            };
            match visit.await {
                Some(answer) if answer.body == noise(100_000) => self.count("passthrough connections"),
                None if self.near_a_kill() => self.count("passthrough connections open at a kill"),
                _ => self.count("FAULT: failed passthrough connections"),
            }
            pause(1000).await;
        }
    }

    fn near_a_kill(&self) -> bool {
        self.a_backend_is_dead.get()
    }

    fn goes_on(&self) -> bool {
        self.start.elapsed().as_secs() < self.minutes * 60
    }

    async fn reach(&self, second: u64) {
        sleep_until(self.start + Duration::from_secs(second)).await;
    }

    fn count(&self, what: &'static str) {
        if what.starts_with("FAULT") {
            println!("{what}, at second {}", self.start.elapsed().as_secs());
        }
        *self.tally.borrow_mut().entry(what).or_default() += 1;
    }
}
