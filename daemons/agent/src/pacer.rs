//! When to evict, and how much. It does no I/O and reads no clock. All sizes are in pages.
//!
//! The policy can choose victims only if the cgroup is kept a little below its limit, and that
//! headroom is lost cache. So none is kept until the kernel has had to reclaim, it grows only while
//! the kernel still gets in first, and it is given back when the working set fits.

use crate::fit::Fit;
use crate::room::Free;

/// Headroom starts at, and stays between, these shares of the size.
const HEADROOM_START_SHARE: u64 = 128;
const HEADROOM_MIN_SHARE: u64 = 512;
const HEADROOM_MAX_SHARE: u64 = 64;
/// A small cgroup may have this share instead, up to a few windows of readahead.
const SMALL_HEADROOM_MAX_SHARE: u64 = 16;
const SMALL_HEADROOM_PAGES_MAX: u64 = 2048;
const HEADROOM_PAGES_MIN: u64 = 128;
const HEADROOM_PAGES_MAX: u64 = 65_536;
/// The most that is evicted beyond what is needed, and the most in one round.
const BATCH_PAGES_MAX: u64 = 512;
const ROUND_PAGES_MAX: u64 = 8192;
/// Headroom is judged each time that this many times as much has been evicted. It grows if the
/// kernel's share was above the percentage, and shrinks after so many windows when it was not.
const WINDOW_HEADROOMS: u64 = 4;
const KERNEL_PERCENT_MAX: u64 = 2;
const CALM_WINDOWS: u32 = 8;
/// The kernel gets a turn when this share of the size is memory that only it can reclaim.
const UNSTEERED_SHARE: u64 = 8;
/// A turn lasts until it has taken this share. After one that freed none of that memory, the policy
/// makes this many times as many evictions before the next.
const TURN_SHARE: u64 = 64;
const TURNS_APART: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Until the kernel has to reclaim.
    Waiting,
    Steering,
    KernelsTurn {
        left: u64,
    },
}

pub(crate) struct Pacer {
    size: u64,
    phase: Phase,
    headroom: u64,
    /// Evictions in this window, by the policy and by the kernel.
    chosen: u64,
    reclaimed: u64,
    calm_windows: u32,
    pub(crate) fit: Fit,
    /// Whether the limit is to be left to the kernel.
    pub(crate) yields: bool,
    /// What only the kernel could reclaim when its last turn began, until that is judged.
    unsteered_before: Option<u64>,
    until_turn: u64,
}

impl Pacer {
    pub(crate) fn new(size: u64) -> Self {
        let mut pacer = Self {
            size,
            phase: Phase::Waiting,
            headroom: (size / HEADROOM_START_SHARE).min(SMALL_HEADROOM_PAGES_MAX),
            chosen: 0,
            reclaimed: 0,
            calm_windows: 0,
            fit: Fit::default(),
            yields: false,
            unsteered_before: None,
            until_turn: 0,
        };
        pacer.resize(size);
        pacer.fit.capacity = size;
        pacer
    }

    pub(crate) fn resize(&mut self, size: u64) {
        let small = (size / SMALL_HEADROOM_MAX_SHARE).clamp(1, SMALL_HEADROOM_PAGES_MAX);
        let most = (size / HEADROOM_MAX_SHARE).clamp(small, HEADROOM_PAGES_MAX);
        let least = (size / HEADROOM_MIN_SHARE).clamp(HEADROOM_PAGES_MIN, SMALL_HEADROOM_PAGES_MAX);
        (self.size, self.headroom) = (size, self.headroom.max(least).min(most));
    }

    /// What is being kept free beneath the limit.
    pub(crate) fn headroom(&self) -> u64 {
        if self.phase == Phase::Waiting { 0 } else { self.headroom }
    }

    /// The cache that steering costs on average, or would.
    pub(crate) fn cost(&self) -> u64 {
        self.headroom + self.batch() / 2
    }

    /// The least that is worth waking for.
    pub(crate) fn batch(&self) -> u64 {
        (self.headroom / 4).clamp(1, BATCH_PAGES_MAX)
    }

    pub(crate) fn note_chosen(&mut self, pages: u64) {
        self.chosen += pages;
        self.until_turn = self.until_turn.saturating_sub(pages);
    }

    pub(crate) fn note_reclaimed(&mut self, pages: u64) {
        match &mut self.phase {
            Phase::KernelsTurn { left } => *left = left.saturating_sub(pages),
            _ => self.reclaimed += pages,
        }
    }

    /// Takes how much memory the kernel could reclaim and the policy could not. While the policy
    /// keeps the kernel from reclaiming, that would stay for ever.
    pub(crate) fn review(&mut self, unsteered: u64) {
        if self.phase != Phase::Steering {
            return;
        }
        let turn = self.size / TURN_SHARE;
        if self.unsteered_before.take().is_some_and(|before| unsteered + turn / 2 > before) {
            self.until_turn = TURNS_APART * turn;
        }
        if self.until_turn == 0 && unsteered > self.size / UNSTEERED_SHARE {
            (self.phase, self.unsteered_before) =
                (Phase::KernelsTurn { left: turn }, Some(unsteered));
        }
    }

