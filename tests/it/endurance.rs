//! Long and large runs, which `cargo test` leaves out. docs/endurance.md has their commands and figures.

mod scale;
mod soak;

fn mib(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
