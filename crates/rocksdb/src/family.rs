//! The gets of one column family.
//!
//! RocksDB's cache-only read goes first. With no merge operator, Incomplete means that the
//! memtables had nothing for the key. If the super version is still the view's after that, the
//! view has exactly the tables that the read would have gone on to, and their first entry for the
//! key was its value at that moment. Tables never change, and their leases keep their blocks.
//!
//! `handle.rs` shows that no merge operand is in the way, and `binding.rs` that the files are the
//! handle's own.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use downstack_client::{Answer, Error, Place, Request};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use crate::counts::{Counters, Way};
use crate::follower::{Followed, Order};
use crate::handle::Unflushed;
use crate::plan::{GET, Plan, Value};
use crate::reader::outside_tokio;
use crate::standing::Standing;
use crate::view::{Slot, View};
use crate::{Counts, Fallback, Reader, Source, Tier};

/// How many requests of one `multi_get` are under way at once.
const REQUESTS_IN_FLIGHT: usize = 128;

/// One column family, whose latest values any number of threads may read. For a snapshot, an
/// iterator or a write, the application calls RocksDB as before.
///
/// Once this has been dropped, its [`Source`] is not used again.
pub struct Family<S: Source> {
    reader: Reader,
    source: Arc<S>,
    followed: Arc<Followed>,
    unflushed: Unflushed,
    counters: Counters,
}

/// What the cache-only read has left to do.
enum Step {
    Done(Value),
    OnDisk,
}

impl<S: Source> Family<S> {
    pub(crate) fn new(reader: Reader, source: S) -> Self {
        let (standing, unflushed) = Standing::of(&reader.shared, &source);
        let source = Arc::new(source);
        let followed = Arc::new(Followed {
            name: source.name(),
            standing: Arc::new(standing).into(),
            view: Default::default(),
            is_stale: true.into(),
            source: Mutex::new(Some(source.clone())),
        });
        drop(reader.orders.send(Order::Follow(Arc::downgrade(&followed))));
        Self { reader, source, followed, unflushed, counters: Counters::default() }
    }

    /// What RocksDB's `Get` would return.
    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, S::Error> {
        let outcome = self
            .admit(1)
            .and_then(|page_cache| self.try_get(key, page_cache).map_err(Way::Fallback));
        let (way, value) = match outcome {
            Ok((value, way)) => (way, Ok(value)),
            Err(way) => (way, self.source.get(key, Tier::All)),
        };
        self.counters.add(way);
        value
    }

    /// What RocksDB's `MultiGet` would return: the values that all the keys had at one moment. Their
    /// requests are under way together. If one key must fall back, they all do.
    pub fn multi_get<K: AsRef<[u8]>>(&self, keys: &[K]) -> Vec<Result<Option<Vec<u8>>, S::Error>> {
        let keys: Vec<&[u8]> = keys.iter().map(AsRef::as_ref).collect();
        let outcomes = match self.admit(keys.len()) {
            Ok(page_cache) => self.try_multi_get(&keys, page_cache),
            Err(way) => {
                keys.iter().for_each(|_| self.counters.add(way));
                return self.source.multi_get(&keys);
            }
        };
        if outcomes.iter().any(Result::is_err) {
            let reasons = outcomes.into_iter().map(|it| it.err().unwrap_or(Fallback::Batch));
            reasons.for_each(|reason| self.counters.add(Way::Fallback(reason)));
            return self.source.multi_get(&keys);
        }
        let counted = outcomes.into_iter().flatten().inspect(|(_, way)| self.counters.add(*way));
        counted.map(|(value, _)| Ok(value)).collect()
    }

    /// Why no get can now be pushed down, if none can.
    pub fn obstacle(&self) -> Option<String> {
        if let Some((_, why)) = &self.followed.standing.load().ruled_out {
            return Some(why.clone());
        }
        if let Some(obstacle) = self.reader.shared.filesystem.as_async().obstacle() {
            return Some(obstacle.to_string());
        }
        let view = self.followed.view.load();
        let all: Option<Vec<String>> = view.slots().map(Slot::obstacle).collect();
        all?.first().map(|first| format!("no table can be used; {first}"))
    }

    /// The name of each table whose gets now fall back, and why they do.
    pub fn unusable_tables(&self) -> Vec<String> {
        self.followed.view.load().slots().filter_map(Slot::obstacle).collect()
    }

    /// How its gets have been answered so far.
    pub fn counts(&self) -> Counts {
        self.counters.read()
    }

