//! Turns events into calls of a policy, one bounded step at a time.

use zerocopy::FromZeros;

use super::abi::{Counts, Event, ORDER_MAX, PAGES_MAX, Setup, Victim, kind};
use super::index::Lookup;
use super::memory::Own;
use super::node::{
    CLASS, FROM, LISTS, ORDER, PERIOD, PLACE, PROGRESS, Place, SURVIVALS, Slot, WAS_READ,
};
use crate::eviction::{Cache, Departure, Folio, Key, List, Policy, TICK_USES};

/// A folio that is not read goes to the policy after one or two periods. A period is the arrival
/// of this share of the capacity, or of this many pages if that is fewer.
const PERIODS_PER_CAPACITY: u64 = 16;
const PERIOD_PAGES_MAX: u64 = 8192;
/// A victim that survives more often than this, with no use between, is left to the kernel. It is
/// mapped, or it went long ago and the event was lost.
const SURVIVALS_MAX: u32 = 3;
/// A policy has stalled when it names no victim in this many steps for each resident page.
const IDLE_STEPS_PER_PAGE_MAX: u64 = 64;

/// A policy and its cache.
pub struct Engine<P: Policy> {
    pub(super) policy: Own<P>,
    pub(super) cache: Cache<P::Data>,
}

/// What a step has come to.
pub(super) enum Step {
    /// The event is finished with.
    Done,
    /// The event, which may have been changed, needs another step.
    Again,
    /// The same, and this is a victim.
    Named(Victim),
}

/// What asking for a victim has come to.
pub(super) enum Choice {
    /// This folio, which is still in its place.
    Victim(Slot),
    Again,
    /// There is nothing to evict, or the policy has failed.
    Nothing,
}

impl<P: Policy> Engine<P> {
    #[inline(always)]
    pub(super) fn start(&mut self, setup: &Setup) {
        self.cache.0.start(setup.tables);
        self.resize(setup.capacity);
        self.policy.configure(&setup.values);
    }

    /// What has happened so far.
    #[inline(always)]
    pub fn counts(&self) -> &Counts {
        &self.cache.0.state.counts
    }

    #[inline(always)]
    pub(super) fn step(&mut self, event: &mut Event) -> Step {
        match event.kind {
            kind::ADDED | kind::ADOPTED | kind::READ | kind::REMOVED => self.step_at_page(event),
            kind::EVICT if event.pages > 0 => self.step_evict(event),
            kind::REQUEUE => self.step_requeue(),
            kind::RESIZE => {
                self.resize(event.pages);
                Step::Done
            }
            _ => Step::Done,
        }
    }

    #[inline(always)]
    fn resize(&mut self, pages: u64) {
        self.cache.0.state.capacity = pages.clamp(1, PAGES_MAX);
    }

    #[inline(always)]
    fn step_at_page(&mut self, event: &mut Event) -> Step {
        match (event.kind, self.cache.0.holder(event.key())) {
            (kind::READ, _) if event.pages == 0 => Step::Done,
            (kind::READ, holder) => {
                let pages = holder.map_or(1, |slot| self.read(slot, event));
                (event.page, event.pages) = (event.page.wrapping_add(pages), event.pages - pages);
                if event.pages > 0 { Step::Again } else { Step::Done }
            }
            (kind::ADOPTED, Some(_)) | (kind::REMOVED, None) => Step::Done,
            // If another has been added there, the event of this one's removal was lost.
            (_, Some(slot)) => {
                self.remove(slot);
                if event.kind == kind::ADDED { Step::Again } else { Step::Done }
            }
            (_, None) => self.step_add(event),
        }
    }

    #[inline(always)]
    fn step_add(&mut self, event: &Event) -> Step {
        let is_folio = event.pages.is_power_of_two()
            && event.pages <= 1 << ORDER_MAX
            && event.page & (event.pages - 1) == 0;
        if !is_folio {
            return Step::Done;
        }
        let (slot, step) = match self.overdue() {
            Some(slot) => {
                self.cache.0.unlink(slot);
                (slot, Step::Again)
            }
            None => {
                let (key, order) = (event.key(), (event.pages - 1).count_ones());
                let lookup = self.cache.0.lookup(key);
                let Some(slot) = self.insert(key, lookup, order, event.class.into()) else {
                    return Step::Done;
                };
                if event.kind == kind::ADDED {
                    self.cache.0.state.period_pages += event.pages;
                    self.await_read(slot);
                    return Step::Done;
                }
                self.cache.0.node_mut(slot).set(WAS_READ, 1);
                (slot, Step::Done)
            }
        };
        self.offer(slot);
        step
    }