    /// How much may be added before anything has to be evicted. Less than none is due now.
    pub(crate) fn slack(&mut self, free: Free) -> i64 {
        self.advance(free);
        let to_limit = free.to_limit.map(|free| match self.phase {
            Phase::Steering => free - self.headroom as i64,
            _ => free.max(0),
        });
        Free { to_limit, ..free }.least()
    }

    /// How much to evict, given a slack of less than none.
    pub(crate) fn round(&self, slack: i64) -> u64 {
        (slack.unsigned_abs() + self.batch()).min(ROUND_PAGES_MAX)
    }

    fn advance(&mut self, free: Free) {
        // Reclaim far from the limit is for the sake of the whole machine, which is not ours to do.
        let is_full = free.to_limit.is_some_and(|free| free < (self.size / UNSTEERED_SHARE) as i64);
        match self.phase {
            _ if self.fit.fits() || self.yields => self.phase = Phase::Waiting,
            Phase::Waiting if self.reclaimed > 0 && is_full => self.phase = Phase::Steering,
            Phase::KernelsTurn { left: 0 } => self.phase = Phase::Steering,
            Phase::Steering if !is_full => self.phase = Phase::Waiting,
            Phase::Steering if self.chosen + self.reclaimed < WINDOW_HEADROOMS * self.headroom => {
                return;
            }
            Phase::Steering => self.adapt(),
            Phase::Waiting | Phase::KernelsTurn { .. } => {}
        }
        (self.chosen, self.reclaimed) = (0, 0);
    }

    fn adapt(&mut self) {
        self.calm_windows += 1;
        if self.reclaimed * 100 > (self.chosen + self.reclaimed) * KERNEL_PERCENT_MAX {
            (self.headroom, self.calm_windows) = (self.headroom * 3 / 2, 0);
        } else if self.calm_windows == CALM_WINDOWS {
            (self.headroom, self.calm_windows) = (self.headroom * 7 / 8, 0);
        }
        self.resize(self.size);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use downstack_policy::eviction::Key;

    use super::*;
    use crate::cache::PageSet;

    const SIZE: u64 = 32_768;

    /// A cgroup whose policy and whose kernel both evict the oldest page.
    struct Model {
        pacer: Pacer,
        queue: VecDeque<Key>,
        pages: PageSet,
        /// Misses, the policy's evictions and the kernel's.
        counts: [u64; 3],
    }

    impl Model {
        fn new() -> Self {
            let (queue, pages) = Default::default();
            Self { pacer: Pacer::new(SIZE), queue, pages, counts: [0; 3] }
        }

        fn evict(&mut self, by: usize) {
            let key = self.queue.pop_front().unwrap();
            self.counts[by] += self.pages.remove(key, 1);
        }

        /// Reads a file `passes` times. The agent runs after every `delay` misses.
        fn scan(&mut self, file: u32, pages: u64, passes: u64, delay: u64) -> [u64; 3] {
            for key in (0..pages * passes).map(|at| Key { file, page: at % pages }) {
                if self.pages.has_all(key, 1) {
                    self.pacer.fit.note_used(key, 1);
                    continue;
                }
                if self.pages.len() == SIZE {
                    self.evict(2);
                    self.pacer.note_reclaimed(1);
                }
                self.counts[0] += self.pages.insert(key, 1);
                self.queue.push_back(key);
                self.pacer.fit.note_added(key, 1);
                if self.counts[0].is_multiple_of(delay) {
                    let to_limit = Some((SIZE - self.pages.len()) as i64);
                    let slack = self.pacer.slack(Free { to_limit, to_budget: None });
                    for _ in (0..self.pacer.round(slack)).filter(|_| slack < 0) {
                        self.evict(1);
                        self.pacer.note_chosen(1);
                    }
                }
            }
            std::mem::take(&mut self.counts)
        }
    }

    #[test]
    fn what_just_fits_is_left_alone_even_after_pressure() {
        let mut model = Model::new();
        assert_eq!(model.scan(0, SIZE, 3, 1), [SIZE, 0, 0]);
        model.scan(1, SIZE - 10, 5, 1);
        assert_eq!(model.scan(1, SIZE - 10, 3, 1), [0, 0, 0]);
    }

    #[test]
    fn headroom_follows_the_agents_delay_within_its_bounds() {
        let mut model = Model::new();
        for (delay, bounds) in [(1000, 750..=2048), (5000, 2048..=2048), (10, 128..=128)] {
            model.scan(0, 2 * SIZE, 20, delay);
            assert!(bounds.contains(&model.pacer.headroom()), "{}", model.pacer.headroom());
            let [_, policy, kernel] = model.scan(0, 2 * SIZE, 4, delay);
            assert_eq!(kernel * 50 < policy, delay < 2048, "{delay}: {policy}, {kernel}");
        }
    }

    #[test]
    fn the_kernel_keeps_getting_turns_only_while_they_help() {
        let mut model = Model::new();
        model.scan(0, 2 * SIZE, 1, 1);
        let mut kernels_part = |unsteered| {
            model.pacer.review(unsteered);
            model.scan(0, 2 * SIZE, 1, 1)[2]
        };
        let parts = [SIZE / 16, SIZE / 2, SIZE / 3, SIZE / 3].map(&mut kernels_part);
        assert_eq!(parts, [0, SIZE / TURN_SHARE, SIZE / TURN_SHARE, 0]);
    }
}
