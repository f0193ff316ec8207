//! Takes several keys down the tree side by side, so that the nodes of each level are read together,
//! and puts out the rows that are found.
//!
//! The scratch area has a [`Walk`], the rest of the function's state, each key behind its [`Lane`],
//! and then the output.

use core::mem::offset_of;
use core::ops::ControlFlow;

use downstack_policy::abi::{READS_MAX, SCRATCH_BYTES};
use downstack_policy::{Action, Frame, Read, Span, repeat};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::ValueRef;
use super::node::{Cursor, Entry, Node, Scratch};

/// The longest value that is copied to the output.
pub const VALUE_BYTES_MAX: u32 = 8 << 10;
/// A copy goes in steps of this size, and may write that far past its end.
pub(super) const COPY_BYTES: u32 = 32;
pub(super) const OUTPUT_END: u32 = SCRATCH_BYTES as u32 - COPY_BYTES;

/// The start of the scratch area. Places in that area are offsets from its start.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Walk {
    generation: U64,
    search: U64,
    pub(super) node_bytes: U32,
    /// Where the node that is being visited starts in the input.
    pub(super) node_start: U32,
    pub(super) level: U16,
    /// The lanes that are going down together, and the one whose turn it is.
    pub(super) group: U16,
    pub(super) group_end: U16,
    pub(super) lane: U16,
    /// How many may.
    width: U16,
    /// The output, which starts where the lanes end.
    pub(super) output: U16,
    pub(super) output_end: U16,
}

/// What comes before each key.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Lane {
    /// The node that it has got to: at first the root.
    pub node: U64,
    /// The key's length.
    pub key_len: U16,
}

/// What comes before each row of the output. The key follows, and then the value.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Row {
    /// 0 in the answer to a get.
    pub key_len: U16,
    /// The value's length, or one of this type's constants.
    pub value: U16,
}

impl Row {
    /// There is no such key.
    pub const ABSENT: u16 = u16::MAX;
    /// A [`ValueRef`] stands for the value.
    pub const BY_REFERENCE: u16 = u16::MAX - 1;
    /// An [`InLeaf`] stands for a value that there is no room for.
    pub const IN_LEAF: u16 = u16::MAX - 2;
}

/// Where a value is in a leaf.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct InLeaf {
    /// The leaf.
    pub leaf: U64,
    /// From its start.
    pub start: U16,
    /// The value's length.
    pub len: U16,
}

pub(super) const LANE_BYTES: u32 = size_of::<Lane>() as u32;
pub(super) const ROW_BYTES: u32 = size_of::<Row>() as u32;
/// The most that a row takes besides its key, if its value is left where it is.
pub const ROW_BYTES_MIN: u32 = ROW_BYTES + size_of::<ValueRef>() as u32;

impl Walk {
    /// For a store whose root is at `level`. The lanes lie at `lanes` in the query, and up to `width`
    /// of them go down together: at most 8, whose nodes must fit the input.
    pub fn new(
        generation: u64,
        node_bytes: u32,
        level: u16,
        lanes: core::ops::Range<u16>,
        width: u16,
    ) -> Self {
        Self {
            generation: generation.into(),
            node_bytes: node_bytes.into(),
            level: level.into(),
            group: lanes.start.into(),
            width: width.into(),
            output: lanes.end.into(),
            output_end: lanes.end.into(),
            ..Self::new_zeroed()
        }
    }

    #[inline(always)]
    pub(super) fn of(scratch: &mut Scratch) -> &mut Self {
        scratch.view_mut()
    }

    /// All that has been put out.
    #[inline(always)]
    pub(super) fn output(&self) -> Span {
        let start = u32::from(self.output.get());
        Span::scratch(start, u32::from(self.output_end.get()).wrapping_sub(start))
    }
}

/// The node that is being visited.
#[inline(always)]
pub(super) fn node<'a>(frame: &mut Frame<'a>) -> Node<'a> {
    let walk = Walk::of(frame.scratch);
    Node { input: frame.input, start: walk.node_start.get(), len: walk.node_bytes.get() }
}

#[inline(always)]
fn key_len(scratch: &Scratch, lane: u32) -> u32 {
    scratch.u16_at(lane + offset_of!(Lane, key_len) as u32).into()
}

#[inline(always)]
pub(super) fn after(scratch: &Scratch, lane: u32) -> u32 {
    lane + LANE_BYTES + key_len(scratch, lane)
}