    /// Makes a resident folio, which is nowhere yet, where `lookup` has found none.
    #[inline(always)]
    pub(super) fn insert(
        &mut self,
        key: Key,
        lookup: Lookup,
        order: u32,
        class: u32,
    ) -> Option<Slot> {
        let store = &mut self.cache.0;
        let (slot, from) = match lookup {
            Lookup::Found(ghost) => (ghost, store.unlink(ghost)),
            Lookup::Absent if let Some(slot) = store.allocate() => {
                store.index(slot, key);
                store.node_mut(slot).data = FromZeros::new_zeroed();
                (slot, Place::NOWHERE)
            }
            Lookup::Absent | Lookup::Crowded => {
                store.state.counts.untracked += 1 << order;
                return None;
            }
        };
        let node = store.node_mut(slot);
        node.bits = 0;
        node.set(PLACE, Place::NOWHERE.0);
        node.set(FROM, from.0);
        node.set(ORDER, order);
        node.set(CLASS, class);
        store.state.orders[order] += 1;
        store.state.counts.resident += 1 << order;
        Some(slot)
    }

    #[inline(always)]
    fn await_read(&mut self, slot: Slot) {
        let period = self.cache.0.state.period;
        self.cache.0.node_mut(slot).set(PERIOD, period);
        self.cache.0.link_newest(Place::UNREAD, slot);
    }

    /// When a period is over, an unread folio of the one before. Once there is none, the next begins.
    #[inline(always)]
    fn overdue(&mut self) -> Option<Slot> {
        let store = &mut self.cache.0;
        let length = (store.state.capacity / PERIODS_PER_CAPACITY).min(PERIOD_PAGES_MAX);
        if store.state.period_pages <= length {
            return None;
        }
        let oldest = store.oldest(Place::UNREAD);
        let overdue = oldest.filter(|&slot| store.node(slot).get(PERIOD) != store.state.period);
        if overdue.is_none() {
            (store.state.period, store.state.period_pages) = (store.state.period ^ 1, 0);
        }
        overdue
    }

    /// Notes the part of a read that lies in this folio, and says how many pages that is.
    #[inline(always)]
    fn read(&mut self, slot: Slot, event: &Event) -> u64 {
        let node = self.cache.0.node_mut(slot);
        let size = node.pages();
        let pages = event.pages.min(size - (event.page & (size - 1)));
        let (progress, was_read) = (u64::from(node.get(PROGRESS)), node.get(WAS_READ) != 0);
        node.set(PROGRESS, ((progress + pages) & (size - 1)) as u32);
        if !was_read {
            self.cache.0.state.counts.first_reads += pages.min(size - progress);
        }
        if progress + pages >= size {
            self.used(slot, event.class.into());
        }
        pages
    }

    /// A resident folio has been read through.
    #[inline(always)]
    pub(super) fn used(&mut self, slot: Slot, class: u32) {
        let node = self.cache.0.node_mut(slot);
        let (place, was_read) = (node.place(), node.get(WAS_READ) != 0);
        node.set(WAS_READ, 1);
        node.set(CLASS, class);
        node.set(SURVIVALS, 0);
        if place.is_list() && was_read {
            self.advance(slot);
            self.policy.accessed(&mut self.cache, Folio(slot));
        } else if place == Place::UNREAD || place == Place::UNWANTED {
            self.cache.0.unlink(slot);
            self.offer(slot);
        }
    }

    #[inline(always)]
    fn advance(&mut self, slot: Slot) {
        let pages = self.cache.0.node(slot).pages();
        let state = &mut *self.cache.0.state;
        state.now += pages;
        state.uses += 1;
        if state.uses.is_multiple_of(TICK_USES) {
            self.policy.tick(&mut self.cache);
        }
    }

    /// Gives the policy a folio that is nowhere.
    #[inline(always)]
    fn offer(&mut self, slot: Slot) {
        let is_admitted = self.admit(slot);
        self.place(slot, is_admitted);
    }

    #[inline(always)]
    pub(super) fn admit(&mut self, slot: Slot) -> bool {
        self.advance(slot);
        self.policy.admit(&mut self.cache, Folio(slot))
    }

