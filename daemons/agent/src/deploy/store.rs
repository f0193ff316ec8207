//! Writes the folder of deployments. Each file appears whole, and is on the disk before it is named.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use downstack_control::deployed::{Deployed, OBJECTS, RECORD, RECORD_BYTES_MAX, TRIAL};
use rustix::fs::{FlockOperation, Mode};

pub(super) struct Store {
    pub(super) deployed: Deployed,
    /// Keeps other deployments out. A dry run has none.
    _lock: Option<File>,
}

/// The daemons follow it for as long as this process has its file open.
#[must_use]
pub(super) struct Trial {
    folder: PathBuf,
    _file: File,
}

impl Store {
    pub(super) fn open(folder: &Path, is_dry_run: bool) -> Result<Self> {
        let lock = || {
            // The target's user reads all of it.
            rustix::process::umask(Mode::from_raw_mode(0o022));
            fs::create_dir_all(folder.join(OBJECTS))
                .with_context(|| format!("cannot make {folder:?}"))?;
            let lock =
                File::options().create(true).append(true).mode(0o600).open(folder.join("lock"))?;
            lock.try_lock().map_err(|_| anyhow!("another deployment is under way on this host"))?;
            anyhow::Ok(lock)
        };
        let _lock = (!is_dry_run).then(lock).transpose()?;
        Ok(Self { deployed: Deployed::read(folder)?, _lock })
    }

    /// Writes an object, if there is one, and then `deployed` as a trial.
    pub(super) fn try_out(&self, object: Option<(&Path, &[u8])>) -> Result<Trial> {
        let (folder, record) = (self.deployed.folder(), serde_json::to_vec_pretty(&self.deployed)?);
        ensure!(
            record.len() as u64 <= RECORD_BYTES_MAX,
            "too much is deployed here; roll something back"
        );
        object.map(|(path, bytes)| write(path, bytes)).transpose()?;
        Ok(Trial { folder: folder.into(), _file: write(&folder.join(TRIAL), &record)? })
    }

    /// Removes the objects that nothing names. Call it only when there is no trial.
    pub(super) fn sweep(&self) {
        let Ok(kept) = Deployed::read(self.deployed.folder()) else { return };
        let named: Vec<_> = kept.releases.iter().filter_map(|release| kept.path(release)).collect();
        for entry in fs::read_dir(kept.folder().join(OBJECTS)).into_iter().flatten().flatten() {
            if !named.contains(&entry.path()) {
                // The next deployment tries again.
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

impl Trial {
    pub(super) fn commit(self) -> Result<()> {
        fs::rename(self.folder.join(TRIAL), self.folder.join(RECORD))?;
        // The folder, and those above it, may be as new.
        Ok(self
            .folder
            .ancestors()
            .try_for_each(|folder| File::open(folder)?.sync_all().or_else(unless_unsupported))?)
    }

    pub(super) fn abandon(self) -> Result<()> {
        Ok(fs::remove_file(self.folder.join(TRIAL))?)
    }
}

/// A read-only root has nothing to sync.
fn unless_unsupported(error: std::io::Error) -> std::io::Result<()> {
    if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EROFS)) {
        Ok(())
    } else {
        Err(error)
    }
}

/// Returns the file, locked. Others can read it only after that, so none can get a lock first.
fn write(path: &Path, bytes: &[u8]) -> Result<File> {
    let (draft, folder) = (path.with_added_extension("new"), path.parent().unwrap_or(path));
    let written = || {
        let _ = fs::remove_file(&draft);
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive)?;
        file.write_all(bytes)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        File::open(folder)?.sync_all().map(|()| file)
    };
    written().with_context(|| format!("cannot write {path:?}"))
}
