//! The cache as a policy sees it: lists of folios, and ghosts.

use core::ops::{ControlFlow, Index, IndexMut};

use super::Class;
use super::runtime::node::{CLASS, FROM, GHOST_LISTS, LISTS, PLACE, Place, Slot};
use super::runtime::store::{Sample, Store};
use crate::repeat;

/// The most folios that [`Cache::lowest`] scores, and the most ghosts that [`Cache::trim`] drops.
const TURNS_MAX: u32 = 512;

/// One or more pages that are cached and evicted together.
///
/// It stands for that folio only until [`Policy::removed`](super::Policy::removed). Using it later
/// cannot damage the lists, but may touch another folio.
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::FromZeros)]
pub struct Folio(pub(super) Slot);

/// One of a policy's 8 lists of folios, each in order from the oldest to the newest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct List(pub(super) Place);

impl List {
    /// The list with this number, modulo 8.
    #[inline(always)]
    pub const fn new(number: u32) -> Self {
        Self(Place(number % LISTS))
    }
}

/// One of a policy's 4 lists of ghosts: folios that have left, and are remembered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ghosts(Place);

impl Ghosts {
    /// The list with this number, modulo 4.
    #[inline(always)]
    pub const fn new(number: u32) -> Self {
        Self(Place(LISTS + number % GHOST_LISTS))
    }
}

/// The folios, and a `D` for each. Every size is in pages, and every operation but
/// [`Self::lowest`] and [`Self::trim`] takes constant time.
pub struct Cache<D>(pub(super) Store<D>);

impl<D> Cache<D> {
    /// How many pages fit. It can change, and the lists can briefly hold more.
    #[inline(always)]
    pub fn capacity(&self) -> u64 {
        self.0.state.capacity
    }

    /// The time: how many pages have been used, in hits and misses.
    #[inline(always)]
    pub fn now(&self) -> u64 {
        self.0.state.now
    }

    /// The next of a sequence of random numbers, which is the same in every run.
    #[inline(always)]
    pub fn random(&mut self) -> u32 {
        // Knuth's linear congruential generator, whose high half is good.
        let state = &mut self.0.state.random;
        *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (*state >> 32) as u32
    }

    /// How many pages a folio has.
    #[inline(always)]
    pub fn size(&self, folio: Folio) -> u64 {
        self.0.node(folio.0).pages()
    }

    /// The class of the work that last used a folio.
    #[inline(always)]
    pub fn class(&self, folio: Folio) -> Class {
        Class(self.0.node(folio.0).get(CLASS) as u8)
    }

    /// How many pages are on a list.
    #[inline(always)]
    pub fn pages(&self, list: List) -> u64 {
        self.0.pages(list.0)
    }

    /// The list that a folio is on.
    #[inline(always)]
    pub fn list_of(&self, folio: Folio) -> Option<List> {
        let place = self.0.node(folio.0).place();
        (folio.0.is_folio() && place.is_list()).then_some(List(place))
    }

    /// Makes a folio the newest of a list, and takes it off any other.
    #[inline(always)]
    pub fn push(&mut self, list: List, folio: Folio) {
        if self.take(folio) {
            self.0.link_newest(list.0, folio.0);
        }
    }

    /// Makes a folio the oldest of a list, and takes it off any other.
    #[inline(always)]
    pub fn push_oldest(&mut self, list: List, folio: Folio) {
        if self.take(folio) {
            self.0.link_oldest(list.0, folio.0);
        }
    }

    /// Takes a folio off its list, and treats it as if it had not been admitted.
    #[inline(always)]
    pub fn discard(&mut self, folio: Folio) {
        if self.take(folio) {
            self.0.node_mut(folio.0).set(FROM, 0);
            self.0.link_newest(Place::UNWANTED, folio.0);
        }
    }

    /// Unlinks a folio, if it is the policy's to place.
    #[inline(always)]
    fn take(&mut self, folio: Folio) -> bool {
        if self.list_of(folio).is_some() {
            self.0.unlink(folio.0);
            return true;
        }
        let is_arriving = folio.0.is_folio() && self.0.state.arriving == folio.0;
        if is_arriving {
            self.0.state.arriving = Slot::NONE;
        }
        is_arriving
    }

