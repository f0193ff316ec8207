//! First in, first out.

use downstack_policy::eviction::{About, Cache, Folio, List, Policy};
use zerocopy::FromZeros;

const QUEUE: List = List::new(0);

/// The policy `fifo`.
#[derive(FromZeros)]
pub struct Fifo;

impl Policy for Fifo {
    type Data = ();

    const ABOUT: About = About::new("fifo", "Evicts what came in first.")
        .helping("Logs and queues, whose data is wanted only while it is new.")
        .hurting("Anything with popular pages, which it evicts like the rest.");

    fn added(&mut self, cache: &mut Cache<()>, folio: Folio) {
        cache.push(QUEUE, folio);
    }

    fn evict(&mut self, cache: &mut Cache<()>) -> Option<Folio> {
        cache.oldest(QUEUE)
    }
}
