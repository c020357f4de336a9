//! The limit phase: bounds what one client can have open, by making a request wait or by refusing it.

use tokio::sync::SemaphorePermit;
use tokio::time::{sleep, timeout};

use super::call::Call;
use super::identify::AuthContext;
use crate::k8s::request::Class;
use crate::proxy::context::Initiator;
use crate::proxy::refusal::Refusal;
use crate::proxy::timing::{IMPATIENT_DELAY, TOKEN_GATE_TIMEOUT};
use crate::upstream::connection::Sharing;

/// For all the open requests of one connection. HTTP/2 lets a few bytes on the wire stand for a megabyte of headers.
const MAX_OPEN_HEAD_BYTES: usize = 64 << 20;

/// What a request holds of its connection's limits until its response begins.
#[derive(Default)]
pub(super) struct Turn<'a> {
    _token_gate: Option<SemaphorePermit<'a>>,
    _http1: Option<SemaphorePermit<'a>>,
}

pub(super) async fn wait_for_turn<'a>(call: &'a Call, auth: &mut AuthContext) -> Result<Turn<'a>, Refusal> {
    // A client that uses up its own limits must not hold up the review of its token, and so get past a block.
    if matches!(call.context.initiator, Initiator::Proxy { .. }) && call.context.info.class == Class::Short {
        return Ok(Turn::default());
    }
    let size = call.head_size();
    if call.context.hold_head(size) > MAX_OPEN_HEAD_BYTES.max(2 * size) {
        return Err(Refusal::TooManyHeads);
    }
    match auth.key.sharing {
        Sharing::OneAtATime => return Box::pin(http1_turn(call, auth)).await,
        Sharing::Private(_) if call.context.conn.cancels_too_much() => Box::pin(sleep(IMPATIENT_DELAY)).await,
        _ => {}
    }
    Ok(Turn::default())
}

/// For a request that takes a backend connection to itself.
///
/// A watch would keep that for minutes, and a client that reconnects opens all its watches at once. So with a new token
/// one goes ahead, and the others can share a connection once it has proved the token.
async fn http1_turn<'a>(call: &'a Call, auth: &mut AuthContext) -> Result<Turn<'a>, Refusal> {
    let conn = &call.context.conn;
    let has_new_token = auth.identity.has_unproven_token();
    let mut turn = Turn::default();
    if has_new_token && call.context.info.class == Class::Watch {
        turn._token_gate = timeout(TOKEN_GATE_TIMEOUT, conn.token_gate.acquire()).await.ok().and_then(Result::ok);
    }
    turn._http1 = conn.http1_permits.acquire().await.ok();
    if has_new_token && !auth.identity.has_unproven_token() {
        *auth = AuthContext::of(call)?;
    }
    Ok(if auth.key.sharing == Sharing::OneAtATime { turn } else { Turn::default() })
}
