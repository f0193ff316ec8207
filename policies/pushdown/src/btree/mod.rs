//! A point lookup in the B+tree of `downstack-kv`, and the layout of that tree's nodes.
//!
//! A node is a [`NodeHeader`] and then one [`slot`] for each entry, in key order. The entries
//! themselves are packed from the node's end towards its start, so each ends where the one before
//! it starts. A leaf's entry is a key and then its value or a [`ValueRef`]. An interior node's
//! entry is only a key, the least that the next child may hold; its children lie side by side, so
//! it needs no pointer but the first.

#[doc(hidden)]
pub mod batch;
#[doc(hidden)]
pub mod lanes;
mod node;
#[doc(hidden)]
pub mod range;
#[doc(hidden)]
pub mod totals;

use core::mem::offset_of;

use downstack_policy::{Action, Bytes, Cause, Checksum, Frame, Function, Read, Span};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use self::node::{Cursor, Entry, Node};

/// The longest key.
pub const KEY_BYTES_MAX: usize = 1024;
/// A value outside its leaf is read and checksummed in pieces of this size.
pub const VALUE_CHUNK_BYTES: u32 = 256 << 10;
/// The size of a [`slot`].
pub const SLOT_BYTES: u32 = 4;

/// The code of a lookup that ends with the key's value.
pub const FOUND: u32 = 1;
/// The code of a lookup that ends without the key.
pub const ABSENT: u32 = 0;
/// The failure of a lookup that met a node that is damaged or belongs to another store.
pub const BAD_NODE: u32 = 1;
/// The failure of a lookup whose value does not match its checksum.
pub const BAD_VALUE: u32 = 2;

const HEADER_BYTES: u32 = size_of::<NodeHeader>() as u32;
const BY_REFERENCE: u32 = 1 << 31;
/// The level of a lookup that has passed its leaf and is reading the value.
const IN_VALUE: u16 = u16::MAX;

/// The start of every node.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct NodeHeader {
    /// The CRC32C of all the rest of the node.
    pub checksum: U32,
    /// 0 for a leaf.
    pub level: U16,
    /// How many entries there are. An interior node has one child more.
    pub count: U16,
    /// The store that this node belongs to.
    pub generation: U64,
    /// Where this node belongs.
    pub offset: U64,
    /// Where an interior node's first child is; 0 in a leaf.
    pub first_child: U64,
}

/// Where a value is that does not fit in its leaf.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct ValueRef {
    /// Where it starts.
    pub offset: U64,
    /// The XXH3 of its last chunk. Each chunk's is seeded with the one before, and the first
    /// with the generation XOR `offset`.
    pub checksum: U64,
    /// Its length.
    pub len: U32,
}

const _: () = assert!(size_of::<NodeHeader>() == 32 && size_of::<ValueRef>() == 20);

/// Describes an entry: its start in bits 0-15, its key's length in bits 16-30, and in bit 31
/// whether a [`ValueRef`] stands for its value.
pub const fn slot(start: u32, key_len: u32, by_reference: bool) -> u32 {
    start | key_len << 16 | if by_reference { BY_REFERENCE } else { 0 }
}

/// The start and the length of the key that `slot` describes.
#[inline(always)]
pub const fn key_of(slot: u32) -> (u32, u32) {
    (slot & 0xffff, (slot & !BY_REFERENCE) >> 16)
}

/// A lookup's scratch area.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Query {
    generation: U64,
    /// In a node, the search's [`Cursor`]; in a value, the checksum so far.
    progress: U64,
    value_checksum: U64,
    value_left: U32,
    /// The level of the node being read, or [`IN_VALUE`].
    level: U16,
    key_len: U16,
    key: Bytes<KEY_BYTES_MAX>,
}

