//! `downstack rocksdb`.

mod bench;
mod check;
mod fill;
mod meters;
mod verify;
mod workload;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use downstack_client::Url;
use downstack_rocksdb::library::{self, Column, Database, Library};
use downstack_rocksdb::survey::Eligibility;
use downstack_rocksdb::{Counts, Fallback, Family, Options, Reader};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Map, Value};

use crate::Verdict;
use crate::connect::Access;
use crate::keys::Keys;
use crate::output::{Output, note};

/// Without writing, through the page cache, and with next to no block cache.
const LOOK: library::Access = library::Access { write: false, direct: false, cache_bytes: 1 << 20 };

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Tell whether each column family can use pushdown, and what it would save; needs no target
    ///
    /// The exit status is 1 if an option rules any column family out.
    Check(check::Args),
    /// Print the value of each key, one a line; exit with 1 if any is absent
    #[command(override_usage = "downstack rocksdb get [OPTIONS] [URL] <DB_DIR> <KEY>...")]
    Get(Get),
    /// Compare pushdown with RocksDB's own answers, changing nothing; exit with 1 if they differ
    #[command(override_usage = "downstack rocksdb verify [OPTIONS] [URL] <DB_DIR>")]
    Verify(verify::Args),
    /// Measure gets, or a YCSB workload
    #[command(override_usage = "downstack rocksdb bench [OPTIONS] [URL] <DB_DIR>")]
    Bench(bench::Args),
    /// Make a database for `bench`
    Fill(fill::Args),
}

impl Command {
    pub(crate) fn run(self, output: Output) -> Result<Verdict> {
        // RocksDB and we each keep every table open. If this fails, gets fall back.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        match self {
            Self::Check(args) => args.run(output),
            Self::Get(args) => args.run(output),
            Self::Verify(args) => args.run(output),
            Self::Bench(args) => args.run(output),
            Self::Fill(args) => args.run(output),
        }
    }
}

#[derive(clap::Args)]
struct Engine {
    /// RocksDB's shared library, no older than the database [default: the system's]
    #[arg(long, value_name = "FILE", env = "DOWNSTACK_ROCKSDB")]
    library: Option<PathBuf>,
}

impl Engine {
    fn load(&self) -> Result<&'static Library> {
        Ok(Library::load(self.library.as_deref())?)
    }
}

fn eligibility(folder: &Path) -> Result<Eligibility> {
    Eligibility::of(folder).map_err(|why| anyhow!("{}: {why}", folder.display()))
}

fn open(
    library: &'static Library,
    folder: &Path,
    family: &str,
    access: library::Access,
) -> Result<Column> {
    let release = eligibility(folder)?.release.unwrap_or_default();
    let opened = Database::open(library, folder, family, access).with_context(|| {
        let (folder, release) = (folder.display(), release.escape_debug());
        format!("RocksDB cannot open {folder}, which release {release} wrote (see --library)")
    });
    Ok(opened?.column(family)?)
}

/// The flags of every command that reads a database through a target.
#[derive(clap::Args)]
struct Subject {
    /// The target, if it is not where the kernel is connected; the database's folder; for `get`, keys
    #[arg(required = true, value_name = "[URL] DB_DIR")]
    words: Vec<OsString>,
    #[command(flatten)]
    engine: Engine,
    #[command(flatten)]
    access: Access,
}

/// What a [`Subject`] names.
struct Place {
    folder: PathBuf,
    /// With no sampling, and no use of the page cache.
    options: Options,
    library: &'static Library,
}

impl Subject {
    /// Also returns the words after the folder.
    fn split(self) -> Result<(Place, Vec<OsString>)> {
        let mut words = self.words.into_iter().peekable();
        let url = words.next_if(|word| word.to_string_lossy().contains("://"));
        let url = url.map(|url| url.to_string_lossy().parse::<Url>()).transpose()?;
        let folder =
            PathBuf::from(words.next().context("the database's folder must follow the URL")?);
        eligibility(&folder)?;
        let mut options = Options::default();
        options.attach = self.access.attach(url, Default::default())?;
        (options.sampling, options.use_page_cache, options.read_only) = (0.0, Some(false), true);
        Ok((Place { folder, options, library: self.engine.load()? }, words.collect()))
    }

