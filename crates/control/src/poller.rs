//! When a thread that has nothing to do should spin for a moment, before it sleeps.
//!
//! Waking a thread costs as much as a round trip on loopback, and far more in a busy virtual machine.
//! So each event earns some time to spin, and a busy thread saves enough to outlast a short lull.
//! But a spin that finds nothing is waste, and on a shared core it holds up the peer. So each such
//! spin doubles the number of waits that go without one.

use std::time::{Duration, Instant};

/// The most that an event may earn.
pub const POLL_TIME_MAX: Duration = Duration::from_millis(1);
/// How many events' time can be saved up.
const SAVED_EVENTS_MAX: u32 = 20;
const SKIPS_MAX: u32 = 1024;
/// A spin that finds work takes this fraction off the penalty.
const PARDON_DIVISOR: u32 = 16;

/// One thread's spinning.
#[derive(Clone, Copy, Debug)]
pub struct Poller {
    event_time: Duration,
    /// Those since the last spin, and the time that it left.
    events: u32,
    saved: Duration,
    skips: u32,
    /// What `skips` becomes after the next spin in vain.
    penalty: u32,
}

impl Poller {
    /// Each event earns `event_time`. With zero there is no spin.
    pub fn new(event_time: Duration) -> Self {
        Self { event_time, events: 0, saved: Duration::ZERO, skips: 0, penalty: 0 }
    }

    /// Counts an event.
    #[inline]
    pub fn earn(&mut self) {
        self.events = SAVED_EVENTS_MAX.min(self.events + 1);
    }

    /// Whether this wait should begin with [`Poller::spin`].
    #[inline]
    pub fn is_due(&mut self) -> bool {
        let is_due = self.skips == 0 && !self.event_time.is_zero();
        self.skips = self.skips.saturating_sub(1);
        is_due
    }

    /// Calls `look` until it finds something, or the time is used up.
    #[inline]
    pub fn spin<T>(&mut self, look: impl FnMut() -> Option<T>) -> Option<T> {
        let started = Instant::now();
        self.spin_by(|| started.elapsed(), look)
    }

    #[inline]
    fn spin_by<T>(
        &mut self,
        elapsed: impl Fn() -> Duration,
        mut look: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        if let found @ Some(_) = look() {
            return found;
        }
        let earned = self.event_time * std::mem::take(&mut self.events);
        let time = (self.saved + earned).min(self.event_time * SAVED_EVENTS_MAX);
        // The clock is read before the look, so that a spin that was preempted is one in vain.
        while let Some(left) = time.checked_sub(elapsed()) {
            if let found @ Some(_) = look() {
                self.saved = left;
                self.penalty -= self.penalty.div_ceil(PARDON_DIVISOR);
                return found;
            }
        }
        self.saved = Duration::ZERO;
        (self.skips, self.penalty) = (self.penalty, (2 * self.penalty + 2).min(SKIPS_MAX));
        None
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const WAITS: u64 = 100_000;

    /// The share of waits that end in a sleep, and of their time that is spent spinning, if each
    /// follows one event and lasts `gap` microseconds.
    fn shares(event_us: u64, gap: impl Fn(u64) -> u64) -> (f64, f64) {
        let (mut poller, spun) = (Poller::new(Duration::from_micros(event_us)), Cell::new(0));
        let sleeps = (0..WAITS).filter(|&wait| {
            let start = spun.get();
            let elapsed = || Duration::from_micros(spun.get() - start);
            let look = || (spun.replace(spun.get() + 1) + 1 - start >= gap(wait)).then_some(());
            poller.earn();
            !poller.is_due() || poller.spin_by(elapsed, look).is_none()
        });
        let sleeps = sleeps.count() as f64 / WAITS as f64;
        (sleeps, spun.get() as f64 / (0..WAITS).map(gap).sum::<u64>() as f64)
    }

    #[test]
    fn a_heavy_load_is_polled_through_its_lulls() {
        assert_eq!(shares(50, |wait| if wait % 100 == 99 { 900 } else { 20 }).0, 0.0);
        assert!(shares(50, |wait| if wait % 100 == 99 { 5000 } else { 20 }).0 < 0.011);
        assert!(shares(50, |wait| if wait < WAITS / 2 { 5000 } else { 20 }).0 < 0.52);
    }

    #[test]
    fn a_light_load_is_hardly_polled() {
        assert!(shares(50, |_| 200).1 < 0.01);
        assert!(shares(50, |wait| if wait % 2 == 0 { 20 } else { 5000 }).1 < 0.01);
        assert_eq!(shares(0, |_| 20), (1.0, 0.0));
    }
}
