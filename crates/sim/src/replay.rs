//! Replays a trace once through many caches, on all of rayon's threads.

use std::panic::{AssertUnwindSafe, catch_unwind};

use downstack_control::Spec;
use downstack_policy::eviction::runtime::abi::{PAGES_MAX, Setup, Tables};
use downstack_policy::eviction::{Policy, Values};
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use crate::belady::Future;
use crate::catalog::{self, BELADY, Entry, Replay};
use crate::{Access, Error, Failure, Survey, Trace};

/// Each cache replays this many accesses at a turn, while as many more are read.
const CHUNK: usize = 1 << 17;
/// A lone cache takes turns only with the reader, and this many
/// leave its tables in the processor's cache.
const LONE_CHUNK: usize = 1 << 13;
/// Short hash chains spare mispredicted branches, so an index is made this many times as large as
/// the kernel's, but no larger than 4 MiB.
const BUCKETS_PER_NODE: u32 = 4;
const WIDENED_BUCKET_PAIRS_MAX: u32 = 1 << 19;
const CACHES_MAX: usize = 10_000;
const SAMPLE_MIN: f64 = 1e-6;

/// Which policies to try, and at which sizes.
#[derive(Clone)]
pub struct Plan {
    policies: Vec<Planned>,
    pages: Vec<u64>,
    sample: f64,
    /// No cache can come to hold more pages than this.
    distinct_max: u64,
}

#[derive(Clone)]
struct Planned {
    label: String,
    /// `None` for belady.
    engine: Option<(Entry, Values)>,
}

/// How one policy did at one size.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// The policy, with its settings.
    pub policy: String,
    /// The size of the cache.
    pub pages: u64,
    /// The length of the whole trace.
    pub accesses: u64,
    /// From a cold start. With [`Plan::sample`], an estimate for the whole trace.
    pub misses: Result<u64, Failure>,
}

struct Run {
    cache: Result<Box<dyn Replay>, Failure>,
    misses: u64,
}

impl Run {
    fn replay(&mut self, accesses: &[Access]) {
        let Ok(cache) = &mut self.cache else { return };
        match unless_it_panics(|| cache.replay(accesses)) {
            Ok(misses) => self.misses += misses,
            Err(failure) => self.cache = Err(failure),
        }
    }
}

fn unless_it_panics<T>(work: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic
            .downcast_ref::<&str>()
            .copied()
            .or(panic.downcast_ref::<String>().map(String::as_str));
        Err(Failure::Panicked(text.unwrap_or_default().into()))
    })
}

impl Plan {
    /// Each of `policies` with a cache of each of `pages`. One that is named twice is run once.
    pub fn new(policies: &[Spec], pages: &[u64]) -> Result<Self, Error> {
        if let Some(&pages) = pages.iter().find(|pages| !(1..=PAGES_MAX).contains(pages)) {
            return Err(Error::cache_size(pages));
        }
        let mut labels = FxHashSet::default();
        let mut policies = policies.iter().map(Planned::named).collect::<Result<Vec<_>, _>>()?;
        policies.retain(|policy| labels.insert(policy.label.clone()));
        if policies.len() * pages.len() > CACHES_MAX {
            return Err(Error::Range(format!("one run can have at most {CACHES_MAX} caches")));
        }
        Ok(Self { policies, pages: pages.into(), sample: 1.0, distinct_max: u64::MAX })
    }

