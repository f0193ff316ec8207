//! What the column families of one database share: the connection, the cache, and the thread that
//! follows flushes and compactions.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use downstack_client::blocking::Filesystem;
use downstack_client::files::AttachOptions;
use downstack_client::{Error, Place, Traffic, threads};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use crate::cache::Cache;
use crate::view::View;
use crate::{Family, LiveTable, Source};

/// How often an idle database is looked at, so that the tables that it has deleted are let go.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// How often a listing is made again because the tables changed during it.
const LISTINGS_MAX: usize = 8;
/// The target's limit for one controller.
const TABLES_MAX: usize = 16_384;
/// By default we take at most one in this many of the descriptors that the process may have.
const DESCRIPTOR_DIVISOR: u64 = 4;
const READS_AT_ONCE_MAX: usize = 8;

/// How to read. Start from the default and set what differs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// How to reach the target. By default all is found in sysfs.
    pub attach: AttachOptions,
    /// The share of reads, from 0 to 1, that take RocksDB's own path so that its block cache goes
    /// on learning what is hot. 0.01 by default.
    pub sampling: f64,
    /// The most memory for indexes and filters, in bytes. 256 MiB by default.
    pub cache_bytes: u64,
    /// The most tables that are kept open, each with a descriptor. A get that needs another falls
    /// back. By default a quarter of the process's limit on descriptors; at most 16,384.
    pub tables_max: Option<usize>,
    /// How many of a get's blocks are read together, from 1 to 8. More wait less for the disk, and
    /// read blocks in vain when an early table has the key. 4 by default.
    pub reads_at_once: usize,
    /// Whether blocks that are in the page cache are read from there. By default they are, unless
    /// the database has `use_direct_reads`.
    pub use_page_cache: Option<bool>,
    /// [`Place::Client`] reads each block with a plain NVMe read, for comparison.
    pub place: Place,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            attach: AttachOptions::default(),
            sampling: 0.01,
            cache_bytes: 256 << 20,
            tables_max: None,
            reads_at_once: 4,
            use_page_cache: None,
            place: Place::Target,
        }
    }
}

impl Options {
    fn check(&self) -> Result<(), Error> {
        Err(Error::Invalid(match self {
            _ if !(0.0..=1.0).contains(&self.sampling) => "sampling must be from 0 to 1".into(),
            _ if !(1..=READS_AT_ONCE_MAX).contains(&self.reads_at_once) => {
                format!("1 to {READS_AT_ONCE_MAX} blocks can be read at once")
            }
            _ => return Ok(()),
        }))
    }

    pub(crate) fn tables_max(&self) -> usize {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        self.tables_max.unwrap_or((descriptors / DESCRIPTOR_DIVISOR) as usize).min(TABLES_MAX)
    }
}

/// Pushdown for one open database. Clones share it. Its calls block, and any number of threads may
/// make them, but not from inside an async runtime.
#[derive(Clone)]
pub struct Reader {
    pub(crate) shared: Arc<Shared>,
    /// The thread ends when the last of these is dropped.
    pub(crate) orders: mpsc::Sender<Order>,
}

pub(crate) struct Shared {
    pub(crate) folder: PathBuf,
    pub(crate) options: Options,
    pub(crate) filesystem: Filesystem,
    cache_used: AtomicU64,
}

pub(crate) enum Order {
    Follow(Weak<Followed>),
    /// Some view is stale.
    Refresh,
    /// The sender is dropped when there is nothing left to do.
    Settle(#[expect(dead_code, reason = "it is only dropped")] mpsc::Sender<()>),
}

/// A column family, as the thread sees it.
pub(crate) struct Followed {
    pub(crate) view: ArcSwap<View>,
    /// Whether a refresh has been asked for.
    pub(crate) is_stale: AtomicBool,
    /// Taken away when the family is dropped, after which the application may close the database.
    pub(crate) source: Mutex<Option<Arc<dyn Listing>>>,
}

/// The part of a [`Source`] that the thread uses.
pub(crate) trait Listing: Send + Sync {
    fn version(&self) -> Option<u64>;
    /// The super version, and the tables under it.
    fn list(&self) -> Option<(u64, Vec<LiveTable>)>;
}

impl<S: Source> Listing for S {
    fn version(&self) -> Option<u64> {
        self.super_version()
    }

