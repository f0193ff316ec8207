//! Notices a working set that fits, which is where a policy can only lose to the kernel.
//!
//! An era lasts until more distinct pages have been used than the cache can hold. LRU never misses
//! a page twice in one era. So when nearly all of a policy's misses are of pages that the era has
//! used already, they are the fault of its headroom or of the stale pages that it keeps.

use downstack_policy::eviction::Key;

use crate::cache::PageSet;

/// Misses are judged each time that they come to this share of the capacity.
const WINDOW_SHARE: u64 = 16;
const NEEDLESS_PERCENT: u64 = 90;
/// The kernel charges memory in batches, so the capacity is known only to about this many pages.
const CAPACITY_SLACK_PAGES: u64 = 128;

#[derive(Default)]
pub(crate) struct Fit {
    pub(crate) capacity: u64,
    used: PageSet,
    missed: u64,
    needless: u64,
    fits: bool,
}

impl Fit {
    /// Once true, it stays so until the era ends.
    pub(crate) fn fits(&self) -> bool {
        self.fits
    }

    /// Says how many of the pages are new to the era.
    pub(crate) fn note_used(&mut self, first: Key, pages: u64) -> u64 {
        let new = self.used.insert(first, pages);
        if self.used.len() > self.capacity + CAPACITY_SLACK_PAGES {
            self.used.clear();
            self.fits = false;
        }
        new
    }

    pub(crate) fn note_added(&mut self, first: Key, pages: u64) {
        self.needless += pages - self.note_used(first, pages);
        self.missed += pages;
        if self.missed > self.capacity / WINDOW_SHARE {
            self.fits |= self.needless * 100 >= self.missed * NEEDLESS_PERCENT;
            (self.missed, self.needless) = (0, 0);
        }
    }
}
