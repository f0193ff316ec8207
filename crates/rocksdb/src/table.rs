//! One table file, open.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwapOption;
use downstack_client::files::{Filesystem, OpenFile};

use crate::LiveTable;
use crate::binding::Binding;
use crate::format::{Filter, Index, Layout, Unusable, entries, user_key};

/// A table whose range deletions take more than this is treated as covered by one.
const RANGE_DELETION_BYTES_MAX: u32 = 64 << 10;

pub(crate) struct Table {
    pub(crate) file: OpenFile,
    pub(crate) layout: Layout,
    /// In order, and apart. `None` stands for everything.
    deleted: Option<Vec<Range<Vec<u8>>>>,
    /// There while the cache has room for it.
    pub(crate) guide: ArcSwapOption<Guide>,
    /// The memory that its guide takes: an estimate, until it has been loaded once.
    pub(crate) guide_bytes: AtomicU64,
    /// How often it has been a candidate lately.
    pub(crate) uses: AtomicU64,
}

/// What tells which of a table's blocks to read, if any.
pub(crate) struct Guide {
    pub(crate) index: Index,
    pub(crate) filter: Option<Filter>,
}

impl Table {
    pub(crate) fn open(
        filesystem: &Filesystem,
        binding: &Binding,
        listed: &LiveTable,
    ) -> Result<Self, Unusable> {
        let file = filesystem.open(binding.pin(listed)?.path())?;
        let layout = Layout::read(&file, listed.size)?;
        let deleted = match layout.range_deletions {
            None => Some(Vec::new()),
            Some(handle) if handle.size > RANGE_DELETION_BYTES_MAX => None,
            Some(handle) => deleted_ranges(&layout.block(&file, handle)?)?,
        };
        let (guide, uses) = Default::default();
        Ok(Self { file, guide_bytes: layout.memory.into(), layout, deleted, guide, uses })
    }

    /// Whether one of its range deletions may cover `key`.
    #[inline]
    pub(crate) fn may_delete(&self, key: &[u8]) -> bool {
        self.deleted.as_ref().is_none_or(|ranges| {
            let first = ranges.partition_point(|range| &range.end[..] <= key);
            ranges.get(first).is_some_and(|range| &range.start[..] <= key)
        })
    }

    /// Reads its guide, and keeps it if it takes at most `room`. Returns what it now takes.
    pub(crate) fn load_guide(&self, room: u64) -> Result<u64, Unusable> {
        let index = Index::read(&self.file, &self.layout)?;
        let filter = Filter::read(&self.file, &self.layout)?;
        let bytes = index.bytes() + filter.as_ref().map_or(0, Filter::bytes);
        self.guide_bytes.store(bytes, Relaxed);
        if bytes > room {
            return Ok(0);
        }
        self.guide.store(Some(Arc::new(Guide { index, filter })));
        Ok(bytes)
    }
}

fn deleted_ranges(block: &[u8]) -> Result<Option<Vec<Range<Vec<u8>>>>, Unusable> {
    let (mut ranges, mut bytes) = (Vec::new(), 0);
    entries(block, |start, end| {
        bytes += start.len() + end.len();
        if bytes <= RANGE_DELETION_BYTES_MAX as usize {
            ranges.push(user_key(start)?.to_vec()..end.to_vec());
        }
        Ok(())
    })?;
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by(|left, right| left.start.cmp(&right.start));
    ranges.dedup_by(|next, kept| {
        let overlaps = next.start <= kept.end;
        if overlaps && next.end > kept.end {
            kept.end = std::mem::take(&mut next.end);
        }
        overlaps
    });
    Ok((bytes <= RANGE_DELETION_BYTES_MAX as usize).then_some(ranges))
}
