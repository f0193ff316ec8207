//! The core workloads of YCSB (Cooper et al., SoCC 2010), and the rows that they use.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result};
use downstack_rocksdb::library::{Change, Column};
use downstack_rocksdb::{Source, Tier};
use rand::{Rng, RngExt, SeedableRng};
use rand_distr::{Distribution, Zipf};
use rand_xoshiro::Xoshiro256PlusPlus;

const SKEW: f64 = 0.99;
/// Only `fill` writes this key, whose name has the version of its value: two numbers as text.
const MARK: &[u8] = b"downstack:bench:1";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Workload {
    /// Gets, of every key alike
    Uniform,
    /// Half gets and half updates, skewed
    A,
    /// 95% gets and 5% updates, skewed
    B,
    /// Gets, skewed
    C,
    /// 95% gets, mostly of new keys, and 5% inserts
    D,
    /// Skewed gets, half of them followed by an update
    F,
}

impl Workload {
    /// The share of operations that write.
    pub(super) fn writes(self) -> f64 {
        match self {
            Self::Uniform | Self::C => 0.0,
            Self::B | Self::D => 0.05,
            Self::A | Self::F => 0.5,
        }
    }
}

/// The keys to choose from.
pub(super) enum Rows {
    /// Those of a database that `fill` made, which may be written.
    Made { count: AtomicU64, value_bytes: usize },
    /// Some of any other's.
    Sampled(Vec<Vec<u8>>),
}

impl Rows {
    pub(super) fn marked_in(column: &Column) -> Result<Option<Self>> {
        let parse = |mark: Vec<u8>| {
            let (count, value_bytes) = str::from_utf8(&mark).ok()?.split_once(' ')?;
            let count = count.parse::<u64>().ok().filter(|&count| count > 0)?.into();
            let value_bytes =
                value_bytes.parse().ok().filter(|&it| it <= super::fill::VALUE_BYTES_MAX)?;
            Some(Self::Made { count, value_bytes })
        };
        Ok(column.get(MARK, Tier::All)?.and_then(parse))
    }

    pub(super) fn mark(&self, column: &Column) -> Result<()> {
        if let Self::Made { value_bytes, .. } = self {
            column.write(&[Change::Put(
                MARK,
                format!("{} {value_bytes}", self.count()).as_bytes(),
            )])?;
        }
        Ok(column.flush()?)
    }

    fn count(&self) -> u64 {
        match self {
            Self::Made { count, .. } => count.load(Relaxed),
            Self::Sampled(keys) => keys.len() as u64,
        }
    }

    /// Neighbouring rows are far apart in the order of keys.
    fn key(&self, row: u64) -> Vec<u8> {
        match self {
            Self::Made { .. } => {
                format!("user{:016x}", row.wrapping_mul(0x9e37_79b9_7f4a_7c15)).into()
            }
            Self::Sampled(keys) => keys[row as usize].clone(),
        }
    }
}

/// One thread's choices.
pub(super) struct Chooser<'a> {
    rows: &'a Rows,
    random: Xoshiro256PlusPlus,
    ranks: Zipf<f64>,
}

impl<'a> Chooser<'a> {
    pub(super) fn new(rows: &'a Rows) -> Result<Self> {
        let random = Xoshiro256PlusPlus::seed_from_u64(fastrand::u64(..));
        let ranks = Zipf::new(rows.count() as f64, SKEW).ok().context("there are no keys")?;
        Ok(Self { rows, random, ranks })
    }

    pub(super) fn any_row(&mut self) -> u64 {
        self.random.random_range(..self.rows.count())
    }

    /// Writes a row with a value that compresses to about half, as db_bench's do.
    pub(super) fn put(&mut self, column: &Column, row: u64) -> Result<()> {
        let Rows::Made { value_bytes, .. } = *self.rows else { return Ok(()) };
        let mut value = vec![0; value_bytes.div_ceil(2)];
        self.random.fill_bytes(&mut value);
        value.extend_from_within(..value_bytes / 2);
        Ok(column.write(&[Change::Put(&self.rows.key(row), &value)])?)
    }

    /// Does one operation. Its writes are left out unless there is a `column` for them.
    pub(super) fn operate(
        &mut self,
        workload: Workload,
        column: Option<&Column>,
        get: impl FnOnce(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let column = column.filter(|_| self.random.random_bool(workload.writes()));
        let row = match (workload, column, self.rows) {
            (Workload::Uniform, ..) => self.any_row(),
            (Workload::D, Some(_), Rows::Made { count, .. }) => count.fetch_add(1, Relaxed),
            (Workload::D, ..) => self.rows.count() - self.ranks.sample(&mut self.random) as u64,
            // The first rows were written first, and the most popular should not all be the oldest.
            _ => scatter(self.ranks.sample(&mut self.random) as u64) % self.rows.count(),
        };
        if column.is_none() || workload == Workload::F {
            get(&self.rows.key(row))?;
        }
        column.map_or(Ok(()), |column| self.put(column, row))
    }
}

fn scatter(rank: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&rank.to_le_bytes())
}
