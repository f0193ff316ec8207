//! The small completion interface that a worker's logic sits on.
//!
//! Each operation takes its memory by value and gives it back in exactly one [`Event`], so the
//! worker is safe code and cannot touch what the kernel is using.

mod epoll;
pub(crate) mod socket;
mod threads;
mod uring;

use std::io;
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};

pub(crate) use self::epoll::Epoll;
pub(crate) use self::uring::Uring;
use crate::buffer::{Batch, Buffer};
use crate::storage::Disk;

/// The most that one receive brings.
pub(crate) const RECEIVE_BYTES: usize = 256 << 10;
/// The most parts that one system call sends.
const SEND_PARTS_MAX: usize = 1024;

/// Which command a disk operation is for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Token {
    pub(crate) connection: usize,
    pub(crate) slot: u16,
    /// Which of a chain's pieces.
    pub(crate) piece: u16,
}

/// Work for a disk. It is done in full, or it fails.
#[derive(Debug)]
pub(crate) enum DiskOp {
    Read { offset: u64, buffer: Buffer },
    Write { offset: u64, buffer: Buffer },
    Sync,
    Zero { range: Range<u64>, deallocate: bool },
    Discard { ranges: Vec<Range<u64>> },
}

/// Bytes from a socket, in one of the driver's buffers.
#[derive(Debug)]
pub(crate) struct Received {
    pub(crate) buffer: Buffer,
    pub(crate) len: usize,
    /// For the driver.
    pub(crate) id: u16,
}

#[derive(Debug)]
pub(crate) enum Event {
    /// `None` if the host has closed the connection, or it has failed.
    Received(usize, Option<Received>),
    /// False if the batch could not all be sent.
    Sent(usize, Batch, bool),
    Disk(Token, DiskOp, io::Result<()>),
    /// The [`Bell`] has rung.
    Woken,
}

/// Sockets are named by small numbers that the worker chooses. A socket has at most one receive
/// and one send outstanding.
pub(crate) trait Driver {
    type Socket;

    fn attach(&mut self, id: usize, socket: Self::Socket) -> io::Result<()>;
    /// Closes a socket that has nothing outstanding, and drops what the host has left unread.
    fn detach(&mut self, id: usize);
    /// With [`Shutdown::Both`], whatever is outstanding on the socket ends soon.
    fn shut_down(&mut self, id: usize, how: Shutdown);
    fn receive(&mut self, id: usize);
    fn recycle(&mut self, received: Received);
    fn send(&mut self, id: usize, batch: Batch);
    fn start(&mut self, token: Token, disk: &Arc<Disk>, op: DiskOp);

    /// The memory that the kernel holds for a socket, in both directions.
    fn socket_bytes(&mut self, id: usize) -> usize;
    /// Makes a send wait while the socket has `bytes` that it could not yet pass on.
    fn limit_unsent(&mut self, id: usize, bytes: usize);
    /// Makes every receive bring at most `bytes`, up to [`RECEIVE_BYTES`], even one that has begun.
    /// The next few may still bring what was allowed before.
    fn limit_receives(&mut self, bytes: usize);

    /// Gets all that was asked for under way, and waits until there may be an event.
    fn wait(&mut self, at_most: Option<Duration>) -> io::Result<()>;
    /// The next of the events that [`Driver::wait`] found.
    fn next_event(&mut self) -> Option<Event>;
    fn now(&self) -> Instant {
        Instant::now()
    }
}

/// Wakes a worker from another thread.
#[derive(Clone, Debug)]
pub(crate) struct Bell(Arc<OwnedFd>);

impl Bell {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    pub(crate) fn ring(&self) {
        // It fails only if the count is at its maximum, and then it is ringing already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    fn silence(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Entry `id` of a table that grows as needed.
fn entry<T>(table: &mut Vec<Option<T>>, id: usize) -> &mut Option<T> {
    if table.len() <= id {
        table.resize_with(id + 1, || None);
    }
    &mut table[id]
}
