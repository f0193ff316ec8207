//! The recording's file. A thread of its own writes it, so that a slow disk costs no events.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;

use anyhow::{Context, Result, bail, ensure};

/// About 16 MiB.
const BLOCKS_WAITING_MAX: usize = 256;

pub(super) struct Output {
    pub(super) path: PathBuf,
    pub(super) bytes: u64,
    blocks: SyncSender<Vec<u8>>,
    /// `None` once its error has been reported.
    thread: Option<JoinHandle<io::Result<()>>>,
}

/// The name that a file has until its recording has begun. If it is dropped, so is the file, and
/// one that was to be replaced is still there.
pub(super) struct Draft {
    name: Option<PathBuf>,
    path: PathBuf,
}

impl Draft {
    pub(super) fn keep(mut self) -> Result<()> {
        let renamed = self.name.iter().try_for_each(|name| fs::rename(name, &self.path));
        renamed.with_context(|| format!("cannot write {:?}", self.path))?;
        self.name = None;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = self.name.as_ref().map(fs::remove_file);
    }
}

impl Output {
    /// Only its owner may read it, since it has the names of files. Under sudo that is the caller.
    pub(super) fn create(path: &Path, replaces: bool) -> Result<(Self, Draft)> {
        ensure!(path.as_os_str() != "-", "--output needs a file");
        let old = fs::symlink_metadata(path).ok().filter(|_| replaces);
        ensure!(old.as_ref().is_none_or(|it| it.is_file()), "{path:?} is not a regular file");
        let name = match old {
            Some(_) => path.with_file_name(format!(".downstack-{}", std::process::id())),
            None => path.into(),
        };
        let mut file = match File::options().write(true).create_new(true).mode(0o600).open(&name) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                bail!("{name:?} exists; name another with --output, or give --force")
            }
            file => file.with_context(|| format!("cannot write {path:?}"))?,
        };
        let draft = Draft { name: Some(name), path: path.into() };
        let [user, group] =
            ["SUDO_UID", "SUDO_GID"].map(|name| std::env::var(name).ok()?.parse().ok());
        // Some filesystems have no owners.
        let _ = fchown(&file, user, group);
        let (blocks, waiting) = mpsc::sync_channel::<Vec<u8>>(BLOCKS_WAITING_MAX);
        let thread = std::thread::Builder::new().name("write".into()).spawn(move || {
            waiting.iter().try_for_each(|block| file.write_all(&block))?;
            file.sync_all()
        })?;
        Ok((Self { path: path.into(), bytes: 0, blocks, thread: Some(thread) }, draft))
    }

    /// Waits until all of it is on the disk.
    pub(super) fn close(self) -> io::Result<()> {
        drop(self.blocks);
        outcome(self.thread, &self.path)
    }
}

fn outcome(thread: Option<JoinHandle<io::Result<()>>>, path: &Path) -> io::Result<()> {
    let written = thread.and_then(|it| it.join().ok()).unwrap_or(Err(ErrorKind::BrokenPipe.into()));
    written.map_err(|error| {
        io::Error::other(format!("cannot write {path:?}: {error}; what came before is readable"))
    })
}

impl Write for Output {
    fn write(&mut self, block: &[u8]) -> io::Result<usize> {
        if self.blocks.send(block.into()).is_err() {
            outcome(self.thread.take(), &self.path)?;
        }
        self.bytes += block.len() as u64;
        Ok(block.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
