//! `apilb check`, with and without `--live`.

use crate::support::*;
use serde_json::{Value, json};

async fn check(plan: &Plan, flags: &[&str]) -> Outcome {
    plan.files.write("apilb.toml", plan.settings.text());
    plan.files.apilb(&[&["check", "--config", "apilb.toml"], flags].concat()).await
}

/// The exit code, and each backend's checks as `topic outcome` with any cause.
async fn live(plan: &Plan) -> (i32, Vec<Vec<String>>) {
    let outcome = check(plan, &["--live", "--json"]).await;
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:#?}"));
    assert_eq!(report["ok"], outcome.code == Some(0));
    let line = |check: &Value| {
        ["check", "outcome", "cause"].iter().filter_map(|key| check[key].as_str()).collect::<Vec<_>>().join(" ")
    };
    let backends = report["backends"].as_array().unwrap().iter();
    (
        outcome.code.unwrap(),
        backends.map(|backend| backend["checks"].as_array().unwrap().iter().map(line).collect()).collect(),
    )
}

fn ending_in_ten_days() -> Cert {
    Spec::server(&["api.test", "127.0.0.1"]).valid(time::Duration::days(-1), time::Duration::hours(252)).issue()
}

#[tokio::test]
async fn the_table_gives_each_name_its_certificate_and_issuer_without_touching_a_backend() {
    let certificates =
        json!([{"cert": "server.crt", "key": "server.key"}, {"cert": "public.crt", "key": "public.key"}]);
    let routes = json!([{"names": ["raw.test"], "mode": "passthrough"}]);
    let plan = Rig::with(1).set("listeners.api.certificates", certificates).set("listeners.api.routes", routes);
    plan.files.write_pair("public", &Spec::server(&["*.test"]).issue_by(&Ca::new("corp")));
    let outcome = check(&plan, &[]).await.success();
    let rows: Vec<String> =
        outcome.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for expected in [
        "*.test terminate api public.crt (CN=*.test) CN=corp 2",
        "api.test terminate api server.crt (CN=kubernetes) CN=kubernetes 2",
        "raw.test passthrough api the backend's",
        "(no SNI, or another name) terminate api server.crt",
        "apilb.toml is valid, with 1 warning",
    ] {
        assert!(rows.iter().any(|row| row.starts_with(expected)), "{expected}: {outcome:#?}");
    }
    assert!(outcome.stderr.starts_with("warning: apilb.toml:") && outcome.stderr.contains("can capture api.test"));
    assert_eq!(plan.backends[0].record().accepted, 0);
}

#[tokio::test]
async fn an_invalid_file_exits_2_with_every_error_as_text_or_json() {
    let plan = Rig::with(1).set("wrokers", 1).set("pools.api.ca", "absent.crt");
    let text = check(&plan, &["--live"]).await;
    assert_eq!((text.code, &*text.stdout, text.stderr.matches("error: ").count()), (Some(2), "", 2), "{text:#?}");

    let outcome = check(&plan, &["--json"]).await;
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(
        (outcome.code, &report["ok"], &report["errors"][0]["fix"]),
        (Some(2), &json!(false), &json!("did you mean workers?"))
    );
    assert_eq!(report["errors"][0]["file"], "apilb.toml");
    let line = plan.settings.text().lines().position(|line| line.contains("absent.crt")).unwrap() + 1;
    assert_eq!(report["errors"][1]["line"], line);

    let absent = plan.files.apilb(&["check", "--config", "absent.toml"]).await;
    assert!(absent.code == Some(2) && absent.says("absent.toml cannot be read"), "{absent:#?}");
}

#[tokio::test]
async fn a_certificate_that_ends_within_30_days_is_a_warning_ours_or_a_backends() {
    let plan = Rig::with(1).behave(|mock| mock.cert = ending_in_ten_days());
    plan.files.write_pair("server", &ending_in_ten_days());
    let outcome = check(&plan, &["--live"]).await.success();
    assert!(outcome.stderr.contains("server.crt) expires in 10 days"), "{outcome:#?}");
    assert!(
        outcome.stdout.contains("expires in 10 days")
            && outcome.stdout.contains("with 2 warnings; 1 of 1 backends passed")
    );
    plan.start().await.logged(&["server.crt) expires in 10 days"]).await;
}

