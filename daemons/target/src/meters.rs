//! Counts. Each worker has its own, so that counting takes no lock and no locked instruction.

use std::sync::atomic::{AtomicU64, Ordering};

use downstack_chain::wire;
use downstack_control::target::Histogram;
use downstack_nvme::command::nvm;

/// Nanoseconds: from 8 µs to 4 s.
pub(crate) type Latencies = Buckets<8000, 21>;
/// Reads: from 1 to 4,096.
pub(crate) type Lengths = Buckets<1, 14>;

/// A number that only one thread adds to, so adding needs no locked instruction.
#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn add(&self, amount: usize) {
        self.0.store(self.0.load(Ordering::Relaxed).wrapping_add(amount as u64), Ordering::Relaxed);
    }
}

/// `N` buckets whose upper bounds double from `FIRST`. The last has none.
#[derive(Debug)]
pub(crate) struct Buckets<const FIRST: u64, const N: usize> {
    counts: [Counter; N],
    sum: Counter,
}

impl<const FIRST: u64, const N: usize> Default for Buckets<FIRST, N> {
    fn default() -> Self {
        Self { counts: std::array::from_fn(|_| Counter::default()), sum: Counter::default() }
    }
}

impl<const FIRST: u64, const N: usize> Buckets<FIRST, N> {
    /// Counts a number, that many times.
    #[inline]
    pub(crate) fn add(&self, number: u64, times: usize) {
        let bucket = u64::BITS - (number.saturating_sub(1) / FIRST).leading_zeros();
        self.counts[(bucket as usize).min(N - 1)].add(times);
        self.sum.add((number as usize).wrapping_mul(times));
    }

    /// Of all the workers'.
    pub(crate) fn total<'a>(each: impl Iterator<Item = &'a Self> + Clone) -> Histogram {
        let counts =
            (0..N).map(|bucket| each.clone().map(|it| it.counts[bucket].get()).sum()).collect();
        Histogram::new(FIRST, counts, each.fold(0, |sum, it| sum.wrapping_add(it.sum.get())))
    }
}

/// The kinds of command that are counted apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Read,
    Write,
    Flush,
    Pushdown,
    Other,
}

impl Kind {
    pub(crate) const NAMES: [&str; 5] = ["read", "write", "flush", "pushdown", "other"];

    #[inline]
    pub(crate) fn of(opcode: u8) -> Self {
        match opcode {
            nvm::READ => Self::Read,
            nvm::WRITE => Self::Write,
            nvm::FLUSH => Self::Flush,
            wire::opcode::PUSH_DOWN => Self::Pushdown,
            _ => Self::Other,
        }
    }
}

/// The commands of one kind on one disk.
#[derive(Debug, Default)]
pub(crate) struct CommandMeter {
    pub(crate) errors: Counter,
    pub(crate) latency: Latencies,
}

/// The commands of the functions of one name, whichever objects they have had.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct ChainMeter {
    pub(crate) failures: Counter,
    pub(crate) lengths: Lengths,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_belongs_to_its_own_bucket() {
        let buckets = Buckets::<10, 4>::default();
        [0, 10, 11, 20, 21, 40, 41, 1 << 40].into_iter().for_each(|number| buckets.add(number, 3));
        let total = Buckets::total([&buckets].into_iter());
        assert_eq!((&total.counts[..], total.sum), (&[6; 4][..], 3 * (143 + (1 << 40))));
        assert_eq!([2, 3].map(|bucket| total.bound(bucket)), [Some(40), None]);
    }
}
