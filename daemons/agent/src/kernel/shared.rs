//! Memory that is shared with eBPF programs. Every access to it is atomic.

#![expect(unsafe_code, reason = "the kernel writes to the mapping")]

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use downstack_probes::abi::{Board, Ring};
use memmap2::MmapRaw;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const WORD_BYTES: usize = size_of::<AtomicU32>();

/// A type that may lie in memory which the kernel writes to at any time.
///
/// # Safety
///
/// It is made of atomic integers alone.
pub(super) unsafe trait Atomic {}
// SAFETY: all its fields are atomic words, or arrays and structures of them.
unsafe impl Atomic for Board {}
// SAFETY: likewise.
unsafe impl Atomic for Ring {}
// SAFETY: it is one.
unsafe impl Atomic for AtomicU32 {}

pub(super) fn shared<T: Atomic>(mapping: &MmapRaw) -> &[T] {
    let first = mapping.as_ptr().cast::<T>();
    assert!(first.is_aligned(), "a mapping starts at a page");
    // SAFETY: the mapping is aligned and lives as long as the result. Any bytes are a `T`, and every
    // access to one is atomic.
    unsafe { std::slice::from_raw_parts(first, mapping.len() / size_of::<T>()) }
}

/// A mapping whose values are copied in and out, a word at a time. No reference to a value is ever
/// made, so nothing rests on who else writes to it, or when. Offsets and sizes are of whole words.
pub(crate) struct Copied(MmapRaw);

impl Copied {
    pub(crate) fn new(mapping: MmapRaw) -> Self {
        Self(mapping)
    }

    pub(crate) fn read<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        let (chunks, _) = value.as_mut_bytes().as_chunks_mut::<WORD_BYTES>();
        for (word, chunk) in self.words(offset, chunks.len()).iter().zip(chunks) {
            *chunk = word.load(Relaxed).to_ne_bytes();
        }
        value
    }

    pub(crate) fn write<T: IntoBytes + Immutable + ?Sized>(&self, offset: usize, value: &T) {
        let (chunks, _) = value.as_bytes().as_chunks::<WORD_BYTES>();
        for (word, chunk) in self.words(offset, chunks.len()).iter().zip(chunks) {
            word.store(u32::from_ne_bytes(*chunk), Relaxed);
        }
    }

    fn words(&self, offset: usize, count: usize) -> &[AtomicU32] {
        &shared(&self.0)[offset / WORD_BYTES..][..count]
    }
}
