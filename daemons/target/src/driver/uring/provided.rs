//! Receive buffers that the kernel picks from, so that an idle connection holds none.
//!
//! The kernel takes them in turn, and copying is far faster into memory that is still in the cache.
//! So it is lent only a few more than a turn uses, and those that were used last.

use std::io;
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::IoUring;
use io_uring::types::BufRingEntry;
use memmap2::MmapRaw;

use crate::buffer::Buffer;
use crate::driver::{RECEIVE_BYTES, Received};

pub(super) const GROUP: u16 = 0;
/// What has been lent cannot be taken back, so an idle worker keeps all of these: 4 MiB.
const BUFFERS: u16 = 16;

pub(super) struct Provided {
    ring: MmapRaw,
    tail: u16,
    /// By ID. Those that are here may be written by the kernel, and are not to be touched.
    lent: Vec<Option<Buffer>>,
    spare: Vec<(u16, Buffer)>,
    /// The receives that have taken a buffer in this turn.
    demand: usize,
    /// How many should be lent.
    wanted: usize,
    /// How much of a buffer is lent from now on.
    pub(super) lent_bytes: usize,
}

impl Provided {
    /// # Safety
    ///
    /// The result must not be dropped while `uring` has a receive outstanding.
    pub(super) unsafe fn register(uring: &IoUring) -> io::Result<Self> {
        let ring = MmapRaw::from(memmap2::MmapMut::map_anon(
            usize::from(BUFFERS) * size_of::<BufRingEntry>(),
        )?);
        // SAFETY: the mapping is aligned to a page and has room for that many entries. The kernel
        // reads it only for a receive, and the caller keeps it until there is none.
        unsafe {
            uring.submitter().register_buf_ring_with_flags(
                ring.as_ptr() as u64,
                BUFFERS,
                GROUP,
                0,
            )?
        };
        let lent = (0..BUFFERS).map(|_| None).collect();
        let spare = (0..BUFFERS).map(|id| (id, Buffer::new(RECEIVE_BYTES))).collect();
        Ok(Self { ring, tail: 0, lent, spare, demand: 0, wanted: 1, lent_bytes: RECEIVE_BYTES })
    }

    /// Lends what the next turn may need, and says how many the kernel then has.
    #[inline]
    pub(super) fn replenish(&mut self) -> usize {
        if self.demand > 0 {
            self.wanted = (self.wanted - 1).max(2 * std::mem::take(&mut self.demand));
            self.wanted = self.wanted.min(BUFFERS.into());
        }
        while usize::from(BUFFERS) - self.spare.len() < self.wanted {
            let (id, buffer) = self.spare.pop().expect("no more are wanted than there are");
            self.lend(id, buffer);
        }
        usize::from(BUFFERS) - self.spare.len()
    }

    #[inline]
    pub(super) fn recycle(&mut self, received: Received) {
        self.spare.push((received.id, received.buffer));
    }

    #[inline]
    fn lend(&mut self, id: u16, mut buffer: Buffer) {
        // A `Received` can be made up, and replacing a lent buffer would free it under the kernel.
        assert!(self.lent[usize::from(id)].is_none(), "buffer {id} is lent twice");
        let entries = self.ring.as_mut_ptr().cast::<BufRingEntry>();
        // SAFETY: the index is inside the mapping. There are as many entries as IDs, and this
        // ID is not lent, so the kernel has finished with the entry at the tail. It
        // reads the ring only while this thread is inside io_uring_enter (DEFER_TASKRUN).
        let entry = unsafe { &mut *entries.add(usize::from(self.tail % BUFFERS)) };
        entry.set_addr(buffer.as_mut_ptr() as u64);
        entry.set_len(buffer.len().min(self.lent_bytes) as u32);
        entry.set_bid(id);
        self.lent[usize::from(id)] = Some(buffer);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: `entries` is the ring's start, and the tail is an aligned u16 in its first entry.
        let tail = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(entries).cast_mut()) };
        tail.store(self.tail, Ordering::Release);
    }

    /// Takes back the buffer that a completion names.
    #[inline]
    pub(super) fn take(&mut self, id: u16, len: usize) -> Received {
        let buffer = self.lent[usize::from(id)].take().expect("the kernel names a lent buffer");
        self.demand += 1;
        Received { buffer, len, id }
    }
}
