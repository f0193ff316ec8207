//! `downstack rocksdb check`.

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use downstack_rocksdb::library::Library;
use downstack_rocksdb::survey::{Survey, filesystem_obstacle};
use downstack_text::quoted;
use serde::Serialize;
use serde_json::{Map, Value};

use super::{Engine, LOOK, in_brackets, reasons};
use crate::Verdict;
use crate::output::Output;

/// Below this many round trips a get, the gain is lost in the noise.
const WORTHWHILE_SAVING: f64 = 0.2;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The database's folder. It may be in use
    #[arg(value_name = "DB_DIR")]
    folder: PathBuf,
    /// How many stored keys to try in each column family
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    keys: u32,
    #[command(flatten)]
    engine: Engine,
}

#[derive(Serialize)]
struct Report {
    rocksdb_version: Option<String>,
    /// Why the filesystem that it is now on rules pushdown out.
    filesystem_obstacle: Option<String>,
    column_families: Vec<Column>,
}

#[derive(Serialize)]
struct Column {
    name: String,
    eligible: bool,
    obstacles: Vec<InTheWay>,
    #[serde(flatten)]
    estimate: Option<Estimate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    no_estimate: Option<String>,
}

#[derive(Serialize)]
struct InTheWay {
    option: &'static str,
    reason: String,
}

#[derive(Serialize)]
struct Estimate {
    tables: usize,
    unusable_tables: usize,
    first_unusable_table: Option<String>,
    keys_tried: usize,
    /// Of the gets that do not fall back.
    reads_per_get: f64,
    /// Over all gets.
    round_trips_saved: f64,
    fallbacks: u64,
    fallbacks_by_reason: Map<String, Value>,
}

impl Args {
    pub(super) fn run(self, output: Output) -> Result<Verdict> {
        let eligibility = super::eligibility(&self.folder)?;
        let library = self.engine.load().map_err(|error| error.to_string());
        let column = |(name, obstacles): (String, Vec<_>)| {
            let estimate = obstacles.is_empty().then(|| {
                self.estimate(library.clone()?, &name).map_err(|error| format!("{error:#}"))
            });
            Column {
                name,
                eligible: obstacles.is_empty(),
                obstacles: obstacles
                    .into_iter()
                    .map(|(option, reason)| InTheWay { option, reason })
                    .collect(),
                no_estimate: estimate.as_ref().and_then(|it| it.as_ref().err().cloned()),
                estimate: estimate.and_then(Result::ok),
            }
        };
        let report = Report {
            rocksdb_version: eligibility.release,
            filesystem_obstacle: filesystem_obstacle(&self.folder)?,
            column_families: eligibility.families.into_iter().map(column).collect(),
        };
        output.result(&report, &report)?;
        Ok(if report.column_families.iter().all(|it| it.eligible) {
            Verdict::Yes
        } else {
            Verdict::No
        })
    }

    fn estimate(&self, library: &'static Library, family: &str) -> Result<Estimate> {
        let survey = Survey::new(&self.folder, &super::open(library, &self.folder, family, LOOK)?)?;
        let unusable =
            || survey.tables().filter_map(|(name, why)| Some(format!("{name}: {}", why?)));
        let outcomes = survey.blocks_read(&survey.sample_keys(self.keys as usize, 0));
        let reads: Vec<u64> = outcomes.iter().flatten().copied().collect();
        let mean = |total: u64, count: usize| total as f64 / count.max(1) as f64;
        Ok(Estimate {
            tables: survey.tables().count(),
            unusable_tables: unusable().count(),
            first_unusable_table: unusable().next(),
            keys_tried: outcomes.len(),
            reads_per_get: mean(reads.iter().sum(), reads.len()),
            round_trips_saved: mean(
                reads.iter().map(|it| it.saturating_sub(1)).sum(),
                outcomes.len(),
            ),
            fallbacks: (outcomes.len() - reads.len()) as u64,
            fallbacks_by_reason: reasons(|reason| {
                outcomes.iter().filter(|it| **it == Err(reason)).count() as u64
            }),
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Column { name, eligible, obstacles, estimate, no_estimate } in &self.column_families {
            let verdict = if *eligible { "eligible" } else { "not eligible" };
            writeln!(f, "column family {}: {verdict}", quoted(name.as_bytes()))?;
            obstacles.iter().try_for_each(|it| writeln!(f, "  {}", it.reason))?;
            estimate.iter().try_for_each(|it| write!(f, "{it}"))?;
            no_estimate.iter().try_for_each(|why| writeln!(f, "  no estimate: {why}"))?;
        }
        match &self.filesystem_obstacle {
            Some(why) => write!(f, "where it is now, nothing can be pushed down: {why}"),
            None => write!(f, "its filesystem and disk allow pushdown"),
        }
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tables, keys_tried, reads_per_get, round_trips_saved, fallbacks, .. } = *self;
        if tables == 0 {
            return writeln!(f, "  it has no tables yet, so there is nothing to save");
        }
        if let Some(first) = &self.first_unusable_table {
            writeln!(f, "  {} of {tables} tables cannot be used; {first}", self.unusable_tables)?;
        }
        if fallbacks > 0 {
            let reasons = in_brackets(&self.fallbacks_by_reason);
            writeln!(f, "  {fallbacks} of {keys_tried} gets would fall back{reasons}")?;
        }
        if fallbacks < keys_tried as u64 {
            writeln!(
                f,
                "  a get that misses the caches reads {reads_per_get:.2} blocks, among {tables} tables"
            )?;
        }
        let advice = if round_trips_saved < WORTHWHILE_SAVING {
            ", so expect little more speed"
        } else {
            ""
        };
        writeln!(f, "  pushdown would save {round_trips_saved:.2} round trips a get{advice}")
    }
}
