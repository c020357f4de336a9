//! A request is sent again exactly where that is safe.

mod not_here;

use crate::support::*;
use h2::Reason;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

const CREATE: &str = "/api/v1/namespaces/default/pods";
const PROXIED: &str = "/api/v1/namespaces/default/services/web/proxy/pay";

/// Gives the next `times` requests for `target`, on whichever backend, this reply.
fn fail(rig: &Rig, target: &'static str, times: usize, reply: fn() -> Reply) {
    let count = Arc::new(AtomicUsize::new(0));
    for backend in rig.backends.iter() {
        let count = count.clone();
        backend.behave(|backend| {
            backend.script(move |seen| {
                (seen.target == target && count.fetch_add(1, Ordering::SeqCst) < times).then(reply)
            });
        });
    }
}

/// The backends that `target` reached, in order.
fn arrivals(rig: &Rig, target: &str) -> Vec<usize> {
    rig.backends.seen(target).iter().map(|seen| seen.backend).collect()
}

#[tokio::test]
async fn a_write_that_the_backend_refused_unread_goes_elsewhere_whole() {
    let refusals: [fn() -> Reply; 3] =
        [|| Reply::Reset(Reason::REFUSED_STREAM), Reply::shutting_down, Reply::shutting_down_503];
    for refusal in refusals {
        for size in [10, 3 << 20] {
            let rig = Rig::with(2).start().await;
            let client = rig.client().await;
            fail(&rig, CREATE, 1, refusal);
            let answer = client.send(Call::post(CREATE, noise(size))).await;
            assert_eq!(arrivals(&rig, CREATE), [1 - answer.backend(), answer.backend()]);
            assert!(answer.body == noise(size));
        }
    }
}

#[tokio::test]
async fn a_write_past_a_goaway_is_sent_again() {
    let rig = Rig::with(2).unset("pools.api.front_proxy").unset("pools.api.client_ca").start().await;
    let client = rig.client().await;
    for backend in rig.backends.iter() {
        backend.behave(|backend| backend.goaway_before_first_stream = true);
        backend.start();
    }
    rig.set_readyz(0, Readyz::Ok).await;
    rig.set_readyz(1, Readyz::Ok).await;
    pause(500).await;
    rig.backends[1].behave(|backend| backend.goaway_before_first_stream = false);
    let mut sent = 0;
    until("the GOAWAY to be met", async || {
        assert_eq!(client.send(Call::post(CREATE, "pod")).await.text(), "pod");
        sent += 1;
        let mut waiting = true;
        rig.backends[0].behave(|backend| waiting = backend.goaway_before_first_stream);
        !waiting
    })
    .await;
    assert_eq!(arrivals(&rig, CREATE).len(), sent);
}

#[tokio::test]
async fn no_write_fails_or_is_doubled_while_a_backend_shuts_down_under_load() {
    let rig = Rig::with(2).rare_probes().start().await;
    let client = rig.client().await;
    let writer = async |id: usize| {
        for round in 0..25 {
            if (id, round) == (0, 12) {
                rig.backends[0].close_port();
            }
            client.send(Call::post(CREATE, "pod")).await.backend();
        }
    };
    futures_util::future::join_all((0..8).map(writer)).await;
    assert_eq!(arrivals(&rig, CREATE).len(), 200);
}

#[tokio::test]
async fn the_shutdown_answer_is_passed_on_from_a_proxy_path() {
    let rig = Rig::with(2).start().await;
    let client = rig.client().await;
    let targets = [
        PROXIED,
        "/api/v1/nodes/a/proxy",
        "/api/v1/namespaces/a/pods/https:b:443/proxy/",
        "/api/v1/namespaces/a/pods/b/%70roxy/x",
    ];
    for target in targets {
        fail(&rig, target, 1, Reply::shutting_down);
        assert_eq!(client.send(Call::post(target, "money")).await.status, 429, "{target}");
        assert_eq!(arrivals(&rig, target).len(), 1);
    }
}

#[tokio::test]
async fn a_client_sees_the_503_shutdown_answer_only_from_a_proxy_path() {
    let rig = Rig::with(2).start().await;
    let client = rig.client().await;
    for (method, target, status, tries) in
        [("GET", "/api/v1/nodes", 200, 2), ("POST", CREATE, 200, 2), ("POST", PROXIED, 503, 1)]
    {
        fail(&rig, target, 1, Reply::shutting_down_503);
        assert_eq!(client.send(Call::new(method, target)).await.status, status, "{target}");
        assert_eq!(arrivals(&rig, target).len(), tries, "{target}");
    }
}

