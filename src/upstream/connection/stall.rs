//! Finds one HTTP/2 connection that has stopped moving though its backend is well, as after a lost NAT entry.
//!
//! Any byte is a sign of life, since a pong can queue behind a large list. A silent backend is for the probes to find.

use std::cell::Cell;
use std::future::pending;

use h2::{Ping, PingPong};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::failure::Failure;
use crate::upstream::backend::{Backend, BackendState};
use crate::upstream::pool::Pool;
use crate::upstream::timing::{STALL_CHECK_INTERVAL, STALL_CLOSE_AFTER, STALL_PING_AFTER, STALL_RETIRE_AFTER};

#[derive(Default)]
pub(crate) struct Stall {
    is_stalled: Cell<bool>,
    /// Told when it stalls, and when a status in its pool changes. Only one worker uses it, unlike the pool's own.
    changed: Notify,
}

impl Stall {
    pub(super) fn is_stalled(&self) -> bool {
        self.is_stalled.get()
    }

    /// Returns when a read had better go elsewhere, with the reason.
    pub(super) async fn until_given_up(&self, pool: &Pool, backend: &Backend) -> Failure {
        loop {
            if pool.has_lost(backend) {
                return Failure::Silent;
            }
            if self.is_stalled() {
                return Failure::Stalled;
            }
            self.changed.notified().await;
        }
    }

    /// Never returns.
    pub(super) async fn follow(&self, pool: &Pool) {
        pool.wait_until(|| {
            self.changed.notify_waiters();
            false
        })
        .await;
    }

    /// Returns when the connection is to be closed. `has_read` says whether bytes have come since its last call.
    pub(super) async fn supervise(&self, mut pings: PingPong, backend: &Backend, has_read: impl Fn() -> bool) {
        let until_read = async || {
            while !has_read() {
                sleep(STALL_CHECK_INTERVAL).await;
            }
        };
        loop {
            let mut heard = Instant::now();
            while heard.elapsed() < STALL_PING_AFTER {
                sleep(STALL_CHECK_INTERVAL).await;
                if has_read() {
                    heard = Instant::now();
                }
            }
            let mut pong = std::pin::pin!(async {
                if pings.ping(Ping::opaque()).await.is_err() {
                    pending().await
                }
            });
            // Only one ping can be on its way, so it is waited for even when other bytes come first.
            loop {
                let has_pong = tokio::select! {
                    biased;
                    () = &mut pong => true,
                    () = until_read() => false,
                    () = self.give_up(backend) => return,
                };
                self.is_stalled.set(false);
                if has_pong {
                    has_read();
                    break;
                }
            }
        }
    }

    async fn give_up(&self, backend: &Backend) {
        sleep(STALL_RETIRE_AFTER).await;
        until_proved_well(backend).await;
        let fix = "look for a firewall, NAT or load balancer on the way that loses connections";
        tracing::warn!(backend = %backend.address, fix, "a connection has stopped moving though its backend answers, and is retired");
        self.is_stalled.set(true);
        self.changed.notify_waiters();
        sleep(STALL_CLOSE_AFTER).await;
        until_proved_well(backend).await;
    }
}

/// Returns when an HTTP/2 connection that had been silent since this call would be retired.
pub(crate) async fn until_suspect(backend: &Backend) {
    sleep(STALL_PING_AFTER + STALL_RETIRE_AFTER).await;
    until_proved_well(backend).await;
}

/// By a probe that starts now. One that has just come back gets time, since TCP resends ever more rarely.
async fn until_proved_well(backend: &Backend) {
    let before = backend.status().since;
    let was_away = || backend.status().since != before && backend.status().since.elapsed() < STALL_CLOSE_AFTER;
    while backend.probed() != BackendState::Ready || !backend.answers_probe().await || was_away() {
        sleep(STALL_CHECK_INTERVAL).await;
    }
    // A backend that has just woken up answers the probe and the ping at the same moment.
    sleep(STALL_CHECK_INTERVAL).await;
}
