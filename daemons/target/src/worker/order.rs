//! Keeps a write that a host has given up on from landing after a newer connection's.
//!
//! A host that loses a connection makes a new one and writes again, while the first write may
//! still be on its way to a slow disk, and perhaps before the target has noticed the loss. So:
//!
//! 1. A new I/O queue writes nothing to a disk until every write that was under way to it, on any
//!    worker, has ended. That is its [`Barrier`].
//! 2. A connection that closes drops the writes that it has not started. While it has some on a
//!    disk, nobody else starts one there: see [`Disk::abandoned_writes`].
//!
//! A write whose bytes are still in the network is beyond both. What stops it is the end of its
//! controller, at the latest when the Keep Alive timer runs out.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::storage::{Disk, DiskKey};

/// The writes from before a connection was made.
#[derive(Debug)]
pub(crate) struct Barrier(Mutex<Outstanding>);

#[derive(Debug)]
struct Outstanding {
    /// Those that have not yet said what they have.
    workers: usize,
    writes: HashMap<DiskKey, usize>,
}

impl Barrier {
    pub(crate) fn new(workers: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Outstanding { workers, writes: HashMap::new() })))
    }

    pub(super) fn blocks(&self, disk: &Disk) -> bool {
        let outstanding = self.0.lock();
        outstanding.workers > 0 || outstanding.writes.contains_key(&disk.key())
    }

    pub(super) fn is_passed(&self) -> bool {
        let outstanding = self.0.lock();
        outstanding.workers == 0 && outstanding.writes.is_empty()
    }
}

/// Places a write among those of its worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Default)]
pub(super) struct WriteNumber(u64);

/// The barriers that one worker is holding up.
#[derive(Debug, Default)]
pub(super) struct WriteOrder {
    last: WriteNumber,
    held: Vec<Held>,
}

#[derive(Debug)]
struct Held {
    barrier: Weak<Barrier>,
    /// It waits for `writes_left` writes numbered up to this.
    last: WriteNumber,
    writes_left: usize,
}

impl WriteOrder {
    /// Numbers a write that has all its data.
    #[inline]
    pub(super) fn begin(&mut self) -> WriteNumber {
        self.last.0 += 1;
        self.last
    }

    /// Notes that a write has ended or has been dropped.
    #[inline]
    pub(super) fn end(&mut self, disk: DiskKey, write: WriteNumber) {
        self.held.retain_mut(|held| {
            let Some(barrier) = held.barrier.upgrade() else { return false };
            if write <= held.last {
                held.writes_left -= 1;
                let writes = &mut barrier.0.lock().writes;
                writes.entry(disk).and_modify(|count| *count -= 1);
                writes.retain(|_, count| *count > 0);
            }
            held.writes_left > 0
        });
    }

    /// Holds `barrier` up for the writes that are under way, given as the disk of each.
    pub(super) fn hold(&mut self, barrier: Weak<Barrier>, writes: impl Iterator<Item = DiskKey>) {
        self.held.retain(|held| held.barrier.strong_count() > 0);
        let Some(strong) = barrier.upgrade() else { return };
        let mut outstanding = strong.0.lock();
        let writes_left =
            writes.map(|disk| *outstanding.writes.entry(disk).or_default() += 1).count();
        outstanding.workers -= 1;
        self.held.extend((writes_left > 0).then_some(Held {
            barrier,
            last: self.last,
            writes_left,
        }));
    }
}
