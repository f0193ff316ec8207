//! Reading and writing one column family.

use std::ffi::{CStr, c_int};
use std::path::Path;
use std::ptr::null;
use std::slice::from_raw_parts;
use std::sync::Arc;

use super::database::{ReadOptions, ReadTier, c_text};
use super::functions::{Owned, P};
use super::{Database, Library, Status, merge};
use crate::{LiveTable, Source, Tier};

/// `PerfLevel::kEnableCount`.
const COUNT_EVENTS: c_int = 2;

/// A column family, which keeps its database open.
#[derive(Clone, Debug)]
pub struct Column {
    pub(super) database: Arc<Database>,
    pub(super) index: usize,
}

/// Part of a write.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "they are RocksDB's own")]
pub enum Change<'a> {
    Put(&'a [u8], &'a [u8]),
    Merge(&'a [u8], &'a [u8]),
    Delete(&'a [u8]),
    SingleDelete(&'a [u8]),
    DeleteRange(&'a [u8], &'a [u8]),
}

impl Column {
    /// The library, and the database and family, which are open for as long as this lives.
    fn parts(&self) -> (&Library, P, P) {
        let Database { library, families, handle, .. } = &*self.database;
        (library, handle.0, families[self.index].1.0)
    }

    fn reads(&self, tier: Tier) -> &ReadOptions {
        &self.database.reads[usize::from(tier == Tier::Cache)]
    }

    fn get_with(&self, options: &ReadOptions, key: &[u8]) -> Result<Option<Vec<u8>>, Status> {
        let ((library, db, family), options, mut len) = (self.parts(), options.raw(), 0);
        // SAFETY: the handles are live, and a value is `len` bytes that are ours to free.
        unsafe {
            let value = library.checked(|error| {
                (library.get_cf)(db, options, family, key.as_ptr(), key.len(), &raw mut len, error)
            })?;
            Ok(library.take(value, len))
        }
    }

    /// How many data blocks RocksDB's own get of `key` reads, past its block cache.
    pub fn blocks_read(&self, key: &[u8]) -> Result<u64, Status> {
        let library = self.database.library;
        // SAFETY: the context is this thread's, and stays on it. The report is ours to free.
        let report = unsafe {
            (library.set_perf_level)(COUNT_EVENTS);
            let context = Owned::new((library.perfcontext_create)(), library.perfcontext_destroy);
            (library.perfcontext_reset)(context.0);
            self.get(key, Tier::All)?;
            library.take_text((library.perfcontext_report)(context.0, 1)).unwrap_or_default()
        };
        let count = |name: &str| {
            let mut counters = report.split(',').filter_map(|it| it.trim().split_once(" = "));
            counters.find(|it| it.0 == name).and_then(|it| it.1.parse::<u64>().ok()).unwrap_or(0)
        };
        let others = ["index", "filter", "compression_dict"];
        let others: u64 = others.iter().map(|it| count(&format!("{it}_block_read_count"))).sum();
        Ok(count("block_read_count").saturating_sub(others))
    }

    /// Makes all the changes at once.
    pub fn write(&self, changes: &[Change<'_>]) -> Result<(), Status> {
        let (library, db, family) = self.parts();
        // SAFETY: the handles are live, and each pointer comes with its slice's length.
        unsafe {
            let batch = Owned::new((library.writebatch_create)(), library.writebatch_destroy);
            let one = |add: unsafe extern "C" fn(_, _, _, _), key: &[u8]| {
                add(batch.0, family, key.as_ptr(), key.len());
            };
            let two = |add: unsafe extern "C" fn(_, _, _, _, _, _), key: &[u8], more: &[u8]| {
                add(batch.0, family, key.as_ptr(), key.len(), more.as_ptr(), more.len());
            };
            for change in changes {
                match *change {
                    Change::Put(key, value) => two(library.writebatch_put_cf, key, value),
                    Change::Merge(key, value) => two(library.writebatch_merge_cf, key, value),
                    Change::Delete(key) => one(library.writebatch_delete_cf, key),
                    Change::SingleDelete(key) => one(library.writebatch_singledelete_cf, key),
                    Change::DeleteRange(from, to) => {
                        two(library.writebatch_delete_range_cf, from, to)
                    }
                }
            }
            library.checked(|error| (library.write)(db, self.database.writes.0, batch.0, error))
        }
    }

    /// Flushes the memtable, and waits for that.
    pub fn flush(&self) -> Result<(), Status> {
        let (library, db, family) = self.parts();
        // SAFETY: the handles are live.
        unsafe {
            let options = Owned::new((library.flushoptions_create)(), library.flushoptions_destroy);
            library.checked(|error| (library.flush_cf)(db, options.0, family, error))
        }
    }

    /// Compacts from one key to another, and waits for that.
    pub fn compact(&self, from: &[u8], to: &[u8]) {
        let (library, db, family) = self.parts();
        // SAFETY: the handles are live, and each pointer comes with its slice's length.
        unsafe {
            (library.compact_range_cf)(db, family, from.as_ptr(), from.len(), to.as_ptr(), to.len())
        }
    }

    /// Writes sorted `rows` to a table at `path`, with `options`, and ingests a copy of it.
    pub fn ingest<'a>(
        &self,
        path: &Path,
        options: &str,
        rows: impl IntoIterator<Item = (&'a [u8], &'a [u8])>,
    ) -> Result<(), Status> {
        let (library, db, family) = self.parts();
        let (options, path) =
            (library.options(options)?, c_text(path.as_os_str().as_encoded_bytes())?);
        // SAFETY: each object outlives the calls that use it, and each pointer comes with its length.
        unsafe {
            let env = Owned::new((library.envoptions_create)(), library.envoptions_destroy);
            let writer = Owned::new(
                (library.sstfilewriter_create)(env.0, options.0),
                library.sstfilewriter_destroy,
            );
            library
                .checked(|error| (library.sstfilewriter_open)(writer.0, path.as_ptr(), error))?;
            for (key, value) in rows {
                let (key, value) = ((key.as_ptr(), key.len()), (value.as_ptr(), value.len()));
                library.checked(|error| {
                    (library.sstfilewriter_put)(writer.0, key.0, key.1, value.0, value.1, error)
                })?;
            }
            library.checked(|error| (library.sstfilewriter_finish)(writer.0, error))?;
            let how = Owned::new(
                (library.ingestexternalfileoptions_create)(),
                library.ingestexternalfileoptions_destroy,
            );
            library.checked(|error| {
                (library.ingest_external_file_cf)(db, family, &path.as_ptr(), 1, how.0, error)
            })
        }
    }

    /// One of RocksDB's numeric properties.
    pub fn property(&self, name: &CStr) -> Option<u64> {
        let ((library, db, family), mut value) = (self.parts(), 0);
        // SAFETY: the handles are live.
        let status =
            unsafe { (library.property_int_cf)(db, family, name.as_ptr(), &raw mut value) };
        (status == 0).then_some(value)
    }
}

impl Source for Column {
    type Error = Status;

    fn name(&self) -> String {
        self.database.families[self.index].0.clone()
    }

    fn try_merge(&self) -> Option<String> {
        let ((library, db, family), empty) = (self.parts(), b"".as_ptr());
        // SAFETY: the handles are live, and no byte of the key or the value is read.
        let refusal = unsafe {
            let options = Owned::new((library.writeoptions_create)(), library.writeoptions_destroy);
            (library.writeoptions_set_sync)(options.0, 1);
            (library.writeoptions_disable_WAL)(options.0, 1);
            library.checked(|error| {
                (library.merge_cf)(db, options.0, family, empty, 0, empty, 0, error)
            })
        };
        refusal.err().map(|status| status.0)
    }

    fn unflushed_keys(&self) -> Option<Vec<Vec<u8>>> {
        let ((library, db, family), mut keys) = (self.parts(), Vec::new());
        let options = library.reads(ReadTier::Memtable);
        // SAFETY: the options outlive the iterator, and each key is copied while it is valid.
        unsafe {
            (library.readoptions_set_total_order_seek)(options.raw(), 1);
            let rows = (library.create_iterator_cf)(db, options.raw(), family);
            let rows = Owned::new(rows, library.iter_destroy);
            (library.iter_seek_to_first)(rows.0);
            while (library.iter_valid)(rows.0) != 0 {
                let mut len = 0;
                let key = (library.iter_key)(rows.0, &raw mut len);
                keys.push(if len == 0 { Vec::new() } else { from_raw_parts(key, len).to_vec() });
                (library.iter_next)(rows.0);
            }
            library.checked(|error| (library.iter_get_error)(rows.0, error)).ok()?;
        }
        Some(keys)
    }

    fn get(&self, key: &[u8], tier: Tier) -> Result<Option<Vec<u8>>, Status> {
        merge::explaining(|| self.get_with(self.reads(tier), key))
    }

    fn get_each_cached(&self, keys: &[&[u8]]) -> Vec<Result<Option<Vec<u8>>, Status>> {
        let library = self.database.library;
        self.database.with_snapshot(|snapshot| {
            let options = library.reads(ReadTier::BlockCache);
            // SAFETY: the snapshot outlives the options.
            unsafe { (library.readoptions_set_snapshot)(options.raw(), snapshot) };
            keys.iter().map(|key| self.get_with(&options, key)).collect()
        })
    }

    fn multi_get(&self, keys: &[&[u8]]) -> Vec<Result<Option<Vec<u8>>, Status>> {
        let ((library, db, family), count) = (self.parts(), keys.len());
        let (starts, key_lens): (Vec<_>, Vec<_>) =
            keys.iter().map(|it| (it.as_ptr(), it.len())).unzip();
        let (mut values, mut lens, mut errors) =
            (vec![null(); count], vec![0; count], vec![null(); count]);
        // SAFETY: every array has `count` places. Each value and error is null or ours to free.
        unsafe {
            (library.multi_get_cf)(
                db,
                self.reads(Tier::All).raw(),
                vec![family; count].as_ptr(),
                count,
                starts.as_ptr(),
                key_lens.as_ptr(),
                values.as_mut_ptr(),
                lens.as_mut_ptr(),
                errors.as_mut_ptr(),
            );
            let result = |index: usize| match library.take_text(errors[index]) {
                Some(error) => Err(Status(error)),
                None => Ok(library.take(values[index], lens[index])),
            };
            (0..count).map(result).collect()
        }
    }

    fn is_incomplete(error: &Status) -> bool {
        error.0.starts_with("Result incomplete")
    }

    fn super_version(&self) -> Option<u64> {
        self.property(c"rocksdb.current-super-version-number")
    }

    fn tables(&self) -> Option<Vec<LiveTable>> {
        let ((library, db, family), mut tables) = (self.parts(), Vec::new());
        // SAFETY: each index is below its count, each object is destroyed before the one that it
        // points into, and the name and the keys are copies that are ours to free.
        unsafe {
            let all = (library.get_column_family_metadata_cf)(db, family);
            let all = Owned::new(all, library.column_family_metadata_destroy);
            for number in 0..(library.column_family_metadata_get_level_count)(all.0) {
                let level = (library.column_family_metadata_get_level_metadata)(all.0, number);
                let level = Owned::new(level, library.level_metadata_destroy);
                for index in 0..(library.level_metadata_get_file_count)(level.0) {
                    let file = (library.level_metadata_get_sst_file_metadata)(level.0, index);
                    let file = Owned::new(file, library.sst_file_metadata_destroy);
                    let key = |get: unsafe extern "C" fn(_, _) -> _| {
                        let mut len = 0;
                        library.take(get(file.0, &raw mut len), len).unwrap_or_default()
                    };
                    tables.push(LiveTable {
                        name: library
                            .take_text((library.sst_file_metadata_get_relative_filename)(file.0))?,
                        level: number as u32,
                        size: (library.sst_file_metadata_get_size)(file.0),
                        smallest: key(library.sst_file_metadata_get_smallestkey),
                        largest: key(library.sst_file_metadata_get_largestkey),
                    });
                }
            }
        }
        Some(tables)
    }
}
