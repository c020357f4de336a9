//! Gathers the pieces of a large list or a busy log, so that many leave in one write.
//!
//! An apiserver sends a list object by object and a log line by line, and a write costs much the same whatever its size.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::net::body::{BodySource, Chunk, Cut, Polled};

/// The longest that a piece waits. A body's end never does.
const INTERVAL: Duration = Duration::from_millis(10);
/// A body is busy once it has sent this much in one interval, which is far more than anybody reads. No other waits.
pub(super) const BUSY_BYTES: usize = 16 * 1024;
/// With one more piece, this about fills the largest write of net/batch.rs.
const FULL_BYTES: usize = 80 * 1024;
/// Fewer than the queue of net/sender.rs takes.
const FULL_PIECES: usize = 32;

pub(super) struct Gatherer {
    interval_ends: Instant,
    /// What has come in the interval before the present one, and in that.
    volumes: [usize; 2],
    held: VecDeque<Bytes>,
    held_bytes: usize,
    /// What is held goes out, and nothing is added until it has.
    is_releasing: bool,
    /// What comes after the pieces that are held.
    end: Option<Result<Chunk, Cut>>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Gatherer {
    pub(super) fn new() -> Self {
        let (interval_ends, held) = (Instant::now(), VecDeque::new());
        Self { interval_ends, volumes: [0; 2], held, held_bytes: 0, is_releasing: false, end: None, timer: None }
    }

    pub(super) fn poll_chunk(&mut self, body: &mut impl BodySource, cx: &mut Context<'_>) -> Polled {
        while !self.is_releasing && self.end.is_none() {
            match body.poll_chunk(cx) {
                Poll::Ready(Ok(Chunk::Data(piece))) => {
                    let is_busy = self.is_busy(piece.len());
                    self.held_bytes += piece.len();
                    self.held.push_back(piece);
                    self.is_releasing = !is_busy || self.held_bytes >= FULL_BYTES || self.held.len() >= FULL_PIECES;
                }
                Poll::Ready(end) => self.end = Some(end),
                Poll::Pending if self.held.is_empty() => return Poll::Pending,
                Poll::Pending => {
                    ready!(
                        self.timer.get_or_insert_with(|| Box::pin(sleep_until(self.interval_ends))).as_mut().poll(cx)
                    );
                    (self.timer, self.is_releasing) = (None, true);
                }
            }
        }
        let Some(piece) = self.held.pop_front() else { return Poll::Ready(self.end.take().unwrap_or(Err(Cut))) };
        (self.held_bytes, self.is_releasing) = (self.held_bytes - piece.len(), !self.held.is_empty());
        Poll::Ready(Ok(Chunk::Data(piece)))
    }

    /// As `BodySource::is_end`, for the body that it gathers.
    pub(super) fn is_end(&self, body: &impl BodySource) -> bool {
        self.held.is_empty() && self.end.as_ref().map_or_else(|| body.is_end(), |end| matches!(end, Ok(Chunk::End)))
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// Counts a piece, and says whether the body was busy before it.
    fn is_busy(&mut self, bytes: usize) -> bool {
        let now = Instant::now();
        if now >= self.interval_ends {
            self.volumes = [if now < self.interval_ends + INTERVAL { self.volumes[1] } else { 0 }, 0];
            self.interval_ends = now + INTERVAL;
        }
        let is_busy = self.volumes.iter().any(|volume| *volume >= BUSY_BYTES);
        self.volumes[1] += bytes;
        is_busy
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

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

    /// Sends pieces after their pauses. Returns in how many turns the client got them, and the longest that a byte waited.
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
            poll_fn(|cx| {
                let (now, before) = (Instant::now(), got.len());
                let mut polled = gatherer.poll_chunk(&mut log, cx);
                while let Poll::Ready(Ok(Chunk::Data(piece))) = polled {
                    got.extend(piece.iter().map(|byte| (*byte, now)));
                    polled = gatherer.poll_chunk(&mut log, cx);
                }
                count += usize::from(got.len() > before);
                polled.map(drop)
            })
            .await;
            (got, count)
        };
        let (sent, (got, count)) = tokio::join!(send, receive);
        assert!(sent.iter().map(|byte| byte.0).eq(got.iter().map(|byte| byte.0)));
        (count, sent.iter().zip(got).map(|(sent, got)| got.1 - sent.1).max().unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn a_quiet_log_never_waits_and_a_busy_one_leaves_in_few_writes() {
        assert_eq!(carry(vec![(Duration::from_millis(1), 1000); 100]).await, (100, Duration::ZERO));
        assert!(carry(vec![(Duration::ZERO, 1000); 500]).await.0 < 40);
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
