//! A token is named, credited and blocked by what the apiserver has shown of it.

use super::{OpenStreams, block, jwt, status_for, token_rule};
use crate::support::*;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use futures_util::future::join_all;
use serde_json::{Value, json};

fn account(issuer: &str, name: &str) -> String {
    jwt(json!({"iss": issuer, "sub": format!("system:serviceaccount:ci:{name}"), "kubernetes.io": {}}))
}

fn accept(rig: &Rig, token: &str, name: &str, groups: &[&str]) {
    rig.backends[0]
        .behave(|backend| drop(backend.users.insert(token.into(), json!({"username": name, "groups": groups}))));
}

/// The reviews of tokens, as opposed to the front-proxy check's.
fn reviews(rig: &Rig) -> Vec<Seen> {
    rig.backends.seen(REVIEW).into_iter().filter(|seen| seen.certificate.is_none()).collect()
}

/// The `who` in the access log of one more request.
async fn who(rig: &Rig, token: &str) -> Value {
    let mark = format!("mark{}", fastrand::u64(..));
    rig.dial().token(token).h1().await.get(&format!("/api/v1/{mark}")).await;
    rig.logged(&[&mark, "duration_ms"]).await["who"].take()
}

/// As with a fail-closed admission webhook that is down. `review` is what a review gets.
fn break_reviews(rig: &Rig, review: fn() -> Reply, may_impersonate: bool) {
    rig.backends[0].behave(|backend| {
        backend.script(move |seen| match seen.path() {
            REVIEW if seen.certificate.is_none() => Some(review()),
            _ if seen.headers.contains_key("impersonate-user") && !may_impersonate => {
                let message = format!("users \"x\" is forbidden: User {:?} cannot impersonate", seen.username());
                Some(Reply::status(403, "Forbidden", &message))
            }
            _ => None,
        });
    });
}

#[tokio::test]
async fn an_opaque_tokens_user_is_logged_and_blocked_by_name_and_group_after_one_review() {
    let rig = Rig::with(1).set("log.access", true).start().await;
    accept(&rig, "sha256~opaque", "oidc:carol", &["contractors"]);
    let carol = rig.dial().token("sha256~opaque");
    let began = std::time::Instant::now();
    carol.h2().await.send(Call::get("/api/v1/firsts").header("impersonate-user", "someone")).await.backend();
    // Her first line waits for the name, but no longer than a busy machine can take.
    assert!(rig.logged(&["firsts", "duration_ms"]).await["who"] == "user:oidc:carol" || began.elapsed().as_secs() >= 1);
    until("her name", async || who(&rig, "sha256~opaque").await == "user:oidc:carol").await;
    for rule in ["user:oidc:carol", "group:contractors"] {
        let streams = OpenStreams::of(&rig, &carol).await;
        assert_eq!(block(&rig, rule).await["enforced"], true);
        streams.assert_end(rule).await;
        assert_eq!([status_for(&carol).await, status_for(&rig.dial().token("token-bob")).await], [403, 200]);
        rig.control(&["unblock", rule]).await.success();
    }
    let hers: Vec<_> = reviews(&rig).into_iter().filter(|seen| seen.username() == "oidc:carol").collect();
    assert!(hers.len() == 1 && !hers[0].headers.contains_key("impersonate-user"), "{hers:#?}");
}

#[tokio::test]
async fn a_blocked_users_new_token_does_not_get_its_first_request_in() {
    let rig = Rig::with(1).set("pools.api.block", json!(["user:carol"])).start().await;
    let breakages: [Option<fn() -> Reply>; 3] =
        [None, Some(|| Reply::status(500, "InternalError", "webhook")), Some(|| Reply::Hold)];
    for (round, breakage) in breakages.into_iter().enumerate() {
        breakage.into_iter().for_each(|review| break_reviews(&rig, review, false));
        let status = async |user| status_for(&rig.dial().token(&format!("token-{user}.{round}"))).await;
        assert_eq!([status("carol").await, status("bob").await], [403, 200], "round {round}");
    }
}

#[tokio::test]
async fn a_rule_that_cannot_be_enforced_says_so_and_a_late_name_ends_what_it_denies() {
    let rig = Rig::with(1).set("log.access", true).start().await;
    break_reviews(&rig, || Reply::status(500, "InternalError", "webhook"), true);
    let streams = OpenStreams::of(&rig, &rig.dial().token("token-carol")).await;
    assert_eq!(who(&rig, "token-carol").await, "address:127.0.0.1/32");
    let outcome = rig.control(&["block", "user:carol"]).await.success();
    assert!(!outcome.says("is blocked") && outcome.says("1 token"), "{outcome:?}");
    assert_eq!(rig.status().await["pools"][0]["unnamed_tokens"], 1);
    rig.backends[0].behave(|backend| backend.script(|_| None));
    streams.assert_end("user:carol").await;
    assert_eq!(rig.status().await["pools"][0]["unnamed_tokens"], 0);
}

