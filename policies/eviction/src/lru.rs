//! Least recently used.

use downstack_policy::eviction::{About, Cache, Folio, List, Policy};
use zerocopy::FromZeros;

const QUEUE: List = List::new(0);

/// The policy `lru`.
#[derive(FromZeros)]
pub struct Lru;

impl Policy for Lru {
    type Data = ();

    const ABOUT: About = About::new("lru", "Evicts what was used longest ago.")
        .helping("A working set that drifts, and reads of the latest data.")
        .hurting("Scans, which flush it, and loops larger than the cache, which never hit.");

    fn added(&mut self, cache: &mut Cache<()>, folio: Folio) {
        cache.push(QUEUE, folio);
    }

    fn accessed(&mut self, cache: &mut Cache<()>, folio: Folio) {
        cache.push(QUEUE, folio);
    }

    fn evict(&mut self, cache: &mut Cache<()>) -> Option<Folio> {
        cache.oldest(QUEUE)
    }
}
