//! An engine on the heap, and the two ways to drive it: by events, or by requests.

use alloc::boxed::Box;

use zerocopy::FromZeros;

use super::abi::{Event, Setup, Victim};
use super::engine::{Choice, Engine, Step};
use super::index::Lookup;
use super::node::WAS_READ;
use super::store::Store;
use crate::eviction::{Cache, Class, Key, Policy};

pub(crate) type Own<T> = Box<T>;

pub(crate) struct Table<T>(Box<[T]>);

impl<T> Table<T> {
    fn zeroed(len: u32) -> Result<Self, NoMemory>
    where
        T: FromZeros,
    {
        <[T]>::new_box_zeroed_with_elems(len as usize).map(Self).map_err(|_| NoMemory)
    }

    #[inline(always)]
    pub(super) fn get(&self, index: u32) -> Option<&T> {
        self.0.get(index as usize)
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        self.0.get_mut(index as usize)
    }

    /// Starts to bring an entry into the processor's cache.
    #[inline(always)]
    #[cfg_attr(target_arch = "x86_64", expect(unsafe_code, reason = "the hint is an intrinsic"))]
    fn prefetch(&self, index: u32) {
        let _entry = self.0.as_ptr().wrapping_add(index as usize);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has SSE, and a prefetch of any address is harmless.
        unsafe {
            use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(_entry.cast());
        }
    }
}

/// The tables could not be allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NoMemory;

impl<P: Policy> Engine<P> {
    /// An empty cache. Its memory is touched only as it fills.
    pub fn new(setup: &Setup) -> Result<Self, NoMemory> {
        let store = Store {
            state: FromZeros::new_box_zeroed().map_err(|_| NoMemory)?,
            nodes: Table::zeroed(setup.tables.nodes)?,
            buckets: Table::zeroed(setup.tables.bucket_pairs)?,
        };
        let policy = P::new_box_zeroed().map_err(|_| NoMemory)?;
        let mut engine = Self { policy, cache: Cache(store) };
        engine.start(setup);
        Ok(engine)
    }

    /// Does what the eBPF program does with an event.
    pub fn handle(&mut self, mut event: Event, mut name: impl FnMut(Victim)) {
        loop {
            match self.step(&mut event) {
                Step::Done => return,
                Step::Again => {}
                Step::Named(victim) => name(victim),
            }
        }
    }

    /// Uses a page of a cache that is driven only this way, and says whether it was a hit. On a
    /// miss the policy makes room, and the page is brought in as a folio of its own. If the policy
    /// fails, the cache overflows and [`Self::counts`] says why.
    #[inline(always)]
    pub fn request(&mut self, key: Key, class: Class) -> bool {
        let (lookup, class) = (self.cache.0.lookup(key), class.number().into());
        if let Lookup::Found(slot) = lookup
            && !self.cache.0.node(slot).place().is_ghosts()
        {
            self.used(slot, class);
            return true;
        }
        let Some(slot) = self.insert(key, lookup, 0, class) else { return false };
        self.cache.0.node_mut(slot).set(WAS_READ, 1);
        let is_admitted = self.admit(slot);
        while self.counts().resident > self.cache.capacity() {
            match self.choose() {
                Choice::Victim(victim) => {
                    let from = self.cache.0.unlink(victim);
                    self.cache.0.state.counts.evicted += 1;
                    self.depart(victim, from, true);
                }
                Choice::Again => {}
                Choice::Nothing => break,
            }
        }
        self.place(slot, is_admitted);
        false
    }

    /// Hints that `later` will be requested in a while, and `soon`, which has been `later`, sooner.
    #[inline(always)]
    pub fn expect(&self, soon: Key, later: Key) {
        let store = &self.cache.0;
        store.buckets.prefetch(store.bucket(later) / 2);
        store.nodes.prefetch(store.first_in(store.bucket(soon)).0);
    }
}

/// Makes the eBPF object that is being built export this [`Policy`]. In any other build it only
/// checks that the type is one.
#[macro_export]
macro_rules! export_policy {
    ($policy:ty) => {
        const _: $crate::eviction::About = <$policy as $crate::eviction::Policy>::ABOUT;
    };
}
