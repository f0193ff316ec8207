//! Turns the probes' reports of reads and faults into pages that were each used once.
//!
//! The kernel reports a read once for each batch of folios, every time with all that remains. So
//! a long read is held back until its thread's next report shows how far the batch went.

use std::ops::Range;

use downstack_probes::abi::{Kind, Record};
use rustc_hash::FxHashMap;

/// A batch has up to this many folios, so a read of no more pages is passed on at once.
const BATCH_FOLIOS: u64 = 31;
const THREADS_MAX: usize = 4096;

#[derive(Default)]
pub(crate) struct Reads {
    threads: FxHashMap<u32, Last>,
}

/// A thread's last report.
#[derive(Default)]
struct Last {
    record: Record,
    pages: Range<u64>,
    /// Those that have not been passed on.
    held: Range<u64>,
    is_fresh: bool,
}

impl Reads {
    /// `used` gets a record, for its file and thread, and the pages.
    pub(crate) fn note(&mut self, record: &Record, mut used: impl FnMut(&Record, Range<u64>)) {
        if self.threads.len() >= THREADS_MAX {
            self.release(true, &mut used);
            self.threads.clear();
        }
        let last = self.threads.entry(record.thread).or_default();
        let mut pass_on = |record: &Record, pages: Range<u64>| {
            if !pages.is_empty() {
                used(record, pages);
            }
        };
        let mut pages = record.page..record.page.saturating_add(record.pages());
        let is_alike = last.record.inode == record.inode && last.record.kind() == record.kind();
        let before = if is_alike { last.pages.clone() } else { 0..0 };
        let mut held = std::mem::take(&mut last.held);
        let mut new = pages.clone();
        if record.kind() == Kind::Mapped && pages.start < before.end && before.start < pages.end {
            // A fault that misses is reported with those around it, before or after.
            pass_on(record, pages.start..before.start);
            new.start = before.end;
            pages = pages.start.min(before.start)..pages.end.max(before.end);
        } else if pages.end == before.end && pages.start > before.start {
            new.start = if held.is_empty() { new.end } else { new.start };
            held.end = held.end.min(pages.start);
        } else if pages.start + 1 == before.end {
            // Reads of less than a page, one after another, are one use of it.
            new.start += 1;
        }
        pass_on(&last.record, held);
        if record.kind() == Kind::Mapped || new.end.saturating_sub(new.start) <= BATCH_FOLIOS {
            pass_on(record, std::mem::take(&mut new));
        }
        *last = Last { record: *record, pages, held: new, is_fresh: true };
    }

    /// Passes on what has been held since the last call, or with `all`, everything.
    pub(crate) fn release(&mut self, all: bool, mut used: impl FnMut(&Record, Range<u64>)) {
        for last in self.threads.values_mut() {
            if (!std::mem::take(&mut last.is_fresh) || all) && !last.held.is_empty() {
                used(&last.record, std::mem::take(&mut last.held));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn used(kind: Kind, reports: &[(u64, u64)]) -> Vec<(u64, u64)> {
        let (mut reads, mut used) = (Reads::default(), Vec::new());
        for &(page, end) in reports {
            let record =
                Record { page, what: Record::pack(kind, 0, end - page), ..Record::default() };
            reads.note(&record, |_, pages| used.push((pages.start, pages.end)));
        }
        reads.release(true, |_, pages| used.push((pages.start, pages.end)));
        used
    }

    #[test]
    fn a_long_read_counts_once_and_batch_by_batch() {
        let twice = [(0, 100), (31, 100), (62, 100), (93, 100), (0, 100)];
        assert_eq!(used(Kind::Read, &twice), [(0, 31), (31, 62), (62, 93), (93, 100), (0, 100)]);
        assert_eq!(used(Kind::Read, &[(0, 8), (4, 8), (8, 9)]), [(0, 8), (8, 9)]);
    }

    #[test]
    fn a_page_that_is_read_in_parts_counts_once() {
        let parts = [(0, 1), (0, 1), (0, 2), (1, 3), (7, 8), (2, 3)];
        assert_eq!(used(Kind::Read, &parts), [(0, 1), (1, 2), (2, 3), (7, 8), (2, 3)]);
    }

    #[test]
    fn a_fault_and_those_around_it_count_once() {
        let faults = [(3, 4), (0, 16), (9, 10), (16, 32)];
        assert_eq!(used(Kind::Mapped, &faults), [(3, 4), (0, 3), (4, 16), (16, 32)]);
    }
}