    #[inline(always)]
    pub(super) fn place(&mut self, slot: Slot, is_admitted: bool) {
        self.cache.0.state.arriving = slot;
        if is_admitted {
            self.policy.added(&mut self.cache, Folio(slot));
        }
        self.settle(slot);
    }

    /// Every resident folio is somewhere, whatever the policy has left undone.
    #[inline(always)]
    fn settle(&mut self, slot: Slot) {
        if self.cache.0.state.arriving == slot {
            self.cache.discard(Folio(slot));
        }
    }

    #[inline(always)]
    fn step_evict(&mut self, event: &mut Event) -> Step {
        let slot = match self.choose() {
            Choice::Victim(slot) => slot,
            Choice::Again => return Step::Again,
            Choice::Nothing => return Step::Done,
        };
        let from = self.cache.0.unlink(slot);
        self.cache.0.link_newest(Place::LEAVING, slot);
        let node = self.cache.0.node_mut(slot);
        node.set(FROM, from.0);
        event.pages = event.pages.saturating_sub(node.pages());
        Step::Named(Victim { file: node.file, pages: node.pages() as u32, page: node.page })
    }

    /// What was not admitted goes first, and what has not been read goes last.
    #[inline(always)]
    pub(super) fn choose(&mut self) -> Choice {
        let store = &mut self.cache.0;
        if store.pages(Place::UNWANTED) > 0 {
            return store.oldest(Place::UNWANTED).map_or(Choice::Nothing, Choice::Victim);
        }
        if (0..LISTS).all(|list| store.pages(Place(list)) == 0) {
            return store.oldest(Place::UNREAD).map_or(Choice::Nothing, Choice::Victim);
        }
        let named = self.policy.evict(&mut self.cache);
        let is_listed = named.is_some_and(|folio| self.cache.list_of(folio).is_some());
        let state = &mut *self.cache.0.state;
        let idle_steps = core::mem::take(&mut state.idle_steps);
        match named {
            Some(Folio(slot)) if is_listed => return Choice::Victim(slot),
            Some(_) => state.counts.bad_victims += 1,
            None if idle_steps / IDLE_STEPS_PER_PAGE_MAX > state.counts.resident => {
                state.counts.stalls += 1;
            }
            None => {
                state.idle_steps = idle_steps + 1;
                return Choice::Again;
            }
        }
        Choice::Nothing
    }

    #[inline(always)]
    fn step_requeue(&mut self) -> Step {
        let store = &mut self.cache.0;
        let Some(slot) = store.oldest(Place::LEAVING) else { return Step::Done };
        store.unlink(slot);
        let node = store.node_mut(slot);
        let (from, survivals, pages) = (Place(node.get(FROM)), node.get(SURVIVALS), node.pages());
        node.set(SURVIVALS, survivals + 1);
        store.state.counts.survived += pages;
        if survivals >= SURVIVALS_MAX {
            store.state.counts.untracked += pages;
            self.depart(slot, from, false);
        } else if from.is_list() {
            store.state.arriving = slot;
            self.policy.survived(&mut self.cache, Folio(slot), List(from));
            self.settle(slot);
        } else {
            // Waiting there gives its writeback time to finish.
            self.await_read(slot);
        }
        Step::Again
    }

    /// A resident folio has gone.
    #[inline(always)]
    fn remove(&mut self, slot: Slot) {
        let store = &mut self.cache.0;
        let (place, node) = (store.unlink(slot), store.node(slot));
        let (evicted, pages) = (place == Place::LEAVING, node.pages());
        let from = if evicted { Place(node.get(FROM)) } else { place };
        let counts = &mut store.state.counts;
        *(if evicted { &mut counts.evicted } else { &mut counts.taken }) += pages;
        self.depart(slot, from, evicted);
    }

    /// Ends the residence of a folio that is nowhere.
    #[inline(always)]
    pub(super) fn depart(&mut self, slot: Slot, from: Place, evicted: bool) {
        let order = self.cache.0.node(slot).get(ORDER);
        let state = &mut *self.cache.0.state;
        state.orders[order] -= 1;
        state.counts.resident -= 1 << order;
        state.departing = slot;
        if from.is_list() {
            let how = Departure { from: List(from), evicted };
            self.policy.removed(&mut self.cache, Folio(slot), how);
        }
        if self.cache.0.state.departing == slot {
            self.cache.0.state.departing = Slot::NONE;
            self.cache.0.release(slot);
        }
    }
}
