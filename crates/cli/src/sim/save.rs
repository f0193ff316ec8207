//! Writes a file whole or not at all.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use super::input::Input;

/// Where a result is to go. It is opened before the work, so that a wrong path wastes no time.
pub(super) struct Destination {
    name: String,
    sink: Sink,
}

enum Sink {
    Stream(Box<dyn Write>),
    /// Renamed to the path when it is complete.
    Temporary(NamedTempFile, PathBuf),
}

impl Destination {
    pub(super) fn open(path: &Path, input: &Input) -> Result<Self> {
        Self::with_mode(path, input, 0o666)
    }

    /// `mode` is for a file that is new.
    pub(super) fn with_mode(path: &Path, input: &Input, mode: u32) -> Result<Self> {
        let name = path.display().to_string();
        ensure!(!input.is_at(path), "{name} is the trace itself; name another file");
        let sink = Sink::open(path, mode).with_context(|| format!("cannot write {name}"))?;
        Ok(Self { name, sink })
    }

    pub(super) fn save(self, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let saved = match self.sink {
            Sink::Stream(mut stream) => write(&mut stream),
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
        let file = tempfile::Builder::new()
            .prefix(".downstack-")
            .permissions(permissions)
            .tempfile_in(folder)?;
        Ok(Self::Temporary(file, path))
    }
}
