//! Many gets in one command. The output has a row for each key, in their order.

use downstack_policy::{Action, Cause, Frame, Function};
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::lanes::{self, OUTPUT_END, ROW_BYTES, ROW_BYTES_MIN, Row, Walk};
use super::{BAD_NODE, FOUND};

/// The most keys in a query.
pub const KEYS_MAX: usize = 128;
/// The most bytes in one.
pub const QUERY_BYTES_MAX: usize = 16 << 10;
/// Past this no value is copied, so that every key still to come has room for a row.
const VALUES_END: u32 = OUTPUT_END - KEYS_MAX as u32 * ROW_BYTES_MIN;

/// The start of the query. The lanes follow.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Query {
    /// It starts at the root's level.
    pub walk: Walk,
    /// That level again.
    pub root_level: U16,
}

/// The function. Its request has no first reads.
pub struct Batch;

impl Function for Batch {
    #[inline(always)]
    fn call(mut frame: Frame<'_>) -> Action {
        let node = lanes::node(&mut frame);
        let checksum = match frame.cause() {
            Cause::Checksum(checksum) => checksum,
            Cause::Start => return lanes::read_group(frame),
            _ => return node.check(frame.next),
        };
        let (offset, level) = (lanes::lane_node(frame.scratch), Walk::of(frame.scratch).level);
        let is_sound = node.is_sound(checksum, frame.scratch, offset, level.get());
        let Some(cursor) = is_sound.then(|| lanes::descend(frame.scratch, node)).flatten() else {
            return frame.next.fail(BAD_NODE);
        };
        let row = u32::from(Walk::of(frame.scratch).output_end.get());
        if level == 0 && cursor.exact {
            let Some(entry) = node.entry(cursor.low.wrapping_sub(1)) else {
                return frame.next.fail(BAD_NODE);
            };
            let room = VALUES_END.saturating_sub(row);
            lanes::start_row(frame.scratch, (node, offset), entry, (false, room))
                .copy(frame.scratch, node);
        } else if level == 0 {
            frame.scratch.set_u32(row, u32::from(Row::ABSENT) << 16);
            Walk::of(frame.scratch).output_end = ((row + ROW_BYTES) as u16).into();
        }
        if lanes::next_in_group(frame.scratch, offset) {
            return lanes::node(&mut frame).check(frame.next);
        }
        let Query { walk, root_level } = frame.scratch.view_mut();
        match level.get().checked_sub(1) {
            Some(below) => walk.level = below.into(),
            None if walk.group_end >= walk.output => return frame.next.done(FOUND, walk.output()),
            None => (walk.group, walk.level) = (walk.group_end, *root_level),
        }
        lanes::read_group(frame)
    }
}
