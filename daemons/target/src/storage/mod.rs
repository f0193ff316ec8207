//! Namespaces and the disks behind them.

mod file;
pub(crate) mod identity;
mod memory;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use downstack_chain::{FileMap, wire};
use uuid::Uuid;

pub(crate) use self::file::{FileDisk, FileKey, Plan};
pub(crate) use self::memory::MemoryDisk;
use crate::meters::{CommandMeter, Counter, Kind};

/// One namespace as the configuration has it now. A change makes a new one over the same disk.
#[derive(Debug)]
pub(crate) struct Namespace {
    pub(crate) nsid: u32,
    pub(crate) block_bytes: u32,
    pub(crate) read_only: bool,
    pub(crate) uuid: Uuid,
    pub(crate) nguid: Uuid,
    /// All of it, as the file that a function sees. Its size is the namespace's.
    pub(crate) whole: FileMap,
    pub(crate) disk: Arc<Disk>,
}

impl Namespace {
    pub(crate) fn bytes(&self) -> u64 {
        self.whole.size()
    }

    /// The bytes of `count` blocks from block `first`, if they are all here.
    #[inline]
    pub(crate) fn range(&self, first: u64, count: u32) -> Option<Range<u64>> {
        let start = first.checked_mul(self.block_bytes.into())?;
        let end = start.checked_add(u64::from(count) * u64::from(self.block_bytes))?;
        (end <= self.bytes()).then_some(start..end)
    }
}

#[derive(Debug)]
pub(crate) enum Backing {
    Memory(MemoryDisk),
    File(FileDisk),
}

/// What holds a namespace's bytes.
#[derive(Debug)]
pub(crate) struct Disk {
    pub(crate) backing: Backing,
    /// What identifies these bytes, unless the configuration says.
    pub(crate) identity: Uuid,
    /// One set for each worker.
    counters: Box<[Counters]>,
    /// How many writes of closed connections are still on it. No other starts until none is.
    pub(crate) abandoned_writes: AtomicUsize,
    sync_failed: AtomicBool,
    syncing: AtomicBool,
}

/// Names a disk while something else keeps it alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DiskKey(usize);

/// What one worker has done on one disk.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Counters {
    pub(crate) reads: Counter,
    pub(crate) bytes_read: Counter,
    pub(crate) writes: Counter,
    pub(crate) bytes_written: Counter,
    pub(crate) media_errors: Counter,
    pub(crate) commands: [CommandMeter; Kind::NAMES.len()],
}

impl Disk {
    pub(crate) fn new(backing: Backing, identity: Uuid, workers: usize) -> Self {
        let counters = (0..workers).map(|_| Counters::default()).collect();
        Self {
            backing,
            identity,
            counters,
            abandoned_writes: 0.into(),
            sync_failed: false.into(),
            syncing: false.into(),
        }
    }

    #[inline]
    pub(crate) fn key(&self) -> DiskKey {
        DiskKey(std::ptr::from_ref(self).addr())
    }

    pub(crate) fn file(&self) -> Option<&FileDisk> {
        match &self.backing {
            Backing::File(file) => Some(file),
            Backing::Memory(_) => None,
        }
    }

    pub(crate) fn backing_page(&self) -> wire::Backing {
        let boot_id = downstack_control::boot_id().unwrap_or_default();
        match self.file().map(FileDisk::key) {
            Some(FileKey::File { device, inode }) => wire::Backing::new(boot_id, device, inode),
            Some(FileKey::Device(device)) => wire::Backing::new(boot_id, device, 0),
            None => wire::Backing::new([0; 16], 0, 0),
        }
    }

    /// Makes it at least `bytes` long.
    pub(crate) fn grow(&self, bytes: u64) -> io::Result<()> {
        match &self.backing {
            Backing::File(file) => file.grow(bytes),
            Backing::Memory(memory) => memory.grow(bytes),
        }
    }

    /// Whether a block that has really been discarded reads as zeros.
    pub(crate) fn discards_to_zeros(&self) -> bool {
        self.file().is_none_or(|file| matches!(file.key(), FileKey::File { .. }))
    }

    #[inline]
    pub(crate) fn counters(&self, worker: usize) -> &Counters {
        &self.counters[worker]
    }

    pub(crate) fn each_workers(&self) -> impl Iterator<Item = &Counters> + Clone {
        self.counters.iter()
    }

    pub(crate) fn total(&self, counter: impl Fn(&Counters) -> &Counter) -> u64 {
        self.counters.iter().map(|counters| counter(counters).get()).sum()
    }

    /// Asks to start a sync, which must then be ended. Linux reports lost write-back to only one
    /// of the syncs that run together, so those of a buffered file take turns.
    pub(crate) fn try_begin_sync(&self) -> bool {
        let buffered = self.file().is_some_and(|file| !file.is_direct());
        !buffered || !self.syncing.swap(true, Ordering::Acquire)
    }

    /// Takes a sync's result and gives the one to report. After a failure Linux may have dropped
    /// the data and would call the next sync a success, so every later one fails too.
    pub(crate) fn end_sync(&self, result: io::Result<()>) -> io::Result<()> {
        let failed_before = self.sync_failed.fetch_or(result.is_err(), Ordering::AcqRel);
        self.syncing.store(false, Ordering::Release);
        match result {
            Ok(()) if failed_before => {
                Err(io::Error::other("an earlier flush failed, so data may be lost"))
            }
            result => result,
        }
    }

    pub(crate) fn has_failed_a_sync(&self) -> bool {
        self.sync_failed.load(Ordering::Acquire)
    }

    /// Syncs on this thread.
    pub(crate) fn sync(&self) -> io::Result<()> {
        let Some(file) = self.file().filter(|file| file.is_writable()) else { return Ok(()) };
        while !self.try_begin_sync() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        self.end_sync(file.file().sync_data())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_sync_is_never_forgotten() {
        let disk = Disk::new(Backing::File(FileDisk::simulated(false)), Uuid::nil(), 1);
        assert!(disk.try_begin_sync() && !disk.try_begin_sync());
        assert!(disk.end_sync(Ok(())).is_ok() && !disk.has_failed_a_sync());
        assert!(disk.end_sync(Err(io::ErrorKind::Other.into())).is_err());
        assert!(disk.end_sync(Ok(())).is_err() && disk.has_failed_a_sync());
    }
}
