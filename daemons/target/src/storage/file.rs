//! A namespace on a file or a block device.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Instant;

use downstack_control::{Size, target as config};
use memmap2::MmapMut;
use rustix::fs::{Access, AtFlags, FallocateFlags, OFlags, StatxFlags};
use rustix::io::Errno;
use rustix::ioctl;
use uuid::Uuid;

use super::identity;
use crate::limits::LOCK_TIME_MAX;

const ZEROS_BYTES: u64 = 1 << 20;

/// The same for every path that leads to one file or device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FileKey {
    Device(u64),
    File { device: u64, inode: u64 },
}

impl FileKey {
    fn of(metadata: &Metadata) -> io::Result<Self> {
        match metadata.file_type() {
            kind if kind.is_block_device() => Ok(Self::Device(metadata.rdev())),
            kind if kind.is_file() => {
                Ok(Self::File { device: metadata.dev(), inode: metadata.ino() })
            }
            _ => Err(io::Error::other("it is neither a file nor a block device")),
        }
    }
}

/// What serving a file as configured would take. Working that out changes nothing.
#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) path: PathBuf,
    /// `None` if the file is still to be made.
    pub(crate) key: Option<FileKey>,
    /// The size that it will have, in whole blocks.
    pub(crate) bytes: u64,
    /// `None` if the file is still to be made or is empty.
    pub(crate) identity: Option<Uuid>,
    /// The size that it has.
    present: u64,
    block_bytes: u32,
    read_only: bool,
}

impl Plan {
    pub(crate) fn new(path: &Path, namespace: &config::Namespace) -> io::Result<Self> {
        let refuse = |message: String| Err(io::Error::other(message));
        let key = match fs::metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            found => Some(FileKey::of(&found?)?),
        };
        let (mut present, mut identity) = (0, None);
        if key.is_some() {
            let mut file = File::open(path)?;
            present = file.seek(SeekFrom::End(0))?;
            identity = (present > 0).then(|| identity::of(&file, path)).transpose()?;
        } else {
            fs::metadata(folder_of(path))?;
        }
        let (block, wanted) =
            (namespace.block_bytes(), namespace.size.map_or(present, |size| size.0));
        let (has, asked) = (Size(present), Size(wanted));
        match key {
            None if wanted == 0 => {
                return refuse("it does not exist; give a size to create it".into());
            }
            _ if wanted < block => {
                return refuse(format!("it has {has}, less than one block; give a size"));
            }
            _ if wanted < present / block * block => {
                return refuse(format!(
                    "it has {has}, and a size of {asked} would cut it short; leave the size out to serve it all"
                ));
            }
            Some(FileKey::Device(_)) if wanted > present => {
                return refuse(format!(
                    "it is a block device of {has}, which cannot be grown to {asked}"
                ));
            }
            _ if wanted > present && namespace.read_only => {
                return refuse(format!("it is read-only, so it cannot be made {asked} long"));
            }
            _ if present == 0 && namespace.uuid.or(namespace.nguid).is_some() => {
                return refuse(
                    "it is missing or empty but has fixed identifiers, so hosts would resume their \
                     filesystems on zeros; restore the file, or remove uuid and nguid"
                        .into(),
                );
            }
            _ => {}
        }
        if !namespace.read_only {
            let written = if key.is_some() { path } else { folder_of(path) };
            rustix::fs::accessat(rustix::fs::CWD, written, Access::WRITE_OK, AtFlags::EACCESS)?;
        }
        let (bytes, read_only) = (wanted / block * block, namespace.read_only);
        Ok(Self {
            path: path.into(),
            key,
            bytes,
            identity,
            present,
            block_bytes: block as u32,
            read_only,
        })
    }

    /// Leaves the file as it was found. Nothing has been written to what is cut off or removed.
    pub(crate) fn undo(&self, opened: &FileDisk) -> io::Result<()> {
        match self.key {
            None => fs::remove_file(&self.path),
            Some(FileKey::File { .. }) if self.bytes > self.present => {
                opened.file.set_len(self.present)
            }
            Some(_) => Ok(()),
        }
    }

    /// Opens and locks the file, creating it if need be. [`FileDisk::grow`] gives it its size.
    pub(crate) fn open(&self) -> io::Result<(FileDisk, Uuid)> {
        let is_device = matches!(self.key, Some(FileKey::Device(_)));
        let mut options = File::options();
        options.read(true).write(!self.read_only).create_new(self.key.is_none()).mode(0o600);
        // On a block device O_EXCL fails if it, or a partition of it, is mounted or otherwise held.
        options.custom_flags(if is_device { libc::O_EXCL } else { 0 });
        let file =
            once_free("it is mounted, or another program holds it", || options.open(&self.path))?;
        let lock = if self.read_only { File::try_lock_shared } else { File::try_lock };
        once_free("it is locked: another target is serving it", || Ok(lock(&file)?))?;
        let key = FileKey::of(&file.metadata()?)?;
        if self.key.is_some_and(|planned| planned != key) {
            return Err(io::Error::other("it was replaced while it was being opened"));
        }
        if self.identity.is_none() {
            identity::renew(&file);
            File::open(folder_of(&self.path))?.sync_all()?;
        }
        let direct = direct_alignment(&file, is_device) <= self.block_bytes
            && rustix::fs::fcntl_setfl(&file, OFlags::DIRECT).is_ok();
        let identity = identity::of(&file, &self.path)?;
        Ok((FileDisk { file, key, direct, writable: !self.read_only }, identity))
    }
}