#[tokio::test]
async fn live_says_how_far_each_backend_gets() {
    let plan = Rig::with(6);
    plan.backends[1].kill();
    plan.backends[2].behave(|mock| mock.cert = Spec::server(&["127.0.0.1"]).issue_by(&Ca::new("stranger")));
    plan.backends[3].behave(|mock| mock.readyz = Readyz::Failing);
    plan.backends[4].behave(|mock| mock.front_proxy = FrontProxy::Unknown);
    let forbidden = || Reply::status(403, "Forbidden", "no");
    plan.backends[5].behave(|mock| mock.script(move |seen| (seen.path() == "/readyz").then(forbidden)));
    let expected: [&[&str]; 6] = [
        &["connect ok", "tls ok", "ready ok", "front_proxy ok"],
        &["connect failed"],
        &["connect ok", "tls failed unknown_authority"],
        &["connect ok", "tls ok", "ready failed", "front_proxy ok"],
        &["connect ok", "tls ok", "ready ok", "front_proxy failed"],
        &["connect ok", "tls ok", "ready warning", "front_proxy ok"],
    ];
    let (code, backends) = live(&plan).await;
    assert_eq!(backends, expected);
    assert_eq!((code, plan.backends[0].record().failed_handshakes), (1, 0));
    let text = check(&plan, &["--live"]).await;
    assert!(text.says("--requestheader-client-ca-file") && text.says("2 of 6 backends passed"), "{text:#?}");
}

#[tokio::test]
async fn live_excuses_a_backend_that_the_file_drains() {
    let plan = Rig::with(1);
    plan.backends[0].kill();
    let backends = json!([{"address": plan.backends[0].address, "drain": true}]);
    assert_eq!(live(&plan.set("pools.api.backends", backends)).await, (0, vec![vec!["connect warning".to_owned()]]));
}

#[tokio::test]
async fn live_holds_each_passthrough_name_against_trusted_by() {
    let routes = json!([
        {"names": ["api.test"], "trusted_by": "ca.crt"},
        {"names": ["localhost"], "trusted_by": "corp.crt"},
        {"names": ["*.other.test"]},
    ]);
    let plan = Rig::with(1).passthrough().set("listeners.api.routes", routes);
    plan.files.write("corp.crt", Ca::new("corp").pem());
    check(&plan, &[]).await.success();
    let (code, backends) = live(&plan).await;
    assert_eq!(backends[0][3..], ["name ok", "name ok", "name failed unknown_authority", "name warning name_mismatch"]);
    assert_eq!(code, 1);
}

#[tokio::test]
async fn live_warns_of_a_listeners_address_that_its_certificate_lacks() {
    let addresses = json!(["127.0.0.1:7443", "127.0.0.2:7443", "127.0.0.2:8443", "0.0.0.0:9443"]);
    for plan in [Rig::with(1), Rig::with(1).passthrough()] {
        let outcome = check(&plan.set("listeners.api.address", addresses.clone()), &["--live"]).await.success();
        assert!(
            outcome.says("dials listener api at 127.0.0.2 will refuse") && outcome.says("certSANs"),
            "{outcome:#?}"
        );
        assert!(outcome.says("with 1 warning;"), "{outcome:#?}");
    }

    let certificates = json!([{"cert": "server.crt", "key": "server.key"}, {"cert": "vip.crt", "key": "vip.key"}]);
    let plan = Rig::with(1).set("listeners.api.address", addresses).set("listeners.api.certificates", certificates);
    plan.files.write_pair("vip", &Spec::server(&["127.0.0.2"]).issue());
    assert!(!check(&plan, &["--live"]).await.success().says("warning"));
}

#[tokio::test]
async fn a_copy_that_lies_elsewhere_is_checked_with_the_files_of_its_own_folder() {
    let plan = Rig::with(1);
    let check = async |text: String, flags: &[&str]| {
        plan.files.write("staged/source", text);
        plan.files.apilb(&[&["check", "--config", "staged/source"], flags].concat()).await
    };
    assert_eq!(check(plan.settings.text(), &[]).await.code, Some(2));
    check(plan.settings.text(), &["--base-dir", "."]).await.success();
    let broken = check(format!("wrokers = 1\n{}", plan.settings.text()), &["--base-dir", "."]).await;
    assert!(broken.code == Some(2) && broken.says("staged/source:1"), "{broken:#?}");
}
