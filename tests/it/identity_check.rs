//! A backend gets certificate users only after it has shown that it reads our headers as we mean them.

use crate::support::*;
use serde_json::json;

async fn alice(rig: &Rig) -> Client {
    rig.dial().cert(&Spec::user("alice").group("dev").issue()).h2().await
}

/// The review, or one of the requests that stand in for it.
fn is_proof(seen: &Seen) -> bool {
    [REVIEW, "/livez"].contains(&seen.path())
}

#[tokio::test]
async fn certificate_users_get_503_naming_the_flag_when_the_apiserver_misreads_our_headers() {
    for (trust, flag) in [
        (FrontProxy::Unknown, "--requestheader-client-ca-file"),
        (FrontProxy::TakenForUser, "--requestheader-"),
        (FrontProxy::TrustedWithoutGroups, "--requestheader-group-headers"),
    ] {
        let rig = Rig::with(1).behave(|backend| backend.front_proxy = trust).start().await;
        let answer = alice(&rig).await.get("/secret").await;
        assert!(answer.status == 503 && answer.failure().contains(flag), "{trust:?}: {answer:?}");
        let dial = rig.dial().cert(&Spec::user("alice").issue());
        let mut wire = dial.wire().await;
        wire.send(dial.upgrade_request("GET", "/secret", "websocket", "")).await;
        assert_eq!(wire.head().await.status(), 503);
        assert!(rig.backends.seen("/secret").is_empty());
        rig.logged(&[flag]).await;
        rig.client().await;
    }
}

#[tokio::test]
async fn the_check_comes_first_and_uses_a_made_up_user() {
    let rig = Rig::with(1).start().await;
    alice(&rig).await.get("/mine").await.backend();
    let review = rig.backends.seen(REVIEW).remove(0);
    assert!(review.at < rig.backends.last("/mine").at);
    let user = review.user.unwrap();
    assert!(user["uid"].is_string() && user["extra"].is_object() && user["groups"][1].is_string(), "{user}");
    assert_ne!(user["groups"][0], "system:masters");
    assert_eq!(rig.backends.last(CONFIG_MAP).username(), "system:apilb");
}

#[tokio::test]
async fn certificate_users_go_only_to_the_backends_that_passed() {
    let plan = Rig::with(2);
    plan.backends[0].behave(|backend| backend.front_proxy = FrontProxy::TakenForUser);
    let rig = plan.start().await;
    assert_eq!(rig.spread(&alice(&rig).await, 10).await, [0, 10]);
    let client = rig.client().await;
    until("tokens to go to both", async || client.get("/api").await.backend() == 0).await;
}

#[tokio::test]
async fn a_lost_uid_is_a_warning_only_when_a_certificate_has_one() {
    let rig = Rig::with(1).behave(|backend| backend.front_proxy = FrontProxy::TrustedWithoutUid).start().await;
    alice(&rig).await.get("/mine").await.backend();
    assert!(!rig.control(&["check", "--live"]).await.success().says("warning"));
    assert!(rig.records(&["--requestheader-uid-headers"]).is_empty());
    rig.dial().cert(&Spec::user("bob").uid("7").issue()).h2().await.get("/mine").await.backend();
    rig.logged(&["--requestheader-uid-headers"]).await;
}

#[tokio::test]
async fn a_403_passes_only_if_it_names_the_made_up_user() {
    for names_the_user in [true, false] {
        let plan = Rig::with(1).behave(|backend| {
            backend.script(move |seen| {
                let user = if names_the_user { seen.username() } else { "front-proxy-client" };
                let message = format!("selfsubjectreviews is forbidden: User {user:?} cannot create resource");
                (seen.path() == REVIEW).then(|| Reply::status(403, "Forbidden", &message))
            });
        });
        let rig = plan.start().await;
        assert_eq!(alice(&rig).await.get("/mine").await.status, if names_the_user { 200 } else { 503 });
    }
}

/// SelfSubjectReview is missing before Kubernetes 1.28.
#[tokio::test]
async fn a_404_passes_only_if_the_request_without_headers_gets_401() {
    for (trust, expected) in [(FrontProxy::Trusted, 200), (FrontProxy::TakenForUser, 503)] {
        let plan = Rig::with(1).behave(|backend| {
            backend.front_proxy = trust;
            backend.script(|seen| {
                (seen.path() == REVIEW && seen.user.is_some()).then(|| Reply::status(404, "NotFound", "not found"))
            });
        });
        let rig = plan.start().await;
        assert_eq!(alice(&rig).await.get("/mine").await.status, expected, "{trust:?}");
    }
}

