//! A stand-in's pretended processor, which makes it slow down under many large lists as a real apiserver does.

use std::time::Duration;

use tokio::sync::Mutex;

/// A busy task's turn.
const TIME_SLICE: Duration = Duration::from_millis(10);
/// What it encodes in a turn. Far less than a real core does, so that a flood costs this machine little.
const BYTES_PER_SLICE: u64 = 64 * 1024;

/// One core. Its lock is fair, so the answers that are being encoded take turns.
#[derive(Default)]
pub(crate) struct Cpu(Mutex<()>);

impl Cpu {
    /// A small answer takes no time of its own, but waits one round of the large ones.
    pub(crate) async fn encode(&self, bytes: u64) {
        if bytes < BYTES_PER_SLICE {
            drop(self.0.lock().await);
        }
        for _ in 0..bytes / BYTES_PER_SLICE {
            let _turn = self.0.lock().await;
            tokio::time::sleep(TIME_SLICE).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_small_answer_is_as_slow_as_the_large_ones_are_many() {
        for lists in [0, 2, 30] {
            let (cpu, started) = (Cpu::default(), Instant::now());
            let small = async {
                cpu.encode(100).await;
                started.elapsed()
            };
            let (_, waited) = tokio::join!(biased; join_all((0..lists).map(|_| cpu.encode(1 << 20))), small);
            assert_eq!(waited, TIME_SLICE * lists);
        }
    }
}
