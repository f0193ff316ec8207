//! What the tests that span crates, processes and kernels share. They are in `tests/all`.

pub mod events;
pub mod guest;
pub mod lab;
mod mounted;
mod process;
mod proxy;
mod served;

use std::time::{Duration, Instant};

pub use mounted::{EXT4, Mounted, XFS};
pub use process::{Daemon, Ran, binary, downstack, tool, xtask};
pub use proxy::Proxy;
pub use served::{Disk, EVERY_DISK, NQN, Served, connect, options};

/// Secrets that `nvme gen-dhchap-key` made, with transforms 0, 1 and 3.
pub const SECRETS: [&str; 3] = [
    "DHHC-1:00:ERERERERERERERERERERERERERERERERERERERERERHYIEm8:",
    "DHHC-1:01:4KIVpR7zGb0+rukbNqZZdsWR9/d/jpNmYCveodq5veFaYULB:",
    "DHHC-1:03:PHaO8INLzIMDT9efC4WlKQr6HlponuGHBcknpuGHCZxXQmQdN50rceqaTf81TBYW8Z4rFyE49kfLfAunTGADqQ3sz50=:",
];

/// Waits for something that another thread or process is about to do.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Bytes that depend on `seed`.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A folder under Cargo's own, since /tmp may be in memory and refuse O_DIRECT.
pub fn scratch_dir() -> tempfile::TempDir {
    let executable = std::env::current_exe().expect("the test has a path");
    tempfile::tempdir_in(executable.parent().expect("it is in a folder"))
        .expect("the folder is writable")
}
