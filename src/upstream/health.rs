//! Health checks. `probe` asks a backend, `state` decides what follows, and `pace` when to ask again.

mod liveness;
pub(super) mod pace;
mod probe;
mod state;

pub(super) use self::probe::Prober;
pub(super) use self::state::HealthTracker;
