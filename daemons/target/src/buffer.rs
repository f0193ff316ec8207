//! A worker's memory for data: aligned buffers, and the batches that it sends.

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use crate::limits::{SPARE_BYTES_MAX, TRANSFER_BYTES_MAX};

const SMALLEST_BITS: u32 = 12;
const CLASSES: usize = (TRANSFER_BYTES_MAX.ilog2() - SMALLEST_BITS + 1) as usize;

/// Bytes that are aligned for O_DIRECT and stay where they are when this is moved. They begin as
/// whatever the last user left, so only what has been filled may be sent.
#[derive(Debug)]
pub(crate) struct Buffer {
    map: MmapMut,
    len: usize,
}

impl Buffer {
    pub(crate) fn new(len: usize) -> Self {
        let map =
            MmapMut::map_anon(len).unwrap_or_else(|_| handle_alloc_error(Layout::new::<u8>()));
        Self { map, len }
    }

    /// The memory that it takes.
    pub(crate) fn capacity(&self) -> usize {
        self.map.len()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.map[..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map[..self.len]
    }
}

/// Buffers in sizes that are powers of two, reused most recent first.
///
/// It grows to the load and never refuses, so that no connection waits for memory that another
/// holds. What bounds it is that each connection keeps to the worker's budget.
#[derive(Debug, Default)]
pub(crate) struct Pool {
    spare: [Vec<Buffer>; CLASSES],
    spare_bytes: usize,
    #[cfg(test)]
    lent_bytes: usize,
}

impl Pool {
    #[inline]
    fn class(len: usize) -> usize {
        (len.next_power_of_two().ilog2().saturating_sub(SMALLEST_BITS)) as usize
    }

    /// A buffer of `len` bytes, at most one transfer.
    #[inline]
    pub(crate) fn take(&mut self, len: usize) -> Buffer {
        let class = Self::class(len);
        let capacity = 1 << (class as u32 + SMALLEST_BITS);
        let spare = self.spare[class].pop().inspect(|_| self.spare_bytes -= capacity);
        #[cfg(test)]
        {
            self.lent_bytes += capacity;
        }
        Buffer { len, ..spare.unwrap_or_else(|| Buffer::new(capacity)) }
    }

    #[inline]
    pub(crate) fn give(&mut self, buffer: Buffer) {
        #[cfg(test)]
        {
            self.lent_bytes -= buffer.capacity();
        }
        if self.spare_bytes < SPARE_BYTES_MAX {
            self.spare_bytes += buffer.capacity();
            self.spare[Self::class(buffer.capacity())].push(buffer);
        }
    }

    #[cfg(test)]
    pub(crate) fn lent_bytes(&self) -> usize {
        self.lent_bytes
    }

    /// Gives the unused buffers back to the system.
    pub(crate) fn trim(&mut self) {
        (self.spare, self.spare_bytes) = Default::default();
    }
}

/// What goes out in one send: PDUs, with buffers to be sent in place between them.
#[derive(Debug, Default)]
pub(crate) struct Batch {
    pub(crate) bytes: Vec<u8>,
    /// Each goes before that index of `bytes`.
    attached: Vec<(usize, Buffer)>,
    attached_bytes: usize,
    /// The most that `bytes` has held before. That memory is kept for its next use.
    kept_bytes: usize,
    /// Whether the driver may spread it over several turns.
    pub(crate) in_pieces: bool,
}

impl Batch {
    #[inline]
    pub(crate) fn attach(&mut self, before: usize, buffer: Buffer) {
        self.attached_bytes += buffer.capacity();
        self.attached.push((before, buffer));
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Whether it holds buffers that a disk has filled.
    #[inline]
    pub(crate) fn has_attachments(&self) -> bool {
        !self.attached.is_empty()
    }

    /// The memory that its contents take.
    #[inline]
    pub(crate) fn held_bytes(&self) -> usize {
        self.bytes.len() + self.attached_bytes
    }

    /// The memory that it takes, with what it keeps from earlier contents.
    #[inline]
    pub(crate) fn memory_bytes(&self) -> usize {
        self.bytes.len().max(self.kept_bytes) + self.attached_bytes
    }

    /// Frees what it keeps from earlier contents, if that is more than `most` bytes.
    #[inline]
    pub(crate) fn trim(&mut self, most: usize) {
        if self.kept_bytes > most {
            self.bytes.shrink_to_fit();
            self.kept_bytes = 0;
        }
    }

    /// What is left to send after `sent` bytes. No part is empty.
    #[inline]
    pub(crate) fn parts(&self, mut sent: usize) -> impl Iterator<Item = &[u8]> {
        let mut from = 0;
        let pairs = self.attached.iter().flat_map(move |(before, buffer)| {
            [&self.bytes[std::mem::replace(&mut from, *before)..*before], &buffer[..]]
        });
        let tail = &self.bytes[self.attached.last().map_or(0, |(before, _)| *before)..];
        pairs.chain([tail]).filter_map(move |part| {
            let skipped = sent.min(part.len());
            sent -= skipped;
            Some(&part[skipped..]).filter(|part| !part.is_empty())
        })
    }

    #[inline]
    pub(crate) fn clear(&mut self, pool: &mut Pool) {
        self.kept_bytes = self.kept_bytes.max(self.bytes.len());
        self.bytes.clear();
        self.attached.drain(..).for_each(|(_, buffer)| pool.give(buffer));
        self.attached_bytes = 0;
    }
}
