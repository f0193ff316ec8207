//! Whether a column family may be pushed down at all.

use downstack_client::files::Obstacle;

use crate::handle::{Handle, Unflushed};
use crate::options_file::{OptionsFile, UNLISTED};
use crate::reader::Shared;
use crate::{Fallback, Source};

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
    /// That of a new family, and the keys whose tables must not be searched.
    pub(crate) fn of(shared: &Shared, source: &impl Source) -> (Self, Unflushed) {
        let never = |reason, why: String| {
            (Self { ruled_out: Some((reason, why)), ..Self::default() }, Unflushed::default())
        };
        if let Some(Obstacle::Unsupported(why)) = shared.filesystem.as_async().obstacle() {
            return never(Fallback::Filesystem, why);
        }
        let folder = &shared.folder;
        if source.identity().is_some_and(|it| folder.has_identity(&it) == Some(false)) {
            return never(Fallback::Folder, "the folder is another database's".into());
        }
        let standing = match OptionsFile::read(folder.path()) {
            Ok(file) => Self::default().after(&file, &source.name()),
            Err(why) => Self { is_provisional: true, ..never(Fallback::Options, why).0 },
        };
        if standing.ruled_out.is_some() && !standing.is_provisional {
            return (standing, Unflushed::default());
        }
        match Handle::of(source) {
            Err(why) => never(Fallback::Options, why),
            Ok(Handle::ReadOnly(unflushed)) => (standing, unflushed),
            Ok(Handle::Writer) if folder.is_locked_here() => (standing, Unflushed::default()),
            Ok(Handle::Writer) => never(
                Fallback::Folder,
                "the handle is open for writing, and the folder's database is not".into(),
            ),
        }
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
