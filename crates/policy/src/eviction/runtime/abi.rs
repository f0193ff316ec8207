//! What passes between a policy's eBPF object and whoever runs it. The version is in the names.
//!
//! The loader sizes two maps by [`Tables`], maps the [`Mailbox`], and writes the [`Setup`] there.
//! It then posts events and runs the program until they have all been taken.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::index::NEIGHBOURS;
use super::node::PLACES;
use crate::eviction::{About, Class, Key, Values};

/// The raw tracepoint program, which is run and never attached.
pub const PROGRAM: &str = "downstack_policy_v1";
/// The section that holds the [`About`].
pub const ABOUT_SECTION: &str = "downstack_about_v1";
/// The array of folios and ghosts.
pub const NODES_MAP: &str = "NODES";
/// The array of pairs of hash buckets.
pub const BUCKETS_MAP: &str = "BUCKETS";
/// The array of one [`Mailbox`].
pub const MAILBOX_MAP: &str = "MAILBOX";

/// How many events, and how many victims, a [`Mailbox`] holds.
pub const BATCH: usize = 1024;
/// The most pages that a cache can have.
pub const PAGES_MAX: u64 = 1 << 30;
/// The largest folio that is tracked has 2 to this power pages.
pub const ORDER_MAX: u32 = 12;
/// Room for the folios that arrive before there is room for them.
const SPARE_NODES: u32 = 8;

/// The sizes of a policy's tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Tables {
    /// The entries of [`NODES_MAP`].
    pub nodes: u32,
    /// The entries of [`BUCKETS_MAP`].
    pub bucket_pairs: u32,
}

impl Tables {
    /// Room for `folios`, up to [`PAGES_MAX`], and their ghosts, with a bucket for each.
    pub fn new(about: &About, folios: u64) -> Self {
        let folios = folios.min(PAGES_MAX) as u32;
        let nodes = PLACES + SPARE_NODES + folios * (1 + u32::from(about.has_ghosts()));
        Self { nodes, bucket_pairs: nodes / 2 + NEIGHBOURS }
    }
}

/// All that is fixed when a policy starts.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Setup {
    /// How many pages fit, until an [`Event::resize`].
    pub capacity: u64,
    /// The sizes that the tables were given.
    pub tables: Tables,
    /// The policy's parameters.
    pub values: Values,
}

pub(super) mod kind {
    pub(crate) const ADDED: u16 = 1;
    pub(crate) const ADOPTED: u16 = 2;
    pub(crate) const READ: u16 = 3;
    pub(crate) const REMOVED: u16 = 4;
    pub(crate) const EVICT: u16 = 5;
    pub(crate) const REQUEUE: u16 = 6;
    pub(crate) const RESIZE: u16 = 7;
}

/// Something that has happened to the cache, or is asked of the policy. Any sequence is allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Event {
    pub(super) page: u64,
    pub(super) pages: u64,
    pub(super) file: u32,
    pub(super) kind: u16,
    pub(super) class: u16,
}

impl Event {
    fn new(kind: u16, Key { file, page }: Key, pages: u64, class: Class) -> Self {
        Self { page, pages, file, kind, class: class.number().into() }
    }

    /// A folio has come in, and has yet to be read. `pages` is a power of two that divides its
    /// first page.
    pub fn added(first: Key, pages: u64, class: Class) -> Self {
        Self::new(kind::ADDED, first, pages, class)
    }

    /// A folio has been found in the cache. If it is already known, nothing changes.
    pub fn adopted(first: Key, pages: u64, class: Class) -> Self {
        Self::new(kind::ADOPTED, first, pages, class)
    }

    /// These pages have been read. Those that are not known are passed over.
    pub fn read(first: Key, pages: u64, class: Class) -> Self {
        Self::new(kind::READ, first, pages, class)
    }

    /// The folio that holds this page has gone.
    pub fn removed(page: Key) -> Self {
        Self::new(kind::REMOVED, page, 0, Class::DEFAULT)
    }

    /// Asks for victims of at least this many pages in all. Each is set aside until it is
    /// [`Self::removed`], or until the next [`Self::requeue`].
    pub fn evict(pages: u64) -> Self {
        Self::new(kind::EVICT, Key::default(), pages, Class::DEFAULT)
    }

    /// The victims that have not been removed are staying.
    pub fn requeue() -> Self {
        Self::new(kind::REQUEUE, Key::default(), 0, Class::DEFAULT)
    }

    /// From now on this many pages fit.
    pub fn resize(pages: u64) -> Self {
        Self::new(kind::RESIZE, Key::default(), pages, Class::DEFAULT)
    }

    #[inline(always)]
    pub(super) fn key(&self) -> Key {
        Key { file: self.file, page: self.page }
    }
}

/// A folio that should be evicted.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Victim {
    /// Its file.
    pub file: u32,
    /// Its size.
    pub pages: u32,
    /// Its first page.
    pub page: u64,
}

impl Victim {
    /// Its first page.
    pub fn key(&self) -> Key {
        Key { file: self.file, page: self.page }
    }
}

/// What has happened since the start. All but the last two are in pages.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Counts {
    /// Known to be in the cache now.
    pub resident: u64,
    /// Read for the first time since they were added.
    pub first_reads: u64,
    /// Removed after they had been chosen.
    pub evicted: u64,
    /// Removed without having been chosen.
    pub taken: u64,
    /// Chosen, and then not removed.
    pub survived: u64,
    /// Left to the kernel: the tables were full, or they survived too often.
    pub untracked: u64,
    /// How often the policy named a victim that was on none of its lists.
    pub bad_victims: u64,
    /// How often it went on and on without naming one.
    pub stalls: u64,
}

/// The memory that the program shares with its loader.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Mailbox {
    /// Read by the first run.
    pub setup: Setup,
    /// Written by every run.
    pub counts: Counts,
    /// How many events have been posted.
    pub posted: u32,
    /// How many of them are finished with.
    pub taken: u32,
    /// How many victims there are. A run stops when they fill their array.
    pub named: u32,
    /// Zero.
    pub reserved: u32,
    /// The program changes one while it works on it.
    pub events: [Event; BATCH],
    /// In the order in which they were chosen.
    pub victims: [Victim; BATCH],
}

const _: () = assert!(size_of::<Event>() == 24 && size_of::<Victim>() == 16);
const _: () = assert!(size_of::<Setup>() == 48 && size_of::<Counts>() == 64);
const _: () = assert!(core::mem::offset_of!(Mailbox, events) == 128 && size_of::<About>() == 1640);