    /// The oldest folio of a list.
    #[inline(always)]
    pub fn oldest(&self, list: List) -> Option<Folio> {
        self.0.oldest(list.0).map(Folio)
    }

    /// The newest folio of a list.
    #[inline(always)]
    pub fn newest(&self, list: List) -> Option<Folio> {
        self.0.node(list.0.sentinel()).older.folio().map(Folio)
    }

    /// The next folio towards the newest end of this one's list.
    #[inline(always)]
    pub fn newer(&self, folio: Folio) -> Option<Folio> {
        self.list_of(folio).and(self.0.node(folio.0).newer.folio()).map(Folio)
    }

    /// The next folio towards the oldest end of this one's list.
    #[inline(always)]
    pub fn older(&self, folio: Folio) -> Option<Folio> {
        self.list_of(folio).and(self.0.node(folio.0).older.folio()).map(Folio)
    }

    /// Scores the `count` oldest folios of a list (at most 512), and returns the first with the
    /// lowest score. A score of 0 ends the search. Those that were scored become the newest, so
    /// that the next sample is of others.
    #[inline(always)]
    pub fn lowest(
        &mut self,
        list: List,
        count: u32,
        score: impl Fn(&Self, Folio) -> u64,
    ) -> Option<Folio> {
        let first = self.0.oldest(list.0)?;
        self.0.state.sample = Sample { next: first, best: first, score: u64::MAX };
        repeat(count.min(TURNS_MAX), |_| {
            let slot = self.0.state.sample.next;
            let (score, next) = (score(self, Folio(slot)), self.0.node(slot).newer);
            let sample = &mut self.0.state.sample;
            if score < sample.score {
                (sample.best, sample.score) = (slot, score);
            }
            sample.next = next;
            go_on_if(score > 0 && next.is_folio())
        });
        let Sample { next, best, .. } = self.0.state.sample;
        self.0.rotate(list.0, next);
        Some(Folio(best))
    }

    /// In `removed`, makes the folio the newest of these ghosts. It keeps its data. When the room
    /// for ghosts runs out, the oldest are dropped.
    #[inline(always)]
    pub fn remember(&mut self, ghosts: Ghosts, folio: Folio) {
        if folio.0.is_folio() && self.0.state.departing == folio.0 {
            self.0.state.departing = Slot::NONE;
            self.0.link_newest(ghosts.0, folio.0);
        }
    }

    /// In `admit` and `added`, the ghosts among which the folio was found. It has left them.
    #[inline(always)]
    pub fn ghost_of(&self, folio: Folio) -> Option<Ghosts> {
        let node = self.0.node(folio.0);
        let from = Place(node.get(FROM));
        (from.is_ghosts() && node.get(PLACE) == Place::NOWHERE.0).then_some(Ghosts(from))
    }

    /// How many pages these ghosts stand for.
    #[inline(always)]
    pub fn ghost_pages(&self, ghosts: Ghosts) -> u64 {
        self.0.pages(ghosts.0)
    }

    /// Drops the oldest of these ghosts (at most 512) until they stand for no more than `pages`.
    #[inline(always)]
    pub fn trim(&mut self, ghosts: Ghosts, pages: u64) {
        if self.ghost_pages(ghosts) > pages {
            repeat(TURNS_MAX, |_| {
                self.0.drop_oldest(ghosts.0);
                go_on_if(self.ghost_pages(ghosts) > pages)
            });
        }
    }
}

#[inline(always)]
pub(super) fn go_on_if(condition: bool) -> ControlFlow<()> {
    if condition { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
}

impl<D> Index<Folio> for Cache<D> {
    type Output = D;

    #[inline(always)]
    fn index(&self, folio: Folio) -> &D {
        &self.0.node(folio.0).data
    }
}

impl<D> IndexMut<Folio> for Cache<D> {
    #[inline(always)]
    fn index_mut(&mut self, folio: Folio) -> &mut D {
        &mut self.0.node_mut(folio.0).data
    }
}