#[tokio::test]
async fn a_stream_is_named_late_though_its_tokens_first_connection_has_closed() {
    let rig = Rig::with(1).set("log.access", true).start().await;
    break_reviews(&rig, || Reply::status(500, "InternalError", "webhook"), true);
    assert_eq!(who(&rig, "token-carol").await, "address:127.0.0.1/32");
    let streams = OpenStreams::of(&rig, &rig.dial().token("token-carol")).await;
    block(&rig, "user:carol").await;
    rig.backends[0].behave(|backend| backend.script(|_| None));
    streams.assert_end("user:carol").await;
}

#[tokio::test]
async fn a_slow_webhook_does_not_keep_a_users_groups_from_the_rules() {
    let rig = Rig::with(1).set("pools.api.block", json!(["group:contractors"])).start().await;
    break_reviews(&rig, || Reply::Hold, false);
    let carol = rig.dial().token("token-carol");
    let mut watch = carol.h2().await.stream(PODS).await;
    let webhook = async {
        loop {
            let mut review = rig.backends.held().await;
            tokio::time::sleep(std::time::Duration::from_millis(700)).await;
            let user = json!({"username": "carol", "groups": ["contractors"]});
            review.reply(Reply::json(201, &json!({"status": {"userInfo": user}})));
        }
    };
    tokio::select! { () = webhook => {}, end = watch.rest() => assert!(end.is_err()) }
    assert_eq!(status_for(&carol).await, 403);
}

#[tokio::test]
async fn a_client_cannot_hold_up_its_own_review() {
    let rig = Rig::with(1).set("pools.api.block", json!(["user:carol"])).set("pools.api.protect", false).start().await;
    let client = rig.dial().h2().await;
    // As many anonymous requests as one connection may have unanswered.
    let unanswered = join_all((0..100).map(|_| client.send(Call::get("/api/v1/slows").hold())));
    let hers = async {
        until("all to be held", async || rig.backends.seen("slows").len() == 100).await;
        client.send(Call::get("/api").token("token-carol")).await
    };
    tokio::select! { _ = unanswered => panic!("they were held"), answer = hers => assert_eq!(answer.status, 403) }
}