    /// Whether a read of this many keys is to be ours, and if so whether it uses the page cache.
    #[inline]
    fn admit(&self, keys: usize) -> Result<bool, Way> {
        let (standing, options) = (self.followed.standing.load(), &self.reader.shared.options);
        match &standing.ruled_out {
            Some((reason, _)) => Err(Way::Fallback(*reason)),
            None if keys > 1 && standing.lacks_snapshots => Err(Way::Fallback(Fallback::Options)),
            None if fastrand::f64() < options.sampling => Err(Way::Sampled),
            None => Ok(options.use_page_cache.unwrap_or(!standing.reads_directly)),
        }
    }

    fn try_get(&self, key: &[u8], use_page_cache: bool) -> Result<(Value, Way), Fallback> {
        let view = self.followed.view.load();
        if let Step::Done(value) = self.step_after(key, self.source.get(key, Tier::Cache))? {
            return Ok((value, Way::Cached));
        }
        self.check(&view)?;
        let mut plan = Plan::new(&view, key, use_page_cache);
        let query = plan.query(key, self.reader.shared.options.reads_at_once);
        let filesystem = &self.reader.shared.filesystem;
        let answer =
            query.map(|query| outside_tokio(|| filesystem.block_on(self.ask(&plan, &query))));
        plan.finish(answer)
    }

    fn try_multi_get(
        &self,
        keys: &[&[u8]],
        use_page_cache: bool,
    ) -> Vec<Result<(Value, Way), Fallback>> {
        let view = self.followed.view.load();
        let cached = self.source.get_each_cached(keys);
        if cached.len() != keys.len() {
            return vec![Err(Fallback::CacheError); keys.len()];
        }
        let steps: Vec<_> =
            keys.iter().zip(cached).map(|(key, it)| self.step_after(key, it)).collect();
        let go_on = match &steps {
            steps if steps.iter().any(Result::is_err) => Err(Fallback::Batch),
            steps if steps.iter().any(|step| matches!(step, Ok(Step::OnDisk))) => self.check(&view),
            _ => Ok(()),
        };
        let (mut outcomes, mut requests) = (Vec::with_capacity(keys.len()), Vec::new());
        for (index, (step, key)) in steps.into_iter().zip(keys).enumerate() {
            outcomes.push(step.and_then(|step| {
                if let Step::Done(value) = step {
                    return Ok((value, Way::Cached));
                }
                go_on?;
                let mut plan = Plan::new(&view, key, use_page_cache);
                match plan.query(key, self.reader.shared.options.reads_at_once) {
                    Some(query) => requests.push((index, plan, query)),
                    None => return plan.finish(None),
                }
                // Until its request has been answered.
                Err(Fallback::Batch)
            }));
        }
        let is_doomed = outcomes.iter().filter(|it| it.is_err()).count() > requests.len();
        if !requests.is_empty() && !is_doomed {
            let answers = outside_tokio(|| {
                let answers = stream::iter(requests).map(async |(index, plan, query)| {
                    let answer = self.ask(&plan, &query).await;
                    (index, plan.finish(Some(answer)))
                });
                let answers = answers.buffer_unordered(REQUESTS_IN_FLIGHT).collect::<Vec<_>>();
                self.reader.shared.filesystem.block_on(answers)
            });
            for (index, outcome) in answers {
                outcomes[index] = outcome;
            }
        }
        outcomes
    }

    #[inline]
    fn step_after(&self, key: &[u8], cached: Result<Value, S::Error>) -> Result<Step, Fallback> {
        match cached {
            Ok(Some(value)) if value.is_empty() => Err(Fallback::EmptyValue),
            Ok(value) => Ok(Step::Done(value)),
            Err(error) if !S::is_incomplete(&error) => Err(Fallback::CacheError),
            Err(_) if self.unflushed.may_have(key) => Err(Fallback::Entry),
            Err(_) => Ok(Step::OnDisk),
        }
    }

    /// Whether `view`, which was taken before the cache-only read, is still RocksDB's after it.
    #[inline]
    fn check(&self, view: &View) -> Result<(), Fallback> {
        if view.version.is_some() && self.source.super_version() == view.version {
            return Ok(());
        }
        if !self.followed.is_stale.swap(true, Ordering::SeqCst) {
            drop(self.reader.orders.send(Order::Refresh));
        }
        Err(Fallback::StaleView)
    }

    async fn ask(&self, plan: &Plan<'_>, query: &[u8]) -> Result<Answer, Error> {
        let shared = &self.reader.shared;
        // RocksDB is the fallback, and never ordinary reads of our own.
        let place =
            if shared.options.place == Place::Client { Place::Client } else { Place::Target };
        shared.filesystem.as_async().run(&GET, &plan.files, Request::new(query).place(place)).await
    }
}

impl<S: Source> Drop for Family<S> {
    fn drop(&mut self) {
        self.followed.source.lock().take();
    }
}

impl<S: Source> fmt::Debug for Family<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Family({:?} of {:?})", self.followed.name, self.reader)
    }
}
