//! A function that does whatever its query says, so that a test can ask for any action.

use std::mem::offset_of;

use downstack_policy::abi::{RawAction, RawFrame, RawInfo, action};
use downstack_policy::{Checksum, Codec, Read, Span};
use zerocopy::{FromZeros, IntoBytes};

use crate::asm::{EXIT, add, add_register, copy, load, store};

/// The scratch area holds a cursor, the last checksum, and then the actions.
const CHECKSUM_AT: u32 = 8;
const ACTIONS_AT: usize = 16;

/// The object of the function that follows a [`Script`].
pub fn puppet() -> Vec<u8> {
    const SCRATCH: i16 = offset_of!(RawFrame, scratch) as i16;
    const CHECKSUM: usize = offset_of!(RawFrame, info) + offset_of!(RawInfo, checksum);
    let mut slots = vec![
        load(2, 1, SCRATCH),
        copy(3, 1),
        add_register(3, 2),
        add(2, size_of::<RawAction>() as i32),
        store(1, SCRATCH, 2),
        copy(4, 1),
        add(4, CHECKSUM as i32),
        load(4, 4, 0),
        store(1, SCRATCH + CHECKSUM_AT as i16, 4),
    ];
    for at in (0..size_of::<RawAction>() as i16).step_by(8) {
        slots.extend([load(4, 3, SCRATCH + ACTIONS_AT as i16 + at), store(1, at, 4)]);
    }
    slots.push(EXIT);
    crate::object(&slots)
}

/// The actions that [`puppet`] returns, one for each call.
#[derive(Clone, Debug)]
#[must_use]
pub struct Script(Vec<u8>);

impl Default for Script {
    fn default() -> Self {
        Self(vec![0; ACTIONS_AT])
    }
}

impl Script {
    /// Adds any action, valid or not. Unless it says otherwise, it keeps the whole script.
    pub fn raw(mut self, kind: u32, fill: impl FnOnce(&mut RawAction)) -> Self {
        let mut action = RawAction::new_zeroed();
        (action.kind, action.scratch_len) = (kind, self.0.len() as u32);
        fill(&mut action);
        let old_len = (self.0.len() as u32).to_le_bytes();
        self.0.extend(action.as_bytes());
        let new_len = (self.0.len() as u32).to_le_bytes();
        for action in self.0[ACTIONS_AT..].chunks_mut(size_of::<RawAction>()) {
            let kept = &mut action[offset_of!(RawAction, scratch_len)..][..4];
            if *kept == old_len {
                kept.copy_from_slice(&new_len);
            }
        }
        self
    }

    /// Adds some reads.
    pub fn read(self, reads: &[Read]) -> Self {
        self.emit_and_read(Span::EMPTY, reads)
    }

    /// Adds output and some reads.
    pub fn emit_and_read(self, output: Span, reads: &[Read]) -> Self {
        self.raw(action::READ, |action| {
            action.reads[..reads.len()].copy_from_slice(reads);
            (action.read_count, action.span) = (reads.len() as u32, output);
        })
    }

    /// Adds a decode.
    pub fn decode(self, codec: Codec, span: Span, len_max: u32) -> Self {
        self.raw(action::DECODE, |it| {
            (it.code, it.span, it.argument) = (codec as u32, span, len_max.into())
        })
    }

    /// Ends with a checksum, as 8 bytes.
    pub fn return_checksum(self, kind: Checksum, span: Span, seed: u64) -> Self {
        let computed = self.raw(action::CHECKSUM, |it| {
            (it.code, it.span, it.argument) = (kind as u32, span, seed)
        });
        computed.done(Span::scratch(CHECKSUM_AT, 8))
    }

    /// Ends with the first `len` bytes of the input.
    pub fn return_input(self, len: u32) -> Self {
        self.done(Span::input(0, len))
    }

    /// Ends with `output`.
    pub fn done(self, output: Span) -> Self {
        self.raw(action::DONE, |action| action.span = output)
    }

    /// The query that makes the puppet do all this.
    pub fn query(&self) -> &[u8] {
        &self.0
    }
}
