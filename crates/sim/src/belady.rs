//! Belady's rule (1966): evict the page that is needed last. No policy misses less.

use downstack_policy::eviction::Key;
use rustc_hash::FxHashMap;

use crate::trace::Effect;
use crate::{Access, Failure};

pub(crate) const NEVER: u32 = u32::MAX;

/// For each access, when its page is next used.
#[derive(Default)]
pub(crate) struct Future {
    pub(crate) next: Vec<u32>,
    /// The times of those that cannot miss, and that need nothing kept for them.
    uncounted: Vec<(u32, Effect)>,
    last: FxHashMap<Key, u32>,
}

impl Future {
    pub(crate) fn extend(
        &mut self,
        accesses: impl ExactSizeIterator<Item = Access>,
    ) -> Result<(), Failure> {
        if self.next.len() + accesses.len() >= NEVER as usize {
            return Err(Failure::TooLong);
        }
        let reserved =
            self.next.try_reserve(accesses.len()).and(self.last.try_reserve(accesses.len()));
        reserved.map_err(|_| Failure::NoMemory)?;
        for access in accesses {
            let now = self.next.len() as u32;
            let before = match access.effect {
                Effect::Dropped => self.last.remove(&access.key()),
                _ => self.last.insert(access.key(), now),
            };
            match before {
                _ if !access.is_counted() => self.uncounted.push((now, access.effect)),
                Some(before) => self.next[before as usize] = now,
                None => {}
            }
            self.next.push(NEVER);
        }
        Ok(())
    }

    pub(crate) fn misses(&self, pages: u64) -> u64 {
        let mut misses = 0;
        self.replay(pages, |_| misses += 1);
        misses
    }

    /// Gives the time of each miss. The cache is the set of the times at which its pages are next used.
    pub(crate) fn replay(&self, pages: u64, mut miss: impl FnMut(usize)) {
        let (mut awaited, mut uncounted) =
            (Times::new(self.next.len()), self.uncounted.iter().peekable());
        let (mut resident, mut never_used) = (0, 0u64);
        for (now, &next) in self.next.iter().enumerate() {
            if !awaited.remove(now) {
                match uncounted.next_if(|it| it.0 as usize == now) {
                    Some((_, Effect::Dropped)) => continue,
                    Some(_) => {}
                    None => miss(now),
                }
                if resident < pages {
                    resident += 1;
                } else if never_used > 0 {
                    never_used -= 1;
                } else {
                    awaited.remove(awaited.last());
                }
            }
            if next == NEVER { never_used += 1 } else { awaited.insert(next as usize) }
        }
    }
}

/// A set of numbers, as bits. Each level above the first has a bit for each word that is not zero.
struct Times(Vec<Vec<u64>>);

impl Times {
    fn new(len: usize) -> Self {
        let words = |bits: usize| bits.div_ceil(64).max(1);
        let lens = std::iter::successors(Some(words(len)), |&len| (len > 1).then(|| words(len)));
        Self(lens.map(|len| vec![0; len]).collect())
    }

    fn insert(&mut self, mut time: usize) {
        for level in &mut self.0 {
            level[time / 64] |= 1 << (time % 64);
            time /= 64;
        }
    }

    fn remove(&mut self, mut time: usize) -> bool {
        if self.0[0][time / 64] & 1 << (time % 64) == 0 {
            return false;
        }
        for level in &mut self.0 {
            level[time / 64] &= !(1 << (time % 64));
            time /= 64;
            if level[time] != 0 {
                break;
            }
        }
        true
    }

    /// The greatest, of a set that is not empty.
    fn last(&self) -> usize {
        self.0.iter().rev().fold(0, |word, level| word * 64 + level[word].ilog2() as usize)
    }
}
