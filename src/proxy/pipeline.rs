//! The request pipeline: tower layers between a client's request and a backend's response.
//!
//! | Layer | Job |
//! |---|---|
//! | `admit` | Refuses what is malformed or misdirected, and gives the rest one form |
//! | `identify` | Decides who it is from |
//! | `block` | Refuses a client that an access rule shuts out |
//! | `limit` | Makes it wait, or refuses it, when its client has too much open. A new limit goes here. |
//! | `protect` | Makes a costly read wait its turn, fairly between clients |
//! | `retry` | Picks a backend, and another for as long as that is safe; `forward` makes each attempt, and `search` follows up a 404 |
//!
//! apilb's own requests for a client enter here too, so no rule is written twice and none can be bypassed. A layer
//! waits in the future that `call` returns, since how long depends on the request; `poll_ready` is always ready.

mod admit;
mod block;
mod call;
mod forward;
mod identify;
mod limit;
mod meter;
mod protect;
mod retry;
mod search;

use tower::layer::layer_fn;
use tower::{ServiceBuilder, ServiceExt};

use self::admit::Admit;
use self::block::Block;
pub(crate) use self::call::{Call, Forwarded, Outcome, RelayedBody};
use self::identify::Identify;
use self::limit::Limit;
pub(crate) use self::meter::ReadMeter;
use self::protect::Protect;
use self::retry::Retry;

/// Built once for each worker. Clones share whatever state the layers keep.
#[derive(Clone)]
pub(crate) struct Pipeline(Admit<Identify<Block<Limit<Protect<Retry>>>>>);

impl Default for Pipeline {
    fn default() -> Self {
        Self(
            ServiceBuilder::new()
                .layer(layer_fn(Admit))
                .layer(layer_fn(Identify))
                .layer(layer_fn(Block))
                .layer(layer_fn(Limit))
                .layer(layer_fn(Protect))
                .service(Retry),
        )
    }
}

impl Pipeline {
    pub(crate) fn call(&self, call: Box<Call>) -> impl Future<Output = Outcome> + use<> {
        self.0.clone().oneshot(call)
    }
}
