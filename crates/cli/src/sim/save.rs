//! Writes a file whole or not at all.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use tempfile::NamedTempFile;

use super::input::Input;
use crate::output::printable;

const HIDDEN: &str = ".downstack-";

/// Where a result is to go. It is opened before the work, so that a wrong path wastes no time.
pub(super) struct Destination {
    name: String,
    sink: Sink,
}

enum Sink {
    Stream(Box<dyn Write>),
    /// It has no name until it is complete, so nothing is left if the program is killed.
    Unnamed(File, PathBuf),
    /// For a filesystem that has no such files. It is renamed to the path when it is complete.
    Temporary(NamedTempFile, PathBuf),
}

impl Destination {
    pub(super) fn open(path: &Path, input: &Input) -> Result<Self> {
        Self::with_mode(path, input, 0o666)
    }

    /// `mode` is for a file that is new.
    pub(super) fn with_mode(path: &Path, input: &Input, mode: u32) -> Result<Self> {
        let name = printable(&path.to_string_lossy());
        ensure!(!input.is_at(path), "{name} is the trace itself; name another file");
        let sink = Sink::open(path, mode).with_context(|| format!("cannot write {name}"))?;
        Ok(Self { name, sink })
    }

    pub(super) fn save(self, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let saved = match self.sink {
            Sink::Stream(mut stream) => write(&mut stream),
            Sink::Unnamed(mut file, path) => write(&mut file).and_then(|()| {
                file.sync_all()?;
                let source = format!("/proc/self/fd/{}", file.as_raw_fd());
                let link = |name: &Path| {
                    Ok(rustix::fs::linkat(CWD, &source, CWD, name, AtFlags::SYMLINK_FOLLOW)?)
                };
                let folder = path.parent().unwrap_or(&path);
                let linked = tempfile::Builder::new().prefix(HIDDEN).make_in(folder, link)?;
                Ok(linked.into_temp_path().persist(path)?)
            }),
            Sink::Temporary(mut file, path) => write(file.as_file_mut()).and_then(|()| {
                file.as_file().sync_all()?;
                Ok(file.persist(path).map(drop)?)
            }),
        };
        saved.with_context(|| format!("cannot write {}", self.name))
    }
}

impl Sink {
    fn open(path: &Path, mode: u32) -> io::Result<Self> {
        let old = path.metadata().ok();
        if path.as_os_str() == "-" {
            return Ok(Self::Stream(Box::new(io::stdout())));
        } else if old.as_ref().is_some_and(|it| !it.is_file()) {
            return Ok(Self::Stream(Box::new(File::options().write(true).open(path)?)));
        }
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let folder = path.parent().unwrap_or(&path);
        folder.metadata()?;
        let permissions = old.map_or(Permissions::from_mode(mode), |it| it.permissions());
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        if Path::new("/proc/self/fd").exists()
            && let Ok(file) =
                rustix::fs::open(folder, flags, Mode::from_raw_mode(permissions.mode()))
        {
            return Ok(Self::Unnamed(file.into(), path));
        }
        let file =
            tempfile::Builder::new().prefix(HIDDEN).permissions(permissions).tempfile_in(folder)?;
        Ok(Self::Temporary(file, path))
    }
}
