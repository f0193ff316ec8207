//! A trace in memory, cut into windows of equal length, and the caches that replay it.

use std::ops::Range;

use downstack_control::Spec;

use crate::belady::Future;
use crate::catalog::Replay;
use crate::{Access, Error, Survey, Trace, replay};

pub(super) const WINDOWS: usize = 100;
/// A longer trace is sampled, as far as that leaves a cache this many pages.
const ACCESSES_WANTED: f64 = 4e6;
const CACHE_PAGES_MIN: f64 = 8192.0;
/// 2 GiB.
const ACCESSES_MAX: usize = 1 << 27;
/// The agent keeps about this share of a cgroup free, and in a small one up to so many pages.
const HEADROOM_SHARE: u64 = 128;
const SMALL_HEADROOM_SHARE: u64 = 16;
const SMALL_HEADROOM_PAGES_MAX: u64 = 256;
/// It evicts about this share of that at once, and no more than so many pages.
const ROUND_SHARE: u64 = 2;
const ROUND_PAGES_MAX: u64 = 512;

/// The misses in each window, of the sample.
#[derive(Clone)]
pub(super) struct Misses(Vec<u64>);

impl Misses {
    pub(super) fn within(&self, windows: Range<usize>) -> u64 {
        self.0[windows].iter().sum()
    }
}

pub(super) struct Sample {
    pub(super) accesses: Vec<Access>,
    /// Where each window starts, and the last one ends.
    cuts: Vec<usize>,
    /// Of the pages.
    pub(super) share: f64,
    /// Both of the whole trace.
    pub(super) uses: u64,
    pub(super) distinct: u64,
}

impl Sample {
    /// For caches of about `pages`.
    pub(super) fn load(trace: &mut Trace<'_>, survey: &Survey, pages: u64) -> Result<Self, Error> {
        let share = (ACCESSES_WANTED / survey.accesses as f64).max(CACHE_PAGES_MIN / pages as f64);
        let (uses, distinct) = (survey.accesses, survey.distinct);
        let mut sample =
            Self { accesses: Vec::new(), cuts: vec![0], share: share.min(1.0), uses, distinct };
        let (mut seen, mut next_cut) = (0, sample.uses_before(1));
        // A recording may have grown since it was surveyed.
        while let Some(request) = trace.next_request()?.filter(|_| seen < uses) {
            for access in request.accesses() {
                while seen == next_cut && sample.cuts.len() < WINDOWS {
                    sample.cuts.push(sample.accesses.len());
                    next_cut = sample.uses_before(sample.cuts.len());
                }
                seen += u64::from(access.is_counted());
                if share >= 1.0 || access.is_among(share) {
                    sample.accesses.push(access);
                }
            }
            if sample.accesses.len() > ACCESSES_MAX {
                return Err(Error::Unsuitable(format!(
                    "for so small a cache, at most {ACCESSES_MAX} accesses can be held; use --limit {seen}"
                )));
            }
        }
        sample.cuts.resize(WINDOWS + 1, sample.accesses.len());
        Ok(sample)
    }

    /// How many accesses of the whole trace come before this window.
    pub(super) fn uses_before(&self, window: usize) -> u64 {
        (u128::from(self.uses) * window as u128 / WINDOWS as u128) as u64
    }

    /// An estimate for the whole trace.
    pub(super) fn ratio(&self, misses: &Misses, windows: Range<usize>) -> f64 {
        let uses = self.uses_before(windows.end) - self.uses_before(windows.start);
        (misses.within(windows) as f64 / self.share / uses.max(1) as f64).min(1.0)
    }

    fn window(&self, window: usize) -> &[Access] {
        &self.accesses[self.cuts[window]..self.cuts[window + 1]]
    }

    fn sampled(&self, pages: u64) -> u64 {
        ((pages as f64 * self.share).round() as u64).max(1)
    }

    fn cache(&self, policy: &Spec, pages: u64) -> Result<Box<dyn Replay>, Error> {
        replay::cache(policy, self.sampled(pages), self.accesses.len() as u64)
    }

    /// A page cache of `pages`. The agent keeps some of it free and evicts in rounds, which matters to
    /// a policy that samples: new pages then lie together in its list, and many a sample has none.
    fn page_cache(&self, policy: &Spec, pages: u64) -> Result<Box<dyn Replay>, Error> {
        if *policy == super::kernel() {
            return self.cache(policy, pages);
        }
        let small = (pages / SMALL_HEADROOM_SHARE).min(SMALL_HEADROOM_PAGES_MAX);
        let headroom = (pages / HEADROOM_SHARE).max(small);
        let round = (headroom / ROUND_SHARE).min(ROUND_PAGES_MAX);
        let full = pages - headroom + round / 2;
        let mut cache = self.cache(policy, full)?;
        if round > 1 {
            cache.evict_in_rounds(self.sampled(full), self.sampled(round));
        }
        Ok(cache)
    }

    /// Replays the first `windows`, from a cold start.
    pub(super) fn replay(
        &self,
        policy: &Spec,
        pages: u64,
        windows: usize,
    ) -> Result<Misses, Error> {
        let mut cache = self.page_cache(policy, pages)?;
        let misses = (0..windows).map(|window| cache.replay(self.window(window)));
        misses
            .collect::<Result<_, _>>()
            .map(Misses)
            .map_err(|failure| Error::failed(policy, &failure))
    }

    /// What gets past a cache: its misses, and the pages that come and go unread.
    pub(super) fn behind(&self, policy: &Spec, pages: u64) -> Result<Self, Error> {
        let (mut accesses, mut cuts) = (Vec::new(), vec![0]);
        let mut cache = (pages > 0).then(|| self.cache(policy, pages)).transpose()?;
        for window in 0..WINDOWS {
            for &access in self.window(window) {
                let cache = cache.as_mut().filter(|_| access.is_counted());
                let misses = cache.map_or(Ok(1), |cache| cache.replay(&[access]));
                if misses.map_err(|failure| Error::failed(policy, &failure))? > 0 {
                    accesses.push(access);
                }
            }
            cuts.push(accesses.len());
        }
        Ok(Self { accesses, cuts, ..*self })
    }

    /// The misses of having no cache.
    pub(super) fn uncached(&self) -> Misses {
        let count = |window| self.window(window).iter().filter(|it| it.is_counted()).count() as u64;
        Misses((0..WINDOWS).map(count).collect())
    }

    /// Gives each access that misses.
    pub(super) fn each_miss(
        &self,
        policy: &Spec,
        pages: u64,
        mut miss: impl FnMut(&Access),
    ) -> Result<(), Error> {
        let mut cache = self.page_cache(policy, pages)?;
        for access in &self.accesses {
            let misses = cache.replay(std::slice::from_ref(access));
            if misses.map_err(|failure| Error::failed(policy, &failure))? > 0 {
                miss(access);
            }
        }
        Ok(())
    }

    pub(super) fn future(&self) -> Result<Future, Error> {
        let mut future = Future::default();
        for window in 0..WINDOWS {
            let extended = future.extend(self.window(window).iter().copied());
            extended.map_err(|failure| Error::failed(&"belady", &failure))?;
        }
        Ok(future)
    }

    pub(super) fn belady(&self, future: &Future, pages: u64) -> Misses {
        let (mut misses, mut window) = (vec![0; WINDOWS], 0);
        future.replay(self.sampled(pages), |now| {
            while self.cuts[window + 1] <= now {
                window += 1;
            }
            misses[window] += 1;
        });
        Misses(misses)
    }
}