impl Query {
    /// Makes this the query for `key`, and returns the bytes to send. The chain's first read must
    /// be the root, which is at `root_level`. Returns `None` if no key can be that long.
    pub fn fill(&mut self, generation: u64, root_level: u16, key: &[u8]) -> Option<&[u8]> {
        self.key.as_mut_bytes()[..KEY_BYTES_MAX].get_mut(..key.len())?.copy_from_slice(key);
        (self.generation, self.level) = (generation.into(), root_level.into());
        self.key_len = (key.len() as u16).into();
        self.as_bytes().get(..offset_of!(Self, key) + key.len())
    }
}

/// The function.
pub struct Lookup;

impl Function for Lookup {
    #[inline(always)]
    fn call(frame: Frame<'_>) -> Action {
        let (cause, len) = (frame.cause(), frame.input_len());
        let node = Node { input: frame.input, start: 0, len };
        let query = frame.scratch.view_mut::<Query>();
        match (cause, query.level == IN_VALUE) {
            (Cause::Checksum(checksum), false) => visit_node(frame, node, checksum),
            (Cause::Checksum(checksum), true) => visit_chunk(frame, checksum),
            (_, true) => {
                frame.next.checksum(Checksum::Xxh3, Span::input(0, len), query.progress.get())
            }
            _ if len < HEADER_BYTES => frame.next.fail(BAD_NODE),
            _ => node.check(frame.next),
        }
    }
}

#[inline(always)]
fn visit_node(frame: Frame<'_>, node: Node<'_>, checksum: u64) -> Action {
    let here = frame.last_read(0);
    let Query { level, key_len, .. } = *frame.scratch.view_mut();
    if !node.is_sound(checksum, frame.scratch, here.offset, level.get()) {
        return frame.next.fail(BAD_NODE);
    }
    let Cursor { low: not_above, high, exact, .. } =
        node.search(frame.scratch, offset_of!(Query, key) as u32, key_len.get().into());
    if not_above != high {
        return frame.next.fail(BAD_NODE);
    }
    if level > 0 {
        frame.scratch.view_mut::<Query>().level = level - 1;
        return frame.next.read(Read { offset: node.child(not_above), ..here });
    }
    match node.entry(not_above.wrapping_sub(1)) {
        _ if !exact => frame.next.done(ABSENT, Span::EMPTY),
        None => frame.next.fail(BAD_NODE),
        Some(Entry { value, by_reference: true, .. }) => visit_reference(frame, value),
        Some(Entry { value, end, .. }) => frame.next.done(FOUND, Span::input(value, end - value)),
    }
}

#[inline(always)]
fn visit_reference(frame: Frame<'_>, start: u32) -> Action {
    let (here, leaf) = (frame.last_read(0), frame.input);
    let offset = leaf.u64_at(start + offset_of!(ValueRef, offset) as u32);
    let len = leaf.u32_at(start + offset_of!(ValueRef, len) as u32);
    if len == 0 {
        return frame.next.done(FOUND, Span::EMPTY);
    }
    let query = frame.scratch.view_mut::<Query>();
    query.value_checksum = leaf.u64_at(start + offset_of!(ValueRef, checksum) as u32).into();
    query.progress = (query.generation.get() ^ offset).into();
    (query.value_left, query.level) = (len.into(), IN_VALUE.into());
    frame.next.read(Read { offset, len: len.min(VALUE_CHUNK_BYTES), ..here })
}

#[inline(always)]
fn visit_chunk(frame: Frame<'_>, checksum: u64) -> Action {
    let here = frame.last_read(0);
    let chunk = Span::input(0, here.len);
    let query = frame.scratch.view_mut::<Query>();
    let left = query.value_left.get().saturating_sub(here.len);
    if left > 0 {
        (query.value_left, query.progress) = (left.into(), checksum.into());
        let offset = here.offset.wrapping_add(here.len.into());
        frame.next.emit_and_read(chunk, Read { offset, len: left.min(VALUE_CHUNK_BYTES), ..here })
    } else if checksum == query.value_checksum.get() {
        frame.next.done(FOUND, chunk)
    } else {
        frame.next.fail(BAD_VALUE)
    }
}
