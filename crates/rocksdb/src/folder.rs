//! A folder, held open so that it stays the same one when a link is moved or it is renamed.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

/// Where Linux lists this process's descriptors.
pub(crate) const DESCRIPTORS: &str = "/proc/self/fd";
/// What Linux adds to the path of an open file that has been deleted.
const DELETED: &str = " (deleted)";
/// RocksDB's own identifiers have 36 bytes.
const IDENTITY_BYTES_MAX: u64 = 4096;

/// A file's device and inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FileId(u64, u64);

impl FileId {
    pub(crate) fn of(about: &fs::Metadata) -> Self {
        Self(about.dev(), about.ino())
    }
}

/// A descriptor that only names a file. Closing it, unlike any other, releases no lock on the file.
#[derive(Debug)]
pub(crate) struct Pin {
    _descriptor: File,
    path: PathBuf,
}

impl Pin {
    pub(crate) fn new(path: &Path) -> io::Result<Self> {
        let descriptor = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let path = Path::new(DESCRIPTORS).join(descriptor.as_raw_fd().to_string());
        Ok(Self { _descriptor: descriptor.into(), path })
    }

    /// A path that leads to the file for as long as this lives, even if the file is deleted.
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }
}

/// The path that the file behind `descriptor` has now, or had when it was deleted.
pub(crate) fn target_of(descriptor: &Path) -> Option<PathBuf> {
    let target = fs::read_link(descriptor).ok()?;
    let name = target.file_name()?.to_str().and_then(|name| name.strip_suffix(DELETED));
    Some(name.map_or_else(|| target.clone(), |name| target.with_file_name(name)))
}

/// Each descriptor of this process, and its [`target_of`]. No file is touched, so a filesystem that
/// hangs does not hold this up.
pub(crate) fn open_files() -> io::Result<impl Iterator<Item = (PathBuf, PathBuf)>> {
    let descriptors = fs::read_dir(DESCRIPTORS)?.flatten().map(|entry| entry.path());
    Ok(descriptors.filter_map(|descriptor| target_of(&descriptor).map(|to| (descriptor, to))))
}

/// A database's folder.
#[derive(Debug)]
pub(crate) struct Folder(Pin);

impl Folder {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        fs::read_dir(path)?;
        Pin::new(path).map(Self)
    }

    /// A path that always leads to it.
    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    /// The regular file of that name and size in it, if there is one.
    pub(crate) fn find(&self, name: &str, size: u64) -> io::Result<Option<FileId>> {
        match fs::metadata(self.path().join(name)) {
            Ok(about) if about.is_file() && about.len() == size => Ok(Some(FileId::of(&about))),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(None),
        }
    }

    /// Whether this process has the database open for writing.
    pub(crate) fn is_locked_here(&self) -> bool {
        let id = |path: &Path| fs::metadata(path).ok().map(|about| FileId::of(&about));
        let Some(lock) = id(&self.path().join("LOCK")) else { return false };
        let mut files = open_files().into_iter().flatten();
        files.any(|(descriptor, target)| target.ends_with("LOCK") && id(&descriptor) == Some(lock))
    }

    /// Whether the database has this identity. `None` if it does not say, as a checkpoint does not.
    pub(crate) fn has_identity(&self, identity: &str) -> Option<bool> {
        let path = self.path().join("IDENTITY");
        fs::metadata(&path).ok().filter(|it| it.is_file() && it.len() <= IDENTITY_BYTES_MAX)?;
        Some(fs::read_to_string(path).ok()?.trim() == identity.trim())
    }
}