#[tokio::test]
async fn other_429s_and_5xx_belong_to_the_client() {
    let replies: [fn() -> Reply; 4] = [
        || Reply::with(429, &[("retry-after", "5"), ("x-kubernetes-pf-flowschema-uid", "1")], "Too many requests\n"),
        || {
            Reply::with(
                429,
                &[("retry-after", "5"), ("content-type", "text/plain; charset=utf-8")],
                "Come back later.\n",
            )
        },
        || Reply::with(503, &[("retry-after", "5")], "The apiserver is shutting down, please try again later.\n"),
        || Reply::status(500, "InternalError", "etcd is away"),
    ];
    let rig = Rig::with(2).start().await;
    let client = rig.client().await;
    for (count, reply) in replies.into_iter().enumerate() {
        fail(&rig, CREATE, 1, reply);
        let answer = client.get(CREATE).await;
        let Reply::Answer(sent) = reply() else { unreachable!() };
        assert_eq!(
            (answer.status, answer.headers.get("retry-after")),
            (sent.status(), sent.headers().get("retry-after"))
        );
        assert_eq!(answer.body, http_body_util::BodyExt::collect(sent).await.unwrap().to_bytes());
        assert_eq!(arrivals(&rig, CREATE).len(), count + 1);
    }
}

#[tokio::test]
async fn when_every_backend_is_shutting_down_the_client_is_told_to_retry() {
    let rig = Rig::with(2).start().await;
    let client = rig.client().await;
    fail(&rig, CREATE, usize::MAX, Reply::shutting_down);
    let answer = client.send(Call::post(CREATE, "pod")).await;
    assert!(answer.headers.contains_key("retry-after"), "{answer:?}");
    assert!(arrivals(&rig, CREATE).len() <= 4);
}

#[tokio::test]
async fn a_read_that_may_have_arrived_is_replayed_once() {
    for http in [Http::H1, Http::H2] {
        let rig = Rig::with(3).behave(|backend| backend.http = http).start().await;
        let client = rig.client().await;
        fail(&rig, "/api/v1/nodes", 1, || Reply::Reset(Reason::INTERNAL_ERROR));
        client.get("/api/v1/nodes").await.backend();
        let tried = arrivals(&rig, "/api/v1/nodes");
        assert!(tried.len() == 2 && tried[0] != tried[1], "{tried:?}");

        fail(&rig, "/api/v1/poison", usize::MAX, || Reply::Reset(Reason::INTERNAL_ERROR));
        client.get("/api/v1/poison").await.failure();
        assert_eq!(arrivals(&rig, "/api/v1/poison").len(), 2);
    }
}

#[tokio::test]
async fn a_read_in_flight_survives_its_backends_death() {
    let rig = Rig::with(2).start().await;
    let client = rig.client().await;
    let (answer, _first) = tokio::join!(client.send(Call::get(CREATE).hold()), async {
        let first = rig.backends.held().await;
        rig.backends[first.seen.backend].kill();
        rig.backends.held().await.reply(Reply::with(200, &[], "the list"));
        first
    });
    assert_eq!(answer.text(), "the list");
}

#[tokio::test]
async fn a_read_whose_response_has_begun_is_not_replayed() {
    let rig = Rig::with(2).start().await;
    let (mut body, feed) = rig.held_stream(&rig.client().await, CREATE, "application/json").await;
    feed.send("{").await;
    body.exactly(1).await;
    rig.backends[rig.backends.last(CREATE).backend].kill();
    assert!(body.rest().await.is_err());
    assert_eq!(arrivals(&rig, CREATE).len(), 1);
}

#[tokio::test]
async fn a_write_or_a_proxied_read_that_may_have_arrived_is_never_replayed_nor_retried() {
    for http in [Http::H1, Http::H2] {
        let rig = Rig::with(2).behave(|backend| backend.http = http).start().await;
        let client = rig.client().await;
        let calls = [
            ("POST", "/api/v1/a"),
            ("PUT", "/api/v1/b"),
            ("PATCH", "/api/v1/c"),
            ("DELETE", "/api/v1/d"),
            ("GET", PROXIED),
        ];
        for (method, target) in calls {
            fail(&rig, target, 1, || Reply::Reset(Reason::INTERNAL_ERROR));
            let answer = client.send(Call::new(method, target)).await;
            assert_final_failure(&answer);
            assert_eq!(arrivals(&rig, target).len(), 1, "{method}");
        }

        let (answer, _held) = tokio::join!(client.send(Call::post(CREATE, "pod").hold()), async {
            let held = rig.backends.held().await;
            rig.backends[held.seen.backend].kill();
            held
        });
        assert_final_failure(&answer);
        assert_eq!(arrivals(&rig, CREATE).len(), 1);
    }
}