#[tokio::test]
async fn an_answer_that_proves_nothing_fails_closed_until_a_good_one_comes() {
    let replies: [fn() -> Reply; 3] = [
        || Reply::status(500, "InternalError", "etcd is away"),
        || Reply::with(200, &[], "<html>welcome</html>"),
        || Reply::Reset(h2::Reason::INTERNAL_ERROR),
    ];
    let test = async |reply: fn() -> Reply| {
        let plan = Rig::with(1).behave(|backend| backend.script(move |seen| is_proof(seen).then(reply)));
        let rig = plan.start().await;
        let client = alice(&rig).await;
        assert_eq!(client.get("/secret").await.status, 503);
        assert!(rig.backends.seen("/secret").is_empty());
        rig.backends[0].behave(|backend| backend.script(|_| None));
        until("the check to be repeated", async || client.get("/mine").await.status == 200).await;
    };
    futures_util::future::join_all(replies.map(test)).await;
}

#[tokio::test]
async fn a_backend_is_checked_again_after_a_restart_that_no_probe_saw() {
    // A tcp probe keeps no connection whose end could give the restart away.
    for (scheme, used_before) in [("tcp", false), ("tcp", true), ("https", true)] {
        let rig = Rig::with(1).rare_probes().set("pools.api.health.scheme", scheme).start().await;
        let client = alice(&rig).await;
        until("the check", async || !rig.backends.seen(CONFIG_MAP).is_empty()).await;
        if used_before {
            client.get("/mine").await.backend();
        }
        rig.backends[0].behave(|backend| backend.front_proxy = FrontProxy::TakenForUser);
        rig.backends[0].restart_at_once();
        for _ in 0..5 {
            let answer = client.get("/secret").await;
            assert!(answer.status.is_server_error(), "{scheme}, {used_before}: {answer:?}");
        }
        assert!(rig.backends.seen("/secret").is_empty());
    }
}

#[tokio::test]
async fn the_check_after_an_unseen_restart_costs_a_certificate_user_no_request() {
    let rig = Rig::with(1).rare_probes().set("pools.api.health.scheme", "tcp").start().await;
    let client = alice(&rig).await;
    client.get("/mine").await.backend();
    let checks = rig.backends.seen(REVIEW).len();
    rig.backends[0].restart_at_once();
    client.get("/again").await.backend();
    assert!(rig.backends.seen(REVIEW)[checks].at < rig.backends.last("/again").at);
}

#[tokio::test]
async fn a_mended_backend_gets_certificate_users_after_its_restart() {
    let rig = Rig::with(1).behave(|backend| backend.front_proxy = FrontProxy::Unknown).start().await;
    let client = alice(&rig).await;
    assert_eq!(client.get("/mine").await.status, 503);
    rig.backends[0].behave(|backend| backend.front_proxy = FrontProxy::Trusted);
    rig.backends[0].start();
    until("the check to pass", async || client.get("/mine").await.status == 200).await;
}

