//! Where the daemon records its disks, unless it is told.

use std::env;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::Access;

/// The packaged unit makes this for its user. It is apart from the disks, where a volume may be mounted.
const PACKAGED: &str = "/var/lib/downstack/state";

/// The first of: the packaged service's, that of another systemd unit, its user's, and one in
/// /var/tmp for a user with no home that can be written.
pub(crate) fn default_state_folder() -> PathBuf {
    if fs::metadata(PACKAGED).is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw()) {
        return PACKAGED.into();
    }
    let first_in = |name: &str| env::split_paths(&env::var_os(name)?).find(|it| it.is_absolute());
    if let Some(folder) = first_in("STATE_DIRECTORY") {
        return folder.join(".state");
    }
    let home = env::home_dir().unwrap_or_else(|| "/".into());
    let own = first_in("XDG_STATE_HOME").unwrap_or(home.join(".local/state")).join("downstack");
    if own.is_dir() || can_be_written(&own) {
        return own;
    }
    private_folder_in_tmp().unwrap_or(own)
}

/// Whether `folder` can be written, or made.
pub(crate) fn can_be_written(folder: &Path) -> bool {
    let nearest = folder.ancestors().find(|it| it.exists());
    nearest.is_some_and(|it| rustix::fs::access(it, Access::WRITE_OK).is_ok())
}

/// Anyone can make names in /var/tmp, so the folder is made at once, and used only if it is ours.
fn private_folder_in_tmp() -> Option<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = PathBuf::from(format!("/var/tmp/downstack-{user}"));
    // It may be there from an earlier run.
    let _ = DirBuilder::new().mode(0o700).create(&folder);
    let found = fs::symlink_metadata(&folder).ok()?;
    (found.is_dir() && found.uid() == user).then_some(folder)
}
