//! Checks an engine's every invariant, for tests.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::abi::{ORDER_MAX, Victim};
use super::engine::Engine;
use super::index::Lookup;
use super::node::{PLACES, Place, Slot};
use crate::eviction::Policy;

/// What an engine holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Census {
    /// Every resident folio, in order.
    pub resident: Vec<Victim>,
    /// How many ghosts there are.
    pub ghosts: usize,
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(format!($($message)*));
        }
    };
}

impl<P: Policy> Engine<P> {
    /// Walks every ring, bucket and free node, and says what disagrees with the counts.
    pub fn audit(&self) -> Result<Census, String> {
        let (store, mut census) = (&self.cache.0, Census::default());
        let (state, nodes) = (&*store.state, (store.state.used - PLACES) as usize);
        for place in (0..PLACES).map(Place) {
            let ring = self.ring(place, nodes)?;
            let pages: u64 = ring.iter().map(|&slot| store.node(slot).pages()).sum();
            ensure!(
                pages == store.pages(place),
                "{place:?} has {pages} pages, and counts otherwise"
            );
            for node in ring.iter().map(|&slot| store.node(slot)) {
                let folio = Victim { file: node.file, pages: node.pages() as u32, page: node.page };
                if place.is_ghosts() { census.ghosts += 1 } else { census.resident.push(folio) }
            }
        }
        let pages: u64 = census.resident.iter().map(|folio| u64::from(folio.pages)).sum();
        ensure!(pages == state.counts.resident, "{pages} pages are resident: {:?}", state.counts);
        for order in 0..=ORDER_MAX {
            let count = census.resident.iter().filter(|folio| folio.pages == 1 << order).count();
            ensure!(count == state.orders[order] as usize, "order {order} is miscounted");
        }

        let chain = |first: Slot| {
            let slots =
                core::iter::successors(first.folio(), |&slot| store.node(slot).chain.folio());
            slots.take(nodes + 1).count()
        };
        let linked = census.resident.len() + census.ghosts;
        let buckets = 0..state.tables.bucket_pairs * 2;
        let indexed: usize = buckets.map(|bucket| chain(store.first_in(bucket))).sum();
        ensure!(indexed == linked, "{indexed} nodes are indexed, and {linked} are on rings");
        ensure!(linked + chain(state.free) == nodes, "of {nodes} nodes, some have leaked");
        census.resident.sort_unstable();
        Ok(census)
    }

    fn ring(&self, place: Place, nodes: usize) -> Result<Vec<Slot>, String> {
        let (store, mut ring, mut slot) = (&self.cache.0, Vec::new(), place.sentinel());
        loop {
            let next = store.node(slot).newer;
            let node = store.node(next);
            ensure!(node.older == slot && ring.len() <= nodes, "{place:?} is broken at {slot:?}");
            if next == place.sentinel() {
                return Ok(ring);
            }
            ensure!(node.place() == place, "{next:?} is on {place:?}, and says {:?}", node.place());
            let is_indexed =
                matches!(store.lookup(node.key()), Lookup::Found(found) if found == next);
            ensure!(is_indexed, "{next:?} is not in the index");
            ring.push(next);
            slot = next;
        }
    }
}
