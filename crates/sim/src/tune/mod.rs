//! `downstack tune`: which policy a trace should have, and what it would gain.

mod advice;
mod detail;
mod report;
mod sample;
mod search;
mod split;

use std::ops::Range;

use downstack_control::{Size, Spec};
use downstack_policy::eviction::runtime::abi::PAGES_MAX;
use rayon::prelude::*;

pub use self::advice::{Advice, Score, Verdict};
use self::detail::Detail;
use self::sample::{Misses, Sample, WINDOWS};
use self::search::Search;
use self::split::Sizes;
pub use self::split::{Levels, Split};
use crate::recording::Facts;
use crate::{Error, Survey, Trace};

/// The windows in which the winner is sought, and those in which it is then checked.
const SEARCHED: Range<usize> = 0..70;
const CHECKED: Range<usize> = SEARCHED.end..WINDOWS;
const ACCESSES_MIN: u64 = 1000;
/// To beat the kernel is to save this share of its misses, and this many standard deviations.
const GAIN_MIN: f64 = 0.02;
const DEVIATIONS_MIN: f64 = 2.0;
/// A search for a size ends when it is known to within this ratio.
const SIZE_PRECISION: f64 = 1.005;

/// What is asked.
#[derive(Clone, Copy, Debug)]
pub struct Question {
    /// The cgroup's limit. For a recording, that includes what is not page cache.
    pub memory: Size,
    /// The size of the trace's pages.
    pub page_size: Size,
    /// Whether part of the memory is to go to the application's own cache.
    pub levels: Option<Levels>,
    /// Whether [`Advice::html`] will be called.
    pub wants_report: bool,
}

fn named(policy: &str) -> Spec {
    policy.parse().expect("it is a name")
}

fn kernel() -> Spec {
    named("linux")
}

/// Turns the pages of a cache into the memory of its cgroup.
#[derive(Clone, Copy)]
struct Scale {
    page_bytes: f64,
    other_bytes: u64,
}

impl Scale {
    fn bytes(self, pages: u64) -> u64 {
        ((pages as f64 * self.page_bytes) as u64).saturating_add(self.other_bytes)
    }
}

impl Question {
    /// `survey` and `facts` are from an earlier reading of the same trace.
    pub fn answer(
        &self,
        trace: &mut Trace<'_>,
        survey: &Survey,
        facts: Option<&Facts>,
    ) -> Result<Advice, Error> {
        let (other_bytes, page_bytes) =
            (facts.map_or(0, Facts::other_bytes), self.page_size.0 as f64);
        let bytes = self.memory.0.saturating_sub(other_bytes);
        self.check(survey, bytes, other_bytes)?;
        let mut sample = Sample::load(trace, survey, bytes / self.page_size.0)?;
        let mut advice = Advice::new(self, &sample, other_bytes, facts);
        let (mut scale, mut pages) = (Scale { page_bytes, other_bytes }, bytes / self.page_size.0);
        if let Some(levels) = self.levels {
            // A recording's pages are those of the disk, and another trace's are the application's.
            let application =
                if facts.is_some() { page_bytes / levels.compression } else { page_bytes };
            let sizes = Sizes { application, kernel: application * levels.compression };
            advice.splits = split::splits(&sample, bytes, sizes, levels)?;
            let best = *advice
                .splits
                .iter()
                .min_by(|a, b| a.cost.total_cmp(&b.cost))
                .expect("there are some");
            advice.split = Some(best);
            sample = split::behind(&sample, best.application_bytes, sizes)?;
            scale = Scale {
                page_bytes: sizes.kernel,
                other_bytes: other_bytes + best.application_bytes,
            };
            pages = (best.kernel_bytes as f64 / sizes.kernel) as u64;
        }
        if pages > 0 {
            let verdict = judge(&sample, pages, scale, facts)?;
            if self.wants_report {
                advice.detail = Some(Detail::of(&sample, pages, scale, &verdict, facts)?);
            }
            advice.verdict = Some(verdict);
        }
        advice.add_doubts(survey, pages, facts);
        Ok(advice)
    }