#[tokio::test]
async fn every_header_that_the_config_map_lists_is_stripped_from_the_first_request_on() {
    let plan = Rig::with(1).behave(|backend| {
        let data = backend.config_map.as_mut().unwrap();
        data["requestheader-username-headers"] = json!(r#"["X-Sso-User","X-Remote-User"]"#);
        data["requestheader-uid-headers"] = json!(r#"["X-Sso-Uid","X-Remote-Uid"]"#);
        data["requestheader-group-headers"] = json!(r#"["X-Remote-Group","X-Sso-Group"]"#);
        data["requestheader-extra-headers-prefix"] = json!(r#"["X-Remote-Extra-","X-Sso-Extra-"]"#);
    });
    let rig = plan.start_unready().await;
    let forged = ["x-sso-user", "x-sso-uid", "x-sso-group", "x-sso-extra-scopes"];
    let call = forged.iter().fold(Call::get("/mine"), |call, name| call.header(name, "forged"));
    alice(&rig).await.send(call.header("x-sso-other", "kept")).await.backend();
    let headers = rig.backends.last("/mine").headers;
    assert!(headers.values().all(|value| value != "forged") && headers["x-sso-other"] == "kept", "{headers:?}");
}

#[tokio::test]
async fn only_standard_headers_pass_while_the_config_map_is_forbidden() {
    let rig = Rig::with(1).behave(|backend| backend.config_map = None).start().await;
    rig.logged(&["rolebinding"]).await;
    let client = alice(&rig).await;
    let names = ["x-sso-user", "content-user", "x-other", "impersonate-extra-scopes", "cookie"];
    let passed = async || {
        client.send(names.iter().fold(Call::get("/mine"), |call, name| call.header(name, "sent"))).await.backend();
        let headers = rig.backends.last("/mine").headers;
        Vec::from_iter(names.into_iter().filter(|name| headers.contains_key(*name)))
    };
    assert_eq!(passed().await, names[3..]);
    rig.logged(&["x-sso-user", "was dropped"]).await;
    let mut data = Behaviour::default().config_map.unwrap();
    data["requestheader-username-headers"] = json!(r#"["X-Sso-User","Content-User","X-Remote-User"]"#);
    rig.backends[0].behave(|backend| backend.config_map = Some(data));
    until("the harmless header to pass", async || passed().await == names[2..]).await;

    // The role binding has gone, so the next process may trust any header.
    rig.backends[0].behave(|backend| backend.config_map = None);
    rig.backends[0].restart_at_once();
    assert_eq!(passed().await, names[3..]);
}

#[tokio::test]
async fn a_restarted_apiserver_gets_no_unknown_header_before_it_has_written_the_config_map() {
    let rig = Rig::with(1).start().await;
    let client = alice(&rig).await;
    let passes = async |name: &str| {
        client.send(Call::get("/mine").header(name, "sent")).await.backend();
        rig.backends.last("/mine").headers.contains_key(name)
    };
    assert!(passes("x-sso-user").await);
    let restarted = std::time::Instant::now();
    rig.backends[0].restart_at_once();
    // A busy machine can take longer than the wait that is tested.
    assert!(!passes("x-sso-user").await || restarted.elapsed().as_secs() >= 3);
    rig.backends[0].behave(|backend| {
        backend.config_map.as_mut().unwrap()["requestheader-username-headers"] =
            json!(r#"["X-Sso-User","X-Remote-User"]"#);
    });
    until("the new list", async || passes("x-other").await && !passes("x-sso-user").await).await;
}

#[tokio::test]
async fn a_ca_that_the_apiserver_does_not_trust_is_not_trusted_here() {
    let (plan, extra) = (Rig::with(1), Ca::new("an extra CA"));
    plan.files.write("clients.crt", pki().ca.pem() + &extra.pem());
    let rig = plan.set("pools.api.client_ca", "clients.crt").start_unready().await;
    let cert = Spec::user("admin").group("system:masters").issue_by(&extra);
    assert_eq!(rig.dial().cert(&cert).h2().await.get("/secret").await.status, 401);
    assert!(rig.backends.seen("/secret").is_empty());
    assert_eq!(rig.dial().cert(&cert).token("token-bob").h2().await.whoami().await.unwrap()["username"], "bob");
    alice(&rig).await.get("/mine").await.backend();
}

#[tokio::test]
async fn an_unreadable_config_map_is_one_warning_that_names_the_fix() {
    let rig = Rig::with(3).behave(|backend| backend.config_map = None).start().await;
    let client = alice(&rig).await;
    until("each backend to be used", async || !rig.spread(&client, 6).await.contains(&0)).await;
    rig.logged(&["cannot read the ConfigMap", "system:apilb"]).await;
    let warnings = rig.records(&["cannot read the ConfigMap"]);
    assert_eq!(warnings.len(), 1, "{warnings:#?}");
    assert!(warnings[0].to_string().to_lowercase().contains("rolebinding"));
}

#[tokio::test]
async fn a_backend_that_closes_after_each_answer_passes_with_a_warning() {
    let plan = Rig::with(1).behave(|backend| {
        backend.script(|seen| {
            let review = json!({"status": {"userInfo": seen.user}}).to_string();
            (seen.path() == REVIEW).then(|| Reply::with(201, &[("connection", "close")], review))
        });
    });
    let rig = plan.start().await;
    alice(&rig).await.get("/mine").await.backend();
    rig.logged(&["closes its connections", "fix"]).await;
}

#[tokio::test]
async fn a_check_that_keeps_getting_no_verdict_is_logged_with_its_cause() {
    let busy = || Reply::status(429, "TooManyRequests", "later");
    let plan = Rig::with(1).behave(|backend| backend.script(move |seen| is_proof(seen).then(busy)));
    plan.start().await.logged(&["WARN", "gets no verdict", "429"]).await;
}

#[tokio::test]
async fn restarts_in_quick_succession_cost_certificate_users_no_upgrade() {
    let rig = Rig::with(1).start().await;
    let dial = rig.dial().cert(&Spec::user("alice").issue());
    for _ in 0..10 {
        rig.backends[0].restart_at_once();
        dial.tunnel("/echo").await.assert_echoes().await;
    }
}

#[tokio::test]
#[ignore = "takes 80 s"]
async fn an_unseen_restart_is_caught_after_long_without_a_verdict() {
    let rig = Rig::with(1).set("pools.api.health.scheme", "tcp").start().await;
    let client = alice(&rig).await;
    client.get("/mine").await.backend();
    let busy = || Reply::status(429, "TooManyRequests", "later");
    let is_check = |seen: &Seen| seen.username().starts_with("apilb-check");
    rig.backends[0].behave(|backend| backend.script(move |seen| is_check(seen).then(busy)));
    pause(82_000).await;
    assert_eq!(
        rig.backends.seen("/livez").into_iter().rfind(|seen| !is_check(seen)).unwrap().connection,
        rig.backends.seen(REVIEW)[0].connection
    );
    client.get("/mine").await.backend();
    rig.backends[0].restart_at_once();
    assert!(client.get("/secret").await.status.is_server_error() && rig.backends.seen("/secret").is_empty());
}
