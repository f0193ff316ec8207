//! A point lookup in RocksDB's block-based tables, formats 2 to 7, under the bytewise comparator.
//!
//! The query is a key and a list of [`Probe`]s, one for each of the request's files, newest table
//! first. A probe names the data block that would hold the key, or an index block that leads to
//! it. The first table with an entry for the key decides. Whatever the function does not
//! understand is a failure, and never an absence.

mod search;

use core::mem::offset_of;

use downstack_policy::abi::{DECODED_BYTES, INPUT_BYTES, READS_MAX, SCRATCH_BYTES};
use downstack_policy::{Action, Bytes, Cause, Checksum, Codec, Frame, Function, Read, Span};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use self::search::{Cursor, Outcome};

/// The longest key.
pub const KEY_BYTES_MAX: usize = 16 << 10;
/// The most probes in a query.
pub const PROBES_MAX: usize = 64;
/// The largest block, both as it is stored with its trailer and once it is decoded.
pub const BLOCK_BYTES_MAX: u32 = INPUT_BYTES as u32;
/// What follows each block: its compression, and a checksum.
pub const TRAILER_BYTES: u32 = 5;

/// The code of a lookup that found no entry in any table.
pub const ABSENT: u32 = 0;
/// The code of a lookup that ends with the key's value.
pub const FOUND: u32 = 1;
/// The code of a lookup whose first entry is a deletion.
pub const DELETED: u32 = 2;
/// The failure on a block that is malformed or does not match its checksum.
pub const DAMAGED: u32 = 1;
/// The failure on a block that is larger than [`BLOCK_BYTES_MAX`].
pub const TOO_LARGE: u32 = 2;
/// The failure on a compression or a layout of a block that is not implemented.
pub const UNKNOWN_FORMAT: u32 = 3;
/// The failure on an entry that is neither a value nor a deletion: a merge operand, a reference to
/// a blob, wide columns.
pub const UNKNOWN_ENTRY: u32 = 4;

/// Bits of [`Probe::layout`], which describe a table's index.
pub mod layout {
    /// Its keys lack the sequence number and type.
    pub const USER_KEYS: u8 = 1;
    /// Its entries have no value length, and most give only the change in a block's size.
    pub const DELTAS: u8 = 2;
    /// Each entry ends with the first key of its block.
    pub const FIRST_KEYS: u8 = 4;
}

type Block = Bytes<INPUT_BYTES>;
type Scratch = Bytes<SCRATCH_BYTES>;
const _: () = assert!(INPUT_BYTES == DECODED_BYTES);

/// How one table's blocks are checksummed.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Seal {
    /// From format 6, what ties a checksum to its file; otherwise 0.
    pub context: U32,
    /// RocksDB's number: 0 none, 1 CRC32C, 2 XXH32, 3 XXH64, 4 XXH3.
    pub kind: u8,
}

impl Seal {
    /// The checksum to compute, and over how many bytes of a block of `size`. `None` if the table
    /// has none.
    #[inline(always)]
    pub fn covers(self, size: u32) -> Option<(Checksum, u32)> {
        match self.kind {
            0 => None,
            1 => Some((Checksum::Crc32c, size.wrapping_add(1))),
            2 => Some((Checksum::Xxh32, size.wrapping_add(1))),
            3 => Some((Checksum::Xxh64, size.wrapping_add(1))),
            _ => Some((Checksum::Xxh3, size)),
        }
    }

    /// What is stored for a block at `offset`, given that checksum and the byte after the block.
    #[inline(always)]
    pub fn stored(self, computed: u32, compression: u8, offset: u64) -> u32 {
        let own = match self.kind {
            1 => computed.rotate_right(15).wrapping_add(0xa282_ead8),
            2 | 3 => computed,
            _ => computed ^ u32::from(compression).wrapping_mul(0x6b90_83d9),
        };
        match self.context.get() {
            0 => own,
            context => {
                own.wrapping_add(context ^ (offset as u32).wrapping_add((offset >> 32) as u32))
            }
        }
    }
}

/// The codec for a block's compression byte, other than 0 for none. The block starts with its
/// decoded size, which only Snappy takes as part of its own data.
#[inline(always)]
pub fn codec_of(compression: u8) -> Option<Codec> {
    match compression {
        1 => Some(Codec::Snappy),
        4 | 5 => Some(Codec::Lz4),
        7 => Some(Codec::Zstd),
        _ => None,
    }
}

