//! A segmented LRU, to start from. docs/policies.md says what a policy can do.

use downstack_policy::eviction::{About, Cache, Folio, List, Parameter, Policy, Value, Values};
use zerocopy::FromZeros;

const ON_TRIAL: List = List::new(0);
const PROVEN: List = List::new(1);

/// The policy `the-name`.
#[derive(FromZeros)]
pub struct TheType {
    proven: Value,
}

impl Policy for TheType {
    type Data = ();

    const ABOUT: About = About::new("the-name", "Evicts what has had no hit before what has.")
        .helping("Popular pages beside scans.")
        .hurting("Loops larger than the cache.")
        .with(Parameter::fraction("proven", 0.8, 0.0..=1.0, "The share for what has had a hit."));

    fn configure(&mut self, &[proven, ..]: &Values) {
        self.proven = proven;
    }

    fn added(&mut self, cache: &mut Cache<()>, folio: Folio) {
        cache.push(ON_TRIAL, folio);
    }

    fn accessed(&mut self, cache: &mut Cache<()>, folio: Folio) {
        cache.push(PROVEN, folio);
    }

    fn evict(&mut self, cache: &mut Cache<()>) -> Option<Folio> {
        if cache.pages(PROVEN) > self.proven.of(cache.capacity()) || cache.pages(ON_TRIAL) == 0 {
            cache.push(ON_TRIAL, cache.oldest(PROVEN)?);
            return None;
        }
        cache.oldest(ON_TRIAL)
    }
}
