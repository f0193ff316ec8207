//! A set of pages.

use std::collections::hash_map::Entry;

use downstack_policy::eviction::Key;
use rustc_hash::FxHashMap;

const WORD_PAGES: u64 = u64::BITS as u64;

/// A word of bits for each 64 pages of a file that have any.
#[derive(Clone, Default)]
pub(crate) struct PageSet {
    words: FxHashMap<(u32, u64), u64>,
    len: u64,
}

impl PageSet {
    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    pub(crate) fn clear(&mut self) {
        self.words.clear();
        self.len = 0;
    }

    /// Says how many of the pages were new.
    pub(crate) fn insert(&mut self, first: Key, pages: u64) -> u64 {
        let before = self.len;
        for (word, mask) in masks(first, pages) {
            let bits = self.words.entry(word).or_default();
            self.len += u64::from((mask & !*bits).count_ones());
            *bits |= mask;
        }
        self.len - before
    }

    /// Says how many of the pages were there.
    pub(crate) fn remove(&mut self, first: Key, pages: u64) -> u64 {
        let before = self.len;
        for (word, mask) in masks(first, pages) {
            let Entry::Occupied(mut bits) = self.words.entry(word) else { continue };
            self.len -= u64::from((mask & bits.get()).count_ones());
            *bits.get_mut() &= !mask;
            if *bits.get() == 0 {
                bits.remove();
            }
        }
        before - self.len
    }

    pub(crate) fn has_all(&self, first: Key, pages: u64) -> bool {
        masks(first, pages)
            .all(|(word, mask)| self.words.get(&word).is_some_and(|it| mask & !it == 0))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Key> {
        self.words.iter().flat_map(|(&(file, word), &bits)| {
            let set = (0..WORD_PAGES).filter(move |bit| bits >> bit & 1 == 1);
            set.map(move |bit| Key { file, page: word * WORD_PAGES + bit })
        })
    }
}

fn masks(Key { file, mut page }: Key, mut pages: u64) -> impl Iterator<Item = ((u32, u64), u64)> {
    std::iter::from_fn(move || {
        let (word, bit) = (page / WORD_PAGES, page % WORD_PAGES);
        let taken = Some(pages.min(WORD_PAGES - bit)).filter(|&taken| taken > 0)?;
        (page, pages) = (page.wrapping_add(taken), pages - taken);
        Some(((file, word), u64::MAX >> (WORD_PAGES - taken) << bit))
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn is_a_set(steps in prop::collection::vec((any::<bool>(), 0..2u32, 0..300u64, 0..200u64), 0..40)) {
            let (mut set, mut model) = (PageSet::default(), BTreeSet::new());
            for (inserts, file, page, pages) in steps {
                let (first, keys) = (Key { file, page }, (page..page + pages).map(|page| Key { file, page }));
                prop_assert_eq!(set.has_all(first, pages), keys.clone().all(|key| model.contains(&key)));
                let changed = keys.filter(|key| if inserts { model.insert(*key) } else { model.remove(key) });
                let count = if inserts { set.insert(first, pages) } else { set.remove(first, pages) };
                prop_assert_eq!(count, changed.count() as u64);
                prop_assert_eq!(set.len(), model.len() as u64);
            }
            prop_assert_eq!(set.iter().collect::<BTreeSet<_>>(), model);
        }
    }
}
