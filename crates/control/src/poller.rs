//! When a thread that has nothing to do should spin for a moment, before it sleeps.
//!
//! Waking a thread costs about as much as a round trip on loopback. But a spin that finds nothing is
//! waste, and on a shared core it holds up the peer. So each such spin doubles the number of waits
//! that go without one, and a light load soon pays for one spin in hundreds of waits.

use std::time::{Duration, Instant};

/// The longest spin that may be asked for.
pub const POLL_TIME_MAX: Duration = Duration::from_millis(10);
const SKIPS_MAX: u32 = 256;

/// One thread's spinning.
#[derive(Clone, Copy, Debug)]
pub struct Poller {
    time: Duration,
    skips: u32,
    /// What `skips` becomes after the next spin in vain.
    penalty: u32,
}

impl Poller {
    /// A spin lasts up to `time`. With zero there is none.
    pub fn new(time: Duration) -> Self {
        Self { time, skips: 0, penalty: 0 }
    }

    /// Whether this wait should begin with [`Poller::spin`].
    #[inline]
    pub fn is_due(&mut self) -> bool {
        let is_due = self.skips == 0 && !self.time.is_zero();
        self.skips = self.skips.saturating_sub(1);
        is_due
    }

    /// Calls `look` until it finds something, or the time is up.
    #[inline]
    pub fn spin<T>(&mut self, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        if let found @ Some(_) = look() {
            return found;
        }
        let started = Instant::now();
        // The clock is read before the look, so that a spin that was preempted is one in vain.
        while started.elapsed() < self.time {
            if let found @ Some(_) = look() {
                self.penalty = self.penalty.saturating_sub(1);
                return found;
            }
        }
        (self.skips, self.penalty) = (self.penalty, (2 * self.penalty + 2).min(SKIPS_MAX));
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 10,000 waits begin with a spin, if work comes during those that are `answered`.
    fn spins(poller: &mut Poller, answered: impl Fn(u32) -> bool) -> u32 {
        (0..10_000).fold(0, |spins, _| {
            if !poller.is_due() {
                return spins;
            }
            let (mut looks, is_answered) = (0.., answered(spins));
            poller.time = if is_answered { Duration::MAX } else { Duration::from_nanos(1) };
            assert_eq!(
                poller.spin(|| looks.next().filter(|&it| is_answered && it > 0)).is_some(),
                is_answered
            );
            spins + 1
        })
    }

    #[test]
    fn it_spins_only_while_that_mostly_pays() {
        let mut poller = Poller::new(POLL_TIME_MAX);
        assert!(spins(&mut poller, |_| false) < 50);
        assert!(spins(&mut poller, |spin| spin % 2 == 0) < 100);
        assert!(spins(&mut poller, |_| true) > 9700);
        assert!(spins(&mut poller, |spin| spin % 10 != 9) > 9900);
        assert_eq!(spins(&mut Poller::new(Duration::ZERO), |_| true), 0);
    }
}
