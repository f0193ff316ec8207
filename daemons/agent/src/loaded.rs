//! A policy's eBPF object, loaded into the kernel.

use std::error::Error;
use std::mem::offset_of;
use std::os::fd::AsFd;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use aya::maps::{Map, MapInfo};
use aya::programs::{ProgramError, RawTracePoint, RawTracePointRunOptions, TestRun};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use downstack_policy::eviction::About;
use downstack_policy::eviction::runtime::abi::{
    self, BATCH, Counts, Event, Mailbox, Setup, Victim,
};
use memmap2::MmapOptions;
use object::{Object, ObjectSection};
use zerocopy::FromBytes;

use crate::kernel::Copied;
use crate::verifier;

/// A batch of events may take this many runs for each node, beyond [`RUNS_MIN`]. An engine that
/// works needs far fewer, even around a policy that has stalled.
const NODES_PER_RUN: u32 = 8;
const RUNS_MIN: u32 = 4096;
/// A folio is named again only after it has survived, which it can do just a few times.
const VICTIMS_PER_NODE_MAX: usize = 8;

/// Why a policy or a function could not be loaded or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// The file is something else, or is for another version.
    #[error("this is not an eviction policy's object, as `export_policy!` makes one: {0}")]
    NotAPolicy(&'static str),
    /// The file has no program for the kernel engine.
    #[error(
        "it has no program for the kernel: build it again with export_function! or DOWNSTACK_FUNCTION"
    )]
    NotAFunction,
    /// The verifier's reason.
    #[error("the kernel's verifier refused it: {0}")]
    Refused(String),
    /// Why a function cannot be kept from seeing what earlier requests left in the kernel.
    #[error("{0}")]
    Unconfined(String),
    /// Any other failure of a system call.
    #[error("{0}")]
    Kernel(String),
    /// The program does not finish with its events.
    #[error("it has stopped making progress")]
    Stuck,
}

impl LoadError {
    pub(crate) fn kernel(error: impl Error) -> Self {
        let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
        Self::Kernel(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
    }
}

impl From<ProgramError> for LoadError {
    fn from(error: ProgramError) -> Self {
        match error {
            ProgramError::LoadError { io_error, verifier_log } => {
                match verifier::gist(&verifier_log.to_string()) {
                    gist if gist.is_empty() => Self::kernel(io_error),
                    gist => Self::Refused(gist),
                }
            }
            error => Self::kernel(error),
        }
    }
}

/// One for the whole process, because making one parses all the kernel's BTF. It keeps what it is
/// told, by name, from one object to the next.
pub(crate) fn loader() -> MutexGuard<'static, EbpfLoader<'static>> {
    static LOADER: LazyLock<Mutex<EbpfLoader<'static>>> = LazyLock::new(|| {
        let mut loader = EbpfLoader::new();
        loader.btf(None).verifier_log_level(VerifierLogLevel::DEBUG);
        Mutex::new(loader)
    });
    LOADER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What a policy's object says of itself.
pub fn describe(object: &[u8]) -> Result<About, LoadError> {
    let elf = object::File::parse(object).map_err(|_| LoadError::NotAPolicy("it is not ELF"))?;
    let section = elf.section_by_name(abi::ABOUT_SECTION).and_then(|section| section.data().ok());
    let about = section.and_then(|bytes| About::read_from_bytes(bytes).ok());
    about.ok_or(LoadError::NotAPolicy("it has no description of this version"))
}

/// A policy in the kernel. It is attached to nothing, and goes when this is dropped.
pub struct LoadedPolicy {
    ebpf: Ebpf,
    /// A [`Mailbox`]. The object is the caller's, and may have pinned it for others to write to.
    mailbox: Copied,
    nodes: u32,
}

