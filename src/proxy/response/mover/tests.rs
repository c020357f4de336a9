//! Drives watches and logs through random faults, on a paused clock, against a model of what the apiservers serve.

mod container;
mod log;
mod store;
mod watch;
mod world;