    fn list(&self) -> Option<(u64, Vec<LiveTable>)> {
        (0..LISTINGS_MAX).find_map(|_| {
            let (version, tables) = (self.super_version()?, self.tables()?);
            (self.super_version()? == version).then_some((version, tables))
        })
    }
}

impl Reader {
    /// Prepares to read the database that this process has open in `folder`.
    ///
    /// It fails only for a wrong folder or wrong options. Where pushdown is not possible every get
    /// goes to RocksDB, and [`Family::obstacle`] says why.
    pub fn open(folder: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        options.check()?;
        let folder = folder.as_ref();
        let failed = |cause| Error::File { path: folder.into(), cause: Arc::new(cause) };
        std::fs::read_dir(folder).map_err(failed)?;
        let shared = Arc::new(Shared {
            folder: std::path::absolute(folder).map_err(failed)?,
            options: options.clone(),
            filesystem: Filesystem::attach(folder, &options.attach)?,
            cache_used: 0.into(),
        });
        let (orders, inbox) = mpsc::channel();
        let cache = Cache::new(options.cache_bytes);
        let follower = Follower { shared: Arc::clone(&shared), families: Vec::new(), cache };
        threads::spawn("downstack-tables", move || follower.run(&inbox)).map_err(failed)?;
        Ok(Self { shared, orders })
    }

    /// Starts to read one of its column families. The tables are opened in the background, and
    /// RocksDB answers meanwhile. Make each family once, and share it.
    pub fn family<S: Source>(&self, source: S) -> Family<S> {
        Family::new(self.clone(), source)
    }

    /// Waits until every table that there is now has been opened, cached and registered, as far
    /// as that is possible. Gets need no such wait.
    pub fn settle(&self) {
        let (sender, done) = mpsc::channel();
        drop(self.orders.send(Order::Settle(sender)));
        let _ = done.recv();
        self.shared.filesystem.settle();
    }

    /// What has crossed our own queues. RocksDB's reads go through the kernel's.
    pub fn traffic(&self) -> Traffic {
        self.shared.filesystem.as_async().traffic()
    }

    /// The memory that cached indexes and filters take.
    pub fn cache_bytes(&self) -> u64 {
        self.shared.cache_used.load(Ordering::Relaxed)
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reader({})", self.shared.folder.display())
    }
}

struct Follower {
    shared: Arc<Shared>,
    families: Vec<Weak<Followed>>,
    cache: Cache,
}

impl Follower {
    /// Guides are loaded one at a time, so that a stale view never waits for more than one.
    fn run(mut self, inbox: &mpsc::Receiver<Order>) {
        let (mut review, mut is_busy, mut waiting) = (Instant::now(), false, Vec::new());
        loop {
            let patience = review.saturating_duration_since(Instant::now());
            let order = match inbox.recv_timeout(if is_busy { Duration::ZERO } else { patience }) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                order => order.ok(),
            };
            let is_due = Instant::now() >= review;
            let is_thorough = is_due || matches!(order, Some(Order::Settle(_)));
            let is_asked = order.is_some();
            match order {
                Some(Order::Follow(family)) => self.families.push(family),
                Some(settle @ Order::Settle(_)) => waiting.push(settle),
                Some(Order::Refresh) | None => {}
            }
            if is_due {
                review = Instant::now() + REVIEW_INTERVAL;
            }
            if is_due || is_asked {
                self.refresh(is_thorough, is_due);
            }
            is_busy = self.cache.load_one();
            self.shared.cache_used.store(self.cache.used(), Ordering::Relaxed);
            if !is_busy {
                waiting.clear();
            }
        }
    }

    fn refresh(&mut self, is_thorough: bool, age: bool) {
        self.families.retain(|family| family.strong_count() > 0);
        let families: Vec<_> = self.families.iter().filter_map(Weak::upgrade).collect();
        let open = |family: &Arc<Followed>| family.view.load().open_tables().count();
        let Shared { folder, options, filesystem, .. } = &*self.shared;
        for family in &families {
            if !family.is_stale.swap(false, Ordering::SeqCst) && !is_thorough {
                continue;
            }
            let view = family.view.load_full();
            let listing = family.source.lock().as_ref().and_then(|source| {
                let is_current = source.version() == view.version && !view.has_gaps();
                if is_current { None } else { source.list() }
            });
            if let Some((version, tables)) = listing {
                let others = families.iter().map(open).sum::<usize>() - open(family);
                let room = options.tables_max().saturating_sub(others);
                let next = view.next(version, tables, (filesystem.as_async(), folder), room);
                family.view.store(Arc::new(next));
            }
        }
        let views: Vec<_> = families.iter().map(|family| family.view.load_full()).collect();
        self.cache.choose(views.iter().flat_map(|view| view.open_tables().cloned()).collect(), age);
    }
}
