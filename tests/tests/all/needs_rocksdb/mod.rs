//! Real RocksDB, on ext4 over the target's file. `cargo xtask test` runs these once for each
//! release, since one process cannot hold two. `DOWNSTACK_ROCKSDB` names the library.

mod application;
mod cli;
mod concurrent;
mod examples;
mod fallbacks;
mod handles;
mod tables;
mod values;
mod verdicts;

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use downstack_rocksdb::library::{Change, Column, Database, Library};
use downstack_rocksdb::survey::Eligibility;
use downstack_rocksdb::{Family, Options, Reader, Source, Tier};
use downstack_tests::{EXT4, Mounted, eventually, noise};

fn library_path() -> PathBuf {
    std::env::var_os("DOWNSTACK_ROCKSDB").expect("DOWNSTACK_ROCKSDB names librocksdb.so").into()
}

#[expect(unsafe_code, reason = "a library's code runs when it is loaded")]
static LIBRARY: LazyLock<&Library> = LazyLock::new(|| {
    // SAFETY: whoever runs the tests names a RocksDB.
    unsafe { Library::load(Some(&library_path())) }.unwrap()
});

/// Whether this is the newer of the two releases.
static IS_NEW: LazyLock<bool> = LazyLock::new(|| {
    let folder = downstack_tests::scratch_dir();
    drop(Database::create(&LIBRARY, folder.path(), "", &[]).unwrap());
    !Eligibility::of(folder.path()).unwrap().release.unwrap().starts_with("7.")
});

/// A filesystem, and the databases that a test makes on it.
struct Site {
    mounted: Mounted,
}

/// A database, its folder, and its default column family.
struct Db {
    database: Arc<Database>,
    folder: PathBuf,
    column: Column,
    url: String,
}

impl Site {
    fn new() -> Self {
        Self { mounted: Mounted::new(EXT4) }
    }

    /// With a block cache too small to answer much.
    fn create(&self, options: &str, table: &str, families: &[&str]) -> Db {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        // Tests share a process, where a table is not pushed down while another of its name and
        // size is open. Every table holds the host's name, so this gives each its own size.
        let host = "x".repeat(100 + number % 64 * 11);
        let table = format!("block_based_table_factory={{block_cache=1;{table}}}");
        let options = format!("{options};db_host_id={host};{table}");
        self.open(
            self.mounted.path(&format!("db{number}")),
            options.trim_start_matches(';'),
            families,
        )
    }

    /// Opens the database in `folder` for writing, or makes it.
    fn open(&self, folder: PathBuf, options: &str, families: &[&str]) -> Db {
        let database = Database::create(&LIBRARY, &folder, options, families).unwrap();
        Db {
            column: database.column("default").unwrap(),
            database,
            folder,
            url: self.mounted.served.url(),
        }
    }
}

impl Db {
    /// A reader that samples nothing and ignores the page cache, unless `change` says otherwise.
    fn reader(&self, change: impl FnOnce(&mut Options)) -> Reader {
        let mut options = Options::default();
        options.attach = Mounted::options(&self.url);
        (options.sampling, options.use_page_cache) = (0.0, Some(false));
        change(&mut options);
        Reader::open(&self.folder, &options).unwrap()
    }

    /// The default family of such a reader, once it is ready.
    fn family(&self, change: impl FnOnce(&mut Options)) -> Family<Column> {
        let reader = self.reader(change);
        let family = reader.family(self.column.clone());
        settle(&reader, &family);
        family
    }
}

/// Waits until the tables are ready. A child that another test has forked holds our descriptors
/// until its exec, so a new table can stay open for writing a little after its flush.
fn settle(reader: &Reader, family: &Family<Column>) {
    eventually("no table was open for writing", || {
        reader.settle();
        !family.unusable_tables().iter().any(|why| why.contains("open for writing"))
    });
}

fn key(row: usize) -> Vec<u8> {
    format!("key{row:05}").into()
}

/// It compresses.
fn value(seed: u64, len: usize) -> Vec<u8> {
    noise(seed, 16).into_iter().cycle().take(len).collect()
}

/// Makes `tables` tables in level 0 that share out `rows` rows.
fn spread(column: &Column, rows: usize, tables: usize) {
    for table in 0..tables {
        for row in (table..rows).step_by(tables) {
            column.write(&[Change::Put(&key(row), &value(row as u64, 100))]).unwrap();
        }
        column.flush().unwrap();
    }
}

#[track_caller]
fn compare(family: &Family<Column>, column: &Column, keys: impl IntoIterator<Item = Vec<u8>>) {
    for key in keys {
        assert!(family.get(&key) == column.get(&key, Tier::All), "{} differs", key.escape_ascii());
    }
}
