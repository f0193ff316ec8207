//! Divides a worker's memory among its hosts.
//!
//! Nothing ever waits for memory that another connection holds. Instead each connection has an
//! allowance for each direction, which shrinks as its host uses up its room:
//!
//! - Half of the worker's memory goes to whoever asks, but a host never takes more of that half
//!   than it leaves free.
//! - A quarter is divided equally, and a host may always use its share.
//! - The last quarter is for the least allowance, which every connection has.
//!
//! Should the total pass the whole all the same, the worker closes connections of hosts that are
//! over their share: see `memory.rs`.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;

use downstack_nvme::Nqn;

use crate::driver::RECEIVE_BYTES;
use crate::limits::{
    CONNECTION_BYTES_MAX, CONNECTION_BYTES_MIN, QUEUES_BYTES_MAX, TRANSFER_BYTES_MAX,
    WORKER_BYTES_MIN,
};

/// One connection may hold this fraction of its host's room, so that the others get their part.
const ROOM_DIVISOR: usize = 4;
/// The most that a receive brings once three quarters of the memory is used. Whatever a receive
/// brings must be taken in, and small writes take several times their size in buffers.
const SHORT_RECEIVE_BYTES: usize = 8 << 10;

/// In bytes. All but the first are powers of two, and no less than a block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MemoryLimits {
    /// For all the worker's connections.
    pub(crate) worker: usize,
    /// The bounds on a connection's allowance.
    pub(crate) connection_min: usize,
    pub(crate) connection_max: usize,
    /// The longest piece of a Read or a Write.
    pub(crate) piece_max: usize,
}

impl MemoryLimits {
    /// The limits of each worker of a target that has that many.
    pub(crate) fn for_one_of(workers: usize) -> Self {
        Self {
            worker: (QUEUES_BYTES_MAX / workers).max(WORKER_BYTES_MIN),
            connection_min: CONNECTION_BYTES_MIN,
            connection_max: CONNECTION_BYTES_MAX,
            piece_max: TRANSFER_BYTES_MAX as usize,
        }
    }
}

/// What one connection holds.
#[derive(Debug)]
pub(super) struct Account {
    held: usize,
    /// What all its host's connections on this worker hold.
    host_held: Rc<Cell<usize>>,
}

impl Account {
    pub(super) fn held(&self) -> usize {
        self.held
    }
}

#[derive(Debug)]
pub(super) struct Budget {
    pub(super) limits: MemoryLimits,
    held: usize,
    hosts: HashMap<Nqn, Rc<Cell<usize>>>,
    /// What each host may use whatever the others hold.
    share: usize,
    /// The total above which connections are next closed.
    exceeded_above: usize,
}

impl Budget {
    pub(super) fn new(limits: MemoryLimits) -> Self {
        Self { limits, held: 0, hosts: HashMap::new(), share: 0, exceeded_above: limits.worker }
    }

    pub(super) fn held(&self) -> usize {
        self.held
    }

    pub(super) fn open_account(&mut self, host: &Nqn) -> Account {
        let host_held = Rc::clone(self.hosts.entry(host.clone()).or_default());
        self.divide();
        Account { held: 0, host_held }
    }

    pub(super) fn close_account(&mut self, host: &Nqn, mut account: Account) {
        self.record(&mut account, 0);
        // The other reference is the one in `hosts`.
        if Rc::strong_count(&account.host_held) == 2 {
            self.hosts.remove(host);
            self.divide();
        }
    }

    fn divide(&mut self) {
        self.share = self.limits.worker / 4 / self.hosts.len().max(1);
    }

    /// Notes that a connection now holds `bytes`.
    #[inline]
    pub(super) fn record(&mut self, account: &mut Account, bytes: usize) {
        let before = std::mem::replace(&mut account.held, bytes);
        self.held = self.held + bytes - before;
        account.host_held.set(account.host_held.get() + bytes - before);
    }

    /// What a connection may hold of the data that its host sends unasked, in capsules.
    #[inline]
    pub(super) fn capsule_allowance(&self, account: &Account) -> usize {
        let free = (self.limits.worker / 2).saturating_sub(self.held);
        let room = free.max(self.share).saturating_sub(account.host_held.get());
        (room / ROOM_DIVISOR).max(self.limits.connection_min)
    }

    /// What a connection may hold for one direction. It is a power of two.
    #[inline]
    pub(super) fn allowance(&self, account: &Account) -> usize {
        1 << self.capsule_allowance(account).min(self.limits.connection_max).ilog2()
    }

    /// Whether a connection that holds `bytes` for one direction may take more.
    #[inline]
    pub(super) fn has_room(&self, account: &Account, bytes: usize) -> bool {
        bytes < self.limits.connection_min || bytes < self.allowance(account)
    }

    /// The most that one receive should bring.
    #[inline]
    pub(super) fn receive_bytes(&self) -> usize {
        if self.held < self.limits.worker / 4 * 3 { RECEIVE_BYTES } else { SHORT_RECEIVE_BYTES }
    }

    pub(super) fn is_over_share(&self, account: &Account) -> bool {
        account.host_held.get() > self.share
    }

    /// Whether it is time to close connections.
    #[inline]
    pub(super) fn is_exceeded(&mut self) -> bool {
        self.exceeded_above = self.exceeded_above.min(self.tolerated());
        self.held > self.exceeded_above
    }

    /// Makes the budget count as kept until the total grows again. Closed connections take a turn to
    /// give their memory back, and what a disk that hangs holds cannot be freed at all.
    pub(super) fn tolerate(&mut self) {
        self.exceeded_above = self.tolerated();
    }

    #[inline]
    fn tolerated(&self) -> usize {
        if self.held > self.limits.worker {
            self.held + self.limits.worker / 64
        } else {
            self.limits.worker
        }
    }
}