/// Where to look in one table.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Probe {
    /// Where the block is.
    pub offset: U64,
    /// Its size, without the trailer.
    pub size: U32,
    /// The table's checksums.
    pub seal: Seal,
    /// 0 for a data block, 1 for an index, 2 for the top of a partitioned one.
    pub height: u8,
    /// Bits of [`layout`].
    pub layout: u8,
    /// How many of the next probes are read together with this one, up to 7. They must all be of
    /// data blocks. That trades reads which may prove needless for less waiting.
    pub companions: u8,
}

/// The start of the scratch area. The key and then the probes follow.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct State {
    cursor: Cursor,
    /// Where the current probe's block starts in the input.
    base: U32,
    key_len: U16,
    count: u8,
    current: u8,
}

const KEY_START: u32 = size_of::<State>() as u32;
const PROBE_BYTES: u32 = size_of::<Probe>() as u32;
const _: () = assert!(KEY_START as usize + KEY_BYTES_MAX + PROBES_MAX * 20 <= SCRATCH_BYTES);

/// The parts of the query for `key`, to be joined, or `None` if it is over a limit. The request
/// has no first reads.
pub fn query<'a>(key: &'a [u8], probes: &'a [Probe]) -> Option<(impl AsRef<[u8]>, [&'a [u8]; 2])> {
    let (key_len, count) = ((key.len() as u16).into(), probes.len() as u8);
    let state = State { key_len, count, ..State::new_zeroed() };
    let head: [u8; KEY_START as usize] = zerocopy::transmute!(state);
    (key.len() <= KEY_BYTES_MAX && probes.len() <= PROBES_MAX)
        .then(|| (head, [key, probes.as_bytes()]))
}

/// A probe in the scratch area.
#[derive(Clone, Copy)]
struct Place(u32);

impl Place {
    #[inline(always)]
    fn of(scratch: &mut Scratch, index: u32) -> Self {
        Self(KEY_START + u32::from(scratch.view_mut::<State>().key_len.get()) + index * PROBE_BYTES)
    }

    #[inline(always)]
    fn current(scratch: &mut Scratch) -> Self {
        let index = scratch.view_mut::<State>().current.into();
        Self::of(scratch, index)
    }

    #[inline(always)]
    fn field(self, offset: usize) -> u32 {
        self.0 + offset as u32
    }

    #[inline(always)]
    fn offset(self, scratch: &Scratch) -> u64 {
        scratch.u64_at(self.field(offset_of!(Probe, offset)))
    }

    #[inline(always)]
    fn size(self, scratch: &Scratch) -> u32 {
        scratch.u32_at(self.field(offset_of!(Probe, size)))
    }

    #[inline(always)]
    fn seal(self, scratch: &Scratch) -> Seal {
        Seal {
            context: scratch.u32_at(self.field(offset_of!(Probe, seal.context))).into(),
            kind: scratch.u8_at(self.field(offset_of!(Probe, seal.kind))),
        }
    }

    #[inline(always)]
    fn read(self, scratch: &Scratch, file: u32) -> Read {
        let len = self.size(scratch).wrapping_add(TRAILER_BYTES);
        Read { offset: self.offset(scratch), len, file }
    }
}

/// The function.
pub struct Get;

impl Function for Get {
    #[inline(always)]
    fn call(frame: Frame<'_>) -> Action {
        let cause = frame.cause();
        let base = frame.scratch.view_mut::<State>().base.get();
        let probe = Place::current(frame.scratch);
        let size = probe.size(frame.scratch);
        let (block, span) = match cause {
            Cause::Start => return read_from(frame, 0),
            Cause::Decoded(len) => (frame.decoded, Span::decoded(0, len)),
            Cause::Checksum(computed) => {
                let (seal, trailer) = (probe.seal(frame.scratch), base.wrapping_add(size));
                let compression = frame.input.u8_at(trailer);
                let stored = seal.stored(computed as u32, compression, probe.offset(frame.scratch));
                if seal.kind != 0 && stored != frame.input.u32_at(trailer.wrapping_add(1)) {
                    return frame.next.fail(DAMAGED);
                }
                if compression != 0 {
                    return decode(frame, compression, Span::input(base, size));
                }
                (frame.input, Span::input(base, size))
            }
            _ => return verify(frame, probe, 0),
        };
        visit(frame, probe, block, span)
    }
}

