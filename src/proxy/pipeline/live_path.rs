//! The live path phase: answers an outer load balancer's health check on the API's own port, which has no credential.

use std::sync::atomic::Ordering::SeqCst;

use super::call::Call;
use crate::proxy::context::Initiator;
use crate::proxy::refusal::Refusal;

pub(super) fn answer(Call { head, context, .. }: &Call) -> Result<(), Refusal> {
    // What apilb asks a backend for itself must reach one, whatever the paths are.
    let is_own = matches!(context.initiator, Initiator::Proxy { .. });
    let is_live_path = context.conn.binding().routing.listener.live_paths.contains(head.uri.path());
    if is_own || !is_live_path {
        return Ok(());
    }
    Err(Refusal::LivePath { is_live: context.conn.listener().is_live.load(SeqCst) })
}