#[tokio::test]
async fn one_backend_that_fails_reviews_lets_no_blocked_user_in() {
    let rig = Rig::with(2).set("pools.api.block", json!(["user:carol"])).start().await;
    rig.backends[0].behave(|backend| {
        backend.script(|seen| seen.headers.contains_key("authorization").then(|| Reply::status(500, "Broken", "")));
    });
    rig.backends[1].behave(|backend| {
        let refusal = || Reply::status(403, "Forbidden", r#"users "x" is forbidden: User "carol" cannot impersonate"#);
        backend.script(move |seen| seen.headers.contains_key("impersonate-user").then(refusal));
    });
    for round in 0..4 {
        assert_eq!(status_for(&rig.dial().token(&format!("token-carol.{round}"))).await, 403, "round {round}");
    }
}

#[tokio::test]
async fn one_review_names_an_issuers_service_accounts_unless_the_apiserver_calls_them_something_else() {
    let rig = Rig::with(1).set("log.access", true).set("pools.api.block", json!(["user:mallory"])).start().await;
    let pods: Vec<_> =
        (0..300).map(|pod| (account("ours", &format!("p{pod}")), format!("system:serviceaccount:ci:p{pod}"))).collect();
    pods.iter().for_each(|(token, name)| accept(&rig, token, name, &[]));
    let client = rig.dial().h2().await;
    let answers = join_all(pods.iter().map(|(token, _)| client.send(Call::get("/api").token(token)))).await;
    assert!(answers.iter().all(|answer| answer.status == 200));
    assert_eq!(who(&rig, &pods[299].0).await, "user:system:serviceaccount:ci:p299");
    assert!(reviews(&rig).len() <= 16, "{} reviews", reviews(&rig).len());

    for name in ["a", "b"] {
        let (token, name) = (account("theirs", name), format!("other:system:serviceaccount:ci:{name}"));
        accept(&rig, &token, &name, &[]);
        assert_eq!(who(&rig, &token).await, format!("user:{name}"));
    }
    assert_eq!(who(&rig, &account("ours", "made-up")).await, "address:127.0.0.1/32");
}

#[tokio::test]
async fn an_answer_from_before_authentication_proves_no_token() {
    let rig = Rig::with(1).set("log.access", true).start().await;
    let (real, made_up) = (account("ours", "real"), account("ours", "made-up"));
    accept(&rig, &real, "system:serviceaccount:ci:real", &[]);
    until("the issuer to be known", async || who(&rig, &real).await == "user:system:serviceaccount:ci:real").await;
    let is_early = |seen: &Seen| seen.method == "OPTIONS" || seen.path() == "/firewalled";
    rig.backends[0].behave(|backend| {
        backend.script(move |seen| {
            is_early(seen).then(|| Reply::with(if seen.method == "GET" { 403 } else { 200 }, &[], ""))
        });
    });
    let client = rig.dial().token(&made_up).h2().await;
    for call in [Call::new("OPTIONS", "/api"), Call::get("/firewalled"), Call::get("/next")] {
        client.send(call).await;
    }
    // The header's token fails, and the subprotocol's may be the one that is accepted.
    let protocol = format!("a, base64url.bearer.authorization.k8s.io.{}", BASE64_URL_SAFE_NO_PAD.encode(&real));
    let mut wire = rig.dial().wire().await;
    let more = format!("Sec-WebSocket-Protocol: {protocol}\r\nX-Hold: 1\r\n");
    wire.send(rig.dial().token(&made_up).upgrade_request("GET", "/both", "websocket", &more)).await;
    rig.backends.held().await.reply(Reply::with(200, &[], ""));
    wire.head().await;
    assert_eq!(who(&rig, &made_up).await, "address:127.0.0.1/32");
    let with_made_up =
        rig.backends.seen("/").into_iter().filter(|seen| seen.values("authorization").concat().contains(&made_up));
    assert!(
        with_made_up.clone().count() >= 5
            && with_made_up.into_iter().all(|seen| seen.version == http::Version::HTTP_11)
    );
    assert!(!rig.log().contains("made-up"), "{}", rig.log());
}

#[tokio::test]
async fn made_up_tokens_cannot_multiply_the_load() {
    // Protection has new tokens reviewed too, if a busy machine looks like distress.
    let rig = Rig::with(1).set("pools.api.protect", false).start().await;
    let client = rig.dial().h2().await;
    let flood = async |from: usize| {
        let tokens: Vec<_> = (from..from + 400).map(|number| format!("made-up-{number}")).collect();
        join_all(tokens.iter().map(|token| client.send(Call::get("/api").token(token)))).await;
    };
    flood(0).await;
    assert_eq!(reviews(&rig).len(), 0);
    block(&rig, "user:mallory").await;
    let began = std::time::Instant::now();
    flood(400).await;
    let (made, seconds) = (reviews(&rig).len(), began.elapsed().as_secs_f64());
    assert!(made as f64 <= 8.0 + 80.0 * seconds, "{made} reviews in {seconds} s");
}

#[tokio::test]
async fn a_blocked_token_is_blocked_in_each_spelling_and_a_jwt_needs_no_subject() {
    let rig = Rig::with(1).start().await;
    let encode = |bytes: &[u8]| BASE64_URL_SAFE_NO_PAD.encode(bytes);
    let (header, payload) = (encode(br#"{"alg":"ES256"}"#), encode(br#"{"groups":["contractors"]}"#));
    // On P-256, s = 1 has the twin n - 1.
    let order =
        [0xffffffff00000000ffffffffffffffff_u128, 0xbce6faada7179e84f3b9cac2fc632551 - 1].map(u128::to_be_bytes);
    let [signature, twin] =
        [[[0; 16], 1_u128.to_be_bytes()], order].map(|s| encode(&[[7; 16], [7; 16], s[0], s[1]].concat()));
    let token = format!("{header}.{payload}.{signature}");
    for rule in [&token_rule(&token), "group:contractors"] {
        block(&rig, rule).await;
        for spelling in [
            format!("{}\t{}", &token[..1], &token[1..]),
            format!("{}\u{a0}{}", &token[..1], &token[1..]),
            format!("{header}.{payload}.{twin}"),
            json!({"x": ".e30.", "protected": header, "payload": payload, "signature": twin}).to_string(),
        ] {
            let call = Call::get("/api").header("authorization", format!("Bearer {spelling}"));
            assert!(rig.dial().h2().await.send(call).await.failure().ends_with(rule), "{spelling}");
        }
        rig.control(&["unblock", rule]).await.success();
    }
}

#[tokio::test]
async fn claims_are_not_read_from_text_that_the_apiserver_ignores() {
    let rig = Rig::with(1).set("log.access", true).start().await;
    let padded = format!("token-carol {}", account("ours", "made-up"));
    until("her own name", async || who(&rig, &padded).await == "user:carol").await;
    assert!(!rig.log().contains("made-up"), "{}", rig.log());
}

#[tokio::test]
async fn a_watch_that_began_before_its_token_had_a_name_counts_under_that_name() {
    let rig = Rig::with(1).start().await;
    let _watch = rig.dial().token("token-carol").h2().await.stream(PODS).await;
    until("the watch to be hers", async || {
        let top: Value = serde_json::from_str(&rig.control(&["top", "--json"]).await.stdout).unwrap();
        top["clients"].as_array().unwrap().iter().any(|client| client["who"] == "user:carol" && client["watches"] == 1)
    })
    .await;
}