/// client-go repeats any request whose error has `Retry-After`.
#[track_caller]
fn assert_final_failure(answer: &Answer) {
    assert!(answer.status.is_server_error() && !answer.headers.contains_key("retry-after"), "{answer:?}");
    assert!(answer.json()["details"]["retryAfterSeconds"].is_null());
    answer.failure();
}

#[tokio::test]
async fn an_upgrade_that_may_have_arrived_is_never_replayed() {
    let rig = Rig::with(2).start().await;
    for (method, protocol, target) in [("POST", "SPDY/3.1", exec::EXEC), ("GET", "websocket", "/api/v1/other")] {
        let mut client = rig.dial().wire().await;
        client.send(rig.dial().upgrade_request(method, target, protocol, "X-Raw: 1\r\n")).await;
        rig.backends.raw().await.1.reset();
        let (head, _) = client.response().await;
        assert!(head.status() >= 500 && !head.headers.contains_key("retry-after"), "{head:?}");
        assert_eq!(arrivals(&rig, target).len(), 1);
    }
}

#[tokio::test]
async fn a_body_past_3_mib_or_the_budget_is_not_kept_and_never_sent_in_part() {
    for (budget, size) in [("64MiB", 4 << 20), ("1MiB", 2 << 20)] {
        let rig = Rig::with(2).set("limits.replay_bytes", budget).start().await;
        let client = rig.client().await;
        let (answer, ()) = tokio::join!(client.send(Call::post(CREATE, noise(size)).hold()), async {
            let mut held = rig.backends.held().await;
            assert!(held.body.rest().await.unwrap() == noise(size));
            held.reply(Reply::shutting_down());
        });
        assert!(answer.headers.contains_key("retry-after"), "{answer:?}");
        assert_eq!(arrivals(&rig, CREATE).len(), 1);
    }
}

#[tokio::test]
async fn the_replay_budget_is_given_back() {
    let rig = Rig::with(2).set("limits.replay_bytes", "1MiB").start().await;
    let client = rig.client().await;
    for _ in 0..8 {
        fail(&rig, CREATE, 1, Reply::shutting_down);
        assert!(client.send(Call::post(CREATE, noise(400_000))).await.body == noise(400_000));
    }
}

/// kubectl takes any answer but 101 as a reason to run the command again over SPDY.
#[tokio::test]
async fn a_websocket_exec_that_may_have_started_gets_no_answer_at_all() {
    let rig = Rig::with(2).start().await;
    let mut client = rig.dial().wire().await;
    client.send(rig.dial().upgrade_request("GET", exec::EXEC, "websocket", "X-Raw: 1\r\n")).await;
    rig.backends.raw().await.1.reset();
    assert_eq!(String::from_utf8_lossy(&client.rest().await), "");
    assert_eq!(arrivals(&rig, exec::EXEC).len(), 1);
    rig.logged(&["WARN", "may have been carried out"]).await;
}

#[tokio::test]
async fn a_read_that_was_lost_twice_is_not_offered_for_a_retry() {
    let reset = || Reply::Reset(h2::Reason::INTERNAL_ERROR);
    let plan = Rig::with(3).behave(|backend| backend.script(move |seen| seen.target.contains("deadly").then(reset)));
    let rig = plan.start().await;
    for (target, status) in [("/api/v1/deadly", 502), ("/api/v1/deadly?watch=1", 429)] {
        let answer = rig.client().await.get(target).await;
        assert_eq!(answer.status, status);
        assert!(!answer.headers.contains_key("retry-after") && answer.json()["details"].is_null(), "{answer:?}");
    }
    assert_eq!(rig.backends.seen("deadly").len(), 4);
}

#[tokio::test]
async fn a_read_that_is_lost_between_its_head_and_its_body_is_sent_again() {
    let rig = Rig::with(2).start().await;
    let client = rig.client().await;
    fail(&rig, CREATE, 1, || {
        let (feed, body) = pipe();
        tokio::spawn(async move {
            pause(100).await;
            feed.abort().await;
        });
        Reply::Answer(response(200, &[("content-length", "2607")], body))
    });
    let answer = client.get(CREATE).await;
    assert_eq!(arrivals(&rig, CREATE), [1 - answer.backend(), answer.backend()]);
}
