//! The nodes, and the doubly linked rings that they are on.

use zerocopy::FromZeros;

use super::abi::{Counts, Tables};
use super::memory::{Own, Table};
use super::node::{GHOST_LISTS, LISTS, Node, PLACE, PLACES, Place, Slot};
use crate::eviction::Array;

/// A search for the lowest score.
#[derive(Clone, Copy, FromZeros)]
pub(crate) struct Sample {
    pub(crate) next: Slot,
    pub(crate) best: Slot,
    pub(crate) score: u64,
}

/// All that is not in a table. What changes in a loop is here too, because the verifier does not
/// follow values through a map, and so sees every turn as the same.
#[derive(FromZeros)]
pub(crate) struct State<D> {
    pub(crate) capacity: u64,
    pub(crate) now: u64,
    pub(crate) random: u64,
    pub(crate) sample: Sample,
    /// The folio that the policy is being asked to place.
    pub(crate) arriving: Slot,
    /// The folio that it may remember.
    pub(crate) departing: Slot,
    pub(super) tables: Tables,
    pub(super) counts: Counts,
    pub(super) pages: Array<u64, { PLACES as usize }>,
    /// How many resident folios there are of each order.
    pub(super) orders: Array<u32, 16>,
    /// The result of a search through those orders.
    pub(super) found: Slot,
    /// The first of the nodes that have been freed.
    pub(super) free: Slot,
    /// How many nodes have ever been used. The memory of the rest is untouched.
    pub(super) used: u32,
    pub(super) uses: u64,
    /// How many times in a row the policy has named no victim.
    pub(super) idle_steps: u64,
    /// Unread folios grow old by periods, each of so many added pages.
    pub(super) period: u32,
    pub(super) period_pages: u64,
    /// Stands in for a node that is out of range, so that no lookup can fail.
    pub(super) stand_in: Node<D>,
}

pub(crate) struct Store<D> {
    pub(crate) state: Own<State<D>>,
    pub(super) nodes: Table<Node<D>>,
    /// In pairs, because an eBPF array rounds its entries up to 8 bytes.
    pub(super) buckets: Table<[Slot; 2]>,
}

impl<D> Store<D> {
    /// Prepares memory that is all zeros.
    #[inline(always)]
    pub(super) fn start(&mut self, tables: Tables) {
        (self.state.tables, self.state.used, self.state.random) = (tables, PLACES, 1);
        for place in 0..PLACES {
            self.join(Slot(place), Slot(place));
        }
    }

    #[inline(always)]
    pub(crate) fn node(&self, slot: Slot) -> &Node<D> {
        self.nodes.get(slot.0).unwrap_or(&self.state.stand_in)
    }

    #[inline(always)]
    pub(crate) fn node_mut(&mut self, slot: Slot) -> &mut Node<D> {
        self.nodes.get_mut(slot.0).unwrap_or(&mut self.state.stand_in)
    }

    #[inline(always)]
    pub(crate) fn pages(&self, place: Place) -> u64 {
        self.state.pages[place.0]
    }

    #[inline(always)]
    pub(crate) fn oldest(&self, place: Place) -> Option<Slot> {
        self.node(place.sentinel()).newer.folio()
    }

    #[inline(always)]
    fn join(&mut self, older: Slot, newer: Slot) {
        self.node_mut(older).newer = newer;
        self.node_mut(newer).older = older;
    }

    #[inline(always)]
    fn link(&mut self, place: Place, [older, slot, newer]: [Slot; 3]) {
        let node = self.node_mut(slot);
        (node.older, node.newer) = (older, newer);
        node.set(PLACE, place.0);
        let pages = node.pages();
        self.state.pages[place.0] += pages;
        self.node_mut(older).newer = slot;
        self.node_mut(newer).older = slot;
    }

    /// Puts a node that is nowhere at the new end of a ring.
    #[inline(always)]
    pub(crate) fn link_newest(&mut self, place: Place, slot: Slot) {
        self.link(place, [self.node(place.sentinel()).older, slot, place.sentinel()]);
    }

    #[inline(always)]
    pub(crate) fn link_oldest(&mut self, place: Place, slot: Slot) {
        self.link(place, [place.sentinel(), slot, self.node(place.sentinel()).newer]);
    }

    /// Takes a node off its ring, and says which that was.
    #[inline(always)]
    pub(crate) fn unlink(&mut self, slot: Slot) -> Place {
        let node = self.node_mut(slot);
        let (place, pages, older, newer) = (node.place(), node.pages(), node.older, node.newer);
        node.set(PLACE, Place::NOWHERE.0);
        self.state.pages[place.0] -= pages;
        self.join(older, newer);
        place
    }

    /// Turns a ring so that `first`, which is on it, is its oldest.
    #[inline(always)]
    pub(crate) fn rotate(&mut self, place: Place, first: Slot) {
        if first.is_folio() {
            let sentinel = self.node(place.sentinel());
            self.join(sentinel.older, sentinel.newer);
            self.join(self.node(first).older, place.sentinel());
            self.join(place.sentinel(), first);
        }
    }

    /// Forgets the oldest of some ghosts.
    #[inline(always)]
    pub(crate) fn drop_oldest(&mut self, ghosts: Place) {
        if let Some(slot) = self.oldest(ghosts) {
            self.unlink(slot);
            self.release(slot);
        }
    }

    /// Frees a node that is nowhere.
    #[inline(always)]
    pub(super) fn release(&mut self, slot: Slot) {
        self.unindex(slot);
        self.node_mut(slot).chain = self.state.free;
        self.state.free = slot;
    }

    /// A node that is nowhere and not in the index. A folio matters more than a ghost.
    #[inline(always)]
    pub(super) fn allocate(&mut self) -> Option<Slot> {
        if !self.state.free.is_folio() {
            if self.state.used < self.state.tables.nodes {
                self.state.used += 1;
                return Some(Slot(self.state.used - 1));
            }
            let ghosts = (LISTS..LISTS + GHOST_LISTS).map(Place);
            self.drop_oldest(ghosts.max_by_key(|&ghosts| self.pages(ghosts))?);
        }
        let slot = self.state.free.folio()?;
        self.state.free = self.node(slot).chain;
        Some(slot)
    }
}