    fn place(self) -> Result<Place> {
        match self.split()? {
            (_, rest) if !rest.is_empty() => bail!("{:?} is one argument too many", rest[0]),
            (place, _) => Ok(place),
        }
    }
}

impl Place {
    fn column(&self, family: &str, access: library::Access) -> Result<Column> {
        open(self.library, &self.folder, family, access)
    }

    /// The reader, once it is ready.
    fn read(&self, column: Column) -> Result<(Reader, Family<Column>)> {
        let reader = Reader::open(&self.folder, &self.options)?;
        let family = reader.family(column);
        reader.settle();
        Ok((reader, family))
    }
}

/// The reasons that have come up, and how often.
fn reasons(count: impl Fn(Fallback) -> u64) -> Map<String, Value> {
    let seen = Fallback::ALL.iter().filter(|&&reason| count(reason) > 0);
    seen.map(|&reason| (reason.name().into(), count(reason).into())).collect()
}

/// The same as text, to follow their total.
fn in_brackets(reasons: &Map<String, Value>) -> String {
    let each: Vec<_> = reasons.iter().map(|(name, count)| format!("{name} {count}")).collect();
    if each.is_empty() { String::new() } else { format!(" ({})", each.join(", ")) }
}

/// How gets were answered.
#[derive(serde::Serialize)]
struct Ways {
    pushed_down: u64,
    cached: u64,
    filtered: u64,
    local: u64,
    sampled: u64,
    fallbacks: u64,
    fallbacks_by_reason: Map<String, Value>,
}

impl From<Counts> for Ways {
    fn from(counts: Counts) -> Self {
        let Counts { pushed_down, cached, filtered, local, sampled, .. } = counts;
        let fallbacks_by_reason = reasons(|reason| counts.fallbacks_for(reason));
        let fallbacks = counts.fallbacks();
        Self { pushed_down, cached, filtered, local, sampled, fallbacks, fallbacks_by_reason }
    }
}

impl std::fmt::Display for Ways {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} pushed down", self.pushed_down)?;
        let others = [
            (self.cached, "from RocksDB's memory"),
            (self.filtered, "ruled out by our filters"),
            (self.local, "from the page cache"),
            (self.sampled, "sampled"),
        ];
        others
            .iter()
            .filter(|it| it.0 > 0)
            .try_for_each(|(count, how)| write!(f, ", {count} {how}"))?;
        write!(f, ", {} fallbacks{}", self.fallbacks, in_brackets(&self.fallbacks_by_reason))
    }
}

#[derive(clap::Args)]
pub(crate) struct Get {
    #[command(flatten)]
    subject: Subject,
    /// The column family
    #[arg(long, value_name = "NAME", default_value = "default")]
    family: String,
    /// Take keys, and print values, in hexadecimal
    #[arg(long)]
    hex: bool,
}

impl Get {
    fn run(self, output: Output) -> Result<Verdict> {
        let (place, words) = self.subject.split()?;
        ensure!(!words.is_empty(), "a key must follow the database's folder");
        let keys = Keys::new(words, self.hex)?;
        let (_reader, family) = place.read(place.column(&self.family, LOOK)?)?;
        let own = eligibility(&place.folder)?.families.into_iter().find(|it| it.0 == self.family);
        if own.is_some_and(|(_, obstacles)| obstacles.iter().any(|it| it.0 == "merge_operator")) {
            note(
                "unless its merge operator is one of RocksDB's own, the newest writes may be missing",
            );
        }
        let verdict = keys.print(output, keys.bytes.iter().map(|key| family.get(key)))?;
        match family.obstacle() {
            Some(why) => note(format_args!("nothing is pushed down: {why}")),
            None if family.counts().fallbacks() > 0 => note(Ways::from(family.counts())),
            None => {}
        }
        Ok(verdict)
    }
}
