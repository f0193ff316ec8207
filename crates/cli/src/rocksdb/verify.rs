//! `downstack rocksdb verify`.

use anyhow::Result;
use downstack_rocksdb::library::Column;
use downstack_rocksdb::survey::Survey;
use downstack_rocksdb::{Source, Tier};
use downstack_text::quoted;
use serde::Serialize;

use super::{LOOK, Place, Subject, Ways};
use crate::Verdict;
use crate::output::{Output, Progress, Unit, note};

/// One key in this many is changed into one that is probably absent.
const ABSENT_EVERY: usize = 8;
const MISMATCHES_SHOWN: u64 = 10;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    subject: Subject,
    /// How many keys to try, shared among the column families. Most are of stored entries
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    keys: u32,
    /// Only this column family [default: each]
    #[arg(long, value_name = "NAME")]
    family: Option<String>,
}

#[derive(Serialize)]
struct Report {
    keys: u64,
    mismatches: u64,
    #[serde(flatten)]
    ways: Ways,
    /// Why nothing can be pushed down, for each column family where that is so.
    obstacles: Vec<String>,
}

impl Args {
    pub(super) fn run(self, output: Output) -> Result<Verdict> {
        let place = self.subject.place()?;
        let names = match self.family {
            Some(name) => vec![name],
            None => {
                super::eligibility(&place.folder)?.families.into_iter().map(|it| it.0).collect()
            }
        };
        let mut columns = Vec::new();
        for name in &names {
            columns.push(place.column(name, LOOK)?);
        }
        columns.retain(|column| column.tables().is_none_or(|tables| !tables.is_empty()));

        let checking = Progress::new("checking", Unit::Rows, Some(self.keys.into()));
        let (mut counts, mut mismatches, mut obstacles) =
            (downstack_rocksdb::Counts::default(), 0, Vec::new());
        for (index, column) in columns.iter().enumerate() {
            let keys = keys_of(&place, column, (self.keys as usize + index) / columns.len())?;
            let (_reader, family) = place.read(column.clone())?;
            let name = quoted(column.name().as_bytes());
            // All of ours first, so that RocksDB's own reads put nothing in its cache for them.
            let digest =
                |value: Result<Option<Vec<u8>>, _>| value.map(|it| it.map(|it| digest(&it)));
            let pushed = keys.iter().map(|key| digest(family.get(key)));
            let pushed: Vec<_> = checking.bar.wrap_iter(pushed).collect();
            for (key, pushed) in keys.iter().zip(pushed) {
                if pushed? != digest(column.get(key, Tier::All))? {
                    mismatches += 1;
                    if mismatches <= MISMATCHES_SHOWN {
                        note(format_args!("in {name}, the key \"{}\" differs", key.escape_ascii()));
                    }
                }
            }
            counts = counts + family.counts();
            obstacles.extend(family.obstacle().map(|why| format!("{name}: {why}")));
        }
        drop(checking);

        obstacles.iter().for_each(|why| note(format_args!("nothing is pushed down in {why}")));
        let report = Report { keys: counts.gets(), mismatches, ways: counts.into(), obstacles };
        let Report { keys, ways, .. } = &report;
        output.result(
            &report,
            format_args!("checked {keys} keys: {mismatches} mismatches; {ways}"),
        )?;
        Ok(if mismatches == 0 { Verdict::Yes } else { Verdict::No })
    }
}

/// Values may be large, and many.
fn digest(value: &[u8]) -> u128 {
    xxhash_rust::xxh3::xxh3_128(value)
}

fn keys_of(place: &Place, column: &Column, count: usize) -> Result<Vec<Vec<u8>>> {
    let mut keys = Survey::new(&place.folder, column)?.sample_keys(count, fastrand::u64(..));
    keys.iter_mut().skip(ABSENT_EVERY - 1).step_by(ABSENT_EVERY).for_each(|key| key.push(0));
    Ok(keys)
}
