//! A request's way from a client to a backend's response. `serve` names the phases in order, and each has a file.
//!
//! apilb's own requests for a client take the same way, so no rule is written twice and none can be bypassed.

mod block;
mod call;
mod forward;
mod identify;
mod limit;
mod live_path;
mod name;
mod not_here;
mod protect;
mod retry;
mod validate;

use std::task::{Context, Poll};

use tower::{Service, ServiceExt};

use self::call::PendingOutcome;
pub(crate) use self::call::{Call, Forwarded, Outcome, RelayedBody};
use self::identify::AuthContext;
use self::retry::Attempts;
use super::refusal::Refusal;

async fn serve(mut call: Box<Call>) -> Outcome {
    validate::normalize(&mut call)?;
    let call = &*call;
    live_path::answer(call)?;
    let mut auth = AuthContext::of(call)?;
    if block::needs_name(call, &auth) {
        Box::pin(name::wait(call, Pipeline)).await;
        auth = AuthContext::of(call)?;
    }
    block::check(call, &auth)?;
    let _turn = limit::wait_for_turn(call, &mut auth).await?;
    let mut attempts = Attempts::default();
    loop {
        auth.refresh(call)?;
        let outcome = match protect::place(call, &mut auth, attempts.hints(call), Pipeline).await? {
            Some(placed) => {
                attempts.note_start(call, placed.backend());
                let answer = forward::attempt(call, &auth, placed).await;
                name::note_answer(call, &auth, answer.forwarded(), Pipeline);
                attempts.judge(call, &auth, answer, Pipeline).await
            }
            None => Box::pin(attempts.without_backend(call)).await,
        };
        if let Some(outcome) = outcome {
            return outcome;
        }
    }
}

#[derive(Clone)]
pub(crate) struct Pipeline;

impl Pipeline {
    pub(crate) fn call(&self, call: Box<Call>) -> impl Future<Output = Outcome> + use<> {
        Self.oneshot(call)
    }
}

impl Service<Box<Call>> for Pipeline {
    type Response = Forwarded;
    type Error = Refusal;
    type Future = PendingOutcome;

    /// Always ready: how long a request waits depends on the request.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: Box<Call>) -> PendingOutcome {
        Box::pin(block::unless_denied(call.context.clone(), move || serve(call)))
    }
}
