//! The hash index from a page to its folio or ghost.

use super::abi::ORDER_MAX;
use super::node::{ORDER, Slot};
use super::store::Store;
use crate::eviction::Key;
use crate::eviction::cache::go_on_if;
use crate::repeat;
use crate::wrap::wrap;

/// The verifier needs a bound. With a node for each bucket, one in 10¹⁹ would hold more.
const CHAIN_MAX: u32 = 20;
/// So many pages in a row have buckets in a row, which spares a scan most of its cache misses.
pub(super) const NEIGHBOURS: u32 = 8;

/// What the index has for a folio's first page.
#[derive(Clone, Copy)]
pub(super) enum Lookup {
    Found(Slot),
    Absent,
    /// Absent, and its bucket has no room.
    Crowded,
}

impl<D> Store<D> {
    #[inline(always)]
    pub(super) fn bucket(&self, Key { file, page }: Key) -> u32 {
        const ODD: [u64; 2] = [0x9e37_79b9_7f4a_7c15, 0xd6e8_feb8_6659_fd93];
        let (group, member) = (page / u64::from(NEIGHBOURS), page as u32 % NEIGHBOURS);
        let hash = (group ^ u64::from(file).wrapping_mul(ODD[1])).wrapping_mul(ODD[0]);
        let hash = (hash ^ hash >> 32).wrapping_mul(ODD[1]) >> 32;
        let starts = u64::from(self.state.tables.bucket_pairs.wrapping_sub(NEIGHBOURS)) * 2;
        ((hash.wrapping_mul(starts) >> 32) as u32).wrapping_add(member)
    }

    #[inline(always)]
    pub(super) fn first_in(&self, bucket: u32) -> Slot {
        self.buckets.get(bucket / 2).map_or(Slot::NONE, |pair| pair[wrap::<2>(bucket)])
    }

    #[inline(always)]
    fn set_first_in(&mut self, bucket: u32, slot: Slot) {
        if let Some(pair) = self.buckets.get_mut(bucket / 2) {
            pair[wrap::<2>(bucket)] = slot;
        }
    }

    /// The folio or ghost that starts at `key`.
    #[inline(always)]
    pub(super) fn lookup(&self, key: Key) -> Lookup {
        let mut slot = self.first_in(self.bucket(key));
        for _ in 0..CHAIN_MAX {
            let Some(node) = slot.folio().and_then(|slot| self.nodes.get(slot.0)) else {
                return Lookup::Absent;
            };
            if node.page == key.page && node.file == key.file {
                return Lookup::Found(slot);
            }
            slot = node.chain;
        }
        Lookup::Crowded
    }

    /// The resident folio that holds `key`. Each size of folio that is present costs a lookup.
    #[inline(always)]
    pub(super) fn holder(&mut self, key: Key) -> Option<Slot> {
        self.state.found = Slot::NONE;
        repeat(ORDER_MAX + 1, |order| {
            if self.state.orders[order] > 0
                && let Lookup::Found(slot) =
                    self.lookup(Key { page: key.page & u64::MAX.wrapping_shl(order), ..key })
                && self.node(slot).get(ORDER) >= order
                && !self.node(slot).place().is_ghosts()
            {
                self.state.found = slot;
            }
            go_on_if(!self.state.found.is_folio())
        });
        self.state.found.folio()
    }

    /// Enters a node under a key that is [`Lookup::Absent`].
    #[inline(always)]
    pub(super) fn index(&mut self, slot: Slot, key: Key) {
        let bucket = self.bucket(key);
        let chain = self.first_in(bucket);
        let node = self.node_mut(slot);
        (node.file, node.page, node.chain) = (key.file, key.page, chain);
        self.set_first_in(bucket, slot);
    }

    #[inline(always)]
    pub(super) fn unindex(&mut self, slot: Slot) {
        let node = self.node(slot);
        let (bucket, rest) = (self.bucket(node.key()), node.chain);
        let mut at = self.first_in(bucket);
        if at == slot {
            return self.set_first_in(bucket, rest);
        }
        for _ in 0..CHAIN_MAX {
            let Some(node) = self.nodes.get_mut(at.0) else { return };
            if node.chain == slot {
                node.chain = rest;
                return;
            }
            at = node.chain;
        }
    }
}
