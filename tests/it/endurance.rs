//! Long and large runs, which `cargo test` leaves out. docs/testing.md has their commands.

mod scale;
mod soak;

fn mib(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
