//! A filesystem on a loop device, over the file that a target serves.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use downstack_client::blocking::Filesystem;
use downstack_client::files::AttachOptions;

use crate::{EVERY_DISK, Served};

/// Commands that make a filesystem on `$1`, and mount it on `mnt`. Nothing here loses power.
pub const EXT4: &str = "mkfs.ext4 -q -b 4096 -E lazy_itable_init=0 $1 && mount -o nobarrier $1 mnt";
/// The same.
pub const XFS: &str = "mkfs.xfs -q -m reflink=0 $1 && mount $1 mnt";
/// Where the loop device starts in the file.
const OFFSET: u64 = (1 << 20) + 4096;

/// It is mounted in a namespace of its own, which ends with this or with the test's process.
pub struct Mounted {
    holder: Child,
    /// The target. Its file is `disk`.
    pub served: Served,
}

impl Mounted {
    /// Has `setup` make and mount it.
    pub fn new(setup: &str) -> Self {
        let served = Served::one(EVERY_DISK[1], "1GiB");
        // A device that is detached while it is open goes when it is last closed.
        let script = format!(
            "mkdir mnt && set -- $(losetup --find --show --direct-io=on --offset {OFFSET} disk) && \
             exec 3<$1 && losetup --detach $1 && {{ {setup}; }} >&2 && echo mounted && exec cat"
        );
        let mut command = Command::new("unshare");
        command.current_dir(&served.folder).args(["--mount", "sh", "-c", &script]);
        let mut holder =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("it starts");
        let said = BufReader::new(holder.stdout.take().expect("it has a pipe")).lines().next();
        assert!(said.is_some(), "`{setup}` failed");
        Self { holder, served }
    }

    /// A path on it.
    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/cwd/mnt/{name}", self.holder.id()).into()
    }

    /// A command that runs in its namespace, with it as the current folder.
    pub fn enter(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--target={}", self.holder.id())).arg("--mount");
        command.arg(format!("--wd={}", self.path("").display()));
        command
    }

    /// Options that lead to `url`.
    pub fn options(url: &str) -> AttachOptions {
        let mut options = AttachOptions::default();
        (options.url, options.connection) = (url.parse().ok(), crate::options());
        options
    }

    /// Our client, on it, by way of `url`.
    pub fn attach(&self, url: &str) -> Filesystem {
        Filesystem::attach(self.path(""), &Self::options(url)).expect("the path is there")
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        drop(self.holder.stdin.take());
        let _ = self.holder.wait();
    }
}
