//! The frame, and the calls of a function between two reads.

use std::fmt::Write;
use std::io;
use std::mem::offset_of;

use downstack_policy::abi::{DECODED_BYTES, RawAction, RawFrame, SCRATCH_BYTES, action, region};
use downstack_policy::{Function, Span};
use downstack_sandbox::{Memory, Program, Trap};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::native::{self, Decoders};
use crate::{Fault, Reads, Reply, STEP_FUEL};

/// The fuel for a checksum or a decode, besides that for its bytes.
const ACTION_FUEL: usize = 64;
const CHECKSUM_BYTES_PER_FUEL: usize = 8;
/// Of input and of room for output together.
const DECODE_BYTES_PER_FUEL: usize = 4;

/// A way to call a function.
pub trait Engine {
    /// Calls the function once on the frame that is `memory`'s context.
    fn call(&self, memory: &mut Memory, fuel: &mut u32) -> Result<(), Trap>;
}

/// The sandbox.
impl Engine for Program {
    #[inline]
    fn call(&self, memory: &mut Memory, fuel: &mut u32) -> Result<(), Trap> {
        self.run(memory, fuel).map(drop)
    }
}

/// A function compiled into this program, and so trusted: it is neither metered nor confined.
#[derive(Clone, Copy, Debug)]
pub struct Native(fn(&mut RawFrame));

impl Native {
    /// The native build of `F`.
    pub fn of<F: Function>() -> Self {
        Self(downstack_policy::call::<F>)
    }
}

impl Engine for Native {
    #[inline]
    fn call(&self, memory: &mut Memory, _: &mut u32) -> Result<(), Trap> {
        self.0(frame(memory));
        Ok(())
    }
}

#[inline]
fn frame(memory: &mut Memory) -> &mut RawFrame {
    RawFrame::mut_from_bytes(memory.context()).expect("the context is a frame")
}

/// A frame, and the native decoders. One serves all the chains of a thread, a step at a time.
///
/// Each step begins with a frame that holds its own scratch and input and otherwise zeros. Only
/// what the last step touched is wiped, so that costs little.
pub struct Runner {
    memory: Memory,
    decoders: Decoders,
    owner: u64,
    /// How much of the scratch area may not be zero, besides what the sandbox knows of.
    scratch_used: usize,
    fuel: u32,
    decoded_bytes: usize,
    message: String,
}

