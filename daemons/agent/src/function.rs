//! Has the kernel verify a pushdown function.

use std::os::fd::{AsFd, OwnedFd};

use aya::maps::Map;
use aya::programs::RawTracePoint;
use downstack_policy::abi::{BATCH_PROGRAM, ENTRY_SYMBOL, FRAMES_MAP, RawFrame};
use downstack_sandbox::{Code, SourceLine};

use crate::LoadError;
use crate::loaded::loader;

/// A pushdown function in the kernel. It is attached to nothing, and goes with its descriptors.
#[derive(Debug)]
#[non_exhaustive]
pub struct LoadedFunction {
    /// The program.
    pub program: OwnedFd,
    /// Its array of frames.
    pub frames: OwnedFd,
    /// How far into a frame it may write, and so how much must be wiped between two steps.
    pub written_len_max: u64,
    /// How many instructions the verifier followed, of the million that it allows.
    pub verified_instructions: Option<u32>,
}

impl LoadedFunction {
    /// Loads `object` with that many frames.
    pub fn load(object: &[u8], frames: u32) -> Result<Self, LoadError> {
        // The copy is aligned.
        let loaded = loader().map_max_entries(FRAMES_MAP, frames).load(&Vec::from(object));
        let mut ebpf = loaded.map_err(LoadError::kernel)?;
        let frames = match ebpf.map(FRAMES_MAP) {
            Some(Map::Array(map))
                if map.info().is_ok_and(|it| it.value_size() as usize == size_of::<RawFrame>()) =>
            {
                map.fd().as_fd().try_clone_to_owned().map_err(LoadError::kernel)?
            }
            _ => return Err(LoadError::NotAFunction),
        };
        let program = ebpf.program_mut(BATCH_PROGRAM).and_then(|it| it.try_into().ok());
        let program: &mut RawTracePoint = program.ok_or(LoadError::NotAFunction)?;
        program.load()?;
        Ok(Self {
            written_len_max: written_len_max(object)?,
            verified_instructions: program
                .info()
                .ok()
                .and_then(|it| it.verified_instruction_count()),
            program: program.fd()?.as_fd().try_clone_to_owned().map_err(LoadError::kernel)?,
            frames,
        })
    }
}

/// The verifier lets root's programs read stack that they have not written, so that is checked here.
fn written_len_max(object: &[u8]) -> Result<u64, LoadError> {
    Code::link(object, ENTRY_SYMBOL).and_then(|code| code.written_len_max()).map_err(|error| {
        let line = SourceLine::of_refusal(object, ENTRY_SYMBOL, &error);
        let place = line.map(|it| format!(" (at {}:{})", it.file, it.line)).unwrap_or_default();
        LoadError::Unconfined(format!("{error}{place}"))
    })
}
