//! Looks at a database without a target, for the command line.

use std::path::Path;
use std::sync::Arc;

use downstack_client::blocking::Filesystem;
use downstack_client::files::{AttachOptions, Obstacle, run_locally};
use downstack_client::{Error, Request};

use crate::cache::Cache;
use crate::counts::Way;
use crate::folder::Folder;
use crate::follower::{Listing, room_for_tables};
use crate::format::{Index, Unusable, entries, user_key};
use crate::options_file::OptionsFile;
pub use crate::options_file::Values;
use crate::plan::{GET, Plan};
use crate::table::Table;
use crate::view::{Slot, View};
use crate::{Fallback, LiveTable, Options, Source};

/// A sample takes one key from each block that it reads, until it would read more than this many.
const SAMPLE_BLOCKS_MAX: usize = 1 << 16;

/// What the OPTIONS file says.
#[derive(Debug)]
pub struct Eligibility {
    /// The release of RocksDB that wrote it.
    pub release: Option<String>,
    /// Each column family.
    pub families: Vec<FamilyOptions>,
}

/// What it says of one column family.
#[derive(Debug)]
pub struct FamilyOptions {
    /// The column family's name.
    pub name: String,
    /// Every option that is in its way, and why.
    pub obstacles: Vec<(&'static str, String)>,
    /// What its stored values are.
    pub values: Values,
    /// Whether its merge operator is the one that `ldb` leaves behind.
    pub has_ldb_operator: bool,
    /// Whether it keeps flushed memtables, as a database of optimistic transactions does.
    pub keeps_history: bool,
}

impl Eligibility {
    /// Of the database in `folder`.
    pub fn of(folder: &Path) -> Result<Self, String> {
        let file = OptionsFile::read(folder)?;
        let previous = OptionsFile::previous(folder);
        let family = |name: &str| {
            let has_ldb_operator = file.has_ldb_operator(name);
            // ldb drops the TTL wrapper from the options, and leaves the timestamps in the values.
            let is_rewritten = has_ldb_operator && file.values(name) == Values::Plain;
            let own = previous.as_ref().filter(|_| is_rewritten).unwrap_or(&file);
            let mut obstacles = file.obstacles(name);
            if is_rewritten && own.values(name) != Values::Plain {
                let why = "it had a TTL wrapper until ldb rewrote its options";
                obstacles.push(("compaction_filter_factory", why.into()));
            }
            // Either a tool has opened it without the wrapper, or the application has dropped that.
            let had_ttl = previous.as_ref().is_some_and(|it| it.values(name) != Values::Plain);
            let values = match own.values(name) {
                Values::Plain if had_ttl => Values::Unknown,
                values => values,
            };
            FamilyOptions {
                name: name.into(),
                obstacles,
                values,
                has_ldb_operator,
                keeps_history: own.keeps_history(name),
            }
        };
        let families = file.families().map(family).collect();
        Ok(Self { release: file.release().map(str::to_owned), families })
    }
}

fn offline(folder: &Path) -> Result<Filesystem, Error> {
    let mut options = AttachOptions::default();
    options.offline = true;
    Filesystem::attach(folder, &options)
}

/// Why the filesystem or the disk under `folder` rules pushdown out, if it does.
pub fn filesystem_obstacle(folder: &Path) -> Result<Option<String>, Error> {
    Ok(match offline(folder)?.as_async().obstacle() {
        Some(Obstacle::Unsupported(why)) => Some(why),
        _ => None,
    })
}

/// One column family's tables, as they are at one moment.
pub struct Survey(View);

impl Survey {
    /// Opens the tables.
    pub fn new(folder: &Path, source: &impl Source) -> Result<Self, Error> {
        let listing = source.list();
        let (version, tables) =
            listing.ok_or(Error::Invalid("the tables cannot be listed".into()))?;
        let (filesystem, room) = (offline(folder)?, room_for_tables(0));
        let failed = |cause| Error::File { path: folder.into(), cause: Arc::new(cause) };
        let folder = Folder::open(folder).map_err(failed)?;
        let bind = |tables: &[LiveTable]| source.bind(&folder, version, tables);
        Ok(Self(View::default().next(version, tables, filesystem.as_async(), bind, room)))
    }

