//! Notices page cache that the agent cannot evict, whatever the cause. It does no I/O and reads no
//! clock. All sizes are in pages.
//!
//! The kernel says how much unmapped page cache a cgroup has. What a survey has not found of that is
//! out of reach: a block device's, a filesystem's metadata, or files that cannot be opened by inode.

/// Less than this share of the cgroup's size may be no more than statistics that lag.
const NOISE_SHARE: u64 = 32;
/// Evictions do not work if they were due at so many reviews in a row, and nothing went.
const FRUITLESS_REVIEWS_MAX: u32 = 3;

#[derive(Default)]
pub(crate) struct Reach {
    /// What was out of reach at both of the last two reviews. A survey lies between them.
    unreachable: u64,
    last_gap: u64,
    /// Whether there was something to evict, when that was last asked.
    pub(crate) is_due: bool,
    last_evicted: u64,
    fruitless_reviews: u32,
}

impl Reach {
    /// `gap` is the unmapped page cache that the agent does not know, and `evicted` all that has
    /// gone at the policy's word.
    pub(crate) fn review(&mut self, size: u64, gap: u64, evicted: u64) {
        let lasting = gap.min(self.last_gap);
        self.unreachable = if lasting > size / NOISE_SHARE { lasting } else { 0 };
        self.last_gap = gap;
        if self.is_due && evicted == self.last_evicted {
            self.fruitless_reviews = self.fruitless_reviews.saturating_add(1);
        } else {
            self.fruitless_reviews = 0;
        }
        self.last_evicted = evicted;
    }

    pub(crate) fn unreachable(&self) -> u64 {
        self.unreachable
    }

    pub(crate) fn is_fruitless(&self) -> bool {
        self.fruitless_reviews >= FRUITLESS_REVIEWS_MAX
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gap_that_lasts_is_out_of_reach() {
        let mut reach = Reach::default();
        let seen = [900, 0, 500, 800, 800, 20, 20].map(|gap| {
            reach.review(1000, gap, 0);
            reach.unreachable()
        });
        assert_eq!(seen, [0, 0, 0, 500, 800, 0, 0]);
    }

    #[test]
    fn evictions_are_fruitless_while_they_are_due_and_nothing_goes() {
        let mut reach = Reach::default();
        let reviews = [(false, 0), (true, 0), (true, 0), (true, 0), (true, 7), (false, 7)];
        let seen = reviews.map(|(is_due, evicted)| {
            reach.is_due = is_due;
            reach.review(1000, 0, evicted);
            reach.is_fruitless()
        });
        assert_eq!(seen, [false, false, false, true, false, false]);
    }
}
