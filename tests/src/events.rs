//! A page cache that does random things, and tells a policy of them: faithfully, or not.

use std::collections::BTreeMap;

use downstack_policy::eviction::runtime::abi::{Event, Setup, Tables, Victim};
use downstack_policy::eviction::{About, Class, Key};
use fastrand::Rng;

const FILES: u32 = 3;

/// The cache, and the source of its randomness.
pub struct World {
    /// For a policy that is to be told of this world. Its parameters are random too.
    pub setup: Setup,
    /// What is cached: the size of each folio, by its first page.
    pub folios: BTreeMap<Key, u64>,
    random: Rng,
    is_faithful: bool,
    file_pages: u64,
    order_max: u32,
}

impl World {
    /// An unfaithful world loses events, repeats them, makes them up, and overflows the tables.
    pub fn new(about: &About, seed: u64, is_faithful: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let (capacity, mut values) = (random.u64(1..300), about.defaults());
        for (parameter, value) in about.parameters().iter().zip(&mut values) {
            let (min, max) = parameter.range().into_inner();
            let between = (min + random.f64() * (max - min)).min(max);
            let number = [min, max, between, between.floor()].get(random.usize(..8)).copied();
            *value = number.and_then(|number| parameter.value_of(number)).unwrap_or(*value);
        }
        let file_pages = (capacity * random.u64(1..4) / 2).next_multiple_of(16).max(16);
        let room = if is_faithful { file_pages * u64::from(FILES) } else { capacity };
        let setup = Setup { capacity, tables: Tables::new(about, room), values };
        Self {
            setup,
            folios: BTreeMap::new(),
            order_max: random.u32(..5),
            random,
            is_faithful,
            file_pages,
        }
    }

    /// Some reads and removals, and last a request for victims.
    pub fn work(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        for _ in 0..self.random.usize(..60) {
            // Low pages are popular.
            let page = self.random.u64(..self.file_pages).min(self.random.u64(..self.file_pages));
            let key = Key { file: self.random.u32(..FILES), page };
            let class = Class::new(self.random.u8(..3)).unwrap_or_default();
            match (self.random.u8(..20), self.holder(key)) {
                (0, Some(first)) => {
                    events.extend(self.folios.remove(&first).map(|_| Event::removed(key)))
                }
                (1, Some(first)) => events.push(Event::adopted(first, self.folios[&first], class)),
                (2, _) => events.push(Event::resize(self.random.u64(..self.setup.capacity * 2))),
                (kind, holder) => {
                    if holder.is_none() {
                        let (first, pages) = self.bring_in(key);
                        events.push(if kind == 3 { Event::adopted } else { Event::added }(
                            first, pages, class,
                        ));
                    }
                    let pages = if kind < 7 { self.random.u64(..20) } else { 1 };
                    events.push(Event::read(key, pages, class));
                }
            }
        }
        let mut events = self.report(events);
        let excess = self.folios.values().sum::<u64>().saturating_sub(self.setup.capacity);
        events.push(Event::evict(excess + self.random.u64(..3)));
        events
    }

    /// Evicts most of the victims. Some are dirty.
    pub fn evict(&mut self, victims: &[Victim]) -> Vec<Event> {
        let mut events = Vec::new();
        for victim in victims {
            if self.random.u8(..8) > 0 && self.folios.remove(&victim.key()).is_some() {
                events.push(Event::removed(victim.key()));
            }
        }
        events.push(Event::requeue());
        self.report(events)
    }

    fn holder(&self, key: Key) -> Option<Key> {
        let (&first, &pages) = self.folios.range(..=key).next_back()?;
        (first.file == key.file && key.page < first.page + pages).then_some(first)
    }

    fn bring_in(&mut self, key: Key) -> (Key, u64) {
        let sizes = (0..=self.random.u32(..=self.order_max)).rev().map(|order| 1 << order);
        let mut folios = sizes.map(|pages| (Key { page: key.page / pages * pages, ..key }, pages));
        let is_free = |&(first, pages): &(Key, u64)| {
            (0..pages).all(|at| self.holder(Key { page: first.page + at, ..first }).is_none())
        };
        let (first, pages) = folios.find(is_free).expect("the page itself is free");
        self.folios.insert(first, pages);
        (first, pages)
    }

    fn report(&mut self, events: Vec<Event>) -> Vec<Event> {
        if self.is_faithful {
            return events;
        }
        let mut told = Vec::new();
        for event in events {
            let wild =
                Key { file: self.random.u32(..FILES), page: u64::MAX - self.random.u64(..40) };
            let pages = self.random.u64(..70);
            match self.random.u8(..40) {
                0..4 => {}
                4..8 => told.extend([event, event]),
                8..12 => told.insert(self.random.usize(..=told.len()), event),
                12 => told.push(Event::added(wild, pages, Class::DEFAULT)),
                13 => told.push(Event::read(wild, pages, Class::DEFAULT)),
                _ => told.push(event),
            }
        }
        told
    }
}