    /// Adds a policy of your own, with the settings of `spec`.
    pub fn with<P: Policy<Data: Send> + Send + 'static>(
        mut self,
        spec: &Spec,
    ) -> Result<Self, Error> {
        self.policies.push(Planned::of(Entry::of::<P>(), spec)?);
        Ok(self)
    }

    /// Replays only this share of the pages, chosen by their hashes, in caches that are as much
    /// smaller. This is SHARDS (Waldspurger et al., FAST 2015), with its adjustment.
    pub fn sample(self, share: f64) -> Result<Self, Error> {
        match (SAMPLE_MIN..=1.0).contains(&share) {
            true => Ok(Self { sample: share, ..self }),
            false => Err(Error::Range(format!("--sample is from {SAMPLE_MIN} to 1, not {share}"))),
        }
    }

    /// Reserves no more memory for a cache than the surveyed trace can fill.
    pub fn fitted_to(self, survey: &Survey) -> Self {
        Self { distinct_max: survey.distinct + survey.distinct / 16, ..self }
    }

    /// The outcomes are in the order of the policies, and for each in that of the sizes. They do
    /// not depend on the number of threads.
    pub fn run(&self, trace: &mut Trace<'_>) -> Result<Vec<Outcome>, Error> {
        let engines = self.policies.iter().filter_map(|policy| policy.engine.as_ref());
        let mut runs: Vec<Run> = engines
            .flat_map(|engine| self.pages.iter().map(|&pages| self.start(engine, pages)))
            .collect();
        let has_belady = self.policies.iter().any(|policy| policy.engine.is_none());
        let mut future = has_belady.then(|| Ok(Future::default()));

        let (mut chunk, mut next, mut accesses, mut sampled) = (Vec::new(), Vec::new(), 0, 0);
        let mut read = self.read(trace, &mut chunk)?;
        while let Some(counted) = read {
            (accesses, sampled) = (accesses + counted, sampled + chunk.len());
            let look_ahead = || {
                if let Some(Ok(known)) = &mut future
                    && let Err(failure) = known.extend(chunk.iter().copied())
                {
                    future = Some(Err(failure));
                }
            };
            let replay = || runs.par_iter_mut().with_max_len(1).for_each(|run| run.replay(&chunk));
            read =
                rayon::join(|| self.read(trace, &mut next), || rayon::join(look_ahead, replay)).0?;
            std::mem::swap(&mut chunk, &mut next);
        }
        if accesses == 0 {
            return Err(Error::Empty);
        } else if sampled == 0 {
            return Err(Error::Unsuitable(format!(
                "none of the {accesses} accesses is in the sample; raise --sample, or leave it out"
            )));
        }

        let mut finished = runs.into_iter().map(|run| run.cache.map(|_| run.misses));
        let mut outcomes = Vec::new();
        for policy in &self.policies {
            let misses: Vec<_> = match (&policy.engine, &future) {
                (None, Some(future)) => {
                    let at = |&pages| {
                        Ok(future.as_ref().map_err(Failure::clone)?.misses(self.scaled(pages)))
                    };
                    self.pages.par_iter().map(at).collect()
                }
                _ => finished.by_ref().take(self.pages.len()).collect(),
            };
            outcomes.extend(self.pages.iter().zip(misses).map(|(&pages, misses)| {
                // A very popular page moves the sample's size, and hardly its misses.
                let misses = misses
                    .map(|misses| ((misses as f64 / self.sample).round() as u64).min(accesses));
                Outcome { policy: policy.label.clone(), pages, accesses, misses }
            }));
        }
        Ok(outcomes)
    }

    fn scaled(&self, pages: u64) -> u64 {
        ((pages as f64 * self.sample).round() as u64).max(1)
    }

    fn start(&self, (entry, values): &(Entry, Values), pages: u64) -> Run {
        Run { cache: start(entry, values, self.scaled(pages), self.distinct_max), misses: 0 }
    }

    /// Puts the sampled part of the next chunk, if any, in `chunk`. Says how many of the whole count.
    fn read(&self, trace: &mut Trace<'_>, chunk: &mut Vec<Access>) -> Result<Option<u64>, Error> {
        let is_lone = self.policies.len() * self.pages.len() == 1;
        trace.fill(chunk, if is_lone { LONE_CHUNK } else { CHUNK })?;
        let counted = match trace.facts() {
            Some(_) => chunk.iter().filter(|access| access.is_counted()).count(),
            None => chunk.len(),
        };
        let read = (!chunk.is_empty()).then_some(counted as u64);
        if self.sample < 1.0 {
            chunk.retain(|access| access.is_among(self.sample));
        }
        Ok(read)
    }
}

/// An empty cache of `capacity` pages, which will never hold more than `distinct_max`.
fn start(
    entry: &Entry,
    values: &Values,
    capacity: u64,
    distinct_max: u64,
) -> Result<Box<dyn Replay>, Failure> {
    let mut tables = Tables::new(entry.about, capacity.min(distinct_max));
    let widened = tables.bucket_pairs.saturating_mul(BUCKETS_PER_NODE);
    tables.bucket_pairs = tables.bucket_pairs.max(widened.min(WIDENED_BUCKET_PAIRS_MAX));
    unless_it_panics(|| (entry.start)(&Setup { capacity, tables, values: *values }))
}

/// The same for any named policy but belady.
pub(crate) fn cache(spec: &Spec, pages: u64, distinct_max: u64) -> Result<Box<dyn Replay>, Error> {
    let (entry, values) = Planned::named(spec)?.engine.expect("belady has no cache");
    start(&entry, &values, pages, distinct_max).map_err(|failure| Error::failed(spec, &failure))
}

impl Planned {
    fn of(entry: Entry, spec: &Spec) -> Result<Self, Error> {
        let settings = spec.to_string().split_off(spec.name().len());
        let label = format!("{}{settings}", entry.about.name());
        Ok(Self { label, engine: Some((entry, spec.values(entry.about)?)) })
    }

    fn named(spec: &Spec) -> Result<Self, Error> {
        // Papers write S3-FIFO.
        let is_named = |name: &str| {
            name.replace('-', "").eq_ignore_ascii_case(&spec.name().replace(['-', '_'], ""))
        };
        if is_named(BELADY.name()) {
            spec.allow(&[])?;
            return Ok(Self { label: BELADY.name().into(), engine: None });
        }
        if is_named(crate::AUTO.name()) {
            return Err(Error::Unsuitable(
                "auto runs only in the agent; `downstack tune` picks a policy for a trace".into(),
            ));
        }
        if is_named(downstack_eviction::admission::ABOUT.name()) {
            return Err(Error::Unsuitable(
                "the admission filter goes with a policy, as in lru:filter=1".into(),
            ));
        }
        let entry =
            catalog::entries().find(|entry| is_named(entry.about.name())).ok_or_else(|| {
                let known = crate::policies().into_iter().chain(crate::references());
                Error::unknown("policy", spec.name(), known.map(|about| about.name()))
            })?;
        Self::of(entry, spec)
    }
}
