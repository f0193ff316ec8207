//! The maps, and the helpers that reach them.

#![expect(unsafe_code, reason = "maps are found by name, and helpers by number")]

use core::cell::UnsafeCell;
use core::mem::transmute;

use crate::abi::{Board, QUEUE_BYTES, Record, Ring, SLOTS};

const BPF_MAP_TYPE_HASH: u32 = 1;
const BPF_MAP_TYPE_ARRAY: u32 = 2;
const BPF_MAP_TYPE_RINGBUF: u32 = 27;
const BPF_F_MMAPABLE: u32 = 1 << 10;
const BPF_RB_NO_WAKEUP: u64 = 1;
const BPF_RB_FORCE_WAKEUP: u64 = 2;
const BPF_RB_AVAIL_DATA: u64 = 0;

type Definition = [u32; 7];

#[repr(transparent)]
struct Map(UnsafeCell<Definition>);

// SAFETY: the programs never read or write a definition. They only pass its address.
unsafe impl Sync for Map {}

impl Map {
    const fn new(kind: u32, key: usize, value: usize, entries: u32, flags: u32) -> Self {
        Self(UnsafeCell::new([kind, key as u32, value as u32, entries, flags, 0, 0]))
    }

    /// # Safety
    ///
    /// The map has keys of `K` and values of `V`, and any bytes are a `V`.
    #[inline(always)]
    unsafe fn get<K, V>(&self, key: K) -> Option<&'static V> {
        const BPF_MAP_LOOKUP_ELEM: usize = 1;
        type Helper<K, V> = extern "C" fn(*mut Definition, &K) -> Option<&'static V>;
        // SAFETY: this is the helper's signature, given the caller's promise.
        let lookup = unsafe { transmute::<usize, Helper<K, V>>(BPF_MAP_LOOKUP_ELEM) };
        lookup(self.0.get(), &key)
    }
}

// SAFETY, of the names and the section: nothing else in the object has these names.
#[unsafe(no_mangle)]
#[unsafe(link_section = "maps")]
static WATCHED: Map = Map::new(BPF_MAP_TYPE_HASH, 8, 4, SLOTS as u32, 0);
#[unsafe(no_mangle)]
#[unsafe(link_section = "maps")]
static BOARD: Map = Map::new(BPF_MAP_TYPE_ARRAY, 4, size_of::<Board>(), 1, BPF_F_MMAPABLE);
#[unsafe(no_mangle)]
#[unsafe(link_section = "maps")]
static PROBES_RINGS: Map = Map::new(BPF_MAP_TYPE_ARRAY, 4, size_of::<Ring>(), 1, BPF_F_MMAPABLE);
#[unsafe(no_mangle)]
#[unsafe(link_section = "maps")]
static QUEUE: Map = Map::new(BPF_MAP_TYPE_RINGBUF, 0, 0, QUEUE_BYTES, 0);

/// The slot of the cgroup with this id, if that very cgroup is watched.
#[inline(always)]
pub(crate) fn watched(cgroup: u64) -> Option<u32> {
    // SAFETY: these are the map's types.
    unsafe { WATCHED.get::<u64, u32>(cgroup) }.copied()
}

#[inline(always)]
pub(crate) fn board() -> Option<&'static Board> {
    // SAFETY: these are the map's types.
    unsafe { BOARD.get(0u32) }
}

/// This processor's ring.
#[inline(always)]
pub(crate) fn ring() -> Option<&'static Ring> {
    const BPF_GET_SMP_PROCESSOR_ID: usize = 8;
    // SAFETY: this is the helper's signature, and these are the map's types.
    unsafe {
        PROBES_RINGS.get(transmute::<usize, extern "C" fn() -> u32>(BPF_GET_SMP_PROCESSOR_ID)())
    }
}

/// Adds a record to the queue, and says whether there was room.
#[inline(always)]
pub(crate) fn enqueue(record: &Record, wakes: bool) -> bool {
    const BPF_RINGBUF_OUTPUT: usize = 130;
    type Helper = extern "C" fn(*mut Definition, &Record, usize, u64) -> i64;
    // SAFETY: this is the helper's signature.
    let output = unsafe { transmute::<usize, Helper>(BPF_RINGBUF_OUTPUT) };
    let flags = if wakes { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
    output(QUEUE.0.get(), record, size_of::<Record>(), flags) == 0
}

/// How many bytes of the queue the agent has yet to take.
#[inline(always)]
pub(crate) fn backlog() -> u64 {
    const BPF_RINGBUF_QUERY: usize = 134;
    type Helper = extern "C" fn(*mut Definition, u64) -> u64;
    // SAFETY: this is the helper's signature.
    unsafe { transmute::<usize, Helper>(BPF_RINGBUF_QUERY)(QUEUE.0.get(), BPF_RB_AVAIL_DATA) }
}

/// The entry at `index`, modulo `N`, in a way that the verifier can follow.
#[inline(always)]
pub(crate) fn entry<T, const N: usize>(array: &[T; N], index: u64) -> &T {
    const { assert!(N.is_power_of_two()) };
    // SAFETY: it reads a local. Being volatile, it keeps LLVM from moving or dropping the mask.
    &array[unsafe { core::ptr::read_volatile(&index) } as usize & (N - 1)]
}
