//! What /proc says of threads.

use std::fs;
use std::path::PathBuf;

/// In a thread's flags.
const PF_EXITING: u64 = 4;
/// Where they are in its `stat`, counting from its state.
const FLAGS_FIELD: usize = 6;

/// A thread, as it was when it was looked up.
pub(crate) struct Thread {
    /// From disk, by the kernel's own count.
    pub(crate) bytes_read: u64,
    state: char,
    flags: u64,
}

impl Thread {
    pub(crate) fn first_of(process: u32) -> Option<Self> {
        Self::at(format!("/proc/{process}/task/{process}").into())
    }

    pub(crate) fn all_of(process: u32) -> impl Iterator<Item = Self> {
        let entries = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten();
        entries.flatten().filter_map(|entry| Self::at(entry.path()))
    }

    fn at(folder: PathBuf) -> Option<Self> {
        let counts = fs::read_to_string(folder.join("io")).unwrap_or_default();
        let bytes_read =
            counts.lines().find_map(|it| it.strip_prefix("read_bytes: ")?.parse().ok());
        // Its name comes before its state, and may have any bytes.
        let stat = fs::read(folder.join("stat")).ok()?;
        let rest = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?.trim_start();
        Some(Self {
            bytes_read: bytes_read.unwrap_or(0),
            state: rest.chars().next()?,
            flags: rest.split(' ').nth(FLAGS_FIELD)?.parse().ok()?,
        })
    }

    /// By a signal, or by a debugger.
    pub(crate) fn is_stopped(&self) -> bool {
        matches!(self.state, 'T' | 't')
    }

    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.state, 'Z' | 'X')
    }

    pub(crate) fn is_ending(&self) -> bool {
        self.flags & PF_EXITING != 0 && !self.has_ended()
    }
}
