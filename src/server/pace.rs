//! Lets messages gather while a worker would otherwise wake for each one, as a network card holds back its interrupts.
//!
//! Going to sleep and being woken costs about as much as relaying a small message. So a worker whose turns come closer
//! than `SPACING` naps between them, for as long as that makes its turns fuller. For one client that waits for
//! each answer nothing gathers, so it tries ever more seldom.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use tokio::runtime::Builder;

/// The kernel's timer slack adds 50 µs to a nap.
const SPACING: Duration = Duration::from_micros(100);
/// Turns that are judged together.
const WINDOW: u32 = 16;
/// Windows between two tries at napping, which doubles with each try that gains nothing.
const LONGEST_REST: u32 = 512;
/// Windows until the work of a turn without naps is measured again, since messages may have become dearer.
const LONGEST_SPELL: u32 = 32;

thread_local! {
    static PACE: RefCell<Pace> = RefCell::new(Pace::new(Instant::now()));
}

pub fn install(builder: &mut Builder) -> &mut Builder {
    builder
        .on_thread_unpark(|| PACE.with_borrow_mut(|pace| pace.woke = Instant::now()))
        .on_thread_park(|| std::thread::sleep(PACE.with_borrow_mut(|pace| pace.end_turn(Instant::now()))))
}

struct Pace {
    woke: Instant,
    window: Window,
    mode: Mode,
    next_rest: u32,
}

struct Window {
    began: Instant,
    turns: u32,
    work: Duration,
}

#[derive(Clone, Copy)]
enum Mode {
    /// With the windows that are left of its rest.
    Prompt(u32),
    /// With the work of the last window without naps, and the windows that are left of its spell.
    Napping(Duration, u32),
}

impl Pace {
    fn new(now: Instant) -> Self {
        Self { woke: now, window: Window::new(now), mode: Mode::Prompt(0), next_rest: 1 }
    }

    /// Returns how long to nap.
    fn end_turn(&mut self, now: Instant) -> Duration {
        let work = now - self.woke;
        self.window.work += work;
        self.window.turns += 1;
        if self.window.turns == WINDOW {
            let Window { began, work, .. } = std::mem::replace(&mut self.window, Window::new(now));
            self.judge(now - began, work);
        }
        match self.mode {
            Mode::Prompt(_) => Duration::ZERO,
            Mode::Napping(..) => SPACING.saturating_sub(work),
        }
    }

    fn judge(&mut self, length: Duration, work: Duration) {
        match self.mode {
            Mode::Prompt(0) if length < SPACING * WINDOW => self.mode = Mode::Napping(work, LONGEST_SPELL),
            Mode::Prompt(rest) => self.mode = Mode::Prompt(rest.saturating_sub(1)),
            // Turns that are far apart or long have no naps to thank for their work.
            Mode::Napping(_, left) if left == 0 || length > 3 * SPACING * WINDOW => self.mode = Mode::Prompt(0),
            Mode::Napping(usual, left) if work * 2 >= usual * 3 => {
                (self.mode, self.next_rest) = (Mode::Napping(usual, left - 1), (self.next_rest / 2).max(1));
            }
            Mode::Napping(..) => {
                self.mode = Mode::Prompt(self.next_rest);
                self.next_rest = (self.next_rest * 2).min(LONGEST_REST);
            }
        }
    }
}

impl Window {
    fn new(began: Instant) -> Self {
        Self { began, turns: 0, work: Duration::ZERO }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TURNS: u32 = 100_000;

    /// Runs a worker to which each message is `cost` µs of work. `next` takes the end of a turn, and gives the time of the
    /// next message. Returns the messages and the naps.
    fn simulate(pace: &mut Pace, cost: u64, mut next: impl FnMut(Instant) -> Instant) -> (u32, u32) {
        let (mut now, mut messages, mut naps) = (pace.woke, 0, 0);
        let mut due = next(now);
        for _ in 0..TURNS {
            pace.woke = now.max(due);
            now = pace.woke;
            while due <= pace.woke {
                (now, messages) = (now + Duration::from_micros(cost), messages + 1);
                due = next(now);
            }
            let nap = pace.end_turn(now);
            assert!(nap <= SPACING);
            (now, naps) = (now + nap, naps + u32::from(!nap.is_zero()));
        }
        (messages, naps)
    }

    fn every(micros: u64, mut due: Instant) -> impl FnMut(Instant) -> Instant {
        move |_| {
            due += Duration::from_micros(micros);
            due
        }
    }

    #[test]
    fn dense_messages_share_turns_and_sparse_ones_then_wait_no_more() {
        let mut pace = Pace::new(Instant::now());
        let dense = every(20, pace.woke);
        assert!(simulate(&mut pace, 5, dense).0 > 4 * TURNS);
        let sparse = every(500, pace.woke + Duration::from_secs(1));
        assert!(simulate(&mut pace, 5, sparse).1 <= 2 * WINDOW);
    }

    #[test]
    fn one_client_that_waits_for_each_answer_meets_under_one_nap_in_a_hundred() {
        let mut pace = Pace::new(Instant::now());
        let cheap_and_dense = every(20, pace.woke);
        simulate(&mut pace, 5, cheap_and_dense);
        let (_, naps) = simulate(&mut pace, 15, |answered| answered + Duration::from_micros(15));
        assert!(naps < TURNS / 100, "{naps}");
    }
}
