//! `crl`: a revoked certificate is refused, and what it has open ends.

use crate::block::{OpenStreams, status_for};
use crate::support::*;
use serde_json::json;

fn with_list(list: impl AsRef<[u8]>) -> Plan {
    let plan = Rig::with(1).set("pools.api.crl", "ca.crl");
    plan.files.write("ca.crl", list);
    plan
}

#[tokio::test]
async fn a_renewed_list_ends_the_streams_of_whom_it_revokes_also_in_an_old_process() {
    let rig = with_list(pem("X509 CRL", &pki().ca.crl(&[], 1))).start().await;
    let [stolen, renewed] = [(); 2].map(|()| Spec::user("alice").issue());
    let dial = rig.dial().cert(&stolen);
    let in_old_process = OpenStreams::of(&rig, &dial).await;
    rig.control(&["handover"]).await.success();
    let (open, idle) = (OpenStreams::of(&rig, &dial).await, dial.h2().await);
    let mut others = OpenStreams::of(&rig, &rig.dial().cert(&renewed)).await;

    rig.files.write("ca.crl", pki().ca.crl(&[&stolen.chain[0]], 1));
    open.assert_end("has been revoked").await;
    in_old_process.assert_end("has been revoked").await;
    others.assert_go_on().await;
    let resumed = dial.clone().token("token-alice").h1().await;
    assert!(resumed.resumed);
    for client in [&idle, &resumed] {
        let answer = client.get("/api").await;
        assert_eq!(
            (answer.status.as_u16(), &*answer.failure()),
            (401, "apilb: the client certificate has been revoked")
        );
    }
    until("the connection to close, so that a new certificate can be shown", async || idle.is_closed()).await;
}

#[tokio::test]
async fn a_revoked_intermediate_takes_its_users_along_whether_they_send_it_or_not() {
    let (revoked, good) = (pki().ca.intermediate("revoked"), pki().ca.intermediate("good"));
    let below = revoked.intermediate("below");
    let [eve, trudy, alice, mallory] = [&revoked, &below, &good, &good].map(|ca| Spec::user("a").issue_by(ca));
    let bundle = [&pki().ca, &revoked, &below, &good].map(Ca::pem).concat();
    let lists = [pki().ca.crl(&[&revoked.der], 1), good.crl(&[&mallory.chain[0]], 1)];
    let plan = with_list(lists.map(|list| pem("X509 CRL", &list)).concat()).set("pools.api.client_ca", "bundle.crt");
    plan.files.write("bundle.crt", &bundle);
    let rig =
        plan.behave(|backend| backend.config_map.as_mut().unwrap()["client-ca-file"] = json!(bundle)).start().await;
    for (cert, status) in [(eve, 401), (trudy, 401), (mallory, 401), (alice, 200)] {
        for chain in [cert.chain.clone(), cert.chain[..1].to_vec()] {
            assert_eq!(status_for(&rig.dial().cert(&Cert { chain, ..cert.clone() })).await, status);
        }
    }
}

#[tokio::test]
async fn a_list_does_not_revoke_the_same_serial_from_another_ca_of_the_same_name() {
    let next = Ca::new("kubernetes");
    let [old, new] = [&pki().ca, &next].map(|ca| {
        let mut spec = Spec::user("alice");
        spec.params.serial_number = Some(1.into());
        spec.issue_by(ca)
    });
    let (plan, bundle) = (with_list(pki().ca.crl(&[&old.chain[0]], 1)), next.pem() + &pki().ca.pem());
    plan.files.write("ca.crt", &bundle);
    let rig =
        plan.behave(|backend| backend.config_map.as_mut().unwrap()["client-ca-file"] = json!(bundle)).start().await;
    assert_eq!((status_for(&rig.dial().cert(&old)).await, status_for(&rig.dial().cert(&new)).await), (401, 200));
}

#[tokio::test]
async fn an_overdue_list_still_revokes_and_a_broken_one_never_replaces_it() {
    let stolen = Spec::user("alice").issue();
    let list = pki().ca.crl(&[&stolen.chain[0]], -1);
    let rig = with_list(&list).start().await;
    rig.logged(&["was due for an update"]).await;
    assert!(rig.control(&["status"]).await.says("was due for an update"));
    assert!(rig.admin("/metrics").await.1.contains("apilb_crl_next_update_timestamp_seconds{file="));

    rig.files.write("ca.crl", "");
    rig.logged(&["changed certificates cannot be used", "is empty"]).await;
    for (broken, says) in [
        (list[..list.len() - 9].to_vec(), "is neither DER nor PEM"),
        (pem("X509 CRL", &list[..list.len() - 9]).into(), "not a well-formed"),
        (Ca::new("kubernetes").crl(&[], 1), "no CA in client_ca has signed"),
        (pki().ca.pem().into(), "but a certificate"),
    ] {
        rig.files.write("ca.crl", broken);
        let outcome = rig.reload().await;
        assert!(outcome.code == Some(1) && outcome.says(says), "{outcome:?}");
        assert_eq!(status_for(&rig.dial().cert(&stolen)).await, 401);
    }
}