/// Starts on the probe with this index, whose block is not here.
#[inline(always)]
fn read_from(mut frame: Frame<'_>, index: u32) -> Action {
    let state = frame.scratch.view_mut::<State>();
    if index >= state.count.into() {
        return frame.next.done(ABSENT, Span::EMPTY);
    }
    state.current = index as u8;
    let first = Place::of(frame.scratch, index);
    if first.size(frame.scratch) > BLOCK_BYTES_MAX - TRAILER_BYTES {
        return frame.next.fail(TOO_LARGE);
    }
    let companions = frame.scratch.u8_at(first.field(offset_of!(Probe, companions)));
    let last = u32::from(companions) % READS_MAX as u32;
    let read = |more: u32| Place(first.0 + more * PROBE_BYTES).read(frame.scratch, index + more);
    for more in 0..last {
        frame.next.also_read(read(more));
    }
    frame.next.read(read(last))
}

/// Starts on the probe whose block is at `base` in the input. A table without checksums gets one
/// of no bytes, so that there is one path.
#[inline(always)]
fn verify(frame: Frame<'_>, probe: Place, base: u32) -> Action {
    frame.scratch.view_mut::<State>().base = base.into();
    let covered = probe.seal(frame.scratch).covers(probe.size(frame.scratch));
    let (kind, len) = covered.unwrap_or((Checksum::Crc32c, 0));
    frame.next.checksum(kind, Span::input(base, len), 0)
}

#[inline(always)]
fn decode(frame: Frame<'_>, compression: u8, stored: Span) -> Action {
    let Some(codec) = codec_of(compression) else { return frame.next.fail(UNKNOWN_FORMAT) };
    let (decoded_len, prefix) = search::varint(frame.input, stored.start);
    if decoded_len > BLOCK_BYTES_MAX.into() {
        return frame.next.fail(TOO_LARGE);
    }
    let skip = if codec == Codec::Snappy { 0 } else { prefix };
    let Some(len) = stored.len.checked_sub(skip) else { return frame.next.fail(DAMAGED) };
    frame.next.decode(codec, Span::input(stored.start.wrapping_add(skip), len), decoded_len as u32)
}

/// Searches the current probe's block, which is `span` of `block`.
#[inline(always)]
fn visit(frame: Frame<'_>, probe: Place, block: &Block, span: Span) -> Action {
    let height_at = probe.field(offset_of!(Probe, height));
    let height = frame.scratch.u8_at(height_at);
    let layout = match height {
        0 => 0,
        _ => frame.scratch.u8_at(probe.field(offset_of!(Probe, layout))),
    };
    let outcome = search::seek(block, span, layout, frame.scratch);
    let state = frame.scratch.view_mut::<State>();
    let (current, base, cursor) = (u32::from(state.current), state.base.get(), &state.cursor);
    match (outcome, height) {
        (Outcome::Damaged, _) => frame.next.fail(DAMAGED),
        (Outcome::Unknown, _) => frame.next.fail(UNKNOWN_FORMAT),
        (Outcome::Equal, 0) => match cursor.entry_kind() {
            1 => frame.next.done(FOUND, cursor.value(span)),
            0 | 7 => frame.next.done(DELETED, Span::EMPTY),
            _ => frame.next.fail(UNKNOWN_ENTRY),
        },
        (Outcome::Equal | Outcome::Greater, 1..) => {
            let (offset, size) = cursor.handle(block, layout);
            frame.scratch.set_u64(probe.field(offset_of!(Probe, offset)), offset);
            frame.scratch.set_u32(probe.field(offset_of!(Probe, size)), size);
            frame.scratch.set_u8(height_at, height - 1);
            read_from(frame, current)
        }
        _ => {
            let next = base.wrapping_add(probe.size(frame.scratch)).wrapping_add(TRAILER_BYTES);
            if next >= frame.input_len() {
                return read_from(frame, current + 1);
            }
            frame.scratch.view_mut::<State>().current = (current + 1) as u8;
            verify(frame, Place(probe.0 + PROBE_BYTES), next)
        }
    }
}
