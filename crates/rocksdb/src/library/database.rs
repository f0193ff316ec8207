//! Opening and closing.

use std::ffi::{CStr, CString, c_int};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::Arc;

use super::frozen::Frozen;
use super::functions::{Owned, P, Text};
use super::{Column, Library, Status};
use crate::options_file::OptionsFile;

/// `kTolerateCorruptedTailRecords`. RocksDB's default would drop the rest of a log, without a word,
/// from the first record that it cannot replay.
const WHOLE_LOGS: c_int = 0;
/// How often a read-only open is made again because the writer reused a log during it.
const OPENS_MAX: usize = 8;

/// RocksDB's `ReadTier`.
#[derive(Clone, Copy)]
pub(super) enum ReadTier {
    All = 0,
    BlockCache = 1,
    Memtable = 3,
}

/// A `rocksdb_readoptions_t`.
#[derive(Debug)]
pub(super) struct ReadOptions(Owned);

impl ReadOptions {
    pub(super) fn raw(&self) -> P {
        self.0.0
    }
}

/// How a database that is already there is opened.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// Otherwise nothing in its folder changes.
    pub write: bool,
    /// Whether tables bypass the page cache.
    pub direct: bool,
    /// The size of the block cache.
    pub cache_bytes: usize,
    /// Whether gets put the blocks that they read in that cache.
    pub fill_cache: bool,
}

/// An open database. Its writes skip the log.
#[derive(Debug)]
pub struct Database {
    pub(super) library: &'static Library,
    /// They are dropped before the database, as RocksDB requires.
    pub(super) families: Vec<(String, Owned)>,
    pub(super) handle: Owned,
    /// For ordinary reads, and for cache-only ones.
    pub(super) reads: [ReadOptions; 2],
    pub(super) writes: Owned,
    /// The files of a read-only database.
    _frozen: Option<Frozen>,
}

// SAFETY: a database and its column families are safe to use from many threads, and the options
// are only read.
unsafe impl Send for Database {}
// SAFETY: the same.
unsafe impl Sync for Database {}

pub(super) fn c_text(bytes: impl Into<Vec<u8>>) -> Result<CString, Status> {
    CString::new(bytes).map_err(|_| Status("a name or an option has a NUL byte".into()))
}

impl Library {
    pub(super) fn reads(&self, tier: ReadTier) -> ReadOptions {
        // SAFETY: the options are new.
        unsafe {
            let options = Owned::new((self.readoptions_create)(), self.readoptions_destroy);
            (self.readoptions_set_read_tier)(options.0, tier as c_int);
            ReadOptions(options)
        }
    }

    /// RocksDB's defaults, changed by `text` in its own notation.
    pub(super) fn options(&self, text: &str) -> Result<Owned, Status> {
        let text = c_text(text)?;
        // SAFETY: both sets of options are live during the call.
        unsafe {
            let [base, options] =
                [(); 2].map(|()| Owned::new((self.options_create)(), self.options_destroy));
            self.checked(|error| {
                (self.get_options_from_string)(base.0, text.as_ptr(), options.0, error)
            })?;
            Ok(options)
        }
    }
}

impl Database {
    /// Opens the database in `folder`, or makes it, with the default family and `families`. They all
    /// get `options`, which are in RocksDB's notation.
    pub fn create(
        library: &'static Library,
        folder: &Path,
        options: &str,
        families: &[&str],
    ) -> Result<Arc<Self>, Status> {
        let options = library.options(&format!(
            "create_if_missing=true;create_missing_column_families=true;{options}"
        ))?;
        let names = ["default"].iter().chain(families).map(|name| c_text(*name));
        let names = names.collect::<Result<Vec<_>, _>>()?;
        let each: Vec<_> = names.iter().map(|name| (name.as_c_str(), options.0)).collect();
        // SAFETY: the options are live.
        unsafe { Self::open_with(library, folder, options.0, &each, true) }.map(Arc::new)
    }

    /// Opens a database with the options of its OPTIONS file. For writing that is every family.
    ///
    /// Otherwise it is only the default one and `family`, as they are now, whatever a writer does
    /// later. A get then fails if it needs a merge operator that is not one of RocksDB's own.
    pub fn open(
        library: &'static Library,
        folder: &Path,
        family: &str,
        access: Access,
    ) -> Result<Arc<Self>, Status> {
        let file = OptionsFile::read(folder).map_err(Status)?;
        if access.write {
            return Self::open_as_saved(library, folder, &file, family, access).map(Arc::new);
        }
        let wal_dir = file.wal_dir();
        for _ in 0..OPENS_MAX {
            let frozen = Frozen::new(folder, wal_dir.as_ref().map(Path::new))
                .map_err(|error| Status(format!("cannot link to its files: {error}")))?;
            let file = OptionsFile::read(frozen.path()).map_err(Status)?;
            let opened = Self::open_as_saved(library, frozen.path(), &file, family, access);
            if frozen.has_its_logs() {
                return Ok(Arc::new(Self { _frozen: Some(frozen), ..opened? }));
            }
        }
        Err(Status("its writer reuses logs faster than they can be read".into()))
    }

