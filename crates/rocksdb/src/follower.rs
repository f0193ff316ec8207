//! The thread that follows a database's flushes, compactions and options.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant, SystemTime};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use crate::binding::{Binding, Claim, Doubt};
use crate::cache::Cache;
use crate::folder::{DESCRIPTORS, Folder};
use crate::options_file::OptionsFile;
use crate::reader::Shared;
use crate::standing::Standing;
use crate::view::View;
use crate::{LiveTable, Source, Tier};

/// How often an idle database is looked at, so that the tables that it has deleted are let go.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// How often a listing is made again because the tables changed during it.
const LISTINGS_MAX: usize = 8;
/// The target's limit for one controller.
pub(crate) const TABLES_MAX: usize = 16_384;
/// One in this many of the process's descriptors is left free. RocksDB stops writing without them.
const RESERVE_DIVISOR: u64 = 4;

pub(crate) enum Order {
    Follow(Weak<Followed>),
    /// Some view is stale.
    Refresh,
    /// The sender is dropped when there is nothing left to do.
    Settle(#[expect(dead_code, reason = "it is only dropped")] mpsc::Sender<()>),
}

/// A column family, as the thread sees it.
pub(crate) struct Followed {
    pub(crate) name: String,
    pub(crate) standing: ArcSwap<Standing>,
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
    /// Has RocksDB open a table, which with a limit on open files it may not have done yet.
    fn touch(&self, tables: &[LiveTable]);
    /// The files in `folder` of `tables`, which were listed under `version`.
    fn bind(&self, folder: &Folder, version: u64, tables: &[LiveTable]) -> Result<Binding, Doubt>;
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

    fn touch(&self, tables: &[LiveTable]) {
        if let Some(newest) = tables.first() {
            drop(self.get(&newest.smallest, Tier::All));
        }
    }

    fn bind(&self, folder: &Folder, version: u64, tables: &[LiveTable]) -> Result<Binding, Doubt> {
        let (family, identity) = (self.name(), self.identity());
        let binding =
            Binding::new(folder, &Claim { family: &family, identity: identity.as_deref(), tables });
        if self.super_version() == Some(version) { binding } else { Err(Doubt::Changed) }
    }
}

/// How many tables may be open, of which `open` are.
pub(crate) fn room_for_tables(open: usize) -> usize {
    // From Linux 6.2 its size is their number.
    let used = fs::metadata(DESCRIPTORS).map(|it| it.len()).ok().filter(|&count| count > 0);
    let used = used.or_else(|| Some(fs::read_dir(DESCRIPTORS).ok()?.count() as u64));
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let others = used.unwrap_or(limit).saturating_sub(open as u64);
    (limit - limit / RESERVE_DIVISOR).saturating_sub(others).min(TABLES_MAX as u64) as usize
}

pub(crate) struct Follower {
    shared: Arc<Shared>,
    families: Vec<Weak<Followed>>,
    cache: Cache,
    /// When the OPTIONS file was last read.
    options_read: SystemTime,
}

impl Follower {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        let cache = Cache::new(shared.options.cache_bytes);
        Self { shared, families: Vec::new(), cache, options_read: SystemTime::UNIX_EPOCH }
    }

    /// Guides are loaded one at a time, so that a stale view never waits for more than one.
    pub(crate) fn run(mut self, inbox: &mpsc::Receiver<Order>) {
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
        if is_thorough {
            self.review_options(&families);
        }
        let views: Vec<_> = families.iter().map(|family| family.view.load_full()).collect();
        let listings: Vec<_> =
            families.iter().zip(&views).map(|(it, view)| it.list(view, is_thorough)).collect();
        let sizes = views.iter().zip(&listings).map(|(view, listing)| {
            listing.as_ref().map_or_else(|| view.slots().count(), |(_, tables)| tables.len())
        });
        let sizes: Vec<usize> = sizes.collect();

        let Shared { folder, options, filesystem, .. } = &*self.shared;
        let open = views.iter().map(|view| view.open_tables().count()).sum();
        let (room, total) =
            (room_for_tables(open).min(options.tables_max), sizes.iter().sum::<usize>());
        for (((family, view), listing), size) in families.iter().zip(views).zip(listings).zip(sizes)
        {
            let share = size * room.min(total) / total.max(1);
            let again =
                || Some((view.version?, view.slots().map(|it| it.listed.clone()).collect()));
            let is_due = view.room != share || (is_thorough && view.has_gaps());
            if let Some((version, tables)) = listing.or_else(|| is_due.then(again)?) {
                let bind = |tables: &[LiveTable]| family.bind(folder, &view, version, tables);
                let next = view.next(version, tables, filesystem.as_async(), bind, share);
                family.view.store(Arc::new(next));
            }
        }
        let views: Vec<_> = families.iter().map(|family| family.view.load_full()).collect();
        self.cache.choose(views.iter().flat_map(|view| view.open_tables().cloned()).collect(), age);
    }

    /// A column family may have been made since, or another process may have reopened the database.
    fn review_options(&mut self, families: &[Arc<Followed>]) {
        let changed = fs::metadata(self.shared.folder.path()).and_then(|it| it.modified());
        // The folder's time is coarse.
        let is_new = changed.map_or(true, |time| time + REVIEW_INTERVAL >= self.options_read);
        if !is_new && !families.iter().any(|family| family.standing.load().is_provisional) {
            return;
        }
        let now = SystemTime::now();
        let Ok(file) = OptionsFile::read(self.shared.folder.path()) else { return };
        self.options_read = now;
        for family in families {
            family.standing.store(Arc::new(family.standing.load().after(&file, &family.name)));
            if family.standing.load().ruled_out.is_some() {
                family.view.store(Arc::default());
            }
        }
    }
}

impl Followed {
    /// The files of `tables`, which are to follow those of `view`.
    fn bind(
        &self,
        folder: &Folder,
        view: &View,
        version: u64,
        tables: &[LiveTable],
    ) -> Result<Binding, Doubt> {
        let source = self.source.lock();
        let source = source.as_ref().ok_or(Doubt::Changed)?;
        if view.open_tables().next().is_none() {
            source.touch(tables);
        }
        source.bind(folder, version, tables)
    }

    /// Its tables, if they are no longer those of `view`.
    fn list(&self, view: &View, is_thorough: bool) -> Option<(u64, Vec<LiveTable>)> {
        let is_asked = self.is_stale.swap(false, Ordering::SeqCst) || is_thorough;
        let source = self.source.lock();
        let source =
            source.as_ref().filter(|_| is_asked && self.standing.load().ruled_out.is_none())?;
        (source.version() != view.version).then(|| source.list())?
    }
}
