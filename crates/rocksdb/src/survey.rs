//! Looks at a database without a target, for the command line.

use std::path::Path;

use downstack_client::blocking::Filesystem;
use downstack_client::files::{AttachOptions, Obstacle, run_locally};
use downstack_client::{Error, Request};

use crate::cache::Cache;
use crate::counts::Way;
use crate::follower::{Listing, room_for_tables};
use crate::format::{Index, Unusable, entries, user_key};
use crate::options_file::OptionsFile;
use crate::plan::{GET, Plan};
use crate::table::Table;
use crate::view::View;
use crate::{Fallback, Options, Source};

/// A sample takes one key from each block that it reads, until it would read more than this many.
const SAMPLE_BLOCKS_MAX: usize = 1 << 16;

/// What the OPTIONS file says.
#[derive(Debug)]
pub struct Eligibility {
    /// The release of RocksDB that wrote it.
    pub release: Option<String>,
    /// Each column family, with every option that is in its way and why.
    pub families: Vec<(String, Vec<(&'static str, String)>)>,
}

impl Eligibility {
    /// Of the database in `folder`.
    pub fn of(folder: &Path) -> Result<Self, String> {
        let file = OptionsFile::read(folder)?;
        let families = file.families().map(|name| (name.into(), file.obstacles(name))).collect();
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
        Ok(Self(View::default().next(version, tables, (filesystem.as_async(), folder), room)))
    }

    /// The name of each table, and why it cannot be used if it cannot.
    pub fn tables(&self) -> impl Iterator<Item = (&str, Option<String>)> {
        self.0.slots().map(|slot| {
            let why = match &slot.table {
                None => Some("too many tables are open; raise `ulimit -n`".into()),
                Some(table) => table.as_ref().err().map(Unusable::to_string),
            };
            (slot.listed.name.as_str(), why)
        })
    }

    /// About `count` keys of entries chosen at random, in no order. A key may come twice, and may
    /// have been deleted. A table that cannot be read gives the two ends of its range.
    pub fn sample_keys(&self, count: usize, seed: u64) -> Vec<Vec<u8>> {
        let mut random = fastrand::Rng::with_seed(seed);
        let total: f64 = self.0.open_tables().map(|it| it.layout.entries as f64).sum();
        let (mut keys, per_block) = (Vec::new(), count.div_ceil(SAMPLE_BLOCKS_MAX).max(1));
        for slot in self.0.slots() {
            let sampled = slot.open().and_then(|table| {
                let share = count as f64 * table.layout.entries as f64 / total.max(1.0);
                sample_table(table, share.ceil() as usize, per_block, &mut random).ok()
            });
            let ends = || vec![slot.listed.smallest.clone(), slot.listed.largest.clone()];
            keys.extend(sampled.unwrap_or_else(ends));
        }
        random.shuffle(&mut keys);
        keys.truncate(count);
        keys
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