    /// `file` is the OPTIONS file in `folder`.
    fn open_as_saved(
        library: &'static Library,
        folder: &Path,
        file: &OptionsFile,
        family: &str,
        access: Access,
    ) -> Result<Self, Status> {
        let path = c_text(folder.as_os_str().as_encoded_bytes())?;
        let (mut options, mut count, mut names, mut each) = (null_mut(), 0, null_mut(), null_mut());
        // SAFETY: on success RocksDB gives `count` names and options, which are live until they are
        // destroyed at the end. The options share the cache, and the default Env is static.
        unsafe {
            let env = Owned::new((library.create_default_env)(), library.env_destroy);
            let cache =
                Owned::new((library.cache_create_lru)(access.cache_bytes), library.cache_destroy);
            library.checked(|error| {
                (library.load_latest_options)(
                    path.as_ptr(),
                    env.0,
                    true,
                    cache.0,
                    &raw mut options,
                    &raw mut count,
                    &raw mut names,
                    &raw mut each,
                    error,
                );
            })?;
            (library.options_set_use_direct_reads)(options, access.direct.into());
            (library.options_set_use_direct_io_for_flush_and_compaction)(
                options,
                access.direct.into(),
            );
            let all = (0..count).map(|index| (CStr::from_ptr(*names.add(index)), *each.add(index)));
            let is_wanted =
                |name: &CStr| name == c"default" || name.to_bytes() == family.as_bytes();
            let wanted: Vec<_> = all.filter(|(name, _)| access.write || is_wanted(name)).collect();
            if !access.write {
                (library.options_set_wal_dir)(options, path.as_ptr());
                (library.options_set_wal_recovery_mode)(options, WHOLE_LOGS);
                (library.options_set_paranoid_checks)(options, 1);
                for &(name, own) in &wanted {
                    if !file.has_builtin_operator(&name.to_string_lossy()) {
                        library.refuse_merges(own);
                    }
                }
            }
            let opened = Self::open_with(library, folder, options, &wanted, access.write);
            (library.load_latest_options_destroy)(options, names, each, count);
            let opened = opened?;
            (library.readoptions_set_fill_cache)(opened.reads[0].raw(), access.fill_cache.into());
            Ok(opened)
        }
    }

    /// # Safety
    /// All the options are live.
    unsafe fn open_with(
        library: &'static Library,
        folder: &Path,
        options: P,
        families: &[(&CStr, P)],
        write: bool,
    ) -> Result<Self, Status> {
        let path = c_text(folder.as_os_str().as_encoded_bytes())?;
        let (names, each): (Vec<Text>, Vec<P>) =
            families.iter().map(|it| (it.0.as_ptr(), it.1)).unzip();
        let (count, mut handles) = (families.len() as i32, vec![null_mut(); families.len()]);
        let (path, names, each, out) =
            (path.as_ptr(), names.as_ptr(), each.as_ptr(), handles.as_mut_ptr());
        // SAFETY: the three arrays have `count` places. On success the handles are ours to destroy.
        unsafe {
            let handle = library.checked(|error| match write {
                true => {
                    (library.open_column_families)(options, path, count, names, each, out, error)
                }
                false => (library.open_for_read_only_column_families)(
                    options, path, count, names, each, out, 0, error,
                ),
            })?;
            let own = |((name, _), handle): (&(&CStr, P), P)| {
                (
                    name.to_string_lossy().into(),
                    Owned::new(handle, library.column_family_handle_destroy),
                )
            };
            let reads = [ReadTier::All, ReadTier::BlockCache].map(|tier| library.reads(tier));
            let writes = Owned::new((library.writeoptions_create)(), library.writeoptions_destroy);
            (library.writeoptions_disable_WAL)(writes.0, 1);
            let families = families.iter().zip(handles).map(own).collect();
            Ok(Self {
                library,
                families,
                handle: Owned::new(handle, library.close),
                reads,
                writes,
                _frozen: None,
            })
        }
    }

    /// One of the column families that were opened.
    pub fn column(self: &Arc<Self>, name: &str) -> Result<Column, Status> {
        let index = self.families.iter().position(|(known, _)| known == name);
        let index = index.ok_or_else(|| Status(format!("there is no column family {name:?}")))?;
        Ok(Column { database: Arc::clone(self), index })
    }

    /// Runs `work` under a snapshot, so that flushes and compactions keep older versions of keys.
    pub fn holding_a_snapshot<T>(&self, work: impl FnOnce() -> T) -> T {
        self.with_snapshot(|_| work())
    }

    pub(super) fn with_snapshot<T>(&self, work: impl FnOnce(P) -> T) -> T {
        // SAFETY: the database is open.
        let snapshot = unsafe { (self.library.create_snapshot)(self.handle.0) };
        let result = work(snapshot);
        // SAFETY: it is this database's, and is released once.
        unsafe { (self.library.release_snapshot)(self.handle.0, snapshot) };
        result
    }
}
