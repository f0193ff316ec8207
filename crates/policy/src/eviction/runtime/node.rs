//! The record of one folio or ghost.

use zerocopy::FromZeros;

use crate::eviction::Key;

pub(crate) const LISTS: u32 = 8;
pub(crate) const GHOST_LISTS: u32 = 4;
pub(crate) const PLACES: u32 = 16;

/// A node's number. The first [`PLACES`] are the sentinels that close each list into a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
#[repr(transparent)]
pub(crate) struct Slot(pub(super) u32);

impl Slot {
    pub(crate) const NONE: Self = Self(0);

    #[inline(always)]
    pub(crate) fn is_folio(self) -> bool {
        self.0 >= PLACES
    }

    #[inline(always)]
    pub(crate) fn folio(self) -> Option<Self> {
        self.is_folio().then_some(self)
    }
}

/// Where a node is: on one of the policy's lists, among its ghosts, or in one of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place(pub(crate) u32);

impl Place {
    /// Added, and not yet read through.
    pub(crate) const UNREAD: Self = Self(12);
    /// Not admitted.
    pub(crate) const UNWANTED: Self = Self(13);
    /// Named as a victim.
    pub(crate) const LEAVING: Self = Self(14);
    /// Free, or between places.
    pub(crate) const NOWHERE: Self = Self(15);

    #[inline(always)]
    pub(crate) fn is_list(self) -> bool {
        self.0 < LISTS
    }

    #[inline(always)]
    pub(crate) fn is_ghosts(self) -> bool {
        (LISTS..LISTS + GHOST_LISTS).contains(&self.0)
    }

    #[inline(always)]
    pub(crate) fn sentinel(self) -> Slot {
        Slot(self.0)
    }
}

/// Some of a node's bits.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    shift: u32,
    width: u32,
}

pub(crate) const PLACE: Field = Field { shift: 0, width: 4 };
/// The place that a victim was taken from, or the ghosts that a newcomer was found among.
pub(crate) const FROM: Field = Field { shift: 4, width: 4 };
/// The logarithm of its size.
pub(crate) const ORDER: Field = Field { shift: 8, width: 4 };
pub(crate) const CLASS: Field = Field { shift: 12, width: 4 };
/// How often it has survived eviction since it was last used.
pub(crate) const SURVIVALS: Field = Field { shift: 16, width: 2 };
/// Whether it has been read through once.
pub(crate) const WAS_READ: Field = Field { shift: 18, width: 1 };
/// The low bit of the period in which it became [`Place::UNREAD`].
pub(crate) const PERIOD: Field = Field { shift: 19, width: 1 };
/// How many of its pages have been read since it was last read through.
pub(crate) const PROGRESS: Field = Field { shift: 20, width: super::abi::ORDER_MAX };

#[derive(FromZeros)]
#[repr(C)]
pub(crate) struct Node<D> {
    pub(super) page: u64,
    pub(super) file: u32,
    /// The next in its hash bucket, or the next that is free.
    pub(super) chain: Slot,
    pub(crate) older: Slot,
    pub(crate) newer: Slot,
    pub(super) bits: u32,
    pub(crate) data: D,
}

const _: () = assert!(size_of::<Node<u32>>() == 32);

impl<D> Node<D> {
    #[inline(always)]
    pub(crate) fn get(&self, Field { shift, width }: Field) -> u32 {
        self.bits >> shift & ((1 << width) - 1)
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, Field { shift, width }: Field, value: u32) {
        let mask = ((1 << width) - 1) << shift;
        self.bits = self.bits & !mask | value << shift & mask;
    }

    #[inline(always)]
    pub(crate) fn place(&self) -> Place {
        Place(self.get(PLACE))
    }

    #[inline(always)]
    pub(crate) fn pages(&self) -> u64 {
        1 << self.get(ORDER)
    }

    #[inline(always)]
    pub(super) fn key(&self) -> Key {
        Key { file: self.file, page: self.page }
    }
}
