//! Shows which files are the tables that a handle lists.
//!
//! A handle gives only the names and sizes of its tables, and another database can have the same: a
//! shard, a checkpoint, the next edition of a published folder. But the handle is in this process,
//! and keeps at least some of its tables open. So its folder is one of those in which this process
//! has a listed table open. Call any of those but the reader's own a rival.
//!
//! The tables in the reader's folder are the handle's if a table is open there that no rival has,
//! or if all that the rivals have are the very same files. In any other case none is used.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::LiveTable;
use crate::folder::{FileId, Folder, Pin, open_files, target_of};
use crate::format::Unusable;
use crate::options_file::OptionsFile;

/// A file, and a path that led to it.
#[derive(Clone)]
struct Found {
    id: FileId,
    path: PathBuf,
}

/// A descriptor of this process, for a file with the name and the size of a listed table.
struct Sighting<'a> {
    name: &'a str,
    folder: PathBuf,
    file: Found,
}

/// Another folder that may be the handle's.
struct Rival<'a> {
    path: PathBuf,
    folder: Option<Folder>,
    /// The listed tables that it has.
    tables: Vec<(&'a str, FileId)>,
}

/// Why the reader's folder may not be the handle's.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Doubt {
    #[error("the handle's tables may be those that this process has open in {0:?}")]
    Rival(PathBuf),
    #[error("{0} has been replaced since this process opened it")]
    Replaced(String),
    #[error(
        "RocksDB has none of the folder's tables open, so the folder may be another database's"
    )]
    NoneOpen,
    #[error("the tables changed while they were being identified")]
    Changed,
    #[error("the files that this process has open cannot be examined: {0}")]
    Unreadable(#[from] io::Error),
}

/// What a handle says of itself.
pub(crate) struct Claim<'a> {
    pub(crate) family: &'a str,
    pub(crate) identity: Option<&'a str>,
    pub(crate) tables: &'a [LiveTable],
}

/// The file of each listed table that is in the reader's folder.
pub(crate) struct Binding(HashMap<String, Found>);

fn name_of(table: &LiveTable) -> &str {
    table.name.trim_start_matches('/')
}

impl Binding {
    /// It holds only if the handle still lists the same tables afterwards.
    pub(crate) fn new(folder: &Folder, claim: &Claim<'_>) -> Result<Self, Doubt> {
        let sizes = claim.tables.iter().map(|table| (name_of(table), table.size));
        let sizes: HashMap<&str, u64> = sizes.filter(|(name, _)| !name.contains('/')).collect();
        let own_path = target_of(folder.path()).unwrap_or_default();
        let (here, elsewhere): (Vec<_>, Vec<_>) =
            sightings(&sizes)?.into_iter().partition(|sighting| sighting.folder == own_path);
        let this = Self::of_folder(folder, &sizes, &here)?;

        let mut rivals = Vec::new();
        for path in BTreeSet::from_iter(elsewhere.iter().map(|sighting| &sighting.folder)) {
            rivals.push(this.rival(path, &sizes, &elsewhere)?);
        }
        if let Some(identity) = claim.identity.filter(|it| folder.has_identity(it) == Some(true)) {
            let is_another = |folder: &Folder| folder.has_identity(identity) == Some(false);
            rivals.retain(|rival| !rival.folder.as_ref().is_some_and(is_another));
        }
        let shared = BTreeSet::from_iter(rivals.iter().flat_map(|it| &it.tables).map(|it| it.0));
        if here.iter().any(|sighting| !shared.contains(sighting.name)) {
            return Ok(this);
        }
        if let Some(rival) = rivals.iter().find(|rival| !this.is_as_good_as(rival, claim.family)) {
            return Err(Doubt::Rival(rival.path.clone()));
        }
        if here.is_empty() && rivals.is_empty() {
            return Err(Doubt::NoneOpen);
        }
        Ok(this)
    }

    /// `here` also leads to tables that have been deleted from `folder` under a read-only handle.
    fn of_folder(
        folder: &Folder,
        sizes: &HashMap<&str, u64>,
        here: &[Sighting<'_>],
    ) -> Result<Self, Doubt> {
        let mut files = HashMap::new();
        for (&name, &size) in sizes {
            if let Some(id) = folder.find(name, size)? {
                files.insert(name.to_owned(), Found { id, path: folder.path().join(name) });
            }
        }
        for Sighting { name, file, .. } in here {
            if files.entry((*name).into()).or_insert_with(|| file.clone()).id != file.id {
                return Err(Doubt::Replaced((*name).into()));
            }
        }
        Ok(Self(files))
    }

    fn has(&self, name: &str, id: FileId) -> bool {
        self.0.get(name).is_some_and(|found| found.id == id)
    }

    /// What the folder at `path` has.
    fn rival<'a>(
        &self,
        path: &Path,
        sizes: &HashMap<&'a str, u64>,
        sightings: &[Sighting<'a>],
    ) -> Result<Rival<'a>, Doubt> {
        let (folder, mut tables) = (Folder::open(path).ok(), HashMap::new());
        if let Some(folder) = &folder {
            for (&name, &size) in sizes {
                tables.extend(folder.find(name, size)?.map(|id| (name, id)));
            }
        }
        for Sighting { name, file, .. } in sightings.iter().filter(|it| it.folder == path) {
            let is_in_place = tables.insert(name, file.id) == Some(file.id);
            // The folder is gone or out of reach, so its other tables cannot be seen.
            if !is_in_place && !self.has(name, file.id) {
                return Err(Doubt::Rival(path.into()));
            }
        }
        Ok(Rival { path: path.into(), folder, tables: tables.into_iter().collect() })
    }

    /// Whether these files give the right answers even if the handle's folder is `rival`.
    fn is_as_good_as(&self, rival: &Rival<'_>, family: &str) -> bool {
        let options = rival.folder.as_ref().and_then(|it| OptionsFile::read(it.path()).ok());
        options.is_none_or(|options| options.obstacles(family).is_empty())
            && rival.tables.iter().all(|&(name, id)| self.has(name, id))
    }

    /// The file of `table`.
    pub(crate) fn pin(&self, table: &LiveTable) -> Result<Pin, Unusable> {
        let found = self.0.get(name_of(table)).ok_or(Unusable::Elsewhere)?;
        let pinned = Pin::new(&found.path).and_then(|pin| Ok((fs::metadata(pin.path())?, pin)));
        match pinned {
            Ok((about, pin)) if FileId::of(&about) == found.id => Ok(pin),
            Ok(_) => Err(Unusable::Unbound(Doubt::Changed.to_string())),
            Err(error) => Err(Unusable::Unbound(format!("it cannot be opened: {error}"))),
        }
    }
}

fn sightings<'a>(sizes: &HashMap<&'a str, u64>) -> io::Result<Vec<Sighting<'a>>> {
    let sight = |(descriptor, target): (PathBuf, PathBuf)| {
        let (&name, &size) = sizes.get_key_value(target.file_name()?.to_str()?)?;
        let about = fs::metadata(&descriptor).ok().filter(|about| about.len() == size)?;
        let file = Found { id: FileId::of(&about), path: descriptor };
        Some(Sighting { name, folder: target.parent()?.into(), file })
    };
    Ok(open_files()?.filter_map(sight).collect())
}
