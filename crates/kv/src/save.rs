//! Puts a table in a file, which has the bytes that a namespace would.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use downstack_client::Error as ClientError;

use crate::superblock::{ALIGN_BYTES, DATA_START, MAGIC, Superblock};
use crate::{Error, Info, Overwrite, Table};

fn failed(path: &Path) -> impl Fn(io::Error) -> Error + Copy {
    move |cause| ClientError::File { path: path.into(), cause: Arc::new(cause) }.into()
}

/// Fails as [`Table::save`] would, for any reason but lack of room. It changes nothing.
pub fn check_file(path: &Path, overwrite: Overwrite) -> Result<(), Error> {
    let path = survey(path, overwrite)?;
    tempfile::tempfile_in(folder_of(&path)).map(drop).map_err(failed(&path))
}

/// The path to rename to, which is past any symbolic link.
fn survey(path: &Path, overwrite: Overwrite) -> Result<PathBuf, Error> {
    let about = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(path.into()),
        about => about.map_err(failed(path))?,
    };
    if !about.is_file() {
        return Err(failed(path)(io::Error::other("it is not a regular file")));
    }
    let file = File::open(path).map_err(failed(path))?;
    let is_marked = |offset| {
        let mut start = [0; MAGIC.len()];
        file.read_exact_at(&mut start, offset).is_ok() && start == MAGIC
    };
    if about.len() > 0
        && overwrite == Overwrite::StoreOnly
        && !is_marked(0)
        && !is_marked(ALIGN_BYTES)
    {
        return Err(Error::OtherFile(path.into()));
    }
    if path.is_symlink() { fs::canonicalize(path).map_err(failed(path)) } else { Ok(path.into()) }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl Table {
    /// Makes this the store in the file at `path`, by writing a new file and renaming it, durably.
    /// A get that begins after this returns sees it. It blocks.
    ///
    /// `progress` is told how many bytes have been written, out of [`Info::size`].
    pub fn save(
        &self,
        path: &Path,
        overwrite: Overwrite,
        mut progress: impl FnMut(u64),
    ) -> Result<Info, Error> {
        let (failed, path) = (failed(path), survey(path, overwrite)?);
        let mut builder = tempfile::Builder::new();
        builder.prefix(".downstack-").permissions(Permissions::from_mode(0o666));
        let temporary = builder.tempfile_in(folder_of(&path)).map_err(failed)?;
        let file = temporary.as_file();
        if let Ok(old) = fs::metadata(&path) {
            // Only root may, and only a reader that owns the file can lease it.
            drop(fchown(file, Some(old.uid()), Some(old.gid())));
            file.set_permissions(old.permissions()).map_err(failed)?;
        }
        let (new, mut written) = (Superblock::new(1, DATA_START, &self.layout), 0);
        file.set_len(new.extent().end).map_err(failed)?;
        self.pack(&new, |(offset, bytes)| {
            written += bytes.len() as u64;
            file.write_all_at(&bytes, offset).map(|()| progress(written)).map_err(failed)
        })?;
        file.write_all_at(&new.encode(), 0).and_then(|()| file.sync_all()).map_err(failed)?;
        // Closed first, since a file that is open for writing cannot be leased.
        temporary.into_temp_path().persist(&path).map_err(|error| failed(error.error))?;
        File::open(folder_of(&path)).and_then(|folder| folder.sync_all()).map_err(failed)?;
        Ok(new.info())
    }
}
