//! A table's index, in memory.

use super::block::{Handle, handles};
use super::layout::bounded;
use super::{Layout, ReadAt, Unusable};

/// For each block in order, a user key that is not below its last, nor above the next block's first.
#[derive(Debug, Default)]
pub(crate) struct Index {
    keys: Vec<u8>,
    entries: Vec<Entry>,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    offset: u64,
    size: u32,
    key_end: u32,
}

impl Index {
    /// Reads the index of the data blocks, with all its partitions.
    pub(crate) fn read(file: &impl ReadAt, layout: &Layout) -> Result<Self, Unusable> {
        let top = Self::of_blocks(file, layout, [layout.index], layout.index_bits)?;
        match layout.index_height {
            1 => Ok(top),
            _ => Self::of_blocks(file, layout, top.handles(), layout.index_bits),
        }
    }

    pub(super) fn of_blocks(
        file: &impl ReadAt,
        layout: &Layout,
        blocks: impl IntoIterator<Item = Handle>,
        bits: u8,
    ) -> Result<Self, Unusable> {
        let (mut this, mut read) = (Self::default(), 0);
        for block in blocks {
            let block = layout.block(file, block)?;
            read = bounded((read + block.len()) as u64)?;
            handles(&block, bits, |key, Handle { offset, size }| {
                this.keys.extend_from_slice(key);
                bounded(this.bytes())?;
                this.entries.push(Entry { offset, size, key_end: this.keys.len() as u32 });
                Ok(())
            })?;
        }
        this.keys.shrink_to_fit();
        this.entries.shrink_to_fit();
        Ok(this)
    }

    /// The number of the only block that can have the newest entry for `key`.
    #[inline]
    pub(super) fn position(&self, key: &[u8]) -> Option<usize> {
        let (mut low, mut high) = (0, self.entries.len());
        while low < high {
            let middle = low.midpoint(high);
            let start = middle.checked_sub(1).map_or(0, |before| self.entries[before].key_end);
            match &self.keys[start as usize..self.entries[middle].key_end as usize] < key {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        (low < self.entries.len()).then_some(low)
    }

    /// That block.
    #[inline]
    pub(crate) fn find(&self, key: &[u8]) -> Option<Handle> {
        let Entry { offset, size, .. } = self.entries[self.position(key)?];
        Some(Handle { offset, size })
    }

    pub(crate) fn handles(&self) -> impl Iterator<Item = Handle> {
        self.entries.iter().map(|&Entry { offset, size, .. }| Handle { offset, size })
    }

    pub(crate) fn bytes(&self) -> u64 {
        (self.keys.len() + size_of_val(&self.entries[..])) as u64
    }
}
