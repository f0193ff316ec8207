//! Keeps a write that a host has given up on from landing after a newer connection's.
//!
//! A host that loses a connection makes a new one and writes again, while the first write may
//! still be on its way to a slow disk, and perhaps before the target has noticed the loss. So:
//!
//! 1. A new I/O queue writes nothing until every write that the subsystem had taken before, on any
//!    worker, has ended. That is its [`Barrier`].
//! 2. A connection that closes drops the writes that it has not started. While it has some on a
//!    disk, nobody else starts one: see [`crate::subsystem::Subsystem::dying_writers`].

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use crate::subsystem::Subsystem;

/// Names a subsystem while something else keeps it alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SubsystemKey(usize);

impl SubsystemKey {
    pub(super) fn of(subsystem: &Arc<Subsystem>) -> Self {
        Self(Arc::as_ptr(subsystem).addr())
    }
}

/// Counts the workers that still have writes from before a connection was made.
#[derive(Debug)]
pub(crate) struct Barrier {
    subsystem: Arc<Subsystem>,
    workers_left: AtomicUsize,
}

impl Barrier {
    pub(crate) fn new(subsystem: &Arc<Subsystem>, workers: usize) -> Arc<Self> {
        Arc::new(Self { subsystem: Arc::clone(subsystem), workers_left: workers.into() })
    }

    pub(super) fn subsystem(&self) -> SubsystemKey {
        SubsystemKey::of(&self.subsystem)
    }

    pub(super) fn is_passed(&self) -> bool {
        self.workers_left.load(Ordering::Acquire) == 0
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
    pub(super) fn end(&mut self, subsystem: SubsystemKey, write: WriteNumber) {
        if !self.held.is_empty() {
            self.settle(|held, barrier| barrier.subsystem() == subsystem && write <= held.last);
        }
    }

    /// Holds `barrier` up until the `writes` of its subsystem that are under way have ended.
    pub(super) fn hold(&mut self, barrier: Weak<Barrier>, writes: usize) {
        self.held.push(Held { barrier, last: self.last, writes_left: writes });
        self.settle(|_, _| false);
    }

    fn settle(&mut self, one_ended: impl Fn(&Held, &Barrier) -> bool) {
        self.held.retain_mut(|held| {
            let Some(barrier) = held.barrier.upgrade() else { return false };
            held.writes_left -= usize::from(one_ended(held, &barrier));
            if held.writes_left == 0 {
                barrier.workers_left.fetch_sub(1, Ordering::Release);
            }
            held.writes_left > 0
        });
    }
}