impl Runner {
    /// Reserves a frame.
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            memory: Memory::new(size_of::<RawFrame>(), RawFrame::WRITABLE_BYTES)?,
            decoders: Decoders::default(),
            owner: 0,
            scratch_used: 0,
            fuel: STEP_FUEL,
            decoded_bytes: 0,
            message: String::new(),
        })
    }

    /// Says whose steps follow. The stack is wiped whenever that changes.
    #[inline]
    pub fn set_owner(&mut self, owner: u64) {
        if std::mem::replace(&mut self.owner, owner) != owner {
            self.memory.wipe_stack();
        }
    }

    /// The reply that reports `fault`.
    pub fn report(&mut self, fault: Fault) -> Reply<'_> {
        self.message.clear();
        // Writing to a string cannot fail.
        let _ = write!(self.message, "{fault}");
        Reply::Fault { kind: fault.kind(), message: &self.message }
    }

    /// Sets the frame up for a step, and returns its input: zeros if `zeroed`, else to be overwritten.
    #[inline]
    pub(crate) fn load(&mut self, reads: &Reads, scratch: &[u8], zeroed: bool) -> &mut [u8] {
        let written = self.memory.take_written_len().saturating_sub(offset_of!(RawFrame, scratch));
        let scratch_used = std::mem::replace(&mut self.scratch_used, scratch.len()).max(written);
        let RawFrame { action, scratch: area, info, input, decoded } = frame(&mut self.memory);

        wipe(area.as_mut_bytes(), scratch.len(), scratch_used);
        area.as_mut_bytes()[..scratch.len()].copy_from_slice(scratch);
        action.scratch_len = scratch.len() as u32;

        let input_len = reads.bytes();
        wipe(input.as_mut_bytes(), if zeroed { 0 } else { input_len }, info.input_len as usize);
        wipe(decoded.as_mut_bytes(), 0, info.decoded_len as usize);
        (info.reads, info.read_count) = reads.to_raw();
        (info.cause, info.checksum) = (action::READ, 0);
        (info.input_len, info.decoded_len) = (input_len as u32, 0);
        &mut input.as_mut_bytes()[..input_len]
    }

    /// Calls the function until it wants something other than a checksum or a decode.
    #[inline]
    pub(crate) fn run(&mut self, engine: &(impl Engine + ?Sized)) -> Result<(), Fault> {
        (self.fuel, self.decoded_bytes) = (STEP_FUEL, 0);
        loop {
            let asked = &mut frame(&mut self.memory).action;
            let scratch_len = asked.scratch_len;
            asked.zero();
            asked.scratch_len = scratch_len;
            engine.call(&mut self.memory, &mut self.fuel)?;

            let RawAction { kind, span, scratch_len, .. } = frame(&mut self.memory).action;
            // A native function's stores are not seen, so go by the bytes that it speaks of.
            let named = if span.region == region::SCRATCH {
                span.start.saturating_add(span.len)
            } else {
                0
            };
            let named = (named.max(scratch_len) as usize).min(SCRATCH_BYTES);
            self.scratch_used = self.scratch_used.max(named);
            match kind {
                action::CHECKSUM => self.checksum()?,
                action::DECODE => self.decode()?,
                _ => return Ok(()),
            }
            frame(&mut self.memory).info.cause = kind;
        }
    }

    #[inline]
    fn checksum(&mut self) -> Result<(), Fault> {
        let frame = frame(&mut self.memory);
        let bytes = bytes_of(frame, frame.action.span)?;
        charge(&mut self.fuel, bytes.len() / CHECKSUM_BYTES_PER_FUEL)?;
        frame.info.checksum = native::checksum(frame.action.code, bytes, frame.action.argument)?;
        Ok(())
    }

    fn decode(&mut self) -> Result<(), Fault> {
        let frame = frame(&mut self.memory);
        let RawAction { code, argument: room, span, .. } = frame.action;
        let (start, len) = (span.start as usize, bytes_of(frame, span)?.len());
        let source = match span.region {
            region::SCRATCH => frame.scratch.as_bytes(),
            region::INPUT => frame.input.as_bytes(),
            _ => return Err(Fault::Action("it decodes the decoded region into itself")),
        };
        if room > DECODED_BYTES as u64 {
            return Err(Fault::Action("it allows a decode more than the decoded region"));
        }
        let (room, out) = (room as usize, frame.decoded.as_mut_bytes());
        charge(&mut self.fuel, (len + room) / DECODE_BYTES_PER_FUEL)?;
        let decoded = self.decoders.decode(code, &source[start..][..len], &mut out[..room]);
        let decoded_len = decoded.unwrap_or(0);
        wipe(out, decoded_len, room.max(frame.info.decoded_len as usize));
        frame.info.decoded_len = decoded_len as u32;
        self.decoded_bytes += decoded_len;
        decoded.map(drop)
    }

    #[inline]
    pub(crate) fn frame(&mut self) -> &RawFrame {
        frame(&mut self.memory)
    }

    /// The fuel that the last step used, and the bytes that it decoded.
    #[inline]
    pub(crate) fn spent(&self) -> (u32, usize) {
        (STEP_FUEL - self.fuel, self.decoded_bytes)
    }
}

#[inline]
fn wipe(bytes: &mut [u8], start: usize, end: usize) {
    if start < end {
        bytes[start..end].fill(0);
    }
}

#[inline]
fn charge(fuel: &mut u32, for_bytes: usize) -> Result<(), Fault> {
    *fuel = fuel.checked_sub((ACTION_FUEL + for_bytes) as u32).ok_or(Fault::NativeFuel)?;
    Ok(())
}

/// The bytes of `span`, which must lie in the filled part of its region.
#[inline]
pub(crate) fn bytes_of(frame: &RawFrame, span: Span) -> Result<&[u8], Fault> {
    let filled = match span.region {
        region::SCRATCH => &frame.scratch.as_bytes()[..SCRATCH_BYTES],
        region::INPUT => &frame.input.as_bytes()[..frame.info.input_len as usize],
        region::DECODED => &frame.decoded.as_bytes()[..frame.info.decoded_len as usize],
        _ => return Err(Fault::Action("unknown region")),
    };
    let bytes = filled.get(span.start as usize..).and_then(|rest| rest.get(..span.len as usize));
    bytes.ok_or(Fault::Action("its span reaches outside its region"))
}
