//! `downstack rocksdb get`.

use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use downstack_rocksdb::library::Column;
use downstack_rocksdb::survey::{FamilyOptions, Survey, Values};
use downstack_rocksdb::{Source, Tier};

use super::{LOOK, Subject, Ways};
use crate::Verdict;
use crate::keys::Keys;
use crate::output::{Output, note};

/// When RocksDB gained its TTL wrapper, in seconds since 1970. It takes an earlier time for damage.
const TIMESTAMP_MIN: i32 = 1_368_146_402;
/// How far the writer's clock may be ahead of ours.
const CLOCK_SKEW_MAX: Duration = Duration::from_secs(24 * 3600);
/// How many stored values are searched for timestamps.
const SAMPLE_KEYS: usize = 32;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    subject: Subject,
    /// The column family
    #[arg(long, value_name = "NAME", default_value = "default")]
    family: String,
    /// Take keys, and print values, in hexadecimal
    #[arg(long)]
    hex: bool,
    /// The values end with a TTL database's timestamp, whatever the OPTIONS files say
    #[arg(long, conflicts_with = "no_ttl")]
    ttl: bool,
    /// The values have no such timestamp
    #[arg(long)]
    no_ttl: bool,
}

impl Args {
    pub(super) fn run(self, output: Output) -> Result<Verdict> {
        let (place, words) = self.subject.split()?;
        ensure!(!words.is_empty(), "a key must follow the database's folder");
        let keys = Keys::new(words, self.hex)?;
        let FamilyOptions { values, has_ldb_operator, .. } =
            super::family_options(&place.folder, &self.family)?;
        let values = match (self.ttl, self.no_ttl) {
            (true, _) => Values::Timestamped,
            (_, true) => Values::Plain,
            _ => values,
        };
        ensure!(
            values != Values::Unknown,
            "the OPTIONS files do not show whether its values end with a TTL database's \
             timestamps; say which with --ttl or --no-ttl"
        );
        let column = place.column(&self.family, LOOK)?;
        if has_ldb_operator && values == Values::Plain && !self.no_ttl {
            ensure!(
                !seems_timestamped(&place.folder, &column)?,
                "its values seem to end with a TTL database's timestamps, but ldb has rewritten \
                 the options that would show that; say which with --ttl or --no-ttl"
            );
        }
        let (_reader, family) = place.read(column)?;
        let get = |key: &Vec<u8>| match family.get(key).map_err(io::Error::other)? {
            Some(stored) if values == Values::Timestamped => without_timestamp(stored).map(Some),
            value => Ok(value),
        };
        let verdict = keys.print(output, keys.bytes.iter().map(get))?;
        match family.obstacle() {
            Some(why) => note(format_args!("nothing is pushed down: {why}")),
            None if family.counts().fallbacks() > 0 => {
                note(Ways::from(family.counts()));
                super::explain_fallbacks(&family).iter().for_each(note);
            }
            None => {}
        }
        Ok(verdict)
    }
}

/// Whether each of a sample of values ends with a possible time.
pub(super) fn seems_timestamped(folder: &Path, column: &Column) -> Result<bool> {
    let latest = (SystemTime::UNIX_EPOCH.elapsed()? + CLOCK_SKEW_MAX).as_secs();
    let times = TIMESTAMP_MIN..=i32::try_from(latest).unwrap_or(i32::MAX);
    let keys = Survey::new(folder, column)?.sample_keys(SAMPLE_KEYS, 0);
    let values = Vec::from_iter(keys.iter().filter_map(|key| column.get(key, Tier::All).ok()?));
    let ends_with_time = |value: &Vec<u8>| {
        value.last_chunk().is_some_and(|end| times.contains(&i32::from_le_bytes(*end)))
    };
    Ok(!values.is_empty() && values.iter().all(ends_with_time))
}

/// As with the wrapper's own Get, a value that has expired is there until it is compacted away.
fn without_timestamp(mut stored: Vec<u8>) -> io::Result<Vec<u8>> {
    match stored.split_last_chunk() {
        Some((value, time)) if i32::from_le_bytes(*time) >= TIMESTAMP_MIN => {
            stored.truncate(value.len());
            Ok(stored)
        }
        _ => Err(io::Error::other("the database has a TTL, but this value has no timestamp")),
    }
}