    fn check(&self, survey: &Survey, bytes: u64, other_bytes: u64) -> Result<(), Error> {
        let (memory, pages) = (self.memory, bytes / self.page_size.0);
        match survey.accesses {
            0 => Err(Error::Empty),
            count @ ..ACCESSES_MIN => Err(Error::Unsuitable(format!(
                "the trace has {count} accesses, and tuning needs at least {ACCESSES_MIN}"
            ))),
            _ if pages == 0 && other_bytes > 0 => Err(Error::Range(format!(
                "--memory {memory} leaves no page cache, since {} was used for other things",
                Size(other_bytes)
            ))),
            _ if pages == 0 => Err(Error::Range(format!(
                "--memory {memory} is less than a page; give a unit, as in 64MiB"
            ))),
            _ if pages > PAGES_MAX => Err(Error::cache_size(pages)),
            _ => Ok(()),
        }
    }
}

fn judge(
    sample: &Sample,
    pages: u64,
    scale: Scale,
    facts: Option<&Facts>,
) -> Result<Verdict, Error> {
    let mut search = Search::new(sample, pages);
    let candidates = search.run()?;
    let score = |policy: &Spec, misses: Misses| Score {
        policy: policy.clone(),
        miss_ratio: sample.ratio(&misses, CHECKED),
        searched_miss_ratio: sample.ratio(&misses, SEARCHED),
        whole_miss_ratio: sample.ratio(&misses, 0..WINDOWS),
        misses,
    };
    let replay = |policy: &Spec| Ok(score(policy, sample.replay(policy, pages, WINDOWS)?));
    let scores: Vec<Score> = candidates
        .par_iter()
        .with_max_len(1)
        .map(|it| replay(&it.spec()))
        .collect::<Result<_, Error>>()?;
    let (candidates, standings): (Vec<_>, Vec<_>) =
        candidates.iter().zip(scores.clone()).filter(|(_, it)| !is_overfitted(it, &scores)).unzip();
    let by_kernel = score(&named("kernel"), sample.replay(&kernel(), pages, WINDOWS)?);
    let belady = score(&named("belady"), sample.belady(&sample.future()?, pages));

    let best = &standings[0];
    let beats = |windows: Range<usize>| {
        let [theirs, ours] = [&by_kernel, best].map(|it| it.misses.within(windows.clone()) as f64);
        theirs - ours > (GAIN_MIN * theirs).max(DEVIATIONS_MIN * theirs.sqrt())
    };
    let mut verdict = Verdict {
        beats_kernel: beats(SEARCHED) && beats(CHECKED),
        gain: 1.0
            - (best.miss_ratio + f64::MIN_POSITIVE) / (by_kernel.miss_ratio + f64::MIN_POSITIVE),
        tried: search.tried,
        best: best.clone(),
        kernel_needs_bytes: None,
        policy_needs_bytes: None,
        configuration: None,
        kernel: by_kernel,
        belady,
        standings,
    };
    if verdict.beats_kernel {
        let Verdict { best, kernel: by_kernel, .. } = &verdict;
        let matches = |policy: &Spec, pages: u64, other: &Score| {
            Ok(sample.replay(policy, pages, WINDOWS)?.within(CHECKED)
                <= other.misses.within(CHECKED))
        };
        let all = (sample.distinct + sample.distinct / 8).clamp(pages, PAGES_MAX);
        let (more, less) = rayon::join(
            || least(pages..all, |pages| matches(&kernel(), pages, best)),
            || least(1..pages, |pages| matches(&best.policy, pages, by_kernel)),
        );
        // Where the kernel hardly hits, almost any cache would match it.
        verdict.policy_needs_bytes =
            Some(scale.bytes(less?)).filter(|_| by_kernel.miss_ratio < 0.9);
        verdict.kernel_needs_bytes = Some(scale.bytes(more?));
        let header = facts.map(|facts| &facts.header);
        verdict.configuration =
            Some(advice::configuration(&verdict.best.policy, header, candidates[0].uses_classes()));
    }
    Ok(verdict)
}

/// Whether its settings do worse than its policy's defaults where they were not searched.
fn is_overfitted(score: &Score, all: &[Score]) -> bool {
    let defaults = named(score.policy.name());
    all.iter().any(|it| it.policy == defaults && it.miss_ratio < score.miss_ratio)
}

/// About the least size that `suffices`, taking it that the last does.
fn least(
    mut sizes: Range<u64>,
    suffices: impl Fn(u64) -> Result<bool, Error>,
) -> Result<u64, Error> {
    while sizes.end > sizes.start + 1 && sizes.end as f64 > sizes.start as f64 * SIZE_PRECISION {
        let middle = (sizes.start * sizes.end).isqrt().max(sizes.start + 1);
        if suffices(middle)? { sizes.end = middle } else { sizes.start = middle }
    }
    Ok(sizes.end)
}
