//! Gathers a busy log's small pieces into large ones, since a write costs much the same whatever its size.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::BytesMut;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::net::body::{BodySource, Chunk, Cut, Polled};

/// The longest that a busy log's text waits.
const INTERVAL: Duration = Duration::from_millis(10);
/// A log is busy once it has sent this much in one interval, which is far more than anybody reads. No other waits.
const BUSY_BYTES: usize = 16 * 1024;
/// With one more piece, this about fills the largest write of net/batch.rs.
const FULL_BYTES: usize = 80 * 1024;

pub(crate) struct Gatherer {
    /// The end of the present interval, and how much has come in it.
    interval: (Instant, usize),
    held: BytesMut,
    /// What comes after the text that is held.
    end: Option<Result<Chunk, Cut>>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Gatherer {
    pub(super) fn new() -> Self {
        Self { interval: (Instant::now(), 0), held: BytesMut::new(), end: None, timer: None }
    }

    pub(super) fn poll_chunk(&mut self, log: &mut impl BodySource, cx: &mut Context<'_>) -> Polled {
        while self.end.is_none() && self.held.len() < FULL_BYTES {
            match log.poll_chunk(cx) {
                Poll::Ready(Ok(Chunk::Data(text))) if self.is_busy(text.len()) || !self.held.is_empty() => {
                    self.held.reserve(if self.held.is_empty() { FULL_BYTES + text.len() } else { 0 });
                    self.held.extend_from_slice(&text);
                }
                Poll::Ready(Ok(Chunk::Data(text))) => return Poll::Ready(Ok(Chunk::Data(text))),
                Poll::Ready(end) => self.end = Some(end),
                Poll::Pending if self.held.is_empty() => return Poll::Pending,
                Poll::Pending => {
                    let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(self.interval.0)));
                    std::task::ready!(timer.as_mut().poll(cx));
                    // A copy, since the budget of a slow reader counts a piece's length and not its room.
                    (self.timer, self.held) = (None, self.held[..].into());
                    break;
                }
            }
        }
        let end = self.end.take_if(|_| self.held.is_empty());
        Poll::Ready(end.unwrap_or_else(|| Ok(Chunk::Data(std::mem::take(&mut self.held).freeze()))))
    }

    pub(super) fn held(&self) -> usize {
        self.held.len()
    }

    /// Counts a piece, and says whether the log was busy before it.
    fn is_busy(&mut self, bytes: usize) -> bool {
        let (now, (ends, so_far)) = (Instant::now(), self.interval);
        self.interval = if now < ends { (ends, so_far + bytes) } else { (now + INTERVAL, bytes) };
        self.interval.1 - bytes >= BUSY_BYTES
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use bytes::Bytes;
    use tokio::sync::mpsc;

    use super::*;

    struct Piped(mpsc::UnboundedReceiver<Bytes>);

    impl BodySource for Piped {
        fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Polled {
            self.0.poll_recv(cx).map(|text| text.map(Chunk::Data).ok_or(Cut))
        }

        fn is_end(&self) -> bool {
            false
        }
    }

    /// Sends pieces after their pauses. Returns how many pieces the client got, and the longest that a byte waited.
    async fn carry(pieces: Vec<(Duration, usize)>) -> (usize, Duration) {
        let (sender, receiver) = mpsc::unbounded_channel();
        let send = async move {
            let mut sent = Vec::new();
            for (number, (pause, size)) in pieces.into_iter().enumerate() {
                if !pause.is_zero() {
                    tokio::time::sleep(pause).await;
                }
                sender.send(vec![number as u8; size].into()).unwrap();
                sent.extend(std::iter::repeat_n((number as u8, Instant::now()), size));
                tokio::task::yield_now().await;
            }
            sent
        };
        let receive = async {
            let (mut gatherer, mut log, mut got, mut count) = (Gatherer::new(), Piped(receiver), Vec::new(), 0);
            while let Ok(Chunk::Data(text)) = poll_fn(|cx| gatherer.poll_chunk(&mut log, cx)).await {
                let now = Instant::now();
                got.extend(text.iter().map(|byte| (*byte, now)));
                count += 1;
            }
            (got, count)
        };
        let (sent, (got, count)) = tokio::join!(send, receive);
        assert!(sent.iter().map(|byte| byte.0).eq(got.iter().map(|byte| byte.0)));
        (count, sent.iter().zip(got).map(|(sent, got)| got.1 - sent.1).max().unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn a_quiet_log_never_waits_and_a_busy_one_leaves_in_large_pieces() {
        assert_eq!(carry(vec![(Duration::from_millis(1), 1000); 100]).await, (100, Duration::ZERO));
        assert!(carry(vec![(Duration::ZERO, 1000); 500]).await.0 < 30);
    }

    #[tokio::test(start_paused = true)]
    async fn all_text_arrives_in_order_before_a_cut_and_none_waits_past_the_interval() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut piece = || (Duration::from_millis(random.u64(..12).pow(2) / 8), random.usize(1..30_000));
            let (_, waited) = carry((0..20).map(|_| piece()).collect()).await;
            assert!(waited <= INTERVAL, "seed {seed}: {waited:?}");
        }
    }
}
