//! Keeps the kernel from queuing megabytes of a passthrough upload that its pod reads slowly.
//!
//! kubectl's pings wait behind that queue, and it gives up after a minute with no answer. The queue fills within
//! milliseconds of a stall, so the limits must be there beforehand. They cost CPU in a fast upload, and are then lifted.

use std::time::{Duration, Instant};

/// More than all the buffers between here and a pod, which take the start of even a slow upload at full speed.
const SAMPLE_BYTES: u64 = 64 << 20;
/// An upload that passes a sample within this time keeps up.
const SAMPLE_TIME: Duration = Duration::from_secs(2);
/// A fixed receive buffer passes its size once in each round trip. It is sized for at least this many bytes a second.
const MIN_RATE: f64 = 64e6;
/// A smaller receive buffer would only cost wake-ups.
const MIN_UNREAD: usize = 256 << 10;
/// A client that needs more is far away. The kernel sizes its buffer, as it would in the apiserver.
const MAX_UNREAD: usize = 1 << 20;

/// Decides from one connection's progress. It does no I/O.
pub(super) struct UploadLimit {
    phase: Phase,
    /// When the present sample began, and the bytes that the backend had by then.
    sample: (Instant, u64),
}

#[derive(Clone, Copy)]
enum Phase {
    /// This and `Answered` hold the largest receive buffer that may be fixed.
    Unanswered(usize),
    /// The backend's first answer has gone to the client, at the sample's start. In TLS the client waits for that.
    Answered(usize),
    /// With the bytes that the client's receive buffer needs, by the handshake's round trip.
    Near(usize),
    Far,
    Fixed,
    Lifted,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Change {
    /// Fix the client's receive buffer at this size.
    FixUnread(usize),
    Lift {
        unread_is_fixed: bool,
    },
}

impl UploadLimit {
    /// `max_unread` is the largest receive buffer that the host lets us fix.
    pub(super) fn new(now: Instant, max_unread: usize) -> Self {
        Self { phase: Phase::Unanswered(max_unread.min(MAX_UNREAD)), sample: (now, 0) }
    }

    /// For a client on this host, whose handshake tells only how busy the host is.
    pub(super) fn on_loopback(now: Instant) -> Self {
        Self { phase: Phase::Near(0), sample: (now, 0) }
    }

    /// Takes the totals passed on, and whether bytes wait for the backend. `now` is seldom called.
    pub(super) fn observe(
        &mut self,
        (to_backend, to_client): (u64, u64),
        is_backlogged: bool,
        now: impl Fn() -> Instant,
    ) -> Option<Change> {
        let (began, sampled) = (self.sample.0, to_backend - self.sample.1);
        match self.phase {
            Phase::Unanswered(max) if to_client > 0 => {
                (self.phase, self.sample) = (Phase::Answered(max), (now(), to_backend))
            }
            Phase::Answered(max) if sampled > 0 => {
                let needed = ((now() - began).as_secs_f64() * MIN_RATE) as usize;
                self.phase = if needed <= max { Phase::Near(needed) } else { Phase::Far };
            }
            Phase::Near(needed) if is_backlogged => {
                self.phase = Phase::Fixed;
                return Some(Change::FixUnread(needed.max(MIN_UNREAD)));
            }
            phase @ (Phase::Near(_) | Phase::Far | Phase::Fixed) if sampled >= SAMPLE_BYTES => {
                self.sample = (now(), to_backend);
                if self.sample.0 - began <= SAMPLE_TIME {
                    self.phase = Phase::Lifted;
                    return Some(Change::Lift { unread_is_fixed: matches!(phase, Phase::Fixed) });
                }
            }
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The changes after a handshake with this round trip, and then each step: its time, its MiB, and its backlog.
    fn changes(round_trip_ms: u64, steps: &[(u64, u64, bool)]) -> Vec<Change> {
        let start = Instant::now();
        let mut limit = UploadLimit::new(start, 4 << 20);
        let handshake = [(0, (300, 0), false), (50, (300, 2000), false), (50 + round_trip_ms, (400, 2000), false)];
        let steps = steps.iter().map(|&(ms, mib, backlog)| (ms, (400 + (mib << 20), 2000), backlog));
        let observe = |(ms, bytes, backlog)| limit.observe(bytes, backlog, || start + Duration::from_millis(ms));
        handshake.into_iter().chain(steps).filter_map(observe).collect()
    }

    const FIXED: Change = Change::FixUnread(MIN_UNREAD);

    #[test]
    fn a_slow_upload_keeps_its_limits_though_buffers_take_its_start_at_once() {
        assert_eq!(changes(0, &[(200, 1, true), (300, 40, true), (200_000, 64, true), (700_000, 128, true)]), [FIXED]);
    }

    #[test]
    fn an_upload_that_keeps_up_loses_its_limits_for_good() {
        let late = [(200, 1, true), (60_000, 64, true), (61_000, 128, true), (62_000, 192, true)];
        assert_eq!(changes(0, &late), [FIXED, Change::Lift { unread_is_fixed: true }]);
        assert_eq!(changes(0, &[(500, 64, false), (600, 65, true)]), [Change::Lift { unread_is_fixed: false }]);
    }

    #[test]
    fn a_receive_buffer_fits_the_round_trip_and_a_far_clients_is_left_to_the_kernel() {
        assert_eq!(changes(10, &[(200, 1, true)]), [Change::FixUnread(640_000)]);
        assert_eq!(changes(30, &[(200, 1, true), (9000, 64, true)]), []);
        assert_eq!(UploadLimit::on_loopback(Instant::now()).observe((9, 9), true, Instant::now), Some(FIXED));
    }
}