impl LoadedPolicy {
    /// Sizes the object's maps, and has the kernel verify it.
    pub fn load(object: &[u8], setup: &Setup) -> Result<Self, LoadError> {
        describe(object)?;
        let mut ebpf = loader()
            .map_max_entries(abi::NODES_MAP, setup.tables.nodes)
            .map_max_entries(abi::BUCKETS_MAP, setup.tables.bucket_pairs)
            // The copy is aligned.
            .load(&Vec::from(object))
            .map_err(LoadError::kernel)?;
        let program = ebpf.program_mut(abi::PROGRAM).and_then(|it| it.try_into().ok());
        RawTracePoint::load(program.ok_or(LoadError::NotAPolicy("it has no program"))?)?;
        let Some(Map::Array(map)) = ebpf.map(abi::MAILBOX_MAP) else {
            return Err(LoadError::NotAPolicy("it has no mailbox"));
        };
        if map.info().map_err(LoadError::kernel)?.value_size() as usize != size_of::<Mailbox>() {
            return Err(LoadError::NotAPolicy("its mailbox has another size"));
        }
        let mapping = MmapOptions::new().len(size_of::<Mailbox>()).map_raw(&map.fd().as_fd());
        let mailbox = Copied::new(mapping.map_err(LoadError::kernel)?);
        mailbox.write(offset_of!(Mailbox, setup), setup);
        let mut policy = Self { mailbox, ebpf, nodes: setup.tables.nodes };
        policy.run()?;
        Ok(policy)
    }

    /// Gives it events, and adds the victims that they ask for to `victims`.
    pub fn handle(&mut self, events: &[Event], victims: &mut Vec<Victim>) -> Result<(), LoadError> {
        for batch in events.chunks(BATCH) {
            let victims_max = victims.len() + VICTIMS_PER_NODE_MAX * self.nodes as usize + BATCH;
            let posted = batch.len() as u32;
            self.mailbox.write(offset_of!(Mailbox, events), batch);
            self.mailbox.write(offset_of!(Mailbox, posted), &posted);
            self.mailbox.write(offset_of!(Mailbox, taken), &0u32);
            let mut runs = 0..RUNS_MIN + self.nodes / NODES_PER_RUN;
            while self.mailbox.read::<u32>(offset_of!(Mailbox, taken)) < posted {
                runs.next().ok_or(LoadError::Stuck)?;
                self.run()?;
                self.take_victims(victims);
                if victims.len() > victims_max {
                    return Err(LoadError::Stuck);
                }
            }
        }
        Ok(())
    }

    /// What has happened so far.
    pub fn counts(&self) -> Counts {
        self.mailbox.read(offset_of!(Mailbox, counts))
    }

    /// The memory that its arrays take.
    pub(crate) fn map_bytes(&self) -> u64 {
        let arrays = self.ebpf.maps().filter_map(|(_, map)| match map {
            Map::Array(array) => array.info().ok(),
            _ => None,
        });
        let bytes = |it: MapInfo| {
            u64::from(it.value_size().next_multiple_of(8)) * u64::from(it.max_entries())
        };
        arrays.map(bytes).sum()
    }

    /// How many instructions the verifier followed, of the million that it allows.
    pub fn verified_instructions(&self) -> Option<u32> {
        self.program().info().ok()?.verified_instruction_count()
    }

    fn take_victims(&mut self, victims: &mut Vec<Victim>) {
        let named: u32 = self.mailbox.read(offset_of!(Mailbox, named));
        self.mailbox.write(offset_of!(Mailbox, named), &0u32);
        for index in 0..BATCH.min(named as usize) {
            let offset = offset_of!(Mailbox, victims) + index * size_of::<Victim>();
            victims.push(self.mailbox.read(offset));
        }
    }

    fn program(&self) -> &RawTracePoint {
        let program = self.ebpf.program(abi::PROGRAM).and_then(|it| it.try_into().ok());
        program.expect("it has been loaded")
    }

    fn run(&mut self) -> Result<(), LoadError> {
        Ok(self.program().test_run(RawTracePointRunOptions::new()).map(drop)?)
    }
}