/// A target that was killed keeps its files until the kernel has finished its last writes, which
/// is just what its successor must wait for.
fn once_free<T>(busy: &str, attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + LOCK_TIME_MAX;
    loop {
        match attempt() {
            Err(error)
                if matches!(error.kind(), ErrorKind::ResourceBusy | ErrorKind::WouldBlock) => {}
            result => return result,
        }
        if Instant::now() >= deadline {
            return Err(io::Error::other(busy));
        }
        std::thread::sleep(LOCK_TIME_MAX / 100);
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

/// What O_DIRECT needs offsets and lengths to be multiples of.
fn direct_alignment(file: &File, is_device: bool) -> u32 {
    const ALWAYS_ENOUGH: u32 = 4096;
    if is_device {
        return rustix::fs::ioctl_blksszget(file).unwrap_or(ALWAYS_ENOUGH);
    }
    let statx = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
    match statx.filter(|statx| statx.stx_mask & StatxFlags::DIOALIGN.bits() != 0) {
        Some(statx) if statx.stx_dio_offset_align == 0 => u32::MAX,
        Some(statx) => statx.stx_dio_offset_align,
        None => ALWAYS_ENOUGH,
    }
}

/// An open, locked file or block device.
#[derive(Debug)]
pub(crate) struct FileDisk {
    file: File,
    key: FileKey,
    direct: bool,
    writable: bool,
}

impl FileDisk {
    pub(crate) fn file(&self) -> &File {
        &self.file
    }

    pub(crate) fn key(&self) -> FileKey {
        self.key
    }

    /// Whether it is open with O_DIRECT.
    pub(crate) fn is_direct(&self) -> bool {
        self.direct
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    /// Makes a file at least `bytes` long.
    pub(crate) fn grow(&self, bytes: u64) -> io::Result<()> {
        if matches!(self.key, FileKey::File { .. }) && self.file.metadata()?.len() < bytes {
            self.file.set_len(bytes)?;
            self.file.sync_all()?;
        }
        Ok(())
    }

    /// Makes `range` read as zeros, in the cheapest way that works.
    pub(crate) fn zero(&self, range: Range<u64>, deallocate: bool) -> io::Result<()> {
        if (deallocate && self.allocate(FallocateFlags::PUNCH_HOLE, &range)?)
            || self.allocate(FallocateFlags::ZERO_RANGE, &range)?
        {
            return Ok(());
        }
        let zeros = MmapMut::map_anon(ZEROS_BYTES as usize)?;
        range.clone().step_by(ZEROS_BYTES as usize).try_for_each(|offset| {
            self.file.write_all_at(&zeros[..ZEROS_BYTES.min(range.end - offset) as usize], offset)
        })
    }

    /// Frees `range` if the disk can. That is only a hint, so being unable to is no error.
    pub(crate) fn discard(&self, range: Range<u64>) -> io::Result<()> {
        match self.key {
            FileKey::File { .. } => self.allocate(FallocateFlags::PUNCH_HOLE, &range),
            FileKey::Device(_) => supported(self.discard_blocks(&range)),
        }
        .map(drop)
    }

    /// Says whether the disk could do it.
    fn allocate(&self, mode: FallocateFlags, range: &Range<u64>) -> io::Result<bool> {
        let mode = mode | FallocateFlags::KEEP_SIZE;
        supported(rustix::fs::fallocate(&self.file, mode, range.start, range.end - range.start))
    }

    #[expect(unsafe_code, reason = "BLKDISCARD has no safe wrapper")]
    fn discard_blocks(&self, range: &Range<u64>) -> Result<(), Errno> {
        const BLKDISCARD: ioctl::Opcode = ioctl::opcode::none(0x12, 119);
        let argument = [range.start, range.end - range.start];
        // SAFETY: the file is a block device, where BLKDISCARD reads two u64s and writes nothing.
        unsafe { ioctl::ioctl(&self.file, ioctl::Setter::<BLKDISCARD, [u64; 2]>::new(argument)) }
    }

    /// A disk that the simulation stands behind. Nothing is ever read from its file.
    #[cfg(test)]
    pub(crate) fn simulated(direct: bool) -> Self {
        let file = File::open("/dev/null").unwrap();
        Self { file, key: FileKey::Device(0), direct, writable: true }
    }
}

/// EINVAL is how a block device refuses a range that is finer than its own blocks.
fn supported(result: Result<(), Errno>) -> io::Result<bool> {
    match result {
        Ok(()) => Ok(true),
        Err(Errno::OPNOTSUPP | Errno::INVAL | Errno::NOSYS) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
