//! Carries a watch or a followed log on from another backend, in the same response, with nothing lost or repeated.
//!
//! `stream` decides when to move and what the client gets meanwhile. All that differs between the two kinds is in their
//! `cursor`: `watch` or `log`. Backends are reached through a `source`: `live` is the real one, and the tests put a
//! model in its place. `request` makes a client's request movable.

mod cursor;
mod freshness;
mod gzip;
mod hold;
mod live;
mod log;
mod request;
mod source;
mod stream;
#[cfg(test)]
mod tests;
mod watch;

pub(crate) use request::{LiveLog, LiveWatch, Movable, MovableRequest};