    /// How many tables there are.
    pub fn table_count(&self) -> usize {
        self.0.slots().count()
    }

    /// The name of each table that cannot be used, and why.
    pub fn unusable_tables(&self) -> Vec<String> {
        self.0.slots().filter_map(Slot::why_closed).collect()
    }

    /// Whether a table holds merge operands.
    pub fn has_merges(&self) -> bool {
        self.0.open_tables().any(|table| table.layout.merge_operands > 0)
    }

    /// About `count` keys of entries chosen at random, in no order. A key may come twice, and may
    /// have been deleted. A table that cannot be read gives its share as the two ends of its range.
    pub fn sample_keys(&self, count: usize, seed: u64) -> Vec<Vec<u8>> {
        let mut random = fastrand::Rng::with_seed(seed);
        let entries = self.entries();
        let total: f64 = entries.iter().sum();
        let (mut keys, per_block) = (Vec::new(), count.div_ceil(SAMPLE_BLOCKS_MAX).max(1));
        for (slot, entries) in self.0.slots().zip(entries) {
            let share = (count as f64 * entries / total.max(1.0)).ceil() as usize;
            match slot.open().map(|table| sample_table(table, share, per_block, &mut random)) {
                Some(Ok(sample)) => keys.extend(sample),
                _ => {
                    let ends = [&slot.listed.smallest, &slot.listed.largest];
                    keys.extend(ends.into_iter().cycle().take(share).cloned());
                }
            }
        }
        random.shuffle(&mut keys);
        keys.truncate(count);
        keys
    }

    /// How many entries each table has. One that is not open is taken to be as dense as the rest.
    fn entries(&self) -> Vec<f64> {
        let known = |slot: &Slot| slot.open().map(|table| table.layout.entries as f64);
        let open = || self.0.slots().filter(|slot| slot.open().is_some());
        let bytes: f64 = open().map(|slot| slot.listed.size as f64).sum();
        let density = open().filter_map(known).sum::<f64>().max(1.0) / bytes.max(1.0);
        self.0
            .slots()
            .map(|slot| known(slot).unwrap_or(slot.listed.size as f64 * density))
            .collect()
    }

    /// For each key, how many blocks a get reads one after another when only indexes and filters
    /// are cached, or why it falls back.
    pub fn blocks_read(&self, keys: &[Vec<u8>]) -> Vec<Result<u64, Fallback>> {
        let mut cache = Cache::new(Options::default().cache_bytes);
        cache.choose(self.0.open_tables().cloned().collect(), false);
        while cache.load_one() {}
        let count = |key: &Vec<u8>| {
            let mut plan = Plan::new(&self.0, key, false);
            let query = plan.query(key, 1);
            let answer = query.map(|query| run_locally(&GET, &plan.files, Request::new(&query)));
            plan.finish(answer).map(|(_, way)| if let Way::Pushed(reads) = way { reads } else { 0 })
        };
        keys.iter().map(count).collect()
    }
}

fn sample_table(
    table: &Table,
    count: usize,
    per_block: usize,
    random: &mut fastrand::Rng,
) -> Result<Vec<Vec<u8>>, Unusable> {
    let mut sample = Vec::new();
    if count == 0 {
        return Ok(sample);
    }
    let blocks: Vec<_> = Index::read(&table.file, &table.layout)?.handles().collect();
    for _ in 0..count.div_ceil(per_block) {
        let Some(&block) = random.choice(&blocks) else { break };
        let (mut chosen, mut seen) = (vec![Vec::new(); per_block], 0);
        entries(&table.layout.block(&table.file, block)?, |key, _| {
            seen += 1;
            for place in chosen.iter_mut().filter(|_| random.usize(..seen) == 0) {
                user_key(key)?.clone_into(place);
            }
            Ok(())
        })?;
        sample.extend(chosen);
    }
    sample.truncate(count);
    Ok(sample)
}