/// Reads the nodes that the group's lanes have got to. Neighbours that are at one node share it.
#[inline(always)]
pub(super) fn read_group(mut frame: Frame<'_>) -> Action {
    let walk = Walk::of(frame.scratch);
    let Walk { group, width, output, output_end, node_bytes, .. } = *walk;
    (walk.lane, walk.group_end, walk.node_start) = (group, group, U32::ZERO);
    frame.next.keep(output_end.get().into());
    let read = move |offset| Read { file: 0, offset, len: node_bytes.get() };
    let (scratch, next) = (&mut *frame.scratch, &mut frame.next);
    // The search's word is free, and holds the node that has not been asked for yet.
    Walk::of(scratch).search = scratch.u64_at(group.get().into()).into();
    repeat(u32::from(width.get()).min(READS_MAX as u32), move |_| {
        let Walk { group_end: lane, search: held, .. } = *Walk::of(scratch);
        if lane >= output {
            return ControlFlow::Break(());
        }
        let (offset, end) = (scratch.u64_at(lane.get().into()), after(scratch, lane.get().into()));
        if offset != held.get() {
            next.also_read(read(held.get()));
        }
        let walk = Walk::of(scratch);
        (walk.search, walk.group_end) = (offset.into(), (end as u16).into());
        ControlFlow::Continue(())
    });
    let last = Walk::of(frame.scratch).search.get();
    frame.next.read(read(last))
}

/// The node of the lane whose turn it is.
#[inline(always)]
pub(super) fn lane_node(scratch: &mut Scratch) -> u64 {
    let lane = Walk::of(scratch).lane.get();
    scratch.u64_at(lane.into())
}

/// Searches `node` for the key of the lane whose turn it is, and takes the lane to the child if
/// there is one. It is then the next lane's turn. `None` if the node is malformed.
#[inline(always)]
pub(super) fn descend(scratch: &mut Scratch, node: Node<'_>) -> Option<Cursor> {
    let lane = u32::from(Walk::of(scratch).lane.get());
    let cursor = node.search(scratch, lane + LANE_BYTES, key_len(scratch, lane));
    if Walk::of(scratch).level > 0 {
        scratch.set_u64(lane, node.child(cursor.low));
    }
    Walk::of(scratch).lane = (after(scratch, lane) as u16).into();
    (cursor.low == cursor.high).then_some(cursor)
}

/// After a lane has left the node at `offset`: whether the group has another lane, whose node is
/// then the one that is being visited.
#[inline(always)]
pub(super) fn next_in_group(scratch: &mut Scratch, offset: u64) -> bool {
    let moves_on = lane_node(scratch) != offset;
    let walk = Walk::of(scratch);
    if moves_on {
        walk.node_start = walk.node_start.get().wrapping_add(walk.node_bytes.get()).into();
    }
    walk.lane < walk.group_end
}

/// Starts a row for `entry` of the leaf at `offset`, with its key if `with_key`, and with a value of
/// up to `room` bytes. Returns what is to be copied after it from the input, and where to.
#[inline(always)]
pub(super) fn start_row(
    scratch: &mut Scratch,
    (leaf, offset): (Node<'_>, u64),
    entry: Entry,
    (with_key, room): (bool, u32),
) -> Rest {
    let from = if with_key { entry.key } else { entry.value };
    let (key_len, value_len) = (entry.value - from, entry.end - entry.value);
    let row = u32::from(Walk::of(scratch).output_end.get());
    let (to, in_leaf) =
        (row + ROW_BYTES, value_len > room.min(VALUE_BYTES_MAX) && !entry.by_reference);
    let (value, stored) = match (entry.by_reference, in_leaf) {
        (true, _) => (Row::BY_REFERENCE, size_of::<ValueRef>() as u32),
        (_, true) => (Row::IN_LEAF, size_of::<InLeaf>() as u32),
        _ => (value_len as u16, value_len),
    };
    scratch.set_u32(row, key_len | u32::from(value) << 16);
    Walk::of(scratch).output_end = ((to + key_len + stored) as u16).into();
    let (start, len) =
        (entry.value.wrapping_sub(leaf.start), if in_leaf { key_len } else { key_len + stored });
    let place = in_leaf.then_some((offset, start | value_len << 16));
    Rest { from, to, len, place }
}

/// The rest of a row.
#[derive(Clone, Copy)]
pub(super) struct Rest {
    from: u32,
    to: u32,
    pub(super) len: u32,
    /// The two words of an [`InLeaf`].
    place: Option<(u64, u32)>,
}

impl Rest {
    #[inline(always)]
    pub(super) fn copy(self, scratch: &mut Scratch, leaf: Node<'_>) {
        let Self { from, to, len, place } = self;
        let step = move |scratch: &mut Scratch, done: u32| {
            for at in [done, done + 8, done + 16, done + 24] {
                scratch.set_u64(to.wrapping_add(at), leaf.input.u64_at(from.wrapping_add(at)));
            }
        };
        step(scratch, 0);
        if len > COPY_BYTES {
            let scratch = &mut *scratch;
            repeat((len - 1) / COPY_BYTES, move |turn| {
                step(scratch, (turn + 1) * COPY_BYTES);
                ControlFlow::Continue(())
            });
        }
        if let Some((offset, rest)) = place {
            scratch.set_u64(to + len, offset);
            scratch.set_u32(to + len + 8, rest);
        }
    }
}
