//! `downstack rocksdb verify`.

use anyhow::{Result, bail, ensure};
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
    /// Also exit with 1 if a column family that has tables cannot be pushed down
    #[arg(long)]
    strict: bool,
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
        let mut families = super::eligibility(&place.folder)?.families;
        if let Some(name) = self.family {
            families.retain(|it| it.0 == name);
            ensure!(!families.is_empty(), "there is no column family {name:?}");
        }
        let (mut columns, mut obstacles) = (Vec::new(), Vec::new());
        for (name, in_the_way) in &families {
            match (place.column(name, LOOK), in_the_way.first()) {
                // It may have a comparator that only the application has.
                (Err(_), Some((_, why))) => {
                    obstacles.push(format!("{}: {why}", quoted(name.as_bytes())))
                }
                (column, first) => columns.push((column?, first.is_none())),
            }
        }
        columns.retain(|(column, _)| column.tables().is_none_or(|tables| !tables.is_empty()));

        let checking = Progress::new("checking", Unit::Rows, Some(self.keys.into()));
        let (mut counts, mut mismatches) = (downstack_rocksdb::Counts::default(), 0);
        for (index, (column, is_eligible)) in columns.iter().enumerate() {
            let keys = keys_of(&place, column, (self.keys as usize + index) / columns.len())?;
            let (_reader, family) = place.read(column.clone())?;
            let name = quoted(column.name().as_bytes());
            // All of ours first, so that RocksDB's own reads put nothing in its cache for them.
            let digest =
                |value: Result<Option<Vec<u8>>, _>| value.map(|it| it.map(|it| digest(&it)));
            let pushed = keys.iter().map(|key| digest(family.get(key)));
            let pushed: Vec<_> = checking.bar.wrap_iter(pushed).collect();
            for (key, pushed) in keys.iter().zip(pushed) {
                let own = digest(column.get(key, Tier::All));
                // Without the application's merge operator, RocksDB itself fails.
                if let (Err(error), true) = (&own, is_eligible) {
                    bail!("in {name}, the key {}: {error}", quoted(key));
                }
                if pushed != own {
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
        let has_passed = mismatches == 0 && (report.obstacles.is_empty() || !self.strict);
        Ok(if has_passed { Verdict::Yes } else { Verdict::No })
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
