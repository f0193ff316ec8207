//! Whether a column family may be pushed down at all.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::Fallback;
use crate::options_file::{OptionsFile, UNLISTED};

/// RocksDB's own identifiers have 36 bytes.
const IDENTITY_BYTES_MAX: u64 = 4096;

#[derive(Clone, Debug, Default)]
pub(crate) struct Standing {
    pub(crate) ruled_out: Option<(Fallback, String)>,
    /// Whether `ruled_out` only waits for an OPTIONS file that has the family.
    pub(crate) is_provisional: bool,
    /// Without snapshots, several cache-only reads are not of one moment.
    pub(crate) lacks_snapshots: bool,
    pub(crate) reads_directly: bool,
}

impl Standing {
    pub(crate) fn never(reason: Fallback, why: impl Into<String>) -> Self {
        Self { ruled_out: Some((reason, why.into())), ..Self::default() }
    }

    /// Until an OPTIONS file has been read.
    pub(crate) fn unknown(why: String) -> Self {
        Self { is_provisional: true, ..Self::never(Fallback::Options, why) }
    }

    /// After a look at `file`. What has once been in the way stays so, since the open database may
    /// still have it.
    pub(crate) fn after(&self, file: &OptionsFile, family: &str) -> Self {
        let obstacles = file.obstacles(family);
        let reasons: Vec<&str> = obstacles.iter().map(|(_, why)| why.as_str()).collect();
        match self.ruled_out {
            Some(_) if !self.is_provisional => self.clone(),
            _ => Self {
                ruled_out: (!reasons.is_empty()).then(|| (Fallback::Options, reasons.join("; "))),
                is_provisional: matches!(obstacles[..], [(UNLISTED, _)]),
                lacks_snapshots: self.lacks_snapshots || !file.has_snapshots(),
                reads_directly: file.reads_directly(),
            },
        }
    }
}

/// Whether this process has the database in `folder` open for writing. The lock's file is never
/// opened here, since closing it would release RocksDB's lock.
pub(crate) fn is_locked_here(folder: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    // Only those of that name are looked at, so that no other filesystem is disturbed.
    let mut locks = descriptors
        .map(|it| it.path())
        .filter(|it| fs::read_link(it).is_ok_and(|to| to.ends_with("LOCK")));
    identity(&folder.join("LOCK")).is_some_and(|lock| locks.any(|it| identity(&it) == Some(lock)))
}

/// Whether the database in `folder` says that it has another identity. It need not say.
pub(crate) fn is_another(folder: &Path, identity: &str) -> bool {
    let path = folder.join("IDENTITY");
    let is_small =
        fs::metadata(&path).is_ok_and(|it| it.is_file() && it.len() <= IDENTITY_BYTES_MAX);
    is_small && fs::read_to_string(path).is_ok_and(|text| text.trim() != identity.trim())
}
