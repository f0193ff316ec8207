//! How gets have been answered.

use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use downstack_client::files::Obstacle;
use downstack_client::{Error, FaultKind};
use downstack_pushdown::sst;

/// Threads count in this many places, so that they seldom share a cache line.
const SHARDS: usize = 16;

macro_rules! fallbacks {
    ($($variant:ident $name:literal $doc:literal,)*) => {
        /// Why a get was answered by RocksDB's own.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Fallback {
            $(#[doc = $doc] $variant,)*
        }

        impl Fallback {
            /// Every reason. Later releases only add to the end.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// Its name in reports, such as `version_mismatch`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// What it means, as a sentence.
            pub fn description(self) -> &'static str {
                match self {
                    $(Self::$variant => $doc,)*
                }
            }
        }
    };
}

fallbacks! {
    Options "options" "The column family's options, or its handle, rule pushdown out.",
    Filesystem "filesystem" "The filesystem, the disk or a table's file rules pushdown out.",
    Target "target" "The target cannot be reached, or has refused.",
    StaleView "stale_view" "A flush or a compaction has just changed the set of tables.",
    Unregistered "unregistered" "A table's extents are not registered yet.",
    VersionMismatch "version_mismatch" "A table's lease was broken before the answer came.",
    Table "table" "A table could not be opened, or is of a kind that is not implemented.",
    IndexNotCached "index_not_cached" "An index is neither in our cache nor small enough to push down.",
    RangeDeletion "range_deletion" "A range deletion covers the key.",
    TooLarge "too_large" "A block, the key or the number of tables is over its limit.",
    Format "format" "A block has a compression, such as zlib or bzip2, or a layout that is not implemented.",
    Entry "entry" "The entry is a blob reference, a merge operand or wide columns.",
    Damaged "damaged" "A block does not match its checksum, or is malformed.",
    EmptyValue "empty_value" "The cache gave an empty value, which before RocksDB 9.1 can mean a miss.",
    CacheError "cache_error" "The cache-only read failed.",
    Batch "batch" "Another key of the same `multi_get` fell back.",
    Folder "folder" "A table that RocksDB lists could not be shown to be a file in the reader's folder.",
    OpenForWriting "open_for_writing" "Some process has a table open for writing.",
    Filter "filter" "RocksDB reads fewer blocks, by a filter that is a Ribbon, has only prefixes, or is not in our cache.",
}

impl Fallback {
    pub(crate) fn of(error: &Error) -> Self {
        match error {
            Error::Obstructed(Obstacle::Changed) => Self::VersionMismatch,
            Error::Obstructed(Obstacle::Pending) => Self::Unregistered,
            Error::Obstructed(Obstacle::Written) => Self::OpenForWriting,
            Error::Obstructed(Obstacle::Target(_)) => Self::Target,
            Error::Obstructed(_) => Self::Filesystem,
            Error::Failed(sst::TOO_LARGE) | Error::Fault { kind: FaultKind::OutOfFuel, .. } => {
                Self::TooLarge
            }
            Error::Failed(sst::UNKNOWN_FORMAT) => Self::Format,
            Error::Failed(sst::UNKNOWN_ENTRY) => Self::Entry,
            Error::Failed(_) | Error::Fault { .. } => Self::Damaged,
            _ => Self::Table,
        }
    }
}

/// What answered a get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    Cached,
    Filtered,
    Local,
    /// After this many reads.
    Pushed(u64),
    Sampled,
    Fallback(Fallback),
}

/// How one column family's gets have been answered. Each key is counted in exactly one way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// By RocksDB's memtables, block cache or filters.
    pub cached: u64,
    /// By our own indexes and filters, with no read.
    pub filtered: u64,
    /// From blocks in the page cache.
    pub local: u64,
    /// By one request to the target.
    pub pushed_down: u64,
    /// By RocksDB, on purpose, to fill its cache.
    pub sampled: u64,
    /// How many blocks those requests have read.
    pub blocks_read: u64,
    by_reason: [u64; Fallback::ALL.len()],
}

impl Counts {
    /// By RocksDB, for this reason.
    pub fn fallbacks_for(&self, reason: Fallback) -> u64 {
        self.by_reason[reason as usize]
    }

    /// By RocksDB, for any reason but sampling.
    pub fn fallbacks(&self) -> u64 {
        self.by_reason.iter().sum()
    }

    /// In any way.
    pub fn gets(&self) -> u64 {
        self.cached
            + self.filtered
            + self.local
            + self.pushed_down
            + self.sampled
            + self.fallbacks()
    }

    fn from_fn(count: impl Fn(usize) -> u64) -> Self {
        let [cached, filtered, local, pushed_down, sampled, blocks_read] =
            std::array::from_fn(&count);
        let by_reason = std::array::from_fn(|reason| count(PLAIN_SLOTS + reason));
        Self { cached, filtered, local, pushed_down, sampled, blocks_read, by_reason }
    }

    fn slot(&self, slot: usize) -> u64 {
        let Self { cached, filtered, local, pushed_down, sampled, blocks_read, .. } = *self;
        let plain = [cached, filtered, local, pushed_down, sampled, blocks_read];
        plain.get(slot).copied().unwrap_or_else(|| self.by_reason[slot - PLAIN_SLOTS])
    }
}

impl Add for Counts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::from_fn(|slot| self.slot(slot).saturating_add(other.slot(slot)))
    }
}

impl Sub for Counts {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self::from_fn(|slot| self.slot(slot).saturating_sub(earlier.slot(slot)))
    }
}

/// The public fields of [`Counts`], in their order. The reasons follow.
const PLAIN_SLOTS: usize = 6;

#[derive(Default)]
#[repr(align(128))]
struct Shard([AtomicU64; PLAIN_SLOTS + Fallback::ALL.len()]);

#[derive(Default)]
pub(crate) struct Counters([Shard; SHARDS]);

impl Counters {
    #[inline]
    pub(crate) fn add(&self, way: Way) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static SHARD: usize = THREADS.fetch_add(1, Relaxed) % SHARDS);
        let slots = &self.0[SHARD.with(|shard| *shard)].0;
        let slot = match way {
            Way::Cached => 0,
            Way::Filtered => 1,
            Way::Local => 2,
            Way::Pushed(reads) => {
                slots[5].fetch_add(reads, Relaxed);
                3
            }
            Way::Sampled => 4,
            Way::Fallback(reason) => PLAIN_SLOTS + reason as usize,
        };
        slots[slot].fetch_add(1, Relaxed);
    }

    pub(crate) fn read(&self) -> Counts {
        Counts::from_fn(|slot| self.0.iter().map(|shard| shard.0[slot].load(Relaxed)).sum())
    }
}
