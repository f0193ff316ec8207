//! Chooses whose indexes and filters stay in memory. Gets only count their uses, so the cache costs
//! them no lock and no wait.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crate::table::Table;

/// A guide that is loaded counts this many times over, so that two like it do not take turns.
const INCUMBENT_WEIGHT: f64 = 4.0;
/// Each ageing takes an eighth of the uses away.
const AGEING_DIVISOR: u64 = 8;

pub(crate) struct Cache {
    limit: u64,
    /// What the loaded guides took when they were last counted, and those loaded since.
    used: u64,
    wanted: VecDeque<Weak<Table>>,
}

impl Cache {
    pub(crate) fn new(limit: u64) -> Self {
        Self { limit: limit.min(u64::MAX - 1), used: 0, wanted: VecDeque::new() }
    }

    pub(crate) fn used(&self) -> u64 {
        self.used
    }

    /// Keeps the guides with the most uses for their size, drops the rest, and queues those that
    /// are missing.
    pub(crate) fn choose(&mut self, mut tables: Vec<Arc<Table>>, age: bool) {
        tables.sort_by_cached_key(|table| {
            let uses = table.uses.load(Relaxed);
            if age {
                table.uses.fetch_sub(uses.div_ceil(AGEING_DIVISOR), Relaxed);
            }
            let weight = if table.guide.load().is_some() { INCUMBENT_WEIGHT } else { 1.0 };
            let worth = weight * (uses + 1) as f64 / table.guide_bytes.load(Relaxed).max(1) as f64;
            // Positive floats are ordered as their bits are.
            std::cmp::Reverse(worth.to_bits())
        });
        let mut room = self.limit;
        self.used = 0;
        self.wanted.clear();
        for table in &tables {
            let bytes = table.guide_bytes.load(Relaxed);
            match (room.checked_sub(bytes), table.guide.load().is_some()) {
                (None, _) => table.guide.store(None),
                (Some(left), true) => (room, self.used) = (left, self.used + bytes),
                (Some(left), false) => {
                    room = left;
                    self.wanted.push_back(Arc::downgrade(table));
                }
            }
        }
    }

    /// Loads one guide that is missing. Says whether there was one.
    pub(crate) fn load_one(&mut self) -> bool {
        let Some(table) = self.wanted.pop_front() else { return false };
        let Some(table) = table.upgrade() else { return true };
        match table.load_guide(self.limit - self.used) {
            Ok(bytes) => self.used += bytes,
            Err(crate::format::Unusable::Unreadable(_)) => {}
            // It is never chosen again. Its gets meet the same fault, or start from its index.
            Err(_) => table.guide_bytes.store(u64::MAX, Relaxed),
        }
        true
    }
}
