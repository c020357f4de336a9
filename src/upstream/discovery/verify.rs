//! Keeps traffic from a discovered address until the process there has shown that it is an apiserver of this cluster.
//!
//! A certificate does not show that alone: an apilb serves the apiserver's, or passes the handshake on to one. Two
//! instances that took each other for apiservers would send a request round for ever.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::credential;
use crate::failure::{Cause, Failure};
use crate::upstream::backend::{Backend, Verification};
use crate::upstream::dial::Dialer;
use crate::upstream::observation::{Observation, ProbeResult};
use crate::upstream::pool::Pool;
use crate::upstream::session::ProbeTarget;

/// Offered beside HTTP/1.1. An apiserver ignores it, and an apilb in either mode refuses the handshake, also behind NAT
/// or a TCP load balancer. Instances of different versions meet, so it never changes.
pub(crate) const LOOP_CHECK_ALPN: &str = "apilb-loop-check";
const TIMEOUT: Duration = Duration::from_secs(5);

/// Follows each probe. An answer from an address that does not pass is turned into a failure.
pub(in crate::upstream) async fn verify_if_new(pool: &Pool, backend: &Backend, probe: ProbeResult) -> ProbeResult {
    let before = backend.status().verification;
    if before == Verification::NotNeeded || before == Verification::Passed && !may_have_changed_hands(&probe) {
        return probe;
    }
    let outcome = if probe.observation.is_answer() || probe.observation == Observation::Failed {
        verify(pool, backend).await.map_err(|(verification, why)| (verification, Some(why)))
    } else {
        Err((Verification::Pending, None))
    };
    let (verification, why) = outcome.err().unwrap_or((Verification::Passed, None));
    pool.update(backend, |status| status.verification = verification);
    match why {
        Some(reason) => ProbeResult { observation: Observation::Failed, reason, ..probe },
        None => probe,
    }
}

/// Mere silence or slowness leaves an address verified, so that it is still tried when no backend is ready.
fn may_have_changed_hands(probe: &ProbeResult) -> bool {
    match probe.observation {
        _ if probe.lost_connection => true,
        Observation::PortClosed => true,
        Observation::Failed => probe.failed_handshake.is_some(),
        Observation::Silent | Observation::NotAsked => false,
        _ => !probe.is_same_process,
    }
}

async fn verify(pool: &Pool, backend: &Backend) -> Result<(), (Verification, String)> {
    let unverified =
        |why: &dyn std::fmt::Display| (Verification::Pending, format!("discovered, but not verified: {why}"));
    let settings = Arc::clone(&pool.settings());
    let roots = match credential::roots(&settings.config).await {
        Ok(roots) => pool.discovery_roots.lock().insert(roots).clone(),
        // `kubeadm reset` removes the kubeconfig, and the node then joins again through us.
        Err(problem) => pool.discovery_roots.lock().clone().ok_or_else(|| unverified(&problem))?,
    };
    let dialer = Dialer::new(Some(&roots), None, &[b"http/1.1", LOOP_CHECK_ALPN.as_bytes()]);
    let target = ProbeTarget { name: backend.name.clone(), address: backend.address };
    match timeout(TIMEOUT, target.connect_tls(&settings, &dialer)).await {
        Ok(Ok(mut stream)) => {
            let _ = timeout(TIMEOUT, stream.shutdown()).await;
            Ok(())
        }
        Ok(Err(Failure::Handshake(failure))) if failure.cause == Cause::NoSharedAlpn => {
            Err((Verification::IsApilb, "discovered, but it leads to an apilb, and could make a loop".into()))
        }
        Ok(Err(failure)) => Err(unverified(&failure)),
        Err(_) => Err(unverified(&format_args!("no handshake in {TIMEOUT:?}"))),
    }
}
